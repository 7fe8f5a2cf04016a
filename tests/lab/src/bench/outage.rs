//! For how long new connections fail when a host's pod is deleted, killed or frozen.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::Processes;

use super::systems::{PROBE_TIMEOUT, System};
use super::{Bench, load};

/// How long probes must succeed before a failure is injected, and before the outage counts as over.
const STABLE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Failure {
    Deleted,
    Killed,
    /// As on a lost node, where nothing starts the pod again.
    Frozen,
}

pub fn measure(bench: &Bench) -> Result<()> {
    for _ in 0..bench.turns(5) {
        for (row, failure) in [("move_seconds", Failure::Deleted), ("crash_seconds", Failure::Killed)] {
            for system in System::ALL {
                bench.table.add(row, system, outage(bench, system, failure)?);
            }
        }
        bench.table.add("frozen_seconds", System::Tailport, outage(bench, System::Tailport, Failure::Frozen)?);
    }
    Ok(())
}

fn outage(bench: &Bench, system: System, failure: Failure) -> Result<f64> {
    let address = bench.systems.direct_address(system)?;
    longest_gap(address, || true)?;
    let (namespace, pod) = bench.systems.holder(system)?;
    let processes = Processes::of_pods(|name| name == pod)?;
    match failure {
        Failure::Deleted => bench.lab.kube.delete("Pod", &format!("{namespace}/{pod}")),
        Failure::Killed => processes.signal("KILL"),
        Failure::Frozen => processes.signal("STOP"),
    }?;
    let gap = longest_gap(address, || failure == Failure::Frozen || processes.have_ended())?;
    if failure == Failure::Frozen {
        processes.signal("CONT")?;
    }
    Ok(gap.as_secs_f64())
}

/// Returns the longest time between two successful new connections. It measures until the old pod has stopped and
/// connections have succeeded for `STABLE_PERIOD`.
fn longest_gap(address: SocketAddr, is_stopped: impl Fn() -> bool) -> Result<Duration> {
    let (mut last_success, mut last_unstable, mut longest) = (Instant::now(), Instant::now(), Duration::ZERO);
    while last_unstable.elapsed() < STABLE_PERIOD {
        ensure!(last_success.elapsed() < Duration::from_mins(2), "{address} has been down for two minutes");
        let answered = load::probe(address, PROBE_TIMEOUT).is_ok();
        if answered {
            longest = longest.max(last_success.elapsed());
            last_success = Instant::now();
        }
        if !answered || !is_stopped() {
            last_unstable = Instant::now();
        }
        thread::sleep(PROBE_TIMEOUT / 5);
    }
    Ok(longest)
}
