//! Who gets a host, and each of its ports.

use std::collections::{BTreeMap, VecDeque};

use kube::ResourceExt;

use super::admission::no_such_group;
use super::{Award, Bid, DEFAULT_GROUP, Planner, object_name};
use crate::crd::{ProxyGroup, TailnetHostSpec, names};
use crate::model::{Fault, Tags, Wish};

/// A host's group and tags, and who set them.
struct Terms<'a> {
    group: &'a ProxyGroup,
    tags: Tags,
    set_by: String,
}

impl<'a> Planner<'a> {
    /// `bids` come in the order of their sources: main first, then oldest.
    pub(super) fn contest(&mut self, name: String, mut bids: Vec<Bid>) -> Option<Award> {
        bids.sort_by_key(|bid| (!bid.claim.source.main, !bid.served));
        let hostname = bids.first()?.claim.host.clone();
        let shared = hostname == self.policy.shared_host;
        let main = bids.first()?.claim.source.main;
        let recorded =
            self.snapshot.hosts.get(&name).map(|host| &host.spec.owner).or(self.snapshot.identity_owners.get(&name));
        let handed_to = self.handovers.get(hostname.as_str()).and_then(|handover| handover.namespace.clone());
        let fixed_owner = if main || shared { Some(&self.policy.namespace) } else { handed_to.as_ref().or(recorded) };

        // A new name goes to the best bid that is admitted, so a refused one cannot hold it.
        let mut waiting = VecDeque::from(bids);
        let mut won = None;
        while let (None, Some(first)) = (&won, waiting.front()) {
            let owner = fixed_owner.map_or(self.owner_of(&first.claim), String::as_str).to_owned();
            let is_owners = |bid: &Bid| shared || self.owner_of(&bid.claim) == owner && bid.claim.source.main == main;
            let (own, others): (VecDeque<_>, _) = waiting.into_iter().partition(is_owners);
            waiting = others;
            if own.is_empty() {
                break;
            }
            won = self.settle(&name, own.into(), shared).map(|(terms, bids)| (owner, terms, bids));
        }

        let winners = won.as_ref().map_or(&[][..], |(_, _, bids)| bids);
        for loser in waiting.iter().filter(|bid| !winners.iter().any(|winner| asks_the_same(winner, bid))) {
            self.refuse(&loser.claim, self.host_taken(&name, winners.first(), handed_to.as_deref()));
        }
        let (owner, terms, bids) = won?;
        let spec = TailnetHostSpec {
            hostname: hostname.to_string(),
            group: terms.group.name_any(),
            tags: terms.tags.to_vec(),
            handed_over: handed_to.as_ref() == Some(&owner),
            owner,
            main,
            control_server: terms.group.other_tailnet(&self.policy.control_server).cloned(),
            unclaimed_since: None,
            kept_because: None,
            log_out: false,
            egress: None,
            ..self.snapshot.hosts.get(&name).map(|host| host.spec.clone()).unwrap_or_default()
        };
        Some(Award { name, spec, bids })
    }

    /// Finds a host's terms, and the bids that keep to them and get their port.
    fn settle(&mut self, name: &str, mut bids: Vec<Bid>, shared: bool) -> Option<(Terms<'a>, Vec<Bid>)> {
        let current_group = self.snapshot.hosts.get(name).map(|host| &host.spec.group);
        // Those that ask for too much go first, so that they set no terms for the rest.
        self.keep(&mut bids, |planner, bid| {
            let named = bid.wish.group.as_ref().or(current_group.filter(|_| bid.served && bid.wish.tags.is_some()));
            named.and_then(|group| planner.snapshot.groups.get(group)).map_or(Ok(()), |group| planner.admit(bid, group))
        });
        loop {
            let best = bids.first()?;
            let terms = self.terms(name, &bids, shared);
            let judge = |planner: &Self, bid: &Bid| {
                let terms = terms.as_ref().map_err(Fault::clone)?;
                terms.check(bid).and_then(|()| planner.admit(bid, terms.group))
            };
            let (source, host, best_fails) =
                (best.claim.source.clone(), best.claim.host.clone(), judge(self, best).is_err());
            // If the best bid fails, only its source's bids are judged, as the next may set other terms.
            self.keep(
                &mut bids,
                |planner, bid| if best_fails && bid.claim.source != source { Ok(()) } else { judge(planner, bid) },
            );
            if best_fails {
                continue;
            }
            let mut holders = BTreeMap::new();
            for bid in &bids {
                holders
                    .entry((bid.claim.protocol, bid.claim.port))
                    .or_insert_with(|| (bid.claim.clone(), bid.wish.clone()));
            }
            self.keep(&mut bids, |_, bid| match holders.get(&(bid.claim.protocol, bid.claim.port)) {
                Some((winner, wish)) if !leads_the_same_way(wish, &bid.wish) => {
                    let (protocol, port, source, key) = (winner.protocol, winner.port, &winner.source, &winner.key);
                    let advice = format!(
                        "{protocol} port {port} of host {host} is taken by {source} ({key}); use another port or host"
                    );
                    Err(Fault::new("PortTaken", advice))
                }
                _ => Ok(()),
            });
            return Some((terms.ok()?, bids));
        }
    }

