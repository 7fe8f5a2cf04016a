//! Connectors: approval, split DNS and status. And the hosts of a StatefulSet's pods.

use anyhow::{Result, ensure};
use lab::{Server, eventually};
use serde_json::{Value, json};

use crate::support::{World, items, text};

const SPLIT_DNS: &str = "/tailnet/-/dns/split-dns";

impl World {
    fn set_subnets(&self, routes: &[&str]) -> Result<()> {
        self.kube
            .patch("Connector", "office", &json!({"spec": {"subnetRouter": {"advertiseRoutes": routes}}}))
            .map(drop)
    }

    fn wait_for_approved(&self, routes: &[&str]) -> Result<()> {
        eventually(&format!("the approved routes are {routes:?}"), || {
            let approved = self.tailnet.approved_routes("office-connector")?;
            ensure!(approved == routes, "they are {approved:?}");
            Ok(())
        })
    }

    fn wait_for_connector(&self, name: &str, condition: &str, reason: &str, words: &str) -> Result<()> {
        eventually(&format!("{condition} says {words:?}"), || {
            let message = self.wait_for_reason("Connector", name, condition, reason)?;
            ensure!(message.contains(words), "{message}");
            Ok(())
        })
    }

    /// Returns the name server's address.
    fn add_cluster_dns(&self) -> Result<Value> {
        let service = self.apply("Service", "kube-system/kube-dns", json!({"spec": {"ports": [{"port": 53}]}}))?;
        Ok(service["spec"]["clusterIP"].clone())
    }
}

/// The light lab's own Service range is on loopback, which is never routed.
fn with_service_range(server: Server) -> Result<World> {
    World::on(server, &["deviceRetention=0s", "cluster.serviceRanges={126.0.0.0/7}", "cluster.domain=lab.test"])
}

#[test]
fn routes_are_approved_and_an_admins_approvals_are_kept() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.tailnet.lab_api.set(&json!({"Scopes": ["auth_keys", "devices:core"]}))?;
    world.crash_leader()?; // so that it gets a token with those scopes
    let spec = json!({"subnetRouter": {"advertiseRoutes": ["10.1.0.0/16", "10.2.0.0/16"]}});
    world.kube.apply("Connector", "office", json!({"spec": spec}))?;
    world.wait_for_connector("office", "Ready", "PermissionMissing", "devices:routes")?;
    world.wait_for_event("office", &["Warning PermissionMissing", "10.1.0.0/16"])?;
    let status = world.kube.get("Connector", "office")?["status"].take();
    assert_eq!(
        (&status["waitingRoutes"], &status["approved"]),
        (&spec["subnetRouter"]["advertiseRoutes"], &json!("0/2"))
    );
    let (code, diagnosis) = world.tailport(&["doctor", "office-connector"])?;
    let is_broken = |check: &Value| check["link"] == "routes" && check["health"] == "broken";
    assert!(code == 1 && items(&diagnosis["findings"]).any(is_broken), "{diagnosis}");

    world.tailnet.approve_routes("office-connector", &["10.9.0.0/16"])?;
    world.tailnet.lab_api.set(&json!({"Scopes": ["auth_keys", "devices:core", "devices:routes"]}))?;
    world.wait_for_connector("office", "Ready", "Serving", "10.2.0.0/16")?;
    world.wait_for_approved(&["10.1.0.0/16", "10.2.0.0/16", "10.9.0.0/16"])?;
    let (code, report) = world.tailport(&["status"])?;
    let rows: Vec<_> = items(&report["routes"]).map(|row| (text(&row["address"]), text(&row["state"]))).collect();
    assert_eq!((code, rows), (0, vec![("10.1.0.0/16", "Serving"), ("10.2.0.0/16", "Serving")]));

    world.set_subnets(&["10.0.0.0/8", "10.1.0.0/16", "10.3.0.1/16", "10.9.0.0/16"])?;
    world.wait_for_connector("office", "Ready", "Degraded", "write 10.3.0.0/16")?;
    world.wait_for_event("office", &["InvalidRoute", "overlaps 10.1.0.0/16"])?;
    world.wait_for_approved(&["10.1.0.0/16", "10.9.0.0/16"])?;

    world.kube.patch("Connector", "office", &json!({"spec": {"approveRoutes": false}}))?;
    world.set_subnets(&["10.4.0.0/16"])?;
    world.wait_for_connector("office", "Ready", "RoutesNotApproved", "10.4.0.0/16")?;
    world.wait_for_approved(&["10.9.0.0/16"])?;
    world.tailnet.approve_routes("office-connector", &["10.4.0.0/16"])?;
    world.wait_for_connector("office", "Ready", "Serving", "10.4.0.0/16")?;

    // A namespace's administrator has no right to the kind, which has no namespace.
    world.kubectl(&["create", "rolebinding", "team", "--clusterrole=cluster-admin", "--user=team"])?;
    let refusal = world.kubectl(&["--as=team", "delete", "connector", "office"]).unwrap_err();
    assert!(refusal.to_string().contains("Forbidden"), "{refusal}");
    world.check_nothing_leaked()
}

