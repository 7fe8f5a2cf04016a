//! The changes to a Service and to its proxy's Secret when a device moves between the two operators.
//!
//! The official operator cleans up only Services that have its finalizer, and finds a device only through its Secret.
//! So one write removes both the finalizer and the annotations. The Secret's data is moved to other keys, where it
//! stays for an undo.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Secret, Service};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{FINALIZER, PREFIX, PROXY_GROUP, Strings, is_exposed, is_load_balancer, make_our_load_balancer, translate};
use crate::crd::{EngineState, Identity, names};
use crate::source::is_our_load_balancer;

const HIDDEN_PREFIX: &str = "tailport.";
const TAILSCALE_SERVERS: [&str; 3] = ["", "https://controlplane.tailscale.com", "https://login.tailscale.com"];

/// The Service's original settings. They are saved in an annotation, so that an interrupted run can be finished or
/// undone.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Original {
    annotations: Strings,
    load_balancer: Option<LoadBalancer>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LoadBalancer {
    source_ranges: Option<Vec<String>>,
    allocate_node_ports: Option<bool>,
    external_traffic_policy: Option<String>,
}

/// Selects the StatefulSet and the Secret of a Service's proxy.
pub fn proxy_selector(service: &Service) -> String {
    let (name, namespace) = (service.name_any(), service.namespace().unwrap_or_default());
    format!(
        "{PREFIX}managed=true,{PREFIX}parent-resource-type=svc,{PREFIX}parent-resource={name},{PREFIX}parent-resource-ns={namespace}"
    )
}

/// Whether a Service asks anything of tailport.
pub fn is_ours(service: &Service) -> bool {
    is_our_load_balancer(service) || service.annotations().keys().any(|key| key.starts_with(names::PREFIX))
}

impl Original {
    pub fn recorded(service: &Service) -> Option<Self> {
        serde_json::from_str(service.annotations().get(names::ADOPT_RECORD)?).ok()
    }

    pub fn of(service: &Service) -> Result<Self, &'static str> {
        if let Some(recorded) = Self::recorded(service) {
            return Ok(recorded);
        }
        let spec = service.spec.clone().unwrap_or_default();
        if !is_exposed(service) {
            return Err("the official operator does not expose it; for egress, use tailport migrate");
        } else if service.annotations().contains_key(PROXY_GROUP) {
            return Err("it is on a ProxyGroup, so it has no device of its own; use tailport migrate");
        } else if is_ours(service) {
            return Err("it has annotations of tailport's already; remove them first");
        }
        let mut annotations = service.annotations().clone();
        annotations.retain(|key, _| key.starts_with(PREFIX));
        let load_balancer = is_load_balancer(service).then_some(LoadBalancer {
            source_ranges: spec.load_balancer_source_ranges,
            allocate_node_ports: spec.allocate_load_balancer_node_ports,
            external_traffic_policy: spec.external_traffic_policy,
        });
        Ok(Self { annotations, load_balancer })
    }

    pub fn is_load_balancer(&self) -> bool {
        self.load_balancer.is_some()
    }

    /// Makes the Service belong to neither operator. A load balancer becomes a ClusterIP, because only a change of type
    /// can change its class.
    pub fn detach(&self, service: &mut Service) {
        service.finalizers_mut().retain(|finalizer| finalizer != FINALIZER);
        service.annotations_mut().retain(|key, _| !key.starts_with(PREFIX) && !key.starts_with(names::PREFIX));
        service
            .annotations_mut()
            .insert(names::ADOPT_RECORD.to_owned(), serde_json::to_string(self).unwrap_or_default());
        if self.is_load_balancer()
            && let Some(spec) = &mut service.spec
        {
            spec.type_ = Some("ClusterIP".to_owned());
            (spec.load_balancer_class, spec.load_balancer_source_ranges, spec.external_traffic_policy) =
                (None, None, None);
            (spec.allocate_load_balancer_node_ports, spec.health_check_node_port) = (None, None);
            spec.ports.iter_mut().flatten().for_each(|port| port.node_port = None);
        }
    }

    /// `tags` are the official operator's default tags, if they differ from tailport's.
    pub fn give_to_tailport(&self, service: &mut Service, hostname: &str, tags: Option<&str>) {
        let mut theirs = Service::default();
        theirs.metadata.annotations = Some(self.annotations.clone());
        let annotations = service.annotations_mut();
        annotations.extend(tags.map(|tags| (names::TAGS.to_owned(), tags.to_owned())));
        annotations.extend(translate(&theirs));
        annotations.insert(names::HOSTNAME.to_owned(), hostname.to_owned());
        if let Some(load_balancer) = &self.load_balancer {
            make_our_load_balancer(service);
            service.spec.get_or_insert_default().load_balancer_source_ranges.clone_from(&load_balancer.source_ranges);
        }
    }

    pub fn give_back(&self, service: &mut Service) {
        service.annotations_mut().remove(names::ADOPT_RECORD);
        service.annotations_mut().extend(self.annotations.clone());
        if let Some((spec, load_balancer)) = service.spec.as_mut().zip(self.load_balancer.clone()) {
            spec.type_ = Some("LoadBalancer".to_owned());
            spec.load_balancer_class = Some(super::CLASS.to_owned());
            spec.load_balancer_source_ranges = load_balancer.source_ranges;
            spec.allocate_load_balancer_node_ports = load_balancer.allocate_node_ports;
            spec.external_traffic_policy = load_balancer.external_traffic_policy;
        }
    }
}

