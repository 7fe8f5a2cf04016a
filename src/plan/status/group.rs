//! The status of a ProxyGroup.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use kube::ResourceExt;

use crate::crd::conditions::{
    self, AVAILABLE, CONTROL_PLANE_READY, Condition, DNS_READY, KEYS_AVAILABLE, READY, RECONCILING, STALLED,
};
use crate::crd::{GroupDevice, GroupType, ProxyGroup, ProxyGroupStatus, ProxyReport, TailnetHost, names};
use crate::model::{Fault, Reason, Severity};
use crate::plan::workload::ports::GroupPorts;
use crate::plan::workload::sizing;

pub struct GroupFacts<'a> {
    pub group: &'a ProxyGroup,
    /// The operator's namespace.
    pub namespace: &'a str,
    pub stateful_set: Option<&'a StatefulSet>,
    /// The operator's own Deployment. A change to it can change the proxies too.
    pub operator: Option<&'a Deployment>,
    /// Why the StatefulSet could not be brought up to date.
    pub fault: Option<&'a Fault>,
    pub group_hosts: &'a [&'a TailnetHost],
    pub ports: GroupPorts,
    /// ControlPlaneReady, if this leader has asked the control server yet.
    pub control: Option<&'a Condition>,
    /// Set while hosts wait for the key limiter.
    pub next_key: Option<Timestamp>,
    pub now: Timestamp,
}

pub fn plan(facts: &GroupFacts) -> ProxyGroupStatus {
    let group = facts.group;
    let mut group_hosts = facts.group_hosts.to_vec();
    group_hosts.retain(|host| host.is_claimed() || group.is_being_deleted());
    group_hosts.sort_by_key(|host| &host.metadata.name);
    let counts = facts.stateful_set.and_then(|set| set.status.clone()).unwrap_or_default();
    let ready_replicas = counts.ready_replicas.unwrap_or(0);

    let mut all = group.status.clone().unwrap_or_default().conditions;
    let control = facts.control.cloned().or_else(|| conditions::get(&all, CONTROL_PLANE_READY));
    let keys = match facts.next_key {
        Some(time) => Condition::no(
            Reason::RateLimited,
            format!("the next key may be issued at {}", conditions::format_time(time)),
        ),
        None => Condition::yes(Reason::NoneWaiting, "no host is waiting for a key"),
    };
    let available = match ready_replicas {
        0 => Condition::no(Reason::NoReplica, "no replica is ready"),
        _ => Condition::yes(Reason::Available, "at least one replica is ready"),
    };
    let ready = ready(facts, control.as_ref(), &group_hosts);
    let because_not_ready = |applies: bool| applies.then(|| Condition { is_true: true, ..ready.clone() });
    let reconciling = because_not_ready(ready.reason.severity() == Severity::Waiting);
    let stalled =
        because_not_ready(matches!(ready.reason, Reason::ProxyClassInvalid | Reason::ImpersonationNotAllowed));
    for (kind, condition) in [
        (READY, Some(ready)),
        (AVAILABLE, Some(available)),
        (CONTROL_PLANE_READY, control),
        (KEYS_AVAILABLE, Some(keys)),
        (
            DNS_READY,
            group_hosts
                .iter()
                .filter(|host| host.spec.is_name_server())
                .find_map(|host| conditions::get(host.conditions(), DNS_READY)),
        ),
        (RECONCILING, reconciling),
        (STALLED, stalled),
    ] {
        match condition {
            Some(condition) => conditions::set(&mut all, kind, &condition, group.metadata.generation, facts.now),
            None => all.retain(|condition| condition.type_ != kind),
        }
    }

    let device = |report: &ProxyReport| {
        Some(GroupDevice { hostname: report.dns_name.clone()?, tailnet_ips: report.addresses.clone() })
    };
    let devices: Vec<_> = group_hosts
        .iter()
        .filter(|host| host.spec.role().has_device())
        .filter_map(|host| device(host.report()?))
        .collect();
    ProxyGroupStatus {
        observed_generation: group.metadata.generation,
        namespace: facts.namespace.to_owned(),
        replicas: counts.replicas,
        ready_replicas,
        hosts: group_hosts.len().try_into().unwrap_or(u32::MAX),
        url: group.api_server().and(devices.first()).map(|device| format!("https://{}", device.hostname)),
        devices,
        wireguard_ports: facts.ports.wireguard,
        host_network_port: facts.ports.http,
        egress_routes: group.egress_routes().to_vec(),
        conditions: all,
    }
}

