//! Annotations on a Service, and the load balancer class.

use std::collections::BTreeSet;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use kube::ResourceExt;

use super::annotations::{self, Annotations, PlainHttp};
use super::pods::Pod;
use super::{BackendUse, Reader, near_miss, node_ports, source_of};
use crate::crd::names;
use crate::model::filter::Filter;
use crate::model::port::{ListenerProtocol, PortSpec, Rule};
use crate::model::{
    Audience, Claim, Fault, Hostname, HttpMatch, Listener, PortSpan, Protocol, ProxyProtocol, Reason, RouteConfig,
    RouteKey, ServicePort, Source, SourceKind, Target, Tls, parse_port, quote,
};

const KNOWN: &[&str] = &[
    names::EXIT_NODE,
    names::IDENTITY_HEADERS,
    names::IDENTITY_TOKEN,
    names::TITLE,
    names::DESCRIPTION,
    names::LISTED,
    names::IN_CLUSTER,
    names::RENAMED_FROM,
    names::PORTS,
    names::TAILNET_TARGET,
    names::ALLOW_FROM,
    names::EXPOSE,
    names::HOSTNAME,
    names::PROXY_GROUP,
    names::TAGS,
    names::PROXY_PROTOCOL,
    names::IP_MODE,
    names::ALLOW,
    names::FUNNEL,
    names::HTTP,
    names::HTTPS,
    names::TLS_SECRET,
    names::APP_CAPABILITIES,
    names::BYPASS_IDENTITY,
    names::INSECURE_BACKEND,
    names::NODE_PORTS_RELEASED,
    "tailport.dev/tcp-service-<port>",
    "tailport.dev/udp-service-<port>",
];

/// The older way to write `loadBalancerSourceRanges`, which Kubernetes still honours.
pub const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

const MAX_SOURCE_RANGES: usize = 200;

pub fn is_our_load_balancer(service: &Service) -> bool {
    service.spec.as_ref().and_then(|spec| spec.load_balancer_class.as_deref()) == Some(names::LOAD_BALANCER_CLASS)
}

/// Whether a load balancer asks kube-proxy to lead the pods' traffic for its tailnet addresses to its endpoints.
pub fn wants_virtual_ip(service: &Service) -> Result<bool, Fault> {
    let parse = |word: &str| match word.to_ascii_lowercase().as_str() {
        "vip" => Ok(true),
        "proxy" => Ok(false),
        _ => Err(format!("{} is not a mode; write VIP or Proxy", quote(word))),
    };
    annotations::read(service.annotations(), names::IP_MODE, parse).map(Option::unwrap_or_default)
}

/// Whether tailport reads this annotation on a Service, if only to warn about it.
pub fn is_read(key: &str) -> bool {
    near_miss::looks_like_ours(key) || key.starts_with(names::TUNACK_PREFIX) || key == SOURCE_RANGES
}

/// Splits `<prefix>/tcp-service-<port>` into its protocol and port.
pub fn port_annotation(key: &str, tunack: bool) -> Option<(Protocol, &str)> {
    let name = match key.strip_prefix(names::TUNACK_PREFIX) {
        Some(name) if tunack => name,
        _ => key.strip_prefix(names::PREFIX)?,
    };
    let (protocol, port) = name.split_once("-service-")?;
    Some((Protocol::from_name(protocol)?, port))
}

/// One route that a Service asks for.
#[derive(Clone)]
struct PortRequest {
    key: String,
    default_host: Hostname,
    listener: Listener,
    service_port: Result<ServicePort, Fault>,
    mode: Mode,
}

/// The values of `tailport.dev/expose`.
#[derive(Clone, Copy, PartialEq)]
enum Expose {
    Nothing,
    Service,
    Pods,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Forward,
    Https,
    Http,
    Redirect,
}

