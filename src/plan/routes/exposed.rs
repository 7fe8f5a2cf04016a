//! The backend ports that trust the proxies: those of HTTP routes, which believe identity headers, and those of routes
//! with an allow list. A route counts even while it is refused, so that a mistake in it opens no other way in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::admission::{Labels, may_use};
use super::backend::{ServiceKey, key_of};
use super::gateway::target_of;
use super::{Planner, Snapshot};
use crate::crd::gateway_api::Reference;
use crate::crd::{GroupType, names};
use crate::model::port::{ListenerProtocol, PortSpec};
use crate::model::{self, Audience, Fault, Listener, PortSpan, Protocol, Reason, SourceKind, SourceRef, Target};
use crate::source::gateway::route_audience;
use crate::source::ingress::IngressPath;
use crate::source::{BackendUse, SourceRequests, source_of};

/// Where one port of a Service leads.
pub struct PodPort {
    pub service: ServiceKey,
    pub protocol: Protocol,
    /// The `targetPort`.
    target: String,
    /// Set for a range. Its endpoints have port 0.
    pub range: Option<PortSpan>,
    selector: Labels,
    /// Ready or not.
    pub endpoints: BTreeSet<SocketAddr>,
}

/// What two ports of a namespace have in common if they lead to the same place.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Mark {
    Service { name: String, target: String },
    Label { key: String, value: String, target: String },
    Endpoint(SocketAddr),
}

pub struct ExposedPort {
    pub port: PodPort,
    pub source: SourceRef,
    is_http: bool,
}

#[derive(Default)]
pub struct Exposed {
    /// Those of HTTP routes come first.
    pub ports: Vec<ExposedPort>,
    /// Positions in `ports`, by namespace.
    by_mark: BTreeMap<(String, Protocol, Mark), Vec<usize>>,
    /// The positions of the ranges.
    ranges: Vec<usize>,
}

impl PodPort {
    fn marks(&self) -> impl Iterator<Item = (String, Protocol, Mark)> {
        let ((namespace, name), target) = (&self.service, || self.target.clone());
        let label = move |(key, value): (&String, &String)| Mark::Label {
            key: key.clone(),
            value: value.clone(),
            target: target(),
        };
        let own = Mark::Service { name: name.clone(), target: target() };
        let marks = self.selector.iter().map(label).chain(self.endpoints.iter().copied().map(Mark::Endpoint));
        marks.chain([own]).map(|mark| (namespace.clone(), self.protocol, mark))
    }

    /// Empty for a named port that no pod has.
    pub fn spans(&self) -> BTreeSet<PortSpan> {
        let numbers = self.endpoints.iter().map(SocketAddr::port).chain(self.target.parse());
        self.range.map_or_else(|| numbers.map(PortSpan::one).collect(), |range| [range].into())
    }

    pub(super) fn shares_pods_with(&self, other: &Self) -> bool {
        let has_selectors = !self.selector.is_empty() && !other.selector.is_empty();
        let has_pod = |pod: &SocketAddr| {
            let mut from_first_port = other.endpoints.range(SocketAddr::new(pod.ip(), 0)..);
            from_first_port.next().is_some_and(|theirs| theirs.ip() == pod.ip())
        };
        (self.protocol, &self.service.0) == (other.protocol, &other.service.0)
            && (self.service == other.service
                || has_selectors && (self.is_within(other) || other.is_within(self))
                || self.endpoints.iter().any(has_pod))
    }

    /// Whether every pod of this Service is one of the other's, even before any runs.
    fn is_within(&self, other: &Self) -> bool {
        other.selector.iter().all(|(key, value)| self.selector.get(key) == Some(value))
    }
}

