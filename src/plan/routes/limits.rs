//! The limits on a group's hosts and routes. Active routes are counted first, so only new entries are refused.

use std::collections::{BTreeMap, BTreeSet};

use super::{Planner, ResolvedHost};
use crate::model::{Fault, Listener, Reason};

const HOSTS_PER_GROUP: usize = 500;
/// Limits the devices that a source can create by renaming a host again and again.
const RETAINED_PER_GROUP: usize = 500;
const ROUTES_PER_GROUP: usize = 5000;
const ROUTES_PER_HOST: usize = 1000;

#[derive(Default)]
struct Load {
    /// The ports of each host, by the host's index in `resolved_hosts`.
    hosts: BTreeMap<usize, BTreeSet<Listener>>,
    routes: usize,
    retained: usize,
}

impl Planner<'_> {
    pub(super) fn within_limits(&mut self, mut resolved_hosts: Vec<ResolvedHost>) -> Vec<ResolvedHost> {
        let mut groups = BTreeMap::<String, Load>::new();
        for host in self.snapshot.hosts.values().filter(|host| !host.is_claimed()) {
            groups.entry(host.spec.group.clone()).or_default().retained += 1;
        }
        let mut queue = Vec::new();
        for (index, resolved) in resolved_hosts.iter().enumerate() {
            let current = self.snapshot.hosts.get(&resolved.name).filter(|host| host.spec.group == resolved.spec.group);
            let active: BTreeSet<_> =
                current.iter().flat_map(|host| &host.spec.routes).map(|route| route.listener).collect();
            for claim in resolved.candidates.iter().map(|candidate| &candidate.claim) {
                let route = claim.listener;
                queue.push((!active.contains(&route), !claim.source.main, &claim.source, index, route, &resolved.spec));
            }
        }
        queue.sort_by_key(|&(new, team, source, index, route, _)| (new, team, source, index, route));

        let mut refused = BTreeMap::new();
        for (_, _, _, index, route, spec) in queue {
            let load = groups.entry(spec.group.clone()).or_default();
            let (group, host) = (&spec.group, &spec.hostname);
            let advice = match load.hosts.get(&index) {
                Some(ports) if ports.contains(&route) => continue,
                Some(ports) if ports.len() >= ROUTES_PER_HOST => {
                    format!("host {host} has reached its limit of {ROUTES_PER_HOST} routes; use another host")
                }
                None if load.hosts.len() >= HOSTS_PER_GROUP => {
                    format!("ProxyGroup {group} has reached its limit of {HOSTS_PER_GROUP} hosts; use another group")
                }
                None if load.retained >= RETAINED_PER_GROUP
                    && !self.snapshot.hosts.contains_key(&resolved_hosts[index].name) =>
                {
                    format!(
                        "ProxyGroup {group} has reached its limit of {RETAINED_PER_GROUP} hosts in retention; wait until they are deleted"
                    )
                }
                _ if load.routes >= ROUTES_PER_GROUP => {
                    format!("ProxyGroup {group} has reached its limit of {ROUTES_PER_GROUP} routes; use another group")
                }
                _ => {
                    load.hosts.entry(index).or_default().insert(route);
                    load.routes += 1;
                    continue;
                }
            };
            refused.insert((index, route), Fault::new(Reason::LimitReached, advice));
        }

        for (index, resolved) in resolved_hosts.iter_mut().enumerate() {
            self.refuse_failing(&mut resolved.candidates, |_, candidate| {
                refused.get(&(index, candidate.claim.listener)).cloned().map_or(Ok(()), Err)
            });
        }
        resolved_hosts.retain(|resolved| !resolved.candidates.is_empty());
        resolved_hosts
    }
}
