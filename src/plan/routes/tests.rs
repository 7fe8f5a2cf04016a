mod connectors;
mod exposed;
mod format;
mod http;
mod pods;
mod retention;
mod size;
mod tenants;

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::Ingress;
use serde_json::{Value, from_value, json};

use super::*;
use crate::model::{Protocol, Reason, SourceKind, SourceRef};
use crate::source::ingress::Classes;
use crate::source::{Rank, Reader};

/// The sources, and the hosts that repeated planning has made from them.
#[derive(Default)]
struct Cluster {
    /// By `namespace/name`. A ConfigMap named `main` is a main ConfigMap.
    config_maps: BTreeMap<String, ConfigMap>,
    services: BTreeMap<String, Service>,
    ingresses: BTreeMap<String, Arc<Ingress>>,
    connectors: Vec<Arc<crate::crd::Connector>>,
    stateful_sets: Vec<Arc<StatefulSet>>,
    network: Option<super::connectors::ServiceNetwork>,
    slices: Vec<Arc<EndpointSlice>>,
    /// More fields for the default group's spec.
    default_group: Option<Value>,
    hosts: BTreeMap<String, TailnetHostSpec>,
    /// Each identity's owner, by host.
    identities: BTreeMap<String, String>,
    /// Empty if all namespaces are watched.
    watched: BTreeSet<String>,
    problems: Vec<String>,
}

fn metadata(name: &str, age: i64, annotations: &Value) -> Value {
    let (namespace, short) = name.split_once('/').unwrap();
    let annotations: BTreeMap<_, _> = annotations
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| (if key.contains('/') { key.clone() } else { format!("tailport.dev/{key}") }, value))
        .collect();
    let created = Timestamp::from_second(1000 - age).unwrap().to_string();
    json!({"namespace": namespace, "name": short, "uid": name, "creationTimestamp": created, "annotations": annotations, "labels": {"tailport.dev/services": "tcp"}})
}

impl Cluster {
    fn config_map(&mut self, name: &str, age: i64, annotations: &Value, data: &Value) -> &mut Self {
        self.config_maps.insert(
            name.into(),
            from_value(json!({"metadata": metadata(name, age, annotations), "data": data})).unwrap(),
        );
        self
    }

    fn lines(&mut self, name: &str, age: i64, data: &Value) -> &mut Self {
        self.config_map(name, age, &Value::Null, data)
    }

    fn service(&mut self, name: &str, annotations: &Value) -> &mut Self {
        let spec = json!({"selector": {"a": "b"}, "clusterIP": "10.0.0.1", "ports": [{"port": 1}, {"port": 2}]});
        self.services.insert(
            name.into(),
            from_value(json!({"metadata": metadata(name, 0, annotations), "spec": spec})).unwrap(),
        );
        self
    }

    fn plan_once(&self) -> Plan {
        let policy = Policy {
            namespace: "op".into(),
            shared_host: "cluster".parse().unwrap(),
            default_tags: "tag:k8s".parse().unwrap(),
            control_server: ControlServer::default(),
            ingress_nginx: false,
            retention: std::time::Duration::from_hours(72),
        };
        let open = json!({"type": "ingress", "allowedNamespaces": {}, "allowedTags": ["tag:a", "tag:b"]});
        let far = json!({"type": "ingress", "allowedNamespaces": {}, "controlServer": {"credentialsSecret": "far"}});
        let mut default = open.clone();
        let fields = self.default_group.iter().flat_map(|spec| spec.as_object().unwrap().clone());
        default.as_object_mut().unwrap().extend(fields);
        let groups = [("default", default), ("open", open), ("closed", json!({"type": "ingress"})), ("far", far)];
        let services: Vec<_> = self.services.values().cloned().map(Arc::new).collect();
        let snapshot = Snapshot {
            groups: groups
                .map(|(name, spec)| (name.to_owned(), Arc::new(ProxyGroup::new(name, from_value(spec).unwrap()))))
                .into(),
            hosts: self
                .hosts
                .iter()
                .map(|(name, spec)| (name.clone(), Arc::new(TailnetHost::new(name, spec.clone()))))
                .collect(),
            catalog: Catalog::new(&services, &self.slices, &self.watched),
            namespace_labels: from_value(json!({"a": {"team": "a"}})).unwrap(),
            identity_owners: self.identities.clone(),
            gateway_api: Arc::default(),
            network: self.network.clone(),
            ..Snapshot::default()
        };
        let mut reader = Reader::new(&policy.namespace, &policy.shared_host, false);
        for (name, config_map) in &self.config_maps {
            reader.read_config_map(
                config_map,
                if name.ends_with("/main") { Rank::Main(Protocol::Tcp) } else { Rank::Team },
            );
        }
        reader.read_connectors(&self.connectors);
        reader.read_stateful_sets(&self.stateful_sets);
        for service in &services {
            reader.read_service(service);
        }
        reader.read_ingresses(
            &self.ingresses.values().cloned().collect::<Vec<_>>(),
            &Classes::new(Some("tailport"), &[]),
        );
        let mut plan = plan(reader.requests, &policy, &snapshot, Timestamp::UNIX_EPOCH);
        plan.problems.extend(reader.problems);
        plan
    }

