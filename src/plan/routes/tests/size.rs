//! No input makes a TailnetHost too large to write, or takes the room of a route that is served.

use super::*;
use crate::inspect::fixtures;
use crate::plan::routes::certificates::{CertificatePlanner, Copies};

fn yaml(objects: &[Value]) -> String {
    objects.iter().map(Value::to_string).collect::<Vec<_>>().join("\n---\n")
}

fn object(api_version: &str, kind: &str, name: &str, annotations: &Value, spec: &Value) -> Value {
    let mut metadata = metadata(name, 0, annotations);
    metadata["labels"] = json!({});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

fn service(name: &str) -> Value {
    object("v1", "Service", name, &json!({}), &json!({"selector": {"a": "b"}, "ports": [{"port": 80}]}))
}

fn ingress(name: &str, annotations: &Value, paths: impl Iterator<Item = String>, secrets: &[String]) -> Value {
    let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
    let paths: Value = paths.map(|path| json!({"path": path, "pathType": "Prefix", "backend": backend})).collect();
    let tls: Value = secrets.iter().map(|secret| json!({"secretName": secret})).collect();
    let spec = json!({"ingressClassName": "tailport", "tls": tls, "rules": [{"http": {"paths": paths}}]});
    object("networking.k8s.io/v1", "Ingress", name, annotations, &spec)
}

fn list(entries: usize) -> String {
    (0..entries).map(|number| format!("user-{number:0>90}@example.com")).collect::<Vec<_>>().join(",")
}

fn limited(plan: &Plan) -> BTreeSet<&str> {
    let limited = plan.problems.iter().filter(|problem| problem.fault.reason == Reason::LimitReached);
    limited.map(|problem| &*problem.source.name).collect()
}

#[test]
fn an_ingress_with_the_most_paths_can_have_the_longest_allow_list() {
    let paths = (0..500).map(|number| format!("/path-{number}"));
    let site = ingress("a/site", &json!({"hostname": "web", "allow": list(200)}), paths, &["own".to_owned()]);
    let plan = fixtures::plan(&yaml(&[service("a/web"), site]));
    assert_eq!((plan.granted.len(), limited(&plan)), (1000, BTreeSet::new()));
}

#[test]
fn on_a_full_host_a_longer_allow_list_cuts_no_route_and_still_loses_its_old_callers() {
    let objects = |allow: String| {
        let long = (0..500).map(|number| format!("/{number:0>500}"));
        let filler = |name, long| ingress(name, &json!({"hostname": "web"}), long, &[]);
        let site = ingress("a/a-site", &json!({"hostname": "web", "allow": allow}), ["/".to_owned()].into_iter(), &[]);
        yaml(&[service("a/web"), site, filler("a/filler", long)])
    };
    let before = fixtures::plan(&objects(format!("tag:gone,{}", list(1))));
    assert_eq!(limited(&before), ["filler"].into());
    let after = fixtures::plan_after(&objects(list(200)), &before.hosts);
    assert_eq!((after.granted.len(), limited(&after)), (before.granted.len(), ["a-site", "filler"].into()));
    let route = after.hosts["web"].routes.iter().find(|route| route.source.name == "a-site").unwrap();
    assert_eq!(json!(route.access.audience), json!({"only": [list(1)]}));
    assert!(json!(after.hosts["web"]).to_string().len() < 1_000_000);
}

#[test]
fn a_namespace_can_make_the_operator_watch_only_so_many_secrets() {
    let naming = |name: &str, count: usize| {
        let secrets: Vec<_> = (0..count).map(|number| format!("{}-{number}", name.replace('/', "-"))).collect();
        ingress(name, &json!({}), ["/".to_owned()].into_iter(), &secrets)
    };
    let all = [naming("a/huge", 1000), naming("a/x", 100), naming("a/y", 100), naming("a/z", 100), naming("b/x", 1)];
    let mut plan = fixtures::plan(&yaml(&all));
    assert_eq!(limited(&plan), ["huge"].into());
    let planner = CertificatePlanner { namespace: "tailport", groups: &BTreeMap::new(), now: fixtures::NOW };
    let watched = planner.referenced(&plan.hosts);
    assert_eq!(["a", "b"].map(|own| watched.iter().filter(|secret| secret.namespace == own).count()), [250, 1]);
    planner.assign(&mut plan.hosts, &BTreeMap::new(), &Copies::new());
    let problems = plan.hosts.values().flat_map(|host| &host.certificates).filter_map(|entry| entry.problem.as_ref());
    assert_eq!(problems.filter(|problem| problem.contains("limit of 250")).count(), 50);
}

#[test]
fn a_ca_bundle_that_grows_takes_no_other_routes_room() {
    let of_api = |kind, name: &str, spec: Value| object("gateway.networking.k8s.io/v1", kind, name, &json!({}), &spec);
    let listener = |port: u16| json!({"name": format!("p{port}"), "protocol": "HTTP", "port": port, "allowedRoutes": {"namespaces": {"from": "All"}}});
    let route = |name: &str, padding: usize| {
        let filter = json!({"type": "RequestHeaderModifier", "requestHeaderModifier": {"set": [{"name": "a", "value": "x".repeat(padding)}]}});
        let rule = json!({"filters": [filter], "backendRefs": [{"name": "web", "port": 80}]});
        of_api("HTTPRoute", name, json!({"parentRefs": [{"namespace": "infra", "name": "web"}], "rules": [rule]}))
    };
    let certificate = crate::crd::certificate::tests::pem(&["ca.test"], 2100).0;
    let objects = |bytes: usize| {
        let reference = |kind, name| json!([{"group": "", "kind": kind, "name": name}]);
        let validation = json!({"hostname": "a.test", "caCertificateRefs": reference("ConfigMap", "ca")});
        let data = json!({"ca.crt": certificate.repeat(bytes / certificate.len())});
        yaml(&[
            of_api(
                "Gateway",
                "infra/web",
                json!({"gatewayClassName": "tailport", "listeners": [listener(1), listener(2), listener(3)]}),
            ),
            service("a/web"),
            service("b/web"),
            route("a/older", 1),
            route("b/newer", 20_000),
            of_api(
                "BackendTLSPolicy",
                "a/tls",
                json!({"targetRefs": reference("Service", "web"), "validation": validation}),
            ),
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "a", "name": "ca"}, "data": data}),
        ])
    };
    let before = fixtures::plan(&objects(1000));
    assert_eq!(limited(&before), BTreeSet::new());
    assert_eq!(limited(&fixtures::plan_after(&objects(225_000), &before.hosts)), ["older"].into());
}