impl Reader<'_> {
    pub fn read_service(&mut self, service: &Service) {
        let count = |reader: &Self| reader.requests.claims.len() + reader.requests.unreadable.len();
        let before = count(self);
        self.read_claims_of(service);
        if count(self) == before {
            let class = service.spec.as_ref().and_then(|spec| spec.load_balancer_class.as_deref());
            self.suspend_if_adopted(SourceKind::Service, &service.metadata, class);
        }
    }

    fn read_claims_of(&mut self, service: &Service) {
        let annotations = service.annotations();
        let has_our_annotations = annotations.keys().any(|key| is_read(key));
        if !has_our_annotations && !is_our_load_balancer(service) {
            return;
        }
        let Some(spec) = &service.spec else {
            return;
        };
        let source = source_of(SourceKind::Service, &service.metadata, false);
        let single_ports = self.single_ports(&source, annotations);
        self.warn_of_ip_mode(&source, service);
        if annotations.contains_key(names::EXIT_NODE) && !annotations.contains_key(names::TAILNET_TARGET) {
            let advice = format!("it has an effect only on an egress Service; add {}: \"*\"", names::TAILNET_TARGET);
            self.report(&source, names::EXIT_NODE, Fault::new(Reason::IgnoredOption, advice));
        }
        self.read_bypass(&source, annotations);
        self.read_options(&source, annotations);
        if self.read_switch(&source, annotations, names::INSECURE_BACKEND) && spec.external_name.is_none() {
            let fault =
                Fault::new(Reason::IgnoredOption, "it has an effect only on an ExternalName Service; remove it");
            self.report(&source, names::INSECURE_BACKEND, fault);
        }
        let expose = if is_our_load_balancer(service) {
            self.warn_of_node_ports(&source, service, spec);
            Ok(Expose::Service)
        } else {
            annotations::read(annotations, names::EXPOSE, parse_expose).map(|word| word.unwrap_or(Expose::Nothing))
        };
        let mut all_ports = self.ranges(&source, annotations);
        if expose != Ok(Expose::Nothing) {
            all_ports.extend(self.all_ports(&source, spec, annotations.contains_key(names::PORTS)));
        } else if !std::mem::take(&mut all_ports).is_empty() {
            let advice = format!("the Service is not exposed; set {}: \"true\"", names::EXPOSE);
            self.report(&source, names::PORTS, Fault::new(Reason::IgnoredOption, advice));
        }
        // A misspelt annotation closes every route. A port that was meant for HTTPS would let forged headers through.
        let checked = near_miss::check(annotations.keys(), KNOWN, &["allow", "https", "http"]);
        let checked = checked.and(add_https(&source, annotations, spec, &mut all_ports));

        let host = annotations::read(annotations, names::HOSTNAME, str::parse::<Hostname>);
        let source_ranges = source_ranges(service, spec);
        let claim_for = |request: PortRequest, host: &Result<Option<Hostname>, Fault>, pod: Option<String>| {
            let PortRequest { key, default_host, listener, service_port, mode } = request;
            let audience =
                checked.clone().and_then(|()| annotations::audience(annotations, names::ALLOW, mode == Mode::Https));
            let config = host.clone().and(service_port).and_then(|port| {
                let target = Target { namespace: source.namespace.clone(), service: source.name.clone(), port, pod };
                let (source_ranges, spec) =
                    (source_ranges.clone()?, port_spec(annotations, target, listener.protocol, mode)?);
                let group = annotations::group(annotations, names::PROXY_GROUP)?;
                Ok(RouteConfig {
                    source_ranges,
                    ..RouteConfig::new(spec, group, annotations::tags(annotations, names::TAGS)?)
                })
            });
            let host = host.clone().ok().flatten().unwrap_or(default_host);
            let route = RouteKey { listener, matches: (mode != Mode::Forward).then(Arc::default) };
            Claim { source: Arc::clone(&source), key, host, route, audience, config }
        };
        let pods = expose.and_then(|expose| {
            (expose == Expose::Pods).then(|| self.pods_of(&source, spec, host.clone()?.as_ref())).transpose()
        });
        if let Err(fault) = &pods {
            self.suspend(Arc::clone(&source), fault.clone());
        }
        let has_ranges = !source_ranges.as_ref().is_ok_and(Vec::is_empty);
        let mut add = |request: PortRequest, host: &Result<_, _>, pod| {
            let (is_plain, protocol, port) =
                (request.mode == Mode::Forward, request.listener.protocol, request.service_port.clone());
            let claim = claim_for(request, host, pod);
            let has_list = has_ranges || Audience::or_nobody(&claim.audience).allow_list().is_some();
            if let Some(port) = port.ok().filter(|_| claim.config.is_err() && (has_list || !is_plain)) {
                let target =
                    Target { namespace: source.namespace.clone(), service: source.name.clone(), port, pod: None };
                self.requests.invalid_uses.push(BackendUse { is_plain, target, protocol, source: source.reference() });
            }
            let claims = if host.is_ok() { &mut self.requests.claims } else { &mut self.requests.unreadable };
            claims.push(claim);
        };
        for request in single_ports {
            add(request, &host, None);
        }
        for request in all_ports {
            match &pods {
                Ok(None) => add(request, &host, None),
                Ok(Some(pods)) => pods.iter().for_each(|Pod { name, host }| {
                    let request = PortRequest { key: format!("pod {name}, {}", request.key), ..request.clone() };
                    add(request, &Ok(Some(host.clone())), Some(name.clone()));
                }),
                Err(fault) => {
                    let default_host = host.clone().ok().flatten().unwrap_or(request.default_host);
                    add(PortRequest { default_host, ..request }, &Err(fault.clone()), None);
                }
            }
        }
    }

    fn single_ports(&mut self, source: &Arc<Source>, annotations: &Annotations) -> Vec<PortRequest> {
        let mut requests = Vec::new();
        for (key, value) in annotations {
            let invalid = |cause| Fault::new(Reason::InvalidAnnotation, cause);
            match port_annotation(key, self.tunack).map(|(protocol, port)| (protocol, parse_port(port))) {
                Some((protocol, Ok(port))) => {
                    let (key, default_host) = (key.clone(), self.shared_host.clone());
                    requests.push(PortRequest {
                        key,
                        default_host,
                        listener: Listener::new(port, protocol),
                        service_port: value.parse().map_err(invalid),
                        mode: Mode::Forward,
                    });
                }
                Some((_, Err(cause))) => self.report(source, key, invalid(cause)),
                None => {
                    if let Some(fault) = near_miss::unknown(key, KNOWN, &[]) {
                        self.report(source, key, fault);
                    }
                }
            }
        }
        requests
    }

    fn ranges(&mut self, source: &Arc<Source>, annotations: &Annotations) -> Vec<PortRequest> {
        let mut listeners = BTreeSet::new();
        let entries = annotations.get(names::PORTS).into_iter().flat_map(|list| list.split([',', '\n']));
        for entry in entries.map(str::trim).filter(|entry| !entry.is_empty()) {
            match parse_range(entry) {
                Ok(parsed) => listeners.extend(parsed),
                Err(cause) => self.refuse_range(source, annotations, annotations::invalid(names::PORTS, &cause)),
            }
        }
        let request = |listener: Listener| PortRequest {
            key: format!("ports {listener}"),
            default_host: Hostname::for_service(&source.namespace, &source.name),
            listener,
            service_port: Ok(ServicePort::Range(listener.span())),
            mode: Mode::Forward,
        };
        listeners.into_iter().map(request).collect()
    }

    /// Nobody knows which ports the entry meant, so an allow list protects them all.
    fn refuse_range(&mut self, source: &Arc<Source>, annotations: &Annotations, fault: Fault) {
        self.report(source, names::PORTS, fault.clone());
        self.suspend(Arc::clone(source), fault);
        for protocol in Protocol::ALL.into_iter().filter(|_| annotations.contains_key(names::ALLOW)) {
            let (namespace, service, port) =
                (source.namespace.clone(), source.name.clone(), ServicePort::Range(PortSpan::ALL));
            let target = Target { namespace, service, port, pod: None };
            self.requests.invalid_uses.push(BackendUse {
                is_plain: true,
                target,
                protocol,
                source: source.reference(),
            });
        }
    }

    fn all_ports(&mut self, source: &Arc<Source>, spec: &ServiceSpec, has_ranges: bool) -> Vec<PortRequest> {
        let ports = spec.ports.as_deref().unwrap_or_default();
        if ports.is_empty() && !has_ranges {
            self.report(
                source,
                "spec.ports",
                Fault::invalid("the Service has no ports; list the ports to expose".to_owned()),
            );
        }
        let mut requests = Vec::new();
        for entry in ports {
            let protocol = entry.protocol.as_deref().unwrap_or("TCP");
            let key = format!("port {}/{protocol}", entry.port);
            if let (Some(protocol), Ok(port)) = (Protocol::from_name(protocol), u16::try_from(entry.port)) {
                let default_host = Hostname::for_service(&source.namespace, &source.name);
                let (listener, service_port) = (Listener::new(port, protocol), Ok(ServicePort::Number(port)));
                requests.push(PortRequest { key, default_host, listener, service_port, mode: Mode::Forward });
            } else {
                let advice = "only TCP and UDP can be forwarded, so this port is left out; move it to another Service";
                self.report(source, &key, Fault::new(Reason::UnsupportedProtocol, advice));
            }
        }
        requests
    }

    fn warn_of_ip_mode(&mut self, source: &Arc<Source>, service: &Service) {
        let advice = match wants_virtual_ip(service) {
            Ok(true) if !is_our_load_balancer(service) => {
                format!("it has an effect only on a load balancer of the class {}", names::LOAD_BALANCER_CLASS)
            }
            Ok(_) => return,
            Err(fault) => fault.message,
        };
        self.report(source, names::IP_MODE, Fault::new(Reason::IgnoredOption, advice));
    }

    fn warn_of_node_ports(&mut self, source: &Arc<Source>, service: &Service, spec: &ServiceSpec) {
        // The operator releases the others.
        let mut ports = spec.ports.iter().flatten();
        if ports.any(|port| node_ports::has_node_port(port) && !node_ports::is_unasked(service, port)) {
            let advice = "the Service also has NodePorts, which bypass the tailnet's access rules; \
                          set allocateLoadBalancerNodePorts: false and remove each nodePort";
            self.report(source, "spec.ports", Fault::new(Reason::NodePortsOpen, advice));
        }
    }
}

