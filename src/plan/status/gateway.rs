//! The statuses of Gateway API's objects. Each function takes the status that an object has, and returns the next.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{route, service};
use crate::crd::conditions::{self, Condition};
use crate::crd::gateway_api::{GROUP, GatewayClass};
use crate::crd::{ProxyReport, TailnetHost, names};
use crate::model::{Audience, Fault, Listener, Problem, Reason, Route, RouteKey, SecretRef};
use crate::plan::routes::gateway::{Attachment, ListenerOutcome, ParentOutcome, PolicyOutcome, RouteOutcome, port_key};
use crate::source::gateway::no_parameters;

const ACCEPTED: &str = "Accepted";
const PROGRAMMED: &str = "Programmed";
const RESOLVED_REFS: &str = "ResolvedRefs";
const CONFLICTED: &str = "Conflicted";
const INSECURE: &str = "InsecureFrontendValidationMode";
/// Only on a route that the internet can use.
const PUBLIC: &str = "tailport.dev/Public";
/// The most entries that a policy's status can have.
const MAX_ANCESTORS: usize = 16;

/// Sorted, as Gateway API demands. The conformance suite runs the tests of exactly these.
const FEATURES: [&str; 49] = [
    "BackendTLSPolicy",
    "BackendTLSPolicySANValidation",
    "GRPCRoute",
    "GRPCRouteNamedRouteRule",
    "GRPCRouteRequestHeaderModifier",
    "Gateway",
    "GatewayAddressEmpty",
    "GatewayBackendClientCertificate",
    "GatewayFrontendClientCertificateValidation",
    "GatewayFrontendClientCertificateValidationInsecureFallback",
    "GatewayHTTPListenerIsolation",
    "GatewayHTTPSListenerDetectMisdirectedRequests",
    "GatewayInfrastructure",
    "GatewayPort8080",
    "GatewayRouteHostnameIntersectionPrecedence",
    "HTTPRoute",
    "HTTPRoute303RedirectStatusCode",
    "HTTPRoute307RedirectStatusCode",
    "HTTPRoute308RedirectStatusCode",
    "HTTPRouteBackendProtocolH2C",
    "HTTPRouteBackendProtocolWebSocket",
    "HTTPRouteBackendRequestHeaderModification",
    "HTTPRouteBackendTimeout",
    "HTTPRouteBackendURLRewrite",
    "HTTPRouteCORS",
    "HTTPRouteDestinationPortMatching",
    "HTTPRouteHostRewrite",
    "HTTPRouteMethodMatching",
    "HTTPRouteNamedRouteRule",
    "HTTPRouteParentRefPort",
    "HTTPRoutePathRedirect",
    "HTTPRoutePathRewrite",
    "HTTPRoutePortRedirect",
    "HTTPRouteQueryParamMatching",
    "HTTPRouteRequestMirror",
    "HTTPRouteRequestMultipleMirrors",
    "HTTPRouteRequestPercentageMirror",
    "HTTPRouteRequestTimeout",
    "HTTPRouteResponseHeaderModification",
    "HTTPRouteRetryCodes",
    "HTTPRouteRetryConnectionError",
    "HTTPRouteSchemeRedirect",
    "ListenerSet",
    "ReferenceGrant",
    "TCPRoute",
    "TLSRoute",
    "TLSRouteModeMixed",
    "TLSRouteModeTerminate",
    "UDPRoute",
];

/// A Gateway's open ports, and its own problems.
#[derive(Clone, Copy, Default)]
pub struct Serving<'a> {
    pub routes: &'a [(&'a TailnetHost, &'a RouteKey)],
    pub problems: &'a [&'a Problem],
}

/// Writes the conditions of one generation of an object.
#[derive(Clone, Copy)]
struct Writer {
    generation: Option<i64>,
    now: Timestamp,
}

