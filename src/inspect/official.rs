//! Recognises the settings of Tailscale's official operator.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::crd::names;

pub const API_GROUP: &str = "tailscale.com";
pub const PREFIX: &str = "tailscale.com/";
/// Its load balancer class, and the default name of its IngressClass.
pub const CLASS: &str = crate::source::suspended::OFFICIAL_CLASS;
/// The prefix as it is written in YAML, in a JSON pointer, and in Helm's `--set`.
pub const SPELLINGS: [&str; 3] = [PREFIX, "tailscale.com~1", "tailscale\\.com/"];
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// What the cluster or `adopt` writes. It may repeat settings that are gone.
pub const NOT_WRITTEN: [&str; 6] =
    [LAST_APPLIED, names::ADOPT_RECORD, "status", "managedFields", "finalizers", "ownerReferences"];

/// What follows the prefix in the labels of its pods.
pub const POD_LABELS: [&str; 5] =
    ["managed", "parent-resource", "parent-resource-ns", "parent-resource-type", "connector"];
pub const FORWARD: &str = "experimental-forward-cluster-traffic-via-ingress";
/// The other names that it reads. The tailnet's policy has the same prefix, so an unknown name is not its setting.
const NAMES: [&str; 15] = [
    "expose",
    "hostname",
    "tags",
    "proxy-group",
    "proxy-class",
    "tailnet-ip",
    "tailnet-fqdn",
    "ts-tailnet-target-ip",
    "funnel",
    "http-redirect",
    "http-endpoint",
    FORWARD,
    "share-acme-account",
    "ts-ingress",
    "v1alpha1",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    LoadBalancer,
    Ingress,
}

impl Class {
    /// tailport's class of this kind.
    pub fn ours(self) -> &'static str {
        match self {
            Self::LoadBalancer => names::LOAD_BALANCER_CLASS,
            Self::Ingress => names::INGRESS_CLASS,
        }
    }
}

/// The other names that its IngressClass has.
#[derive(Default)]
pub struct OfficialClasses(pub BTreeSet<String>);

impl OfficialClasses {
    pub fn has(&self, class: Class, name: &str) -> bool {
        name == CLASS || class == Class::Ingress && self.0.contains(name)
    }
}

/// What follows the prefix in each of the text's annotations, labels and API versions. URLs do not count.
pub fn names_in(text: &str) -> impl Iterator<Item = &str> {
    let found = SPELLINGS.into_iter().flat_map(|prefix| text.match_indices(prefix));
    found.filter_map(|(at, prefix)| {
        let (before, rest) = (&text[..at], &text[at + prefix.len()..]);
        let name = rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').next()?;
        let is_url = prefix == PREFIX && before.ends_with(|c: char| c.is_ascii_alphanumeric() || "./-@".contains(c));
        (!is_url && (NAMES.contains(&name) || POD_LABELS.contains(&name))).then_some(name)
    })
}

/// The kind of class that a field names. Charts spell these fields in many ways, and a plain `className` is an
/// Ingress's only if something around it says so.
pub fn class_field(key: &str, is_near_ingress: bool) -> Option<Class> {
    let key = key.to_ascii_lowercase().replace(['_', '-', '.'], "");
    if key.ends_with("loadbalancerclass") {
        return Some(Class::LoadBalancer);
    }
    let is_ingress = key.ends_with("ingressclass") || key.ends_with("ingressclassname");
    (is_ingress || is_near_ingress && ["class", "classname"].contains(&key.as_str())).then_some(Class::Ingress)
}

/// The first field anywhere in a value that is the official operator's.
pub fn first_field(value: &Value) -> Option<&str> {
    match value {
        Value::Array(items) => items.iter().find_map(first_field),
        Value::Object(fields) => {
            fields.iter().filter(|(key, _)| !NOT_WRITTEN.contains(&key.as_str())).find_map(|(key, value)| {
                let is_key = key.starts_with(PREFIX) && names_in(key).next().is_some();
                let is_kind = key == "apiVersion" && value.as_str().is_some_and(|text| text.starts_with(PREFIX));
                let is_class = value == CLASS && class_field(key, key == "className").is_some();
                if is_key || is_kind || is_class { Some(key.as_str()) } else { first_field(value) }
            })
        }
        _ => None,
    }
}
