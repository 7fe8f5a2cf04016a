//! Routes for a range of ports, which lead to the same port of a pod.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::backend::{AFFINITY_SECONDS, key_of};
use super::conflicts::taken;
use super::{Candidate, Plan, Planner};
use crate::model::port::ListenerProtocol;
use crate::model::{Claim, Endpoints, Fault, Listener, PortSpan, Problem, Reason, Route, RouteKey, Target, shorten};

// These keep a TailnetHost small.
const RANGES_PER_HOST: usize = 32;
const CLOSED_PER_RANGE: usize = 200;

/// The single ports that each namespace asks for, by TailnetHost name and namespace.
pub type ClaimedPorts = BTreeMap<(String, String), BTreeSet<Listener>>;

impl Planner<'_> {
    pub(super) fn note_claimed_ports(&mut self, host: &str, claims: &[Claim]) {
        if claims.iter().any(|claim| claim.route.listener.is_range()) {
            for claim in claims.iter().filter(|claim| !claim.route.listener.is_range()) {
                let key = (host.to_owned(), self.owner_of(claim).to_owned());
                self.claimed_ports.entry(key).or_default().insert(claim.route.listener);
            }
        }
    }

    /// Adds the candidate to `accepted`, unless it is refused.
    pub(super) fn check_range<'c>(
        &self,
        candidate: &'c Candidate,
        accepted: &mut Vec<&'c Candidate>,
    ) -> Result<(), Fault> {
        let Claim { host, route, .. } = &candidate.claim;
        if *host == self.policy.shared_host {
            let advice = "a range would get the clients of other namespaces' ports; give it a host of its own";
            return Err(Fault::new(Reason::NotAllowed, advice));
        }
        match accepted.iter().find(|other| other.claim.route.listener.overlaps(route.listener)) {
            Some(other) if other.asks_for_the_same(candidate) => return Ok(()),
            Some(other) => return Err(taken(other, false)),
            None if accepted.len() == RANGES_PER_HOST => {
                let advice = format!("host {host} has {RANGES_PER_HOST} ranges; merge some, or use another host");
                return Err(Fault::new(Reason::LimitReached, advice));
            }
            None => accepted.push(candidate),
        }
        Ok(())
    }

    /// Closes the ports of a range that lead to the backend of a protected route, and those whose own route is refused.
    pub(super) fn close_ports(
        &mut self,
        host: &str,
        claim: &Claim,
        routes: &mut BTreeMap<RouteKey, Route>,
        plan: &mut Plan,
    ) {
        let range = claim.route.listener;
        let served: BTreeSet<_> = routes.keys().map(|key| key.listener).collect();
        let Some(route) = routes.get_mut(&claim.route) else { return };
        let Some(target) = route.spec.service().cloned() else { return };
        let claimed = self.claimed_ports.get(&(host.to_owned(), self.owner_of(claim).to_owned()));
        let refused = claimed.into_iter().flatten().filter(|one| one.overlaps(range) && !served.contains(one));
        let closed = self.protected_ports(&target, range, route.access.is_restricted()).and_then(|mut closed| {
            closed.retain(|span| span.0 != span.1 || !served.contains(&Listener::new(span.0, range.protocol)));
            closed.extend(refused.map(|one| one.span()));
            let advice = format!("more than {CLOSED_PER_RANGE} of its ports have other routes; use a narrower range");
            (closed.len() <= CLOSED_PER_RANGE).then_some(closed).ok_or(Fault::new(Reason::LimitReached, advice))
        });
        let Some(backend) = route.backends.values_mut().next().map(Arc::make_mut) else { return };
        let about = |fault| Problem { source: Arc::clone(&claim.source), key: claim.key.clone(), fault };
        match closed {
            Ok(closed) if closed.is_empty() => {}
            Ok(closed) => {
                let list = shorten(&closed.iter().map(PortSpan::to_string).collect::<Vec<_>>().join(", "), 200);
                let note =
                    format!("the range leaves out {list}: those have an HTTP route, an allow list or a refused route");
                plan.notes.push(about(Fault::new(Reason::PortsLeftClosed, note)));
                backend.closed_ports = Vec::from_iter(closed);
            }
            Err(_) if backend.endpoints == Endpoints::Unavailable => {}
            Err(fault) => {
                (backend.endpoints, backend.balancing) = (Endpoints::Unavailable, None);
                route.problem = Some(fault.message.clone());
                plan.granted.retain(|grant| grant.host != host || grant.route != claim.route);
                self.problems.push(about(fault));
            }
        }
    }

    fn protected_ports(
        &self,
        target: &Target,
        range: Listener,
        is_restricted: bool,
    ) -> Result<BTreeSet<PortSpan>, Fault> {
        if let Some((namespace, name)) = self.snapshot.catalog.behind_alias(&key_of(target)) {
            let advice = format!("the ExternalName stands for Service {namespace}/{name}; give the range to that one");
            return Err(Fault::new(Reason::UnsuitableService, advice));
        }
        let (pods, mut closed) = (self.pod_range(key_of(target), range), BTreeSet::new());
        // Ranges with allow lists do not close each other, as single ports with allow lists do not.
        for other in self.exposed.on_pods_of(&pods).filter(|other| !is_restricted || other.port.range.is_none()) {
            let spans = other.port.spans();
            if spans.is_empty() {
                let advice = format!(
                    "{} protects a named port of the same pods, and no pod has that port yet; correct its targetPort",
                    other.source
                );
                return Err(Fault::new(Reason::BypassesIdentity, advice));
            }
            closed.extend(spans.into_iter().filter(|span| span.overlaps(range.span())));
        }
        Ok(closed)
    }
}

/// Sends each client to one pod on all ports of a Service that has a range.
pub(super) fn keep_clients_on_one_pod(routes: &mut BTreeMap<RouteKey, Route>) {
    let ranges = routes.values().filter(|route| route.key.listener.is_range());
    let services: BTreeSet<_> = ranges.filter_map(|route| route.spec.service()).map(key_of).collect();
    let is_plain = |route: &&mut Route| !route.spec.has(ListenerProtocol::is_http);
    for (name, backend) in routes.values_mut().filter(is_plain).flat_map(|route| &mut route.backends) {
        if services.contains(&key_of(&name.target)) {
            let backend = Arc::make_mut(backend);
            backend.sticky = true;
            if let Some(balancing) = &mut backend.balancing {
                balancing.affinity_seconds.get_or_insert(AFFINITY_SECONDS);
            }
        }
    }
}
