//! The next thing to do about a host's key, identity and device.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use crate::crd::conditions::Verdict;
use crate::crd::{Identity, KeyRecord, Login, StoredIdentity, TailnetHost, names};
use crate::model::{Device, Presence, Tags};

/// How long a device that has just registered may be missing from the list.
const LISTING_LAG: Duration = Duration::from_secs(10);
/// How long the end of a host waits for its proxy to let go of it, or to log it out.
const PROXY_PATIENCE: Duration = Duration::from_secs(30);

/// The control server's devices at one time.
pub struct Listing {
    pub taken_at: Timestamp,
    devices: Vec<Device>,
    by_machine_key: HashMap<String, Vec<usize>>,
}

impl Listing {
    pub fn new(devices: Vec<Device>, taken_at: Timestamp) -> Self {
        let mut by_machine_key = HashMap::<_, Vec<_>>::new();
        for (index, device) in devices.iter().enumerate() {
            by_machine_key.entry(device.machine_key.clone()).or_default().push(index);
        }
        Self { taken_at, devices, by_machine_key }
    }

    pub fn with_machine_key(&self, key: &str) -> impl DoubleEndedIterator<Item = &Device> + Clone {
        self.by_machine_key.get(key).into_iter().flatten().filter_map(|index| self.devices.get(*index))
    }
}

pub struct Facts<'a> {
    pub host: &'a TailnetHost,
    pub identity: &'a StoredIdentity,
    /// None if there is only an auth key, and no API.
    pub listing: Option<&'a Listing>,
    /// The machine keys of all hosts on the tailnet.
    pub machine_keys: &'a BTreeSet<String>,
    /// When the identity was first seen registered.
    pub registered_at: Option<Timestamp>,
    /// When the host is to go, if nothing claims it.
    pub deadline: Option<Timestamp>,
    /// How long a name's holder must have been offline to be deleted, if that is allowed at all.
    pub reclaim_after: Option<Duration>,
    pub now: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Nothing is to be done. The verdict, if any, says how things stand.
    Rest(Option<Verdict>),
    /// The device should be in the list any moment.
    Look,
    /// Take on an identity that was there before the host, with this machine key.
    Adopt(String),
    RecordOwner,
    Issue(Cause),
    Confirm(String),
    Retag(Device),
    Rename(Device),
    /// Delete the device that holds the name.
    Reclaim(Device),
    LogOut,
    /// Delete device, identity and host.
    Retire,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    NewHost,
    KeyExpired,
    Refused,
    IdentityLost,
    DeviceGone,
}

impl Cause {
    pub fn explain(self) -> &'static str {
        match self {
            Self::NewHost => "the host is new",
            Self::KeyExpired => "its key expired unused",
            Self::Refused => "the control server refused its login",
            Self::IdentityLost => "its identity Secret was deleted or damaged",
            Self::DeviceGone => "the control server no longer lists its device",
        }
    }
}

pub fn decide(facts: &Facts) -> Step {
    let Facts { host, identity, .. } = facts;
    if let Some(deadline) = facts.deadline {
        return wind_down(facts, deadline);
    }
    let secret = names::identity_secret(host.metadata.name.as_deref().unwrap_or_default());
    let identity = match identity {
        StoredIdentity::Foreign => {
            let advice = format!(
                "Secret {secret} is not of type {}, so it is left alone; rename it, or the host",
                Identity::SECRET_TYPE
            );
            return Step::Rest(Some(Verdict::no("ForeignSecret", advice)));
        }
        StoredIdentity::TooNew => {
            let advice = format!("Secret {secret} was written by a later release of tailport; upgrade to that release");
            return Step::Rest(Some(Verdict::no("IdentityTooNew", advice)));
        }
        StoredIdentity::Missing => None,
        StoredIdentity::Present(identity) => identity.usable_as().map(|machine_key| (identity, machine_key)),
    };
    match (&host.spec.key, identity) {
        (None, Some((_, machine_key))) if !facts.machine_keys.contains(&machine_key) => Step::Adopt(machine_key),
        (None, _) => Step::Issue(Cause::NewHost),
        (Some(key), Some((identity, machine_key))) if key.machine_key == machine_key => keep_up(facts, key, identity),
        (Some(_), _) => Step::Issue(Cause::IdentityLost),
    }
}