impl Writer {
    /// `holder` is the part of the old status that has `conditions`. None removes a condition.
    fn conditions<const N: usize>(self, holder: &Value, wanted: [(&str, Option<Condition>); N]) -> Value {
        let mut all: Vec<_> = serde_json::from_value(holder["conditions"].clone()).unwrap_or_default();
        for (kind, condition) in wanted {
            match condition {
                Some(condition) => conditions::set(&mut all, kind, &condition, self.generation, self.now),
                None => all.retain(|old| old.type_ != kind),
            }
        }
        json!(all)
    }
}

fn accepted(fault: Option<&Fault>, message: &str) -> (&'static str, Option<Condition>) {
    (ACCEPTED, Some(fault.map_or_else(|| Condition::yes(Reason::Accepted, message), Condition::from)))
}

fn resolved_refs(fault: Option<&Fault>) -> (&'static str, Option<Condition>) {
    let valid = || Condition::yes(Reason::ResolvedRefs, "all references are valid");
    let mut condition = fault.map_or_else(valid, Condition::from);
    if matches!(condition.reason, Reason::ServiceNotFound | Reason::PortNotFound) {
        condition.reason = Reason::BackendNotFound;
    }
    (RESOLVED_REFS, Some(condition))
}

pub fn of_class(class: &GatewayClass, now: Timestamp) -> Value {
    let refusal = class.spec.parameters_ref.as_ref().map(|_| no_parameters());
    let state = accepted(refusal.as_ref(), "tailport serves this class");
    json!({
        "conditions": Writer { generation: class.metadata.generation, now }.conditions(&class.status, [state]),
        "supportedFeatures": FEATURES.iter().map(|name| json!({"name": name})).collect::<Value>(),
    })
}

pub fn of_gateway(old: &Value, outcome: &ParentOutcome, serving: Serving, now: Timestamp) -> Value {
    let mut status = of_listener_set(old, outcome, serving, now);
    let (ready, places) = service::status(serving.routes, serving.problems);
    let writer = Writer { generation: outcome.generation, now };
    let insecure = outcome
        .tls
        .is_insecure
        .then(|| Condition::yes(Reason::ConfigurationChanged, "clients need no valid certificate on some ports"));
    let of_backend =
        outcome.tls.client_certificate.as_ref().and_then(|secret| serving.problem_of_client_certificate(secret));
    let of_listeners = || {
        outcome.listeners.iter().find_map(|one| {
            let fault = ListenerState::of(one, outcome, serving).unresolved()?.clone();
            Some(Fault::new(Reason::ListenersNotResolved, format!("listener {}: {}", one.name, fault.message)))
        })
    };
    let references = resolved_refs(of_backend.or_else(of_listeners).as_ref());
    status["conditions"] =
        writer.conditions(&status, [(names::SERVICE_CONDITION, Some(ready)), references, (INSECURE, insecure)]);
    let ips = places.iter().filter_map(|place| Some(json!({"type": "IPAddress", "value": place.ip.as_ref()?})));
    let names = places.iter().filter_map(|place| Some(json!({"type": "Hostname", "value": place.hostname.as_ref()?})));
    status["addresses"] = ips.chain(names).collect();
    status["attachedListenerSets"] = outcome.listener_sets.into();
    status
}

