//! JSON lines to and from the engine. `engine/protocol.go` is the other end.

use crate::crd::{Learning, Router};
use crate::model::subnet::{MAX_LEARNT_ROUTES, never_learnt};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::crd::{EngineState, Login, MemoryShortage, Peers};
use crate::model::{Caller, Client, PortSpan, Protocol};

/// Names one run of a device.
pub type DeviceId = u64;

/// It has no `Debug`, since it holds keys.
#[derive(Serialize)]
#[serde(tag = "op", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum EngineCommand {
    Start {
        device: DeviceId,
        hostname: String,
        control_url: String,
        auth_key: Option<String>,
        state: EngineState,
        port: Option<u16>,
        recent_peers: Vec<IpAddr>,
        routes: Vec<String>,
        app: Option<AppSettings>,
        is_relay: bool,
    },
    Advertise {
        device: DeviceId,
        endpoints: Vec<SocketAddr>,
    },
    Listen {
        device: DeviceId,
        #[serde(flatten)]
        ports: Ports,
    },
    /// Replaces the peers that no device needs to know.
    Hide {
        peers: Vec<PeerName>,
    },
    Logout {
        device: DeviceId,
    },
    Stop {
        device: DeviceId,
    },
    /// The engine exits unless the next heartbeat arrives within this time.
    Heartbeat {
        valid_millis: u64,
    },
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerName {
    pub id: String,
    pub dns_name: String,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Ports {
    pub tcp: Vec<PortSpan>,
    pub udp: Vec<PortSpan>,
    /// The TCP ports that lack their certificate. Just after a start, their clients wait and are not refused.
    pub opening: Vec<u16>,
    /// Whether all new TCP connections wait.
    pub paused: bool,
}

#[derive(Deserialize)]
pub struct Addressed {
    pub device: DeviceId,
    #[serde(flatten)]
    pub event: EngineEvent,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "camelCase")]
