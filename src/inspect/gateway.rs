//! The rows and findings of Gateway API's objects.

use std::collections::{BTreeMap, BTreeSet};

use super::{Requested, Row};
use crate::crd::TailnetHost;
use crate::model::filter::Filter;
use crate::model::port::{FirstMessage, PortListener, RuleSet};
use crate::model::{Audience, HttpMatch, Problem, Reason, Route};
use crate::plan::routes::gateway::{Attachment, Outcome};
use crate::plan::status::route::dial_fault;

/// How many hosts and paths a row shows.
const MATCHES_SHOWN: usize = 3;

/// Splits the row of a Gateway's port into one for each of its routes. Any other row stays as it is.
pub fn rows(row: Row, route: &Route, live: Option<&TailnetHost>, outcome: &Outcome) -> Vec<Row> {
    if !route.is_of_gateway() {
        return vec![row];
    }
    let port = &route.spec;
    if port.rule_sets().next().is_none() {
        return vec![Row { backend: "no route".to_owned(), ..row }];
    }
    let is_here =
        |one: &&Attachment| one.gateway.reference() == route.source && one.ports.contains(&route.key.listener);
    let attachments =
        outcome.routes.values().filter_map(|own| Some((own.source.reference(), own.attachments.iter().find(is_here)?)));
    let attachments: BTreeMap<_, _> = attachments.collect();
    let failures = live.and_then(TailnetHost::report).map_or(&[][..], |report| &report.dial_failures);

    let routes = port.listeners.iter().flat_map(|listener| listener.routes.iter().map(move |own| (listener, own)));
    let row_of = |(listener, own): (&PortListener, &RuleSet)| {
        let backends: BTreeSet<_> = own.backends().map(ToString::to_string).collect();
        let planned =
            attachments.get(route.source_of(own)).and_then(|one| one.unresolved.clone().or(one.failure.clone()));
        let failed = failures.iter().find(|one| {
            one.port == route.key.listener.port && backends.contains(one.rule.as_deref().unwrap_or_default())
        });
        let (state, message) = match (planned.or(failed.map(|failure| dial_fault(&failure.error))), row.state) {
            (Some(fault), _) => (fault.reason, fault.message),
            // It is another route's backend that fails.
            (None, Reason::DialFailed) => (Reason::Serving, String::new()),
            (None, state) => (state, row.message.clone()),
        };
        let redirects = own.rules.iter().flat_map(|rule| &rule.filters).any(|one| matches!(one, Filter::Redirect(_)));
        let backends: Vec<_> = backends.into_iter().chain(redirects.then(|| "a redirect".to_owned())).collect();
        let (rule, own_list) = (describe(own), own.audience.as_ref().and_then(Audience::allow_list));
        Row {
            serves: (listener.protocol.first_message() != FirstMessage::Anything).then(|| listener.protocol.name()),
            address: rule.as_ref().map_or(row.address.clone(), |rule| format!("{} {rule}", row.address)),
            allow: own_list.map(|list| list.iter().map(ToString::to_string).collect()).or(row.allow.clone()),
            funnel: row.funnel && own.audience.is_none(),
            backend: backends.join(", "),
            source: route.source_of(own).to_string(),
            names: own.hostnames.iter().chain(&listener.hostname).cloned().collect(),
            rule,
            state,
            message,
            ..row.clone()
        }
    };
    routes.map(row_of).collect()
}

/// The first of a route's hosts and paths. None for a TCP or UDP route.
fn describe(route: &RuleSet) -> Option<String> {
    let mut paths: Vec<_> = route.rules.iter().flat_map(|rule| &rule.matches).map(|by| by.path.clone()).collect();
    paths.dedup();
    let with_host = |path| HttpMatch { host: route.hostnames.first().cloned(), path }.to_string();
    let mut all = if paths.is_empty() { route.hostnames.clone() } else { paths.into_iter().map(with_host).collect() };
    if all.len() > MATCHES_SHOWN {
        all.splice(MATCHES_SHOWN.., ["...".to_owned()]);
    }
    (!all.is_empty()).then(|| all.join(","))
}

pub fn requested_by(problem: &Problem, outcome: &Outcome) -> Option<Requested> {
    let (uid, host_of) = (&problem.source.uid, |uid: &String| outcome.parents.get(uid)?.host.clone());
    if let Some(policy) = outcome.policies.get(uid) {
        return Some(Requested {
            host: host_of(&policy.gateways.first()?.uid),
            has_rows: true,
            ..Requested::default()
        });
    }
    let Some(route) = outcome.routes.get(uid) else {
        return Some(Requested { host: host_of(uid), ..Requested::default() });
    };
    Some(Requested {
        host: host_of(&route.attachments.first()?.gateway.uid),
        route: None,
        has_rows: route.attachments.iter().all(|one| one.refusal.as_ref() != Some(&problem.fault)),
    })
}