/// Adds the routes that `tailport.dev/https` asks for. Its port is no longer forwarded as TCP.
fn add_https(
    source: &Source,
    annotations: &Annotations,
    spec: &ServiceSpec,
    all_ports: &mut Vec<PortRequest>,
) -> Result<(), Fault> {
    let Some(service_port) = annotations::read(annotations, names::HTTPS, str::parse::<ServicePort>).transpose() else {
        return Ok(());
    };
    let is_tcp = |request: &PortRequest, port: i32| {
        u16::try_from(port).is_ok_and(|port| request.listener == Listener::new(port, Protocol::Tcp))
    };
    let replaced = if all_ports.is_empty() {
        Ok(())
    } else {
        service_port.clone().and_then(|wanted| {
            let entry = spec.ports.iter().flatten().find(|entry| wanted.is(entry.port, entry.name.as_deref()));
            let advice = format!("the Service has no port {wanted}; name one of its ports");
            let number = entry.ok_or_else(|| annotations::invalid(names::HTTPS, &advice))?.port;
            all_ports.retain(|request| !is_tcp(request, number));
            Ok(())
        })
    };
    let plain_http = annotations::plain_http(annotations);
    let on_port_80 = match plain_http {
        Ok(Some(PlainHttp::Serve)) => Some(Mode::Http),
        Ok(Some(PlainHttp::Off)) => None,
        Ok(None) if all_ports.iter().any(|request| is_tcp(request, 80)) => None,
        _ => Some(Mode::Redirect),
    };
    for (key, port, mode) in [(names::HTTPS, 443, Some(Mode::Https)), (names::HTTP, 80, on_port_80)] {
        all_ports.extend(mode.map(|mode| PortRequest {
            key: key.to_owned(),
            default_host: Hostname::for_service(&source.namespace, &source.name),
            listener: Listener::new(port, Protocol::Tcp),
            service_port: service_port.clone(),
            mode,
        }));
    }
    replaced.and(plain_http.map(drop))
}