    /// Plans, and checks that planning again would change nothing.
    fn reconcile(&mut self) -> &mut Self {
        let plan = self.plan_once();
        self.hosts = plan.hosts;
        let relevant = plan
            .problems
            .iter()
            .filter(|problem| ![Reason::ServiceNotFound, Reason::NoEndpoints].contains(&problem.fault.reason));
        self.problems =
            relevant.map(|problem| format!("{} {} {problem}", problem.source, problem.fault.reason)).collect();
        assert_eq!(self.plan_once().hosts, self.hosts, "a plan must be a fixed point: {:#?}", self.config_maps);
        self
    }

    fn end_retention(&mut self) -> &mut Self {
        self.hosts.retain(|_, host| host.unclaimed_since.is_none());
        self.reconcile()
    }

    fn routes(&self) -> Vec<String> {
        self.hosts
            .iter()
            .flat_map(|(name, host)| {
                host.routes
                    .iter()
                    .map(move |route| format!("{name}:{} {}", route.key.listener.port, route.spec.backend_name()))
            })
            .collect()
    }

    #[track_caller]
    fn expect(&self, routes: &[&str], problems: &[&str]) {
        assert_eq!(self.routes(), routes, "{:#?}", self.problems);
        assert_eq!(self.problems.len(), problems.len(), "{:#?}", self.problems);
        for (problem, words) in self.problems.iter().zip(problems) {
            assert!(words.split("...").all(|word| problem.contains(word)), "{problem}");
        }
    }
}

#[test]
fn the_oldest_new_claim_wins_but_never_takes_a_served_route() {
    let mut cluster = Cluster::default();
    cluster.lines("a/young", 1, &json!({"80": "x:1"})).lines("b/old", 2, &json!({"80": "x:1"})).reconcile();
    cluster.expect(&["cluster:80 b/x:1"], &["a/young PortTaken...ConfigMap b/old"]);
    cluster.lines("a/young", 3, &json!({"80": "x:1", "81": "x:1"})).reconcile();
    cluster.expect(&["cluster:80 b/x:1", "cluster:81 a/x:1"], &["a/young PortTaken"]);
}

#[test]
fn a_main_config_map_takes_a_whole_host_and_keeps_it_through_retention() {
    let mut cluster = Cluster::default();
    cluster.lines("a/team", 9, &json!({"db.1": "x:1", "db.2": "x:2"})).reconcile();
    cluster.lines("op/main", 1, &json!({"DB.1": "a/x:1"})).reconcile();
    cluster.expect(&["db:1 a/x:1"], &["a/team HostTaken \"db.2\"...ConfigMap op/main"]);
    cluster
        .lines("op/main", 1, &json!({}))
        .reconcile()
        .expect(&[], &["kept for namespace op", "kept for namespace op"]);
    cluster.end_retention().expect(&["db:1 a/x:1", "db:2 a/x:2"], &[]);
}

