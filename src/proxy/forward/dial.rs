//! Dials a route's backend.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use hyper::Response;
use socket2::{Domain, Type};
use tokio::net::{TcpStream, UdpSocket, lookup_host};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::backend_tls::{self, Socket, TlsClient};
use super::balancer::{Asker, Balancer, Endpoint, FollowedService};
use super::failures::Failures;
use super::metrics::RouteMetrics;
use super::pool::{BackendBody, BackendRequest, HttpSocket, PrivatePools, SendError};
use super::{access_log, source_port, tcp};
use crate::model::subnet::is_forbidden;
use crate::model::{Backend, Endpoints, Protocol};
use crate::proxy::engine::NewConnection;

pub const TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for one address, while there are other addresses to try.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);

/// Tries one backend's endpoints in turn, and remembers whether that works.
pub struct Dialer {
    pub endpoints: Endpoints,
    pub balancer: Balancer,
    pub metrics: Arc<RouteMetrics>,
    pub failures: Failures,
    tls: Option<TlsClient>,
    timeout: Duration,
}

impl Dialer {
    /// A backend whose TLS cannot be set up gets no endpoints, so that nothing is sent to it in the clear.
    pub fn new(
        backend: &Backend,
        service: Option<FollowedService>,
        tls: io::Result<Option<TlsClient>>,
        metrics: Arc<RouteMetrics>,
        failed: Arc<Notify>,
    ) -> Self {
        let failures = Failures::new(failed);
        failures.of_dial(tls.as_ref().err());
        let endpoints = if tls.is_ok() { backend.endpoints.clone() } else { Endpoints::Unavailable };
        let is_cluster_ip = backend.balancing.is_some() && !endpoints.are_of_range();
        let balancer = Balancer::new(&endpoints, is_cluster_ip, service).sticky(backend.sticky);
        let timeout = backend.connect_seconds.map_or(TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
        Self { endpoints, balancer, metrics, failures, tls: tls.ok().flatten(), timeout }
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Returns the response, and the id of its endpoint.
    pub async fn send(
        &self,
        request: &BackendRequest,
        asker: Asker,
        private: &PrivatePools,
    ) -> Result<(Response<BackendBody>, Option<u64>), SendError> {
        let authenticated = private.shared().into_iter().find_map(|pool| self.balancer.id_with(&pool));
        let asker = Asker { pinned: authenticated.or(asker.pinned), ..asker };
        let outcome = self.try_each(asker, |endpoint, time_limit| async move {
            let open = || Box::pin(self.metrics.time_dial(self.open_http(&endpoint, time_limit, request.is_http2)));
            let pool = private.in_place_of(&endpoint.pool, request);
            let mut response = pool.send(request, open).await?;
            if let Some(address) = endpoint.address.filter(|_| access_log::logs_requests()) {
                response.extensions_mut().insert(address);
            }
            Ok((response, endpoint.id))
        });
        let outcome = outcome.await;
        match &outcome {
            Ok(_) => self.failures.of_request(None),
            Err(SendError::Backend(error) | SendError::Unread(error)) => self.failures.of_request(Some(error)),
            Err(_) => {}
        }
        outcome
    }

    async fn open_http(&self, to: &Endpoint, time_limit: Duration, is_http2: bool) -> io::Result<Box<dyn Socket>> {
        let socket = HttpSocket::new(self.connect(to, time_limit, source_port::connect).await?, to.address.is_some())?;
        backend_tls::open(socket, self.tls.as_ref(), is_http2).await
    }

    /// With TLS if the backend needs it, so that a handshake that fails counts as a failed dial.
    pub async fn stream(&self, client: IpAddr, keepalive: Duration) -> io::Result<Box<dyn Socket>> {
        self.dial(client, |address| async move {
            let socket = source_port::connect(address).await?;
            tcp::detect_dead_peer(&socket, keepalive)?;
            backend_tls::open(socket, self.tls.as_ref(), false).await
        })
        .await
    }

    pub async fn tcp(&self, new: &NewConnection) -> io::Result<TcpStream> {
        self.dial_for(new, source_port::connect).await
    }

    pub async fn udp(&self, new: &NewConnection) -> io::Result<UdpSocket> {
        self.dial_for(new, connected_udp).await
    }

    /// Most ports of a range are closed. So a failure there says nothing about the pod, and no other is tried.
    async fn dial_for<S, F>(&self, new: &NewConnection, open: impl Fn(SocketAddr) -> F + Copy) -> io::Result<S>
    where
        F: Future<Output = io::Result<S>>,
    {
        if !self.endpoints.are_of_range() {
            return self.dial(new.client.ip(), open).await;
        }
        self.balancer.listed().await;
        let chosen = self.balancer.choose(Asker { address: Some(new.client.ip()), pinned: None }, &[]);
        let (endpoint, _) = chosen.ok_or(SendError::NoEndpoints)?;
        let at_dialed_port = |pod: SocketAddr| open(SocketAddr::new(pod.ip(), new.dialed.port()));
        self.metrics.time_dial(self.connect(&endpoint, self.timeout, at_dialed_port)).await
    }

    /// Dials without a client, so that the failure clears even if the clients have given up.
    pub async fn retry(&self, protocol: Protocol) {
        if self.endpoints == Endpoints::Unavailable || !self.failures.has_failed_dial() {
            return;
        }
        let attempt = |endpoint: Arc<Endpoint>, time_limit| async move {
            match protocol {
                Protocol::Tcp => self.open_http(&endpoint, time_limit, false).await.map(drop),
                Protocol::Udp => self.connect(&endpoint, time_limit, connected_udp).await.map(drop),
            }
            .map_err(SendError::Unsent)
        };
        let _ = self.try_each(Asker::default(), attempt).await;
    }

    async fn dial<S, F>(&self, client: IpAddr, open: impl Fn(SocketAddr) -> F + Copy) -> io::Result<S>
    where
        F: Future<Output = io::Result<S>>,
    {
        let attempt = |endpoint: Arc<Endpoint>, time_limit| async move {
            self.connect(&endpoint, time_limit, open).await.map_err(SendError::Unsent)
        };
        self.metrics.time_dial(self.try_each(Asker { address: Some(client), pinned: None }, attempt).err_into()).await
    }

    /// Goes on to another endpoint for as long as nothing has been sent. `attempt` also gets the time for its dial.
    async fn try_each<T, F>(&self, asker: Asker, attempt: impl Fn(Arc<Endpoint>, Duration) -> F) -> Result<T, SendError>
    where
        F: Future<Output = Result<T, SendError>>,
    {
        self.balancer.listed().await;
        let (end, mut tried, mut unsent, mut unread) = (Instant::now() + self.timeout, Vec::new(), None, None);
        while Instant::now() < end
            && let Some((endpoint, has_more)) = self.balancer.choose(asker, &tried)
        {
            let left = end.duration_since(Instant::now());
            match attempt(Arc::clone(&endpoint), if has_more { left.min(ATTEMPT_TIMEOUT) } else { left }).await {
                Err(SendError::Unsent(error)) => unsent = Some(error),
                Err(error @ SendError::Unread(_)) => unread = Some(error),
                outcome => {
                    if let Err(SendError::Backend(_)) = outcome {
                        endpoint.skip();
                    }
                    self.failures.of_dial(None);
                    return outcome;
                }
            }
            endpoint.skip();
            tried.push(endpoint);
        }
        // The operator reports a Service that has no endpoints.
        if self.endpoints != Endpoints::Unavailable {
            self.failures.of_dial(unsent.as_ref());
        }
        Err(unsent.map(SendError::Unsent).or(unread).unwrap_or(SendError::NoEndpoints))
    }

    /// Tries an ExternalName's addresses one after another.
    async fn connect<S, F>(&self, to: &Endpoint, time_limit: Duration, open: impl Fn(SocketAddr) -> F) -> io::Result<S>
    where
        F: Future<Output = io::Result<S>>,
    {
        let attempts = async {
            let mut addresses = match &self.endpoints {
                Endpoints::Dns { name, port } => resolve(name, *port).await?,
                Endpoints::Addresses(_) | Endpoints::Unavailable => Vec::from_iter(to.address),
            };
            fastrand::shuffle(&mut addresses);
            let mut failure = io::Error::other("the route has no backend");
            while let Some(address) = addresses.pop() {
                let time_limit = if addresses.is_empty() { self.timeout } else { ATTEMPT_TIMEOUT };
                match timeout(time_limit, open(address)).await.map_err(io::Error::from).flatten() {
                    Ok(socket) => return Ok(socket),
                    Err(error) => failure = io::Error::new(error.kind(), format!("backend {address}: {error}")),
                }
            }
            Err(failure)
        };
        let silent = |_| io::Error::new(io::ErrorKind::TimedOut, "the backend did not answer");
        timeout(time_limit, attempts).await.map_err(silent)?
    }
}

/// Connecting a UDP socket sends no packet.
pub async fn connected_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(address).await?;
    Ok(socket)
}

/// An ICMP socket sends only echo requests, and needs no privilege.
pub fn connected_icmp(address: SocketAddr) -> io::Result<socket2::Socket> {
    let protocol = if address.is_ipv4() { socket2::Protocol::ICMPV4 } else { socket2::Protocol::ICMPV6 };
    let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), Some(protocol));
    let advice = |error| format!("{error}; allow pings with the sysctl net.ipv4.ping_group_range");
    let socket = socket.map_err(|error| io::Error::other(advice(error)))?;
    socket.connect(&address.into())?;
    Ok(socket)
}

