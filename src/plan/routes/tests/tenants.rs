//! What one namespace can and cannot do to the others.

use serde_json::{Value, from_value, json};

use super::{Cluster, random_edit};
use crate::model::{Endpoints, Route};
use crate::plan::fixtures as f;

fn lines(count: usize, key: impl Fn(usize) -> String) -> Value {
    (0..count).map(|number| (key(number), "x:1")).collect()
}

impl Cluster {
    fn with_default_group(spec: Value) -> Self {
        Self { default_group: Some(spec), ..Self::default() }
    }

    fn edit_service(&mut self, name: &str, spec: &Value) -> &mut Self {
        self.service(name, &Value::Null).services.get_mut(name).unwrap().spec = from_value(spec.clone()).unwrap();
        self
    }

    fn load_balancer(&mut self, name: &str, annotations: &Value, ports: u16, ranges: u16) -> &mut Self {
        let spec = self.service(name, annotations).services.get_mut(name).unwrap().spec.as_mut().unwrap();
        spec.load_balancer_class = Some("tailport.dev/tailnet".into());
        spec.ports = from_value((1..=ports).map(|port| json!({"port": port})).collect()).unwrap();
        spec.load_balancer_source_ranges = Some((0..ranges).map(|n| format!("100.64.{n}.0/24")).collect());
        self
    }

    fn count_routes(&self, namespace: &str) -> usize {
        let routes = self.hosts.values().flat_map(|host| &host.routes);
        routes.filter(|route| route.source.namespace.as_deref() == Some(namespace)).count()
    }
}

#[test]
fn a_tenant_that_fills_a_limit_leaves_room_for_small_tenants_and_administrators() {
    let floods: [(Value, usize, [&str; 2]); 3] = [
        (lines(5000, |n| format!("h{}.{}", n / 1000, n % 1000 + 1)), 4000, ["web.1", "db.1"]),
        (lines(500, |n| format!("h{n}.1")), 400, ["web.1", "db.1"]),
        (lines(1000, |n| (n + 3).to_string()), 800, ["1", "2"]),
    ];
    for (flood, admitted, [small, main]) in floods {
        let mut cluster = Cluster::default();
        cluster.lines("a/team", 9, &flood).reconcile();
        assert!(cluster.problems[0].contains("keeps the rest for other namespaces"), "{}", cluster.problems[0]);
        cluster.lines("b/team", 1, &json!({small: "x:1"})).lines("op/main", 1, &json!({main: "x:1"})).reconcile();
        assert_eq!(["a", "b", "op"].map(|namespace| cluster.count_routes(namespace)), [admitted, 1, 1]);
    }
}

#[test]
fn a_full_retention_list_loses_the_hosts_of_the_tenant_that_fills_it_and_refuses_no_name() {
    let mut cluster = Cluster::default();
    cluster.lines("b/team", 9, &json!({"first.1": "x:1"})).reconcile().lines("b/team", 9, &json!({})).reconcile();
    for round in 0..3 {
        cluster.lines("a/team", 9, &lines(390, |n| format!("h{round}-{n}.1"))).reconcile();
        assert_eq!((cluster.routes().len(), cluster.problems.len()), (390, 0));
    }
    let evicted: Vec<_> = cluster.hosts.values().filter(|host| host.evicted).collect();
    assert!(evicted.len() == 2 * 390 + 1 - 500 && evicted.iter().all(|host| host.owner == "a"));
}

#[test]
fn a_host_with_an_identity_is_admitted_to_a_full_group() {
    let mut cluster = Cluster::default();
    cluster.identities.insert("restored".into(), "a".into());
    cluster.lines("a/team", 9, &lines(400, |n| format!("h{n}.1"))).reconcile();
    cluster.lines("a/more", 1, &json!({"new.1": "x:1", "restored.1": "x:1"})).reconcile();
    assert!(cluster.hosts.contains_key("restored") && !cluster.hosts.contains_key("new"));
}