/// The device in an official proxy's Secret, before or after `hide_device`.
pub struct Device {
    pub id: String,
    pub dns_name: String,
    pub addresses: Vec<String>,
    pub identity: Identity,
    control_url: String,
}

fn is_store_key(key: &str) -> bool {
    key.starts_with('_') || key.starts_with("profile-")
}

impl Device {
    pub fn of(secret: &Secret, owner: &str) -> Result<Self, &'static str> {
        let mut secret = secret.clone();
        unhide_device(&mut secret, None);
        let data = secret.data.unwrap_or_default();
        let text =
            |key: &str| data.get(key).map(|value| String::from_utf8_lossy(&value.0).into_owned()).unwrap_or_default();
        let state: EngineState = data.clone().into_iter().filter(|(key, _)| is_store_key(key)).collect();
        let profile: Value = serde_json::from_str(&text(&text("_current-profile"))).unwrap_or_default();
        let device = Self {
            id: text("device_id"),
            dns_name: text("device_fqdn").trim_end_matches('.').to_owned(),
            addresses: serde_json::from_str(&text("device_ips")).unwrap_or_default(),
            identity: Identity { owner: Some(owner.to_owned()), state, ..Identity::default() },
            control_url: profile["ControlURL"].as_str().unwrap_or_default().to_owned(),
        };
        let is_complete = device.identity.usable_machine_key().is_some() && !device.dns_name.is_empty();
        is_complete
            .then_some(device)
            .ok_or("its proxy has not logged in, so there is no device to keep; use tailport migrate")
    }

    /// The name that the control server assigned, which clients use.
    pub fn hostname(&self) -> &str {
        self.dns_name.split('.').next().unwrap_or_default()
    }

    pub fn is_on(&self, login_server: &str) -> bool {
        let both = [self.control_url.as_str(), login_server].map(|url| url.trim_end_matches('/'));
        both[0] == both[1] || both.iter().all(|url| TAILSCALE_SERVERS.contains(url))
    }
}

/// Renames the Secret's keys, so that the official operator can neither run the device nor delete it.
pub fn hide_device(secret: &mut Secret) {
    let rename = |(key, value): (String, ByteString)| {
        (if is_store_key(&key) || key.starts_with("device_") { format!("{HIDDEN_PREFIX}{key}") } else { key }, value)
    };
    let (hidden, rest): (BTreeMap<_, _>, BTreeMap<_, _>) =
        secret.data.take().into_iter().flatten().partition(|(key, _)| key.starts_with(HIDDEN_PREFIX));
    // Keys that were put aside earlier win. They belong to the device, and a proxy that started later wrote its own.
    secret.data = Some(rest.into_iter().map(rename).chain(hidden).collect());
}

/// Undoes `hide_device`. `newer` is the same device's state as tailport last saved it.
pub fn unhide_device(secret: &mut Secret, newer: Option<&Identity>) {
    let data = secret.data.get_or_insert_default();
    let hidden: Vec<_> = data.extract_if(.., |key, _| key.starts_with(HIDDEN_PREFIX)).collect();
    data.extend(hidden.into_iter().map(|(key, value)| (key.trim_start_matches(HIDDEN_PREFIX).to_owned(), value)));
    data.extend(newer.into_iter().flat_map(|identity| identity.state.clone()));
}