/// The source address equals the destination only if the destination is the pod's own address.
pub fn is_to_this_pod(socket: &UdpSocket) -> bool {
    let [source, destination] =
        [socket.local_addr(), socket.peer_addr()].map(|end| Some(end.ok()?.ip().to_canonical()));
    source.is_none() || source == destination
}

/// Resolves the name for each connection, and returns only the allowed addresses. The caller dials those addresses, so
/// the name cannot change after the check.
async fn resolve(name: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    // The trailing dot disables the pod's DNS search path, as a CNAME would.
    let absolute =
        if name.parse::<IpAddr>().is_ok() { name.to_owned() } else { format!("{}.", name.trim_end_matches('.')) };
    let found = lookup_host((absolute, port))
        .await
        .map_err(|error| io::Error::new(error.kind(), format!("resolving {name}: {error}")))?;
    let mut usable = Vec::new();
    for address in found.filter(|address| !is_forbidden(address.ip())) {
        if connected_udp(address).await.is_ok_and(|socket| !is_to_this_pod(&socket)) {
            usable.push(address);
        }
    }
    if usable.is_empty() {
        return Err(io::Error::other(format!(
            "{name} resolves only to addresses that are loopback, link-local, the proxy's own or unreachable"
        )));
    }
    Ok(usable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_external_name_may_not_lead_to_the_pod_or_its_link() {
        let forbidden = [
            "127.0.0.1",
            "127.9.9.9",
            "0.0.0.0",
            "169.254.1.1",
            "::1",
            "::",
            "fe80::1",
            "::ffff:127.0.0.1",
            "fd00:ec2::254",
            "fd00:ec2::23",
            "fd20:ce::254",
            "fd00:c1::a9fe:a9fe",
            "fd00:a9fe:a9fe::1",
            "fd00:42::42",
        ];
        for address in forbidden {
            assert!(is_forbidden(address.parse().unwrap()), "{address}");
        }
        for address in ["10.0.0.1", "192.0.2.1", "fd00::1", "2001:db8::1"] {
            assert!(!is_forbidden(address.parse().unwrap()), "{address}");
        }
    }
}
