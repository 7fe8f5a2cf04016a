//! How soon what is applied answers.

use std::time::Instant;

use anyhow::Result;

use super::Bench;
use super::peers::{PORT, Peer};

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { peers, table, .. } = bench;
    for (_, total) in (0..bench.turns(5)).zip(2..) {
        for peer in Peer::OPERATORS {
            table.add("new_host_seconds", peer, peers.grow(peer, total)?);
        }
        table.add("new_port_seconds", Peer::Tailport, add_port(bench)?);
    }
    for _ in 0..bench.turns(3) {
        for peer in Peer::OPERATORS {
            Peer::OPERATORS.into_iter().try_for_each(|peer| peers.shrink(peer))?;
            table.add("twenty_hosts_seconds", peer, peers.grow(peer, 1 + bench.count(20))?);
        }
    }
    Ok(())
}

/// The seconds until a second port of a serving host answers. It is removed again.
pub fn add_port(bench: &Bench) -> Result<f64> {
    let (host, start) = ([bench.peers.first_host(Peer::Tailport)?], Instant::now());
    bench.peers.route(&host, PORT + 1, true)?;
    bench.peers.wait_for_answers(&host, PORT + 1)?;
    let seconds = start.elapsed().as_secs_f64();
    bench.peers.route(&host, PORT + 1, false)?;
    Ok(seconds)
}
