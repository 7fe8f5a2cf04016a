//! Keeps a group's devices out of each other's network maps. They never connect to each other, and under the default
//! policy the copies of 500 hosts would take gigabytes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Replica;
use crate::crd::TailnetHost;
use crate::proxy::engine::PeerName;
use crate::runtime::Wake;

/// Combines the changes of many new hosts.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// It never ends.
pub async fn hide(replica: Arc<Replica>) {
    let mut wake = Wake::on(&[&replica.cache]);
    let name_of = |host: &Arc<TailnetHost>| {
        Some(PeerName { id: host.spec.device_id.clone()?, dns_name: host.report()?.dns_name.clone()? })
    };
    loop {
        let hosts = replica.cache.all();
        let own = hosts.iter().filter(|host| host.spec.group == replica.settings.group);
        let mut names: Vec<_> = own.filter_map(name_of).collect();
        names.sort();
        replica.engine.hide(&names);
        sleep(MIN_INTERVAL).await;
        wake.change().await;
    }
}
