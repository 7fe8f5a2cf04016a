//! Connections from the engine: which route each is for, and whether there is room for it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::Instant;

use super::api_server::ApiServer;
use super::dial::Backend;
use super::engine::{DeviceId, Greeting, Requests};
use super::metrics::{Metrics, RouteMeter};
use super::tally::{self, Tally};
use super::{frame, tcp, udp};
use crate::crd::Route;
use crate::model::{Protocol, ProxyProtocol};
use crate::runtime::Backoff;

const COMPLAINT_SPACING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Limits {
    /// For TCP and for UDP, each.
    pub per_host: usize,
    pub per_pod: usize,
    pub keepalive: Duration,
    pub udp_idle: Duration,
}

/// A route in the form that connections use.
pub struct LiveRoute {
    spec: Route,
    pub backend: Backend,
    allowed_clients: Vec<IpNet>,
    meter: Arc<RouteMeter>,
}

impl LiveRoute {
    fn new(metrics: &Arc<Metrics>, host: &str, spec: &Route) -> Arc<Self> {
        let allowed_clients = spec.allowed_clients.iter().filter_map(|range| range.parse().ok()).collect();
        let meter = metrics.route(host, spec.protocol, spec.port, &spec.backend);
        Arc::new(Self { spec: spec.clone(), backend: Backend::of(spec), allowed_clients, meter })
    }

    pub fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        self.spec.proxy_protocol
    }

    fn allows(&self, client: IpAddr) -> bool {
        self.spec.allowed_clients.is_empty() || self.allowed_clients.iter().any(|range| range.contains(&client))
    }
}

/// A connection's view of its route. It closes when the route is removed.
pub type RouteWatch = watch::Receiver<Arc<LiveRoute>>;

pub struct HostTraffic(Mutex<HostState>);

struct HostState {
    routes: HashMap<(Protocol, u16), watch::Sender<Arc<LiveRoute>>>,
    open: HashMap<Protocol, usize>,
    last_active: Instant,
    last_complaint: Option<Instant>,
}

impl Default for HostTraffic {
    fn default() -> Self {
        Self(Mutex::new(HostState {
            routes: HashMap::new(),
            open: HashMap::new(),
            last_active: Instant::now(),
            last_complaint: None,
        }))
    }
}

impl HostTraffic {
    /// Connections end with their route, and otherwise keep the backend that they have.
    pub fn set_routes(&self, metrics: &Arc<Metrics>, host: &str, routes: &[Route]) {
        let mut state = self.0.lock();
        let mut before = std::mem::take(&mut state.routes);
        for route in routes {
            let key = (route.protocol, route.port);
            let sender =
                before.remove(&key).unwrap_or_else(|| watch::Sender::new(LiveRoute::new(metrics, host, route)));
            if sender.borrow().spec != *route {
                sender.send_replace(LiveRoute::new(metrics, host, route));
            }
            state.routes.insert(key, sender);
        }
    }

    /// None while it has connections.
    pub fn idle_for(&self) -> Option<Duration> {
        let state = self.0.lock();
        state.open.values().all(|count| *count == 0).then(|| state.last_active.elapsed())
    }

    fn route_for(&self, greeting: &Greeting) -> io::Result<RouteWatch> {
        let state = self.0.lock();
        let route = state
            .routes
            .get(&(greeting.protocol, greeting.dialed.port()))
            .ok_or_else(|| io::Error::other("no route"))?
            .subscribe();
        if !route.borrow().allows(greeting.client.ip()) {
            route.borrow().meter.refused.inc();
            return Err(io::Error::other("the client is outside loadBalancerSourceRanges"));
        }
        Ok(route)
    }

    /// Logs now and then, so that a flood of connections is no flood of lines.
    fn complain(&self, greeting: &Greeting, error: &io::Error) {
        let mut state = self.0.lock();
        if state.last_complaint.is_none_or(|time| time.elapsed() > COMPLAINT_SPACING) {
            state.last_complaint = Some(Instant::now());
            tracing::warn!(%error, client = %greeting.client, dialed = %greeting.dialed, "refused a {} connection", greeting.protocol);
        }
    }
}

/// Counts a connection for as long as it lives.
pub struct Slot<'a> {
    _room: SemaphorePermit<'a>,
    host: &'a HostTraffic,
    protocol: Protocol,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut state = self.host.0.lock();
        state.open.entry(self.protocol).and_modify(|count| *count -= 1);
        state.last_active = Instant::now();
    }
}

