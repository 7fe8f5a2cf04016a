//! What hosts tell the control server, and how they move while it is down or hides Tailnet Lock.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{eventually, throughout};
use serde_json::json;

use crate::support::{Session, World, condition};

fn cut_control_server(world: &World) -> Result<()> {
    world.tailnet.lab_api.inject(&json!([{"match": "^[A-Z]+ /(key|ts2021|api/)", "cut": true}]))
}

fn wait_for_max_unavailable(world: &World, pods: u32) -> Result<()> {
    eventually(&format!("the PodDisruptionBudget has maxUnavailable {pods}"), || {
        ensure!(world.kube.get("PodDisruptionBudget", "tailport/tailport-default")?["spec"]["maxUnavailable"] == pods);
        Ok(())
    })
}

fn is_ready(world: &World, pod: &str) -> Result<bool> {
    Ok(condition(&world.kube.get("Pod", &format!("tailport/{pod}"))?, "Ready")["status"] == "True")
}

fn wait_until_saved(world: &World, host: &str, key: &str) -> Result<()> {
    eventually(&format!("the identity has {key}"), || {
        ensure!(world.kube.get("Secret", &format!("tailport/tailport-id-{host}"))?["data"][key].is_string());
        Ok(())
    })
}

#[test]
fn a_new_host_is_advertised_to_clients_only_after_it_has_reached_its_relay() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.replicas=1"])?;
    world.add_hosts(&["db"])?;
    world.connect("db", 80, "data/db")?;
    let advertised_early = world.tailnet.lab_api.advertised_early()?;
    assert!(
        advertised_early.contains(&"laptop".to_owned()),
        "a stock client is advertised early, which shows that the check works"
    );
    assert!(!advertised_early.contains(&"db".to_owned()));
    Ok(())
}

#[test]
fn a_pod_that_cannot_start_hosts_blocks_evictions_and_rollouts() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    let mut session = world.connect("db", 80, "data/db")?;
    world.wait_until_serving("db")?;
    let holder = world.holder("db")?;
    let other_replica = if holder.ends_with('0') { "tailport-default-1" } else { "tailport-default-0" };

    cut_control_server(&world)?;
    world.kube.delete("Pod", &format!("tailport/{other_replica}"))?;
    eventually("the new pod says what it waits for", || {
        let answer = world.http_get(other_replica, "/readyz")?;
        ensure!(answer.ends_with("waiting for the control server") && !is_ready(&world, other_replica)?, "{answer}");
        Ok(())
    })?;
    wait_for_max_unavailable(&world, 0)?;
    throughout(Duration::from_secs(4), "only the pod with the host is Ready", || {
        ensure!(is_ready(&world, &holder)? && !is_ready(&world, other_replica)?);
        session.echo()
    })?;

    world.tailnet.lab_api.clear_faults()?;
    wait_for_max_unavailable(&world, 1)?;
    world.wait_for_rollout()
}

#[test]
fn a_host_moves_on_its_cached_network_map_while_the_control_server_is_down() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.drainSeconds=0"])?;
    world.tailnet.lab_api.set(&json!({"CacheNetworkMaps": true}))?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    let device = world.wait_until_serving("db")?;
    world.connect("db", 80, "data/db")?;
    wait_until_saved(&world, "db", "tailport-network-map")?;

    cut_control_server(&world)?;
    let holder = world.holder("db")?;
    eventually("the holder reports that the control server is unreachable", || {
        let lease = world.kube.get("Lease", &format!("tailport/{holder}"))?;
        ensure!(lease["metadata"]["annotations"]["tailport.dev/control-server-unreachable"] == "true");
        Ok(())
    })?;
    world.kube.delete("Pod", &format!("tailport/{holder}"))?;
    eventually("the host runs on the other replica", || {
        ensure!(world.holder("db")? != holder && world.host("db")?["status"]["proxy"]["login"] == "Running");
        Ok(())
    })?;
    world.connect("db", 80, "data/db")?.echo()?;
    wait_for_max_unavailable(&world, 1)?;

    world.tailnet.lab_api.clear_faults()?;
    assert_eq!(world.wait_until_serving("db")?, device);
    assert_eq!(world.keys_for("db")?.len(), 1);
    Ok(())
}

#[test]
fn under_tailnet_lock_no_host_accepts_an_unsigned_peer_whatever_the_control_server_says() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.drainSeconds=0"])?;
    let lab_api = &world.tailnet.lab_api;
    let stranger = world.tailnet.join("stranger", &[])?;
    lab_api.set(&json!({"TailnetLock": true, "Signed": {"laptop": true, "db": true, "late": true}}))?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.connect("db", 80, "data/db")?;
    let keeps_out_stranger = |host: &str| {
        eventually("the stranger knows the host", || stranger.addresses_of(host))?;
        throughout(Duration::from_secs(7), "the stranger is kept out", || {
            ensure!(stranger.connect(host, 80).and_then(Session::open).is_err(), "it has reached {host}");
            Ok(())
        })
    };

    // A new host cannot get the signing keys.
    world.wait_until_serving("db")?;
    lab_api.set(&json!({"LockUnavailable": true}))?;
    world.patch_routes(json!({"late.80": "data/db:7000"}))?;
    keeps_out_stranger("late")?;
    assert!(world.wait_for_host("late", "ProxyFailed")?.contains("Tailnet Lock"));

    // A host that has moved is told that there is no lock.
    world.patch_routes(json!({"late.80": null}))?;
    lab_api.set(&json!({"LockUnavailable": false, "LockDenied": true}))?;
    world.replace_pod(&world.holder("db")?)?;
    world.connect("db", 80, "data/db")?;
    keeps_out_stranger("db")?;
    wait_until_saved(&world, "db", "tailport-tailnet-lock")
}
