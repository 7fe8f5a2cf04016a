//! An app connector, with a stock client. The cluster's DNS stands in for the internet's.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use lab::{Run, eventually};
use serde_json::{Value, json};

use crate::WORLD;
use crate::support::{Backend, Session, World, text};

fn set_domains(world: &World, domains: &[&str]) -> Result<()> {
    let to = |address: &str, first: u16, last: u16| json!({"IP": address, "Ports": {"First": first, "Last": last}});
    let ports = [to("0.0.0.0", 53, 53), to("198.51.100.0/24", 0, 65535), to("10.0.0.0/8", 0, 65535)];
    world.tailnet.lab_api.set(&json!({
        "apps": [{"connectors": ["tag:web"], "domains": domains}], "autoApproveRoutes": true, "withdrawalRevokes": true,
        "packetFilter": [{"SrcIPs": ["*"], "DstPorts": ports}],
    }))
}

fn resolve(name: &str, port: u16) -> Result<SocketAddr> {
    eventually(name, || (name, port).to_socket_addrs()?.next().context("no address"))
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn an_app_connector_learns_only_safe_routes_and_keeps_them_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    Backend::start("saas", (world.outside_address(), 7860))?;
    world.add_network("198.51.100.64/28")?;
    world.add_web("data/guarded", 7861)?;
    let service = world.kube.get("Service", "data/guarded")?;
    world.patch_routes(json!({"guarded.80": "data/guarded:web::HTTP"}))?;
    let guarded = text(&service["spec"]["clusterIP"]);
    let records = format!(
        "198.51.100.65 crm.saas.test\n198.51.100.66 a.wild.test\n169.254.169.254 meta.wild.test\n{guarded} in.wild.test\n"
    );
    world.sandbox.write("cluster-hosts", records)?;
    let spec = json!({"hostname": "saas", "tags": ["tag:web"], "appConnector": {}});
    world.kube.apply("Connector", "saas", json!({"spec": spec}))?;
    world.wait_for_reason("Connector", "saas", "Ready", "NoDomains")?;
    set_domains(&world, &["crm.saas.test", "*.wild.test"])?;
    world.laptop.tailscale().args(["set", "--accept-routes"]).run()?;
    world.wait_for_reason("Connector", "saas", "Ready", "Serving")?;

    let is_routed = |address: SocketAddr| {
        ensure!(world.command("ip").args(["route", "get", &address.ip().to_string()]).run()?.contains("tailscale0"));
        Ok(())
    };
    let reach = |address| {
        eventually("the app answers", || {
            is_routed(address).and_then(|()| Session::open(world.laptop.connect_to(address)?))
        })
    };
    let apps = [resolve("crm.saas.test", 7860)?, resolve("a.wild.test", 7860)?];
    for app in apps {
        assert_eq!(reach(app)?.greeting, "saas");
    }
    let inside = resolve("in.wild.test", 7861)?;
    eventually("the backend's address is learnt", || is_routed(inside))?;
    assert!(world.laptop.connect_to(inside).unwrap_err().to_string().contains("refused"));
    resolve("meta.wild.test", 80)?;
    assert!(world.wait_for_reason("Connector", "saas", "Ready", "Degraded")?.contains("169.254.169.254/32"));
    let routes = || world.tailnet.approved_routes("saas");
    let learnt = routes()?;
    assert_eq!((learnt.len(), &world.kube.get("Connector", "saas")?["status"]["learntRoutes"]), (3, &json!(3)));

    // A route that was withdrawn for a moment would not be approved again.
    world.tailnet.lab_api.set(&json!({"autoApproveRoutes": false}))?;
    world.replace_pod(&world.holder("saas")?)?;
    reach(apps[1])?;
    assert_eq!(routes()?, learnt);

    world.kube.patch("Connector", "saas", &json!({"spec": {"exitNode": true}}))?;
    assert!(
        world.wait_for_reason("Connector", "saas", "Ready", "Degraded")?.contains("cannot be an app connector too")
    );
    set_domains(&world, &["crm.saas.test"])?;
    eventually("a removed domain's routes go", || {
        ensure!(routes()? == ["198.51.100.65/32"]);
        Ok(())
    })?;
    world.kube.delete("Connector", "saas")?;
    world.patch_routes(json!({"guarded.80": Value::Null}))?;
    world.laptop.tailscale().args(["set", "--accept-routes=false"]).run()?;
    world.tailnet.lab_api.set(&json!({"apps": [], "autoApproveRoutes": false, "withdrawalRevokes": false}))
}
