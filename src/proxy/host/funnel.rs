//! Opens a host's Funnel ports, and reports if the tailnet does not allow that.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::crd::{Login, ProxyReport, TailnetHost};
use crate::model::shorten;
use crate::proxy::engine::{DeviceId, Requests};

/// The tailnet's policy can change at any time.
const REFRESH: Duration = Duration::from_secs(5);

/// It never ends. Its first request also closes the ports that the device's saved state may have open.
pub async fn keep(
    requests: &Requests,
    mut object: watch::Receiver<Arc<TailnetHost>>,
    device: DeviceId,
    report: &watch::Sender<ProxyReport>,
) {
    loop {
        let _ = report.subscribe().wait_for(|report| report.login == Login::Running).await;
        let ports = ports_of(&object.borrow_and_update());
        let problem = requests.set_funnel(device, &ports).await.err().map(|error| shorten(&error.to_string(), 300));
        let is_settled = ports.is_empty() && problem.is_none();
        report.send_if_modified(|report| {
            report
                .tls
                .as_mut()
                .is_some_and(|tls| std::mem::replace(&mut tls.funnel_problem, problem) != tls.funnel_problem)
        });
        tokio::select! {
            Ok(()) = async { object.wait_for(|host| ports_of(host) != ports).await.map(drop) } => {}
            () = sleep(REFRESH), if !is_settled => {}
            else => std::future::pending().await,
        }
    }
}

fn ports_of(host: &TailnetHost) -> Vec<u16> {
    let routes = host.spec.routes.iter().filter(|route| route.uses_funnel() && route.listens());
    let mut ports: Vec<_> = routes.map(|route| route.key.listener.port).collect();
    ports.dedup();
    ports
}
