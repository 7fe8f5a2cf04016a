//! Compares what a cluster serves now with what this release would serve from the same objects.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;

use super::Finding;
use crate::crd::{Router, TailnetHostSpec, names};
use crate::model::port::Rule;
use crate::model::{AppProtocol, Backend, Endpoints, Problem, Reason, Route, Severity, SourceRef, shorten};
use crate::plan::egress::callers::AllowedCallers;
use crate::plan::failover::lease_table::outdated_groups;
use crate::plan::inputs::{Inputs, RouteSettings, full_name};
use crate::source::egress::EgressService;
use crate::source::{is_our_load_balancer, node_ports};

/// Each live route that would lose callers, with the setting that keeps them.
pub fn closings(inputs: &Inputs, settings: &RouteSettings, now: Timestamp) -> Vec<Finding> {
    // Without the Leases, the plan is the one for the end of the rollout.
    let plan = Inputs { leases: Vec::new(), ..inputs.clone() }.plan(settings, now).plan;
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for problem in plan.problems.iter().filter(|problem| problem.fault.reason.severity() == Severity::Error) {
        causes.entry(problem.source.reference()).or_default().push(problem);
    }
    let (mut found, mut losing, mut of_earlier_release) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for host in &inputs.hosts {
        let (before, none) = (&host.spec, TailnetHostSpec::default());
        let after = plan.hosts.get(&host.name_any()).unwrap_or(&none);
        for old in before.routes.iter().filter(|route| route.is_open()) {
            let new = after.route(&old.key).filter(|new| new.is_open());
            losing.extend(losing_sources(old, new));
            found.extend(new.into_iter().flat_map(|new| narrowed(old, new, &before.hostname)));
            let sources = old.spec.rule_sets().map(|set| old.source_of(set));
            of_earlier_release.extend(sources.filter(|_| old.earlier_form.is_some()));
        }
        found.extend(before.router.iter().zip(&after.router).flat_map(|(old, new)| of_router(old, new)));
    }
    let finding = |Problem { source, key, fault }: &Problem| Finding {
        key: key.clone(),
        ..Finding::new(source.to_string(), fault.reason, fault.message.clone())
    };
    found.extend(losing.iter().filter_map(|source| causes.get(*source)).flatten().map(|problem| finding(problem)));
    let restricted = plan.notes.iter().filter(|note| of_earlier_release.contains(&note.source.reference()));
    found.extend(restricted.map(finding).map(|note| Finding {
        message: note.message + "; if this source should stay a way in, give it a rule for that path",
        ..note
    }));
    found.extend(of_egress(inputs, &settings.policy.namespace));
    found.extend(
        inputs.services.iter().filter(|service| is_our_load_balancer(service)).flat_map(|one| of_node_ports(one)),
    );
    found.sort_by(|a, b| (&a.object, &a.key, &a.message).cmp(&(&b.object, &b.key, &b.message)));
    found.dedup_by(|a, b| (&a.object, &a.key, &a.message) == (&b.object, &b.key, &b.message));
    found
}

fn closing(source: &impl ToString, key: &impl ToString, message: String) -> Finding {
    Finding { key: key.to_string(), ..Finding::new(source.to_string(), Reason::NotAllowed, message) }
}

/// The sources whose rules, or some of whose backends, are not in `new`.
fn losing_sources<'a>(old: &'a Route, new: Option<&Route>) -> Vec<&'a SourceRef> {
    let Some(new) = new else { return vec![&old.source] };
    let kept = new.spec.rule_sets().filter(|set| !set.rules.iter().any(Rule::admits_nobody));
    let kept: BTreeSet<_> = kept.flat_map(|set| set.backends().map(|name| (new.source_of(set), name))).collect();
    let served = old.spec.rule_sets().flat_map(|set| set.backends().map(|name| (old.source_of(set), name)));
    served.filter(|backend| !kept.contains(backend)).map(|(source, _)| source).collect()
}

