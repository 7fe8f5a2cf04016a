//! The names under a group's domains: which namespace each belongs to, and which host has it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::ResourceExt;

use super::admission::{is_listed, may_use, refusal};
use super::{Plan, Planner};
use crate::crd::dns_name::{DnsName, domain_of};
use crate::crd::gateway_api::Gateway;
use crate::crd::names::DEFAULT_GROUP;
use crate::crd::{ControlServer, GroupType, ProxyGroup, TailnetHostSpec};
use crate::model::port::{RuleSet, is_within};
use crate::model::{
    Claim, Fault, HostEntry, Hostname, Problem, Reason, Route, SourceKind, first_label, parse_dns_name, quote, shorten,
};
use crate::source::source_of;

/// Every name has an entry in the tailnet's split DNS, and in its TailnetHost.
const NAMES_PER_HOST: usize = 1000;

/// Other DNS servers must answer for these.
const RESERVED: [&str; 2] = ["ts.net", "cluster.local"];

#[derive(Clone)]
pub(super) struct Owner {
    pub namespace: String,
    pub host: Hostname,
    is_implied: bool,
}

#[derive(Default)]
pub(super) struct NameOwners {
    /// The valid domains of each group.
    domains: BTreeMap<String, Vec<String>>,
    /// By tailnet and name.
    owners: BTreeMap<(String, String), Owner>,
}

impl NameOwners {
    pub fn domains(&self, group: &str) -> &[String] {
        self.domains.get(group).map_or(&[], Vec::as_slice)
    }
}

fn parse_domain(text: &str) -> Result<String, String> {
    if let Some(parent) = text.trim().strip_prefix("*.") {
        return Err(format!("a domain includes all names under it; write {}", quote(parent)));
    }
    let domain = parse_dns_name("domain", text)?;
    match domain_of(&domain, &RESERVED.map(str::to_owned)) {
        Some(reserved) => Err(format!("names under {reserved} have their own DNS; use a domain of yours")),
        None => Ok(domain),
    }
}

fn tailnet_of(server: Option<&ControlServer>) -> String {
    server.map(ControlServer::tailnet).unwrap_or_default()
}

/// The wildcards that include a name, the narrowest first.
fn wildcards_over(name: &str) -> impl Iterator<Item = String> {
    let dots = name.match_indices('.').skip(name.starts_with('*').into());
    dots.map(move |(at, _)| format!("*{}", &name[at..]))
}

