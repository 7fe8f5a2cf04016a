//! The status of a TailnetHost: what the operator writes, and when the operator and the proxy write.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::{route, runs_in};
use crate::crd::conditions::{self, Condition, DEVICE_SYNCED, DNS_READY, READY};
use crate::crd::{Login, ProxyReport, TailnetHost};
use crate::model::{Link, Reason, Route};
use crate::plan::workload::sizing;

const PORTS_SHOWN: usize = 8;
/// A new host goes through several states as it starts. They are written only if the start takes longer than this.
const START_TIME: Duration = Duration::from_secs(8);
/// How long a proxy may take to load an edit, before its host is no longer Ready.
pub const LOAD_TIME: Duration = Duration::from_secs(8);
const DEVICE_ID_WAIT: Duration = Duration::from_secs(3);

pub struct HostFacts<'a> {
    /// The pod with the name of the host's holder.
    pub holder_pod: Option<&'a Pod>,
    /// None keeps the condition that the host has.
    pub device_synced: Option<&'a Condition>,
    /// When the host will be deleted, if no route uses it.
    pub deadline: Option<Timestamp>,
    pub hosts_per_replica: usize,
    /// How long the proxy has been behind the spec without loading any edit.
    pub behind_for: Duration,
    pub now: Timestamp,
}

pub fn update(host: &mut TailnetHost, facts: &HostFacts) {
    let synced = facts.device_synced.cloned().or_else(|| conditions::get(host.conditions(), DEVICE_SYNCED));
    let ready = ready(host, synced.clone().filter(|synced| !synced.is_true), facts);
    let is_starting = |ready: &Condition| {
        matches!(
            ready.reason,
            Reason::WaitingForKey | Reason::NoReplica | Reason::Connecting | Reason::CertificatePending
        )
    };
    if start_time_left(host, facts.now).is_some()
        && ready.as_ref().is_none_or(is_starting)
        && synced.as_ref().is_none_or(|synced| synced.is_true)
    {
        return;
    }
    let (ports, generation) = (ports_of(host), host.metadata.generation);
    let status = host.status.get_or_insert_default();
    if let Some(synced) = synced {
        conditions::set(&mut status.conditions, DEVICE_SYNCED, &synced, None, facts.now);
    }
    if let Some(ready) = ready {
        (status.ports, status.observed_generation) = (ports, generation);
        conditions::set(&mut status.conditions, READY, &ready, generation, facts.now);
    }
}

pub fn set_dns_ready(host: &mut TailnetHost, condition: Option<&Condition>, now: Timestamp) {
    let Some(all) = host.status.as_mut().map(|status| &mut status.conditions) else { return };
    match condition {
        Some(condition) => conditions::set(all, DNS_READY, condition, None, now),
        None => all.retain(|condition| condition.type_ != DNS_READY),
    }
}

/// How much longer a new host's status writes may be delayed. The time counts from its first key, or else from its
/// creation.
pub fn start_time_left(host: &TailnetHost, now: Timestamp) -> Option<Duration> {
    // Any other Ready or DeviceSynced condition would become out of date during the delay.
    let is_new = host.conditions().iter().all(|condition| {
        ![READY, DEVICE_SYNCED].contains(&condition.type_.as_str()) || condition.reason == Reason::WaitingForKey.name()
    });
    let issued_at = host.spec.key.as_ref().and_then(|key| key.issued_at.as_ref());
    let age = now.duration_since(issued_at.or(host.metadata.creation_timestamp.as_ref())?.0);
    if is_new { START_TIME.checked_sub(age.unsigned_abs()) } else { None }
}

/// How long a proxy waits before it writes a report, counted from when the login state began.
pub fn report_delay(host: &TailnetHost, next: &ProxyReport) -> Duration {
    let problems = |report: &ProxyReport| (report.key_generation, report.message.clone(), report.memory_shortage);
    match (
        host.report().filter(|stored| stored.login == Login::Starting && problems(stored) == problems(next)),
        next.login,
    ) {
        (Some(_), Login::Starting) => START_TIME,
        // The operator is about to record the new device's id in the spec, which would require a second report.
        (Some(_), Login::Running) if host.spec.device_id.is_none() => DEVICE_ID_WAIT,
        _ => Duration::ZERO,
    }
}