#[test]
fn no_listener_set_takes_the_gateway_past_the_hosts_limit() {
    let of_api = |kind, name: &str, spec: Value| object("gateway.networking.k8s.io/v1", kind, name, &json!({}), &spec);
    let own = json!([{"name": "https", "protocol": "HTTPS", "port": 443}]);
    let all = json!({"namespaces": {"from": "All"}});
    let mut objects = vec![of_api(
        "Gateway",
        "infra/web",
        json!({"gatewayClassName": "tailport", "listeners": own, "allowedListeners": all}),
    )];
    for set in 0..7 {
        let hostname = |number| format!("s{set}-{number}.{}test", format!("{}.", "x".repeat(59)).repeat(4));
        let listener = |number| json!({"name": format!("l{number}"), "protocol": "HTTPS", "port": 443, "hostname": hostname(number)});
        let spec = json!({"parentRef": {"namespace": "infra", "name": "web"}, "listeners": (0..64).map(listener).collect::<Value>()});
        objects.push(of_api("ListenerSet", &format!("b/set-{set}"), spec));
    }
    let plan = fixtures::plan(&yaml(&objects));
    assert_eq!((plan.granted.len(), limited(&plan)), (1, ["set-2", "set-3", "set-4", "set-5", "set-6"].into()));
}
