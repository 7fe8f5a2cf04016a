//! The status of an exposed Service.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service};

use super::route;
use crate::crd::TailnetHost;
use crate::crd::conditions::Condition;
use crate::model::{Problem, Reason, Route, RouteKey};
use crate::source::wants_virtual_ip;

/// `status`, with the mode that the Service asks for.
pub fn of_service(
    service: &Service,
    routes: &[(&TailnetHost, &RouteKey)],
    problems: &[&Problem],
) -> (Condition, Vec<LoadBalancerIngress>) {
    let (condition, mut ingress) = status(routes, problems);
    if wants_virtual_ip(service) == Ok(true) {
        // A Service must not capture the traffic for a host that its namespace only shares.
        let own = routes.iter().filter(|(host, _)| service.metadata.namespace.as_ref() == Some(&host.spec.owner));
        let addresses: Vec<_> = own
            .filter_map(|(host, _)| route::report_with_addresses(host))
            .flat_map(|report| &report.addresses)
            .collect();
        for entry in ingress.iter_mut().filter(|entry| entry.ip.as_ref().is_some_and(|ip| addresses.contains(&ip))) {
            entry.ip_mode = Some("VIP".to_owned());
        }
    }
    (condition, ingress)
}

/// A condition and addresses, from its open routes and its problems.
pub fn status(routes: &[(&TailnetHost, &RouteKey)], problems: &[&Problem]) -> (Condition, Vec<LoadBalancerIngress>) {
    let hosts: BTreeMap<_, _> = routes.iter().map(|(host, _)| (&host.metadata.name, *host)).collect();
    let mut places = Vec::new();
    let mut ingress = Vec::new();
    for report in hosts.into_values().filter_map(route::report_with_addresses) {
        // Without the Proxy mode, kube-proxy would capture the cluster's own traffic to these addresses.
        let address = |ip: &String| LoadBalancerIngress {
            ip: Some(ip.clone()),
            ip_mode: Some("Proxy".to_owned()),
            ..LoadBalancerIngress::default()
        };
        ingress.push(LoadBalancerIngress { hostname: report.dns_name.clone(), ..LoadBalancerIngress::default() });
        ingress.extend(report.addresses.iter().map(address));
        places.push(format!("{} ({})", report.dns_name.as_deref().unwrap_or_default(), report.addresses.join(", ")));
    }
    let is_public = routes.iter().any(|(host, key)| host.route(key).is_some_and(Route::uses_funnel));
    (condition(routes, problems, &(places.join(" and ") + route::funnel_note(is_public))), ingress)
}

fn condition(routes: &[(&TailnetHost, &RouteKey)], problems: &[&Problem], places: &str) -> Condition {
    let listed = problems.iter().map(ToString::to_string).collect::<Vec<_>>().join(". ");
    let mut reasons = problems.iter().map(|problem| problem.fault.reason);
    if let Some(reason) = reasons.find(|reason| matches!(reason, Reason::HostNotWritten | Reason::NoEndpoints)) {
        return Condition::no(reason, listed);
    }
    let creating = || Condition::no(Reason::Connecting, "the host is being created");
    let states = routes.iter().map(|(host, key)| route::condition(host, key).unwrap_or_else(creating));
    let worst = states.filter(|state| state.reason != Reason::Serving).min_by_key(|state| state.is_true);
    match (worst, problems.first()) {
        (Some(failing), _) if !failing.is_true => failing,
        (_, Some(problem)) if routes.is_empty() => Condition::no(problem.fault.reason, listed),
        (_, None) if routes.is_empty() => creating(),
        (_, Some(_)) => Condition::yes(Reason::Degraded, format!("serving at {places}; {listed}")),
        (Some(warning), None) => warning,
        (None, None) => Condition::yes(Reason::Serving, format!("serving at {places}")),
    }
}
