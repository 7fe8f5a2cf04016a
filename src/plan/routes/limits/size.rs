//! How much room a host's routes take in its TailnetHost, which etcd limits to 1.5 MB. Addresses, guards and problems
//! have limits of their own.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::port::{PortSpec, stored_size};
use crate::model::{Access, BackendRef, Backends, Route, SecretRef, SourceRef};
use crate::plan::shares::Shares;

const MAX_BYTES: usize = 850_000;
/// The names of a route's fields.
const ROUTE_BYTES: usize = 130;
/// A Secret's entry among the host's certificates, with its problem and without its name.
const SECRET_BYTES: usize = 400;

/// What one route needs.
pub struct Footprint<'a> {
    own: usize,
    /// A source's routes share their lists, and a host's routes share their Secrets.
    lists: (SourceRef, &'a Access),
    secrets: BTreeSet<&'a SecretRef>,
}

pub struct HostBytes<'a> {
    shares: Shares,
    /// How much of each is counted.
    lists: BTreeMap<(SourceRef, &'a Access), usize>,
    secrets: BTreeSet<&'a SecretRef>,
}

impl<'a> Footprint<'a> {
    pub fn new(source: SourceRef, access: &'a Access, spec: &'a PortSpec, backends: &Backends) -> Self {
        let of_own = |name: BackendRef| stored_size(&name) + name.stored_size(None);
        let of_options =
            spec.own_rule().and_then(|rule| rule.options.tls.as_ref()).map_or(0, |tls| 2 * stored_size(tls));
        let of_backends = match spec.service() {
            Some(_) => of_options + spec.own_targets().cloned().map(BackendRef::from).map(of_own).sum::<usize>(),
            None => backends.iter().map(|(name, backend)| name.stored_size(Some(backend))).sum(),
        };
        // The names are stored again with the certificates that cover them.
        let of_names = spec.tls.as_ref().map_or(0, |tls| 2 * stored_size(&tls.names));
        let own = ROUTE_BYTES + stored_size(&source) + stored_size(spec) + of_backends + of_names;
        let secrets =
            spec.secrets().chain(&spec.client_certificate).chain(spec.access_secrets().map(|one| &one.secret));
        Self { own, lists: (source, access), secrets: secrets.collect() }
    }

    pub fn of_route(route: &'a Route) -> Self {
        Self::new(route.source.clone(), &route.access, &route.spec, &route.backends)
    }

    fn of_lists(&self) -> usize {
        let Access { source_ranges, audience } = self.lists.1;
        source_ranges.iter().map(|range| range.to_string().len() + 3).sum::<usize>() + stored_size(audience)
    }
}

impl Default for HostBytes<'_> {
    fn default() -> Self {
        Self { shares: Shares::new(MAX_BYTES), lists: BTreeMap::new(), secrets: BTreeSet::new() }
    }
}

impl<'a> HostBytes<'a> {
    /// Counts as much of a route as the host stores for it now.
    pub fn keep(&mut self, tenant: Option<&str>, wanted: &Footprint<'a>, stored: &Footprint<'a>) {
        let mut bytes = wanted.own.min(stored.own);
        self.lists.entry(wanted.lists.clone()).or_insert_with(|| {
            let kept = wanted.of_lists().min(stored.of_lists());
            bytes += kept;
            kept
        });
        let secrets = wanted.secrets.intersection(&stored.secrets).filter(|secret| self.secrets.insert(secret));
        self.shares.add(tenant, bytes + secrets.copied().map(of_secret).sum::<usize>());
    }

    /// Counts the rest of a route, if that fits. The error names the limit.
    pub fn add(
        &mut self,
        tenant: Option<&str>,
        wanted: &Footprint<'a>,
        stored: Option<&Footprint>,
    ) -> Result<(), String> {
        let (of_lists, counted) = (wanted.of_lists(), self.lists.get(&wanted.lists).copied().unwrap_or(0));
        let growth = wanted.own.saturating_sub(stored.map_or(0, |stored| stored.own))
            + of_lists.saturating_sub(counted)
            + wanted.secrets.difference(&self.secrets).copied().map(of_secret).sum::<usize>();
        if growth > 0 {
            self.shares.check(tenant, growth, "bytes of routes, lists and certificates")?;
        }
        self.shares.add(tenant, growth);
        self.lists.insert(wanted.lists.clone(), of_lists);
        self.secrets.extend(&wanted.secrets);
        Ok(())
    }
}

fn of_secret(secret: &SecretRef) -> usize {
    SECRET_BYTES + 2 * stored_size(secret)
}
