//! Accidents on the control server and in the cluster. A host must keep its device through all of them.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Server, Tailnet, eventually, throughout};
use serde_json::json;

use crate::support::World;
use crate::support::web::path;

const REKEY_IF_MISSING: [&str; 4] = ["annotate", "tailnethosts", "--all", "tailport.dev/rekey=if-missing"];

#[test]
fn a_faulty_list_or_an_expired_login_keeps_the_device() -> Result<()> {
    let world = World::with_mock(&["deviceRetention=0s"])?;
    let devices = world.add_hosts(&["expired", "keyless", "unlisted"])?;
    let lab_api = &world.tailnet.lab_api;
    lab_api.set(&json!({"unlisted": {"unlisted": true}, "listedWithoutKey": {"keyless": true}}))?;
    lab_api.inject(&json!([{"match": "GET /api/v2/device/", "status": 500, "message": "try later"}]))?;
    world.list_devices_again()?;
    for host in ["keyless", "unlisted"] {
        assert!(world.wait_for_device(host, "DeviceUnconfirmed")?.contains("500 try later"));
        world.connect(host, 80, "data/db")?;
    }

    lab_api.clear_faults()?;
    world.tailnet.post(&format!("/device/{}/expire", devices[0].id), &json!({}))?;
    world.wait_for_event("tailport/expired", &["KeyIssued", "number 2"])?;
    for host in ["keyless", "unlisted"] {
        world.wait_for_device(host, "Synced")?;
        assert_eq!(world.keys_for(host)?.len(), 1);
    }
    lab_api.set(&json!({"unlisted": {"unlisted": false}}))?;
    world.check_devices_kept(&devices)?;

    // A removed host's device is deleted even if the device list is faulty.
    world.patch_routes(json!({"keyless.80": null}))?;
    world.wait_until_gone("keyless")?;
    let log = world.sandbox.logs("pod-")?;
    for step in [format!("deleting device {}", devices[1].id), "deleting Secret tailport-id-keyless".to_owned()] {
        assert!(log.lines().any(|line| line.contains(&step) && line.contains("retention ended")), "{step}: {log}");
    }
    Ok(())
}

#[test]
fn devices_that_vanish_together_wait_for_the_user() -> Result<()> {
    let world = World::light(&[])?;
    let devices = world.add_hosts(&["a", "b", "c", "stays"])?;
    let (vanished, stays) = devices.split_at(3);
    let identity = world.identity("a")?;
    world.scale_operator(0)?;
    vanished.iter().try_for_each(|device| world.tailnet.delete_device(&device.name))?;
    world.scale_operator(1)?;
    for device in vanished {
        assert!(world.wait_for_host(&device.name, "DevicesVanished")?.contains("tailport.dev/rekey=if-missing"));
    }
    assert!(world.wait_for_reason("ProxyGroup", "default", "Ready", "DevicesVanished")?.contains("3 devices"));
    assert_eq!(world.identity("a")?["data"]["_machinekey"], identity["data"]["_machinekey"]);
    assert_eq!(world.device_names()?, ["stays"]);

    world.kubectl(&REKEY_IF_MISSING)?;
    vanished.iter().try_for_each(|device| world.wait_for_new_device(device).map(drop))?;
    world.wait_for_reason("ProxyGroup", "default", "Ready", "Available")?;
    world.check_devices_kept(stays)?;
    assert!(!world.host("stays")?["metadata"].to_string().contains("if-missing"), "the request is used once");

    // A single deleted device is replaced without waiting for the user.
    world.tailnet.delete_device("stays")?;
    world.wait_for_new_device(&stays[0])?;
    world.check_nothing_leaked()
}

#[test]
fn another_tailnet_is_refused_until_the_user_moves_there() -> Result<()> {
    let mut world = World::with_mock(&[])?;
    let devices = world.add_hosts(&["db"])?;
    let identity = world.identity("db")?;
    let other = Tailnet::start(&Server::TAILSCALE, false)?;
    let original = std::mem::replace(&mut world.0.tailnet.login_server, other.login_server.clone());

    world.install(&[""; 0])?;
    world.patch_routes(json!({"new.80": "data/db:7000"}))?;
    world.wait_for_host("new", "CredentialsInvalid")?;
    assert!(world.wait_for_reason("ProxyGroup", "default", "Ready", "CredentialsInvalid")?.contains("another tailnet"));
    assert_eq!(other.lab_api.keys()?.len(), 0);

    world.0.tailnet.login_server = original;
    world.install(&[""; 0])?;
    world.check_devices_kept(&devices)?;
    world.wait_until_serving("new")?;
    assert_eq!(world.identity("db")?["data"]["_machinekey"], identity["data"]["_machinekey"]);

    world.0.tailnet.login_server.clone_from(&other.login_server);
    world.install(&[""; 0])?;
    world.wait_for_reason("ProxyGroup", "default", "Ready", "CredentialsInvalid")?;
    world.kubectl(&REKEY_IF_MISSING)?;
    for host in ["db", "new"] {
        eventually("the host is on the other tailnet", || other.device(host))?;
        world.wait_for_host(host, "Serving")?;
    }
    assert_eq!(world.tailnet.device("db")?, devices[0], "the old device is left for the user to delete");
    Ok(())
}

