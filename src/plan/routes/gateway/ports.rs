//! Puts a Gateway's routes on its ports, as far as they fit in a TailnetHost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::attachment::{AttachedRoute, ListenerIndex};
use super::listeners::{Parent, PlannedListener};
use super::{GatewayHost, port_key};
use crate::crd::TailnetHostSpec;
use crate::model::filter::Filter;
use crate::model::port::{FirstMessage, HostMatching, ListenerProtocol, PortListener, PortSpec, Rule, RuleSet};
use crate::model::{
    BackendRef, Backends, Claim, Endpoints, Fault, Listener, PathMatch, Reason, RouteConfig, RouteKey, SecretRef,
    Source, SourceRef, Tls,
};
use crate::plan::routes::endpoints::ADDRESSES_PER_HOST;
use crate::plan::shares::Shares;
use crate::source::gateway::GatewayRequest;

/// For a Gateway's routes and backends, without their addresses. The rest of the host's room is for its listeners.
const MAX_BYTES: usize = 700_000;

/// The size of each backend, on each port that has it.
type BackendSizes<'a> = BTreeMap<(Listener, &'a BackendRef), usize>;

/// What the host stores for a route now.
#[derive(Default)]
struct InForce<'a> {
    sets: Vec<&'a RuleSet>,
    backends: BackendSizes<'a>,
}

/// Refuses the routes that do not fit. What is in force counts first, so only a new route or one that has grown can be
/// refused. A CA bundle is part of each route that uses its backend.
pub fn keep_within_limit(
    routes: &mut [AttachedRoute],
    parents: &[Parent],
    current: Option<&TailnetHostSpec>,
    gateway: &Source,
) {
    let in_force = routes_in_force(current, gateway);
    // The Gateway's own namespace may use all the room. A tenant leaves some for the others.
    let tenant_of =
        |route: &AttachedRoute| Some(route.source.namespace.clone()).filter(|own| *own != gateway.namespace);
    let (mut shares, mut counted, none) = (Shares::new(MAX_BYTES), BTreeMap::new(), InForce::default());
    let mut wanted = Vec::new();
    for route in &*routes {
        let before = in_force.get(&route.source.reference()).unwrap_or(&none);
        let ports = route.on_listeners.keys().filter_map(|index| Some(listener_at(parents, *index)?.outcome.port));
        let on_ports = ports.flat_map(|port| route.backends.iter().map(move |(name, one)| ((port, name), one)));
        let backends: BackendSizes = on_ports.map(|(key, one)| (key, key.1.stored_size(Some(one)))).collect();
        let size: usize = route.on_listeners.values().map(RuleSet::size).sum();
        let kept = size.min(before.sets.iter().copied().map(RuleSet::size).sum());
        let mut bytes = kept;
        for (key, old) in &before.backends {
            if let Some((key, new)) = backends.get_key_value(key) {
                counted.entry(*key).or_insert_with(|| {
                    bytes += old.min(new);
                    *old.min(new)
                });
            }
        }
        shares.add(tenant_of(route).as_deref(), bytes);
        wanted.push((before.sets.is_empty(), wanted.len(), tenant_of(route), size - kept, backends));
    }
    wanted.sort_by_key(|(is_new, position, ..)| (*is_new, *position));
    let mut too_large = Vec::new();
    for (_, position, tenant, of_rules, backends) in wanted {
        let of_backends =
            backends.iter().map(|(key, size)| size.saturating_sub(counted.get(key).copied().unwrap_or(0)));
        let of_backends: usize = of_backends.sum();
        let growth = of_rules + of_backends;
        match shares.check(tenant.as_deref(), growth, "bytes of routes") {
            Err(limit) if growth > 0 => too_large.push((position, limit, of_backends == 0)),
            _ => {
                shares.add(tenant.as_deref(), growth);
                counted.extend(backends);
            }
        }
    }
    for (position, limit, has_same_backends) in too_large {
        let Some(route) = routes.get_mut(position) else { continue };
        let advice = format!("{gateway} has reached {limit}; use another Gateway");
        let before = in_force.get(&route.source.reference()).filter(|_| has_same_backends);
        if !before.is_some_and(|before| keep_without_new_callers(route, before, &advice)) {
            route.on_listeners.clear();
            for attachment in &mut route.attachments {
                attachment.refusal.get_or_insert_with(|| Fault::new(Reason::LimitReached, &advice));
            }
        }
    }
}

fn routes_in_force<'a>(current: Option<&'a TailnetHostSpec>, gateway: &Source) -> BTreeMap<&'a SourceRef, InForce<'a>> {
    let mut in_force = BTreeMap::<_, InForce>::new();
    for port in current.into_iter().flat_map(|host| &host.routes).filter(|route| route.source == gateway.reference()) {
        for set in port.spec.rule_sets() {
            let own = in_force.entry(port.source_of(set)).or_default();
            let size = |name: &BackendRef| name.stored_size(port.backends.get(name).map(AsRef::as_ref));
            own.backends.extend(set.references().map(|name| ((port.key.listener, name), size(name))));
            own.sets.push(set);
        }
    }
    in_force
}

/// Returns whether the route is no larger than before, once its allow list has lost the new entries.
fn keep_without_new_callers(route: &mut AttachedRoute, before: &InForce, advice: &str) -> bool {
    let Some(old) = before.sets.first().and_then(|set| set.audience.as_ref()) else { return false };
    for audience in route.on_listeners.values_mut().filter_map(|set| set.audience.as_mut()) {
        *audience = audience.without_additions_to(old);
    }
    let fits = route.on_listeners.values().map(RuleSet::size).sum::<usize>()
        <= before.sets.iter().copied().map(RuleSet::size).sum();
    if fits {
        let fault = Fault::new(Reason::LimitReached, format!("{advice}. Until then the new callers are not admitted"));
        route.attachments.iter_mut().for_each(|attachment| attachment.failure = Some(fault.clone()));
        route.faults.push(("annotations".to_owned(), fault));
    }
    fits
}

