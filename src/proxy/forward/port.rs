//! One port of a host, ready to serve: its listeners, their rules, and the backends' shared state.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use hyper::http::request::Parts;
use tokio::sync::{Notify, Semaphore, watch};

use super::access_secrets::AccessSecrets;
use super::backend_tls::TlsClient;
use super::balancer::FollowedService;
use super::certificates::Certificates;
use super::client_certificates::{self, ClientAuthorities};
use super::conditions::{fulfils, wants_canary};
use super::dial::Dialer;
use super::guards::Guards;
use super::metrics::{Metrics, RouteMetrics};
use super::persistence;
use super::rules::{Lookup, Name, RuleIndex};
use super::slices::SliceWatches;
use crate::model::checks::AccessSecret;
use crate::model::filter::Filter;
use crate::model::port::{
    FirstMessage, HostMatching, ListenerProtocol, PortListener, PortSpec, RequestMatch, Rule, RuleSet, WeightedBackend,
    fit,
};
use crate::model::{Backend, BackendRef, Balancing, Route, SecretRef, first_label};

/// How many copies of requests one backend may have open. Further requests are not mirrored.
const MAX_COPIES: usize = 100;

pub struct Port {
    /// Sorted by key. There are several only for HTTP.
    pub routes: Vec<ActiveRoute>,
    pub listeners: Vec<ActiveListener>,
    pub guards: Arc<Guards>,
    /// For the port's connections, which its routes share.
    pub metrics: Arc<RouteMetrics>,
    /// The name that the host asks the tailnet for.
    pub hostname: String,
    pub has_allow_list: bool,
    pub client_authorities: Option<Arc<ClientAuthorities>>,
    /// The names whose rules check a client's certificate, each with its CAs. None stands for every name.
    pub certificate_checks: BTreeSet<(Option<String>, AccessSecret)>,
}

pub struct ActiveRoute {
    pub route: Route,
    pub metrics: Arc<RouteMetrics>,
    pub backends: BTreeMap<BackendRef, Arc<ActiveBackend>>,
}

/// A backend, with the state that its clients share.
pub struct ActiveBackend {
    pub settings: Arc<Backend>,
    pub dialer: Arc<Dialer>,
    pub copies: Arc<Semaphore>,
    /// Routes that differ in this must not share connections.
    usage: Usage,
}

#[derive(PartialEq)]
struct Usage {
    client_certificate: Option<SecretRef>,
    is_for_requests: bool,
}

/// The routes' listeners that have one hostname.
pub struct ActiveListener {
    pub protocol: ListenerProtocol,
    pub matching: HostMatching,
    pub hostname: Option<String>,
    pub closed: bool,
    pub secrets: Vec<SecretRef>,
    /// In their order of precedence.
    entries: Vec<Position>,
    /// Finds an entry for a request.
    index: RuleIndex,
}

/// Where a match stands in its port.
#[derive(Clone, Copy)]
pub struct Position {
    route: usize,
    listener: usize,
    set: usize,
    rule: usize,
    /// None for a rule that takes whole connections.
    by: Option<usize>,
}

/// What takes a request or a connection.
#[derive(Clone, Copy)]
pub struct Matched<'a> {
    pub position: Position,
    pub active: &'a ActiveRoute,
    pub listener: &'a PortListener,
    pub set: &'a RuleSet,
    pub rule: &'a Rule,
    pub by: Option<&'a RequestMatch>,
}

/// What a host's ports are made with.
pub struct PortParts<'a> {
    pub metrics: &'a Arc<Metrics>,
    /// The TailnetHost's name.
    pub host: &'a str,
    pub guards: Arc<Guards>,
    pub dial_failed: &'a Arc<Notify>,
    pub slices: Option<&'a SliceWatches>,
    pub certificates: &'a watch::Sender<Certificates>,
    pub secrets: &'a watch::Sender<AccessSecrets>,
}

