//! A Tailscale Service as the control server has it, and the mark by which installations own it.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Map, Value};

use super::Tags;

const MARK: &str = "Managed by tailport:";
const SHARED: &str = "(shared)";
/// A copy of the owners, for when an admin edits the comment.
const ANNOTATION: &str = "tailport.dev/owners";
/// With an installation's id, the annotation that lists those of its replicas' devices that have had an approval.
const APPROVED_PREFIX: &str = "tailport.dev/approved-";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TailscaleService {
    /// Without `svc:`.
    pub name: String,
    /// For a new Service: none, or the IPv4 address that it should get.
    pub addresses: Vec<String>,
    pub tags: Tags,
    pub comment: String,
    pub annotations: BTreeMap<String, String>,
    /// The API replaces the whole object, so the fields that tailport does not know are sent back.
    pub other_fields: Map<String, Value>,
}

/// An installation that serves a Service.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub id: String,
    /// Whether it lets other installations serve the Service too.
    pub shares: bool,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.shares { write!(f, "{} {SHARED}", self.id) } else { f.write_str(&self.id) }
    }
}

fn owner_in(entry: &str) -> Option<Owner> {
    let id = entry.trim_start().split(|c: char| !c.is_ascii_alphanumeric() && c != '-').next()?;
    (!id.is_empty()).then(|| Owner { id: id.to_ascii_lowercase(), shares: entry.contains(SHARED) })
}

impl TailscaleService {
    /// None if the Service is not tailport's. The comment has the say, so that an admin can remove a lost installation.
    /// But the admin console calls it a description, so an admin may also add words to it, or replace it.
    pub fn owners(&self) -> Option<Vec<Owner>> {
        let copy = self.annotations.get(ANNOTATION).map(|all| all.split(',').filter_map(owner_in).collect::<Vec<_>>());
        let Some(entries) = self.comment.trim().strip_prefix(MARK) else { return copy };
        let is_owner = |position: usize, entry: &str, owner: &Owner| match &copy {
            Some(copy) => copy.iter().any(|known| known.id == owner.id),
            None => position == 0 || owner.shares || entry.trim().eq_ignore_ascii_case(&owner.id),
        };
        let entries = entries.split(',').enumerate();
        Some(entries.filter_map(|(at, entry)| owner_in(entry).filter(|owner| is_owner(at, entry, owner))).collect())
    }

    pub fn approved_devices(&self, installation: &str) -> Vec<String> {
        let listed = self.annotations.get(&format!("{APPROVED_PREFIX}{installation}"));
        listed.into_iter().flat_map(|ids| ids.split_whitespace()).map(str::to_owned).collect()
    }

    pub fn with_approved_devices(&self, installation: &str, ids: &[String]) -> Self {
        let mut next = self.clone();
        next.annotations.insert(format!("{APPROVED_PREFIX}{installation}"), ids.join(" "));
        next
    }

    /// An admin's own description stays.
    pub fn with_owners(&self, owners: &[Owner]) -> Self {
        let listed = owners.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let comment = self.comment.trim();
        let is_outdated = comment.is_empty() || comment.starts_with(MARK) && self.owners().as_deref() != Some(owners);
        let mut next = self.clone();
        if is_outdated {
            next.comment = format!("{MARK} {listed}");
        }
        next.annotations.insert(ANNOTATION.to_owned(), listed);
        next
    }
}
