//! The status of a PeerRelay.

use std::net::SocketAddr;

use jiff::Timestamp;

use super::route;
use crate::crd::conditions::{self, Condition, DIRECT_PATH, READY};
use crate::crd::{PeerRelay, PeerRelayStatus, RelayEndpoint, TailnetHost};
use crate::model::{Problem, Reason};

/// `hosts` are those that name the PeerRelay.
pub fn update(relay: &mut PeerRelay, hosts: &[&TailnetHost], problems: &[&Problem], now: Timestamp) {
    let (wanted, generation) = (usize::from(relay.spec.replicas.unwrap_or(1)), relay.metadata.generation);
    let mut status = PeerRelayStatus {
        observed_generation: generation,
        endpoints: hosts.iter().flat_map(|host| endpoints_of(host)).collect(),
        conditions: relay.status.take().unwrap_or_default().conditions,
    };
    status.endpoints.sort_by_key(|endpoint| endpoint.replica);
    let warnings = problems.iter().map(ToString::to_string).collect::<Vec<_>>().join(". ");
    let failing = hosts.iter().map(|host| of_host(host)).find(|condition| !condition.is_true);
    let ready = match (problems.first(), failing) {
        (Some(first), _) if hosts.len() < wanted || first.fault.reason == Reason::HostNotWritten => {
            Condition::no(first.fault.reason, warnings)
        }
        (_, Some(failing)) => failing,
        _ if hosts.len() < wanted => Condition::no(Reason::Connecting, "the hosts are being created"),
        (Some(_), _) => Condition::yes(Reason::Degraded, warnings),
        (None, _) => Condition::yes(Reason::Serving, format!("{} of {wanted} hosts relay", hosts.len())),
    };
    conditions::set(&mut status.conditions, READY, &ready, generation, now);
    relay.status = Some(status);
}

pub fn endpoints_of(host: &TailnetHost) -> Vec<RelayEndpoint> {
    let report = route::report_if_running(host).and_then(|report| report.relay.as_ref());
    let Some((relay, report)) = host.spec.role().relay().zip(report) else { return Vec::new() };
    let all = report.endpoints.iter().filter_map(|endpoint| endpoint.parse::<SocketAddr>().ok());
    all.map(|one| RelayEndpoint { replica: relay.replica, address: one.ip().to_string(), port: one.port() }).collect()
}

/// Whether clients can use one of its hosts.
pub fn of_host(host: &TailnetHost) -> Condition {
    let starting = || {
        Condition::no(
            Reason::Connecting,
            "the relay is starting; if that lasts, check that the proxy's image is the operator's",
        )
    };
    let ready = conditions::get(host.conditions(), READY).unwrap_or_else(starting);
    let path = conditions::get(host.conditions(), DIRECT_PATH).filter(|path| !path.is_true);
    let report = route::report_if_running(host).and_then(|report| report.relay.as_ref());
    let has_endpoints = report.is_some_and(|report| !report.endpoints.is_empty());
    match (report, path) {
        _ if !route::is_on_the_tailnet(&ready) => ready,
        (_, Some(path)) if !has_endpoints || path.reason != Reason::LoadBalancerPending => path,
        (None, _) => starting(),
        (Some(report), _) if !report.listening => {
            let advice = "the relay does not listen; free its UDP port, or remove disable-relay-server from the policy's nodeAttrs";
            Condition::no(Reason::RelayNotListening, advice)
        }
        _ if !has_endpoints => {
            Condition::no(Reason::LoadBalancerPending, "the load balancer's name does not resolve yet")
        }
        _ => Condition::yes(Reason::Serving, ""),
    }
}
