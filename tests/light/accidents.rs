//! Accidents on the control server and in the cluster. None may cost a host its device.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Server, Tailnet, eventually, throughout};
use serde_json::json;

use crate::support::World;

const REKEY_IF_MISSING: [&str; 4] = ["annotate", "tailnethosts", "--all", "tailport.dev/rekey=if-missing"];

#[test]
fn a_faulty_list_or_an_expired_login_keeps_the_device() -> Result<()> {
    let world = World::steered(&["deviceRetention=0s"])?;
    let devices = world.hosts(&["expired", "keyless", "unlisted"])?;
    let steering = &world.tailnet.steering;
    steering.set(&json!({"unlisted": {"unlisted": true}, "listedWithoutKey": {"keyless": true}}))?;
    steering.inject(&json!([{"match": "GET /api/v2/device/", "status": 500, "message": "try later"}]))?;
    world.list_devices_again()?;
    for host in ["keyless", "unlisted"] {
        assert!(world.device_is(host, "DeviceUnconfirmed")?.contains("500 try later"));
        world.connect(host, 80, "data/db")?;
    }

    steering.heal()?;
    world.tailnet.post(&format!("/device/{}/expire", devices[0].id), &json!({}))?;
    world.event("tailport/expired", &["KeyIssued", "number 2"])?;
    for host in ["keyless", "unlisted"] {
        world.device_is(host, "Synced")?;
        assert_eq!(world.keys_for(host)?.len(), 1);
    }
    steering.set(&json!({"unlisted": {"unlisted": false}}))?;
    world.kept(&devices)?;

    // Nor does a faulty list leave a removed host's device behind.
    world.route(json!({"keyless.80": null}))?;
    world.gone("keyless")?;
    let log = world.sandbox.logs("pod-")?;
    for step in [format!("deleting device {}", devices[1].id), "deleting Secret tailport-id-keyless".to_owned()] {
        assert!(log.lines().any(|line| line.contains(&step) && line.contains("retention ended")), "{step}: {log}");
    }
    Ok(())
}

#[test]
fn devices_that_vanish_together_wait_for_the_user() -> Result<()> {
    let world = World::light(&[])?;
    let devices = world.hosts(&["a", "b", "c", "stays"])?;
    let (vanished, stays) = devices.split_at(3);
    let identity = world.identity("a")?;
    world.scale_operator(0)?;
    vanished.iter().try_for_each(|device| world.tailnet.delete_device(&device.name))?;
    world.scale_operator(1)?;
    for device in vanished {
        assert!(world.host_is(&device.name, "DevicesVanished")?.contains("tailport.dev/rekey=if-missing"));
    }
    assert!(world.reason("ProxyGroup", "default", "Ready", "DevicesVanished")?.contains("3 devices"));
    assert_eq!(world.identity("a")?["data"]["_machinekey"], identity["data"]["_machinekey"]);
    assert_eq!(world.device_names()?, ["stays"]);

    world.kubectl(&REKEY_IF_MISSING)?;
    vanished.iter().try_for_each(|device| world.replaced(device).map(drop))?;
    world.reason("ProxyGroup", "default", "Ready", "Available")?;
    world.kept(stays)?;
    assert!(!world.host("stays")?["metadata"].to_string().contains("if-missing"), "the request is used once");

    // One device is no accident.
    world.tailnet.delete_device("stays")?;
    world.replaced(&stays[0])?;
    world.check_nothing_leaked()
}

#[test]
fn another_tailnet_is_refused_until_the_user_moves_there() -> Result<()> {
    let mut world = World::steered(&[])?;
    let devices = world.hosts(&["db"])?;
    let identity = world.identity("db")?;
    let other = Tailnet::start(&Server::TAILSCALE, false)?;
    let home = std::mem::replace(&mut world.0.tailnet.login_server, other.login_server.clone());

    world.install(&[""; 0])?;
    world.route(json!({"new.80": "data/db:7000"}))?;
    world.host_is("new", "CredentialsInvalid")?;
    assert!(world.reason("ProxyGroup", "default", "Ready", "CredentialsInvalid")?.contains("another tailnet"));
    assert_eq!(other.steering.keys()?.len(), 0);

    world.0.tailnet.login_server = home;
    world.install(&[""; 0])?;
    world.kept(&devices)?;
    world.settled("new")?;
    assert_eq!(world.identity("db")?["data"]["_machinekey"], identity["data"]["_machinekey"]);

    world.0.tailnet.login_server.clone_from(&other.login_server);
    world.install(&[""; 0])?;
    world.reason("ProxyGroup", "default", "Ready", "CredentialsInvalid")?;
    world.kubectl(&REKEY_IF_MISSING)?;
    for host in ["db", "new"] {
        eventually("the host is on the other tailnet", || other.device(host))?;
        world.host_is(host, "Serving")?;
    }
    assert_eq!(world.tailnet.device("db")?, devices[0], "the old device is the user's to delete");
    Ok(())
}

