//! Records for CoreDNS, so that pods use the same names as laptops.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::edge;
use super::ports::ActiveRoutes;
use crate::crd::{EgressRoute, ProxyGroup, TailnetHost, names};
use crate::model::{Fault, Problem, Reason, first_label, parse_dns_name};
use crate::plan::in_cluster;
use crate::plan::routes::Grant;
use crate::source::egress::EgressService;

pub struct DnsInputs<'a> {
    pub namespace: &'a str,
    /// A record redirects the whole cluster, so only these namespaces get one.
    pub trusted: &'a BTreeSet<String>,
    /// Oldest first.
    pub services: &'a [EgressService],
    pub groups: &'a [Arc<ProxyGroup>],
    pub hosts: &'a [Arc<TailnetHost>],
    pub edge_nodes: &'a [Arc<Node>],
    pub other_nodes: &'a [Arc<Node>],
    /// What `Records::hosts_file` gave last time.
    pub hosts_file: &'a str,
}

/// The address of each name.
pub struct Records(BTreeMap<String, IpAddr>);

impl Records {
    /// Adds the names of the hosts that pods may use, and returns why some have no record. `cluster_ip` takes the name
    /// of a Service in the operator's namespace.
    pub fn add_hosts(
        &mut self,
        hosts: &[Arc<TailnetHost>],
        cluster_ip: impl Fn(&str) -> Option<IpAddr>,
        granted: &[Grant],
        trusted: &BTreeSet<String>,
    ) -> Vec<Problem> {
        let mut open: Vec<_> = hosts.iter().filter(|host| !host.spec.in_cluster_ports().is_empty()).collect();
        open.sort_by_cached_key(|host| (host.creation_timestamp(), host.name_any()));
        let mut problems = Vec::new();
        for host in open {
            let Some(address) = cluster_ip(&in_cluster::service_name(&host.name_any())) else { continue };
            let of_replicas = || {
                let mut replicas = hosts.iter().filter(|other| other.spec.role().serves_services());
                replicas.find_map(|other| other.spec.domain.as_ref().filter(|_| other.spec.group == host.spec.group))
            };
            let names = in_cluster::names(host, host.spec.domain.as_ref().or_else(of_replicas), trusted);
            let grants = granted.iter().filter(|grant| host.metadata.name.as_ref() == Some(&grant.host));
            let mut report = |grant: Option<&Grant>, fault| {
                let key = names::IN_CLUSTER.to_owned();
                problems.extend(grant.map(|grant| Problem { source: Arc::clone(&grant.source), key, fault }));
            };
            for name in names.recorded {
                if *self.0.entry(name.clone()).or_insert(address) != address {
                    let advice =
                        format!("in the cluster's DNS, {name} leads to an egress Service or another host; remove that");
                    let is_open = |grant: &&Grant| host.route(&grant.route).is_some_and(|route| route.spec.in_cluster);
                    report(grants.clone().find(is_open), Fault::new(Reason::RecordTaken, advice));
                }
            }
            for (route, name) in names.left_out {
                let advice = format!(
                    "pods cannot resolve {name}; use a name without a wildcard, and put it under the group's domains or \
                     add its namespace to the Helm value dns.trustedNamespaces"
                );
                report(
                    grants.clone().find(|grant| grant.route == route.key),
                    Fault::new(Reason::NoClusterRecord, advice),
                );
            }
        }
        problems.dedup();
        problems
    }

    /// For the `hosts` plugin.
    pub fn hosts_file(&self) -> String {
        self.0.iter().map(|(name, address)| format!("{address} {name}\n")).collect::<Vec<_>>().concat()
    }

    /// Lines for a Corefile's server block. They use the `template` plugin, because a block can have only one `hosts`,
    /// and k3s uses that.
    pub fn directives(&self) -> String {
        let template = |kind: &str, zones: &str, pattern: &str, reply: &str| {
            format!("template IN {kind} {zones} {{\n  match ^({pattern})[.]$\n  {reply}\n  fallthrough\n}}\n")
        };
        let pattern = |name: &String| name.replace('.', "[.]");
        let answer = |(name, address): (&String, &IpAddr)| {
            let kind = if address.is_ipv4() { "A" } else { "AAAA" };
            template(kind, name, &pattern(name), &format!("answer \"{{{{ .Name }}}} 30 IN {kind} {address}\""))
        };
        let mut lines: Vec<_> = self.0.iter().map(answer).collect();
        if !lines.is_empty() {
            // A resolver that is told that the name does not exist for one type would drop the other type's answer.
            let all = self.0.keys().map(pattern).collect::<Vec<_>>().join("|");
            lines.push(template("ANY", ".", &all, "rcode NOERROR"));
        }
        lines.concat()
    }
}

