use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use lab::{Run, eventually};
use serde_json::{Value, json};

use super::add_gateway;
use crate::support::web::{path, rule};
use crate::support::{World, items, signal, text};

/// A second external-dns keeps the zone, and listens only here.
const ZONE: &str = "http://127.0.0.1:8888";

fn records(world: &World) -> Result<BTreeSet<String>> {
    let all: Value = serde_json::from_str(&world.command("curl").args(["-sf", &format!("{ZONE}/records")]).run()?)?;
    let all = items(&all).filter(|record| record["recordType"] != "TXT");
    let targets = all.flat_map(|record| items(&record["targets"]).map(move |target| (record, target)));
    Ok(targets.map(|(record, target)| format!("{} {}", text(&record["dnsName"]), text(target))).collect())
}

#[test]
#[ignore = "cargo lab neighbours"]
fn records_are_right_and_stay_through_a_rollout_a_failover_and_a_bad_edit() -> Result<()> {
    let world = World::light(&[])?;
    world.install_gateway_api()?;
    world.add_web("a/web", 8000)?;
    let spec = json!({"rules": [rule(Some("shop.example.com"), &[path("/", "web")])]});
    world.apply_ingress("a/shop", &json!({"hostname": "shop"}), spec)?;
    add_gateway(
        &world,
        &json!({}),
        &json!({"name": "http", "protocol": "HTTP", "port": 80, "hostname": "gate.example.com"}),
    )?;
    let annotations = json!({"external-dns.kubernetes.io/hostname": "db.example.com"});
    let spec = json!({"type": "LoadBalancer", "loadBalancerClass": "tailport.dev/tailnet", "ports": [{"port": 7000}]});
    world.add_service_with("a/db", json!({"metadata": {"annotations": annotations}, "spec": spec}))?;
    let mut expected = BTreeSet::new();
    for (host, name) in [("shop", "shop"), ("a-gate", "gate"), ("a-db", "db")] {
        let addresses = world.wait_until_serving(host)?.addresses;
        expected.extend(addresses.iter().map(|address| format!("{name}.example.com {address}")));
    }

    let address = world.outside_address();
    let [first, second] = [7979, 7980].map(|port| format!("--metrics-address={address}:{port}"));
    let zone =
        ["--provider=inmemory", "--inmemory-zone=example.com", "--webhook-server", "--source=empty", "--policy=sync"];
    world.start_neighbour("external-dns", &[&zone[..], &[&first]].concat())?;
    eventually("the zone answers", || records(&world))?;
    let sources = ["--source=ingress", "--source=service", "--source=gateway-httproute", "--txt-owner-id=lab"];
    let sync = ["--policy=sync", "--interval=1s", "--events", "--min-event-sync-interval=100ms"];
    let provider = ["--provider=webhook", &format!("--webhook-provider-url={ZONE}"), &second];
    world.start_neighbour("external-dns", &[&sources[..], &sync, &provider].concat())?;
    let wait_for = |expected: &BTreeSet<String>| {
        eventually("the records are right", || {
            ensure!(records(&world)? == *expected, "{:#?} is not {expected:#?}", records(&world)?);
            Ok(())
        })
    };
    wait_for(&expected)?;
    let deletions = || Ok::<_, anyhow::Error>(world.sandbox.logs("external-dns")?.matches("DELETE").count());

    world.install(&["proxy.keepalive=1m"])?;
    world.wait_for_host("shop", "Serving")?;
    world.pods()?.set_restarts(false);
    let holder = world.holder("shop")?;
    signal(world.pods()?.process(&holder)?, "KILL")?;
    eventually("the host has moved", || {
        ensure!(world.holder("shop")? != holder);
        world.wait_for_host("shop", "Serving")
    })?;
    world.kube.patch(
        "ProxyGroup",
        "default",
        &json!({"spec": {"allowedNamespaces": {"matchLabels": {"typo": "yes"}}}}),
    )?;
    world.wait_for_host("shop", "Unclaimed")?;
    world.wait_for_reason("Service", "a/db", "tailport.dev/Ready", "NotAllowed")?;
    assert_eq!(deletions()?, 0);

    world.kube.delete("Service", "a/db")?;
    expected.retain(|record| !record.starts_with("db."));
    wait_for(&expected)?;
    assert!(deletions()? > 0, "a deletion would not have shown");
    Ok(())
}
