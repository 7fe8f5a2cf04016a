//! Keys, identities and devices.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Device, eventually, throughout};
use serde_json::{Value, json};

use crate::support::{World, signal, text};

#[test]
fn a_key_that_expired_unused_is_replaced_once_a_proxy_can_use_it() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.replicas=0", "defaultGroup.ephemeral=true"])?;
    world.add_service("data/db")?;
    world.tailnet.lab_api.set(&json!({"maxKeySeconds": 1}))?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.wait_for_device("db", "KeyIssued")?;
    world.tailnet.lab_api.set(&json!({"maxKeySeconds": 0}))?;
    throughout(Duration::from_secs(7), "no key is wasted", || {
        ensure!(world.keys_for("db")?.len() == 1);
        Ok(())
    })?;

    world.kubectl(&["scale", "proxygroup", "default", "--replicas=1"])?;
    let device = world.wait_until_serving("db")?;
    let keys = world.keys_for("db")?;
    assert_eq!(keys.len(), 2);
    let expected = json!({"reusable": false, "ephemeral": true, "preauthorized": true, "tags": ["tag:k8s"]});
    assert_eq!(keys[1]["capabilities"]["devices"]["create"], expected);

    // A restart must not log an ephemeral device out.
    world.replace_pod("tailport-default-0")?;
    world.connect("db", 80, "data/db")?;
    assert_eq!(world.wait_until_serving("db")?, device);
    Ok(())
}

