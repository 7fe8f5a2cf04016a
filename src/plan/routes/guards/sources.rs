//! The guards of the Ingresses and routes that are not served as they were written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Declared;
use crate::crd::TailnetHostSpec;
use crate::crd::gateway_api::AnyRoute;
use crate::model::filter::PathChange;
use crate::model::guard::{Guard, GuardRule, GuardedBackend, ListenerName, PathRange};
use crate::model::port::RequestMatch;
use crate::model::{Audience, Listener, Protocol, Route, RouteKey, Source, SourceKind, SourceRef, Target};
use crate::plan::routes::gateway::{Attachment, target_of};
use crate::plan::routes::ingress_hosts::hosts_by_name;
use crate::plan::routes::{Plan, Planner};
use crate::source::gateway::{matches, route_audience, rules};
use crate::source::ingress::{IngressPath, IngressRequest};
use crate::source::source_of;

impl Planner<'_> {
    pub(super) fn guards_of_ingresses(&self, ingresses: &[IngressRequest], plan: &Plan) -> Vec<Declared> {
        let (by_name, mut declared) = (hosts_by_name(&plan.hosts), Vec::new());
        let granted: BTreeSet<_> = plan.granted.iter().map(|grant| (&grant.source.uid, &grant.route)).collect();
        for ingress in ingresses {
            let IngressRequest { source, ports, paths, .. } = ingress;
            let (stray, reference) = ((!ingress.is_ours).then_some("ingressClassName"), source.reference());
            let own = if ingress.is_ours { hosts_named(plan, ingress.host.as_str()) } else { Vec::new() };
            // On the shared host, other namespaces have the other ports.
            let is_owner = own.iter().any(|(_, host)| host.owner == source.namespace);
            let listeners = ports.iter().filter(|_| is_owner).map(|&port| ListenerName { port, hostname: None });
            for (path, audience, checks) in paths.iter().flat_map(|path| restrictions_of(ingress, path)) {
                let audience = &audience;
                let holders = ports.iter().map(|&port| {
                    let listener = Listener::new(port, Protocol::Tcp);
                    let key = RouteKey { listener, matches: Some(Arc::clone(&path.meant)) };
                    let route = own.iter().find_map(|(_, host)| host.route(&key));
                    (
                        route.is_some(),
                        route.is_some_and(|it| it.source == reference) || granted.contains(&(&source.uid, &key)),
                    )
                });
                let (is_taken, is_served) =
                    holders.fold((false, true), |(any, all), (has, own)| (any || has, all && own));
                let rule = self.rule_of_path(source, path);
                let guard = |audience: Audience, by_name| Guard {
                    checks: checks.to_vec(),
                    hostnames: Vec::from_iter(path.meant.host.clone()),
                    rules: rule.clone().with_rewritten(),
                    by_name,
                    ..Guard::new(reference.clone(), audience)
                };
                let own: Vec<_> = own.iter().map(|(name, _)| (*name).clone()).collect();
                let with_name = path.meant.host.as_deref().and_then(|name| by_name.get(&(&source.namespace, name)));
                let others = with_name.into_iter().flatten().filter(|host| !own.iter().any(|one| one == **host));
                let others: Vec<_> = others.map(ToString::to_string).collect();
                let mut declare =
                    |guard, hosts| declared.push(Declared { source: Arc::clone(source), guard, hosts, stray });
                if stray.is_some() {
                    declare(guard(audience.clone(), false), others);
                    continue;
                }
                if !is_served {
                    // A source that has the same rule keeps serving the callers whom both admit.
                    let audience = if is_taken { audience.clone() } else { closed(audience) };
                    let guard = Guard { listeners: listeners.clone().collect(), ..guard(audience, true) };
                    declare(guard, [own, others].concat());
                    continue;
                }
                if !others.is_empty() {
                    declare(guard(audience.clone(), true), [own.clone(), others].concat());
                } else if rule.backends.iter().any(|backend| backend.service.is_none()) {
                    declare(guard(audience.clone(), false), own);
                }
            }
        }
        declared
    }

    fn rule_of_path(&self, source: &Source, path: &IngressPath) -> GuardRule {
        let matches = vec![RequestMatch::from(path.meant.path.clone())];
        let backend = self.guarded_backend(source, path.target.as_ref().ok(), path.rewrite.as_ref(), &matches);
        GuardRule { backends: Vec::from_iter(backend), matches }
    }

    /// If the Service is not known, the paths are guarded on every Service that could have been meant.
    fn guarded_backend(
        &self,
        source: &Source,
        target: Option<&Target>,
        rewrite: Option<&PathChange>,
        matches: &[RequestMatch],
    ) -> Option<GuardedBackend> {
        let catalog = &self.snapshot.catalog;
        if let Some(target) = target.filter(|target| catalog.has_service(target)) {
            return Some(GuardedBackend::new(target, catalog.port_number(target, Protocol::Tcp), rewrite));
        }
        let has_paths = matches.iter().all(|by| !PathRange::of(&by.path, rewrite).is_everything());
        has_paths.then(|| GuardedBackend { rewrite: rewrite.cloned(), ..GuardedBackend::any_in(&source.namespace) })
    }

    pub(super) fn guards_of_routes(&self, plan: &Plan) -> Vec<Declared> {
        // The Gateway and the port on which each route is served.
        let mut served = BTreeSet::<(&SourceRef, &SourceRef, u16)>::new();
        for route in plan.hosts.values().flat_map(|host| &host.routes) {
            let sources = route.spec.rule_sets().filter_map(|set| set.source.as_ref());
            served.extend(sources.map(|source| (source, &route.source, route.key.listener.port)));
        }
        let routes = self.snapshot.gateway_api.routes();
        let routes = routes.filter(|route| matches!(route.kind, SourceKind::HttpRoute | SourceKind::GrpcRoute));
        // The caches have no order, and a host must not change with it.
        let routes: BTreeMap<_, _> =
            routes.map(|route| (source_of(route.kind, route.metadata, false), route)).collect();
        let with_gateways = plan.hosts.iter().filter(|(_, host)| host.routes.iter().any(Route::is_of_gateway));
        let (with_gateways, mut declared): (Vec<_>, _) =
            (with_gateways.map(|(name, _)| name.clone()).collect(), Vec::new());
        for (source, route) in routes {
            let reference = source.reference();
            let guard =
                |audience| Guard { rules: self.rules_of(&source, route), ..Guard::new(reference.clone(), audience) };
            let own = route.metadata.annotations.as_ref().map(|all| Audience::or_nobody(&route_audience(all, true)));
            let has_list = own.as_ref().is_some_and(|own| own.allow_list().is_some());
            let Some(outcome) = plan.gateway_api.routes.get(&source.uid) else {
                // It could have meant any Gateway. A check for another controller's Gateway is that one's own.
                let is_lost = route.spec.has_external_auth() && !self.has_parent(&source, route);
                let own = is_lost.then(Audience::nobody).or(own);
                if let Some(own) = own.filter(|own| *own != Audience::Internet) {
                    let guard = Guard { hostnames: route.spec.hostnames.clone(), ..guard(closed(&own)) };
                    declared.push(Declared { source, guard, hosts: with_gateways.clone(), stray: Some("parentRefs") });
                }
                continue;
            };
            let has_pattern =
                route.spec.rules.iter().flat_map(|rule| &rule.matches).any(|by| matches::misleading_path(by).is_some());
            for Attachment { gateway, audience, hostnames, listeners, refusal, unresolved, .. } in &outcome.attachments
            {
                let parent = gateway.reference();
                let is_on = |listener: &ListenerName| served.contains(&(&reference, &parent, listener.port));
                let is_served = !has_pattern && refusal.is_none() && listeners.iter().all(is_on);
                let is_closed =
                    !is_served && has_list || route.spec.has_external_auth() && (!is_served || unresolved.is_some());
                if *audience == Audience::Internet && !is_closed || is_served && unresolved.is_none() {
                    continue;
                }
                let audience = if is_closed { Audience::nobody() } else { audience.clone() };
                let listeners = if is_served { Vec::new() } else { listeners.clone() };
                let guard = Guard { hostnames: hostnames.clone(), by_name: !is_served, listeners, ..guard(audience) };
                let host = plan.gateway_api.parents.get(&gateway.uid).and_then(|parent| parent.host.as_ref());
                let hosts = host.iter().flat_map(|host| hosts_named(plan, host.as_str()));
                let hosts = hosts.filter(|(_, host)| host.routes.iter().any(|route| route.source == parent));
                declared.push(Declared {
                    source: Arc::clone(&source),
                    guard,
                    hosts: hosts.map(|(name, _)| name.clone()).collect(),
                    stray: None,
                });
            }
        }
        declared
    }

    fn has_parent(&self, source: &Source, route: AnyRoute) -> bool {
        let all = &self.snapshot.gateway_api;
        let mut parents =
            all.gateways.iter().map(|one| &one.metadata).chain(all.listener_sets.iter().map(|one| &one.metadata));
        parents.any(|parent| {
            route.spec.parent_refs.iter().any(|named| {
                let namespace = named.namespace.as_ref().unwrap_or(&source.namespace);
                (parent.namespace.as_ref(), parent.name.as_ref()) == (Some(namespace), Some(&named.name))
            })
        })
    }

    fn rules_of(&self, source: &Source, route: AnyRoute) -> Vec<GuardRule> {
        let rule_of = |rule| {
            let matches = matches::meant_by(rule);
            let backends = rule.backend_refs.iter().filter_map(|backend| {
                let target = target_of(source, &backend.reference);
                let is_usable = backend.reference.is_core("Service")
                    && self.may_refer(source, "Service", &target.namespace, &target.service);
                let rewrite = rules::rewrite_in(rule.filters.iter().chain(&backend.filters));
                self.guarded_backend(source, Some(&target).filter(|_| is_usable), rewrite.as_ref(), &matches)
            });
            GuardRule { backends: backends.collect(), matches }
        };
        rules::specs_of(route).iter().map(rule_of).collect()
    }
}

/// A path has one guard for its audience, and one for its checks.
fn restrictions_of<'a>(
    ingress: &IngressRequest,
    path: &'a IngressPath,
) -> impl Iterator<Item = (&'a IngressPath, Audience, &'a [u64])> + use<'a> {
    let of_audience = (ingress.audience != Audience::Internet).then(|| (path, ingress.audience.clone(), &[][..]));
    of_audience.into_iter().chain((!path.checks.is_empty()).then(|| (path, Audience::nobody(), &path.checks[..])))
}

/// Whom the paths of a refused rule admit. A rule for the whole tailnet only has to keep the internet out.
fn closed(audience: &Audience) -> Audience {
    if audience.allow_list().is_some() { Audience::nobody() } else { Audience::Tailnet }
}

/// There is one for each tailnet.
fn hosts_named<'p>(plan: &'p Plan, hostname: &str) -> Vec<(&'p String, &'p TailnetHostSpec)> {
    let similar = plan.hosts.range(hostname.to_owned()..format!("{hostname}/"));
    similar.filter(|(_, host)| host.hostname == hostname).collect()
}
