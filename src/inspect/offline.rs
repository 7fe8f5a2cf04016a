//! Checks manifest files without a cluster. Anything that needs a cluster is assumed to be correct, and gets a note.

mod assumptions;
mod certificates;
mod gateway;
mod kinds;
mod schema;
mod secrets;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::Ingress;
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::kinds::NETWORKING;
use super::manifests::Manifest;
use super::{Finding, Report, Row, nginx, official};
use crate::crd::conditions::Condition;
use crate::crd::gateway_api::GROUP as GATEWAY_API;
use crate::crd::{Identity, ProxyClass, names};
use crate::model::{Protocol, Reason, Target};
use crate::plan::inputs::{Inputs, RouteSettings, by_name, full_name};
use crate::plan::routes::backend::MISSING;
use crate::plan::routes::certificates::CertificatePlanner;
use crate::plan::workload::class;
use crate::source::near_miss;

/// A placeholder for the ClusterIP that a Service will get.
const PLACEHOLDER_IP: &str = "192.0.2.1";

#[derive(Default, Serialize)]
pub struct CheckReport {
    pub routes: Vec<Row>,
    pub problems: Vec<Finding>,
    pub notes: Vec<Finding>,
    /// Those of the classes that are checked as if they were tailport's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ingresses: Vec<nginx::Entry>,
}

/// What has been read from the files, and found wrong with them, before planning.
pub(super) struct Checker {
    pub settings: RouteSettings,
    pub inputs: Inputs,
    pub report: CheckReport,
    /// The Ingresses whose class was changed to tailport's.
    pub moved: Vec<Arc<Ingress>>,
}

/// Also returns the manifests that were read, by title.
pub(super) fn read(
    manifests: Vec<Manifest>,
    settings: RouteSettings,
    namespace: &str,
    nginx_classes: &[String],
) -> (Checker, BTreeMap<String, Manifest>) {
    let mut checker =
        Checker { settings, inputs: Inputs::default(), report: CheckReport::default(), moved: Vec::new() };
    let mut latest = BTreeMap::new();
    for mut manifest in manifests {
        if !matches!(manifest.kind(), ("", "ConfigMap" | "Service") | (NETWORKING, "Ingress") | (GATEWAY_API, _)) {
            checker.note_misplaced_annotations(&manifest);
        }
        if let Some(key) = official::first_field(&manifest.object).filter(|_| manifest.kind().1 != "Recorder") {
            let advice = "it is for the official operator, so tailport does not read it; run tailport migrate";
            checker.report.notes.push(finding_for(&manifest, key, Reason::NotMigrated, advice.to_owned()));
        }
        if !kinds::is_read(&manifest) {
            let problem = |advice| finding_for(&manifest, "", Reason::InvalidObject, advice);
            checker.report.problems.extend(kinds::misspelling(&manifest).map(problem));
            continue;
        }
        checker.complete(&mut manifest, namespace);
        if let Some(earlier) = latest.insert(manifest.title(), manifest) {
            checker.note(&earlier, Reason::Replaced, "a later object of this name replaces it".to_owned());
        }
    }
    // `take` could quote a Secret's values, so only `certificates` reads those.
    for manifest in latest.values().filter(|manifest| manifest.kind().1 != "Secret") {
        checker.take(manifest);
    }
    let identities = latest.values().filter(|manifest| manifest.text("/type") == Identity::SECRET_TYPE);
    let metadata = |manifest: &Manifest| serde_json::from_value(manifest.object["metadata"].clone()).ok();
    checker.inputs.identities = identities.filter_map(metadata).collect();

    let Checker { settings, mut inputs, mut report, .. } = checker;
    let moved = nginx::change_class(&mut inputs, &settings, nginx_classes);
    let classes = inputs.classes(&settings);
    for ingress in inputs.ingresses.iter().filter(|ingress| !classes.serves(ingress)) {
        let manifest = latest.get(&format!("Ingress {}", full_name(&**ingress)));
        let key = ingress.annotations().keys().find(|key| near_miss::looks_like_ours(key));
        let advice = "the Ingress is not of tailport's class, so it is not read; set spec.ingressClassName";
        let note =
            manifest.zip(key).map(|(manifest, key)| finding_for(manifest, key, Reason::NotRead, advice.to_owned()));
        report.notes.extend(note);
    }
    report.notes.extend(gateway::missing_parents(&inputs.gateway_api, &latest));
    report.notes.extend(assumptions::namespaces(&mut inputs, &settings));
    report.notes.extend(assumptions::groups(&mut inputs, &settings));
    (Checker { settings, inputs, report, moved }, latest)
}

