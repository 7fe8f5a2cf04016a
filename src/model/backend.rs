//! The backends that rules name, and how a proxy reaches them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::port::{is_default, stored_size};
use super::sending::ProxyTls;
use super::{PortSpan, ServicePort, Target};

const FOR_TLS_ROUTE: &str = "::TLS";

pub type Backends = BTreeMap<BackendRef, Arc<Backend>>;

/// Stored as `<namespace>/[<pod>.]<service>:<port>[::TLS]`, or `/<DNS name>:<port>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct BackendRef {
    pub target: Target,
    /// A Gateway's port may pass TLS through to a Service, and also send it requests. Either can fail without the other.
    pub for_tls_route: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Backend {
    pub endpoints: Endpoints,
    /// Set for a ClusterIP whose endpoints the proxy watches. It then dials that only while it cannot see them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balancing: Option<Balancing>,
    /// The number of the Service's port, if it has the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "is_default")]
    pub app_protocol: AppProtocol,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<BackendTls>,
    /// Set if an ExternalName's certificate is not verified.
    #[serde(skip_serializing_if = "is_default")]
    pub insecure: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_tls: Option<ProxyTls>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connect_seconds: Option<u32>,
    /// The headers by which some route tells these pods who is calling. No client may send them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub identity_headers: BTreeSet<String>,
    /// The ports that a range does not pass on.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub closed_ports: Vec<PortSpan>,
    /// Set if a client must get the same pod as on the host's other ports, as FTP needs.
    #[serde(skip_serializing_if = "is_default")]
    pub sticky: bool,
}

/// Where a proxy sends a backend's connections.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Endpoints {
    /// The ClusterIP, or the ready endpoints of a headless Service. Those of a range have port 0.
    Addresses(Vec<SocketAddr>),
    /// An ExternalName, which is resolved for each connection.
    Dns { name: String, port: u16 },
    #[default]
    Unavailable,
}

/// What a proxy needs of a Service, besides its EndpointSlices. It does not change with the Service's pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Balancing {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub port_name: String,
    /// Set for a range, which needs none of the Service's ports.
    #[serde(skip_serializing_if = "is_default")]
    pub any_port: bool,
    /// Whether the route may use slices that Kubernetes did not write.
    #[serde(skip_serializing_if = "is_default")]
    pub hand_written: bool,
    /// How long a client keeps its endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity_seconds: Option<u32>,
    /// Whether the ClusterIP leads only to the pods of the proxy's node.
    #[serde(skip_serializing_if = "is_default")]
    pub node_local: bool,
}

/// How an HTTP route talks to its backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AppProtocol {
    #[default]
    Http,
    H2c,
    Https,
}

/// How a backend's certificate is verified.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendTls {
    pub hostname: String,
    /// In PEM. None for the system's CAs.
    pub authorities: Option<String>,
    /// If there are any, the certificate needs one of these in place of the hostname.
    pub dns_names: Vec<String>,
    pub uris: Vec<String>,
}

impl Balancing {
    /// Otherwise whole connections go to the ClusterIP, where the node balances them just as well.
    pub fn is_for_connections(&self) -> bool {
        self.affinity_seconds.is_some() || self.node_local
    }
}

impl Endpoints {
    pub fn are_of_range(&self) -> bool {
        match self {
            Self::Addresses(all) => all.first().is_some_and(|first| first.port() == 0),
            Self::Dns { port, .. } => *port == 0,
            Self::Unavailable => false,
        }
    }

    pub fn from_addresses(addresses: Vec<SocketAddr>) -> Self {
        if addresses.is_empty() { Self::Unavailable } else { Self::Addresses(addresses) }
    }
}

impl BackendRef {
    /// What the backend's entry takes in a TailnetHost. Addresses have a limit of their own, and a change of the
    /// endpoints must not count as growth, so they are left out.
    pub fn stored_size(&self, backend: Option<&Backend>) -> usize {
        const FIELDS: usize = 100;
        const USUAL_BALANCING: usize = 30;
        let (tls, balancing) = backend.map_or((None, None), |one| (one.tls.as_ref(), one.balancing.as_ref()));
        FIELDS + stored_size(self) + tls.map_or(0, stored_size) + stored_size(&balancing).max(USUAL_BALANCING)
    }
}

impl From<Target> for BackendRef {
    fn from(target: Target) -> Self {
        Self { target, for_tls_route: false }
    }
}

/// The name in metrics and reports.
impl fmt::Display for BackendRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.target, if self.for_tls_route { FOR_TLS_ROUTE } else { "" })
    }
}

impl From<BackendRef> for String {
    fn from(BackendRef { target: Target { namespace, service, port, pod }, for_tls_route }: BackendRef) -> Self {
        let pod = pod.map(|pod| pod + ".").unwrap_or_default();
        format!("{namespace}/{pod}{service}:{port}{}", if for_tls_route { FOR_TLS_ROUTE } else { "" })
    }
}

impl TryFrom<String> for BackendRef {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let invalid = || format!("{text} is not a backend");
        let (namespace, rest) = text.trim_end_matches(FOR_TLS_ROUTE).split_once('/').ok_or_else(invalid)?;
        let (name, port) = rest.rsplit_once(':').ok_or_else(invalid)?;
        let of_pod = name.split_once('.').filter(|_| !namespace.is_empty());
        let (pod, service) = of_pod.map_or((None, name), |(pod, rest)| (Some(pod.to_owned()), rest));
        let port = port.parse().or_else(|_| port.parse().map(ServicePort::Range))?;
        let target = Target { namespace: namespace.to_owned(), service: service.to_owned(), port, pod };
        Ok(Self { target, for_tls_route: text.ends_with(FOR_TLS_ROUTE) })
    }
}
