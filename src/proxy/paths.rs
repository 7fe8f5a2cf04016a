//! Whether a host's peers reach it directly or through a relay.

use std::time::Duration;

use axum::Router;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::engine::DeviceId;
use super::host::Host;
use crate::crd::{Peers, ProxyReport};
use crate::runtime;

const POLL: Duration = Duration::from_secs(5);
/// Paths change all the time, and each change of status is a write.
const STATUS_SPACING: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct PeerGauges(Family<[(&'static str, String); 2], Gauge>);

impl PeerGauges {
    pub fn routes(&self) -> Router {
        let mut registry = Registry::with_prefix("tailport");
        registry.register("peers", "A host's active peers, by their path", self.0.clone());
        runtime::metrics_route(registry)
    }
}

/// A host's series, which go when it does.
struct Series<'a>(&'a PeerGauges, [[(&'static str, String); 2]; 2]);

impl Drop for Series<'_> {
    fn drop(&mut self) {
        for labels in &self.1 {
            self.0.0.remove(labels);
        }
    }
}

pub async fn watch(host: &Host, name: &str, device: DeviceId, report: &watch::Sender<ProxyReport>) {
    let gauges = &host.replica.peer_gauges;
    let series =
        Series(gauges, ["direct", "relayed"].map(|path| [("host", name.to_owned()), ("path", path.to_owned())]));
    let (mut peers, mut next_write) = (Peers::default(), Instant::now());
    loop {
        for (labels, count) in series.1.iter().zip([peers.direct, peers.relayed]) {
            gauges.0.get_or_create(labels).set(count.into());
        }
        let shown = Some(peers).filter(|peers| *peers != Peers::default());
        if next_write <= Instant::now()
            && report.send_if_modified(|report| std::mem::replace(&mut report.peers, shown) != shown)
        {
            next_write = Instant::now() + STATUS_SPACING;
        }
        sleep(POLL).await;
        // Asking goes through every peer, so an idle host is left in peace.
        if shown.is_some() || host.traffic.idle_for().is_none_or(|idle| idle < POLL * 2) {
            peers = host.replica.requests.peers(device).await.unwrap_or_default();
        }
    }
}
