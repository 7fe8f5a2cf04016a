//! Ingresses of one namespace that name the same `rules[].host` share one host, as they do under other controllers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Planner;
use crate::crd::{TailnetHostSpec, names};
use crate::model::{Fault, Hostname, Problem, Reason, SourceKind};
use crate::source::SourceRequests;
use crate::source::ingress::{IngressRequest, Naming};

/// The TailnetHosts on which a namespace's Ingresses serve each name.
pub(super) type HostsByName<'a> = BTreeMap<(&'a str, &'a str), BTreeSet<&'a str>>;

impl Planner<'_> {
    /// Moves each Ingress that has not chosen a host, and has no device yet, to the host of one with the same name.
    pub(super) fn join_ingresses(&self, requested: &mut SourceRequests) {
        let mut serving = BTreeMap::new();
        for host in self.snapshot.hosts.values() {
            let routes = host.spec.routes.iter().filter(|route| route.source.kind == SourceKind::Ingress);
            serving.extend(routes.map(|route| (&route.source, &host.spec.hostname)));
        }
        let current = |ingress: &IngressRequest| serving.get(&ingress.source.reference())?.parse::<Hostname>().ok();
        let is_settled = |ingress: &IngressRequest| {
            let of_host = self.snapshot.hosts.get(ingress.host.as_str()).map(|host| &host.spec.owner);
            ingress.naming <= Naming::Chosen
                || current(ingress).as_ref() == Some(&ingress.host)
                || of_host.or(self.snapshot.identity_owners.get(ingress.host.as_str()))
                    == Some(&ingress.source.namespace)
        };
        requested.ingresses.sort_by_cached_key(|one| (!is_settled(one), one.naming, Arc::clone(&one.source)));

        let (mut by_name, mut moved) = (BTreeMap::<_, Vec<Hostname>>::new(), BTreeMap::new());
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