#[test]
fn equal_claims_do_not_conflict_and_keys_that_differ_in_case_do() {
    let mut cluster = Cluster::default();
    cluster
        .lines("a/one", 2, &json!({"db.1": "x:1", "DB.1": "x:2"}))
        .lines("a/two", 1, &json!({"db.1": "a/x:2"}))
        .reconcile();
    cluster.expect(&["db:1 a/x:2"], &["a/one PortTaken \"db.1\"...(DB.1)"]);
}

#[test]
fn the_first_claim_sets_the_group_and_tags_and_a_later_claim_inherits_them() {
    let mut cluster = Cluster::default();
    cluster
        .config_map("a/young", 1, &json!({"proxy-group": "open", "tags": "tag:a"}), &json!({"db.1": "x:1"}))
        .reconcile();
    cluster
        .lines("a/old", 9, &json!({"db.2": "x:1"}))
        .config_map("a/rival", 8, &json!({"tags": "tag:b"}), &json!({"db.3": "x:1"}))
        .reconcile();
    cluster.expect(&["db:1 a/x:1", "db:2 a/x:1"], &["a/rival HostDisagrees...tags tag:a, set by ConfigMap a/young"]);
    assert_eq!(
        (cluster.hosts["db"].group.as_str(), &cluster.hosts["db"].tags[..]),
        ("open", &["tag:a".to_owned()][..])
    );
}

#[test]
fn only_main_config_maps_set_the_shared_hosts_group_and_tags() {
    let mut cluster = Cluster::default();
    cluster
        .config_map("a/team", 1, &json!({"tags": "tag:a"}), &json!({"1": "x:1"}))
        .lines("b/team", 1, &json!({"2": "x:1"}))
        .reconcile();
    cluster.expect(&["cluster:2 b/x:1"], &["a/team HostDisagrees...the main ConfigMaps"]);
    cluster.config_map("op/main", 1, &json!({"proxy-group": "closed"}), &json!({"3": "b/x:1"})).reconcile();
    cluster.expect(&["cluster:3 b/x:1"], &["b/team NotAllowed...allowedNamespaces", "a/team HostDisagrees"]);
}

#[test]
fn a_refused_claim_does_not_hold_a_name() {
    let mut cluster = Cluster::default();
    cluster.config_map("a/old", 9, &json!({"proxy-group": "closed"}), &json!({"db.1": "x:1"})).lines(
        "b/young",
        1,
        &json!({"db.1": "x:1"}),
    );
    cluster.reconcile().expect(&["db:1 b/x:1"], &["a/old NotAllowed"]);
}

#[test]
fn a_typo_in_the_value_the_tags_or_the_group_keeps_the_route() {
    for (annotations, value) in
        [(json!({}), "x"), (json!({}), "b/x:1"), (json!({"tags": "a"}), "x:2"), (json!({"proxy-group": "nope"}), "x:2")]
    {
        let mut cluster = Cluster::default();
        cluster
            .config_map("a/team", 1, &json!({"proxy-group": "open", "tags": "tag:a"}), &json!({"db.1": "x:1"}))
            .reconcile();
        cluster.config_map("a/team", 1, &annotations, &json!({"db.1": value})).reconcile();
        cluster.expect(&["db:1 a/x:1"], &["last good route stays"]);
        assert_eq!((cluster.hosts["db"].group.as_str(), cluster.hosts["db"].tags.len()), ("open", 1));
    }
}

#[test]
fn a_claim_with_no_group_follows_its_owner_to_another_tailnet() {
    let mut cluster = Cluster::default();
    cluster.config_map("a/old", 2, &json!({"proxy-group": "far"}), &json!({"db.1": "x:1"})).lines(
        "a/young",
        1,
        &json!({"db.2": "x:1"}),
    );
    cluster.lines("b/team", 1, &json!({"db.1": "x:1"})).reconcile();
    let far =
        format!("db.{}", ControlServer { credentials_secret: "far".into(), ..ControlServer::default() }.tailnet());
    cluster.expect(&["db:1 b/x:1", &format!("{far}:1 a/x:1"), &format!("{far}:2 a/x:1")], &[]);
}

