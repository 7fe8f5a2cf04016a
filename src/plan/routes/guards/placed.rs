//! Finds the hosts on which a guard keeps callers from some rule.

use std::collections::{BTreeMap, BTreeSet};

use super::index::Index;
use crate::model::guard::{Guard, GuardRule, GuardedBackend, PathRange};
use crate::model::port::RequestMatch;
use crate::model::{Audience, HttpMatch, SourceRef};

/// More matches than this cannot fit on a host, so collecting further ones would only cost time.
const MAX_MATCHES: usize = 5000;

/// The keys have no rules, so that a source's rules share one copy of its allow list and of its backends.
type Merged = BTreeMap<Guard, BTreeMap<Vec<GuardedBackend>, BTreeSet<RequestMatch>>>;

#[derive(Default)]
pub struct Placed {
    /// By host and namespace, with the number of matches.
    guards: BTreeMap<String, BTreeMap<Option<String>, (usize, Merged)>>,
    /// For each source whose rule is behind another's guard: the first such path, and the guard's source.
    pub restricted: BTreeMap<SourceRef, (String, SourceRef)>,
}

impl Placed {
    /// Copies a guard to each other host where a wider rule leads to one of its backends. A whole backend may be open
    /// on one host and restricted on another, so only paths are copied. Returns all hosts with such a rule.
    pub fn follow_backends<'i>(&mut self, guard: &Guard, own_hosts: &[String], index: &Index<'i>) -> BTreeSet<&'i str> {
        let mut hosts = BTreeSet::new();
        let copy = Guard {
            checks: guard.checks.clone(),
            hostnames: guard.hostnames.clone(),
            ..Guard::new(guard.source.clone(), guard.audience.clone())
        };
        for GuardRule { matches, backends } in &guard.rules {
            let known: Vec<_> = backends.iter().filter(|backend| backend.service.is_some()).cloned().collect();
            for (by, backend) in matches.iter().flat_map(|by| known.iter().map(move |backend| (by, backend))) {
                let path = PathRange::of(&by.path, backend.rewrite.as_ref());
                for rule in index.rules_around(backend, path) {
                    let is_own = own_hosts.iter().any(|own| own == rule.host);
                    let fits = is_own && *rule.hostnames == guard.hostnames;
                    if !is_own && path.is_everything()
                        || !rule.is_public && guard.audience == Audience::Tailnet
                        || guard.protects(by, backend, fits, &rule.forwarding).is_none()
                        || guard.is_met_by(&rule.forwarding)
                    {
                        continue;
                    }
                    hosts.insert(rule.host);
                    if !self.restricted.contains_key(rule.forwarding.source) && *rule.forwarding.source != guard.source
                    {
                        let path = HttpMatch { host: None, path: by.path.clone() }.to_string();
                        self.restricted.insert(rule.forwarding.source.clone(), (path, guard.source.clone()));
                    }
                    if !is_own {
                        self.add_match(rule.host, &copy, &known, by);
                    }
                }
            }
        }
        hosts
    }

    pub fn add(&mut self, host: &str, guard: &Guard) {
        let key = Guard { rules: Vec::new(), ..guard.clone() };
        for GuardRule { matches, backends } in &guard.rules {
            for by in matches {
                self.add_match(host, &key, backends, by);
            }
        }
    }

    fn add_match(&mut self, host: &str, key: &Guard, backends: &[GuardedBackend], by: &RequestMatch) {
        let on_host = self.guards.entry(host.to_owned()).or_default();
        let (count, merged) = on_host.entry(key.source.namespace.clone()).or_default();
        if *count < MAX_MATCHES {
            let matches = merged.entry(key.clone()).or_default().entry(backends.to_vec()).or_default();
            *count += usize::from(matches.insert(by.clone()));
        }
    }

    /// Each host, with the guards of each namespace.
    pub fn by_host(self) -> impl Iterator<Item = (String, Vec<Vec<Guard>>)> {
        let rule = |(backends, matches)| GuardRule { matches: Vec::from_iter(matches), backends };
        let guard = move |(key, rules): (Guard, BTreeMap<_, BTreeSet<_>>)| Guard {
            rules: rules.into_iter().map(rule).collect(),
            ..key
        };
        let of_namespace = move |(_, merged): (usize, Merged)| merged.into_iter().map(guard).collect();
        self.guards.into_iter().map(move |(host, all)| (host, all.into_values().map(of_namespace).collect()))
    }
}
