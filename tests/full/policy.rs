//! What `tailport policy` prints, as the whole policy of a real Headscale.

use anyhow::{Result, ensure};
use lab::{Layout, Run, eventually};
use serde_json::json;

use crate::support::{Backend, Session, World, items, text};

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn the_printed_policy_opens_the_routes_and_nothing_else_on_a_real_headscale() -> Result<()> {
    let world = World::full(Layout::default())?;
    world.install_and_wait(&[
        "defaultGroup.strictBackends=false",
        "defaultGroup.domains={corp.test}",
        "defaultGroup.startPage.hostname=apps",
    ])?;
    let (laptop, office) = (world.tailnet.device("laptop")?.addresses[0], "10.200.0.1:7000".parse()?);
    let _servers = [Backend::start("db", (world.outside_address(), 7000))?, Backend::start("laptop", (laptop, 7001))?];
    world.add_network("10.200.0.0/16")?;
    world.add_service_to_laptop("db", 7000)?;
    world.add_web("data/web", 7002)?;
    world.patch_routes(json!({"db.5432": "data/db:7000", "wiki.80": "data/web:web::HTTP"}))?;
    let annotations = json!({"tags.tailport.dev/db": "tag:db", "allow.tailport.dev/wiki": "cap:example.com/cap/wiki"});
    world.annotate("ConfigMap", "tailport/tcp-services", annotations)?;
    let spec = json!({"approveRoutes": false, "subnetRouter": {"advertiseRoutes": ["10.200.0.0/16"]}});
    world.kube.apply("Connector", "office", json!({"spec": spec}))?;
    world.apply_group("out", json!({"type": "egress", "replicas": 1, "tags": ["tag:web"]}))?;
    let metadata = json!({"annotations": {"tailport.dev/tailnet-target": "laptop"}});
    let egress = world.apply(
        "Service",
        "tailport/laptop",
        json!({"metadata": metadata, "spec": {"ports": [{"port": 7001}]}}),
    )?;
    let name_server = world.wait_until_serving("default-dns")?.addresses[0];
    world.laptop.tailscale().args(["set", "--accept-routes"]).run()?;

    let printed = world.command("tailport").arg("policy").run()?;
    println!("{printed}");
    world.tailnet.set_policy(&printed)?;
    eventually("nobody gets in before the policy is filled in", || {
        let (_, report) = world.tailport(&["access"])?;
        ensure!(
            items(&report["routes"]).any(|row| row["source"] == "Connector office")
                && items(&report["routes"]).all(|row| row["verdict"] == "RefusedByPolicy"),
            "{report}"
        );
        Ok(())
    })?;

    let fill = |line: &str| {
        if line.trim().starts_with("\"group:") {
            line.replace("[]", r#"["lab@"]"#)
        } else {
            line.replace("192.0.2.1", &laptop.to_string())
        }
    };
    world.tailnet.set_policy(&printed.lines().map(fill).collect::<Vec<_>>().join("\n"))?;
    world.tailnet.set_split_dns("corp.test", name_server)?;
    world.connect("db", 5432, "db")?;
    eventually("the name resolves, and the capability admits", || {
        world.command("curl").args(["-sSfm3", "http://wiki.corp.test/"]).run()
    })?;
    eventually("the start page lists the database", || {
        let page = world.get("apps", &["http://apps/"])?.body;
        ensure!(page.contains("db.corp.test:5432"), "{page}");
        Ok(())
    })?;
    eventually("the subnet answers", || Session::open(world.laptop.connect_to(office)?))?;
    eventually("egress works", || {
        Session::open(std::net::TcpStream::connect((text(&egress["spec"]["clusterIP"]), 7001))?)
    })?;

    world.patch_routes(json!({"db.22": "data/db:7000"}))?;
    world.wait_for_event("tailport/tcp-services", &["NoPeerAllowed", "port 22"])?;
    assert!(world.try_connect("db", 22).is_err());
    Ok(())
}
