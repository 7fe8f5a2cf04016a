//! Decides the next step for a host's key, identity and device.
//!
//! A device or an identity is destroyed only with proof: the user has removed it and its retention has passed, or the
//! control server has answered a request for that one device. `docs/devices.md` lists every such step.

pub mod changes;
mod listing;
pub mod removal;
pub mod restore;
pub mod routing;
pub mod schedule;
mod secret;
pub mod service;
pub mod split_dns;
mod tailnet;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use kube::ResourceExt;

pub use self::listing::{DeviceAnswer, DeviceLookup, Listing, View};
use self::removal::Retention;
pub use self::secret::may_inherit;
pub use self::tailnet::{Assessment, rekey_missing_command};
use crate::crd::conditions::Condition;
use crate::crd::{
    Identity, KeyRecord, Login, Rekey, ReplacedDevice, RoutingRecord, StoredIdentity, TailnetHost, names,
};
use crate::model::{Device, Presence, Reason, Tags, parse_dns_name, quote};

/// How long a device that has just registered may be missing from the list.
const LISTING_LAG: Duration = Duration::from_secs(10);

pub struct DeviceFacts<'a> {
    pub host: &'a TailnetHost,
    pub identity: &'a StoredIdentity,
    /// The host that `spec.renamedFrom` names.
    pub renamed_from: Option<&'a TailnetHost>,
    /// Whether the host's group lets the control server drop its devices.
    pub ephemeral: bool,
    pub view: View<'a>,
    pub tailnet: Assessment,
    /// The digest of the credentials in use.
    pub credentials: &'a str,
    /// The machine keys of all hosts on the tailnet.
    pub machine_keys: &'a BTreeSet<String>,
    /// When the identity was first seen registered.
    pub registered_at: Option<Timestamp>,
    /// When the host will be deleted, if the user has removed it.
    pub deadline: Option<Timestamp>,
    /// The operator's namespace.
    pub namespace: &'a str,
    pub retention: &'a Retention,
    /// How long another device with the host's name must be offline before it is deleted. None if that is not allowed.
    pub reclaim_after: Option<Duration>,
    pub now: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// There is nothing to do. The condition, if any, is the host's DeviceSynced.
    Idle(Option<Condition>),
    /// Wait for a new list of devices.
    List,
    /// Read the device with this id, which the list does not show.
    Get(String),
    /// Use an identity that existed before the host. The value is its machine key.
    Adopt(String),
    /// Copy the identity of the host with this name, which has stopped, and use it.
    TakeOver(String),
    /// Switch to the identity that was restored into the Secret. The current device is deleted at once, or after the
    /// retention if its id is in `retain`.
    Restore {
        machine_key: String,
        retain: Option<String>,
    },
    /// Remove a restored identity from the Secret, for this reason.
    Reject(String),
    /// Record that the Secret has lost the identity, which makes a proxy write it back.
    MarkMissing,
    MarkFound,
    /// Give the proxy a Secret to write to, as it may not create one.
    EmptySecret,
    /// Copy the owner, the credentials' digest and the routing record to the Secret, and drop the state that a restore replaced.
    UpdateSecret,
    Issue(Cause),
    /// Record that these credentials see the host's device, which has this id.
    Confirm(String),
    RecordDomain(String),
    /// The host needs no new identity after all.
    DropRekeyRequest,
    Retag(Device),
    Rename(Device),
    /// Delete the other device that has the host's name.
    Reclaim(Device),
    DeleteReplaced(ReplacedDevice),
    LogOut,
    /// Delete the device, the identity and the host.
    Retire,
}

impl Step {
    /// Whether the step needs a device list that was read after the step became due.
    pub fn needs_fresh_list(&self) -> bool {
        match self {
            Self::Issue(cause) => *cause != Cause::NewHost,
            Self::List
            | Self::Restore { .. }
            | Self::Reject(_)
            | Self::Retag(_)
            | Self::Rename(_)
            | Self::Reclaim(_)
            | Self::DeleteReplaced(_)
            | Self::Retire => true,
            Self::Idle(_)
            | Self::Get(_)
            | Self::Adopt(_)
            | Self::TakeOver(_)
            | Self::MarkMissing
            | Self::MarkFound
            | Self::EmptySecret
            | Self::UpdateSecret
            | Self::Confirm(_)
            | Self::RecordDomain(_)
            | Self::DropRekeyRequest
            | Self::LogOut => false,
        }
    }

