//! The limits on a group's hosts and routes, and the quotas of its tenants. Only new entries are refused.

mod size;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::size::{Footprint, HostBytes};
use super::conflicts::holders;
use super::{Candidate, Planner, ResolvedHost};
use crate::model::port::PortSpec;
use crate::model::{Audience, Fault, Reason, Route, RouteKey};
use crate::plan::shares::Shares;

pub const HOSTS_PER_GROUP: usize = 500;
const ROUTES_PER_GROUP: usize = 5000;
const ROUTES_PER_HOST: usize = 1000;

/// A route that has won its port. Equal claims on one port count as one route.
struct CountedRoute<'a> {
    host: &'a ResolvedHost,
    candidate: &'a Candidate,
    /// None for the operator's namespace.
    tenant: Option<&'a str>,
    /// The route with which the host serves this port for the namespace now.
    stored: Option<&'a Route>,
}

struct GroupUsage {
    hosts: Shares,
    routes: Shares,
    /// The names of the hosts that each namespace has routes on.
    owned: BTreeMap<String, BTreeSet<String>>,
    /// The hosts of each namespace that keep their devices without a route, and are not in retention.
    kept: BTreeMap<String, BTreeSet<String>>,
}

impl Default for GroupUsage {
    fn default() -> Self {
        Self {
            hosts: Shares::new(HOSTS_PER_GROUP),
            routes: Shares::new(ROUTES_PER_GROUP),
            owned: BTreeMap::new(),
            kept: BTreeMap::new(),
        }
    }
}

