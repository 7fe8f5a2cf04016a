//! Prepares the cluster's side of a TCP connection for the engine.

use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::header;
use crate::model::ProxyProtocol;
use crate::proxy::engine::NewConnection;

/// The first probe is sent after half a keepalive period. This many probes fill the rest of two periods.
const KEEPALIVE_PROBES: u32 = 12;

/// Returns the backend's socket, ready for the client's first byte.
pub async fn prepare_backend(
    mut backend: TcpStream,
    new: &NewConnection,
    proxy_protocol: Option<ProxyProtocol>,
    keepalive: Duration,
) -> io::Result<std::net::TcpStream> {
    prepare(&backend, keepalive)?;
    if let Some(version) = proxy_protocol {
        backend.write_all(&header::encode(version, new.client, new.dialed)).await?;
    }
    backend.into_std()
}

/// After this call, any close other than a clean shutdown sends a reset. That includes a crash of the proxy or the
/// engine.
pub fn prepare(socket: &TcpStream, keepalive: Duration) -> io::Result<()> {
    socket.set_nodelay(true)?;
    // The kernel counts whole seconds.
    let (idle, probing) = ((keepalive / 2).as_secs().max(1), (keepalive * 3 / 2).as_secs().max(1));
    let interval = (probing / u64::from(KEEPALIVE_PROBES)).max(1);
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(idle))
        .with_interval(Duration::from_secs(interval))
        .with_retries(u32::try_from(probing / interval).unwrap_or(KEEPALIVE_PROBES));
    let socket = SockRef::from(socket);
    socket.set_tcp_keepalive(&probes)?;
    socket.set_linger(Some(Duration::ZERO))
}