impl Port {
    /// A backend that has not changed since `old` keeps its state, such as its pooled connections.
    pub fn new(routes: &[Route], old: Option<&Self>, parts: &PortParts) -> Option<Self> {
        let first = routes.first()?;
        let metrics_for = |backend: &str| parts.metrics.route(parts.host, first.key.listener, backend);
        let mut known = HashMap::<String, Vec<Arc<ActiveBackend>>>::new();
        for (name, backend) in old.into_iter().flat_map(Self::backends) {
            known.entry(name).or_default().push(Arc::clone(backend));
        }
        let mut activate = |spec: &PortSpec, (name, settings): (&BackendRef, &Arc<Backend>)| {
            let (client_certificate, is_for_requests) =
                (spec.client_certificate.clone(), spec.has(ListenerProtocol::is_http));
            let (usage, same_name) =
                (Usage { client_certificate, is_for_requests }, known.entry(name.to_string()).or_default());
            let kept = same_name.iter().find(|active| active.settings == *settings && active.usage == usage).cloned();
            let active = kept.unwrap_or_else(|| {
                let active = Arc::new(ActiveBackend::new(name, settings, usage, metrics_for(&name.to_string()), parts));
                same_name.push(Arc::clone(&active));
                active
            });
            (name.clone(), active)
        };
        let active = routes.iter().map(|route| ActiveRoute {
            route: route.clone(),
            metrics: metrics_for(&route.spec.backend_name()),
            backends: route.backends.iter().map(|backend| activate(&route.spec, backend)).collect(),
        });
        let active: Vec<_> = active.collect();
        let backend = first.spec.backend_name();
        let has_one_backend = active.iter().all(|other| other.metrics.labels.backend == backend);
        let mut audiences = routes.iter().flat_map(Route::audiences);
        let mut filters = routes.iter().flat_map(|route| route.spec.rules()).flat_map(|rule| &rule.filters);
        let has_ranges = filters.any(|filter| matches!(filter, Filter::SourceRanges(_)));
        Some(Self {
            certificate_checks: routes.iter().filter_map(certificate_check).collect(),
            listeners: listeners_of(&active),
            routes: active,
            guards: Arc::clone(&parts.guards),
            metrics: metrics_for(if has_one_backend { &backend } else { "several" }),
            hostname: first_label(parts.host).to_owned(),
            client_authorities: first
                .spec
                .client_authorities
                .as_deref()
                .map(|pem| Arc::new(ClientAuthorities::new(pem))),
            has_allow_list: has_ranges || audiences.any(|audience| audience.allow_list().is_some()),
        })
    }

    /// All routes of a port are from one tenant, or from none. Any of them can stand for that.
    pub fn first_route(&self) -> Option<&Route> {
        self.routes.first().map(|active| &active.route)
    }

    /// If this changes, the port's connections end.
    pub fn first_message(&self) -> FirstMessage {
        self.listeners.first().map_or(FirstMessage::Anything, |listener| listener.protocol.first_message())
    }

    /// The CAs of which every client needs a certificate.
    pub fn demanded_authorities(&self) -> Option<&Arc<ClientAuthorities>> {
        self.client_authorities.as_ref().filter(|_| self.first_route().is_none_or(|route| !route.spec.any_client))
    }

    pub fn has_http(&self) -> bool {
        self.listeners.iter().any(|listener| listener.protocol.is_http())
    }

    /// Each backend once, with its name.
    pub fn backends(&self) -> Vec<(String, &Arc<ActiveBackend>)> {
        let mut all: Vec<_> = self.routes.iter().flat_map(|active| &active.backends).collect();
        all.sort_by_key(|(name, backend)| (*name, Arc::as_ptr(backend)));
        all.dedup_by_key(|(_, backend)| Arc::as_ptr(backend));
        all.into_iter().map(|(name, backend)| (name.to_string(), backend)).collect()
    }

    /// The listener whose hostname fits best. No other listener gets the client.
    pub fn listener(&self, name: &str) -> Option<&ActiveListener> {
        best_fit(self.listeners.iter(), |listener| fit(listener.hostname.as_slice(), name))
    }

    /// The rule for a request, or without `head` for a connection. The error is never `Lookup::Found`.
    pub fn find(&self, listener: &ActiveListener, name: Name, head: Option<&Parts>) -> Result<Matched<'_>, Lookup> {
        let entry = |index: usize| self.at(*listener.entries.get(index)?);
        let Some(head) = head else {
            let entries = (0..listener.entries.len()).filter_map(entry);
            return best_fit(entries, |entry| fit(&entry.set.hostnames, name.full)).ok_or(Lookup::NotFound);
        };
        let takes =
            |index, path: &[u8]| entry(index).and_then(|entry| entry.by).is_some_and(|by| fulfils(by, head, path));
        match listener.index.find(name, head.uri.path(), &takes) {
            Lookup::Found(index) => entry(index).ok_or(Lookup::NotFound),
            other => Err(other),
        }
    }

    /// The match with the shortest path of each rule set.
    pub fn first_matches(&self) -> Vec<Matched<'_>> {
        let mut all: Vec<_> = self.listeners.iter().flat_map(|it| &it.entries).filter_map(|at| self.at(*at)).collect();
        let set_of = |Matched { position, .. }: &Matched| (position.route, position.listener, position.set);
        all.sort_by_cached_key(|one| (set_of(one), one.by.map(|by| by.path.example().len())));
        all.dedup_by_key(|one| set_of(one));
        all
    }

    pub fn at(&self, position: Position) -> Option<Matched<'_>> {
        matched_at(&self.routes, position)
    }
}

