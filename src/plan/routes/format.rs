//! A group gets routes in this release's format only when all its replicas read it. Until then its stored routes stay
//! as they are, or are removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Plan, Planner};
use crate::crd::TailnetHostSpec;
use crate::model::port::{PortListener, PortSpec, Rule};
use crate::model::{Backend, Endpoints, Fault, Listener, Problem, Reason, Route};

impl Planner<'_> {
    pub(super) fn hold_back_for_old_proxies(&mut self, plan: &mut Plan) {
        let mut withheld = BTreeMap::new();
        for (name, planned) in &mut plan.hosts {
            if !self.snapshot.outdated_groups.contains(&planned.group) {
                continue;
            }
            let none = TailnetHostSpec::default();
            let stored = self.snapshot.hosts.get(name).map_or(&none, |host| &host.spec);
            let kept = routes_to_keep(stored, planned);
            let wanted = std::mem::replace(&mut planned.routes, kept);
            planned.guards.clone_from(&stored.guards);
            let is_whole = |route: &Route| {
                planned.route(&route.key).is_some_and(|kept| {
                    kept.earlier_form.is_some() && kept.spec == route.spec && kept.access == route.access
                })
            };
            let missing: BTreeSet<_> =
                wanted.iter().filter(|route| !is_whole(route)).map(|route| route.key.clone()).collect();
            withheld.insert(name.clone(), (planned.group.clone(), missing));
        }
        plan.granted.retain(|grant| {
            let Some((group, _)) = withheld.get(&grant.host).filter(|(_, missing)| missing.contains(&grant.route))
            else {
                return true;
            };
            let advice = format!(
                "ProxyGroup {group} has a replica of an earlier release, so it gets no new or changed route; wait for \
                 the rollout, or remove the image from its ProxyClass"
            );
            let fault = Fault::new(Reason::ProxyTooOld, advice);
            self.problems.push(Problem { source: Arc::clone(&grant.source), key: grant.key.clone(), fault });
            plan.hosts.get(&grant.host).is_some_and(|host| host.route(&grant.route).is_some())
        });
    }
}

/// A port's rules depend on each other, so the port goes as a whole if an edit restricts or changes one of them.
fn routes_to_keep(stored: &TailnetHostSpec, planned: &TailnetHostSpec) -> Vec<Route> {
    let is_list =
        |route: &Route| route.access.audience.allow_list().is_some() || route.spec.rules().any(Rule::has_checks);
    let is_closed = |route: &Route| route.access.audience.is_nobody();
    let mut closing = BTreeSet::<Listener>::new();
    for old in &stored.routes {
        let is_safe = match planned.route(&old.key) {
            // A replica that was rolled back keeps such a route closed, but the others still serve it.
            new if old.earlier_form.is_none() => new == Some(old) && planned.guards == stored.guards,
            _ if is_closed(old) => true,
            Some(new) => still_holds(old, new),
            None => !is_list(old) && !has_funnel(stored, old.key.listener),
        };
        closing.extend((!is_safe).then_some(old.key.listener));
    }
    let added = planned.routes.iter().filter(|new| stored.route(&new.key).is_none());
    let restricts = |new: &&Route| is_list(new) || !new.uses_funnel() && has_funnel(stored, new.key.listener);
    closing.extend(added.filter(restricts).map(|new| new.key.listener));

    let stays =
        |old: &&Route| !closing.contains(&old.key.listener) && (is_closed(old) || planned.route(&old.key).is_some());
    stored.routes.iter().filter(stays).cloned().collect()
}

fn has_funnel(host: &TailnetHostSpec, listener: Listener) -> bool {
    let first = host.routes.partition_point(|route| route.key.listener < listener);
    host.routes.iter().skip(first).take_while(|route| route.key.listener == listener).any(Route::uses_funnel)
}

/// Whether `new` only adds endpoints, or a Gateway's routes that restrict nothing.
fn still_holds(old: &Route, new: &Route) -> bool {
    let settings = |spec: &PortSpec| {
        let bare = |listener: &PortListener| PortListener { routes: Vec::new(), ..listener.clone() };
        PortSpec { listeners: spec.listeners.iter().map(bare).collect(), ..spec.clone() }
    };
    let keeps_rules = |(old, new): (&PortListener, &PortListener)| {
        let mut rest = old.routes.iter().peekable();
        let mut added = new.routes.iter().filter(|set| rest.next_if_eq(set).is_none());
        added.all(|set| {
            set.audience.is_none() && !set.rules.iter().any(|rule| rule.admits_nobody() || rule.has_checks())
        }) && rest.next().is_none()
    };
    let is_current = |old: &Backend, new: &Backend| match (&old.endpoints, &new.endpoints) {
        (Endpoints::Unavailable, _) => true,
        _ if (&old.tls, &old.proxy_tls) != (&new.tls, &new.proxy_tls) => false,
        (Endpoints::Addresses(old), Endpoints::Addresses(new)) => old.iter().all(|address| new.contains(address)),
        (old, new) => old == new,
    };
    old.access == new.access
        && settings(&old.spec) == settings(&new.spec)
        && old.spec.listeners.iter().zip(&new.spec.listeners).all(keeps_rules)
        && old.backends.iter().all(|(name, old)| new.backends.get(name).is_some_and(|new| is_current(old, new)))
}