/// What stays open, but for fewer callers or backends.
fn narrowed(old: &Route, new: &Route, host: &str) -> Vec<Finding> {
    let is_verified = |backend: &Backend| backend.tls.is_some() || !backend.insecure;
    let mut found = Vec::new();
    for (name, backend) in new.backends.iter().filter(|(_, backend)| backend.app_protocol == AppProtocol::Https) {
        if let Endpoints::Dns { name: external, .. } = &backend.endpoints
            && is_verified(backend)
            && old.backends.get(name).is_some_and(|old| !is_verified(old))
        {
            let advice = format!(
                "its backend will need a certificate for {external} from a public CA; if it has none, set {}: \"true\"",
                names::INSECURE_BACKEND
            );
            let service = format!("Service {}/{}", name.target.namespace, name.target.service);
            found.push(closing(&service, &"", advice));
        }
    }
    // The first format is read with today's meaning, so the old route is no witness here.
    let sets = new.spec.rule_sets().filter(|_| new.uses_funnel() && old.earlier_form.is_some());
    for set in sets.filter(|set| set.audience.as_ref().is_some_and(|own| own.allow_list().is_none())) {
        let advice =
            format!("Funnel will not serve it on host {host}; to keep it public, set {}: \"true\"", names::FUNNEL);
        found.push(closing(new.source_of(set), &"", advice));
    }
    found
}

fn of_router(old: &Router, new: &Router) -> Vec<Finding> {
    let (source, mut found) = (format!("Connector {}", new.connector), Vec::new());
    for (port, ranges) in new.closed.iter().filter(|_| old.closed.is_empty()) {
        let advice = format!(
            "it will not route to {}, behind HTTP routes or allow lists; to keep that, set subnetRouter.includeExposed: true",
            shorten(&ranges.join(", "), 200)
        );
        found.push(closing(&source, &format!("port {port}"), advice));
    }
    if old.exit_node && old.cluster_ranges.is_empty() && !new.cluster_ranges.is_empty() {
        let advice = format!(
            "its exit node will not reach the nodes and pods in {}; advertise those that clients need as routes",
            shorten(&new.cluster_ranges.join(", "), 200)
        );
        found.push(closing(&source, &"exitNode", advice));
    }
    if old.allow.is_none() && new.allow.is_some() {
        let advice = "it will admit only the callers in this annotation; to keep the others, remove it".to_owned();
        found.push(closing(&source, &names::ALLOW, advice));
    }
    found
}

fn of_node_ports(service: &Service) -> impl Iterator<Item = Finding> {
    let ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
    ports.filter(|port| node_ports::is_unasked(service, port)).map(|port| {
        let advice = "this NodePort will be released; to keep it, write it as the port's nodePort".to_owned();
        closing(&format!("Service {}", full_name(service)), &port.node_port.unwrap_or_default(), advice)
    })
}

