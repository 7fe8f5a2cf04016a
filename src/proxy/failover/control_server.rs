//! Whether this replica can reach the control server, without which it can start no host.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::lease::Membership;
use crate::cluster::Cache;
use crate::crd::TailnetHost;
use crate::plan::workload::eviction;
use crate::proxy::host::Replica;

const PROBE_PERIOD: Duration = Duration::from_secs(10);
/// The probe period while the server does not answer.
const RETRY_PERIOD: Duration = Duration::from_secs(1);
/// The probe period while the engine, which sends the probe, is starting.
const ENGINE_PERIOD: Duration = Duration::from_millis(100);

/// Keeps the replica's Lease and its readiness up to date. It never ends.
pub async fn watch(replica: &Replica, membership: &Membership, hosts: &Cache<TailnetHost>) {
    let Replica { settings, requests, .. } = replica;
    loop {
        let started = Instant::now();
        let Ok(is_reachable) = requests.reaches(&settings.login_server).await else {
            sleep(ENGINE_PERIOD).await;
            continue;
        };
        match (membership.record_control_server(is_reachable), is_reachable) {
            (true, false) => tracing::warn!("the control server does not answer, so this replica cannot start hosts"),
            (true, true) => tracing::info!("the control server answers again"),
            (false, _) => {}
        }
        let is_unready = !is_reachable && {
            let all = hosts.all();
            let group_hosts = all.iter().map(Arc::as_ref).filter(|host| host.spec.group == settings.group);
            eviction::should_be_unready(&settings.pod_name, group_hosts)
        };
        membership.waits_for_control_server.store(is_unready, Ordering::Relaxed);
        sleep_until(started + if is_reachable { PROBE_PERIOD } else { RETRY_PERIOD }).await;
    }
}
