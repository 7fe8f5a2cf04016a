//! One TCP connection, from the dial until the engine has carried its last byte.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::accept::RouteWatch;
use super::header;
use super::stats::ConnectionStats;
use crate::proxy::engine::{Connection, NewConnection};

/// The first probe comes after half a keepalive period, and so many take the rest of two periods.
const KEEPALIVE_PROBES: u32 = 12;

pub async fn forward(
    connection: &Connection,
    new: &NewConnection,
    route: RouteWatch,
    keepalive: Duration,
    stats: &Arc<ConnectionStats>,
) -> io::Result<()> {
    let route = Arc::clone(&route.borrow());
    // Boxed, so that an open connection does not keep the memory of its dial.
    let mut backend = Box::pin(stats.route.dial(route.backend.connect_tcp())).await?;
    prepare(&backend, keepalive)?;
    if let Some(version) = route.proxy_protocol() {
        backend.write_all(&header::encode(version, new.client, new.dialed)).await?;
    }
    connection.forward_to(backend.into_std()?, stats).await?;
    connection.closed().await;
    Ok(())
}

/// From here on, every end of the socket but a clean one is a reset, also the death of either process.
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
