//! Gives a host's device to a host with another name.
//!
//! 1. The old host loses its routes and stops, and is kept. The new host records `renamedFrom`, and gets no key.
//! 2. The devices controller copies the identity, and writes its machine key to the new host.
//! 3. The old host is marked as `renamed`, and is deleted without its device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::generated::ReservedNames;
use super::{Candidate, Plan, Planner, Snapshot, object_name};
use crate::crd::dns_name::DnsName;
use crate::crd::{HostRole, TailnetHost, TailnetHostSpec, names};
use crate::model::{Claim, Fault, HostEntry, Hostname, Problem, Reason, Source, SourceRef};
use crate::source::SourceRequests;
use crate::source::ingress::IngressRequest;

/// The old TailnetHost's name, by the new one's.
pub(super) type Renames = BTreeMap<String, String>;

/// Why a source does not get the host that it names, and the host that it stays on.
type Obstacle = (String, Option<Hostname>);

/// A source that asks for a rename, and still has routes on the old host.
pub struct Starting {
    source: SourceRef,
    old: Hostname,
    /// The old TailnetHost's name.
    name: String,
}

pub fn starting(requests: &SourceRequests, snapshot: &Snapshot) -> Vec<Starting> {
    let asked = requests.options.iter().filter_map(|(source, it)| Some((source, it.renamed_from.clone()?.ok()?)));
    let on_old_host = |(source, old): (&SourceRef, Hostname)| {
        let name = named(snapshot, &old).find(|(_, host)| serves(&host.spec, source))?.0.clone();
        Some(Starting { source: source.clone(), old, name })
    };
    asked.filter_map(on_old_host).collect()
}

/// The old hosts whose rename would leave a source without working routes, each with the cause.
pub fn failing(starting: Vec<Starting>, snapshot: &Snapshot, plan: &Plan) -> BTreeMap<Hostname, String> {
    let with_cause = |Starting { source, old, name }| {
        let left = plan.hosts.get(&name).filter(|spec| !spec.routes.is_empty());
        let mut problems = plan.problems.iter().filter(|problem| problem.source.reference() == source);
        if left.is_some_and(|spec| serves(spec, &source))
            || problems.clone().any(|problem| problem.fault.reason == Reason::NotRenamed)
        {
            return None;
        }
        let takes_over = |spec: &TailnetHostSpec| spec.renamed_from.as_ref() == Some(&name);
        let is_new = |host: &String| snapshot.hosts.get(host).is_none_or(|stored| !serves(&stored.spec, &source));
        let new = plan.hosts.iter().find(|(host, spec)| serves(spec, &source) && (takes_over(spec) || is_new(host)));
        if let Some((_, spec)) = new {
            return (takes_over(spec) && left.is_some()).then(|| (old.clone(), still_used(&old)));
        }
        let cause = problems.next().map(|first| format!(": {}", first.fault.message)).unwrap_or_default();
        Some((old, format!("{source} would get no route on the new host{cause}")))
    };
    starting.into_iter().filter_map(with_cause).collect()
}

fn still_used(old: &Hostname) -> String {
    format!("other routes still use host {old}; give them the new name too")
}

fn serves(spec: &TailnetHostSpec, source: &SourceRef) -> bool {
    spec.routes.iter().any(|route| route.source == *source)
}

fn named<'a>(snapshot: &'a Snapshot, host: &Hostname) -> impl Iterator<Item = (&'a String, &'a Arc<TailnetHost>)> {
    let all = snapshot.hosts.range(host.to_string()..format!("{host}/"));
    all.filter(move |(_, stored)| stored.spec.hostname == host.as_str())
}

