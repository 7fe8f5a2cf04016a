//! Egress Services, which forward to the tailnet.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::{annotations, is_our_load_balancer, near_miss, source_of};
use crate::crd::{EgressRoute, names};
use crate::model::{
    Fault, Hostname, Protocol, Reason, Source, SourceKind, Tags, parse_dns_name, parse_label, parse_list,
};

/// Each port of the Service stores the list, and all ports of a group must fit in one object.
const MAX_ALLOW_FROM_BYTES: usize = 600;

const MAX_TAGS_BYTES: usize = 150;

pub struct EgressService {
    pub source: Arc<Source>,
    /// An address, or a name in lower case.
    pub target: Result<String, Fault>,
    pub group: Result<Option<String>, Fault>,
    /// None if it uses the devices of the replicas.
    pub device: Result<Option<DeviceRequest>, Fault>,
    /// Whether it is exposed too. Its tags and its name are then for that host.
    pub is_exposed: bool,
    /// The operator writes such a Service, and reverts edits of its annotations.
    pub is_of_edge_node: bool,
    pub ports: Vec<EgressPort>,
    /// As in `EgressRoute`.
    pub allow_from: Vec<String>,
    /// A fault for each port that cannot be forwarded, and for callers that cannot be let in.
    pub left_out: Vec<Fault>,
    pub cluster_ip: Option<IpAddr>,
    /// The ClusterIP of a dual-stack Service's other family.
    pub second_cluster_ip: Option<IpAddr>,
}

#[derive(Clone)]
pub struct DeviceRequest {
    pub hostname: Hostname,
    pub tags: Option<Tags>,
    pub exit_node: Option<String>,
}

pub struct EgressPort {
    pub name: Option<String>,
    pub protocol: Protocol,
    pub port: u16,
    pub target_port: u16,
}

impl EgressService {
    /// Oldest first.
    pub fn read_all(services: &[Arc<Service>]) -> Vec<Self> {
        let mut all: Vec<_> = services.iter().filter_map(|service| Self::read(service)).collect();
        all.sort_by(|a, b| a.source.cmp(&b.source));
        all
    }

    fn read(service: &Service) -> Option<Self> {
        let target = annotations::read(service.annotations(), names::TAILNET_TARGET, parse_target).transpose()?;
        let spec = service.spec.as_ref()?;
        let cluster_ip = spec.cluster_ip.as_ref().and_then(|address| address.parse().ok());
        let (mut ports, mut left_out) = (Vec::new(), Vec::new());
        let is_proxy = target.as_deref() == Ok(EgressRoute::ANY_TARGET);
        for port in spec.ports.iter().flatten() {
            match read_port(port) {
                Ok(port) if is_proxy && port.protocol == Protocol::Udp => {
                    left_out.push(Fault::invalid(format!("port {} is left out: a proxy speaks only TCP", port.port)));
                }
                Ok(port) => ports.push(port),
                Err(advice) => left_out.push(Fault::invalid(format!("port {} is left out: {advice}", port.port))),
            }
        }
        let source = source_of(SourceKind::Service, &service.metadata, false);
        let allow_from = read_allow_from(service, &source.namespace).unwrap_or_else(|fault| {
            let message = format!("{}. Until then only pods in {} can connect", fault.message, source.namespace);
            left_out.push(Fault { message, ..fault });
            vec![source.namespace.clone()]
        });
        let device = read_device(service, &source, is_proxy);
        Some(Self {
            source,
            device,
            allow_from,
            is_exposed: is_exposed(service),
            is_of_edge_node: service.labels().contains_key(names::EDGE_NODE_LABEL),
            target: unsuitable(spec, cluster_ip)
                .map_or(target, |advice| Err(Fault::new(Reason::UnsuitableService, advice))),
            group: annotations::group(service.annotations(), names::PROXY_GROUP),
            ports,
            left_out,
            cluster_ip,
            second_cluster_ip: spec.cluster_ips.iter().flatten().nth(1).and_then(|address| address.parse().ok()),
        })
    }

    /// The proxies can read pods only in the watched namespaces. An empty set stands for all.
    pub fn check_callers_are_watched(&mut self, watched: &BTreeSet<String>) {
        let unwatched = self.allow_from.iter().find(|name| !watched.is_empty() && !watched.contains(*name));
        if let Some(name) = unwatched.filter(|name| *name != "*") {
            let advice = format!("pods of namespace {name} are refused; add it to the Helm value watchNamespaces");
            self.left_out.push(annotations::invalid(names::ALLOW_FROM, &advice));
        }
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.source.namespace, self.source.name)
    }
}

fn is_exposed(service: &Service) -> bool {
    let all = service.annotations();
    annotations::is_switched_on(all, names::EXPOSE) || all.contains_key(names::HTTPS) || is_our_load_balancer(service)
}

