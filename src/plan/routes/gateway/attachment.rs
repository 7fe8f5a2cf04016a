//! Finds the listeners that each route attaches to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::backends::{BackendResolver, Resolution};
use super::listeners::{Parent, PlannedListener};
use super::{Attachment, Outcome, RouteOutcome, problem};
use crate::crd::gateway_api::{AnyRoute, GatewayObjects, Reference};
use crate::crd::names;
use crate::model::guard::ListenerName;
use crate::model::port::{RuleSet, is_within};
use crate::model::{Audience, Backends, Fault, Problem, Reason, Source, SourceKind};
use crate::plan::routes::backend::ServiceKey;
use crate::source::gateway::rules::RuleReader;
use crate::source::gateway::{GatewayRequest, ignored_on_route, route_audience};
use crate::source::options::{self, NEEDS_HTTP};
use crate::source::source_of;

/// The position of a parent, and of a listener in it.
pub type ListenerIndex = (usize, usize);

/// The routes of all controllers.
pub struct Routes<'a> {
    /// The oldest first.
    all: Vec<(Arc<Source>, AnyRoute<'a>)>,
    /// Positions in `all` with their parentRefs, by the parent's kind, namespace and name.
    by_parent: BTreeMap<[&'a str; 3], Vec<(usize, &'a Reference)>>,
}

/// A route that names one Gateway, or its ListenerSets.
pub struct AttachedRoute {
    pub source: Arc<Source>,
    generation: Option<i64>,
    pub attachments: Vec<Attachment>,
    /// The route as each of its listeners stores it.
    pub on_listeners: BTreeMap<ListenerIndex, RuleSet>,
    pub backends: Backends,
    /// The Services that it may use.
    pub services: BTreeSet<ServiceKey>,
    /// Those that are not about one parent, each with its key.
    pub faults: Vec<(String, Fault)>,
}

impl<'a> Routes<'a> {
    pub fn new(objects: &'a GatewayObjects) -> Self {
        let mut all: Vec<_> =
            objects.routes().map(|route| (source_of(route.kind, route.metadata, false), route)).collect();
        all.sort_by(|a, b| a.0.cmp(&b.0));
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        for (index, (_, route)) in all.iter().enumerate() {
            for parent in &route.spec.parent_refs {
                let namespace = parent.namespace_or(route.metadata.namespace.as_deref().unwrap_or_default());
                let key = [parent.gateway_kind().unwrap_or_default(), namespace, &parent.name];
                by_parent.entry(key).or_default().push((index, parent));
            }
        }
        Self { all, by_parent }
    }

    /// The routes of one Gateway, the oldest first. The Gateway is the first of `parents`.
    pub fn attach(
        &self,
        gateway: &GatewayRequest,
        parents: &[Parent],
        backends: &BackendResolver,
    ) -> Vec<AttachedRoute> {
        let mut references = BTreeMap::<_, Vec<_>>::new();
        for (position, Parent { source, .. }) in parents.iter().enumerate() {
            let key = [source.kind.name(), &source.namespace, &source.name];
            for (route, reference) in self.by_parent.get(&key).into_iter().flatten() {
                references.entry(*route).or_default().push((position, *reference));
            }
        }
        let attach = |(index, references): (usize, Vec<_>)| {
            let (source, route) = self.all.get(index)?;
            attach_route(source, *route, &references, gateway, parents, backends)
        };
        references.into_iter().filter_map(attach).collect()
    }
}

