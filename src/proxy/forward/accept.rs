//! Connections from the engine: which route each is for, and whether there is room for it.

mod pods;
mod routed;
mod stream;

use super::access_log::{self, Trail};
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{UnixDatagram, UnixListener, UnixStream};
use tokio::time::timeout;

use super::access::{ClientConnection, Denial};
use super::api_server::ApiServer;
use super::budget::Budget;
use super::callers::WhoIs;
use super::dns::NameServer;
use super::group::Group;
use super::guards::Guards;
use super::host_traffic::HostTraffic;
use super::limits::{Slot, Slots};
use super::metrics::{Metrics, RouteMetrics};
use super::port::PortParts;
use super::reach::RunningHost;
use super::slices::SliceWatches;
use super::stats::ConnectionStats;
use super::subnets::SubnetTable;
use crate::crd::{TailnetHost, TailnetHostSpec};
use crate::model::port::FirstMessage;
use crate::model::{Listener, Protocol, Route};
use crate::proxy::engine::{Connection, Connections, DeviceId, EngineSocket, NewConnection};
use crate::proxy::settings::Limits;
use crate::runtime::Backoff;

/// How long a client may take to read the rest and close its side, after the proxy has closed its own.
const CLOSE_TIMEOUT: Duration = Duration::from_mins(1);

/// The connections of all of this replica's hosts.
pub struct Traffic {
    pub metrics: Arc<Metrics>,
    pub limits: Limits,
    pub budget: Arc<Budget>,
    pub group: Arc<Group>,
    /// The hosts of all groups, as of a moment ago.
    pub all_hosts: Mutex<Arc<[Arc<TailnetHost>]>>,
    slices: Option<Arc<SliceWatches>>,
    who_is: Arc<dyn WhoIs>,
    slots: Slots,
    /// The connections of the engine's current run.
    connections: Mutex<Option<Arc<Connections>>>,
    api_server: Option<Arc<ApiServer>>,
    hosts: Mutex<HashMap<DeviceId, Arc<HostTraffic>>>,
    /// The hosts that are Tailscale Services, by each of their addresses.
    services: Mutex<HashMap<IpAddr, Arc<HostTraffic>>>,
}

/// Until this is dropped, a device's connections go to its host's routes.
pub struct AttachedDevice<'a>(&'a Traffic, DeviceId);

impl Drop for AttachedDevice<'_> {
    fn drop(&mut self) {
        if let Some(host) = self.0.hosts.lock().remove(&self.1) {
            host.routes.clear();
            host.set_subnets(SubnetTable::default());
        }
    }
}

impl Traffic {
    pub fn new(
        limits: Limits,
        who_is: Arc<dyn WhoIs>,
        api_server: Option<Arc<ApiServer>>,
        slices: Option<Arc<SliceWatches>>,
    ) -> Self {
        Self {
            metrics: Arc::default(),
            limits,
            budget: Arc::new(Budget::new(limits)),
            group: Arc::default(),
            all_hosts: Mutex::default(),
            slices,
            who_is,
            api_server,
            slots: Slots::new(limits),
            connections: Mutex::default(),
            hosts: Mutex::default(),
            services: Mutex::default(),
        }
    }

    /// `name` is the TailnetHost's.
    pub fn set_routes(&self, host: &HostTraffic, name: &str, spec: &TailnetHostSpec) {
        let parts = PortParts {
            metrics: &self.metrics,
            host: name,
            guards: Arc::new(Guards::new(&spec.routes, &spec.guards)),
            dial_failed: &host.routes.dial_failed,
            slices: self.slices.as_deref(),
            certificates: &host.certificates,
            secrets: &host.secrets,
        };
        host.certificates.send_if_modified(|all| std::mem::replace(&mut all.names, spec.names()) != all.names);
        host.name.send_if_modified(|own| std::mem::replace(own, name.to_owned()) != name);
        host.rates.retain(&spec.routes);
        host.routes.set(spec, &parts);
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

    pub fn running_hosts(&self) -> Vec<RunningHost> {
        let of_device = |(device, host): (&DeviceId, &Arc<HostTraffic>)| RunningHost {
            traffic: Arc::clone(host),
            device: *device,
            addresses: Vec::new(),
        };
        let devices: Vec<_> = self.hosts.lock().iter().map(of_device).collect();
        // A replica that serves Services has one device.
        let (mut services, device) = (BTreeMap::new(), devices.first().map_or(0, |own| own.device));
        for (address, host) in self.services.lock().iter() {
            let new = || RunningHost { traffic: Arc::clone(host), device, addresses: Vec::new() };
            let addresses = &mut services.entry(host.name.borrow().clone()).or_insert_with(new).addresses;
            addresses.push(*address);
            addresses.sort();
        }
        devices.into_iter().chain(services.into_values()).collect()
    }

    pub fn attach(&self, device: DeviceId, host: Arc<HostTraffic>) -> AttachedDevice<'_> {
        self.hosts.lock().insert(device, host);
        AttachedDevice(self, device)
    }

