//! Groups with `publishAs: Service`. The full lab's tests of TCP and UDP also run in that mode.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Lab, Server, eventually, throughout};
use serde_json::json;

use crate::faults::inject_fault_at;
use crate::support::{Session, World, condition, items, options, text};

const AS_SERVICES: [&str; 3] = ["defaultGroup.publishAs=Service", "deviceRetention=0s", "cluster.id=first"];

impl World {
    fn wait_for_services(&self, names: &[&str]) -> Result<()> {
        eventually(&format!("the Services are {names:?}"), || {
            let services = self.tailnet.services()?;
            ensure!(services.keys().eq(names), "they are {services:?}");
            Ok(())
        })
    }
}

#[test]
fn hosts_are_services_on_the_replicas_devices() -> Result<()> {
    let world = World::with_mock(&[&AS_SERVICES[..], &["uninstall.devices=delete"]].concat())?;
    let by_hand = json!({"name": "svc:theirs", "comment": "made by hand", "ports": ["tcp:80"]});
    world.tailnet.put_service(&by_hand)?;
    let theirs = world.tailnet.services()?.remove("theirs");
    world.add_service("data/db")?;
    world.add_web("data/web", 8000)?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"allow.tailport.dev/db.81": "tag:admin"}))?;
    let db = "data/db:7000";
    world.patch_routes(json!({"db.80": db, "db.81": db, "web.80": "data/web:web::HTTP", "theirs.80": db}))?;
    world.connect("db", 80, "data/db")?.echo()?;
    world.wait_until_refused("db", 82)?;
    assert!(world.try_connect("db", 81).is_err());
    let seen = world.wait_for_status("web", &["http://web/"], 200)?.seen()?;
    assert_eq!(seen["headers"]["Tailscale-User-Login"][0], "lab@tailnet.test");
    assert_eq!(world.wait_for_host("db", "Serving")?, "serving at db.tailnet.test");
    assert!(world.wait_for_host("theirs", "NameTaken")?.contains("is not tailport's"));
    assert_eq!(world.device_names()?, ["default-0", "default-1"]);

    let (_, report) = world.tailport(&["status"])?;
    let row = items(&report["routes"]).find(|row| row["address"] == "db.tailnet.test:80").unwrap();
    assert_eq!((text(&row["service"]), &row["tailnetIPs"]), ("svc:db", &world.tailnet.services()?["db"]["addrs"]));
    assert_eq!(world.tailport(&["doctor", "db"])?.0, 0);
    assert!(world.http_get(&world.leader()?, "/metrics")?.contains("tailport_services 2\n"));

    // Tailscale stores a replica's Services under a key that a Secret cannot have.
    let identity = "tailport/tailport-id-default-0";
    let machine_key = world.kube.get("Secret", identity)?["data"]["_machinekey"].take();
    world.kube.patch("Secret", identity, &json!({"data": {"_machinekey": null}}))?;
    eventually("the replica saves its identity again", || {
        ensure!(world.kube.get("Secret", identity)?["data"]["_machinekey"] == machine_key);
        Ok(())
    })?;

    // A pod reaches the Service too, whichever replica has it.
    world.tailnet.lab_api.set(&json!({"TaggedPeers": true}))?;
    world.apply_group("out", json!({"type": "egress", "replicas": 1}))?;
    let metadata = json!({"annotations": {"tailport.dev/tailnet-target": "svc:db"}});
    world.apply("Service", "tailport/remote", json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}}))?;
    world.wait_for_reason("Service", "tailport/remote", "tailport.dev/Ready", "Serving")?;
    let port = world.kube.get("ProxyGroup", "out")?["status"]["egressRoutes"][0]["listenPort"].to_string();
    let egress = format!("{}:{port}", text(&world.kube.get("Pod", "tailport/tailport-out-0")?["status"]["podIP"]));
    let addresses = world.laptop.addresses_of("db")?;
    for replica in ["tailport-default-0", "tailport-default-1"] {
        world.replace_pod(replica)?;
        world.connect("db", 80, "data/db")?;
        eventually("egress follows", || Session::open(std::net::TcpStream::connect(&egress)?)?.echo())?;
    }
    assert_eq!(world.laptop.addresses_of("db")?, addresses);
    // A device cannot stand in for a Service that does not exist.
    world.annotate("Service", "tailport/remote", json!({"tailport.dev/tailnet-target": "SVC:laptop"}))?;
    let message = world.wait_for_reason("Service", "tailport/remote", "tailport.dev/Ready", "TargetUnreachable")?;
    assert!(message.contains("svc:laptop"), "{message}");

    world.annotate(
        "ConfigMap",
        "tailport/tcp-services",
        json!({"tags.tailport.dev/db": "tag:db", "tailport.dev/funnel": "true"}),
    )?;
    world.patch_routes(json!({"web.443": "data/web:web::HTTPS", "theirs.80": null}))?;
    world.wait_for_event("tailport/tcp-services", &["NotAllowed", "Funnel needs a device"])?;
    eventually("the Service has the new tags", || {
        ensure!(world.tailnet.services()?["db"]["tags"] == json!(["tag:db"]));
        Ok(())
    })?;
    world.wait_until_gone("theirs")?;
    world.check_nothing_leaked()?;
    world.uninstall()?;
    assert_eq!(world.tailnet.services()?.into_values().collect::<Vec<_>>(), theirs.as_slice());
    assert_eq!(world.device_names()?, [""; 0]);
    Ok(())
}