fn attach_route(
    source: &Arc<Source>,
    route: AnyRoute,
    references: &[(usize, &Reference)],
    gateway: &GatewayRequest,
    parents: &[Parent],
    backends: &BackendResolver,
) -> Option<AttachedRoute> {
    let no_annotations = BTreeMap::new();
    let annotations = route.metadata.annotations.as_ref().unwrap_or(&no_annotations);
    let [_, of_gateway] = gateway.audiences.each_ref().map(Audience::or_nobody);
    let read = route_audience(annotations, source.namespace == gateway.source.namespace);
    let own = match Audience::or_nobody(&read) {
        Audience::Internet => None,
        Audience::Tailnet if of_gateway != Audience::Internet => None,
        narrower => Some(narrower),
    };
    let has_list = own.as_ref().is_some_and(|own| own.allow_list().is_some()) || route.spec.has_external_auth();

    let mut found = Resolution::default();
    let mut reader = RuleReader::new(|reference: &Reference| backends.resolve(source, reference, &mut found), has_list);
    let rules = reader.read(route);
    let RuleReader { closed, mut warnings, .. } = reader;
    let Resolution { backends: resolved, services, mut unresolved, mut failures } = found;
    // Gateway API has a condition for an unknown filter, but none for an unknown field.
    let (filters, fields): (Vec<_>, Vec<_>) = closed.into_iter().partition(|(_, it)| it.reason == Reason::InvalidKind);
    let has_guard = has_list || !filters.is_empty() || !fields.is_empty();
    unresolved.extend(filters);
    failures.splice(..0, fields);
    if let Err(fault) = &read {
        let fault = Fault::new(fault.reason, format!("{}; until then the route admits nobody", fault.message));
        failures.insert(0, ("annotations".to_owned(), fault));
    }

    // A route has each of these annotations from its Gateway, unless it has its own.
    let mut merged = gateway.object.metadata.annotations.clone().unwrap_or_default();
    merged.retain(|key, _| [names::IDENTITY_HEADERS, names::IDENTITY_TOKEN, names::LISTED].contains(&key.as_str()));
    merged.extend(annotations.clone());
    let is_http = matches!(route.kind, SourceKind::HttpRoute | SourceKind::GrpcRoute);
    let sign_in = options::sign_in(&merged, source).ok().filter(|_| is_http).unwrap_or_default();
    let listing = options::listing(&merged, |key, fault| warnings.push((key.to_owned(), fault)));
    if !is_http && options::sign_in(annotations, source).is_ok_and(|own| own != sign_in) {
        warnings.push(("annotations".to_owned(), Fault::new(Reason::IgnoredOption, NEEDS_HTTP)));
    }
    let (mut attachments, mut on_listeners) = (Vec::new(), BTreeMap::new());
    for &(position, reference) in references {
        let parent = parents.get(position)?;
        let matched = listeners_for(source, route, Some(reference), parent, backends);
        let refusal = matched.as_ref().err().or(rules.as_ref().err()).cloned();
        let meant = matched.clone().or_else(|_| listeners_for(source, route, None, parent, backends));
        let (listeners, hostnames) = meant.map_or((Vec::new(), route.spec.hostnames.clone()), |meant| names_of(&meant));
        let mut attachment = Attachment {
            parent: reference.clone(),
            gateway: Arc::clone(&gateway.source),
            ports: BTreeSet::new(),
            backends: resolved.keys().map(ToString::to_string).collect(),
            audience: match &own {
                _ if has_guard && refusal.is_some() => Audience::nobody(),
                own => own.as_ref().unwrap_or(&of_gateway).clone(),
            },
            unresolved: unresolved.first().map(|(_, fault)| fault.clone()),
            failure: failures.first().map(|(_, fault)| fault.clone()),
            refusal: refusal.map(|fault| if has_guard { with_consequence(fault) } else { fault }),
            listeners,
            hostnames,
        };
        for ((index, listener, hostnames), rules) in matched.into_iter().flatten().zip(rules.iter().cycle()) {
            attachment.ports.insert(listener.outcome.port);
            // A route's own names decide its precedence, even where its listener has a narrower one.
            let is_served = |own: &&String| hostnames.iter().any(|common| is_within(common, own));
            let own_names: BTreeSet<_> = route.spec.hostnames.iter().filter(is_served).cloned().collect();
            let hostnames = if own_names.is_empty() { hostnames } else { Vec::from_iter(own_names) };
            let set = RuleSet {
                source: Some(source.reference()),
                hostnames,
                audience: own.clone(),
                sign_in: sign_in.clone(),
                listing: listing.clone(),
                rules: rules.clone(),
            };
            on_listeners.insert((position, index), set);
        }
        attachments.push(attachment);
    }
    let ignored = ignored_on_route(annotations, of_gateway == Audience::Internet).map(|(key, it)| (key.clone(), it));
    Some(AttachedRoute {
        source: Arc::clone(source),
        generation: route.metadata.generation,
        backends: resolved,
        faults: unresolved.into_iter().chain(failures).chain(warnings).chain(ignored).collect(),
        attachments,
        on_listeners,
        services,
    })
}

fn with_consequence(fault: Fault) -> Fault {
    Fault { message: fault.message + ". Until then its paths are closed", ..fault }
}