#[test]
fn a_host_stops_at_its_limit_and_keeps_what_it_has() {
    let mut cluster = Cluster::default();
    let lines =
        |ports: std::ops::RangeInclusive<u16>| ports.map(|port| (format!("db.{port}"), "a/x:1")).collect::<Value>();
    cluster.lines("op/main", 1, &lines(2..=1001)).reconcile().lines("op/main", 1, &lines(1..=1001)).reconcile();
    assert_eq!((cluster.hosts["db"].routes.len(), cluster.hosts["db"].routes[0].key.listener.port), (1000, 2));
    assert!(
        matches!(&cluster.problems[..], [only] if only.contains("\"db.1\"") && only.contains("limit of 1000 routes"))
    );
}

impl Cluster {
    /// A cluster with the host `db`, which has a device and belongs to this ConfigMap.
    fn with_device(config_map: &str) -> Self {
        let mut cluster = Self::default();
        cluster.lines(config_map, 1, &json!({"db.1": "a/x:1"})).reconcile();
        cluster.hosts.get_mut("db").unwrap().key = Some(crate::crd::KeyRecord::default());
        cluster
    }

    fn hand_over(&mut self, config_map: &str, host: &str, namespace: &str) -> &mut Self {
        let annotations = self.config_maps.get_mut(config_map).unwrap().metadata.annotations.get_or_insert_default();
        annotations.insert(format!("owner.tailport.dev/{host}"), namespace.into());
        self
    }

    fn kept_because(&mut self) -> &str {
        let host = &self.reconcile().hosts["db"];
        assert!(host.unclaimed_since.is_some());
        host.kept_because.as_deref().unwrap_or_default()
    }
}

#[test]
fn a_host_is_kept_while_its_owner_still_asks_for_it_or_cannot_be_seen() {
    let refused = json!({"proxy-group": "closed"});
    let mut cluster = Cluster::with_device("a/team");
    assert!(cluster.config_map("a/team", 1, &refused, &json!({"db.1": "x:1"})).kept_because().contains("a/team"));
    assert!(cluster.lines("a/team", 1, &json!({"db.l": "x:1"})).kept_because().contains("\"db.l\""));
    cluster.lines("a/team", 1, &json!({"db.1": "x:1"}));
    cluster.config_maps.get_mut("a/team").unwrap().metadata.labels =
        from_value(json!({"tailport.dev/services": "tpc"})).unwrap();
    assert!(cluster.kept_because().contains("a/team"));

    cluster.config_maps.clear();
    cluster.watched.insert("op".into());
    assert!(cluster.kept_because().contains("watchNamespaces"));
    cluster.watched.clear();
    cluster.hosts.get_mut("db").unwrap().unclaimed_since.as_mut().unwrap().0 = Timestamp::MIN;
    let others = json!({"db.1": "x:1", "db.l": "x:1"});
    assert_eq!(cluster.lines("b/team", 1, &others).kept_because(), "", "another tenant cannot keep it");
    assert_eq!(
        cluster.hosts["db"].unclaimed_since.as_ref().unwrap().0,
        Timestamp::UNIX_EPOCH,
        "its retention starts now"
    );
}

#[test]
fn only_a_main_config_map_hands_a_host_over() {
    let mut cluster = Cluster::with_device("op/main");
    cluster.lines("a/team", 1, &json!({"db.2": "x:1"})).lines("b/team", 2, &json!({"db.3": "x:1"}));
    cluster.hand_over("b/team", "db", "b").hand_over("op/main", "db", "a").reconcile();
    assert_eq!(cluster.routes(), ["db:1 a/x:1"], "the main lines serve until they go");

    assert!(
        cluster.lines("op/main", 1, &json!({})).hand_over("op/main", "db", "a_").kept_because().contains("not valid")
    );
    assert!(cluster.hand_over("op/main", "db", "c").kept_because().contains("namespace c"));
    cluster
        .hand_over("op/main", "db", "a")
        .reconcile()
        .expect(&["db:2 a/x:1"], &["b/team HostTaken", "b/team NotAllowed"]);
    let host = &cluster.hosts["db"];
    assert!(host.owner == "a" && host.handed_over && !host.main && host.key.is_some());
    assert_eq!(cluster.lines("a/team", 1, &json!({})).kept_because(), "", "the team may remove what it was given");
}

