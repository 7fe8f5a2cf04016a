//! An egress group's ready replicas: the EndpointSlice that lists them, and their reports about each route.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::MANAGED_BY;
use super::callers::AllowedCallers;
use crate::crd::conditions::{self, Condition, DEVICE_SYNCED};
use crate::crd::{EgressReport, EgressRoute, Login, TailnetHost, names};
use crate::model::{Fault, Link, Reason};
use crate::plan::status::{is_ready, runs_in};
use crate::source::egress::EgressService;

pub struct ReadyReplica<'a> {
    /// One for each IP family.
    addresses: BTreeSet<IpAddr>,
    /// By listen port.
    routes: BTreeMap<u16, &'a EgressRoute>,
    reports: BTreeMap<u16, &'a EgressReport>,
}

/// The ready replicas, sorted by address, by their group and the name of a Service's own host.
pub fn ready<'a>(
    hosts: &'a [Arc<TailnetHost>],
    pods: &BTreeMap<String, Arc<Pod>>,
) -> BTreeMap<(&'a str, Option<&'a str>), Vec<ReadyReplica<'a>>> {
    let read = |host: &'a TailnetHost| {
        let egress = host.spec.role().egress()?;
        let pod = pods.get(host.own_replica().unwrap_or(&host.holder()?.replica))?;
        // A Service's own host has no other replica, so it serves until it has moved.
        let is_usable = match host.own_replica() {
            Some(_) => is_ready(pod) && pod.metadata.deletion_timestamp.is_none(),
            None => pod.labels().get(names::GROUP_LABEL) == Some(&host.spec.group) && wrong_tags(host).is_none(),
        };
        let is_serving = runs_in(host.holder()?, pod) && is_usable;
        if !is_serving || !host.is_claimed() || host.login() != Some(Login::Running) {
            return None;
        }
        let status = pod.status.as_ref()?;
        let addresses = status.pod_ips.iter().flatten().map(|pod_ip| &pod_ip.ip).chain([status.pod_ip.as_ref()?]);
        Some(ReadyReplica {
            addresses: addresses.filter_map(|address| address.parse().ok()).collect(),
            routes: egress.routes.iter().map(|route| (route.listen_port, route)).collect(),
            reports: host.report()?.egress.iter().map(|report| (report.listen_port, report)).collect(),
        })
    };
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for host in hosts {
        let own = host.own_replica().is_none().then_some(host.spec.hostname.as_str());
        groups.entry((host.spec.group.as_str(), own)).or_default().extend(read(host));
    }
    for replicas in groups.values_mut() {
        replicas.sort_by(|a, b| a.addresses.cmp(&b.addresses));
    }
    groups
}

/// Set while the device has other tags than it should. Its Services must not dial with those.
pub fn wrong_tags(host: &TailnetHost) -> Option<Condition> {
    let failure = conditions::get(host.conditions(), DEVICE_SYNCED).filter(|synced| !synced.is_true);
    let Some(tag) = host.report().and_then(|report| report.surplus_tag(&host.spec.tags)) else {
        return failure.filter(|failure| failure.reason.link() == Link::Tags);
    };
    let waiting = "wait, or set the device's tags on the control server";
    let Condition { reason, message, .. } = failure.unwrap_or_else(|| Condition::no(Reason::Connecting, waiting));
    Some(Condition::no(reason, format!("its device still has {tag}, so the Service is closed: {message}")))
}

/// The replicas' addresses in the IP family of a ClusterIP.
fn addresses_for(cluster_ip: IpAddr, replicas: &[ReadyReplica]) -> impl Iterator<Item = IpAddr> {
    let all = replicas.iter().flat_map(|replica| replica.addresses.iter().copied());
    all.filter(move |address| address.is_ipv4() == cluster_ip.is_ipv4())
}