/// Nothing records who has called an egress Service, so all are listed that will admit fewer than before.
fn of_egress(inputs: &Inputs, operator_namespace: &str) -> Vec<Finding> {
    let outdated = outdated_groups(&inputs.leases);
    let groups = inputs.groups.iter().filter(|group| inputs.leases.is_empty() || outdated.contains(&group.name_any()));
    let routes = groups.flat_map(|group| group.status.iter().flat_map(|status| &status.egress_routes));
    let closed = routes.filter(|route| {
        route.released_at.is_none() && AllowedCallers::of(route, operator_namespace) != AllowedCallers::Any
    });
    let closed: BTreeSet<_> = closed.map(|route| &route.service).collect();
    let services = EgressService::read_all(&inputs.services);
    let undecided = services.iter().filter(|service| service.allow_from.is_empty() && closed.contains(&service.key()));
    let finding = |EgressService { source, .. }: &EgressService| {
        let advice = format!(
            "only pods in {} will be able to use it; list the namespaces that need it, or *, in {}",
            source.namespace,
            names::ALLOW_FROM
        );
        closing(source, &"", advice)
    };
    undecided.map(finding).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::inspect::fixtures::{self, NOW};
    use crate::plan::fixtures as f;
    use crate::plan::routes::connectors::NodeNetwork;

    /// The hosts are as release 0.1 stored them.
    const CLUSTER: &str = "
{apiVersion: tailport.dev/v1alpha1, kind: ProxyGroup, metadata: {name: default}, spec: {type: ingress}}
---
{apiVersion: v1, kind: Service, metadata: {name: app}, spec: {selector: {a: b}, clusterIP: 10.96.0.7, ports: [{port: 80}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: far}, spec: {type: ExternalName, externalName: far.test}}
---
apiVersion: v1
kind: Service
metadata: {name: own, namespace: tailport, annotations: {}}
spec: {type: ExternalName, externalName: own.test}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: tcp-services, namespace: tailport, annotations: {}}
data: {a.1: 'default/app:80', a.2: 'default/far:80', a.3: 'own:443::HTTP', a.4: 'default/app:80::HTTP'}
---
{apiVersion: tailport.dev/v1alpha1, kind: Connector, metadata: {name: c}, spec: {hostname: a, subnetRouter: {clusterServices: true}}}
---
apiVersion: tailport.dev/v1alpha1
kind: TailnetHost
metadata: {name: a, namespace: tailport}
spec:
  hostname: a
  group: default
  owner: tailport
  tags: ['tag:k8s']
  router: {connector: c, routes: [10.96.0.0/16]}
  routes:
    - {protocol: TCP, port: 1, source: &main ConfigMap tailport/tcp-services, backend: 'default/app:80', addresses: ['10.96.0.7:80']}
    - {protocol: TCP, port: 2, source: *main, backend: 'default/far:80', externalName: 'far.test:80'}
    - {protocol: TCP, port: 3, source: *main, backend: 'tailport/own:443', guarded: {externalName: 'own.test:443', http: {appProtocol: https}}}
    - {protocol: TCP, port: 4, source: *main, backend: 'default/app:80', guarded: {addresses: ['10.96.0.7:80'], http: {appProtocol: http}}}
";

    #[test]
    fn each_route_that_would_close_comes_with_the_setting_that_keeps_it() {
        let mut cluster = CLUSTER.to_owned();
        for (object, setting, place, fixed) in [
            (
                "ConfigMap",
                "bypass-identity",
                "services, namespace: tailport, annotations: {",
                "tailport.dev/bypass-identity: 'true'",
            ),
            ("ConfigMap", "strictBackends", "spec: {type: ingress", ", strictBackends: false"),
            ("Connector c", "includeExposed", "clusterServices: true", ", includeExposed: true"),
            (
                "Service tailport/own",
                "insecure-backend",
                "own, namespace: tailport, annotations: {",
                "tailport.dev/insecure-backend: 'true'",
            ),
        ] {
            let before = closings(&fixtures::inputs(&cluster), &fixtures::settings(), NOW);
            assert!(
                before[0].object.starts_with(object) && before[0].message.contains(setting),
                "{}",
                before[0].message
            );
            cluster = cluster.replace(place, &format!("{place}{fixed}"));
            assert_eq!(closings(&fixtures::inputs(&cluster), &fixtures::settings(), NOW).len(), before.len() - 1);
        }
        assert!(closings(&fixtures::inputs(&cluster), &fixtures::settings(), NOW).is_empty());
    }

    #[test]
    fn an_exit_nodes_way_to_the_nodes_and_a_node_port_are_listed() {
        let cluster = CLUSTER
            .replace("subnetRouter: {clusterServices: true}", "exitNode: true")
            .replace("routes: [10.96.0.0/16]", "exitNode: true");
        let mut inputs =
            Inputs { nodes: NodeNetwork::new(&[f::node("n", "203.0.113.1")], &[]), ..fixtures::inputs(&cluster) };
        let spec = json!({"type": "LoadBalancer", "loadBalancerClass": names::LOAD_BALANCER_CLASS, "ports": [{"port": 1, "nodePort": 30001}]});
        inputs
            .services
            .push(f::service("a/lb", &json!({"metadata": {"managedFields": [{"manager": "helm"}]}, "spec": spec})));
        let keys: Vec<_> = closings(&inputs, &fixtures::settings(), NOW).into_iter().map(|found| found.key).collect();
        assert!(keys.contains(&"exitNode".into()) && keys.contains(&"30001".into()), "{keys:?}");
    }
}
