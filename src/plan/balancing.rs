//! Which of a Service's endpoints a proxy uses, from the Service's EndpointSlices.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::ResourceExt;

use super::routes::backend::{is_hand_written, service_of};
use crate::model::Balancing;
use crate::model::subnet::is_forbidden;

/// Where the proxy runs.
#[derive(Clone, Default, PartialEq)]
pub struct Topology {
    pub node: String,
    pub zone: Option<String>,
}

/// The EndpointSlices of one namespace, by their Service's name.
#[derive(Default)]
pub struct NamespaceSlices(HashMap<String, Arc<ServiceSlices>>);

/// By the slice's name. Only what a proxy needs is kept.
#[derive(Clone, Default)]
pub struct ServiceSlices(BTreeMap<String, Slice>);

#[derive(Clone)]
struct Slice {
    is_hand_written: bool,
    is_empty: bool,
    /// By name.
    ports: Vec<(String, u16)>,
    ready: Vec<ReadyEndpoint>,
}

#[derive(Clone)]
struct ReadyEndpoint {
    address: IpAddr,
    for_nodes: Vec<String>,
    for_zones: Vec<String>,
}

impl NamespaceSlices {
    pub fn update(&mut self, slice: &EndpointSlice) {
        // The slice's label may have named another Service before.
        self.remove(slice);
        let Some((_, service)) = service_of(slice).filter(|_| slice.address_type != "FQDN") else { return };
        let ports = slice.ports.iter().flatten();
        let ports = ports.filter_map(|port| Some((port.name.clone().unwrap_or_default(), port.port?.try_into().ok()?)));
        let kept = Slice {
            is_hand_written: is_hand_written(slice),
            is_empty: slice.endpoints.is_empty(),
            ports: ports.collect(),
            ready: slice.endpoints.iter().filter_map(ReadyEndpoint::of).collect(),
        };
        Arc::make_mut(self.0.entry(service).or_default()).0.insert(slice.name_any(), kept);
    }

    pub fn remove(&mut self, slice: &EndpointSlice) {
        let name = slice.name_any();
        self.0.retain(|_, slices| {
            if slices.0.contains_key(&name) {
                Arc::make_mut(slices).0.remove(&name);
            }
            !slices.0.is_empty()
        });
    }

    /// The value is replaced at each change, for as long as a clone of it exists.
    pub fn of(&self, service: &str) -> Option<&Arc<ServiceSlices>> {
        self.0.get(service)
    }
}

impl ReadyEndpoint {
    fn of(endpoint: &Endpoint) -> Option<Self> {
        let is_ready = endpoint.conditions.as_ref().and_then(|state| state.ready) != Some(false);
        let address = endpoint.addresses.first()?.parse().ok().filter(|address| is_ready && !is_forbidden(*address))?;
        let hints = endpoint.hints.clone().unwrap_or_default();
        Some(Self {
            address,
            for_nodes: hints.for_nodes.into_iter().flatten().map(|node| node.name).collect(),
            for_zones: hints.for_zones.into_iter().flatten().map(|zone| zone.name).collect(),
        })
    }
}

