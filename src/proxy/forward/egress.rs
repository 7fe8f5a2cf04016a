//! One egress route: it listens on the pod's address, and dials only through the tailnet.

mod handshake;
mod proxy;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixDatagram};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::accept::Traffic;
use super::access_log::Trail;
use super::host_traffic::HostTraffic;
use super::metrics::RouteMetrics;
use super::pods::{PATIENCE, Pods, WAITING};
use super::stats::ConnectionStats;
use super::{tcp, udp};
use crate::crd::{EgressReport, EgressRoute, names};
use crate::model::{Listener, Protocol, subnet};
use crate::plan::egress::callers::{AllowedCallers, CallerVerdict};
use crate::proxy::engine::{Connection, DeviceId, Peer, Requests};
use crate::runtime::Backoff;

/// How long a failed dial is reported, unless a later one succeeds.
const FAILURE_TTL: Duration = Duration::from_mins(5);
const MAX_DATAGRAM_SIZE: usize = 64 << 10;

pub struct EgressListener {
    /// Its `allow_from` is not kept up to date. `callers` is.
    route: EgressRoute,
    callers: watch::Sender<Arc<AllowedCallers>>,
    pods: Arc<Pods>,
    traffic: Arc<Traffic>,
    host: Arc<HostTraffic>,
    requests: Requests,
    device: DeviceId,
    metrics: Arc<RouteMetrics>,
    /// The device that the route's target names, if the tailnet has it.
    peer: Mutex<Option<Peer>>,
    failure: Mutex<Option<(String, Instant)>>,
}

impl EgressListener {
    pub fn new(
        traffic: &Arc<Traffic>,
        host: &Arc<HostTraffic>,
        host_name: &str,
        (requests, device): (&Requests, DeviceId),
        route: &EgressRoute,
        pods: &Arc<Pods>,
    ) -> Arc<Self> {
        let listener = Listener::new(route.service_port, route.protocol);
        Arc::new(Self {
            route: route.clone(),
            callers: watch::Sender::new(Arc::new(AllowedCallers::PodsOf(<_>::default()))),
            pods: Arc::clone(pods),
            traffic: Arc::clone(traffic),
            host: Arc::clone(host),
            requests: requests.clone(),
            device,
            metrics: traffic.metrics.route(host_name, listener, &format!("{}:{}", route.target, route.target_port)),
            peer: Mutex::default(),
            failure: Mutex::default(),
        })
    }

    /// Whether the route differs at most in its callers, so that the connections of the others can stay open.
    pub fn serves(&self, route: &EgressRoute) -> bool {
        self.route == EgressRoute { allow_from: self.route.allow_from.clone(), ..route.clone() }
    }

    pub fn set_callers(&self, callers: AllowedCallers) {
        self.callers.send_if_modified(|current| std::mem::replace(current, Arc::new(callers)) != *current);
    }

    pub fn set_peer(&self, peer: Option<Peer>) {
        *self.peer.lock() = peer;
    }

    /// `exit_problem` is why the device's exit node cannot be used.
    pub fn report(&self, exit_problem: Option<String>) -> EgressReport {
        let (EgressRoute { target_port, listen_port, .. }, peer) = (&self.route, self.peer.lock().clone());
        let target = self.route.full_target();
        let failure = self.failure.lock().clone().filter(|(_, time)| time.elapsed() < FAILURE_TTL);
        let problem = match &peer {
            _ if self.route.is_proxy() => exit_problem.or(failure.map(|(cause, _)| cause)),
            Some(_) => failure.map(|(cause, _)| format!("port {target_port} of {target}: {cause}")),
            None => Some(format!(
                "{target} is not on the tailnet, or its access rules hide it from the device's tags; check both, and acceptRoutes for a subnet"
            )),
        };
        let problem = problem.or_else(|| self.pods.problem(&self.callers.borrow()));
        EgressReport { listen_port: *listen_port, dns_name: peer.and_then(|peer| peer.dns_name), problem }
    }

    /// Retries, because binding can fail while the listener of the route's previous version closes.
    pub async fn listen(self: Arc<Self>, pod_ip: IpAddr) {
        let address = SocketAddr::new(pod_ip, self.route.listen_port);
        let (mut backoff, mut connections) = (Backoff::quick(), JoinSet::new());
        loop {
            let ended = match self.route.protocol {
                Protocol::Tcp => self.accept_tcp(address, &mut connections).await,
                Protocol::Udp => self.accept_udp(address).await,
            };
            let failure = ended.err().map(|error| format!("the replica cannot listen on {address}: {error}"));
            tracing::warn!(failure, "an egress listener stopped");
            *self.failure.lock() = failure.map(|failure| (failure, Instant::now()));
            backoff.wait().await;
        }
    }

    fn source(&self) -> String {
        format!("Service {}", self.route.service)
    }

