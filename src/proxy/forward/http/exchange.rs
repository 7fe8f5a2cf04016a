//! One request, from its headers until the end of its response.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::HeaderValue;
use hyper::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep};
use tokio_util::sync::CancellationToken;

use crate::proxy::forward::access::Admission;
use crate::proxy::forward::budget::Permit;
use crate::proxy::forward::headers::CallerHeaders;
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
    /// An auth server's, which the client gets with the reply.
    pub cookies: Vec<HeaderValue>,
    activity: Arc<Activity>,
    start: Instant,
    client: SocketAddr,
    method: Method,
    /// Set only if the request log is enabled.
    uri: Option<Uri>,
    status: Option<StatusCode>,
}

impl Exchange {
    pub fn start(
        activity: &Arc<Activity>,
        metrics: &Arc<RouteMetrics>,
        client: SocketAddr,
        method: &Method,
        uri: &Uri,
    ) -> Self {
        activity.state.lock().0 += 1;
        activity.first_request.cancel();
        Self {
            metrics: Arc::clone(metrics),
            identity: None,
            admission: None,
            permit: None,
            deadline: None,
            pause: None,
            running: None,
            cookies: Vec::new(),
            activity: Arc::clone(activity),
            start: Instant::now(),
            client,
            method: method.clone(),
            uri: tracing::enabled!(target: REQUEST_LOG, tracing::Level::INFO).then(|| uri.clone()),
            status: None,
        }
    }

    pub fn respond(&mut self, status: StatusCode) {
        self.status = Some(status);
        self.metrics.count_request(status.as_u16(), self.start.elapsed());
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut state = self.activity.state.lock();
        *state = (state.0 - 1, Instant::now());
        drop(state);

        let Some(uri) = &self.uri else { return };
        let RouteLabels { host, port, backend, .. } = &self.metrics.labels;
        let caller = self.identity.as_ref().map(|identity| &identity.caller);
        tracing::info!(
            target: REQUEST_LOG,
            client = %self.client,
            user = caller.and_then(|caller| caller.user()),
            tags = caller.map(|caller| caller.tags.join(",")).filter(|tags| !tags.is_empty()),
            device = caller.map(|caller| &caller.device),
            host,
            port,
            backend,
            method = self.method.as_str(),
            // A query often holds a token.
            path = uri.path(),
            status = self.status.map(|status| status.as_u16()),
            seconds = self.start.elapsed().as_secs_f64(),
            "request"
        );
    }
}
