//! ProxyGroup.

use std::ops::RangeInclusive;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{EgressRoute, names};
use crate::model::{ApiServerMode, Tags, digest};

/// A pool of proxy pods that runs tailnet hosts.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "tailport.dev",
    version = "v1alpha1",
    kind = "ProxyGroup",
    doc = "A pool of proxy pods that runs tailnet hosts.",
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
    printcolumn(name = "URL", type_ = "string", json_path = ".status.url"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = Rule::new("has(self.controlServer) == has(oldSelf.controlServer)").message("controlServer cannot be added or removed; make a new group"))]
#[x_kube(validation = Rule::new("!has(self.hostnamePrefix) || size(self.hostnamePrefix) <= (self.replicas > 10 ? 60 : 61)").message("hostnamePrefix, a hyphen and the ordinal must fit in 63 characters"))]
#[x_kube(validation = Rule::new("!has(self.kubeAPIServer) || self.type == 'kube-apiserver'").message("kubeAPIServer is only for a group of type kube-apiserver"))]
#[x_kube(validation = Rule::new("!has(self.tls) || self.type == 'ingress'").message("tls is only for a group of type ingress"))]
#[x_kube(validation = Rule::new("!has(self.domains) || self.type == 'ingress'").message("domains is only for a group of type ingress"))]
#[x_kube(validation = Rule::new("!has(self.startPage) || self.type == 'ingress'").message("startPage is only for a group of type ingress"))]
#[x_kube(validation = Rule::new("!has(self.tenants) || self.type != 'kube-apiserver'").message("tenants is only for a group of type ingress or egress"))]
#[x_kube(validation = Rule::new("!has(self.publishAs) || self.type == 'ingress'").message("publishAs is only for a group of type ingress"))]
#[x_kube(validation = Rule::new("(has(self.publishAs) && self.publishAs == 'Service') == (has(oldSelf.publishAs) && oldSelf.publishAs == 'Service')").message("publishAs cannot change; make a new group"))]
#[x_kube(validation = Rule::new("!has(self.sharedHosts) || has(self.publishAs) && self.publishAs == 'Service'").message("sharedHosts needs publishAs: Service"))]
#[serde(rename_all = "camelCase")]
pub struct ProxyGroupSpec {
    /// ingress (from the tailnet to Services), egress (from pods to the tailnet) or kube-apiserver.
    #[serde(rename = "type")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("type cannot change; make a new group"))]
    pub kind: GroupType,

    /// Whether each host is a device, or a Tailscale Service that all replicas serve. The default is Device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publish_as: Option<PublishAs>,

    /// The hosts whose Tailscale Services other installations may serve too. A * stands for any characters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 500), inner(length(max = 63), pattern(r"^[a-zA-Z0-9*-]+$")))]
    pub shared_hosts: Vec<String>,

    /// The number of proxy pods. At 0 the hosts stop. They keep their identities, except a replica's own host.
    #[serde(default = "default_replicas")]
    #[schemars(range(min = 0, max = 100))]
    pub replicas: i32,

    /// The tags for hosts that do not set tags. The default is the Helm value defaultTags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern(r"^tag:[a-zA-Z][a-zA-Z0-9-]*$")))]
    pub tags: Vec<String>,

    /// The ProxyClass for the group's pods. The default is the Helm value defaultProxyClass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_class: Option<String>,

    /// Where each replica is a device, its name is this and its ordinal. The default is the group's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 62), pattern(r"^[a-z0-9][a-z0-9-]*$"))]
    pub hostname_prefix: Option<String>,

    #[serde(rename = "kubeAPIServer", skip_serializing_if = "Option::is_none")]
    pub kube_api_server: Option<ApiServerSettings>,

    /// The namespaces that may use the group, besides the operator's. An empty selector matches all namespaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_namespaces: Option<LabelSelector>,

    /// The tags that the allowed namespaces may ask for, besides the group's own tags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern(r"^tag:[a-zA-Z][a-zA-Z0-9-]*$")))]
    pub allowed_tags: Vec<String>,

    /// Whether the allowed namespaces may expose Services that can point anywhere: ExternalNames, and those with no
    /// selector or with a hand-written EndpointSlice.
    #[serde(default)]
    pub allow_external_backends: bool,