/// This is also the part of a Gateway's status that a ListenerSet has too.
pub fn of_listener_set(old: &Value, outcome: &ParentOutcome, serving: Serving, now: Timestamp) -> Value {
    let writer = Writer { generation: outcome.generation, now };
    let listeners: Vec<_> = outcome.listeners.iter().map(|one| ListenerState::of(one, outcome, serving)).collect();
    let invalid: Vec<_> = listeners.iter().filter_map(|state| Some((state.outcome, state.fault()?))).collect();
    let accepted = match (&outcome.refusal, invalid.first()) {
        (Some(refusal), _) => refusal.into(),
        (None, Some((listener, fault))) => Condition {
            is_true: invalid.len() < listeners.len(),
            ..Condition::no(Reason::ListenersNotValid, format!("listener {}: {}", listener.name, fault.message))
        },
        (None, None) => Condition::yes(Reason::Accepted, "all listeners are valid"),
    };
    let programmed = listeners.iter().map(|state| &state.programmed).max_by_key(|programmed| programmed.is_true);
    let programmed = programmed.filter(|_| accepted.is_true).cloned().unwrap_or_else(|| {
        // Only a ListenerSet repeats the reason.
        let is_gateway = outcome.listener_sets.is_some();
        Condition::no(if is_gateway { Reason::Invalid } else { accepted.reason }, &accepted.message)
    });
    let entries = listeners.iter().map(|state| {
        let before = items(&old["listeners"]).find(|entry| entry["name"] == *state.outcome.name);
        state.entry(before.unwrap_or(&Value::Null), writer)
    });
    json!({
        "listeners": entries.collect::<Value>(),
        "conditions": writer.conditions(old, [(ACCEPTED, Some(accepted)), (PROGRAMMED, Some(programmed))]),
    })
}

struct ListenerState<'a> {
    outcome: &'a ListenerOutcome,
    refusal: Option<Fault>,
    bad_secret: Option<Fault>,
    programmed: Condition,
}

impl<'a> ListenerState<'a> {
    fn of(outcome: &'a ListenerOutcome, parent: &ParentOutcome, serving: Serving) -> Self {
        let host = serving.host_of(outcome.port);
        let port_refusal =
            serving.refusal_of(outcome.port).map(|fault| Fault::new(Reason::PortUnavailable, &fault.message));
        let refusal = outcome.refusal.clone().or(outcome.unknown_protection.clone()).or(port_refusal);
        let secrets = host.iter().flat_map(|host| &host.spec.certificates);
        let secrets: Vec<_> =
            secrets.filter(|entry| !entry.of_group && outcome.secrets.contains(&entry.secret())).collect();
        let bad_secret = secrets.iter().find_map(|entry| entry.problem.as_ref());
        let bad_secret = bad_secret.map(|problem| Fault::new(Reason::InvalidCertificateRef, problem));

        let has_certificate = |report: &ProxyReport| {
            report.has_certificate_for(outcome.port.port)
                && (outcome.secrets.is_empty() || secrets.iter().any(|entry| entry.digest.is_some()))
        };
        let not_yet = || {
            let state =
                host.and_then(|host| route::condition(host, &RouteKey { listener: outcome.port, matches: None }));
            let cause = state.filter(|state| !state.is_true).map(|state| state.message);
            Condition::no(Reason::Pending, cause.unwrap_or_else(|| "the host is being set up".to_owned()))
        };
        let programmed = match (refusal.as_ref(), host.and_then(route::report_if_running)) {
            (Some(conflict), _) if is_conflict(conflict) => conflict.into(),
            (refusal, _) if let Some(fault) = refusal.or(outcome.fault()).or(parent.refusal.as_ref()) => {
                Condition::no(Reason::Invalid, &fault.message)
            }
            (_, Some(report)) if !outcome.terminates_tls || has_certificate(report) => Condition::yes(
                Reason::Programmed,
                format!("listening at {}", report.dns_name.as_deref().unwrap_or_default()),
            ),
            _ => bad_secret.as_ref().map_or_else(not_yet, |fault| Condition::no(Reason::Invalid, &fault.message)),
        };
        Self { outcome, refusal, bad_secret, programmed }
    }

    fn fault(&self) -> Option<&Fault> {
        self.refusal.as_ref().or(self.outcome.fault())
    }

    fn unresolved(&self) -> Option<&Fault> {
        let ListenerOutcome { bad_certificate, bad_authority, bad_kinds, .. } = self.outcome;
        [bad_certificate, &self.bad_secret, bad_authority, bad_kinds].into_iter().flatten().next()
    }

