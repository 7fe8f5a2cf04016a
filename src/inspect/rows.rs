//! The rows for a host's routes, and for egress Services.

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;

use super::{Requested, Row, gateway};
use crate::crd::conditions::{self, Condition};
use crate::crd::{EgressRoute, TailnetHost, TailnetHostSpec, names};
use crate::model::{Claim, Listener, Reason, Route};
use crate::plan::routes::backend::Catalog;
use crate::plan::routes::gateway::Outcome;
use crate::plan::status;

/// `live` is the host as it is stored, and `spec` as it is planned.
pub fn of_host(spec: &TailnetHostSpec, live: Option<&TailnetHost>, catalog: &Catalog, outcome: &Outcome) -> Vec<Row> {
    let shown = spec.routes.iter().filter(|route| !live.is_some_and(|host| status::route::is_unused(host, route)));
    shown.flat_map(|route| gateway::rows(of_route(spec, route, live, catalog), route, live, outcome)).collect()
}

pub fn requested_by(Claim { host, route, .. }: &Claim) -> Requested {
    Requested { host: Some(host.clone()), route: Some(route.clone()), has_rows: false }
}

/// The name of the Service that a claim points at.
pub fn service_of(claim: &Claim) -> Option<String> {
    Some(claim.config.as_ref().ok()?.spec.service()?.service.clone())
}

fn of_route(spec: &TailnetHostSpec, route: &Route, live: Option<&TailnetHost>, catalog: &Catalog) -> Row {
    let report = live.and_then(TailnetHost::report);
    let name = report.and_then(|report| report.dns_name.as_ref()).unwrap_or(&spec.hostname);
    let readiness = live
        .filter(|host| host.route(&route.key) == Some(route))
        .and_then(|host| status::route::condition(host, &route.key));
    let target = route.spec.service();
    let has_no_endpoints = target.is_some_and(|target| catalog.check_endpoints(target).is_err());
    let (state, message) = match (readiness, &route.problem) {
        (_, Some(problem)) if !route.is_open() => (Reason::NoBackend, problem.clone()),
        (None, _) => (Reason::Pending, String::new()),
        // Dials fail too, but this is their cause.
        (Some(Condition { reason: Reason::Serving | Reason::DialFailed, .. }), _) if has_no_endpoints => {
            let advice = format!(
                "{} has no ready endpoint; check the Service's selector and its pods",
                route.spec.backend_name()
            );
            (Reason::NoEndpoints, advice)
        }
        (Some(Condition { reason, message, .. }), _) if reason != Reason::Serving => (reason, message),
        (_, Some(problem)) => (Reason::Degraded, problem.clone()),
        _ => (Reason::Serving, String::new()),
    };
    let allow_list = route.access.audience.allow_list();
    Row {
        host: Some(spec.hostname.clone()),
        protocol: Some(route.key.listener.protocol),
        port: Some(route.key.listener.port),
        end_port: route.key.listener.end_port,
        serves: match (route.tls().is_some(), route.is_http()) {
            (true, true) => Some("HTTPS"),
            (true, false) => Some("TLS"),
            (false, is_http) => is_http.then_some("HTTP"),
        },
        rule: route.key.rule(),
        allow: allow_list.map(|list| list.iter().map(ToString::to_string).collect()),
        funnel: route.uses_funnel(),
        in_cluster: route.spec.in_cluster,
        egress: None,
        service: spec.role().service().map(|_| format!("svc:{}", spec.hostname)),
        subnets: Vec::new(),
        names: route
            .spec
            .listeners
            .iter()
            .filter_map(|listener| listener.hostname.clone())
            .chain(route.spec.own_match().and_then(|own| own.host))
            .chain(spec.active_names().filter(|name| name.implied).map(|name| name.name.clone()))
            .collect(),
        address: format!("{name}:{}", route.key),
        tailnet_ips: report.map(|report| report.addresses.clone()).unwrap_or_default(),
        backend: route.spec.backend_name(),
        group: spec.group.clone(),
        tags: spec.tags.clone(),
        source: route.source.to_string(),
        state,
        message,
    }
}

pub fn of_egress(group: &str, route: &EgressRoute, service: &Service) -> Row {
    let all = service.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let condition =
        conditions::get(all, names::SERVICE_CONDITION).unwrap_or_else(|| Condition::no(Reason::Pending, ""));
    let name = format!("{}.{}", service.name_any(), service.namespace().unwrap_or_default());
    let address = format!("{name}:{}", Listener::new(route.service_port, route.protocol));
    let message = if condition.reason == Reason::Serving { String::new() } else { condition.message };
    Row {
        protocol: Some(route.protocol),
        port: Some(route.service_port),
        egress: Some(Box::new(route.clone())),
        backend: if route.is_proxy() {
            "the tailnet".to_owned()
        } else {
            format!("{}:{} on the tailnet", route.full_target(), route.target_port)
        },
        tags: route.device.as_ref().map(|device| device.tags.clone()).unwrap_or_default(),
        group: group.to_owned(),
        ..Row::new(format!("Service {}", route.service), address, condition.reason, message)
    }
}
