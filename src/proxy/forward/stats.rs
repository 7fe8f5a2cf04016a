//! What one connection did, for its route's metrics and for the connection log.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::time::Instant;

use super::headers::CallerHeaders;
use super::metrics::{RouteLabels, RouteMetrics};
use crate::proxy::engine::ByteCounter;
use crate::runtime::CONNECTION_LOG;

pub fn is_logged() -> bool {
    tracing::enabled!(target: CONNECTION_LOG, tracing::Level::INFO)
}

/// Logs the connection when dropped, so that a connection that is cut off is logged too.
pub struct ConnectionStats {
    pub route: Arc<RouteMetrics>,
    /// Set only for ingress, and only if the connection log is enabled.
    pub identity: Option<Arc<CallerHeaders>>,
    client: SocketAddr,
    start: Instant,
    received: AtomicU64,
    sent: AtomicU64,
}

impl ConnectionStats {
    pub fn open(route: &Arc<RouteMetrics>, client: SocketAddr) -> Self {
        route.series().connections.inc();
        route.series().open.inc();
        let (received, sent) = Default::default();
        Self { route: Arc::clone(route), identity: None, client, start: Instant::now(), received, sent }
    }

    /// For a connection that the engine does not count.
    pub fn add(&self, received: usize, sent: usize) {
        self.set_totals(self.received.load(Relaxed) + received as u64, self.sent.load(Relaxed) + sent as u64);
    }
}

impl ByteCounter for ConnectionStats {
    fn set_totals(&self, received: u64, sent: u64) {
        self.route.series().received.inc_by(received.saturating_sub(self.received.fetch_max(received, Relaxed)));
        self.route.series().sent.inc_by(sent.saturating_sub(self.sent.fetch_max(sent, Relaxed)));
    }
}

impl Drop for ConnectionStats {
    fn drop(&mut self) {
        self.route.series().open.dec();
        let RouteLabels { host, protocol, port, backend } = &self.route.labels;
        let caller = self.identity.as_ref().map(|identity| &identity.caller);
        tracing::info!(
            target: CONNECTION_LOG,
            client = %self.client,
            user = caller.and_then(|caller| caller.user()),
            tags = caller.map(|caller| caller.tags.join(",")).filter(|tags| !tags.is_empty()),
            device = caller.map(|caller| &caller.device),
            host,
            protocol,
            port,
            backend,
            seconds = self.start.elapsed().as_secs_f64(),
            received_bytes = *self.received.get_mut(),
            sent_bytes = *self.sent.get_mut(),
            "connection"
        );
    }
}
