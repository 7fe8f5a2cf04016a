//! The changes to an object when its device moves between the two operators.
//!
//! The official operator cleans up only objects that have its finalizer. So one write takes from a Service or an
//! Ingress both the finalizer and what made it that operator's. A Connector cannot stop being that operator's, but is left
//! alone while it names a ProxyClass that does not exist.

pub mod device;

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::convert::{self, Facts};
use super::{EXPOSE, FINALIZER, Options, PROXY_GROUP};
use crate::crd::names;
use crate::inspect::manifests::text_at;
use crate::inspect::official::{CLASS, PREFIX};
use crate::model::first_label;
use crate::source::SOURCE_RANGES;
use crate::source::ingress::nginx;

/// The class of an Ingress, or the ProxyClass of a Connector, that no controller is to act on.
const PAUSED: &str = "tailport-adoption";
pub const MANAGED: &str = "tailscale.com/managed=true";

type Strings = BTreeMap<String, String>;

/// Why an object cannot be adopted.
#[derive(Debug, thiserror::Error)]
pub enum NotAdoptable {
    /// No client depends on its device.
    #[error("the official operator runs no device for it")]
    NotExposed,
    #[error("it is for egress, and lists no ports; list them, or use tailport migrate")]
    NoPorts,
    #[error("{0}")]
    Unsupported(&'static str),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
pub enum Kind {
    #[default]
    Service,
    Ingress,
    Connector,
}

impl Kind {
    fn label(self) -> &'static str {
        match self {
            Self::Service => "svc",
            Self::Ingress => "ingress",
            Self::Connector => "connector",
        }
    }

    fn class_field(self) -> &'static str {
        match self {
            Self::Service => "loadBalancerClass",
            Self::Ingress => "ingressClassName",
            Self::Connector => "proxyClass",
        }
    }
}

/// An object for which the official operator runs a proxy.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct OfficialParent {
    pub kind: Kind,
    /// None for a Connector.
    pub namespace: Option<String>,
    pub name: String,
}

impl OfficialParent {
    /// From the labels of a proxy's StatefulSet.
    pub fn of_proxy(labels: &Strings) -> Option<Self> {
        let label = |suffix: &str| labels.get(&format!("{PREFIX}parent-resource{suffix}")).cloned();
        let kind = *Kind::value_variants().iter().find(|kind| label("-type").as_deref() == Some(kind.label()))?;
        Some(Self { kind, namespace: label("-ns").filter(|_| kind != Kind::Connector), name: label("")? })
    }

    /// Selects the StatefulSet and the Secret of its proxy.
    pub fn proxy_selector(&self) -> String {
        let namespace = self.namespace.as_ref().map(|namespace| format!(",{PREFIX}parent-resource-ns={namespace}"));
        let (kind, name, namespace) = (self.kind.label(), &self.name, namespace.unwrap_or_default());
        format!("{MANAGED},{PREFIX}parent-resource-type={kind},{PREFIX}parent-resource={name}{namespace}")
    }

    pub fn full_name(&self) -> String {
        self.namespace.as_ref().map_or_else(|| self.name.clone(), |namespace| format!("{namespace}/{}", self.name))
    }

    pub fn title(&self) -> String {
        format!("{:?} {}", self.kind, self.full_name())
    }
}

/// The object's original settings. They are saved in an annotation, so that an interrupted run can be finished or
/// undone.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OriginalSettings {
    #[serde(skip)]
    kind: Kind,
    annotations: Strings,
    load_balancer: Option<LoadBalancer>,
    /// An Ingress's class, or a Connector's ProxyClass.
    #[serde(skip_serializing_if = "Option::is_none")]
    class: Option<String>,
    /// Set for an egress Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    external_name: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LoadBalancer {
    source_ranges: Option<Vec<String>>,
    allocate_node_ports: Option<bool>,
    external_traffic_policy: Option<String>,
}

fn annotations_of(object: &Value) -> Strings {
    Strings::deserialize(&object["metadata"]["annotations"]).unwrap_or_default()
}

fn edit_annotations(object: &mut Value, change: impl FnOnce(&mut Strings)) {
    let mut annotations = annotations_of(object);
    change(&mut annotations);
    object["metadata"]["annotations"] = json!(annotations);
}

