//! Gives each host the guards that its own routes do not imply: those of refused rules, and those of other hosts' rules
//! for the same backends.

mod index;
mod placed;
mod room;
mod sources;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::index::Index;
use self::placed::Placed;
use super::{Plan, Planner};
use crate::model::guard::Guard;
use crate::model::port::ListenerProtocol;
use crate::model::{Fault, Problem, Reason, Source, SourceRef};
use crate::source::ingress::IngressRequest;

/// A guard that no served route implies.
struct Declared {
    source: Arc<Source>,
    guard: Guard,
    /// The TailnetHosts on which the source asks for its rules, or on which their names are served.
    hosts: Vec<String>,
    /// Set if tailport does not serve the source, so that nothing else is said about it. It holds the field to correct.
    stray: Option<&'static str>,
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
        for Declared { source, guard, hosts, stray } in declared {
            let bound = placed.follow_backends(&guard, &hosts, &index);
            let may_hide = |host: &str| stray.is_none() && index.is_affected(host, &guard);
            for host in hosts.iter().filter(|host| bound.contains(host.as_str()) || may_hide(host)) {
                placed.add(host, &guard);
            }
            if let Some((field, host)) = stray.zip(bound.first()) {
                let advice = format!(
                    "tailport does not serve it, but its annotation still restricts its paths on host {host}; correct \
                     this field, or remove the annotation"
                );
                let fault = Fault::new(Reason::NoMatchingParent, advice);
                self.problems.push(Problem { source: Arc::clone(&source), key: field.to_owned(), fault });
            }
            sources.insert(guard.source, source);
        }

        let tell = |source: &SourceRef, key: &str, fault| {
            Some(Problem { source: Arc::clone(sources.get(source)?), key: key.to_owned(), fault })
        };
        for (source, (path, owner)) in &std::mem::take(&mut placed.restricted) {
            let note = format!("the backend gets these requests only from the callers that {owner} admits");
            plan.notes.extend(tell(source, path, Fault::new(Reason::PathRestricted, note)));
        }
        for (name, by_namespace) in placed.by_host() {
            let Some(host) = plan.hosts.get_mut(&name) else { continue };
            let current = self.snapshot.hosts.get(&name).map_or(&[][..], |host| &host.spec.guards);
            let mut affected: BTreeSet<_> = by_namespace.iter().flatten().map(|guard| guard.source.clone()).collect();
            let (guards, closed) = room::fit(by_namespace, &host.owner, current);
            host.guards = guards;
            if closed.is_empty() {
                continue;
            }
            let http = host.routes.iter().filter(|route| route.spec.has(ListenerProtocol::is_http));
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
