//! Static endpoints: each host gets a NodePort that forwards only to its holder.

mod load_balancer;
pub mod security_rules;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod, Service, ServicePort, ServiceSpec};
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

/// Few nodes are enough, because peers try every endpoint and all nodes forward to the same replica.
const NODES_ADVERTISED: usize = 4;
const SERVICE_PORT: u16 = 41641;

#[derive(Default)]
pub struct PathInputs {
    pub groups: BTreeMap<String, Arc<ProxyGroup>>,
    /// By group.
    pub class_of: BTreeMap<String, Choice>,
    pub classes: Vec<Arc<ProxyClass>>,
    pub nodes: Vec<Arc<Node>>,
    pub pods: BTreeMap<String, Arc<Pod>>,
    /// The hosts' own Services, by name.
    pub services: BTreeMap<String, Arc<Service>>,
    /// NodePorts that a Service has, or that the API server recently refused.
    pub taken: BTreeSet<u16>,
    /// The API server's last refusal of a NodePort.
    pub refusal: Option<String>,
}

#[derive(Default)]
pub struct Path {
    pub objects: Vec<(Service, EndpointSlice)>,
    /// A Service that stays as it is, without endpoints.
    pub kept: Option<String>,
    pub endpoints: Vec<String>,
    /// None if the host's group asks for no direct path.
    pub condition: Option<Condition>,
}

pub fn node_port_of(service: &Service) -> Option<u16> {
    service.spec.as_ref()?.ports.as_ref()?.first()?.node_port?.try_into().ok()
}

/// What all hosts of a ProxyClass with static endpoints have in common.
struct ClassState<'a> {
    overlap: Option<String>,
    node_addresses: Vec<IpAddr>,
    /// The class's NodePorts that have not been tried yet.
    untried: Box<dyn Iterator<Item = u16> + 'a>,
}

struct PathPlanner<'a> {
    snapshot: &'a PathInputs,
    /// By name.
    classes: BTreeMap<String, ClassState<'a>>,
    taken: BTreeSet<u16>,
}

/// One path for each host, in the same order.
pub fn plan(hosts: &[Arc<TailnetHost>], snapshot: &PathInputs) -> Vec<Path> {
    let mut planner = PathPlanner { snapshot, classes: BTreeMap::new(), taken: snapshot.taken.clone() };
    let path_of = |host: &Arc<TailnetHost>| {
        let mut path = if host.spec.role().has_device() { planner.path(host) } else { Path::default() };
        load_balancer::add(host, snapshot, &mut path);
        path
    };
    hosts.iter().map(path_of).collect()
}

fn failure(reason: Reason, advice: &str) -> Condition {
    Condition::no(reason, format!("{advice}. Meanwhile the host serves, through the relay if necessary"))
}

fn no_path(reason: Reason, advice: &str) -> Path {
    Path { condition: Some(failure(reason, advice)), ..Path::default() }
}

impl PathPlanner<'_> {
    fn path(&mut self, host: &TailnetHost) -> Path {
        let (snapshot, group) = (self.snapshot, &host.spec.group);
        let Some(port) = host.spec.wireguard_port else {
            let range = snapshot.groups.get(group).and_then(|group| group.status.as_ref()?.wireguard_ports);
            if range.is_none() || !host.is_claimed() {
                return Path::default();
            }
            let advice = format!("every WireGuard port of ProxyGroup {group} is in use; widen its wireguardPorts");
            return no_path(Reason::PortsExhausted, &advice);
        };
        let condition = Some(port_condition(host, port));
        let name = service_name("direct", &host.name_any());
        let current = snapshot.services.get(&name).and_then(|service| node_port_of(service));
        let class = match snapshot.class_of.get(group) {
            Some(Ok(class)) => class.as_ref(),
            None => None,
            // While the class is missing or invalid, the host keeps its NodePort and endpoints.
            Some(Err(_)) => {
                let objects =
                    Vec::from_iter(current.map(|node_port| objects(host, &name, on_nodes(node_port), port, snapshot)));
                return Path { objects, endpoints: host.spec.static_endpoints.clone(), condition, kept: None };
            }
        };
        let Some((class, settings)) = class.and_then(|class| Some((class, class.node_ports()?))) else {
            return Path { condition, ..Path::default() };
        };
        let state = self.classes.entry(class.name_any()).or_insert_with(|| ClassState {
            overlap: overlap(class, &snapshot.classes),
            node_addresses: advertised(settings, &snapshot.nodes),
            untried: Box::new(settings.ports.iter().flat_map(|range| range.ports())),
        });
        if let Some(cause) = &state.overlap {
            return no_path(Reason::PortsOverlap, cause);
        }

        let held = current.filter(|held| settings.ports.iter().any(|range| range.ports().contains(held)));
        let node_port = match held {
            None if host.is_claimed() => state.untried.find(|choice| self.taken.insert(*choice)),
            held => held,
        };
        let Some(node_port) = node_port else {
            let refusal = snapshot.refusal.as_ref().map_or(String::new(), |refusal| format!(" ({refusal})"));
            let advice = format!("no NodePort of ProxyClass {} is free{refusal}; widen its ranges", class.name_any());
            return no_path(Reason::NodePortsExhausted, &advice);
        };
        // A NodePort is advertised only once the API server has given it to the host's Service.
        let endpoint = |address: &IpAddr| Some(SocketAddr::new(*address, held?).to_string());
        let no_nodes =
            format!("no ready node with an address has the labels that ProxyClass {} selects", class.name_any());
        Path {
            objects: vec![objects(host, &name, on_nodes(node_port), port, snapshot)],
            kept: None,
            endpoints: state.node_addresses.iter().filter_map(endpoint).collect(),
            condition: if state.node_addresses.is_empty() {
                Some(failure(Reason::NoNodes, &no_nodes))
            } else {
                condition
            },
        }
    }
}