    /// The best bid sets the terms. All served bids count as best, or the oldest of them would undo
    /// the terms that it had only inherited.
    fn terms(&self, name: &str, bids: &[Bid], shared: bool) -> Result<Terms<'a>, Fault> {
        let may_lead = bids.iter().filter(|bid| bid.claim.source.main || !shared);
        let leaders: Vec<_> =
            may_lead.enumerate().take_while(|(rank, bid)| *rank == 0 || bid.served).map(|(_, bid)| bid).collect();
        let group = leaders.iter().find_map(|bid| bid.wish.group.as_deref()).unwrap_or(DEFAULT_GROUP);
        let group = self.snapshot.groups.get(group).ok_or_else(|| no_such_group(group))?;
        let tailnet = group.other_tailnet(&self.policy.control_server);
        if bids.iter().any(|bid| object_name(bid.claim.host.as_str(), tailnet) != name) {
            let advice =
                format!("the host's group is on another tailnet; use another host, or set {}", names::PROXY_GROUP);
            return Err(Fault::new("HostDisagrees", advice));
        }
        let tags = leaders
            .iter()
            .find_map(|bid| bid.wish.tags.clone())
            .unwrap_or_else(|| group.tags(&self.policy.default_tags));
        let setter = leaders.iter().find(|bid| bid.wish.group.is_some() || bid.wish.tags.is_some()).or(leaders.first());
        Ok(Terms {
            group,
            tags,
            set_by: setter.map_or("the main ConfigMaps".to_owned(), |bid| bid.claim.source.to_string()),
        })
    }

    /// Refuses the bids that `judge` finds fault with.
    pub(super) fn keep(&mut self, bids: &mut Vec<Bid>, mut judge: impl FnMut(&Self, &Bid) -> Result<(), Fault>) {
        bids.retain(|bid| judge(self, bid).map_err(|fault| self.refuse(&bid.claim, fault)).is_ok());
    }

    fn host_taken(&self, name: &str, winner: Option<&Bid>, handed_to: Option<&str>) -> Fault {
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
        Fault::new("HostTaken", advice)
    }
}

impl Terms<'_> {
    fn check(&self, bid: &Bid) -> Result<(), Fault> {
        let group = self.group.name_any();
        let setting = if bid.wish.group.as_ref().is_some_and(|named| *named != group) {
            format!("group {group}")
        } else if bid.wish.tags.as_ref().is_some_and(|named| *named != self.tags) {
            format!("tags {}", self.tags)
        } else {
            return Ok(());
        };
        let advice = format!(
            "host {} has {setting}, set by {}; remove the annotation, or make it agree",
            bid.claim.host, self.set_by
        );
        Err(Fault::new("HostDisagrees", advice))
    }
}

fn leads_the_same_way(a: &Wish, b: &Wish) -> bool {
    (&a.target, a.proxy_protocol, &a.allowed_clients) == (&b.target, b.proxy_protocol, &b.allowed_clients)
}

fn asks_the_same(a: &Bid, b: &Bid) -> bool {
    (a.claim.protocol, a.claim.port) == (b.claim.protocol, b.claim.port) && leads_the_same_way(&a.wish, &b.wish)
}
