//! Runs the operator's planner on a set of objects, and reports the result for users. This module does no I/O.

pub mod access;
mod connector;
pub mod diagnosis;
#[cfg(test)]
pub mod fixtures;
mod gateway;
pub mod manifests;
pub mod namespace;
pub mod nginx;
pub mod official;
pub mod offline;
pub mod policy;
mod rows;
pub mod selection;
#[cfg(test)]
mod tests;
pub mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use crate::crd::{EgressRoute, TailnetHostSpec};
use crate::model::{Fault, Hostname, Listener, Problem, Protocol, Reason, RouteKey, Severity, SourceKind, quote};
use crate::plan::egress;
use crate::plan::inputs::{Inputs, Planned, RouteSettings, full_name};
use crate::plan::routes::Snapshot;
use crate::plan::routes::backend::ServiceKey;
use crate::source::egress::EgressService;

#[derive(Default, Serialize)]
pub struct Report {
    /// Includes a row for each refused entry.
    pub routes: Vec<Row>,
    pub problems: Vec<Finding>,
    /// What is so, and is no problem.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<Finding>,
    /// The planned hosts, without their certificates.
    #[serde(skip)]
    hosts: BTreeMap<String, TailnetHostSpec>,
    /// The Services whose endpoints the rows depend on.
    #[serde(skip)]
    pub backends: BTreeSet<ServiceKey>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    /// None for egress, and for an entry whose host could not be read.
    pub host: Option<String>,
    pub protocol: Option<Protocol>,
    pub port: Option<u16>,
    /// The last port of a range.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_port: Option<u16>,
    /// `HTTPS`, `HTTP` or `TLS`, unless the route forwards bytes as they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serves: Option<&'static str>,
    /// The hosts and paths of an Ingress rule, or of a Gateway's route.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<String>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub funnel: bool,
    /// Whether pods may use it too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_cluster: bool,
    /// Set if the host is a Tailscale Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// The prefixes of a Connector's route.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub subnets: Vec<String>,
    /// The host names of its rule.
    #[serde(skip)]
    pub names: Vec<String>,
    #[serde(skip)]
    pub egress: Option<Box<EgressRoute>>,
    /// What clients dial.
    pub address: String,
    #[serde(rename = "tailnetIPs")]
    pub tailnet_ips: Vec<String>,
    pub backend: String,
    pub group: String,
    pub tags: Vec<String>,
    pub source: String,
    pub state: Reason,
    pub message: String,
}

/// A problem or a note about an object, as the commands print it.
#[derive(Clone, Serialize)]
pub struct Finding {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    pub object: String,
    pub key: String,
    /// The host that the key asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub reason: Reason,
    pub message: String,
}

impl Finding {
    pub fn new(object: String, reason: Reason, message: String) -> Self {
        Self { file: None, object, key: String::new(), host: None, reason, message }
    }

    /// Each problem once, with the quoted keys that have it. An Ingress has most of its problems on two ports.
    pub fn merged<'a>(all: impl IntoIterator<Item = &'a Self>) -> Vec<(&'a Self, String)> {
        const KEYS_SHOWN: usize = 4;
        let (mut positions, mut merged) = (BTreeMap::new(), Vec::<(&Self, Vec<&str>)>::new());
        for finding in all {
            let position = *positions.entry((&finding.file, &finding.object, &finding.message)).or_insert(merged.len());
            merged.extend((position == merged.len()).then_some((finding, Vec::new())));
            merged[position].1.extend(Some(&*finding.key).filter(|key| !key.is_empty()));
        }
        let show = |keys: Vec<&str>| {
            let more = (keys.len() > KEYS_SHOWN).then(|| format!("and {} more", keys.len() - KEYS_SHOWN));
            keys.into_iter().take(KEYS_SHOWN).map(quote).chain(more).collect::<Vec<_>>().join(", ")
        };
        merged.into_iter().map(|(finding, keys)| (finding, show(keys))).collect()
    }
}