fn wind_down(facts: &Facts, deadline: Timestamp) -> Step {
    let host = facts.host;
    let logs_out = facts.listing.is_none()
        && !host.hands_device_over()
        && facts.identity.present().is_some_and(Identity::is_registered);
    let proxy_is_done = if logs_out {
        matches!(host.login(), Some(Login::LoggedOut | Login::Refused))
    } else {
        host.holder().is_none()
    };
    if facts.now < deadline {
        Step::Rest(None)
    } else if proxy_is_done || has_passed(PROXY_PATIENCE, deadline, facts.now) && (host.spec.log_out || !logs_out) {
        Step::Retire
    } else if logs_out && !host.spec.log_out {
        Step::LogOut
    } else {
        Step::Rest(None)
    }
}

fn keep_up(facts: &Facts, key: &KeyRecord, identity: &Identity) -> Step {
    let host = facts.host;
    if identity.owner.as_ref() != Some(&host.spec.owner) {
        return Step::RecordOwner;
    }
    if host.login() == Some(Login::Refused) {
        return Step::Issue(Cause::Refused);
    }
    let Some(listing) = facts.listing else {
        let limits =
            "with only an auth key, the device has that key's tags, and cannot be renamed, retagged or deleted";
        return Step::Rest(Some(Verdict::yes("Limited", limits)));
    };
    let mut ours = listing.with_machine_key(&key.machine_key);
    if let Some(device) = ours.clone().find(|device| host.spec.device_id.as_ref() == Some(&device.id)) {
        return maintain(facts, listing, device);
    }
    if let Some(device) = ours.next_back() {
        return Step::Confirm(device.id.clone());
    }
    let overdue = facts.registered_at.is_some_and(|time| has_passed(LISTING_LAG, time, listing.taken_at));
    let expired = key.expires_at.as_ref().is_some_and(|time| time.0 <= facts.now);
    if host.spec.device_id.is_some() || overdue {
        Step::Issue(Cause::DeviceGone)
    } else if identity.is_registered() {
        Step::Look
    } else if expired && host.holder().is_some() {
        // With no proxy to use it, the next key would only expire too.
        Step::Issue(Cause::KeyExpired)
    } else {
        Step::Rest(Some(Verdict::yes("KeyIssued", "the host has an auth key, and has not used it yet")))
    }
}

fn maintain(facts: &Facts, listing: &Listing, device: &Device) -> Step {
    let spec = &facts.host.spec;
    let tags = Tags::from_checked(&spec.tags);
    if device.tags != tags {
        return Step::Retag(device.clone());
    }
    if device.name == spec.hostname {
        return Step::Rest(Some(Verdict::yes("Synced", format!("device {} has the host's name and tags", device.id))));
    }
    let Some(holder) = listing.devices.iter().find(|other| other.name == spec.hostname) else {
        return Step::Rename(device.clone());
    };
    let abandoned = match (holder.presence, facts.reclaim_after) {
        (Presence::OfflineSince(since), Some(after)) => {
            SystemTime::from(facts.now).duration_since(since).is_ok_and(|age| age >= after)
        }
        _ => false,
    };
    if abandoned && spec.main && holder.tags == tags && !facts.machine_keys.contains(&holder.machine_key) {
        return Step::Reclaim(holder.clone());
    }
    let (wanted, given, id) = (&spec.hostname, &device.name, &holder.id);
    let advice = format!(
        "the host is called {given}, because device {id} has the name {wanted}; remove or rename that device, and the host takes the name"
    );
    Step::Rest(Some(Verdict::no("NameTaken", advice)))
}

fn has_passed(period: Duration, since: Timestamp, now: Timestamp) -> bool {
    Duration::try_from(now.duration_since(since)).is_ok_and(|age| age >= period)
}

/// When an unclaimed host is to go. The hosts of a group that is being deleted are not retained, and nor are those
/// of surplus egress replicas, or those that hand their device over.
pub fn deadline(host: &TailnetHost, retention: Duration, group_is_going: bool) -> Option<Timestamp> {
    let since = host.spec.unclaimed_since.as_ref()?.0;
    Some(if group_is_going || host.spec.egress.is_some() || host.hands_device_over() {
        since
    } else {
        since.checked_add(retention).unwrap_or(Timestamp::MAX)
    })
}

#[cfg(test)]
mod tests;