impl Planner<'_> {
    /// A host whose rename is refused gets an entry in `broken`, so that its device is kept.
    pub(super) fn plan_renames(
        &mut self,
        claims: &mut Vec<Claim>,
        ingresses: &mut [IngressRequest],
        reserved: &ReservedNames,
        broken: &mut Vec<HostEntry>,
        failing: &BTreeMap<Hostname, String>,
    ) -> Renames {
        let stored = self.snapshot.hosts.iter().filter_map(|(new, host)| Some((new, host.spec.renamed_from.as_ref()?)));
        let mut renames: Renames =
            stored.filter(|(new, old)| self.has_taken_over(new, old)).map(|(a, b)| (a.clone(), b.clone())).collect();
        let asked = self.options.values().filter_map(|it| Some((Arc::clone(&it.source), it.renamed_from.clone()?)));
        for (source, old) in asked.collect::<Vec<_>>() {
            let (new, old_host) = (self.hosts_without_device(&source, claims, reserved), old.clone().ok());
            let left_behind =
                self.options.get(&source.reference()).and_then(|it| it.left_behind.clone()).filter(|_| !new.is_empty());
            let taken = claims.iter().find(|claim| claim.source == source && self.is_of_another(claim, reserved));
            let taken = taken.filter(|_| {
                new.len() == 1 && old_host.as_ref().is_some_and(|old| named(self.snapshot, old).next().is_some())
            });
            let taken = taken
                .map(|claim| Fault::new(Reason::HostTaken, format!("host {} is taken; use another name", claim.host)));
            let old = left_behind.clone().or(taken).map_or(old, Err);
            for claim in claims.iter_mut().filter(|claim| claim.source == source && new.contains(&claim.host)) {
                claim.audience = left_behind.clone().map_or(claim.audience.clone(), Err);
            }
            let obstacle = old.as_ref().ok().and_then(|old| self.obstacle(&source, old, failing.get(old)?, &new));
            match obstacle.map_or_else(|| self.rename(&source, old, &new, claims, &renames), Err) {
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
                    let key = names::RENAMED_FROM.to_owned();
                    broken.extend(old_host.map(|host| HostEntry {
                        source: Arc::clone(&source),
                        key: key.clone(),
                        host,
                    }));
                    let fault = Fault::new(Reason::NotRenamed, advice);
                    self.problems.push(Problem { source, key, fault });
                }
            }
        }
        renames
    }

    /// A failing rename fails for all of its owner's sources, or one would wait for a host that another keeps running.
    fn obstacle(&self, source: &Source, old: &Hostname, cause: &str, new: &BTreeSet<Hostname>) -> Option<Obstacle> {
        let is_served = named(self.snapshot, old).any(|(_, host)| serves(&host.spec, &source.reference()));
        let is_owner = named(self.snapshot, old).any(|(_, host)| host.spec.owner == source.namespace);
        (is_served || is_owner).then(|| (cause.to_owned(), (is_served && new.len() == 1).then(|| old.clone())))
    }

    fn is_of_another(&self, claim: &Claim, reserved: &ReservedNames) -> bool {
        let (host, stored) =
            (claim.host.as_str(), named(self.snapshot, &claim.host).next().map(|(_, stored)| &stored.spec.owner));
        let owner =
            stored.or(self.snapshot.identity_owners.get(host)).filter(|_| claim.host != self.policy.shared_host);
        owner.is_some_and(|owner| owner != self.owner_of(claim)) || reserved.refusal(host, &claim.host).is_some()
    }

    fn hosts_without_device(
        &self,
        source: &Arc<Source>,
        claims: &[Claim],
        reserved: &ReservedNames,
    ) -> BTreeSet<Hostname> {
        let is_new = |claim: &&Claim| match named(self.snapshot, &claim.host).next() {
            _ if self.is_of_another(claim, reserved) => true,
            Some((_, stored)) => stored.spec.key.is_none() && stored.spec.role().has_device(),
            None => !self.snapshot.identity_owners.contains_key(claim.host.as_str()),
        };
        claims.iter().filter(|claim| claim.source == *source).filter(is_new).map(|claim| claim.host.clone()).collect()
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
        let Some(claim) = claims.iter().find(|claim| claim.source == *source) else {
            let has_served = |(name, host): (&String, &Arc<TailnetHost>)| {
                let was_used =
                    serves(&host.spec, &source.reference()) || host.spec.former_sources.contains(&source.to_string());
                was_used && !renames.values().any(|taken| taken == name)
            };
            return match old {
                Ok(old) if named(self.snapshot, &old).any(has_served) => Err((
                    format!("no route is valid; correct the routes. Until then host {old} keeps its device"),
                    None,
                )),
                _ => Ok(None),
            };
        };
        let (owner, reference) = (self.owner_of(claim), source.reference());
        let is_claimed = |spec: &TailnetHostSpec| {
            claims.iter().any(|claim| claim.host.as_str() == spec.hostname && self.owner_of(claim) == spec.owner)
        };
        // The host that the source is leaving, even if the annotation names another.
        let mut left = self.snapshot.hosts.values().map(|host| &host.spec).filter(|spec| {
            serves(spec, &reference)
                && !claims.iter().any(|claim| claim.source == *source && claim.host.as_str() == spec.hostname)
        });
        let left = left.next().and_then(|spec| spec.hostname.parse().ok()).filter(|_| new.len() == 1);
        let old = old.map_err(|fault| (fault.message, left.clone()))?;
        let Some((old_name, stored)) = named(self.snapshot, &old).min_by_key(|(_, host)| host.spec.owner != owner)
        else {
            let advice = format!("there is no host {old}; correct the name, or remove the annotation");
            return if left.is_some() { Err((advice, left)) } else { Ok(None) };
        };
        let (spec, is_taken) = (&stored.spec, renames.values().any(|taken| taken == old_name));
        let mut wanted = new.iter().filter(|host| **host != old);
        let Some(host) = wanted.next() else {
            let is_lost = spec.owner == owner && !is_taken && !is_claimed(spec);
            let advice = format!(
                "its host has a device already, so {old} cannot give it one; use another name, or remove the annotation"
            );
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
            still_used(&old)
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

    /// The namespace of each TailnetHost name that a rename has freed.
    pub(super) fn former_owners(&self) -> BTreeMap<String, String> {
        let of = |spec: &TailnetHostSpec| {
            spec.former_names.keys().map(|name| (name.clone(), spec.owner.clone())).collect::<Vec<_>>()
        };
        self.snapshot.hosts.values().flat_map(|host| of(&host.spec)).collect()
    }

    pub(super) fn keep_former_name(&mut self, owner: &str, candidates: &mut Vec<Candidate>) {
        self.refuse_failing(candidates, |planner, Candidate { claim, .. }| {
            let advice = format!(
                "namespace {owner} has renamed host {}, and keeps the name until its retention ends; use another",
                claim.host
            );
            if claim.source.main || planner.owner_of(claim) == owner {
                Ok(())
            } else {
                Err(Fault::new(Reason::HostTaken, advice))
            }
        });
    }

    /// Call this once the plan has the unclaimed hosts.
    pub(super) fn finish_renames(&self, renames: &Renames, plan: &mut Plan, now: Timestamp) {
        for spec in plan.hosts.values_mut() {
            spec.former_names.retain(|_, since| now.duration_since(since.0).unsigned_abs() < self.policy.retention);
        }
        for (new, old) in renames {
            // Clients still have the old names, so those stay with the namespace for the retention.
            let stored = self.snapshot.hosts.get(old).filter(|_| self.has_taken_over(new, old));
            if let Some((spec, stored)) = plan.hosts.get_mut(new).zip(stored) {
                spec.former_names.entry(old.clone()).or_insert(Time(now));
                spec.dns_names
                    .extend(stored.spec.dns_names.iter().map(|name| DnsName { implied: false, ..name.clone() }));
            }
            let planned = plan.hosts.get_mut(old).filter(|spec| spec.unclaimed_since.is_some());
            let Some((planned, stored)) = planned.zip(self.snapshot.hosts.get(old)) else { continue };
            let is_done = self.has_taken_over(new, old);
            let reason = (!is_done).then(|| format!("it is being renamed to {new}"));
            *planned = TailnetHostSpec { renamed: is_done, evicted: false, ..stored.unclaimed_spec(reason, now) };
        }
    }
}
