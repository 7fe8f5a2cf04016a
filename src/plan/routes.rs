//! Plans TailnetHosts from claims. `docs/exposing.md` explains the rules for users.

pub mod admission;
pub mod backend;
pub mod certificates;
mod conflicts;
pub mod connectors;
mod domains;
mod endpoints;
mod exposed;
mod format;
pub mod gateway;
mod generated;
mod guards;
mod ingress_hosts;
pub mod limits;
pub mod mirror;
mod options;
mod placing;
mod publishing;
mod ranges;
pub mod renames;
mod retention;
pub mod secrets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use self::backend::Catalog;
use self::exposed::Exposed;
use self::generated::ReservedNames;
use self::retention::Asking;
use super::workload::ports;
use crate::crd::gateway_api::GatewayObjects;
use crate::crd::names::DEFAULT_GROUP;
use crate::crd::{ControlServer, ProxyGroup, TailnetHost, TailnetHostSpec};
use crate::model::{
    Access, Audience, Claim, Fault, Handover, HostEntry, Hostname, Problem, Route, RouteConfig, RouteKey, Source,
    SourceRef, Tags,
};
use crate::source::ingress::Canaries;
use crate::source::{SourceOptions, SourceRequests};

/// The installation's settings that affect planning.
#[derive(Clone)]
pub struct Policy {
    pub namespace: String,
    pub shared_host: Hostname,
    pub default_tags: Tags,
    pub control_server: ControlServer,
    /// Whether a ConfigMap's line dials an ExternalName Service at its numeric `targetPort`.
    pub ingress_nginx: bool,
    /// How long a DNS name stays with its namespace after its last route.
    pub retention: Duration,
}

#[derive(Default)]
pub struct Snapshot {
    pub groups: BTreeMap<String, Arc<ProxyGroup>>,
    pub hosts: BTreeMap<String, Arc<TailnetHost>>,
    pub namespace_labels: BTreeMap<String, BTreeMap<String, String>>,
    /// The owner that each identity Secret records, by TailnetHost name.
    pub identity_owners: BTreeMap<String, String>,
    pub catalog: Catalog,
    pub gateway_api: Arc<GatewayObjects>,
    /// None if it is not known. A Connector then keeps what its host has.
    pub network: Option<connectors::ServiceNetwork>,
    pub nodes: connectors::NodeNetwork,
    /// Set while some sources or Services cannot be read.
    pub is_partial: bool,
    /// The groups with a replica that does not read this release's routes.
    pub outdated_groups: BTreeSet<String>,
}

#[derive(Default)]
pub struct Plan {
    /// Every host that should exist, including hosts in retention.
    pub hosts: BTreeMap<String, TailnetHostSpec>,
    pub problems: Vec<Problem>,
    /// What sources should know, although nothing is wrong with them.
    pub notes: Vec<Problem>,
    pub granted: Vec<Grant>,
    pub gateway_api: gateway::Outcome,
}

/// An entry whose route is open.
#[derive(PartialEq)]
pub struct Grant {
    pub source: Arc<Source>,
    pub key: String,
    /// The TailnetHost's name.
    pub host: String,
    pub route: RouteKey,
}

/// A valid claim that has not been checked against the other claims yet.
struct Candidate {
    claim: Claim,
    config: RouteConfig,
    access: Access,
    /// Whether the claim's source already has this route.
    served: bool,
    /// Set if the source's entry is invalid. It then admits nobody, or `config` is the last good one.
    entry_fault: Option<Fault>,
}

impl Candidate {
    /// Two such candidates share their route without a conflict.
    fn asks_for_the_same(&self, other: &Self) -> bool {
        self.access == other.access && self.config.spec == other.config.spec
    }
}

/// A host after its conflicts are resolved.
struct ResolvedHost {
    name: String,
    /// The spec, without its routes.
    spec: TailnetHostSpec,
    /// Highest priority first. Several candidates may have one route if they ask for the same.
    candidates: Vec<Candidate>,
}