/// What the planner gets from the files, and the objects that could not be read.
pub fn inputs(
    manifests: Vec<Manifest>,
    settings: RouteSettings,
    namespace: &str,
) -> (Inputs, RouteSettings, Vec<Finding>) {
    let (Checker { settings, inputs, report, .. }, _) = read(manifests, settings, namespace, &[]);
    (inputs, settings, report.problems)
}

/// `namespace` is the default for objects that do not set one.
pub fn check(
    manifests: Vec<Manifest>,
    settings: RouteSettings,
    namespace: &str,
    nginx_classes: &[String],
    now: Timestamp,
) -> CheckReport {
    let (Checker { settings, inputs, mut report, moved }, latest) = read(manifests, settings, namespace, nginx_classes);
    report.notes.extend(nginx::count_left(&inputs, &settings));
    let Report { mut routes, problems, notes, hosts, .. } = Report::of(&inputs, &settings, now);
    let file_of = |finding: &Finding| latest.get(&finding.object).map(|manifest| manifest.file.clone());
    report.notes.extend(notes.into_iter().map(|note| Finding { file: file_of(&note), ..note }));
    for mut problem in problems {
        problem.file = file_of(&problem);
        if problem.reason == Reason::ServiceNotFound && problem.message.contains(MISSING) {
            let message = problem.message.replace(MISSING, "is not in the files, so its port was not checked");
            report.notes.push(Finding { message, ..problem });
        } else if problem.reason == Reason::InvalidCACertificateRef && !latest.contains_key(&problem.key) {
            let message = "it is not in the files, so the policy's CA was not checked".to_owned();
            report.notes.push(Finding { message, ..problem });
        } else if problem.reason == Reason::StatefulSetNotFound {
            let message = "its StatefulSet is not in the files, so the pods' hosts are not shown".to_owned();
            report.notes.push(Finding { message, ..problem });
        } else if problem.reason == Reason::ServiceRangesUnknown {
            let message = "it depends on the cluster's Service ranges, so its routes are not shown".to_owned();
            report.notes.push(Finding { message, ..problem });
        } else if !matches!(problem.reason, Reason::NoEndpoints | Reason::NoValidCACertificate) {
            report.problems.push(problem);
        }
    }
    let facts = CertificatePlanner { namespace: &settings.policy.namespace, groups: &by_name(&inputs.groups), now };
    let differences = nginx::differences(&moved, &hosts);
    secrets::check(&hosts, &latest, &mut report);
    certificates::check(hosts, &facts, &latest, &mut report);
    report.ingresses = nginx::inventory(&moved, report.problems.iter().chain(&report.notes).chain(&differences));
    routes.retain(|row| row.state != Reason::Refused);
    let planned = |row| Row { state: Reason::Planned, message: String::new(), ..row };
    CheckReport { routes: routes.into_iter().map(planned).collect(), ..report }
}

impl Checker {
    fn note(&mut self, manifest: &Manifest, reason: Reason, message: String) {
        self.report.notes.push(finding_for(manifest, "", reason, message));
    }

    /// Objects are read one after another, so only the last problem can be about this one.
    fn has_problem(&self, manifest: &Manifest) -> bool {
        self.report.problems.last().is_some_and(|problem| problem.object == manifest.title())
    }

    /// For an object whose annotations the operator does not read. A workload's pod template counts too.
    fn note_misplaced_annotations(&mut self, manifest: &Manifest) {
        // tailport writes annotations on its own objects, and reads some on a TailnetHost.
        if manifest.kind().1 == "TailnetHost" || manifest.text("/metadata/labels/app.kubernetes.io~1name") == "tailport"
        {
            return;
        }
        let maps = ["/metadata/annotations", "/spec/template/metadata/annotations"].into_iter();
        for key in maps.filter_map(|at| manifest.object.pointer(at)?.as_object()).flat_map(serde_json::Map::keys) {
            let note = near_miss::misplaced(key).map(|fault| finding_for(manifest, key, fault.reason, fault.message));
            self.report.notes.extend(note);
        }
    }

