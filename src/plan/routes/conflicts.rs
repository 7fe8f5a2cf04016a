//! Resolves conflicts: which namespace gets a host, which group and tags it has, and which route gets each port.

use std::collections::{BTreeMap, VecDeque};

use kube::ResourceExt;

use super::admission::no_such_group;
use super::{Candidate, DEFAULT_GROUP, Planner, ResolvedHost, object_name};
use crate::crd::{ProxyGroup, TailnetHostSpec, names};
use crate::model::{Claim, Fault, Reason, RouteKey, Tags};

/// A host's group and tags.
struct HostConfig<'a> {
    group: &'a ProxyGroup,
    tags: Tags,
    /// The source that set the group and tags, for messages.
    set_by: String,
}

/// The candidate that has each route.
type Holders<'a> = BTreeMap<&'a RouteKey, &'a Candidate>;

impl<'a> Planner<'a> {
    /// The namespace that a main ConfigMap hands the host to.
    pub(super) fn handed_to(&self, hostname: &str) -> Option<&String> {
        self.handovers.get(hostname)?.namespace.as_ref()
    }

    /// `candidates` come in the order of their sources: the main ConfigMaps first, then the oldest.
    pub(super) fn resolve_conflicts(&mut self, name: String, mut candidates: Vec<Candidate>) -> Option<ResolvedHost> {
        candidates.sort_by_key(|candidate| (!candidate.claim.source.main, !candidate.served));
        let hostname = candidates.first()?.claim.host.clone();
        let main = candidates.first()?.claim.source.main;
        let shared = hostname == self.policy.shared_host;
        let current = self.snapshot.hosts.get(&name).map(|host| &host.spec);
        let handed_to = self.handed_to(hostname.as_str()).cloned();
        let fixed_owner = if main || shared {
            Some(&self.policy.namespace)
        } else {
            handed_to.as_ref().or(current.map(|spec| &spec.owner)).or(self.snapshot.identity_owners.get(&name))
        };

        // Namespaces are tried in the order of their first candidates, so that a refused namespace cannot block a name.
        let (mut winner, mut losers) = (None, Vec::new());
        for (owner, own) in self.by_owner(candidates, shared) {
            if winner.is_some() || fixed_owner.is_some_and(|fixed| *fixed != owner) {
                losers.extend(own);
                continue;
            }
            winner = self.resolve_ports(&name, own, shared).map(|(config, accepted)| (owner, config, accepted));
        }

        let accepted = winner.as_ref().map_or(&[][..], |(_, _, accepted)| accepted);
        let holders = holders(accepted);
        for loser in &losers {
            // A loser is not refused if the winner serves exactly the route that it asks for.
            if holders.get(&loser.claim.route).is_none_or(|holder| !holder.asks_for_the_same(loser)) {
                self.report_to(&loser.claim, self.host_taken(&name, accepted.first(), handed_to.as_deref()));
            }
        }
        let (owner, config, candidates) = winner?;
        let spec = TailnetHostSpec {
            hostname: hostname.to_string(),
            group: config.group.name_any(),
            tags: config.tags.to_vec(),
            handed_over: handed_to.as_ref() == Some(&owner),
            owner,
            main,
            control_server: config.group.other_tailnet(&self.policy.control_server).cloned(),
            guards: Vec::new(),
            unclaimed_since: None,
            kept_because: None,
            log_out: false,
            egress: None,
            router: None,
            relay: None,
            replica: None,
            ..current.cloned().unwrap_or_default()
        };
        Some(ResolvedHost { name, spec, candidates })
    }

    /// Groups candidates by the namespace that would own the host, and keeps their order.
    fn by_owner(&self, candidates: Vec<Candidate>, shared: bool) -> Vec<(String, Vec<Candidate>)> {
        let (mut owners, mut positions) = (Vec::new(), BTreeMap::new());
        for candidate in candidates {
            let owner = if shared { &self.policy.namespace } else { self.owner_of(&candidate.claim) }.to_owned();
            let position = *positions.entry(owner.clone()).or_insert(owners.len());
            if position == owners.len() {
                owners.push((owner, Vec::new()));
            }
            owners[position].1.push(candidate);
        }
        owners
    }

    /// Finds the host's group and tags, and the candidates that agree with them and get their port.
    fn resolve_ports(
        &mut self,
        name: &str,
        mut candidates: Vec<Candidate>,
        shared: bool,
    ) -> Option<(HostConfig<'a>, Vec<Candidate>)> {
        // A candidate that its own group refuses must not decide the group and tags for the others.
        let current_group = self.snapshot.hosts.get(name).map(|host| &host.spec.group);
        self.refuse_failing(&mut candidates, |planner, candidate| {
            let group = match &candidate.config.group {
                None if candidate.served && candidate.config.tags.is_some() => current_group,
                named => named.as_ref(),
            };
            group
                .and_then(|name| planner.snapshot.groups.get(name))
                .map_or(Ok(()), |group| planner.admit(candidate, group))
        });

        // The first candidate is checked alone, because the host may get another group and tags if it is refused.
        let mut queue = VecDeque::from(candidates);
        let config = loop {
            let first = queue.front()?;
            match self.host_config(name, &queue, shared).and_then(|config| self.check(first, &config).map(|()| config))
            {
                Ok(config) => break config,
                Err(fault) => self.report_to(&queue.pop_front()?.claim, fault),
            }
        };
        let mut candidates = Vec::from(queue);
        self.refuse_failing(&mut candidates, |planner, candidate| planner.check(candidate, &config));

        let mut outcomes = self.check_ports(&candidates).into_iter();
        self.refuse_failing(&mut candidates, |_, _| outcomes.next().unwrap_or(Ok(())));
        Some((config, candidates))
    }

