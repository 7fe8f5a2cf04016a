//! What Ready says, on hosts, groups and Services.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, Pod};

use super::workload::sizing;
use crate::crd::conditions::{self, Condition, DEVICE_SYNCED, READY};
use crate::crd::{GroupType, Holder, Login, ProxyGroup, ProxyReport, TailnetHost, names};
use crate::model::{Fault, Problem, Reason, Route};

const PORTS_SHOWN: usize = 8;

/// A host's Ready, or None while a serving proxy has yet to take in the latest edit.
pub fn of_host(
    host: &TailnetHost,
    holder_pod: Option<&Pod>,
    deadline: Option<Timestamp>,
    hosts_per_replica: impl Fn() -> usize,
) -> Option<Condition> {
    if let Some(deadline) = deadline {
        let when = conditions::spell(deadline);
        return Some(Condition::no(
            Reason::Unclaimed,
            format!("nothing claims the host; its device and identity go at {when}"),
        ));
    }
    if let Some(reason) = &host.spec.kept_because {
        return Some(Condition::no(
            Reason::Unclaimed,
            format!("no route uses the host, but it keeps its device: {reason}"),
        ));
    }
    let device_trouble = conditions::get(host.conditions(), DEVICE_SYNCED).filter(|condition| !condition.is_true);
    // A proxy is not always told that its device is gone.
    if device_trouble.as_ref().is_some_and(|trouble| trouble.reason == Reason::DevicesVanished) {
        return device_trouble;
    }
    let is_held = |report: &&ProxyReport| {
        report.holder.as_ref().zip(holder_pod).is_some_and(|(holder, pod)| runs_in(holder, pod))
    };
    let Some(report) = host.report().filter(is_held) else {
        let advice = format!("no running replica holds the host; see kubectl describe proxygroup {}", host.spec.group);
        return Some(device_trouble.unwrap_or_else(|| Condition::no(Reason::NoReplica, advice)));
    };
    if let Some(shortage) = report.memory_shortage {
        return Some(sizing::too_small(shortage, hosts_per_replica()));
    }
    let login = host.login().unwrap_or(Login::Starting);
    if let Some(waiting) = why_not_running(login, report) {
        let explains_more = matches!(login, Login::NeedsKey | Login::Starting | Login::Refused);
        return Some(
            device_trouble.filter(|trouble| explains_more && trouble.reason != Reason::NameTaken).unwrap_or(waiting),
        );
    }
    if let Some(problem) = &report.certificate_problem {
        return Some(Condition::no(Reason::NoCertificate, problem));
    }
    (report.observed_generation == host.metadata.generation).then(|| of_routes(&host.spec.routes, report))
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == READY && condition.status == "True")
}

pub fn runs_in(holder: &Holder, pod: &Pod) -> bool {
    // A draining pod is not Ready, but serves what it still holds.
    pod.metadata.uid.as_deref() == Some(Holder::pod_uid(&holder.id))
        && (is_ready(pod) || pod.metadata.deletion_timestamp.is_some())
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

fn of_routes(routes: &[Route], report: &ProxyReport) -> Condition {
    let name = report.dns_name.as_deref().unwrap_or_default();
    let mut problems =
        routes.iter().filter_map(|route| Some(format!("port {}: {}", route.listener.port, route.problem.as_ref()?)));
    match problems.next() {
        None => Condition::yes(Reason::Serving, format!("serving at {name}")),
        Some(first) if routes.iter().any(Route::is_open) => Condition::yes(
            Reason::Degraded,
            format!(
                "serving at {name}, with a problem on {} of {} routes; {first}",
                problems.count() + 1,
                routes.len()
            ),
        ),
        Some(first) => Condition::no(Reason::NoBackend, first),
    }
}

/// `5432,9187,53/UDP`.
pub fn ports_of(host: &TailnetHost) -> String {
    let routes = &host.spec.routes;
    let rest = routes.len().checked_sub(PORTS_SHOWN + 1).map(|more| format!("+{}", more + 1));
    routes.iter().take(PORTS_SHOWN).map(|route| route.listener.to_string()).chain(rest).collect::<Vec<_>>().join(",")
}

pub fn of_group(
    group: &ProxyGroup,
    workload: Result<Option<&StatefulSet>, &Fault>,
    control: Option<&Condition>,
    members: &[&TailnetHost],
) -> Condition {
    let hosts = members.len();
    let control_trouble = control.filter(|condition| !condition.is_true);
    if group.is_being_deleted() {
        return Condition::no(Reason::Deleting, format!("waiting for the proxies to stop its {hosts} hosts"));
    }
    let workload = match workload {
        Ok(workload) => workload,
        Err(fault) => return fault.into(),
    };
    if let Some(trouble) = control_trouble {
        return trouble.clone();
    }
    let wanted = group.spec.replicas;
    let status = workload
        .and_then(|set| set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation));
    let counts = status
        .map(|status| [status.replicas, status.ready_replicas.unwrap_or(0), status.updated_replicas.unwrap_or(0)]);
    if counts != Some([wanted; 3]) {
        let advice = format!(
            "waiting for {wanted} ready replicas; see the StatefulSet {}",
            names::workload(group.metadata.name.as_deref().unwrap_or_default())
        );
        return Condition::no(Reason::RollingOut, advice);
    }
    if let Some(shortage) = members.iter().find_map(|host| host.report()?.memory_shortage) {
        return sizing::too_small(shortage, sizing::hosts_per_replica(Some(group), hosts));
    }
    if let Some(trouble) = trouble_with_own_hosts(group, members) {
        return trouble;
    }
    match control {
        Some(_) => Condition::yes(Reason::Available, format!("{wanted} of {wanted} replicas are ready")),
        None => Condition::no(Reason::CheckingCredentials, "waiting for the control server's first answer"),
    }
}

