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

use crate::crd::conditions::Condition;
use crate::crd::{ProxyReport, Router, TailnetHost};
use crate::inspect::fixtures::{self, NOW, settings};
use crate::model::{Problem, RouteKey};
use crate::plan::egress;
use crate::plan::inputs::{Inputs, Planned, by_name};
use crate::plan::routes::{Plan, certificates};
use crate::plan::status::{self, gateway::Serving};
use crate::source::egress::EgressService;

pub(super) fn from_json<T: DeserializeOwned>(value: Value) -> T {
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
pub(super) fn running(host: &TailnetHost, number: usize) -> TailnetHost {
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
pub(super) fn statuses(
    inputs: &Inputs,
    plan: &Plan,
    hosts: &BTreeMap<String, Arc<TailnetHost>>,
) -> BTreeMap<String, Value> {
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
pub(super) fn assign_egress_ports(inputs: &mut Inputs) {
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
