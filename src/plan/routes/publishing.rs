//! Whether a host is a device or a Tailscale Service. The two share the tailnet's names, so a host can change only by
//! losing its addresses, and the user must ask for that.

use std::collections::{BTreeMap, BTreeSet};

use wildmatch::WildMatch;

use super::{Planner, ResolvedHost};
use crate::crd::{HostService, ProxyGroup, TailnetHostSpec, names};
use crate::model::{Fault, Reason};

impl Planner<'_> {
    /// Keeps a host in its old group while that group's `publishAs` differs from the new group's. If the host may be
    /// deleted instead, its name is added to `republished`.
    pub(super) fn check_publishing(
        &mut self,
        mut host: ResolvedHost,
        republished: &mut BTreeSet<String>,
    ) -> Option<ResolvedHost> {
        let snapshot = self.snapshot;
        let is_service = snapshot.groups.get(&host.spec.group).is_some_and(|group| group.publishes_services());
        let Some(current) =
            snapshot.hosts.get(&host.name).filter(|current| current.spec.role().has_device() == is_service)
        else {
            return Some(host);
        };
        let has_group = snapshot
            .groups
            .get(&current.spec.group)
            .is_some_and(|group| !group.is_being_deleted() && group.publishes_services() != is_service);
        if current.is_marked_removed() || !has_group {
            republished.insert(host.name);
            return None;
        }
        let (was, name) = (if is_service { "device" } else { "Tailscale Service" }, &host.name);
        let advice = format!(
            "host {} is still a {was} of ProxyGroup {}; to delete that and get new addresses, run: \
             kubectl -n {} annotate tailnethost {name} {}=true",
            host.spec.hostname,
            current.spec.group,
            self.policy.namespace,
            names::REMOVE
        );
        let fault = Fault::new(Reason::HostDisagrees, advice);
        for candidate in &mut host.candidates {
            self.report_to(&candidate.claim, fault.clone());
            candidate.entry_fault.get_or_insert(fault.clone());
        }
        // The new group has admitted the candidates, and the old one may not.
        let old_group = snapshot.groups.get(&current.spec.group)?;
        host.candidates.retain(|candidate| candidate.served && self.admit(candidate, old_group).is_ok());
        (host.spec.group, host.spec.tags) = (current.spec.group.clone(), current.spec.tags.clone());
        (!host.candidates.is_empty()).then_some(host)
    }

    /// Call this once the plan has all its hosts.
    pub(super) fn set_publishing(&self, hosts: &mut BTreeMap<String, TailnetHostSpec>, republished: &BTreeSet<String>) {
        for (name, spec) in hosts {
            spec.republish = republished.contains(name);
            let group = self.snapshot.groups.get(&spec.group).filter(|group| group.publishes_services());
            if let Some(group) = group.filter(|_| !spec.role().serves_services() && spec.unclaimed_since.is_none()) {
                let shared = is_shared(group, &spec.hostname);
                spec.service = Some(HostService { shared, ..spec.service.take().unwrap_or_default() });
            }
        }
    }
}

fn is_shared(group: &ProxyGroup, host: &str) -> bool {
    group.spec.shared_hosts.iter().any(|pattern| WildMatch::new_case_insensitive(pattern).matches(host))
}