#[test]
fn a_name_changes_its_mode_only_when_asked_and_a_removed_service_is_retained() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.replicas=1"])?;
    world.apply_group("many", json!({"publishAs": "Service", "replicas": 1}))?;
    assert!(world.kube.patch("ProxyGroup", "many", &json!({"spec": {"publishAs": null}})).is_err());
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.wait_until_serving("db")?;
    for (group, was, services) in [("many", "device", &["db"][..]), ("default", "Tailscale Service", &[])] {
        let before = eventually("the laptop knows it", || world.laptop.addresses_of("db"))?;
        world.annotate("ConfigMap", "tailport/tcp-services", json!({"proxy-group.tailport.dev/db": group}))?;
        world.wait_for_event("tailport/tcp-services", &[&format!("still a {was}"), "tailport.dev/remove=true"])?;
        world.connect("db", 80, "data/db")?;
        assert_eq!(world.laptop.addresses_of("db")?, before);
        world.annotate("TailnetHost", "tailport/db", json!({"tailport.dev/remove": "true"}))?;
        world.wait_for_services(services)?;
        world.wait_for_device("db", if group == "many" { "Published" } else { "Synced" })?;
        world.connect("db", 80, "data/db")?;
    }

    world.annotate("ConfigMap", "tailport/tcp-services", json!({"proxy-group.tailport.dev/kept": "many"}))?;
    world.patch_routes(json!({"kept.80": "data/db:7000"}))?;
    let mut session = world.connect("kept", 80, "data/db")?;
    let service = world.tailnet.services()?.remove("kept");
    world.patch_routes(json!({"kept.80": null}))?;
    assert!(world.wait_for_host("kept", "Unclaimed")?.contains("its Tailscale Service will be deleted at"));
    assert!(session.echo().is_err());
    world.patch_routes(json!({"kept.80": "data/db:7000"}))?;
    world.connect("kept", 80, "data/db")?;
    assert_eq!(world.tailnet.services()?.remove("kept"), service);
    Ok(())
}

#[test]
fn a_replica_that_an_admin_revoked_stays_revoked() -> Result<()> {
    let world = World::with_mock(&[&AS_SERVICES[..], &["defaultGroup.replicas=1"]].concat())?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.wait_for_host("db", "Serving")?;
    let replica = world.tailnet.device("default-0")?.id;
    let approval = format!("/tailnet/-/services/svc:db/device/{replica}/approved");

    world.tailnet.post(&approval, &json!({"approved": false}))?;
    assert!(world.wait_for_host("db", "ApprovalRevoked")?.contains(&replica));
    world.crash_leader()?;
    world.patch_routes(json!({"next.80": "data/db:7000"}))?;
    world.wait_for_host("next", "Serving")?;
    world.uninstall()?;
    world.install(&[&AS_SERVICES[..], &["defaultGroup.replicas=1"]].concat())?;
    world.wait_for_host("db", "ApprovalRevoked")?;
    assert_eq!(world.tailnet.get(&approval)?["approved"], false);

    world.tailnet.post(&approval, &json!({"approved": true}))?;
    world.wait_for_device("db", "Published")?;
    world.connect("db", 80, "data/db")?.echo()
}