fn random_edit(cluster: &mut Cluster, random: &mut fastrand::Rng) {
    let mut pick = |choices: &[&'static str]| *random.choice(choices).unwrap();
    let mut annotations = json!({});
    for (key, choices) in [
        ("proxy-group", &["", "", "", "open", "closed", "far", "nope"][..]),
        ("tags", &["", "", "", "tag:a", "tag:b", "tag:no", "bad"]),
    ] {
        annotations[key] = pick(choices).into();
    }
    match pick(&["lines", "lines", "lines", "service", "delete"]) {
        "lines" => {
            let keys = ["1", "2", "db.1", "db.2", "web.1", "a-x.1", "bad"];
            let data: Value = (0..2)
                .map(|_| (pick(&keys), pick(&["x:1", "x:1", "x:2", "a/x:1", "y:1::PROXY", "oops", ""])))
                .collect();
            let name = pick(&["op/main", "op/team", "a/one", "a/three", "b/second"]);
            cluster.config_map(name, name.len().try_into().unwrap(), &annotations, &data);
        }
        "service" => {
            annotations[pick(&["expose", "tcp-service-1", "tcp-service-2"])] = pick(&["true", "1", "2"]).into();
            annotations["hostname"] = pick(&["", "", "db", "b@d"]).into();
            cluster.service(pick(&["a/x", "b/x"]), &annotations);
        }
        _ => {
            let name = pick(&["op/main", "op/team", "a/one", "a/three", "b/second", "a/x", "b/x"]);
            cluster.config_maps.remove(name);
            cluster.services.remove(name);
        }
    }
}

/// The order of edits may decide only who wins a conflict, which last good routes are kept, and which hosts are in
/// retention.
#[test]
fn any_order_of_edits_ends_where_a_fresh_install_does() {
    let mut compared = 0;
    for seed in 0..1500 {
        let (mut random, mut cluster) = (fastrand::Rng::with_seed(seed), Cluster::default());
        for _ in 0..random.usize(1..10) {
            random_edit(&mut cluster, &mut random);
            cluster.reconcile();
        }
        cluster.end_retention();
        for host in cluster.hosts.values() {
            for route in host.routes.iter().filter(|route| route.source.name != "main") {
                let namespace = route.source.namespace.as_ref().unwrap();
                let target = route.spec.service().unwrap();
                assert!(namespace == "op" || target.namespace == *namespace, "seed {seed}: {host:#?}");
                assert!(host.hostname == "cluster" || host.owner == *namespace, "seed {seed}: {host:#?}");
            }
        }

        let mut fresh = Cluster {
            config_maps: cluster.config_maps.clone(),
            services: cluster.services.clone(),
            ..Cluster::default()
        };
        fresh.reconcile();
        let problems = [&cluster.problems[..], &fresh.problems].concat();
        let history_matters = |host: &str| {
            let has_conflict = ["Taken", "HostDisagrees"].iter().any(|word| {
                problems.iter().any(|problem| {
                    problem.contains(word)
                        && (problem.contains(&format!("host {host}")) || problem.contains("another tailnet"))
                })
            });
            has_conflict
                || cluster.hosts.values().filter(|spec| spec.hostname == host).flat_map(|spec| &spec.routes).any(
                    |route| {
                        route.problem.is_some()
                            && problems.iter().any(|problem| {
                                problem.starts_with(&route.source.to_string()) && problem.contains("last good")
                            })
                    },
                )
        };
        let anyone = SourceRef { kind: SourceKind::Service, namespace: None, name: String::new() };
        let comparable = |cluster: &Cluster| {
            let mut hosts = cluster.hosts.clone();
            hosts.retain(|_, host| !history_matters(&host.hostname));
            // Of equal claims, the route names the one that came first.
            hosts.values_mut().flat_map(|host| &mut host.routes).for_each(|route| route.source = anyone.clone());
            hosts
        };
        assert_eq!(comparable(&cluster), comparable(&fresh), "seed {seed}: {problems:#?}");
        compared += comparable(&fresh).len();
    }
    assert!(compared > 1000, "only {compared} hosts were compared");
}
