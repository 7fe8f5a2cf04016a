//! A peer relay between stock clients that have no direct path.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use lab::{Laptop, Layout, Run, eventually};
use serde_json::json;

use crate::support::{Backend, World, text};

fn wait_for_relay(client: &Laptop, peer: &str, endpoint: &str) -> Result<()> {
    eventually(&format!("{peer} is reached through {endpoint}"), || {
        let address = client.addresses_of(peer)?[0].to_string();
        let pongs =
            client.tailscale().args(["ping", "-c=2", "--until-direct=false", "--timeout=1s", &address]).run()?;
        ensure!(pongs.contains(&format!("peer-relay({endpoint}:")), "{pongs}");
        Ok(())
    })
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn clients_and_hosts_use_a_relay_behind_a_load_balancer_or_a_static_endpoint() -> Result<()> {
    let world = World::full(Layout::default())?;
    world.install_and_wait(&["defaultGroup.strictBackends=false"])?;
    world.block_direct_paths()?;
    let [left, right] = ["left", "right"].map(|name| world.tailnet.join(name, &[]).unwrap());
    world.kube.apply("PeerRelay", "hub", json!({"spec": {"tags": ["tag:web"], "service": {"port": 4000}}}))?;
    assert!(world.wait_for_reason("PeerRelay", "hub", "Ready", "LoadBalancerPending")?.contains("relay-hub-0"));
    world.give_load_balancer("tailport/relay-hub-0", "198.51.100.50")?;
    world.wait_for_reason("PeerRelay", "hub", "Ready", "Serving")?;
    let endpoints = || Ok::<_, anyhow::Error>(world.kube.get("PeerRelay", "hub")?["status"]["endpoints"].take());
    assert_eq!(endpoints()?, json!([{"replica": 0, "address": "198.51.100.50", "port": 4000}]));
    assert_eq!(world.tailport(&["status"])?.1["routes"][0]["address"], "198.51.100.50:4000");
    assert_eq!(world.tailport(&["doctor"])?.0, 0);

    // Only the host of db may ask for a relay at first.
    Backend::start("db", (world.outside_address(), 7000))?;
    world.add_service_to_laptop("db", 7000)?;
    world.patch_routes(json!({"db.5432": "data/db:7000", "hub-0.80": "data/db:7000"}))?;
    world.wait_for_event("tailport/tcp-services", &["HostTaken", "PeerRelay hub"])?;
    world.patch_routes(json!({"hub-0.80": null}))?;
    let relay = world.wait_until_serving("hub-0")?;
    let mut users: Vec<IpAddr> = world.wait_until_serving("db")?.addresses;
    world.tailnet.grant_relays(&[(users.clone(), relay.addresses.clone())])?;
    let mut session = world.connect("db", 5432, "db")?;
    eventually("the host has found the relay", || {
        session.echo()?;
        ensure!(world.laptop.tailscale().arg("status").run()?.contains("peer-relay"));
        Ok(())
    })?;

    users.extend(world.tailnet.device("left")?.addresses);
    world.tailnet.grant_relays(&[(users, relay.addresses.clone())])?;
    wait_for_relay(&left, "right", "198.51.100.50:4000")?;
    wait_for_relay(&right, "left", "198.51.100.50:4000")?;
    world.replace_pod(&world.holder("hub-0")?)?;
    wait_for_relay(&left, "right", "198.51.100.50:4000")?;

    let balancer = world.kube.get("Service", "tailport/relay-hub-0")?["metadata"]["uid"].take();
    for (replicas, is_claimed) in [(0, false), (1, true)] {
        world.kube.patch("PeerRelay", "hub", &json!({"spec": {"replicas": replicas}}))?;
        world.wait_for_claimed("hub-0", is_claimed)?;
    }
    world.wait_until_serving("hub-0")?;
    assert_eq!(world.kube.get("Service", "tailport/relay-hub-0")?["metadata"]["uid"], balancer);

    let ports = json!({"nodePort": {"ports": [{"port": 31000, "endPort": 31001}]}});
    world.kube.apply("ProxyClass", "static", json!({"spec": {"staticEndpoints": ports}}))?;
    world.apply_group("open", json!({"replicas": 1, "proxyClass": "static"}))?;
    world.kube.patch("PeerRelay", "hub", &json!({"spec": {"proxyGroup": "open", "service": null}}))?;
    let node = text(&world.kube.get("Node", "node1")?["status"]["addresses"][0]["address"]).to_owned();
    wait_for_relay(&left, "right", &format!("{node}:31000"))?;
    assert_eq!(endpoints()?, json!([{"replica": 0, "address": node, "port": 31000}]));
    assert!(!world.kube.exists("Service", "tailport/relay-hub-0")?);

    world.kube.patch("PeerRelay", "hub", &json!({"spec": {"proxyGroup": "opne"}}))?;
    assert!(world.wait_for_reason("PeerRelay", "hub", "Ready", "Degraded")?.contains("opne"));
    assert_eq!(world.tailnet.device("hub-0")?.id, relay.id);

    let spec =
        json!({"hostname": "office", "proxyGroup": "open", "subnetRouter": {"advertiseRoutes": ["10.200.0.0/16"]}});
    world.kube.apply("Connector", "office", json!({"spec": spec}))?;
    crate::direct::wait_for_direct_path(&world, "office", &format!("{node}:31001"))
}
