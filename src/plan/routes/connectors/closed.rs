//! What a Connector keeps closed, although it is in its routes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Service};

use crate::model::subnet::{ALL_PORTS, ClosedPorts, Subnets, is_public};
use crate::model::{Listener, PortSpan, Protocol};
use crate::plan::routes::Planner;

/// For each of a host's two lists. It keeps the TailnetHost well below etcd's size limit.
const MAX_RANGES: usize = 4000;

/// The addresses of the cluster's nodes, and the ranges of its pods as far as they are declared.
#[derive(Clone, Default)]
pub struct NodeNetwork {
    addresses: Vec<IpAddr>,
    pod_ranges: Vec<IpNet>,
}

impl NodeNetwork {
    pub fn new(nodes: &[Arc<Node>], pod_ranges: &[IpNet]) -> Self {
        let addresses = nodes.iter().filter_map(|node| node.status.as_ref()?.addresses.as_ref()).flatten();
        let of_nodes = nodes.iter().filter_map(|node| node.spec.as_ref()?.pod_cidrs.as_ref()).flatten();
        Self {
            addresses: addresses.filter_map(|entry| entry.address.parse().ok()).collect(),
            pod_ranges: of_nodes.filter_map(|range| range.parse().ok()).chain(pod_ranges.iter().copied()).collect(),
        }
    }
}

/// The ports of one namespace's addresses.
type Destinations = BTreeSet<(IpAddr, Listener)>;

impl Planner<'_> {
    /// The public addresses of nodes and pods. Many network plugins declare no pod range, so the usual block around
    /// each endpoint counts too, and so does the IPv6 subnet of each node.
    pub(super) fn public_cluster_ranges(&self) -> Vec<IpNet> {
        let NodeNetwork { addresses, pod_ranges } = &self.snapshot.nodes;
        let block = |address: IpAddr, length| IpNet::new(address, if address.is_ipv4() { length } else { 64 }).ok();
        let of_nodes = addresses.iter().filter_map(|address| block(*address, 32));
        let pods = self.snapshot.catalog.pod_addresses().filter(|pod| is_public(*pod) && !addresses.contains(pod));
        let ranges = of_nodes.chain(pods.filter_map(|pod| block(pod, 24))).chain(pod_ranges.iter().copied());
        at_most(MAX_RANGES, ranges.filter(|range| is_public(range.addr())).collect())
    }

    /// Every way through `subnets` to an exposed port: its pods, and each Service and NodePort that leads to them.
    /// `kept` stays closed too.
    pub(super) fn closed_ports(&self, subnets: &Subnets, kept: ClosedPorts) -> ClosedPorts {
        let (mut by_namespace, mut closed) = (BTreeMap::<&str, Destinations>::new(), kept);
        for port in self.exposed.ports.iter().map(|exposed| &exposed.port) {
            let at = |end: &SocketAddr| {
                (end.ip(), Listener::for_range(port.range.unwrap_or(PortSpan::one(end.port())), port.protocol))
            };
            by_namespace.entry(&port.service.0).or_default().extend(port.endpoints.iter().map(at));
        }
        let nodes = covering(self.snapshot.nodes.addresses.iter().copied().filter(|node| subnets.reaches(*node)));
        for (key, service) in self.snapshot.catalog.services() {
            let Some(destinations) = by_namespace.get_mut(key.0.as_str()) else { continue };
            for port in service.spec.iter().flat_map(|spec| spec.ports.iter().flatten()) {
                let protocol = Protocol::from_name(port.protocol.as_deref().unwrap_or("TCP"));
                let is_exposed =
                    |protocol: &_| self.exposed.find(&self.pod_port(key.clone(), port, *protocol)).is_some();
                let Some(protocol) = protocol.filter(is_exposed) else { continue };
                let listener = |number: i32| Some(Listener::new(number.try_into().ok()?, protocol));
                destinations.extend(addresses_of(service).filter_map(|address| Some((address, listener(port.port)?))));
                if let Some(node_port) = port.node_port.and_then(listener).filter(|_| !nodes.is_empty()) {
                    closed.entry(node_port.to_string()).or_default().extend(&nodes);
                }
            }
        }
        let mut namespaces: Vec<_> = by_namespace.into_values().collect();
        for destinations in &mut namespaces {
            destinations.retain(|(address, _)| subnets.reaches(*address));
        }
        namespaces.sort_by_key(Destinations::len);
        // The namespaces with the most ports lose all ports of those addresses, so that no other pays for them.
        let mut room = MAX_RANGES;
        for destinations in namespaces {
            let fits = room.checked_sub(destinations.len()).inspect(|rest| room = *rest).is_some();
            for (address, listener) in destinations {
                let key = if fits { listener.to_string() } else { ALL_PORTS.to_owned() };
                closed.entry(key).or_default().push(address.into());
            }
        }
        closed.into_iter().map(|(key, ranges)| (key, at_most(MAX_RANGES, ranges))).collect()
    }
}

/// kube-proxy leads a pod's traffic for any of these to the Service.
fn addresses_of(service: &Service) -> impl Iterator<Item = IpAddr> {
    let of_spec = service.spec.iter().flat_map(|spec| {
        spec.cluster_ip.iter().chain(spec.cluster_ips.iter().flatten()).chain(spec.external_ips.iter().flatten())
    });
    let balancers = service.status.iter().filter_map(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    of_spec.chain(balancers.flatten().filter_map(|entry| entry.ip.as_ref())).filter_map(|text| text.parse().ok())
}

/// One range for each IP family.
fn covering(addresses: impl Iterator<Item = IpAddr>) -> Vec<IpNet> {
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.map(IpNet::from).partition(|range| range.addr().is_ipv4());
    [at_most(1, v4), at_most(1, v6)].concat()
}

/// Widens the ranges until there are few enough.
fn at_most(limit: usize, mut ranges: Vec<IpNet>) -> Vec<IpNet> {
    loop {
        ranges = IpNet::aggregate(&ranges);
        if ranges.len() <= limit {
            return ranges;
        }
        let longest = ranges.iter().map(IpNet::prefix_len).max();
        let widen = |range: &IpNet| range.supernet().filter(|_| Some(range.prefix_len()) == longest).unwrap_or(*range);
        ranges = ranges.iter().map(widen).collect();
    }
}
