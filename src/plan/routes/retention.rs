//! The hosts that no route uses: which of them nobody has removed, and which make room for others.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::{Plan, Planner};
use crate::crd::{GroupType, TailnetHost, TailnetHostSpec, names};
use crate::model::{Fault, HostEntry, Problem, Reason, Source, SourceKind, SourceRef, quote};
use crate::source::suspended::Suspended;

/// Limits the devices that a source can create by renaming a host again and again.
const RETAINED_PER_GROUP: usize = 500;

/// What asks for hosts, and does not get them.
pub(super) struct Asking {
    /// By TailnetHost name.
    pub refused: BTreeMap<String, Vec<HostEntry>>,
    /// By host name.
    pub unreadable: BTreeMap<String, Vec<HostEntry>>,
    pub suspended: BTreeMap<SourceRef, Suspended>,
    pub egress: BTreeMap<Option<String>, SourceRef>,
    pub egress_devices: BTreeSet<SourceRef>,
}

impl Planner<'_> {
    /// Call this once the plan has all claimed hosts.
    pub(super) fn add_unclaimed(
        &mut self,
        plan: &mut Plan,
        asking: &Asking,
        republished: &BTreeSet<String>,
        now: Timestamp,
    ) {
        for spec in plan.hosts.values_mut() {
            (spec.former_sources, spec.evicted) = (Vec::new(), false);
        }
        for (name, host) in &self.snapshot.hosts {
            if plan.hosts.contains_key(name) {
                continue;
            }
            let has_nothing = host.spec.key.is_none() && host.spec.role().has_device();
            let must_go =
                has_nothing || host.is_marked_removed() || host.hands_device_over() || republished.contains(name);
            let reason = (!must_go).then(|| {
                let former = host.unclaimed_spec(None, now).former_sources;
                self.reason_to_keep(name, host, asking)
                    .or_else(|| self.kept_for_egress(host, asking))
                    .or_else(|| self.kept_for_service(host, &former, asking))
                    .or_else(|| self.kept_by_suspended(host, &former, asking))
            });
            let spec = host.unclaimed_spec(reason.flatten(), now);
            plan.hosts.insert(name.clone(), TailnetHostSpec { evicted: false, ..spec });
        }
        evict(&mut plan.hosts);
    }

    fn kept_by_suspended(&mut self, host: &TailnetHost, former: &[String], asking: &Asking) -> Option<String> {
        let mut sources = former.iter().filter_map(|source| SourceRef::try_from(source.clone()).ok());
        let Suspended { source, fault } = sources.find_map(|source| asking.suspended.get(&source))?;
        let Fault { reason, message } = fault;
        if !self.problems.iter().any(|problem| problem.source == *source && problem.fault.reason == *reason) {
            let advice = format!("{message}. Until then host {} keeps its device", host.spec.hostname);
            let fault = Fault::new(*reason, advice);
            self.problems.push(Problem { source: Arc::clone(source), key: "spec".to_owned(), fault });
        }
        Some(format!("{source} had routes on it, and {message}. Or annotate the host with {}=true", names::REMOVE))
    }

    fn kept_for_service(&self, host: &TailnetHost, former: &[String], asking: &Asking) -> Option<String> {
        host.spec.role().egress()?;
        let is_served = |source: &SourceRef| {
            let mut routes = self
                .snapshot
                .groups
                .values()
                .filter(|it| !it.is_being_deleted())
                .flat_map(|group| group.egress_routes());
            routes
                .any(|route| route.released_at.is_none() && format!("Service {}", route.service) == source.to_string())
        };
        let source =
            asking.egress_devices.iter().find(|source| former.contains(&source.to_string()) && !is_served(source))?;
        Some(format!("{source} still asks for a device, and is refused; fix or remove it"))
    }

    /// An egress Service that names no group would use the first that exists.
    fn kept_for_egress(&self, TailnetHost { spec, .. }: &TailnetHost, asking: &Asking) -> Option<String> {
        let mut groups = self.snapshot.groups.values().filter(|group| !group.is_being_deleted());
        let is_missing = self.snapshot.groups.get(&spec.group).is_none_or(|group| group.is_being_deleted());
        spec.role().egress().filter(|egress| is_missing && !egress.replica.is_empty())?;
        let unplaced = asking.egress.get(&None).filter(|_| groups.all(|group| group.spec.kind != GroupType::Egress));
        let source = asking.egress.get(&Some(spec.group.clone())).or(unplaced)?;
        Some(format!(
            "{source} still needs ProxyGroup {}; create it, or annotate the host with {}=true",
            spec.group,
            names::REMOVE
        ))
    }

    /// Why an unclaimed host must keep its device, and how the user can change that.
    fn reason_to_keep(&self, name: &str, host: &TailnetHost, asking: &Asking) -> Option<String> {
        let (spec, Asking { refused, unreadable, .. }) = (&host.spec, asking);
        let handover = self.handovers.get(&spec.hostname);
        if let Some(handover) = handover.filter(|handover| handover.namespace.as_ref() != Some(&spec.owner)) {
            let waiting = match &handover.namespace {
                Some(namespace) => format!("hands it to namespace {namespace}; add a route there"),
                None => "hands it to a namespace whose name is not valid; correct it".to_owned(),
            };
            return Some(format!("{} {waiting}, or remove the annotation {}", handover.source, handover.key));
        }
        let is_shared = spec.hostname == self.policy.shared_host.as_str();
        // Without the group, an entry cannot be placed on the host's tailnet.
        let lacks_group = |entry: &&HostEntry| {
            let mut own =
                self.problems.iter().filter(|problem| problem.source == entry.source && problem.key == entry.key);
            own.any(|problem| problem.fault.reason == Reason::GroupNotFound)
        };
        let unplaced = refused.get(&spec.hostname).filter(|_| !self.snapshot.groups.contains_key(&spec.group));
        let placed = refused.get(name).into_iter().chain(unreadable.get(&spec.hostname)).flatten();
        let mut entries = placed.chain(unplaced.into_iter().flatten().filter(lacks_group));
        let may_own = |source: &Source| match source.kind {
            SourceKind::Connector | SourceKind::PeerRelay => self.as_tenant(&spec.owner).is_none(),
            _ => is_shared || source.main || source.namespace == spec.owner,
        };
        if let Some(HostEntry { source, key, .. }) = entries.find(|entry| may_own(&entry.source)) {
            return Some(format!(
                "{source} still asks for it with {}, which is refused; fix or remove that entry",
                quote(key)
            ));
        }
        let owner = &spec.owner;
        let is_unwatched = !self.snapshot.catalog.watches(owner) && self.snapshot.namespace_labels.contains_key(owner);
        is_unwatched.then(|| {
            format!(
                "its namespace {owner} is not watched; add that to the Helm value watchNamespaces, or annotate the host with {}=true",
                names::REMOVE
            )
        })
    }
}

/// A group with too many hosts in retention loses the oldest of the namespace that has the most. So no tenant can push
/// out the hosts of another that has fewer.
fn evict(hosts: &mut BTreeMap<String, TailnetHostSpec>) {
    let mut groups = BTreeMap::<String, BTreeMap<String, Vec<&mut TailnetHostSpec>>>::new();
    let is_retained = |spec: &&mut TailnetHostSpec| {
        spec.unclaimed_since.is_some() && spec.kept_because.is_none() && spec.role().own_replica().is_none()
    };
    for spec in hosts.values_mut().filter(is_retained) {
        groups.entry(spec.group.clone()).or_default().entry(spec.owner.clone()).or_default().push(spec);
    }
    for mut namespaces in groups.into_values() {
        for retained in namespaces.values_mut() {
            retained.sort_by_key(|spec| Reverse(spec.unclaimed_since.clone()));
        }
        for _ in RETAINED_PER_GROUP..namespaces.values().map(Vec::len).sum() {
            if let Some(oldest) = namespaces.values_mut().max_by_key(|retained| retained.len()).and_then(Vec::pop) {
                oldest.evicted = true;
            }
        }
    }
}