    /// Whether the step must wait while the control server's API cannot be used.
    pub fn needs_api(&self, host: &TailnetHost) -> bool {
        match self {
            Self::Retire => host.spec.key.is_some(),
            Self::Issue(_) | Self::Get(_) => true,
            _ => self.needs_fresh_list(),
        }
    }
}

/// Why a host gets an auth key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    NewHost,
    KeyExpired,
    KeyRefused,
    KeyLost,
    /// The device exists, and logs in again with its machine key.
    LoginLost,
    IdentityLost,
    DeviceGone,
    Requested,
}

impl Cause {
    /// Whether the new auth key is used with the old machine key. The control server then returns the same device.
    pub fn keeps_device(self) -> bool {
        self == Self::LoginLost
    }

    pub fn explain(self) -> &'static str {
        match self {
            Self::NewHost => "the host is new",
            Self::KeyExpired => "its key expired unused",
            Self::KeyRefused => "the control server refused its unused key",
            Self::KeyLost => "its unused key is no longer in its Secret",
            Self::LoginLost => "its device must log in again",
            Self::IdentityLost => "its identity Secret has been missing for the whole retention, and no proxy runs it",
            Self::DeviceGone => "the control server says that its device does not exist",
            Self::Requested => "the annotation tailport.dev/rekey asks for a new identity",
        }
    }
}

pub fn decide(facts: &DeviceFacts) -> Step {
    let problem = facts.host.report().and_then(|report| report.identity_problem.as_ref());
    match (next_step(facts), problem) {
        (Step::Idle(_), Some(problem)) if facts.host.is_claimed() => {
            let secret = names::identity_secret(&facts.host.name_any());
            let advice = format!(
                "the proxy cannot write Secret {secret}, so the host could lose its device when it moves; remove \
                 what refuses the write: {problem}"
            );
            Step::Idle(Some(Condition::no(Reason::IdentityNotSaved, advice)))
        }
        (step, _) => step,
    }
}

fn next_step(facts: &DeviceFacts) -> Step {
    let host = facts.host;
    if !host.is_claimed() {
        return removal::decide(facts);
    }
    let secret = names::identity_secret(&host.name_any());
    let stored = match facts.identity {
        StoredIdentity::Foreign => {
            let advice = format!(
                "Secret {secret} is not of type {}, so it is left alone; rename it, or the host",
                Identity::SECRET_TYPE
            );
            return Step::Idle(Some(Condition::no(Reason::ForeignSecret, advice)));
        }
        StoredIdentity::TooNew => {
            let advice = format!("Secret {secret} was written by a later release of tailport; upgrade to that release");
            return Step::Idle(Some(Condition::no(Reason::IdentityTooNew, advice)));
        }
        StoredIdentity::Missing => None,
        StoredIdentity::Present(identity) => Some(identity),
    };
    let Some(key) = &host.spec.key else { return first_identity(facts, stored) };
    match host.rekey_request() {
        Ok(Some(Rekey::Always)) => return Step::Issue(Cause::Requested),
        Ok(_) => {}
        Err(value) => {
            let advice = format!("annotation {} is {}; write true or if-missing", names::REKEY, quote(value));
            return Step::Idle(Some(Condition::no(Reason::InvalidAnnotation, advice)));
        }
    }
    match stored.and_then(|identity| Some((identity, identity.usable_machine_key()?))) {
        Some((identity, machine_key)) if machine_key == key.machine_key => with_identity(facts, key, identity),
        Some((identity, machine_key)) if identity.is_registered() => {
            secret::restored(facts, key, identity, machine_key)
        }
        _ => secret::missing(facts, key),
    }
}