/// Sets fields of the spec, and removes those whose value is null.
fn set<const N: usize>(object: &mut Value, fields: [(&str, Value); N]) {
    if let Some(spec) = object["spec"].as_object_mut() {
        spec.extend(fields.map(|(key, value)| (key.to_owned(), value)));
        spec.retain(|_, value| !value.is_null());
    }
}

/// Whether a Service or an Ingress asks anything of tailport.
pub fn is_ours(object: &Value) -> bool {
    object["spec"]["loadBalancerClass"] == names::LOAD_BALANCER_CLASS
        || annotations_of(object).keys().any(|key| key.starts_with(names::PREFIX))
}

impl OriginalSettings {
    pub fn recorded(kind: Kind, object: &Value) -> Option<Self> {
        Some(Self { kind, ..serde_json::from_str(annotations_of(object).get(names::ADOPT_RECORD)?).ok()? })
    }

    pub fn of(kind: Kind, object: &Value) -> Result<Self, NotAdoptable> {
        if let Some(recorded) = Self::recorded(kind, object) {
            return Ok(recorded);
        }
        let (spec, mut annotations) = (&object["spec"], annotations_of(object));
        let is_load_balancer = spec["loadBalancerClass"] == CLASS;
        let is_egress = kind == Kind::Service && convert::is_egress(&object["metadata"]["annotations"]);
        if is_egress && spec["ports"][0].is_null() {
            return Err(NotAdoptable::NoPorts);
        } else if kind == Kind::Service
            && !is_egress
            && !is_load_balancer
            && annotations.get(EXPOSE).is_none_or(|value| value != "true")
        {
            return Err(NotAdoptable::NotExposed);
        } else if annotations.contains_key(PROXY_GROUP) {
            return Err(NotAdoptable::Unsupported(
                "it is on a ProxyGroup, so it has no device of its own; use tailport migrate",
            ));
        } else if is_ours(object) {
            return Err(NotAdoptable::Unsupported("it already has tailport.dev/ annotations; remove them first"));
        } else if spec["replicas"].as_i64() > Some(1) {
            return Err(NotAdoptable::Unsupported(
                "it has several devices, and only one can move; set its replicas to 1",
            ));
        } else if !text_at(spec, "/tailnet").is_empty() {
            return Err(NotAdoptable::Unsupported("it is on another tailnet; use tailport migrate"));
        }
        annotations.retain(|key, _| key.starts_with(PREFIX) || kind == Kind::Ingress && key.starts_with(nginx::PREFIX));
        let load_balancer = is_load_balancer.then(|| LoadBalancer {
            source_ranges: Vec::deserialize(&spec["loadBalancerSourceRanges"]).ok(),
            allocate_node_ports: spec["allocateLoadBalancerNodePorts"].as_bool(),
            external_traffic_policy: spec["externalTrafficPolicy"].as_str().map(str::to_owned),
        });
        let class = spec[kind.class_field()].as_str().filter(|_| kind != Kind::Service).map(str::to_owned);
        let external_name = is_egress.then(|| spec["externalName"].as_str().unwrap_or("placeholder").to_owned());
        Ok(Self { kind, annotations, load_balancer, class, external_name })
    }

    pub fn is_egress(&self) -> bool {
        self.external_name.is_some()
    }

    pub fn is_load_balancer(&self) -> bool {
        self.load_balancer.is_some()
    }

    pub fn has_source_ranges(&self, object: &Value) -> bool {
        self.load_balancer.as_ref().is_some_and(|original| {
            original.source_ranges.iter().flatten().next().is_some()
                || annotations_of(object).contains_key(SOURCE_RANGES)
        })
    }

    /// The name that the object asks the control server for, unless that is the default one.
    pub fn asked_name(&self, object: &Value) -> Option<String> {
        let asked = match self.kind {
            Kind::Service => self.annotations.get("tailscale.com/hostname")?,
            Kind::Ingress => first_label(object.pointer("/spec/tls/0/hosts/0")?.as_str()?),
            Kind::Connector => object["spec"]["hostname"].as_str()?,
        };
        Some(asked.to_ascii_lowercase())
    }

    fn record(&self) -> (String, String) {
        (names::ADOPT_RECORD.to_owned(), json!(self).to_string())
    }

