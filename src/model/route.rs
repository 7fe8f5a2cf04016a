//! A route: one port of a host, and what happens to its connections.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Protocol, ProxyProtocol, SourceRef, Target};

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub listener: Listener,
    pub source: SourceRef,
    pub action: Action,
    /// Why the route has no endpoints, or differs from its source's entry.
    pub problem: Option<String>,
}

/// A port on which a host accepts connections. A host's routes are sorted by listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Listener {
    pub port: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Forward { options: RouteOptions, endpoints: Endpoints },
    KubeApi(ApiServerMode),
}

/// Everything that a user can set on a route. A new route option is a new field here.
///
/// The planner compares and copies the whole struct. The code that builds, stores and enforces it names every field, so
/// the compiler shows where a new field is needed. To keep that true, the struct has no `Default`.
#[derive(Clone, Debug, PartialEq)]
pub struct RouteOptions {
    pub target: Target,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub access: Access,
}

/// Which clients may use a route. The tailnet's access rules apply first.
#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    /// Empty for all clients, as in `loadBalancerSourceRanges`.
    pub source_ranges: Vec<IpNet>,
}

/// Where a proxy sends a route's connections.
#[derive(Clone, Debug, PartialEq)]
pub enum Endpoints {
    /// The ClusterIP, or the ready endpoints of a headless Service.
    Addresses(Vec<SocketAddr>),
    /// An ExternalName, which is resolved for each connection.
    Dns {
        name: String,
        port: u16,
    },
    Unavailable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApiServerMode {
    #[default]
    Auth,
    NoAuth,
}

impl Route {
    /// A route without endpoints keeps its port closed.
    pub fn is_open(&self) -> bool {
        !matches!(self.action, Action::Forward { endpoints: Endpoints::Unavailable, .. })
    }

    pub fn options(&self) -> Option<&RouteOptions> {
        match &self.action {
            Action::Forward { options, .. } => Some(options),
            Action::KubeApi(_) => None,
        }
    }

    /// The backend, as tables and metrics name it.
    pub fn backend_name(&self) -> String {
        self.options().map_or("the Kubernetes API".to_owned(), |options| options.target.to_string())
    }
}

impl Access {
    pub const EVERYONE: Self = Self { source_ranges: Vec::new() };

    pub fn allows(&self, client: IpAddr) -> bool {
        // Every field is named, so that a new access rule cannot be left unchecked.
        let Self { source_ranges } = self;
        source_ranges.is_empty() || source_ranges.iter().any(|range| range.contains(&client))
    }
}

impl Endpoints {
    pub fn from_addresses(addresses: Vec<SocketAddr>) -> Self {
        if addresses.is_empty() { Self::Unavailable } else { Self::Addresses(addresses) }
    }
}

/// `5432`, or `53/UDP`.
impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.protocol {
            Protocol::Tcp => write!(f, "{}", self.port),
            Protocol::Udp => write!(f, "{}/UDP", self.port),
        }
    }
}
