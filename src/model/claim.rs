//! Sources, their claims, and the problems that are reported to them.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::port::PortSpec;
use super::{Audience, Backends, Hostname, Reason, RouteKey, Tags, quote};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceKind {
    ConfigMap,
    Service,
    Ingress,
    ProxyGroup,
    Gateway,
    // These make no claims of their own, but problems are reported to them.
    Connector,
    PeerRelay,
    ListenerSet,
    HttpRoute,
    GrpcRoute,
    TlsRoute,
    TcpRoute,
    UdpRoute,
    BackendTlsPolicy,
}

impl SourceKind {
    const ALL: [Self; 14] = [
        Self::ConfigMap,
        Self::Service,
        Self::Ingress,
        Self::ProxyGroup,
        Self::Gateway,
        Self::Connector,
        Self::PeerRelay,
        Self::ListenerSet,
        Self::HttpRoute,
        Self::GrpcRoute,
        Self::TlsRoute,
        Self::TcpRoute,
        Self::UdpRoute,
        Self::BackendTlsPolicy,
    ];

    /// The kind's name in Kubernetes.
    pub fn name(self) -> &'static str {
        match self {
            Self::ConfigMap => "ConfigMap",
            Self::Service => "Service",
            Self::Ingress => "Ingress",
            Self::ProxyGroup => "ProxyGroup",
            Self::Gateway => "Gateway",
            Self::Connector => "Connector",
            Self::PeerRelay => "PeerRelay",
            Self::ListenerSet => "ListenerSet",
            Self::HttpRoute => "HTTPRoute",
            Self::GrpcRoute => "GRPCRoute",
            Self::TlsRoute => "TLSRoute",
            Self::TcpRoute => "TCPRoute",
            Self::UdpRoute => "UDPRoute",
            Self::BackendTlsPolicy => "BackendTLSPolicy",
        }
    }

    pub fn is_route(self) -> bool {
        matches!(self, Self::HttpRoute | Self::GrpcRoute | Self::TlsRoute | Self::TcpRoute | Self::UdpRoute)
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::ConfigMap | Self::Service => "v1",
            Self::Ingress => "networking.k8s.io/v1",
            Self::ProxyGroup | Self::Connector | Self::PeerRelay => "tailport.dev/v1alpha1",
            _ => "gateway.networking.k8s.io/v1",
        }
    }
}

/// Names the object that a route comes from. It is stored as it is shown.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SourceRef {
    pub kind: SourceKind,
    pub namespace: Option<String>,
    pub name: String,
}

impl fmt::Display for SourceRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind.name(), self.name),
            None => write!(f, "{} {}", self.kind.name(), self.name),
        }
    }
}

impl From<SourceRef> for String {
    fn from(source: SourceRef) -> Self {
        source.to_string()
    }
}

impl TryFrom<String> for SourceRef {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (kind, object) = text.split_once(' ').unwrap_or_default();
        let kind = SourceKind::ALL.into_iter().find(|known| known.name() == kind);
        let (namespace, name) =
            object.split_once('/').map_or((None, object), |(own, name)| (Some(own.to_owned()), name));
        Ok(Self { kind: kind.ok_or_else(|| format!("{text} is not a source"))?, namespace, name: name.to_owned() })
    }
}

/// An object that makes claims. Older sources sort first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub created: SystemTime,
    pub kind: SourceKind,
    /// Empty for the kinds that have none.
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Whether it is a main ConfigMap.
    pub main: bool,
}

impl Source {
    pub fn reference(&self) -> SourceRef {
        let is_namespaced =
            !matches!(self.kind, SourceKind::Connector | SourceKind::PeerRelay | SourceKind::ProxyGroup);
        let namespace = is_namespaced.then(|| self.namespace.clone());
        SourceRef { kind: self.kind, namespace, name: self.name.clone() }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reference().fmt(f)
    }
}

/// A source's request for one route. The planner grants or refuses it.
#[derive(Clone, Debug)]
pub struct Claim {
    pub source: Arc<Source>,
    /// The ConfigMap key, annotation, Service port or Ingress rule that the claim comes from.
    pub key: String,
    pub host: Hostname,
    pub route: RouteKey,
    /// An error closes the route. This is apart from `config`, because it applies to a last good route too.
    pub audience: Result<Audience, Fault>,
    /// An error if the host and port are known, but the rest of the entry is invalid.
    pub config: Result<RouteConfig, Fault>,
}

/// What a source sets for a route and for its host.
#[derive(Clone, Debug, PartialEq)]
pub struct RouteConfig {
    pub spec: Arc<PortSpec>,
    pub source_ranges: Vec<IpNet>,
    /// Only a Gateway's are known this early. The planner resolves the others for the claims that win.
    pub backends: Backends,
    pub group: Option<String>,
    pub tags: Option<Tags>,
}

impl RouteConfig {
    pub fn new(spec: PortSpec, group: Option<String>, tags: Option<Tags>) -> Self {
        Self { spec: Arc::new(spec), source_ranges: Vec::new(), backends: Backends::new(), group, tags }
    }
}

/// An entry that names a host, whether or not it can be served.
#[derive(Clone, Debug)]
pub struct HostEntry {
    pub source: Arc<Source>,
    pub key: String,
    pub host: Hostname,
}

/// A main ConfigMap's annotation that gives a host, with its device, to a namespace.
#[derive(Clone, Debug)]
pub struct Handover {
    pub source: Arc<Source>,
    pub key: String,
    /// None if the annotation's value is invalid.
    pub namespace: Option<String>,
}

/// Something that is wrong. The message names the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub reason: Reason,
    pub message: String,
}

impl Fault {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn invalid(message: String) -> Self {
        Self::new(Reason::InvalidEntry, message)
    }
}

/// A fault in one key of a source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub source: Arc<Source>,
    pub key: String,
    pub fault: Fault,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", quote(&self.key), self.fault.message)
    }
}
