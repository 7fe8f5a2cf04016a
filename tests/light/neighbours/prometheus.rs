use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use lab::{Run, eventually, tools};
use serde_json::{Value, json};

use crate::support::{World, items, text};

#[test]
#[ignore = "cargo lab neighbours"]
fn the_alerts_load_and_only_those_with_a_cause_start() -> Result<()> {
    let world = World::light(&[])?;
    world.add_hosts(&["db"])?;
    let pods = world.kube.list("Pod", "tailport")?;
    let targets = pods.iter().map(|pod| world.pods()?.http_address(text(&pod["metadata"]["name"])));
    let targets = targets.collect::<Result<Vec<_>>>()?;
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [tools::repository().join("deploy/chart/monitoring/alerts.yaml")],
        "scrape_configs": [{"job_name": "tailport", "static_configs": [{"targets": targets}]}],
    });
    let address = format!("{}:9090", world.outside_address());
    world.start_neighbour(
        "prometheus",
        &[
            &format!("--config.file={}", world.sandbox.write("prometheus.json", config.to_string())?),
            &format!("--storage.tsdb.path={}", world.sandbox.path("series").display()),
            &format!("--web.listen-address={address}"),
        ],
    )?;
    let get = |path: &str| {
        let reply = world.command("curl").args(["-sf", &format!("http://{address}/api/v1/{path}")]).run()?;
        Ok::<_, anyhow::Error>(serde_json::from_str::<Value>(&reply)?["data"].take())
    };
    let wait_for_alerts = |expected: &[&str]| {
        eventually(&format!("the alerts are {expected:?}"), || {
            let (scraped, groups) = (get("targets")?["activeTargets"].take(), get("rules")?["groups"].take());
            ensure!(items(&scraped).filter(|target| target["health"] == "up").count() == pods.len(), "{scraped}");
            let rules: Vec<_> = items(&groups[0]["rules"]).collect();
            ensure!(!rules.is_empty() && rules.iter().all(|rule| rule["health"] == "ok"), "{groups}");
            let active = rules.iter().filter(|rule| rule["state"] != "inactive").map(|rule| text(&rule["name"]));
            let active: BTreeSet<_> = active.collect();
            ensure!(active.iter().eq(expected), "they are {active:?}");
            Ok(())
        })
    };
    wait_for_alerts(&[])?;
    world.patch_routes(json!({"lost.80": "data/missing:80"}))?;
    wait_for_alerts(&["TailportHostsNotReady", "TailportRouteProblems"])?;
    world.patch_routes(json!({"lost.80": null}))?;
    wait_for_alerts(&[])
}
