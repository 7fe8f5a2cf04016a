//! BackendTLSPolicies: which are valid, and which one applies to a Service's port.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Outcome, problem};
use crate::crd::certificate;
use crate::crd::gateway_api::{BackendTlsPolicy, GatewayObjects, Reference};
use crate::model::{BackendTls, Fault, Problem, Reason, Source, SourceKind, quote};
use crate::plan::routes::backend::ServiceKey;
use crate::source::source_of;

const CA_KEY: &str = "ca.crt";

/// The policies that target each Service, the oldest first.
pub struct Policies(BTreeMap<ServiceKey, Vec<ForPort>>);

/// The name of a port, or None for all ports, and its policy.
type ForPort = (Option<String>, Arc<TlsPolicy>);

struct TlsPolicy {
    source: Arc<Source>,
    generation: Option<i64>,
    tls: Result<BackendTls, Fault>,
    /// The first CA that cannot be used, with its key.
    unresolved: Option<(String, Fault)>,
}

impl Policies {
    pub fn new(objects: &GatewayObjects) -> Self {
        let mut all: Vec<_> = objects.policies.iter().map(|object| (Arc::new(read(object, objects)), object)).collect();
        all.sort_by(|a, b| a.0.source.cmp(&b.0.source));
        let mut by_service = BTreeMap::<_, Vec<_>>::new();
        for (policy, object) in all {
            for target in object.spec.target_refs.iter().filter(|target| target.is_core("Service")) {
                let service = (policy.source.namespace.clone(), target.name.clone());
                by_service.entry(service).or_default().push((target.section_name.clone(), Arc::clone(&policy)));
            }
        }
        Self(by_service)
    }

    /// A policy for the port wins over one for the whole Service. If it is invalid, nothing may be sent.
    pub fn for_port(&self, service: &ServiceKey, port_name: Option<&str>) -> Result<Option<BackendTls>, Fault> {
        let policy = self.oldest(service, port_name).or_else(|| self.oldest(service, None));
        let tls = policy.map(|policy| {
            policy
                .tls
                .clone()
                .map_err(|fault| Fault::new(fault.reason, format!("{}: {}", policy.source, fault.message)))
        });
        tls.transpose()
    }

    fn oldest(&self, service: &ServiceKey, port_name: Option<&str>) -> Option<&Arc<TlsPolicy>> {
        self.0.get(service)?.iter().find(|(section, _)| section.as_deref() == port_name).map(|(_, policy)| policy)
    }

    /// Records that a Gateway uses these Services.
    pub fn record(
        &self,
        services: &BTreeSet<ServiceKey>,
        gateway: &Arc<Source>,
        outcome: &mut Outcome,
        problems: &mut Vec<Problem>,
    ) {
        for (service, policies) in services.iter().filter_map(|service| self.0.get_key_value(service)) {
            for (section, policy) in policies {
                let winner = self.oldest(service, section.as_deref()).filter(|winner| !Arc::ptr_eq(winner, policy));
                let conflict = winner.map(|winner| {
                    Fault::new(
                        Reason::Conflicted,
                        format!("the older {} has the same target; remove one", winner.source),
                    )
                });
                let faults = conflict.iter().map(|fault| ("targetRefs".to_owned(), fault.clone()));
                let faults = faults.chain(policy.unresolved.clone());
                problems.extend(faults.map(|(key, fault)| problem(&policy.source, key, fault)));

                let entry = outcome.policies.entry(policy.source.uid.clone()).or_default();
                entry.generation = policy.generation;
                entry.gateways.insert(Arc::clone(gateway));
                entry.refusal = entry.refusal.take().or(conflict).or(policy.tls.clone().err());
                entry.unresolved = policy.unresolved.clone().map(|(_, fault)| fault);
            }
        }
    }
}

fn read(object: &BackendTlsPolicy, objects: &GatewayObjects) -> TlsPolicy {
    let (source, validation) =
        (source_of(SourceKind::BackendTlsPolicy, &object.metadata, false), &object.spec.validation);
    let (mut authorities, mut unresolved) = (Vec::new(), None);
    for reference in &validation.ca_certificate_refs {
        match authority(&source.namespace, reference, objects) {
            Ok(pem) => authorities.push(pem),
            Err(fault) => {
                unresolved.get_or_insert((format!("ConfigMap {}/{}", source.namespace, reference.name), fault));
            }
        }
    }
    let uses_system = validation.well_known.as_deref() == Some("System");
    let names = validation.subject_alt_names.iter();
    let tls = (uses_system || !authorities.is_empty()).then(|| BackendTls {
        hostname: validation.hostname.clone(),
        authorities: (!uses_system).then(|| authorities.join("\n")),
        dns_names: names.clone().filter_map(|name| name.hostname.clone()).collect(),
        uris: names.filter_map(|name| name.uri.clone()).collect(),
    });
    let advice = "it has no valid CA, so nothing is sent to its Service; correct its caCertificateRefs";
    let tls = tls.ok_or_else(|| Fault::new(Reason::NoValidCACertificate, advice));
    TlsPolicy { source, generation: object.metadata.generation, tls, unresolved }
}

pub fn authority<'a>(namespace: &str, reference: &Reference, objects: &'a GatewayObjects) -> Result<&'a str, Fault> {
    let name = &reference.name;
    if !reference.is_core("ConfigMap") {
        return Err(Fault::new(Reason::InvalidKind, format!("{} is not a ConfigMap; name one", quote(name))));
    }
    let invalid =
        |cause: &str| Fault::new(Reason::InvalidCACertificateRef, format!("ConfigMap {namespace}/{name} {cause}"));
    let config_map = objects.config_maps.get(&(namespace.to_owned(), name.clone()));
    let data = &config_map.ok_or_else(|| invalid("does not exist; create it, or correct the name"))?.data;
    let pem = data.as_ref().and_then(|data| data.get(CA_KEY)).filter(|pem| certificate::authorities(pem).is_some());
    pem.map(String::as_str).ok_or_else(|| invalid(&format!("has no PEM certificates in {CA_KEY}; put the CA there")))
}