struct Planner<'a> {
    policy: &'a Policy,
    snapshot: &'a Snapshot,
    /// By host name.
    handovers: BTreeMap<String, Handover>,
    exposed: Exposed,
    bypassing: BTreeSet<SourceRef>,
    canaries: Canaries,
    options: BTreeMap<SourceRef, SourceOptions>,
    claimed_ports: ranges::ClaimedPorts,
    problems: Vec<Problem>,
}

pub fn plan(mut requests: SourceRequests, policy: &Policy, snapshot: &Snapshot, now: Timestamp) -> Plan {
    let (handovers, bypassing) = (std::mem::take(&mut requests.handovers), std::mem::take(&mut requests.bypassing));
    let (canaries, options) = (std::mem::take(&mut requests.canaries), std::mem::take(&mut requests.options));
    let (exposed, claimed_ports, problems) = Default::default();
    let mut planner =
        Planner { policy, snapshot, handovers, exposed, bypassing, canaries, options, claimed_ports, problems };
    planner.exposed = planner.find_exposed(&requests);
    let mut owners = planner.name_owners(now);
    planner.join_ingresses(&mut requests, &owners);
    let SourceRequests {
        mut claims,
        unreadable,
        mut broken,
        gateways,
        mut ingresses,
        connectors,
        relays,
        suspended,
        egress,
        egress_devices,
        failing_renames,
        ..
    } = requests;
    planner.claim_ingress_names(&mut owners, &mut claims, &mut broken);
    let gateway_api = planner.plan_gateways(&gateways, &mut owners, &mut claims, &mut broken);
    let trusted_headers = planner.trusted_headers(&claims, &ingresses);
    planner.refuse_plain_sign_in(&mut claims);
    let (reserved, former_owners) = (ReservedNames::of(policy, snapshot), planner.former_owners());
    let renames = planner.plan_renames(&mut claims, &mut ingresses, &reserved, &mut broken, &failing_renames);
    let mut placing = placing::Placing::new(&reserved, &mut broken);
    planner.plan_connectors(&connectors, &mut placing);
    planner.plan_relays(&relays, &mut placing);
    let routers = placing.hosts;
    claims.extend(move_to_serving_hosts(unreadable, snapshot));
    claims.sort_by(|a, b| (!a.source.main, &a.source, &a.key).cmp(&(!b.source.main, &b.source, &b.key)));

    // The caches have no order. Sorting keeps the entry that a host's status names stable.
    broken.sort_by(|a, b| (&a.source, &a.key).cmp(&(&b.source, &b.key)));
    let mut broken_by_host = BTreeMap::<_, Vec<_>>::new();
    for entry in broken {
        broken_by_host.entry(entry.host.to_string()).or_default().push(entry);
    }

    let (mut resolved_hosts, mut entries_by_host) = (Vec::new(), BTreeMap::new());
    let mut republished = BTreeSet::new();
    for (name, claims) in planner.by_host(claims) {
        let entry_of = |claim: &Claim| HostEntry {
            source: Arc::clone(&claim.source),
            key: claim.key.clone(),
            host: claim.host.clone(),
        };
        entries_by_host.insert(name.clone(), claims.iter().map(entry_of).collect());
        let reserved = claims.first().and_then(|claim| reserved.refusal(&name, &claim.host));
        if let Some(fault) = reserved.or_else(|| planner.is_renamed(&renames, &name)) {
            for claim in &claims {
                planner.report_to(claim, fault.clone());
            }
            continue;
        }
        planner.note_claimed_ports(&name, &claims);
        let mut candidates = claims.into_iter().filter_map(|claim| planner.candidate(&name, claim)).collect();
        if let Some(owner) = former_owners.get(&name) {
            planner.keep_former_name(owner, &mut candidates);
        }
        if let Some(host) = routers.get(&name) {
            planner.share_with_parent(host, &mut candidates);
        }
        let mut resolved = planner.resolve_conflicts(name, candidates);
        if let Some(host) = &mut resolved {
            (host.spec.renamed_from, host.spec.renamed) = (renames.get(&host.name).cloned(), false);
        }
        resolved_hosts.extend(resolved.and_then(|host| planner.check_publishing(host, &mut republished)));
    }
    let mut plan = Plan { hosts: planner.generated_hosts(), gateway_api, ..Plan::default() };
    for resolved in planner.within_limits(resolved_hosts) {
        planner.add_routes(resolved, &mut plan);
    }
    planner.protect_headers(trusted_headers, &mut plan);
    planner.report_split_names(&ingresses, &plan.hosts);
    planner.add_guards(&ingresses, &mut plan);
    for (name, spec) in routers {
        plan.hosts.entry(name).and_modify(|shared| shared.router.clone_from(&spec.router)).or_insert(spec);
    }
    planner.hold_back_for_old_proxies(&mut plan);
    let asking = Asking { refused: entries_by_host, unreadable: broken_by_host, suspended, egress, egress_devices };
    planner.add_unclaimed(&mut plan, &asking, &republished, now);
    planner.report_taken_hosts(&plan);
    planner.finish_renames(&renames, &mut plan, now);
    planner.assign_names(&mut owners, &mut plan, now);
    planner.set_publishing(&mut plan.hosts, &republished);
    let was_in = |name: &str, group: &str| snapshot.hosts.get(name).is_some_and(|host| host.spec.group == group);
    ports::assign_to_hosts(&mut plan.hosts, &snapshot.groups, was_in);
    Plan { problems: planner.problems, ..plan }
}

