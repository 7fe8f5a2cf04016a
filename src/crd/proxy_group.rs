//! ProxyGroup.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Tags, digest};

/// A pool of proxy pods that carries tailnet hosts.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "tailport.dev",
    version = "v1alpha1",
    kind = "ProxyGroup",
    doc = "A pool of proxy pods that carries tailnet hosts.",
    category = "tailport",
    derive = "PartialEq",
    status = "ProxyGroupStatus",
    scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.replicas"),
    validation = Rule::new("self.metadata.name.matches('^[a-z0-9-]{1,43}$')").message("the name must be a DNS label of at most 43 characters"),
    printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Hosts", type_ = "integer", json_path = ".status.hosts"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = Rule::new("has(self.controlServer) == has(oldSelf.controlServer)").message("controlServer cannot be added or removed; make a new group"))]
#[serde(rename_all = "camelCase")]
pub struct ProxyGroupSpec {
    /// What the group carries. An ingress group takes traffic from the tailnet to Services.
    #[serde(rename = "type")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("type cannot change; make a new group"))]
    pub kind: GroupType,

    /// The number of proxy pods. At 0 the hosts stop, and keep their identities.
    #[serde(default = "default_replicas")]
    #[schemars(range(min = 0, max = 100))]
    pub replicas: i32,

    /// The tags of hosts that name none. The default is the installation's defaultTags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern(r"^tag:[a-zA-Z][a-zA-Z0-9-]*$")))]
    pub tags: Vec<String>,

    /// The namespaces that may use the group, besides the operator's. An empty selector is all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_namespaces: Option<LabelSelector>,

    /// The tags that those namespaces may ask for, besides the group's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern(r"^tag:[a-zA-Z][a-zA-Z0-9-]*$")))]
    pub allowed_tags: Vec<String>,

    /// Whether those namespaces may expose ExternalName and selectorless Services, which can point anywhere.
    #[serde(default)]
    pub allow_external_backends: bool,

    /// Whether the control server may drop devices that stay offline. It applies to devices made from now on.
    #[serde(default)]
    pub ephemeral: bool,

    /// Puts the group on another tailnet than the installation's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("controlServer cannot change; make a new group"))]
    pub control_server: Option<ControlServer>,

    /// How long a pod that is told to stop keeps serving hosts that have open connections.
    #[serde(default = "default_drain_seconds")]
    #[schemars(range(max = 86400))]
    pub drain_seconds: u32,
}

fn default_replicas() -> i32 {
    2
}

fn default_drain_seconds() -> u32 {
    20
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum GroupType {
    #[default]
    Ingress,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlServer {
    /// The control server's URL. The default is Tailscale's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(r"^(https?://[^\s@]+)?$"))]
    pub login_server: String,

    /// The base of its API, where that differs.
    #[serde(default, rename = "apiURL", skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(r"^(https?://[^\s@]+)?$"))]
    pub api_url: String,

    /// The Secret with the credentials, in the operator's namespace.
    #[schemars(pattern(r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub credentials_secret: String,
}

impl ControlServer {
    /// Tells tailnets apart. One server can hold many, so the credentials count too.
    pub fn tailnet(&self) -> String {
        format!("{:08x}", digest(&[self.login_server.trim_end_matches('/'), &self.credentials_secret]) >> 32)
    }
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyGroupStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The namespace of the installation that runs the group.
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub replicas: i32,
    #[serde(default)]
    pub ready_replicas: i32,
    /// How many hosts the group carries.
    #[serde(default)]
    pub hosts: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

impl ProxyGroup {
    pub fn tags(&self, default: &Tags) -> Tags {
        if self.spec.tags.is_empty() { default.clone() } else { Tags::from_checked(&self.spec.tags) }
    }

    /// Its control server, unless that is the installation's tailnet after all.
    pub fn other_tailnet(&self, installation: &ControlServer) -> Option<&ControlServer> {
        self.spec.control_server.as_ref().filter(|server| server.tailnet() != installation.tailnet())
    }

    pub fn is_going(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}
