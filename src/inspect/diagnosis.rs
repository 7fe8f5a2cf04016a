//! The checks of `tailport doctor`: each link in the chain from the CRDs to a client's network path.

use super::access::{AccessReport, Decision};
use std::collections::HashSet;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;
use serde::Serialize;

use super::selection::Selection;
use super::{Finding, Report};
use crate::crd::conditions::{
    self, CONTROL_PLANE_READY, Condition, DEVICE_SYNCED, DIRECT_PATH, DNS_READY, KEYS_AVAILABLE, READY,
};
use crate::crd::{FullBuffer, GroupType, ProxyGroup, TailnetHost, names};
use crate::model::{Link, Reason, Severity, first_label};
use crate::plan::inputs::Inputs;
use crate::plan::status::{is_ready, route};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Broken,
}

impl Verdict {
    pub fn of(reason: Reason) -> Self {
        match reason.severity() {
            Severity::Ok => Self::Ok,
            Severity::Warning => Self::Warning,
            Severity::Waiting | Severity::Ignored | Severity::Error => Self::Broken,
        }
    }
}

/// The result of checking one link for one object.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct CheckResult {
    pub link: Link,
    pub subject: String,
    pub health: Verdict,
    pub message: String,
}

#[derive(Default, Serialize)]
pub struct Diagnosis {
    pub findings: Vec<CheckResult>,
    #[serde(skip)]
    seen: HashSet<CheckResult>,
    /// The messages about credentials, which many hosts would repeat.
    #[serde(skip)]
    about_credentials: HashSet<String>,
}

pub struct Observed<'a> {
    pub operator: &'a Deployment,
    pub lease: Option<Lease>,
    /// The pods in the operator's namespace.
    pub pods: Vec<Pod>,
    pub inputs: &'a Inputs,
    pub report: &'a Report,
    /// Whether the caller may list the identity Secrets, and so `inputs` has them.
    pub has_identities: bool,
}

impl Diagnosis {
    pub fn add(&mut self, link: Link, subject: &str, health: Verdict, message: impl Into<String>) {
        let check = CheckResult { link, subject: subject.to_owned(), health, message: message.into() };
        if link == Link::Credentials {
            self.about_credentials.insert(check.message.clone());
        }
        if self.seen.insert(check.clone()) {
            self.findings.push(check);
        }
    }

    pub fn add_access(&mut self, mut report: AccessReport, name: &str, from: &str) {
        report.keep_only(name);
        for row in &report.routes {
            let (health, start) =
                if row.verdict == Decision::Allowed { (Verdict::Ok, "open to ") } else { (Verdict::Broken, "") };
            self.add(Link::Access, &row.address, health, format!("{start}{}", row.explain(Some(from))));
        }
        if report.routes.is_empty() {
            let cause = report.unknown.values().next().map_or("it has no running route", String::as_str);
            self.add(Link::Access, name, Verdict::Broken, format!("access cannot be checked: {cause}"));
        }
        self.findings.sort_by_key(|check| check.link);
    }

    pub fn is_broken(&self) -> bool {
        self.findings.iter().any(|check| check.health == Verdict::Broken)
    }