fn first_identity(facts: &DeviceFacts, stored: Option<&Identity>) -> Step {
    if let Some(old) = &facts.host.spec.renamed_from {
        let is_free = facts.renamed_from.is_some_and(|old| removal::has_stopped(old, facts.now));
        let waiting = || Condition::no(Reason::WaitingForKey, format!("waiting for host {old} to stop"));
        return if is_free { Step::TakeOver(old.clone()) } else { Step::Idle(Some(waiting())) };
    }
    // A damaged identity is still useful if its machine key is intact, because its device can log in again.
    match stored.and_then(|identity| Some((identity, identity.public_machine_key()?))) {
        Some((identity, machine_key)) if !facts.machine_keys.contains(&machine_key) => {
            secret::wrong_owner(facts, identity)
                .map_or(Step::Adopt(machine_key), |condition| Step::Idle(Some(condition)))
        }
        _ => Step::Issue(Cause::NewHost),
    }
}

/// Decides the step for a host whose Secret holds its identity.
fn with_identity(facts: &DeviceFacts, key: &KeyRecord, identity: &Identity) -> Step {
    let spec = &facts.host.spec;
    if spec.identity_missing_since.is_some() {
        return Step::MarkFound;
    }
    if identity.owner.as_ref() != Some(&spec.owner)
        || identity.credentials != key.credentials
        || identity.routing != RoutingRecord::of(spec)
        || identity.previous.is_some()
    {
        return Step::UpdateSecret;
    }
    let is_refused = facts.host.login() == Some(Login::Refused);
    // After a new login, the identity's device id is newer than the spec's.
    let own_id = identity.device_id();
    let may_still_appear = spec.device_id.is_none() && !is_overdue(facts);
    match (facts.view, facts.view.find(&key.machine_key, own_id.as_deref().or(spec.device_id.as_deref()))) {
        (View::NoApi, _) if is_refused => Step::Issue(Cause::LoginLost),
        (View::NoApi, _) => clean_up(facts, None).unwrap_or_else(|| {
            let limits =
                "with only an auth key, the device has that key's tags, and cannot be renamed, retagged or deleted";
            Step::Idle(Some(Condition::yes(Reason::Limited, limits)))
        }),
        (_, DeviceLookup::Unknown) if spec.device_id.is_some() => Step::Idle(None),
        (_, DeviceLookup::Unknown) => Step::List,
        (_, DeviceLookup::Found(device))
            if spec.device_id.as_ref() != Some(&device.id) || key.credentials.as_deref() != Some(facts.credentials) =>
        {
            Step::Confirm(device.id.clone())
        }
        (_, DeviceLookup::Found(_)) if is_refused => Step::Issue(Cause::LoginLost),
        (_, DeviceLookup::Found(device)) => {
            clean_up(facts, Some(device)).unwrap_or_else(|| sync_name_and_tags(facts, device))
        }
        _ if spec.device_id.is_none() && !identity.is_registered() => unused_key(facts, key),
        _ if may_still_appear => Step::List,
        (_, DeviceLookup::NotRead(id)) => Step::Get(id.to_owned()),
        (_, DeviceLookup::Gone(id)) => device_gone(facts, key, id),
        (_, DeviceLookup::Unconfirmed(cause)) => unconfirmed(&cause),
    }
}

/// Whether a device that has registered should be in the list by now.
fn is_overdue(facts: &DeviceFacts) -> bool {
    let View::Listed(listing, _) = facts.view else { return false };
    facts.registered_at.is_some_and(|time| has_passed(LISTING_LAG, time, listing.taken_at))
}

fn unused_key(facts: &DeviceFacts, key: &KeyRecord) -> Step {
    let has_expired = key.expires_at.as_ref().is_some_and(|time| time.0 <= facts.now);
    if facts.host.login() == Some(Login::Refused) {
        Step::Issue(Cause::KeyRefused)
    } else if has_expired && facts.host.holder().is_some() {
        // With no proxy to use it, the next key would only expire too.
        Step::Issue(Cause::KeyExpired)
    } else {
        Step::Idle(Some(Condition::yes(Reason::KeyIssued, "the host has an auth key, and has not used it yet")))
    }
}