/// Whether the host's proxy could bind the WireGuard port that the host was given.
fn port_condition(host: &TailnetHost, port: u16) -> Condition {
    let report = host.report().filter(|report| report.observed_generation == host.metadata.generation);
    match report.and_then(|report| report.wireguard_port) {
        Some(bound) if bound != port => {
            let advice = format!(
                "UDP port {port} is taken on the replica's network, so the host has {bound}; \
                 free it and restart the pod, or change wireguardPorts"
            );
            failure(Reason::PortTaken, &advice)
        }
        _ => Condition::yes(Reason::Assigned, format!("the host has WireGuard port {port}")),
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

fn udp_service(kind: &str, port: u16, node_port: Option<u16>) -> ServiceSpec {
    let (protocol, node_port) = (Some("UDP".to_owned()), node_port.map(i32::from));
    let ports = vec![ServicePort { port: port.into(), node_port, protocol, ..ServicePort::default() }];
    ServiceSpec { type_: Some(kind.to_owned()), ports: Some(ports), ..ServiceSpec::default() }
}

fn on_nodes(node_port: u16) -> ServiceSpec {
    udp_service("NodePort", SERVICE_PORT, Some(node_port))
}

/// A Service, and the slice that leads it to this port of the host's holder.
fn objects(
    host: &TailnetHost,
    name: &str,
    spec: ServiceSpec,
    port: u16,
    snapshot: &PathInputs,
) -> (Service, EndpointSlice) {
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
    let service = Service { metadata: metadata(&labels[..1]), spec: Some(spec), status: None };

    // A proxy writes the holder, so it is trusted only if it is a pod of the host's own group.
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
            // A cloud's load balancer finds the pod and its node by these.
            .map(|address| Endpoint {
                addresses: vec![address.to_string()],
                target_ref: pod.map(|pod| ObjectReference {
                    kind: Some("Pod".to_owned()),
                    name: Some(pod.name_any()),
                    namespace: pod.namespace(),
                    ..<_>::default()
                }),
                node_name: pod.and_then(|pod| pod.spec.as_ref()?.node_name.clone()),
                ..Endpoint::default()
            })
            .into_iter()
            .collect(),
    };
    (service, slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Fault;
    use crate::plan::fixtures as f;

    #[test]
    fn a_node_port_is_advertised_once_it_is_assigned_and_forwards_to_the_holder() {
        let class = f::class(
            "direct",
            &json!({"staticEndpoints": {"nodePort": {"ports": [{"port": 30_000, "endPort": 30_002}]}}}),
        );
        let held = f::service("direct-held", &json!({"spec": {"ports": [{"port": 1, "nodePort": 30_001}]}}));
        let mut snapshot = PathInputs {
            class_of: [("default".to_owned(), Ok(Some(class)))].into(),
            nodes: vec![f::node("n", "192.0.2.1")],
            pods: f::by_name(&[f::pod("tailport-default-0", &json!({}))]),
            services: f::by_name(&[held]),
            taken: [30_000, 30_001].into(),
            ..PathInputs::default()
        };
        let hosts = [("held", 1), ("new", 2), ("late", 1)].map(|(name, bound)| {
            f::host(name, &json!({"spec": {"wireguardPort": 1}, "status": {"proxy": {"wireguardPort": bound}}}))
        });
        let outcomes = |snapshot: &PathInputs| {
            let outcome = |path: Path| {
                let objects = path
                    .objects
                    .first()
                    .map(|(service, slice)| json!([node_port_of(service), slice.endpoints[0].addresses]));
                json!([path.condition.unwrap().reason, objects, path.endpoints])
            };
            plan(&hosts, snapshot).into_iter().map(outcome).collect::<Vec<_>>()
        };
        let expected = [
            json!(["Assigned", [30_001, ["10.1.0.1"]], ["192.0.2.1:30001"]]),
            json!(["PortTaken", [30_002, ["10.1.0.1"]], []]),
            json!(["NodePortsExhausted", null, []]),
        ];
        assert_eq!(outcomes(&snapshot), expected);
        snapshot.class_of.insert("default".into(), Err(Fault::new(Reason::ProxyClassNotFound, "")));
        assert_eq!(outcomes(&snapshot)[0][1], expected[0][1], "a missing class takes no NodePort away");
    }
}
