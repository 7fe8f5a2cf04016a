//! Static endpoints: for each host a NodePort that leads only to the replica that holds it.

pub mod security_rules;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Pod, Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::egress::edge::{node_address, service_name};
use super::status::runs_in;
use super::workload::class::{Choice, overlap};
use crate::crd::conditions::Condition;
use crate::crd::{NodePorts, ProxyClass, ProxyGroup, TailnetHost, names};
use crate::model::Reason;

/// Peers try every endpoint, and each node leads to the same replica.
const NODES_ADVERTISED: usize = 4;
const SERVICE_PORT: i32 = 41641;

pub struct Snapshot {
    pub groups: BTreeMap<String, Arc<ProxyGroup>>,
    /// By group.
    pub class_of: BTreeMap<String, Choice>,
    pub classes: Vec<Arc<ProxyClass>>,
    pub nodes: Vec<Arc<Node>>,
    pub pods: BTreeMap<String, Arc<Pod>>,
    /// The hosts' own Services, by name.
    pub services: BTreeMap<String, Arc<Service>>,
    /// NodePorts that any Service has, or that the API server has lately refused.
    pub taken: BTreeSet<u16>,
    /// The last such refusal.
    pub refusal: Option<String>,
}

#[derive(Default)]
pub struct Path {
    pub objects: Option<(Service, EndpointSlice)>,
    pub endpoints: Vec<String>,
    /// None for a host that was asked for no direct path.
    pub condition: Option<Condition>,
}

pub fn node_port_of(service: &Service) -> Option<u16> {
    service.spec.as_ref()?.ports.as_ref()?.first()?.node_port?.try_into().ok()
}

/// A NodePort that this gives out is added to those taken.
pub fn plan(host: &TailnetHost, snapshot: &mut Snapshot) -> Path {
    let trouble = |reason, advice: String| Path {
        condition: Some(Condition::no(
            reason,
            format!("{advice}. Meanwhile the host serves, through the relay if need be"),
        )),
        ..Path::default()
    };
    let group = &host.spec.group;
    let range = snapshot.groups.get(group).and_then(|group| group.status.as_ref()?.wireguard_ports);
    let Some(port) = host.spec.wireguard_port else {
        let exhausted = || {
            trouble(
                Reason::PortsExhausted,
                format!("every WireGuard port of ProxyGroup {group} is in use; widen its wireguardPorts"),
            )
        };
        return range.filter(|_| host.is_claimed()).map_or_else(Path::default, |_| exhausted());
    };
    let bound = host
        .report()
        .filter(|report| report.observed_generation == host.metadata.generation)
        .and_then(|report| report.wireguard_port);
    let standing = match bound {
        Some(bound) if bound != port => trouble(Reason::PortTaken, format!("UDP port {port} is taken on the replica's network, so the host has {bound}; free it and restart the pod, or change wireguardPorts")).condition,
        _ => Some(Condition::yes(Reason::Assigned, format!("the host has WireGuard port {port}"))),
    };
    let name = service_name("direct", &host.name_any());
    let current = snapshot.services.get(&name).and_then(|service| node_port_of(service));
    let Ok(class) = snapshot.class_of.get(group).cloned().unwrap_or(Ok(None)) else {
        let objects = current.map(|node_port| objects(host, &name, node_port, port, snapshot));
        return Path { objects, endpoints: host.spec.static_endpoints.clone(), condition: standing };
    };
    let Some((class, settings)) = class.as_ref().and_then(|class| Some((class, class.node_ports()?))) else {
        return Path { condition: standing, ..Path::default() };
    };
    if let Some(cause) = overlap(class, &snapshot.classes) {
        return trouble(Reason::PortsOverlap, cause);
    }

    let mut choices = settings.ports.iter().flat_map(|range| range.ports());
    let held = current.filter(|held| choices.clone().any(|choice| choice == *held));
    let Some(node_port) = held.or_else(|| choices.find(|choice| host.is_claimed() && snapshot.taken.insert(*choice)))
    else {
        let refusal = snapshot.refusal.as_ref().map_or(String::new(), |refusal| format!(" ({refusal})"));
        return trouble(
            Reason::NodePortsExhausted,
            format!("no NodePort of ProxyClass {} is free{refusal}; widen its ranges", class.name_any()),
        );
    };
    let addresses = advertised(settings, &snapshot.nodes);
    let no_nodes = || {
        trouble(
            Reason::NoNodes,
            format!("no ready node with an address has the labels that ProxyClass {} selects", class.name_any()),
        )
        .condition
    };
    Path {
        objects: Some(objects(host, &name, node_port, port, snapshot)),
        // Only once the port is really ours.
        endpoints: addresses.iter().filter_map(|address| Some(SocketAddr::new(*address, held?).to_string())).collect(),
        condition: if addresses.is_empty() { no_nodes() } else { standing },
    }
}