    /// Runs `forward` if the client is allowed, and for as long as it is.
    async fn if_allowed(&self, client: SocketAddr, forward: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let mut changes = self.callers.subscribe();
        let mut callers = Arc::clone(&changes.borrow_and_update());
        Box::pin(self.admit(&callers, client)).await?;
        let lost_access = async {
            while self.pods.still_allows(&callers, client.ip()) {
                // A pod that reuses the address could carry on with a UDP session, but not with a TCP connection.
                let may_be_taken_over = self.route.protocol == Protocol::Udp && *callers != AllowedCallers::Any;
                tokio::select! {
                    _ = changes.changed() => {}
                    () = self.pods.lost(&callers, client.ip()), if may_be_taken_over => {}
                }
                callers = Arc::clone(&changes.borrow_and_update());
            }
        };
        tokio::select! {
            biased;
            () = lost_access => Ok(()),
            outcome = forward => outcome,
        }
    }

    async fn admit(&self, callers: &AllowedCallers, client: SocketAddr) -> io::Result<()> {
        let place = WAITING.try_acquire();
        let patience = if place.is_ok() { PATIENCE } else { Duration::ZERO };
        let cause = match self.pods.judge(callers, client.ip(), patience).await {
            CallerVerdict::Allowed => return Ok(()),
            CallerVerdict::OtherNamespace(name) => {
                format!("its namespace is {name}; add that to {}", names::ALLOW_FROM)
            }
            CallerVerdict::Unknown => {
                format!("no known pod has its address; only * in {} admits it", names::ALLOW_FROM)
            }
        };
        self.metrics.series().refused.inc();
        self.host.log_refused(client, &self.metrics.labels.backend, Some(&self.source()), None, &cause);
        Err(io::ErrorKind::PermissionDenied.into())
    }

    /// Makes the engine forward between `socket` and the target.
    async fn dial(&self, socket: impl AsFd, client: SocketAddr) -> io::Result<Connection> {
        let peer = self.peer.lock().as_ref().map(|peer| SocketAddr::new(peer.address, self.route.target_port));
        let dialled = self.dial_at(peer, (socket, &[]), client).await;
        if peer.is_some() {
            *self.failure.lock() = dialled.as_ref().err().map(|error| (error.to_string(), Instant::now()));
        }
        dialled
    }

    async fn dial_at(
        &self,
        peer: Option<SocketAddr>,
        socket: (impl AsFd, &'static [u8]),
        client: SocketAddr,
    ) -> io::Result<Connection> {
        let trail = Trail::if_logged();
        let mut stats = ConnectionStats::open(&self.metrics, client, trail.clone());
        if trail.is_some() {
            stats.identity = Some(self.pods.identify(client.ip()));
        }
        let dial = async {
            let address = peer.ok_or(io::ErrorKind::HostUnreachable)?;
            trail.inspect(|trail| trail.set(&self.source(), address));
            if subnet::is_forbidden(address.ip()) || subnet::is_forbidden(subnet::behind(address.ip())) {
                return Err(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    "loopback, link-local and metadata addresses are never dialled",
                ));
            }
            self.traffic.connections()?.dial(self.device, self.route.protocol, address, socket, Arc::new(stats)).await
        };
        self.metrics.time_dial(dial).await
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
        tcp::prepare(&client, self.traffic.limits.keepalive)?;
        let address = client.peer_addr()?;
        let forward = async {
            let _slot = self.traffic.take_slot(&self.host, Protocol::Tcp, &self.metrics)?;
            if self.route.is_proxy() {
                return Box::pin(self.serve_proxy(client, address)).await;
            }
            self.dial(client.into_std()?, address).await?.closed().await;
            Ok(())
        };
        self.if_allowed(address, forward).await
    }

    async fn accept_udp(self: &Arc<Self>, address: SocketAddr) -> io::Result<()> {
        let socket = Arc::new(UdpSocket::bind(address).await?);
        *self.failure.lock() = None;
        let (mut relays, mut sessions) = (HashMap::new(), JoinSet::new());
        let mut buffer = Vec::with_capacity(MAX_DATAGRAM_SIZE);
        loop {
            buffer.clear();
            tokio::select! {
                received = socket.recv_buf_from(&mut buffer) => {
                    let (_, client) = received?;
                    // All clients share the listener, so the engine gets one end of a socket pair for each client.
                    if let Entry::Vacant(vacant) = relays.entry(client)
                        && let Ok((ours, theirs)) = UnixDatagram::pair()
                    {
                        let ours = Arc::clone(vacant.insert(Arc::new(ours)));
                        let (egress, socket) = (Arc::clone(self), Arc::clone(&socket));
                        sessions.spawn(async move {
                            (client, egress.if_allowed(client, egress.forward_udp(&socket, client, &ours, theirs)).await)
                        });
                    }
                    // If the socket pair is full, the datagram is dropped, as on any network.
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
        let mut slot = self.traffic.take_slot(&self.host, Protocol::Udp, &self.metrics)?;
        let connection = Box::pin(self.dial(theirs.into_std()?, client)).await?;
        let replies = async {
            loop {
                // An idle session holds no buffer.
                ours.readable().await?;
                let mut datagram = Vec::with_capacity(MAX_DATAGRAM_SIZE);
                match ours.try_recv_buf(&mut datagram) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    received => drop(listener.send_to(&datagram[..received?], client).await?),
                }
            }
        };
        tokio::select! {
            ended = replies => ended,
            () = udp::while_in_use(&connection, &mut slot, self.traffic.limits.udp_idle) => Ok(()),
        }
    }
}
