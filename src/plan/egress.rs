//! Plans egress Services: the ports that replicas listen on, and the EndpointSlices that point to those ports.
//!
//! A port is first written to its group's status. Hosts and slices are made only from that status, so they always agree.

pub mod callers;
mod devices;
pub mod dns;
pub mod edge;
mod ports;
mod replicas;
#[cfg(test)]
mod tests;

use crate::crd::conditions::{self, READY};
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;

use self::devices::Devices;
use self::ports::{ActiveRoutes, Assignments};
use super::routes::Policy;
use super::routes::admission::{Labels, may_use, no_such_group, tenant_rules};
use crate::crd::conditions::Condition;
use crate::crd::{EgressRoute, GroupType, ProxyGroup, TailnetHost, names};
use crate::model::{Fault, Problem, Reason};
use crate::source::egress::EgressService;

pub const MANAGED_BY: (&str, &str) = ("endpointslice.kubernetes.io/managed-by", "tailport.dev");

pub struct EgressSnapshot<'a> {
    pub policy: &'a Policy,
    pub groups: BTreeMap<String, Arc<ProxyGroup>>,
    pub hosts: Vec<Arc<TailnetHost>>,
    pub pods: BTreeMap<String, Arc<Pod>>,
    pub namespace_labels: BTreeMap<String, Labels>,
    /// By TailnetHost name.
    pub identity_owners: BTreeMap<String, String>,
    /// By hostname, the namespace that a main ConfigMap hands the host to.
    pub handed_to: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct EgressPlan {
    /// Each egress group's assignments.
    pub routes: BTreeMap<String, Vec<EgressRoute>>,
    pub slices: Vec<EndpointSlice>,
    /// By the Service's UID.
    pub conditions: BTreeMap<String, Condition>,
    pub problems: Vec<Problem>,
}

pub fn plan(services: &[EgressService], snapshot: &EgressSnapshot, now: Timestamp) -> EgressPlan {
    let groups = snapshot.groups.values().map(AsRef::as_ref);
    let egress_groups: Vec<_> = groups.filter(|group| group.spec.kind == GroupType::Egress).collect();
    let active = ActiveRoutes::of(egress_groups.iter().copied());
    let ready_replicas = replicas::ready(&snapshot.hosts, &snapshot.pods);
    let mut assignments = Assignments::new(&snapshot.policy.namespace, egress_groups.iter().copied(), now);
    let (mut plan, mut devices) = (EgressPlan::default(), Devices::new(snapshot));
    for service in services {
        let (key, mut faults) = (service.key(), service.left_out.clone());
        let active = active.of_service(&key);
        let admitted = snapshot.admit(service, active.first().copied(), &egress_groups, &mut faults);
        let admitted = admitted.and_then(|(group, target)| {
            let quota = snapshot.route_quota(group, &service.source.namespace);
            Some((group, target, quota, devices.admit(service, group).map_err(|fault| faults.push(fault)).ok()?))
        });
        let state =
            admitted.map(|(group, target, quota, device)| {
                let name = group.name_any();
                faults.extend(service.ports.iter().filter_map(|port| {
                    assignments.assign(&name, service, port, (&target, device.as_ref()), quota).err()
                }));
                let in_group = active.iter().filter(|(other, _)| other.metadata.name == group.metadata.name);
                let routes: Vec<_> = in_group.map(|(_, route)| *route).filter(|route| route.device == device).collect();
                let host = device.as_ref().map(|device| device.hostname.as_str());
                let replicas = ready_replicas.get(&(name.as_str(), host)).map_or(&[][..], Vec::as_slice);
                plan.slices.extend(replicas::slices(service, &routes, replicas));
                if let Some(host) = host.filter(|_| replicas.is_empty()) {
                    return snapshot.waiting_for(&name, host);
                } else if replicas.is_empty() {
                    return Condition::no(Reason::NoReplica, format!("ProxyGroup {name} has no ready replica"));
                }
                replicas::condition(service, &routes, replicas, &target, &snapshot.policy.namespace, &mut faults)
            });
        let listed = faults.iter().map(|fault| fault.message.as_str()).collect::<Vec<_>>().join(". ");
        let condition = match (state, faults.first()) {
            (Some(state), None) => state,
            (Some(state), Some(_)) if state.is_true => {
                Condition::yes(Reason::Degraded, format!("{}; {listed}", state.message))
            }
            (_, first) => Condition::no(first.map_or(Reason::InvalidEntry, |fault| fault.reason), listed),
        };
        plan.conditions.insert(service.source.uid.clone(), condition);
        let problem =
            |fault| Problem { source: Arc::clone(&service.source), key: names::TAILNET_TARGET.to_owned(), fault };
        plan.problems.extend(faults.into_iter().map(problem));
    }
    EgressPlan { routes: assignments.finish(now), ..plan }
}

