//! Egress Services, which forward to the tailnet.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::{annotations, near_miss, source_of};
use crate::crd::names;
use crate::model::{Fault, Protocol, Reason, Source, SourceKind, parse_dns_name, parse_label, parse_list};

/// Each port of the Service stores the list, and all ports of a group must fit in one object.
const MAX_ALLOW_FROM_BYTES: usize = 600;

pub struct EgressService {
    pub source: Arc<Source>,
    /// An address, or a name in lower case.
    pub target: Result<String, Fault>,
    pub group: Result<Option<String>, Fault>,
    pub ports: Vec<EgressPort>,
    /// As in `EgressRoute`.
    pub allow_from: Vec<String>,
    /// A fault for each port that cannot be forwarded, and for callers that cannot be let in.
    pub left_out: Vec<Fault>,
    pub cluster_ip: Option<IpAddr>,
    /// The ClusterIP of a dual-stack Service's other family.
    pub second_cluster_ip: Option<IpAddr>,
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
        for port in spec.ports.iter().flatten() {
            match read_port(port) {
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
        Some(Self {
            source,
            allow_from,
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

fn parse_target(text: &str) -> Result<String, String> {
    let name = text.to_ascii_lowercase();
    let as_name = |_| parse_dns_name("target", name.strip_prefix("svc:").unwrap_or(text));
    text.parse::<IpAddr>().map(|address| address.to_string()).or_else(as_name)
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
