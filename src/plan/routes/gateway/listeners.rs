//! A Gateway's listeners and those of its ListenerSets: which are valid, and which conflict.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::core::{Selector, SelectorExt};

use super::client_certificates::ClientCheck;
use super::{GatewayTlsOutcome, ListenerOutcome, Outcome, ParentOutcome, not_permitted, problem};
use crate::crd::gateway_api::{ListenerSet, ListenerSpec, Namespaces, Reference};
use crate::crd::{TailnetHostSpec, certificate};
use crate::model::port::{FirstMessage, ListenerProtocol, RuleSet};
use crate::model::{
    Fault, Hostname, Listener, Problem, Protocol, Reason, SecretRef, Source, SourceKind, is_object_name, quote,
};
use crate::plan::routes::Planner;
use crate::plan::routes::admission::Labels;
use crate::source::gateway::{GatewayRequest, unknown};
use crate::source::{near_miss, source_of};

/// For a Gateway with all its ListenerSets. Each listener is compared with every other.
const MAX_LISTENERS: usize = 500;
/// Likewise, for their names and certificates. With the routes' limit, this stays within the host's.
const MAX_BYTES: usize = 140_000;

/// A Gateway or a ListenerSet.
pub struct Parent<'a> {
    pub source: Arc<Source>,
    generation: Option<i64>,
    /// Set for a ListenerSet that has no part in its Gateway.
    pub refusal: Option<Fault>,
    pub listeners: Vec<PlannedListener<'a>>,
}

pub struct PlannedListener<'a> {
    pub spec: &'a ListenerSpec,
    pub protocol: Option<ListenerProtocol>,
    pub outcome: ListenerOutcome,
    pub client_check: Arc<ClientCheck>,
    pub routes: Vec<RuleSet>,
}

