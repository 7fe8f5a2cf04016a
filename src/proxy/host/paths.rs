//! Whether a host is up, and whether its peers reach it directly or through a relay.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use super::{Replica, drops};
use crate::crd::{FullBuffer, Login, Peers, ProxyReport};
use crate::proxy::engine::{ActivePeers, DeviceId};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::metrics::HostMetrics;

/// After a crash, a client that is not recorded yet waits for WireGuard to try again.
const POLL: Duration = Duration::from_secs(1);
/// How long after its last connection a host is still asked for its peers.
const ACTIVE: Duration = Duration::from_secs(10);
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
        if (next_write <= Instant::now() || has_room_for_new(&report.borrow().recent_peers, &peers))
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
        if shown.is_some() || traffic.idle_for().is_none_or(|idle| idle < ACTIVE) {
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

/// The list only grows until it is full, so these writes are few.
fn has_room_for_new(recent: &[String], peers: &ActivePeers) -> bool {
    recent.len() < RECENT_PEERS && peers.addresses.iter().any(|address| !recent.contains(address))
}

/// Records the peers' addresses, and returns whether that changed the report. Earlier peers keep the places that are left.
fn record_peers(report: &mut ProxyReport, peers: &ActivePeers) -> bool {
    let mut addresses = peers.addresses.clone();
    addresses.sort();
    addresses.extend(report.recent_peers.iter().filter(|old| !peers.addresses.contains(old)).cloned());
    addresses.truncate(RECENT_PEERS);
    addresses.sort();
    std::mem::replace(&mut report.recent_peers, addresses) != report.recent_peers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_new_peer_is_recorded_at_once_until_the_list_is_full() {
        let mut report = ProxyReport::default();
        for number in 0..=RECENT_PEERS {
            let peers = ActivePeers { addresses: vec![format!("100.64.0.{number}")], ..ActivePeers::default() };
            assert_eq!(has_room_for_new(&report.recent_peers, &peers), number < RECENT_PEERS);
            assert!(record_peers(&mut report, &peers) && !record_peers(&mut report, &peers));
            assert!(report.recent_peers.contains(&peers.addresses[0]));
        }
    }
}
