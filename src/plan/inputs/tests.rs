//! What a plan keeps or closes when its inputs change, or cannot be read.

mod golden;

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use kube::ResourceExt;
use serde_json::{Value, json};

use self::golden::{assign_egress_ports, from_json, running, statuses};
use super::{Inputs, by_name};
use crate::crd::{EgressRoute, Undecodable, Unread};
use crate::inspect::Report;
use crate::inspect::fixtures::{self, NOW, settings};
use crate::model::{Problem, Reason};
use crate::plan::routes::Plan;

const TEAM_LINE: &str = "
{apiVersion: v1, kind: Service, metadata: {name: db, namespace: b}, spec: {selector: {app: db}, ports: [{port: 80}]}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: routes, namespace: b, labels: {tailport.dev/services: tcp}}
data: {db.80: 'db:80'}
";

#[test]
fn the_commands_show_that_an_identity_keeps_a_name_for_its_owner() {
    let identity = "
apiVersion: v1
kind: Secret
type: tailport.dev/identity
metadata: {name: tailport-id-db, namespace: tailport, annotations: {tailport.dev/owner: a}}";
    let report = Report::of(&fixtures::inputs(&format!("{TEAM_LINE}---{identity}")), &settings(), NOW);
    assert_eq!(report.problems.iter().map(|problem| problem.reason).collect::<Vec<_>>(), [Reason::HostTaken]);
    assert_eq!(report.routes.iter().map(|row| row.state).collect::<Vec<_>>(), [Reason::Refused]);
}

#[test]
fn a_typo_keeps_the_route_of_the_plan_before() {
    let (before, typo) = (fixtures::plan(TEAM_LINE), TEAM_LINE.replace("db:80", "db"));
    assert!(fixtures::plan(&typo).granted.is_empty());
    assert_eq!(fixtures::plan_after(&typo, &before.hosts).granted.len(), 1);
}

#[test]
fn a_handover_moves_and_reserves_the_device_of_an_egress_service() {
    let manifests = |owner: &str, namespaces: &[&str]| {
        let services = namespaces.iter().map(|namespace| {
            format!(
                "{{apiVersion: v1, kind: Service, spec: {{clusterIP: 10.0.0.1, ports: [{{port: 80}}]}}, metadata: {{name: out,
                  namespace: {namespace}, annotations: {{tailport.dev/tailnet-target: db, tailport.dev/hostname: dialer}}}}}}"
            )
        });
        let group = "{apiVersion: tailport.dev/v1alpha1, kind: ProxyGroup, metadata: {name: out}, spec: {type: egress, allowedNamespaces: {}}}";
        let main = format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: tcp-services, namespace: tailport, annotations: {{owner.tailport.dev/dialer: '{owner}'}}}}}}"
        );
        services.chain([group.to_owned(), main]).collect::<Vec<_>>().join("\n---\n")
    };
    let mut hosts = BTreeMap::new();
    for (handed_to, namespaces, expected) in [
        ("b", &["a"][..], None),
        ("", &["a"], Some(("a", false))),
        ("", &["a", "b"], Some(("a", false))),
        ("b", &["a", "b"], Some(("b", true))),
        ("", &["a", "b"], Some(("b", false))),
    ] {
        let mut inputs = fixtures::inputs(&manifests(handed_to, namespaces));
        inputs.hosts = fixtures::stored(&hosts);
        assign_egress_ports(&mut inputs);
        hosts = inputs.plan(&settings(), NOW).plan.hosts;
        let host = hosts.get("dialer");
        assert_eq!(host.map(|spec| (spec.owner.as_str(), spec.handed_over)), expected, "{handed_to:?} {namespaces:?}");
        let dialling = host.iter().flat_map(|spec| &spec.egress).flat_map(|egress| &egress.routes);
        assert!(dialling.map(EgressRoute::namespace).eq(expected.map(|(owner, _)| owner)));
    }
}