    /// Examines everything, or only what one name stands for and what that depends on.
    pub fn examine(&mut self, observed: &Observed, only: Option<&str>) {
        let only = only.map(|name| Selection::new(name, observed.report));
        let only = only.as_ref();
        let mut hosts: Vec<_> = observed
            .inputs
            .hosts
            .iter()
            .filter(|host| only.is_none_or(|only| only.has_host(&host.spec.hostname)))
            .collect();
        hosts.retain(|host| only.is_some() || host.is_claimed());
        hosts.sort_by_key(|host| host.name_any());
        let rows: Vec<_> =
            observed.report.routes.iter().filter(|row| only.is_none_or(|only| only.has_row(row))).collect();

        self.operator(observed);
        for group in &observed.inputs.groups {
            let name = group.name_any();
            if hosts.is_empty() && rows.is_empty() || only.is_none() || rows.iter().any(|row| row.group == name) {
                self.group(group, &observed.pods);
            }
        }
        let findings = observed.report.problems.iter().chain(&observed.report.notes);
        for (problem, keys) in Finding::merged(findings.filter(|one| only.is_none_or(|only| only.has_finding(one)))) {
            let message =
                if keys.is_empty() { problem.message.clone() } else { format!("{keys}: {}", problem.message) };
            self.add(problem.reason.link(), &problem.object, Verdict::of(problem.reason), message);
        }
        for host in &hosts {
            self.host(host);
        }
        for connector in &observed.inputs.connectors {
            let source = format!("Connector {}", connector.name_any());
            let dns = connector.status.as_ref().and_then(|status| conditions::get(&status.conditions, DNS_READY));
            if let Some(dns) = dns.filter(|_| rows.iter().any(|row| row.source == source)) {
                self.add_condition(Link::Routes, &source, &dns);
            }
        }
        for row in &rows {
            match (row.state, &row.host) {
                (Reason::Serving, _) if !row.subnets.is_empty() => {
                    self.add(Link::Routes, &row.address, Verdict::Ok, format!("approved, through {}", row.backend));
                }
                (state, _)
                    if state.link() == Link::Routes && row.port.is_none()
                        || !row.subnets.is_empty() && state.link() == Link::Credentials =>
                {
                    self.add(Link::Routes, &row.source, Verdict::Broken, &row.message);
                }
                (Reason::Serving, _) => {
                    self.add(
                        Link::Backend,
                        &row.address,
                        Verdict::Ok,
                        format!("forwards to {}", row.backend_with_options()),
                    );
                }
                (Reason::Pending, Some(_)) if !observed.has_identities => {
                    let advice = "the operator has not acted on it yet, or keeps the name for another namespace's \
                                  identity, which you may not list; see the Events of its source";
                    self.add(Link::Entry, &row.address, Verdict::Broken, advice);
                }
                (Reason::Pending, _) => {
                    self.add(Link::Entry, &row.address, Verdict::Broken, "the operator has not acted on it yet");
                }
                (Reason::Refused, _) => {}
                (Reason::NoPeerAllowed, _) => self.add(Link::Access, &row.address, Verdict::Broken, &row.message),
                (state, Some(_)) if state.link() == Link::Certificate => {
                    self.add(Link::Certificate, &row.address, Verdict::Broken, &row.message);
                }
                (Reason::DialFailed | Reason::FunnelUnavailable, _) | (_, None) => {
                    self.add(Link::Backend, &row.address, Verdict::Broken, &row.message);
                }
                _ => {}
            }
        }
        if let Some(Selection { name, .. }) = only
            && hosts.is_empty()
            && rows.is_empty()
        {
            let known = observed.report.routes.iter().flat_map(|row| row.host.iter().chain(&row.names));
            let is_near = |known: &&String| {
                [name, first_label(name)].iter().any(|one| strsim::damerau_levenshtein(known, one) <= 2)
            };
            let nearest = known.filter(is_near).min();
            let hint = nearest.map(|nearest| format!(". Did you mean {nearest}?")).unwrap_or_default();
            let advice = if name.contains(['.', '/']) {
                format!(
                    "no host, Ingress or route has this name; check its spelling, and the class of its source{hint}"
                )
            } else {
                format!("nothing asks for this host; add a line {name}.<port> to a main ConfigMap, or an Ingress{hint}")
            };
            self.add(Link::Entry, name, Verdict::Broken, advice);
        }
        self.findings.sort_by_key(|check| check.link);
    }

    fn operator(&mut self, Observed { operator, lease, pods, .. }: &Observed) {
        let namespace = operator.namespace().unwrap_or_default();
        let is_operator =
            |pod: &&Pod| pod.labels().get("app.kubernetes.io/component").is_some_and(|is| is == "operator");
        let holder = lease.as_ref().and_then(|lease| lease.spec.as_ref()?.holder_identity.clone());
        let leader = pods.iter().find(|pod| pod.metadata.name == holder && is_ready(pod));
        let (health, message) = if let Some(leader) = leader {
            (Verdict::Ok, format!("pod {} is the leader", leader.name_any()))
        } else if operator.spec.as_ref().is_some_and(|spec| spec.replicas == Some(0)) {
            let fix = format!("kubectl -n {namespace} scale deployment {} --replicas=1", names::OPERATOR);
            (
                Verdict::Broken,
                format!("it is scaled to 0, so nothing changes and the results below may be stale; run {fix}"),
            )
        } else {
            let cause = pods.iter().filter(is_operator).find_map(pod_problem);
            let cause = cause.unwrap_or(format!("see kubectl -n {namespace} describe deployment {}", names::OPERATOR));
            (Verdict::Broken, format!("no operator is the leader, so the results below may be stale; {cause}"))
        };
        self.add(Link::Operator, &namespace, health, message);
    }

    fn group(&mut self, group: &ProxyGroup, pods: &[Pod]) {
        let name = group.name_any();
        let get = |kind| conditions::get(&group.status.as_ref()?.conditions, kind);
        let control = get(CONTROL_PLANE_READY);
        if let Some(condition) = &control {
            self.add_condition(Link::Credentials, &name, condition);
        }
        if let Some(condition) = get(KEYS_AVAILABLE).filter(|condition| !condition.is_true) {
            self.add(Link::Key, &name, Verdict::Warning, condition.message);
        }
        match get(READY) {
            _ if group.spec.replicas == 0 && group.spec.kind != GroupType::KubeApiserver => {
                let advice = format!(
                    "it has no replicas; run kubectl scale proxygroups.{} {name} --replicas=2",
                    names::API_GROUP
                );
                self.add(Link::Group, &name, Verdict::Broken, advice);
            }
            Some(condition) if Some(&condition) == control.as_ref() => {}
            Some(condition) => self.add_condition(Link::Group, &name, &condition),
            None => self.add(Link::Group, &name, Verdict::Broken, "the operator has not acted on it yet"),
        }
        for pod in pods.iter().filter(|pod| pod.labels().get(names::GROUP_LABEL) == Some(&name)) {
            if let Some(problem) = pod_problem(pod) {
                self.add(Link::Group, &name, if is_ready(pod) { Verdict::Warning } else { Verdict::Broken }, problem);
            }
        }
    }