pub struct Traffic {
    pub metrics: Arc<Metrics>,
    limits: Limits,
    requests: Requests,
    room: Semaphore,
    api_server: Option<Arc<ApiServer>>,
    hosts: Mutex<HashMap<DeviceId, Arc<HostTraffic>>>,
}

/// While it lives, a device's connections go to its host's routes.
pub struct Attachment<'a>(&'a Traffic, DeviceId);

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        if let Some(host) = self.0.hosts.lock().remove(&self.1) {
            host.0.lock().routes.clear();
        }
    }
}

impl Traffic {
    pub fn new(limits: Limits, requests: Requests, api_server: Option<Arc<ApiServer>>) -> Self {
        Self {
            metrics: Arc::default(),
            limits,
            requests,
            api_server,
            room: Semaphore::new(limits.per_pod.min(Semaphore::MAX_PERMITS)),
            hosts: Mutex::default(),
        }
    }

    /// Counts a connection, if the host and the pod have room for it.
    pub fn occupy<'a>(&'a self, host: &'a HostTraffic, protocol: Protocol, route: &RouteMeter) -> io::Result<Slot<'a>> {
        let full = |who, limit, value| {
            route.refused.inc();
            io::Error::other(format!("the {who} has reached its limit of {limit} connections (proxy.{value})"))
        };
        let room = self.room.try_acquire().map_err(|_| full("pod", self.limits.per_pod, "maxConnections"))?;
        let mut state = host.0.lock();
        let open = state.open.entry(protocol).or_default();
        if *open >= self.limits.per_host {
            return Err(full("host", self.limits.per_host, "maxConnectionsPerHost"));
        }
        *open += 1;
        Ok(Slot { _room: room, host, protocol })
    }

    /// The device that runs a host.
    pub fn device_of(&self, host: &Arc<HostTraffic>) -> Option<DeviceId> {
        self.hosts.lock().iter().find(|(_, attached)| Arc::ptr_eq(attached, host)).map(|(device, _)| *device)
    }

    pub fn attach(&self, device: DeviceId, host: Arc<HostTraffic>) -> Attachment<'_> {
        self.hosts.lock().insert(device, host);
        Attachment(self, device)
    }

    pub async fn accept(self: Arc<Self>, listener: UnixListener) {
        let mut backoff = Backoff::quick();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    backoff.reset();
                    tokio::spawn(Arc::clone(&self).handle(stream));
                }
                Err(error) => {
                    tracing::warn!(%error, "accepting from the engine");
                    backoff.wait().await;
                }
            }
        }
    }

    /// To refuse a connection is to drop it, which the engine passes on as a reset.
    async fn handle(self: Arc<Self>, mut stream: UnixStream) {
        let mut first = Vec::new();
        let greeting = frame::read(&mut stream, &mut first)
            .await
            .ok()
            .and_then(|()| serde_json::from_slice::<Greeting>(&first).ok());
        let Some(greeting) = greeting else { return };
        let Some(host) = self.hosts.lock().get(&greeting.device).cloned() else { return };
        if let Err(error) = self.forward(&host, &greeting, stream).await {
            host.complain(&greeting, &error);
        }
    }

    /// An error means that the connection never reached a backend.
    async fn forward(&self, host: &HostTraffic, greeting: &Greeting, stream: UnixStream) -> io::Result<()> {
        let route = host.route_for(greeting)?;
        let meter = Arc::clone(&route.borrow().meter);
        let _slot = self.occupy(host, greeting.protocol, &meter)?;
        let mut tally = Tally::open(&meter, greeting.client);
        if tally::is_logged() {
            tally.caller = self.requests.who_is(greeting.device, greeting.client).await.unwrap_or_default();
        }
        let (mut changes, mode) = (route.clone(), route.borrow().spec.api_server);
        let forwarding = async {
            match (self.api_server.as_ref().zip(mode), greeting.protocol) {
                (Some((server, mode)), _) => Box::pin(server.serve(stream, greeting, mode, &tally)).await,
                (None, Protocol::Tcp) => tcp::forward(stream, greeting, route, self.limits.keepalive, &tally).await,
                (None, Protocol::Udp) => udp::forward(stream, route, self.limits.udp_idle, &tally).await,
            }
        };
        tokio::select! {
            outcome = forwarding => outcome,
            _ = changes.wait_for(|route| !route.allows(greeting.client.ip()) || route.spec.api_server != mode) => Ok(()),
        }
    }
}
