//! Ingresses of one namespace that name the same `rules[].host` share one host, as they do under other controllers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use super::Planner;
use super::domains::NameOwners;
use crate::crd::dns_name::domain_of;
use crate::crd::{TailnetHostSpec, names};
use crate::model::{Fault, Hostname, Problem, Reason, SourceKind};
use crate::source::SourceRequests;
use crate::source::ingress::{IngressRequest, Naming};

/// The TailnetHosts on which a namespace's Ingresses serve each name.
pub(super) type HostsByName<'a> = BTreeMap<(&'a str, &'a str), BTreeSet<&'a str>>;

impl Planner<'_> {
    /// Moves each Ingress that has not chosen a host, and has no device yet, to the host of one with the same name.
    pub(super) fn join_ingresses(&self, requested: &mut SourceRequests, owners: &NameOwners) {
        let mut serving = BTreeMap::new();
        for host in self.snapshot.hosts.values() {
            let routes = host.spec.routes.iter().filter(|route| route.source.kind == SourceKind::Ingress);
            serving.extend(routes.map(|route| (&route.source, &host.spec.hostname)));
        }
        let current = |ingress: &IngressRequest| serving.get(&ingress.source.reference())?.parse::<Hostname>().ok();
        let mut moved = BTreeMap::new();
        for ingress in requested.ingresses.iter_mut().filter(|ingress| ingress.is_ours) {
            if let Some(host) = self.host_for_names(ingress, current(ingress), owners) {
                (ingress.host, ingress.naming) = (host.clone(), Naming::FromRule);
                moved.insert(Arc::clone(&ingress.source), host);
            }
        }
        let is_settled = |ingress: &IngressRequest| {
            let of_host = self.snapshot.hosts.get(ingress.host.as_str()).map(|host| &host.spec.owner);
            ingress.naming <= Naming::Chosen
                || current(ingress).as_ref() == Some(&ingress.host)
                || of_host.or(self.snapshot.identity_owners.get(ingress.host.as_str()))
                    == Some(&ingress.source.namespace)
        };
        requested.ingresses.sort_by_cached_key(|one| (!is_settled(one), one.naming, Arc::clone(&one.source)));

        let mut by_name = BTreeMap::<_, Vec<Hostname>>::new();
        for ingress in requested.ingresses.iter_mut().filter(|ingress| ingress.is_ours) {
            let keys: BTreeSet<_> =
                names_of(ingress).map(|name| (ingress.source.namespace.clone(), name.to_owned())).collect();
            let current = current(ingress);
            if ingress.naming == Naming::Invalid {
                let Some(current) = current else { continue };
                ingress.host = current;
            } else if !is_settled(ingress) {
                let others: Vec<_> = keys.iter().filter_map(|key| by_name.get(key)).flatten().collect();
                // It keeps its address when the Ingress that it has joined goes.
                let is_kept = |host: &&Hostname| {
                    others.contains(host)
                        || others.is_empty() && !keys.is_empty() && ingress.naming == Naming::Generated
                };
                if let Some(host) = current.as_ref().filter(is_kept).or(others.first().copied()) {
                    ingress.host = host.clone();
                    moved.insert(Arc::clone(&ingress.source), host.clone());
                }
            }
            for key in keys {
                by_name.entry(key).or_default().push(ingress.host.clone());
            }
        }
        let claims = requested.claims.iter_mut().map(|claim| (&claim.source, &mut claim.host));
        for (source, host) in claims.chain(requested.broken.iter_mut().map(|entry| (&entry.source, &mut entry.host))) {
            if let Some(joined) = moved.get(source) {
                host.clone_from(joined);
            }
        }
    }

    /// The host of an Ingress that has a name under its group's domains.
    fn host_for_names(
        &self,
        ingress: &IngressRequest,
        current: Option<Hostname>,
        owners: &NameOwners,
    ) -> Option<Hostname> {
        let (namespace, first) = (&ingress.source.namespace, ingress.dns_names.first()?);
        let group = self.likely_group(ingress.group.as_ref(), current.as_ref().unwrap_or(&ingress.host), namespace);
        let domains = group.as_ref().map_or(&[][..], |group| owners.domains(&group.name_any()));
        let named = ingress.dns_names.iter().find_map(|name| Some((name, domain_of(name, domains)?)));
        let Some((group, (name, domain))) = group.zip(named) else {
            // It keeps such a host when its group loses the domain.
            let labels = first.replace('*', "any").replace('.', "-");
            let is_named_after = |host: &str| labels.starts_with(&format!("{host}-"));
            let has_prefix = |host: &str| host.strip_prefix(&format!("{namespace}-")).is_some_and(is_named_after);
            return current.filter(|host| is_named_after(host.as_str()) || has_prefix(host.as_str()));
        };
        let owner_of = |host: &Hostname| {
            let stored = self.snapshot.hosts.get(host.as_str()).map(|stored| &stored.spec.owner);
            stored.or(self.snapshot.identity_owners.get(host.as_str()))
        };
        let of_name = self.owner_of_name(owners, &group, name).filter(|owner| owner.namespace == *namespace);
        let had_it = self.snapshot.hosts.get(ingress.host.as_str()).map_or_else(
            || owner_of(&ingress.host) == Some(namespace),
            |stored| stored.spec.former_sources.contains(&ingress.source.to_string()),
        );
        let plain = Hostname::for_dns_name(name, domain)?;
        let patterns =
            self.as_tenant(namespace).and_then(|_| self.tenant_rules(&group, namespace).ok()??.hostnames.as_ref());
        let is_free = owner_of(&plain).is_none_or(|owner| owner == namespace)
            && plain != self.policy.shared_host
            && patterns.is_none_or(|patterns| self.check_hostname(&plain, namespace, patterns).is_ok());
        let new = if is_free { plain } else { Hostname::for_service(namespace, plain.as_str()) };
        let restored = (had_it && owner_of(&new).is_none()).then(|| ingress.host.clone());
        Some(current.or(of_name.map(|owner| owner.host.clone())).or(restored).unwrap_or(new))
    }

    /// A DNS name can lead to only one of its hosts.
    pub(super) fn report_split_names(
        &mut self,
        ingresses: &[IngressRequest],
        hosts: &BTreeMap<String, TailnetHostSpec>,
    ) {
        let by_name = hosts_by_name(hosts);
        for ingress in ingresses.iter().filter(|ingress| ingress.is_ours) {
            let split = names_of(ingress).find_map(|name| {
                let all = by_name.get(&(ingress.source.namespace.as_str(), name))?;
                // Hosts of one name are on different tailnets.
                let other =
                    all.iter().filter_map(|one| hosts.get(*one)).find(|one| one.hostname != ingress.host.as_str())?;
                (all.len() > 1).then_some((name, &other.hostname))
            });
            self.problems.extend(split.map(|(name, other)| {
                let advice = format!(
                    "hosts {} and {other} both serve this name, and each applies the other's allow lists; give their \
                     Ingresses the same {}",
                    ingress.host,
                    names::HOSTNAME
                );
                let fault = Fault::new(Reason::NameOnTwoHosts, advice);
                Problem { source: Arc::clone(&ingress.source), key: name.to_owned(), fault }
            }));
        }
    }
}

pub(super) fn hosts_by_name(hosts: &BTreeMap<String, TailnetHostSpec>) -> HostsByName<'_> {
    let mut by_name = HostsByName::new();
    for (host, route) in hosts.iter().flat_map(|(name, spec)| spec.routes.iter().map(move |route| (name, route))) {
        let name = route.key.matches.as_ref().and_then(|matches| matches.host.as_deref());
        if let Some(key) = route.source.namespace.as_deref().zip(name) {
            by_name.entry(key).or_default().insert(host);
        }
    }
    by_name
}

fn names_of(ingress: &IngressRequest) -> impl Iterator<Item = &str> {
    ingress.paths.iter().filter_map(|path| path.meant.host.as_deref())
}
