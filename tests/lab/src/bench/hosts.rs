//! How long a new host or a new port takes to answer.

use std::time::Instant;

use anyhow::Result;

use super::Bench;
use super::systems::{PORT, System};

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { systems, table, .. } = bench;
    for (_, total) in (0..bench.turns(5)).zip(2..) {
        for system in System::OPERATORS {
            table.add("new_host_seconds", system, systems.grow_to(system, total)?);
        }
        table.add("new_port_seconds", System::Tailport, add_port(bench)?);
    }
    for _ in 0..bench.turns(3) {
        for system in System::OPERATORS {
            System::OPERATORS.into_iter().try_for_each(|system| systems.remove_extra_hosts(system))?;
            table.add("twenty_hosts_seconds", system, systems.grow_to(system, 1 + bench.count(20))?);
        }
    }
    Ok(())
}

/// Returns the seconds until a second port of a serving host answers, and removes the port again.
pub fn add_port(bench: &Bench) -> Result<f64> {
    let (host, start) = ([bench.systems.first_host(System::Tailport)?], Instant::now());
    bench.systems.route(&host, PORT + 1, true)?;
    bench.systems.wait_for_answers(&host, PORT + 1)?;
    let seconds = start.elapsed().as_secs_f64();
    bench.systems.route(&host, PORT + 1, false)?;
    Ok(seconds)
}
