//! Advertises a Connector's routes, and reports what the control server makes of them and of a DNS host.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::crd::{Login, ProxyReport, Router, RouterReport, SplitDns, TailnetHost};
use crate::proxy::engine::{DeviceId, Requests};

/// An approval can come at any time. Only the engine is asked.
const REFRESH: Duration = Duration::from_secs(2);

/// It never ends. Its first request also withdraws the routes that the device's saved state may have.
pub async fn keep(
    requests: &Requests,
    mut object: watch::Receiver<Arc<TailnetHost>>,
    device: DeviceId,
    report: &watch::Sender<ProxyReport>,
) {
    loop {
        let _ = report.subscribe().wait_for(|report| report.login == Login::Running).await;
        let host = Arc::clone(&object.borrow_and_update());
        let (router, is_name_server) = (host.spec.router.clone(), host.spec.is_name_server());
        let advertised = router.as_ref().map(Router::advertised).unwrap_or_default();
        let answer = requests.set_routes(device, router.as_ref()).await;
        let routing = answer.inspect_err(|error| tracing::warn!(%error, "advertising routes")).ok();
        let is_settled = router.is_none() && !is_name_server && routing.is_some();
        let of_server = host
            .spec
            .domains
            .iter()
            .filter(|_| is_name_server)
            .zip(report.borrow().addresses.first().cloned().into_iter().cycle());
        let mut wanted: Vec<_> =
            of_server.map(|(domain, nameserver)| SplitDns { domain: domain.clone(), nameserver }).collect();
        wanted.extend(router.as_ref().and_then(|router| router.dns.clone()));
        let next = routing.filter(|_| !is_settled).map(|routing| {
            let is_set = |entry: &SplitDns| {
                let mut domains = routing.split_dns.iter();
                domains.any(|(domain, to)| domain.trim_end_matches('.') == entry.domain && entry.is_served_by(to))
            };
            let has_dns = !wanted.is_empty() && wanted.iter().all(is_set);
            RouterReport { advertised, approved: routing.approved, has_dns, learning: routing.learning }
        });
        report.send_if_modified(|report| std::mem::replace(&mut report.router, next) != report.router);
        tokio::select! {
            Ok(()) = async { object.wait_for(|now| now.spec.router != router || now.spec.is_name_server() != is_name_server).await.map(drop) } => {}
            () = sleep(REFRESH), if !is_settled => {}
            else => std::future::pending().await,
        }
    }
}