#[test]
fn the_first_rules_that_select_a_namespace_limit_its_names_and_tags() {
    let rules = json!({"namespaceSelector": {"matchLabels": {"team": "a"}}, "hostnames": ["$(namespace)-*", "Wiki"], "tags": ["tag:c"]});
    let mut cluster = Cluster::with_default_group(json!({"tenants": [rules, {"namespaceSelector": {}}]}));
    cluster.lines("a/team", 2, &json!({"a-db.1": "x:1", "wiki.1": "x:1", "db.1": "x:1", "1": "x:1"}));
    cluster.config_map("a/own-tag", 3, &json!({"tags": "tag:c"}), &json!({"a-c.1": "x:1"}));
    cluster.config_map("a/other-tag", 4, &json!({"tags": "tag:a"}), &json!({"a-a.1": "x:1"}));
    cluster.config_map("b/team", 1, &json!({"tags": "tag:a"}), &json!({"db.1": "x:1"})).reconcile();
    cluster.expect(
        &["a-c:1 a/x:1", "a-db:1 a/x:1", "db:1 b/x:1", "wiki:1 a/x:1"],
        &["may not use tag:a...spec.tenants", "name cluster...[a-*, Wiki]", "a/team NotAllowed...name db"],
    );
}

#[test]
fn an_invalid_selector_refuses_tenants_and_does_not_fall_through() {
    let invalid = json!({"matchExpressions": [{"key": "team", "operator": "Is"}]});
    let mut cluster = Cluster::with_default_group(json!({"tenants": [{"namespaceSelector": invalid}]}));
    cluster.lines("a/team", 1, &json!({"db.1": "x:1"})).reconcile().expect(&[], &["NotAllowed...spec.tenants[0]"]);
}

#[test]
fn quotas_apply_to_each_namespace_and_keep_what_is_served() {
    let quotas =
        |hosts, routes| json!({"tenants": [{"namespaceSelector": {}, "maxHosts": hosts, "maxRoutes": routes}]});
    let mut cluster = Cluster::with_default_group(quotas(1, 2));
    cluster.lines("a/team", 2, &json!({"db.1": "x:1", "db.2": "x:1", "db.3": "x:1"}));
    cluster.lines("b/team", 1, &json!({"1": "x:1", "web.1": "x:1", "wiki.1": "x:1"})).reconcile();
    let routes = ["cluster:1 b/x:1", "db:1 a/x:1", "db:2 a/x:1", "web:1 b/x:1"];
    cluster.expect(&routes, &["\"db.3\"...maxRoutes", "\"wiki.1\"...maxHosts"]);
    cluster.default_group = Some(quotas(0, 0));
    assert_eq!(cluster.reconcile().routes(), routes);
}

#[test]
fn a_host_in_retention_uses_no_quota_and_one_that_is_kept_does() {
    let mut cluster = Cluster::with_default_group(json!({"tenants": [{"namespaceSelector": {}, "maxHosts": 1}]}));
    for name in ["first", "second"] {
        cluster.lines("a/old", 2, &json!({format!("{name}.1"): "x:1"})).reconcile();
        cluster.expect(&[&format!("{name}:1 a/x:1")], &[]);
    }
    cluster.hosts.values_mut().for_each(|host| host.key = Some(<_>::default()));
    cluster.lines("a/young", 1, &json!({"first.1": "x:1"})).reconcile();
    cluster.expect(&["second:1 a/x:1"], &["a/young LimitReached"]);
    cluster.lines("a/old", 2, &json!({"third.1": "x:1"})).reconcile();
    cluster.expect(&["first:1 a/x:1"], &["a/old LimitReached"]);
}

#[test]
fn strict_backends_close_a_main_route_to_a_tenants_external_name() {
    for (spec, is_open) in
        [(json!({}), false), (json!({"strictBackends": false}), true), (json!({"allowExternalBackends": true}), true)]
    {
        let mut cluster = Cluster::with_default_group(spec);
        for service in ["a/x", "op/x"] {
            cluster.edit_service(service, &json!({"type": "ExternalName", "externalName": "example.com"}));
        }
        cluster.lines("op/main", 1, &json!({"db.1": "a/x:1", "db.2": "x:1"})).reconcile();
        assert_eq!(cluster.hosts["db"].routes.iter().map(Route::is_open).collect::<Vec<_>>(), [is_open, true]);
        assert_eq!(cluster.problems.len(), usize::from(!is_open), "{:?}", cluster.problems);
    }
}