/// Whether a Service asks for a device of its own, or would without a mistake.
pub fn may_want_device(service: &Service) -> bool {
    let is_misspelt =
        near_miss::check(service.annotations().keys(), &[names::TAILNET_TARGET], &["tailnet-target"]).is_err();
    is_misspelt || EgressService::read(service).is_some_and(|own| own.is_exposed || !matches!(own.device, Ok(None)))
}

/// A typo must not leave the Service with its group's identity.
fn read_device(service: &Service, source: &Source, is_proxy: bool) -> Result<Option<DeviceRequest>, Fault> {
    let all = service.annotations();
    near_miss::check(
        all.keys(),
        &[names::TAGS, names::HOSTNAME, names::EXIT_NODE],
        &["tags", "hostname", "exit-node"],
    )?;
    let is_exposed = is_exposed(service);
    let tags = annotations::tags(all, names::TAGS)?.filter(|_| !is_exposed);
    let hostname = annotations::read(all, names::HOSTNAME, str::parse)?.filter(|_| !is_exposed);
    let exit_node = annotations::read(all, names::EXIT_NODE, parse_name)?;
    let listed = tags.iter().flat_map(Tags::to_vec).map(|tag| tag.replace("tag:", "-")).collect::<String>();
    if listed.len() > MAX_TAGS_BYTES {
        return Err(annotations::invalid(names::TAGS, "the list is too long; use fewer tags"));
    } else if exit_node.is_some() && !is_proxy {
        return Err(annotations::invalid(names::EXIT_NODE, &format!("it needs {}: \"*\"", names::TAILNET_TARGET)));
    }
    // An exit node is a setting of the whole device, so such a Service shares none.
    let own = exit_node.as_ref().map(|_| format!("{}-egress", source.name));
    let default = own.or(tags.as_ref().map(|_| format!("egress{listed}")));
    let hostname = hostname.or(default.map(|name| Hostname::for_service(&source.namespace, &name)));
    Ok(hostname.map(|hostname| DeviceRequest { hostname, tags, exit_node }))
}

fn parse_target(text: &str) -> Result<String, String> {
    match text.to_ascii_lowercase().strip_prefix(EgressRoute::SERVICE_PREFIX) {
        Some(name) => Ok(format!("{}{}", EgressRoute::SERVICE_PREFIX, parse_dns_name("target", name)?)),
        None if text == EgressRoute::ANY_TARGET => Ok(text.to_owned()),
        None => parse_name(text),
    }
}

fn parse_name(text: &str) -> Result<String, String> {
    text.parse::<IpAddr>().map(|address| address.to_string()).or_else(|_| parse_dns_name("target", text))
}

/// Only a Service without the annotation gets an empty list, since that leaves it open in the operator's namespace.
fn read_allow_from(service: &Service, namespace: &str) -> Result<Vec<String>, Fault> {
    near_miss::check(service.annotations().keys(), &[names::ALLOW_FROM, names::ALLOW], &["allow"])?;
    let Some(text) = service.annotations().get(names::ALLOW_FROM) else { return Ok(Vec::new()) };
    let listed = parse_allow_from(text).map_err(|cause| annotations::invalid(names::ALLOW_FROM, &cause))?;
    Ok(if listed.is_empty() { vec![namespace.to_owned()] } else { listed })
}

fn parse_allow_from(text: &str) -> Result<Vec<String>, String> {
    let parse = |entry: &str| if entry == "*" { Ok(entry.to_owned()) } else { parse_label("namespace", entry) };
    let listed = BTreeSet::from_iter(parse_list(text, parse)?);
    if listed.contains("*") {
        return Ok(vec!["*".to_owned()]);
    }
    if listed.iter().map(|name| name.len() + r#""","#.len()).sum::<usize>() > MAX_ALLOW_FROM_BYTES {
        return Err("the list is too long; write *, or give some of the namespaces a Service of their own".to_owned());
    }
    Ok(listed.into_iter().collect())
}

fn unsuitable(spec: &ServiceSpec, cluster_ip: Option<IpAddr>) -> Option<&'static str> {
    if spec.selector.as_ref().is_some_and(|selector| !selector.is_empty()) {
        Some("an egress Service forwards to the tailnet and not to pods; remove its selector")
    } else {
        cluster_ip
            .is_none()
            .then_some("an egress Service needs a ClusterIP; do not make it headless or an ExternalName")
    }
}

fn read_port(port: &ServicePort) -> Result<EgressPort, &'static str> {
    let protocol =
        Protocol::from_name(port.protocol.as_deref().unwrap_or("TCP")).ok_or("only TCP and UDP can be forwarded")?;
    let target_port = match &port.target_port {
        Some(IntOrString::String(_)) => return Err("a device's ports have no names, so give targetPort as a number"),
        Some(IntOrString::Int(number)) => *number,
        None => port.port,
    };
    let (number, target_port) =
        port.port.try_into().ok().zip(target_port.try_into().ok()).ok_or("it is out of range")?;
    Ok(EgressPort { name: port.name.clone(), protocol, port: number, target_port })
}
