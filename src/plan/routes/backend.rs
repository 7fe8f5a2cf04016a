//! Resolves a Service's port to the addresses that a proxy dials.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as core, Service, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use crate::crd::names;
use crate::model::{AppProtocol, Backend, Balancing, Endpoints, Fault, Protocol, Reason, ServicePort, Target};
use crate::source::is_switched_on;

/// Kubernetes' default for `sessionAffinityConfig`.
pub const AFFINITY_SECONDS: u32 = 10_800;

/// How the message about a Service that does not exist ends.
pub const MISSING: &str = "does not exist; create it, or correct the name";

/// Namespace and name.
pub type ServiceKey = (String, String);

pub fn service_of(slice: &EndpointSlice) -> Option<ServiceKey> {
    Some((slice.namespace()?, slice.labels().get("kubernetes.io/service-name")?.clone()))
}

/// Whether a Service can point outside its namespace.
pub fn is_external(service: &Service) -> bool {
    let has_selector = |spec: &ServiceSpec| spec.selector.as_ref().is_some_and(|selector| !selector.is_empty());
    service.spec.as_ref().is_some_and(|spec| spec.type_.as_deref() == Some("ExternalName") || !has_selector(spec))
}

/// Kubernetes takes over or deletes a slice that has its controller's name. Only a finalizer can keep such a slice.
pub fn is_hand_written(slice: &EndpointSlice) -> bool {
    let manager = slice.labels().get("endpointslice.kubernetes.io/managed-by");
    manager.is_none_or(|manager| manager != "endpointslice-controller.k8s.io")
        || slice.metadata.deletion_timestamp.is_some()
}

#[derive(Default)]
pub struct Catalog {
    services: BTreeMap<ServiceKey, Arc<Service>>,
    slices: BTreeMap<ServiceKey, Vec<Arc<EndpointSlice>>>,
    /// Empty if all namespaces are watched.
    watched_namespaces: BTreeSet<String>,
}

impl Catalog {
    pub fn new(
        services: &[Arc<Service>],
        slices: &[Arc<EndpointSlice>],
        watched_namespaces: &BTreeSet<String>,
    ) -> Self {
        let mut catalog = Self { watched_namespaces: watched_namespaces.clone(), ..Self::default() };
        for service in services {
            catalog.services.insert((service.namespace().unwrap_or_default(), service.name_any()), Arc::clone(service));
        }
        for (service, slice) in slices.iter().filter_map(|slice| Some((service_of(slice)?, slice))) {
            catalog.slices.entry(service).or_default().push(Arc::clone(slice));
        }
        catalog
    }

    pub fn watches(&self, namespace: &str) -> bool {
        self.watched_namespaces.is_empty() || self.watched_namespaces.contains(namespace)
    }

    pub fn is_external(&self, target: &Target) -> bool {
        let key = key_of(target);
        target.is_outside()
            || self.services.get(&key).is_some_and(|service| is_external(service) || self.has_hand_written_slice(&key))
    }

    pub fn has_hand_written_slice(&self, service: &ServiceKey) -> bool {
        self.slices.get(service).into_iter().flatten().any(|one| is_hand_written(one) && !one.endpoints.is_empty())
    }

    /// Whether an ExternalName Service does without a check of its certificate.
    fn is_insecure(&self, target: &Target) -> bool {
        let service = self.services.get(&key_of(target));
        service.is_some_and(|service| is_switched_on(service.annotations(), names::INSECURE_BACKEND))
    }

    pub fn services(&self) -> impl Iterator<Item = (&ServiceKey, &Arc<Service>)> {
        self.services.iter()
    }

    pub fn spec(&self, service: &ServiceKey) -> Option<&ServiceSpec> {
        self.services.get(service)?.spec.as_ref()
    }

    /// The Service that an ExternalName Service stands for, by its name, the name of one of its pods, or its ClusterIP.
    pub fn behind_alias(&self, alias: &ServiceKey) -> Option<&ServiceKey> {
        let name = self.spec(alias)?.external_name.as_ref()?;
        if name.parse::<IpAddr>().is_ok() {
            let has_address =
                |service: &Service| service.spec.iter().any(|spec| spec.cluster_ip.as_ref() == Some(name));
            return self.services.iter().find(|(_, service)| has_address(service)).map(|(key, _)| key);
        }
        let mut labels = name.split_once(".svc.").map_or(name.trim_end_matches(".svc"), |(short, _)| short).rsplit('.');
        let key = (labels.next()?.to_owned(), labels.next()?.to_owned());
        self.services.get_key_value(&key).map(|(key, _)| key)
    }

