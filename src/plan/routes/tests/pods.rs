use super::*;
use crate::model::Endpoints;
use crate::plan::fixtures as f;

impl Cluster {
    fn headless(&mut self, annotations: &Value) -> &mut Self {
        let spec = json!({"selector": {"a": "b"}, "clusterIP": "None", "ports": [{"port": 1}]});
        let service = json!({"metadata": metadata("a/db", 0, annotations), "spec": spec});
        self.services.insert("a/db".into(), from_value(service).unwrap());
        self
    }

    fn stateful_set(&mut self, spec: &Value) -> &mut Self {
        self.stateful_sets = vec![f::object("a/pg", &json!({"spec": {"serviceName": "db"}}), &json!({"spec": spec}))];
        self
    }
}

#[test]
fn each_ordinal_has_a_host_that_dials_only_its_pod() {
    let mut cluster = Cluster::default();
    let endpoint =
        |pod, address, ready| json!({"hostname": pod, "addresses": [address], "conditions": {"ready": ready}});
    let slice = json!({
        "metadata": {"labels": f::slice_labels("db")}, "addressType": "IPv4", "ports": [{"port": 9}],
        "endpoints": [endpoint("pg-3", "10.1.0.3", true), endpoint("pg-4", "10.1.0.4", false)],
    });
    cluster.slices = vec![f::object("a/db", &slice, &json!({}))];
    cluster.headless(&json!({"expose": " Pods"})).stateful_set(&json!({"replicas": 2, "ordinals": {"start": 3}}));
    cluster.reconcile().expect(&["a-pg-3:1 pg-3.db.a.svc:1", "a-pg-4:1 pg-4.db.a.svc:1"], &[]);
    let endpoints = cluster.hosts.values().map(|host| host.routes[0].backend().unwrap().endpoints.clone());
    assert!(endpoints.eq([Endpoints::Addresses(vec!["10.1.0.3:9".parse().unwrap()]), Endpoints::Unavailable]));

    cluster.headless(&json!({"expose": "pods", "hostname": "db"})).stateful_set(&json!({}));
    cluster.reconcile().expect(&["db-0:1 pg-0.db.a.svc:1"], &[]);
}

#[test]
fn a_typo_or_a_missing_stateful_set_removes_no_pods_host() {
    let (mut cluster, pods) = (Cluster::default(), json!({"expose": "pods"}));
    let routes = ["a-pg-0:1 pg-0.db.a.svc:1", "a-pg-1:1 pg-1.db.a.svc:1"];
    cluster.headless(&pods).stateful_set(&json!({"replicas": 2})).reconcile();
    cluster.headless(&json!({"expose": "pod"})).reconcile().expect(&routes, &["or pods"; 2]);
    cluster
        .headless(&pods)
        .stateful_set(&json!({"replicas": i32::MAX}))
        .reconcile()
        .expect(&routes, &["LimitReached"; 2]);
    cluster.stateful_sets.clear();
    cluster.reconcile().expect(&routes, &["StatefulSetNotFound"; 2]);
}

#[test]
fn pods_count_against_a_tenants_names_and_quota() {
    let tenant = json!({"namespaceSelector": {}, "hostnames": ["$(namespace)-*"], "maxHosts": 1});
    let mut cluster = Cluster { default_group: Some(json!({"tenants": [tenant]})), ..Cluster::default() };
    cluster.headless(&json!({"expose": "pods", "hostname": "db"})).stateful_set(&json!({"replicas": 2}));
    cluster.reconcile().expect(&[], &["may not use the name db-0", "may not use the name db-1"]);
    cluster
        .headless(&json!({"expose": "pods"}))
        .reconcile()
        .expect(&["a-pg-0:1 pg-0.db.a.svc:1"], &["quota of 1 hosts"]);
}