#[test]
fn a_tenants_claims_do_not_reduce_the_endpoints_of_others() {
    let mut cluster = Cluster::default();
    let endpoints: Value = (0..200).map(|n| json!({"addresses": [format!("10.1.0.{n}")]})).collect();
    let slice = json!({"metadata": {"labels": f::slice_labels("x")}, "addressType": "IPv4", "endpoints": endpoints, "ports": [{"port": 1}]});
    cluster.slices.push(f::object("b/x", &slice, &json!({})));
    cluster.edit_service("b/x", &json!({"selector": {"a": "b"}, "clusterIP": "None", "ports": [{"port": 1}]}));
    cluster.lines("b/team", 1, &json!({"1": "x:1"}));
    for copy in 0..20 {
        cluster.lines(&format!("a/copy-{copy}"), 1, &lines(700, |n| (n + 2).to_string()));
    }
    let endpoints = &cluster.reconcile().hosts["cluster"].routes[0].backend().unwrap().endpoints;
    assert!(matches!(endpoints, Endpoints::Addresses(all) if all.len() == 200));
}

#[test]
fn source_ranges_are_limited_and_more_of_them_cut_no_route() {
    let mut cluster = Cluster::default();
    cluster.load_balancer("a/x", &json!({}), 1, 201).reconcile().expect(&[], &["LimitReached...200 source ranges"]);

    let shared = json!({"hostname": "cluster"});
    assert_eq!(cluster.load_balancer("a/x", &shared, 100, 1).reconcile().count_routes("a"), 100);
    assert_eq!(cluster.load_balancer("a/x", &shared, 100, 200).reconcile().count_routes("a"), 100);
}

#[test]
fn administrators_can_split_a_host_over_config_maps_in_the_operators_namespace() {
    let mut cluster = Cluster::default();
    cluster.lines("op/more", 9, &json!({"db.1": "b/x:1", "db.2": "b/x:1"}));
    cluster.lines("op/main", 1, &json!({"db.1": "a/x:1"})).reconcile();
    cluster.expect(&["db:1 a/x:1", "db:2 b/x:1"], &["op/more PortTaken"]);
}

#[test]
fn nothing_that_a_tenant_adds_changes_the_routes_of_others() {
    let served_to_others = |cluster: &Cluster| -> Vec<_> {
        let routes = cluster.hosts.iter().flat_map(|(name, host)| {
            host.routes.iter().map(move |route| (name.clone(), host.group.clone(), host.tags.clone(), route.clone()))
        });
        routes.filter(|(.., route)| route.spec.service().unwrap().namespace != "c").collect()
    };
    let mut compared = 0;
    for seed in 0..300 {
        let (mut random, mut cluster) = (fastrand::Rng::with_seed(seed), Cluster::default());
        for _ in 0..random.usize(1..10) {
            random_edit(&mut cluster, &mut random);
            cluster.reconcile();
        }
        let before = served_to_others(&cluster);

        // The tenant's objects are copies of random ones, and are older than all others.
        let mut copied = Cluster::default();
        (0..10).for_each(|_| random_edit(&mut copied, &mut random));
        for (number, config_map) in copied.config_maps.into_values().enumerate() {
            let copy = cluster.lines(&format!("c/{number}"), 500, &json!(config_map.data));
            copy.config_maps.get_mut(&format!("c/{number}")).unwrap().metadata.annotations =
                config_map.metadata.annotations;
        }
        for service in copied.services.into_values() {
            let copy = cluster.load_balancer("c/x", &Value::Null, random.u16(1..40), random.u16(0..250));
            copy.services.get_mut("c/x").unwrap().metadata.annotations = service.metadata.annotations;
        }
        if seed % 50 == 0 {
            cluster.lines("c/routes", 500, &lines(5000, |n| format!("h{}.{}", n % 600, n / 600 + 1)));
            cluster.lines("c/shared", 500, &lines(1000, |n| (n + 1).to_string()));
        }
        assert_eq!(served_to_others(cluster.reconcile()), before, "seed {seed}");
        compared += before.len();

        cluster.lines("new/main", 1, &json!({"new.1": "x:1"})).reconcile();
        assert!(cluster.hosts.contains_key("new"), "seed {seed}: {:#?}", cluster.problems);
    }
    assert!(compared > 300, "only {compared} routes were compared");
}
