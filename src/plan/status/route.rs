//! The state of a granted route, as its source is told about it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::certificate;
use crate::crd::certificate::NO_CHAIN;
use crate::crd::conditions::{self, Condition, DEVICE_SYNCED, DNS_READY, READY};
use crate::crd::{DialFailure, Login, ProxyReport, TailnetHost, TailnetHostSpec};
use crate::crd::{Obstacle, names};
use crate::model::{Fault, Link, Reason, Route, RouteKey};

/// A host is not Ready for a moment when it moves to another replica. That is not worth a Warning.
const WARNING_DELAY: Duration = Duration::from_secs(5);

/// Whether clients can use a route under its name and with its tags. None until the host has the route and a Ready
/// condition.
pub fn condition(host: &TailnetHost, key: &RouteKey) -> Option<Condition> {
    let ready = conditions::get(host.conditions(), READY)?;
    if !is_on_the_tailnet(&ready) {
        return Some(ready);
    }
    let (report, route) = host.report().zip(host.route(key).filter(|route| !is_unused(host, route)))?;
    if let Some(problem) = problem(host, route, report) {
        return Some(problem);
    }
    let synced = conditions::get(host.conditions(), DEVICE_SYNCED);
    let mismatch = synced.filter(|synced| !synced.is_true && matches!(synced.reason.link(), Link::Tags | Link::Name));
    let has_name = route.is_dns() || route.spec.dns_names().next().is_some();
    let unresolved = conditions::get(host.conditions(), DNS_READY).filter(|dns| !dns.is_true && has_name);
    if let Some(problem) = mismatch.or(unresolved).or_else(|| unreachable(host, route, report)) {
        return Some(problem);
    }
    let name = report.dns_name.as_deref().unwrap_or_default();
    let serving = format!("serving at {name} ({}){}", report.addresses.join(", "), funnel_note(route.uses_funnel()));
    Some(if ready.reason == Reason::NoRelay { ready } else { Condition::yes(Reason::Serving, serving) })
}

/// It is true, since nothing in the cluster is wrong.
fn unreachable(host: &TailnetHost, route: &Route, report: &ProxyReport) -> Option<Condition> {
    let cause = match report.unreachable.get(&route.key.to_string())? {
        Obstacle::Policy => format!(
            "the tailnet's policy lets no device reach port {} of {}; add a grant, as tailport policy prints it",
            route.key.listener,
            host.spec.tags.join(" or ")
        ),
        Obstacle::AllowList => {
            "its allow list admits no device that the tailnet's policy does; correct one of them".to_owned()
        }
    };
    Some(Condition::yes(Reason::NoPeerAllowed, format!("serving at {}, but {cause}", report.dns_name.as_ref()?)))
}

/// What keeps a running host from serving one of its routes properly. The condition is true if clients still get through.
pub fn problem(host: &TailnetHost, route: &Route, report: &ProxyReport) -> Option<Condition> {
    if let Some(problem) = &report.certificate_problem {
        return Some(Condition::no(Reason::NoCertificate, problem));
    }
    let dial_failure = report.dial_failure(route).map(|error| Condition::from(&dial_fault(error)));
    let tls = &report.tls.clone().unwrap_or_default();
    let funnel = tls.funnel_problem.as_ref().filter(|_| route.uses_funnel()).map(|problem| {
        let advice = format!("only the tailnet can connect: {problem}; change the tailnet's policy, or the port");
        Condition::no(Reason::FunnelUnavailable, advice)
    });
    let problems =
        [certificate::problem(host, route, report, tls), of_secrets(&host.spec, route), dial_failure, funnel];
    problems.into_iter().flatten().min_by_key(|problem| problem.is_true)
}

/// What is wrong with the Secrets of a route's checks, or with the certificate that an Ingress shows its backend.
pub fn of_secrets(host: &TailnetHostSpec, route: &Route) -> Option<Condition> {
    let named: Vec<_> = route.spec.access_secrets().collect();
    let of_checks = host.secrets.iter().filter(|entry| named.contains(&&entry.reference())).filter_map(|entry| {
        let pending = || Condition::no(Reason::SecretPending, format!("{} is being read", entry.reference()));
        let invalid =
            |problem| Condition { is_true: entry.version.is_some(), ..Condition::no(Reason::InvalidSecret, problem) };
        entry.problem.as_ref().map(invalid).or_else(|| entry.version.is_none().then(pending))
    });
    let own = route.spec.client_certificate.as_ref().filter(|_| !route.is_of_gateway());
    let of_backend = host.certificates.iter().filter(|entry| Some(&entry.secret()) == own).filter_map(|entry| {
        // Its Secret may have only a CA.
        let problem = entry.problem.as_ref().filter(|problem| !problem.contains(NO_CHAIN))?;
        Some(Condition { is_true: entry.digest.is_some(), ..Condition::no(Reason::InvalidSecret, problem) })
    });
    of_checks.chain(of_backend).min_by_key(|problem| problem.is_true)
}