impl Exposed {
    /// The exposed port that leads to the same pods as `port`. One of an HTTP route is preferred.
    pub fn find(&self, port: &PodPort) -> Option<&ExposedPort> {
        let first_with = |mark: (String, Protocol, Mark)| {
            let is_same = |other: &PodPort| {
                !matches!(mark.2, Mark::Label { .. }) || port.is_within(other) || other.is_within(port)
            };
            let mut positions = self.by_mark.get(&mark)?.iter().copied();
            positions.find(|&position| self.ports.get(position).is_some_and(|other| is_same(&other.port)))
        };
        let includes_it = |position: &usize| {
            let range = self.ports.get(*position).map(|exposed| &exposed.port).filter(|it| it.shares_pods_with(port));
            range.and_then(|it| it.range).is_some_and(|range| port.spans().iter().any(|span| span.overlaps(range)))
        };
        let position = port.marks().filter_map(first_with).min();
        self.ports.get(position.or_else(|| self.ranges.iter().copied().find(includes_it))?)
    }

    pub fn on_pods_of(&self, range: &PodPort) -> impl Iterator<Item = &ExposedPort> {
        self.ports.iter().filter(|other| range.shares_pods_with(&other.port))
    }
}

impl Planner<'_> {
    pub(super) fn find_exposed(&self, requests: &SourceRequests) -> Exposed {
        let mut uses = self.uses_by_routes(requests);
        uses.extend(uses_of(requests, self.snapshot));
        uses.extend(requests.invalid_uses.iter().cloned());
        uses.sort();
        uses.dedup_by(|later, first| (&later.target, later.protocol) == (&first.target, first.protocol));
        let mut exposed = Exposed::default();
        for BackendUse { is_plain, target, protocol, source } in uses {
            for port in self.ports_used_by(&target, protocol) {
                exposed.ranges.extend(port.range.map(|_| exposed.ports.len()));
                port.marks().for_each(|mark| exposed.by_mark.entry(mark).or_default().push(exposed.ports.len()));
                exposed.ports.push(ExposedPort { port, source: source.clone(), is_http: !is_plain });
            }
        }
        exposed
    }

    fn uses_by_routes(&self, requests: &SourceRequests) -> Vec<BackendUse> {
        let objects = &self.snapshot.gateway_api;
        let has_list = |audience: &Result<_, _>| Audience::or_nobody(audience).allow_list().is_some();
        let all = requests.gateways.iter().map(|gateway| &gateway.object);
        let with_list = requests.gateways.iter().filter(|gateway| gateway.audiences.iter().any(has_list));
        let (ours, with_list) = (objects.parents(all), objects.parents(with_list.map(|gateway| &gateway.object)));
        let existing = objects.parents(objects.gateways.iter());
        let mut uses = Vec::new();
        for route in objects.routes() {
            let is_plain = !matches!(route.kind, SourceKind::HttpRoute | SourceKind::GrpcRoute);
            let own_list = route.metadata.annotations.as_ref().is_some_and(|all| has_list(&route_audience(all, false)));
            // A misspelt parent may be meant for one of ours.
            let is_misspelt = |parent: &Reference| {
                let namespace = parent.namespace_or(route.metadata.namespace.as_deref().unwrap_or_default());
                parent.gateway_kind().is_some() && self.snapshot.catalog.watches(namespace)
            };
            let is_lost = !is_plain
                && !ours.is_empty()
                && !route.is_on(&existing)
                && route.spec.parent_refs.iter().any(is_misspelt);
            if !own_list && !is_lost && !route.is_on(if is_plain { &with_list } else { &ours }) {
                continue;
            }
            let source = source_of(route.kind, route.metadata, false);
            let protocol = if route.kind == SourceKind::UdpRoute { Protocol::Udp } else { Protocol::Tcp };
            let services = route.spec.backend_references().filter(|reference| reference.is_core("Service"));
            let targets = services.map(|reference| target_of(&source, reference));
            let granted = targets.filter(|to| self.may_refer(&source, "Service", &to.namespace, &to.service));
            uses.extend(granted.map(|target| BackendUse { is_plain, target, protocol, source: source.reference() }));
        }
        uses
    }

    /// If the route names no port of its Service, it may mean any. A tenant's ExternalName must not close what belongs to
    /// another namespace.
    pub(super) fn ports_used_by(&self, target: &Target, protocol: Protocol) -> Vec<PodPort> {
        let (catalog, service) = (&self.snapshot.catalog, key_of(target));
        let Some(spec) = catalog.spec(&service) else { return Vec::new() };
        if let Some(span) = target.range() {
            return vec![self.pod_range(service, Listener::for_range(span, protocol))];
        }
        let mut found = self.ports_behind(target, protocol);
        if spec.external_name.is_some() {
            let is_own = |port: &PodPort| port.service.0 == service.0 || self.as_tenant(&service.0).is_none();
            found.retain(|port| is_own(port) && self.may_point_outside(&service.0));
        } else if found.is_empty() {
            found.extend(ports_of(spec, protocol).map(|port| self.pod_port(service.clone(), port, protocol)));
        }
        found
    }

    /// Follows an ExternalName. A number that is no port of the Service may be one of its pods.
    pub(super) fn ports_behind(&self, target: &Target, protocol: Protocol) -> Vec<PodPort> {
        let (catalog, service) = (&self.snapshot.catalog, key_of(target));
        let of_service = |service: &ServiceKey, wanted: &model::ServicePort| {
            let all = || catalog.spec(service).into_iter().flat_map(|spec| ports_of(spec, protocol));
            let leads_there = |port: &&ServicePort| match &port.target_port {
                Some(IntOrString::Int(number)) => wanted.is(*number, None),
                Some(IntOrString::String(name)) => wanted.is(0, Some(name)),
                None => false,
            };
            let named = all().find(|port| wanted.is(port.port, port.name.as_deref()));
            let ports = named.into_iter().chain(all().filter(|_| named.is_none()).filter(leads_there));
            ports.map(|port| self.pod_port(service.clone(), port, protocol)).collect()
        };
        let Some(alias) = catalog.spec(&service).and_then(|spec| spec.external_name.as_ref()) else {
            return of_service(&service, &target.port);
        };
        let number = match target.port {
            model::ServicePort::Number(number) => Some(number),
            model::ServicePort::Name(_) | model::ServicePort::Range(_) => catalog.port_number(target, protocol),
        };
        let Some(number) = number else { return Vec::new() };
        if let Some(real) = catalog.behind_alias(&service) {
            return of_service(real, &model::ServicePort::Number(number));
        }
        let endpoints = alias.parse().map(|address| SocketAddr::new(address, number)).into_iter().collect();
        vec![PodPort { service, protocol, target: number.to_string(), range: None, selector: Labels::new(), endpoints }]
    }

    pub(super) fn pod_port(&self, service: ServiceKey, port: &ServicePort, protocol: Protocol) -> PodPort {
        let catalog = &self.snapshot.catalog;
        let selector = catalog.spec(&service).and_then(|spec| spec.selector.clone()).unwrap_or_default();
        let target = match port.target_port.as_ref().filter(|_| !selector.is_empty()) {
            Some(IntOrString::String(name)) => name.clone(),
            Some(IntOrString::Int(number @ 1..)) => number.to_string(),
            _ => port.port.to_string(),
        };
        // Otherwise a tenant could have anybody's address closed.
        let with_hand_written = catalog.has_hand_written_slice(&service) && self.may_point_outside(&service.0);
        let endpoints = catalog.all_endpoints(&service, Some(port), with_hand_written);
        PodPort { service, protocol, target, range: None, selector, endpoints }
    }

    pub(super) fn pod_range(&self, service: ServiceKey, range: Listener) -> PodPort {
        let (catalog, may_point_outside) = (&self.snapshot.catalog, self.may_point_outside(&service.0));
        let spec = catalog.spec(&service);
        let alias = spec.and_then(|spec| spec.external_name.as_ref()?.parse().ok()).filter(|_| may_point_outside);
        let mut endpoints = catalog.all_endpoints(&service, None, may_point_outside);
        endpoints.extend(alias.map(|address| SocketAddr::new(address, 0)));
        let selector = spec.and_then(|spec| spec.selector.clone()).unwrap_or_default();
        let (target, protocol) = (range.span().to_string(), range.protocol);
        PodPort { service, protocol, target, range: Some(range.span()), selector, endpoints }
    }

    fn may_point_outside(&self, namespace: &str) -> bool {
        let tenant = self.as_tenant(namespace).map(|name| (name, self.snapshot.namespace_labels.get(name)));
        let mut groups = self.snapshot.groups.values().filter(|group| group.spec.allow_external_backends);
        tenant.is_none() || groups.any(|group| may_use(group, GroupType::Ingress, tenant).is_ok())
    }

    /// A TCP or TLS route passes on what a client sends, so it must not lead to a port that believes identity headers.
    pub(super) fn check_plain_route(&self, source: &SourceRef, target: &Target) -> Result<(), Fault> {
        if self.exposed.ports.is_empty() || self.bypassing.contains(source) {
            return Ok(());
        }
        let ports = self.ports_behind(target, Protocol::Tcp);
        let exposed = ports.iter().filter_map(|port| self.exposed.find(port)).find(|exposed| exposed.is_http);
        let Some(ExposedPort { source: other, .. }) = exposed else { return Ok(()) };
        let advice = format!(
            "{other} serves the port behind {target} as HTTP, and this route would pass on forged identity headers; \
             serve it as HTTP too, or set {}: \"true\"",
            names::BYPASS_IDENTITY
        );
        Err(Fault::new(Reason::BypassesIdentity, advice))
    }
}

