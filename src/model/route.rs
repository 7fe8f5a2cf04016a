//! A route: one port of a host, or some of the HTTP requests on it, and where they go.

use std::fmt;
use std::sync::Arc;

use super::port::{ListenerProtocol, PortSpec, RuleSet};
use super::{
    Access, Audience, Backend, Backends, Endpoints, HttpMatch, PortSpan, Protocol, SourceKind, SourceRef, Tls,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub key: RouteKey,
    pub source: SourceRef,
    /// It applies to all of `spec`.
    pub access: Access,
    pub spec: Arc<PortSpec>,
    pub backends: Backends,
    /// Why the route has no endpoints, or differs from its source's entry.
    pub problem: Option<String>,
    /// Set if it was read in an earlier format. It is written back in that form until the planner replaces it.
    pub earlier_form: Option<Arc<serde_json::Value>>,
}

/// A port on which a host accepts connections, or a range of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Listener {
    pub port: u16,
    pub protocol: Protocol,
    /// Set for a range, which starts at `port`.
    pub end_port: Option<u16>,
}

/// Identifies a route on its host. A host's routes are sorted by it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteKey {
    pub listener: Listener,
    /// None if the route has the whole port.
    pub matches: Option<Arc<HttpMatch>>,
}

impl Route {
    /// A route without backends.
    pub fn new(key: RouteKey, source: SourceRef, access: Access, spec: Arc<PortSpec>) -> Self {
        Self { key, source, access, spec, backends: Backends::new(), problem: None, earlier_form: None }
    }

    /// Whether the route has somewhere to send a client. A Gateway's own routes decide that for themselves.
    pub fn is_open(&self) -> bool {
        let has_endpoints = |backend: &Backend| backend.endpoints != Endpoints::Unavailable;
        !self.access.audience.is_nobody()
            && (self.spec.service().is_none() || self.backend().is_some_and(has_endpoints))
    }

    /// Whether the route opens its port. An HTTP route does so even without endpoints, to answer with 503.
    pub fn listens(&self) -> bool {
        self.is_open() || self.key.matches.is_some() && !self.access.audience.is_nobody()
    }

    /// Whether this is a range that must not pass the port on.
    pub fn closes(&self, port: u16) -> bool {
        self.backends.values().flat_map(|backend| &backend.closed_ports).any(|closed| closed.contains(port))
    }

    pub fn audiences(&self) -> impl Iterator<Item = &Audience> {
        self.spec.rule_sets().filter_map(|set| set.audience.as_ref()).chain([&self.access.audience])
    }

    pub fn is_dns(&self) -> bool {
        self.spec.is_dns()
    }

    pub fn is_of_gateway(&self) -> bool {
        self.source.kind == SourceKind::Gateway
    }

    /// The backend of a route that is not a Gateway's.
    pub fn backend(&self) -> Option<&Backend> {
        self.backends.get(self.spec.own_rule()?.backends.first()?.name.as_ref()?).map(AsRef::as_ref)
    }

    pub fn tls(&self) -> Option<&Tls> {
        self.spec.tls.as_ref()
    }

    pub fn terminates_tls(&self) -> bool {
        self.spec.listeners.iter().any(|listener| listener.protocol.terminates_tls() && !listener.closed)
    }

    /// Whether the route's port is of no use without a certificate.
    pub fn needs_certificate(&self) -> bool {
        self.terminates_tls() && !self.spec.has(|protocol| protocol == ListenerProtocol::TlsPassthrough)
    }

    /// Whether the proxy reads the requests of a route that is not a Gateway's.
    pub fn is_http(&self) -> bool {
        self.key.matches.is_some() && self.spec.has(ListenerProtocol::is_http)
    }

    pub fn uses_funnel(&self) -> bool {
        self.access.audience == Audience::Internet
    }

    /// The object that wrote these rules of the route.
    pub fn source_of<'a>(&'a self, set: &'a RuleSet) -> &'a SourceRef {
        set.source.as_ref().unwrap_or(&self.source)
    }
}

impl Listener {
    pub fn new(port: u16, protocol: Protocol) -> Self {
        Self { port, protocol, end_port: None }
    }

    pub fn for_range(PortSpan(first, last): PortSpan, protocol: Protocol) -> Self {
        Self { port: first, protocol, end_port: Some(last) }
    }

    pub fn is_range(self) -> bool {
        self.end_port.is_some()
    }

    pub fn span(self) -> PortSpan {
        PortSpan(self.port, self.end_port.unwrap_or(self.port))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.protocol == other.protocol && self.span().overlaps(other.span())
    }
}

impl RouteKey {
    /// The HTTP requests that the route takes, unless it takes all that come to its port.
    pub fn rule(&self) -> Option<String> {
        self.matches.as_ref().filter(|matches| !matches.is_fallback()).map(ToString::to_string)
    }
}

/// `5432`, `53/UDP`, or `443 /api/*`.
impl fmt::Display for RouteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.listener.fmt(f)?;
        self.rule().map_or(Ok(()), |rule| write!(f, " {rule}"))
    }
}

/// `5432`, `30000-30100`, or `53/UDP`.
impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.span(), if self.protocol == Protocol::Udp { "/UDP" } else { "" })
    }
}
