//! ProxyClass. Its fields have the same names as in Tailscale's operator, so that a class can be copied from there.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, LocalObjectReference, PodDNSConfig, PodSecurityContext, ResourceRequirements, SecurityContext,
    Toleration, TopologySpreadConstraint,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::PortRange;

type Strings = BTreeMap<String, String>;

#[derive(CustomResource, JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "tailport.dev",
    version = "v1alpha1",
    kind = "ProxyClass",
    plural = "proxyclasses",
    doc = "Settings for the pods of the ProxyGroups that name it.",
    category = "tailport",
    derive = "PartialEq",
    status = "ProxyClassStatus",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct ProxyClassSpec {
    pub stateful_set: Option<StatefulSetSettings>,
    pub tailscale: Option<TailscaleSettings>,
    /// Orders the tailnet's certificates from Let's Encrypt's staging service.
    pub use_lets_encrypt_staging_environment: Option<bool>,
    /// With enable: true, each group gets a Service for its metrics. With serviceMonitor.enable: true it also gets a
    /// ServiceMonitor, which has the labels in serviceMonitor.labels.
    pub metrics: Option<Untyped>,
    /// Gives each host an address and a port at which peers can reach it directly.
    pub static_endpoints: Option<StaticEndpoints>,
    /// Runs the proxies on their nodes' network, which the restricted Pod Security level forbids.
    pub host_network: Option<bool>,
}

impl ProxyClass {
    pub fn has_metrics(&self) -> bool {
        self.spec.metrics.as_ref().is_some_and(|metrics| metrics.0["enable"] == true)
    }

    /// The ServiceMonitor's labels, if the class asks for one.
    pub fn service_monitor(&self) -> Option<Strings> {
        let monitor = &self.spec.metrics.as_ref()?.0["serviceMonitor"];
        let labels = monitor["labels"].as_object().into_iter().flatten();
        let text = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        (monitor["enable"] == true).then(|| labels.map(|(key, value)| (key.clone(), text(value))).collect())
    }

    pub fn node_ports(&self) -> Option<&NodePorts> {
        self.spec.static_endpoints.as_ref().map(|endpoints| &endpoints.node_port)
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StaticEndpoints {
    pub node_port: NodePorts,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodePorts {
    /// Ranges inside the cluster's NodePort range, with one port for each host.
    #[schemars(length(min = 1))]
    pub ports: Vec<PortRange>,
    /// The labels of the nodes whose addresses are advertised. The default is all nodes.
    pub selector: Option<Strings>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatefulSetSettings {
    /// Extra labels.
    pub labels: Option<Strings>,
    /// Extra annotations.
    pub annotations: Option<Strings>,
    pub pod: Option<PodSettings>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSettings {
    /// Extra labels.
    pub labels: Option<Strings>,
    /// Extra annotations.
    pub annotations: Option<Strings>,
    /// The proxy's container.
    pub tailscale_container: Option<ContainerSettings>,
    /// Has no effect, as there is no init container.
    pub tailscale_init_container: Option<Untyped>,
    /// Merged into the default, which meets the restricted Pod Security level.
    pub security_context: Option<PodSecurityContext>,
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
    pub affinity: Option<Affinity>,
    /// As in Kubernetes.
    pub node_name: Option<String>,
    /// As in Kubernetes.
    pub node_selector: Option<Strings>,
    pub tolerations: Option<Vec<Toleration>>,
    /// Replaces the default spread over nodes.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// As in Kubernetes.
    pub priority_class_name: Option<String>,
    /// As in Kubernetes.
    #[schemars(pattern(r"^(ClusterFirstWithHostNet|ClusterFirst|Default|None)$"))]
    pub dns_policy: Option<String>,
    pub dns_config: Option<PodDNSConfig>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerSettings {
    /// Extra environment variables.
    pub env: Option<Vec<Variable>>,
    /// An image of tailport, not of Tailscale.
    pub image: Option<String>,
    /// As in Kubernetes.
    #[schemars(pattern(r"^(Always|Never|IfNotPresent)$"))]
    pub image_pull_policy: Option<String>,
    pub resources: Option<ResourceRequirements>,
    /// Merged into the default, which meets the restricted Pod Security level.
    pub security_context: Option<SecurityContext>,
    /// Has no effect.
    pub debug: Option<Untyped>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    /// The variable's name.
    #[schemars(pattern(r"^[-._a-zA-Z][-._a-zA-Z0-9]*$"))]
    pub name: String,
    /// Its value.
    pub value: Option<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TailscaleSettings {
    /// Lets an egress group reach the tailnet's subnet routes.
    pub accept_routes: Option<bool>,
}

/// An object with any fields. A stricter schema would refuse classes that are already stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Untyped(serde_json::Value);

impl JsonSchema for Untyped {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Untyped".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProxyClassStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}
