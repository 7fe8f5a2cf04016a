//! Mirrors Services' port annotations as lines of another ingress controller's ConfigMap.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::ResourceExt;

use super::backend::{ServiceKey, find_port, is_external};
use crate::crd::names;
use crate::model::{Audience, Claim, Fault, Problem, Protocol, Reason};
use crate::source::mirrored::{self, Lines};
use crate::source::port_annotation;

/// The claims that come from a Service's port annotation.
pub fn candidates(claims: &[Claim], protocol: Protocol) -> impl Iterator<Item = &Claim> {
    claims
        .iter()
        .filter(move |claim| claim.route.listener.protocol == protocol && port_annotation(&claim.key, true).is_some())
}

/// What the planner of routes knows about a claim, and the mirror does not.
pub struct Refusals<'a> {
    pub problems: &'a [Problem],
    pub with_hand_written_slices: &'a BTreeSet<ServiceKey>,
}

impl Refusals<'_> {
    fn bypasses_identity(&self, claim: &Claim) -> bool {
        let mut own = self.problems.iter().filter(|problem| problem.source == claim.source && problem.key == claim.key);
        own.any(|problem| problem.fault.reason == Reason::BypassesIdentity)
    }
}

/// The ConfigMap as it should be, and why some annotations are not in it.
pub fn plan(
    current: &ConfigMap,
    protocol: Protocol,
    claims: &[Claim],
    service_of: impl Fn(&Claim) -> Option<Arc<Service>>,
    refusals: &Refusals,
    operator_namespace: &str,
) -> (ConfigMap, Vec<Problem>) {
    let before = mirrored::ours(current);
    let mut theirs = current.data.clone().unwrap_or_default();
    theirs.retain(|key, _| !before.contains_key(key));
    let place = format!("ConfigMap {}/{}", current.namespace().unwrap_or_default(), current.name_any());

    let current_line = |claim: &Claim| {
        let prefix = format!("{}/{}:", claim.source.namespace, claim.source.name);
        before.get(&claim.route.listener.port.to_string()).filter(|line| line.starts_with(&prefix))
    };
    let mut claims: Vec<_> = candidates(claims, protocol).collect();
    claims.sort_by_key(|claim| (current_line(claim).is_none(), &claim.source));

    let mut ours = Lines::new();
    let mut problems = Vec::new();
    for claim in claims {
        let Some(service) = service_of(claim) else { continue };
        let has_port = |target: &_| service.spec.as_ref().is_some_and(|spec| find_port(spec, target, protocol).is_ok());
        let line = match &claim.config {
            Ok(config) => config.spec.service().filter(|target| has_port(target)).map(ToString::to_string),
            Err(_) => current_line(claim).cloned(),
        };
        // The routes controller reports what is wrong with the annotation itself.
        let Some(line) = line else { continue };
        let key = claim.route.listener.port.to_string();
        let has_own_slice =
            refusals.with_hand_written_slices.contains(&(claim.source.namespace.clone(), service.name_any()));
        let obstacle = match ours.get(&key).or(theirs.get(&key)).map(|other| other.trim()) {
            _ if (is_external(&service) || has_own_slice) && claim.source.namespace != operator_namespace => {
                "the Service can point anywhere; give it a selector, and no EndpointSlice of your own".to_owned()
            }
            _ if refusals.bypasses_identity(claim) => {
                format!("an HTTP route serves that port too; set {} to allow that", names::BYPASS_IDENTITY)
            }
            _ if claim.audience != Ok(Audience::Tailnet) => {
                "the other controller would not enforce the Service's allow list; use another Service".to_owned()
            }
            Some(other) if other != line => format!("port {key} there already points at {other}; use another port"),
            _ => {
                ours.insert(key, line);
                continue;
            }
        };
        let fault = Fault::new(Reason::NotMirrored, format!("it is not written to {place}, because {obstacle}"));
        problems.push(Problem { source: Arc::clone(&claim.source), key: claim.key.clone(), fault });
    }

    let mut next = current.clone();
    mirrored::record(&mut next, &ours);
    theirs.extend(ours);
    next.data = Some(theirs).filter(|data| !data.is_empty());
    (next, problems)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::plan::fixtures as f;
    use crate::source::Reader;

    #[test]
    fn the_mirror_changes_only_its_own_lines() {
        let mut config_map =
            Arc::unwrap_or_clone(f::object::<ConfigMap>("tcp", &json!({"data": {"1": "x/y:1"}}), &json!({})));
        let annotated = |port: u16, value: &str| json!({"metadata": {"annotations": {format!("tailport.dev/tcp-service-{port}"): value}}});
        let mut external = annotated(2, "sql");
        external["spec"] = json!({"selector": Value::Null});
        for (service, lines, problems) in [
            (annotated(2, "sql"), json!({"1": "x/y:1", "2": "a/db:sql"}), 0),
            (annotated(2, "a typo"), json!({"1": "x/y:1", "2": "a/db:sql"}), 0),
            (external, json!({"1": "x/y:1"}), 1),
            (annotated(1, "sql"), json!({"1": "x/y:1"}), 1),
        ] {
            let (service, policy) = (f::service("a/db", &service), f::policy());
            let mut reader = Reader::new(&policy.namespace, &policy.shared_host, false);
            reader.read_service(&service);
            let claims = &reader.requests.claims;
            let with = |problems, with_hand_written_slices| {
                let refusals = Refusals { problems, with_hand_written_slices };
                plan(&config_map, Protocol::Tcp, claims, |_| Some(service.clone()), &refusals, "op")
            };
            let fault = Fault::new(Reason::BypassesIdentity, "");
            let bypassing = [Problem { source: claims[0].source.clone(), key: claims[0].key.clone(), fault }];
            let (none, own) = (BTreeSet::new(), [("a".into(), "db".into())].into());
            for (refused, _) in [with(&bypassing, &none), with(&[], &own)] {
                assert_eq!(json!(refused.data), json!({"1": "x/y:1"}));
            }
            let (next, found) = with(&[], &none);
            assert_eq!((json!(next.data), found.len()), (lines, problems));
            config_map = next;
        }
    }
}
