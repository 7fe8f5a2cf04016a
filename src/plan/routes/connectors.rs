//! Gives each Connector its routes.

mod closed;

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;

pub use self::closed::NodeNetwork;
use super::Planner;
use super::placing::Placing;
use crate::crd::{Router, SplitDns};
use crate::model::subnet::{Subnets, overlap, parse_prefix};
use crate::model::{Fault, Reason, Source};
use crate::source::connector::ConnectorRequest;

const CLUSTER_SERVICES: &str = "spec.subnetRouter.clusterServices";

/// What the operator has found out about the cluster's Services.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceNetwork {
    pub ranges: Vec<IpNet>,
    /// None if no name server was found in the ranges.
    pub dns: Option<SplitDns>,
}

impl Planner<'_> {
    pub(super) fn plan_connectors(&mut self, requests: &[ConnectorRequest], placing: &mut Placing) {
        let snapshot = self.snapshot;
        let current: BTreeMap<_, _> = snapshot
            .hosts
            .iter()
            .filter_map(|(name, host)| Some((&host.spec.role().router()?.connector, name)))
            .collect();
        let requests = requests.iter().map(|one| (&one.host, current.get(&one.host.source.name).copied(), one));
        for (name, request) in self.place_all(requests.collect(), placing) {
            let (source, Some(spec)) = (&request.host.source, placing.hosts.get_mut(&name)) else { continue };
            let old = current.get(&source.name).and_then(|old| snapshot.hosts[*old].spec.role().router());
            let as_app =
                request.conflicting_app.clone().filter(|_| old.is_some_and(|old| old.app_connector)).map(|routes| {
                    ConnectorRequest {
                        routes,
                        app_connector: true,
                        cluster_services: false,
                        exit_node: false,
                        ..request.clone()
                    }
                });
            let mut router = self.router(as_app.as_ref().unwrap_or(request), old);
            if snapshot.outdated_groups.contains(&spec.group) {
                self.hold_back_router(source, &spec.group, &mut router);
            }
            spec.router = Some(router);
        }
    }

    fn router(&mut self, request: &ConnectorRequest, current: Option<&Router>) -> Router {
        let (source, in_force) = (&request.host.source, current.map(Router::subnets).unwrap_or_default());
        // A failed look-up must not withdraw a route.
        let stored =
            || ServiceNetwork { ranges: in_force.service_ranges.clone(), dns: current.and_then(|old| old.dns.clone()) };
        let needs_network = request.cluster_services || request.exit_node;
        let network = if needs_network { self.snapshot.network.clone().unwrap_or_else(stored) } else { <_>::default() };
        if needs_network && network.ranges.is_empty() {
            let key = if request.cluster_services { CLUSTER_SERVICES } else { "spec.exitNode" };
            let advice = "the cluster's Service ranges were not found; set the Helm value cluster.serviceRanges";
            self.report(source, key, Fault::new(Reason::ServiceRangesUnknown, advice));
        }
        let mut written = request.routes.clone();
        written.sort_by_key(|route| !in_force.routes.contains(route));
        let mut routes: Vec<IpNet> = Vec::new();
        for route in written {
            match routes.iter().find(|other| overlap(other, &route)) {
                None => routes.push(route),
                Some(other) if *other == route => {}
                Some(other) => {
                    let narrower = if other.contains(&route) { route } else { *other };
                    let advice = format!("it overlaps {other}; remove {narrower}, or split the other");
                    self.report(source, &route.to_string(), Fault::new(Reason::InvalidRoute, advice));
                }
            }
        }
        for range in network.ranges.iter().filter(|_| request.cluster_services) {
            match parse_prefix(&range.to_string()) {
                Ok(range) if routes.iter().any(|route| route.contains(&range)) => {}
                Ok(range) => routes.push(range),
                Err(cause) => {
                    let advice = format!("the Service range {range} cannot be routed: {cause}");
                    self.report(source, CLUSTER_SERVICES, Fault::new(Reason::InvalidRoute, advice));
                }
            }
        }
        if request.cluster_services && network.dns.is_none() && !network.ranges.is_empty() {
            let advice = "the cluster's DNS has no ClusterIP, so names do not resolve; give it a Service named kube-dns \
                          in kube-system";
            self.report(source, CLUSTER_SERVICES, Fault::new(Reason::SplitDNSMissing, advice));
        }
        routes.sort();
        let exit_node = request.exit_node && !network.ranges.is_empty();
        let cluster_ranges = if exit_node { self.public_cluster_ranges() } else { Vec::new() };
        let subnets = Subnets {
            routes,
            exit_node,
            learns: request.app_connector,
            service_ranges: network.ranges,
            cluster_ranges,
            ..<_>::default()
        };
        // What cannot be read may still be a backend.
        let kept = if self.snapshot.is_partial { in_force.closed } else { <_>::default() };
        let closed = if request.include_exposed { <_>::default() } else { self.closed_ports(&subnets, kept) };
        Router {
            connector: source.name.clone(),
            routes: texts(&subnets.routes),
            exit_node,
            app_connector: request.app_connector,
            approve: request.approve,
            service_ranges: texts(&subnets.service_ranges),
            cluster_ranges: texts(&subnets.cluster_ranges),
            closed: closed.into_iter().map(|(port, ranges)| (port, texts(&ranges))).collect(),
            allow: request.audience.allow_list().map(texts),
            dns: network.dns.filter(|_| request.cluster_services),
        }
    }

    /// A proxy of an earlier release routes everything, for everyone. So with an allow list, it gets no routes.
    fn hold_back_router(&mut self, source: &Arc<Source>, group: &str, router: &mut Router) {
        let consequence = if router.allow.is_some() {
            (router.routes, router.exit_node, router.app_connector) = (Vec::new(), false, false);
            "has no allow lists, so nothing is routed"
        } else if !router.closed.is_empty() || !router.cluster_ranges.is_empty() {
            "also routes to what should be closed"
        } else {
            return;
        };
        let advice = format!(
            "ProxyGroup {group} has a replica of an earlier release, which {consequence}; wait for the rollout, or \
             remove the image from its ProxyClass"
        );
        self.report(source, "spec", Fault::new(Reason::ProxyTooOld, advice));
    }
}

fn texts<T: ToString>(all: &[T]) -> Vec<String> {
    all.iter().map(ToString::to_string).collect()
}
