//! Reports the routes whose backends cannot be dialed.

use std::time::Duration;

use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::crd::{DialFailure, ProxyReport};
use crate::proxy::forward::routes::RouteTable;

/// Also the shortest time between two reports, each of which is a write.
const RETRY_PERIOD: Duration = Duration::from_secs(3);
/// The status is part of the TailnetHost, which must stay writable.
const MAX_REPORTED: usize = 200;

/// It never ends. While no dial fails, it does nothing.
pub async fn watch(routes: &RouteTable, report: &watch::Sender<ProxyReport>) {
    loop {
        let failing = routes.failing();
        let reported = failing.iter().take(MAX_REPORTED);
        let failures: Vec<_> =
            reported.map(|one| DialFailure::new(one.listener, Some(one.backend.clone()), &one.error)).collect();
        report
            .send_if_modified(|report| std::mem::replace(&mut report.dial_failures, failures) != report.dial_failures);
        if failing.is_empty() {
            routes.dial_failed.notified().await;
        } else {
            sleep(RETRY_PERIOD).await;
            let failing = routes.failing();
            let retries = failing.iter().map(|one| one.dialer.retry(one.listener.protocol));
            let _ = timeout(RETRY_PERIOD, join_all(retries)).await;
        }
    }
}