#[test]
fn a_group_that_is_replaced_keeps_its_devices() -> Result<()> {
    let world = World::steered(&[])?;
    world.hosts(&["db", "web"])?;
    world.group("out", json!({"type": "egress", "replicas": 1}))?;
    world.settled("out-0")?;
    let devices = world.tailnet.devices()?;
    let _busy = [world.connect("db", 80, "data/db")?, world.connect("web", 80, "data/db")?];

    for name in ["default", "out"] {
        let old = world.kube.get("ProxyGroup", name)?;
        let manifest = json!({"apiVersion": old["apiVersion"], "kind": "ProxyGroup", "metadata": {"name": name}, "spec": old["spec"]});
        let manifest = world.sandbox.write("group.json", manifest.to_string())?;
        world.kubectl(&["replace", "--force", "--timeout=60s", "-f", &manifest])?;
        world.reason("ProxyGroup", name, "Ready", "Available")?;
    }
    for host in ["db", "web", "out-0"] {
        world.settled(host)?;
    }
    world.connect("db", 80, "data/db")?;
    assert_eq!(world.tailnet.devices()?, devices);
    assert_eq!(world.tailnet.steering.doubled()?, Vec::<String>::new());
    Ok(())
}

#[test]
fn a_host_moves_to_a_team_with_its_device() -> Result<()> {
    let world = World::light(&["deviceRetention=0s"])?;
    let devices = world.hosts(&["db"])?;
    world.service("thief/db")?;
    world.team("thief/routes", json!({"db.80": "db:7000"}))?;
    world.annotate("ConfigMap", "thief/routes", json!({"owner.tailport.dev/db": "thief"}))?;
    let handover = json!({"metadata": {"annotations": {"owner.tailport.dev/DB": " Data"}}, "data": {"db.80": null}});
    world.kube.patch("ConfigMap", "tailport/tcp-services", &handover)?;
    assert!(world.host_is("db", "Unclaimed")?.contains("namespace data"));
    world.event("thief/routes", &["owner.tailport.dev/db", "main ConfigMap"])?;

    world.team("data/routes", json!({"db.80": "db:7000"}))?;
    world.kept(&devices)?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"owner.tailport.dev/DB": null}))?;
    world.team("data/routes", json!({"db.80": "db:7000", "db.81": "db:7000"}))?;
    world.connect("db", 81, "data/db")?;
    assert_eq!(world.identity("db")?["metadata"]["annotations"]["tailport.dev/owner"], "data");
    world.kept(&devices)
}

#[test]
fn only_a_removal_that_still_holds_ends_a_host() -> Result<()> {
    let world = World::steered(&["deviceRetention=8s"])?;
    world.service("data/db")?;
    world.team("data/routes", json!({"db.80": "db:7000"}))?;
    let devices = [world.settled("db")?];
    let outlasts_the_retention = || {
        throughout(Duration::from_secs(10), "the device stays", || {
            ensure!(world.tailnet.device("db")? == devices[0]);
            Ok(())
        })
    };

    // The line is still there, but refused.
    let allow = |selector| world.kube.patch("ProxyGroup", "default", &json!({"spec": {"allowedNamespaces": selector}}));
    allow(json!({"matchLabels": {"typo": "yes"}}))?;
    assert!(world.host_is("db", "Unclaimed")?.contains("ConfigMap data/routes"));
    outlasts_the_retention()?;
    allow(json!({"matchLabels": null}))?;
    world.kept(&devices)?;

    // The line comes back while the operator is down, and the operator is slow to read it.
    world.team("data/routes", json!({}))?;
    world.claimed("db", false)?;
    world.tailnet.steering.inject(&json!([{"match": "GET /kube/.*/configmaps\\?", "hold": true}]))?;
    world.crash_leader()?;
    world.team("data/routes", json!({"db.80": "db:7000"}))?;
    outlasts_the_retention()?;
    world.tailnet.steering.heal()?;
    world.kept(&devices)
}
