//! What hosts tell the control server, and how they move while it is down or hides Tailnet Lock.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{eventually, throughout};
use serde_json::json;

use crate::support::{Session, World, condition};

fn cut_control_server(world: &World) -> Result<()> {
    world.tailnet.steering.inject(&json!([{"match": "^[A-Z]+ /(key|ts2021|api/)", "cut": true}]))
}

fn allowed_unavailable(world: &World, pods: u32) -> Result<()> {
    eventually(&format!("the disruption budget lets {pods} pods go"), || {
        ensure!(world.kube.get("PodDisruptionBudget", "tailport/tailport-default")?["spec"]["maxUnavailable"] == pods);
        Ok(())
    })
}

fn is_ready(world: &World, pod: &str) -> Result<bool> {
    Ok(condition(&world.kube.get("Pod", &format!("tailport/{pod}"))?, "Ready")["status"] == "True")
}

fn is_saved(world: &World, host: &str, key: &str) -> Result<()> {
    eventually(&format!("the identity has {key}"), || {
        ensure!(world.kube.get("Secret", &format!("tailport/tailport-id-{host}"))?["data"][key].is_string());
        Ok(())
    })
}

#[test]
fn a_new_host_is_offered_to_clients_only_once_their_first_handshake_can_reach_it() -> Result<()> {
    let world = World::steered(&["defaultGroup.replicas=1"])?;
    world.hosts(&["db"])?;
    world.connect("db", 80, "data/db")?;
    let premature = world.tailnet.steering.premature()?;
    assert!(premature.contains(&"laptop".to_owned()), "a stock client is, so the check can fail");
    assert!(!premature.contains(&"db".to_owned()));
    Ok(())
}

#[test]
fn a_pod_that_cannot_start_hosts_holds_back_evictions_and_rollouts() -> Result<()> {
    let world = World::steered(&[])?;
    world.service("data/db")?;
    world.route(json!({"db.80": "data/db:7000"}))?;
    let mut session = world.connect("db", 80, "data/db")?;
    world.settled("db")?;
    let holder = world.holder("db")?;
    let sibling = if holder.ends_with('0') { "tailport-default-1" } else { "tailport-default-0" };

    cut_control_server(&world)?;
    world.kube.delete("Pod", &format!("tailport/{sibling}"))?;
    eventually("the new pod says what it waits for", || {
        let answer = world.http_get(sibling, "/readyz")?;
        ensure!(answer.ends_with("waiting for the control server") && !is_ready(&world, sibling)?, "{answer}");
        Ok(())
    })?;
    allowed_unavailable(&world, 0)?;
    throughout(Duration::from_secs(4), "only the pod with the host is Ready", || {
        ensure!(is_ready(&world, &holder)? && !is_ready(&world, sibling)?);
        session.echo()
    })?;

    world.tailnet.steering.heal()?;
    allowed_unavailable(&world, 1)?;
    world.wait_for_rollout()
}

#[test]
fn a_host_moves_on_its_cached_network_map_while_the_control_server_is_down() -> Result<()> {
    let world = World::steered(&["defaultGroup.drainSeconds=0"])?;
    world.tailnet.steering.set(&json!({"CacheNetworkMaps": true}))?;
    world.service("data/db")?;
    world.route(json!({"db.80": "data/db:7000"}))?;
    let device = world.settled("db")?;
    world.connect("db", 80, "data/db")?;
    is_saved(&world, "db", "tailport-network-map")?;

    cut_control_server(&world)?;
    let holder = world.holder("db")?;
    eventually("the holder has noticed", || {
        let lease = world.kube.get("Lease", &format!("tailport/{holder}"))?;
        ensure!(lease["metadata"]["annotations"]["tailport.dev/control-server-unreachable"] == "true");
        Ok(())
    })?;
    world.kube.delete("Pod", &format!("tailport/{holder}"))?;
    eventually("the host runs on the sibling", || {
        ensure!(world.holder("db")? != holder && world.host("db")?["status"]["proxy"]["login"] == "Running");
        Ok(())
    })?;
    world.connect("db", 80, "data/db")?.echo()?;
    allowed_unavailable(&world, 1)?;

    world.tailnet.steering.heal()?;
    assert_eq!(world.settled("db")?, device);
    assert_eq!(world.keys_for("db")?.len(), 1);
    Ok(())
}

#[test]
fn under_tailnet_lock_no_host_takes_an_unsigned_peer_whatever_the_control_server_says() -> Result<()> {
    let world = World::steered(&["defaultGroup.drainSeconds=0"])?;
    let steering = &world.tailnet.steering;
    let stranger = world.tailnet.join("stranger", &[])?;
    steering.set(&json!({"TailnetLock": true, "Signed": {"laptop": true, "db": true, "late": true}}))?;
    world.service("data/db")?;
    world.route(json!({"db.80": "data/db:7000"}))?;
    world.connect("db", 80, "data/db")?;
    let keeps_out_stranger = |host: &str| {
        eventually("the stranger knows the host", || stranger.addresses_of(host))?;
        throughout(Duration::from_secs(7), "the stranger is kept out", || {
            ensure!(stranger.connect(host, 80).and_then(Session::open).is_err(), "it has reached {host}");
            Ok(())
        })
    };

    // A new host cannot get the signing keys.
    world.settled("db")?;
    steering.set(&json!({"LockUnavailable": true}))?;
    world.route(json!({"late.80": "data/db:7000"}))?;
    keeps_out_stranger("late")?;
    assert!(world.host_is("late", "ProxyFailed")?.contains("Tailnet Lock"));

    // A host that has moved is told that there is no lock.
    world.route(json!({"late.80": null}))?;
    steering.set(&json!({"LockUnavailable": false, "LockDenied": true}))?;
    world.replace_pod(&world.holder("db")?)?;
    world.connect("db", 80, "data/db")?;
    keeps_out_stranger("db")?;
    is_saved(&world, "db", "tailport-tailnet-lock")
}