/// The end of a message that says where a route is served.
pub fn funnel_note(is_public: bool) -> &'static str {
    if is_public { ", and to the internet through Funnel" } else { "" }
}

pub fn dial_fault(error: &str) -> Fault {
    let fix = if error.contains("invalid peer certificate") {
        format!(
            "correct the certificate, the BackendTLSPolicy or proxy-ssl-name, or give an ExternalName {}",
            names::INSECURE_BACKEND
        )
    } else if ["HandshakeFailure", "InsufficientSecurity", "ProtocolVersion", "peer is incompatible"]
        .iter()
        .any(|sign| error.contains(sign))
    {
        "the backend has only old ciphers or an old version of TLS, or wants a client certificate; enable TLS 1.3, or ECDHE with AES-GCM or ChaCha20".to_owned()
    } else if error.contains("CertificateRequired") {
        "the backend wants a client certificate; name one in a Gateway's tls.backend or in proxy-ssl-secret".to_owned()
    } else if error.contains("corrupt message") {
        "the port does not speak TLS; set its appProtocol to http, or correct the BackendTLSPolicy".to_owned()
    } else if error.starts_with(DialFailure::NO_REPLY) {
        "see its log, and set its port's appProtocol if it speaks https or h2c".to_owned()
    } else {
        "check the Service's targetPort, its pods and NetworkPolicies".to_owned()
    };
    Fault::new(Reason::DialFailed, format!("connections fail: {error}; {fix}"))
}

/// Whether a route is the HTTPS port of an Ingress without `tls`, and has no certificate.
pub fn is_unused(host: &TailnetHost, route: &Route) -> bool {
    route.tls().is_some_and(|tls| tls.optional)
        && !host.report().is_some_and(|report| report.has_certificate_for(route.key.listener.port))
}

/// Whether a host with this Ready condition runs, even if its routes fail.
pub fn is_on_the_tailnet(ready: &Condition) -> bool {
    ready.is_true || matches!(ready.reason.link(), Link::Certificate | Link::Backend)
}

/// The report of a host that is on the tailnet, even if its routes fail.
pub fn report_if_running(host: &TailnetHost) -> Option<&ProxyReport> {
    host.report().filter(|_| conditions::get(host.conditions(), READY).is_some_and(|ready| is_on_the_tailnet(&ready)))
}

/// The report of a host whose device exists, even if no replica runs it now. A status that dropped the addresses would
/// make external-dns delete their records.
pub fn report_with_addresses(host: &TailnetHost) -> Option<&ProxyReport> {
    let (report, ready) = host.report().zip(conditions::get(host.conditions(), READY))?;
    let is_confirmed = host.spec.device_id.is_some() && host.spec.device_id == report.device_id;
    let exists = match report.login {
        _ if ready.reason == Reason::DevicesVanished => false,
        Login::NeedsApproval | Login::NeedsSignature | Login::LoggedOut => false,
        Login::NeedsKey | Login::Refused => is_confirmed,
        Login::Running | Login::Starting | Login::Stopped | Login::Failed => {
            is_confirmed || host.spec.device_id.is_none()
        }
    };
    (is_on_the_tailnet(&ready) || exists && !report.addresses.is_empty()).then_some(report)
}

/// Whether an address in the status of a source with no routes left is still that of a device of its namespace.
pub fn is_retained(hosts: &BTreeMap<String, Arc<TailnetHost>>, namespace: Option<&str>, address: Option<&str>) -> bool {
    let own = hosts.values().filter(|host| Some(host.spec.owner.as_str()) == namespace);
    let mut addresses = own.filter_map(|host| report_with_addresses(host)).flat_map(|report| &report.addresses);
    addresses.any(|known| Some(known.as_str()) == address)
}

/// How much longer to wait before warning that a host is not Ready.
pub fn warning_delay(host: &TailnetHost, now: Timestamp) -> Option<Duration> {
    let ready =
        host.conditions().iter().find(|ready| ready.type_ == READY && ready.reason == Reason::NoReplica.name())?;
    WARNING_DELAY.checked_sub(now.duration_since(ready.last_transition_time.0).unsigned_abs())
}
