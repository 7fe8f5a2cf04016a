//! Dials a route's backend.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpStream, UdpSocket, lookup_host};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::backend_tls::{self, Socket, TlsClient};
use super::metrics::RouteMetrics;
use crate::model::subnet::is_forbidden;
use crate::model::{Backend, Endpoints, Protocol};

pub const TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for one address, while there are other addresses to try.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);

/// Dials one route's endpoints in turn, and remembers whether that works.
pub struct Dialer {
    pub endpoints: Endpoints,
    pub metrics: Arc<RouteMetrics>,
    tls: Option<TlsClient>,
    round_robin: AtomicUsize,
    /// The first error since the last dial that worked. Later errors could differ only in the address.
    failure: Mutex<Option<(io::ErrorKind, String)>>,
    failed: Arc<Notify>,
}

impl Dialer {
    /// A backend whose TLS cannot be set up gets no endpoints, so that nothing is sent to it in the clear.
    pub fn new(backend: &Backend, metrics: Arc<RouteMetrics>, failed: Arc<Notify>) -> Self {
        let (endpoints, tls, failure) = match TlsClient::for_backend(backend) {
            Ok(tls) => (backend.endpoints.clone(), tls, None),
            Err(error) => {
                failed.notify_one();
                (Endpoints::Unavailable, None, Some(error.to_string()))
            }
        };
        let round_robin = AtomicUsize::new(fastrand::usize(..1 << 16));
        Self {
            endpoints,
            metrics,
            tls,
            round_robin,
            failure: Mutex::new(failure.map(|text| (io::ErrorKind::Other, text))),
            failed,
        }
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// With TLS if the backend needs it, so that a handshake that fails counts as a failed dial.
    pub async fn stream(&self, is_http2: bool) -> io::Result<Box<dyn Socket>> {
        self.record(self.open(is_http2)).await
    }

    async fn open(&self, is_http2: bool) -> io::Result<Box<dyn Socket>> {
        let socket = connect(&self.endpoints, &self.round_robin, TcpStream::connect).await?;
        backend_tls::open(socket, self.tls.as_ref(), is_http2).await
    }

    pub async fn tcp(&self) -> io::Result<TcpStream> {
        self.record(connect(&self.endpoints, &self.round_robin, TcpStream::connect)).await
    }

    pub async fn udp(&self) -> io::Result<UdpSocket> {
        self.record(connect(&self.endpoints, &self.round_robin, connected_udp)).await
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.lock().as_ref().map(|(_, text)| text.clone())
    }

    /// Dials without a client, so that the failure clears even if the clients have given up.
    pub async fn retry(&self, protocol: Protocol) {
        let outcome = match protocol {
            Protocol::Tcp => self.open(false).await.map(drop),
            Protocol::Udp => connect(&self.endpoints, &self.round_robin, connected_udp).await.map(drop),
        };
        self.set_failure(outcome.as_ref().err());
    }

    /// A failure of the same kind keeps its first text, since each new text is a write to the host's status.
    fn set_failure(&self, error: Option<&io::Error>) {
        let mut failure = self.failure.lock();
        if failure.as_ref().map(|(kind, _)| *kind) != error.map(io::Error::kind) {
            *failure = error.map(|error| (error.kind(), error.to_string()));
        }
    }

    async fn record<S>(&self, dial: impl Future<Output = io::Result<S>>) -> io::Result<S> {
        let outcome = self.metrics.time_dial(dial).await;
        self.set_failure(outcome.as_ref().err());
        if outcome.is_err() {
            self.failed.notify_one();
        }
        outcome
    }
}

/// Tries the addresses one after another. Each call starts with the next address.
async fn connect<S, F: Future<Output = io::Result<S>>>(
    endpoints: &Endpoints,
    round_robin: &AtomicUsize,
    open: impl Fn(SocketAddr) -> F,
) -> io::Result<S> {
    let attempts = async {
        let mut addresses = match endpoints {
            Endpoints::Addresses(addresses) => addresses.clone(),
            Endpoints::Dns { name, port } => resolve(name, *port).await?,
            Endpoints::Unavailable => Vec::new(),
        };
        let first = round_robin.fetch_add(1, Ordering::Relaxed).checked_rem(addresses.len()).unwrap_or(0);
        addresses.rotate_left(first);
        let mut failure = io::Error::other("the route has no backend");
        for (index, address) in addresses.iter().enumerate() {
            let time_limit = if index + 1 < addresses.len() { ATTEMPT_TIMEOUT } else { TIMEOUT };
            match timeout(time_limit, open(*address)).await.map_err(io::Error::from).flatten() {
                Ok(socket) => return Ok(socket),
                Err(error) => failure = io::Error::new(error.kind(), format!("backend {address}: {error}")),
            }
        }
        Err(failure)
    };
    timeout(TIMEOUT, attempts)
        .await
        .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the backend did not answer"))?
}

/// Connecting a UDP socket sends no packet.
pub async fn connected_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(address).await?;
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