impl Planner<'_> {
    pub(super) fn within_limits(&mut self, mut resolved_hosts: Vec<ResolvedHost>) -> Vec<ResolvedHost> {
        let mut refused = self.over_limits(&resolved_hosts);
        for ResolvedHost { name, candidates, .. } in &mut resolved_hosts {
            let (refused, current) = (refused.remove(name).unwrap_or_default(), self.snapshot.hosts.get(name));
            candidates.retain_mut(|candidate| {
                let Some(mut fault) = refused.get(&candidate.claim.route).cloned() else { return true };
                // A Gateway's last routes would keep other people's edits from taking effect.
                let stored = current.and_then(|host| host.route(&candidate.claim.route));
                let stored = stored.filter(|route| candidate.served && !route.is_of_gateway());
                if let Some(stored) = stored {
                    if candidate.config.spec.adds_checks_to(&stored.spec) {
                        candidate.access = Audience::nobody().into();
                        fault.message += ". Until then the route is closed";
                    } else {
                        candidate.access = candidate.access.without_additions_to(&stored.access);
                        fault.message += ". Until then the route stays as it was, without the callers that were added";
                    }
                    let in_cluster = stored.spec.in_cluster && candidate.config.spec.in_cluster;
                    candidate.config.spec = Arc::new(PortSpec { in_cluster, ..PortSpec::clone(&stored.spec) });
                    candidate.entry_fault = Some(fault.clone());
                }
                self.report_to(&candidate.claim, fault);
                stored.is_some()
            });
        }
        resolved_hosts.retain(|resolved| !resolved.candidates.is_empty());
        resolved_hosts
    }

    /// The routes that do not fit, by host and port.
    fn over_limits(&self, resolved_hosts: &[ResolvedHost]) -> BTreeMap<String, BTreeMap<RouteKey, Fault>> {
        let mut groups = BTreeMap::<&str, GroupUsage>::new();
        let resolved: BTreeSet<_> = resolved_hosts.iter().map(|host| &host.name).collect();
        for (name, host) in &self.snapshot.hosts {
            let (group, owner) = (groups.entry(&host.spec.group).or_default(), &host.spec.owner);
            if host.spec.kept_because.is_some() {
                group.hosts.add(self.as_tenant(owner), usize::from(!resolved.contains(name)));
                group.kept.entry(owner.clone()).or_default().insert(name.clone());
            } else if resolved.contains(name) && host.is_claimed() {
                group.owned.entry(owner.clone()).or_default().insert(name.clone());
            }
        }
        let mut requests: Vec<_> = resolved_hosts.iter().flat_map(|host| self.requests_of(host)).collect();
        requests.sort_by_key(|request| {
            let source = &request.candidate.claim.source;
            (request.stored.is_none(), !source.main, request.tenant.is_some(), source)
        });
        // What is in force counts first, so that an older route that grows cannot take its room.
        let mut bytes = BTreeMap::<&str, HostBytes>::new();
        for request in &requests {
            let Some(stored) = request.stored else { continue };
            let bytes = bytes.entry(&request.host.name).or_default();
            bytes.keep(request.tenant_on_host(), &request.footprint(), &Footprint::of_route(stored));
        }

        let mut routes = BTreeMap::<&str, Shares>::new();
        let mut refused = BTreeMap::<_, BTreeMap<_, _>>::new();
        for request in requests {
            let ResolvedHost { name, spec, .. } = request.host;
            let (group, bytes) = (groups.entry(&spec.group).or_default(), bytes.entry(name).or_default());
            let outcome = self.check_limits(&request, group, routes.get(name.as_str())).and_then(|()| {
                let stored = request.stored.map(Footprint::of_route);
                let added = bytes.add(request.tenant_on_host(), &request.footprint(), stored.as_ref());
                added.map_err(|limit| request.host_is_full(&limit))
            });
            if let Err(advice) = outcome {
                let fault = Fault::new(Reason::LimitReached, advice);
                refused.entry(name.clone()).or_default().insert(request.candidate.claim.route.clone(), fault);
                if request.stored.is_none() {
                    continue;
                }
            }
            let on_host = routes.entry(name).or_insert_with(|| {
                group.hosts.add(self.as_tenant(&spec.owner), 1);
                group.owned.entry(spec.owner.clone()).or_default().insert(name.clone());
                Shares::new(ROUTES_PER_HOST)
            });
            group.routes.add(request.tenant, 1);
            on_host.add(request.tenant_on_host(), 1);
        }
        refused
    }

    fn requests_of<'r>(&'r self, host: &'r ResolvedHost) -> impl Iterator<Item = CountedRoute<'r>> {
        let current = self.snapshot.hosts.get(&host.name).filter(|current| current.spec.group == host.spec.group);
        holders(&host.candidates).into_values().map(move |candidate| {
            let tenant = self.as_tenant(self.owner_of(&candidate.claim));
            let stored = current.and_then(|current| current.route(&candidate.claim.route)).filter(|route| {
                route.source.namespace.as_deref().is_some_and(|own| tenant.is_none_or(|tenant| own == tenant))
            });
            CountedRoute { host, candidate, tenant, stored }
        })
    }

    /// `host` has the host's routes. It is None until the first of them is admitted.
    fn check_limits(&self, request: &CountedRoute, group: &GroupUsage, host: Option<&Shares>) -> Result<(), String> {
        let ResolvedHost { name, spec, .. } = request.host;
        let group_is_full = |limit| format!("ProxyGroup {} has reached {limit}; use another group", spec.group);
        if request.stored.is_some() {
            return Ok(());
        }
        if let Some(routes) = host {
            routes.check(request.tenant_on_host(), 1, "routes").map_err(|limit| request.host_is_full(&limit))?;
        }

        let current = self.snapshot.hosts.get(name);
        // A host that moves from another group has an identity too, but it is new to this group.
        let has_identity = (self.snapshot.identity_owners.contains_key(name)
            || current.is_some_and(|host| !host.spec.role().has_device()))
            && current.is_none_or(|current| current.spec.group == spec.group);
        self.check_quotas(request, group, has_identity && current.is_none() || spec.renamed_from.is_some())?;
        if host.is_none() {
            if has_identity {
                return Ok(());
            }
            let owner = self.as_tenant(&spec.owner);
            group.hosts.check(owner, 1, "hosts").map_err(group_is_full)?;
        }
        group.routes.check(request.tenant, 1, "routes").map_err(group_is_full)
    }

    /// A restored or renamed identity gets its host in any case.
    fn check_quotas(&self, request: &CountedRoute, usage: &GroupUsage, is_restored: bool) -> Result<(), String> {
        let ResolvedHost { name, spec, .. } = request.host;
        let Some((namespace, group)) = request.tenant.zip(self.snapshot.groups.get(&spec.group)) else { return Ok(()) };
        // Admission has already refused the namespace if its rules cannot be found.
        let Ok(Some(rules)) = self.tenant_rules(group, namespace) else { return Ok(()) };
        let exceeded = |quota: u16, unit: &str, field: &str| {
            Err(format!(
                "namespace {namespace} has reached its quota of {quota} {unit}; remove one, or raise {field} in \
                 spec.tenants of ProxyGroup {}",
                spec.group
            ))
        };
        let owned = usage.owned.get(namespace);
        let adds_host = spec.owner == namespace && !is_restored && owned.is_none_or(|owned| !owned.contains(name));
        let is_other = |kept: &&String| *kept != name && owned.is_none_or(|owned| !owned.contains(*kept));
        let kept = usage.kept.get(namespace).into_iter().flatten().filter(is_other).count();
        match (rules.max_hosts, rules.max_routes) {
            (Some(quota), _) if adds_host && owned.map_or(0, BTreeSet::len) + kept >= quota.into() => {
                exceeded(quota, "hosts", "maxHosts")
            }
            (_, Some(quota)) if usage.routes.used_by(namespace) >= quota.into() => {
                exceeded(quota, "routes", "maxRoutes")
            }
            _ => Ok(()),
        }
    }
}

impl<'a> CountedRoute<'a> {
    fn footprint(&self) -> Footprint<'a> {
        let Candidate { claim, config, access, .. } = self.candidate;
        Footprint::new(claim.source.reference(), access, &config.spec, &config.backends)
    }

    fn host_is_full(&self, limit: &str) -> String {
        format!("host {} has reached {limit}; use another host", self.host.spec.hostname)
    }

    /// A namespace may use all of a host that it owns, so only the shared host keeps shares for others.
    fn tenant_on_host(&self) -> Option<&str> {
        self.tenant.filter(|tenant| *tenant != self.host.spec.owner)
    }
}