/// The hosts that a group makes for itself are part of it.
fn trouble_with_own_hosts(group: &ProxyGroup, members: &[&TailnetHost]) -> Option<Condition> {
    let expected = match group.spec.kind {
        GroupType::Ingress => return None,
        GroupType::Egress => group.spec.replicas,
        GroupType::KubeApiserver => group.spec.replicas.min(1),
    };
    let all = members.iter().filter_map(|host| conditions::get(host.conditions(), READY));
    let (ready, unready): (Vec<_>, Vec<_>) = all.partition(|condition| condition.is_true);
    let missing =
        || Condition::no(Reason::HostsMissing, "its hosts are being made, unless an older group has their names");
    (i32::try_from(ready.len()).is_ok_and(|ready| ready < expected))
        .then(|| unready.into_iter().next().unwrap_or_else(missing))
}

/// A Service's condition and its addresses, from the hosts that carry it and the problems that it has.
pub fn of_service(hosts: &[&TailnetHost], problems: &[&Problem]) -> (Condition, Vec<LoadBalancerIngress>) {
    let state = |host: &TailnetHost| conditions::get(host.conditions(), READY);
    let serving = hosts
        .iter()
        .filter(|host| state(host).is_some_and(|condition| condition.is_true))
        .filter_map(|host| host.report());
    let mut places = Vec::new();
    let mut ingress = Vec::new();
    for report in serving {
        // Without the Proxy mode, kube-proxy would capture the cluster's own traffic to these addresses.
        let address = |ip: &String| LoadBalancerIngress {
            ip: Some(ip.clone()),
            ip_mode: Some("Proxy".to_owned()),
            ..LoadBalancerIngress::default()
        };
        ingress.push(LoadBalancerIngress { hostname: report.dns_name.clone(), ..LoadBalancerIngress::default() });
        ingress.extend(report.addresses.iter().map(address));
        places.push(format!("{} ({})", report.dns_name.as_deref().unwrap_or_default(), report.addresses.join(", ")));
    }
    let listed = problems.iter().map(ToString::to_string).collect::<Vec<_>>().join(". ");
    let condition = match (places.is_empty(), hosts.first(), problems.first()) {
        (false, _, None) => Condition::yes(Reason::Serving, format!("serving at {}", places.join(" and "))),
        (false, _, Some(_)) => {
            Condition::yes(Reason::Degraded, format!("serving at {}; {listed}", places.join(" and ")))
        }
        (true, None, Some(problem)) => Condition::no(problem.fault.reason, listed),
        (true, host, _) => host
            .and_then(|host| state(host))
            .unwrap_or_else(|| Condition::no(Reason::Connecting, "the host is being made")),
    };
    (condition, ingress)
}
