//! A survey of files alone. What only a cluster could tell is assumed to be in order, and noted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::manifests::Manifest;
use super::{Complaint, Objects, REFUSED, Row, Rules, Survey};
use crate::crd::{GroupType, ProxyClass, ProxyGroup, names};
use crate::model::{Protocol, Tags, Target};
use crate::plan::class;
use crate::source::egress::EgressService;

/// Stands for the ClusterIP that a Service will be given.
const SOME_ADDRESS: &str = "192.0.2.1";

#[derive(Default, Serialize)]
pub struct Report {
    pub routes: Vec<Row>,
    pub problems: Vec<Complaint>,
    pub notes: Vec<Complaint>,
}

struct Checker {
    rules: Rules,
    objects: Objects,
    report: Report,
}

/// `namespace` is that of objects that name none.
pub fn check(manifests: Vec<Manifest>, rules: Rules, namespace: &str, now: Timestamp) -> Report {
    let mut checker = Checker { rules, objects: Objects::default(), report: Report::default() };
    let mut latest = BTreeMap::new();
    for mut manifest in manifests.into_iter().filter(is_read) {
        checker.complete(&mut manifest, namespace);
        if let Some(earlier) = latest.insert(manifest.title(), manifest) {
            checker.note(&earlier, "Replaced", "a later object of this name replaces it".to_owned());
        }
    }
    latest.values().for_each(|manifest| checker.take(manifest));
    checker.assume_groups();

    let Checker { rules, objects, mut report } = checker;
    let Survey { mut routes, problems } = Survey::of(&objects, &rules, now);
    for mut problem in problems {
        problem.file = latest.get(&problem.object).map(|manifest| manifest.file.clone());
        if problem.reason == "ServiceNotFound" && problem.message.contains("does not exist") {
            let service = problem.message.split(' ').nth(1).unwrap_or_default();
            let message = format!("Service {service} is not in the files, so its port was not checked");
            report.notes.push(Complaint { message, ..problem });
        } else if problem.reason != "NoEndpoints" {
            report.problems.push(problem);
        }
    }
    routes.retain(|row| row.state != REFUSED);
    let planned = |row| Row { state: "Planned".to_owned(), message: String::new(), ..row };
    Report { routes: routes.into_iter().map(planned).collect(), ..report }
}

fn is_read(manifest: &Manifest) -> bool {
    matches!(
        manifest.kind(),
        ("", "ConfigMap" | "Service" | "Namespace") | (names::API_GROUP, "ProxyGroup" | "ProxyClass")
    )
}

impl Checker {
    fn note(&mut self, manifest: &Manifest, reason: &'static str, message: String) {
        self.report.notes.push(about(manifest, "", reason, message));
    }

    /// Fills in what the API server would.
    fn complete(&mut self, manifest: &mut Manifest, default_namespace: &str) {
        if !manifest.object["metadata"].is_object() {
            return;
        }
        let (kind, name) = (manifest.kind().1.to_owned(), manifest.text("/metadata/name").to_owned());
        let mut main = self.rules.main_config_maps.keys().filter_map(|full| full.split_once('/'));
        let home = main.find(|main| kind == "ConfigMap" && main.1 == name).map(|main| main.0.to_owned());
        let is_team = manifest.object["metadata"]["labels"].get(names::SERVICES_LABEL).is_some();
        if ["ConfigMap", "Service"].contains(&kind.as_str()) && manifest.text("/metadata/namespace").is_empty() {
            manifest.object["metadata"]["namespace"] =
                home.as_deref().filter(|_| !is_team).unwrap_or(default_namespace).into();
        }
        manifest.object["metadata"]["uid"] = manifest.title().into();

        // Another controller's ConfigMap, such as ingress-nginx's.
        let full = format!("{}/{name}", manifest.text("/metadata/namespace"));
        let protocol = home.and_then(|home| self.rules.main_config_maps.get(&format!("{home}/{name}")).copied());
        if let Some(protocol) = protocol.filter(|_| !is_team && !self.rules.main_config_maps.contains_key(&full)) {
            let value = if protocol == Protocol::Tcp { "tcpServicesConfigMap" } else { "udpServicesConfigMap" };
            self.note(manifest, "NotMain", format!("the operator reads it only if the value {value} is {full}"));
            self.rules.main_config_maps.insert(full, protocol);
        }
    }

    fn take(&mut self, manifest: &Manifest) {
        let mut object = manifest.object.clone();
        let is_main = self.rules.main_config_maps.contains_key(manifest.title().trim_start_matches("ConfigMap "));
        let is_team = object.pointer("/metadata/labels").and_then(|labels| labels.get(names::SERVICES_LABEL)).is_some();
        if manifest.kind().1 == "ConfigMap" && !is_main && !is_team {
            if looks_like_routes(&object) {
                let advice = format!("it is no main ConfigMap, so it is not read; rename it, or give it the label {}", names::SERVICES_LABEL);
                self.note(manifest, "NotRead", advice);
            }
            return;
        }
        for pointer in ["/data", "/metadata/annotations", "/metadata/labels"] {
            if let Some(entries) = object.pointer_mut(pointer).and_then(Value::as_object_mut) {
                entries.retain(|key, value| self.is_accepted(manifest, pointer == "/data", key, value));
            }
        }
        match manifest.kind().1 {
            "ConfigMap" => self.typed(manifest, object, |objects, map| objects.config_maps.push(Arc::new(map))),
            "Service" => self.typed(manifest, object, |objects, service| objects.services.push(with_address(service))),
            "Namespace" => {
                self.typed(manifest, object, |objects, namespace| objects.namespaces.push(Arc::new(namespace)))
            }
            "ProxyGroup" => self.typed(manifest, object, |objects, group| objects.groups.push(Arc::new(group))),
            _ => {
                let mut verdict = None;
                self.typed(manifest, object, |_, class: ProxyClass| verdict = Some(class::judge(&class, &[])));
                match verdict.filter(|verdict| verdict.reason != "Valid") {
                    Some(verdict) if verdict.holds => self.note(manifest, "FieldsIgnored", verdict.message),
                    Some(verdict) => self.report.problems.push(about(manifest, "", "InvalidObject", verdict.message)),
                    None => {}
                }
            }
        }
    }

