//! What restoring one identity from a backup would do.

use std::collections::BTreeMap;

use serde::Serialize;

use super::may_inherit;
use crate::crd::{Identity, StoredIdentity, TailnetHost, names};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Replace,
    Unchanged,
    Refused,
}

/// What the installation has under a host's name.
pub struct RestoreFacts<'a> {
    pub name: &'a str,
    pub host: Option<&'a TailnetHost>,
    pub stored: &'a StoredIdentity,
    /// The name that each of the installation's identities is stored under, by machine key.
    pub machine_keys: &'a BTreeMap<String, String>,
    /// The operator's namespace in this installation, and in the installation that the backup came from.
    pub namespace: &'a str,
    pub backup_namespace: &'a str,
}

pub struct Decision {
    pub action: Action,
    pub message: String,
    /// What to write to the Secret, if anything.
    pub identity: Option<Identity>,
}

pub fn decide(saved: &Identity, facts: &RestoreFacts) -> Decision {
    let no_write = |action, message| Decision { action, message, identity: None };
    let secret = names::identity_secret(facts.name);
    let current = match facts.stored {
        StoredIdentity::Foreign => {
            return no_write(Action::Refused, format!("Secret {secret} is not an identity; rename it"));
        }
        StoredIdentity::TooNew => {
            return no_write(
                Action::Refused,
                format!("a later release of tailport wrote Secret {secret}; use that release"),
            );
        }
        StoredIdentity::Missing => None,
        StoredIdentity::Present(current) => Some(current),
    };
    let machine_key = saved.usable_machine_key();
    // The installation's copy may be newer than the backup's.
    if current.is_some_and(|current| current.usable_machine_key() == machine_key) {
        return no_write(Action::Unchanged, String::new());
    }
    if let Some(other) = machine_key.and_then(|key| facts.machine_keys.get(&key)).filter(|name| *name != facts.name) {
        return no_write(Action::Refused, format!("host {other} already has this identity"));
    }
    let owner = saved.owner.as_deref().filter(|owner| *owner != facts.backup_namespace).unwrap_or(facts.namespace);
    if let Some(host) = facts.host.filter(|host| !may_inherit(&host.spec, owner, facts.namespace)) {
        let advice = format!(
            "the identity belongs to namespace {owner}, but namespace {} has the host; remove its routes, \
             wait until the host is gone, and restore again",
            host.spec.owner
        );
        return no_write(Action::Refused, advice);
    }

    let working = current.filter(|current| current.is_registered());
    let old_device = working.and_then(Identity::device_id).unwrap_or_default();
    let (action, message) = match (current, working, facts.host) {
        (None, ..) => (Action::Create, String::new()),
        (_, None, _) => (Action::Replace, "the Secret holds no working identity".to_owned()),
        (.., None) => (Action::Replace, format!("device {old_device} loses its identity, and stays on the tailnet")),
        _ => {
            (Action::Replace, format!("if the restored device still exists, the operator deletes device {old_device}"))
        }
    };
    // The operator goes back to this state if the restored identity's device is gone.
    let previous = working.map(|current| current.previous.as_ref().unwrap_or(&current.state).clone());
    Decision { action, message, identity: Some(Identity { owner: Some(owner.to_owned()), previous, ..saved.clone() }) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::devices::tests::identity;

    fn restore(owner: &str, stored: &StoredIdentity, elsewhere: &[(String, String)]) -> Decision {
        let machine_keys = &elsewhere.iter().cloned().collect();
        let facts =
            RestoreFacts { name: "db", host: None, stored, machine_keys, namespace: "new", backup_namespace: "old" };
        decide(&Identity { owner: Some(owner.into()), ..identity(1) }, &facts)
    }

    #[test]
    fn the_operators_own_identities_follow_it_to_another_namespace() {
        for (owner, restored) in [("old", "new"), ("data", "data")] {
            let written = restore(owner, &StoredIdentity::Missing, &[]).identity.unwrap();
            assert_eq!(written.owner.as_deref(), Some(restored));
        }
    }

    #[test]
    fn a_second_restore_keeps_the_way_back_to_the_running_identity() {
        let first = restore("data", &StoredIdentity::Present(identity(2)), &[]).identity.unwrap();
        assert!(first.previous == Some(identity(2).state));
        let restored_before = StoredIdentity::Present(Identity { previous: first.previous.clone(), ..identity(3) });
        assert!(restore("data", &restored_before, &[]).identity.unwrap().previous == first.previous);
    }

    #[test]
    fn nothing_foreign_is_overwritten_and_no_identity_is_doubled() {
        let in_use = [(identity(1).usable_machine_key().unwrap(), "web".to_owned())];
        for (stored, elsewhere) in
            [(StoredIdentity::Foreign, &[][..]), (StoredIdentity::TooNew, &[]), (StoredIdentity::Missing, &in_use)]
        {
            let decision = restore("data", &stored, elsewhere);
            assert!(decision.action == Action::Refused && decision.identity.is_none(), "{}", decision.message);
        }
    }
}