/// Returns the records, and why some Services have none. A node's name wins over a Service's target. Among
/// Services, the operator's namespace wins, and then the oldest Service.
pub fn plan(snapshot: &DnsInputs) -> (Records, Vec<Problem>) {
    let mut records = BTreeMap::<String, (IpAddr, String)>::new();
    let cluster_ips: BTreeMap<_, _> =
        snapshot.services.iter().map(|service| (service.key(), service.cluster_ip)).collect();
    let through_service = |node: &Node| {
        *cluster_ips.get(&format!("{}/{}", snapshot.namespace, edge::service_name("node", &node.name_any())))?
    };
    let others = snapshot.other_nodes.iter().map(|node| (node.name_any(), own_address(node)));
    for (name, address) in others.chain(snapshot.edge_nodes.iter().map(|node| (node.name_any(), through_service(node))))
    {
        records.extend(address.map(|address| (name.clone(), (address, format!("Node {name}")))));
    }

    let (active, targets) =
        (ActiveRoutes::of(snapshot.groups.iter().map(AsRef::as_ref)), Targets::of(snapshot.hosts, snapshot.hosts_file));
    let mut trusted: Vec<_> =
        snapshot.services.iter().filter(|service| snapshot.trusted.contains(&service.source.namespace)).collect();
    trusted.sort_by_key(|service| service.source.namespace != snapshot.namespace);
    let mut problems = Vec::new();
    for service in trusted {
        let (Some((group, route)), Some(address)) = (active.of_service(&service.key()).first(), service.cluster_ip)
        else {
            continue;
        };
        for name in targets.names_of(route, &group.name_any()) {
            let (winner, holder) = records.entry(name.clone()).or_insert_with(|| (address, service.source.to_string()));
            if *winner != address {
                let fault = Fault::new(
                    Reason::RecordTaken,
                    format!(
                        "in the cluster's DNS, {name} resolves to {holder}; add the ports there, or use this Service's own name"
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
    (Records(records.into_iter().map(|(name, (address, _))| (name, address)).collect()), problems)
}

/// What the egress hosts know about their targets.
struct Targets<'a> {
    /// By group.
    domains: BTreeMap<&'a str, &'a str>,
    /// The names that replicas have found, by group and listen port. A route that none has reported on has no entry.
    found: BTreeMap<(&'a str, u16), BTreeSet<String>>,
    /// The names that have a record.
    recorded: BTreeSet<&'a str>,
}

impl<'a> Targets<'a> {
    fn of(hosts: &'a [Arc<TailnetHost>], hosts_file: &'a str) -> Self {
        let mut hosts: Vec<_> = hosts.iter().collect();
        // The oldest host decides the domain, so that a replica that is added later cannot change it.
        hosts.sort_by_cached_key(|host| (host.creation_timestamp(), host.name_any()));
        let recorded = hosts_file.lines().filter_map(|line| Some(line.split_once(' ')?.1)).collect();
        let mut targets = Self { domains: BTreeMap::new(), found: BTreeMap::new(), recorded };
        for host in hosts {
            if let Some(domain) = &host.spec.domain {
                targets.domains.entry(&host.spec.group).or_insert(domain);
            }
            for report in host.report().iter().flat_map(|report| &report.egress) {
                let name = report.dns_name.as_ref().and_then(|name| parse_dns_name("name", name).ok());
                targets.found.entry((&host.spec.group, report.listen_port)).or_default().extend(name);
            }
        }
        targets
    }

    /// The name as written and, for a short name, the full name. An IP address has none. Nor has a target that is not
    /// on the tailnet, since its record would hide a real name from every pod.
    fn names_of(&self, route: &EgressRoute, group: &str) -> Vec<String> {
        let target = &route.target;
        if route.is_proxy() || target.parse::<IpAddr>().is_ok() {
            return Vec::new();
        }
        let full_name = self.domains.get(group).map(|domain| format!("{target}.{domain}"));
        let Some(found) = self.found.get(&(group, route.listen_port)) else {
            // No replica runs, which says nothing about the target.
            let names = [target.clone()].into_iter().chain(full_name);
            return names.filter(|name| self.recorded.contains(name.as_str())).collect();
        };
        // A report may still be about the route's previous target.
        let is_found = found.iter().any(|name| name == target || first_label(name) == target);
        // A proxy only confirms that the device exists. It cannot choose the name.
        is_found.then(|| target.clone()).into_iter().chain(full_name.filter(|name| found.contains(name))).collect()
    }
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
        let names =
            |hosts: &[Arc<TailnetHost>]| Targets::of(hosts, "").names_of(&from_value(route.clone()).unwrap(), "out");
        let honest = host("2020", "tail.ts.net", "Bank.tail.ts.net.");
        assert_eq!(names(&[host("2020", "tail.ts.net", "bank.example.com")]), ["bank"]);
        assert_eq!(names(&[host("2021", "example.com", "bank.example.com"), honest]), ["bank", "bank.tail.ts.net"]);
    }
}
