//! The HTTP rules of all hosts, by their backends and by the paths that those get.

use std::collections::{BTreeMap, BTreeSet};

use crate::crd::TailnetHostSpec;
use crate::model::guard::{Forwarding, Guard, GuardedBackend, PathRange};
use crate::model::port::{PortListener, RuleSet, precision};
use crate::model::{Audience, Route};
use crate::plan::routes::backend::{ServiceKey, key_of};

#[derive(Default)]
pub struct Index<'a> {
    /// By the Service's namespace and name, and then by the path in lower case.
    rules: BTreeMap<ServiceKey, BTreeMap<String, Vec<ServedRule<'a>>>>,
    /// Each host, with the namespaces that have HTTP rules on it.
    namespaces: BTreeSet<(&'a str, Option<&'a String>)>,
    with_funnel: BTreeSet<&'a str>,
}

#[derive(Clone, Copy)]
pub struct ServedRule<'a> {
    pub host: &'a str,
    pub is_public: bool,
    pub hostnames: &'a [String],
    pub forwarding: Forwarding<'a>,
}

impl<'a> Index<'a> {
    pub fn new(hosts: &'a BTreeMap<String, TailnetHostSpec>) -> Self {
        let mut index = Self::default();
        for (host, route) in hosts.iter().flat_map(|(name, spec)| spec.routes.iter().map(move |route| (name, route))) {
            for listener in route.spec.listeners.iter().filter(|listener| listener.protocol.is_http()) {
                listener.routes.iter().for_each(|set| index.add(host, route, listener, set));
            }
        }
        index
    }

    fn add(&mut self, host: &'a str, route: &'a Route, listener: &'a PortListener, set: &'a RuleSet) {
        let (source, is_public) = (route.source_of(set), route.uses_funnel() && set.audience.is_none());
        self.namespaces.insert((host, source.namespace.as_ref()));
        self.with_funnel.extend(is_public.then_some(host));
        let precision = set.hostnames.iter().map(|hostname| precision(hostname)).min().unwrap_or(0);
        for rule in &set.rules {
            for (name, rewrite) in rule.destinations() {
                let backend = Some((&name.target, route.backends.get(name).and_then(|backend| backend.port)));
                let by_path = self.rules.entry(key_of(&name.target)).or_default();
                for by in &rule.matches {
                    let (port, listener) = (route.key.listener.port, listener.hostname.as_ref());
                    let forwarding =
                        Forwarding { source, port, listener, precision, by, filters: &rule.filters, rewrite, backend };
                    let rules = by_path.entry(forwarding.paths().text.to_lowercase()).or_default();
                    rules.push(ServedRule { host, is_public, hostnames: &set.hostnames, forwarding });
                }
            }
        }
    }

    pub fn uses_funnel(&self) -> bool {
        !self.with_funnel.is_empty()
    }

    /// Whether a host has a rule that the guard of one of its own sources could hide.
    pub fn is_affected(&self, host: &str, guard: &Guard) -> bool {
        let has_rules = self.namespaces.contains(&(host, guard.source.namespace.as_ref()));
        (has_rules || !guard.listeners.is_empty())
            && (guard.audience != Audience::Tailnet || self.with_funnel.contains(host))
    }

    /// The rules that can send a backend a path of this range.
    pub fn rules_around(&self, backend: &GuardedBackend, range: PathRange) -> Vec<ServedRule<'a>> {
        let service = backend.service.clone().unwrap_or_default();
        let Some(by_path) = self.rules.get(&(backend.namespace.clone(), service)) else { return Vec::new() };
        let path = range.text.to_lowercase();
        let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
        let wider = ends.filter_map(|end| by_path.get(path.get(..end)?));
        let is_open = range.is_pattern() || range.is_open_prefix();
        let within = by_path.range(path.clone()..).take_while(|(text, _)| is_open && text.starts_with(&path));
        let in_segment = path.char_indices().filter(|(_, next)| *next != '/');
        let open = in_segment.filter_map(|(end, _)| by_path.get(path.get(..end)?)).flatten();
        let open = open.filter(|rule| rule.forwarding.paths().is_open_prefix());
        wider.chain(within.map(|(_, rules)| rules)).flatten().chain(open).copied().collect()
    }
}
