//! The proxy's Prometheus metrics. A series is removed with its host or route, and no series identifies a client.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use tokio::time::Instant;

use crate::crd::Peers;
use crate::model::Listener;
use crate::runtime::metrics;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
pub struct RouteLabels {
    pub host: String,
    pub protocol: &'static str,
    pub port: u16,
    pub backend: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RequestLabels {
    status: &'static str,
    #[prometheus(flatten)]
    route: RouteLabels,
}

const STATUS_CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];

type PerRoute<M> = Family<RouteLabels, M>;

pub struct Metrics {
    up: Family<[(&'static str, String); 1], Gauge>,
    peers: Family<[(&'static str, String); 2], Gauge>,
    dropped: Family<[(&'static str, String); 1], Counter>,
    recordings: Family<[(&'static str, &'static str); 2], Counter>,
    connections: PerRoute<Counter>,
    open: PerRoute<Gauge>,
    refused: PerRoute<Counter>,
    received: PerRoute<Counter>,
    sent: PerRoute<Counter>,
    failed_dials: PerRoute<Counter>,
    dial_times: PerRoute<Histogram>,
    requests: Family<RequestLabels, Counter>,
    request_times: PerRoute<Histogram>,
    expiry: Family<[(&'static str, String); 2], Gauge>,
    /// How many `RouteMetrics` have each set of labels. An edited route's old connections share the new one's series.
    users: Mutex<HashMap<RouteLabels, usize>>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            up: Family::default(),
            peers: Family::default(),
            dropped: Family::default(),
            recordings: Family::default(),
            connections: Family::default(),
            open: Family::default(),
            refused: Family::default(),
            received: Family::default(),
            sent: Family::default(),
            failed_dials: Family::default(),
            dial_times: Family::new_with_constructor(metrics::seconds),
            requests: Family::default(),
            request_times: Family::new_with_constructor(metrics::seconds),
            expiry: Family::default(),
            users: Mutex::default(),
        }
    }
}

impl Metrics {
    pub fn routes(&self) -> Router {
        // An alert sees the first failure only if its series was there before.
        for kind in ["session", "event"] {
            self.recordings.get_or_create(&[("kind", kind), ("result", "failed")]).inc_by(0);
        }
        metrics::routes(|registry| {
            registry.register("host_up", "Whether a host that this replica holds is on the tailnet", self.up.clone());
            registry.register("peers", "A host's active peers, by their path", self.peers.clone());
            registry.register(
                "dropped_datagrams",
                "WireGuard datagrams that the node dropped for a full buffer; raise the sysctl net.core.rmem_max",
                self.dropped.clone(),
            );
            registry.register(
                "connections",
                "Connections and UDP sessions that were accepted",
                self.connections.clone(),
            );
            registry.register(
                "recordings",
                "Sessions and events of the Kubernetes API that were to be recorded, by their result",
                self.recordings.clone(),
            );
            registry.register("open_connections", "Connections and UDP sessions that are open now", self.open.clone());
            registry.register(
                "refused_connections",
                "Connections and UDP sessions that a limit, an allow list or a source range refused",
                self.refused.clone(),
            );
            registry.register("received_bytes", "Bytes from the tailnet", self.received.clone());
            registry.register("sent_bytes", "Bytes to the tailnet", self.sent.clone());
            registry.register("failed_dials", "Connections that did not reach the backend", self.failed_dials.clone());
            registry.register(
                "dial_duration_seconds",
                "How long it took to reach the backend",
                self.dial_times.clone(),
            );
            registry.register("http_requests", "HTTP requests, by the class of their status", self.requests.clone());
            registry.register(
                "http_request_duration_seconds",
                "How long it took until a response's headers were ready",
                self.request_times.clone(),
            );
            registry.register(
                "certificate_expiry_timestamp_seconds",
                "When a certificate that a host serves expires",
                self.expiry.clone(),
            );
        })
    }

    pub fn count_recording(&self, kind: &'static str, is_stored: bool) {
        self.recordings.get_or_create(&[("kind", kind), ("result", if is_stored { "stored" } else { "failed" })]).inc();
    }

    pub fn route(self: &Arc<Self>, host: &str, listener: Listener, backend: &str) -> Arc<RouteMetrics> {
        let (protocol, port) = (listener.protocol.name(), listener.port);
        let labels = RouteLabels { host: host.to_owned(), protocol, port, backend: backend.to_owned() };
        *self.users.lock().entry(labels.clone()).or_default() += 1;
        Arc::new(RouteMetrics { labels, series: OnceLock::new(), http_series: OnceLock::new(), all: Arc::clone(self) })
    }
}

/// One route's metrics. Most routes of a large installation are idle, so the series are created at their first use.
pub struct RouteMetrics {
    pub labels: RouteLabels,
    series: OnceLock<RouteSeries>,
    /// A counter for each status class, and the requests' times.
    http_series: OnceLock<([Counter; 5], Histogram)>,
    pub all: Arc<Metrics>,
}

pub struct RouteSeries {
    pub connections: Counter,
    pub open: Gauge,
    pub refused: Counter,
    pub received: Counter,
    pub sent: Counter,
    failed_dials: Counter,
    dial_times: Histogram,
}

impl RouteMetrics {
    pub fn series(&self) -> &RouteSeries {
        let Self { all, labels, .. } = self;
        self.series.get_or_init(|| RouteSeries {
            connections: all.connections.get_or_create_owned(labels),
            open: all.open.get_or_create_owned(labels),
            refused: all.refused.get_or_create_owned(labels),
            received: all.received.get_or_create_owned(labels),
            sent: all.sent.get_or_create_owned(labels),
            failed_dials: all.failed_dials.get_or_create_owned(labels),
            dial_times: all.dial_times.get_or_create_owned(labels),
        })
    }

    pub fn count_request(&self, status: u16, took: Duration) {
        let (counters, times) = self.http_series.get_or_init(|| {
            let counters = self.request_labels().map(|labels| self.all.requests.get_or_create_owned(&labels));
            (counters, self.all.request_times.get_or_create_owned(&self.labels))
        });
        counters[usize::from(status / 100).clamp(1, STATUS_CLASSES.len()) - 1].inc();
        times.observe(took.as_secs_f64());
    }

    fn request_labels(&self) -> [RequestLabels; 5] {
        STATUS_CLASSES.map(|status| RequestLabels { status, route: self.labels.clone() })
    }

    pub async fn time_dial<T>(&self, dial: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let (start, outcome) = (Instant::now(), dial.await);
        if outcome.is_ok() {
            self.series().dial_times.observe(start.elapsed().as_secs_f64());
        } else {
            self.count_failed_dial();
        }
        outcome
    }

    pub fn count_failed_dial(&self) {
        self.series().failed_dials.inc();
    }
}

impl Drop for RouteMetrics {
    fn drop(&mut self) {
        let Self { all, labels, .. } = &*self;
        let mut users = all.users.lock();
        if let Some(count @ 2..) = users.get_mut(labels) {
            *count -= 1;
            return;
        }
        users.remove(labels);
        for family in [&all.connections, &all.refused, &all.received, &all.sent, &all.failed_dials] {
            family.remove(labels);
        }
        all.open.remove(labels);
        all.dial_times.remove(labels);
        all.request_times.remove(labels);
        for labels in self.request_labels() {
            all.requests.remove(&labels);
        }
    }
}

pub struct HostMetrics<'a> {
    pub metrics: &'a Metrics,
    pub host: &'a str,
}

impl HostMetrics<'_> {
    pub fn set_up(&self, up: bool) {
        self.metrics.up.get_or_create(&[self.label()]).set(up.into());
    }

    pub fn set(&self, up: bool, peers: Peers) {
        self.set_up(up);
        self.set_dropped(0);
        for (labels, count) in self.paths().iter().zip([peers.direct, peers.relayed]) {
            self.metrics.peers.get_or_create(labels).set(count.into());
        }
    }

    /// Returns whether the total has risen.
    pub fn set_dropped(&self, total: u64) -> bool {
        let counter = self.metrics.dropped.get_or_create_owned(&[self.label()]);
        counter.inc_by(total.saturating_sub(counter.get())) < total
    }

    fn label(&self) -> (&'static str, String) {
        ("host", self.host.to_owned())
    }

    fn paths(&self) -> [[(&'static str, String); 2]; 2] {
        ["direct", "relayed"].map(|path| [self.label(), ("path", path.to_owned())])
    }
}

impl Drop for HostMetrics<'_> {
    fn drop(&mut self) {
        self.metrics.up.remove(&[self.label()]);
        self.metrics.dropped.remove(&[self.label()]);
        for labels in &self.paths() {
            self.metrics.peers.remove(labels);
        }
    }
}

/// The expiry times of one host's certificates.
pub struct ExpiryMetrics<'a> {
    metrics: &'a Metrics,
    host: String,
    series: Vec<[(&'static str, String); 2]>,
}

impl<'a> ExpiryMetrics<'a> {
    pub fn new(metrics: &'a Metrics, host: String) -> Self {
        Self { metrics, host, series: Vec::new() }
    }

    /// Replaces the series. Each certificate comes with its name in the label.
    pub fn set(&mut self, certificates: impl IntoIterator<Item = (String, Timestamp)>) {
        let before = std::mem::take(&mut self.series);
        for (name, not_after) in certificates {
            let labels = [("host", self.host.clone()), ("certificate", name)];
            self.metrics.expiry.get_or_create(&labels).set(not_after.as_second());
            self.series.push(labels);
        }
        for labels in before.iter().filter(|labels| !self.series.contains(labels)) {
            self.metrics.expiry.remove(labels);
        }
    }
}

impl Drop for ExpiryMetrics<'_> {
    fn drop(&mut self) {
        self.set([]);
    }
}
