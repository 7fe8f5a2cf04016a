//! No other way leads to the backend of an HTTP route, or of a route with an allow list.

use std::fmt::Write;

use super::*;
use crate::crd::Unread;
use crate::inspect::fixtures::{self, NOW};
use crate::model::Listener;
use crate::plan::fixtures as f;
use crate::plan::inputs::Inputs;
use crate::plan::routes::connectors::NodeNetwork;

const CONNECTOR: &str = "
{apiVersion: tailport.dev/v1alpha1, kind: Connector, metadata: {name: c},
 spec: {subnetRouter: {advertiseRoutes: [10.0.0.0/8, 'fd7a:115c:a1e0:b1a:0:7::/96']}, exitNode: true}}";
const INGRESS: &str = "
{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: app, annotations: {tailport.dev/allow: 'tag:a'}},
 spec: {ingressClassName: tailport, rules: [{http: {paths: [
   {path: /x, pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}]}}]}}";
const GATEWAY: &str = "
{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: gw}, spec: {gatewayClassName: tailport,
 listeners: [{name: http, protocol: HTTP, port: 80}, {name: tcp, protocol: TCP, port: 81}]}}";

/// Its port 80 leads to `target`, and its port 90 to 9090. A `pod` gets a slice.
fn service(name: &str, last_byte: u8, selector: &str, target: &str, pod: &str) -> String {
    format!(
        "{{apiVersion: v1, kind: Service, metadata: {{name: {name}}}, spec: {{selector: {{{selector}}}, \
           clusterIP: 10.96.0.{last_byte}, ports: [{{name: a, port: 80, targetPort: {target}, nodePort: 3000{last_byte}}}, \
           {{name: b, port: 90, targetPort: 9090}}]}}}}\n---\n{}",
        slice(name, "endpointslice-controller.k8s.io", pod)
    )
}

fn slice(service: &str, manager: &str, pod: &str) -> String {
    format!(
        "{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, metadata: {{namespace: default, \
           name: {service}-{manager}, labels: {{kubernetes.io/service-name: {service}, \
           endpointslice.kubernetes.io/managed-by: {manager}}}}}, ports: [{{name: a, port: 3000}}, {{name: b, port: 9090}}], \
           endpoints: [{{addresses: [{pod}]}}]}}"
    )
}

fn gateway_route(kind: &str, annotations: &str) -> String {
    format!(
        "{GATEWAY}\n---\n{{apiVersion: gateway.networking.k8s.io/v1, kind: {kind}, metadata: {{name: r, annotations: \
         {{{annotations}}}}}, spec: {{parentRefs: [{{name: gw}}], rules: [{{backendRefs: [{{name: app, port: 80}}]}}]}}}}"
    )
}

fn lines(annotations: &str, data: &str) -> String {
    format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{namespace: tailport, name: tcp-services, \
         annotations: {{{annotations}}}}}, data: {{{data}}}}}"
    )
}

/// It replaces `app`.
fn with_https(annotation: &str) -> String {
    let annotated = format!("name: app, annotations: {{tailport.dev/https: a, {annotation}}}}}");
    service("app", 1, "app: a", "3000", "10.1.0.1").replacen("name: app}", &annotated, 1)
}

fn alias(namespace: &str, name: &str) -> String {
    format!(
        "{{apiVersion: v1, kind: Service, metadata: {{namespace: {namespace}, name: alias}}, \
         spec: {{type: ExternalName, externalName: {name}}}}}"
    )
}

fn bypass_refusals(objects: &[&str]) -> usize {
    plan_of(&inputs(objects)).problems.iter().filter(|problem| problem.fault.reason == Reason::BypassesIdentity).count()
}