#[test]
fn a_revoked_route_and_another_clusters_service_range_are_not_approved() -> Result<()> {
    let world = with_service_range(Server::TAILSCALE)?;
    world.add_cluster_dns()?;
    let _staging = world.tailnet.join("staging", &["tag:k8s"])?;
    world.tailnet.approve_routes("staging", &["126.1.0.0/16"])?;
    let router = json!({"clusterServices": true, "advertiseRoutes": ["10.1.0.0/16"]});
    world.kube.apply("Connector", "office", json!({"spec": {"subnetRouter": router}}))?;
    world.wait_for_connector("office", "Ready", "RoutesOverlap", "126.1.0.0/16 of device staging")?;
    assert_eq!(world.tailnet.approved_routes("office-connector")?, ["10.1.0.0/16"]);

    // The edit makes the operator read the device at once.
    world.tailnet.approve_routes("staging", &[])?;
    world.tailnet.approve_routes("office-connector", &[])?;
    world.set_subnets(&["10.1.0.0/16", "10.2.0.0/16"])?;
    world.wait_for_connector("office", "Ready", "ApprovalRevoked", "10.1.0.0/16")?;
    assert_eq!(world.tailnet.approved_routes("office-connector")?, ["10.2.0.0/16", "126.0.0.0/7"]);
    world.tailnet.approve_routes("office-connector", &["10.1.0.0/16", "10.2.0.0/16", "126.0.0.0/7"])?;
    world.wait_for_connector("office", "Ready", "Serving", "10.1.0.0/16")
}

#[test]
fn split_dns_gets_only_the_clusters_domain_and_loses_it_with_the_last_connector() -> Result<()> {
    let world = with_service_range(Server::TAILSCALE)?;
    let nameserver = world.add_cluster_dns()?;
    world.tailnet.lab_api.set(&json!({"SplitDNS": {"corp.test": ["10.0.0.53"]}}))?;
    for name in ["first", "second"] {
        world.kube.apply("Connector", name, json!({"spec": {"subnetRouter": {"clusterServices": true}}}))?;
        world.wait_for_connector(name, "Ready", "Serving", "126.0.0.0/7")?;
    }
    world.kube.delete("Connector", "first")?;
    world.wait_until_gone("first-connector")?;
    assert_eq!(world.tailnet.get(SPLIT_DNS)?, json!({"corp.test": ["10.0.0.53"], "svc.lab.test": [nameserver]}));
    world.kube.delete("Connector", "second")?;
    world.wait_until_gone("second-connector")?;
    assert_eq!(world.tailnet.get(SPLIT_DNS)?, json!({"corp.test": ["10.0.0.53"]}));

    world.tailnet.lab_api.set(&json!({"SplitDNS": {"svc.lab.test": ["10.0.0.54"]}}))?;
    world.kube.apply("Connector", "late", json!({"spec": {"subnetRouter": {"clusterServices": true}}}))?;
    world.wait_for_connector("late", "Ready", "Degraded", "10.0.0.54")?;
    world.kube.delete("Connector", "late")?;
    world.wait_until_gone("late-connector")?;
    assert_eq!(world.tailnet.get(SPLIT_DNS)?["svc.lab.test"], json!(["10.0.0.54"]));
    Ok(())
}