impl EgressSnapshot<'_> {
    fn route_quota(&self, group: &ProxyGroup, namespace: &str) -> Option<u16> {
        let rules = tenant_rules(group, self.namespace_labels.get(namespace)).ok().flatten();
        rules.filter(|_| namespace != self.policy.namespace)?.max_routes
    }

    /// Why a Service's own host does not run.
    fn waiting_for(&self, group: &str, name: &str) -> Condition {
        let host = self.hosts.iter().find(|host| host.spec.group == group && host.spec.hostname == name);
        let ready = host.and_then(|host| conditions::get(host.conditions(), READY)).filter(|ready| !ready.is_true);
        let ready = host.and_then(|host| replicas::wrong_tags(host)).or(ready);
        let waiting = Condition::no(Reason::Connecting, format!("waiting for host {name}"));
        ready.map_or(waiting, |ready| Condition::no(ready.reason, format!("host {name}: {}", ready.message)))
    }

    /// The Service's group and target. If an annotation has become invalid, both keep their values from `current`.
    fn admit<'a>(
        &'a self,
        service: &EgressService,
        current: Option<(&'a ProxyGroup, &EgressRoute)>,
        egress_groups: &[&'a ProxyGroup],
        faults: &mut Vec<Fault>,
    ) -> Option<(&'a ProxyGroup, String)> {
        // A Service that names no group keeps its current group. If it has none, it gets the only egress group.
        let group = || match (service.group.clone()?, current, egress_groups) {
            (Some(name), ..) => self.groups.get(&name).map(AsRef::as_ref).ok_or_else(|| no_such_group(&name)),
            (None, Some((group, _)), _) | (None, None, &[group]) => Ok(group),
            (None, None, []) => {
                Err(Fault::new(Reason::GroupNotFound, "there is no ProxyGroup of type egress; create one"))
            }
            (None, None, _) => {
                let setting =
                    if service.is_of_edge_node { "the Helm value edgeNodes.proxyGroup" } else { names::PROXY_GROUP };
                Err(Fault::new(
                    Reason::GroupNotFound,
                    format!("there are several egress groups; name one in {setting}"),
                ))
            }
        };
        let (group, target) = match (service.target.clone().and_then(|target| Ok((group()?, target))), current) {
            (Ok(asked), _) => asked,
            (Err(fault), Some((group, route))) if fault.reason != Reason::UnsuitableService => {
                let message = format!("{}. Until then it still forwards to {}", fault.message, route.full_target());
                faults.push(Fault { message, ..fault });
                (group, route.full_target())
            }
            (Err(fault), _) => {
                faults.push(fault);
                return None;
            }
        };
        let namespace = service.source.namespace.as_str();
        let tenant = (namespace != self.policy.namespace).then(|| (namespace, self.namespace_labels.get(namespace)));
        may_use(group, GroupType::Egress, tenant).map_err(|fault| faults.push(fault)).ok().map(|()| (group, target))
    }
}
