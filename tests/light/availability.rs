//! Failover, drains and outages. Short Lease durations keep these tests fast.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{eventually, throughout};
use serde_json::{Value, json};

use crate::support::{World, condition, signal, text};

const SHORT_LEASE: &str = "proxy.leaseDuration=5s";
const HOSTS: [&str; 4] = ["a", "b", "c", "d"];

/// Adds the hosts, and checks that both replicas have some.
fn spread_hosts(world: World) -> Result<World> {
    world.add_service("data/db")?;
    world.patch_routes(HOSTS.iter().map(|host| (format!("{host}.80"), "data/db:7000")).collect())?;
    for host in HOSTS {
        world.wait_until_serving(host)?;
        world.connect(host, 80, "data/db")?;
    }
    ensure!(!hosts_on(&world, 0)?.is_empty() && !hosts_on(&world, 1)?.is_empty());
    Ok(world)
}

fn pod(ordinal: usize) -> String {
    format!("tailport-default-{ordinal}")
}

fn hosts_on(world: &World, ordinal: usize) -> Result<Vec<&'static str>> {
    let holders = holders(world)?;
    Ok(HOSTS
        .into_iter()
        .zip(holders)
        .filter(|(_, holder)| holder["replica"] == pod(ordinal))
        .map(|(host, _)| host)
        .collect())
}

fn holders(world: &World) -> Result<Vec<Value>> {
    HOSTS.iter().map(|host| Ok(world.host(host)?["status"]["proxy"]["holder"].clone())).collect()
}

fn wait_until_all_on(world: &World, ordinal: usize) -> Result<()> {
    eventually(&format!("replica {ordinal} has all hosts"), || {
        ensure!(hosts_on(world, ordinal)? == HOSTS, "{:?}", holders(world)?);
        Ok(())
    })?;
    HOSTS.iter().try_for_each(|host| world.connect(host, 80, "data/db").map(drop))
}

/// Waits until a replica has read the current Leases.
fn wait_for_lease_reads(world: &World, ordinal: usize) -> Result<()> {
    let since = world.tailnet.lab_api.journal()?.len();
    let lists = format!("GET /kube/{}/apis/coordination", pod(ordinal));
    eventually("the replica has read the Leases", || {
        ensure!(
            world.tailnet.lab_api.journal()?[since..].iter().filter(|call| call.line.starts_with(&lists)).count() >= 2
        );
        Ok(())
    })
}

/// The control server counts the clients that are connected with one identity.
fn check_no_identity_ran_twice(world: &World) -> Result<()> {
    assert_eq!(world.tailnet.lab_api.ran_twice()?, Vec::<String>::new());
    Ok(())
}

#[test]
fn the_hosts_of_a_frozen_or_killed_replica_move_with_no_operator() -> Result<()> {
    let world = spread_hosts(World::with_mock(&[SHORT_LEASE])?)?;
    let devices = world.tailnet.devices()?;
    world.scale_operator(0)?;
    let pods = world.pods()?;

    signal(pods.process(&pod(0))?, "STOP")?;
    wait_until_all_on(&world, 1)?;
    signal(pods.process(&pod(0))?, "CONT")?;
    eventually("the thawed replica has joined again", || {
        ensure!(
            world.http_get(&pod(0), "/readyz")?.ends_with("ok")
                && world.sandbox.logs(&format!("pod-{}", pod(0)))?.contains("giving up all hosts")
        );
        Ok(())
    })?;
    assert_eq!(hosts_on(&world, 1)?, HOSTS);

    pods.set_restarts(false);
    signal(pods.process(&pod(1))?, "KILL")?;
    wait_until_all_on(&world, 0)?;
    assert_eq!(world.tailnet.devices()?, devices);
    check_no_identity_ran_twice(&world)
}

#[test]
fn outages_of_the_api_server_and_the_control_server_drop_nothing() -> Result<()> {
    let world = spread_hosts(World::with_mock(&[])?)?;
    let before = holders(&world)?;
    let mut sessions = HOSTS.iter().map(|host| world.try_connect(host, 80)).collect::<Result<Vec<_>>>()?;
    let mut serving = || {
        for (host, session) in HOSTS.iter().zip(&mut sessions) {
            session.echo().context("a held connection")?;
            world.try_connect(host, 80)?.echo().context("a new connection")?;
        }
        Ok(())
    };

    // Both outages overlap. In sequence they would take four minutes, and prove less.
    let api_server = world.sandbox.process("kube-apiserver")?;
    signal(api_server, "STOP")?;
    world.tailnet.lab_api.inject(&json!([{"match": "^[A-Z]+ /(key|ts2021|api/)", "cut": true}]))?;
    throughout(Duration::from_mins(2), "the hosts serve", &mut serving)?;
    signal(api_server, "CONT")?;
    throughout(Duration::from_secs(12), "the hosts serve with only the control server down", &mut serving)?;
    world.tailnet.lab_api.clear_faults()?;
    world.patch_routes(json!({"e.80": "data/db:7000"}))?;
    world.wait_for_host("e", "Serving")?;
    serving()?;
    assert_eq!(holders(&world)?, before);
    Ok(())
}

