//! One request, from its headers until the end of its response.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use hyper::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep};
use tokio_util::sync::CancellationToken;

use super::reply::{Refusal, Reply};
use crate::proxy::forward::access::{Admission, ClientConnection};
use crate::proxy::forward::access_log::{self, Who};
use crate::proxy::forward::api_server::recording::Recording;
use crate::proxy::forward::budget::Permit;
use crate::proxy::forward::headers::CallerHeaders;
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::metrics::{RouteLabels, RouteMetrics};
use crate::proxy::forward::rates::Running;
use crate::runtime::REQUEST_LOG;

/// Whether a connection has running requests.
pub struct Activity {
    /// How many are running, and when the last one ended.
    state: Mutex<(usize, Instant)>,
    /// Cancelled when the first request starts.
    pub first_request: CancellationToken,
}

impl Default for Activity {
    fn default() -> Self {
        Self { state: Mutex::new((0, Instant::now())), first_request: CancellationToken::new() }
    }
}

impl Activity {
    pub fn idle_for(&self) -> Duration {
        let (running, last_ended) = *self.state.lock();
        if running == 0 { last_ended.elapsed() } else { Duration::ZERO }
    }
}

/// Logs the request when dropped, so that a request that is cut off is logged too.
pub struct Exchange {
    /// The route's metrics, or the port's if no route takes the request.
    pub metrics: Arc<RouteMetrics>,
    pub identity: Option<Arc<CallerHeaders>>,
    /// Held while the request runs.
    pub admission: Option<Arc<Admission>>,
    pub permit: Option<Permit>,
    /// When the route's timeout ends.
    pub deadline: Option<Pin<Box<Sleep>>>,
    /// How long the backend may pause in its reply, and when the current pause ends.
    pub pause: Option<(Duration, Option<Pin<Box<Sleep>>>)>,
    pub running: Option<Running>,
    pub recording: Option<Box<Recording>>,
    /// An auth server's, which the client gets with the reply.
    pub cookies: Vec<HeaderValue>,
    /// Set only if requests are logged.
    pub line: Option<Box<LogLine>>,
    activity: Arc<Activity>,
    start: Instant,
}

pub struct LogLine {
    pub name: Option<String>,
    pub source: Option<String>,
    pub destination: Option<SocketAddr>,
    /// Set if the proxy has answered for a reason of its own.
    pub refusal: Option<Refusal>,
    pub received: Arc<AtomicU64>,
    pub sent: u64,
    host: Arc<HostTraffic>,
    client: SocketAddr,
    method: Method,
    uri: Uri,
    status: Option<StatusCode>,
}

impl Exchange {
    pub fn start(
        activity: &Arc<Activity>,
        metrics: &Arc<RouteMetrics>,
        client: &ClientConnection,
        head: &Parts,
    ) -> Self {
        activity.state.lock().0 += 1;
        activity.first_request.cancel();
        let line = || {
            let (name, source, destination, refusal, received, sent, status) = Default::default();
            let (host, client, method, uri) =
                (Arc::clone(&client.host), client.new.client, head.method.clone(), head.uri.clone());
            Box::new(LogLine { name, source, destination, refusal, received, sent, host, client, method, uri, status })
        };
        Self {
            metrics: Arc::clone(metrics),
            identity: None,
            admission: None,
            permit: None,
            deadline: None,
            pause: None,
            running: None,
            recording: None,
            cookies: Vec::new(),
            line: access_log::logs_requests().then(line),
            activity: Arc::clone(activity),
            start: Instant::now(),
        }
    }

    /// Changes the log's line, if there is one.
    pub fn note(&mut self, change: impl FnOnce(&mut LogLine)) {
        self.line.as_deref_mut().map(change);
    }

    pub fn respond(&mut self, reply: &Reply) {
        let extensions = reply.extensions();
        self.note(|line| {
            (line.status, line.destination, line.refusal) =
                (Some(reply.status()), extensions.get().copied(), extensions.get().copied());
        });
        self.metrics.count_request(reply.status().as_u16(), self.start.elapsed());
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut state = self.activity.state.lock();
        *state = (state.0 - 1, Instant::now());
        drop(state);
        let Some(line) = &self.line else { return };
        let RouteLabels { host, port, backend, .. } = &self.metrics.labels;
        // A request without a permit has reached no backend, so a filter has answered it.
        let is_refused = line.refusal.map_or_else(
            || line.status.is_some_and(|status| status.is_client_error()) && self.permit.is_none(),
            |refusal| !refusal.is_of_backend(),
        );
        if is_refused && !line.host.refusals.count(host) {
            return;
        }
        let Who { user, tags, device, namespace } = Who::of(self.identity.as_deref());
        tracing::info!(
            target: REQUEST_LOG,
            client = %line.client,
            user,
            tags,
            device,
            namespace,
            host,
            port,
            backend,
            source = line.source,
            destination = line.destination.map(tracing::field::display),
            http_host = line.name,
            method = line.method.as_str(),
            // A query often holds a token.
            path = line.uri.path(),
            status = line.status.map(|status| status.as_u16()),
            decision = if is_refused { "refused" } else { "allowed" },
            cause = line.refusal.map(tracing::field::debug),
            seconds = self.start.elapsed().as_secs_f64(),
            received_bytes = line.received.load(Relaxed),
            sent_bytes = line.sent,
            "request"
        );
    }
}
