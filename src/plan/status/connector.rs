//! The status of a Connector.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::route;
use crate::crd::conditions::{self, Condition, DNS_READY, READY};
use crate::crd::{Connector, ConnectorStatus, Learning, Router, RouterReport, SplitDns, TailnetHost};
use crate::model::subnet::MAX_LEARNT_ROUTES;
use crate::model::{Fault, Problem, Reason, shorten};

const NOT_ADVERTISED: &str =
    "the proxy has not advertised the routes yet; if that lasts, check that its image is the operator's";

/// What the control server's API says about a Connector's host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routing {
    pub approved: BTreeSet<String>,
    /// Why the routes could not be read or approved.
    pub approval_failure: Option<Fault>,
    pub dns: DnsEntry,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum DnsEntry {
    #[default]
    Unknown,
    Set,
    /// The credentials or the control server have no API for it.
    NoApi,
    Failed(Fault),
}

pub struct ConnectorFacts<'a> {
    pub host: Option<&'a TailnetHost>,
    pub problems: &'a [&'a Problem],
    pub routing: Option<&'a Routing>,
    pub now: Timestamp,
}

pub fn update(connector: &mut Connector, facts: &ConnectorFacts) {
    let (router, routing) = (facts.host.and_then(|host| host.spec.role().router()), facts.routing.cloned());
    let (report, routing) = (facts.host.and_then(route::report_with_addresses), routing.unwrap_or_default());
    let seen =
        facts.host.and_then(route::report_if_running).and_then(|report| report.router.clone()).unwrap_or_default();
    // The API also knows the routes of a standby router, and the device knows its own without any API.
    let is_approved = |route: &String| routing.approved.contains(route) || seen.approved.contains(route);
    let wanted = router.map(Router::advertised).unwrap_or_default();
    let (approved_routes, waiting_routes): (Vec<_>, Vec<_>) = wanted.iter().cloned().partition(is_approved);

    let generation = connector.metadata.generation;
    let mut status = ConnectorStatus {
        observed_generation: generation,
        dns_name: report.and_then(|report| report.dns_name.clone()),
        addresses: report.map(|report| report.addresses.clone()).unwrap_or_default(),
        advertised_routes: seen.advertised.clone(),
        approved: format!("{}/{}", approved_routes.len(), wanted.len()),
        learnt_routes: seen.learning.as_ref().map(|learning| learning.routes),
        approved_routes,
        waiting_routes,
        conditions: connector.status.take().unwrap_or_default().conditions,
    };
    let dns = router.and_then(|router| router.dns.as_ref()).map(|entry| dns_ready(entry, &routing.dns, &seen));
    let ready =
        not_ready(facts, &status, &wanted, &routing).or_else(|| not_learning(router?, &seen)).unwrap_or_else(|| {
            let warnings = dns.iter().filter(|dns| !dns.is_true).map(|dns| dns.message.clone());
            let warnings = warnings.chain(seen.learning.iter().flat_map(learning_warnings));
            let warnings: Vec<_> = facts.problems.iter().map(ToString::to_string).chain(warnings).collect();
            let apps = seen.learning.iter().map(|learning| format!("{} domains", learning.domains));
            let serving = format!(
                "routing {}{}",
                list(&apps.chain(wanted.clone()).collect::<Vec<_>>()),
                router.map(exceptions).unwrap_or_default()
            );
            match warnings.as_slice() {
                [] => Condition::yes(Reason::Serving, serving),
                _ => Condition::yes(Reason::Degraded, format!("{serving}; {}", warnings.join(". "))),
            }
        });
    conditions::set(&mut status.conditions, READY, &ready, generation, facts.now);
    match dns {
        Some(dns) => conditions::set(&mut status.conditions, DNS_READY, &dns, generation, facts.now),
        None => status.conditions.retain(|condition| condition.type_ != DNS_READY),
    }
    connector.status = Some(status);
}

fn not_learning(router: &Router, seen: &RouterReport) -> Option<Condition> {
    let no_domains = "the tailnet's policy gives the device's tags no app; add one to the node attribute \
                      tailscale.com/app-connectors, which Headscale does not have";
    match &seen.learning {
        None if router.app_connector => Some(Condition::no(Reason::RoutesNotAdvertised, NOT_ADVERTISED)),
        Some(Learning { domains: 0, routes: 0, .. }) => Some(Condition::no(Reason::NoDomains, no_domains)),
        Some(Learning { routes, waiting, .. }) if *waiting > 0 && waiting == routes => {
            Some(Condition::no(Reason::RoutesNotApproved, unapproved(*waiting)))
        }
        _ => None,
    }
}