impl Report {
    pub fn of(inputs: &Inputs, settings: &RouteSettings, now: Timestamp) -> Self {
        let requests = inputs.read(settings).requests;
        let claims = requests.claims.into_iter();
        let claims: BTreeMap<_, _> =
            claims.map(|claim| ((Arc::clone(&claim.source), claim.key.clone()), claim)).collect();
        let Planned { plan, snapshot, backends } = inputs.plan(settings, now);

        let mut report = Self::default();
        for (name, spec) in &plan.hosts {
            let live = snapshot.hosts.get(name).map(AsRef::as_ref);
            report.routes.extend(rows::of_host(spec, live, &snapshot.catalog, &plan.gateway_api));
            report.routes.extend(connector::rows(spec, inputs).into_iter().chain(connector::of_relay(spec, live)));
        }
        for Problem { source, key, fault } in plan.notes {
            let source = source.to_string();
            let host = report.routes.iter().find(|row| row.source == source).and_then(|row| row.host.clone());
            report.notes.push(Finding { key, host, ..Finding::new(source, fault.reason, fault.message) });
        }
        let mut problems = plan.problems;
        problems.extend(report.add_egress(inputs, settings, snapshot, now));
        problems.sort_by(|a, b| (&a.source, &a.key).cmp(&(&b.source, &b.key)));
        let granted: BTreeSet<_> = report.routes.iter().filter(|row| row.subnets.is_empty()).map(Row::key).collect();
        let parents: BTreeMap<_, _> =
            plan.hosts.values().filter_map(|spec| Some((spec.role().parent()?, &spec.hostname))).collect();
        let asked = requests.ingresses.iter().map(|ingress| (ingress.source.to_string(), ingress.host.clone()));
        let served = report.routes.iter().filter(|row| !row.source.starts_with(SourceKind::ConfigMap.name()));
        let served = served.filter_map(|row| Some((row.source.clone(), row.host.as_ref()?.parse::<Hostname>().ok()?)));
        let hosts_of_sources: BTreeMap<_, _> = asked.chain(served).collect();
        for problem in problems {
            let claim = claims.get(&(Arc::clone(&problem.source), problem.key.clone()));
            let requested =
                claim.map(rows::requested_by).or_else(|| gateway::requested_by(&problem, &plan.gateway_api));
            let of_parent = parents.get(&problem.source.reference());
            let requested =
                of_parent.map(|host| Requested { host: host.parse().ok(), ..Requested::default() }).or(requested);
            // An annotation or a refused path makes no claim, and is still about its source's host.
            let mut requested = requested.unwrap_or_default();
            requested.host = requested.host.or_else(|| hosts_of_sources.get(&problem.source.to_string()).cloned());
            report.add_problem(problem, requested, &granted);
        }
        let unread = inputs.unread_faults().into_iter().map(|(about, Fault { reason, message })| {
            let (kind, name) = (about.kind.unwrap_or_default(), about.name.unwrap_or_default());
            let namespace = about.namespace.filter(|_| kind != "Namespace").map(|namespace| namespace + "/");
            Finding::new(format!("{kind} {}{name}", namespace.unwrap_or_default()), reason, message)
        });
        report.problems.splice(..0, unread);
        Self { hosts: plan.hosts, backends, ..report }
    }

    fn add_egress(
        &mut self,
        inputs: &Inputs,
        settings: &RouteSettings,
        ingress: Snapshot,
        now: Timestamp,
    ) -> Vec<Problem> {
        let Snapshot { groups, namespace_labels, identity_owners, .. } = ingress;
        // The replicas' state comes from each Service's condition, so the pods are not needed.
        let (policy, hosts, pods) = (&settings.policy, inputs.hosts.clone(), BTreeMap::new());
        let handed_to = settings.handed_to(&inputs.config_maps);
        let snapshot =
            egress::EgressSnapshot { policy, groups, hosts, pods, namespace_labels, identity_owners, handed_to };
        let plan = egress::plan(&EgressService::read_all(&inputs.services), &snapshot, now);
        let services: BTreeMap<_, _> = inputs.services.iter().map(|service| (full_name(&**service), service)).collect();
        for (group, routes) in &plan.routes {
            let active = routes.iter().filter(|route| route.released_at.is_none());
            self.routes
                .extend(active.filter_map(|route| Some(rows::of_egress(group, route, services.get(&route.service)?))));
        }
        plan.problems
    }

    /// If the problem blocks a route, this also adds a row for the refused entry.
    fn add_problem(&mut self, problem: Problem, requested: Requested, granted: &BTreeSet<RowKey>) {
        let Problem { source, key, fault: Fault { reason, message } } = problem;
        let Requested { host, route, has_rows } = requested;
        let mut row = Row::new(source.to_string(), key.clone(), Reason::Refused, message.clone());
        if let Some((host, route)) = host.as_ref().zip(route) {
            let Listener { protocol, port, end_port } = route.listener;
            (row.protocol, row.port, row.end_port, row.rule) = (Some(protocol), Some(port), end_port, route.rule());
            row.address = format!("{host}:{route}");
            row.names.extend(route.matches.and_then(|matches| matches.host.clone()));
        }
        row.host = host.as_ref().map(ToString::to_string);
        self.problems.push(Finding {
            key,
            host: row.host.clone(),
            ..Finding::new(source.to_string(), reason, message)
        });
        if reason.severity() == Severity::Error && !has_rows && !granted.contains(&row.key()) {
            self.routes.push(row);
        }
    }
}

/// What a problem's key asks for.
#[derive(Default)]
struct Requested {
    host: Option<Hostname>,
    route: Option<RouteKey>,
    /// Whether the rows of a Gateway's route already show the problem.
    has_rows: bool,
}

/// A row's source, host, protocol, port and rule.
type RowKey = (String, Option<String>, Option<Protocol>, [Option<u16>; 2], Option<String>);

impl Row {
    fn new(source: String, address: String, state: Reason, message: String) -> Self {
        let (host, protocol, port, tailnet_ips, backend, group, tags) = Default::default();
        let (serves, rule, allow, funnel, service, subnets) = Default::default();
        Self {
            host,
            protocol,
            port,
            end_port: None,
            in_cluster: false,
            egress: None,
            serves,
            rule,
            allow,
            funnel,
            service,
            subnets,
            names: Vec::new(),
            address,
            tailnet_ips,
            backend,
            group,
            tags,
            source,
            state,
            message,
        }
    }

    fn key(&self) -> RowKey {
        (self.source.clone(), self.host.clone(), self.protocol, [self.port, self.end_port], self.rule.clone())
    }

    /// The backend, and what happens on the way to it.
    pub fn backend_with_options(&self) -> String {
        let access = if self.funnel { Some("Funnel") } else { self.allow.as_ref().map(|_| "allow list") };
        let options: Vec<_> = self.serves.into_iter().chain(access).chain(self.service.as_deref()).collect();
        if options.is_empty() { self.backend.clone() } else { format!("{} ({})", self.backend, options.join(", ")) }
    }
}
