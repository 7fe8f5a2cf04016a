//! Golden files. Each `tests/samples/plan/NAME.yaml` has manifests, and `NAME.expected` has the hosts and the statuses
//! that they give once every host runs. `UPDATE_EXPECTED=1 cargo test --lib golden` rewrites those.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use similar::TextDiff;

use super::{Inputs, Planned, by_name};
use crate::crd::conditions::Condition;
use crate::crd::{EgressRoute, ProxyReport, Router, TailnetHost, Undecodable, Unread};
use crate::inspect::Report;
use crate::inspect::fixtures::{self, NOW, settings};
use crate::model::{Problem, Reason, RouteKey};
use crate::plan::egress;
use crate::plan::routes::{Plan, certificates};
use crate::plan::status::{self, gateway::Serving};
use crate::source::egress::EgressService;

fn from_json<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn describe(Condition { is_true, reason, message }: &Condition) -> String {
    format!("{is_true} {reason}: {message}")
}

/// Puts each condition on one line.
fn shorten_conditions(value: &mut Value) {
    if let [Some(kind), Some(status), Some(reason), Some(message)] =
        ["type", "status", "reason", "message"].map(|field| value[field].as_str())
    {
        *value = format!("{kind}={status} {reason}: {message}").into();
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(shorten_conditions),
        Value::Array(items) => items.iter_mut().for_each(shorten_conditions),
        _ => {}
    }
}

fn pod(name: &str) -> Pod {
    let status = json!({"podIP": "10.1.0.1", "conditions": [{"type": "Ready", "status": "True"}]});
    from_json(json!({"metadata": {"name": name, "uid": name}, "status": status}))
}

/// The host once a replica serves it, with a certificate for every port.
fn running(host: &TailnetHost, number: usize) -> TailnetHost {
    let (mut host, address) = (host.clone(), format!("100.64.0.{number}"));
    host.spec.service.iter_mut().for_each(|service| service.addresses = vec![address.clone()]);
    let (spec, replica) = (&host.spec, host.own_replica().map_or("replica", String::as_str).to_owned());
    let egress = spec.egress.iter().flat_map(|egress| &egress.routes);
    let advertised = spec.router.as_ref().map(Router::advertised);
    let report: ProxyReport = from_json(json!({
        "holder": {"group": spec.group, "replica": replica, "id": format!("{replica}/1")},
        "login": "Running",
        "keyGeneration": spec.key.as_ref().map(|key| key.generation),
        "observedGeneration": 1,
        "dnsName": format!("{}.tail.test", spec.hostname),
        "addresses": [address],
        "tls": {"ports": spec.routes.iter().map(|route| route.key.listener.port).collect::<Vec<_>>()},
        "egress": egress.map(|route| json!({"listenPort": route.listen_port})).collect::<Vec<_>>(),
        "router": advertised.map(|routes| json!({"advertised": routes, "approved": routes, "hasDns": true})),
    }));
    host.status.get_or_insert_default().proxy = Some(report);
    let facts = status::host::HostFacts {
        holder_pod: Some(&pod(&replica)),
        device_synced: None,
        deadline: None,
        hosts_per_replica: 1,
        behind_for: Duration::ZERO,
        now: NOW,
    };
    status::host::update(&mut host, &facts);
    host
}

fn plan_egress(inputs: &Inputs, hosts: Vec<Arc<TailnetHost>>) -> egress::EgressPlan {
    let pods = hosts.iter().filter_map(|host| host.own_replica()).map(|name| (name.clone(), Arc::new(pod(name))));
    let snapshot = egress::EgressSnapshot {
        policy: &settings().policy,
        groups: by_name(&inputs.groups),
        pods: pods.collect(),
        identity_owners: BTreeMap::new(),
        handed_to: settings().handed_to(&inputs.config_maps),
        hosts,
        namespace_labels: inputs.snapshot(&settings()).namespace_labels,
    };
    egress::plan(&EgressService::read_all(&inputs.services), &snapshot, NOW)
}

/// A source's open routes and its problems.
type RoutesAndProblems<'a> = (Vec<(&'a TailnetHost, &'a RouteKey)>, Vec<&'a Problem>);

