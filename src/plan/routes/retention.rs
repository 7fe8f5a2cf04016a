//! Hosts that no route uses, but that nobody has removed. Their retention does not run.

use std::collections::BTreeMap;

use super::Planner;
use crate::crd::{TailnetHost, names};
use crate::model::{HostEntry, Source, SourceKind, quote};

impl Planner<'_> {
    /// Why an unclaimed host must keep its device, and how the user can change that.
    ///
    /// Both maps hold entries that ask for a host: `refused` by TailnetHost name, and `unreadable` by host name.
    pub(super) fn reason_to_keep(
        &self,
        name: &str,
        host: &TailnetHost,
        refused: &BTreeMap<String, Vec<HostEntry>>,
        unreadable: &BTreeMap<String, Vec<HostEntry>>,
    ) -> Option<String> {
        let spec = &host.spec;
        // Deleting a group removes its hosts, even if entries still ask for them.
        let has_group = self.snapshot.groups.get(&spec.group).is_some_and(|group| !group.is_being_deleted());
        if spec.key.is_none() && spec.role().has_device()
            || !has_group
            || host.is_marked_removed()
            || host.hands_device_over()
        {
            return None;
        }
        let handover = self.handovers.get(&spec.hostname);
        if let Some(handover) = handover.filter(|handover| handover.namespace.as_ref() != Some(&spec.owner)) {
            let waiting = match &handover.namespace {
                Some(namespace) => format!("hands it to namespace {namespace}; add a route there"),
                None => "hands it to a namespace whose name is not valid; correct it".to_owned(),
            };
            return Some(format!("{} {waiting}, or remove the annotation {}", handover.source, handover.key));
        }
        let is_shared = spec.hostname == self.policy.shared_host.as_str();
        let mut entries = refused.get(name).into_iter().chain(unreadable.get(&spec.hostname)).flatten();
        let may_own = |source: &Source| match source.kind {
            SourceKind::Connector => self.as_tenant(&spec.owner).is_none(),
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
