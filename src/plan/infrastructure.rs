//! The Service that carries a Gateway's `spec.infrastructure`. Gateways share their group's pods, so those cannot.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use crate::crd::gateway_api::{Gateway, Infrastructure};
use crate::crd::names;
use crate::model::digest;
use crate::source::gateway::is_passed_on;

const NAME_LABEL: &str = "gateway.networking.k8s.io/gateway-name";
const MAX_LABEL_LENGTH: usize = 63;

/// With the Gateway's UID, no other Service has this name.
pub fn service_name(uid: &str) -> String {
    format!("tailport-gateway-{:016x}", digest(&[uid]))
}

/// An alias for the host's MagicDNS name. None if the Gateway has no labels or annotations for it.
pub fn service(gateway: &Gateway, dns_name: &str) -> Option<Service> {
    let Infrastructure { labels, annotations, .. } = &gateway.spec.infrastructure;
    let passed_on = |all: &BTreeMap<String, String>| {
        all.iter()
            .filter(|(key, _)| is_passed_on(key))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect::<BTreeMap<_, _>>()
    };
    let (mut labels, annotations, name) = (passed_on(labels), passed_on(annotations), gateway.name_any());
    if labels.is_empty() && annotations.is_empty() {
        return None;
    }
    labels.insert(names::INFRASTRUCTURE_LABEL.to_owned(), "true".to_owned());
    labels.extend((name.len() <= MAX_LABEL_LENGTH).then(|| (NAME_LABEL.to_owned(), name)));
    let metadata = ObjectMeta {
        name: Some(service_name(&gateway.uid()?)),
        namespace: gateway.namespace(),
        labels: Some(labels),
        annotations: Some(annotations),
        owner_references: Some(vec![OwnerReference {
            block_owner_deletion: None,
            ..gateway.controller_owner_ref(&())?
        }]),
        ..ObjectMeta::default()
    };
    let spec = ServiceSpec {
        type_: Some("ExternalName".to_owned()),
        external_name: Some(dns_name.to_owned()),
        ..ServiceSpec::default()
    };
    Some(Service { metadata, spec: Some(spec), status: None })
}
