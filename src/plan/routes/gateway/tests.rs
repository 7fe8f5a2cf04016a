use serde_json::{Value, json};

use super::*;
use crate::crd::TailnetHost;
use crate::crd::gateway_api::GatewayObjects;
use crate::model::Route;
use crate::plan::fixtures as f;
use crate::plan::routes::backend::Catalog;
use crate::plan::routes::{Plan, Snapshot, plan};
use crate::plan::status::gateway::{self as status, Serving};
use crate::source::Reader;

fn listener(name: &str, protocol: &str, port: u16, more: &Value) -> Value {
    let mut all =
        json!({"name": name, "protocol": protocol, "port": port, "allowedRoutes": {"namespaces": {"from": "All"}}});
    all.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    all
}

/// The Gateway `infra/web`.
fn with_gateway(listeners: &[Value], patch: &Value) -> GatewayObjects {
    let usual = json!({"spec": {"gatewayClassName": "tailport", "listeners": listeners}});
    GatewayObjects { gateways: vec![f::object("infra/web", &usual, patch)], ..GatewayObjects::default() }
}

fn with_http() -> GatewayObjects {
    with_gateway(&[listener("http", "HTTP", 80, &json!({"hostname": "*.example.com"}))], &json!({}))
}

fn route<K: serde::de::DeserializeOwned>(name: &str, spec: &Value) -> Arc<K> {
    let parents = json!([{"namespace": "infra", "name": "web"}]);
    let usual = json!({"spec": {"parentRefs": parents, "rules": [{"backendRefs": [{"name": "db", "port": 5432}]}]}});
    f::object(name, &usual, &json!({"spec": spec}))
}

/// Plans from the hosts of `before`.
fn planned(objects: &GatewayObjects, before: Option<&Plan>) -> Plan {
    let policy = f::policy();
    let outside = f::service("a/outside", &json!({"spec": {"type": "ExternalName", "externalName": "example.com"}}));
    let services = [f::service("a/db", &json!({})), f::service("b/db", &json!({})), outside];
    let hosts = before.iter().flat_map(|plan| &plan.hosts);
    let snapshot = Snapshot {
        groups: f::by_name(&[f::group("default", &json!({}))]),
        hosts: hosts.map(|(name, spec)| (name.clone(), Arc::new(TailnetHost::new(name, spec.clone())))).collect(),
        catalog: Catalog::new(&services, &[], &BTreeSet::new()),
        gateway_api: Arc::new(objects.clone()),
        ..Snapshot::default()
    };
    let mut reader = Reader::new(&policy.namespace, &policy.shared_host, false);
    reader.read_gateways(objects, Some("tailport"));
    plan(reader.requests, &policy, &snapshot, f::at(0))
}

fn first_port(plan: &Plan) -> &Route {
    &plan.hosts["infra-web"].routes[0]
}

fn reason(fault: Option<&Fault>) -> &'static str {
    fault.map_or("", |fault| fault.reason.name())
}

#[test]
fn a_route_gets_the_reason_that_the_specification_names() {
    let parent = |more: Value| {
        let mut reference = json!({"namespace": "infra", "name": "web"});
        reference.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        json!({"parentRefs": [reference]})
    };
    let backend = |reference: Value| json!({"rules": [{"backendRefs": [reference]}]});
    let filter = |filter: Value| json!({"rules": [{"filters": [filter]}]});
    let headers = |changes: Value| filter(json!({"type": "RequestHeaderModifier", "requestHeaderModifier": changes}));
    for (spec, refusal, unresolved) in [
        (json!({}), "", ""),
        (json!({"hostnames": ["a.b.example.com", "example.org"]}), "", ""),
        (json!({"hostnames": ["example.com"]}), "NoMatchingListenerHostname", ""),
        (parent(json!({"sectionName": "https"})), "NoMatchingParent", ""),
        (parent(json!({"port": 81})), "NoMatchingParent", ""),
        (backend(json!({"name": "nothing", "port": 1})), "", "ServiceNotFound"),
        (backend(json!({"name": "db", "port": 1})), "", "PortNotFound"),
        (backend(json!({"name": "db", "port": 5432, "kind": "Bucket"})), "", "InvalidKind"),
        (backend(json!({"name": "db", "port": 5432, "namespace": "b"})), "", "RefNotPermitted"),
        (backend(json!({"name": "outside", "port": 5432})), "", "RefNotPermitted"),
        (filter(json!({"type": "ExtensionRef"})), "", "InvalidKind"),
        (
            json!({"rules": [{"matches": [{"path": {"type": "RegularExpression", "value": "/(?!a)"}}]}]}),
            "UnsupportedValue",
            "",
        ),
        (headers(json!({"remove": ["TAILSCALE-User-Login"]})), "UnsupportedValue", ""),
        (headers(json!({"add": [{"name": "X_Forwarded_For", "value": "1"}]})), "UnsupportedValue", ""),
        (headers(json!({"set": [{"name": "Connection", "value": "Tailscale-User-Login"}]})), "UnsupportedValue", ""),
        (headers(json!({"set": [{"name": "A", "value": "1\r\nTailscale-User-Login: boss"}]})), "UnsupportedValue", ""),
        (headers(json!({"set": [{"name": "X-Forwarded-Prefix", "value": "/a"}]})), "", ""),
    ] {
        let plan = planned(&GatewayObjects { http_routes: vec![route("a/it", &spec)], ..with_http() }, None);
        let attachment = &plan.gateway_api.routes["it"].attachments[0];
        assert_eq!(
            [reason(attachment.refusal.as_ref()), reason(attachment.unresolved.as_ref())],
            [refusal, unresolved],
            "{spec}"
        );
        assert_eq!(first_port(&plan).spec.rule_sets().count(), usize::from(refusal.is_empty()), "{spec}");
        assert!(unresolved.is_empty() || first_port(&plan).backends.is_empty(), "{spec}");
    }
}