fn ports_of(spec: &ServiceSpec, protocol: Protocol) -> impl Iterator<Item = &ServicePort> {
    spec.ports.iter().flatten().filter(move |port| port.protocol.as_deref().unwrap_or("TCP") == protocol.name())
}

/// Those of all sources but Gateways.
fn uses_of(requests: &SourceRequests, snapshot: &Snapshot) -> Vec<BackendUse> {
    let use_by = |source: SourceRef, spec: &PortSpec, protocol, has_list: bool| {
        let is_plain = !spec.has(ListenerProtocol::is_http);
        let rule = spec.own_rule().filter(|rule| has_list || !is_plain || rule.has_checks());
        let names = rule.into_iter().flat_map(|rule| &rule.backends).filter_map(|backend| backend.name.clone());
        names
            .map(|name| BackendUse { is_plain, target: name.target, protocol, source: source.clone() })
            .collect::<Vec<_>>()
    };
    let claimed = requests.claims.iter().filter_map(|claim| {
        let config = claim.config.as_ref().ok()?;
        let has_list = Audience::or_nobody(&claim.audience).allow_list().is_some() || !config.source_ranges.is_empty();
        Some(use_by(claim.source.reference(), &config.spec, claim.route.listener.protocol, has_list))
    });
    // A last good route is in no claim.
    let stored = snapshot.hosts.values().flat_map(|host| &host.spec.routes).filter(|route| route.problem.is_some());
    let stored = stored.flat_map(|route| {
        let has_list = route.access.is_restricted();
        use_by(route.source.clone(), &route.spec, route.key.listener.protocol, has_list)
    });
    let of_ingresses = requests.ingresses.iter().flat_map(|ingress| {
        let is_restricted = |path: &&IngressPath| ingress.audience.allow_list().is_some() || !path.checks.is_empty();
        ingress.paths.iter().filter(move |path| !path.is_passed_through || is_restricted(path)).filter_map(|path| {
            let (target, source) = (path.target.clone().ok()?, ingress.source.reference());
            Some(BackendUse { is_plain: path.is_passed_through, target, protocol: Protocol::Tcp, source })
        })
    });
    claimed.flatten().chain(stored).chain(of_ingresses).collect()
}