fn unapproved(count: u32) -> String {
    format!("clients do not get {count} learnt routes; approve them with autoApprovers, as tailport policy prints it")
}

fn learning_warnings(learning: &Learning) -> impl Iterator<Item = String> {
    let is_full = usize::try_from(learning.routes).is_ok_and(|routes| routes >= MAX_LEARNT_ROUTES);
    let full = is_full.then(|| format!("it has {MAX_LEARNT_ROUTES} routes, so each new one replaces the oldest; list the apps' ranges in appConnector.routes"));
    let refused = learning
        .refused
        .as_ref()
        .map(|route| format!("an app leads to {route}, which is never routed; correct its DNS"));
    [(learning.waiting > 0).then(|| unapproved(learning.waiting)), full, refused].into_iter().flatten()
}

fn exceptions(router: &Router) -> String {
    let closed: Vec<_> = router.closed.keys().cloned().collect();
    let callers = if router.allow.is_some() { ", for its allow list" } else { "" };
    if closed.is_empty() {
        return callers.to_owned();
    }
    format!("{callers}, but not to the backends of HTTP routes and allow lists (ports {})", list(&closed))
}

fn list(routes: &[String]) -> String {
    shorten(&routes.join(", "), 300)
}

fn not_ready(
    facts: &ConnectorFacts,
    status: &ConnectorStatus,
    wanted: &[String],
    routing: &Routing,
) -> Option<Condition> {
    if let Some(unwritten) = facts.problems.iter().find(|problem| problem.fault.reason == Reason::HostNotWritten) {
        return Some(Condition::from(&unwritten.fault));
    }
    let learns = facts.host.and_then(|host| host.spec.role().router()).is_some_and(|router| router.app_connector);
    let allow = facts.host.and_then(|host| host.spec.role().router()?.allow.as_ref());
    if let Some(first) =
        facts.problems.first().filter(|_| wanted.is_empty() && !learns || allow.is_some_and(Vec::is_empty))
    {
        let all: Vec<_> = facts.problems.iter().map(ToString::to_string).collect();
        return Some(Condition::no(first.fault.reason, all.join(". ")));
    }
    let Some(ready) = facts.host.and_then(|host| conditions::get(host.conditions(), READY)) else {
        return Some(Condition::no(Reason::Connecting, "the host is being created"));
    };
    if !route::is_on_the_tailnet(&ready) {
        return Some(ready);
    }
    if status.advertised_routes != wanted {
        return Some(Condition::no(Reason::RoutesNotAdvertised, NOT_ADVERTISED));
    }
    let (reason, fix) = routing.approval_failure.as_ref().map_or(
        (Reason::RoutesNotApproved, "approve them on the control server, or with autoApprovers in its policy"),
        |failure| (failure.reason, &failure.message),
    );
    let waiting = &status.waiting_routes;
    (!waiting.is_empty()).then(|| Condition::no(reason, format!("waiting for approval of {}; {fix}", list(waiting))))
}

fn dns_ready(SplitDns { domain, nameserver }: &SplitDns, entry: &DnsEntry, seen: &RouterReport) -> Condition {
    let missing = |fix: &str| format!("names in {domain} do not resolve on the tailnet: {fix}");
    match entry {
        _ if seen.has_dns || *entry == DnsEntry::Set => {
            Condition::yes(Reason::SplitDNSSet, format!("the tailnet sends queries for {domain} to {nameserver}"))
        }
        DnsEntry::Failed(fault) => Condition::no(fault.reason, missing(&fault.message)),
        DnsEntry::NoApi => Condition::no(
            Reason::SplitDNSMissing,
            missing(&format!(
                "no API can set split DNS; on Headscale, add this to its config file and restart it:\n\
                 dns:\n  nameservers:\n    split:\n      {domain}: [\"{nameserver}\"]"
            )),
        ),
        DnsEntry::Unknown | DnsEntry::Set => Condition::no(Reason::Pending, missing("the entry is being added")),
    }
}