#[test]
fn a_grant_must_match_in_every_field() {
    let to_b = json!({"rules": [{"backendRefs": [{"namespace": "b", "name": "db", "port": 5432}]}]});
    for (name, kind, namespace, to, is_granted) in [
        ("b/grant", "HTTPRoute", "a", json!({"group": "", "kind": "Service"}), true),
        ("b/grant", "HTTPRoute", "a", json!({"group": "", "kind": "Service", "name": "db"}), true),
        ("b/grant", "HTTPRoute", "a", json!({"group": "", "kind": "Service", "name": "other"}), false),
        ("b/grant", "HTTPRoute", "a", json!({"group": "", "kind": "Secret"}), false),
        ("b/grant", "TCPRoute", "a", json!({"group": "", "kind": "Service"}), false),
        ("b/grant", "HTTPRoute", "c", json!({"group": "", "kind": "Service"}), false),
        ("a/grant", "HTTPRoute", "a", json!({"group": "", "kind": "Service"}), false),
    ] {
        let spec = json!({"spec": {"from": [{"group": GROUP, "kind": kind, "namespace": namespace}], "to": [to]}});
        let grants = vec![f::object(name, &spec, &json!({}))];
        let plan = planned(&GatewayObjects { http_routes: vec![route("a/it", &to_b)], grants, ..with_http() }, None);
        assert_eq!(
            first_port(&plan).backends.keys().any(|name| name.to_string() == "b/db:5432"),
            is_granted,
            "{name} {spec}"
        );
    }
}

#[test]
fn listeners_conflict_and_an_earlier_parent_wins() {
    let named = |name: &str| json!({"hostname": name});
    let own = [
        listener("a", "HTTP", 80, &named("a.test")),
        listener("both-http", "HTTP", 81, &json!({})),
        listener("both-tcp", "TCP", 81, &json!({})),
        listener("udp", "UDP", 81, &json!({})),
        listener("odd", "SCTP", 82, &json!({})),
        listener("foreign", "HTTPS", 443, &json!({"tls": {"certificateRefs": [{"namespace": "b", "name": "key"}]}})),
    ];
    let added = [
        listener("same", "HTTP", 80, &named("a.test")),
        listener("b", "HTTP", 80, &named("b.test")),
        listener("raw", "TCP", 80, &json!({})),
    ];
    let set = json!({"spec": {"parentRef": {"namespace": "infra", "name": "web"}, "listeners": added}});
    for (from, expected) in [("All", &["HostnameConflict", "", "ProtocolConflict"][..]), ("Same", &[])] {
        let mut objects = with_gateway(&own, &json!({"spec": {"allowedListeners": {"namespaces": {"from": from}}}}));
        objects.listener_sets.push(f::object("a/set", &set, &json!({})));
        let plan = planned(&objects, None);
        let faults = |uid: &str| -> Vec<_> {
            plan.gateway_api.parents[uid].listeners.iter().map(|listener| reason(listener.fault())).collect()
        };
        assert_eq!(
            faults("web"),
            ["", "ProtocolConflict", "ProtocolConflict", "", "UnsupportedProtocol", "RefNotPermitted"]
        );
        assert_eq!(faults("set"), expected);
        let host = &plan.hosts["infra-web"];
        assert_eq!(
            host.routes.iter().map(|route| route.key.listener.to_string()).collect::<Vec<_>>(),
            ["80", "81/UDP", "443"]
        );
        assert!(
            host.routes.iter().all(|route| route.spec.secrets().next().is_none()),
            "no Secret is read without a grant"
        );
    }
}

