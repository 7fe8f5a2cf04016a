use serde_json::{Value, json};

use super::*;
use crate::plan::fixtures::{self as f, POLICY, at};

fn egress_service(name: &str, target: &str, cluster_ip: &str) -> Arc<k8s_openapi::api::core::v1::Service> {
    let metadata = json!({"annotations": {"tailport.dev/tailnet-target": target}});
    f::service(name, &json!({"metadata": metadata, "spec": {"selector": null, "clusterIP": cluster_ip}}))
}

fn route(service: &str, listen_port: u16) -> Value {
    json!({"service": service, "servicePort": 5432, "protocol": "TCP", "listenPort": listen_port, "target": "db", "targetPort": 5432})
}

fn egress_group(routes: &Value) -> Arc<ProxyGroup> {
    f::group("default", &json!({"spec": {"type": "egress"}, "status": {"egressRoutes": routes}}))
}

fn snapshot(group: &Arc<ProxyGroup>, hosts: Vec<Arc<TailnetHost>>) -> EgressSnapshot<'static> {
    let (groups, pods) =
        (f::by_name(std::slice::from_ref(group)), f::by_name(&[f::pod("tailport-default-0", &json!({}))]));
    EgressSnapshot {
        policy: &POLICY,
        groups,
        hosts,
        pods,
        namespace_labels: BTreeMap::new(),
        identity_owners: BTreeMap::new(),
        handed_to: BTreeMap::new(),
    }
}

#[test]
fn a_port_stays_with_its_service_and_is_not_reused_for_a_while() {
    let mut group = egress_group(&json!([]));
    for (names, minute, expected) in [
        (&["b", "c"][..], 0, "op/b:11000 op/c:11001"),
        (&["a", "c"], 1, "op/c:11001 op/a:11002"),
        (&["a", "d"], 10, "op/a:11002 op/d:11003"),
        (&["a", "c"], 11, "op/c:11001 op/a:11002"),
        (&["e"], 12, "op/e:11000"),
    ] {
        let services: Vec<_> = names.iter().map(|name| egress_service(name, "db", "10.0.0.1")).collect();
        let routes = &plan(&EgressService::read_all(&services), &snapshot(&group, Vec::new()), at(minute * 60)).routes
            ["default"];
        let active = routes.iter().filter(|route| route.released_at.is_none());
        assert_eq!(
            active.map(|route| format!("{}:{}", route.service, route.listen_port)).collect::<Vec<_>>().join(" "),
            expected
        );
        group = egress_group(&json!(routes));
    }
}

#[test]
fn a_service_serves_once_a_ready_replica_reports_its_route() {
    let routes = json!([route("op/db", 11_000)]);
    let reported = json!({"egress": [{"listenPort": 11_000}]});
    for (target, cluster_ip, report, reason, endpoints) in [
        ("db", "10.0.0.1", &reported, Reason::Serving, 1),
        ("d b", "10.0.0.1", &reported, Reason::Degraded, 1),
        ("db", "10.0.0.1", &json!({}), Reason::Connecting, 1),
        (
            "db",
            "10.0.0.1",
            &json!({"egress": [{"listenPort": 11_000, "problem": "offline"}]}),
            Reason::TargetUnreachable,
            1,
        ),
        ("db", "10.0.0.1", &json!({"login": "Starting"}), Reason::NoReplica, 0),
        ("db", "fd00::1", &reported, Reason::UnsuitableService, 0),
    ] {
        let spec = json!({"egress": {"replica": "tailport-default-0", "routes": routes}});
        let hosts = vec![f::host("default-0", &json!({"spec": spec, "status": {"proxy": report}}))];
        let services = EgressService::read_all(&[egress_service("db", target, cluster_ip)]);
        let plan = plan(&services, &snapshot(&egress_group(&routes), hosts), at(0));
        assert_eq!((plan.conditions["db"].reason, plan.slices[0].endpoints.len()), (reason, endpoints), "{report}");
        assert_eq!(json!(plan.slices[0].ports), json!([{"name": "sql", "port": 11_000, "protocol": "TCP"}]));
    }
}

fn reporting(egress: &Value) -> Arc<TailnetHost> {
    f::host("default-0", &json!({"status": {"proxy": {"egress": egress}}}))
}

