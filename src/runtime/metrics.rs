//! `/metrics`, and the series that every process has. These series are global, because any code may make an API call.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::{COMMIT, VERSION};

type MetricLabels<const N: usize> = [(&'static str, &'static str); N];

static API_CALLS: LazyLock<Family<MetricLabels<2>, Counter>> = LazyLock::new(Family::default);
static RECONCILES: LazyLock<Family<MetricLabels<2>, Counter>> = LazyLock::new(Family::default);
static RECONCILE_TIMES: LazyLock<Family<MetricLabels<1>, Histogram>> =
    LazyLock::new(|| Family::new_with_constructor(seconds));

/// A histogram for times between a millisecond and several seconds.
pub fn seconds() -> Histogram {
    Histogram::new([0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0])
}

pub fn count_call(api: &'static str, outcome: &'static str) {
    API_CALLS.get_or_create(&[("api", api), ("outcome", outcome)]).inc();
}

pub(super) fn count_pass(name: &'static str, succeeded: bool, took: Duration) {
    RECONCILES.get_or_create(&[("loop", name), ("outcome", if succeeded { "ok" } else { "error" })]).inc();
    RECONCILE_TIMES.get_or_create(&[("loop", name)]).observe(took.as_secs_f64());
}

/// Converts OpenMetrics to the older Prometheus format. OpenMetrics names a counter without `_total` in its comments,
/// which older tools do not understand.
fn to_prometheus_text(open_metrics: &str) -> String {
    let counters: Vec<_> =
        open_metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter")).collect();
    let mut text = String::with_capacity(open_metrics.len());
    for line in open_metrics.split_inclusive('\n').filter(|line| *line != "# EOF\n") {
        match line
            .strip_prefix("# ")
            .and_then(|comment| comment.split(' ').nth(1))
            .filter(|name| counters.contains(name))
        {
            Some(name) => text += &line.replacen(name, &format!("{name}_total"), 1),
            None => text += line,
        }
    }
    text
}

/// Serves these series, and the series that `register` adds.
pub fn routes(register: impl FnOnce(&mut Registry)) -> Router {
    let mut registry = Registry::with_prefix("tailport");
    registry.register("api_calls", "Calls to Kubernetes and to control servers, without watches", API_CALLS.clone());
    registry.register("reconciles", "Passes of each of the operator's controllers", RECONCILES.clone());
    registry.register("reconcile_duration_seconds", "How long the controllers' passes took", RECONCILE_TIMES.clone());
    let build = Family::<MetricLabels<2>, Gauge>::default();
    build.get_or_create(&[("version", VERSION), ("commit", COMMIT)]).set(1);
    registry.register("build_info", "Always 1, with the program's version and commit", build);
    register(&mut registry);
    // Any pod may scrape. Scrapes take turns on a thread of their own, so that they cannot delay a Lease's renewal.
    let registry = Arc::new(Mutex::new(registry));
    let scrape = async move || {
        let registry = registry.lock_owned().await;
        let encode = move || {
            let mut body = String::new();
            let _ = text::encode(&mut body, &registry); // writing to a String cannot fail
            ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], to_prometheus_text(&body))
        };
        spawn_blocking(encode).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new().route("/metrics", get(scrape))
}
