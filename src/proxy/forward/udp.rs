//! One UDP session: the datagrams between one client port and one backend.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::accept::RouteWatch;
use super::limits::Slot;
use super::stats::ConnectionStats;
use crate::proxy::engine::{Connection, REPORT_PERIOD};

/// However a session ends, the client's next datagram starts a new one.
pub async fn forward(
    connection: &Connection,
    mut route: RouteWatch,
    slot: &mut Slot<'_>,
    idle: Duration,
    stats: &Arc<ConnectionStats>,
) -> io::Result<()> {
    let first = Arc::clone(&route.borrow());
    // Boxed, so that a session does not keep the memory of its dial.
    let backend = Box::pin(stats.route.dial(first.backend.connect_udp())).await?;
    let peer = backend.peer_addr()?;
    connection.forward_to(backend.into_std()?, stats).await?;
    tokio::select! {
        () = while_in_use(connection, slot, idle) => {}
        // UDP has no reset to tell a client that its backend has gone.
        _ = route.wait_for(|now| !now.backend.still_has(peer, &first.backend)) => {}
    }
    Ok(())
}

/// Returns when a session has closed, has been silent for `idle`, or must make room for another.
pub async fn while_in_use(connection: &Connection, slot: &mut Slot<'_>, idle: Duration) {
    loop {
        tokio::select! {
            traffic = timeout(idle.saturating_add(REPORT_PERIOD), connection.traffic()) => if traffic != Ok(true) {
                return;
            },
            () = slot.evicted() => return,
        }
        slot.note_traffic();
    }
}