/// By the object's UID, which is its kind and name.
fn statuses(inputs: &Inputs, plan: &Plan, hosts: &BTreeMap<String, Arc<TailnetHost>>) -> BTreeMap<String, Value> {
    let mut exposures = BTreeMap::<&str, RoutesAndProblems>::new();
    let mut all = BTreeMap::<String, Value>::new();
    for grant in &plan.granted {
        let host = &*hosts[&grant.host];
        exposures.entry(&grant.source.uid).or_default().0.push((host, &grant.route));
        if grant.source.uid.starts_with("ConfigMap") {
            let state = status::route::condition(host, &grant.route);
            all.entry(grant.source.uid.clone()).or_default()[&grant.key] = json!(state.as_ref().map(describe));
        }
    }
    for problem in &plan.problems {
        exposures.entry(&problem.source.uid).or_default().1.push(problem);
    }
    let serving = |uid: &str| exposures.get(uid).map(|(routes, problems)| Serving { routes, problems });

    for service in &inputs.services {
        let uid = service.uid().unwrap();
        if let Some(Serving { routes, problems }) = serving(&uid) {
            let (condition, addresses) = status::service::of_service(service, routes, problems);
            all.insert(uid, json!({"condition": describe(&condition), "ingress": addresses}));
        }
    }
    for uid in inputs.ingresses.iter().filter_map(|ingress| ingress.uid()) {
        let own = serving(&uid).map(|own| json!(status::ingress::status(own.routes, own.problems)));
        all.extend(own.map(|own| (uid, own)));
    }
    for connector in &inputs.connectors {
        let (mut connector, uid) = ((**connector).clone(), connector.uid().unwrap());
        let routes_for_it =
            |host: &&TailnetHost| host.spec.router.iter().any(|it| it.connector == connector.name_any());
        let host = hosts.values().map(AsRef::as_ref).find(routes_for_it);
        let problems = serving(&uid).unwrap_or_default().problems;
        status::connector::update(
            &mut connector,
            &status::connector::ConnectorFacts { host, problems, routing: None, now: NOW },
        );
        all.insert(uid, json!(connector.status));
    }
    let (outcome, serving) = (&plan.gateway_api, |uid: &str| serving(uid).unwrap_or_default());
    for (uid, own) in &outcome.parents {
        let of = if *uid == own.gateway.uid { status::gateway::of_gateway } else { status::gateway::of_listener_set };
        all.insert(uid.clone(), of(&Value::Null, own, serving(&own.gateway.uid), NOW));
    }
    for (uid, own) in &outcome.routes {
        all.insert(uid.clone(), status::gateway::of_route(&Value::Null, Some(own), serving, NOW));
    }
    for (uid, own) in &outcome.policies {
        all.insert(uid.clone(), status::gateway::of_policy(&Value::Null, Some(own), NOW));
    }
    all
}

/// An egress port is first written to its group's status.
fn assign_egress_ports(inputs: &mut Inputs) {
    let mut assigned = plan_egress(inputs, inputs.hosts.clone()).routes;
    for group in inputs.groups.iter_mut().map(Arc::make_mut) {
        group.status.get_or_insert_default().egress_routes = assigned.remove(&group.name_any()).unwrap_or_default();
    }
}

fn outcome_of(yaml: &str) -> String {
    let mut inputs = fixtures::inputs(yaml);
    assign_egress_ports(&mut inputs);
    let Planned { mut plan, snapshot, .. } = inputs.plan(&settings(), NOW);
    let secrets = certificates::CertificatePlanner { namespace: "tailport", groups: &snapshot.groups, now: NOW };
    secrets.assign(&mut plan.hosts, &BTreeMap::new(), &BTreeMap::new());

    let stored = fixtures::stored(&plan.hosts);
    let hosts: Vec<_> = stored.iter().zip(1..).map(|(host, number)| Arc::new(running(host, number))).collect();
    let egress = plan_egress(&inputs, hosts.clone());
    let mut statuses = statuses(&inputs, &plan, &by_name(&hosts));
    statuses.extend(egress.conditions.iter().map(|(uid, condition)| (uid.clone(), json!(describe(condition)))));
    statuses.extend(hosts.iter().map(|host| (format!("TailnetHost {}", host.name_any()), json!(host.conditions()))));

    let problems = plan.problems.iter().chain(&plan.notes).chain(&egress.problems);
    let problems: Vec<_> = problems.map(|one| format!("{} {}: {one}", one.source, one.fault.reason)).collect();
    let mut outcome = json!({"hosts": plan.hosts, "problems": problems, "statuses": statuses});
    shorten_conditions(&mut outcome);
    let mut text = String::new();
    print(&outcome, 0, &mut text);
    text
}

/// As YAML with one line for each value that fits on one, so that a change gives a short diff.
fn print(value: &Value, depth: usize, text: &mut String) {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(name, value)| (format!("{name}:"), value)).collect(),
        Value::Array(items) => items.iter().map(|item| ("-".to_owned(), item)).collect(),
        _ => Vec::new(),
    };
    for (label, child) in children {
        let (indent, flat) = ("  ".repeat(depth), child.to_string());
        if child.is_string() || flat.len() <= 100 {
            text.extend([&*indent, &label, " ", &flat, "\n"]);
        } else {
            text.extend([&*indent, &label, "\n"]);
            print(child, depth + 1, text);
        }
    }
}

#[test]
fn golden_files_take_manifests_to_hosts_and_statuses() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/plan");
    let mut samples: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    samples.retain(|path| path.extension().is_some_and(|extension| extension == "yaml"));
    assert!(!samples.is_empty());
    let mut differences = Vec::new();
    for sample in samples {
        let (file, found) = (sample.with_extension("expected"), outcome_of(&fs::read_to_string(&sample).unwrap()));
        if std::env::var_os("UPDATE_EXPECTED").is_some() {
            fs::write(&file, &found).unwrap();
        }
        let expected = fs::read_to_string(&file).unwrap_or_default();
        if found != expected {
            differences.push(format!(
                "{}:\n{}",
                file.display(),
                TextDiff::from_lines(&expected, &found).unified_diff()
            ));
        }
    }
    assert!(differences.is_empty(), "{}\nIf that is right, run again with UPDATE_EXPECTED=1", differences.join("\n"));
}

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
