//! Records for CoreDNS's `hosts` plugin, so that pods use the same names as laptops.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::edge;
use crate::crd::{EgressRoute, ProxyGroup, TailnetHost, names};
use crate::model::{Fault, Problem, Reason, parse_dns_name};
use crate::plan::egress;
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
                    Reason::RecordTaken,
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
    let members = hosts.iter().filter(|host| host.spec.group == group);
    // The oldest, so that a replica that is added later cannot bring another domain.
    let oldest = members
        .clone()
        .filter(|host| host.spec.domain.is_some())
        .min_by_key(|host| (host.creation_timestamp(), host.name_any()));
    let in_full = oldest.and_then(|host| Some(format!("{}.{}", route.target, host.spec.domain.as_ref()?)));
    // A proxy only confirms that the device exists. It has no say in the name.
    let mut reports = members.filter_map(|host| host.report()).flat_map(|report| &report.egress);
    let confirmed = in_full.filter(|name| {
        reports.any(|report| {
            report.listen_port == route.listen_port
                && report
                    .dns_name
                    .as_ref()
                    .is_some_and(|reported| parse_dns_name("name", reported).as_ref() == Ok(name))
        })
    });
    [route.target.clone()].into_iter().chain(confirmed).collect()
}

fn own_address(node: &Node) -> Option<IpAddr> {
    edge::node_address(node, "InternalIP").or_else(|| edge::node_address(node, "ExternalIP"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_proxy_cannot_choose_the_domain_of_a_record() {
        let route = json!({"service": "a/b", "servicePort": 1, "protocol": "TCP", "listenPort": 2, "target": "bank", "targetPort": 1});
        let host = |created: &str, domain: &str, reported: &str| {
            let spec = json!({"hostname": "out", "group": "out", "tags": [], "owner": "op", "domain": domain});
            let proxy = json!({"login": "Running", "egress": [{"listenPort": 2, "dnsName": reported}]});
            let metadata = json!({"name": "out", "creationTimestamp": format!("{created}-01-01T00:00:00Z")});
            Arc::new(from_value(json!({"metadata": metadata, "spec": spec, "status": {"proxy": proxy}})).unwrap())
        };
        let names = |hosts: &[Arc<TailnetHost>]| names_of(&from_value(route.clone()).unwrap(), "out", hosts);
        let honest = host("2020", "tail.ts.net", "Bank.tail.ts.net.");
        assert_eq!(names(&[host("2020", "tail.ts.net", "bank.example.com")]), ["bank"]);
        assert_eq!(names(&[host("2021", "example.com", "bank.example.com"), honest]), ["bank", "bank.tail.ts.net"]);
    }
}
