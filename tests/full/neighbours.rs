//! The NetworkPolicies of the chart and of the manual, under kube-router.

use anyhow::{Context, Result, ensure};
use lab::{Layout, eventually, tools};
use serde_json::json;

use crate::support::{Backend, World, text};

#[test]
#[ignore = "cargo lab neighbours"]
fn the_network_policies_close_only_what_they_should() -> Result<()> {
    let world = World::full(Layout::default())?;
    let scraper = "networkPolicy.metricsFrom[0].namespaceSelector.matchLabels.scrapes=yes";
    world.install_and_wait(&["networkPolicy.enabled=true", scraper])?;
    world.apply_group("out", json!({"type": "egress", "replicas": 1, "allowedNamespaces": {}}))?;
    let grafana =
        world.run_pod("monitoring/grafana", "grafana", "echo page > /tmp/index.html; httpd -f -p 3000 -h /tmp")?;
    world.run_pod("other/client", "client", "sleep 1000")?;
    world.kube.apply("Namespace", "monitoring", json!({"metadata": {"labels": {"scrapes": "yes"}}}))?;
    world.apply(
        "Service",
        "monitoring/grafana",
        json!({"spec": {"selector": {"app": "grafana"}, "ports": [{"port": 3000}]}}),
    )?;

    let manual = std::fs::read_to_string(tools::repository().join("docs/access.md"))?;
    let example = manual.split("```").find_map(|block| block.strip_prefix("yaml")).context("no example")?;
    // The lab's tailnet has another domain, and issues no certificate.
    let example = example.replace(r#""*@example.com""#, r#""*@tailnet.test", tailport.dev/http: serve"#);
    world.kubectl(&[
        "apply",
        "--namespace=monitoring",
        "--filename",
        &world.sandbox.write("example.yaml", example)?,
    ])?;

    let run_in = |pod: &str, script: &str| {
        let (namespace, name) = pod.split_once('/').unwrap();
        world.kubectl(&["exec", "--namespace", namespace, name, "--", "sh", "-c", script])
    };
    let proxy = text(&world.kube.get("Pod", "tailport/tailport-default-0")?["status"]["podIP"]).to_owned();
    let [page, metrics] = [format!("{grafana}:3000/"), format!("{proxy}:8080/metrics")]
        .map(|url| format!("timeout 3 wget -qO- http://{url}"));
    for request in [&page, &metrics] {
        eventually("nothing enforces the policies yet", || run_in("other/client", request))?;
    }
    world.start_neighbour("kube-router", &[])?;
    for request in [&page, &metrics] {
        eventually("a stranger is kept out", || {
            ensure!(run_in("other/client", request).is_err());
            Ok(())
        })?;
    }

    eventually("the scraper gets in", || run_in("monitoring/grafana", &metrics))?;
    world.replace_pod("tailport-default-0")?;
    assert_eq!(world.wait_for_status("grafana", &["http://grafana/"], 200)?.body, "page\n");
    Backend::start("on the tailnet", (world.tailnet.device("laptop")?.addresses[0], 7200))?;
    let metadata = json!({"annotations": {"tailport.dev/tailnet-target": "laptop"}});
    let egress =
        world.apply("Service", "other/laptop", json!({"metadata": metadata, "spec": {"ports": [{"port": 7200}]}}))?;
    eventually("egress works", || {
        let greeting =
            run_in("other/client", &format!("sleep 1 | timeout 3 nc {} 7200", text(&egress["spec"]["clusterIP"])))?;
        ensure!(greeting.contains("on the tailnet"), "{greeting}");
        Ok(())
    })
}
