//! What would become of ingress-nginx's Ingresses after a change of their class.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::networking::v1::Ingress;
use kube::ResourceExt;
use serde::Serialize;

use super::{Finding, Report};
use crate::crd::{TailnetHostSpec, names};
use crate::model::filter::Filter;
use crate::model::port::{ListenerProtocol, Rule};
use crate::model::{AppProtocol, PathMatch, Reason, Route, ServicePort, Severity, quote};
use crate::plan::inputs::{Inputs, RouteSettings, full_name};
use crate::source::ingress::{class_of, nginx};

const CONTROLLER: &str = "k8s.io/ingress-nginx";
const DEFAULT_CLASS: &str = "ingressclass.kubernetes.io/is-default-class";

#[derive(Serialize)]
pub struct Entry {
    pub object: String,
    pub verdict: Verdict,
    /// The worst first. One that works can have annotations that have no effect with ingress-nginx either.
    pub reasons: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Refused,
    Differs,
    Works,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Differs => "differs",
            Self::Works => "works",
        }
    }

    /// None for a finding that says only what was not checked.
    fn after(reason: Reason) -> Option<Self> {
        match (reason, reason.severity()) {
            (Reason::NotRead | Reason::ServiceNotFound | Reason::NoEndpoints | Reason::Replaced, _) => None,
            (Reason::PathRestricted, _) | (_, Severity::Warning) => Some(Self::Differs),
            (_, Severity::Error) => Some(Self::Refused),
            (_, Severity::Ignored) => Some(Self::Works),
            (_, Severity::Ok | Severity::Waiting) => None,
        }
    }
}

fn title_of(ingress: &Ingress) -> String {
    format!("Ingress {}", full_name(ingress))
}

fn has_annotations(ingress: &Ingress) -> bool {
    ingress.annotations().keys().any(|key| key.starts_with(nginx::PREFIX))
}

/// Gives the Ingresses of these classes tailport's, and returns them. One without a class counts if it is probably
/// theirs.
pub fn change_class(inputs: &mut Inputs, settings: &RouteSettings, classes: &[String]) -> Vec<Arc<Ingress>> {
    let is_named = |name: &str| classes.iter().any(|class| class.trim() == name);
    let mut defaults = inputs
        .ingress_classes
        .iter()
        .filter(|class| class.annotations().get(DEFAULT_CLASS).is_some_and(|it| it == "true"));
    let is_default = defaults.next().map(|class| is_named(&class.name_any()));
    let is_theirs = |ingress: &&mut Arc<Ingress>| match class_of(ingress) {
        Some(class) => is_named(class),
        None => is_default.unwrap_or(!classes.is_empty() && has_annotations(ingress)),
    };
    let change = |ingress: &mut Arc<Ingress>| {
        let ours = settings.ingress_class.as_deref().unwrap_or(names::INGRESS_CLASS);
        Arc::make_mut(ingress).spec.get_or_insert_default().ingress_class_name = Some(ours.to_owned());
        Arc::clone(ingress)
    };
    inputs.ingresses.iter_mut().filter(is_theirs).map(change).collect()
}

/// A note on the Ingresses that are still ingress-nginx's.
pub fn count_left(inputs: &Inputs, settings: &RouteSettings) -> Option<Finding> {
    let controller_of = |name: &str| {
        let class = inputs.ingress_classes.iter().find(|class| class.name_any() == name)?;
        class.spec.as_ref()?.controller.as_deref()
    };
    let is_theirs = |ingress: &&Arc<Ingress>| {
        let class = class_of(ingress).unwrap_or_default();
        controller_of(class).map_or(class.contains("nginx") || has_annotations(ingress), |it| it == CONTROLLER)
    };
    let ours = inputs.classes(settings);
    let left = inputs.ingresses.iter().filter(|ingress| !ours.serves(ingress)).filter(is_theirs);
    let classes: Vec<_> = left.map(|ingress| class_of(ingress).unwrap_or("nginx")).collect();
    Some(Finding::new(String::new(), Reason::NotRead, left_alone(&classes, "check")?))
}

/// `classes` has the class of each Ingress that a command has passed over.
pub fn left_alone(classes: &[impl AsRef<str>], verb: &str) -> Option<String> {
    let distinct = Vec::from_iter(classes.iter().map(AsRef::as_ref).collect::<BTreeSet<_>>()).join(",");
    let (count, them) = match classes.len() {
        0 => return None,
        1 => ("1 Ingress of ingress-nginx is".to_owned(), "it"),
        count => (format!("{count} Ingresses of ingress-nginx are"), "them"),
    };
    Some(format!("{count} left out; to {verb} {them}, add --nginx-class {distinct}"))
}

