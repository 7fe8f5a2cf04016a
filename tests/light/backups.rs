//! `tailport backup` and `tailport restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use lab::{Lab, Run, Server, eventually};
use serde_json::{Value, json};

use crate::support::{World, items, options, text};

fn actions(plan: &Value) -> Vec<String> {
    items(&plan["identities"]).map(|entry| format!("{} {}", text(&entry["host"]), text(&entry["action"]))).collect()
}

fn identity_count(world: &World) -> Result<usize> {
    Ok(world.kube.list("Secret", "tailport")?.iter().filter(|secret| secret["type"] == "tailport.dev/identity").count())
}

#[test]
fn a_destroyed_cluster_is_recovered_at_the_same_addresses() -> Result<()> {
    let old = World::light(&[])?;
    let mut devices = old.add_hosts(&["db", "late", "retired"])?;
    old.apply_team_routes("data/routes", json!({"contested.80": "db:7000", "team.80": "db:7000"}))?;
    devices.extend([old.wait_until_serving("contested")?, old.wait_until_serving("team")?]);

    let file = old.sandbox.path("identities.json").display().to_string();
    assert_eq!(items(&old.tailport(&["backup", &file])?.1["hosts"]).count(), 5);
    assert_eq!(fs::metadata(&file)?.permissions().mode() & 0o777, 0o600);
    assert!(old.command("tailport").args(["backup", &file]).run().unwrap_err().to_string().contains("--overwrite"));
    old.destroy_cluster()?;

    let mut new = World(Lab::light(&options(Server::TAILSCALE))?);
    new.0.tailnet.login_server.clone_from(&old.tailnet.login_server);
    new.0.tailnet.credentials.clone_from(&old.tailnet.credentials);
    new.install(&["deviceRetention=0s"])?;
    new.add_service("data/db")?;
    new.add_service("thief/db")?;
    eventually("the ConfigMap exists", || new.patch_routes(json!({"db.80": "data/db:7000"})))?;
    new.apply_team_routes("data/routes", json!({"team.80": "db:7000"}))?;
    new.apply_team_routes("thief/routes", json!({"contested.80": "db:7000"}))?;
    for host in ["contested", "db", "team"] {
        new.wait_for_device(host, "NameTaken")?;
    }

    let whole = fs::read_to_string(&file)?;
    for (damaged, cause) in [
        (whole[..whole.len() / 2].to_owned(), "ends too early"),
        (whole.replacen("\"late\"", "\"lane\"", 1), "checksum"),
        (whole.replacen("\"format\": 2", "\"format\": 3", 1), "later release"),
        ("kind: Secret".to_owned(), "not a backup"),
    ] {
        let damaged = new.sandbox.write("damaged.json", damaged)?;
        let error = new.command("tailport").args(["restore", "--yes", &damaged]).run().unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("exit status: 2"), "{error}");
    }
    let planned = ["contested refused", "db replace", "late create", "retired create", "team replace"];
    let (code, plan) = new.tailport(&["restore", &file])?;
    assert_eq!((code, actions(&plan), &plan["done"]), (1, planned.map(String::from).into(), &json!(false)));
    assert_eq!(identity_count(&new)?, 3, "neither a damaged file nor a plan changes anything");

    // As an editor on Windows saves it.
    let file = new.sandbox.write("saved.json", format!("\u{feff}{}", whole.replace('\n', "\r\n")))?;
    assert_eq!(actions(&new.tailport(&["restore", "--yes", &file])?.1), planned);
    new.kube.delete("ConfigMap", "thief/routes")?;
    eventually("the name is free", || {
        ensure!(!new.kube.exists("TailnetHost", "tailport/contested")?);
        Ok(())
    })?;
    let (code, again) = new.tailport(&["restore", "--yes", &file])?;
    let repeated = ["contested create", "db unchanged", "late unchanged", "retired unchanged", "team unchanged"];
    assert_eq!((code, actions(&again)), (0, repeated.map(String::from).into()));

    new.patch_routes(json!({"late.80": "data/db:7000"}))?;
    new.apply_team_routes("data/routes", json!({"contested.80": "db:7000", "team.80": "db:7000"}))?;
    for device in devices.iter().filter(|device| device.name != "retired") {
        new.wait_for_device(&device.name, "Synced")?;
        old.connect(&device.name, 80, "data/db")?;
        assert_eq!(&old.tailnet.device(&device.name)?, device);
    }
    assert_eq!(old.device_names()?, ["contested", "db", "late", "retired", "team"]);

    let unused = new.tailport(&["status"])?.1["unusedIdentities"].take();
    let found: Vec<_> = items(&unused).map(|identity| [&identity["host"], &identity["deviceID"]]).collect();
    assert_eq!(json!(found), json!([["retired", devices[2].id]]));
    new.command("sh").args(["-c", text(&unused[0]["remove"])]).run()?;
    assert_eq!(new.tailport(&["status"])?.1["unusedIdentities"], json!([]));
    new.check_nothing_leaked()
}

#[test]
fn a_backup_brings_back_tailscale_services_and_the_operators_approvals() -> Result<()> {
    let old = World::with_mock(&["defaultGroup.replicas=1"])?;
    let set_up = |world: &World| {
        world.apply_group("many", json!({"publishAs": "Service", "replicas": 1}))?;
        world.add_service("data/db")?;
        world.annotate("ConfigMap", "tailport/tcp-services", json!({"tailport.dev/proxy-group": "many"}))?;
        world.patch_routes(json!({"db.80": "data/db:7000"}))?;
        let router = json!({"advertiseRoutes": ["10.1.0.0/16", "10.2.0.0/16"]});
        world.kube.apply("Connector", "office", json!({"spec": {"subnetRouter": router}}))?;
        world.wait_for_reason("Connector", "office", "Ready", "Serving")?;
        world.wait_for_host("db", "Serving")
    };
    set_up(&old)?;
    let (service, file) = (old.tailnet.services()?.remove("db"), old.sandbox.path("backup.json").display().to_string());
    eventually("the backup has the approvals", || {
        old.tailport(&["backup", "--overwrite", &file])?;
        ensure!(fs::read_to_string(&file)?.contains("10.2.0.0/16"));
        Ok(())
    })?;
    old.destroy_cluster()?;

    let mut new = World(Lab::light(&options(Server::TAILSCALE))?);
    new.0.tailnet.login_server.clone_from(&old.tailnet.login_server);
    new.install_and_wait(&["defaultGroup.replicas=1"])?;
    assert!(text(&new.tailport(&["restore", "--yes", &file])?.1["clusterID"]).contains("gets the id"));
    set_up(&new)?;
    assert_eq!(old.tailnet.services()?.remove("db"), service);
    // The operator withdraws only an approval that it has made.
    new.kube.patch("Connector", "office", &json!({"spec": {"subnetRouter": {"advertiseRoutes": ["10.1.0.0/16"]}}}))?;
    eventually("the other approval is withdrawn", || {
        ensure!(old.tailnet.approved_routes("office-connector")? == ["10.1.0.0/16"]);
        Ok(())
    })
}
