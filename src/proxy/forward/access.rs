//! Decides what a client gets, for a request or a whole connection, and checks that again for as long as it lasts.

use std::sync::Arc;
use std::time::Duration;

use hyper::http::request::Parts;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::access_log::Trail;
use super::callers::WhoIs;
use super::client_certificates::PresentedCertificate;
use super::guards::Asked;
use super::headers::CallerHeaders;
use super::host_traffic::HostTraffic;
use super::new_path::change_path;
use super::port::{ActiveListener, Matched, Port, Position};
use super::routes::PortWatch;
use super::rules::{Lookup, Name};
use crate::model::filter::Filter;
use crate::model::guard::Forwarding;
use crate::model::port::{FirstMessage, HostMatching, ListenerProtocol, Rule, RuleSet, WeightedBackend, fit};
use crate::model::{BackendRef, Caller, Route};
use crate::proxy::engine::NewConnection;

/// How often an open connection is checked. With the times in `callers`, this cuts off a caller within 10 s.
pub const RECHECK: Duration = Duration::from_secs(3);

/// One connection from the tailnet or from Funnel.
pub struct ClientConnection {
    pub new: NewConnection,
    pub host: Arc<HostTraffic>,
    pub port: PortWatch,
    pub who_is: Arc<dyn WhoIs>,
    pub certificate: PresentedCertificate,
    /// Set if connections are logged.
    pub trail: Option<Arc<Trail>>,
    /// Set if the client is a pod.
    pod: Option<Arc<CallerHeaders>>,
    /// Those that are running, and the last that has ended.
    admissions: Mutex<Vec<Arc<Admission>>>,
}

/// A request or a connection that a rule has admitted. It counts as running while it is held.
pub struct Admission {
    /// As it was then.
    port: Arc<Port>,
    position: Position,
    backend: Option<usize>,
    name: String,
    /// Before any filter has changed it. None for a connection.
    pub head: Option<Parts>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denial {
    NoRoute,
    /// A backend could read the path as one that belongs to another rule, or to none.
    AmbiguousPath,
    NotAllowed,
}

impl Admission {
    /// The rule, and the backend that was chosen.
    pub fn matched(&self) -> Option<(Matched<'_>, Option<&WeightedBackend>)> {
        let matched = self.port.at(self.position)?;
        Some((matched, self.backend.and_then(|index| matched.rule.backends.get(index))))
    }
}

impl ClientConnection {
    pub fn new(new: NewConnection, host: Arc<HostTraffic>, port: PortWatch, who_is: Arc<dyn WhoIs>) -> Self {
        Self {
            new,
            host,
            port,
            who_is,
            certificate: <_>::default(),
            trail: Trail::if_logged(),
            pod: None,
            admissions: Mutex::default(),
        }
    }

    pub fn of_pod(self, namespace: String) -> Self {
        let caller = Caller { namespace: Some(namespace), ..Caller::default() };
        Self { pod: Some(Arc::new(CallerHeaders::new(caller))), ..self }
    }

    pub fn current_port(&self) -> Arc<Port> {
        Arc::clone(&self.port.borrow())
    }

    pub async fn identify(&self) -> Option<Arc<CallerHeaders>> {
        if self.pod.is_some() { self.pod.clone() } else { self.host.callers.identify(&*self.who_is, &self.new).await }
    }

    /// Only if the port's decisions depend on it.
    pub async fn identify_for(&self, port: &Port) -> Option<Arc<CallerHeaders>> {
        if port.has_allow_list || port.has_http() && !port.guards.is_empty() { self.identify().await } else { None }
    }

    /// Whether any route of the port could admit the client. HTTP routes wait for the request, so that they can say 403.
    pub fn may_connect(&self, port: &Port, caller: Option<&Caller>) -> bool {
        port.routes.iter().any(|active| {
            let Route { access, spec, .. } = &active.route;
            if self.pod.is_some() && !spec.in_cluster {
                false
            } else if spec.has(ListenerProtocol::is_http) && !self.new.funnel {
                access.is_in_range(self.new.client.ip())
            } else {
                access.allows(self.new.origin(), caller) && !active.route.closes(self.new.dialed.port())
            }
        })
    }