#[test]
fn a_service_outlasts_an_admins_edits_and_its_deletion() -> Result<()> {
    let world = World::with_mock(&[&AS_SERVICES[..], &["defaultGroup.replicas=1"]].concat())?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.wait_for_host("db", "Serving")?;
    let mut edited = world.tailnet.services()?.remove("db").unwrap();
    (edited["comment"], edited["displayName"]) = (json!("Billing API"), json!("Billing"));
    world.tailnet.put_service(&edited)?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"tags.tailport.dev/db": "tag:db"}))?;
    edited["tags"] = json!(["tag:db"]);
    eventually("only the tags have changed", || {
        ensure!(world.tailnet.services()?["db"] == edited, "{}", world.tailnet.services()?["db"]);
        Ok(())
    })?;
    world.connect("db", 80, "data/db")?;

    world.tailnet.delete_service("db")?;
    world.crash_leader()?;
    world.wait_for_services(&["db"])?;
    assert_eq!(world.tailnet.services()?["db"]["addrs"][0], edited["addrs"][0]);
    world.connect("db", 80, "data/db")?.echo()
}

#[test]
fn a_capability_counts_only_where_the_tailnet_grants_it() -> Result<()> {
    let world = World::with_mock(&[&AS_SERVICES[..], &["defaultGroup.replicas=1"]].concat())?;
    world.add_web("data/web", 8000)?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"tailport.dev/allow": "cap:example.com/cap/web"}))?;
    world.patch_routes(json!({"granted.80": "data/web:web::HTTP", "other.80": "data/web:web::HTTP"}))?;
    for host in ["granted", "other"] {
        world.wait_for_host(host, "Serving")?;
    }
    let service = text(&world.tailnet.services()?["granted"]["addrs"][0]).to_owned();
    let replica = world.tailnet.device("default-0")?.addresses[0];
    let grant =
        json!({"Dsts": [format!("{service}/32"), format!("{replica}/32")], "CapMap": {"example.com/cap/web": [{}]}});
    world.tailnet.lab_api.set(&json!({"packetFilter": [
        {"SrcIPs": ["*"], "DstPorts": [{"IP": "*", "Ports": {"First": 0, "Last": 65535}}]},
        {"SrcIPs": ["*"], "CapGrant": [grant]},
    ]}))?;
    world.wait_for_status("granted", &["http://granted/"], 200)?;
    let reply = eventually("the other Service answers", || world.get("other", &["http://other/"]))?;
    assert_eq!(reply.status, 403);
    Ok(())
}

#[test]
fn two_clusters_share_a_name_and_one_is_lost() -> Result<()> {
    let first = World::with_mock(&[&AS_SERVICES[..], &["defaultGroup.replicas=1"]].concat())?;
    let second = World(Lab::light(&options(Server::TAILSCALE))?);
    let server = format!("loginServer={}", first.tailnet.login_server);
    let own = [&server, "cluster.id=second", "defaultGroup.hostnamePrefix=second", "defaultGroup.replicas=1"];
    second.install_and_wait(&[&AS_SERVICES[..], &own].concat())?;
    let share = |world: &World| world.kube.patch("ProxyGroup", "default", &json!({"spec": {"sharedHosts": ["d*"]}}));
    let comment = || Ok::<_, anyhow::Error>(text(&first.tailnet.services()?["db"]["comment"]).to_owned());

    first.add_service("first/db")?;
    second.add_service("second/db")?;
    share(&second)?;
    second.patch_routes(json!({"db.80": "second/db:7000"}))?;
    first.connect("db", 80, "second/db")?;
    first.patch_routes(json!({"db.80": "first/db:7000"}))?;
    assert!(first.wait_for_host("db", "NameTaken")?.contains("sharedHosts"));
    share(&first)?;
    first.wait_for_host("db", "Serving")?;
    assert_eq!(comment()?, "Managed by tailport: second (shared), first (shared)");

    // An installation that cannot serve one of a shared name's ports leaves the clients to the other.
    second.annotate("ConfigMap", "tailport/tcp-services", json!({"tls-secret.tailport.dev/db2": "missing"}))?;
    second.patch_routes(json!({"db2.80": "second/db:7000", "db2.443": "second/db:7000::TLS"}))?;
    second.wait_for_device("db2", "Published")?;
    first.patch_routes(json!({"db2.80": "first/db:7000"}))?;
    first.connect("db2", 80, "first/db")?;
    for world in [&second, &first] {
        world.patch_routes(json!({"db2.80": null, "db2.443": null}))?;
    }
    first.wait_for_services(&["db"])?;

    drop(second);
    first.connect("db", 80, "first/db")?;
    first.patch_routes(json!({"db.80": null}))?;
    first.wait_until_gone("db")?;
    assert_eq!(comment()?, "Managed by tailport: second (shared)");

    // What the manual says to do about a lost installation.
    first.patch_routes(json!({"db.80": "first/db:7000"}))?;
    first.wait_for_host("db", "Serving")?;
    let mut service = first.tailnet.services()?.remove("db").unwrap();
    service["comment"] = comment()?.replace("second (shared)", "").into();
    first.tailnet.put_service(&service)?;
    first.patch_routes(json!({"db.80": null}))?;
    first.wait_for_services(&[])
}