#[test]
fn on_headscale_routes_are_approved_and_the_status_has_the_dns_config() -> Result<()> {
    let server = Server::from_env();
    let is_mock = matches!(server, Server::Mock(_));
    let world = with_service_range(if is_mock { Server::Mock("headscale-0.29") } else { server })?;
    let nameserver = world.add_cluster_dns()?;
    let spec = json!({"exitNode": true, "subnetRouter": {"clusterServices": true}});
    world.kube.apply("Connector", "office", json!({"spec": spec}))?;
    world.wait_for_connector("office", "DNSReady", "SplitDNSMissing", &format!("svc.lab.test: [{nameserver}]"))?;
    world.wait_for_connector("office", "Ready", "Degraded", "0.0.0.0/0")?;
    world.wait_for_approved(&["0.0.0.0/0", "126.0.0.0/7", "::/0"])?;
    if is_mock {
        world.tailnet.lab_api.set(&json!({"SplitDNS": {"svc.lab.test": [nameserver]}}))?;
        world.wait_for_connector("office", "DNSReady", "SplitDNSSet", "svc.lab.test")?;
    }
    Ok(())
}

#[test]
fn each_pod_has_a_host_that_belongs_to_its_ordinal() -> Result<()> {
    let world = World::light(&["deviceRetention=0s"])?;
    let metadata = json!({"annotations": {"tailport.dev/expose": "pods"}});
    let spec = json!({"clusterIP": "None", "selector": {"app": "db"}, "ports": [{"port": 7000}]});
    world.apply("Service", "data/db", json!({"metadata": metadata, "spec": spec}))?;
    world.wait_for_reason("Service", "data/db", "tailport.dev/Ready", "StatefulSetNotFound")?;
    let scale = |replicas: u8| {
        let template =
            json!({"metadata": {"labels": {"app": "db"}}, "spec": {"containers": [{"name": "db", "image": "db"}]}});
        let spec = json!({"serviceName": "db", "replicas": replicas, "selector": {"matchLabels": {"app": "db"}}, "template": template});
        world.apply("StatefulSet", "data/db", json!({"spec": spec}))
    };
    scale(2)?;
    world.patch_routes(json!({"leader.80": "db-1.db.data.svc:7000"}))?;
    let message = world.wait_for_reason("Service", "data/db", "tailport.dev/Ready", "NoEndpoints")?;
    assert!(message.contains("no ready pod db-0"), "{message}");

    // A pod has no address that a slice could list here, so this checks the hosts. The example has the traffic.
    for host in ["data-db-0", "data-db-1", "leader"] {
        world.wait_for_device(host, "Synced")?;
    }
    let first = world.tailnet.device("data-db-0")?;
    world.kube.delete("StatefulSet", "data/db")?;
    world.wait_for_event("data/db", &["StatefulSetNotFound", "the last good route stays"])?;
    scale(1)?;
    world.wait_until_gone("data-db-1")?;
    assert_eq!(world.tailnet.device("data-db-0")?, first);
    Ok(())
}

#[test]
fn a_connector_that_moves_withdraws_no_route() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.replicas=1"])?;
    world.tailnet.lab_api.set(&json!({"WithdrawalRevokes": true}))?;
    let spec = json!({"approveRoutes": false, "subnetRouter": {"advertiseRoutes": ["10.1.0.0/16"]}});
    world.kube.apply("Connector", "office", json!({"spec": spec}))?;
    eventually("an admin approves", || world.tailnet.approve_routes("office-connector", &["10.1.0.0/16"]))?;
    world.wait_for_connector("office", "Ready", "Serving", "10.1.0.0/16")?;
    world.replace_pod("tailport-default-0")?;
    world.wait_for_host("office-connector", "Serving")?;
    assert_eq!(world.tailnet.approved_routes("office-connector")?, ["10.1.0.0/16"]);
    Ok(())
}
