//! How ConfigMap lines create, change and remove hosts.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{eventually, throughout};
use serde_json::{Value, json};

use crate::support::{World, condition, signal, text};

#[test]
fn a_host_with_two_ports_survives_edits_and_an_operator_restart() -> Result<()> {
    let world = World::light(&[])?;
    world.add_service("data/postgres")?;
    world.add_service("data/exporter")?;
    world.patch_routes(json!({"db.5432": "data/postgres:7000", "db.9187": "data/exporter:main"}))?;
    let device = world.wait_until_serving("db")?;
    let mut held = world.connect("db", 5432, "data/postgres")?;
    let mut removed = world.connect("db", 9187, "data/exporter")?;
    assert_eq!(world.device_names()?, ["db"]);
    assert_eq!(device.tags, ["tag:k8s"]);
    world.wait_until_refused("db", 7000)?;

    let table = world.kubectl(&["get", "tailnethosts"])?;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    let address = device.addresses[0].to_string();
    assert_eq!(row[..7], ["db", "db.tailnet.test", &address, "5432,9187", &world.holder("db")?, "True", "Serving"]);

    world.patch_routes(json!({"db.9187": null, "db.80": "data/postgres:main", "web.80": "data/exporter:7000"}))?;
    removed.expect_end()?;
    world.wait_until_refused("db", 9187)?;
    world.connect("db", 80, "data/postgres")?;
    world.scale_operator(0)?;
    world.try_connect("db", 5432)?.echo()?;
    world.patch_routes(json!({"db.80": "data/exporter:7000"}))?;
    world.scale_operator(1)?;
    world.connect("db", 80, "data/exporter")?;
    held.echo()?;
    assert_eq!(world.wait_until_serving("db")?, device);
    world.check_nothing_leaked()
}

