//! An egress replica: it listens on the pod's address, and dials only through the tailnet.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kube::ResourceExt;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixDatagram};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::accept::HostTraffic;
use super::metrics::RouteMetrics;
use super::stats::ConnectionStats;
use super::{tcp, udp};
use crate::crd::{EgressReport, EgressRoute, Login, ProxyReport};
use crate::model::{Listener, Protocol};
use crate::proxy::Replica;
use crate::proxy::engine::{Connection, DeviceId, Peer};
use crate::proxy::host::Host;
use crate::runtime::Backoff;

/// How often targets are looked up among the peers, and the report is brought up to date.
const REFRESH: Duration = Duration::from_secs(2);
/// How long a failed dial is reported, unless a later one succeeds.
const FAILURE_MEMORY: Duration = Duration::from_mins(5);
const LARGEST_DATAGRAM: usize = 64 << 10;

/// One listening port.
struct EgressListener {
    replica: Arc<Replica>,
    traffic: Arc<HostTraffic>,
    device: DeviceId,
    route: EgressRoute,
    meter: Arc<RouteMetrics>,
    peer: Mutex<Option<Peer>>,
    failure: Mutex<Option<(String, Instant)>>,
}

/// Keeps a listener for each route. Dropping it ends them, and resets their connections.
pub async fn run(host: &Host, device: DeviceId, report: &watch::Sender<ProxyReport>) {
    struct Up<'a>(&'a Replica);
    impl Drop for Up<'_> {
        fn drop(&mut self) {
            self.0.egress_is_up.store(false, Ordering::Relaxed);
        }
    }
    let (replica, mut object) = (Up(&host.replica), host.object.clone());
    let mut listeners = BTreeMap::<u16, (Arc<EgressListener>, AbortOnDropHandle<()>)>::new();
    loop {
        let routes = object.borrow_and_update().spec.egress.clone().map(|egress| egress.routes).unwrap_or_default();
        listeners.retain(|_, (egress, _)| routes.contains(&egress.route));
        let targets: Vec<_> = routes.iter().map(|route| route.target.as_str()).collect();
        let running = report.borrow().login == Login::Running;
        let peers = if running { replica.0.requests.resolve(device, &targets).await.ok() } else { None };
        if let Some(peers) = &peers {
            for route in &routes {
                let (egress, _) =
                    listeners.entry(route.listen_port).or_insert_with(|| EgressListener::open(host, device, route));
                *egress.peer.lock() = peers.get(&route.target).cloned();
            }
            let states: Vec<_> = listeners.values().map(|(egress, _)| egress.report()).collect();
            report.send_if_modified(|report| std::mem::replace(&mut report.egress, states) != report.egress);
        }
        replica.0.egress_is_up.store(peers.is_some(), Ordering::Relaxed);
        tokio::select! {
            Ok(()) = object.changed() => {}
            () = sleep(REFRESH) => {}
        }
    }
}

impl EgressListener {
    fn open(host: &Host, device: DeviceId, route: &EgressRoute) -> (Arc<Self>, AbortOnDropHandle<()>) {
        let (replica, traffic) = (Arc::clone(&host.replica), Arc::clone(&host.traffic));
        let (name, target) = (host.object.borrow().name_any(), format!("{}:{}", route.target, route.target_port));
        let egress = Arc::new(Self {
            meter: replica.traffic.metrics.route(
                &name,
                Listener { port: route.service_port, protocol: route.protocol },
                &target,
            ),
            replica,
            traffic,
            device,
            route: route.clone(),
            peer: Mutex::default(),
            failure: Mutex::default(),
        });
        (Arc::clone(&egress), AbortOnDropHandle::new(tokio::spawn(egress.listen())))
    }

    fn report(&self) -> EgressReport {
        let (EgressRoute { target, target_port, listen_port, .. }, peer) = (&self.route, self.peer.lock().clone());
        let failure = self.failure.lock().clone().filter(|(_, time)| time.elapsed() < FAILURE_MEMORY);
        let problem = match &peer {
            Some(_) => failure.map(|(cause, _)| format!("port {target_port} of {target}: {cause}")),
            None => Some(format!(
                "{target} is not on the tailnet, or its access rules hide it from the group's tags; check both"
            )),
        };
        EgressReport { listen_port: *listen_port, dns_name: peer.and_then(|peer| peer.dns_name), problem }
    }