    /// Whether each candidate gets its route.
    fn check_ports(&self, by_priority: &[Candidate]) -> Vec<Result<(), Fault>> {
        let (mut ports, mut routes) = (BTreeMap::new(), Holders::new());
        let (mut outcomes, mut ranges) = (Vec::new(), Vec::new());
        for candidate in by_priority {
            if candidate.claim.route.listener.is_range() {
                outcomes.push(self.check_range(candidate, &mut ranges));
                continue;
            }
            let first = *ports.entry(candidate.claim.route.listener).or_insert(candidate);
            let shares_port = self.can_share_port(first, candidate);
            let holder = if shares_port { *routes.entry(&candidate.claim.route).or_insert(candidate) } else { first };
            outcomes.push(if holder.asks_for_the_same(candidate) { Ok(()) } else { Err(taken(holder, shares_port)) });
        }
        outcomes
    }

    /// The HTTP routes of one namespace share a port, if all or none of them have TLS.
    fn can_share_port(&self, first: &Candidate, Candidate { claim, config, .. }: &Candidate) -> bool {
        first.claim.route.matches.is_some()
            && claim.route.matches.is_some()
            && first.config.spec.first_message() == config.spec.first_message()
            && self.owner_of(&first.claim) == self.owner_of(claim)
    }

    /// The highest-priority candidate that sets a group or tags decides them. Only the first candidate and the active
    /// routes count. All active routes must count, or the oldest would reset a group or tags that it had only
    /// inherited. On a main ConfigMap's host, only main ConfigMaps count.
    fn host_config(&self, name: &str, candidates: &VecDeque<Candidate>, shared: bool) -> Result<HostConfig<'a>, Fault> {
        let only_main = shared || candidates.front().is_some_and(|first| first.claim.source.main);
        let deciding = || {
            let allowed = candidates.iter().take_while(|candidate| candidate.claim.source.main || !only_main);
            allowed.enumerate().map_while(|(rank, candidate)| (rank == 0 || candidate.served).then_some(candidate))
        };
        let group = deciding().find_map(|candidate| candidate.config.group.as_deref()).unwrap_or(DEFAULT_GROUP);
        let group = self.snapshot.groups.get(group).ok_or_else(|| no_such_group(group))?;
        let tailnet = group.other_tailnet(&self.policy.control_server);
        if candidates.front().is_some_and(|first| object_name(first.claim.host.as_str(), tailnet) != name) {
            let advice =
                format!("the host's group is on another tailnet; use another host, or set {}", names::PROXY_GROUP);
            return Err(Fault::new(Reason::HostDisagrees, advice));
        }
        let tags = deciding().find_map(|candidate| candidate.config.tags.clone());
        let setter = deciding().find(|candidate| candidate.config.group.is_some() || candidate.config.tags.is_some());
        let setter = setter.or_else(|| deciding().next());
        Ok(HostConfig {
            group,
            tags: tags.unwrap_or_else(|| group.tags(&self.policy.default_tags)),
            set_by: setter.map_or("the main ConfigMaps".to_owned(), |candidate| candidate.claim.source.to_string()),
        })
    }

    /// Whether a candidate agrees with the host's group and tags, and that group admits it.
    fn check(&self, candidate: &Candidate, HostConfig { group, tags, set_by }: &HostConfig) -> Result<(), Fault> {
        let setting = if candidate.config.group.is_some() && candidate.config.group != group.metadata.name {
            format!("group {}", group.name_any())
        } else if candidate.config.tags.as_ref().is_some_and(|named| named != tags) {
            format!("tags {tags}")
        } else {
            return self.admit(candidate, group);
        };
        let host = &candidate.claim.host;
        let advice = format!("host {host} has {setting}, set by {set_by}; remove the annotation, or make it agree");
        Err(Fault::new(Reason::HostDisagrees, advice))
    }

    fn host_taken(&self, name: &str, winner: Option<&Candidate>, handed_to: Option<&str>) -> Fault {
        let owner = self.snapshot.hosts.get(name).map(|host| &host.spec.owner);
        let advice = match (winner, owner, self.snapshot.identity_owners.get(name)) {
            (Some(winner), ..) => format!("host {name} belongs to {}; use another name", winner.claim.source),
            _ if let Some(namespace) = handed_to => {
                format!("a main ConfigMap hands host {name} to namespace {namespace}; use another name")
            }
            (None, Some(owner), _) => format!(
                "host {name} is kept for namespace {owner} until its retention ends; wait, use another name, \
                 or have it handed over with {}<host> on a main ConfigMap",
                names::HOST_OWNER_PREFIX
            ),
            (None, None, Some(owner)) => format!(
                "host {name} is kept for namespace {owner} by Secret {}; use another name, \
                 or have that Secret and its device deleted",
                names::identity_secret(name)
            ),
            (None, None, None) => format!("host {name} belongs to the main ConfigMaps; use another name"),
        };
        Fault::new(Reason::HostTaken, advice)
    }
}

pub(super) fn holders(by_priority: &[Candidate]) -> Holders<'_> {
    let mut holders = Holders::new();
    for candidate in by_priority {
        holders.entry(&candidate.claim.route).or_insert(candidate);
    }
    holders
}

pub(super) fn taken(holder: &Candidate, only_its_rule: bool) -> Fault {
    let Claim { host, source, key, route, .. } = &holder.claim;
    let (protocol, port) = (route.listener.protocol, route.listener.span());
    let advice = if only_its_rule {
        format!("{source} ({key}) has the same rule on port {port} of host {host}; remove one, or use another path")
    } else {
        format!("{protocol} port {port} of host {host} is taken by {source} ({key}); use another port or host")
    };
    Fault::new(Reason::PortTaken, advice)
}
