//! A whole switch from the real official operator, by the manual's page. It removes that operator, so it has its own lab.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use lab::{Acme, Device, Lab, Layout, Run, Server, eventually, tools};
use serde_json::json;

use crate::support::web::Reply;
use crate::support::{Backend, Session, World, items, options, text};

const MANIFESTS: &str = include_str!("../samples/switching.yaml");
const HOSTS: [&str; 5] = ["data-balanced", "data-laptop", "db", "office-connector", "wiki"];

/// Returns the certificate that the Ingress has.
fn everything_answers(world: &World, acme: &Acme) -> Result<String> {
    for host in ["db", "data-balanced"] {
        world.connect(host, 7000, "hello")?;
    }
    let routed = SocketAddr::from(([10, 200, 0, 1], 7800));
    eventually("the subnet answers", || Session::open(world.laptop.connect_to(routed)?))?;
    let curl = |format: &str| {
        let mut curl = world.command("curl");
        curl.args([
            "--silent",
            "--show-error",
            "--max-time",
            "20",
            "--cacert",
            &acme.root,
            "https://wiki.tailnet.test",
        ]);
        curl.args(
            (!format.is_empty()).then_some(["--output", "/dev/null", "--write-out", format]).into_iter().flatten(),
        );
        curl
    };
    eventually("the Ingress answers", || Reply::of(&mut curl(""))?.seen())?;
    curl("%{certs}").run()
}

fn pod_reaches(world: &World, address: &str, port: u16, greeting: &str) -> Result<()> {
    let script = format!("sleep 1 | nc -w 3 {address} {port}");
    let reply = world.command("kubectl").args(["-n", "data", "exec", "caller", "--", "sh", "-c", &script]).run()?;
    ensure!(reply.starts_with(greeting), "{address} said {reply:?}");
    Ok(())
}

fn devices(world: &World) -> Result<Vec<Device>> {
    HOSTS.iter().map(|host| world.tailnet.device(host)).collect()
}

/// `db` is moved after two other Services, and cannot serve while an admin has taken its approval away.
fn adopting_all_stops_at_a_host_that_does_not_serve(world: &World) -> Result<()> {
    let authorized = format!("/device/{}/authorized", world.tailnet.device("db")?.id);
    world.tailnet.post(&authorized, &json!({"authorized": false}))?;
    eventually("adopt gives up on the host", || {
        let output = world.command("tailport").args(["adopt", "--all", "--yes", "--timeout=5s"]).output()?;
        let error = String::from_utf8(output.stderr)?;
        ensure!(error.contains("data/plain: timed out after 5s while waiting until the host serves"), "{error}");
        assert!(!output.status.success() && error.contains("--undo"), "{error}");
        Ok(())
    })?;
    assert_eq!(world.kube.get("Ingress", "data/wiki")?["spec"]["ingressClassName"], "tailscale");
    assert!(!world.kube.exists("Connector", "office")?);
    world.connect("data-balanced", 7000, "hello")?;
    world.tailnet.post(&authorized, &json!({"authorized": true})).map(drop)
}