/// The name of a host's TailnetHost: the host's name, with a suffix if the host is on another tailnet.
pub fn object_name(host: &str, other_tailnet: Option<&ControlServer>) -> String {
    other_tailnet.map_or_else(|| host.to_owned(), |server| format!("{host}.{}", server.tailnet()))
}

impl Planner<'_> {
    fn report_to(&mut self, claim: &Claim, fault: Fault) {
        self.problems.push(Problem { source: Arc::clone(&claim.source), key: claim.key.clone(), fault });
    }

    /// Refuses and removes the candidates for which `check` fails.
    fn refuse_failing(
        &mut self,
        candidates: &mut Vec<Candidate>,
        mut check: impl FnMut(&Self, &Candidate) -> Result<(), Fault>,
    ) {
        candidates.retain(|candidate| {
            check(self, candidate).map_err(|fault| self.report_to(&candidate.claim, fault)).is_ok()
        });
    }

    /// Groups claims by TailnetHost name. `claims` come highest priority first. A claim that names no group goes to the
    /// same tailnet as its owner's highest-priority claim on that host name.
    fn by_host(&self, claims: Vec<Claim>) -> BTreeMap<String, Vec<Claim>> {
        let on_group = |host: &Hostname, group: &str| {
            Some(object_name(
                host.as_str(),
                self.snapshot.groups.get(group)?.other_tailnet(&self.policy.control_server),
            ))
        };
        let mut inherited = BTreeMap::new();
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for claim in claims {
            let own = match claim.config.as_ref().map(|config| &config.group) {
                Ok(None) => None,
                Ok(Some(group)) => on_group(&claim.host, group).or_else(|| self.host_serving(&claim)),
                Err(_) => self.host_serving(&claim),
            };
            let shared = claim.host == self.policy.shared_host;
            let owner = if shared { &self.policy.namespace } else { self.owner_of(&claim) };
            let default_name = inherited.entry((owner.to_owned(), claim.host.clone())).or_insert_with(|| {
                let deciding = if claim.source.main || !shared { own.clone() } else { None };
                deciding.or_else(|| on_group(&claim.host, DEFAULT_GROUP)).unwrap_or_else(|| claim.host.to_string())
            });
            hosts.entry(own.unwrap_or_else(|| default_name.clone())).or_default().push(claim);
        }
        hosts
    }

    fn host_serving(&self, claim: &Claim) -> Option<String> {
        let same_name = self.snapshot.hosts.range(claim.host.to_string()..format!("{}/", claim.host));
        let mut same_name = same_name.filter(|(_, host)| host.spec.hostname == claim.host.as_str());
        same_name.find(|(_, host)| route_of(host, claim).is_some()).map(|(name, _)| name.clone())
    }

    /// The namespace that would own the host if this claim won.
    fn owner_of<'c>(&'c self, claim: &'c Claim) -> &'c str {
        if claim.source.main { &self.policy.namespace } else { &claim.source.namespace }
    }

    /// None for the operator's namespace, which is trusted.
    fn as_tenant<'n>(&self, namespace: &'n str) -> Option<&'n str> {
        (namespace != self.policy.namespace).then_some(namespace)
    }

    fn candidate(&mut self, name: &str, mut claim: Claim) -> Option<Candidate> {
        let current = self.snapshot.hosts.get(name).and_then(|host| Some((host, route_of(host, &claim)?)));
        let served = current.is_some();
        let checked = claim.config.clone().and_then(|config| {
            let unknown = config.group.as_ref().filter(|group| !self.snapshot.groups.contains_key(*group));
            unknown.map(|group| admission::no_such_group(group)).map_or(Ok(config), Err)
        });
        let (mut config, entry_fault) = match checked.clone() {
            Ok(config) => (config, None),
            Err(fault) => {
                let Some(config) = current.and_then(|(host, route)| self.last_good(&host.spec, route)) else {
                    self.report_to(&claim, fault);
                    return None;
                };
                let message = format!(
                    "{}. Until then the last good route stays, to {}",
                    fault.message,
                    config.spec.backend_name()
                );
                (config, Some(Fault { message, ..fault }))
            }
        };
        self.apply_options(&claim, &mut config.spec);
        // A last good route must not stand in for one that asks for a password.
        let lacks_checks =
            entry_fault.is_some() && claim.config.as_ref().is_ok_and(|new| new.spec.adds_checks_to(&config.spec));
        if let Some(Err(fault)) = lacks_checks.then_some(&checked) {
            claim.audience = Err(fault.clone());
        }
        let closed = claim.audience.clone().err().map(|fault| {
            let stop = if fault.message.ends_with('?') { "" } else { "." };
            Fault { message: format!("{}{stop} Until then the route is closed", fault.message), ..fault }
        });
        let entry_fault = closed.or(entry_fault);
        if let Some(fault) = &entry_fault {
            self.report_to(&claim, fault.clone());
        }
        // An edit that narrows access must not be undone by a typo elsewhere, so this holds for a last good route too.
        let access =
            Access { source_ranges: config.source_ranges.clone(), audience: Audience::or_nobody(&claim.audience) };
        // A closed route keeps the place that it has, but does not get a port or a device.
        (served || claim.audience.is_ok()).then_some(Candidate { claim, config, access, served, entry_fault })
    }

    fn last_good(&self, host: &TailnetHostSpec, route: &Route) -> Option<RouteConfig> {
        let group_tags = self.snapshot.groups.get(&host.group)?.tags(&self.policy.default_tags);
        Some(RouteConfig {
            spec: Arc::clone(&route.spec),
            source_ranges: route.access.source_ranges.clone(),
            backends: if route.is_of_gateway() { route.backends.clone() } else { <_>::default() },
            group: Some(host.group.clone()),
            tags: Some(Tags::from_checked(&host.tags)).filter(|tags| *tags != group_tags),
        })
    }
}

/// Moves each claim whose host is not known to the hosts on which its source already has that port.
fn move_to_serving_hosts(claims: Vec<Claim>, snapshot: &Snapshot) -> Vec<Claim> {
    let mut hostnames = BTreeMap::<_, BTreeSet<Hostname>>::new();
    for host in snapshot.hosts.values().filter(|_| !claims.is_empty()) {
        for route in &host.spec.routes {
            hostnames.entry((&route.source, route.key.listener)).or_default().extend(host.spec.hostname.parse());
        }
    }
    let moved = |claim: Claim| match hostnames.get(&(&claim.source.reference(), claim.route.listener)) {
        Some(hosts) => hosts.iter().map(|host| Claim { host: host.clone(), ..claim.clone() }).collect(),
        None => vec![claim],
    };
    claims.into_iter().flat_map(moved).collect()
}

/// The host's current route for this claim, if the claim's source owns it.
fn route_of<'a>(host: &'a TailnetHost, claim: &Claim) -> Option<&'a Route> {
    host.route(&claim.route).filter(|route| route.source == claim.source.reference())
}