    /// Makes neither operator act on the object. A load balancer becomes a ClusterIP, because only a change of type can
    /// change its class.
    pub fn detach(&self, object: &mut Value) {
        if self.kind != Kind::Connector
            && let Some(finalizers) = object.pointer_mut("/metadata/finalizers").and_then(Value::as_array_mut)
        {
            finalizers.retain(|finalizer| finalizer != FINALIZER);
        }
        edit_annotations(object, |annotations| {
            annotations.retain(|key, _| !key.starts_with(PREFIX) && !key.starts_with(names::PREFIX));
            annotations.extend([self.record()]);
        });
        if self.kind != Kind::Service {
            set(object, [(self.kind.class_field(), PAUSED.into())]);
        } else if self.is_load_balancer() {
            let of_load_balancer = [
                "loadBalancerClass",
                "loadBalancerSourceRanges",
                "externalTrafficPolicy",
                "allocateLoadBalancerNodePorts",
                "healthCheckNodePort",
            ];
            set(object, of_load_balancer.map(|field| (field, Value::Null)));
            set(object, [("type", "ClusterIP".into())]);
            convert::remove_from_ports(object, &["nodePort"]);
        }
    }

    /// The object as tailport's, and what stands in the way of that. For a Connector it is a new object. `tags` are the
    /// official operator's default tags, if they differ from tailport's.
    pub fn for_tailport(&self, object: &Value, hostname: &str, tags: Option<&str>) -> (Value, Vec<String>) {
        let mut theirs = object.clone();
        self.detach(&mut theirs);
        self.give_back(&mut theirs);
        let options = Options { ingress_classes: Vec::from_iter(self.class.clone()), ..Options::default() };
        let (mut ours, obstacles) = convert::live_object(&theirs, &Facts::of([], &options));
        if self.kind == Kind::Connector {
            ours = json!({
                "apiVersion": ours["apiVersion"], "kind": "Connector", "metadata": {"name": ours["metadata"]["name"]},
                "spec": ours["spec"],
            });
            // The device brings its approvals. A route that an admin has not approved must stay that way.
            set(&mut ours, [("hostname", hostname.into()), ("approveRoutes", false.into())]);
            if let Some(tags) = tags.filter(|_| ours["spec"]["tags"][0].is_null()) {
                set(&mut ours, [("tags", tags.split(',').map(str::trim).collect())]);
            }
        } else {
            ours["metadata"]["labels"] = object["metadata"]["labels"].clone();
            edit_annotations(&mut ours, |annotations| {
                annotations.insert(names::HOSTNAME.to_owned(), hostname.to_owned());
                if let Some(tags) = tags {
                    annotations.entry(names::TAGS.to_owned()).or_insert_with(|| tags.to_owned());
                }
            });
        }
        // The control server may have given the device another name than the Ingress asked for.
        let asked = text_at(&ours, "/spec/tls/0/hosts/0").to_owned();
        if !asked.is_empty() && first_label(&asked) != hostname {
            convert::rename_host(&mut ours["spec"], &asked, hostname);
        }
        edit_annotations(&mut ours, |annotations| annotations.extend([self.record()]));
        (ours, obstacles)
    }

    pub fn give_back(&self, object: &mut Value) {
        edit_annotations(object, |annotations| {
            annotations.remove(names::ADOPT_RECORD);
            annotations.extend(self.annotations.clone());
        });
        if self.kind != Kind::Service {
            set(object, [(self.kind.class_field(), json!(self.class))]);
        } else if let Some(name) = &self.external_name {
            set(
                object,
                ["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy", "internalTrafficPolicy"]
                    .map(|field| (field, Value::Null)),
            );
            set(object, [("type", "ExternalName".into()), ("externalName", name.as_str().into())]);
        } else if let Some(original) = &self.load_balancer {
            let fields = [
                ("type", "LoadBalancer".into()),
                ("loadBalancerClass", CLASS.into()),
                ("loadBalancerSourceRanges", json!(original.source_ranges)),
                ("allocateLoadBalancerNodePorts", json!(original.allocate_node_ports)),
                ("externalTrafficPolicy", json!(original.external_traffic_policy)),
            ];
            set(object, fields);
        }
    }
}
