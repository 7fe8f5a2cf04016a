//! If clients fail, the user's own object says so, with the cause and the fix.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Run, eventually, throughout, tools};
use serde_json::{Value, json};

use crate::support::{Backend, World, condition, items, signal, text};

const READY: &str = "tailport.dev/Ready";

fn load_balancer(hostname: &str, port: u16) -> Value {
    json!({
        "metadata": {"annotations": {"tailport.dev/hostname": hostname}},
        "spec": {
            "type": "LoadBalancer", "loadBalancerClass": "tailport.dev/tailnet", "allocateLoadBalancerNodePorts": false,
            "ports": [{"port": port}],
        },
    })
}

impl World {
    /// Waits until a Service's condition is false with this reason, and returns its message.
    fn wait_until_not_ready(&self, service: &str, reason: &str) -> Result<String> {
        let message = self.wait_for_reason("Service", service, READY, reason)?;
        ensure!(condition(&self.kube.get("Service", service)?, READY)["status"] == "False");
        Ok(message)
    }
}

#[test]
fn a_service_and_a_config_map_report_a_failing_backend() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.add_service_with("data/db", load_balancer("db", 7001))?;
    world.apply_team_routes("data/routes", json!({"db.80": "db:7001"}))?;
    world.wait_for_reason("Service", "data/db", READY, "Serving")?;
    world.wait_for_event("data/routes", &["Normal Serving", "\"db.80\": serving at db.tailnet.test (100.64."])?;
    let service = world.kube.get("Service", "data/db")?;
    let keeps_its_addresses = || {
        ensure!(world.kube.get("Service", "data/db")?["status"]["loadBalancer"] == service["status"]["loadBalancer"]);
        Ok(())
    };

    // Nothing listens on the Service's port.
    for port in [7001, 80] {
        eventually("the proxy accepts a connection", || world.laptop.connect("db", port))?;
        assert!(world.try_connect("db", port).is_err());
    }
    assert!(world.wait_until_not_ready("data/db", "DialFailed")?.contains("Connection refused"));
    world.wait_for_event("data/routes", &["Warning DialFailed", "db.80", "targetPort"])?;
    world.wait_for_host("db", "NoBackend")?;
    let (code, findings) = world.tailport(&["doctor", "db"])?;
    assert!(code == 1 && findings.to_string().contains("Connection refused"), "{findings}");
    let version = || Ok::<_, anyhow::Error>(world.host("db")?["metadata"]["resourceVersion"].clone());
    eventually("the host has reported its path", || {
        ensure!(world.host("db")?["status"]["proxy"]["peers"].is_object());
        Ok(())
    })?;
    let before = version()?;
    throughout(Duration::from_secs(7), "more failed connections cost no write", || {
        ensure!(world.try_connect("db", 80).is_err() && version()? == before);
        keeps_its_addresses()
    })?;

    // The report clears without a client.
    Backend::start("data/db", (text(&service["spec"]["clusterIP"]), 7001))?;
    world.wait_for_reason("Service", "data/db", READY, "Serving")?;

    world.kube.delete("EndpointSlice", "data/db")?;
    assert!(world.wait_until_not_ready("data/db", "NoEndpoints")?.contains("check its selector"));
    world.wait_for_event("data/routes", &["Warning NoEndpoints", "db.80"])?;
    keeps_its_addresses()?;
    world.add_endpoint("data/db")?;
    world.wait_for_reason("Service", "data/db", READY, "Serving").map(drop)
}