#[test]
fn a_bad_annotation_keeps_the_host_and_its_routes_still_change() {
    let before = planned(&GatewayObjects { http_routes: vec![route("a/old", &json!({}))], ..with_http() }, None);
    for (key, value) in [("hostname", "a b"), ("proxy-group", "missing"), ("tags", "db")] {
        let patch = json!({"metadata": {"annotations": {format!("tailport.dev/{key}"): value}}});
        let mut objects = with_gateway(&[listener("http", "HTTP", 80, &json!({}))], &patch);
        assert!(planned(&objects, None).hosts.is_empty(), "{key}");
        objects.http_routes.push(route("a/new", &json!({})));
        let plan = planned(&objects, Some(&before));
        assert_eq!(
            first_port(&plan)
                .spec
                .rule_sets()
                .map(|route| route.source.as_ref().unwrap().to_string())
                .collect::<Vec<_>>(),
            ["HTTPRoute a/new"],
            "{key}"
        );
        assert!(plan.problems.iter().any(|problem| problem.fault.message.contains("last good value")), "{key}");
    }
}

#[test]
fn past_the_limit_new_routes_are_refused_and_those_in_force_stay() {
    let large = |name: &str| {
        let set = json!({"set": [{"name": "a", "value": "x".repeat(40_000)}]});
        route(name, &json!({"rules": [{"filters": [{"type": "RequestHeaderModifier", "requestHeaderModifier": set}]}]}))
    };
    let mut objects = with_http();
    objects.http_routes = (10..27).map(|number| large(&format!("infra/z{number}"))).collect();
    let before = planned(&objects, None);
    // By age and name it would come first.
    objects.http_routes.push(large("infra/new"));
    let plan = planned(&objects, Some(&before));
    assert_eq!((first_port(&plan).spec.rule_sets().count(), first_port(&plan)), (17, first_port(&before)));
    assert_eq!(reason(plan.gateway_api.routes["new"].attachments[0].refusal.as_ref()), "LimitReached");
}

#[test]
fn nothing_is_sent_in_the_clear_to_a_service_with_an_invalid_policy() {
    let policy = |name: &str, section: Option<&str>, validation: Value| {
        let targets = json!([{"group": "", "kind": "Service", "name": "db", "sectionName": section}]);
        f::object(name, &json!({"spec": {"targetRefs": targets, "validation": validation}}), &json!({}))
    };
    let system = |hostname: &str| json!({"hostname": hostname, "wellKnownCACertificates": "System"});
    let missing =
        json!({"hostname": "a.test", "caCertificateRefs": [{"group": "", "kind": "ConfigMap", "name": "ca"}]});
    for (policies, hostname, refusals) in [
        (vec![policy("a/1", None, missing)], None, &["NoValidCACertificate"][..]),
        (vec![policy("a/2", None, system("2")), policy("a/1", None, system("1"))], Some("1"), &["", "Conflicted"]),
        (vec![policy("a/1", None, system("1")), policy("a/2", Some("sql"), system("2"))], Some("2"), &["", ""]),
    ] {
        let plan =
            planned(&GatewayObjects { http_routes: vec![route("a/it", &json!({}))], policies, ..with_http() }, None);
        let backend = first_port(&plan).backends.values().next();
        assert_eq!(backend.map(|backend| &*backend.tls.as_ref().unwrap().hostname), hostname);
        assert_eq!(
            plan.gateway_api.policies.values().map(|one| reason(one.refusal.as_ref())).collect::<Vec<_>>(),
            refusals
        );
    }
}

#[test]
fn a_status_keeps_other_controllers_entries_in_place_and_settles() {
    let plan = planned(&GatewayObjects { http_routes: vec![route("a/it", &json!({}))], ..with_http() }, None);
    let next = |old: &Value, outcome, second| status::of_route(old, outcome, |_| Serving::default(), f::at(second));
    let (outcome, theirs) = (plan.gateway_api.routes.get("it"), json!({"controllerName": "example.com/other", "x": 1}));
    let mut written = next(&Value::Null, outcome, 1);
    written["parents"].as_array_mut().unwrap().push(theirs.clone());
    assert_eq!(next(&written, outcome, 2), written);
    assert_eq!(next(&written, None, 2), json!({"parents": [theirs]}));
    assert_eq!(next(&Value::Null, None, 2), Value::Null);
}