fn listener_at<'p>(parents: &'p [Parent], (parent, listener): ListenerIndex) -> Option<&'p PlannedListener<'p>> {
    parents.get(parent)?.listeners.get(listener)
}

/// `routes` come the oldest first, which is also their order of precedence.
pub fn assign_to_listeners(routes: &mut [AttachedRoute], parents: &mut [Parent]) {
    for route in routes {
        for (&(parent, index), stored) in &route.on_listeners {
            let Some(listener) = parents.get_mut(parent).and_then(|one| one.listeners.get_mut(index)) else { continue };
            listener.outcome.attached_routes += 1;
            let name = &listener.spec.name;
            let takes_one =
                listener.protocol.is_some_and(|protocol| protocol.first_message() == FirstMessage::Anything);
            let failure = if let Some(fault) = listener.outcome.fault() {
                Fault::new(fault.reason, format!("listener {name} is closed; the status of its owner says why"))
            } else if let Some(older) = listener.routes.first().filter(|_| takes_one) {
                let older = older.source.as_ref().map(ToString::to_string).unwrap_or_default();
                Fault::new(Reason::PortTaken, format!("listener {name} serves the older {older}; use another"))
            } else {
                listener.routes.push(stored.clone());
                continue;
            };
            for attachment in route.attachments.iter_mut().filter(|one| one.ports.contains(&listener.outcome.port)) {
                attachment.failure = Some(failure.clone());
            }
            route.faults.push((format!("listener {name}"), failure));
        }
    }
}

pub fn claims(
    request: &GatewayRequest,
    host: &GatewayHost,
    parents: &[Parent],
    routes: &[AttachedRoute],
    client_certificate: Option<&SecretRef>,
) -> Vec<Claim> {
    let mut ports = BTreeMap::<Listener, (PortSpec, Backends)>::new();
    for parent in parents {
        for listener in parent.listeners.iter().filter(|listener| listener.outcome.refusal.is_none()) {
            let stored = listener.protocol.map(|protocol| stored_listener(&parent.source, listener, protocol));
            let (spec, _) = ports.entry(listener.outcome.port).or_default();
            spec.listeners.extend(stored);
            spec.client_certificate = client_certificate.cloned();
            if spec.client_authorities.is_none() {
                spec.client_authorities.clone_from(&listener.client_check.authorities);
                spec.any_client = listener.client_check.any_client;
            }
        }
    }
    let resolved: BTreeMap<_, _> = routes.iter().flat_map(|route| &route.backends).collect();
    for (spec, backends) in ports.values_mut() {
        let names = spec.rule_sets().flat_map(RuleSet::references);
        backends.extend(names.filter_map(|name| Some((name.clone(), Arc::clone(resolved.get(name)?)))));
    }
    let share = (ADDRESSES_PER_HOST / ports.values().map(|(_, backends)| backends.len()).sum::<usize>().max(1)).max(1);
    for backend in ports.values_mut().flat_map(|(_, backends)| backends.values_mut()) {
        if let Endpoints::Addresses(addresses) = &mut Arc::make_mut(backend).endpoints {
            addresses.truncate(share);
        }
    }
    ports.into_iter().map(|(listener, (spec, backends))| claim(request, host, listener, spec, backends)).collect()
}

fn stored_listener(owner: &Source, listener: &PlannedListener, protocol: ListenerProtocol) -> PortListener {
    let PlannedListener { spec, outcome, routes, .. } = listener;
    let for_nobody = || {
        let rule = Rule { matches: vec![PathMatch::prefix("/").into()], ..Rule::answering(Filter::Unknown) };
        vec![RuleSet { source: Some(owner.reference()), rules: vec![rule], ..RuleSet::default() }]
    };
    PortListener {
        protocol,
        matching: HostMatching::Gateway,
        hostname: spec.hostname.clone(),
        secrets: outcome.secrets.clone(),
        closed: outcome.bad_certificate.is_some(),
        routes: if outcome.unknown_protection.is_some() { for_nobody() } else { routes.clone() },
    }
}

fn claim(
    request: &GatewayRequest,
    host: &GatewayHost,
    listener: Listener,
    mut spec: PortSpec,
    backends: Backends,
) -> Claim {
    let [without_tls, with_tls] = &request.audiences;
    let audience = if spec.first_message() == FirstMessage::TlsHello { with_tls } else { without_tls };
    let terminating = spec.listeners.iter().filter(|listener| listener.protocol.terminates_tls() && !listener.closed);
    let names: BTreeSet<_> = terminating.clone().filter_map(|listener| listener.hostname.clone()).collect();
    spec.tls = (terminating.count() > 0).then(|| Tls { names: Vec::from_iter(names), optional: false });
    spec.app_capabilities.clone_from(&request.app_capabilities);
    Claim {
        source: Arc::clone(&request.source),
        key: port_key(listener),
        host: host.name.clone(),
        route: RouteKey { listener, matches: None },
        audience: audience.clone(),
        // The group is always named, because its rules were applied to the backends.
        config: Ok(RouteConfig { backends, ..RouteConfig::new(spec, Some(host.group.clone()), host.tags.clone()) }),
    }
}