#[test]
fn without_services_or_their_scope_the_group_says_so() -> Result<()> {
    let headscale = World::on(Server::Mock("headscale-0.29"), &AS_SERVICES)?;
    headscale.add_service("data/db")?;
    headscale.patch_routes(json!({"db.80": "data/db:7000"}))?;
    assert!(headscale.wait_for_reason("ProxyGroup", "default", "Ready", "ServicesUnavailable")?.contains("publishAs"));
    headscale.wait_for_host("db", "ServicesUnavailable")?;
    headscale.patch_routes(json!({"db.80": null}))?;
    headscale.wait_until_gone("db")?;
    drop(headscale);

    let world = World(Lab::light(&options(Server::TAILSCALE))?);
    world.tailnet.lab_api.set(&json!({"Scopes": ["auth_keys", "devices:core"]}))?;
    world.install_and_wait(&AS_SERVICES)?;
    assert!(world.wait_for_reason("ProxyGroup", "default", "Ready", "PermissionMissing")?.contains("to services"));
    world.tailnet.lab_api.set(&json!({"Scopes": ["auth_keys", "devices:core", "services"]}))?;
    world.wait_for_reason("ProxyGroup", "default", "Ready", "Available")?;

    // Neither an error nor a plain 404 proves that a Service is gone.
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.wait_for_host("db", "Serving")?;
    world.tailnet.lab_api.inject(&json!([{"match": "^GET /api/v2/tailnet/-/services", "status": 404}]))?;
    world.crash_leader()?;
    world.wait_for_reason("ProxyGroup", "default", "Ready", "ServicesUnavailable")?;
    world.connect("db", 80, "data/db")?;
    world.patch_routes(json!({"db.80": null}))?;
    world.wait_for_claimed("db", false)?;
    throughout(Duration::from_secs(2), "the host stays", || world.host("db").map(drop))?;
    world.tailnet.lab_api.clear_faults()?;
    world.wait_for_services(&[])
}

#[test]
fn a_crash_at_any_write_leaks_no_service() -> Result<()> {
    let world = World::with_mock(&[&AS_SERVICES[..], &["defaultGroup.replicas=1"]].concat())?;
    world.add_service("data/db")?;
    world.wait_until_serving("default-0")?;
    for commits in [false, true] {
        let mut hits = [0; 2];
        for nth in 0.. {
            let host = format!("h{nth}-{commits}");
            let edit = |target: Option<&str>| world.patch_routes(json!({format!("{host}.80"): target}));
            let exists = || {
                let (services, object) = (world.tailnet.services()?, world.host(&host)?);
                ensure!(
                    services.keys().eq([&host]) && services[&host]["addrs"] == object["spec"]["service"]["addresses"]
                );
                ensure!(condition(&object, "Ready")["reason"] == "Serving", "{object}");
                Ok(())
            };
            let is_gone = || {
                ensure!(world.tailnet.services()?.is_empty() && world.host(&host).is_err());
                Ok(())
            };
            let create = inject_fault_at(&world, nth, commits, true, &|| edit(Some("data/db:7000")), &exists)?;
            let delete = inject_fault_at(&world, nth, commits, true, &|| edit(None), &is_gone)?;
            hits = [hits[0] + usize::from(create), hits[1] + usize::from(delete)];
            if !create && !delete {
                break;
            }
        }
        assert!(hits[0] >= 4 && hits[1] >= 3, "{hits:?}");
    }
    Ok(())
}
