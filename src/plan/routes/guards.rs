//! Gives each host the guards that its own routes do not imply: those of refused rules, and those of other hosts' rules
//! for the same backends.

mod index;
mod room;
mod sources;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::index::Index;
use super::{Plan, Planner};
use crate::model::guard::{Guard, GuardRule, PathRange};
use crate::model::{Audience, Fault, HttpMatch, Problem, Reason, Source, SourceRef};
use crate::source::ingress::IngressRequest;

/// A guard that no served route implies.
struct Declared {
    source: Arc<Source>,
    guard: Guard,
    /// The TailnetHosts on which the source asks for its rules, or on which their names are served.
    hosts: Vec<String>,
}

#[derive(Default)]
struct Placed {
    by_host: BTreeMap<String, BTreeMap<SourceRef, Vec<Guard>>>,
    /// For each source whose rule is behind another's allow list: the first such path, and whose list it is.
    restricted: BTreeMap<SourceRef, (String, SourceRef)>,
}

impl Planner<'_> {
    /// Call this once the hosts have their routes.
    pub(super) fn add_guards(&mut self, ingresses: &[IngressRequest], plan: &mut Plan) {
        let (index, mut placed) = (Index::new(&plan.hosts), Placed::default());
        for (name, host) in &plan.hosts {
            for guard in host.routes.iter().flat_map(|route| Guard::of_route(route, index.uses_funnel())) {
                placed.follow_backends(&guard, std::slice::from_ref(name), &index);
            }
        }
        let mut declared = self.guards_of_ingresses(ingresses, plan);
        declared.extend(self.guards_of_routes(plan));
        let routes = plan.gateway_api.routes.values().map(|route| &route.source);
        let sources = plan.granted.iter().map(|grant| &grant.source).chain(routes);
        let mut sources: BTreeMap<_, _> = sources.map(|source| (source.reference(), Arc::clone(source))).collect();
        for Declared { source, guard, hosts } in declared {
            let closed_on = placed.follow_backends(&guard, &hosts, &index);
            for host in hosts.iter().filter(|host| index.is_affected(host, &guard)) {
                placed.add(host, guard.clone());
            }
            // Nothing else is said about a route that names none of tailport's Gateways.
            if let Some(host) = closed_on.filter(|_| source.kind.is_route() && !sources.contains_key(&guard.source)) {
                let advice = format!(
                    "it has an allow list but no Gateway of tailport's, so its paths get 403 on host {host}; correct them"
                );
                let fault = Fault::new(Reason::NoMatchingParent, advice);
                self.problems.push(Problem { source: Arc::clone(&source), key: "parentRefs".to_owned(), fault });
            }
            sources.insert(guard.source, source);
        }

        let tell = |source: &SourceRef, key: &str, fault| {
            Some(Problem { source: Arc::clone(sources.get(source)?), key: key.to_owned(), fault })
        };
        for (source, (path, owner)) in &placed.restricted {
            let note = format!("the backend gets these requests only from the callers that {owner} admits");
            plan.notes.extend(tell(source, path, Fault::new(Reason::PathRestricted, note)));
        }
        for (name, by_source) in placed.by_host {
            let Some(host) = plan.hosts.get_mut(&name) else { continue };
            let current = self.snapshot.hosts.get(&name).map_or(&[][..], |host| &host.spec.guards);
            let mut affected: BTreeSet<_> = by_source.keys().cloned().collect();
            let (guards, closed) = room::fit(by_source.into_values().flatten(), current);
            host.guards = guards;
            if closed.is_empty() {
                continue;
            }
            let http = host.routes.iter().filter(|route| route.spec.has(|protocol| protocol.is_http()));
            affected.extend(http.flat_map(|route| route.spec.rule_sets().map(|set| route.source_of(set).clone())));
            let advice = format!(
                "this namespace's restricted paths do not fit on host {name}, so all its HTTP rules there get 403; \
                 correct those that are refused, or restrict fewer paths"
            );
            let affected = affected.iter().filter(|source| closed.contains(&source.namespace));
            self.problems
                .extend(affected.filter_map(|one| tell(one, "spec", Fault::new(Reason::LimitReached, &advice))));
        }
    }
}

impl Placed {
    /// Copies a guard to each other host where a wider rule leads to one of its backends, and returns one of those. A
    /// whole backend may be open on one host and restricted on another, so only paths are copied.
    fn follow_backends<'i>(&mut self, guard: &Guard, own_hosts: &[String], index: &Index<'i>) -> Option<&'i str> {
        let mut closed_on = None;
        for GuardRule { matches, backends } in &guard.rules {
            let mut copies = BTreeMap::<_, Vec<_>>::new();
            for (by, backend) in matches.iter().flat_map(|by| backends.iter().map(move |backend| (by, backend))) {
                let path = PathRange::of(&by.path, backend.rewrite.as_ref());
                for rule in index.rules_around(backend, path) {
                    let is_own = own_hosts.iter().any(|own| own == rule.host);
                    let is_bound = (is_own || !path.is_everything())
                        && (rule.is_public || guard.audience != Audience::Tailnet)
                        && guard.protects(by, backend, false, &rule.forwarding).is_some();
                    if is_bound && guard.audience != Audience::Tailnet {
                        let about =
                            || (HttpMatch { host: None, path: by.path.clone() }.to_string(), guard.source.clone());
                        self.restricted.entry(rule.forwarding.source.clone()).or_insert_with(about);
                    }
                    if is_bound && !is_own {
                        let for_host = copies.entry(rule.host).or_default();
                        for_host.extend((for_host.last() != Some(by)).then(|| by.clone()));
                    }
                }
            }
            for (host, matches) in copies {
                let known = backends.iter().filter(|backend| backend.service.is_some()).cloned().collect();
                let (rules, hostnames) = (vec![GuardRule { matches, backends: known }], guard.hostnames.clone());
                self.add(host, Guard { rules, hostnames, ..Guard::new(guard.source.clone(), guard.audience.clone()) });
                closed_on = Some(host);
            }
        }
        closed_on
    }

    /// A source's rules share one copy of its allow list.
    fn add(&mut self, host: &str, mut guard: Guard) {
        let of_source = self.by_host.entry(host.to_owned()).or_default().entry(guard.source.clone()).or_default();
        let settings = |one: &Guard| (one.by_name, one.listeners.clone(), one.hostnames.clone(), one.audience.clone());
        let wanted = settings(&guard);
        match of_source.iter_mut().find(|known| known.hostnames == guard.hostnames && settings(known) == wanted) {
            Some(known) => {
                guard.rules.retain(|rule| !known.rules.contains(rule));
                known.rules.extend(guard.rules);
            }
            None => of_source.push(guard),
        }
    }
}