#[test]
fn a_replica_without_the_api_server_serves_only_while_the_other_replica_answers() -> Result<()> {
    let world = spread_hosts(World::with_mock(&[SHORT_LEASE])?)?;
    let before = holders(&world)?;
    let mut session = world.try_connect(hosts_on(&world, 0)?[0], 80)?;
    // Every group's proxies can read the holder's id, so that alone must get no promise.
    let lease = world.kube.get("Lease", &format!("tailport/{}", pod(0)))?;
    let (id, mut stranger) =
        (text(&lease["spec"]["holderIdentity"]), TcpStream::connect(world.pods()?.http_address(&pod(1))?)?);
    write!(stranger, "POST /promise HTTP/1.0\r\nContent-Length: {}\r\n\r\n{id}", id.len())?;
    assert!(std::io::read_to_string(stranger)?.contains(" 409 "));

    let no_api = json!({"match": format!("/kube/{}/", pod(0)), "cut": true});
    world.tailnet.lab_api.inject(&json!([no_api]))?;
    throughout(Duration::from_secs(12), "its hosts stay while the other replica answers", || {
        ensure!(holders(&world)? == before);
        session.echo()
    })?;

    world.pods()?.set_reachable(&pod(1), false)?;
    session.expect_end()?;
    wait_until_all_on(&world, 1)?;
    world.tailnet.lab_api.clear_faults()?;
    world.wait_for_rollout()?;
    assert_eq!(hosts_on(&world, 1)?, HOSTS);
    check_no_identity_ran_twice(&world)
}

#[test]
fn a_drain_hands_over_idle_hosts_first_and_they_come_back() -> Result<()> {
    let world = spread_hosts(World::with_mock(&["defaultGroup.drainSeconds=15", "proxy.rebalanceAfter=3s"])?)?;
    let original = [hosts_on(&world, 0)?, hosts_on(&world, 1)?];
    let leaving = usize::from(original[1].len() > original[0].len());
    let (busy, idle) = (original[leaving][0], original[leaving][1]);
    let mut session = world.try_connect(busy, 80)?;
    let staying = world.kube.get("Pod", &format!("tailport/{}", pod(1 - leaving)))?;

    world.kube.delete("Pod", &format!("tailport/{}", pod(leaving)))?;
    eventually("the idle host has moved", || {
        ensure!(world.holder(idle)? == pod(1 - leaving));
        Ok(())
    })?;
    assert!(world.http_get(&pod(leaving), "/readyz")?.ends_with("draining"));
    session.echo()?;
    world.try_connect(busy, 80)?.echo()?;
    session.expect_end()?;
    world.connect(busy, 80, "data/db")?;
    eventually("the hosts have spread out again", || {
        ensure!([hosts_on(&world, 0)?, hosts_on(&world, 1)?] == original);
        Ok(())
    })?;

    for replicas in ["--replicas=3", "--replicas=2"] {
        world.kubectl(&["scale", "proxygroup", "default", replicas])?;
        world.wait_for_rollout()?;
    }
    let stayed = world.kube.get("Pod", &format!("tailport/{}", pod(1 - leaving)))?;
    assert_eq!(stayed["metadata"]["uid"], staying["metadata"]["uid"]);
    assert_eq!(world.kube.get("PodDisruptionBudget", "tailport/tailport-default")?["spec"]["maxUnavailable"], 1);
    assert_eq!(text(&stayed["spec"]["topologySpreadConstraints"][0]["topologyKey"]), "kubernetes.io/hostname");
    assert_eq!(condition(&stayed, "Ready")["status"], "True");
    check_no_identity_ran_twice(&world)
}