pub enum EngineEvent {
    State {
        #[serde(default)]
        state: EngineState,
    },
    Status {
        status: DeviceStatus,
    },
    Stopped,
    /// The answer to a heartbeat.
    Alive,
    /// A connection was refused for lack of memory.
    Full,
    /// How many more bytes the container may use. It comes regularly, if the container has a limit.
    Memory {
        #[serde(default)]
        available: u64,
    },
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DeviceStatus {
    pub phase: Login,
    pub message: Option<String>,
    pub id: Option<String>,
    pub dns_name: Option<String>,
    pub addresses: Vec<String>,
    pub tags: Vec<String>,
    pub port: Option<u16>,
    pub shortage: Option<MemoryShortage>,
    pub no_relay: bool,
}

/// Identifies a TCP connection or a UDP session. The engine's ids are odd, and the proxy's ids are even.
pub type ConnectionId = u64;

/// One message to the engine on the socket for connections.
#[derive(Serialize)]
#[serde(tag = "op", rename_all = "camelCase")]
pub enum ConnectionCommand {
    Forward { id: ConnectionId },
    Dial { id: ConnectionId, device: DeviceId, protocol: Protocol, address: SocketAddr, greeting: &'static [u8] },
    Cut { id: ConnectionId },
}

/// One line of a message from the engine on the socket for connections. The counts are totals.
#[derive(Deserialize)]
#[serde(tag = "notice", rename_all = "camelCase")]
pub enum ConnectionEvent {
    Opened(NewConnection),
    Connected {
        id: ConnectionId,
    },
    Active {
        id: ConnectionId,
        #[serde(default)]
        received: u64,
        #[serde(default)]
        sent: u64,
    },
    Closed {
        id: ConnectionId,
        #[serde(default)]
        received: u64,
        #[serde(default)]
        sent: u64,
        /// Why a dial failed.
        error: Option<String>,
    },
}

/// A client's connection, which waits for a socket or a refusal.
#[derive(Clone, Copy, Deserialize)]
pub struct NewConnection {
    pub id: ConnectionId,
    pub device: DeviceId,
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub dialed: SocketAddr,
    pub funnel: bool,
    /// Whether `dialed` is not an address of the device.
    pub routed: bool,
    /// Whether a routed session carries ICMP echo requests, and not UDP.
    pub ping: bool,
}

impl NewConnection {
    pub fn origin(&self) -> Client {
        Client { address: self.client.ip(), through_funnel: self.funnel }
    }
}

/// A request, which has its own connection to the requests socket. The reply is a `Result` whose error is a message.
#[derive(Serialize)]
#[serde(tag = "ask", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum EngineRequest<'a> {
    Resolve {
        device: DeviceId,
        names: &'a [String],
    },
    WhoIs {
        device: DeviceId,
        address: SocketAddr,
        dialed: SocketAddr,
    },
    Certificate {
        device: DeviceId,
        service: Option<&'a str>,
        account_key: &'a str,
        renew: bool,
    },
    RenewalTime {
        device: DeviceId,
        chain: &'a str,
    },
    HasHttps {
        device: DeviceId,
        service: &'a str,
    },
    Services {
        device: DeviceId,
        services: &'a BTreeMap<String, Service>,
        active: bool,
    },
    Approved {
        device: DeviceId,
    },
    Funnel {
        device: DeviceId,
        ports: &'a [u16],
    },
    Routes {
        device: DeviceId,
        routes: &'a [String],
        app: Option<AppSettings>,
    },
    Relay {
        device: DeviceId,
        port: u16,
        endpoints: &'a BTreeSet<SocketAddr>,
    },
    Event {
        device: DeviceId,
        address: SocketAddr,
        recorders: &'a [SocketAddr],
        #[serde(flatten)]
        event: &'a ApiEvent<'a>,
    },
    Session {
        device: DeviceId,
        address: SocketAddr,
        recorders: &'a [SocketAddr],
        session: &'a ExecSession,
    },
    Peers {
        device: DeviceId,
    },
    Connected {
        device: DeviceId,
    },
    WhoReaches {
        targets: &'a [ReachTarget],
        names: &'a [String],
    },
    ExitNode {
        device: DeviceId,
        names: &'a [&'a str],
    },
    Reaches {
        url: &'a str,
    },
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub address: IpAddr,
    pub dns_name: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct ActivePeers {
    #[serde(flatten)]
    pub counts: Peers,
    #[serde(default)]
    pub addresses: Vec<String>,
}

/// A Tailscale Service, and its open ports.
#[derive(PartialEq, Serialize)]
pub struct Service {
    pub addresses: Vec<IpAddr>,
    pub tcp: Vec<PortSpan>,
    pub udp: Vec<PortSpan>,
    /// Otherwise the control server sends its clients elsewhere.
    pub active: bool,
}

/// What the control server tells a router.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceRouting {
    pub approved: Vec<String>,
    /// The name servers of each domain.
    pub split_dns: BTreeMap<String, Vec<String>>,
    pub learning: Option<Learning>,
}

/// Which routes an app connector may learn.
#[derive(Serialize)]
pub struct AppSettings {
    limit: usize,
    never: Vec<IpNet>,
}

impl AppSettings {
    pub fn of(router: Option<&Router>) -> Option<Self> {
        router?.app_connector.then(|| Self { limit: MAX_LEARNT_ROUTES, never: never_learnt() })
    }
}

/// A request to the Kubernetes API.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiEvent<'a> {
    pub method: &'a str,
    pub url: &'a str,
    pub user_agent: &'a str,
    /// In base64.
    pub body: String,
}

/// A `kubectl exec` or `attach`.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExecSession {
    pub kind: String,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub command: String,
    pub has_terminal: bool,
    pub is_spdy: bool,
}

/// The outcome of asking for the tailnet's certificate.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Order {
    /// In PEM.
    Issued { chain: String, key: String },
    /// `seconds` is 0 if the authority did not say how long to wait.
    RateLimited { message: String, seconds: u32 },
}

/// A host, and the destinations on it whose peers are wanted.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReachTarget {
    pub device: DeviceId,
    /// Empty for the device's own.
    pub addresses: Vec<IpAddr>,
    pub destinations: Vec<Destination>,
    pub with_capabilities: bool,
}

#[derive(PartialEq, Serialize)]
pub struct Destination {
    /// Set for a router's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix: Option<IpNet>,
    pub udp: bool,
    pub ports: PortSpan,
}

#[derive(Deserialize)]
pub struct Reach {
    pub callers: Vec<Caller>,
    /// None for a device that is not on the tailnet.
    pub targets: Vec<Option<Admitted>>,
}

/// The positions of the callers that the packet filter admits.
#[derive(Deserialize)]
pub struct Admitted {
    pub destinations: Vec<Vec<usize>>,
    pub capabilities: BTreeMap<usize, Vec<String>>,
}
