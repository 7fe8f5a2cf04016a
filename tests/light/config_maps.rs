//! From a ConfigMap line to a host, and back.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{eventually, throughout};
use serde_json::{Value, json};

use crate::support::{World, condition, signal, text};

#[test]
fn a_host_with_two_ports_outlasts_edits_and_an_operator_restart() -> Result<()> {
    let world = World::light(&[])?;
    world.service("data/postgres")?;
    world.service("data/exporter")?;
    world.route(json!({"db.5432": "data/postgres:7000", "db.9187": "data/exporter:main"}))?;
    let device = world.settled("db")?;
    let mut held = world.connect("db", 5432, "data/postgres")?;
    let mut removed = world.connect("db", 9187, "data/exporter")?;
    assert_eq!(world.device_names()?, ["db"]);
    assert_eq!(device.tags, ["tag:k8s"]);
    world.refused("db", 7000)?;

    let table = world.kubectl(&["get", "tailnethosts"])?;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    let address = device.addresses[0].to_string();
    assert_eq!(row[..7], ["db", "db.tailnet.test", &address, "5432,9187", &world.holder("db")?, "True", "Serving"]);

    world.route(json!({"db.9187": null, "db.80": "data/postgres:main", "web.80": "data/exporter:7000"}))?;
    removed.expect_end()?;
    world.refused("db", 9187)?;
    world.connect("db", 80, "data/postgres")?;
    world.scale_operator(0)?;
    world.try_connect("db", 5432)?.echo()?;
    world.route(json!({"db.80": "data/exporter:7000"}))?;
    world.scale_operator(1)?;
    world.connect("db", 80, "data/exporter")?;
    held.echo()?;
    assert_eq!(world.settled("db")?, device);
    world.check_nothing_leaked()
}