    fn entry(&self, old: &Value, writer: Writer) -> Value {
        let ListenerOutcome { name, kinds, attached_routes, .. } = self.outcome;
        let conflicted = match self.refusal.as_ref().filter(|fault| is_conflict(fault)) {
            Some(fault) => Condition::yes(fault.reason, &fault.message),
            None => Condition::no(Reason::NoConflicts, "no other listener has this port and hostname"),
        };
        let conditions = [
            accepted(self.refusal.as_ref(), "the listener is valid"),
            (PROGRAMMED, Some(self.programmed.clone())),
            resolved_refs(self.unresolved()),
            (CONFLICTED, Some(conflicted)),
        ];
        json!({
            "name": name,
            "attachedRoutes": attached_routes,
            "supportedKinds": kinds.iter().map(|kind| json!({"group": GROUP, "kind": kind.name()})).collect::<Value>(),
            "conditions": writer.conditions(old, conditions),
        })
    }
}

fn is_conflict(fault: &Fault) -> bool {
    matches!(fault.reason, Reason::ProtocolConflict | Reason::HostnameConflict)
}

impl<'a> Serving<'a> {
    fn host_of(self, port: Listener) -> Option<&'a TailnetHost> {
        let (host, key) = self.routes.iter().find(|(_, key)| key.listener == port)?;
        host.route(key).map(|_| *host)
    }

    fn problem_of_client_certificate(self, secret: &Result<SecretRef, Fault>) -> Option<Fault> {
        let mut entries = self.routes.iter().flat_map(|(host, _)| &host.spec.certificates);
        let problem = entries
            .find(|entry| !entry.of_group && secret.as_ref() == Ok(&entry.secret()))
            .and_then(|entry| entry.problem.as_ref());
        secret.clone().err().or(problem.map(|problem| Fault::new(Reason::InvalidClientCertificateRef, problem)))
    }

    /// Why the Gateway did not get a port that it asked for.
    fn refusal_of(self, port: Listener) -> Option<&'a Fault> {
        let (key, is_granted) = (port_key(port), self.routes.iter().any(|(_, key)| key.listener == port));
        self.problems.iter().find(|problem| !is_granted && problem.key == key).map(|problem| &problem.fault)
    }

    fn publicity_of(self, attachment: &Attachment) -> Option<Condition> {
        let has_funnel = |(host, key): &(&TailnetHost, &RouteKey)| {
            attachment.ports.contains(&key.listener) && host.route(key).is_some_and(Route::uses_funnel)
        };
        let is_public = attachment.refusal.is_none()
            && attachment.audience == Audience::Internet
            && self.routes.iter().any(has_funnel);
        is_public.then(|| Condition::yes(Reason::Funnel, "the internet can use it under the host's MagicDNS name"))
    }

    /// Why clients of an accepted route fail.
    fn failure_of(self, attachment: &Attachment) -> Option<Fault> {
        let of_port = |port: &Listener| {
            if let Some(fault) = self.refusal_of(*port) {
                return Some(Fault::new(Reason::PortUnavailable, format!("{}: {}", attachment.gateway, fault.message)));
            }
            let failures = self.host_of(*port)?.report()?.dial_failures.iter().filter(|one| one.port == port.port);
            let mut own =
                failures.filter(|one| one.rule.as_ref().is_some_and(|name| attachment.backends.contains(name)));
            own.next().map(|failure| route::dial_fault(&failure.error))
        };
        let no_host = (self.routes.is_empty() && !self.problems.is_empty()).then(|| {
            Fault::new(Reason::ParentNotAccepted, format!("{} serves nothing; its status says why", attachment.gateway))
        });
        attachment.failure.clone().or_else(|| attachment.ports.iter().find_map(of_port)).or(no_host)
    }
}