    pub fn set_services(&self, services: HashMap<IpAddr, Arc<HostTraffic>>) {
        *self.services.lock() = services;
    }

    /// Serves one run of the engine after another.
    pub async fn accept(self: Arc<Self>, listener: UnixListener) {
        let mut backoff = Backoff::quick();
        loop {
            match listener.accept().await.and_then(|(engine, _)| EngineSocket::new(engine)) {
                Ok(engine) => {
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
        let service = self.services.lock().get(&new.dialed.ip()).cloned();
        let Some(host) = service.or_else(|| self.hosts.lock().get(&new.device).cloned()) else { return };
        let outcome = if new.routed {
            self.route(&host, &new, &connection).await
        } else {
            self.forward(&host, &new, &connection).await
        };
        if let Err(error) = outcome {
            let identity =
                if access_log::logs_connections() { host.callers.identify(&*self.who_is, &new).await } else { None };
            host.log_refusal(&new, identity.as_deref(), &error);
        }
    }

    /// An error means that the connection was refused, or cut off.
    async fn forward(&self, host: &Arc<HostTraffic>, new: &NewConnection, connection: &Connection) -> io::Result<()> {
        let listener = Listener::new(new.dialed.port(), new.protocol);
        let changes = host.routes.get(listener).ok_or(Denial::NoRoute)?;
        let client = Arc::new(ClientConnection::new(*new, Arc::clone(host), changes, Arc::clone(&self.who_is)));
        let port = client.current_port();
        let identity = Box::pin(client.identify_for(&port)).await;
        if !client.may_connect(&port, identity.as_ref().map(|identity| &identity.caller)) {
            port.metrics.series().refused.inc();
            return Err(Denial::NotAllowed.into());
        }
        let (first_message, metrics) = (port.first_message(), Arc::clone(&port.metrics));
        let is_dns = port.first_route().is_some_and(Route::is_dns);
        drop((port, identity));
        let is_passed_on = first_message == FirstMessage::Anything;
        let admission = if is_passed_on { Some(Box::pin(stream::admit(&client, "")).await?) } else { None };
        let mut slot = self.take_slot(host, new.protocol, &metrics)?;
        let stats = Box::pin(self.open_stats(host, &metrics, new, client.trail.clone())).await;
        let serve = async {
            if is_dns {
                return Box::pin(self.serve_dns(&metrics.labels.host, new.protocol, connection, stats, &mut slot))
                    .await;
            }
            if let Some(admission) = &admission {
                return self.pass_on(&client, admission, connection, stats, &mut slot).await;
            }
            let (ours, theirs) = UnixStream::pair()?;
            connection.forward_to(theirs.into_std()?, stats).await?;
            tokio::select! {
                outcome = Box::pin(self.terminate(&client, Box::new(ours))) => outcome?,
                () = connection.closed() => {}
            }
            // The end of the reply is still on its way.
            let _ = timeout(CLOSE_TIMEOUT, connection.closed()).await;
            Ok(())
        };
        tokio::select! {
            outcome = serve => outcome,
            () = client.lost_access(first_message) => Ok(()),
        }
    }

    async fn serve_dns(
        &self,
        host: &str,
        protocol: Protocol,
        connection: &Connection,
        stats: Arc<ConnectionStats>,
        slot: &mut Slot<'_>,
    ) -> io::Result<()> {
        let server = NameServer { host: host.to_owned(), all_hosts: || Arc::clone(&self.all_hosts.lock()) };
        if protocol == Protocol::Tcp {
            let (ours, theirs) = UnixStream::pair()?;
            connection.forward_to(theirs.into_std()?, stats).await?;
            server.serve_tcp(ours).await?;
            let _ = timeout(CLOSE_TIMEOUT, connection.closed()).await;
            return Ok(());
        }
        let (ours, theirs) = UnixDatagram::pair()?;
        connection.forward_to(theirs.into_std()?, stats).await?;
        tokio::select! {
            outcome = server.serve_udp(ours) => outcome,
            () = connection.closed() => Ok(()),
            () = slot.evicted() => Ok(()),
        }
    }

    async fn open_stats(
        &self,
        host: &HostTraffic,
        metrics: &Arc<RouteMetrics>,
        new: &NewConnection,
        trail: Option<Arc<Trail>>,
    ) -> Arc<ConnectionStats> {
        let mut stats = ConnectionStats::open(metrics, new.client, trail);
        if access_log::logs_connections() {
            stats.identity = host.callers.identify(&*self.who_is, new).await;
        }
        Arc::new(stats)
    }
}