impl ServiceSlices {
    /// The ready endpoints in the ClusterIP's family, each with whether it is close to the proxy. None if the slices say
    /// nothing about the port, as when the Service has changed and the route has not followed yet.
    pub fn endpoints(
        &self,
        balancing: &Balancing,
        cluster_ip: IpAddr,
        here: &Topology,
    ) -> Option<BTreeMap<SocketAddr, bool>> {
        let is_usable = |slice: &&Slice| balancing.hand_written || !slice.is_hand_written;
        let slices: Vec<_> = self.0.values().filter(is_usable).collect();
        let port_in = |slice: &Slice| {
            let named = slice.ports.iter().find(|(name, _)| *name == balancing.port_name);
            if balancing.any_port { Some(0) } else { Some(named?.1) }
        };
        let with_port: Vec<_> = slices.iter().filter_map(|slice| Some((slice, port_in(slice)?))).collect();
        if slices.is_empty() || with_port.is_empty() && slices.iter().any(|slice| !slice.is_empty) {
            // The ClusterIP would lead to the slices that the route may not use.
            return self.0.values().any(|slice| !is_usable(&slice) && !slice.is_empty).then(BTreeMap::new);
        }
        let ready = with_port.iter().flat_map(|(slice, port)| slice.ready.iter().map(move |one| (one, *port)));
        let ready: Vec<_> = ready.filter(|(one, _)| one.address.is_ipv4() == cluster_ip.is_ipv4()).collect();

        // As for kube-proxy, hints count only if all endpoints have some, and one is for this node or zone.
        let by_hints = |hints: fn(&ReadyEndpoint) -> &[String], own: &String| {
            let close: Vec<_> = ready.iter().map(|(one, _)| hints(one).contains(own)).collect();
            (close.contains(&true) && ready.iter().all(|(one, _)| !hints(one).is_empty())).then_some(close)
        };
        let close =
            by_hints(|one| &one.for_nodes, &here.node).or_else(|| by_hints(|one| &one.for_zones, here.zone.as_ref()?));
        let addresses = ready.iter().map(|(one, port)| SocketAddr::new(one.address, *port));
        Some(addresses.zip(close.unwrap_or_else(|| vec![true; ready.len()])).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn slice(name: &str, manager: &str, endpoints: &Value) -> EndpointSlice {
        let labels = json!({"kubernetes.io/service-name": "web", "endpointslice.kubernetes.io/managed-by": manager});
        let metadata = json!({"namespace": "a", "name": name, "labels": labels});
        let ports = json!([{"name": "http", "port": 8080}]);
        from_value(json!({"metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints}))
            .unwrap()
    }

    /// A far endpoint is in brackets.
    fn used(all: &[EndpointSlice], balancing: &Balancing) -> Option<String> {
        let mut slices = NamespaceSlices::default();
        for slice in all {
            slices.update(slice);
        }
        let here = Topology { node: "n1".into(), zone: Some("z1".into()) };
        let found = slices.of("web")?.endpoints(balancing, [10, 96, 0, 1].into(), &here)?;
        let show =
            |(address, is_close): (SocketAddr, _)| if is_close { address.to_string() } else { format!("[{address}]") };
        Some(found.into_iter().map(show).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn only_ready_endpoints_of_the_slices_that_the_route_may_use_count() {
        let own = |endpoints| slice("own", "endpointslice-controller.k8s.io", &endpoints);
        let terminating = json!({"addresses": ["10.0.0.2"], "conditions": {"ready": false, "serving": true}});
        let slices = [
            own(json!([{"addresses": ["10.0.0.1"]}, terminating, {"addresses": ["fd00::1"]}])),
            slice("other", "someone", &json!([{"addresses": ["192.0.2.1"]}, {"addresses": ["169.254.1.1"]}])),
        ];
        let http = Balancing { port_name: "http".into(), ..Balancing::default() };
        assert_eq!(used(&slices, &http).unwrap(), "10.0.0.1:8080");
        assert_eq!(
            used(&slices, &Balancing { hand_written: true, ..http.clone() }).unwrap(),
            "10.0.0.1:8080 192.0.2.1:8080"
        );
        assert_eq!(used(&[own(json!([terminating]))], &http).unwrap(), "");
        assert_eq!(used(&[EndpointSlice { ports: None, ..own(json!([])) }], &http).unwrap(), "");
        assert_eq!(used(&slices[..1], &Balancing::default()), None);
        assert_eq!(used(&slices, &Balancing::default()).unwrap(), "");
        assert_eq!(used(&slices[1..], &http).unwrap(), "");
    }

    #[test]
    fn hints_count_as_they_do_for_kube_proxy() {
        let hints = |node: &str, zone: &str| {
            let list = |name: &str| Vec::from_iter((!name.is_empty()).then(|| json!({"name": name})));
            json!({"forNodes": list(node), "forZones": list(zone)})
        };
        for (first, second, expected) in [
            (hints("n1", "z1"), hints("n2", "z1"), "10.0.0.1:8080 [10.0.0.2:8080]"),
            (hints("n3", "z2"), hints("n2", "z1"), "[10.0.0.1:8080] 10.0.0.2:8080"),
            (hints("", "z1"), hints("", ""), "10.0.0.1:8080 10.0.0.2:8080"),
            (hints("", "z2"), hints("", "z3"), "10.0.0.1:8080 10.0.0.2:8080"),
        ] {
            let endpoints =
                json!([{"addresses": ["10.0.0.1"], "hints": first}, {"addresses": ["10.0.0.2"], "hints": second}]);
            let http = Balancing { port_name: "http".into(), hand_written: true, ..Balancing::default() };
            assert_eq!(used(&[slice("own", "", &endpoints)], &http).unwrap(), expected);
        }
    }
}
