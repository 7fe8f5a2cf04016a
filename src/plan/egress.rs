//! Egress Services to the ports that replicas listen on, and the EndpointSlices that lead there.
//!
//! A port is assigned in its group's status first. Hosts and slices are made only from what stands there,
//! so they agree whatever happens in between.

pub mod dns;
pub mod edge;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::routes::admission::{Labels, may_use, no_such_group};
use super::status::{is_ready, runs_in};
use crate::crd::conditions::Condition;
use crate::crd::{EgressRoute, GroupType, Login, ProxyGroup, TailnetHost, names};
use crate::model::{Fault, Problem, Reason};
use crate::source::egress::{EgressPort, EgressService};

pub const MANAGED_BY: (&str, &str) = ("endpointslice.kubernetes.io/managed-by", "tailport.dev");

/// Above the ports of the kubelet and kube-proxy, for groups on the host's network.
const LISTEN_PORTS: Range<u16> = 11_000..19_000;
/// Those that are resting count too, so that no group can use up the ports of all.
const ROUTES_PER_GROUP: usize = 1000;
/// Far longer than kube-proxy takes to drop an endpoint, or conntrack a UDP flow.
const QUARANTINE: SignedDuration = SignedDuration::from_mins(10);

pub struct Snapshot<'a> {
    pub namespace: &'a str,
    pub groups: BTreeMap<String, Arc<ProxyGroup>>,
    pub hosts: Vec<Arc<TailnetHost>>,
    pub pods: BTreeMap<String, Arc<Pod>>,
    pub namespace_labels: BTreeMap<String, Labels>,
}

#[derive(Default)]
pub struct Plan {
    /// Each egress group's assignments.
    pub routes: BTreeMap<String, Vec<EgressRoute>>,
    pub slices: Vec<EndpointSlice>,
    /// By the Service's UID.
    pub conditions: BTreeMap<String, Condition>,
    pub problems: Vec<Problem>,
}

pub fn plan(services: &[EgressService], snapshot: &Snapshot, now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    for group in snapshot.groups.values().filter(|group| group.spec.kind == GroupType::Egress) {
        let released = |route: &EgressRoute| EgressRoute {
            released_at: route.released_at.clone().or(Some(Time(now))),
            ..route.clone()
        };
        plan.routes.insert(group.name_any(), group.egress_routes().iter().map(released).collect());
    }
    // Across groups too, since two may share a node's network.
    let mut taken: BTreeSet<_> = plan.routes.values().flatten().map(|route| route.listen_port).collect();
    for service in services {
        let mut faults = service.left_out.clone();
        let standing = snapshot.admit(service, &mut faults).map(|(group, target)| {
            let table = plan.routes.entry(group.name_any()).or_default();
            faults.extend(
                service.ports.iter().filter_map(|port| assign(table, &mut taken, service, port, &target).err()),
            );
            let replicas = snapshot.ready_replicas(group);
            plan.slices.extend(slice(service, group, &replicas));
            judge(service, group, &replicas, &target, &mut faults)
        });
        let listed = faults.iter().map(|fault| fault.message.as_str()).collect::<Vec<_>>().join(". ");
        let condition = match (standing, faults.first()) {
            (Some(condition), None) => condition,
            (Some(condition), Some(_)) if condition.is_true => {
                Condition::yes(Reason::Degraded, format!("{}; {listed}", condition.message))
            }
            (_, first) => Condition::no(first.map_or(Reason::InvalidEntry, |fault| fault.reason), listed),
        };
        plan.conditions.insert(service.source.uid.clone(), condition);
        let problem =
            |fault| Problem { source: Arc::clone(&service.source), key: names::TAILNET_TARGET.to_owned(), fault };
        plan.problems.extend(faults.into_iter().map(problem));
    }
    for table in plan.routes.values_mut() {
        table.retain(|route| route.released_at.as_ref().is_none_or(|time| now.duration_since(time.0) < QUARANTINE));
        table.sort_by_key(|route| route.listen_port);
    }
    plan
}

/// The routes that a group has in force for a Service.
pub fn routes_of<'a>(
    group: &'a ProxyGroup,
    service: &EgressService,
) -> impl Iterator<Item = &'a EgressRoute> + use<'a> {
    let key = service.key();
    group.egress_routes().iter().filter(move |route| route.service == key && route.released_at.is_none())
}