#[test]
fn a_group_that_is_replaced_keeps_its_devices() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.add_hosts(&["db", "web"])?;
    world.apply_group("out", json!({"type": "egress", "replicas": 1}))?;
    world.wait_until_serving("out-0")?;
    let devices = world.tailnet.devices()?;
    let _busy = [world.connect("db", 80, "data/db")?, world.connect("web", 80, "data/db")?];

    for name in ["default", "out"] {
        let old = world.kube.get("ProxyGroup", name)?;
        let manifest = json!({"apiVersion": old["apiVersion"], "kind": "ProxyGroup", "metadata": {"name": name}, "spec": old["spec"]});
        let manifest = world.sandbox.write("group.json", manifest.to_string())?;
        world.kubectl(&["replace", "--force", "--timeout=60s", "-f", &manifest])?;
        world.wait_for_reason("ProxyGroup", name, "Ready", "Available")?;
    }
    for host in ["db", "web", "out-0"] {
        world.wait_until_serving(host)?;
    }
    world.connect("db", 80, "data/db")?;
    assert_eq!(world.tailnet.devices()?, devices);
    assert_eq!(world.tailnet.lab_api.ran_twice()?, Vec::<String>::new());
    Ok(())
}

#[test]
fn a_host_moves_to_a_team_with_its_device() -> Result<()> {
    let world = World::light(&["deviceRetention=0s"])?;
    let devices = world.add_hosts(&["db"])?;
    world.add_service("thief/db")?;
    world.apply_team_routes("thief/routes", json!({"db.80": "db:7000"}))?;
    world.annotate("ConfigMap", "thief/routes", json!({"owner.tailport.dev/db": "thief"}))?;
    let handover = json!({"metadata": {"annotations": {"owner.tailport.dev/DB": " Data"}}, "data": {"db.80": null}});
    world.kube.patch("ConfigMap", "tailport/tcp-services", &handover)?;
    assert!(world.wait_for_host("db", "Unclaimed")?.contains("namespace data"));
    world.wait_for_event("thief/routes", &["owner.tailport.dev/db", "main ConfigMap"])?;

    world.apply_team_routes("data/routes", json!({"db.80": "db:7000"}))?;
    world.check_devices_kept(&devices)?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"owner.tailport.dev/DB": null}))?;
    world.apply_team_routes("data/routes", json!({"db.80": "db:7000", "db.81": "db:7000"}))?;
    world.connect("db", 81, "data/db")?;
    assert_eq!(world.identity("db")?["metadata"]["annotations"]["tailport.dev/owner"], "data");
    world.check_devices_kept(&devices)
}

#[test]
fn a_refused_or_restored_route_does_not_delete_its_host() -> Result<()> {
    let world = World::with_mock(&["deviceRetention=8s"])?;
    world.add_service("data/db")?;
    world.apply_team_routes("data/routes", json!({"db.80": "db:7000"}))?;
    let devices = [world.wait_until_serving("db")?];
    let outlasts_the_retention = || {
        throughout(Duration::from_secs(10), "the device stays", || {
            ensure!(world.tailnet.device("db")? == devices[0]);
            Ok(())
        })
    };

    // The line is still there, but refused.
    let allow = |selector| world.kube.patch("ProxyGroup", "default", &json!({"spec": {"allowedNamespaces": selector}}));
    allow(json!({"matchLabels": {"typo": "yes"}}))?;
    assert!(world.wait_for_host("db", "Unclaimed")?.contains("ConfigMap data/routes"));
    outlasts_the_retention()?;
    allow(json!({"matchLabels": null}))?;
    world.check_devices_kept(&devices)?;

    // The line comes back while the operator is down, and the operator is slow to read it.
    world.apply_team_routes("data/routes", json!({}))?;
    world.wait_for_claimed("db", false)?;
    world.tailnet.lab_api.inject(&json!([{"match": "GET /kube/.*/configmaps\\?", "hold": true}]))?;
    world.crash_leader()?;
    world.apply_team_routes("data/routes", json!({"db.80": "db:7000"}))?;
    outlasts_the_retention()?;
    world.tailnet.lab_api.clear_faults()?;
    world.check_devices_kept(&devices)
}