    /// Whether allowExternalBackends also applies to an administrator's route to a Service in another namespace.
    /// The default is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strict_backends: Option<bool>,

    /// Whether the allowed namespaces may open routes to the internet with Funnel. The default is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_funnel: Option<bool>,
    /// Your own domains. A name under one of them gets a DNS record on the tailnet, and the group's certificate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20), inner(length(max = 300)))]
    pub domains: Vec<String>,
    /// A page that lists the group's routes that the caller can open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_page: Option<StartPage>,
    /// A certificate for the group's hosts, usually a wildcard.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<GroupTls>,
    /// Rules for the allowed namespaces. The first entry that selects a namespace applies to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub tenants: Vec<Tenant>,

    /// Whether the control server may delete devices that stay offline. A change applies only to new devices.
    #[serde(default)]
    pub ephemeral: bool,

    /// Puts the group on a different tailnet from the rest of the installation.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("controlServer cannot change; make a new group"))]
    pub control_server: Option<ControlServer>,

    /// UDP ports for WireGuard, one for each host. A ProxyClass with hostNetwork or staticEndpoints sets a default
    /// range.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("!has(self.endPort) || self.endPort >= self.port && self.endPort - self.port < 1000").message("endPort must be at least port, and at most 999 above it"))]
    pub wireguard_ports: Option<PortRange>,

    /// How long a terminating pod keeps serving hosts that have open connections.
    #[serde(default = "default_drain_seconds")]
    #[schemars(range(max = 86400))]
    pub drain_seconds: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupTls {
    /// A TLS Secret in the operator's namespace. Another namespace's route gets it only for the names under
    /// domains that it owns, and for other names that start with its host's name.
    #[schemars(length(max = 170), pattern(r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub secret_name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StartPage {
    /// The name of the page's host.
    #[schemars(pattern(r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"))]
    pub hostname: String,
}

/// The names, tags and quotas of some namespaces.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tenant {
    /// The namespaces that these rules apply to. An empty selector matches all namespaces.
    pub namespace_selector: LabelSelector,

    /// The tags that the namespaces may ask for, besides the group's own tags. The default is allowedTags.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(inner(pattern(r"^tag:[a-zA-Z][a-zA-Z0-9-]*$")))]
    pub tags: Option<Vec<String>>,

    /// The host names that the namespaces may use. In a name, * matches any text, and $(namespace) is the namespace's
    /// name. The default is all names.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 100), inner(length(max = 100), pattern(r"^([a-zA-Z0-9*-]|\$\(namespace\))+$")))]
    pub hostnames: Option<Vec<String>>,

    /// The DNS names that the namespaces may serve. They are written like hostnames.
    /// The default is all names without a wildcard.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 100), inner(length(max = 300), pattern(r"^([a-zA-Z0-9*.-]|\$\(namespace\))+$")))]
    pub domains: Option<Vec<String>>,
    /// The most hosts that each namespace may own in this group. Hosts in retention do not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_hosts: Option<u16>,

    /// The most routes that each namespace may have in this group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_routes: Option<u16>,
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
    Egress,
    KubeApiserver,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PublishAs {
    Device,
    Service,
}

impl GroupType {
    /// The ServiceAccount that the proxies impersonate, to read outside the operator's namespace.
    pub fn reader(self) -> Option<&'static str> {
        match self {
            Self::Ingress => Some(names::ENDPOINT_READER),
            Self::Egress => Some(names::POD_READER),
            Self::KubeApiserver => None,
        }
    }