impl Planner<'_> {
    /// Reads the groups' domains, and the names that the hosts have now.
    pub(super) fn name_owners(&mut self, now: Timestamp) -> NameOwners {
        let mut all = NameOwners::default();
        for (name, group) in &self.snapshot.groups {
            for text in &group.spec.domains {
                match parse_domain(text) {
                    Ok(domain) => all.domains.entry(name.clone()).or_default().push(domain),
                    Err(cause) => self.problems.push(Problem {
                        source: source_of(SourceKind::ProxyGroup, &group.metadata, false),
                        key: shorten(text, 100),
                        fault: Fault::new(Reason::InvalidDomain, cause),
                    }),
                }
            }
        }
        for spec in self.snapshot.hosts.values().map(|host| &host.spec) {
            let handed_to = self.handed_to(&spec.hostname);
            for name in spec.dns_names.iter().filter(|name| self.is_held(name, now)) {
                let namespace = handed_to.filter(|_| name.namespace == spec.owner).unwrap_or(&name.namespace).clone();
                let owner = spec.hostname.parse().map(|host| Owner { namespace, host, is_implied: name.implied });
                let key = (tailnet_of(spec.control_server.as_ref()), name.name.clone());
                let is_better = name.released_at.is_none() && !name.implied || !all.owners.contains_key(&key);
                all.owners.extend(owner.ok().filter(|_| is_better).map(|owner| (key, owner)));
            }
        }
        all
    }

    fn is_held(&self, name: &DnsName, now: Timestamp) -> bool {
        name.released_at.as_ref().is_none_or(|since| now.duration_since(since.0).unsigned_abs() < self.policy.retention)
    }

    pub(super) fn owner_of_name<'n>(&self, all: &'n NameOwners, group: &ProxyGroup, name: &str) -> Option<&'n Owner> {
        all.owners.get(&(tailnet_of(group.other_tailnet(&self.policy.control_server)), name.to_owned()))
    }

    /// The patterns that limit a namespace's names.
    fn allowed_names<'g>(&self, group: &'g ProxyGroup, namespace: &str) -> Option<&'g [String]> {
        self.tenant_rules(group, self.as_tenant(namespace)?).ok()??.domains.as_deref()
    }

    /// Gives a name to a namespace. Returns whether it is under the group's domains.
    pub(super) fn claim_name(
        &self,
        all: &mut NameOwners,
        group: &ProxyGroup,
        name: &str,
        (namespace, host): (&str, &Hostname),
    ) -> Result<bool, Fault> {
        let (domains, tenant) = (all.domains(&group.name_any()), self.as_tenant(namespace));
        let (is_ours, patterns) = (domain_of(name, domains).is_some(), self.allowed_names(group, namespace));
        let is_implied = domains.first().is_some_and(|first| name == format!("{host}.{first}"));
        let has_own_prefix = host.as_str() == namespace
            || host.as_str().starts_with(&format!("{namespace}-"))
            || host.as_str().ends_with(&format!("-{namespace}"));
        let is_magic_dns = name.strip_prefix(host.as_str()).is_some_and(|rest| is_within(rest, "*.ts.net"));
        if let Some(patterns) = patterns.filter(|_| !(is_magic_dns || is_implied && has_own_prefix))
            && !is_listed(name, namespace, patterns)
        {
            let list = shorten(&patterns.join(", ").replace("$(namespace)", namespace), 200);
            let cause = format!("namespace {namespace} may not use the name {name}; use one that matches [{list}]");
            return Err(refusal(group, &format!("{cause}, or add it to its domains in spec.tenants")));
        }
        if !is_ours {
            return Ok(false);
        } else if tenant.is_some() && patterns.is_none() && name.starts_with('*') {
            let cause = format!("{name} would take the names of other namespaces; list each name");
            return Err(refusal(group, &format!("{cause}, or give namespace {namespace} domains in spec.tenants")));
        } else if tenant.is_some() && *host == self.policy.shared_host {
            let advice = format!("the shared host serves all namespaces; give {name} a host of its own");
            return Err(Fault::new(Reason::NotAllowed, advice));
        }
        let owner = self.owner_of_name(all, group, name).map(|owner| (name.to_owned(), owner));
        let of_wildcard = || {
            let over =
                wildcards_over(name).find_map(|wide| Some((wide.clone(), self.owner_of_name(all, group, &wide)?)));
            over.filter(|(_, owner)| tenant.is_some() && self.as_tenant(&owner.namespace).is_some())
        };
        let is_other = |owner: &Owner| owner.namespace != namespace && !(owner.is_implied && owner.host == *host);
        if let Some((taken, Owner { namespace, host, .. })) = owner.or_else(of_wildcard).filter(|(_, it)| is_other(it))
        {
            let advice = format!(
                "{taken} belongs to namespace {namespace}, on host {host}, until its retention ends; use another name"
            );
            return Err(Fault::new(Reason::DNSNameTaken, advice));
        }
        let key = (tailnet_of(group.other_tailnet(&self.policy.control_server)), name.to_owned());
        let new = Owner { namespace: namespace.to_owned(), host: host.clone(), is_implied };
        all.owners
            .entry(key)
            .and_modify(|old| *old = if old.is_implied { new.clone() } else { old.clone() })
            .or_insert(new);
        Ok(true)
    }

    /// The group that a namespace's route on this host would get, if the namespace may use it.
    pub(super) fn likely_group(
        &self,
        named: Option<&String>,
        host: &Hostname,
        namespace: &str,
    ) -> Option<Arc<ProxyGroup>> {
        let current = self.snapshot.hosts.get(host.as_str()).map(|host| &host.spec).filter(|it| it.owner == namespace);
        let group = self
            .snapshot
            .groups
            .get(named.or(current.map(|spec| &spec.group)).map_or(DEFAULT_GROUP, String::as_str))?;
        let tenant = self.as_tenant(namespace).map(|name| (name, self.snapshot.namespace_labels.get(name)));
        may_use(group, GroupType::Ingress, tenant).is_ok().then(|| Arc::clone(group))
    }

    /// Refuses each rule of an Ingress whose name it may not have. The oldest Ingress asks first.
    pub(super) fn claim_ingress_names(
        &mut self,
        all: &mut NameOwners,
        claims: &mut Vec<Claim>,
        broken: &mut Vec<HostEntry>,
    ) {
        claims.sort_by(|a, b| a.source.cmp(&b.source));
        claims.retain(|claim| {
            let rule = claim.route.matches.as_ref().and_then(|matches| matches.host.as_deref());
            let Some(name) = rule.filter(|name| name.contains('.')) else { return true };
            let (config, namespace) = (claim.config.as_ref().ok(), claim.source.namespace.as_str());
            let stored = self.snapshot.hosts.get(claim.host.as_str()).and_then(|host| super::route_of(host, claim));
            let group = self.likely_group(config.and_then(|config| config.group.as_ref()), &claim.host, namespace);
            let Some(group) = group.filter(|_| config.is_some() || stored.is_some()) else { return true };
            match self.claim_name(all, &group, name, (namespace, &claim.host)) {
                Ok(is_ours) => {
                    let domains = all.domains(&group.name_any());
                    let has_no_secret = config.is_some_and(|it| it.spec.tls.is_some() && it.spec.secrets().next().is_none());
                    if !is_ours && !domains.is_empty() && has_no_secret && first_label(name) != claim.host.as_str() {
                        let advice = format!(
                            "{name} is not under {}, so it gets no DNS record; correct it, or add its domain to ProxyGroup {}",
                            domains.join(" or "),
                            group.name_any()
                        );
                        self.report_to(claim, Fault::new(Reason::OutsideDomains, advice));
                    }
                    true
                }
                Err(fault) => {
                    self.report_to(claim, fault);
                    let (source, key, host) = (Arc::clone(&claim.source), claim.key.clone(), claim.host.clone());
                    broken.push(HostEntry { source, key, host });
                    false
                }
            }
        });
    }

    /// Gives each host the names that its routes serve, and keeps those that it has lost for the retention.
    pub(super) fn assign_names(&self, all: &mut NameOwners, plan: &mut Plan, now: Timestamp) {
        let mut served: BTreeMap<_, _> =
            plan.hosts.iter().map(|(name, spec)| (name.clone(), self.served_names(all, spec))).collect();
        for (name, spec) in &mut plan.hosts {
            let mut names = served.remove(name).unwrap_or_default();
            names.extend(
                self.implied_name(all, spec)
                    .filter(|own| !names.contains_key(&own.name))
                    .map(|it| (it.name.clone(), it)),
            );
            for name in names.values_mut().filter(|name| self.as_tenant(&name.namespace).is_some()) {
                let tailnet = tailnet_of(spec.control_server.as_ref());
                let is_foreign = |((on, other), owner): &(&(String, String), &Owner)| {
                    *on == tailnet && owner.namespace != name.namespace && is_within(other, &name.name)
                };
                if name.name.starts_with('*') {
                    name.except = all.owners.iter().filter(is_foreign).map(|((_, other), _)| other.clone()).collect();
                }
            }
            // A host that keeps its device for a refused source keeps its names for as long.
            let is_kept = spec.kept_because.is_some();
            for old in std::mem::take(&mut spec.dns_names).into_iter().filter(|old| self.is_held(old, now)) {
                let released_at = old.released_at.clone().or((!is_kept).then_some(Time(now)));
                if names.len() < NAMES_PER_HOST {
                    names.entry(old.name.clone()).or_insert(DnsName { released_at, except: Vec::new(), ..old });
                }
            }
            (spec.domains, spec.dns_names) = (all.domains(&spec.group).to_vec(), names.into_values().collect());
        }
    }

    fn served_names(&self, all: &mut NameOwners, spec: &TailnetHostSpec) -> BTreeMap<String, DnsName> {
        let group = self.snapshot.groups.get(&spec.group).filter(|_| !all.domains(&spec.group).is_empty());
        let Some((group, host)) = group.zip(spec.hostname.parse().ok()) else { return BTreeMap::new() };
        let asked = spec.routes.iter().flat_map(|route| {
            route.spec.dns_names().filter_map(move |(name, set)| Some((name, self.asker(route, set, name)?)))
        });
        let granted = asked
            .collect::<BTreeSet<_>>()
            .into_iter()
            .filter(|(name, namespace)| self.claim_name(all, group, name, (namespace, &host)) == Ok(true));
        let entry = |(name, namespace): (&String, &str)| {
            (name.clone(), DnsName { name: name.clone(), namespace: namespace.to_owned(), ..DnsName::default() })
        };
        granted.take(NAMES_PER_HOST).map(entry).collect()
    }

    /// The namespace that asks for a name. A Gateway shares the name of one of its own listeners with the routes.
    fn asker<'r>(&self, route: &'r Route, set: &'r RuleSet, name: &str) -> Option<&'r str> {
        let is_gateway = |metadata: &ObjectMeta| {
            metadata.namespace == route.source.namespace && metadata.name.as_ref() == Some(&route.source.name)
        };
        let mut gateways = self.snapshot.gateway_api.gateways.iter().filter(|_| route.is_of_gateway());
        let shares_it = gateways.find(|gateway| is_gateway(&gateway.metadata)).is_some_and(|it| has_listener(it, name));
        if shares_it { &route.source } else { route.source_of(set) }.namespace.as_deref()
    }

    fn implied_name(&self, all: &mut NameOwners, spec: &TailnetHostSpec) -> Option<DnsName> {
        let group =
            self.snapshot.groups.get(&spec.group).filter(|_| spec.routes.iter().any(|route| !route.is_dns()))?;
        let (name, host) =
            (format!("{}.{}", spec.hostname, all.domains(&spec.group).first()?), spec.hostname.parse().ok()?);
        let is_elsewhere = self.owner_of_name(all, group, &name).is_some_and(|owner| owner.host != host);
        let is_granted = !is_elsewhere && self.claim_name(all, group, &name, (&spec.owner, &host)) == Ok(true);
        is_granted.then(|| DnsName { name, namespace: spec.owner.clone(), implied: true, ..DnsName::default() })
    }
}

pub(super) fn has_listener(gateway: &Gateway, name: &str) -> bool {
    !name.starts_with('*') && gateway.spec.listeners.iter().any(|listener| listener.hostname.as_deref() == Some(name))
}