fn follow_the_manual(world: &World) -> Result<()> {
    let page = fs::read_to_string(tools::repository().join("docs/migration.md"))?;
    let section = page.split("\n## ").find(|section| section.starts_with("From the official operator")).unwrap();
    for script in section.split("```").filter_map(|block| block.strip_prefix("sh\n")) {
        // The page says to repeat a step that fails.
        eventually(script, || world.command("sh").current_dir(world.sandbox.path("")).args(["-ec", script]).run())?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn after_the_manuals_steps_everything_answers_without_the_official_operator() -> Result<()> {
    let world = World(Lab::full(&options(Server::TAILSCALE), Layout::default())?);
    let acme = world.start_acme()?;
    world.tailnet.lab_api.set(&json!({"certificates": true}))?;
    world.install(&[&acme.helm_values()[..], &["defaultGroup.allowExternalBackends=true".to_owned()]].concat())?;
    world.install_official(Some(&acme))?;

    let laptop = world.tailnet.device("laptop")?.addresses[0];
    world.add_network("10.200.0.0/16")?;
    Backend::start("office", (world.outside_address(), 7800))?;
    Backend::start("laptop", (laptop, 7200))?;
    world.add_web("data/page", 8001)?;
    world.run_pod("data/greeter", "greeter", "exec nc -ll -p 7000 -e sh -c 'echo hello; cat'")?;
    world.run_pod("data/caller", "caller", "exec sleep 3600")?;
    let file = world.sandbox.write("manifests/all.yaml", MANIFESTS.replace("LAPTOP", &laptop.to_string()))?;
    world.command("kubectl").args(["apply", "--filename", &file]).run()?;
    eventually("an admin approves one route", || world.tailnet.approve_routes("office-connector", &["10.200.0.0/16"]))?;
    world.laptop.tailscale().args(["set", "--accept-routes"]).run()?;
    eventually("the egress proxy has a device", || world.tailnet.device("data-laptop"))?;
    let (certificate, before) = (everything_answers(&world, &acme)?, devices(&world)?);
    assert!(certificate.contains("BEGIN CERTIFICATE"));
    let balanced = before[0].addresses[0].to_string();
    eventually("pods reach the load balancer's address", || pod_reaches(&world, &balanced, 7000, "hello"))?;

    eventually("the egress Service stops all moves", || {
        let (code, plan) = world.tailport(&["adopt", "--all"])?;
        ensure!(code == 1 && plan.to_string().contains("there is no ProxyGroup of type egress"), "{plan:#}");
        Ok(())
    })?;
    world.apply_group("egress", json!({"type": "egress", "allowedNamespaces": {}}))?;
    let plan = eventually("every proxy has recorded its device", || {
        let (code, plan) = world.tailport(&["adopt", "--all"])?;
        ensure!(code == 0 && items(&plan["plans"]).count() == HOSTS.len(), "{plan:#}");
        Ok(plan)
    })?;
    assert!(plan["done"] == false && plan["skipped"] == json!([]), "{plan:#}");
    adopting_all_stops_at_a_host_that_does_not_serve(&world)?;
    for arguments in [&["adopt", "--all", "--yes"][..], &["adopt", "--all", "--undo", "--yes"]] {
        world.command("tailport").args(arguments).run()?;
        assert_eq!((everything_answers(&world, &acme)?, devices(&world)?), (certificate.clone(), before.clone()));
    }
    let left = world.kube.list("TailnetHost", "tailport")?;
    assert_eq!(left.iter().map(|host| text(&host["metadata"]["name"])).collect::<Vec<_>>(), ["egress-0", "egress-1"]);
    assert!(!world.kube.exists("Connector", "office")?);

    follow_the_manual(&world)?;
    world.tailnet.delete_device("tailscale-operator")?;
    assert!(!world.kube.exists("Namespace", lab::official::NAMESPACE)?);
    assert_eq!((everything_answers(&world, &acme)?, devices(&world)?), (certificate, before));
    assert_eq!(world.tailnet.approved_routes("office-connector")?, ["10.200.0.0/16"]);
    eventually("pods reach the load balancer's address", || pod_reaches(&world, &balanced, 7000, "hello"))?;
    let egress = world.kube.get("Service", "data/laptop")?;
    eventually("egress works", || pod_reaches(&world, text(&egress["spec"]["clusterIP"]), 7200, "laptop"))?;
    let mut names = world.device_names()?;
    names.retain(|name| !HOSTS.contains(&name.as_str()) && name != "laptop");
    names.sort();
    assert_eq!(names, ["egress-0", "egress-1"]);
    assert_eq!(world.tailnet.lab_api.ran_twice()?, Vec::<String>::new());
    Ok(())
}
