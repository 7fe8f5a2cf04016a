//! Records for CoreDNS's `hosts` plugin, so that pods use the same names as laptops.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{edge, egress};
use crate::crd::{EgressRoute, ProxyGroup, TailnetHost, names};
use crate::model::{Fault, Problem, parse_dns_name};
use crate::source::egress::EgressService;

pub struct Snapshot<'a> {
    pub namespace: &'a str,
    /// A record redirects the whole cluster, so only these namespaces get one.
    pub trusted: &'a BTreeSet<String>,
    /// Oldest first.
    pub services: &'a [EgressService],
    pub groups: &'a [Arc<ProxyGroup>],
    pub hosts: &'a [Arc<TailnetHost>],
    pub edge_nodes: &'a [Arc<Node>],
    pub other_nodes: &'a [Arc<Node>],
}

/// The hosts file, and why some Services are not in it. A node's name beats a Service's target. Among
/// Services the operator's namespace wins, and then the oldest.
pub fn plan(snapshot: &Snapshot) -> (String, Vec<Problem>) {
    let mut records = BTreeMap::<String, (IpAddr, String)>::new();
    for node in snapshot.other_nodes {
        records
            .extend(own_address(node).map(|address| (node.name_any(), (address, format!("Node {}", node.name_any())))));
    }
    for node in snapshot.edge_nodes {
        let key = format!("{}/{}", snapshot.namespace, edge::service_name("node", &node.name_any()));
        let address =
            snapshot.services.iter().find(|service| service.key() == key).and_then(|service| service.cluster_ip);
        records.extend(address.map(|address| (node.name_any(), (address, format!("Node {}", node.name_any())))));
    }

    let mut trusted: Vec<_> =
        snapshot.services.iter().filter(|service| snapshot.trusted.contains(&service.source.namespace)).collect();
    trusted.sort_by_key(|service| service.source.namespace != snapshot.namespace);
    let mut problems = Vec::new();
    for service in trusted {
        let in_force =
            snapshot.groups.iter().find_map(|group| Some((group, egress::routes_of(group, service).next()?)));
        let Some(((group, route), address)) = in_force.zip(service.cluster_ip) else { continue };
        for name in names_of(route, &group.name_any(), snapshot.hosts) {
            let (winner, holder) = records.entry(name.clone()).or_insert_with(|| (address, service.source.to_string()));
            if *winner != address {
                let fault = Fault::new(
                    "RecordTaken",
                    format!(
                        "in the cluster's DNS, {name} leads to {holder}; add the ports there, or use this Service's own name"
                    ),
                );
                problems.push(Problem {
                    source: Arc::clone(&service.source),
                    key: names::TAILNET_TARGET.to_owned(),
                    fault,
                });
            }
        }
    }
    (
        records
            .into_iter()
            .flat_map(|(name, (address, _))| [address.to_string(), " ".to_owned(), name, "\n".to_owned()])
            .collect(),
        problems,
    )
}

/// The target as it is written and, for a short name, in full. An address is no name.
fn names_of(route: &EgressRoute, group: &str, hosts: &[Arc<TailnetHost>]) -> Vec<String> {
    if route.target.parse::<IpAddr>().is_ok() {
        return Vec::new();
    }
    let reports = hosts
        .iter()
        .filter(|host| host.spec.group == group)
        .filter_map(|host| host.report())
        .flat_map(|report| &report.egress);
    // This is a proxy's word, so it must be a name, and the target's.
    let reported = reports
        .filter(|report| report.listen_port == route.listen_port)
        .filter_map(|report| parse_dns_name("name", report.dns_name.as_ref()?).ok());
    let in_full = reported.filter(|name| name.split_once('.').is_some_and(|(short, _)| short == route.target)).min();
    [route.target.clone()].into_iter().chain(in_full).collect()
}

fn own_address(node: &Node) -> Option<IpAddr> {
    edge::node_address(node, "InternalIP").or_else(|| edge::node_address(node, "ExternalIP"))
}
