//! Identity Secrets that are deleted, damaged, overwritten or leaked.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{eventually, throughout};
use serde_json::{Value, json};

use crate::support::World;

fn secret(host: &str) -> String {
    format!("tailport/tailport-id-{host}")
}

fn wait_for_machine_key(world: &World, host: &str, identity: &Value) -> Result<()> {
    eventually(&format!("the Secret of {host} has its machine key"), || {
        ensure!(world.identity(host)?["data"]["_machinekey"] == identity["data"]["_machinekey"]);
        Ok(())
    })
}

#[test]
fn a_running_device_survives_a_deleted_or_damaged_secret() -> Result<()> {
    let world = World::light(&["deviceRetention=0s", "defaultGroup.replicas=1"])?;
    let hosts = ["corrupted", "deleted", "half", "recreated"];
    let devices = world.add_hosts(&hosts)?;
    let identities = hosts.iter().map(|host| world.identity(host)).collect::<Result<Vec<_>>>()?;
    let mut session = world.connect("deleted", 80, "data/db")?;

    world.kube.patch("Secret", &secret("corrupted"), &json!({"stringData": {"_machinekey": "garbage"}}))?;
    world.kube.patch("Secret", &secret("half"), &json!({"stringData": {"_profiles": "{"}}))?;
    world.kube.delete("Secret", &secret("deleted"))?;
    world.kube.delete("Secret", &secret("recreated"))?;
    assert!(world.wait_for_device("recreated", "IdentityMissing")?.contains("tailport-id-recreated"));
    world.kube.apply("Secret", &secret("recreated"), identities[3].clone())?;
    for (host, identity) in hosts.iter().zip(&identities) {
        wait_for_machine_key(&world, host, identity)?;
    }
    world.check_devices_kept(&devices)?;
    session.echo()?;
    drop(session);

    world.replace_pod("tailport-default-0")?;
    world.check_devices_kept(&devices)?;
    for host in hosts {
        assert_eq!(world.host(host)?["spec"]["key"]["generation"], 1);
    }
    assert_eq!(world.kubectl(&["get", "secrets", "-l=tailport.dev/identity", "-o=name"])?.lines().count(), 4);
    world.check_nothing_leaked()
}

#[test]
fn a_lost_identity_is_replaced_after_its_retention_and_a_leaked_one_on_request() -> Result<()> {
    let world = World::light(&["deviceRetention=45s", "defaultGroup.replicas=1"])?;
    let devices = world.add_hosts(&["half", "leaked", "lost"])?;
    let scale = |replicas: &str| {
        world.kubectl(&["scale", "proxygroup", "default", "--replicas", replicas])?;
        world.wait_for_rollout()
    };
    scale("0")?;
    world.kube.delete("Secret", &secret("lost"))?;
    world.kube.patch("Secret", &secret("half"), &json!({"stringData": {"_profiles": "{"}}))?;
    scale("1")?;
    let message = world.wait_for_host("lost", "IdentityMissing")?;
    assert!(message.contains("tailport restore") && message.contains("tailport.dev/rekey=true"), "{message}");
    throughout(Duration::from_secs(5), "the device waits for its identity", || {
        ensure!(world.tailnet.device("lost")? == devices[2]);
        Ok(())
    })?;

    let leaked = world.identity("leaked")?;
    world.rekey("leaked")?;
    let new = world.wait_for_new_device(&devices[1])?;
    let current = world.identity("leaked")?;
    assert_ne!(current["data"]["_machinekey"], leaked["data"]["_machinekey"]);

    // A sync tool restores the old Secret, whose device has been deleted.
    world.kube.patch("Secret", &secret("leaked"), &leaked)?;
    world.wait_for_event("tailport/leaked", &["IdentityRejected", &devices[1].id])?;
    wait_for_machine_key(&world, "leaked", &current)?;

    world.wait_for_new_device(&devices[2])?;
    world.check_devices_kept(&[devices[0].clone(), new])?;
    assert_eq!(world.device_names()?, ["half", "leaked", "lost"]);
    world.check_nothing_leaked()
}

#[test]
fn an_identity_that_is_restored_after_its_route_gets_its_device_back() -> Result<()> {
    let world = World::light(&[])?;
    let devices = world.add_hosts(&["db"])?;
    let identity = world.identity("db")?;
    world.uninstall()?;
    world.kube.delete("Secret", &secret("db"))?;
    world.install(&[""; 0])?;
    world.wait_for_device("db", "NameTaken")?;

    world.kube.patch("Secret", &secret("db"), &identity)?;
    world.check_devices_kept(&devices)?;
    assert_eq!(world.device_names()?, ["db"]);
    Ok(())
}

#[test]
fn an_identity_that_cannot_be_saved_is_reported_until_it_is() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.replicas=1"])?;
    let writes = "^PUT /kube/tailport-default-0/.*/secrets/tailport-id-db";
    world.tailnet.lab_api.inject(&json!([{"match": writes, "status": 403}]))?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    assert!(world.wait_for_device("db", "IdentityNotSaved")?.contains("tailport-id-db"));
    world.wait_for_host("db", "IdentityNotSaved")?;
    world.tailnet.lab_api.clear_faults()?;
    world.wait_for_device("db", "Synced")?;
    world.connect("db", 80, "data/db")?.echo()
}