impl<'a> Planner<'a> {
    /// The Gateway, and then its ListenerSets, the oldest first.
    pub(super) fn parents_of<'r>(
        &self,
        request: &'r GatewayRequest,
        current: Option<&TailnetHostSpec>,
    ) -> Vec<Parent<'r>>
    where
        'a: 'r,
    {
        let (gateway, source) = (&request.object, &request.source);
        let is_child = |set: &&Arc<ListenerSet>| {
            let (parent, namespace) = (&set.spec.parent_ref, set.metadata.namespace.as_deref().unwrap_or_default());
            parent.gateway_kind() == Some("Gateway")
                && (parent.namespace_or(namespace), &parent.name) == (&source.namespace, &source.name)
        };
        let sets = self.snapshot.gateway_api.listener_sets.iter().filter(is_child);
        let mut sets: Vec<_> =
            sets.map(|set| (source_of(SourceKind::ListenerSet, &set.metadata, false), set)).collect();
        sets.sort_by(|a, b| a.0.cmp(&b.0));

        let mut checks = BTreeMap::new();
        let mut parents = Vec::<Parent>::new();
        let mut add = |source: Arc<Source>, generation, specs: &'r [ListenerSpec], refusal: Option<Fault>| {
            let specs = if refusal.is_none() { specs } else { &[] };
            let listener = |spec: &'r ListenerSpec| {
                let check = checks.entry(spec.port).or_insert_with(|| Arc::new(self.client_check(request, spec.port)));
                self.listener(&source, spec, check)
            };
            let mut listeners: Vec<_> = specs.iter().map(listener).collect();
            mark_conflicts(&mut listeners, &parents);
            parents.push(Parent { source, generation, refusal, listeners });
        };
        add(Arc::clone(source), gateway.metadata.generation, &gateway.spec.listeners, None);
        let checked =
            sets.into_iter().map(|(own, set)| (self.check_listener_set(request, &own, set).err(), own, &**set));
        let mut checked: Vec<_> = checked.collect();
        refuse_what_does_not_fit(&gateway.spec.listeners, &mut checked, current);
        for (refusal, set_source, set) in checked {
            add(set_source, set.metadata.generation, &set.spec.listeners, refusal);
        }
        parents
    }

    fn check_listener_set(&self, request: &GatewayRequest, source: &Source, set: &ListenerSet) -> Result<(), Fault> {
        let (allowed, gateway) = (&request.object.spec.allowed_listeners.namespaces, &request.source);
        if !self.selects(allowed, "None", gateway, &source.namespace) {
            let advice =
                format!("{gateway} takes no ListenerSet from this namespace; select it in its allowedListeners");
            return Err(Fault::new(Reason::NotAllowed, advice));
        }
        if let Some(field) = unknown::written(&set.spec.unknown).next() {
            return Err(Fault::new(Reason::UnsupportedValue, unknown::advice(field)));
        }
        // Ignoring an allow list here would open what its author wanted to restrict.
        match set.metadata.annotations.iter().flatten().find(|(key, _)| near_miss::looks_like_ours(key)) {
            Some((key, _)) => Err(Fault::new(
                Reason::InvalidAnnotation,
                format!("annotation {} has no effect here; move it to the Gateway or to a route", quote(key)),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn selects(&self, allowed: &Namespaces, default: &str, owner: &Source, namespace: &str) -> bool {
        match allowed.from.as_deref().unwrap_or(default) {
            "All" => true,
            "Same" => namespace == owner.namespace,
            "Selector" => {
                let selector = allowed.selector.clone().and_then(|selector| Selector::try_from(selector).ok());
                let labels = self.snapshot.namespace_labels.get(namespace);
                selector.is_some_and(|selector| selector.matches(labels.unwrap_or(&Labels::new())))
            }
            _ => false,
        }
    }

    fn listener<'r>(&self, owner: &Source, spec: &'r ListenerSpec, check: &Arc<ClientCheck>) -> PlannedListener<'r> {
        let protocol = protocol_of(spec);
        let terminates_tls = protocol.is_some_and(ListenerProtocol::terminates_tls);
        let references = spec.tls.certificate_refs.iter().filter(|_| terminates_tls);
        let secrets: Result<Vec<_>, _> = references.map(|reference| self.secret(owner, reference)).collect();
        let (kinds, bad_kinds) = kinds_of(spec, protocol);
        let client_check = if terminates_tls { Arc::clone(check) } else { Arc::default() };
        let refusal = if protocol.is_none() {
            let advice = format!("{} is not supported; use HTTP, HTTPS, TLS, TCP or UDP", quote(&spec.protocol));
            Some(Fault::new(Reason::UnsupportedProtocol, advice))
        } else {
            client_check.refusal.clone()
        };
        let field = unknown::protection(&spec.unknown).or(unknown::protection(&spec.tls.unknown));
        let closed = |field| format!("{}. Until then the listener admits nobody", unknown::advice(field));
        let outcome = ListenerOutcome {
            unknown_protection: field.map(|field| Fault::new(Reason::UnsupportedValue, closed(field))),
            name: spec.name.clone(),
            port: Listener::new(spec.port, protocol.map_or(Protocol::Tcp, ListenerProtocol::transport)),
            bad_certificate: secrets.clone().err(),
            secrets: secrets.unwrap_or_default(),
            attached_routes: 0,
            kinds,
            terminates_tls,
            refusal,
            bad_kinds,
            bad_authority: client_check.unresolved.clone(),
        };
        PlannedListener { spec, protocol, outcome, client_check, routes: Vec::new() }
    }

    pub(super) fn secret(&self, owner: &Source, reference: &Reference) -> Result<SecretRef, Fault> {
        let (namespace, name) = (reference.namespace_or(&owner.namespace), &reference.name);
        if !reference.is_core("Secret") || !is_object_name(name) || name.len() > certificate::MAX_NAME_LENGTH {
            let advice = format!(
                "{} is not a Secret with a name of up to {} characters; name one",
                quote(name),
                certificate::MAX_NAME_LENGTH
            );
            return Err(Fault::new(Reason::InvalidCertificateRef, advice));
        }
        if !self.may_refer(owner, "Secret", namespace, name) {
            return Err(not_permitted(owner, "Secret", namespace, name));
        }
        Ok(SecretRef { namespace: namespace.to_owned(), name: name.clone() })
    }
}

/// The ListenerSets that add least to what the host stores come first, so that one that grows takes no other's room.
fn refuse_what_does_not_fit(
    own: &[ListenerSpec],
    sets: &mut [(Option<Fault>, Arc<Source>, &ListenerSet)],
    current: Option<&TailnetHostSpec>,
) {
    let routes = current.into_iter().flat_map(|host| &host.routes);
    let stored = routes.flat_map(|route| route.spec.listeners.iter().map(|one| (route.key.listener.port, one)));
    let stored: BTreeMap<_, _> = stored.map(|(port, one)| ((port, &one.hostname), one.secrets.len())).collect();
    let growth = |spec: &ListenerSpec| {
        let wanted = spec.tls.certificate_refs.len();
        stored.get(&(spec.port, &spec.hostname)).map_or(1 + wanted, |secrets| wanted.saturating_sub(*secrets))
    };
    let mut accepted: Vec<_> = sets.iter_mut().filter(|(refusal, ..)| refusal.is_none()).collect();
    accepted.sort_by_cached_key(|(.., set)| set.spec.listeners.iter().map(growth).sum::<usize>());
    let mut used = (own.len(), bytes_of(own));
    for (refusal, _, set) in accepted {
        let total = (used.0 + set.spec.listeners.len(), used.1 + bytes_of(&set.spec.listeners));
        if total.0 <= MAX_LISTENERS && total.1 <= MAX_BYTES {
            used = total;
        } else {
            let advice = format!(
                "the Gateway would have more than {MAX_LISTENERS} listeners, or {MAX_BYTES} bytes of their names and \
                 certificates; use another Gateway"
            );
            *refusal = Some(Fault::new(Reason::LimitReached, advice));
        }
    }
}

/// At least what `limits` counts for these listeners.
fn bytes_of(specs: &[ListenerSpec]) -> usize {
    const LISTENER: usize = 80;
    const SECRET: usize = 700;
    let of_one = |spec: &ListenerSpec| {
        let secrets = spec.tls.certificate_refs.iter().map(|secret| SECRET + 3 * secret.name.len());
        LISTENER + 4 * spec.hostname.as_ref().map_or(0, String::len) + secrets.sum::<usize>()
    };
    specs.iter().map(of_one).sum()
}

fn protocol_of(spec: &ListenerSpec) -> Option<ListenerProtocol> {
    Some(match (spec.protocol.as_str(), spec.tls.mode.as_deref().unwrap_or("Terminate")) {
        ("HTTP", _) => ListenerProtocol::Http,
        ("HTTPS", "Terminate") => ListenerProtocol::Https,
        ("TLS", "Terminate") => ListenerProtocol::TlsTerminate,
        ("TLS", "Passthrough") => ListenerProtocol::TlsPassthrough,
        ("TCP", _) => ListenerProtocol::Tcp,
        ("UDP", _) => ListenerProtocol::Udp,
        _ => return None,
    })
}

/// The kinds of route that a listener takes, and a fault if it asks for another.
fn kinds_of(spec: &ListenerSpec, protocol: Option<ListenerProtocol>) -> (Vec<SourceKind>, Option<Fault>) {
    let possible: &[SourceKind] = match protocol {
        Some(ListenerProtocol::Http | ListenerProtocol::Https) => &[SourceKind::HttpRoute, SourceKind::GrpcRoute],
        Some(ListenerProtocol::TlsTerminate | ListenerProtocol::TlsPassthrough) => &[SourceKind::TlsRoute],
        Some(ListenerProtocol::Tcp) => &[SourceKind::TcpRoute],
        Some(ListenerProtocol::Udp) => &[SourceKind::UdpRoute],
        None => return (Vec::new(), None),
    };
    let asked = &spec.allowed_routes.kinds;
    let is = |entry: &Reference, kind: &SourceKind| entry.gateway_kind() == Some(kind.name());
    let kinds = possible.iter().filter(|kind| asked.is_empty() || asked.iter().any(|entry| is(entry, kind)));
    let fault = asked.iter().find(|entry| !possible.iter().any(|kind| is(entry, kind))).map(|entry| {
        let (kind, names) = (entry.kind.as_deref().unwrap_or_default(), possible.iter().map(|kind| kind.name()));
        let advice =
            format!("this listener takes no {}; list only {}", quote(kind), names.collect::<Vec<_>>().join(" or "));
        Fault::new(Reason::InvalidRouteKinds, advice)
    });
    (kinds.copied().collect(), fault)
}

/// A listener of an earlier parent wins. Within one parent, Gateway API lets neither win.
fn mark_conflicts(listeners: &mut [PlannedListener], earlier: &[Parent]) {
    let is_accepted = |listener: &&PlannedListener| listener.outcome.refusal.is_none();
    // A listener that has lost to an earlier parent must not take its siblings with it.
    for listener in listeners.iter_mut().filter(|listener| listener.outcome.refusal.is_none()) {
        let others = earlier.iter().flat_map(|parent| &parent.listeners);
        listener.outcome.refusal = others.filter(is_accepted).find_map(|other| conflict(listener, other));
    }
    let conflict_of = |(index, listener): (usize, &PlannedListener)| {
        let siblings = listeners.iter().enumerate().filter(|(other, _)| *other != index).map(|(_, other)| other);
        siblings.filter(is_accepted).find_map(|other| conflict(listener, other))
    };
    let conflicts: Vec<_> = listeners.iter().enumerate().map(conflict_of).collect();
    for (listener, conflict) in listeners.iter_mut().zip(conflicts) {
        listener.outcome.refusal = listener.outcome.refusal.take().or(conflict);
    }
}

fn conflict(listener: &PlannedListener, other: &PlannedListener) -> Option<Fault> {
    let (own, theirs) =
        listener.protocol.zip(other.protocol).filter(|_| listener.outcome.port == other.outcome.port)?;
    let (name, port) = (&other.spec.name, other.outcome.port);
    if own.first_message() != theirs.first_message() || own.first_message() == FirstMessage::Anything {
        let advice = format!("listener {name} has port {port} for {}; use another port", theirs.name());
        return Some(Fault::new(Reason::ProtocolConflict, advice));
    }
    let advice = || format!("listener {name} has the same hostname on port {port}; use another hostname or port");
    (listener.spec.hostname == other.spec.hostname).then(|| Fault::new(Reason::HostnameConflict, advice()))
}

/// `refusal` and `tls` are the Gateway's.
pub fn record(
    parents: Vec<Parent>,
    host: Option<&Hostname>,
    refusal: Option<Fault>,
    mut tls: GatewayTlsOutcome,
    outcome: &mut Outcome,
    problems: &mut Vec<Problem>,
) {
    let Some(gateway) = parents.first().map(|parent| Arc::clone(&parent.source)) else { return };
    let has_valid = |parent: &&Parent| parent.listeners.iter().any(|listener| listener.outcome.fault().is_none());
    let listener_sets = parents.iter().skip(1).filter(has_valid).count();
    let for_sets = refusal
        .as_ref()
        .map(|_| Fault::new(Reason::ParentNotAccepted, format!("{gateway} is not accepted; its status says why")));
    let mut inherited = refusal;
    for Parent { source, generation, refusal, listeners } in parents {
        problems.extend(refusal.clone().map(|fault| problem(&source, "spec", fault)));
        for PlannedListener { spec, .. } in &listeners {
            let at = format!("listener {}", spec.name);
            let ignored = unknown::ignored(&at, &spec.unknown).chain(unknown::ignored(&at, &spec.tls.unknown));
            problems.extend(ignored.map(|(key, fault)| problem(&source, key, fault)));
        }
        let listeners: Vec<_> = listeners.into_iter().map(|listener| listener.outcome).collect();
        for listener in &listeners {
            let faults = listener.fault().into_iter().chain(&listener.bad_kinds).chain(&listener.bad_authority);
            problems.extend(faults.map(|fault| problem(&source, format!("listener {}", listener.name), fault.clone())));
        }
        let refusal = refusal.or(std::mem::replace(&mut inherited, for_sets.clone()));
        let listener_sets = (source == gateway).then_some(listener_sets);
        let (gateway, host) = (Arc::clone(&gateway), host.cloned());
        let parent = ParentOutcome {
            generation,
            gateway,
            host,
            refusal,
            listeners,
            listener_sets,
            tls: std::mem::take(&mut tls),
        };
        outcome.parents.insert(source.uid.clone(), parent);
    }
}