    /// Those of every pod that a Service selects.
    pub fn pod_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let endpoints =
            self.slices.values().flatten().filter(|one| !is_hand_written(one)).flat_map(|one| &one.endpoints);
        endpoints.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok())
    }

    /// Of both IP families, ready or not.
    pub fn all_endpoints(
        &self,
        service: &ServiceKey,
        port: Option<&core::ServicePort>,
        with_hand_written: bool,
    ) -> BTreeSet<SocketAddr> {
        let slices = self.slices.get(service).into_iter().flatten();
        let slices = slices.filter(|slice| with_hand_written || !is_hand_written(slice));
        slices.flat_map(|slice| addresses_in(slice, port).map(|(_, address)| address)).collect()
    }

    /// Fails if a Service exists but has no ready endpoint. An ExternalName needs none.
    pub fn check_endpoints(&self, target: &Target) -> Result<(), Fault> {
        let key = key_of(target);
        let is_alias = |service: &Arc<Service>| service.spec.as_ref().is_some_and(|spec| spec.external_name.is_some());
        let mut endpoints = self.slices.get(&key).into_iter().flatten().flat_map(|slice| &slice.endpoints);
        if self.services.get(&key).is_none_or(is_alias) || endpoints.any(|endpoint| serves(endpoint, target)) {
            return Ok(());
        }
        Err(not_ready(target))
    }

    pub fn has_service(&self, target: &Target) -> bool {
        self.services.contains_key(&key_of(target))
    }

    pub fn port_number(&self, target: &Target, protocol: Protocol) -> Option<u16> {
        find_port(self.services.get(&key_of(target))?.spec.as_ref()?, target, protocol).ok()?.port.try_into().ok()
    }

    pub fn port_name(&self, target: &Target, protocol: Protocol) -> Option<&str> {
        find_port(self.services.get(&key_of(target))?.spec.as_ref()?, target, protocol).ok()?.name.as_deref()
    }

    /// The numeric `targetPort` of an ExternalName Service's port, if it differs from the port.
    pub fn external_target_port(&self, target: &Target, protocol: Protocol) -> Option<u16> {
        let spec = self.services.get(&key_of(target))?.spec.as_ref()?;
        let port = find_port(spec, target, protocol).ok()?;
        let Some(IntOrString::Int(number)) = port.target_port else { return None };
        let differs = spec.type_.as_deref() == Some("ExternalName") && ![0, port.port].contains(&number);
        differs.then_some(number)?.try_into().ok()
    }

    /// Without an `appProtocol`, port 443 and a port named `https` mean TLS, as they do for Tailscale's operator.
    pub fn app_protocol(&self, target: &Target) -> AppProtocol {
        let spec = self.services.get(&key_of(target)).and_then(|service| service.spec.as_ref());
        let port = spec.and_then(|spec| find_port(spec, target, Protocol::Tcp).ok());
        let declared = port.and_then(|port| port.app_protocol.as_deref()).unwrap_or_default().to_ascii_lowercase();
        let is_https = port.map_or(target.port == ServicePort::Number(443), |port| {
            port.port == 443 || port.name.as_deref() == Some("https")
        });
        match declared.trim_start_matches("kubernetes.io/") {
            "http" | "ws" => AppProtocol::Http,
            "h2c" | "grpc" => AppProtocol::H2c,
            "https" | "wss" => AppProtocol::Https,
            _ if is_https => AppProtocol::Https,
            _ => AppProtocol::Http,
        }
    }

    /// A backend without a BackendTLSPolicy. The caller has checked whether its route may use an external one.
    pub fn backend(&self, target: &Target, protocol: Protocol, endpoints: Endpoints) -> Backend {
        let balancing = self.balancing(target, protocol).filter(|_| endpoints != Endpoints::Unavailable);
        let (port, app_protocol) = (self.port_number(target, protocol), self.app_protocol(target));
        Backend { endpoints, balancing, port, app_protocol, insecure: self.is_insecure(target), ..Backend::default() }
    }

    fn balancing(&self, target: &Target, protocol: Protocol) -> Option<Balancing> {
        let spec = self.spec(&key_of(target)).filter(|_| target.pod.is_none())?;
        spec.cluster_ip.as_ref()?.parse::<IpAddr>().ok()?;
        let seconds =
            spec.session_affinity_config.as_ref().and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
        Some(Balancing {
            port_name: self.port_name(target, protocol).unwrap_or_default().to_owned(),
            any_port: target.range().is_some(),
            hand_written: self.is_external(target),
            affinity_seconds: (spec.session_affinity.as_deref() == Some("ClientIP"))
                .then(|| seconds.map_or(AFFINITY_SECONDS, i32::unsigned_abs)),
            node_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
        })
    }

    pub fn resolve(&self, target: &Target, protocol: Protocol) -> Result<Endpoints, Fault> {
        let key = key_of(target);
        let (namespace, name) = &key;
        if let (true, ServicePort::Number(port)) = (target.is_outside(), &target.port) {
            return Ok(Endpoints::Dns { name: name.clone(), port: *port });
        }
        let Some(spec) = self.services.get(&key).and_then(|service| service.spec.as_ref()) else {
            let advice = if self.watches(namespace) {
                format!("Service {namespace}/{name} {MISSING}")
            } else {
                format!(
                    "tailport cannot see Service {namespace}/{name}; add {namespace} to the Helm value watchNamespaces"
                )
            };
            return Err(Fault::new(Reason::ServiceNotFound, advice));
        };
        let external_name =
            if spec.type_.as_deref() == Some("ExternalName") { spec.external_name.as_ref() } else { None };
        if let Some(host) = external_name.filter(|_| target.range().is_some()) {
            return Ok(Endpoints::Dns { name: host.clone(), port: 0 });
        }
        if target.pod.is_some() || target.range().is_some() {
            let port = target.range().is_none().then(|| find_port(spec, target, protocol)).transpose()?;
            let addresses = self.ready_endpoints(target, spec, port);
            return if addresses.is_empty() { Err(not_ready(target)) } else { Ok(Endpoints::Addresses(addresses)) };
        }
        // An ExternalName is only a DNS alias, so it need not list its ports.
        if let (Some(host), ServicePort::Number(port), None) = (external_name, &target.port, &spec.ports) {
            return Ok(Endpoints::Dns { name: host.clone(), port: *port });
        }
        let port = find_port(spec, target, protocol)?;
        if let (Some(host), Ok(port)) = (external_name, u16::try_from(port.port)) {
            return Ok(Endpoints::Dns { name: host.clone(), port });
        }
        let cluster_ip = spec.cluster_ip.as_deref().and_then(|address| socket_address(address, port.port));
        let addresses =
            cluster_ip.map_or_else(|| self.ready_endpoints(target, spec, Some(port)), |address| vec![address]);
        if addresses.is_empty() {
            let advice =
                format!("headless Service {namespace}/{name} has no ready endpoint; check its selector and its pods");
            return Err(Fault::new(Reason::NoEndpoints, advice));
        }
        Ok(Endpoints::Addresses(addresses))
    }

    fn ready_endpoints(
        &self,
        target: &Target,
        spec: &ServiceSpec,
        port: Option<&core::ServicePort>,
    ) -> Vec<SocketAddr> {
        // A dual-stack pod is in one slice for each IP family, and must count only once.
        let family = if spec.selector.is_some() {
            spec.ip_families.as_ref().and_then(|families| families.first())
        } else {
            None
        };
        // Skip FQDN slices, because the API server does not reject loopback and link-local addresses in them.
        let slices =
            self.slices.get(&key_of(target)).into_iter().flatten().filter(|slice| slice.address_type != "FQDN");
        let slices = slices.filter(|slice| family.is_none_or(|family| *family == slice.address_type));
        let ready = slices.flat_map(|slice| addresses_in(slice, port)).filter(|(endpoint, _)| serves(endpoint, target));
        ready.map(|(_, address)| address).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// Without a port of the Service, the addresses have port 0.
fn addresses_in<'a>(
    slice: &'a EndpointSlice,
    port: Option<&core::ServicePort>,
) -> impl Iterator<Item = (&'a Endpoint, SocketAddr)> + use<'a> {
    let number = port.map_or(Some(0), |port| {
        let same_name = |name: Option<&str>| name.unwrap_or_default() == port.name.as_deref().unwrap_or_default();
        slice.ports.iter().flatten().find(|port| same_name(port.name.as_deref()))?.port
    });
    slice.endpoints.iter().filter_map(move |one| Some((one, socket_address(one.addresses.first()?, number?)?)))
}

/// Kubernetes marks every endpoint of a Service with `publishNotReadyAddresses` as ready.
fn serves(endpoint: &Endpoint, target: &Target) -> bool {
    endpoint.conditions.as_ref().and_then(|state| state.ready) != Some(false)
        && (target.pod.is_none() || endpoint.hostname == target.pod)
}

fn not_ready(Target { namespace, service, pod, .. }: &Target) -> Fault {
    let lack = pod.as_ref().map_or("endpoint; check its selector and its pods".to_owned(), |pod| {
        format!("pod {pod}; check the pod, or set publishNotReadyAddresses")
    });
    Fault::new(Reason::NoEndpoints, format!("Service {namespace}/{service} has no ready {lack}"))
}

pub fn key_of(target: &Target) -> ServiceKey {
    (target.namespace.clone(), target.service.clone())
}

fn socket_address(address: &str, port: i32) -> Option<SocketAddr> {
    Some(SocketAddr::new(address.parse::<IpAddr>().ok()?, port.try_into().ok()?))
}

pub fn find_port<'a>(
    spec: &'a ServiceSpec,
    target: &Target,
    protocol: Protocol,
) -> Result<&'a core::ServicePort, Fault> {
    let ports = spec.ports.as_deref().unwrap_or_default();
    let protocol_of = |port: &'a core::ServicePort| port.protocol.as_deref().unwrap_or("TCP");
    let is_meant = |port: &&core::ServicePort| target.port.is(port.port, port.name.as_deref());
    if let Some(port) = ports.iter().filter(is_meant).find(|port| protocol_of(port) == protocol.name()) {
        return Ok(port);
    }
    let Target { namespace, service, port, .. } = target;
    let cause = match ports.iter().find(is_meant) {
        Some(other) => format!("has port {port} only for {}", protocol_of(other)),
        None => format!("has no port {port}"),
    };
    let describe = |port: &core::ServicePort| {
        port.name.as_ref().map_or(port.port.to_string(), |name| format!("{} ({name})", port.port))
    };
    let usable: Vec<_> =
        ports.iter().filter(|port| protocol_of(port) == protocol.name()).take(10).map(describe).collect();
    let fix = if usable.is_empty() {
        format!("add a {protocol} port to it")
    } else {
        format!("use one of its {protocol} ports: {}", usable.join(", "))
    };
    Err(Fault::new(Reason::PortNotFound, format!("Service {namespace}/{service} {cause}; {fix}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::fixtures as f;

    #[test]
    fn each_kind_of_service_gives_its_endpoints_or_a_reason() {
        let slice = |family: &str, address: &str, ready: bool| {
            let metadata = json!({"labels": {"kubernetes.io/service-name": "db"}});
            let endpoints = json!([{"addresses": [address], "conditions": {"ready": ready}}]);
            let ports = json!([{"name": "sql", "port": 6000}]);
            f::object(
                "db",
                &json!({"metadata": metadata, "addressType": family, "endpoints": endpoints, "ports": ports}),
                &json!({}),
            )
        };
        let slices = [
            slice("IPv4", "10.1.0.1", true),
            slice("IPv4", "10.1.0.2", false),
            slice("IPv6", "fd00::1", true),
            slice("FQDN", "127.0.0.1", true),
        ];
        let addresses =
            |all: &[&str]| Ok(Endpoints::Addresses(all.iter().map(|address| address.parse().unwrap()).collect()));
        let external = |port| Ok(Endpoints::Dns { name: "db.example.com".into(), port });
        for (spec, target, expected) in [
            (json!({}), "db:sql", addresses(&["10.0.0.1:5432"])),
            (json!({}), "db:80", Err(Reason::PortNotFound)),
            (json!({}), "web:80", Err(Reason::ServiceNotFound)),
            (json!({"ports": [{"port": 53, "protocol": "UDP"}]}), "db:53", Err(Reason::PortNotFound)),
            (json!({"clusterIP": "None", "ipFamilies": ["IPv4", "IPv6"]}), "db:5432", addresses(&["10.1.0.1:6000"])),
            (json!({"clusterIP": "None", "selector": null}), "db:sql", addresses(&["10.1.0.1:6000", "[fd00::1]:6000"])),
            (json!({"clusterIP": "None", "ports": [{"name": "web", "port": 80}]}), "db:80", Err(Reason::NoEndpoints)),
            (json!({"type": "ExternalName", "externalName": "db.example.com"}), "db:sql", external(5432)),
            (json!({"type": "ExternalName", "externalName": "db.example.com", "ports": null}), "db:1", external(1)),
        ] {
            let catalog = Catalog::new(&[f::service("db", &json!({"spec": spec}))], &slices, &BTreeSet::new());
            let endpoints = catalog.resolve(&Target::parse(target, "op").unwrap(), Protocol::Tcp);
            assert_eq!(endpoints.map_err(|fault| fault.reason), expected, "{spec} {target}");
        }
    }
}