    /// Fills in the namespace and the UID, as the API server would.
    fn complete(&mut self, manifest: &mut Manifest, default_namespace: &str) {
        if !manifest.object["metadata"].is_object() {
            return;
        }
        let (kind, name) = (manifest.kind().1.to_owned(), manifest.text("/metadata/name").to_owned());
        let mut main = self.settings.main_config_maps.keys().filter_map(|full| full.split_once('/'));
        let main_namespace = main.find(|main| kind == "ConfigMap" && main.1 == name).map(|main| main.0.to_owned());
        let is_team = manifest.object["metadata"]["labels"].get(names::SERVICES_LABEL).is_some();
        if (["ConfigMap", "Secret", "Service", "Ingress", "StatefulSet", "EndpointSlice"].contains(&kind.as_str())
            || manifest.kind().0 == GATEWAY_API && kind != "GatewayClass")
            && manifest.text("/metadata/namespace").is_empty()
        {
            manifest.object["metadata"]["namespace"] =
                if is_team { default_namespace } else { main_namespace.as_deref().unwrap_or(default_namespace) }.into();
        }
        manifest.object["metadata"]["uid"] = manifest.title().into();

        // A main ConfigMap's name in another namespace belongs to another controller, such as ingress-nginx.
        let full = format!("{}/{name}", manifest.text("/metadata/namespace"));
        let protocol = main_namespace.and_then(|main_namespace| {
            self.settings.main_config_maps.get(&format!("{main_namespace}/{name}")).copied()
        });
        // ingress-nginx's chart calls its ConfigMaps <release>-tcp and <release>-udp.
        let of_chart = name.rsplit_once('-').and_then(|(_, suffix)| Protocol::from_name(suffix));
        let of_chart = of_chart.filter(|_| kind == "ConfigMap" && looks_like_routes(&manifest.object));
        if let Some(protocol) = protocol.or(of_chart)
            && !is_team
            && !self.settings.main_config_maps.contains_key(&full)
        {
            let value = if protocol == Protocol::Tcp { "tcpServicesConfigMap" } else { "udpServicesConfigMap" };
            self.note(
                manifest,
                Reason::NotMain,
                format!("the operator reads it only if the Helm value {value} is {full}"),
            );
            self.settings.main_config_maps.insert(full, protocol);
        }
    }

    fn take(&mut self, manifest: &Manifest) {
        for (path, fault) in schema::check(manifest) {
            let list = if fault.reason == Reason::NotRead { &mut self.report.notes } else { &mut self.report.problems };
            list.push(finding_for(manifest, &path, fault.reason, fault.message));
        }
        let mut object = manifest.object.clone();
        let is_main = self.settings.main_config_maps.contains_key(manifest.title().trim_start_matches("ConfigMap "));
        let is_team = object.pointer("/metadata/labels").and_then(|labels| labels.get(names::SERVICES_LABEL)).is_some();
        if manifest.kind().0 == GATEWAY_API || manifest.kind().1 == "ConfigMap" && object["data"]["ca.crt"].is_string()
        {
            self.take_for_gateway(manifest);
        }
        if manifest.kind().0 == GATEWAY_API {
            return;
        }
        if manifest.kind().1 == "ConfigMap" && !is_main && !is_team {
            self.note_misplaced_annotations(manifest);
            if looks_like_routes(&object) {
                let advice = format!(
                    "it is not a main ConfigMap, so it is not read; rename it, or give it the label {}",
                    names::SERVICES_LABEL
                );
                self.note(manifest, Reason::NotRead, advice);
            }
            return;
        }
        for pointer in ["/data", "/metadata/annotations", "/metadata/labels"] {
            if let Some(entries) = object.pointer_mut(pointer).and_then(Value::as_object_mut) {
                entries.retain(|key, value| self.is_accepted(manifest, pointer == "/data", key, value));
            }
        }
        match manifest.kind().1 {
            "ConfigMap" => {
                self.deserialize_as(manifest, object, |inputs, map| inputs.config_maps.push(Arc::new(map)));
            }
            "Service" => {
                self.deserialize_as(manifest, object, |inputs, service| inputs.services.push(with_address(service)));
            }
            "Ingress" => {
                self.deserialize_as(manifest, object, |inputs, ingress| inputs.ingresses.push(Arc::new(ingress)));
            }
            "IngressClass" => {
                self.deserialize_as(manifest, object, |inputs, class| inputs.ingress_classes.push(Arc::new(class)));
            }
            "EndpointSlice" => {
                self.deserialize_as(manifest, object, |inputs, slice| inputs.slices.push(Arc::new(slice)));
            }
            "Connector" => {
                self.deserialize_as(manifest, object, |inputs, one| inputs.connectors.push(Arc::new(one)));
            }
            "PeerRelay" => {
                self.deserialize_as(manifest, object, |inputs, one| inputs.peer_relays.push(Arc::new(one)));
            }
            // Only the fields that name its pods are read, so the rest is not judged.
            "StatefulSet" => {
                let spec = ["serviceName", "replicas", "ordinals"].map(|field| (field, object["spec"][field].take()));
                let set = json!({"metadata": object["metadata"], "spec": Value::from_iter(spec)});
                self.inputs.stateful_sets.extend(serde_json::from_value(set).ok().map(Arc::new));
            }
            "Namespace" => {
                self.deserialize_as(manifest, object, |inputs, namespace| {
                    inputs.namespaces.push(Arc::new(namespace));
                });
            }
            "ProxyGroup" => {
                self.deserialize_as(manifest, object, |inputs, group| inputs.groups.push(Arc::new(group)));
            }
            _ => {
                let mut problems = Vec::new();
                self.deserialize_as(manifest, object, |_, class: ProxyClass| problems = class::problems(&class, &[]));
                for Condition { is_true, reason, message } in problems {
                    if is_true {
                        self.note(manifest, reason, message);
                    } else {
                        self.report.problems.push(finding_for(manifest, "", Reason::InvalidObject, message));
                    }
                }
            }
        }
    }