/// With `app`, the Services that share its pods, and one that does not.
fn inputs(objects: &[&str]) -> Inputs {
    let services = [
        service("app", 1, "app: a", "3000", "10.1.0.1"),
        service("narrower", 2, "app: a, role: b", "3000", "10.1.0.1"),
        service("by-name", 3, "other: label", "web", "10.1.0.1"),
        service("unrelated", 4, "app: z", "3000", "10.1.0.9"),
    ];
    let yaml = services.iter().map(String::as_str).chain(objects.iter().copied()).collect::<Vec<_>>().join("\n---\n");
    Inputs { nodes: NodeNetwork::new(&[f::node("n", "10.2.0.1")], &[]), ..fixtures::inputs(&yaml) }
}

fn plan_of(inputs: &Inputs) -> Plan {
    inputs.plan(&fixtures::settings(), NOW).plan
}

fn is_routed(plan: &Plan, destination: &str) -> bool {
    let destination: std::net::SocketAddr = destination.parse().unwrap();
    let subnets = plan.hosts["c-connector"].router.as_ref().unwrap().subnets();
    subnets.destination(destination.ip(), Listener::new(destination.port(), Protocol::Tcp)).is_ok()
}

const WAYS_IN: [&str; 6] = [
    "10.96.0.1:80",
    "10.1.0.1:3000",
    "10.96.0.2:80",
    "10.96.0.3:80",
    "10.2.0.1:30001",
    "[fd7a:115c:a1e0:b1a:0:7:10.96.0.1]:80",
];

#[test]
fn a_connector_closes_every_way_to_an_exposed_port_and_nothing_else() {
    for (source, is_closed) in [
        (INGRESS.to_owned(), true),
        (INGRESS.replace("tag:a", "typo"), true),
        (INGRESS.replace("/x", "/x/.*"), true),
        (INGRESS.replace("Name: tailport", "Name: typo"), true),
        (INGRESS.replace("number: 80", "number: 3000"), true),
        (gateway_route("HTTPRoute", ""), true),
        (gateway_route("HTTPRoute", "").replace("[{name: gw}]", "[{name: gww}]"), true),
        (gateway_route("HTTPRoute", "").replace("[{name: gw}]", "[{group: '', kind: Service, name: app}]"), false),
        (lines("", "a.80: 'default/app:a::HTPS'"), true),
        (lines("tailport.dev/tags: 'bad tag'", "a.80: 'default/app:a::HTTP'"), true),
        (lines("tailport.dev/tags: 'bad tag', tailport.dev/allow: 'tag:a'", "a.80: 'default/app:80'"), true),
        (lines("tailport.dev/tags: 'bad tag'", "a.80: 'default/app:80'"), false),
        (with_https("tailport.dev/tags: 'bad tag'"), true),
        (with_https("tailport.dev/hostname: 'bad name'"), true),
        (gateway_route("TCPRoute", "tailport.dev/allow: 'tag:a'"), true),
        (gateway_route("TCPRoute", ""), false),
        (lines("", "a.80: 'default/app:a::HTTP'"), true),
        (lines("tailport.dev/allow: 'tag:a'", "a.80: 'default/app:80'"), true),
        (lines("", "a.80: 'default/app:80'"), false),
    ] {
        let plan = plan_of(&inputs(&[CONNECTOR, &source]));
        for destination in WAYS_IN {
            assert_eq!(is_routed(&plan, destination), !is_closed, "{destination} {source}");
        }
        for destination in ["10.96.0.1:90", "10.1.0.1:9090", "10.96.0.4:80", "10.1.0.9:3000", "10.2.0.1:30004"] {
            assert!(is_routed(&plan, destination), "{destination} {source}");
        }
    }
    let open = plan_of(&inputs(&[&CONNECTOR.replace("{advertise", "{includeExposed: true, advertise"), INGRESS]));
    assert!(WAYS_IN.iter().all(|destination| is_routed(&open, destination)));
}

