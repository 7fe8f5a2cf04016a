//! The status of an Ingress.

use std::collections::BTreeMap;

use k8s_openapi::api::networking::v1::{IngressLoadBalancerIngress, IngressPortStatus};

use super::route;
use crate::crd::{TailnetHost, names};
use crate::model::{Problem, Reason, RouteKey, Severity};

/// The host's name and addresses, from the Ingress's open routes. An Ingress has no conditions, so each port's `error`
/// says why a client would fail.
pub fn status(routes: &[(&TailnetHost, &RouteKey)], problems: &[&Problem]) -> Vec<IngressLoadBalancerIngress> {
    let Some(report) = routes.first().and_then(|(host, _)| route::report_with_addresses(host)) else {
        return Vec::new();
    };
    let refusal = first_error(problems);
    let mut errors = BTreeMap::<u16, Option<Reason>>::new();
    for (port, state) in routes.iter().filter_map(|(host, key)| Some((key.listener.port, route::condition(host, key)?)))
    {
        let error = errors.entry(port).or_insert(refusal);
        *error = error.or((!state.is_true).then_some(state.reason));
    }
    let port = |(port, error): (u16, Option<Reason>)| IngressPortStatus {
        port: port.into(),
        protocol: "TCP".to_owned(),
        error: error.map(qualified),
    };
    let ports = Some(errors.into_iter().map(port).collect::<Vec<_>>()).filter(|ports| !ports.is_empty());
    // external-dns makes A and AAAA records from the addresses, and prefers them to a CNAME for the name.
    let addresses = report.addresses.iter().map(|ip| (None, Some(ip.clone())));
    let entries = [(report.dns_name.clone(), None)].into_iter().chain(addresses);
    entries.map(|(hostname, ip)| IngressLoadBalancerIngress { hostname, ip, ports: ports.clone() }).collect()
}

/// The status of an Ingress that has lost its routes, and whose host keeps its device.
pub fn refused(old: &[IngressLoadBalancerIngress], problems: &[&Problem]) -> Vec<IngressLoadBalancerIngress> {
    let mut status = old.to_vec();
    for port in status.iter_mut().flat_map(|entry| entry.ports.iter_mut().flatten()) {
        port.error = Some(qualified(first_error(problems).unwrap_or(Reason::Unclaimed)));
    }
    status
}

fn first_error(problems: &[&Problem]) -> Option<Reason> {
    problems.iter().map(|problem| problem.fault.reason).find(|reason| reason.severity() == Severity::Error)
}

fn qualified(reason: Reason) -> String {
    format!("{}{reason}", names::PREFIX)
}