/// The listeners, and all hostnames that a route has on them.
fn names_of(found: &[Found]) -> (Vec<ListenerName>, Vec<String>) {
    let name = |(_, own, _): &Found| ListenerName { port: own.spec.port, hostname: own.spec.hostname.clone() };
    let has_any_name = found.iter().any(|(.., hostnames)| hostnames.is_empty());
    let hostnames: BTreeSet<_> = found.iter().flat_map(|(.., hostnames)| hostnames).filter(|_| !has_any_name).collect();
    (found.iter().map(name).collect(), hostnames.into_iter().cloned().collect())
}

/// A listener's position, the listener, and the hostnames that it has in common with a route.
type Found<'p> = (usize, &'p PlannedListener<'p>, Vec<String>);

/// Without a `reference`, every listener of the parent counts.
fn listeners_for<'p>(
    source: &Source,
    route: AnyRoute,
    reference: Option<&Reference>,
    parent: &'p Parent,
    backends: &BackendResolver,
) -> Result<Vec<Found<'p>>, Fault> {
    let (owner, kind) = (&parent.source, route.kind.name());
    let mut listeners: Vec<_> = parent.listeners.iter().enumerate().collect();
    let mut keep = |reason, advice: &dyn Fn() -> String, is_kept: &dyn Fn(&PlannedListener) -> bool| {
        listeners.retain(|(_, listener)| is_kept(listener));
        if listeners.is_empty() { Err(Fault::new(reason, advice())) } else { Ok(()) }
    };
    let no_match = || match parent.refusal {
        Some(_) => format!("{owner} is not accepted; its status says why"),
        None => format!("{owner} has no listener with that sectionName and port; correct the parentRef"),
    };
    keep(Reason::NoMatchingParent, &no_match, &|PlannedListener { spec, .. }| {
        reference.and_then(|reference| reference.section_name.as_ref()).is_none_or(|name| *name == spec.name)
            && reference.and_then(|reference| reference.port).is_none_or(|port| port == spec.port)
    })?;
    let not_allowed = || {
        format!("no valid listener of {owner} takes a {kind} from this namespace; check its protocol and allowedRoutes")
    };
    keep(Reason::NotAllowedByListeners, &not_allowed, &|PlannedListener { spec, outcome, .. }| {
        outcome.refusal.is_none()
            && outcome.kinds.contains(&route.kind)
            && backends.planner.selects(&spec.allowed_routes.namespaces, "Same", owner, &source.namespace)
    })?;
    let shared = |listener: &PlannedListener| common_hostnames(listener.spec.hostname.as_ref(), &route.spec.hostnames);
    let no_hostname = || format!("no listener of {owner} is for one of the route's hostnames; correct them");
    keep(Reason::NoMatchingListenerHostname, &no_hostname, &|listener| shared(listener).is_some())?;
    Ok(listeners.into_iter().filter_map(|(index, listener)| Some((index, listener, shared(listener)?))).collect())
}

/// None if they have no name in common. An empty list stands for every name.
fn common_hostnames(of_listener: Option<&String>, of_route: &[String]) -> Option<Vec<String>> {
    let Some(listener) = of_listener else { return Some(of_route.to_vec()) };
    if of_route.is_empty() {
        return Some(vec![listener.clone()]);
    }
    let narrower =
        |own| if is_within(own, listener) { Some(own) } else { is_within(listener, own).then_some(&**listener) };
    let common: BTreeSet<_> = of_route.iter().map(String::as_str).filter_map(narrower).collect();
    (!common.is_empty()).then(|| common.into_iter().map(str::to_owned).collect())
}

impl AttachedRoute {
    pub fn record(self, gateway: &Source, outcome: &mut Outcome, problems: &mut Vec<Problem>) {
        let Self { source, generation, attachments, faults, .. } = self;
        let refusals = attachments.iter().filter_map(|attachment| attachment.refusal.clone());
        problems.extend(refusals.map(|fault| problem(&source, gateway.to_string(), fault)));
        problems.extend(faults.into_iter().map(|(key, fault)| problem(&source, key, fault)));
        let empty = RouteOutcome { source: Arc::clone(&source), generation, attachments: Vec::new() };
        outcome.routes.entry(source.uid.clone()).or_insert(empty).attachments.extend(attachments);
    }
}
