//! Measures how each planner's time grows with its input. It is a measurement and not a test, so it runs only on request:
//! `cargo test --lib planner_costs -- --ignored --nocapture`.

use std::collections::BTreeSet;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ConfigMap, Service};
use serde_json::{Value, json};

use super::devices::{self, Assessment, Listing, View};
use super::direct::{self, security_rules};
use super::egress::{self, dns};
use super::fixtures::{self as f, at};
use super::routes::{self, backend::Catalog};
use crate::crd::{StoredIdentity, TailnetHost};
use crate::model::{Device, Presence, Protocol};
use crate::plan::fixtures::POLICY;
use crate::source::egress::EgressService;
use crate::source::{Rank, Reader};

/// Builds an input of the given size, and returns the shortest time of a few runs.
static NO_RETENTION: LazyLock<devices::removal::Retention> = LazyLock::new(<_>::default);

type Planner = fn(u16) -> Duration;

fn fastest<T>(mut run: impl FnMut() -> T) -> Duration {
    let time = |_| {
        let start = Instant::now();
        black_box(run());
        start.elapsed()
    };
    (0..5).map(time).min().unwrap()
}

/// Times a pass in which the hosts were planned from `before`, and the Services have changed to `services`.
fn routes_pass(lines: &Value, before: &[Arc<Service>], services: &[Arc<Service>]) -> Duration {
    let (policy, main) = (f::policy(), f::object::<ConfigMap>("main", &json!({"data": lines}), &json!({})));
    let plan = |services: &[Arc<Service>], snapshot: &routes::Snapshot| {
        let mut reader = Reader::new(&policy.namespace, &policy.shared_host, false);
        reader.read_config_map(&main, Rank::Main(Protocol::Tcp));
        for service in services {
            reader.read_service(service);
        }
        routes::plan(reader.requests, &policy, snapshot, at(0))
    };
    let group = f::group("default", &json!({"status": {"wireguardPorts": {"port": 1, "endPort": 1000}}}));
    let catalog = Catalog::new(services, &[], &BTreeSet::new());
    let mut snapshot = routes::Snapshot { groups: f::by_name(&[group]), catalog, ..<_>::default() };
    let hosts = plan(before, &snapshot).hosts.into_iter();
    snapshot.hosts = hosts.map(|(name, spec)| (name.clone(), Arc::new(TailnetHost::new(&name, spec)))).collect();
    fastest(|| plan(services, &snapshot))
}

/// Builds `count` annotated Services, each in its own namespace.
fn annotated(count: u16, annotations: impl Fn(u16) -> Value, spec: &Value) -> Vec<Arc<Service>> {
    (1..=count)
        .map(|n| f::service(&format!("n{n}/db"), &json!({"metadata": {"annotations": annotations(n)}, "spec": spec})))
        .collect()
}

fn lines(count: u16) -> Duration {
    let lines = (0..count).map(|n| (format!("h{}.{}", n / 10, n % 10 + 1), "db:5432")).collect();
    routes_pass(&lines, &[], &[f::service("db", &json!({}))])
}

fn misspelt_hosts(count: u16) -> Duration {
    let named = |host| {
        annotated(
            count,
            |n| json!({"tailport.dev/expose": "true", "tailport.dev/hostname": format!("{host}{n}")}),
            &json!({}),
        )
    };
    routes_pass(&json!({}), &named("h"), &named("_"))
}

fn conflicts_on_one_host(count: u16) -> Duration {
    let lines = (1..=count).map(|n| (format!("db.{n}"), "db:5432")).collect();
    let services =
        annotated(count, |_| json!({"tailport.dev/expose": "true", "tailport.dev/hostname": "db"}), &json!({}));
    routes_pass(&lines, &[], &services)
}

fn refused_on_the_shared_host(count: u16) -> Duration {
    let services =
        annotated(count, |n| json!({format!("tailport.dev/tcp-service-{n}"): "sql"}), &json!({"selector": null}));
    routes_pass(&json!({}), &[], &services)
}

