//! Translates the objects of Tailscale's official operator for tailport. This module does no I/O.

pub mod adoption;
pub mod migration;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;

use crate::crd::names;
use crate::source::SOURCE_RANGES;

pub const API_GROUP: &str = "tailscale.com";
const PREFIX: &str = "tailscale.com/";
const CLASS: &str = "tailscale";
const FINALIZER: &str = "tailscale.com/finalizer";
const EXPOSE: &str = "tailscale.com/expose";
const PROXY_GROUP: &str = "tailscale.com/proxy-group";
const PROXY_CLASS: &str = "tailscale.com/proxy-class";

/// The official operator's Service annotations, each with tailport's equivalent.
const ANNOTATIONS: [(&str, &str); 7] = [
    (EXPOSE, names::EXPOSE),
    ("tailscale.com/hostname", names::HOSTNAME),
    ("tailscale.com/tags", names::TAGS),
    (PROXY_GROUP, names::PROXY_GROUP),
    ("tailscale.com/ts-tailnet-target-ip", names::TAILNET_TARGET),
    ("tailscale.com/tailnet-ip", names::TAILNET_TARGET),
    ("tailscale.com/tailnet-fqdn", names::TAILNET_TARGET),
];

pub const RANGES_WARNING: &str =
    "tailport enforces its source ranges against tailnet addresses, where the official operator ignores them";

type Strings = BTreeMap<String, String>;

fn is_load_balancer(service: &Service) -> bool {
    service.spec.as_ref().and_then(|spec| spec.load_balancer_class.as_deref()) == Some(CLASS)
}

pub fn has_source_ranges(service: &Service) -> bool {
    let field = service.spec.as_ref().and_then(|spec| spec.load_balancer_source_ranges.as_ref());
    field.is_some_and(|ranges| !ranges.is_empty()) || service.annotations().contains_key(SOURCE_RANGES)
}

/// The official operator accepts only exactly "true". Another spelling must not expose a Service after the migration.
fn is_exposed(service: &Service) -> bool {
    is_load_balancer(service) || service.annotations().get(EXPOSE).is_some_and(|value| value == "true")
}

/// tailport's equivalents of the official annotations on a Service.
fn translate(service: &Service) -> Strings {
    let pair = |(theirs, ours): (&str, &str)| Some((ours.to_owned(), service.annotations().get(theirs)?.clone()));
    let mut ours: Strings = ANNOTATIONS.into_iter().filter_map(pair).collect();
    ours.retain(|key, value| !value.is_empty() && (key != names::EXPOSE || value == "true"));
    ours
}

fn make_our_load_balancer(service: &mut Service) {
    let spec = service.spec.get_or_insert_default();
    spec.type_ = Some("LoadBalancer".to_owned());
    spec.load_balancer_class = Some(names::LOAD_BALANCER_CLASS.to_owned());
    spec.allocate_load_balancer_node_ports = Some(false);
    spec.health_check_node_port = None;
    spec.ports.iter_mut().flatten().for_each(|port| port.node_port = None);
}