#[test]
fn a_route_that_names_no_port_of_its_service_closes_them_all() {
    let plan = plan_of(&inputs(&[CONNECTOR, &INGRESS.replace("number: 80", "name: typo")]));
    assert!(!is_routed(&plan, "10.96.0.1:80") && !is_routed(&plan, "10.96.0.1:90") && is_routed(&plan, "10.96.0.4:80"));
}

#[test]
fn an_external_name_is_no_way_around_and_closes_nothing_of_another_tenant() {
    let names = [
        "app.default",
        "app.default.svc",
        "app.default.svc.cluster.local.",
        "app-0.app.default.svc.c.test",
        "10.96.0.1",
    ];
    for (name, refusals) in names.map(|name| (name, 1)).into_iter().chain([("app.example.com", 0)]) {
        assert_eq!(bypass_refusals(&[INGRESS, &alias("b", name), &lines("", "a.1: 'b/alias:80'")]), refusals, "{name}");
    }
    for (namespace, refusals) in [("b", 0), ("default", 1), ("tailport", 1)] {
        let ingress =
            INGRESS.replace("{name: app, annotations", &format!("{{name: i, namespace: {namespace}, annotations"));
        let objects = [ingress.replace("{name: app", "{name: alias"), alias(namespace, "app.default.svc")];
        assert_eq!(
            bypass_refusals(&[&objects[0], &objects[1], &lines("", "a.1: 'default/app:80'")]),
            refusals,
            "{namespace}"
        );
    }
}

#[test]
fn a_slice_that_a_finalizer_keeps_is_hand_written() {
    let kept = slice("app", "endpointslice-controller.k8s.io", "10.7.0.1")
        .replace("name: app-", "deletionTimestamp: '2020-01-01T00:00:00Z', name: kept-");
    let catalog = |inputs: Inputs| Catalog::new(&inputs.services, &inputs.slices, &BTreeSet::new());
    let app = ("default".to_owned(), "app".to_owned());
    assert!(
        catalog(inputs(&[&kept])).has_hand_written_slice(&app) && !catalog(inputs(&[])).has_hand_written_slice(&app)
    );
}

#[test]
fn a_backend_stays_closed_while_its_namespace_cannot_be_read() {
    let before = inputs(&[CONNECTOR, INGRESS]);
    let mut unread = Unread::default();
    unread.add_namespace("default", None);
    let after = plan_of(&Inputs { hosts: fixtures::stored(&plan_of(&before).hosts), ..before }.with_unread(&unread));
    assert!(!WAYS_IN.iter().any(|destination| is_routed(&after, destination)));
}

#[test]
fn a_tenants_own_slice_closes_its_route_and_nobody_elses_address() {
    let group = |fields: &str| {
        format!(
            "{{apiVersion: tailport.dev/v1alpha1, kind: ProxyGroup, metadata: {{name: default}}, \
             spec: {{type: ingress, allowedNamespaces: {{}}, {fields}}}}}"
        )
    };
    let (slice, lines) = (slice("app", "me", "10.7.0.1"), lines("", "a.90: 'default/app:90'"));
    for (fields, serving, is_closed) in [
        ("", &[][..], false),
        ("strictBackends: false", &["tcp-services"], false),
        ("allowExternalBackends: true", &["app", "tcp-services"], true),
    ] {
        let plan = plan_of(&inputs(&[CONNECTOR, INGRESS, &slice, &lines, &group(fields)]));
        let sources: BTreeSet<_> = plan.granted.iter().map(|grant| grant.source.name.as_str()).collect();
        assert_eq!(Vec::from_iter(sources), serving, "{fields}");
        assert_eq!(is_routed(&plan, "10.7.0.1:3000"), !is_closed, "{fields}");
    }
}