/// The control server reports that the host's device does not exist. The server of another tailnet would report the
/// same, and so would a server that lost its data.
fn device_gone(facts: &DeviceFacts, key: &KeyRecord, id: &str) -> Step {
    if facts.host.rekey_request() == Ok(Some(Rekey::IfMissing)) {
        return Step::Issue(Cause::DeviceGone);
    }
    if key.credentials.as_deref() != Some(facts.credentials) {
        let message = format!(
            "device {id} is not found, but these credentials have never seen it and may be for another tailnet. \
             Correct them, or to give the host a new device and new addresses, run: {}",
            rekey_missing_command(facts.namespace)
        );
        return Step::Idle(Some(Condition::no(Reason::DeviceUnconfirmed, message)));
    }
    let wait = facts.tailnet.mass_loss(facts.host, facts.ephemeral);
    wait.map_or(Step::Issue(Cause::DeviceGone), |condition| Step::Idle(Some(condition)))
}

fn unconfirmed(cause: &str) -> Step {
    let message = format!("{cause}. Nothing is changed until the control server gives a clear answer");
    Step::Idle(Some(Condition::no(Reason::DeviceUnconfirmed, message)))
}

/// The remaining step, if any, for a host whose device works.
fn clean_up(facts: &DeviceFacts, device: Option<&Device>) -> Option<Step> {
    let spec = &facts.host.spec;
    if facts.host.rekey_request() == Ok(Some(Rekey::IfMissing)) {
        return Some(Step::DropRekeyRequest);
    }
    if let Some(domain) = new_domain(facts.host, device) {
        return Some(Step::RecordDomain(domain));
    }
    let expired =
        spec.replaced_devices.iter().find(|old| facts.retention.end(old.since.0, facts.ephemeral) <= facts.now);
    expired.cloned().map(Step::DeleteReplaced)
}

/// Only Tailscale's API returns the domain. Otherwise the proxy's first report is trusted, and later reports are not.
fn new_domain(host: &TailnetHost, device: Option<&Device>) -> Option<String> {
    if host.spec.role().egress().is_none()
        && !host.spec.role().serves_services()
        && host.spec.in_cluster_ports().is_empty()
    {
        return None;
    }
    let domain = match device.and_then(|device| device.domain.as_deref()) {
        Some(domain) => domain,
        None if host.spec.domain.is_some() || host.login() != Some(Login::Running) => return None,
        None => host.report()?.dns_name.as_ref()?.split_once('.')?.1,
    };
    parse_dns_name("domain", domain).ok().filter(|domain| host.spec.domain.as_ref() != Some(domain))
}

fn sync_name_and_tags(facts: &DeviceFacts, device: &Device) -> Step {
    let spec = &facts.host.spec;
    let tags = Tags::from_checked(&spec.tags);
    if device.tags != tags {
        return Step::Retag(device.clone());
    }
    if device.name == spec.hostname {
        return Step::Idle(Some(Condition::yes(
            Reason::Synced,
            format!("device {} has the host's name and tags", device.id),
        )));
    }
    let View::Listed(listing, _) = facts.view else { return Step::List };
    let Some(other_device) = listing.named(&spec.hostname) else { return Step::Rename(device.clone()) };
    let abandoned = match (other_device.presence, facts.reclaim_after) {
        (Presence::OfflineSince(since), Some(after)) => {
            SystemTime::from(facts.now).duration_since(since).is_ok_and(|age| age >= after)
        }
        _ => false,
    };
    // A device that is listed without a machine key could belong to another host.
    let is_foreign = !other_device.machine_key.is_empty() && !facts.machine_keys.contains(&other_device.machine_key);
    if abandoned && spec.main && other_device.tags == tags && is_foreign {
        return Step::Reclaim(other_device.clone());
    }
    let (wanted, given, id) = (&spec.hostname, &device.name, &other_device.id);
    let advice = format!(
        "the host is called {given}, because device {id} has the name {wanted}; remove or rename that device, and the host takes the name"
    );
    Step::Idle(Some(Condition::no(Reason::NameTaken, advice)))
}

fn has_passed(period: Duration, since: Timestamp, now: Timestamp) -> bool {
    Duration::try_from(now.duration_since(since)).is_ok_and(|age| age >= period)
}
