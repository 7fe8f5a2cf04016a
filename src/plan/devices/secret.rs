//! The steps for a host whose Secret is missing or damaged, or holds another identity after a restore.

use std::time::Duration;

use kube::ResourceExt;

use super::{Cause, DeviceFacts, DeviceLookup, Step, View, device_gone, has_passed, unconfirmed};
use crate::crd::conditions::{self, Condition};
use crate::crd::{Identity, KeyRecord, Login, TailnetHostSpec, names};
use crate::model::{Presence, Reason};

/// How long to wait before recreating a missing Secret, in case a sync tool is about to create it again.
const SYNC_GRACE: Duration = Duration::from_secs(20);

/// The Secret is missing or damaged, or holds an identity that never logged in.
pub(super) fn missing(facts: &DeviceFacts, key: &KeyRecord) -> Step {
    let (host, stored) = (facts.host, facts.identity.present());
    let proxy_has_it =
        matches!(host.login(), Some(Login::Running | Login::NeedsApproval | Login::NeedsSignature | Login::Failed));
    let device = facts.view.find(&key.machine_key, host.spec.device_id.as_deref());
    match device {
        DeviceLookup::Gone(id) => return device_gone(facts, key, id),
        DeviceLookup::NotRead(id) => return Step::Get(id.to_owned()),
        DeviceLookup::Unconfirmed(_) if host.spec.device_id.is_none() && !proxy_has_it => {
            return Step::Issue(Cause::KeyLost);
        }
        _ => {}
    }
    let Some(since) = host.spec.identity_missing_since.as_ref().map(|time| time.0) else { return Step::MarkMissing };
    let deadline =
        facts.retention.end(since, facts.ephemeral).max(facts.retention.outages.after(since, SYNC_GRACE * 2));
    let stored_key = stored.and_then(Identity::public_machine_key);
    let has_machine_key = stored_key.as_ref() == Some(&key.machine_key);
    // A new key helps only if a proxy is waiting for it and nothing runs the device.
    let is_stopped = host.holder().is_some()
        && !proxy_has_it
        && match device {
            DeviceLookup::Found(device) => device.presence != Presence::Online,
            _ => matches!(facts.view, View::NoApi),
        };

    if has_passed(SYNC_GRACE, since, facts.now) {
        if proxy_has_it && !has_machine_key && (stored.is_none() || stored_key.is_some()) {
            return Step::EmptySecret;
        } else if is_stopped && has_machine_key {
            return Step::Issue(Cause::LoginLost);
        } else if is_stopped && deadline <= facts.now {
            return Step::Issue(Cause::IdentityLost);
        }
    }
    let (name, namespace) = (host.name_any(), facts.namespace);
    let wait = if proxy_has_it {
        "The proxy that runs the host will write it back".to_owned()
    } else {
        format!(
            "Put it back, for example with tailport restore. Otherwise the host gets a new device and new addresses \
             at {}, if its device is offline and a proxy is waiting. To do that now, run: \
             kubectl -n {namespace} annotate tailnethost {name} {}=true",
            conditions::format_time(deadline),
            names::REKEY
        )
    };
    let message = format!("Secret {} is missing or damaged. {wait}", names::identity_secret(&name));
    Step::Idle(Some(Condition::no(Reason::IdentityMissing, message)))
}

/// The Secret holds another identity, which has logged in. `machine_key` is that identity's public machine key.
pub(super) fn restored(facts: &DeviceFacts, key: &KeyRecord, identity: &Identity, machine_key: String) -> Step {
    let spec = &facts.host.spec;
    if facts.machine_keys.contains(&machine_key) {
        return Step::Reject("it is a copy of another host's".to_owned());
    }
    if let Some(condition) = wrong_owner(facts, identity) {
        return Step::Idle(Some(condition));
    }
    let id = identity.device_id();
    let current = facts.view.find(&key.machine_key, spec.device_id.as_deref());
    let retain = match (facts.view.find(&machine_key, id.as_deref()), current) {
        (DeviceLookup::Unknown, _) if matches!(facts.view, View::Pending) => return Step::List,
        (DeviceLookup::NotRead(id), _) | (_, DeviceLookup::NotRead(id)) => return Step::Get(id.to_owned()),
        (DeviceLookup::Unconfirmed(cause), _) => {
            return unconfirmed(&format!("another identity was restored, but {cause}"));
        }
        (_, DeviceLookup::Unconfirmed(cause)) if spec.device_id.is_some() => return unconfirmed(&cause),
        (DeviceLookup::Gone(id), DeviceLookup::Found(_)) => {
            return Step::Reject(format!("the control server says that its device {id} does not exist"));
        }
        // If the restored device has the host's name, the current device was only a substitute and is deleted at once.
        (DeviceLookup::Found(restored), DeviceLookup::Found(current)) if restored.name != spec.hostname => {
            Some(current.id.clone())
        }
        _ => None,
    };
    Step::Restore { machine_key, retain }
}

/// A tenant never inherits another namespace's device, unless a main ConfigMap hands it over.
pub fn may_inherit(host: &TailnetHostSpec, identity_owner: &str, operator_namespace: &str) -> bool {
    host.owner == identity_owner || host.owner == operator_namespace || host.handed_over
}

pub(super) fn wrong_owner(facts: &DeviceFacts, identity: &Identity) -> Option<Condition> {
    let spec = &facts.host.spec;
    let owner = identity.owner.as_deref().unwrap_or(facts.namespace);
    if may_inherit(spec, owner, facts.namespace) {
        return None;
    }
    let message = format!(
        "Secret {} holds an identity of namespace {owner}, but the host belongs to {1}; remove the routes of {1}, \
         or set {2}{3} on a main ConfigMap to the namespace that should have it",
        names::identity_secret(&facts.host.name_any()),
        spec.owner,
        names::HOST_OWNER_PREFIX,
        spec.hostname
    );
    Some(Condition::no(Reason::IdentityNotOwned, message))
}