#[test]
fn a_service_reports_its_hosts_tags_name_and_relay() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.allowedTags={tag:admin}"])?;
    world.tailnet.join("redis", &[])?;
    world.add_service_with("data/redis", load_balancer("redis", 7000))?;
    world.add_service_with("data/db", load_balancer("db", 7000))?;
    world.add_service_with("data/idle", load_balancer("idle", 7000))?;
    assert!(world.wait_until_not_ready("data/redis", "NameTaken")?.contains("redis-1"));

    world.wait_until_serving("db")?;
    world.annotate("Service", "data/db", json!({"tailport.dev/tags": "tag:admin"}))?;
    world.wait_until_not_ready("data/db", "TagsRefused")?;
    world.wait_for_event("data/db", &["Warning TagsRefused", r#""tagOwners": {"tag:admin""#])?;
    world.connect("db", 7000, "data/db")?;

    world.wait_for_reason("Service", "data/idle", READY, "Serving")?;
    signal(world.sandbox.process("derper")?, "KILL")?;
    assert!(world.wait_until_not_ready("data/idle", "NoRelay")?.contains("DERP"));
    Ok(())
}

#[test]
fn a_group_is_ready_only_while_its_proxies_serve_the_current_spec() -> Result<()> {
    let world = World::with_mock(&["proxy.leaseDuration=5s"])?;
    let lab_api = &world.tailnet.lab_api;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    let device = world.wait_until_serving("db")?;

    lab_api.inject(&json!([{"match": "GET /kube/tailport-default-.*/tailnethosts", "cut": true}]))?;
    world.patch_routes(json!({"db.81": "data/db:7000"}))?;
    world.wait_for_host("db", "SpecNotLoaded")?;
    world.wait_for_reason("ProxyGroup", "default", "Ready", "SpecNotLoaded")?;
    lab_api.clear_faults()?;
    world.connect("db", 81, "data/db")?;

    let pod_uids = || -> Result<Vec<_>> {
        let uid = |ordinal| {
            Ok(world.kube.get("Pod", &format!("tailport/tailport-default-{ordinal}"))?["metadata"]["uid"].take())
        };
        (0..2).map(uid).collect()
    };
    let all_replaced = |before: &[Value]| {
        ensure!(pod_uids()?.iter().all(|uid| !before.contains(uid)), "an old pod still runs");
        Ok(())
    };
    let before = pod_uids()?;
    // The old pods' tokens end with the account, and those pods run until the rollout reaches them.
    world.sandbox.expect_warnings(&["Unauthorized"])?;
    world.kube.delete("ServiceAccount", "tailport/tailport-default")?;
    eventually("the pods are replaced", || all_replaced(&before))?;
    world.patch_routes(json!({"db.82": "data/db:7000"}))?;
    world.connect("db", 82, "data/db")?;
    assert_eq!(world.wait_until_serving("db")?, device);

    // The setting reaches the proxies through the operator's environment, so the group's generation stays.
    let helm_upgrade = |arguments: &[&str]| {
        let mut helm = world.command("helm");
        helm.args(["upgrade", "tailport", "--namespace=tailport", "--reuse-values"]).args(arguments);
        helm.arg(tools::repository().join("deploy/chart")).run()
    };
    let before = pod_uids()?;
    helm_upgrade(&["--set=proxy.maxConnections=999", "--wait"])?;
    all_replaced(&before)?;
    let before = pod_uids()?;
    helm_upgrade(&["--set=proxy.maxConnections=998"])?;
    world.wait_for_reason("ProxyGroup", "default", "Reconciling", "RollingOut")?;
    world.kubectl(&["wait", "--for=condition=Ready", "proxygroup/default", "--timeout=3m"])?;
    all_replaced(&before)
}

#[test]
fn a_missing_scope_is_named_and_adding_it_is_enough() -> Result<()> {
    let world = World::with_mock(&[])?;
    let lab_api = &world.tailnet.lab_api;
    lab_api.set(&json!({"Scopes": ["devices:core"]}))?;
    world.crash_leader()?;
    let message = world.wait_for_reason("ProxyGroup", "default", "Ready", "PermissionMissing")?;
    assert!(message.contains("lacks write access to auth_keys;"), "{message}");

    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.wait_for_device("db", "PermissionMissing")?;
    lab_api.set(&json!({"Scopes": ["devices:core", "auth_keys"]}))?;
    world.wait_until_serving("db")?;
    world.wait_for_reason("ProxyGroup", "default", "Ready", "Available")?;

    world.annotate("ConfigMap", "tailport/tcp-services", json!({"tag.tailport.dev/db": "tag:db"}))?;
    world.annotate("Service", "data/db", json!({"tailport.io/expose": "true"}))?;
    world.annotate("Namespace", "data", json!({"tailport.dev/tags": "tag:db"}))?;
    world.wait_for_event(
        "tailport/tcp-services",
        &["Warning UnknownAnnotation", "did you mean tags.tailport.dev/db?"],
    )?;
    world.wait_for_event("data/db", &["Warning UnknownAnnotation", "did you mean tailport.dev/expose?"])?;
    world.wait_for_event("data", &["Warning UnknownAnnotation", "no effect on this object"])
}

#[test]
fn two_teams_share_a_group_and_diagnose_with_rights_in_their_own_namespace() -> Result<()> {
    let world = World::light(&[])?;
    world
        .command("kubectl")
        .args(["apply", "--filename"])
        .arg(tools::repository().join("deploy/tenants.yaml"))
        .run()?;
    for service in ["billing/web", "search/web"] {
        world.add_endpoint(service)?;
        Backend::start(service, (text(&world.kube.get("Service", service)?["spec"]["clusterIP"]), 8080))?;
    }
    world.connect("invoices", 8080, "billing/web")?;
    world.connect("search-web", 8080, "search/web")?;
    world.apply_team_routes("search/routes", json!({"search-api.80": "web:8080", "billing-web.80": "web:8080"}))?;
    world.annotate("ConfigMap", "search/routes", json!({"tailport.dev/proxy-group": "teams"}))?;

    // The team's kubeconfig impersonates a user who has one Role.
    let grant = |resources: &[&str]| {
        let rules = json!({"rules": [{"apiGroups": [""], "resources": resources, "verbs": ["list"]}]});
        world.kube.apply("Role", "search/team", rules)
    };
    grant(&["services", "configmaps", "events"])?;
    world
        .command("kubectl")
        .args(["-n", "search", "create", "rolebinding", "team", "--role=team", "--user=team"])
        .run()?;
    let mut config: Value = serde_json::from_str(&world.kubectl(&["config", "view", "--raw", "--output=json"])?)?;
    config["users"][0]["user"]["as"] = "team".into();
    let kubeconfig = format!("--kubeconfig={}", world.sandbox.write("team-kubeconfig", config.to_string())?);
    let as_team = |arguments: &[&str]| world.tailport(&[arguments, &[&kubeconfig]].concat());

    eventually("the team sees the state of each entry", || {
        let (code, status) = as_team(&["status", "-n", "search"])?;
        let found: Vec<_> =
            items(&status["entries"]).map(|entry| [text(&entry["key"]), text(&entry["state"])]).collect();
        let expected = [["billing-web.80", "NotAllowed"], ["search-api.80", "Serving"], ["", "Serving"]];
        ensure!(code == 1 && found == expected, "{status:#}");
        Ok(())
    })?;
    let (code, findings) = as_team(&["doctor", "search/web"])?;
    assert!(code == 1 && findings.to_string().contains("may not use the name billing-web"), "{findings}");
    world.kube.patch("ConfigMap", "search/routes", &json!({"data": {"billing-web.80": null}}))?;
    assert_eq!(as_team(&["doctor", "search/web"])?.0, 0);
    assert!(as_team(&["doctor", "billing/web"]).unwrap_err().to_string().contains("may list neither"));

    grant(&["services"])?;
    eventually("the status says what it could not see", || {
        let (_, status) = as_team(&["status", "-n", "search"])?;
        ensure!(status["notSeen"].to_string().contains("may not list configmaps"), "{status:#}");
        Ok(())
    })
}
