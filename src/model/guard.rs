//! Guards keep callers away from a restricted path when their request matches some other rule.
//!
//! That happens if the restricted rule was refused, or if the request comes under another name, on another port or
//! host, or in another letter case. `docs/access.md` explains it for users.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::filter::{Filter, PathChange};
use super::pattern::Reach;
use super::port::{RequestMatch, Rule, is_default, precision};
use super::{Audience, Backends, PathMatch, Route, SourceRef, Target};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Guard {
    pub source: SourceRef,
    pub audience: Audience,
    /// The ids of the source's checks, such as a password. A rule that has them all is not bound by the guard.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<u64>,
    /// Empty for every name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hostnames: Vec<String>,
    /// Set if the host does not serve the rules. They then also hide its namespace's wider rules for other backends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_name: bool,
    /// Where the source may have rules, and so may hide those of other namespaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listeners: Vec<ListenerName>,
    pub rules: Vec<GuardRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ListenerName {
    pub port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GuardRule {
    pub matches: Vec<RequestMatch>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backends: Vec<GuardedBackend>,
}

/// What is not known stands for every Service of the namespace, or for every port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GuardedBackend {
    pub namespace: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewrite: Option<PathChange>,
}

/// The rule that takes a request, and where it sends it.
#[derive(Clone, Copy)]
pub struct Forwarding<'a> {
    pub source: &'a SourceRef,
    pub port: u16,
    /// The hostname of the rule's listener.
    pub listener: Option<&'a String>,
    /// The `precision` of the rule's hostname.
    pub precision: usize,
    pub by: &'a RequestMatch,
    pub filters: &'a [Filter],
    pub rewrite: Option<&'a PathChange>,
    /// The Service, and the number of its port.
    pub backend: Option<(&'a Target, Option<u16>)>,
}

/// The paths that a match stands for.
#[derive(Clone, Copy)]
pub struct PathRange<'a> {
    pub text: &'a str,
    kind: RangeKind,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RangeKind {
    Fallback,
    Prefix,
    /// A prefix whose last segment may go on.
    OpenPrefix,
    Pattern,
    Exact,
    StartsWith,
}

impl<'a> PathRange<'a> {
    /// The paths that a backend gets from a match.
    pub fn of(path: &'a PathMatch, rewrite: Option<&'a PathChange>) -> Self {
        let (text, kind) = match (path, rewrite) {
            (PathMatch::Prefix(_), Some(PathChange::Prefix(new))) => (&**new, RangeKind::Prefix),
            (_, Some(PathChange::Groups { path, .. })) => match path.split_once('$') {
                Some((start, _)) if start.ends_with('/') => (start.trim_end_matches('/'), RangeKind::Prefix),
                Some(("", _)) => ("", RangeKind::Prefix),
                Some((start, _)) => (start, RangeKind::OpenPrefix),
                None => (&**path, RangeKind::Exact),
            },
            (PathMatch::Leading(pattern), None) => match pattern.start() {
                (start, Reach::Segments) => (start, RangeKind::Prefix),
                (start, Reach::Start) => (start, RangeKind::OpenPrefix),
                (start, Reach::Part) => (start, RangeKind::Pattern),
            },
            (_, Some(PathChange::Whole(new) | PathChange::Prefix(new))) => (&**new, RangeKind::Exact),
            (PathMatch::Fallback, None) => ("", RangeKind::Fallback),
            (PathMatch::Prefix(text), None) => (&**text, RangeKind::Prefix),
            (PathMatch::Exact(text), None) => (&**text, RangeKind::Exact),
            (PathMatch::Pattern(pattern), None) => (pattern.start(), RangeKind::Pattern),
            (PathMatch::StartsWith(text), None) => (&**text, RangeKind::StartsWith),
        };
        Self { text, kind }
    }

    /// For a rule that a guard is compared with. A pattern counts as wide as it could be, so that it is no exception.
    fn taken_by(path: &'a PathMatch, rewrite: Option<&'a PathChange>) -> Self {
        match (path, rewrite) {
            (PathMatch::Pattern(pattern), None) => Self { text: pattern.whole_segments(), kind: RangeKind::Prefix },
            (PathMatch::Leading(pattern), None) if let (start, Reach::Part) = pattern.start() => {
                Self { text: start.rsplit_once('/').map_or("", |(segments, _)| segments), kind: RangeKind::Prefix }
            }
            _ => Self::of(path, rewrite),
        }
    }

    /// Many backends ignore a slash at the end, so an exact path does too.
    pub fn contains(self, path: &str) -> bool {
        let start = if self.kind == RangeKind::Exact { self.text.trim_end_matches('/') } else { self.text };
        path.strip_prefix(start).is_some_and(|rest| match self.kind {
            RangeKind::Fallback | RangeKind::OpenPrefix | RangeKind::Pattern | RangeKind::StartsWith => true,
            RangeKind::Prefix => rest.is_empty() || rest.starts_with('/'),
            RangeKind::Exact => rest.bytes().all(|byte| byte == b'/'),
        })
    }

    pub fn is_everything(self) -> bool {
        self.text.is_empty() && self.kind <= RangeKind::Prefix
    }

    pub fn is_open_prefix(self) -> bool {
        self.kind == RangeKind::OpenPrefix
    }

    pub fn is_pattern(self) -> bool {
        matches!(self.kind, RangeKind::Pattern | RangeKind::StartsWith)
    }

    /// Of two ranges that contain one path, the greater is the narrower. A pattern could have meant any path in it.
    fn narrowness(self) -> (RangeKind, usize) {
        match self.kind {
            RangeKind::Prefix | RangeKind::OpenPrefix => (RangeKind::Prefix, self.text.matches('/').count()),
            kind => (kind, 0),
        }
    }

    /// A pattern counts only as its whole segments.
    fn as_prefix(self) -> Self {
        if self.is_pattern() { Self { text: self.text.trim_end_matches('/'), kind: RangeKind::Prefix } } else { self }
    }
}

impl Guard {
    /// A guard that has no rules yet.
    pub fn new(source: SourceRef, audience: Audience) -> Self {
        let (checks, hostnames, listeners, rules) = Default::default();
        Self { source, audience, checks, hostnames, by_name: false, listeners, rules }
    }

    /// Whether the other rule makes the source's checks too, so that it is no way around them.
    pub fn is_met_by(&self, other: &Forwarding) -> bool {
        let has = |id: &u64| other.filters.iter().any(|filter| filter.check_id() == Some(*id));
        !self.checks.is_empty() && self.checks.iter().all(has)
    }

    /// The guards of a route that is served. Rules for the whole tailnet need them only against Funnel.
    pub fn of_route(route: &Route, against_funnel: bool) -> Vec<Self> {
        let is_needed = |audience: &&Audience| match audience {
            Audience::Only(_) => true,
            Audience::Tailnet => against_funnel,
            Audience::Internet => false,
        };
        let (mut guards, port) = (Vec::new(), route.key.listener.port);
        // Nothing is wider than a port's default backend.
        let has_paths = route.key.matches.as_ref().is_none_or(|matches| !matches.is_fallback());
        for listener in route.spec.listeners.iter().filter(|listener| has_paths && listener.protocol.is_http()) {
            for set in &listener.routes {
                let mut add = |audience: &Audience, checks: &[u64], is_wanted: &dyn Fn(&Rule) -> bool| {
                    let rules = set.rules.iter().filter(|rule| is_wanted(rule));
                    let rules = rules.filter_map(|rule| GuardRule::of(rule, &route.backends));
                    let rules: Vec<_> = rules.flat_map(GuardRule::with_rewritten).collect();
                    guards.extend((!rules.is_empty()).then(|| Self {
                        checks: checks.to_vec(),
                        hostnames: set.hostnames.clone(),
                        listeners: vec![ListenerName { port, hostname: listener.hostname.clone() }],
                        rules,
                        ..Self::new(route.source_of(set).clone(), audience.clone())
                    }));
                };
                for audience in [&route.access.audience].into_iter().chain(&set.audience).filter(is_needed) {
                    add(audience, &[], &|_| true);
                }
                add(&Audience::nobody(), &[], &Rule::admits_nobody);
                let all: BTreeSet<_> = set.rules.iter().map(Rule::checks).filter(|ids| !ids.is_empty()).collect();
                for checks in &all {
                    add(&Audience::nobody(), checks, &|rule| rule.checks() == *checks);
                }
            }
        }
        guards
    }

    pub fn is_on(&self, port: u16, hostname: Option<&String>) -> bool {
        self.listeners.iter().any(|listener| listener.port == port && listener.hostname.as_ref() == hostname)
    }

    /// Whether `by` would have won the request from the other rule, had the host served it. `fit` says how well the
    /// guard's hostnames fit the request.
    pub fn hides(&self, by: &RequestMatch, fit: usize, other: &Forwarding) -> bool {
        let (path, theirs) = (PathRange::of(&by.path, None), PathRange::taken_by(&other.by.path, None));
        let compare = |path: PathRange| {
            (fit, path.narrowness(), by.conditions()).cmp(&(
                other.precision,
                theirs.narrowness(),
                other.by.conditions(),
            ))
        };
        if self.source.namespace != other.source.namespace {
            return self.by_name && self.is_on(other.port, other.listener) && compare(path.as_prefix()).is_gt();
        }
        let wins_tie = self.source != *other.source;
        self.by_name && (path.is_pattern() || compare(path).then(wins_tie.cmp(&true)).is_ge())
    }

    /// The paths of the other rule's backend that `by` keeps from it. A rule that is as narrow as the guard is an
    /// exception that its author wants, unless both are for the same requests. `fits` says whether the guard's
    /// hostnames fit the request.
    pub fn protects<'a>(
        &self,
        by: &'a RequestMatch,
        backend: &'a GuardedBackend,
        fits: bool,
        other: &Forwarding,
    ) -> Option<PathRange<'a>> {
        let (target, port) = other.backend?;
        let namespace = self.source.namespace.as_ref();
        // A ReferenceGrant lets a namespace use a Service. It does not let it restrict the Service for others.
        let may_restrict = namespace == other.source.namespace.as_ref() || namespace == Some(&target.namespace);
        // A source's rules have one allow list. Only a rule that admits nobody differs from its siblings.
        let is_own = self.source == *other.source;
        if !backend.is(target, port) || !may_restrict || is_own && (self.by_name || !self.audience.is_nobody()) {
            return None;
        }
        let (path, theirs) = (PathRange::of(&by.path, backend.rewrite.as_ref()), other.paths());
        let precision = self.hostnames.iter().map(|hostname| precision(hostname)).max().unwrap_or(0);
        // Funnel has one name, so a private name for the same paths takes nothing from it.
        let precision = if self.audience == Audience::Tailnet { precision.min(other.precision) } else { precision };
        let order = (path.narrowness(), precision, by.conditions()).cmp(&(
            theirs.narrowness(),
            other.precision,
            other.by.conditions(),
        ));
        let is_for_same_requests = !is_own
            && fits
            && (self.by_name || self.is_on(other.port, other.listener))
            && (&backend.rewrite, other.rewrite) == (&None, None);
        (order == Ordering::Greater || order == Ordering::Equal && is_for_same_requests).then_some(path)
    }
}