    pub const ALL: [Self; 3] = [Self::Ingress, Self::Egress, Self::KubeApiserver];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
            Self::KubeApiserver => "kube-apiserver",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiServerSettings {
    /// auth impersonates the caller's tailnet identity, and noauth passes on the caller's own token.
    #[serde(default)]
    pub mode: ApiServerMode,

    /// The host's name. The default is the group's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"))]
    pub hostname: Option<String>,

    /// A TLS Secret in the operator's namespace, to use in place of the tailnet's certificate.
    /// It is reloaded every minute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_secret: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PortRange {
    /// The first port.
    #[schemars(range(min = 1))]
    pub port: u16,
    /// The last port of the range. The default is port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_port: Option<u16>,
}

impl PortRange {
    pub fn ports(self) -> RangeInclusive<u16> {
        self.port..=self.end_port.unwrap_or(self.port)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.ports().contains(&other.port) || other.ports().contains(&self.port)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GroupDevice {
    /// The device's full DNS name.
    pub hostname: String,
    /// Its addresses.
    #[serde(rename = "tailnetIPs", default)]
    pub tailnet_ips: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlServer {
    /// The control server's URL. The default is Tailscale's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(r"^(https?://[^\s@]+)?$"))]
    pub login_server: String,

    /// The base URL of the control server's API, if it differs from loginServer.
    #[serde(default, rename = "apiURL", skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(r"^(https?://[^\s@]+)?$"))]
    pub api_url: String,

    /// The Secret with the credentials, in the operator's namespace.
    #[schemars(pattern(r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub credentials_secret: String,
}

impl ControlServer {
    /// An id for the tailnet. One server can hold many tailnets, so the id also depends on the credentials Secret's
    /// name.
    pub fn tailnet(&self) -> String {
        format!("{:08x}", digest(&[self.login_server.trim_end_matches('/'), &self.credentials_secret]) >> 32)
    }
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyGroupStatus {
    /// The generation that this describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The namespace of the installation that runs the group.
    #[serde(default)]
    pub namespace: String,
    /// How many pods exist.
    #[serde(default)]
    pub replicas: i32,
    /// How many pods are ready.
    #[serde(default)]
    pub ready_replicas: i32,
    /// How many hosts the group has.
    #[serde(default)]
    pub hosts: u32,
    /// The group's devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<GroupDevice>,
    /// The URL of an API server group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The range that the hosts' WireGuard ports come from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wireguard_ports: Option<PortRange>,
    /// The port for health checks and metrics, if the pods use hostNetwork.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_network_port: Option<u16>,
    /// An egress group's port assignments.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub egress_routes: Vec<EgressRoute>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

impl ProxyGroup {
    pub fn tags(&self, default: &Tags) -> Tags {
        if self.spec.tags.is_empty() { default.clone() } else { Tags::from_checked(&self.spec.tags) }
    }

    /// The group's control server, if its tailnet differs from the installation's tailnet.
    pub fn other_tailnet(&self, installation: &ControlServer) -> Option<&ControlServer> {
        self.spec.control_server.as_ref().filter(|server| server.tailnet() != installation.tailnet())
    }

    /// What the names of an egress group's hosts start with.
    pub fn replica_host_prefix(&self) -> String {
        format!("{}-", self.spec.hostname_prefix.clone().unwrap_or_else(|| self.name_any()))
    }

    /// None unless the group is an API server group.
    pub fn api_server(&self) -> Option<ApiServerSettings> {
        (self.spec.kind == GroupType::KubeApiserver).then(|| self.spec.kube_api_server.clone().unwrap_or_default())
    }

    /// The host that answers for the group's domains.
    pub fn name_server(&self) -> Option<String> {
        (!self.spec.domains.is_empty()).then(|| format!("{}-dns", self.name_any()))
    }

    /// Whether it makes a host of this name, or would after a scale-up.
    pub fn reserves(&self, host: &str) -> bool {
        let ordinal = host.strip_prefix(&self.replica_host_prefix()).filter(|_| self.has_replica_hosts());
        ordinal.is_some_and(|ordinal| ordinal.parse::<u8>().is_ok())
            || self.name_server().is_some_and(|own| own == host)
            || self.spec.start_page.as_ref().is_some_and(|page| page.hostname == host)
            || self.api_server().is_some_and(|server| server.hostname.unwrap_or_else(|| self.name_any()) == host)
    }

    pub fn publishes_services(&self) -> bool {
        self.spec.publish_as == Some(PublishAs::Service)
    }

    /// Whether each replica has a host of its own, and runs no other device.
    pub fn has_replica_hosts(&self) -> bool {
        self.spec.kind == GroupType::Egress || self.publishes_services()
    }

    pub fn impersonates(&self) -> bool {
        self.api_server().is_some_and(|settings| settings.mode == ApiServerMode::Auth)
    }

    pub fn egress_routes(&self) -> &[EgressRoute] {
        self.status.as_ref().map_or(&[], |status| &status.egress_routes)
    }

    pub fn is_being_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}
