//! An egress Service for each node that the cluster can reach only over the tailnet.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ConfigMap, Node, Service, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use crate::crd::names;
use crate::model::{Hostname, digest, parse_port, quote};

pub const KUBELET_PORT: u16 = 10250;
const PORT_PREFIX: &str = "dnat-";

/// From the Service's port to the node's.
pub type Ports = BTreeMap<u16, u16>;

/// The name of the Service for a node or a host.
pub fn service_name(prefix: &str, node: &str) -> String {
    // A Service's name has no dots, and a.b must not become a-b.
    let label = if node.contains('.') {
        format!("{}-{:08x}", node.replace('.', "-"), digest(&[node]) >> 32)
    } else {
        node.to_owned()
    };
    Hostname::for_service(prefix, &label).to_string()
}

pub fn node_address(node: &Node, kind: &str) -> Option<IpAddr> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    addresses.iter().filter(|address| address.type_ == kind).find_map(|address| address.address.parse().ok())
}

/// Parses `<port>[:<target port>]` entries from all values. Also returns a message for each entry that it skips.
pub fn read_ports(config_map: Option<&ConfigMap>) -> (Ports, Vec<String>) {
    let values = config_map.and_then(|config_map| config_map.data.as_ref()).into_iter().flat_map(|data| data.values());
    let lines = values.flat_map(|value| value.lines()).map(|line| line.split('#').next().unwrap_or_default());
    let (mut ports, mut problems) = (Ports::new(), Vec::new());
    for line in lines.map(|line| line.split(':').map(str::trim).collect::<Vec<_>>().join(":")) {
        for entry in line.split([',', ';', ' ', '\t', '\u{feff}']).filter(|entry| !entry.is_empty()) {
            let (port, target) = entry.split_once(':').unwrap_or((entry, entry));
            let added = parse_port(port).and_then(|port| match (parse_port(target)?, ports.get(&port)) {
                (target, Some(earlier)) if *earlier != target => {
                    Err(format!("port {port} already forwards to {earlier}; keep one"))
                }
                (target, _) => Ok(ports.insert(port, target)),
            });
            problems.extend(added.err().map(|cause| format!("{} is skipped: {cause}", quote(entry))));
        }
    }
    // A Service must have at least one port.
    if ports.is_empty() {
        ports.insert(KUBELET_PORT, KUBELET_PORT);
    }
    (ports, problems)
}

/// The wanted Service for a node. Ports without `PORT_PREFIX` were added by others, and win a conflict.
pub fn service(node: &str, current: Option<&Service>, ports: &Ports, group: Option<&str>) -> Service {
    let mut service = current.cloned().unwrap_or_default();
    service.metadata.name = Some(service_name("node", node));
    service.labels_mut().insert(names::EDGE_NODE_LABEL.to_owned(), "true".to_owned());
    service.annotations_mut().insert(names::TAILNET_TARGET.to_owned(), node.to_owned());
    match group {
        Some(group) => service.annotations_mut().insert(names::PROXY_GROUP.to_owned(), group.to_owned()),
        None => service.annotations_mut().remove(names::PROXY_GROUP),
    };

    let list = service.spec.get_or_insert_default().ports.get_or_insert_default();
    let is_ours = |port: &ServicePort| port.name.as_ref().is_some_and(|name| name.starts_with(PORT_PREFIX));
    let mut wanted = ports.clone();
    for port in list.iter().filter(|port| !is_ours(port) && port.protocol.as_deref() == Some("TCP")) {
        wanted.remove(&port.port.try_into().unwrap_or_default());
    }
    let entry = |(number, target): (u16, u16), base: ServicePort| ServicePort {
        name: Some(format!("{PORT_PREFIX}{number}")),
        port: number.into(),
        protocol: Some("TCP".to_owned()),
        target_port: Some(IntOrString::Int(target.into())),
        ..base
    };
    let update = |port: ServicePort| {
        if is_ours(&port) { Some(entry(wanted.remove_entry(&port.port.try_into().ok()?)?, port)) } else { Some(port) }
    };
    *list = std::mem::take(list).into_iter().filter_map(update).collect();
    list.extend(wanted.into_iter().map(|ports| entry(ports, ServicePort::default())));
    service
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_may_be_separated_in_any_usual_way() {
        for text in ["10250,9100:19100", "\u{feff}10250\r\n9100 : 19100 # exporter\r\n", "10250; 9100:19100 10250"] {
            let config_map = ConfigMap { data: Some([("ports".into(), text.into())].into()), ..ConfigMap::default() };
            assert_eq!(read_ports(Some(&config_map)), ([(9100, 19100), (10250, 10250)].into(), Vec::new()), "{text}");
        }
    }

    #[test]
    fn every_node_has_a_service_name_of_its_own() {
        let names = ["a.b", "a-b", &"n".repeat(200)].map(|node| service_name("node", node));
        assert!(names[0] != names[1] && names.iter().all(|name| name.parse::<Hostname>().is_ok()), "{names:?}");
    }
}
