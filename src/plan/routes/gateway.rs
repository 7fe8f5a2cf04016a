//! Turns each Gateway, with its ListenerSets and routes, into one claim for each of its ports.

mod attachment;
mod backends;
mod client_certificates;
mod listeners;
mod policies;
mod ports;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use self::attachment::Routes;
use self::backends::BackendResolver;
pub(super) use self::backends::target_of;
use self::policies::Policies;
use super::Planner;
use super::admission::no_such_group;
use super::domains::{NameOwners, has_listener};
use crate::crd::TailnetHostSpec;
use crate::crd::gateway_api::tls::ClientValidation;
use crate::crd::gateway_api::{GROUP, Reference};
use crate::model::guard::ListenerName;
use crate::model::port::narrower;
use crate::model::{
    Audience, Claim, Fault, HostEntry, Hostname, Listener, Problem, Reason, SecretRef, Source, SourceKind, Tags,
};
use crate::source::gateway::GatewayRequest;

/// What the statuses of Gateway API's objects must say. Each map is by UID.
#[derive(Default, PartialEq)]
pub struct Outcome {
    /// Gateways and ListenerSets.
    pub parents: BTreeMap<String, ParentOutcome>,
    pub routes: BTreeMap<String, RouteOutcome>,
    pub policies: BTreeMap<String, PolicyOutcome>,
}

#[derive(PartialEq)]
pub struct ParentOutcome {
    pub generation: Option<i64>,
    pub gateway: Arc<Source>,
    pub host: Option<Hostname>,
    pub refusal: Option<Fault>,
    pub listeners: Vec<ListenerOutcome>,
    /// How many of a Gateway's ListenerSets have a valid listener. None for a ListenerSet.
    pub listener_sets: Option<usize>,
    pub tls: GatewayTlsOutcome,
}

#[derive(Default, PartialEq)]
pub struct GatewayTlsOutcome {
    pub client_certificate: Option<Result<SecretRef, Fault>>,
    /// Whether some port admits clients whose certificates are not valid.
    pub is_insecure: bool,
}

#[derive(Clone, PartialEq)]
pub struct ListenerOutcome {
    pub name: String,
    pub port: Listener,
    pub kinds: Vec<SourceKind>,
    pub attached_routes: usize,
    pub terminates_tls: bool,
    pub secrets: Vec<SecretRef>,
    pub refusal: Option<Fault>,
    /// A certificate reference that is invalid or not permitted. It closes the listener.
    pub bad_certificate: Option<Fault>,
    pub bad_kinds: Option<Fault>,
    /// A CA for its clients that cannot be used.
    pub bad_authority: Option<Fault>,
    /// A field that could be an access check. The listener keeps its place, and admits nobody.
    pub unknown_protection: Option<Fault>,
}

#[derive(PartialEq)]
pub struct RouteOutcome {
    pub source: Arc<Source>,
    pub generation: Option<i64>,
    /// One for each parentRef that leads to one of tailport's Gateways.
    pub attachments: Vec<Attachment>,
}

#[derive(Clone, PartialEq)]
pub struct Attachment {
    pub parent: Reference,
    pub gateway: Arc<Source>,
    pub ports: BTreeSet<Listener>,
    pub backends: BTreeSet<String>,
    /// The route's own audience if that is narrower than the Gateway's, and else the Gateway's.
    pub audience: Audience,
    /// The listeners that take the route, or that would if its parentRef were right, and its names on those.
    pub listeners: Vec<ListenerName>,
    pub hostnames: Vec<String>,
    pub refusal: Option<Fault>,
    pub unresolved: Option<Fault>,
    /// Why clients fail, although Gateway API has no condition for it.
    pub failure: Option<Fault>,
}

#[derive(Default, PartialEq)]
pub struct PolicyOutcome {
    pub generation: Option<i64>,
    pub gateways: BTreeSet<Arc<Source>>,
    pub refusal: Option<Fault>,
    pub unresolved: Option<Fault>,
}

/// A Gateway's host, after the last good values have replaced its invalid annotations.
struct GatewayHost {
    name: Hostname,
    group: String,
    tags: Option<Tags>,
}

impl ListenerOutcome {
    /// Why the listener serves nobody.
    pub fn fault(&self) -> Option<&Fault> {
        self.refusal.as_ref().or(self.unknown_protection.as_ref()).or(self.bad_certificate.as_ref())
    }
}

