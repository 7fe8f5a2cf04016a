//! One UDP session: the datagrams between one client port and one backend.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::dial::Dialer;
use super::limits::Slot;
use super::port::Port;
use super::routes::PortWatch;
use crate::model::Endpoints;
use crate::proxy::engine::{Connection, REPORT_PERIOD};

/// Resolves when a session's backend is no longer one of its route's endpoints. UDP has no reset to tell the client,
/// so the session must end. The client's next datagram then starts a new one.
pub async fn backend_removed(mut port: PortWatch, dialed: &Dialer, backend: SocketAddr) {
    let is_removed = |port: &Arc<Port>| {
        // A port has one route. A Gateway's can have several backends.
        let backends = port.backends();
        let same_name = backends.iter().find(|(name, _)| *name == dialed.metrics.labels.backend);
        let current = same_name.or(backends.first()).map(|(_, backend)| &backend.dialer);
        current.is_none_or(|current| match &current.endpoints {
            Endpoints::Addresses(_) => !current.balancer.has(|endpoint| endpoint.is_at(backend)),
            endpoints => *endpoints != dialed.endpoints,
        })
    };
    let _ = port.wait_for(is_removed).await;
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
        slot.record_traffic();
    }
}
