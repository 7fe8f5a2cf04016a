//! Who gets a host, and each of its ports.

use std::collections::{BTreeMap, VecDeque};

use kube::ResourceExt;

use super::admission::no_such_group;
use super::{Candidate, DEFAULT_GROUP, Planner, ResolvedHost, object_name};
use crate::crd::{ProxyGroup, TailnetHostSpec, names};
use crate::model::{Fault, Reason, RouteConfig, Tags};

/// A host's group and tags, and who set them.
struct HostConfig<'a> {
    group: &'a ProxyGroup,
    tags: Tags,
    set_by: String,
}

impl<'a> Planner<'a> {
    /// `candidates` come in the order of their sources: main first, then oldest.
    pub(super) fn resolve_conflicts(&mut self, name: String, mut candidates: Vec<Candidate>) -> Option<ResolvedHost> {
        candidates.sort_by_key(|candidate| (!candidate.claim.source.main, !candidate.served));
        let hostname = candidates.first()?.claim.host.clone();
        let shared = hostname == self.policy.shared_host;
        let main = candidates.first()?.claim.source.main;
        let recorded =
            self.snapshot.hosts.get(&name).map(|host| &host.spec.owner).or(self.snapshot.identity_owners.get(&name));
        let handed_to = self.handovers.get(hostname.as_str()).and_then(|handover| handover.namespace.clone());
        let fixed_owner = if main || shared { Some(&self.policy.namespace) } else { handed_to.as_ref().or(recorded) };

        // A new name goes to the best bid that is admitted, so a refused one cannot hold it.
        let mut waiting = VecDeque::from(candidates);
        let mut won = None;
        while let (None, Some(first)) = (&won, waiting.front()) {
            let owner = fixed_owner.map_or(self.owner_of(&first.claim), String::as_str).to_owned();
            let is_owners = |candidate: &Candidate| {
                shared || self.owner_of(&candidate.claim) == owner && candidate.claim.source.main == main
            };
            let (own, others): (VecDeque<_>, _) = waiting.into_iter().partition(is_owners);
            waiting = others;
            if own.is_empty() {
                break;
            }
            won = self
                .resolve_ports(&name, own.into(), shared)
                .map(|(host_config, candidates)| (owner, host_config, candidates));
        }

        let winners = won.as_ref().map_or(&[][..], |(_, _, candidates)| candidates);
        for loser in waiting.iter().filter(|candidate| !winners.iter().any(|winner| asks_the_same(winner, candidate))) {
            self.refuse(&loser.claim, self.host_taken(&name, winners.first(), handed_to.as_deref()));
        }
        let (owner, host_config, candidates) = won?;
        let spec = TailnetHostSpec {
            hostname: hostname.to_string(),
            group: host_config.group.name_any(),
            tags: host_config.tags.to_vec(),
            handed_over: handed_to.as_ref() == Some(&owner),
            owner,
            main,
            control_server: host_config.group.other_tailnet(&self.policy.control_server).cloned(),
            unclaimed_since: None,
            kept_because: None,
            log_out: false,
            egress: None,
            ..self.snapshot.hosts.get(&name).map(|host| host.spec.clone()).unwrap_or_default()
        };
        Some(ResolvedHost { name, spec, candidates })
    }

    /// Finds a host's terms, and the bids that keep to them and get their port.
    fn resolve_ports(
        &mut self,
        name: &str,
        mut candidates: Vec<Candidate>,
        shared: bool,
    ) -> Option<(HostConfig<'a>, Vec<Candidate>)> {
        let current_group = self.snapshot.hosts.get(name).map(|host| &host.spec.group);
        // Those that ask for too much go first, so that they set no terms for the rest.
        self.keep(&mut candidates, |planner, candidate| {
            let named = candidate
                .config
                .group
                .as_ref()
                .or(current_group.filter(|_| candidate.served && candidate.config.tags.is_some()));
            named
                .and_then(|group| planner.snapshot.groups.get(group))
                .map_or(Ok(()), |group| planner.admit(candidate, group))
        });
        loop {
            let best = candidates.first()?;
            let host_config = self.host_config(name, &candidates, shared);
            let judge = |planner: &Self, candidate: &Candidate| {
                let host_config = host_config.as_ref().map_err(Fault::clone)?;
                host_config.check(candidate).and_then(|()| planner.admit(candidate, host_config.group))
            };
            let (source, host, best_fails) =
                (best.claim.source.clone(), best.claim.host.clone(), judge(self, best).is_err());
            // If the best bid fails, only its source's bids are judged, as the next may set other terms.
            self.keep(&mut candidates, |planner, candidate| {
                if best_fails && candidate.claim.source != source { Ok(()) } else { judge(planner, candidate) }
            });
            if best_fails {
                continue;
            }
            let mut holders = BTreeMap::new();
            for candidate in &candidates {
                holders
                    .entry((candidate.claim.protocol, candidate.claim.port))
                    .or_insert_with(|| (candidate.claim.clone(), candidate.config.clone()));
            }
            self.keep(&mut candidates, |_, candidate| match holders.get(&(candidate.claim.protocol, candidate.claim.port)) {
                Some((winner, config)) if !leads_the_same_way(config, &candidate.config) => {
                    let (protocol, port, source, key) = (winner.protocol, winner.port, &winner.source, &winner.key);
                    let advice = format!(
                        "{protocol} port {port} of host {host} is taken by {source} ({key}); use another port or host"
                    );
                    Err(Fault::new(Reason::PortTaken, advice))
                }
                _ => Ok(()),
            });
            return Some((host_config.ok()?, candidates));
        }
    }