fn advertised(settings: &NodePorts, nodes: &[Arc<Node>]) -> Vec<IpAddr> {
    let is_selected = |node: &&Arc<Node>| {
        let conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let unready = conditions.into_iter().any(|condition| condition.type_ == "Ready" && condition.status != "True");
        !unready && settings.selector.iter().flatten().all(|(key, value)| node.labels().get(key) == Some(value))
    };
    let of_type =
        |kind| nodes.iter().filter(is_selected).filter_map(|node| node_address(node, kind)).collect::<BTreeSet<_>>();
    let addresses =
        Some(of_type("ExternalIP")).filter(|external| !external.is_empty()).unwrap_or_else(|| of_type("InternalIP"));
    addresses.into_iter().take(NODES_ADVERTISED).collect()
}

fn objects(host: &TailnetHost, name: &str, node_port: u16, port: u16, snapshot: &Snapshot) -> (Service, EndpointSlice) {
    let owner = host.owner_ref(&()).map(|owner| vec![OwnerReference { block_owner_deletion: None, ..owner }]);
    let labels = [
        (names::DIRECT_LABEL, "true"),
        ("kubernetes.io/service-name", name),
        ("endpointslice.kubernetes.io/managed-by", "direct.tailport.dev"),
    ];
    let metadata = |labels: &[(&str, &str)]| ObjectMeta {
        name: Some(name.to_owned()),
        namespace: host.namespace(),
        labels: Some(labels.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect()),
        owner_references: owner.clone(),
        ..ObjectMeta::default()
    };
    let udp = Some("UDP".to_owned());
    let ports = vec![ServicePort {
        port: SERVICE_PORT,
        node_port: Some(node_port.into()),
        protocol: udp.clone(),
        ..ServicePort::default()
    }];
    let spec = ServiceSpec { type_: Some("NodePort".to_owned()), ports: Some(ports), ..ServiceSpec::default() };
    let service = Service { metadata: metadata(&labels[..1]), spec: Some(spec), status: None };

    // The holder is a proxy's word, so it counts only if it is a pod of the host's own group.
    let pod = host.holder().and_then(|holder| snapshot.pods.get(&holder.replica).filter(|pod| runs_in(holder, pod)));
    let pod = pod.filter(|pod| pod.labels().get(names::GROUP_LABEL) == Some(&host.spec.group));
    let address = pod
        .and_then(|pod| pod.status.as_ref()?.pod_ip.as_ref()?.parse::<IpAddr>().ok())
        .filter(|address| !address.is_loopback());
    let cluster_ip = snapshot.services.get(name).and_then(|service| service.spec.as_ref()?.cluster_ip.as_ref());
    let slice = EndpointSlice {
        metadata: metadata(&labels),
        address_type: if cluster_ip.is_some_and(|address| address.contains(':')) { "IPv6" } else { "IPv4" }.to_owned(),
        ports: Some(vec![EndpointPort { port: Some(port.into()), protocol: udp, ..EndpointPort::default() }]),
        endpoints: address
            .map(|address| Endpoint { addresses: vec![address.to_string()], ..Endpoint::default() })
            .into_iter()
            .collect(),
    };
    (service, slice)
}