fn sample(name: &str) -> String {
    fs::read_to_string(format!("{}/tests/samples/plan/{name}.yaml", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn a_host_that_cannot_be_written_says_so_on_all_its_sources() {
    for (name, host, expected) in [
        ("team-lines", "cluster", &["ConfigMap a/routes"][..]),
        ("services", "db", &["Service a/exposed"]),
        ("ingresses", "site", &["Ingress a/admin", "Ingress a/site"]),
        ("connectors", "exit", &["Connector out"]),
        ("gateway", "a-web", &["Gateway a/web", "HTTPRoute a/admin", "TCPRoute a/sql"]),
    ] {
        let inputs = fixtures::inputs(&sample(name));
        let mut plan = inputs.plan(&settings(), NOW).plan;
        let stored = fixtures::stored(&plan.hosts);
        inputs.report_unwritten(&mut plan, &[(host.to_owned(), "it is too large".to_owned())].into(), &settings());
        let hosts: Vec<_> = stored.iter().map(|host| Arc::new(running(host, 1))).collect();
        let statuses = statuses(&inputs, &plan, &by_name(&hosts));
        for source in expected {
            let is_told = |one: &Problem| one.source.uid == *source && one.fault.reason == Reason::HostNotWritten;
            assert!(plan.problems.iter().any(is_told), "{source}");
            // A ConfigMap has only its Events.
            let status = statuses[*source].to_string();
            assert!(source.starts_with("ConfigMap") || status.contains("HostNotWritten"), "{source}: {status}");
        }
    }
}

fn undecodable(kind: &str, metadata: Value, spec: Value) -> Unread {
    let (api_version, cause) = ("v1".to_owned(), "spec.port is not valid".to_owned());
    let object = Undecodable {
        api_version,
        kind: kind.to_owned(),
        metadata: from_json(metadata),
        spec,
        status: Value::Null,
        cause,
    };
    Unread { objects: vec![Arc::new(object)], ..Unread::default() }
}

fn unreadable(namespace: &str) -> Unread {
    Unread { namespaces: [(namespace.to_owned(), Some("forbidden".to_owned()))].into(), ..Unread::default() }
}

#[test]
fn a_host_keeps_its_device_while_what_may_ask_for_it_cannot_be_read() {
    let (before, named) = (fixtures::plan(TEAM_LINE), |namespace, name| json!({"namespace": namespace, "name": name}));
    for (unread, is_kept) in [
        (Unread::default(), false),
        (unreadable("b"), true),
        (unreadable("deleted"), false),
        (undecodable("Gateway", named(Some("b"), "web"), Value::Null), true),
        (undecodable("Gateway", named(Some("c"), "web"), Value::Null), false),
        (undecodable("GatewayClass", named(None, "own"), Value::Null), true),
        (undecodable("ProxyGroup", named(None, "default"), Value::Null), true),
        (undecodable("ProxyGroup", named(None, "other"), Value::Null), false),
    ] {
        let mut hosts = before.hosts.clone();
        // The host has no routes left in the second pass.
        for _ in 0..2 {
            let inputs =
                Inputs { hosts: fixtures::stored(&hosts), config_maps: Vec::new(), ..fixtures::inputs(TEAM_LINE) };
            let plan = inputs.with_unread(&unread).plan(&settings(), NOW).plan;
            let db = &plan.hosts["db"];
            assert_eq!(db.unclaimed_since.is_none() || db.kept_because.is_some(), is_kept, "{unread:?}");
            assert!(plan.granted.is_empty());
            hosts = plan.hosts;
        }
    }
}

/// Plans twice, and checks that the second plan changes nothing.
fn settled(inputs: &Inputs, before: &Plan) -> Plan {
    let next =
        |plan: &Plan| Inputs { hosts: fixtures::stored(&plan.hosts), ..inputs.clone() }.plan(&settings(), NOW).plan;
    let (second, third) = (next(before), next(&next(before)));
    assert_eq!(json!(second.hosts), json!(third.hosts));
    third
}

#[test]
fn an_unreadable_namespace_keeps_its_port_on_the_shared_host() {
    let yaml = sample("team-lines");
    let plan = settled(&fixtures::inputs(&yaml).with_unread(&unreadable("a")), &fixtures::plan(&yaml));
    let [route] = &plan.hosts["cluster"].routes[..] else { panic!("it has not one route") };
    assert_eq!((route.source.to_string(), route.is_open()), ("ConfigMap a/routes".to_owned(), false));
    assert!(plan.granted.iter().map(|grant| &*grant.key).eq(["own.80"]));
}

/// Namespace b restricts /admin of a Service that namespace a also serves.
const GUARD: &str = "
{apiVersion: v1, kind: Service, metadata: {name: app, namespace: a}, spec: {selector: {app: app}, ports: [{port: 80}]}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: web, namespace: a}
spec:
  gatewayClassName: tailport
  listeners: [{name: http, protocol: HTTP, port: 80, allowedRoutes: {namespaces: {from: All}}}]
---
apiVersion: gateway.networking.k8s.io/v1beta1
kind: ReferenceGrant
metadata: {name: b, namespace: a}
spec: {from: [{group: gateway.networking.k8s.io, kind: HTTPRoute, namespace: b}], to: [{group: '', kind: Service}]}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: all, namespace: a}
spec: {parentRefs: [{name: web}], rules: [{backendRefs: [{name: app, port: 80}]}]}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: admin, namespace: b, annotations: {tailport.dev/allow: 'tag:admin'}}
spec:
  parentRefs: [{name: web, namespace: a}]
  rules: [{matches: [{path: {value: /admin}}], backendRefs: [{name: app, namespace: a, port: 80}]}]
";

#[test]
fn the_guard_of_an_unreadable_namespace_still_hides_its_paths() {
    let plan = settled(&fixtures::inputs(GUARD).with_unread(&unreadable("b")), &fixtures::plan(GUARD));
    let [guard] = &plan.hosts["a-web"].guards[..] else { panic!("it has not one guard") };
    assert!(guard.audience.is_nobody() && guard.by_name && json!(guard).to_string().contains("/admin"), "{guard:?}");
}

#[test]
fn a_route_that_does_not_decode_admits_nobody_even_if_it_was_never_served() {
    let mut inputs = fixtures::inputs(GUARD);
    let routes = &mut Arc::make_mut(&mut inputs.gateway_api).http_routes;
    let mut admin = json!(*routes.extract_if(.., |route| route.name_any() == "admin").next().unwrap());
    admin["spec"]["rules"][0]["timeouts"] = json!("of a later type");
    let unread = undecodable("HTTPRoute", admin["metadata"].take(), admin["spec"].take());
    let inputs = inputs.with_unread(&unread);

    let plan = inputs.plan(&settings(), NOW).plan;
    for plan in [&plan, &settled(&inputs, &fixtures::plan(GUARD))] {
        let sets = plan.hosts["a-web"].routes[0].spec.rule_sets();
        let rules: Vec<_> =
            sets.flat_map(|set| &set.rules).map(|rule| (json!(rule.matches), rule.admits_nobody())).collect();
        assert!(rules.iter().all(|(matches, is_closed)| matches.to_string().contains("/admin") == *is_closed));
        assert_eq!(rules.len(), 2);
        let refusal = plan.gateway_api.routes["HTTPRoute b/admin"].attachments[0].refusal.clone();
        assert!(refusal.unwrap().message.contains("cannot read HTTPRoute b/admin"));
    }
}

#[test]
fn a_policy_that_does_not_decode_closes_its_backend() {
    let reaches =
        |inputs: &Inputs| json!(inputs.plan(&settings(), NOW).plan.hosts).to_string().contains("10.96.0.2:443");
    let mut inputs = fixtures::inputs(&sample("gateway"));
    assert!(reaches(&inputs));
    let mut policy = json!(*Arc::make_mut(&mut inputs.gateway_api).policies.remove(0));
    assert!(!reaches(&inputs.with_unread(&undecodable(
        "BackendTLSPolicy",
        policy["metadata"].take(),
        policy["spec"].take()
    ))));
}