impl<'a> Matched<'a> {
    /// The position of one of the rule's backends: that of the request's session, the one that it asks for, or else by weight.
    pub fn choose_backend(&self, head: Option<&Parts>) -> Option<usize> {
        let session = self
            .rule
            .session
            .as_ref()
            .zip(head)
            .and_then(|(settings, head)| persistence::read(settings, &head.headers));
        let has_session = |backend: &WeightedBackend, id| {
            self.activated(backend).is_some_and(|active| active.dialer.balancer.has(|one| one.id == Some(id)))
        };
        let pinned = session.and_then(|id| self.rule.backends.iter().position(|backend| has_session(backend, id)));
        let asked = || wants_canary(self.rule.canary.as_ref()?, &head?.headers).map(usize::from);
        if let Some(position) = pinned.or_else(asked) {
            return Some(position);
        }
        let total: u64 = self.rule.backends.iter().map(|backend| u64::from(backend.weight)).sum();
        let (point, mut sum) = (fastrand::u64(..total.max(1)), 0);
        self.rule.backends.iter().position(|backend| {
            sum += u64::from(backend.weight);
            point < sum
        })
    }

    /// None if its reference is invalid.
    pub fn activated(&self, backend: &WeightedBackend) -> Option<&'a Arc<ActiveBackend>> {
        self.active.backends.get(backend.name.as_ref()?)
    }
}

impl ActiveBackend {
    fn new(
        name: &BackendRef,
        settings: &Arc<Backend>,
        usage: Usage,
        metrics: Arc<RouteMetrics>,
        parts: &PortParts,
    ) -> Self {
        let is_followed = |balancing: &&Balancing| balancing.is_for_connections() || usage.is_for_requests;
        let service = settings.balancing.as_ref().filter(is_followed).zip(parts.slices).map(|(balancing, slices)| {
            FollowedService::new(&name.target.service, balancing, slices.of(&name.target.namespace))
        });
        let own =
            usage.client_certificate.as_ref().map(|secret| client_certificates::of_host(parts.certificates, secret));
        let tls = TlsClient::for_backend(settings, parts.secrets)
            .map(|tls| tls.map(|tls| tls.presenting(own)))
            .map_err(io::Error::other);
        let dialer = Arc::new(Dialer::new(settings, service, tls, metrics, Arc::clone(parts.dial_failed)));
        Self { settings: Arc::clone(settings), dialer, copies: Arc::new(Semaphore::new(MAX_COPIES)), usage }
    }
}

fn certificate_check(route: &Route) -> Option<(Option<String>, AccessSecret)> {
    let mut checks =
        route.spec.own_rule()?.filters.iter().filter(|filter| matches!(filter, Filter::ClientCertificate(_)));
    Some((route.key.matches.as_ref()?.host.clone(), checks.next()?.secret()?.clone()))
}

/// Of equals, the first wins.
fn best_fit<T>(all: impl Iterator<Item = T>, fit_of: impl Fn(&T) -> Option<usize>) -> Option<T> {
    all.filter_map(|one| Some((Reverse(fit_of(&one)?), one))).min_by_key(|(fit, _)| *fit).map(|(_, one)| one)
}

fn matched_at(routes: &[ActiveRoute], position: Position) -> Option<Matched<'_>> {
    let active = routes.get(position.route)?;
    let listener = active.route.spec.listeners.get(position.listener)?;
    let set = listener.routes.get(position.set)?;
    let rule = set.rules.get(position.rule)?;
    Some(Matched { position, active, listener, set, rule, by: position.by.and_then(|by| rule.matches.get(by)) })
}

fn listeners_of(routes: &[ActiveRoute]) -> Vec<ActiveListener> {
    let mut by_hostname = BTreeMap::new();
    for (route, active) in routes.iter().enumerate() {
        for (listener, stored) in active.route.spec.listeners.iter().enumerate() {
            let PortListener { protocol, matching, hostname, secrets, closed, routes: sets } = stored;
            let merged = by_hostname.entry(hostname).or_insert_with(|| ActiveListener {
                protocol: *protocol,
                matching: *matching,
                hostname: hostname.clone(),
                closed: *closed,
                secrets: Vec::new(),
                entries: Vec::new(),
                index: RuleIndex::new(*matching),
            });
            merged.secrets.extend(secrets.iter().cloned());
            for (set, RuleSet { rules, .. }) in sets.iter().enumerate() {
                for (rule, Rule { matches, .. }) in rules.iter().enumerate() {
                    let all = (0..matches.len()).map(Some).chain(matches.is_empty().then_some(None));
                    merged.entries.extend(all.map(|by| Position { route, listener, set, rule, by }));
                }
            }
        }
    }
    let finish = |mut listener: ActiveListener| {
        if routes.len() > 1 {
            listener.secrets.sort();
            listener.secrets.dedup();
        }
        // The sort is stable, so age and position break ties.
        listener
            .entries
            .sort_by_key(|at| Reverse(matched_at(routes, *at).and_then(|it| it.by).map(RequestMatch::conditions)));
        for (index, position) in listener.entries.iter().enumerate() {
            if let Some(Matched { set, by: Some(by), .. }) = matched_at(routes, *position) {
                listener.index.add(index, &set.hostnames, &by.path);
            }
        }
        listener
    };
    by_hostname.into_values().map(finish).collect()
}