    /// The best bid sets the terms. All served bids count as best, or the oldest of them would undo
    /// the terms that it had only inherited.
    fn host_config(&self, name: &str, candidates: &[Candidate], shared: bool) -> Result<HostConfig<'a>, Fault> {
        let may_decide = candidates.iter().filter(|candidate| candidate.claim.source.main || !shared);
        let deciding: Vec<_> = may_decide
            .enumerate()
            .take_while(|(rank, candidate)| *rank == 0 || candidate.served)
            .map(|(_, candidate)| candidate)
            .collect();
        let group = deciding.iter().find_map(|candidate| candidate.config.group.as_deref()).unwrap_or(DEFAULT_GROUP);
        let group = self.snapshot.groups.get(group).ok_or_else(|| no_such_group(group))?;
        let tailnet = group.other_tailnet(&self.policy.control_server);
        if candidates.iter().any(|candidate| object_name(candidate.claim.host.as_str(), tailnet) != name) {
            let advice =
                format!("the host's group is on another tailnet; use another host, or set {}", names::PROXY_GROUP);
            return Err(Fault::new(Reason::HostDisagrees, advice));
        }
        let tags = deciding
            .iter()
            .find_map(|candidate| candidate.config.tags.clone())
            .unwrap_or_else(|| group.tags(&self.policy.default_tags));
        let setter = deciding
            .iter()
            .find(|candidate| candidate.config.group.is_some() || candidate.config.tags.is_some())
            .or(deciding.first());
        Ok(HostConfig {
            group,
            tags,
            set_by: setter.map_or("the main ConfigMaps".to_owned(), |candidate| candidate.claim.source.to_string()),
        })
    }

    /// Refuses the bids that `judge` finds fault with.
    pub(super) fn keep(
        &mut self,
        candidates: &mut Vec<Candidate>,
        mut judge: impl FnMut(&Self, &Candidate) -> Result<(), Fault>,
    ) {
        candidates
            .retain(|candidate| judge(self, candidate).map_err(|fault| self.refuse(&candidate.claim, fault)).is_ok());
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
            (None, None, Some(owner)) => {
                let secret = names::identity_secret(name);
                format!(
                    "host {name} is kept for namespace {owner} by Secret {secret}; use another name, or have that Secret and its device deleted"
                )
            }
            (None, None, None) => format!("host {name} belongs to the main ConfigMaps; use another name"),
        };
        Fault::new(Reason::HostTaken, advice)
    }
}

impl HostConfig<'_> {
    fn check(&self, candidate: &Candidate) -> Result<(), Fault> {
        let group = self.group.name_any();
        let setting = if candidate.config.group.as_ref().is_some_and(|named| *named != group) {
            format!("group {group}")
        } else if candidate.config.tags.as_ref().is_some_and(|named| *named != self.tags) {
            format!("tags {}", self.tags)
        } else {
            return Ok(());
        };
        let advice = format!(
            "host {} has {setting}, set by {}; remove the annotation, or make it agree",
            candidate.claim.host, self.set_by
        );
        Err(Fault::new(Reason::HostDisagrees, advice))
    }
}

fn leads_the_same_way(a: &RouteConfig, b: &RouteConfig) -> bool {
    (&a.target, a.proxy_protocol, &a.allowed_clients) == (&b.target, b.proxy_protocol, &b.allowed_clients)
}

fn asks_the_same(a: &Candidate, b: &Candidate) -> bool {
    (a.claim.protocol, a.claim.port) == (b.claim.protocol, b.claim.port) && leads_the_same_way(&a.config, &b.config)
}
