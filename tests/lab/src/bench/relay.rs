//! A peer relay, beside the stock `tailscaled` of the official operator's PeerRelay, and beside DERP.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use lab::{Run, eventually};
use serde_json::json;

use super::Bench;
use super::load::{Backend, Direction};
use super::systems::System;

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { lab, table, .. } = bench;
    // A client in userspace mode passes its connections to loopback.
    let backend = Backend::start(Ipv4Addr::LOCALHOST.into())?;
    lab.kube.apply("PeerRelay", "ours", json!({"spec": {}}))?;
    lab.let_official_own("peerrelays")?;
    let theirs = json!({"apiVersion": "tailscale.com/v1alpha1", "kind": "PeerRelay", "metadata": {"name": "theirs"}, "spec": {"proxyClass": "lab"}});
    lab.kubectl(&["apply", "--filename", &lab.sandbox.write("relay.json", theirs.to_string())?])?;
    lab.give_load_balancer("tailport/relay-ours-0", "198.51.100.50")?;
    lab.give_load_balancer("tailscale/peerrelay-theirs-0", "198.51.100.51")?;
    lab.block_direct_paths()?;

    let (mut grants, mut rows) = (Vec::new(), Vec::new());
    for (row, system, relay) in [
        ("relayed_mbps", System::Tailport, Some(("ours-0", "198.51.100.50"))),
        ("relayed_mbps", System::Official, Some(("theirs-0", "198.51.100.51"))),
        ("derp_mbps", System::Official, None),
    ] {
        let name = format!("far-{}", rows.len());
        let (client, addresses) = (lab.tailnet.join(&name, &[])?, lab.tailnet.device(&name)?.addresses);
        if let Some((relay, _)) = relay {
            grants
                .push((addresses.clone(), eventually("the relay has joined", || lab.tailnet.device(relay))?.addresses));
        }
        let path = relay.map_or("DERP".to_owned(), |(_, endpoint)| format!("peer-relay({endpoint}"));
        rows.push((row, system, client, addresses[0], path));
    }
    lab.tailnet.grant_relays(&grants)?;
    for _ in 0..bench.turns(5) {
        for (row, system, client, address, path) in &rows {
            eventually(&format!("the path is {path}"), || {
                let pongs = client.tailscale().args(["ping", "-c=1", "--until-direct=false", "laptop"]).run()?;
                ensure!(pongs.contains(path), "{pongs}");
                Ok(())
            })?;
            let server = SocketAddr::new(*address, backend.address.port());
            table.add(row, *system, backend.transfer(server, Direction::Down, bench.seconds(3))?);
        }
    }
    for (_, _, client, ..) in rows {
        client.tailscale().arg("logout").run()?;
    }
    lab.open_direct_paths()?;
    lab.tailnet.lab_api.set(&json!({"taggedPeers": false}))?;
    lab.kubectl(&["delete", "peerrelays.tailport.dev,peerrelays.tailscale.com", "--all"]).map(drop)
}