    /// Finds the rule and its backend, and checks that they admit the client. `name` is in lower case. `on_match` gets
    /// the rule, even if it refuses.
    pub fn admit(
        &self,
        port: &Arc<Port>,
        name: &str,
        head: Option<&Parts>,
        caller: Option<&Caller>,
        on_match: impl FnOnce(Matched),
    ) -> Result<Arc<Admission>, Denial> {
        if !self.certificate.satisfies(port.demanded_authorities()) {
            return Err(Denial::NotAllowed);
        }
        let matched = self.find(port, name, head, caller)?;
        on_match(matched);
        let backend = matched.choose_backend(head);
        let (port, name, head) = (Arc::clone(port), name.to_owned(), head.cloned());
        let admission = Arc::new(Admission { position: matched.position, port, backend, name, head });
        if !self.is_allowed(matched, caller) || self.is_kept_out(&admission.port, &admission, caller)? {
            return Err(Denial::NotAllowed);
        }
        let mut admissions = self.admissions.lock();
        admissions.retain(is_running);
        admissions.push(Arc::clone(&admission));
        Ok(admission)
    }

    /// Whether the allow lists let the caller use a rule. Passwords and client certificates do not count.
    pub fn would_admit(&self, position: Position, name: &str, head: Option<&Parts>, caller: &Caller) -> bool {
        let port = self.current_port();
        let Some(matched) = port.at(position).filter(|matched| self.is_allowed(*matched, Some(caller))) else {
            return false;
        };
        port.guards.is_empty() || {
            let (backend, name, head) = (matched.choose_backend(None), name.to_owned(), head.cloned());
            let admission = Admission { port: Arc::clone(&port), position, backend, name, head };
            self.is_kept_out(&port, &admission, Some(caller)) == Ok(false)
        }
    }