#[test]
fn a_replica_without_the_api_server_stops_serving_if_the_other_lease_has_no_holder() -> Result<()> {
    let world = spread_hosts(World::with_mock(&[SHORT_LEASE, "proxy.rebalanceAfter=1s"])?)?;
    world.pods()?.set_restarts(false);
    signal(world.pods()?.process(&pod(1))?, "TERM")?;
    wait_until_all_on(&world, 0)?;

    // While the control server is down, a host that moved back to its preferred replica could not start there.
    world.tailnet.lab_api.inject(&json!([{"match": "^[A-Z]+ /(key|ts2021)", "cut": true}]))?;
    world.pods()?.set_restarts(true);
    throughout(Duration::from_secs(8), "no host moves back", || {
        ensure!(hosts_on(&world, 0)? == HOSTS);
        Ok(())
    })?;
    world.pods()?.set_restarts(false);
    signal(world.pods()?.process(&pod(1))?, "TERM")?;
    eventually("the other replica's Lease has no holder", || {
        ensure!(world.kube.get("Lease", &format!("tailport/{}", pod(1)))?["spec"]["holderIdentity"].is_null());
        Ok(())
    })?;
    wait_for_lease_reads(&world, 0)?;

    world.tailnet.lab_api.inject(&json!([{"match": format!("/kube/{}/", pod(0)), "cut": true}]))?;
    world.pods()?.set_restarts(true);
    wait_until_all_on(&world, 1)?;
    check_no_identity_ran_twice(&world)
}

#[test]
fn replicas_without_the_api_server_never_share_an_identity_with_a_new_pod() -> Result<()> {
    let world = spread_hosts(World::with_mock(&[SHORT_LEASE])?)?;
    let (lab_api, before) = (&world.tailnet.lab_api, holders(&world)?);
    let scale = |replicas: usize| world.kube.patch("ProxyGroup", "default", &json!({"spec": {"replicas": replicas}}));

    // Two replicas lose the API server but still reach each other. Neither learns about a third replica.
    lab_api.inject(&json!([{"match": "/kube/tailport-default-[01]/", "cut": true}]))?;
    scale(3)?;
    eventually("the new pod runs", || world.http_get(&pod(2), "/healthz"))?;
    throughout(Duration::from_secs(12), "the hosts serve where they are", || {
        ensure!(holders(&world)? == before);
        world.try_connect(HOSTS[0], 80)?.echo()
    })?;

    // One of them gets the API server back, so the third joins. The other still runs its hosts, on promises.
    lab_api.inject(&json!([{"match": format!("/kube/{}/", pod(1)), "cut": true}]))?;
    eventually("the new pod has joined", || {
        ensure!(world.kube.get("Lease", &format!("tailport/{}", pod(2)))?["spec"]["holderIdentity"].is_string());
        Ok(())
    })?;
    throughout(Duration::from_secs(3), "no identity runs twice", || check_no_identity_ran_twice(&world))?;
    lab_api.clear_faults()?;
    world.wait_for_rollout()?;

    // A group's only replica has no other replica to confirm that it may keep serving.
    scale(1)?;
    world.wait_for_rollout()?;
    wait_until_all_on(&world, 0)?;
    eventually("the surplus Leases are gone", || {
        ensure!(world.kube.list("Lease", "tailport")?.len() == 2);
        Ok(())
    })?;
    wait_for_lease_reads(&world, 0)?;
    lab_api.inject(&json!([{"match": format!("/kube/{}/", pod(0)), "cut": true}]))?;
    scale(2)?;
    wait_until_all_on(&world, 1)?;
    check_no_identity_ran_twice(&world)
}

#[test]
fn a_flooded_or_stalled_host_does_not_block_other_hosts() -> Result<()> {
    let world = World::light(&["defaultGroup.replicas=1", "proxy.maxConnectionsPerHost=3", "proxy.maxConnections=5"])?;
    world.add_service("data/db")?;
    world.apply("Service", "data/dead", json!({"spec": {"ports": [{"port": 7000}]}}))?;
    world
        .patch_routes(json!({"flooded.80": "data/db:7000", "calm.80": "data/db:7000", "calm.81": "data/dead:7000"}))?;
    let mut flood = (0..3).map(|_| world.connect("flooded", 80, "data/db")).collect::<Result<Vec<_>>>()?;
    assert!(world.try_connect("flooded", 80).is_err());

    // This client writes and never reads, until every buffer in both directions is full.
    let stalled = flood[0].stream.get_mut();
    stalled.set_write_timeout(Some(Duration::from_secs(2)))?;
    while stalled.write_all(&vec![0; 1 << 16]).is_ok() {}

    let mut first = world.connect("calm", 80, "data/db")?;
    assert!(world.try_connect("calm", 81).is_err());
    let _second = world.connect("calm", 80, "data/db")?;
    assert!(world.try_connect("calm", 80).is_err(), "the pod is full");
    first.echo()?;
    flood[1].echo()?;
    flood.pop();
    world.connect("flooded", 80, "data/db").map(drop)
}