impl Snapshot<'_> {
    /// The Service's group and target. If an annotation has stopped making sense, they stay as they were.
    fn admit(&self, service: &EgressService, faults: &mut Vec<Fault>) -> Option<(&ProxyGroup, String)> {
        let in_force =
            self.groups.values().find_map(|group| Some((&**group, routes_of(group, service).next()?.target.clone())));
        let asked = service.target.clone().and_then(|target| {
            Ok((self.group_for(service.group.clone()?, in_force.as_ref().map(|pair| pair.0))?, target))
        });
        let (group, target) = match (asked, in_force) {
            (Ok(asked), _) => asked,
            (Err(fault), Some(kept)) if fault.reason != Reason::UnsuitableService => {
                faults.push(Fault {
                    message: format!("{}. Until then it still leads to {}", fault.message, kept.1),
                    ..fault
                });
                kept
            }
            (Err(fault), _) => {
                faults.push(fault);
                return None;
            }
        };
        let namespace = service.source.namespace.as_str();
        let tenant = (namespace != self.namespace).then(|| (namespace, self.namespace_labels.get(namespace)));
        may_use(group, GroupType::Egress, tenant).map_err(|fault| faults.push(fault)).ok().map(|()| (group, target))
    }

    /// A Service that names no group keeps the one that it has, or else gets the only one that there is.
    fn group_for<'a>(
        &'a self,
        named: Option<String>,
        current: Option<&'a ProxyGroup>,
    ) -> Result<&'a ProxyGroup, Fault> {
        if let Some(name) = named {
            return self.groups.get(&name).map(AsRef::as_ref).ok_or_else(|| no_such_group(&name));
        }
        let mut candidates = self.groups.values().filter(|group| group.spec.kind == GroupType::Egress);
        match (current, candidates.next(), candidates.next()) {
            (Some(current), ..) => Ok(current),
            (None, Some(only), None) => Ok(only),
            (None, None, _) => {
                Err(Fault::new(Reason::GroupNotFound, "there is no ProxyGroup of type egress; create one"))
            }
            _ => Err(Fault::new(
                Reason::GroupNotFound,
                format!("there are several egress groups; name one in {}", names::PROXY_GROUP),
            )),
        }
    }

    fn ready_replicas(&self, group: &ProxyGroup) -> Vec<(&TailnetHost, IpAddr)> {
        let address = |host: &TailnetHost| {
            let pod = self.pods.get(&host.spec.egress.as_ref()?.replica)?;
            let serves = runs_in(host.holder()?, pod) && is_ready(pod) && pod.metadata.deletion_timestamp.is_none();
            pod.status
                .as_ref()
                .filter(|_| serves && host.login() == Some(Login::Running))?
                .pod_ip
                .as_ref()?
                .parse()
                .ok()
        };
        let members = self
            .hosts
            .iter()
            .filter(|host| Some(&host.spec.group) == group.metadata.name.as_ref() && host.is_claimed());
        let mut replicas: Vec<_> = members.filter_map(|host| Some((&**host, address(host)?))).collect();
        replicas.sort_by_key(|(_, address)| *address);
        replicas
    }
}

/// Puts a port in force. One that the Service has had, even until lately, keeps its number.
fn assign(
    table: &mut Vec<EgressRoute>,
    taken: &mut BTreeSet<u16>,
    service: &EgressService,
    port: &EgressPort,
    target: &str,
) -> Result<(), Fault> {
    let (key, &EgressPort { protocol, port: service_port, target_port, .. }) = (service.key(), port);
    let route = |listen_port| EgressRoute {
        service: key.clone(),
        service_port,
        protocol,
        listen_port,
        target: target.to_owned(),
        target_port,
        released_at: None,
    };
    if let Some(own) =
        table.iter_mut().find(|own| (&own.service, own.service_port, own.protocol) == (&key, service_port, protocol))
    {
        *own = route(own.listen_port);
        return Ok(());
    }
    let free = LISTEN_PORTS.into_iter().find(|number| table.len() < ROUTES_PER_GROUP && taken.insert(*number));
    let advice = || {
        format!(
            "port {service_port} is left out: a group has at most {ROUTES_PER_GROUP} ports, resting ones too, and all groups {}; use another group, or wait",
            LISTEN_PORTS.len()
        )
    };
    table.push(route(free.ok_or_else(|| Fault::new(Reason::LimitReached, advice()))?));
    Ok(())
}

fn slice(service: &EgressService, group: &ProxyGroup, replicas: &[(&TailnetHost, IpAddr)]) -> Option<EndpointSlice> {
    let port = |route: &EgressRoute| {
        let name = service
            .ports
            .iter()
            .find(|port| (port.port, port.protocol) == (route.service_port, route.protocol))?
            .name
            .clone();
        Some(EndpointPort {
            name,
            port: Some(route.listen_port.into()),
            protocol: Some(route.protocol.to_string()),
            app_protocol: None,
        })
    };
    let ports: Vec<_> = routes_of(group, service).filter_map(port).collect();
    let ipv4 = service.cluster_ip.filter(|_| !ports.is_empty())?.is_ipv4();
    let endpoint = |(_, address): &(_, IpAddr)| {
        let conditions = Some(EndpointConditions { ready: Some(true), ..EndpointConditions::default() });
        (address.is_ipv4() == ipv4).then(|| Endpoint {
            addresses: vec![address.to_string()],
            conditions,
            ..Endpoint::default()
        })
    };
    let source = &service.source;
    let owner = OwnerReference {
        api_version: "v1".to_owned(),
        kind: "Service".to_owned(),
        name: source.name.clone(),
        uid: source.uid.clone(),
        ..OwnerReference::default()
    };
    let labels = [("kubernetes.io/service-name", source.name.as_str()), MANAGED_BY]
        .map(|(key, value)| (key.to_owned(), value.to_owned()));
    Some(EndpointSlice {
        metadata: ObjectMeta {
            name: Some(format!("{}.tailport", source.name)),
            namespace: Some(source.namespace.clone()),
            labels: Some(labels.into()),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        },
        address_type: if ipv4 { "IPv4" } else { "IPv6" }.to_owned(),
        ports: Some(ports),
        endpoints: replicas.iter().filter_map(endpoint).collect(),
    })
}

