//! Placeholders for the groups and namespaces that are not in the files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use serde_json::json;

use crate::crd::{GroupType, ProxyGroup, names};
use crate::inspect::Finding;
use crate::model::{Reason, Tags};
use crate::plan::inputs::{Inputs, RouteSettings};
use crate::source::egress::EgressService;
use crate::source::{SourceRequests, source_of};

/// The API server adds this label to every namespace.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

fn note(object: String, reason: Reason, message: &str) -> Finding {
    Finding::new(object, reason, format!("it is not in the files, so {message}"))
}

/// Adds the missing namespaces, with the labels that the groups select. Returns a note for each, if any label was
/// assumed.
pub fn namespaces(inputs: &mut Inputs, settings: &RouteSettings) -> Vec<Finding> {
    let selectors = inputs.groups.iter().filter_map(|group| group.spec.allowed_namespaces.clone());
    let listeners = inputs.gateway_api.gateways.iter().flat_map(|gateway| &gateway.spec.listeners);
    let selectors =
        selectors.chain(listeners.filter_map(|listener| listener.allowed_routes.namespaces.selector.clone()));
    let mut wanted: BTreeMap<_, _> = selectors.flat_map(labels_for).collect();
    wanted.remove(NAME_LABEL);
    let SourceRequests { claims, gateways, .. } = inputs.read(settings).requests;
    let ingress = claims.into_iter().map(|claim| claim.source).filter(|source| !source.main);
    let routes = inputs.gateway_api.routes().map(|route| source_of(route.kind, route.metadata, false));
    let ingress = ingress.chain(gateways.into_iter().map(|gateway| gateway.source)).chain(routes);
    let egress = EgressService::read_all(&inputs.services).into_iter().map(|service| service.source);
    let mut absent: BTreeSet<_> = ingress.chain(egress).map(|source| source.namespace.clone()).collect();
    absent.retain(|name| inputs.namespaces.iter().all(|namespace| namespace.name_any() != *name));

    for name in &absent {
        let mut namespace = Namespace::default();
        (namespace.metadata.name, namespace.metadata.labels) = (Some(name.clone()), Some(wanted.clone()));
        inputs.namespaces.push(Arc::new(namespace));
    }
    for namespace in inputs.namespaces.iter_mut().map(Arc::make_mut) {
        let name = namespace.name_any();
        namespace.labels_mut().insert(NAME_LABEL.to_owned(), name);
    }
    if wanted.is_empty() {
        return Vec::new();
    }
    absent
        .into_iter()
        .map(|name| note(format!("Namespace {name}"), Reason::NamespaceNotFound, "its labels were not checked"))
        .collect()
}

fn labels_for(selector: LabelSelector) -> impl Iterator<Item = (String, String)> {
    let needed = selector
        .match_expressions
        .into_iter()
        .flatten()
        .filter(|term| ["In", "Exists"].contains(&term.operator.as_str()));
    let needed = needed.map(|term| (term.key, term.values.into_iter().flatten().next().unwrap_or_default()));
    needed.chain(selector.match_labels.into_iter().flatten())
}

/// Adds the missing groups, which allow everything that is asked of them. Returns a note for each, except for the
/// chart's default group when no tags are asked of it.
pub fn groups(inputs: &mut Inputs, settings: &RouteSettings) -> Vec<Finding> {
    let mut notes = Vec::new();
    for (name, (kind, tags)) in named_groups(inputs, settings) {
        let is_there = |group: &Arc<ProxyGroup>| group.name_any() == name;
        let spec = json!({
            "type": kind, "allowedNamespaces": {}, "allowedTags": tags, "allowExternalBackends": true, "allowFunnel": true,
        });
        let assumed = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}));
        if let (false, Ok(group)) = (inputs.groups.iter().any(is_there), assumed) {
            inputs.groups.push(Arc::new(group));
            if name != names::DEFAULT_GROUP || !tags.is_empty() {
                notes.push(note(format!("ProxyGroup {name}"), Reason::GroupNotFound, "what it allows was not checked"));
            }
        }
    }
    notes
}

/// The groups that the objects need, and the tags that tenants ask of each.
fn named_groups(inputs: &Inputs, settings: &RouteSettings) -> BTreeMap<String, (GroupType, BTreeSet<String>)> {
    let mut groups = BTreeMap::from([(names::DEFAULT_GROUP.to_owned(), (GroupType::Ingress, BTreeSet::new()))]);
    let SourceRequests { claims, gateways, connectors, relays, .. } = inputs.read(settings).requests;
    let hosts = connectors.into_iter().map(|connector| connector.host).chain(relays.into_iter().map(|(host, _)| host));
    for group in hosts.flat_map(|host| host.group) {
        groups.entry(group).or_default();
    }
    for gateway in gateways {
        let (_, tags) = groups.entry(gateway.group.unwrap_or(names::DEFAULT_GROUP.to_owned())).or_default();
        tags.extend(gateway.tags.iter().flatten().flat_map(Tags::to_vec));
    }
    for claim in claims {
        let Ok(config) = claim.config else { continue };
        let (_, tags) = groups.entry(config.group.unwrap_or(names::DEFAULT_GROUP.to_owned())).or_default();
        if !claim.source.main {
            tags.extend(config.tags.iter().flat_map(Tags::to_vec));
        }
    }
    let has_egress = inputs.groups.iter().any(|group| group.spec.kind == GroupType::Egress);
    let egress: Vec<_> =
        EgressService::read_all(&inputs.services).into_iter().flat_map(|service| service.group).collect();
    let named: Vec<_> = egress.iter().flatten().cloned().collect();
    let unnamed = (!has_egress && named.is_empty() && !egress.is_empty()).then(|| "egress".to_owned());
    groups.extend(named.into_iter().chain(unnamed).map(|name| (name, (GroupType::Egress, BTreeSet::new()))));
    groups
}