#[test]
fn a_target_has_a_record_from_when_it_is_found_until_it_is_missed() {
    let report = |name: Value| json!([{"listenPort": 11_000, "dnsName": name}]);
    let record = "10.0.0.1 db\n";
    for (before, reports, expected) in [
        ("", vec![json!([])], ""),
        ("", vec![report(Value::Null)], ""),
        ("", vec![report(json!("earlier-target.test"))], ""),
        ("", vec![report(Value::Null), report(json!("db.test"))], record),
        (record, vec![json!([])], record),
        (record, vec![report(Value::Null)], ""),
    ] {
        let (records, _) = dns::plan(&dns::DnsInputs {
            namespace: "op",
            trusted: &["op".to_owned()].into(),
            services: &EgressService::read_all(&[egress_service("db", "db", "10.0.0.1")]),
            groups: &[egress_group(&json!([route("op/db", 11_000)]))],
            hosts: &reports.iter().map(reporting).collect::<Vec<_>>(),
            hosts_file: before,
            edge_nodes: &[],
            other_nodes: &[],
        });
        assert_eq!(records.hosts_file(), expected, "{before:?} {reports:?}");
    }
}

#[test]
fn a_service_is_for_its_own_namespace_and_those_that_it_lists() {
    let long = (0..150).map(|number| format!("n{number}")).collect::<Vec<_>>().join(",");
    for (name, allow_from, expected, problems) in [
        ("a/db", None, "a", 0),
        ("a/db", Some("C, b\nb"), "a b c", 0),
        ("a/db", Some("b, *"), "any", 0),
        ("a/db", Some("b, team-*"), "a", 1),
        ("a/db", Some(long.as_str()), "a", 1),
        ("a/db", Some("unwatched"), "a unwatched", 1),
        ("op/db", None, "any", 0),
        ("op/db", Some("b"), "b op", 0),
        ("op/db", Some(" "), "op", 0),
        ("op/db", Some("b/c"), "op", 1),
    ] {
        let mut service = egress_service(name, "db", "10.0.0.1");
        let annotation = allow_from.map(|list| (names::ALLOW_FROM.to_owned(), list.to_owned()));
        Arc::make_mut(&mut service).annotations_mut().extend(annotation);
        let mut services = EgressService::read_all(&[service]);
        services[0].check_callers_are_watched(&["op", "a", "b", "c"].map(String::from).into());
        let plan = plan(&services, &snapshot(&egress_group(&json!([])), Vec::new()), at(0));
        let allowed = match callers::AllowedCallers::of(&plan.routes["default"][0], "op") {
            callers::AllowedCallers::Any => "any".to_owned(),
            callers::AllowedCallers::PodsOf(namespaces) => Vec::from_iter(namespaces).join(" "),
        };
        assert_eq!((allowed.as_str(), plan.problems.len()), (expected, problems), "{name} {allow_from:?}");
    }
}

#[test]
fn only_trusted_namespaces_get_dns_records_and_the_operators_wins() {
    let services =
        [("a/db", "10.0.0.1"), ("op/db", "10.0.0.2"), ("stranger/db", "10.0.0.3"), ("op/node-edge", "10.0.0.4")];
    let routes: Vec<_> = services[..3].iter().zip(11_000..).map(|((name, _), port)| route(name, port)).collect();
    let (records, problems) = dns::plan(&dns::DnsInputs {
        namespace: "op",
        trusted: &["a".to_owned(), "op".to_owned()].into(),
        services: &EgressService::read_all(&services.map(|(name, address)| egress_service(name, "db", address))),
        groups: &[egress_group(&json!(routes))],
        hosts: &[reporting(&(11_000..11_003).map(|port| json!({"listenPort": port, "dnsName": "db.test"})).collect())],
        hosts_file: "",
        edge_nodes: &[f::node("edge", "192.0.2.1")],
        other_nodes: &[f::node("core", "192.0.2.2")],
    });
    assert_eq!(records.hosts_file(), "192.0.2.2 core\n10.0.0.2 db\n10.0.0.4 edge\n");
    assert_eq!(problems.iter().map(|problem| problem.source.to_string()).collect::<Vec<_>>(), ["Service a/db"]);
}

#[test]
fn an_edge_nodes_service_keeps_the_ports_that_others_added() {
    let port = |name: &str, port: u16| json!({"name": name, "port": port, "protocol": "TCP"});
    let current =
        f::service("node-edge", &json!({"spec": {"ports": [port("dnat-1", 1), port("theirs", 2), port("dnat-3", 3)]}}));
    let service = edge::service("edge", Some(&current), &[(2, 2), (3, 30), (4, 4)].into(), None);
    let ports = service.spec.unwrap().ports.unwrap().into_iter().map(|port| json!([port.name, port.target_port]));
    assert_eq!(ports.collect::<Value>(), json!([["theirs", null], ["dnat-3", 30], ["dnat-4", 4]]));
}