/// How the Service's routes fare on the replicas, whose complaints are added to `faults`.
fn judge(
    service: &EgressService,
    group: &ProxyGroup,
    replicas: &[(&TailnetHost, IpAddr)],
    target: &str,
    faults: &mut Vec<Fault>,
) -> Condition {
    if replicas.is_empty() {
        return Condition::no(Reason::NoReplica, format!("ProxyGroup {} has no ready replica", group.name_any()));
    }
    if replicas.iter().all(|(_, address)| Some(address.is_ipv4()) != service.cluster_ip.map(|own| own.is_ipv4())) {
        return Condition::no(
            Reason::UnsuitableService,
            "its first IP family is not the pods' first; set spec.ipFamilies to match",
        );
    }
    let mut working = false;
    for route in routes_of(group, service).filter(|route| route.target == target) {
        let has_route =
            |host: &&TailnetHost| host.spec.egress.as_ref().is_some_and(|egress| egress.routes.contains(route));
        let reports = replicas.iter().map(|(host, _)| *host).filter(has_route).filter_map(|host| host.report());
        let mut reports = reports
            .flat_map(|report| &report.egress)
            .filter(|report| report.listen_port == route.listen_port)
            .peekable();
        let reported = reports.peek().is_some();
        match reports
            .find_map(|report| report.problem.as_ref())
            .map(|problem| Fault::new(Reason::TargetUnreachable, problem))
        {
            Some(fault) if !faults.contains(&fault) => faults.push(fault),
            problem => working |= reported && problem.is_none(),
        }
    }
    if working {
        Condition::yes(Reason::Serving, format!("leads to {target}"))
    } else {
        Condition::no(Reason::Connecting, "the replicas are taking it in")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// Plans, stores the assignments as the operator does, and gives those in force.
    fn settle(group: &mut ProxyGroup, names: &[&str], minute: i64) -> Vec<(String, u16)> {
        let service = |name: &&str| {
            let metadata =
                json!({"namespace": "op", "name": name, "annotations": {"tailport.dev/tailnet-target": "db"}});
            Arc::new(
                from_value(json!({"metadata": metadata, "spec": {"clusterIP": "10.0.0.1", "ports": [{"port": 1}]}}))
                    .unwrap(),
            )
        };
        let services = EgressService::read_all(&names.iter().map(service).collect::<Vec<_>>());
        let groups = [("out".to_owned(), Arc::new(group.clone()))].into();
        let snapshot = Snapshot {
            namespace: "op",
            groups,
            hosts: Vec::new(),
            pods: BTreeMap::new(),
            namespace_labels: BTreeMap::new(),
        };
        let routes =
            plan(&services, &snapshot, Timestamp::from_second(minute * 60).unwrap()).routes.remove("out").unwrap();
        group.status.get_or_insert_default().egress_routes.clone_from(&routes);
        routes
            .into_iter()
            .filter(|route| route.released_at.is_none())
            .map(|route| (route.service, route.listen_port))
            .collect()
    }

    #[test]
    fn a_port_stays_with_its_service_and_rests_before_another_gets_it() {
        let group = &mut ProxyGroup::new("out", from_value(json!({"type": "egress"})).unwrap());
        let of =
            |pairs: &[(&str, u16)]| pairs.iter().map(|(name, port)| (format!("op/{name}"), *port)).collect::<Vec<_>>();
        assert_eq!(settle(group, &["b", "c"], 0), of(&[("b", 11_000), ("c", 11_001)]));
        assert_eq!(settle(group, &["a", "c"], 1), of(&[("c", 11_001), ("a", 11_002)]));
        assert_eq!(settle(group, &["a", "d"], 10), of(&[("a", 11_002), ("d", 11_003)]));
        assert_eq!(settle(group, &["a", "c"], 11), of(&[("c", 11_001), ("a", 11_002)]));
        assert_eq!(settle(group, &["e"], 12), of(&[("e", 11_000)]));
    }
}
