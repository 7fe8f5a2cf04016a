//! What lets pods use a host: a Service, an EndpointSlice for each replica that serves it, and its names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::status::runs_in;
use crate::crd::{InClusterPort, TailnetHost, names};
use crate::model::{Hostname, Route, digest};

pub fn service_name(host: &str) -> String {
    let label = if host.contains('.') { format!("{:016x}", digest(&[host])) } else { host.to_owned() };
    Hostname::for_service("tailport-host", &label).to_string()
}

fn metadata(host: &TailnetHost, name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        namespace: host.namespace(),
        labels: Some([(names::IN_CLUSTER_LABEL.to_owned(), "true".to_owned())].into()),
        owner_references: host.owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    }
}

/// None unless pods may use the host.
pub fn service(host: &TailnetHost) -> Option<Service> {
    let port = |port: u16| ServicePort { name: Some(format!("tcp-{port}")), port: port.into(), ..<_>::default() };
    let ports: Vec<_> = host.spec.in_cluster_ports().into_iter().map(port).collect();
    let spec = (!ports.is_empty()).then(|| ServiceSpec { ports: Some(ports), ..ServiceSpec::default() })?;
    Some(Service { metadata: metadata(host, service_name(&host.name_any())), spec: Some(spec), status: None })
}

/// `replicas` are the hosts on which replicas serve Tailscale Services.
pub fn slices(
    host: &TailnetHost,
    cluster_ip: IpAddr,
    replicas: &[&TailnetHost],
    pods: &BTreeMap<String, Arc<Pod>>,
) -> Vec<EndpointSlice> {
    let slice = |runner: &TailnetHost, ports: &[InClusterPort]| {
        let (holder, service) = (runner.holder().filter(|_| !ports.is_empty())?, service_name(&host.name_any()));
        let pod = pods.get(&holder.replica).filter(|pod| runs_in(holder, pod))?;
        let is_of_group = pod.labels().get(names::GROUP_LABEL) == Some(&host.spec.group);
        let mut addresses = pod.status.as_ref()?.pod_ips.iter().flatten().filter_map(|it| it.ip.parse::<IpAddr>().ok());
        let address = addresses.find(|address| address.is_ipv4() == cluster_ip.is_ipv4() && is_of_group)?;
        let port = |&InClusterPort { port, listen_port }: &InClusterPort| EndpointPort {
            name: Some(format!("tcp-{port}")),
            port: Some(listen_port.into()),
            ..EndpointPort::default()
        };
        let mut metadata = metadata(host, format!("{service}.{}", holder.replica));
        metadata.labels.get_or_insert_default().extend([
            ("kubernetes.io/service-name".to_owned(), service),
            ("endpointslice.kubernetes.io/managed-by".to_owned(), "in-cluster.tailport.dev".to_owned()),
        ]);
        Some(EndpointSlice {
            metadata,
            address_type: if address.is_ipv4() { "IPv4" } else { "IPv6" }.to_owned(),
            ports: Some(ports.iter().map(port).collect()),
            endpoints: vec![Endpoint { addresses: vec![address.to_string()], ..Endpoint::default() }],
        })
    };
    if host.spec.role().has_device() {
        return Vec::from_iter(host.report().and_then(|report| slice(host, &report.in_cluster)));
    }
    let of_replica =
        |replica: &&TailnetHost| slice(replica, &replica.report()?.services.get(&host.name_any())?.in_cluster);
    replicas.iter().filter_map(of_replica).collect()
}

/// A host's names for the cluster's DNS.
#[derive(Default)]
pub struct Names<'a> {
    pub recorded: BTreeSet<String>,
    /// A record redirects the whole cluster, so a name needs an owner or a trusted namespace. A wildcard gets none.
    pub left_out: Vec<(&'a Route, &'a String)>,
}

/// `magic_domain` is the tailnet's.
pub fn names<'a>(host: &'a TailnetHost, magic_domain: Option<&String>, trusted: &BTreeSet<String>) -> Names<'a> {
    let (spec, owned, mut names) = (&host.spec, host.spec.names(), Names::default());
    let magic = magic_domain.map(|domain| format!("{}.{domain}", spec.hostname));
    // A host whose name is taken on the tailnet must not get the other device's pods.
    names.recorded.extend(magic.filter(|name| host.report().is_some_and(|it| it.dns_name.as_ref() == Some(name))));
    names.recorded.extend(spec.active_names().filter(|name| name.implied).map(|name| name.name.clone()));
    for route in spec.routes.iter().filter(|route| route.spec.in_cluster) {
        for (name, set) in route.spec.dns_names() {
            let is_trusted = route.source_of(set).namespace.as_ref().is_some_and(|own| trusted.contains(own));
            if !name.starts_with('*') && (owned.owns(name) || is_trusted) {
                names.recorded.insert(name.clone());
            } else if !names.recorded.contains(name) {
                names.left_out.push((route, name));
            }
        }
    }
    names
}