#[test]
fn bad_entries_fail_alone_and_say_why() -> Result<()> {
    let world = World::light(&[])?;
    world.service("data/db")?;
    world.put("Service", "data/dns", json!({"spec": {"ports": [{"port": 53, "protocol": "UDP"}]}}))?;
    world.put(
        "Service",
        "team/alias",
        json!({"spec": {"type": "ExternalName", "externalName": "db.data.svc.cluster.local"}}),
    )?;
    world.route(json!({
        "OK.1": " data/db:7000\r\n", "ok.2": "db.data:main", "ok.3": "db.data.svc:7000", "ok.4": "db.data.svc.corp.example:7000",
        "ok.5": "", "noport": "data/db:7000", "ok.0": "data/db:7000", "ok.70000": "data/db:7000", "bad_name.80": "data/db:7000",
        "ok.10": "data/db", "ok.11": "data/nope:7000", "ok.12": "data/db:1234", "ok.13": "data/dns:53", "ok.14": "data/db:7000:PROXY",
    }))?;
    world.team("team/routes", json!({"steal.80": "data/db:7000", "alias.80": "alias:7000"}))?;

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
        world.event("tailport/tcp-services", &words)?;
    }
    assert_eq!(world.events("tailport/tcp-services")?.len(), 9);
    world.event("team/routes", &["Warning", r#""steal.80""#, "only at its own", "move the line"])?;
    world.event("team/routes", &["Warning", r#""alias.80""#, "ExternalName", "allowExternalBackends"])?;
    for port in 1..=4 {
        world.connect("ok", port, "data/db")?;
    }
    world.refused("ok", 11)?;
    world.host_is("ok", "Degraded")?;
    assert_eq!(world.device_names()?, ["ok"]);
    let described = world.kubectl(&["describe", "tailnethost", "ok"])?;
    for fact in ["ConfigMap tailport/tcp-services", "data/db:main", "Service data/nope does not exist"] {
        assert!(described.contains(fact), "{described}");
    }

    world.route(json!({"ok.1": "data/db;7000"}))?;
    world.event("tailport/tcp-services", &[r#""ok.1""#, "last good route stays, to data/db:7000"])?;
    world.host_is("ok", "Degraded")?;
    world.try_connect("ok", 1)?.echo()
}

#[test]
fn a_service_may_come_late_and_change_its_address() -> Result<()> {
    let world = World::light(&["tcp.db.5432=data/late:7000"])?;
    assert!(world.host_is("db", "NoBackend")?.contains("data/late does not exist"));
    world.refused("db", 5432)?;
    let first = world.service("data/late")?;
    drop(world.connect("db", 5432, "data/late")?);

    world.kube.delete("Service", "data/late")?;
    world.host_is("db", "NoBackend")?;
    let second = world.service("data/late")?;
    let _session = world.connect("db", 5432, "data/late")?;
    assert_eq!((first.open(), second.open()), (0, 1));
    Ok(())
}

#[test]
fn removed_hosts_close_at_once_and_go_after_the_retention() -> Result<()> {
    let world = World::light(&["deviceRetention=6s"])?;
    world.service("data/db")?;
    world.put("ConfigMap", "data/tcp-services", json!({"data": {"impostor.80": "data/db:7000"}}))?;
    world.route(json!({"a.80": "data/db:7000", "b.80": "data/db:7000", "c.80": "data/db:7000"}))?;
    world.team("data/routes", json!({"d.80": "db:7000"}))?;
    for host in ["a", "b", "c", "d"] {
        world.settled(host)?;
    }
    let mut session = world.connect("a", 80, "data/db")?;

    world.route(json!({"a.80": null}))?;
    session.expect_end()?;
    assert!(world.host_is("a", "Unclaimed")?.contains("go at 20"));
    assert_eq!(world.device_names()?, ["a", "b", "c", "d"]);
    world.gone("a")?;

    world.kube.delete("ConfigMap", "data/routes")?;
    world.host_is("d", "Unclaimed")?;
    world.kube.delete("TailnetHost", "tailport/d")?;
    world.gone("d")?;

    world.scale_operator(0)?;
    world.kube.delete("ConfigMap", "tailport/tcp-services")?;
    world.scale_operator(1)?;
    world.gone("b")?;
    world.gone("c")?;
    assert_eq!(world.kube.list("TailnetHost", "")?, Vec::<Value>::new());
    Ok(())
}

#[test]
fn a_restarted_pod_or_engine_keeps_the_device() -> Result<()> {
    let world = World::light(&["defaultGroup.replicas=1"])?;
    let backend = world.service("data/db")?;
    world.route(json!({"db.80": "data/db:7000"}))?;
    let device = world.settled("db")?;
    let key = world.host("db")?["spec"]["key"].clone();

    world.replace_pod("tailport-default-0")?;
    let _session = world.connect("db", 80, "data/db")?;

    signal(world.engine_of("tailport-default-0")?, "KILL")?;
    eventually("the backend sees a reset, not a clean end", || {
        ensure!(backend.broken() == 1);
        Ok(())
    })?;
    world.connect("db", 80, "data/db")?;
    signal(world.engine_of("tailport-default-0")?, "STOP")?;
    world.connect("db", 80, "data/db")?;
    assert_eq!(world.settled("db")?, device);
    assert_eq!(world.host("db")?["spec"]["key"], key);

    world.kubectl(&["scale", "proxygroup", "default", "--replicas=0"])?;
    world.host_is("db", "NoReplica")?;
    world.kubectl(&["scale", "proxygroup", "default", "--replicas=1"])?;
    assert_eq!(world.settled("db")?, device);
    assert_eq!(world.host("db")?["spec"]["key"], key);
    Ok(())
}

#[test]
fn a_resync_writes_nothing_and_tampering_is_repaired() -> Result<()> {
    let world = World::steered(&["operator.resyncPeriod=1s", "mirror.tcp=mirror", "mirror.create=true"])?;
    let annotations = json!({"tailport.dev/tcp-service-81": "7000", "tailport.dev/typo": "x"});
    world.service_with(
        "data/db",
        json!({"metadata": {"annotations": annotations}, "spec": {"ports": [{"port": 7000}]}}),
    )?;
    world.route(json!({"db.80": "data/db:7000", "bad": "entry"}))?;
    world.settled("db")?;
    world.settled("cluster")?;
    world.reason("Service", "data/db", "tailport.dev/Ready", "Degraded")?;

    let writes = || -> Result<Vec<String>> {
        let calls = world.tailnet.steering.journal()?.into_iter().map(|call| call.line);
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

    // A new leader has no memory: it asks for a token, and posts the standing Warnings once more.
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
    world.host_is("db", "Serving")?;
    world.connect("db", 80, "data/db").map(drop)
}

#[test]
fn a_group_stops_at_its_limits_and_one_edit_costs_one_host() -> Result<()> {
    // With no credentials no device is made, which 500 of would take this machine minutes.
    let world = World::steered(&["credentials.clientId=", "credentials.clientSecret=", "defaultGroup.replicas=0"])?;
    world.service("data/db")?;
    let lines = (0..500).flat_map(|host| (1..=10).map(move |port| (format!("h{host}.{port}"), "data/db:7000")));
    world.route(lines.collect())?;
    eventually("every host has its status", || {
        let hosts = world.kube.list("TailnetHost", "tailport")?;
        let reported = hosts.iter().filter(|host| condition(host, "Ready")["reason"] == "CredentialsMissing").count();
        ensure!(reported == 500, "{reported} have");
        Ok(())
    })?;

    world.route(json!({"a-new-host.1": "data/db:7000", "h0.11": "data/db:7000"}))?;
    world.event("tailport/tcp-services", &["a-new-host.1", "limit of 500 hosts", "another group"])?;
    world.event("tailport/tcp-services", &["h0.11", "limit of 5000 routes"])?;
    let before = world.tailnet.steering.journal()?.len();
    world.route(json!({"h7.1": "data/db:main"}))?;
    eventually("the edit arrives", || {
        ensure!(text(&world.host("h7")?["spec"]["routes"][0]["backend"]) == "data/db:main");
        Ok(())
    })?;
    world.host_is("h7", "CredentialsMissing")?;
    let calls = world.tailnet.steering.journal()?.split_off(before);
    let writes: Vec<_> =
        calls.iter().filter(|call| call.line.starts_with("PUT") && call.line.contains("/tailnethosts/")).collect();
    assert_eq!(writes.len(), 2, "{writes:#?}");
    Ok(())
}
