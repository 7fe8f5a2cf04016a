//! Gives each Connector its host and its routes. Administrators' own routes may share that host.

mod closed;

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;

pub use self::closed::NodeNetwork;
use super::generated::ReservedNames;
use super::{Candidate, Planner, admission, object_name};
use crate::crd::{GroupType, ProxyGroup, Router, SplitDns, TailnetHostSpec};
use crate::model::subnet::{Subnets, overlap, parse_prefix};
use crate::model::{Fault, HostEntry, Problem, Reason, Source, Tags};
use crate::source::connector::ConnectorRequest;

const CLUSTER_SERVICES: &str = "spec.subnetRouter.clusterServices";

/// What the operator has found out about the cluster's Services.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceNetwork {
    pub ranges: Vec<IpNet>,
    /// None if no name server was found in the ranges.
    pub dns: Option<SplitDns>,
}

/// The Connectors' hosts, by TailnetHost name. They have no routes of their own yet.
pub(super) type Routers = BTreeMap<String, TailnetHostSpec>;

impl Planner<'_> {
    /// Adds an entry to `broken` for each Connector that gets no host, so that its device is kept.
    pub(super) fn plan_connectors(
        &mut self,
        mut requests: Vec<ConnectorRequest>,
        reserved: &ReservedNames,
        broken: &mut Vec<HostEntry>,
    ) -> Routers {
        let snapshot = self.snapshot;
        let current: BTreeMap<_, _> = (snapshot.hosts.iter())
            .filter_map(|(name, host)| Some((&host.spec.role().router()?.connector, (name, &host.spec))))
            .collect();
        // A Connector that has its name keeps it. After that, the oldest goes first.
        requests.sort_by_cached_key(|request| {
            let hostname = current.get(&request.source.name).map(|(_, spec)| spec.hostname.as_str());
            (hostname != Some(request.host.as_ref().map_or("", |host| host.as_str())), Arc::clone(&request.source))
        });
        let mut routers = Routers::new();
        for request in requests {
            let current = current.get(&request.source.name);
            let placed = self.place(&request, reserved, &routers).map_err(|Fault { reason, message }| {
                let is_usable = |(name, spec): &&(&String, &TailnetHostSpec)| {
                    !routers.contains_key(*name) && self.check_group(&spec.group).is_ok()
                };
                let last_good = current.filter(is_usable).map(|(name, spec)| ((*name).clone(), (*spec).clone()));
                let stays = last_good
                    .as_ref()
                    .map(|(_, spec)| format!(". Until then the last good host stays, {}", spec.hostname));
                self.report(&request.source, "spec", Fault::new(reason, message + &stays.unwrap_or_default()));
                last_good
            });
            if let Ok((name, spec)) | Err(Some((name, spec))) = placed {
                let mut router = self.router(&request, current.and_then(|(_, spec)| spec.role().router()));
                if self.snapshot.outdated_groups.contains(&spec.group) {
                    self.hold_back_router(&request.source, &spec.group, &mut router);
                }
                routers.insert(
                    name,
                    TailnetHostSpec { router: Some(router), routes: Vec::new(), guards: Vec::new(), ..spec },
                );
            } else if let Ok(host) = request.host {
                broken.push(HostEntry { source: request.source, key: "spec".to_owned(), host });
            }
        }
        routers
    }

    fn report(&mut self, source: &Arc<Source>, key: &str, fault: Fault) {
        self.problems.push(Problem { source: Arc::clone(source), key: key.to_owned(), fault });
    }

    fn check_group(&self, name: &str) -> Result<&ProxyGroup, Fault> {
        let group = self.snapshot.groups.get(name);
        group
            .filter(|group| admission::may_use(group, GroupType::Ingress, None).is_ok() && !group.publishes_services())
            .map(AsRef::as_ref)
            .ok_or_else(|| {
                let advice = format!(
                    "there is no ingress ProxyGroup {name} whose hosts are devices; create it, or set spec.proxyGroup"
                );
                Fault::new(Reason::GroupNotFound, advice)
            })
    }

    fn place(
        &self,
        request: &ConnectorRequest,
        reserved: &ReservedNames,
        taken: &Routers,
    ) -> Result<(String, TailnetHostSpec), Fault> {
        let (host, group_name) = (request.host.clone()?, request.group.clone()?);
        let group = self.check_group(&group_name)?;
        let tailnet = group.other_tailnet(&self.policy.control_server);
        let name = object_name(host.as_str(), tailnet);
        reserved.refusal(&name, &host).map_or(Ok(()), Err)?;

        let current = self.snapshot.hosts.get(&name).map(|host| &host.spec);
        let handed_to = self.handovers.get(host.as_str()).and_then(|handover| handover.namespace.as_ref());
        let owner = handed_to.or(current.map(|spec| &spec.owner)).or(self.snapshot.identity_owners.get(&name));
        let holder = match (taken.get(&name).and_then(|spec| spec.role().router()), owner) {
            (Some(router), _) => Some(format!("Connector {}", router.connector)),
            _ if current.is_some_and(|spec| !spec.role().has_device()) => Some("a Tailscale Service".to_owned()),
            _ if host == self.policy.shared_host => Some("all namespaces".to_owned()),
            (_, owner) => owner.and_then(|owner| self.as_tenant(owner)).map(|tenant| format!("namespace {tenant}")),
        };
        if let Some(holder) = holder {
            return Err(Fault::new(Reason::HostTaken, format!("host {host} belongs to {holder}; set spec.hostname")));
        }
        let spec = TailnetHostSpec {
            hostname: host.to_string(),
            group: group_name,
            tags: request.tags.clone()?.unwrap_or_else(|| group.tags(&self.policy.default_tags)).to_vec(),
            owner: self.policy.namespace.clone(),
            control_server: tailnet.cloned(),
            main: false,
            handed_over: false,
            unclaimed_since: None,
            kept_because: None,
            log_out: false,
            egress: None,
            replica: None,
            ..current.cloned().unwrap_or_default()
        };
        Ok((name, spec))
    }

    fn router(&mut self, request: &ConnectorRequest, current: Option<&Router>) -> Router {
        let (source, in_force) = (&request.source, current.map(Router::subnets).unwrap_or_default());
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
        let subnets = Subnets { routes, exit_node, service_ranges: network.ranges, cluster_ranges, ..<_>::default() };
        // What cannot be read may still be a backend.
        let kept = if self.snapshot.is_partial { in_force.closed } else { <_>::default() };
        let closed = if request.include_exposed { <_>::default() } else { self.closed_ports(&subnets, kept) };
        Router {
            connector: source.name.clone(),
            routes: texts(&subnets.routes),
            exit_node,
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
            (router.routes, router.exit_node) = (Vec::new(), false);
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

    /// Keeps tenants off a Connector's host, and gives the other candidates its group and tags.
    pub(super) fn share_with_connector(&mut self, host: &TailnetHostSpec, candidates: &mut Vec<Candidate>) {
        let (name, tags) = (&host.hostname, Tags::from_checked(&host.tags));
        let connector = host.router.as_ref().map_or("", |router| &router.connector);
        self.refuse_failing(candidates, |planner, Candidate { claim, config, .. }| {
            if planner.as_tenant(planner.owner_of(claim)).is_some() {
                let advice = format!("host {name} belongs to Connector {connector}; use another name");
                return Err(Fault::new(Reason::HostTaken, advice));
            }
            if config.group.as_ref().is_some_and(|group| *group != host.group)
                || config.tags.as_ref().is_some_and(|named| *named != tags)
            {
                let advice =
                    format!("host {name} has the group and tags of Connector {connector}; remove the annotation");
                return Err(Fault::new(Reason::HostDisagrees, advice));
            }
            Ok(())
        });
        for Candidate { config, .. } in candidates {
            (config.group, config.tags) = (Some(host.group.clone()), Some(tags.clone()));
        }
    }
}

fn texts<T: ToString>(all: &[T]) -> Vec<String> {
    all.iter().map(ToString::to_string).collect()
}
