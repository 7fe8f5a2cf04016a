//! The part of a TailnetHost's status that a proxy writes.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{RelayReport, RouterReport};
use crate::model::{Listener, Protocol, Route, shorten};

/// The proxy's report about the host.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    pub login: Login,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The generation of the key that the login field refers to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_generation: Option<u32>,
    /// The generation of the spec whose routes the proxy has loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    #[serde(rename = "deviceID", skip_serializing_if = "Option::is_none")]
    pub device_id: Option<String>,
    /// The DNS name that the control server assigned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_name: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The tags that the device of an egress Service has now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// The UDP port that the proxy has bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wireguard_port: Option<u16>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub static_endpoints: Vec<String>,
    /// The peers that this host recently had traffic with. It is updated at most every 30 s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<Peers>,
    /// The addresses of the most recent peers. After a move the host contacts them, so that they find it sooner.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recent_peers: Vec<String>,
    /// The state of each egress route.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub egress: Vec<EgressReport>,
    /// Why the proxy cannot write the device's latest state to the identity Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity_problem: Option<String>,
    /// Why an API server host has no certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_problem: Option<String>,
    /// The host's certificates, and its use of Funnel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsReport>,
    /// Set for the host of a Connector, once it has advertised its routes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub router: Option<RouterReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relay: Option<RelayReport>,
    /// The Tailscale Services that a replica's device advertises, by the name of their TailnetHost.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<String, ServiceReport>,
    /// The first routes that no peer may reach, each with what refuses the peers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unreachable: BTreeMap<String, Obstacle>,
    /// Where the replica listens for pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub in_cluster: Vec<InClusterPort>,
    /// Set while the host cannot start because its pod is at its memory limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_shortage: Option<MemoryShortage>,
    /// The routes whose last dial failed, sorted by port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dial_failures: Vec<DialFailure>,
    /// Set while the device cannot connect to its relay.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_relay: bool,
    /// Set if the node has dropped WireGuard's datagrams in the last 10 minutes, because their socket's buffer was full.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub full_buffer: Option<FullBuffer>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TlsReport {
    /// The ports that have a certificate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<u16>,
    /// Why the host has no certificate from the tailnet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// Why the tailnet's certificate, which is still valid, has not been renewed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renewal_problem: Option<String>,
    /// When the certificate authority's rate limit ends. No replica orders a certificate before then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_limited_until: Option<Time>,
    /// Why the tailnet does not let the host use Funnel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub funnel_problem: Option<String>,
}

/// One replica's report about one Tailscale Service.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ServiceReport {
    /// The generation of the spec whose routes the replica has loaded.
    pub generation: i64,
    /// Whether the control server lets the replica serve it.
    pub approved: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dial_failures: Vec<DialFailure>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub in_cluster: Vec<InClusterPort>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unreachable: BTreeMap<String, Obstacle>,
}

#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Obstacle {
    Policy,
    AllowList,
}

#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InClusterPort {
    pub port: u16,
    /// The port of the replica's pod.
    pub listen_port: u16,
}

impl ProxyReport {
    pub fn dial_failure(&self, route: &Route) -> Option<&str> {
        let listener_of = |failure: &DialFailure| Listener::new(failure.port, failure.protocol);
        let first = self.dial_failures.partition_point(|failure| listener_of(failure) < route.key.listener);
        let mut on_port =
            self.dial_failures.iter().skip(first).take_while(|one| listener_of(one) == route.key.listener);
        let is_own = |name: &String| route.backends.keys().any(|own| own.to_string() == *name);
        on_port.find(|failure| failure.rule.as_ref().is_none_or(is_own)).map(|failure| failure.error.as_str())
    }

    /// A tag that the device has, and should not. Nothing may dial from it, since its last owner may have had that tag.
    pub fn surplus_tag(&self, wanted: &[String]) -> Option<&String> {
        self.tags.iter().find(|tag| !wanted.iter().any(|own| own.eq_ignore_ascii_case(tag)))
    }

    pub fn has_certificate_for(&self, port: u16) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.ports.contains(&port))
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DialFailure {
    pub port: u16,
    pub protocol: Protocol,
    /// The backend that fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    pub error: String,
}

impl DialFailure {
    /// How `error` starts if dials work, and requests fail.
    pub const NO_REPLY: &str = "the backend accepts connections, but sends no valid reply";

    pub fn new(Listener { port, protocol, .. }: Listener, rule: Option<String>, error: &str) -> Self {
        Self { port, protocol, rule, error: shorten(error, 200) }
    }
}

#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryShortage {
    /// The pod's memory limit.
    pub limit_bytes: u64,
    /// How many peers the pod's hosts see.
    pub peers: u32,
    /// An estimate of the memory that one host needs with this many peers.
    pub host_bytes: u64,
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peers {
    pub direct: u32,
    pub relayed: u32,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FullBuffer {
    pub node: String,
    /// The largest receive buffer that the node allows.
    pub limit_bytes: u32,
}

impl FullBuffer {
    /// What Tailscale asks for.
    pub const WANTED_BYTES: u32 = 7 << 20;
}

/// The replica that runs the host.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub group: String,
    pub replica: String,
    /// The pod's UID, a slash, and a nonce that changes each time the replica joins the group.
    pub id: String,
}

impl Holder {
    pub fn pod_uid(id: &str) -> &str {
        id.split_once('/').map_or(id, |(uid, _nonce)| uid)
    }
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Login {
    Stopped,
    NeedsKey,
    #[default]
    Starting,
    Running,
    Refused,
    NeedsApproval,
    NeedsSignature,
    LoggedOut,
    Failed,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EgressReport {
    pub listen_port: u16,
    /// The full DNS name of the target's device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}