#[test]
fn a_namespace_with_too_many_ports_loses_only_its_own_addresses() {
    let mut inputs = inputs(&[CONNECTOR, INGRESS]);
    let ports: Vec<_> = (1..=5000).map(|port| json!({"port": port, "targetPort": 1})).collect();
    let metadata = json!({"annotations": {"tailport.dev/https": "1"}});
    inputs.services.push(f::service("big/app", &json!({"metadata": metadata, "spec": {"ports": ports}})));
    let plan = plan_of(&inputs);
    let closed = &plan.hosts["c-connector"].router.as_ref().unwrap().closed;
    assert_eq!(closed["*"], ["10.0.0.1/32"]);
    assert!(closed.len() < 10 && !is_routed(&plan, "10.96.0.1:80") && is_routed(&plan, "10.96.0.1:90"));
}

#[test]
fn an_exit_node_opens_no_address_of_a_node_or_a_pod() {
    let status = json!({"addresses": [{"type": "ExternalIP", "address": "203.0.113.1"}, {"type": "InternalIP", "address": "2001:db8:1::1"}]});
    let node = f::object("n", &json!({"spec": {"podCIDRs": ["2001:db8:2::/64"]}, "status": status}), &json!({}));
    let nodes = NodeNetwork::new(&[node], &["2001:db8:3::/48".parse().unwrap()]);
    let plan = plan_of(&Inputs { nodes, ..inputs(&[CONNECTOR, &service("public", 5, "a: b", "1", "198.51.100.7")]) });
    for destination in [
        "203.0.113.1:22",
        "[64:ff9b::203.0.113.1]:22",
        "[2001:db8:1::7]:22",
        "[2001:db8:2::7]:22",
        "[2001:db8:3:1::7]:22",
        "198.51.100.8:22",
    ] {
        assert!(!is_routed(&plan, destination), "{destination}");
    }
    assert!(is_routed(&plan, "203.0.113.2:22") && is_routed(&plan, "[2001:db8:4::1]:22"));
}