    fn host(&mut self, host: &TailnetHost) {
        let name = &host.spec.hostname;
        let get = |kind| conditions::get(host.conditions(), kind);
        let (synced, report) = (get(DEVICE_SYNCED), host.report().cloned().unwrap_or_default());
        match &synced {
            Some(condition) if condition.reason == Reason::Synced => {
                self.add(Link::Tags, name, Verdict::Ok, format!("the device has {}", host.spec.tags.join(", ")));
                self.add(Link::Key, name, Verdict::Ok, "it has logged in, and needs no key");
                self.add(Link::Name, name, Verdict::Ok, report.dns_name.unwrap_or_default());
            }
            Some(condition) if !self.about_credentials.contains(&condition.message) => {
                self.add_condition(condition.reason.link(), name, condition);
            }
            _ => {}
        }
        match get(READY) {
            Some(condition) if route::is_on_the_tailnet(&condition) && condition.reason != Reason::NoRelay => {
                let (replica, addresses) = (report.holder.map(|holder| holder.replica), report.addresses.join(", "));
                let by =
                    if host.spec.role().has_device() { replica.unwrap_or_default() } else { "its group".to_owned() };
                self.add(Link::Device, name, Verdict::Ok, format!("{by} runs it, at {addresses}"));
            }
            Some(condition) if Some(&condition) != synced.as_ref() => {
                self.add_condition(condition.reason.link(), name, &condition);
            }
            _ => {}
        }
        if let Some(condition) = get(DNS_READY) {
            self.add_condition(Link::Name, name, &condition);
        }
        if let Some(condition) = get(DIRECT_PATH).filter(|condition| !condition.is_true) {
            self.add(Link::Path, name, Verdict::Warning, condition.message);
        }
        if let Some(FullBuffer { node, limit_bytes }) = &report.full_buffer {
            let fix = if *limit_bytes < FullBuffer::WANTED_BYTES {
                format!("set the sysctl net.core.rmem_max={} there, and restart the pod", FullBuffer::WANTED_BYTES)
            } else {
                "give the pod more CPU".to_owned()
            };
            let cause = format!("node {node} drops UDP datagrams for it, as a buffer of {limit_bytes} bytes is full");
            self.add(Link::Path, name, Verdict::Warning, format!("{cause}, which slows uploads; {fix}"));
        }
        match report.peers {
            Some(peers) if peers.relayed > 0 => {
                let (relayed, all) = (peers.relayed, peers.relayed.saturating_add(peers.direct));
                let fix = "open UDP to the proxies, or give the group a ProxyClass with staticEndpoints or hostNetwork";
                self.add(
                    Link::Path,
                    name,
                    Verdict::Warning,
                    format!("{relayed} of {all} peers use a relay, which is slow; {fix}"),
                );
            }
            Some(peers) => {
                self.add(Link::Path, name, Verdict::Ok, format!("direct, for {} of {0} peers", peers.direct));
            }
            None if host.is_ready() && host.spec.role().has_device() => {
                let hint = "no recent traffic, which can take half a minute to show. If a client cannot connect, run this with --from";
                self.add(Link::Path, name, Verdict::Ok, hint);
            }
            None => {}
        }
    }

    fn add_condition(&mut self, link: Link, subject: &str, condition: &Condition) {
        let health = if condition.is_true { Verdict::of(condition.reason) } else { Verdict::Broken };
        self.add(link, subject, health, &condition.message);
    }
}

/// The problem that the kubelet or the scheduler reports for the pod, with its fix.
fn pod_problem(pod: &Pod) -> Option<String> {
    let (name, status) = (pod.name_any(), pod.status.as_ref()?);
    if let Some(unscheduled) =
        status.conditions.iter().flatten().find(|is| is.type_ == "PodScheduled" && is.status == "False")
    {
        let cause = unscheduled.message.as_deref().unwrap_or_default();
        return Some(format!("pod {name} fits no node ({cause}); loosen its node selector or its requests"));
    }
    let ContainerStatus { state, last_state, image, .. } = status.container_statuses.as_ref()?.first()?;
    let waiting = state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref());
    let ended = last_state.as_ref().and_then(|state| state.terminated.as_ref()?.reason.as_deref());
    match (waiting, ended) {
        (Some(reason), _) if reason.contains("Image") => {
            Some(format!("pod {name} cannot get the image {image}; push it, and set image.repository and image.tag"))
        }
        (_, Some("OOMKilled")) => Some(format!("pod {name} ran out of memory; raise its limit, or add replicas")),
        (Some("CrashLoopBackOff"), _) => {
            Some(format!("pod {name} keeps crashing; see kubectl -n {} logs --previous {name}", pod.namespace()?))
        }
        _ => None,
    }
}
