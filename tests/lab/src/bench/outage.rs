//! For how long new connections fail when a host's pod is deleted, killed or frozen.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::Processes;

use super::peers::{PROBE, Peer};
use super::{Bench, load};

/// How long probes must succeed before a turn starts, and before it counts as over.
const STEADY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Mishap {
    Deleted,
    Killed,
    /// As on a lost node, where nothing starts the pod again.
    Frozen,
}

pub fn measure(bench: &Bench) -> Result<()> {
    for _ in 0..bench.turns(5) {
        for (row, mishap) in [("move_seconds", Mishap::Deleted), ("crash_seconds", Mishap::Killed)] {
            for peer in Peer::ALL {
                bench.table.add(row, peer, outage(bench, peer, mishap)?);
            }
        }
        bench.table.add("frozen_seconds", Peer::Tailport, outage(bench, Peer::Tailport, Mishap::Frozen)?);
    }
    Ok(())
}

fn outage(bench: &Bench, peer: Peer, mishap: Mishap) -> Result<f64> {
    let address = bench.peers.direct_address(peer)?;
    longest_gap(address, || true)?;
    let (namespace, pod) = bench.peers.holder(peer)?;
    let processes = Processes::of_pods(|name| name == pod)?;
    match mishap {
        Mishap::Deleted => bench.lab.kube.delete("Pod", &format!("{namespace}/{pod}")),
        Mishap::Killed => processes.signal("KILL"),
        Mishap::Frozen => processes.signal("STOP"),
    }?;
    let gap = longest_gap(address, || mishap == Mishap::Frozen || processes.have_ended())?;
    if mishap == Mishap::Frozen {
        processes.signal("CONT")?;
    }
    Ok(gap.as_secs_f64())
}

/// The longest time between two new connections that succeed, until they long have and the old pod `is_out`.
fn longest_gap(address: SocketAddr, is_out: impl Fn() -> bool) -> Result<Duration> {
    let (mut last_success, mut unsettled, mut longest) = (Instant::now(), Instant::now(), Duration::ZERO);
    while unsettled.elapsed() < STEADY {
        ensure!(last_success.elapsed() < Duration::from_mins(2), "{address} has been out for two minutes");
        let answered = load::probe(address, PROBE).is_ok();
        if answered {
            longest = longest.max(last_success.elapsed());
            last_success = Instant::now();
        }
        if !answered || !is_out() {
            unsettled = Instant::now();
        }
        thread::sleep(PROBE / 5);
    }
    Ok(longest)
}
