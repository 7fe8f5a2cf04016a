//! Whether a host is up, and whether its peers reach it directly or through a relay.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use super::{Replica, drops};
use crate::crd::{FullBuffer, Login, Peers, ProxyReport};
use crate::proxy::engine::{ActivePeers, DeviceId};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::metrics::HostMetrics;

const POLL: Duration = Duration::from_secs(5);
/// Paths change all the time, and each change of status is a write.
const MIN_STATUS_INTERVAL: Duration = Duration::from_secs(30);
/// How long a dropped datagram is reported.
const DROPS_SHOWN: Duration = Duration::from_mins(10);
const RECENT_PEERS: usize = 32;
/// Short, because the last query delays the host's move to another replica.
const LAST_QUERY_TIMEOUT: Duration = Duration::from_millis(100);

pub async fn watch(
    replica: &Replica,
    traffic: &HostTraffic,
    name: &str,
    device: DeviceId,
    report: &watch::Sender<ProxyReport>,
) {
    let metrics = HostMetrics { metrics: &replica.traffic.metrics, host: name };
    let (mut peers, mut next_write, mut reports) = (ActivePeers::default(), Instant::now(), report.subscribe());
    let mut polls = interval_at(Instant::now() + POLL, POLL);
    let mut dropped_at = None;
    polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        metrics.set(reports.borrow_and_update().login == Login::Running, peers.counts);
        let shown = Some(peers.counts).filter(|peers| *peers != Peers::default());
        if next_write <= Instant::now()
            && report.send_if_modified(|report| {
                let is_recent = dropped_at.is_some_and(|time: Instant| time.elapsed() < DROPS_SHOWN);
                let limit = is_recent.then(drops::buffer_limit).flatten();
                let full =
                    limit.map(|limit_bytes| FullBuffer { node: replica.settings.node_name.clone(), limit_bytes });
                record_peers(report, &peers)
                    | (std::mem::replace(&mut report.peers, shown) != shown)
                    | (std::mem::replace(&mut report.full_buffer, full) != report.full_buffer)
            })
        {
            next_write = Instant::now() + MIN_STATUS_INTERVAL;
        }
        tokio::select! {
            _ = polls.tick() => {}
            Ok(()) = reports.changed() => continue,
        }
        // An idle host has no peers with traffic, so the engine is not asked.
        if shown.is_some() || traffic.idle_for().is_none_or(|idle| idle < POLL * 2) {
            peers = replica.requests.peers(device).await.unwrap_or_default();
            let port = report.borrow().wireguard_port.unwrap_or_default();
            if metrics.set_dropped(replica.udp_drops.at(port).await) {
                dropped_at = Some(Instant::now());
            }
        }
    }
}

/// Records the current peers for the replica that takes the host next.
pub async fn record_last_peers(replica: &Replica, device: DeviceId, report: &watch::Sender<ProxyReport>) {
    if let Ok(Ok(peers)) = timeout(LAST_QUERY_TIMEOUT, replica.requests.peers(device)).await {
        report.send_if_modified(|report| record_peers(report, &peers));
    }
}

/// Records the peers' addresses, and returns whether that changed the report.
fn record_peers(report: &mut ProxyReport, peers: &ActivePeers) -> bool {
    let mut addresses = peers.addresses.clone();
    addresses.sort();
    addresses.truncate(RECENT_PEERS);
    !addresses.is_empty() && std::mem::replace(&mut report.recent_peers, addresses) != report.recent_peers
}