/// None for `outcome` removes tailport's entries. `serving` takes a Gateway's UID.
pub fn of_route<'a>(
    old: &Value,
    outcome: Option<&RouteOutcome>,
    serving: impl Fn(&str) -> Serving<'a>,
    now: Timestamp,
) -> Value {
    let writer = Writer { generation: outcome.and_then(|outcome| outcome.generation), now };
    let entries = outcome.iter().flat_map(|outcome| &outcome.attachments).map(|attachment| {
        let failure = serving(&attachment.gateway.uid).failure_of(attachment).filter(|_| attachment.refusal.is_none());
        let conditions = [
            accepted(attachment.refusal.as_ref(), "the route is attached"),
            resolved_refs(attachment.unresolved.as_ref()),
            (names::SERVICE_CONDITION, failure.as_ref().map(Condition::from)),
            (PUBLIC, serving(&attachment.gateway.uid).publicity_of(attachment)),
        ];
        (json!(attachment.parent), conditions)
    });
    with_our_entries(old, ["parents", "parentRef"], entries, writer)
}

/// None for `outcome` removes tailport's entries.
pub fn of_policy(old: &Value, outcome: Option<&PolicyOutcome>, now: Timestamp) -> Value {
    let writer = Writer { generation: outcome.and_then(|outcome| outcome.generation), now };
    let room = MAX_ANCESTORS.saturating_sub(items(&old["ancestors"]).filter(|entry| !is_ours(entry)).count());
    let gateways = outcome.iter().flat_map(|outcome| outcome.gateways.iter().map(move |gateway| (outcome, gateway)));
    let entries = gateways.take(room).map(|(outcome, gateway)| {
        let conditions =
            [accepted(outcome.refusal.as_ref(), "the policy is in force"), resolved_refs(outcome.unresolved.as_ref())];
        (json!({"group": GROUP, "kind": "Gateway", "namespace": gateway.namespace, "name": gateway.name}), conditions)
    });
    with_our_entries(old, ["ancestors", "ancestorRef"], entries, writer)
}

/// Entries keep their places, since two controllers that each moved their own to the end would never stop writing.
fn with_our_entries<'c, const N: usize>(
    old: &Value,
    [list, reference]: [&str; 2],
    ours: impl Iterator<Item = (Value, [(&'c str, Option<Condition>); N])>,
    writer: Writer,
) -> Value {
    let mut ours: Vec<_> = ours.collect();
    let entry = |before: &Value, (target, conditions)| {
        let conditions = writer.conditions(before, conditions);
        json!({reference: target, "controllerName": names::GATEWAY_CONTROLLER, "conditions": conditions})
    };
    let mut entries = Vec::new();
    for before in items(&old[list]) {
        if !is_ours(before) {
            entries.push(before.clone());
        } else if let Some(index) = ours.iter().position(|(target, _)| *target == before[reference]) {
            entries.push(entry(before, ours.remove(index)));
        }
    }
    entries.extend(ours.into_iter().map(|new| entry(&Value::Null, new)));
    if entries.is_empty() && old[list].is_null() { old.clone() } else { json!({list: entries}) }
}

/// The status of a Gateway or a ListenerSet that tailport has stopped serving.
pub fn of_abandoned(old: &Value, generation: Option<i64>, now: Timestamp) -> Value {
    let gone = Condition::no(Reason::Pending, "tailport does not serve it any more");
    let conditions = [
        (ACCEPTED, Some(gone.clone())),
        (PROGRAMMED, Some(gone)),
        (names::SERVICE_CONDITION, None),
        (RESOLVED_REFS, None),
        (INSECURE, None),
    ];
    let mut status = json!({"listeners": [], "conditions": Writer { generation, now }.conditions(old, conditions)});
    if old.get("addresses").is_some() {
        status["addresses"] = json!([]);
    }
    status
}

fn is_ours(entry: &Value) -> bool {
    entry["controllerName"] == names::GATEWAY_CONTROLLER
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
