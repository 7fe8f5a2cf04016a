//! Metrics, logs, and the chart's dashboard and alerts.

use std::collections::BTreeSet;
use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use lab::tools::repository;
use lab::{Authority, Run, eventually, tools};
use serde_json::{Value, json};

use crate::support::{World, items, text};

fn metric_names(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("tailport_"));
    let stem =
        |word: &str| ["_bucket", "_sum", "_count"].iter().fold(word, |word, end| word.trim_end_matches(end)).to_owned();
    words.map(stem).collect()
}

#[test]
fn metrics_and_the_connection_log_record_the_traffic() -> Result<()> {
    let world = World::light(&[
        "logFormat=json",
        "proxy.logConnections=true",
        "proxy.logRequests=true",
        "defaultGroup.tls.secretName=wildcard",
        "deviceRetention=0s",
        "defaultGroup.replicas=1",
    ])?;
    world.add_service("data/db")?;
    world.apply("Service", "data/dead", json!({"spec": {"selector": {"a": "b"}, "ports": [{"port": 1}]}}))?;
    world.patch_routes(json!({"db.80": "data/db:7000", "db.81": "data/dead:1", "going.80": "data/db:7000"}))?;
    world.apply("Secret", "tailport/wildcard", Authority::new(&world.sandbox)?.secret(&["*.example.com"], 2100)?)?;
    world.add_web("data/web", 8000)?;
    world.patch_routes(json!({"db.443": "data/web:web::HTTPS", "going.443": "data/web:web::HTTPS"}))?;
    world.patch_routes(json!({"db.82": "data/missing:1"}))?;
    world.kube.apply("Connector", "office", json!({"spec": {"subnetRouter": {"advertiseRoutes": ["10.1.0.0/16"]}}}))?;
    world.wait_until_serving("going")?;
    world.wait_for_reason("Connector", "office", "Ready", "Serving")?;
    for host in ["db", "going"] {
        world.wait_for_status(host, &["--insecure", "https://db.example.com/page?token=secret"], 200)?;
    }
    world.connect("db", 80, "data/db")?.echo()?;
    assert!(world.try_connect("db", 81).is_err());
    let scrape = |pod: &str| {
        Ok::<_, anyhow::Error>(world.http_get(pod, "/metrics")?.split_once("\r\n\r\n").context("no body")?.1.to_owned())
    };
    assert!(scrape("tailport-default-0")?.contains(r#"host="going""#));
    world.patch_routes(json!({"going.80": null, "going.443": null}))?;
    world.wait_until_gone("going")?;

    let (good, bad) =
        (r#"{host="db",protocol="TCP",port="80",backend="data/db:7000"}"#, r#"port="81",backend="data/dead:1"}"#);
    let scraped = eventually("the metrics have it all", || {
        let both = [scrape("tailport-default-0")?, scrape(&world.leader()?)?];
        for sample in [
            &format!("tailport_received_bytes_total{good} 5\n"),
            &format!("tailport_open_connections{good} 0\n"),
            &format!("tailport_failed_dials_total{good} 0\n"),
            &format!("tailport_failed_dials_total{{host=\"db\",protocol=\"TCP\",{bad} 1\n"),
            "requests_total{status=\"2xx\",host=\"db\",protocol=\"TCP\",port=\"443\",backend=\"data/web:web\"} 1\n",
            "expiry_timestamp_seconds{host=\"db\",certificate=\"tailport/wildcard\"} 4102444800\n",
            "tailport_host_up{host=\"db\"} 1\n",
            "tailport_host_ready{host=\"db\",owner=\"tailport\"}",
            "tailport_namespace_problems{owner=\"tailport\"}",
            "tailport_hosts{ready=\"true\"} 2\n",
            "tailport_connector_routes{connector=\"office\",state=\"approved\"} 1\n",
            "tailport_devices_deleted_total{group=\"default\"} 1\n",
            "tailport_api_calls_total{api=\"control\",outcome=\"ok\"}",
            "tailport_reconciles_total{loop=\"routes\",outcome=\"ok\"}",
        ] {
            ensure!(both.concat().contains(sample), "no {sample} in {}", both.concat());
        }
        ensure!(!both[0].contains("going"), "a removed host keeps its series");
        Ok(both)
    })?;
    for page in &scraped {
        world
            .command("promtool")
            .args(["check", "metrics"])
            .stdin(File::open(world.sandbox.write("metrics", page)?)?)
            .run()?;
    }
    let real = metric_names(&scraped.concat());
    let named_in = |file| fs::read_to_string(repository().join(file)).map(|text| metric_names(&text));
    assert_eq!(named_in("docs/monitoring.md")?, real);
    for file in ["deploy/chart/monitoring/dashboard.json", "deploy/chart/monitoring/alerts.yaml"] {
        assert_eq!(named_in(file)?.difference(&real).next(), None, "in {file}");
    }

    let lines = world.sandbox.logs("pod-")?.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let line =
        lines.iter().find(|line| line["message"] == "connection" && line["received_bytes"] == 5).context("no line")?;
    let said = ["device", "host", "port", "backend", "sent_bytes"].map(|field| &line[field]);
    assert_eq!(json!(said), json!(["laptop.tailnet.test", "db", 80, "data/db:7000", "data/db\nping\n".len()]));
    assert!(
        line["source"] == "ConfigMap tailport/tcp-services" && text(&line["destination"]).ends_with(":7000"),
        "{line}"
    );
    assert!(line["user"].is_string() && line["seconds"].is_f64(), "{line}");
    let line = lines.iter().find(|line| line["message"] == "request").context("no request")?;
    assert_eq!(
        json!(["device", "http_host", "path", "status", "decision"].map(|field| &line[field])),
        json!(["laptop.tailnet.test", "db.example.com", "/page", 200, "allowed"])
    );
    assert!(line["sent_bytes"].as_u64() > Some(0) && text(&line["destination"]).ends_with(":8000"), "{line}");
    assert!(!json!(lines).to_string().contains("token=secret"));
    world.check_nothing_leaked()
}

#[test]
fn a_flood_of_refusals_is_summarised_with_its_count() -> Result<()> {
    const FLOOD: u64 = 200;
    let world = World::light(&["logFormat=json", "proxy.logRequests=true", "defaultGroup.replicas=1"])?;
    world.add_web("data/web", 8000)?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"tailport.dev/allow": "tag:db"}))?;
    world.patch_routes(json!({"web.80": "data/web:web::HTTP"}))?;
    world.wait_for_status("web", &["http://web/"], 403)?;
    world.get("web", &vec!["http://web/"; usize::try_from(FLOOD - 1)?])?;
    eventually("every refusal is in a line or a count", || {
        let lines = world.sandbox.logs("pod-")?.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        let named =
            lines.iter().filter(|line| line["decision"] == "refused" && line["user"].is_string()).count() as u64;
        let counted: u64 = lines
            .iter()
            .filter(|line| line["message"] == "more refusals")
            .filter_map(|line| line["count"].as_u64())
            .sum();
        ensure!(named + counted == FLOOD && named < FLOOD / 2, "{named} and {counted}");
        Ok(())
    })
}

