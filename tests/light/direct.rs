//! The ports for direct paths, and the conditions that report when no port is available.

use std::net::UdpSocket;

use anyhow::{Result, ensure};
use lab::eventually;
use serde_json::{Value, json};

use crate::support::World;

fn wait_for_status(world: &World, host: &str, field: &str, wanted: &Value) -> Result<()> {
    eventually(&format!("{host} has {field} {wanted}"), || {
        let report = &world.host(host)?["status"]["proxy"];
        ensure!(report[field] == *wanted, "{report}");
        Ok(())
    })
}

#[test]
fn hosts_keep_their_wireguard_ports_and_also_serve_without_one() -> Result<()> {
    let world = World::light(&[])?;
    world.add_service("data/db")?;
    let wait_for_path =
        |host: &str, reason| world.wait_for_reason("TailnetHost", &format!("tailport/{host}"), "DirectPath", reason);
    let _port_in_use = UdpSocket::bind("0.0.0.0:28001")?;
    world.kube.patch(
        "ProxyGroup",
        "default",
        &json!({"spec": {"wireguardPorts": {"port": 28000, "endPort": 28001}}}),
    )?;
    world.wait_for_rollout()?;
    world.patch_routes(json!({"b.80": "data/db:7000"}))?;
    wait_for_status(&world, "b", "wireguardPort", &json!(28000))?;
    world.patch_routes(json!({"a.80": "data/db:7000", "c.80": "data/db:7000"}))?;
    assert!(wait_for_path("a", "PortTaken")?.contains("UDP port 28001 is taken"));
    wait_for_path("c", "PortsExhausted")?;
    let first = world.holder("b")?;
    world.replace_pod(&first)?;
    assert_ne!(world.holder("b")?, first);
    wait_for_status(&world, "b", "wireguardPort", &json!(28000))?;

    // The nodes' addresses are on loopback, so nothing is sent outside the lab.
    let node = |name: &str, kind: &str, address: &str| {
        world.kube.apply("Node", name, json!({"metadata": {"labels": {"public": "yes"}}}))?;
        world.kube.patch(
            "Node",
            &format!("{name}/status"),
            &json!({"status": {"addresses": [{"type": kind, "address": address}]}}),
        )
    };
    node("inner", "InternalIP", "127.0.0.2")?;
    world.apply(
        "Service",
        "data/squatter",
        json!({"spec": {"type": "NodePort", "ports": [{"port": 1, "nodePort": 30000}]}}),
    )?;
    let class = |port, end| json!({"spec": {"staticEndpoints": {"nodePort": {"ports": [{"port": port, "endPort": end}], "selector": {"public": "yes"}}}}});
    world.kube.apply("ProxyClass", "first", class(29999, 30001))?;
    world.patch_routes(json!({"a.80": null}))?;
    world.wait_for_host("a", "Unclaimed")?;
    world.kube.patch("ProxyGroup", "default", &json!({"spec": {"proxyClass": "first"}}))?;
    wait_for_status(&world, "b", "staticEndpoints", &json!(["127.0.0.2:30001"]))?;
    node("outer", "ExternalIP", "127.0.0.3")?;
    wait_for_status(&world, "b", "staticEndpoints", &json!(["127.0.0.3:30001"]))?;
    world.kube.patch(
        "ProxyGroup",
        "default",
        &json!({"spec": {"wireguardPorts": {"port": 28000, "endPort": 28005}}}),
    )?;
    assert!(wait_for_path("c", "NodePortsExhausted")?.contains("valid range"));
    world.connect("c", 80, "data/db")?;

    world.kube.patch("ProxyGroup", "default", &json!({"spec": {"proxyClass": "typo"}}))?;
    world.wait_for_reason("ProxyGroup", "default", "Ready", "ProxyClassNotFound")?;
    wait_for_path("c", "Assigned")?;
    assert_eq!(world.host("b")?["spec"]["staticEndpoints"], json!(["127.0.0.3:30001"]));
    assert!(world.kube.exists("Service", "tailport/direct-b")?);

    world.kube.apply("ProxyClass", "second", class(30001, 30005))?;
    world.wait_for_reason("ProxyClass", "second", "Ready", "PortsOverlap")?;
    world.kube.patch("ProxyGroup", "default", &json!({"spec": {"proxyClass": "second"}}))?;
    assert!(wait_for_path("b", "PortsOverlap")?.contains("those of first"));
    wait_for_status(&world, "b", "staticEndpoints", &Value::Null)?;
    assert!(!world.kube.exists("Service", "tailport/direct-b")?);
    world.connect("b", 80, "data/db").map(drop)
}