impl GuardRule {
    /// A rewrite to `/$1` looks as if it could give any path. This guards the backend's paths that its groups do allow.
    pub fn with_rewritten(self) -> Vec<Self> {
        let paths = match (&self.matches[..], self.backends.first().and_then(|backend| backend.rewrite.as_ref())) {
            ([RequestMatch { path: PathMatch::Leading(pattern), .. }], Some(PathChange::Groups { path, .. })) => {
                pattern.rewritten(path)
            }
            _ => None,
        };
        let Some(paths) = paths else { return vec![self] };
        let backends = self.backends.into_iter().map(|backend| GuardedBackend { rewrite: None, ..backend }).collect();
        vec![
            Self { matches: self.matches, backends: Vec::new() },
            Self { matches: vec![PathMatch::Leading(paths).into()], backends },
        ]
    }

    fn of(rule: &Rule, resolved: &Backends) -> Option<Self> {
        let backends = rule.backends.iter().filter_map(|backend| {
            let name = backend.name.as_ref()?;
            let port = resolved.get(name).and_then(|backend| backend.port);
            Some(GuardedBackend::new(&name.target, port, rule.rewrite_for(Some(backend))))
        });
        let backends: Vec<_> = backends.collect();
        (!backends.is_empty()).then(|| Self { matches: rule.matches.clone(), backends })
    }
}

impl GuardedBackend {
    pub fn new(target: &Target, port: Option<u16>, rewrite: Option<&PathChange>) -> Self {
        let (namespace, service) = (target.namespace.clone(), Some(target.service.clone()));
        Self { namespace, service, port, rewrite: rewrite.cloned() }
    }

    pub fn any_in(namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), service: None, port: None, rewrite: None }
    }

    fn is(&self, target: &Target, port: Option<u16>) -> bool {
        self.service.as_ref().is_none_or(|service| *service == target.service)
            && self.namespace == target.namespace
            && self.port.zip(port).is_none_or(|(own, other)| own == other)
    }
}

impl<'a> Forwarding<'a> {
    /// The paths that the backend gets.
    pub fn paths(&self) -> PathRange<'a> {
        PathRange::taken_by(&self.by.path, self.rewrite)
    }
}
