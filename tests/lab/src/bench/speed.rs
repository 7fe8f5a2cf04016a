//! Throughput and latency of one host.

use anyhow::{Context, Result, ensure};
use lab::tools;

use super::load::{self, Direction};
use super::systems::System;
use super::{Bench, database};

const ROUND_TRIP_MS: f64 = 30.0;
const PARALLEL_STREAMS: usize = 32;

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { systems, backend, table, .. } = bench;
    for _ in 0..bench.turns(5) {
        for system in System::ALL {
            let address = systems.direct_address(system)?;
            for (direction, name) in [(Direction::Up, "up"), (Direction::Down, "down")] {
                let (proxies, arrived) = (system.proxies()?, backend.gigabytes()?);
                let used = proxies.cpu_time()?;
                table.add(&format!("{name}_mbps"), system, backend.transfer(address, direction, bench.seconds(3))?);
                let seconds = proxies.cpu_time()?.saturating_sub(used).as_secs_f64();
                table.add(&format!("{name}_cpu_seconds_per_gb"), system, seconds / (backend.gigabytes()? - arrived));
            }
            let connections = load::rate(bench.seconds(2), || load::open(address).map(drop));
            table.add("connections_per_second", system, connections.context(system.name())?);
            table.add("round_trip_ms", system, round_trip_ms(bench, system)?);
        }
        // Bare tsnet hangs when a client reuses a port that the backend closed.
        for system in System::OPERATORS {
            let address = systems.direct_address(system)?;
            table.add("parallel_down_mbps", system, backend.downloads(address, PARALLEL_STREAMS, bench.seconds(2))?);
            let connections = load::rate(bench.seconds(2), || load::fetch(address));
            table.add("backend_closes_per_second", system, connections.context(system.name())?);
        }
    }
    database::measure(bench)?;

    add_latency(bench)?;
    for _ in 0..bench.turns(5) {
        for system in System::ALL {
            ensure!(round_trip_ms(bench, system)? >= ROUND_TRIP_MS, "{} got around the delay", system.name());
            let address = systems.direct_address(system)?;
            table.add("delayed_mbps", system, backend.transfer(address, Direction::Down, bench.seconds(3))?);
            table.add("delayed_up_mbps", system, backend.transfer(address, Direction::Up, bench.seconds(3))?);
        }
    }
    bench.lab.on_node("ip rule delete priority 11; ip rule delete priority 12").map(drop)
}

fn round_trip_ms(bench: &Bench, system: System) -> Result<f64> {
    let mut stream = load::open(bench.systems.direct_address(system)?)?;
    Ok(1000.0 / load::rate(bench.seconds(1), || load::ping(&mut stream))?)
}

/// Delays WireGuard's packets between the laptop and the pods, and not the backend's.
fn add_latency(bench: &Bench) -> Result<()> {
    let (laptop, program) = (bench.lab.outside_address(), tools::cache().join("bin/lab-delay"));
    let (program, log, one_way) = (program.display(), bench.lab.sandbox.path("logs/delay"), ROUND_TRIP_MS / 2.0);
    let script = format!(
        "ip tuntap add delay mode tun vnet_hdr; ip link set delay txqueuelen 30000 up
        for device in all delay; do echo 0 > /proc/sys/net/ipv4/conf/$device/rp_filter; done
        {program} -by={one_way}ms > {log} 2>&1 &
        ip route add default dev delay table 30
        ip rule add priority 10 iif delay table main
        ip rule add priority 11 ipproto udp from {laptop} table 30
        ip rule add priority 12 ipproto udp to {laptop} table 30",
        log = log.display()
    );
    bench.lab.on_node(&script).map(drop)
}