#[test]
fn with_several_groups_an_edge_node_is_told_the_helm_value() {
    let mut snapshot = snapshot(&egress_group(&json!([])), Vec::new());
    snapshot.groups.insert("other".to_owned(), f::group("other", &json!({"spec": {"type": "egress"}})));
    let own = egress_service("db", "db", "10.0.0.1");
    let of_node = Arc::new(edge::service("edge-1", Some(&own), &edge::Ports::new(), None));
    for (service, setting) in [(own, names::PROXY_GROUP), (of_node, "edgeNodes.proxyGroup")] {
        let plan = plan(&EgressService::read_all(&[service]), &snapshot, at(0));
        assert!(plan.conditions["db"].message.ends_with(setting), "{}", plan.conditions["db"].message);
    }
}

#[test]
fn a_tenant_cannot_take_all_of_a_groups_ports() {
    let names = (0..1000).map(|number| format!("a/s{number}")).chain(["b/db".to_owned(), "op/db".to_owned()]);
    let services: Vec<_> = names.map(|name| egress_service(&name, "db", "10.0.0.1")).collect();
    let plan = plan(&EgressService::read_all(&services), &snapshot(&egress_group(&json!([])), Vec::new()), at(0));
    let count = |prefix| plan.routes["default"].iter().filter(|route| route.service.starts_with(prefix)).count();
    assert_eq!(["a/", "b/", "op/"].map(count), [800, 1, 1]);
}

#[test]
fn no_mistake_lends_a_service_another_identity_or_opens_it() {
    let proxy = EgressRoute { target: "*".to_owned(), ..serde_json::from_value(route("op/all", 11_000)).unwrap() };
    assert_ne!(callers::AllowedCallers::of(&proxy, "op"), callers::AllowedCallers::Any);

    let device = json!({"hostname": "own", "tags": ["tag:db"]});
    let mut routes = json!([route("op/db", 11_000)]);
    routes[0]["device"] = device;
    let spec = json!({"egress": {"replica": "", "routes": routes}});
    for (key, conditions, owner, expected) in [
        ("title", json!([]), "op", Reason::Serving),
        ("expose", json!([]), "op", Reason::HostDisagrees),
        ("host-name", json!([]), "op", Reason::InvalidAnnotation),
        ("title", json!([f::condition("DeviceSynced", false, "TagsRefused")]), "op", Reason::TagsRefused),
        ("title", json!([]), "other", Reason::HostTaken),
    ] {
        let mut service = Arc::unwrap_or_clone(egress_service("db", "db", "10.0.0.1"));
        let more = [("hostname", "own"), ("tags", "tag:db"), (key, "true")];
        service.annotations_mut().extend(more.map(|(key, value)| (format!("tailport.dev/{key}"), value.to_owned())));
        let status = json!({"conditions": conditions, "proxy": {"egress": [{"listenPort": 11_000}]}});
        let mut snapshot =
            snapshot(&egress_group(&routes), vec![f::host("own", &json!({"spec": spec, "status": status}))]);
        snapshot.identity_owners.insert("own".to_owned(), owner.to_owned());
        let plan = plan(&EgressService::read_all(&[Arc::new(service)]), &snapshot, at(0));
        let is_open = plan.slices.iter().any(|slice| !slice.endpoints.is_empty());
        assert_eq!((plan.conditions["db"].reason, is_open), (expected, expected == Reason::Serving), "{key}");
    }
}

#[test]
fn a_handed_device_needs_no_matching_name_and_counts_towards_its_new_owners_quota() {
    let egress = json!({"replica": "", "routes": []});
    let hosts = vec![f::host("db", &json!({"spec": {"owner": "old", "routes": null, "egress": egress}}))];
    let mut service = Arc::unwrap_or_clone(egress_service("new/out", "laptop", "10.0.0.1"));
    service.annotations_mut().insert(names::HOSTNAME.to_owned(), "db".to_owned());
    let services = EgressService::read_all(&[Arc::new(service)]);
    for (handed_to, max_hosts, expected) in [
        ("new", 1, "waiting for host db"),
        ("new", 0, "its quota of 0 hosts"),
        ("nwe", 1, "hands host db to namespace nwe"),
    ] {
        let tenants = json!([{"namespaceSelector": {}, "hostnames": ["$(namespace)-*"], "maxHosts": max_hosts}]);
        let group = f::group("default", &json!({"spec": {"type": "egress", "tenants": tenants}}));
        let mut snapshot = snapshot(&group, hosts.clone());
        snapshot.pods.clear();
        snapshot.handed_to.insert("db".to_owned(), handed_to.to_owned());
        let message = plan(&services, &snapshot, at(0)).conditions.into_values().next().unwrap().message;
        assert!(message.contains(expected), "{message}");
    }
}
