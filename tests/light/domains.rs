//! A group's own domains, as a stock client resolves them.

use anyhow::{Result, ensure};
use lab::{Run, Server, eventually};
use serde_json::json;

use crate::support::World;
use crate::support::web::{path, rule};

fn add_name(world: &World, team: &str, name: &str) -> Result<()> {
    world.apply_ingress(&format!("{team}/web"), &json!({}), json!({"rules": [rule(Some(name), &[path("/", "web")])]}))
}

fn wait_until_resolved(world: &World, name: &str, host: &str) -> Result<()> {
    eventually(&format!("{name} resolves"), || {
        let answer = world.laptop.tailscale().args(["dns", "query", name]).run()?;
        ensure!(answer.contains(&world.laptop.addresses_of(host)?[0].to_string()), "{answer}");
        Ok(())
    })
}

#[test]
fn each_name_gets_a_split_dns_entry_and_those_of_others_stay() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.domains={corp.test}"])?;
    let others = json!({"corp.test": ["10.0.0.53"], "old.corp.test": ["10.0.0.54"]});
    world.tailnet.lab_api.set(&json!({"SplitDNS": others}))?;
    for (team, name) in [("a", "api.a.corp.test"), ("b", "old.corp.test")] {
        world.add_web(&format!("{team}/web"), 8000)?;
        add_name(&world, team, name)?;
    }
    wait_until_resolved(&world, "api.a.corp.test", "api-a")?;
    wait_until_resolved(&world, "api-a.corp.test", "api-a")?;
    world.wait_for_event("b/web", &["SplitDNSMissing", "10.0.0.54"])?;
    add_name(&world, "b", "api.a.corp.test")?;
    world.wait_for_event("b/web", &["DNSNameTaken", "namespace a"])?;

    world.kube.patch("ProxyGroup", "default", &json!({"spec": {"domains": null}}))?;
    eventually("only the entries of others are left", || {
        let entries = world.tailnet.get("/tailnet/-/dns/split-dns")?;
        ensure!(entries == others, "{entries}");
        Ok(())
    })
}

#[test]
fn on_headscale_a_condition_has_the_lines_for_its_config_file() -> Result<()> {
    let server = Server::from_env();
    let is_mock = matches!(server, Server::Mock(_));
    let server = if is_mock { Server::Mock("headscale-0.29") } else { server };
    let world = World::on(server, &["defaultGroup.domains={corp.test}"])?;
    world.add_web("a/web", 8000)?;
    add_name(&world, "a", "api.corp.test")?;
    let advice = world.wait_for_reason("ProxyGroup", "default", "DNSReady", "SplitDNSMissing")?;
    let address = world.wait_until_serving("default-dns")?.addresses[0];
    assert!(advice.ends_with(&format!("split:\n      corp.test: [\"{address}\"]")), "{advice}");
    world.tailnet.set_split_dns("corp.test", address)?;
    world.wait_for_reason("ProxyGroup", "default", "DNSReady", "SplitDNSSet")?;
    wait_until_resolved(&world, "api.corp.test", "api")
}
