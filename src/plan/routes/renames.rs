//! Gives a host's device to a host with another name.
//!
//! 1. The old host loses its routes and stops, and is kept. The new host records `renamedFrom`, and gets no key.
//! 2. The devices controller copies the identity, and writes its machine key to the new host.
//! 3. The old host is marked as `renamed`, and is deleted without its device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::{Plan, Planner, object_name};
use crate::crd::{HostRole, TailnetHost, TailnetHostSpec, names};
use crate::model::{Claim, Fault, Hostname, Problem, Reason, Source};
use crate::source::ingress::IngressRequest;

/// The old TailnetHost's name, by the new one's.
pub(super) type Renames = BTreeMap<String, String>;

/// Why a source does not get the host that it names, and the host that it stays on.
type Obstacle = (String, Option<Hostname>);

impl Planner<'_> {
    pub(super) fn plan_renames(&mut self, claims: &mut Vec<Claim>, ingresses: &mut [IngressRequest]) -> Renames {
        let stored = self.snapshot.hosts.iter().filter_map(|(new, host)| Some((new, host.spec.renamed_from.as_ref()?)));
        let mut renames: Renames =
            stored.filter(|(new, old)| self.has_taken_over(new, old)).map(|(a, b)| (a.clone(), b.clone())).collect();
        let asked = self.options.values().filter_map(|it| Some((Arc::clone(&it.source), it.renamed_from.clone()?)));
        for (source, old) in asked.collect::<Vec<_>>() {
            let new = self.hosts_without_device(&source, claims);
            match self.rename(&source, old, &new, claims, &renames) {
                Ok(rename) => renames.extend(rename),
                Err((mut advice, kept)) => {
                    if let Some(host) = &kept {
                        advice = format!("{advice}. Until then the routes stay on host {host}");
                        let own = ingresses.iter_mut().filter(|ingress| ingress.source == source);
                        own.for_each(|ingress| ingress.host = host.clone());
                    }
                    claims.retain_mut(|claim| {
                        let is_affected = claim.source == source && new.contains(&claim.host);
                        !is_affected || kept.as_ref().map(|host| claim.host = host.clone()).is_some()
                    });
                    let fault = Fault::new(Reason::NotRenamed, advice);
                    self.problems.push(Problem { source, key: names::RENAMED_FROM.to_owned(), fault });
                }
            }
        }
        renames
    }

    fn named(&self, host: &Hostname) -> impl Iterator<Item = (&String, &Arc<TailnetHost>)> {
        let all = self.snapshot.hosts.range(host.to_string()..format!("{host}/"));
        all.filter(move |(_, stored)| stored.spec.hostname == host.as_str())
    }

    fn hosts_without_device(&self, source: &Arc<Source>, claims: &[Claim]) -> BTreeSet<Hostname> {
        let is_new = |host: &&Hostname| match self.named(host).next() {
            Some((_, stored)) => stored.spec.key.is_none() && stored.spec.role().has_device(),
            None => !self.snapshot.identity_owners.contains_key(host.as_str()),
        };
        claims.iter().filter(|claim| claim.source == *source).map(|claim| &claim.host).filter(is_new).cloned().collect()
    }

    /// None if there is nothing left to do.
    fn rename(
        &self,
        source: &Arc<Source>,
        old: Result<Hostname, Fault>,
        new: &BTreeSet<Hostname>,
        claims: &[Claim],
        renames: &Renames,
    ) -> Result<Option<(String, String)>, Obstacle> {
        let Some(claim) = claims.iter().find(|claim| claim.source == *source) else { return Ok(None) };
        let (owner, reference) = (self.owner_of(claim), source.reference());
        let is_claimed = |spec: &TailnetHostSpec| {
            claims.iter().any(|claim| claim.host.as_str() == spec.hostname && self.owner_of(claim) == spec.owner)
        };
        // The host that the source is leaving, even if the annotation names another.
        let mut left = self.snapshot.hosts.values().map(|host| &host.spec).filter(|spec| {
            spec.routes.iter().any(|route| route.source == reference)
                && !claims.iter().any(|claim| claim.source == *source && claim.host.as_str() == spec.hostname)
        });
        let left = left.next().and_then(|spec| spec.hostname.parse().ok()).filter(|_| new.len() == 1);
        let old = old.map_err(|fault| (fault.message, left.clone()))?;
        let Some((old_name, stored)) = self.named(&old).min_by_key(|(_, host)| host.spec.owner != owner) else {
            let advice = format!("there is no host {old}; correct the name, or remove the annotation");
            return if left.is_some() { Err((advice, left)) } else { Ok(None) };
        };
        let (spec, is_taken) = (&stored.spec, renames.values().any(|taken| taken == old_name));
        let mut wanted = new.iter().filter(|host| **host != old);
        let Some(host) = wanted.next() else {
            let is_lost = spec.owner == owner && !is_taken && !is_claimed(spec);
            let advice = format!("its host has a device already, so {old} cannot give it one; remove the annotation");
            return if is_lost { Err((advice, None)) } else { Ok(None) };
        };
        let group = claim.config.as_ref().ok().and_then(|config| config.group.as_ref());
        let is_service = self.likely_group(group, host, owner).is_some_and(|group| group.publishes_services());
        let advice = if spec.owner != owner || old == self.policy.shared_host {
            format!("host {old} does not belong to namespace {owner}; correct the name, or remove the annotation")
        } else if wanted.next().is_some() {
            "several hosts are new, and only one can get the device; add the others after the rename".to_owned()
        } else if spec.role() != HostRole::Device || spec.is_name_server() || is_service {
            "only a device that is no Connector or PeerRelay can be renamed; remove the annotation to get new addresses"
                .to_owned()
        } else if is_claimed(spec) {
            format!("other routes still use host {old}; give them the new name too")
        } else {
            let new_name = object_name(host.as_str(), spec.control_server.as_ref());
            if is_taken && renames.get(&new_name) != Some(old_name) {
                return Err((format!("host {old} is already being renamed; remove the annotation"), None));
            }
            return Ok(spec.key.is_some().then(|| (new_name, old_name.clone())));
        };
        Err((advice, left))
    }

    fn has_taken_over(&self, new: &str, old: &str) -> bool {
        let [new, old] = [new, old].map(|name| self.snapshot.hosts.get(name).and_then(|host| host.machine_key()));
        new.is_some() && new == old
    }

    /// Two hosts must never run one device.
    pub(super) fn is_renamed(&self, renames: &Renames, name: &str) -> Option<Fault> {
        let (new, _) = renames.iter().find(|(new, old)| *old == name && self.has_taken_over(new, old))?;
        Some(Fault::new(Reason::HostTaken, format!("host {name} has just been renamed to {new}; wait a moment")))
    }

    /// Call this once the plan has the unclaimed hosts.
    pub(super) fn finish_renames(&self, renames: &Renames, plan: &mut Plan, now: Timestamp) {
        for (new, old) in renames {
            let planned = plan.hosts.get_mut(old).filter(|spec| spec.unclaimed_since.is_some());
            let Some((planned, stored)) = planned.zip(self.snapshot.hosts.get(old)) else { continue };
            let is_done = self.has_taken_over(new, old);
            let reason = (!is_done).then(|| format!("it is being renamed to {new}"));
            *planned = TailnetHostSpec { renamed: is_done, evicted: false, ..stored.unclaimed_spec(reason, now) };
        }
    }
}