    /// Binding can fail for a moment, while the listener of the route's last version closes.
    async fn listen(self: Arc<Self>) {
        let address = SocketAddr::new(self.replica.settings.pod_ip, self.route.listen_port);
        let (mut backoff, mut connections) = (Backoff::quick(), JoinSet::new());
        loop {
            let ended = match self.route.protocol {
                Protocol::Tcp => self.accept_tcp(address, &mut connections).await,
                Protocol::Udp => self.accept_udp(address).await,
            };
            let failure = ended.err().map(|error| format!("the replica cannot listen on {address}: {error}"));
            tracing::warn!(failure, "egress");
            *self.failure.lock() = failure.map(|failure| (failure, Instant::now()));
            backoff.wait().await;
        }
    }

    /// Has the engine join a socket to the target.
    async fn dial(&self, socket: impl AsFd, client: SocketAddr) -> io::Result<Connection> {
        let stats = Arc::new(ConnectionStats::open(&self.meter, client));
        let dial = async {
            let peer = self.peer.lock().as_ref().map(|peer| peer.address).ok_or(io::ErrorKind::HostUnreachable)?;
            let (address, connections) =
                (SocketAddr::new(peer, self.route.target_port), self.replica.traffic.connections()?);
            let dialled = connections.dial(self.device, self.route.protocol, address, socket, stats).await;
            *self.failure.lock() = dialled.as_ref().err().map(|error| (error.to_string(), Instant::now()));
            dialled
        };
        self.meter.time_dial(dial).await
    }

    async fn accept_tcp(
        self: &Arc<Self>,
        address: SocketAddr,
        connections: &mut JoinSet<io::Result<()>>,
    ) -> io::Result<()> {
        let listener = TcpListener::bind(address).await?;
        *self.failure.lock() = None;
        loop {
            tokio::select! {
                accepted = listener.accept() => drop(connections.spawn(Arc::clone(self).forward_tcp(accepted?.0))),
                Some(_) = connections.join_next() => {}
            }
        }
    }

    async fn forward_tcp(self: Arc<Self>, client: TcpStream) -> io::Result<()> {
        tcp::prepare(&client, self.replica.settings.limits.keepalive)?;
        let _slot = self.replica.traffic.occupy(&self.traffic, Protocol::Tcp, &self.meter)?;
        let address = client.peer_addr()?;
        self.dial(client.into_std()?, address).await?.closed().await;
        Ok(())
    }

    async fn accept_udp(self: &Arc<Self>, address: SocketAddr) -> io::Result<()> {
        let socket = Arc::new(UdpSocket::bind(address).await?);
        *self.failure.lock() = None;
        let (mut relays, mut sessions) = (HashMap::new(), JoinSet::new());
        let mut buffer = Vec::with_capacity(LARGEST_DATAGRAM);
        loop {
            buffer.clear();
            tokio::select! {
                received = socket.recv_buf_from(&mut buffer) => {
                    let (_, client) = received?;
                    // All clients share the listener, so the engine gets one end of a pair for each.
                    if let Entry::Vacant(vacant) = relays.entry(client)
                        && let Ok((ours, theirs)) = UnixDatagram::pair()
                    {
                        let ours = Arc::clone(vacant.insert(Arc::new(ours)));
                        let (egress, socket) = (Arc::clone(self), Arc::clone(&socket));
                        sessions.spawn(async move { (client, egress.forward_udp(&socket, client, &ours, theirs).await) });
                    }
                    // A datagram for which the pair has no room is lost, as on any network.
                    if let Some(relay) = relays.get(&client) {
                        let _ = SockRef::from(&**relay).send(&buffer);
                    }
                }
                Some(Ok((client, _))) = sessions.join_next() => drop(relays.remove(&client)),
            }
        }
    }

    async fn forward_udp(
        &self,
        listener: &UdpSocket,
        client: SocketAddr,
        ours: &UnixDatagram,
        theirs: UnixDatagram,
    ) -> io::Result<()> {
        let mut slot = self.replica.traffic.occupy(&self.traffic, Protocol::Udp, &self.meter)?;
        let connection = Box::pin(self.dial(theirs.into_std()?, client)).await?;
        let replies = async {
            loop {
                // An idle session holds no buffer.
                ours.readable().await?;
                let mut datagram = Vec::with_capacity(LARGEST_DATAGRAM);
                match ours.try_recv_buf(&mut datagram) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    received => drop(listener.send_to(&datagram[..received?], client).await?),
                }
            }
        };
        tokio::select! {
            ended = replies => ended,
            () = udp::while_in_use(&connection, &mut slot, self.replica.settings.limits.udp_idle) => Ok(()),
        }
    }
}