/// The key of a Gateway's claim on a port.
pub fn port_key(port: Listener) -> String {
    format!("port {port}")
}

impl<'a> Planner<'a> {
    pub(super) fn plan_gateways(
        &mut self,
        requests: &[GatewayRequest],
        owners: &mut NameOwners,
        claims: &mut Vec<Claim>,
        broken: &mut Vec<HostEntry>,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        if requests.is_empty() {
            return outcome;
        }
        let objects = &*self.snapshot.gateway_api;
        let (routes, policies, serving) = (Routes::new(objects), Policies::new(objects), self.gateway_hosts());
        // The caches have no order, and a route's status must not change with it.
        let mut requests: Vec<_> = requests.iter().collect();
        requests.sort_by_key(|request| &request.source);
        let mut problems = Vec::new();
        for request in requests {
            let source = &request.source;
            let current = serving.get(&(source.namespace.as_str(), source.name.as_str())).copied();
            let host = self.host_of(request, current, &mut problems);
            let mut parents = self.parents_of(request, current);
            let group = host.as_ref().ok().and_then(|host| self.snapshot.groups.get(&host.group));
            let backends = BackendResolver { planner: self, policies: &policies, group: group.map(AsRef::as_ref) };
            let mut attached = routes.attach(request, &parents, &backends);
            if let Ok(host) = &host {
                for route in &mut attached {
                    self.claim_route_names(owners, request, host, &parents, route);
                }
            }
            ports::keep_within_limit(&mut attached, &parents, current, source);
            ports::assign_to_listeners(&mut attached, &mut parents);

            let refusal = request.refusal.clone().or(host.as_ref().err().cloned());
            let client_certificate = self.client_certificate(request);
            let (secret, bad_secret) =
                (client_certificate.clone().and_then(Result::ok), client_certificate.clone().and_then(Result::err));
            problems.extend(bad_secret.map(|fault| problem(source, "tls.backend", fault)));
            let own = host.as_ref().ok().filter(|_| refusal.is_none());
            let own =
                own.map(|host| ports::claims(request, host, &parents, &attached, secret.as_ref())).unwrap_or_default();
            if let Some(name) = host.as_ref().ok().map(|host| &host.name).or(request.host.as_ref().ok()) {
                let entry = HostEntry { source: Arc::clone(source), key: "spec".to_owned(), host: name.clone() };
                broken.extend(own.is_empty().then_some(entry));
            }
            claims.extend(own);
            problems.extend(request.refusal.clone().map(|fault| problem(source, "spec", fault)));
            for route in attached {
                policies.record(&route.services, source, &mut outcome, &mut problems);
                route.record(source, &mut outcome, &mut problems);
            }
            let is_insecure = request.object.spec.tls.validations().any(ClientValidation::is_insecure);
            let tls = GatewayTlsOutcome { client_certificate, is_insecure };
            listeners::record(
                parents,
                host.ok().map(|host| host.name).as_ref(),
                refusal,
                tls,
                &mut outcome,
                &mut problems,
            );
        }
        // A route on two Gateways has most of its problems twice.
        problems.sort_by(|a, b| (&a.source, &a.key, &a.fault.message).cmp(&(&b.source, &b.key, &b.fault.message)));
        problems.dedup();
        self.problems.extend(problems);
        outcome
    }

    /// Takes from a route the names that it may not have. A route that has no other name on a listener leaves it.
    fn claim_route_names(
        &self,
        owners: &mut NameOwners,
        gateway: &GatewayRequest,
        host: &GatewayHost,
        parents: &[listeners::Parent],
        route: &mut attachment::AttachedRoute,
    ) {
        let Some(group) = self.likely_group(Some(&host.group), &host.name, &gateway.source.namespace) else { return };
        let mut refused = BTreeMap::new();
        route.on_listeners.retain(|&(parent, index), set| {
            let listener = parents.get(parent).and_then(|parent| parent.listeners.get(index)?.spec.hostname.as_ref());
            let had_names = !set.hostnames.is_empty();
            set.hostnames.retain(|own| {
                let name = narrower(own, listener);
                let asker = if has_listener(&gateway.object, name) { &gateway.source } else { &route.source };
                let outcome =
                    name.contains('.').then(|| self.claim_name(owners, &group, name, (&asker.namespace, &host.name)));
                outcome.and_then(Result::err).map(|fault| refused.insert(name.clone(), fault)).is_none()
            });
            !had_names || !set.hostnames.is_empty()
        });
        if let Some(fault) = refused.values().next() {
            for attachment in &mut route.attachments {
                let field =
                    if route.on_listeners.is_empty() { &mut attachment.refusal } else { &mut attachment.failure };
                field.get_or_insert_with(|| fault.clone());
            }
        }
        route.faults.extend(refused.into_iter().filter(|_| !route.on_listeners.is_empty()));
    }

