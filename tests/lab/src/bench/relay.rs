//! A peer relay, beside a stock `tailscaled` that relays, and beside DERP.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use lab::{Lab, Run, eventually};
use serde_json::json;

use super::Bench;
use super::load::{Backend, Direction};
use super::systems::System;

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { lab, table, .. } = bench;
    // A client in userspace mode passes its connections to loopback.
    let backend = Backend::start(Ipv4Addr::LOCALHOST.into())?;
    lab.kube.apply("PeerRelay", "ours", json!({"spec": {}}))?;
    start_stock_relay(lab, "theirs-0", "198.51.100.51")?;
    lab.give_load_balancer("tailport/relay-ours-0", "198.51.100.50")?;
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
    lab.kube.delete("Pod", "default/theirs-0")?;
    lab.kube.delete("PeerRelay", "ours")
}

/// The official operator's PeerRelay ignores `loginServer`, so it cannot join the lab's tailnet.
fn start_stock_relay(lab: &Lab, name: &str, address: &str) -> Result<()> {
    let object = format!("default/{name}");
    let quiet = ["TS_NO_LOGS_NO_SUPPORT", "TS_DISABLE_PORTMAPPER"].map(|name| json!({"name": name, "value": "true"}));
    let container = json!({
        "name": "tailscaled", "image": "localhost/containerboot:lab", "imagePullPolicy": "Never", "env": quiet,
        "command": ["tailscaled", "--tun=userspace-networking", "--statedir=/tmp", "--socket=/tmp/socket"],
    });
    let spec = json!({"containers": [container], "automountServiceAccountToken": false});
    lab.kube.apply("Pod", &object, json!({"metadata": {"labels": {"relay": name}}, "spec": spec}))?;
    let ports = json!([{"protocol": "UDP", "port": 4000}]);
    let spec = json!({"type": "LoadBalancer", "selector": {"relay": name}, "ports": ports});
    lab.kube.apply("Service", &object, json!({"spec": spec}))?;
    lab.give_load_balancer(&object, address)?;

    let tailscale = |args: &[&str]| {
        lab.kubectl(&[&["--namespace=default", "exec", name, "--", "tailscale", "--socket=/tmp/socket"], args].concat())
    };
    eventually("tailscaled answers", || tailscale(&["status", "--json"]))?;
    let key = lab.tailnet.reusable_key(&["tag:k8s"])?;
    tailscale(&["up", "--login-server", &lab.tailnet.login_server, "--auth-key", &key, "--timeout=60s"])?;
    tailscale(&["set", "--relay-server-port=4000", &format!("--relay-server-static-endpoints={address}:4000")])
        .map(drop)
}