#[test]
fn a_deleted_main_config_map_comes_back_but_not_before_a_replacement_could() -> Result<()> {
    let world = World::light(&[])?;
    world.add_hosts(&["db"])?;
    world.kubectl(&["delete", "configmap", "tcp-services", "udp-services"])?;
    world.crash_leader()?;
    throughout(Duration::from_secs(10), "nothing is in a replacement's way", || {
        ensure!(!world.kube.exists("ConfigMap", "tailport/tcp-services")?);
        Ok(())
    })?;
    world.kubectl(&["create", "configmap", "tcp-services", "--from-literal=db.80=data/db:7000"])?;
    eventually("the other one is back", || world.kube.get("ConfigMap", "tailport/udp-services"))?;
    world.connect("db", 80, "data/db").map(drop)
}

#[test]
fn time_without_an_operator_is_no_retention() -> Result<()> {
    let world = World::light(&["deviceRetention=20s", "defaultGroup.replicas=1"])?;
    let devices = world.add_hosts(&["db"])?;
    world.patch_routes(json!({"db.80": null}))?;
    let deadline = world.wait_for_host("db", "Unclaimed")?;
    world.scale_operator(0)?;
    throughout(Duration::from_secs(22), "no operator runs", || world.host("db").map(drop))?;
    world.scale_operator(1)?;
    eventually("the deletion is later", || {
        ensure!(world.wait_for_host("db", "Unclaimed")? != deadline);
        Ok(())
    })?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.check_devices_kept(&devices)
}

#[test]
fn an_ingress_keeps_its_device_and_addresses_without_its_class_or_group_and_under_its_old_manifest() -> Result<()> {
    let world = World::light(&["deviceRetention=0s", "defaultGroup.replicas=1"])?;
    world.add_web("a/web", 8000)?;
    let group = json!({"replicas": 1, "allowedNamespaces": {}});
    world.apply_group("own", group.clone())?;
    let add_class = || world.kube.apply("IngressClass", "own", json!({"spec": {"controller": "tailport.dev/ingress"}}));
    add_class()?;
    let apply = |class: &str| {
        let metadata = json!({"annotations": {"tailport.dev/hostname": "web", "tailport.dev/proxy-group": "own"}});
        let spec = json!({"ingressClassName": class, "defaultBackend": path("/", "web")["backend"]});
        world.apply("Ingress", "a/web", json!({"metadata": metadata, "spec": spec}))
    };
    apply("own")?;
    let device = world.wait_until_serving("web")?;
    let wait_for_error = |error: Option<&str>| {
        eventually(&format!("the status has the address, and the error {error:?}"), || {
            let entry = world.kube.get("Ingress", "a/web")?["status"]["loadBalancer"]["ingress"][1].clone();
            let expected = error.map(|reason| format!("tailport.dev/{reason}"));
            ensure!(
                entry["ip"] == json!(device.addresses[0]) && entry["ports"][0]["error"] == json!(expected),
                "{entry}"
            );
            Ok(())
        })
    };
    let is_kept = |reason| {
        ensure!(world.wait_for_host("web", "Unclaimed")?.contains("keeps its device"));
        wait_for_error(Some(reason))
    };
    wait_for_error(None)?;

    world.kubectl(&["scale", "proxygroup", "own", "--replicas=0"])?;
    wait_for_error(Some("NoReplica"))?;
    world.kubectl(&["delete", "proxygroup", "own", "--timeout=60s"])?;
    is_kept("GroupNotFound")?;
    world.apply_group("own", group)?;
    wait_for_error(None)?;
    world.kube.delete("IngressClass", "own")?;
    is_kept("ClassNotFound")?;
    add_class()?;
    wait_for_error(None)?;
    apply("tailscale")?;
    is_kept("NotConverted")?;
    apply("own")?;
    assert_eq!(world.wait_until_serving("web")?, device);

    world.kube.delete("Ingress", "a/web")?;
    world.wait_until_gone("web")
}