#[test]
fn the_charts_alerts_and_dashboard_are_valid() -> Result<()> {
    tools::prepare()?;
    tools::command("promtool").args(["test", "rules"]).arg(repository().join("tests/alerts.yaml")).run()?;
    let options = ["podMonitor", "alerts", "dashboard"].map(|part| format!("--set=monitoring.{part}.enabled=true"));
    let rendered = tools::command("helm").arg("template").arg(repository().join("deploy/chart")).args(options).run()?;
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered)?;
    let object = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
    let container = &object("Deployment")["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(object("PodMonitor")["spec"]["podMetricsEndpoints"][0]["port"], container["ports"][0]["name"]);

    // Wrap the dashboard's queries in rules, so that promtool parses them.
    let dashboard: Value = serde_json::from_str(text(&object("ConfigMap")["data"]["tailport.json"]))?;
    let queries =
        items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"])).map(|target| text(&target["expr"]));
    let queries = queries.inspect(|query| assert!(!metric_names(query).is_empty(), "{query}"));
    let rules: Vec<_> = queries.zip(1..).map(|(query, number)| json!({"record": format!("panel{number}"), "expr": query.replace("$__rate_interval", "5m")})).collect();
    let mut groups = object("PrometheusRule")["spec"].clone();
    groups["groups"].as_array_mut().unwrap().push(json!({"name": "dashboard", "rules": rules}));
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, groups.to_string())?;
    tools::command("promtool").args(["check", "rules"]).arg(file.path()).run().map(drop)
}
