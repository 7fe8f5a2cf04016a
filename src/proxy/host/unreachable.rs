//! Reports the routes of a host that no peer may reach.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::Replica;
use crate::crd::{Login, Obstacle, ProxyReport, TailnetHost};
use crate::model::reach::Answer;
use crate::proxy::forward::reach::{self, RunningHost};

/// A new device's peers and rules can come in several messages.
const SETTLE: Duration = Duration::from_secs(5);
const PERIOD: Duration = Duration::from_secs(30);
const MAX_REPORTED: usize = 100;

/// It never ends.
pub async fn watch(
    replica: &Replica,
    mut object: watch::Receiver<Arc<TailnetHost>>,
    host: RunningHost,
    report: &watch::Sender<ProxyReport>,
) {
    // The peers that got through last time. They usually still do, which spares a look at all others.
    let (mut known, hosts) = (Vec::<String>::new(), [host]);
    loop {
        let _ = report.subscribe().wait_for(|report| report.login == Login::Running).await;
        sleep(SETTLE).await;
        let host = Arc::clone(&object.borrow_and_update());
        let ask = async |from: &[String]| Box::pin(reach::answer(&replica.requests, &hosts, from, |_, _| true)).await;
        let mut answer = ask(&known).await;
        if !known.is_empty() && answer.as_ref().is_ok_and(|answer| !obstacles(answer, &host).is_empty()) {
            answer = ask(&[]).await;
        }
        if let Ok(answer) = answer {
            let first = answer.routes.iter().filter_map(|route| answer.peers.get(*route.allowed.first()?));
            known = Vec::from_iter(first.map(|peer| peer.address.clone()).collect::<BTreeSet<_>>());
            let found = obstacles(&answer, &host);
            report.send_if_modified(|report| std::mem::replace(&mut report.unreachable, found) != report.unreachable);
        }
        if report.borrow().unreachable.is_empty() {
            let generation = host.metadata.generation;
            drop(host);
            drop(tokio::time::timeout(PERIOD, object.wait_for(|now| now.metadata.generation != generation)).await);
        }
    }
}

/// By the route's key. A closed route has a problem of its own, and one for pods or for the internet needs no peer.
fn obstacles(answer: &Answer, host: &TailnetHost) -> BTreeMap<String, Obstacle> {
    let for_peers =
        host.spec.routes.iter().filter(|route| route.is_open() && !route.spec.in_cluster && !route.uses_funnel());
    let mut keys: BTreeSet<_> = for_peers.map(|route| route.key.to_string()).collect();
    for route in answer.routes.iter().filter(|route| !route.allowed.is_empty()) {
        keys.remove(&route.key);
    }
    let closed = answer.routes.iter().filter(|route| keys.contains(&route.key)).take(MAX_REPORTED);
    closed
        .map(|route| (route.key.clone(), if route.refused.is_empty() { Obstacle::Policy } else { Obstacle::AllowList }))
        .collect()
}