fn port_spec(annotations: &Annotations, target: Target, protocol: Protocol, mode: Mode) -> Result<PortSpec, Fault> {
    let listener_protocol = ListenerProtocol::of(protocol, mode == Mode::Https, mode != Mode::Forward);
    if mode == Mode::Forward {
        let proxy_protocol = annotations::read(annotations, names::PROXY_PROTOCOL, parse_proxy_protocol)?;
        let proxy_protocol = proxy_protocol.filter(|_| protocol == Protocol::Tcp);
        return Ok(PortSpec { proxy_protocol, ..PortSpec::single(listener_protocol, None, Rule::to_service(target)) });
    }
    let secrets = annotations::tls_secrets(annotations, names::TLS_SECRET, &target.namespace)?;
    let rule = if mode == Mode::Redirect { Rule::answering(Filter::HttpsRedirect) } else { Rule::to_service(target) };
    let spec =
        PortSpec::single(listener_protocol, Some(&HttpMatch::default()), rule).with_tls(&secrets, &Tls::default());
    Ok(PortSpec { app_capabilities: annotations::app_capabilities(annotations)?, ..spec })
}

/// An entry without a protocol is for TCP, but `all` is for both.
fn parse_range(entry: &str) -> Result<Vec<Listener>, String> {
    let (ports, protocols) = match entry.split_once('/') {
        Some((ports, name)) => {
            let advice = || format!("{} is not a protocol; write tcp or udp", quote(name));
            (ports, vec![Protocol::from_name(name).ok_or_else(advice)?])
        }
        None if entry.eq_ignore_ascii_case("all") => (entry, Protocol::ALL.into()),
        None => (entry, vec![Protocol::Tcp]),
    };
    let span = ports.parse()?;
    Ok(protocols.into_iter().map(|protocol| Listener::for_range(span, protocol)).collect())
}