/// None while a proxy that serves the host is loading the latest edit. `device_failure` is a false DeviceSynced.
fn ready(host: &TailnetHost, device_failure: Option<Condition>, facts: &HostFacts) -> Option<Condition> {
    if let Some(deadline) = facts.deadline {
        let when = conditions::format_time(deadline);
        let what = if host.spec.role().has_device() { "its device and its Secret" } else { "its Tailscale Service" };
        let message = format!("no route uses the host; {what} will be deleted at {when}");
        return Some(Condition::no(Reason::Unclaimed, message));
    }
    if let Some(reason) = &host.spec.kept_because {
        return Some(Condition::no(
            Reason::Unclaimed,
            format!("no route uses the host, but it keeps its device: {reason}"),
        ));
    }
    // A proxy is not always told that its device is gone.
    if device_failure.as_ref().is_some_and(|failure| failure.reason == Reason::DevicesVanished) {
        return device_failure;
    }
    if !host.spec.role().has_device() && host.service_addresses().is_empty() {
        return device_failure.or(Some(Condition::no(Reason::Connecting, "the Tailscale Service is being created")));
    }
    if host.spec.key.is_none() && host.spec.role().has_device() {
        return device_failure
            .or(Some(Condition::no(Reason::WaitingForKey, "the host is waiting for its first auth key")));
    }
    let is_held = host.holder().zip(facts.holder_pod).is_some_and(|(holder, pod)| runs_in(holder, pod));
    let (true, Some(report)) = (is_held, host.report()) else {
        let advice = format!("no running replica holds the host; see kubectl describe proxygroup {}", host.spec.group);
        return device_failure.or(Some(Condition::no(Reason::NoReplica, advice)));
    };
    if let Some(shortage) = report.memory_shortage {
        return Some(sizing::too_small(shortage, facts.hosts_per_replica));
    }
    let login = host.login().unwrap_or(Login::Starting);
    if let Some(waiting) = why_not_running(login, report) {
        // In these states the proxy waits for the operator, which knows more about the cause.
        let waits_for_operator = matches!(login, Login::NeedsKey | Login::Starting | Login::Refused);
        return device_failure
            .filter(|failure| waits_for_operator && failure.reason != Reason::NameTaken)
            .or(Some(waiting));
    }
    if let Some(problem) = &report.certificate_problem {
        return Some(Condition::no(Reason::NoCertificate, problem));
    }
    if is_behind(host) {
        let replica = host.holder().map_or("", |holder| &holder.replica);
        let advice = format!(
            "pod {replica} still serves an older spec; check its log for errors from the API server, or delete the pod"
        );
        return (facts.behind_for >= LOAD_TIME).then(|| Condition::no(Reason::SpecNotLoaded, advice));
    }
    if report.no_relay {
        let advice = "the device cannot connect to its relay, so only clients with a direct path reach it; \
                      allow the proxies to connect to the tailnet's DERP servers";
        let is_true = report.peers.is_some_and(|peers| peers.direct > 0);
        return Some(Condition { is_true, ..Condition::no(Reason::NoRelay, advice) });
    }
    Some(of_routes(host, report))
}

/// Whether a running host's proxy has not loaded the latest edit.
pub fn is_behind(host: &TailnetHost) -> bool {
    let is_old = |report: &ProxyReport| report.observed_generation != host.metadata.generation;
    host.login() == Some(Login::Running) && host.report().is_some_and(is_old)
}

fn why_not_running(login: Login, report: &ProxyReport) -> Option<Condition> {
    let (reason, message) = match login {
        Login::Running => return None,
        Login::NeedsKey => (Reason::WaitingForKey, "the proxy is waiting for an auth key"),
        Login::Starting | Login::Stopped | Login::LoggedOut => {
            (Reason::Connecting, "the device is joining the tailnet")
        }
        Login::Refused => (Reason::LoginRefused, "the login was refused, and a new key will be issued"),
        Login::NeedsApproval => (Reason::NeedsApproval, "the device is waiting to be approved in the admin console"),
        Login::NeedsSignature => (Reason::NeedsSignature, "the device is waiting for a Tailnet Lock signature"),
        Login::Failed => (Reason::ProxyFailed, "the device cannot run"),
    };
    Some(Condition::no(
        reason,
        report.message.as_ref().map_or(message.to_owned(), |detail| format!("{message}: {detail}")),
    ))
}

fn used_routes(host: &TailnetHost) -> Vec<&Route> {
    host.spec.routes.iter().filter(|route| !route::is_unused(host, route)).collect()
}

fn of_routes(host: &TailnetHost, report: &ProxyReport) -> Condition {
    let (name, routes) = (report.dns_name.as_deref().unwrap_or_default(), used_routes(host));
    let (mut problems, mut any_works) = (Vec::new(), false);
    for route in &routes {
        let found = route::problem(host, route, report);
        // A redirect is of no use by itself.
        any_works |= route.is_open()
            && found.as_ref().is_none_or(|found| found.is_true || found.reason == Reason::FunnelUnavailable)
            && !route.spec.is_redirect();
        let planned = route.problem.as_ref().map(|problem| Condition::no(Reason::NoBackend, problem));
        problems.extend(
            planned.or(found).map(|problem| (problem.reason, format!("port {}: {}", route.key, problem.message))),
        );
    }
    match problems.first() {
        // Only a group with a replica of an earlier release has such a host.
        None if host.spec.routes.is_empty() && host.spec.role().exists_for_routes() => {
            Condition::no(Reason::ProxyTooOld, "its routes wait until all replicas of its group run this release")
        }
        None => Condition::yes(Reason::Serving, format!("serving at {name}")),
        Some((_, first)) if any_works => Condition::yes(
            Reason::Degraded,
            format!("serving at {name}, with a problem on {} of {} routes; {first}", problems.len(), routes.len()),
        ),
        Some((reason, first)) if reason.link() == Link::Certificate => Condition::no(*reason, first),
        Some((_, first)) => Condition::no(Reason::NoBackend, first),
    }
}

/// `5432,9187,53/UDP`.
fn ports_of(host: &TailnetHost) -> String {
    let mut ports: Vec<_> = used_routes(host).iter().map(|route| route.key.listener).collect();
    ports.dedup();
    let rest = ports.len().checked_sub(PORTS_SHOWN + 1).map(|more| format!("+{}", more + 1));
    ports.iter().take(PORTS_SHOWN).map(ToString::to_string).chain(rest).collect::<Vec<_>>().join(",")
}
