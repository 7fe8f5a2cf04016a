//! Connections from the engine: which route each is for, and whether there is room for it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::Instant;

use super::api_server::ApiServer;
use super::dial::Backend;
use super::limits::{HostUsage, Limits, Slot, Slots};
use super::metrics::{Metrics, RouteMetrics};
use super::stats::{self, ConnectionStats};
use super::{tcp, udp};
use crate::crd::Route;
use crate::model::{Protocol, ProxyProtocol};
use crate::proxy::engine::{Connection, Connections, DeviceId, NewConnection, Requests};
use crate::runtime::Backoff;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// A route in the form that connections use.
pub struct LiveRoute {
    spec: Route,
    pub backend: Backend,
    allowed_clients: Vec<IpNet>,
    meter: Arc<RouteMetrics>,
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

#[derive(Default)]
pub struct HostTraffic {
    state: Mutex<HostState>,
    usage: HostUsage,
}

#[derive(Default)]
struct HostState {
    routes: HashMap<(Protocol, u16), watch::Sender<Arc<LiveRoute>>>,
    last_logged: Option<Instant>,
}

impl HostTraffic {
    /// Connections end with their route, and otherwise keep the backend that they have.
    pub fn set_routes(&self, metrics: &Arc<Metrics>, host: &str, routes: &[Route]) {
        let mut state = self.state.lock();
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
        self.usage.idle_for()
    }

    fn route_for(&self, new: &NewConnection) -> io::Result<RouteWatch> {
        let state = self.state.lock();
        let route = state
            .routes
            .get(&(new.protocol, new.dialed.port()))
            .ok_or_else(|| io::Error::other("no route"))?
            .subscribe();
        if !route.borrow().allows(new.client.ip()) {
            route.borrow().meter.refused.inc();
            return Err(io::Error::other("the client is outside loadBalancerSourceRanges"));
        }
        Ok(route)
    }

    /// Logs now and then, so that a flood of connections is no flood of lines.
    fn log_refusal(&self, new: &NewConnection, error: &io::Error) {
        let mut state = self.state.lock();
        if state.last_logged.is_none_or(|time| time.elapsed() > LOG_INTERVAL) {
            state.last_logged = Some(Instant::now());
            tracing::warn!(%error, client = %new.client, dialed = %new.dialed, "refused a {} connection", new.protocol);
        }
    }
}

pub struct Traffic {
    pub metrics: Arc<Metrics>,
    limits: Limits,
    requests: Requests,
    slots: Slots,
    /// Those of the engine that runs now.
    connections: Mutex<Option<Arc<Connections>>>,
    api_server: Option<Arc<ApiServer>>,
    hosts: Mutex<HashMap<DeviceId, Arc<HostTraffic>>>,
}

/// While it lives, a device's connections go to its host's routes.
pub struct Attachment<'a>(&'a Traffic, DeviceId);

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        if let Some(host) = self.0.hosts.lock().remove(&self.1) {
            host.state.lock().routes.clear();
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
            slots: Slots::new(limits),
            connections: Mutex::default(),
            hosts: Mutex::default(),
        }
    }

    /// Counts a connection, if the host and the pod have room for it.
    pub fn occupy<'a>(
        &'a self,
        host: &'a HostTraffic,
        protocol: Protocol,
        route: &RouteMetrics,
    ) -> io::Result<Slot<'a>> {
        self.slots.take(&host.usage, protocol).inspect_err(|_| {
            route.refused.inc();
        })
    }

    pub fn connections(&self) -> io::Result<Arc<Connections>> {
        self.connections.lock().clone().ok_or_else(|| io::Error::other("the engine is not running"))
    }

    /// The device that runs a host.
    pub fn device_of(&self, host: &Arc<HostTraffic>) -> Option<DeviceId> {
        self.hosts.lock().iter().find(|(_, attached)| Arc::ptr_eq(attached, host)).map(|(device, _)| *device)
    }

    pub fn attach(&self, device: DeviceId, host: Arc<HostTraffic>) -> Attachment<'_> {
        self.hosts.lock().insert(device, host);
        Attachment(self, device)
    }

    /// Serves one run of the engine after another.
    pub async fn accept(self: Arc<Self>, listener: UnixListener) {
        let mut backoff = Backoff::quick();
        loop {
            match listener.accept().await {
                Ok((engine, _)) => {
                    backoff.reset();
                    let connections = Connections::new(engine);
                    *self.connections.lock() = Some(Arc::clone(&connections));
                    connections
                        .serve(|new, connection| drop(tokio::spawn(Arc::clone(&self).handle(new, connection))))
                        .await;
                }
                Err(error) => {
                    tracing::warn!(%error, "accepting from the engine");
                    backoff.wait().await;
                }
            }
        }
    }

    /// To refuse a connection is to drop it, which the engine passes on as a reset.
    async fn handle(self: Arc<Self>, new: NewConnection, connection: Connection) {
        let Some(host) = self.hosts.lock().get(&new.device).cloned() else { return };
        if let Err(error) = self.forward(&host, &new, &connection).await {
            host.log_refusal(&new, &error);
        }
    }

    /// An error means that the connection never reached a backend.
    async fn forward(&self, host: &HostTraffic, new: &NewConnection, connection: &Connection) -> io::Result<()> {
        let route = host.route_for(new)?;
        let meter = Arc::clone(&route.borrow().meter);
        let mut slot = self.occupy(host, new.protocol, &meter)?;
        let stats = Box::pin(self.open_stats(&meter, new)).await;
        let (mut changes, mode) = (route.clone(), route.borrow().spec.api_server);
        let Limits { keepalive, udp_idle, .. } = self.limits;
        let forwarding = async {
            match (self.api_server.as_ref().zip(mode), new.protocol) {
                (Some((server, mode)), _) => Box::pin(server.serve(connection, new, mode, &stats)).await,
                (None, Protocol::Tcp) => tcp::forward(connection, new, route, keepalive, &stats).await,
                (None, Protocol::Udp) => udp::forward(connection, route, &mut slot, udp_idle, &stats).await,
            }
        };
        tokio::select! {
            outcome = forwarding => outcome,
            _ = changes.wait_for(|route| !route.allows(new.client.ip()) || route.spec.api_server != mode) => Ok(()),
        }
    }

    async fn open_stats(&self, meter: &Arc<RouteMetrics>, new: &NewConnection) -> Arc<ConnectionStats> {
        let mut stats = ConnectionStats::open(meter, new.client);
        if stats::is_logged() {
            stats.caller = self.requests.who_is(new.device, new.client).await.unwrap_or_default();
        }
        Arc::new(stats)
    }
}
