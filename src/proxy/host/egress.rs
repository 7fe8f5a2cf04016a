//! The host of an egress replica: it keeps a listener for each route, and reports how each is doing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{DeviceIsUp, Replica};
use crate::crd::{Login, ProxyReport, TailnetHost};
use crate::plan::egress::callers::AllowedCallers;
use crate::proxy::engine::DeviceId;
use crate::proxy::forward::egress::EgressListener;
use crate::proxy::forward::host_traffic::HostTraffic;

/// How often the targets are looked up among the peers, and the report is updated.
const REFRESH: Duration = Duration::from_secs(2);

/// Never returns. Dropping the future closes the listeners, and resets their connections.
pub async fn run(
    replica: &Replica,
    mut object: watch::Receiver<Arc<TailnetHost>>,
    traffic: &Arc<HostTraffic>,
    device: DeviceId,
    report: &watch::Sender<ProxyReport>,
) {
    let is_up = DeviceIsUp(replica);
    let name = object.borrow().name_any();
    let mut listeners = BTreeMap::<u16, (Arc<EgressListener>, JoinSet<()>)>::new();
    // The replica is not ready before it knows its callers.
    replica.pods.tried().await;
    loop {
        let routes = object.borrow_and_update().spec.egress.clone().map(|egress| egress.routes).unwrap_or_default();
        let by_port: BTreeMap<_, _> = routes.iter().map(|route| (route.listen_port, route)).collect();
        let callers_of = |route| AllowedCallers::of(route, &replica.settings.namespace);
        listeners.retain(|port, (listener, _)| {
            let route = by_port.get(port).filter(|route| listener.serves(route));
            route.map(|route| listener.set_callers(callers_of(route))).is_some()
        });
        let targets: Vec<_> = routes.iter().map(|route| route.target.as_str()).collect();
        let is_running = report.borrow().login == Login::Running;
        let peers = if is_running { replica.requests.resolve(device, &targets).await.ok() } else { None };
        if let Some(peers) = &peers {
            for route in &routes {
                let (listener, _) = listeners.entry(route.listen_port).or_insert_with(|| {
                    let listener = EgressListener::new(&replica.traffic, traffic, &name, device, route, &replica.pods);
                    listener.set_callers(callers_of(route));
                    let tasks =
                        replica.settings.pod_ips.iter().map(|address| Arc::clone(&listener).listen(*address)).collect();
                    (listener, tasks)
                });
                listener.set_peer(peers.get(&route.target).cloned());
            }
            let states: Vec<_> = listeners.values().map(|(listener, _)| listener.report()).collect();
            report.send_if_modified(|report| std::mem::replace(&mut report.egress, states) != report.egress);
        }
        is_up.set(peers.is_some());
        tokio::select! {
            Ok(()) = object.changed() => {}
            () = sleep(REFRESH) => {}
        }
    }
}