#[test]
fn a_host_that_cannot_log_in_is_rate_limited_across_restarts() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.add_service("data/db")?;
    world.apply_group("other", json!({"replicas": 1}))?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"proxy-group.tailport.dev/apart": "other"}))?;
    world.patch_routes(json!({"apart.80": "data/db:7000", "victim.80": "data/db:7000"}))?;
    let (apart, victim) = (world.wait_until_serving("apart")?, world.wait_until_serving("victim")?);

    world.tailnet.lab_api.set(&json!({"refuseHosts": {"looping": true}}))?;
    world.patch_routes(json!({"looping.80": "data/db:7000"}))?;
    let message = world.wait_for_host("looping", "KeyRateLimited")?;
    assert!(message.contains("invalid key") && message.contains("the next key at 20"), "{message}");
    assert_eq!(world.keys_for("looping")?.len(), 3, "a first key, and a burst of two");
    assert!(
        world.wait_for_reason("ProxyGroup", "default", "KeysAvailable", "RateLimited")?.contains("may be issued at 20")
    );
    world.wait_for_event("tailport/looping", &["Warning", "KeyRateLimited"])?;
    let metrics = world.http_get(&world.leader()?, "/metrics")?;
    assert!(metrics.contains(r#"tailport_keys_delayed_total{group="default"} 1"#), "{metrics}");
    assert!(metrics.contains(r#"tailport_keys_issued_total{group="default"} 4"#), "{metrics}");

    world.rekey("victim")?;
    world.wait_for_device("victim", "KeyRateLimited")?;
    assert_eq!(world.tailnet.device("victim")?, victim, "its device is kept while it waits for a key");
    world.crash_leader()?;
    world.rekey("apart")?;
    world.wait_for_new_device(&apart)?;

    world.wait_for_new_device(&victim)?;
    let mut reissues = [&world.keys_for("looping")?[1..], &world.keys_for("victim")?[1..]].concat();
    reissues.sort_by_key(|key| text(&key["id"]).to_owned());
    let times: Vec<jiff::Timestamp> = reissues.iter().map(|key| text(&key["created"]).parse().unwrap()).collect();
    for (past_burst, time) in (1..).zip(&times[2..]) {
        assert!(time.duration_since(times[0]).as_secs() >= 30 * past_burst - 2, "{times:?}");
    }
    world.check_nothing_leaked()
}

#[test]
fn a_host_keeps_its_device_through_removal_moves_and_new_tags() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.add_service("tailport/db")?;
    world.patch_routes(json!({"db.80": "db:7000"}))?;
    let device = world.wait_until_serving("db")?;
    world.sandbox.expect_warnings(&["no route uses the host"])?;
    for _ in 0..50 {
        world.patch_routes(json!({"db.80": null}))?;
        world.wait_for_claimed("db", false)?;
        world.patch_routes(json!({"db.80": "db:7000"}))?;
        world.wait_for_claimed("db", true)?;
    }
    assert_eq!(world.wait_until_serving("db")?, device);
    assert_eq!(world.host("db")?["spec"]["key"]["generation"], 1);
    assert_eq!(world.keys_for("db")?.len(), 1);
    assert_eq!(world.device_names()?, ["db"]);

    world.patch_routes(json!({"db.80": null}))?;
    world.wait_for_host("db", "Unclaimed")?;
    world.apply_team_routes("tailport/team", json!({"db.81": "db:7000"}))?;
    world.connect("db", 81, "tailport/db")?;
    assert_eq!(world.wait_until_serving("db")?, device);

    world.apply_group("other", json!({"replicas": 1, "tags": ["tag:db"]}))?;
    // The old replica's first attempt to release the host fails.
    world
        .tailnet
        .lab_api
        .inject(&json!([{"match": "PUT /kube/tailport-default-./.*/db/status", "status": 500, "times": 1}]))?;
    world.annotate("ConfigMap", "tailport/team", json!({"tailport.dev/proxy-group": "other"}))?;
    eventually("it has moved, with that group's tags", || {
        ensure!(world.holder("db")? == "tailport-other-0" && world.tailnet.device("db")?.tags == ["tag:db"]);
        Ok(())
    })?;
    world.connect("db", 81, "tailport/db")?;
    assert_eq!(world.wait_until_serving("db")?, Device { tags: vec!["tag:db".into()], ..device });
    assert!(world.kube.acting_as("tailport/tailport-default")?.get("Secret", "tailport/tailport-id-db").is_err());
    Ok(())
}

#[test]
fn a_name_in_use_is_reported_and_claimed_when_it_is_free() -> Result<()> {
    let world = World::light(&["reclaimNames=true", "reclaimAfter=2s"])?;
    world.add_service("data/db")?;
    let _online = world.tailnet.join("online", &["tag:k8s"])?;
    for (name, tag) in [("abandoned", "tag:k8s"), ("tenants", "tag:k8s"), ("foreign", "tag:web")] {
        signal(world.tailnet.join(name, &[tag])?.process, "TERM")?;
    }
    let [abandoned, others @ ..] =
        ["abandoned", "online", "tenants", "foreign"].map(|name| world.tailnet.device(name).unwrap());
    world.patch_routes(
        json!({"online.80": "data/db:7000", "abandoned.80": "data/db:7000", "foreign.80": "data/db:7000"}),
    )?;
    world.apply_team_routes("data/routes", json!({"tenants.80": "db:7000"}))?;

    world.wait_for_new_device(&abandoned)?;
    for holder in &others {
        assert!(
            world.wait_for_device(&holder.name, "NameTaken")?.contains(&format!("device {} has the name", holder.id))
        );
        assert_eq!(&world.tailnet.device(&holder.name)?, holder);
    }
    assert!(world.wait_for_host("online", "Serving")?.contains("online-"));

    world.tailnet.delete_device("online")?;
    world.wait_for_new_device(&others[0])?;
    eventually("its status has the new name", || {
        ensure!(world.host("online")?["status"]["proxy"]["dnsName"] == "online.tailnet.test");
        Ok(())
    })
}

#[test]
fn a_device_that_is_not_ours_is_never_touched() -> Result<()> {
    let world = World::on(lab::Server::Mock("headscale-0.29"), &["deviceRetention=0s"])?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    let old = world.wait_until_serving("db")?;

    // After a reset, an unrelated device gets the id, the name and the tags that the host had.
    world.scale_operator(0)?;
    world.tailnet.lab_api.reset()?;
    let _laptop = world.tailnet.join("laptop", &[])?;
    let _stranger = world.tailnet.join("db", &["tag:k8s"])?;
    assert_eq!(world.tailnet.device("db")?, old);
    world.scale_operator(1)?;
    world.wait_for_device("db", "NameTaken")?;

    world.kubectl(&["scale", "proxygroup", "default", "--replicas=0"])?;
    world.wait_for_rollout()?;
    let forged = json!({"login": "Refused", "keyGeneration": 2, "deviceID": old.id, "dnsName": "db.tailnet.test"});
    world.kube.patch("TailnetHost", "tailport/db/status", &json!({"status": {"proxy": forged}}))?;
    world.wait_for_event("tailport/db", &["KeyIssued", "number 3"])?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"tailport.dev/tags": "tag:db"}))?;
    world.patch_routes(json!({"db.80": null}))?;
    eventually("the host is gone", || {
        ensure!(!world.kube.exists("TailnetHost", "tailport/db")?);
        Ok(())
    })?;
    assert_eq!(world.device_names()?, ["db"]);
    assert_eq!(world.tailnet.device("db")?, old);
    Ok(())
}

