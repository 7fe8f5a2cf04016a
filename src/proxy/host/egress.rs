//! The host of an egress replica or of some egress Services: it keeps a listener for each route, and reports how each is doing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{DeviceIsUp, Replica};
use crate::crd::{EgressRoute, Login, ProxyReport, TailnetHost};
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
    let is_up = object.borrow().own_replica().is_some().then(|| DeviceIsUp(replica));
    let name = object.borrow().name_any();
    let mut listeners = BTreeMap::<u16, (Arc<EgressListener>, JoinSet<()>)>::new();
    // The replica is not ready before it knows its callers.
    replica.pods.tried().await;
    loop {
        let (host, own) = (Arc::clone(&object.borrow_and_update()), report.borrow().clone());
        let egress = host.spec.egress.as_ref().filter(|_| own.surplus_tag(&host.spec.tags).is_none());
        let routes = egress.map_or(&[][..], |egress| &egress.routes);
        let by_port: BTreeMap<_, _> = routes.iter().map(|route| (route.listen_port, route)).collect();
        let callers_of = |route| AllowedCallers::of(route, &replica.settings.namespace);
        listeners.retain(|port, (listener, _)| {
            let route = by_port.get(port).filter(|route| listener.serves(route));
            route.map(|route| listener.set_callers(callers_of(route))).is_some()
        });
        let targets: Vec<_> = routes.iter().filter(|route| !route.is_proxy()).map(EgressRoute::full_target).collect();
        let is_running = own.login == Login::Running;
        let exit_node = routes.first().and_then(|route| route.device.as_ref()?.exit_node.as_deref());
        // The saved state may have an exit node that is no longer wanted, so nothing listens before this has run.
        let exit_problem = if is_running { replica.requests.set_exit_node(device, exit_node).await.ok() } else { None };
        let peers = if exit_problem.is_some() { replica.requests.resolve(device, &targets).await.ok() } else { None };
        if let Some(peers) = &peers {
            for route in routes {
                let (listener, _) = listeners.entry(route.listen_port).or_insert_with(|| {
                    let listener = EgressListener::new(
                        &replica.traffic,
                        traffic,
                        &name,
                        (&replica.requests, device),
                        route,
                        &replica.pods,
                    );
                    listener.set_callers(callers_of(route));
                    let mut tasks = JoinSet::new();
                    for address in &replica.settings.pod_ips {
                        tasks.spawn_on(Arc::clone(&listener).listen(*address), &replica.traffic_runtime);
                    }
                    (listener, tasks)
                });
                listener.set_peer(peers.get(&route.full_target()).cloned());
            }
            let states: Vec<_> =
                listeners.values().map(|(listener, _)| listener.report(exit_problem.clone().flatten())).collect();
            report.send_if_modified(|report| std::mem::replace(&mut report.egress, states) != report.egress);
        }
        if let Some(is_up) = &is_up {
            is_up.set(peers.is_some());
        }
        let mut reports = report.subscribe();
        tokio::select! {
            Ok(()) = object.changed() => {}
            () = sleep(REFRESH) => {}
            () = async { drop(reports.wait_for(|now| now.login != own.login || now.tags != own.tags).await) } => {}
        }
    }
}