fn parse_expose(word: &str) -> Result<Expose, String> {
    match word.to_ascii_lowercase().as_str() {
        "true" => Ok(Expose::Service),
        "false" => Ok(Expose::Nothing),
        "pods" => Ok(Expose::Pods),
        _ => Err(format!("{} is neither true nor false; write one of them, or pods", quote(word))),
    }
}

fn parse_proxy_protocol(word: &str) -> Result<ProxyProtocol, String> {
    match word.to_ascii_lowercase().as_str() {
        "v1" => Ok(ProxyProtocol::V1),
        "v2" => Ok(ProxyProtocol::V2),
        _ => Err(format!("{} is not a version of the PROXY protocol; write v1 or v2", quote(word))),
    }
}

/// The ranges apply to every route of the Service. Another controller's load balancer has none, because its ranges are
/// not about the tailnet.
fn source_ranges(service: &Service, spec: &ServiceSpec) -> Result<Vec<IpNet>, Fault> {
    if !is_our_load_balancer(service) {
        return Ok(Vec::new());
    }
    let field =
        spec.load_balancer_source_ranges.as_ref().filter(|ranges| !ranges.is_empty()).map(|ranges| ranges.join(","));
    let ranges = field.or_else(|| service.annotations().get(SOURCE_RANGES).cloned()).unwrap_or_default();
    let parse = |range: &str| {
        let advice = || format!("source range {} is not in CIDR form; write it as 100.64.0.0/10", quote(range));
        range.parse::<IpNet>().map_err(|_| Fault::invalid(advice()))
    };
    let ranges = ranges.split(',').map(str::trim).filter(|range| !range.is_empty());
    if ranges.clone().nth(MAX_SOURCE_RANGES).is_some() {
        let advice = format!(
            "the Service has more than {MAX_SOURCE_RANGES} source ranges; merge them, or use the tailnet's access rules"
        );
        return Err(Fault::new(Reason::LimitReached, advice));
    }
    ranges.map(parse).collect()
}