pub fn only_the_hosts_differ(group: &ProxyGroup, next: &ProxyGroupStatus) -> bool {
    group.status.as_ref().is_some_and(|current| {
        current != next
            && *next == ProxyGroupStatus { hosts: next.hosts, devices: next.devices.clone(), ..current.clone() }
    })
}

/// The conditions that last until the user acts, and so get an Event.
pub fn warnings(group: &ProxyGroup) -> impl Iterator<Item = Condition> + use<> {
    use Reason::{ImpersonationNotAllowed, ProxyClassInvalid, ProxyClassNotFound, WorkloadFailed};
    let get = |kind| conditions::get(&group.status.as_ref()?.conditions, kind);
    let about_pods = get(READY).filter(|ready| {
        matches!(ready.reason, WorkloadFailed | ProxyClassNotFound | ProxyClassInvalid | ImpersonationNotAllowed)
    });
    about_pods.into_iter().chain(get(CONTROL_PLANE_READY).filter(|control| !control.is_true))
}

fn ready(facts: &GroupFacts, control: Option<&Condition>, group_hosts: &[&TailnetHost]) -> Condition {
    let (group, hosts) = (facts.group, group_hosts.len());
    if group.is_being_deleted() {
        return Condition::no(Reason::Deleting, format!("waiting for the proxies to stop the group's {hosts} hosts"));
    }
    let failures =
        facts.fault.map(Condition::from).into_iter().chain(control.filter(|control| !control.is_true).cloned());
    if let Some(failure) = failures.min_by_key(|failure| failure.reason == Reason::RollingOut) {
        return failure;
    }
    if facts.operator.is_some_and(is_rolling_out) {
        let advice = format!("waiting for the operator's own rollout; see the Deployment {}", names::OPERATOR);
        return Condition::no(Reason::RollingOut, advice);
    }
    let wanted = group.spec.replicas;
    let status = facts
        .stateful_set
        .and_then(|set| set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation));
    let counts = status
        .map(|status| [status.replicas, status.ready_replicas.unwrap_or(0), status.updated_replicas.unwrap_or(0)]);
    if counts != Some([wanted; 3]) {
        return Condition::from(&rolling_out(group));
    }
    if let Some(shortage) = group_hosts.iter().find_map(|host| host.report()?.memory_shortage) {
        return sizing::too_small(shortage, sizing::hosts_per_replica(Some(group), hosts));
    }
    let mut readiness = group_hosts.iter().filter_map(|host| conditions::get(host.conditions(), READY));
    let outdated = readiness.find(|ready| ready.reason == Reason::SpecNotLoaded);
    if let Some(unready) = outdated.or_else(|| unready_own_host(group, group_hosts)) {
        return unready;
    }
    match control {
        Some(_) => Condition::yes(Reason::Available, format!("{wanted} of {wanted} replicas are ready")),
        None => Condition::no(Reason::CheckingCredentials, "waiting for the control server's first answer"),
    }
}

pub fn rolling_out(group: &ProxyGroup) -> Fault {
    let (wanted, set) = (group.spec.replicas, names::workload(&group.name_any()));
    Fault::new(Reason::RollingOut, format!("waiting for {wanted} ready replicas; see the StatefulSet {set}"))
}

/// Whether a pod with an older spec may still be the leader.
fn is_rolling_out(operator: &Deployment) -> bool {
    let status = operator.status.clone().unwrap_or_default();
    let is_stopping = operator.spec.as_ref().is_some_and(|spec| spec.replicas == Some(0));
    !is_stopping
        && (status.observed_generation != operator.metadata.generation || status.updated_replicas < status.replicas)
}

/// A group that creates its own hosts is ready only when those hosts are.
fn unready_own_host(group: &ProxyGroup, group_hosts: &[&TailnetHost]) -> Option<Condition> {
    let expected = match group.spec.kind {
        GroupType::Ingress if !group.publishes_services() => return None,
        GroupType::Ingress | GroupType::Egress => group.spec.replicas,
        GroupType::KubeApiserver => group.spec.replicas.min(1),
    };
    let all = group_hosts
        .iter()
        .filter(|host| host.own_replica().is_some() || group.api_server().is_some())
        .filter_map(|host| conditions::get(host.conditions(), READY));
    let (ready, unready): (Vec<_>, Vec<_>) = all.partition(|condition| condition.is_true);
    if ready.len() >= usize::try_from(expected).unwrap_or(0) {
        return None;
    }
    let missing = "the group's hosts are being created, unless an older group has their names";
    Some(unready.into_iter().next().unwrap_or_else(|| Condition::no(Reason::HostsMissing, missing)))
}