    fn find<'p>(
        &self,
        port: &'p Port,
        name: &str,
        head: Option<&Parts>,
        caller: Option<&Caller>,
    ) -> Result<Matched<'p>, Denial> {
        let name = self.name_on(port, name);
        if self.new.funnel && name.short.is_none() {
            return Err(Denial::NotAllowed);
        }
        let is_open = |listener: &&ActiveListener| !listener.closed && listener.protocol.is_http() == head.is_some();
        let listener = port.listener(name.full).filter(is_open).ok_or(Denial::NoRoute)?;
        let for_rules = Name { short: name.short.filter(|_| listener.matching == HostMatching::Ingress), ..name };
        let is_for_refused_rule = |head| {
            let asked = Asked { client: self.new.origin(), caller, name, head };
            port.guards.deny_unmatched(asked, self.new.dialed.port(), listener.hostname.as_ref())
        };
        match port.find(listener, for_rules, head) {
            Ok(matched) => Ok(matched),
            Err(Lookup::Ambiguous) => Err(Denial::AmbiguousPath),
            Err(_) if head.is_some_and(is_for_refused_rule) => Err(Denial::NotAllowed),
            Err(_) => Err(Denial::NoRoute),
        }
    }

    fn name_on<'a>(&self, port: &'a Port, full: &'a str) -> Name<'a> {
        let is_implied = || !self.new.funnel && self.host.certificates.borrow().names.is_implied(full);
        Name { full, short: (*self.host.dns_name.borrow() == full || is_implied()).then_some(&port.hostname) }
    }

    fn is_allowed(&self, matched: Matched, caller: Option<&Caller>) -> bool {
        let is_in_range = |filter: &Filter| match filter {
            // Without the caller, its device's other address could be a denied one.
            Filter::SourceRanges(ranges) => {
                (caller.is_some() || self.new.funnel) && ranges.admit(self.new.client.ip(), caller)
            }
            _ => true,
        };
        self.is_in_audience(&matched.active.route, matched.set, caller)
            && !matched.rule.admits_nobody()
            && matched.rule.filters.iter().all(is_in_range)
    }

    fn is_in_audience(&self, route: &Route, set: &RuleSet, caller: Option<&Caller>) -> bool {
        let client = self.new.origin();
        (self.pod.is_none() || route.spec.in_cluster)
            && route.access.allows(client, caller)
            && set.audience.as_ref().is_none_or(|own| own.admits(client, caller))
    }

    /// Whether a guard of `port` keeps the client from a request's backend, or from one of its mirrors.
    fn is_kept_out(&self, port: &Port, admission: &Admission, caller: Option<&Caller>) -> Result<bool, Denial> {
        let (matched, chosen) = admission.matched().ok_or(Denial::NoRoute)?;
        let Some((head, by)) = admission.head.as_ref().zip(matched.by).filter(|_| !port.guards.is_empty()) else {
            return Ok(false);
        };
        let (name, route, rewrite) =
            (self.name_on(port, &admission.name), &matched.active.route, matched.rule.rewrite_for(chosen));
        let hostnames = &matched.set.hostnames;
        let rule = Forwarding {
            source: route.source_of(matched.set),
            port: route.key.listener.port,
            listener: matched.listener.hostname.as_ref(),
            precision: fit(hostnames, name.full).max(name.short.and_then(|short| fit(hostnames, short))).unwrap_or(0),
            by,
            filters: &matched.rule.filters,
            rewrite,
            backend: None,
        };
        let asked = Asked { client: self.new.origin(), caller, name, head };
        let denies = |backend: Option<&BackendRef>, rewrite| {
            let backend = backend.map(|name| (&name.target, route.backends.get(name).and_then(|one| one.port)));
            let sent = change_path(rewrite, &by.path, head.uri.path()).ok_or(Denial::AmbiguousPath)?;
            Ok(port.guards.deny(asked, &Forwarding { rewrite, backend, ..rule }, &sent))
        };
        let mut is_denied = denies(chosen.and_then(|backend| backend.name.as_ref()), rewrite)?;
        if matched.set.source.is_none() && admission.backend > Some(0) {
            // An Ingress's canary is another version of its main backend.
            is_denied |= denies(matched.rule.backends.first().and_then(|main| main.name.as_ref()), rewrite)?;
        }
        for mirror in matched.rule.filters_for(chosen).filter_map(Filter::mirror) {
            // A mirror may come before the rewrite, or after it.
            is_denied |= denies(Some(mirror), None)? || denies(Some(mirror), rewrite)?;
        }
        Ok(is_denied)
    }

    /// Resolves when the port is gone, serves something else, or no longer admits the client.
    pub async fn lost_access(&self, first_message: FirstMessage) {
        let mut changes = self.port.clone();
        loop {
            let port = Arc::clone(&changes.borrow_and_update());
            let identity = Box::pin(self.identify_for(&port)).await;
            if port.first_message() != first_message
                || !self.keeps_access(&port, identity.as_ref().map(|it| &it.caller))
            {
                return;
            }
            // A later admission can be from a port that was replaced meanwhile.
            let can_change = port.has_allow_list || first_message != FirstMessage::Anything;
            drop((port, identity));
            tokio::select! {
                update = changes.changed() => if update.is_err() { return },
                () = sleep(RECHECK), if can_change => {}
            }
        }
    }

    fn keeps_access(&self, port: &Port, caller: Option<&Caller>) -> bool {
        let all: Vec<_> = self.admissions.lock().iter().map(|one| (is_running(one), Arc::clone(one))).collect();
        self.certificate.satisfies(port.demanded_authorities())
            && self.may_connect(port, caller)
            && all.iter().all(|(runs, one)| self.still_admits(port, one, *runs, caller))
    }

    /// An edit leaves what is running on its backend. That ends when the client could not get there again.
    fn still_admits(&self, port: &Port, admission: &Admission, is_running: bool, caller: Option<&Caller>) -> bool {
        let Some((old, chosen)) = admission.matched() else { return false };
        let routes = port.routes.iter().map(|active| &active.route).filter(|it| it.key == old.active.route.key);
        let mut sets = routes.flat_map(|route| {
            let listeners = route
                .spec
                .listeners
                .iter()
                .filter(|one| (one.protocol, &one.hostname) == (old.listener.protocol, &old.listener.hostname));
            listeners.flat_map(|listener| &listener.routes).map(move |set| (route, set))
        });
        let own = sets.find(|(_, set)| set.source == old.set.source);
        if own.is_some_and(|(route, set)| !self.is_in_audience(route, set, caller)) {
            return false;
        }
        if !is_running {
            return true;
        }
        let backend = chosen.and_then(|backend| backend.name.as_ref());
        let leads_there = |set: &RuleSet| backend.is_none_or(|backend| set.backends().any(|one| one == backend));
        // A route loses another namespace's Service together with its ReferenceGrant.
        let is_granted = backend
            .zip(old.set.source.as_ref())
            .is_some_and(|(backend, source)| source.namespace.as_ref() != Some(&backend.target.namespace));
        let has_route = own.is_some_and(|(_, set)| !is_granted || leads_there(set));
        // Only the ranges can be checked again.
        let has_passed_checks_of = |rule: &Rule| {
            let mut checks = rule.filters.iter().filter(|filter| filter.is_check());
            checks.all(|check| matches!(check, Filter::SourceRanges(_)) || old.rule.filters.contains(check))
        };
        let has_way = match self.find(port, &admission.name, admission.head.as_ref(), caller) {
            Ok(new) if !self.is_allowed(new, caller) || !has_passed_checks_of(new.rule) => false,
            Ok(new) => {
                has_route || new.listener.protocol == old.listener.protocol && leads_there(new.set) && !is_granted
            }
            Err(denial) => has_route && denial != Denial::NotAllowed,
        };
        has_way && self.is_kept_out(port, admission, caller) == Ok(false)
    }
}

fn is_running(admission: &Arc<Admission>) -> bool {
    Arc::strong_count(admission) > 1
}