#[test]
fn a_connectors_allow_list_fails_closed() {
    let with = |annotation: &str| {
        inputs(&[&CONNECTOR.replace("name: c", &format!("name: c, annotations: {{tailport.dev/{annotation}}}"))])
    };
    for (annotation, expected, is_reported) in [
        ("allow: ' Tag:A,'", Some(vec!["tag:a".to_owned()]), false),
        ("allow: ada", Some(Vec::new()), true),
        ("allow: ''", Some(Vec::new()), true),
        ("alow: 'tag:a'", Some(Vec::new()), true),
        ("tags: 'tag:a'", None, true),
    ] {
        let plan = plan_of(&with(annotation));
        let allow = &plan.hosts["c-connector"].router.as_ref().unwrap().allow;
        assert_eq!((allow, !plan.problems.is_empty()), (&expected, is_reported), "{annotation}");
    }
    let lease = json!({"metadata": {"labels": {"tailport.dev/group": "default"}}, "spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}});
    let leases = vec![f::object("tailport-default-0", &lease, &json!({}))];
    let plan = plan_of(&Inputs { leases, ..with("allow: 'tag:a'") });
    assert!(!is_routed(&plan, "10.1.0.9:1") && plan.problems[0].fault.reason == Reason::ProxyTooOld);
}

#[test]
fn a_plain_route_to_the_port_of_an_http_route_is_closed() {
    let bypass = "tailport.dev/bypass-identity: ' True'";
    let mut many = String::new();
    for (port, backend) in ["app:80", "app:a::TLS", "narrower:80", "by-name:80"].iter().enumerate() {
        write!(many, "a.1{port}: 'default/{backend}', ").unwrap();
    }
    for (plain, closed) in [
        (lines("", &many), 4),
        (lines(bypass, &many), 0),
        (lines("", "a.1: 'default/app:90', a.2: 'default/unrelated:80'"), 0),
        (gateway_route("TCPRoute", ""), 1),
        (gateway_route("TCPRoute", bypass), 0),
    ] {
        // A typo in the HTTP route must not open the plain one.
        for ingress in [INGRESS, &INGRESS.replace("tag:a", "typo")] {
            let plan = plan_of(&inputs(&[ingress, &plain]));
            let refused = plan.problems.iter().filter(|problem| problem.fault.reason == Reason::BypassesIdentity);
            assert_eq!(refused.count(), closed, "{plain}");
            let routes = plan.hosts.values().flat_map(|host| &host.routes).filter(|route| route.key.matches.is_none());
            let mut backends = routes.flat_map(|route| route.backends.values());
            assert_eq!(backends.any(|it| it.endpoints != crate::model::Endpoints::Unavailable), closed == 0, "{plain}");
        }
    }
}

fn closed_in_range(objects: &[&str]) -> String {
    let plan = plan_of(&inputs(objects));
    let range = plan.hosts["any"].routes.iter().find(|route| route.key.listener.is_range()).unwrap();
    assert!(range.is_open(), "{:?}", range.problem);
    range.backend().unwrap().closed_ports.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_range_leaves_out_the_ports_that_other_routes_protect() {
    for service in ["app", "narrower", "by-name"] {
        let range = lines("", &format!("any.ALL: default/{service}"));
        assert_eq!((closed_in_range(&[&range]), closed_in_range(&[&range, INGRESS])), (String::new(), "3000".into()));
    }
    assert_eq!(closed_in_range(&[&lines("", "any.all: default/unrelated"), INGRESS]), "");
    let others = "any.all: default/app, b.1: 'default/app:90', b.100-200: default/app, any.22: 'no such'";
    assert_eq!(closed_in_range(&[&lines("allow.tailport.dev/b: 'tag:a'", others)]), "22 100-200 9090");
}

#[test]
fn a_connector_does_not_open_a_range_that_has_an_allow_list() {
    let range = lines("tailport.dev/allow: 'tag:a'", "any.2000-4000: 'default/app::PROXY'");
    let plan = plan_of(&inputs(&[CONNECTOR, &range]));
    let open = ["10.1.0.1:2000", "10.1.0.1:4000", "10.96.0.2:80", "10.1.0.1:4001", "10.96.0.2:90"];
    assert_eq!(open.map(|destination| is_routed(&plan, destination)), [false, false, false, true, true]);
}

#[test]
fn a_range_that_overlaps_another_or_is_written_wrongly_is_refused_alone() {
    let data = "any.10-20: default/app, any.15: 'default/app:90', any.20-30: default/app, any.50-40: default/app, \
                any.60-70: 'default/app:80', any.80-90: 'default/app::HTTP', 100-200: default/app";
    let plan = plan_of(&inputs(&[&lines("", data)]));
    let routes: Vec<_> = plan.hosts["any"].routes.iter().map(|route| route.key.to_string()).collect();
    assert_eq!(routes, ["10-20", "15"]);
    assert!(plan.hosts["any"].routes.iter().all(|route| route.backend().unwrap().sticky));
    let messages = plan.problems.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    for words in
        ["port 10-20 of host any is taken", "write 40-50", "only the Service", "line of its own", "host of its own"]
    {
        assert!(messages.contains(words), "{words}: {messages}");
    }
    let stored = serde_json::to_value(&plan.hosts["any"]).unwrap();
    assert_eq!(from_value::<TailnetHostSpec>(stored).unwrap(), plan.hosts["any"]);
}

#[test]
fn a_mistake_in_a_restricted_range_opens_nothing() {
    let edited = lines("allow.tailport.dev/any.10-20: 'tag:a'", "any.10-30: default/app");
    assert!(plan_of(&inputs(&[&edited])).hosts.is_empty());
    let restricted = "{apiVersion: v1, kind: Service, spec: {selector: {app: a}}, metadata: {name: ftp, namespace: default, annotations: \
                      {tailport.dev/expose: 'true', tailport.dev/allow: 'tag:a', tailport.dev/ports: '100-20O'}}}";
    assert_eq!(closed_in_range(&[&lines("", "any.all: default/app"), restricted]), "1-65535");
}