/// For a cluster in which tailport runs.
pub fn of_live(mut inputs: Inputs, settings: &RouteSettings, classes: &[String], now: Timestamp) -> Vec<Entry> {
    let moved = change_class(&mut inputs, settings, classes);
    let Report { problems, notes, hosts, .. } = Report::of(&inputs, settings, now);
    inventory(&moved, problems.iter().chain(&notes).chain(&differences(&moved, &hosts)))
}

pub fn inventory<'a>(moved: &[Arc<Ingress>], findings: impl Iterator<Item = &'a Finding>) -> Vec<Entry> {
    let mut by_object: BTreeMap<_, _> = moved.iter().map(|ingress| (title_of(ingress), Vec::new())).collect();
    for (finding, keys) in Finding::merged(findings) {
        let text = if keys.is_empty() { finding.message.clone() } else { format!("{keys}: {}", finding.message) };
        if let Some(reasons) = by_object.get_mut(&finding.object) {
            reasons.extend(Verdict::after(finding.reason).map(|verdict| (verdict, text)));
        }
    }
    let entry = |(object, mut reasons): (String, Vec<(Verdict, String)>)| {
        reasons.sort();
        let verdict = reasons.first().map_or(Verdict::Works, |(worst, _)| *worst);
        Entry { object, verdict, reasons: reasons.into_iter().map(|(_, text)| text).collect() }
    };
    by_object.into_iter().map(entry).collect()
}

/// What is tailport's usual behaviour, and so no problem of an Ingress that was written for it.
pub fn differences(moved: &[Arc<Ingress>], hosts: &BTreeMap<String, TailnetHostSpec>) -> Vec<Finding> {
    let by_title: BTreeMap<_, _> = moved.iter().map(|ingress| (title_of(ingress), ingress)).collect();
    let routes = hosts.values().flat_map(|host| &host.routes).filter(|route| route.key.listener.port == 443);
    let of_route = |route: &Route| {
        let (ingress, rule) = (by_title.get(&route.source.to_string())?, route.spec.own_rule()?);
        let all = [
            implied_protocol(route, rule),
            whole_segments(ingress, route),
            prefix_header(rule),
            plain_http(ingress, route),
        ];
        Some(all.into_iter().flatten().map(|text| Finding::new(title_of(ingress), Reason::DiffersFromNginx, text)))
    };
    routes.filter_map(of_route).flatten().collect()
}

fn implied_protocol(route: &Route, rule: &Rule) -> Option<String> {
    let target = route.spec.service().filter(|_| route.is_http() && rule.options.protocol.is_none())?;
    let is_implied =
        target.port == ServicePort::Name("https".to_owned()) || route.backend()?.app_protocol != AppProtocol::Http;
    is_implied.then(|| {
        format!("tailport speaks TLS or HTTP/2 to {target}, going by its port, where ingress-nginx speaks plain HTTP; set backend-protocol")
    })
}

fn whole_segments(ingress: &Ingress, route: &Route) -> Option<String> {
    let PathMatch::Prefix(prefix) = &route.key.matches.as_ref()?.path else { return None };
    let rules = ingress.spec.iter().flat_map(|spec| spec.rules.iter().flatten());
    let mut paths = rules.flat_map(|rule| &rule.http).flat_map(|http| &http.paths);
    let is_open = paths.any(|path| path.path_type == "ImplementationSpecific" && path.path.as_ref() == Some(prefix));
    (is_open && !prefix.is_empty()).then(|| {
        format!("{} takes whole segments, where ingress-nginx also takes {prefix}x; set its pathType to Prefix, or set use-regex", quote(prefix))
    })
}

fn prefix_header(rule: &Rule) -> Option<String> {
    let has_prefix = rule.filters.iter().any(|filter| matches!(filter, Filter::ForwardedPrefix(_)));
    let advice =
        "the backend gets X-Forwarded-Prefix, which ingress-nginx sends only with a rewrite; remove x-forwarded-prefix";
    (has_prefix && rule.rewrite_for(None).is_none()).then(|| advice.to_owned())
}

fn plain_http(ingress: &Ingress, route: &Route) -> Option<String> {
    let is = |name, word: &str| {
        ingress.annotations().get(&nginx::key(name)).is_some_and(|value| value.trim().eq_ignore_ascii_case(word))
    };
    let is_passed_through = route.spec.has(|protocol| protocol == ListenerProtocol::TlsPassthrough);
    (is_passed_through && is("ssl-redirect", "false") && !is("force-ssl-redirect", "true"))
        .then(|| "with ssl-passthrough, port 80 always redirects to HTTPS; remove ssl-redirect".to_owned())
}