#[test]
fn invalid_entries_are_reported_and_do_not_affect_valid_entries() -> Result<()> {
    let world = World::light(&[])?;
    world.add_service("data/db")?;
    world.apply(
        "Service",
        "data/dns",
        json!({"spec": {"selector": {"a": "b"}, "ports": [{"port": 53, "protocol": "UDP"}]}}),
    )?;
    world.apply(
        "Service",
        "team/alias",
        json!({"spec": {"type": "ExternalName", "externalName": "db.data.svc.cluster.local"}}),
    )?;
    world.patch_routes(json!({
        "OK.1": " data/db:7000\r\n", "ok.2": "db.data:main", "ok.3": "db.data.svc:7000", "ok.4": "db.data.svc.corp.example:7000",
        "ok.5": "", "noport": "data/db:7000", "ok.0": "data/db:7000", "ok.70000": "data/db:7000", "bad_name.80": "data/db:7000",
        "ok.10": "data/db", "ok.11": "data/nope:7000", "ok.12": "data/db:1234", "ok.13": "data/dns:53", "ok.14": "data/db:7000:PROXY",
    }))?;
    world.apply_team_routes("team/routes", json!({"steal.80": "data/db:7000", "alias.80": "alias:7000"}))?;

    for words in [
        [r#""noport""#, "has no port", "<host>.<port>"],
        [r#""ok.0""#, "not a port", "1 to 65535"],
        [r#""ok.70000""#, "not a port", "1 to 65535"],
        [r#""bad_name.80""#, "not a DNS label", "letters, digits and hyphens"],
        [r#""ok.10""#, "has no port", "<service>:<port>"],
        [r#""ok.11""#, "data/nope does not exist", "create it"],
        [r#""ok.12""#, "has no port 1234", "7000 (main)"],
        [r#""ok.13""#, "only for UDP", "add a TCP port"],
        [r#""ok.14""#, "forge", "::PROXY"],
    ] {
        world.wait_for_event("tailport/tcp-services", &words)?;
    }
    assert_eq!(world.events("tailport/tcp-services")?.len(), 9);
    world.wait_for_event("team/routes", &["Warning", r#""steal.80""#, "only at its own", "move the line"])?;
    world.wait_for_event("team/routes", &["Warning", r#""alias.80""#, "ExternalName", "allowExternalBackends"])?;
    for port in 1..=4 {
        world.connect("ok", port, "data/db")?;
    }
    world.wait_until_refused("ok", 11)?;
    world.wait_for_host("ok", "Degraded")?;
    assert_eq!(world.device_names()?, ["ok"]);
    let described = world.kubectl(&["describe", "tailnethost", "ok"])?;
    for fact in ["ConfigMap tailport/tcp-services", "data/db:main", "Service data/nope does not exist"] {
        assert!(described.contains(fact), "{described}");
    }

    world.patch_routes(json!({"ok.1": "data/db;7000"}))?;
    world.wait_for_event("tailport/tcp-services", &[r#""ok.1""#, "last good route stays, to data/db:7000"])?;
    world.wait_for_host("ok", "Degraded")?;
    world.try_connect("ok", 1)?.echo()
}

#[test]
fn a_service_may_come_late_and_change_its_address() -> Result<()> {
    let world = World::light(&["tcp.db.5432=data/late:7000"])?;
    assert!(world.wait_for_host("db", "NoBackend")?.contains("data/late does not exist"));
    world.wait_until_refused("db", 5432)?;
    let first = world.add_service("data/late")?;
    drop(world.connect("db", 5432, "data/late")?);

    world.kube.delete("Service", "data/late")?;
    world.wait_for_host("db", "NoBackend")?;
    let second = world.add_service("data/late")?;
    let _session = world.connect("db", 5432, "data/late")?;
    assert_eq!((first.open(), second.open()), (0, 1));
    Ok(())
}

#[test]
fn removed_hosts_close_at_once_and_are_deleted_after_the_retention() -> Result<()> {
    let world = World::light(&["deviceRetention=6s"])?;
    world.add_service("data/db")?;
    world.apply("ConfigMap", "data/tcp-services", json!({"data": {"impostor.80": "data/db:7000"}}))?;
    world.patch_routes(json!({"a.80": "data/db:7000", "b.80": "data/db:7000", "c.80": "data/db:7000"}))?;
    world.apply_team_routes("data/routes", json!({"d.80": "db:7000"}))?;
    for host in ["a", "b", "c", "d"] {
        world.wait_until_serving(host)?;
    }
    let mut session = world.connect("a", 80, "data/db")?;

    world.patch_routes(json!({"a.80": null}))?;
    session.expect_end()?;
    assert!(world.wait_for_host("a", "Unclaimed")?.contains("deleted at 20"));
    assert_eq!(world.device_names()?, ["a", "b", "c", "d"]);
    world.wait_until_gone("a")?;

    world.kube.delete("ConfigMap", "data/routes")?;
    world.wait_for_host("d", "Unclaimed")?;
    world.kube.delete("TailnetHost", "tailport/d")?;
    world.wait_until_gone("d")?;

    world.scale_operator(0)?;
    world.kube.delete("ConfigMap", "tailport/tcp-services")?;
    world.scale_operator(1)?;
    world.wait_until_gone("b")?;
    world.wait_until_gone("c")?;
    assert_eq!(world.kube.list("TailnetHost", "")?, Vec::<Value>::new());
    Ok(())
}

#[test]
fn a_restarted_pod_or_engine_keeps_the_device() -> Result<()> {
    let world = World::light(&["defaultGroup.replicas=1"])?;
    world.add_service("data/db")?;
    let backend = world.add_service("data/once")?;
    world.patch_routes(json!({"db.80": "data/db:7000", "db.81": "data/once:7000"}))?;
    let device = world.wait_until_serving("db")?;
    let key = world.host("db")?["spec"]["key"].clone();

    world.replace_pod("tailport-default-0")?;
    world.connect("db", 80, "data/db")?;
    // An attempt that timed out can still arrive and be reset, so the backend that counts resets gets only one.
    let _session = world.try_connect("db", 81)?;

    signal(world.engine_of("tailport-default-0")?, "KILL")?;
    eventually("the backend sees a reset, not a clean end", || {
        ensure!(backend.resets() == 1);
        Ok(())
    })?;
    world.connect("db", 80, "data/db")?;
    signal(world.engine_of("tailport-default-0")?, "STOP")?;
    world.connect("db", 80, "data/db")?;
    assert_eq!(world.wait_until_serving("db")?, device);
    assert_eq!(world.host("db")?["spec"]["key"], key);

    world.kubectl(&["scale", "proxygroup", "default", "--replicas=0"])?;
    world.wait_for_host("db", "NoReplica")?;
    world.kubectl(&["scale", "proxygroup", "default", "--replicas=1"])?;
    assert_eq!(world.wait_until_serving("db")?, device);
    assert_eq!(world.host("db")?["spec"]["key"], key);
    Ok(())
}

#[test]
fn a_resync_writes_nothing_and_tampering_is_repaired() -> Result<()> {
    let world = World::with_mock(&["operator.resyncPeriod=1s", "mirror.tcp=mirror", "mirror.create=true"])?;
    let annotations = json!({"tailport.dev/tcp-service-81": "7000", "tailport.dev/typo": "x"});
    world.add_service_with(
        "data/db",
        json!({"metadata": {"annotations": annotations}, "spec": {"ports": [{"port": 7000}]}}),
    )?;
    world.patch_routes(json!({"db.80": "data/db:7000", "bad": "entry"}))?;
    world.wait_until_serving("db")?;
    world.wait_until_serving("cluster")?;
    world.wait_for_reason("Service", "data/db", "tailport.dev/Ready", "Degraded")?;
    // The operator delays this write on purpose, for longer than the quiet time below.
    eventually("the group lists both devices", || {
        let status = world.kube.get("ProxyGroup", "default")?["status"].take();
        ensure!(status["hosts"] == 2 && status["devices"].as_array().map(Vec::len) == Some(2), "{status}");
        Ok(())
    })?;

    let writes = || -> Result<Vec<String>> {
        let calls = world.tailnet.lab_api.journal()?.into_iter().map(|call| call.line);
        Ok(calls.filter(|line| !line.starts_with("GET") && !line.contains("/leases/")).collect())
    };
    let converged = eventually("the last status is written", || {
        let before = writes()?;
        throughout(Duration::from_secs(2), "no write", || {
            ensure!(writes()? == before);
            Ok(())
        })?;
        Ok(before)
    })?;
    throughout(Duration::from_secs(5), "resyncs write nothing", || {
        let new = writes()?.split_off(converged.len());
        ensure!(new.is_empty(), "{new:#?}");
        Ok(())
    })?;

    // A new leader has no state: it requests a token, and posts the current Warning Events again.
    world.scale_operator(0)?;
    world.scale_operator(1)?;
    world.leader()?;
    throughout(Duration::from_secs(5), "a restart writes nothing else", || {
        let new = writes()?.split_off(converged.len());
        ensure!(new.iter().all(|line| line.contains("/events") || line.contains("/oauth/")), "{new:#?}");
        Ok(())
    })?;

    world.kube.patch("TailnetHost", "tailport/db", &json!({"spec": {"routes": null}}))?;
    world.kube.patch("Role", "tailport/tailport-default", &json!({"rules": []}))?;
    world.kube.patch("StatefulSet", "tailport/tailport-default", &json!({"spec": {"replicas": 3}}))?;
    eventually("the StatefulSet is repaired", || {
        ensure!(world.kube.get("StatefulSet", "tailport/tailport-default")?["spec"]["replicas"] == 2);
        Ok(())
    })?;
    world.wait_for_host("db", "Serving")?;
    world.connect("db", 80, "data/db").map(drop)
}

#[test]
fn a_group_enforces_its_limits_and_one_edit_writes_only_one_host() -> Result<()> {
    // Without credentials no devices are created. Creating 500 would take minutes.
    let world = World::with_mock(&["credentials.clientId=", "credentials.clientSecret=", "defaultGroup.replicas=0"])?;
    world.add_service("data/db")?;
    let lines = (0..500).flat_map(|host| (1..=10).map(move |port| (format!("h{host}.{port}"), "data/db:7000")));
    world.patch_routes(lines.collect())?;
    eventually("every host has its status", || {
        let hosts = world.kube.list("TailnetHost", "tailport")?;
        let reported = hosts.iter().filter(|host| condition(host, "Ready")["reason"] == "CredentialsMissing").count();
        ensure!(reported == 500, "only {reported} hosts have it");
        Ok(())
    })?;

    world.patch_routes(json!({"a-new-host.1": "data/db:7000", "h0.11": "data/db:7000"}))?;
    world.wait_for_event("tailport/tcp-services", &["a-new-host.1", "limit of 500 hosts", "another group"])?;
    world.wait_for_event("tailport/tcp-services", &["h0.11", "limit of 5000 routes"])?;
    let before = world.tailnet.lab_api.journal()?.len();
    world.patch_routes(json!({"h7.1": "data/db:main"}))?;
    eventually("the edit arrives", || {
        ensure!(text(&world.host("h7")?["spec"]["routes"][0]["backend"]) == "data/db:main");
        Ok(())
    })?;
    world.wait_for_host("h7", "CredentialsMissing")?;
    let calls = world.tailnet.lab_api.journal()?.split_off(before);
    let writes: Vec<_> =
        calls.iter().filter(|call| call.line.starts_with("PUT") && call.line.contains("/tailnethosts/")).collect();
    assert_eq!(writes.len(), 2, "{writes:#?}");
    Ok(())
}