fn egress_and_dns(count: u16) -> Duration {
    let services =
        annotated(count, |n| json!({"tailport.dev/tailnet-target": format!("t{n}")}), &json!({"selector": null}));
    let services = EgressService::read_all(&services);
    let group =
        |routes: &Value| f::group("default", &json!({"spec": {"type": "egress"}, "status": {"egressRoutes": routes}}));
    let pods = f::by_name(&[f::pod("tailport-default-0", &json!({}))]);
    let groups = f::by_name(&[group(&json!([]))]);
    let mut snapshot = egress::EgressSnapshot {
        policy: &POLICY,
        groups,
        hosts: Vec::new(),
        pods,
        namespace_labels: <_>::default(),
        identity_owners: <_>::default(),
        handed_to: <_>::default(),
    };
    let routes = json!(egress::plan(&services, &snapshot, at(0)).routes["default"]);
    let reports: Value =
        (0..count).map(|n| json!({"listenPort": 11_000 + n, "dnsName": format!("t{n}.tail.test")})).collect();
    let spec = json!({"domain": "tail.test", "egress": {"replica": "tailport-default-0", "routes": routes}});
    snapshot.hosts = vec![f::host("default-0", &json!({"spec": spec, "status": {"proxy": {"egress": reports}}}))];
    let groups = [group(&routes)];
    snapshot.groups = f::by_name(&groups);
    let trusted = &services.iter().map(|service| service.source.namespace.clone()).collect();
    let edge_nodes: Vec<_> = (0..count).map(|n| f::node(&format!("edge{n}"), "192.0.2.1")).collect();
    let records = dns::DnsInputs {
        namespace: "op",
        trusted,
        services: &services,
        groups: &groups,
        hosts: &snapshot.hosts,
        edge_nodes: &edge_nodes,
        other_nodes: &[],
        hosts_file: "",
    };
    fastest(|| (egress::plan(&services, &snapshot, at(0)), dns::plan(&records)))
}

fn direct_paths(count: u16) -> Duration {
    let class =
        f::class("direct", &json!({"staticEndpoints": {"nodePort": {"ports": [{"port": 30_000, "endPort": 32_000}]}}}));
    let hosts: Vec<_> =
        (1..=count).map(|n| f::host(&format!("h{n}"), &json!({"spec": {"wireguardPort": n}}))).collect();
    let snapshot = direct::PathInputs {
        class_of: [("default".to_owned(), Ok(Some(class)))].into(),
        nodes: (0..count).map(|n| f::node(&format!("n{n}"), "192.0.2.1")).collect(),
        ..<_>::default()
    };
    fastest(|| direct::plan(&hosts, &snapshot))
}

fn firewall_rules(count: u16) -> Duration {
    let spec =
        json!({"nodeName": "n", "hostNetwork": true, "containers": [{"name": "c", "ports": [{"containerPort": 1}]}]});
    let pods: Vec<_> = (0..count)
        .map(|n| f::pod(&format!("p{n}"), &json!({"spec": spec, "status": {"hostIP": "10.0.0.4"}})))
        .collect();
    let plan = |group: &Value| security_rules::plan(group, &pods, "cluster", &"*".parse().unwrap());
    let group = plan(&json!({"properties": {}})).group.unwrap();
    fastest(|| plan(&group))
}

/// Each host's name is taken by another device, and the tailnet has 40 devices for each host.
fn device_steps(count: u16) -> Duration {
    let identity = devices::tests::identity(1);
    let device = |name: String, machine_key: String| Device {
        id: "1".into(),
        name,
        domain: None,
        machine_key,
        tags: "tag:k8s".parse().unwrap(),
        presence: Presence::Online,
    };
    let own = identity.usable_machine_key().unwrap();
    let others = (0..u32::from(count) * 40).map(|n| device(format!("h{n}"), n.to_string()));
    let devices: Vec<_> = others.chain([device("renamed".into(), own.clone())]).collect();
    let spec = json!({"spec": {"owner": "ns", "key": {"machineKey": own, "credentials": "ours"}}});
    let hosts: Vec<_> = (0..count).map(|n| f::host(&format!("h{n}"), &spec)).collect();
    let (identity, answers, machine_keys) = (&StoredIdentity::Present(identity), <_>::default(), &BTreeSet::new());
    fastest(|| {
        let listing = Listing::new(devices.clone(), at(0));
        let view = View::Listed(&listing, &answers);
        let tailnet = Assessment::of(hosts.iter().map(|host| (&**host, false)), view, "ours");
        let facts = |host| devices::DeviceFacts {
            renamed_from: None,
            host,
            identity,
            ephemeral: false,
            view,
            tailnet,
            credentials: "ours",
            machine_keys,
            registered_at: None,
            deadline: None,
            namespace: "op",
            retention: &NO_RETENTION,
            reclaim_after: None,
            now: at(0),
        };
        hosts.iter().map(|host| devices::decide(&facts(host))).collect::<Vec<_>>()
    })
}

#[test]
#[ignore = "a measurement"]
fn planner_costs() {
    let planners: [(&str, Planner, u16); 8] = [
        ("ConfigMap lines", lines, 5000),
        ("Services with a misspelt host", misspelt_hosts, 500),
        ("conflicts on one host", conflicts_on_one_host, 1000),
        ("refused Services on the shared host", refused_on_the_shared_host, 1000),
        ("egress ports and DNS records", egress_and_dns, 1000),
        ("hosts with static endpoints, and nodes", direct_paths, 500),
        ("Azure rules", firewall_rules, 200),
        ("hosts whose name is taken", device_steps, 500),
    ];
    for (name, planner, limit) in planners {
        let [usual, tenth, full] = [limit / 100, limit / 10, limit].map(planner);
        println!("{name:40} {limit:5}: {usual:9.1?} {tenth:9.1?} {full:9.1?}  x{:.1}", full.div_duration_f64(tenth));
    }
}