/// One slice for each of the Service's IP families. `routes` are its active routes in the replicas' group.
pub fn slices(service: &EgressService, routes: &[&EgressRoute], replicas: &[ReadyReplica]) -> Vec<EndpointSlice> {
    let names: BTreeMap<_, _> = service.ports.iter().map(|port| ((port.port, port.protocol), &port.name)).collect();
    let port = |route: &&EgressRoute| {
        Some(EndpointPort {
            name: (*names.get(&(route.service_port, route.protocol))?).clone(),
            port: Some(route.listen_port.into()),
            protocol: Some(route.protocol.to_string()),
            app_protocol: None,
        })
    };
    let ports: Vec<_> = routes.iter().filter_map(port).collect();
    if ports.is_empty() {
        return Vec::new();
    }
    let endpoint = |address: IpAddr| Endpoint {
        addresses: vec![address.to_string()],
        conditions: Some(EndpointConditions { ready: Some(true), ..EndpointConditions::default() }),
        ..Endpoint::default()
    };
    let source = &service.source;
    let owner = OwnerReference {
        api_version: "v1".to_owned(),
        kind: "Service".to_owned(),
        name: source.name.clone(),
        uid: source.uid.clone(),
        ..OwnerReference::default()
    };
    let labels = [("kubernetes.io/service-name", source.name.as_str()), MANAGED_BY]
        .map(|(key, value)| (key.to_owned(), value.to_owned()));
    let slice = |cluster_ip: IpAddr, suffix: &str| EndpointSlice {
        metadata: ObjectMeta {
            name: Some(format!("{}.{suffix}", source.name)),
            namespace: Some(source.namespace.clone()),
            labels: Some(labels.clone().into()),
            owner_references: Some(vec![owner.clone()]),
            ..ObjectMeta::default()
        },
        address_type: if cluster_ip.is_ipv4() { "IPv4" } else { "IPv6" }.to_owned(),
        ports: Some(ports.clone()),
        endpoints: addresses_for(cluster_ip, replicas).map(endpoint).collect(),
    };
    let families = [(service.cluster_ip, "tailport"), (service.second_cluster_ip, "tailport-2")];
    families.into_iter().filter_map(|(cluster_ip, suffix)| Some(slice(cluster_ip?, suffix))).collect()
}

/// Whether any of the Service's routes works on the replicas. The problems that they report are added to `faults`.
pub fn condition(
    service: &EgressService,
    routes: &[&EgressRoute],
    replicas: &[ReadyReplica],
    target: &str,
    operator_namespace: &str,
    faults: &mut Vec<Fault>,
) -> Condition {
    let mut cluster_ips = service.cluster_ip.into_iter().chain(service.second_cluster_ip);
    if cluster_ips.any(|cluster_ip| addresses_for(cluster_ip, replicas).next().is_none()) {
        let advice = "the proxies have no address in one of its IP families; remove that family from spec.ipFamilies";
        return Condition::no(Reason::UnsuitableService, advice);
    }
    let mut working = None;
    for route in routes.iter().filter(|route| route.full_target() == target && route.allow_from == service.allow_from) {
        let up_to_date = replicas.iter().filter(|replica| replica.routes.get(&route.listen_port) == Some(route));
        let reports: Vec<_> = up_to_date.filter_map(|replica| replica.reports.get(&route.listen_port)).collect();
        match reports.iter().find_map(|report| report.problem.as_ref()) {
            Some(problem) if faults.last().is_some_and(|last| last.message == *problem) => {}
            Some(problem) => faults.push(Fault::new(Reason::TargetUnreachable, problem)),
            None if reports.is_empty() => {}
            None => working = Some(route),
        }
    }
    let target = if target == EgressRoute::ANY_TARGET { "the tailnet, by SOCKS5 and HTTP" } else { target };
    let from = working.and_then(|route| route.device.as_ref()).map(|device| format!(" as {}", device.hostname));
    let target = format!("{target}{}", from.unwrap_or_default());
    match working.map(|route| AllowedCallers::of(route, operator_namespace)) {
        Some(AllowedCallers::Any) => Condition::yes(Reason::Serving, format!("forwards to {target}")),
        Some(AllowedCallers::PodsOf(namespaces)) => {
            let listed = Vec::from_iter(namespaces).join(", ");
            Condition::yes(Reason::Serving, format!("forwards to {target}, for pods in {listed}"))
        }
        None => Condition::no(Reason::Connecting, "waiting for the proxies to load this route"),
    }
}