    /// Whether the API server accepts this entry of a string map. The caller drops a bad entry, and checks the rest.
    fn is_accepted(&mut self, manifest: &Manifest, is_data: bool, key: &str, value: &Value) -> bool {
        let is_key_character = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let advice = match value {
            Value::Null => return false,
            Value::String(_) if !is_data || key.chars().all(is_key_character) => return true,
            Value::String(_) => "Kubernetes allows only letters, digits, '-', '.' and '_' in a key; remove the rest",
            _ => "Kubernetes takes only text here; put the value in quotes",
        };
        self.report.problems.push(finding_for(manifest, key, Reason::InvalidObject, advice.to_owned()));
        false
    }

    fn deserialize_as<K: DeserializeOwned>(
        &mut self,
        manifest: &Manifest,
        object: Value,
        keep: impl FnOnce(&mut Inputs, K),
    ) {
        let named =
            if manifest.text("/metadata/name").is_empty() { Err("it has no name".to_owned()) } else { Ok(object) };
        match named.and_then(|object| serde_json::from_value(object).map_err(|error| error.to_string())) {
            Ok(object) => keep(&mut self.inputs, object),
            // Its schema has already said why, and where.
            Err(_) if manifest.kind().0 == names::API_GROUP && self.has_problem(manifest) => {}
            Err(cause) => {
                let message = format!(
                    "Kubernetes would refuse it: {cause}; compare it with kubectl explain {}",
                    manifest.kind().1
                );
                self.report.problems.push(finding_for(manifest, "", Reason::InvalidObject, message));
            }
        }
    }
}

fn looks_like_routes(config_map: &Value) -> bool {
    let is_route = |(key, value): (&String, &Value)| {
        key.ends_with(|c: char| c.is_ascii_digit())
            && value.as_str().is_some_and(|value| Target::parse(value, "any").is_ok())
    };
    config_map["data"].as_object().is_some_and(|lines| lines.iter().any(is_route))
}

fn with_address(mut service: Service) -> Arc<Service> {
    if let Some(spec) = service.spec.as_mut().filter(|spec| spec.type_.as_deref() != Some("ExternalName")) {
        spec.cluster_ip =
            spec.cluster_ip.take().filter(|address| !address.is_empty()).or(Some(PLACEHOLDER_IP.to_owned()));
    }
    Arc::new(service)
}

fn finding_for(manifest: &Manifest, key: &str, reason: Reason, message: String) -> Finding {
    Finding {
        file: Some(manifest.file.clone()),
        key: key.to_owned(),
        ..Finding::new(manifest.title(), reason, message)
    }
}
