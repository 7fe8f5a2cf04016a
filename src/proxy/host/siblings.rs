//! What a replica does with the hosts that others hold.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Replica;
use crate::crd::{GroupType, TailnetHost};
use crate::proxy::engine::PeerName;
use crate::runtime::Wake;

/// Combines the changes of many new hosts.
const MIN_INTERVAL: Duration = Duration::from_millis(500);

/// It never ends.
///
/// It keeps the group's devices out of each other's network maps. They connect only to its peer relays, and under the
/// default policy the copies of 500 hosts would take gigabytes.
pub async fn follow(replica: Arc<Replica>) {
    let mut wake = Wake::on(&[&replica.cache]);
    let name_of = |host: &Arc<TailnetHost>| {
        Some(PeerName { id: host.spec.device_id.clone()?, dns_name: host.report()?.dns_name.clone()? })
    };
    loop {
        let hosts = replica.cache.all();
        let own = hosts.iter().filter(|host| host.spec.group == replica.settings.group);
        // The pods are known before a host arrives, so that a move does not wait for their list.
        let serves_pods = replica.settings.group_type == GroupType::Egress
            || own.clone().any(|host| !host.spec.in_cluster_ports().is_empty());
        replica.pods.is_needed.send_if_modified(|old| std::mem::replace(old, serves_pods) != serves_pods);
        let mut names: Vec<_> = own.filter(|host| host.spec.relay.is_none()).filter_map(name_of).collect();
        names.sort();
        replica.engine.hide(&names);
        *replica.traffic.all_hosts.lock() = hosts.into();
        sleep(MIN_INTERVAL).await;
        wake.change().await;
    }
}
