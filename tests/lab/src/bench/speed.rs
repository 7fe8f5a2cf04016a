//! Throughput and latency of one host.

use anyhow::{Context, Result};

use super::load::{self, Direction};
use super::systems::System;
use super::{Bench, database, links};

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

    let delayed = [("delayed_mbps", Direction::Down), ("delayed_up_mbps", Direction::Up)];
    links::over_delay(bench, "", &System::ALL, &delayed, bench.seconds(3))
}

pub fn round_trip_ms(bench: &Bench, system: System) -> Result<f64> {
    let mut stream = load::open(bench.systems.direct_address(system)?)?;
    Ok(1000.0 / load::rate(bench.seconds(1), || load::ping(&mut stream))?)
}
