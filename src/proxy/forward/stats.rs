//! What one connection did, for its route's metrics and for the connection log.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::time::Instant;

use super::access_log::{Trail, Who};
use super::headers::CallerHeaders;
use super::metrics::{RouteLabels, RouteMetrics};
use crate::proxy::engine::ByteCounter;
use crate::runtime::CONNECTION_LOG;

/// Logs the connection when dropped, so that a connection that is cut off is logged too.
pub struct ConnectionStats {
    pub route: Arc<RouteMetrics>,
    /// Set only for ingress, and only if the connection log is enabled.
    pub identity: Option<Arc<CallerHeaders>>,
    trail: Option<Arc<Trail>>,
    client: SocketAddr,
    start: Instant,
    received: AtomicU64,
    sent: AtomicU64,
}

impl ConnectionStats {
    pub fn open(route: &Arc<RouteMetrics>, client: SocketAddr, trail: Option<Arc<Trail>>) -> Self {
        route.series().connections.inc();
        route.series().open.inc();
        let (received, sent) = Default::default();
        Self { route: Arc::clone(route), identity: None, trail, client, start: Instant::now(), received, sent }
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
        let Some((source, destination)) = self.trail.as_deref().map(Trail::get) else { return };
        let Who { user, tags, device, namespace } = Who::of(self.identity.as_deref());
        tracing::info!(
            target: CONNECTION_LOG,
            client = %self.client,
            user,
            tags,
            device,
            namespace,
            host,
            protocol,
            port,
            backend,
            source,
            destination,
            decision = "allowed",
            seconds = self.start.elapsed().as_secs_f64(),
            received_bytes = *self.received.get_mut(),
            sent_bytes = *self.sent.get_mut(),
            "connection"
        );
    }
}