    /// The host on which each Gateway has ports now, by the Gateway's namespace and name.
    fn gateway_hosts(&self) -> BTreeMap<(&'a str, &'a str), &'a TailnetHostSpec> {
        let routes = self.snapshot.hosts.values().flat_map(|host| host.spec.routes.iter().map(move |one| (one, host)));
        let of_gateways = routes.filter(|(route, _)| route.source.kind == SourceKind::Gateway);
        let keyed = of_gateways
            .filter_map(|(route, host)| Some(((route.source.namespace.as_deref()?, &*route.source.name), &host.spec)));
        keyed.collect()
    }

    /// An invalid annotation does not freeze the Gateway's routes, as it does a Service's, because they are other
    /// people's objects. Only the annotation's own value stays as it was.
    fn host_of(
        &self,
        request: &GatewayRequest,
        current: Option<&TailnetHostSpec>,
        problems: &mut Vec<Problem>,
    ) -> Result<GatewayHost, Fault> {
        let group = request.group.clone().and_then(|name| match self.snapshot.groups.get(&name) {
            Some(group) => Ok(group.name_any()),
            None => Err(no_such_group(&name)),
        });
        let faults = [request.host.as_ref().err(), group.as_ref().err(), request.tags.as_ref().err()];
        for fault in faults.into_iter().flatten() {
            let until = if current.is_some() { ". Until then its last good value stays" } else { "" };
            let fault = Fault::new(fault.reason, format!("{}{until}", fault.message));
            problems.push(problem(&request.source, "annotations", fault));
        }
        let last_tags = |host: &TailnetHostSpec| {
            let of_group = self.snapshot.groups.get(&host.group).map(|group| group.tags(&self.policy.default_tags));
            Some(Tags::from_checked(&host.tags)).filter(|tags| Some(tags) != of_group.as_ref())
        };
        Ok(GatewayHost {
            name: request
                .host
                .clone()
                .or_else(|fault| current.and_then(|host| host.hostname.parse().ok()).ok_or(fault))?,
            group: group.or_else(|fault| current.map(|host| host.group.clone()).ok_or(fault))?,
            tags: request.tags.clone().or_else(|fault| current.map(last_tags).ok_or(fault))?,
        })
    }

    /// Whether an object may refer to one of the core group.
    pub(super) fn may_refer(&self, from: &Source, kind: &str, namespace: &str, name: &str) -> bool {
        let is_from = |entry: &Reference| {
            entry.group.as_deref() == Some(GROUP)
                && entry.kind.as_deref() == Some(from.kind.name())
                && entry.namespace.as_ref() == Some(&from.namespace)
        };
        let is_to = |entry: &Reference| entry.is_core(kind) && (entry.name.is_empty() || entry.name == name);
        let mut grants = self.snapshot.gateway_api.grants.iter();
        namespace == from.namespace
            || grants.any(|grant| {
                grant.metadata.namespace.as_deref() == Some(namespace)
                    && grant.spec.from.iter().any(is_from)
                    && grant.spec.to.iter().any(is_to)
            })
    }
}

fn problem(source: &Arc<Source>, key: impl Into<String>, fault: Fault) -> Problem {
    Problem { source: Arc::clone(source), key: key.into(), fault }
}

fn not_permitted(from: &Source, kind: &str, namespace: &str, name: &str) -> Fault {
    let advice = format!(
        "{kind} {namespace}/{name} is in another namespace; add a ReferenceGrant there, from {} in {}",
        from.kind.name(),
        from.namespace
    );
    Fault::new(Reason::RefNotPermitted, advice)
}
