//! Transfers over links that delay, lose or reorder packets, and to a node with small socket buffers.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::tools;

use super::Bench;
use super::load::Direction;
use super::speed::round_trip_ms;
use super::systems::System;

const ROUND_TRIP_MS: f64 = 30.0;
/// Linux's default `rmem_max` for many years.
const SMALL_BUFFER: usize = 212_992;
/// What Tailscale asks for. The kernel lowers it to `rmem_max`.
const WANTED_BUFFER: usize = 7 << 20;

pub fn measure(bench: &Bench) -> Result<()> {
    for (row, flags) in
        [("lossy_mbps", "-loss=0.005"), ("reordered_mbps", "-reorder=0.01"), ("outages_mbps", "-outage=50ms")]
    {
        over_delay(bench, flags, &System::OPERATORS, &[(row, Direction::DownWithCubic)], bench.seconds(6))?;
    }
    // `rmem_max` is the whole machine's, so the sockets get what it would give them. It does not bind the official
    // proxy, which is privileged.
    let proxies = System::Tailport.proxies()?;
    proxies.set_udp_buffers(SMALL_BUFFER)?;
    for system in System::OPERATORS.repeat(bench.turns(5)) {
        let address = bench.systems.direct_address(system)?;
        bench.table.add(
            "small_buffer_up_mbps",
            system,
            bench.backend.transfer(address, Direction::Up, bench.seconds(3))?,
        );
    }
    proxies.set_udp_buffers(WANTED_BUFFER)
}

/// Measures each row while `lab-delay` has WireGuard's packets between the laptop and the pods, and not the backend's.
pub fn over_delay(
    bench: &Bench,
    flags: &str,
    systems: &[System],
    rows: &[(&str, Direction)],
    period: Duration,
) -> Result<()> {
    let (lab, laptop, program) = (bench.lab, bench.lab.outside_address(), tools::cache().join("bin/lab-delay"));
    let (program, log, one_way) = (program.display(), lab.sandbox.path("logs/delay"), ROUND_TRIP_MS / 2.0);
    let process = lab.on_node(&format!(
        "ip tuntap add delay mode tun vnet_hdr; ip link set delay txqueuelen 30000 up
        for device in all delay; do echo 0 > /proc/sys/net/ipv4/conf/$device/rp_filter; done
        {program} -by={one_way}ms {flags} > {log} 2>&1 &
        echo $!
        ip route add default dev delay table 30
        ip rule add priority 10 iif delay table main
        ip rule add priority 11 ipproto udp from {laptop} table 30
        ip rule add priority 12 ipproto udp to {laptop} table 30",
        log = log.display()
    ))?;
    for system in systems.repeat(bench.turns(5)) {
        // After a pause a client also sends through DERP, which has no delay, until it has checked the direct path again.
        round_trip_ms(bench, system)?;
        ensure!(round_trip_ms(bench, system)? >= ROUND_TRIP_MS, "{} got around the delay", system.name());
        let address = bench.systems.direct_address(system)?;
        for (row, direction) in rows {
            bench.table.add(row, system, bench.backend.transfer(address, *direction, period)?);
        }
    }
    let process = process.trim();
    lab.on_node(&format!(
        "for rule in 12 11 10; do ip rule delete priority $rule; done; kill {process}; ip link delete delay"
    ))
    .map(drop)
}
