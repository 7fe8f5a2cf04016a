//! Checks a request against a host's guards, whichever rule takes it.

use hyper::http::request::Parts;

use super::conditions::{fits_head, fits_path};
use super::readings::{fold, folded_readings};
use super::rules::Name;
use crate::model::filter::PathChange;
use crate::model::guard::{Forwarding, Guard, GuardRule, GuardedBackend, PathRange};
use crate::model::port::fit;
use crate::model::{Caller, Client, PathMatch, Route};

/// Their paths are folded, since many backends ignore letter case.
#[derive(Default, PartialEq)]
pub struct Guards(Vec<Guard>);

/// Who asks for what.
#[derive(Clone, Copy)]
pub struct Asked<'a> {
    pub client: Client,
    pub caller: Option<&'a Caller>,
    pub name: Name<'a>,
    pub head: &'a Parts,
}

impl Guards {
    pub fn new(routes: &[Route], stored: &[Guard]) -> Self {
        let has_funnel = routes.iter().any(Route::uses_funnel);
        let implied = routes.iter().flat_map(|route| Guard::of_route(route, has_funnel));
        let mut guards: Vec<_> = implied.chain(stored.iter().cloned()).collect();
        for GuardRule { matches, backends } in guards.iter_mut().flat_map(|guard| &mut guard.rules) {
            for by in matches {
                match &mut by.path {
                    PathMatch::Exact(text) | PathMatch::Prefix(text) | PathMatch::StartsWith(text) => {
                        *text = fold(text.as_bytes());
                    }
                    PathMatch::Pattern(pattern) => *pattern = pattern.ignoring_case(),
                    PathMatch::Leading(pattern) => *pattern = pattern.folded(fold),
                    PathMatch::Fallback => {}
                }
                by.last_segment = by.last_segment.as_ref().map(|segment| fold(segment.as_bytes()));
            }
            for change in backends.iter_mut().filter_map(|backend| backend.rewrite.as_mut()) {
                let (PathChange::Whole(text) | PathChange::Prefix(text) | PathChange::Groups { path: text, .. }) =
                    change;
                *text = fold(text.as_bytes());
            }
        }
        Self(guards)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a guard keeps the client from a rule. `sent_path` is what the rule's backend would get.
    pub fn deny(&self, asked: Asked, rule: &Forwarding, sent_path: &str) -> bool {
        let (paths, sent) = (folded_readings(asked.head.uri.path()), folded_readings(sent_path));
        self.any(asked, |guard, GuardRule { matches, backends }| {
            let fit = fit_of(guard, asked.name);
            matches.iter().any(|by| {
                let takes = |range: PathRange, paths: &[String]| {
                    paths.iter().any(|path| range.contains(path) && fits_path(by, path.as_bytes()))
                };
                // A rewritten path says nothing of the one that the client sent.
                let is_protected = |backend: &GuardedBackend| match guard.protects(by, backend, fit.is_some(), rule) {
                    Some(range)
                        if matches!(backend.rewrite, Some(PathChange::Whole(_) | PathChange::Groups { .. })) =>
                    {
                        sent.iter().any(|path| range.contains(path))
                    }
                    range => range.is_some_and(|range| takes(range, &sent)),
                };
                (fit.is_some_and(|fit| guard.hides(by, fit, rule)) && takes(PathRange::of(&by.path, None), &paths)
                    || backends.iter().any(is_protected))
                    && fits_head(by, asked.head)
            }) && !guard.is_met_by(rule)
        })
    }

    /// Whether a request that no rule takes is for a refused one.
    pub fn deny_unmatched(&self, asked: Asked, port: u16, listener: Option<&String>) -> bool {
        let paths = folded_readings(asked.head.uri.path());
        self.any(asked, |guard, GuardRule { matches, .. }| {
            let mut ranges = matches.iter().map(|by| PathRange::of(&by.path, None));
            guard.by_name
                && guard.is_on(port, listener)
                && fit_of(guard, asked.name).is_some()
                && ranges.any(|range| paths.iter().any(|path| range.contains(path)))
        })
    }

    fn any(&self, asked: Asked, applies: impl Fn(&Guard, &GuardRule) -> bool) -> bool {
        self.0.iter().any(|guard| {
            guard.rules.iter().any(|rule| applies(guard, rule)) && !guard.audience.admits(asked.client, asked.caller)
        })
    }
}

fn fit_of(guard: &Guard, name: Name) -> Option<usize> {
    fit(&guard.hostnames, name.full).max(name.short.and_then(|short| fit(&guard.hostnames, short)))
}