#[test]
fn a_host_that_waits_for_approval_or_a_signature_says_so_and_gets_one_key() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.add_service("data/db")?;
    world.tailnet.lab_api.set(&json!({"requireApproval": true, "maxKeySeconds": 8}))?;
    world.patch_routes(json!({"unapproved.80": "data/db:7000"}))?;
    world.wait_for_host("unapproved", "NeedsApproval")?;
    let one_key = |host| {
        throughout(Duration::from_secs(14), "it has one key, also when that has expired", || {
            ensure!(world.keys_for(host)?.len() == 1);
            Ok(())
        })
    };
    one_key("unapproved")?;
    let id = world.tailnet.device("unapproved")?.id;
    world.tailnet.post(&format!("/device/{id}/authorized"), &json!({"authorized": true}))?;
    world.connect("unapproved", 80, "data/db")?;

    world.tailnet.lab_api.set(&json!({"requireApproval": false, "tailnetLock": true}))?;
    world.patch_routes(json!({"unsigned.80": "data/db:7000"}))?;
    assert!(world.wait_for_host("unsigned", "NeedsSignature")?.contains("tailscale lock sign nodekey:"));
    one_key("unsigned")
}

#[test]
fn with_flow_logs_a_host_gets_one_key_and_reports_the_helm_value() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"old.80": "data/db:7000"}))?;
    world.wait_until_serving("old")?;
    world.tailnet.lab_api.set(&json!({"flowLogs": true}))?;
    world.patch_routes(json!({"new.80": "data/db:7000"}))?;
    for host in ["old", "new"] {
        assert!(world.wait_for_host(host, "ProxyFailed")?.contains("the Helm value proxy.uploadLogs"));
    }
    let devices = world.tailnet.devices()?;

    // Turn flow logs off instead of setting that Helm value, which would make the devices dial Tailscale's log server.
    world.tailnet.lab_api.set(&json!({"flowLogs": false}))?;
    // kubectl can wait for ever for the deletion of a pod that has come back under its name.
    for pod in ["tailport-default-0", "tailport-default-1"] {
        world.replace_pod(pod)?;
    }
    for host in ["old", "new"] {
        world.connect(host, 80, "data/db")?;
        assert_eq!(world.keys_for(host)?.len(), 1);
    }
    assert_eq!(world.tailnet.devices()?, devices);
    Ok(())
}

#[test]
fn a_host_that_is_used_again_loses_its_mark_for_removal() -> Result<()> {
    let world = World::light(&["deviceRetention=10m"])?;
    world.add_hosts(&["db"])?;
    let lines = world.kube.get("ConfigMap", "tailport/tcp-services")?["data"].take();
    world.patch_routes(Value::Null)?;
    world.wait_for_claimed("db", false)?;
    world.annotate("TailnetHost", "tailport/db", json!({"tailport.dev/remove": "true"}))?;
    world.patch_routes(lines)?;
    world.wait_for_claimed("db", true)?;
    assert!(world.host("db")?["metadata"]["annotations"]["tailport.dev/remove"].is_null());
    Ok(())
}
