//! Connections from the engine: which route each is for, and whether there is room for it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio::time::Instant;

use super::api_server::ApiServer;
use super::limits::{HostUsage, Slot, Slots};
use super::metrics::{Metrics, RouteMetrics};
use super::routes::{ActiveRoute, RouteTable, RouteWatch};
use super::stats::{self, ConnectionStats};
use super::{dial, tcp, udp};
use crate::model::{Action, ApiServerMode, Listener, Protocol, Route, RouteOptions};
use crate::proxy::engine::{Connection, Connections, DeviceId, NewConnection, Requests};
use crate::proxy::settings::Limits;
use crate::runtime::Backoff;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// One host's routes and open connections.
#[derive(Default)]
pub struct HostTraffic {
    pub routes: RouteTable,
    usage: HostUsage,
    last_logged: Mutex<Option<Instant>>,
}

impl HostTraffic {
    /// None while the host has connections.
    pub fn idle_for(&self) -> Option<Duration> {
        self.usage.idle_for()
    }

    /// Logs at most once in each interval, so that a flood of connections does not flood the log.
    fn log_refusal(&self, new: &NewConnection, error: &io::Error) {
        let mut last_logged = self.last_logged.lock();
        if last_logged.is_none_or(|time| time.elapsed() > LOG_INTERVAL) {
            *last_logged = Some(Instant::now());
            tracing::warn!(%error, client = %new.client, dialed = %new.dialed, "refused a {} connection", new.protocol);
        }
    }
}

/// The connections of all of this replica's hosts.
pub struct Traffic {
    pub metrics: Arc<Metrics>,
    pub limits: Limits,
    requests: Requests,
    slots: Slots,
    /// The connections of the engine's current run.
    connections: Mutex<Option<Arc<Connections>>>,
    api_server: Option<Arc<ApiServer>>,
    hosts: Mutex<HashMap<DeviceId, Arc<HostTraffic>>>,
}

/// Until this is dropped, a device's connections go to its host's routes.
pub struct Attachment<'a>(&'a Traffic, DeviceId);

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        if let Some(host) = self.0.hosts.lock().remove(&self.1) {
            host.routes.clear();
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
    pub fn take_slot<'a>(
        &'a self,
        host: &'a HostTraffic,
        protocol: Protocol,
        route: &RouteMetrics,
    ) -> io::Result<Slot<'a>> {
        self.slots.take(&host.usage, protocol).inspect_err(|_| {
            route.series().refused.inc();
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

    /// Dropping a connection refuses it, and the engine sends the client a reset.
    async fn handle(self: Arc<Self>, new: NewConnection, connection: Connection) {
        let Some(host) = self.hosts.lock().get(&new.device).cloned() else { return };
        if let Err(error) = self.forward(&host, &new, &connection).await {
            host.log_refusal(&new, &error);
        }
    }

    /// An error means that the connection never reached a backend.
    async fn forward(&self, host: &HostTraffic, new: &NewConnection, connection: &Connection) -> io::Result<()> {
        let listener = Listener { port: new.dialed.port(), protocol: new.protocol };
        let mut changes = host.routes.get(listener).ok_or_else(|| io::Error::other("no route"))?;
        let active = Arc::clone(&changes.borrow());
        if !allows(&active.route, new.client.ip()) {
            active.metrics.series().refused.inc();
            return Err(io::Error::other("the client is outside loadBalancerSourceRanges"));
        }
        let mut slot = self.take_slot(host, new.protocol, &active.metrics)?;
        let stats = Box::pin(self.open_stats(&active.metrics, new)).await;
        let route = changes.clone();
        let must_end = |now: &Arc<ActiveRoute>| {
            !allows(&now.route, new.client.ip()) || api_server_mode(&now.route) != api_server_mode(&active.route)
        };
        tokio::select! {
            outcome = self.serve(&active, route, new, connection, &mut slot, &stats) => outcome,
            _ = changes.wait_for(must_end) => Ok(()),
        }
    }

    /// Dials are boxed, so that an open connection does not keep their memory.
    async fn serve(
        &self,
        active: &ActiveRoute,
        changes: RouteWatch,
        new: &NewConnection,
        connection: &Connection,
        slot: &mut Slot<'_>,
        stats: &Arc<ConnectionStats>,
    ) -> io::Result<()> {
        let (options, endpoints) = match (&active.route.action, &self.api_server) {
            (Action::Forward { options, endpoints }, _) => (options, endpoints),
            (Action::KubeApi(mode), Some(server)) => {
                return Box::pin(server.serve(connection, new, *mode, stats)).await;
            }
            (Action::KubeApi(_), None) => return Err(io::Error::other("the group is not of type kube-apiserver")),
        };
        // Every option is named, so that a new one cannot be forgotten. `forward` has already checked `access`.
        let RouteOptions { target: _, access: _, proxy_protocol } = options;
        match new.protocol {
            Protocol::Tcp => {
                let dial = async {
                    let socket = active.record_dial(dial::tcp(endpoints, &active.round_robin)).await?;
                    tcp::prepare_backend(socket, new, *proxy_protocol, self.limits.keepalive).await
                };
                let socket = Box::pin(dial).await?;
                connection.forward_to(socket, stats.clone()).await?;
                connection.closed().await;
            }
            Protocol::Udp => {
                let socket = Box::pin(active.record_dial(dial::udp(endpoints, &active.round_robin))).await?;
                let backend = socket.peer_addr()?;
                connection.forward_to(socket.into_std()?, stats.clone()).await?;
                tokio::select! {
                    () = udp::while_in_use(connection, slot, self.limits.udp_idle) => {}
                    () = udp::backend_removed(changes, endpoints, backend) => {}
                }
            }
        }
        Ok(())
    }

    async fn open_stats(&self, metrics: &Arc<RouteMetrics>, new: &NewConnection) -> Arc<ConnectionStats> {
        let mut stats = ConnectionStats::open(metrics, new.client);
        if stats::is_logged() {
            stats.caller = self.requests.who_is(new.device, new.client).await.unwrap_or_default();
        }
        Arc::new(stats)
    }
}

fn allows(route: &Route, client: IpAddr) -> bool {
    route.options().is_none_or(|options| options.access.allows(client))
}

fn api_server_mode(route: &Route) -> Option<ApiServerMode> {
    if let Action::KubeApi(mode) = route.action { Some(mode) } else { None }
}