    /// Whether the API server takes an entry of a map of strings. The others are still worth checking if not.
    fn is_accepted(&mut self, manifest: &Manifest, is_data: bool, key: &str, value: &Value) -> bool {
        let is_key_character = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let advice = match value {
            Value::Null => return false,
            Value::String(_) if !is_data || key.chars().all(is_key_character) => return true,
            Value::String(_) => "Kubernetes allows only letters, digits, '-', '.' and '_' in a key; remove the rest",
            _ => "Kubernetes takes only text here; put the value in quotes",
        };
        self.report.problems.push(about(manifest, key, "InvalidObject", advice.to_owned()));
        false
    }

    fn typed<K: DeserializeOwned>(&mut self, manifest: &Manifest, object: Value, keep: impl FnOnce(&mut Objects, K)) {
        let named =
            if manifest.text("/metadata/name").is_empty() { Err("it has no name".to_owned()) } else { Ok(object) };
        match named.and_then(|object| serde_json::from_value(object).map_err(|error| error.to_string())) {
            Ok(object) => keep(&mut self.objects, object),
            Err(cause) => {
                let message = format!(
                    "Kubernetes would refuse it: {cause}; compare it with kubectl explain {}",
                    manifest.kind().1
                );
                self.report.problems.push(about(manifest, "", "InvalidObject", message));
            }
        }
    }

    fn assume_groups(&mut self) {
        let mut note = |name: &str, reason, message: &str| {
            let (object, message) = (format!("ProxyGroup {name}"), message.to_owned());
            self.report.notes.push(Complaint { object, reason, message, ..Complaint::default() });
        };
        let has_namespaces = !self.objects.namespaces.is_empty();
        for group in self.objects.groups.iter_mut().filter(|_| !has_namespaces).map(Arc::make_mut) {
            let name = group.name_any();
            if let Some(selector) =
                group.spec.allowed_namespaces.as_mut().filter(|one| **one != LabelSelector::default())
            {
                *selector = LabelSelector::default();
                note(&name, "NamespacesUnknown", "no Namespace is in the files, so allowedNamespaces was not checked");
            }
        }
        for (name, (kind, tags)) in named_groups(&self.objects, &self.rules) {
            let is_there = |group: &Arc<ProxyGroup>| group.name_any() == name;
            let spec =
                json!({"type": kind, "allowedNamespaces": {}, "allowedTags": tags, "allowExternalBackends": true});
            let assumed = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}));
            if let (false, Ok(group)) = (self.objects.groups.iter().any(is_there), assumed) {
                self.objects.groups.push(Arc::new(group));
                if name != names::DEFAULT_GROUP || !tags.is_empty() {
                    note(&name, "GroupNotFound", "it is not in the files, so what it allows was not checked");
                }
            }
        }
    }
}

/// The groups that the objects need, and the tags that tenants ask of each.
fn named_groups(objects: &Objects, rules: &Rules) -> BTreeMap<String, (GroupType, BTreeSet<String>)> {
    let mut groups = BTreeMap::from([(names::DEFAULT_GROUP.to_owned(), (GroupType::Ingress, BTreeSet::new()))]);
    for claim in objects.read(rules).claims {
        let Ok(wish) = claim.wish else { continue };
        let (_, tags) = groups.entry(wish.group.unwrap_or(names::DEFAULT_GROUP.to_owned())).or_default();
        tags.extend(wish.tags.filter(|_| !claim.source.main).iter().flat_map(Tags::to_vec));
    }
    let has_egress = objects.groups.iter().any(|group| group.spec.kind == GroupType::Egress);
    let egress: Vec<_> =
        EgressService::read_all(&objects.services).into_iter().flat_map(|service| service.group).collect();
    let named: Vec<_> = egress.iter().flatten().cloned().collect();
    let unnamed = (!has_egress && named.is_empty() && !egress.is_empty()).then(|| "egress".to_owned());
    groups.extend(named.into_iter().chain(unnamed).map(|name| (name, (GroupType::Egress, BTreeSet::new()))));
    groups
}

fn looks_like_routes(config_map: &Value) -> bool {
    let is_route = |(key, value): (&String, &Value)| {
        key.ends_with(|c: char| c.is_ascii_digit()) && value.as_str().is_some_and(|value| Target::parse(value, "any").is_ok())
    };
    config_map["data"].as_object().is_some_and(|lines| lines.iter().any(is_route))
}

fn with_address(mut service: Service) -> Arc<Service> {
    if let Some(spec) = service.spec.as_mut().filter(|spec| spec.type_.as_deref() != Some("ExternalName")) {
        spec.cluster_ip =
            spec.cluster_ip.take().filter(|address| !address.is_empty()).or(Some(SOME_ADDRESS.to_owned()));
    }
    Arc::new(service)
}

fn about(manifest: &Manifest, key: &str, reason: &'static str, message: String) -> Complaint {
    let file = Some(manifest.file.clone());
    Complaint { file, object: manifest.title(), key: key.to_owned(), host: None, reason, message }
}
