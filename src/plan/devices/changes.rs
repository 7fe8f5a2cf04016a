//! What a step writes to a host and to its Secret, and what it may destroy.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::Cause;
use crate::crd::conditions::{self, Condition};
use crate::crd::{Identity, KeyRecord, ProxyGroup, ReplacedDevice, RoutingRecord, TailnetHost, TailnetHostSpec, names};
use crate::model::Reason;

/// Makes a host use the identity in its Secret. `machine_key` is that identity's public machine key.
pub fn use_identity(spec: &mut TailnetHostSpec, identity: &Identity, machine_key: &str) {
    let old = spec.key.take().unwrap_or_default();
    spec.key = Some(KeyRecord {
        generation: old.generation.saturating_add(1),
        machine_key: machine_key.to_owned(),
        limiter_full_at: old.limiter_full_at,
        credentials: identity.credentials.clone(),
        ..KeyRecord::default()
    });
    (spec.device_id, spec.identity_missing_since) = (identity.device_id(), None);
    spec.replaced_devices.retain(|device| device.machine_key != machine_key);
    let Some(record) = identity.routing.clone() else { return };
    (spec.approved_routes, spec.seen_approvals) = (record.approved_routes, record.seen_approvals);
    // A proxy can write its Secrets, so the record counts only for the entry that the Connector asks for.
    let wanted = spec.role().router().and_then(|router| router.dns.clone());
    spec.split_dns = spec.split_dns.take().or(record.split_dns.filter(|entry| Some(entry) == wanted.as_ref()));
}

/// Starts the retention of the host's current device, which has this id.
pub fn retain_device(spec: &mut TailnetHostSpec, id: &str, now: Timestamp) {
    let machine_key = spec.key.as_ref().map(|key| key.machine_key.clone()).unwrap_or_default();
    spec.replaced_devices.push(ReplacedDevice { id: id.to_owned(), machine_key, since: Time(now) });
}

/// Records a new key. `decided_on` is the version of the host for which the key was issued.
pub fn record_key(host: &mut TailnetHost, decided_on: &TailnetHost, key: &KeyRecord, cause: Cause) {
    (host.spec.key, host.spec.identity_missing_since) = (Some(key.clone()), None);
    if !cause.keeps_device() {
        host.spec.device_id = None;
    }
    // A proxy can cause a new key. So only the user's request lets the operator learn the domain again.
    if matches!(decided_on.rekey_request(), Ok(Some(_))) {
        host.spec.domain = None;
    }
    drop_rekey_request(host, decided_on);
}

/// Removes the rekey annotation, unless the user changed it after the step was decided.
pub fn drop_rekey_request(host: &mut TailnetHost, decided_on: &TailnetHost) {
    if host.rekey_request() == decided_on.rekey_request() {
        host.annotations_mut().remove(names::REKEY);
    }
}

/// The identity as the host's Secret should hold it: with the host's owner, credentials and routing record, and no earlier state.
pub fn for_host(spec: &TailnetHostSpec, identity: Identity) -> Identity {
    let credentials = spec.key.as_ref().and_then(|key| key.credentials.clone());
    Identity {
        owner: Some(spec.owner.clone()),
        credentials,
        routing: RoutingRecord::of(spec),
        previous: None,
        ..identity
    }
}

/// Whether a proxy could still log in with the host's auth key.
pub fn key_may_be_unused(spec: &TailnetHostSpec, identity: &Identity) -> bool {
    spec.device_id.is_none() || identity.auth_key.is_some()
}

/// Whether a removed host's Secret is deleted too. A restored identity that no host has used is kept, because the user
/// never removed it.
pub fn deletes_secret(host: &TailnetHost, identity: &Identity, machine_keys_in_use: &BTreeSet<String>) -> bool {
    let is_in_use = |key: String| host.machine_key() == Some(&key) || machine_keys_in_use.contains(&key);
    !identity.is_registered() || identity.public_machine_key().is_none_or(is_in_use)
}

/// What the limiter needs to know before a host of this group gets another key.
#[derive(Debug, PartialEq)]
pub struct ReissueLimit {
    /// Every host may get one new key at once.
    pub burst: usize,
    /// The limiter's state, as an earlier leader recorded it.
    pub full_at: Option<Timestamp>,
}

impl ReissueLimit {
    pub fn of(group: Option<&ProxyGroup>, group_hosts: &[&TailnetHost]) -> Self {
        let replicas = group.and_then(|group| group.spec.replicas.try_into().ok()).unwrap_or(0);
        let recorded = group_hosts.iter().filter_map(|host| Some(host.spec.key.as_ref()?.limiter_full_at.as_ref()?.0));
        Self {
            burst: group_hosts.iter().filter(|host| host.is_claimed()).count().max(replicas),
            full_at: recorded.max(),
        }
    }
}

/// The condition for a host that waits for the limiter, and the time of its next key, rounded up.
pub fn rate_limited(host: &TailnetHost, cause: Cause, wait: Duration, now: Timestamp) -> (Condition, Timestamp) {
    let next_key = now.checked_add(wait + Duration::from_secs(1)).unwrap_or(now);
    let detail = host.report().and_then(|report| report.message.as_ref()).map(|message| format!(" ({message})"));
    let message = format!(
        "the host needs a new key, because {}{}; the group may issue the next key at {}",
        cause.explain(),
        detail.unwrap_or_default(),
        conditions::format_time(next_key)
    );
    (Condition::no(Reason::KeyRateLimited, message), next_key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::devices::tests::identity;

    fn host(number: u8) -> TailnetHost {
        let mut spec = TailnetHostSpec { domain: Some("tail.test".into()), ..TailnetHostSpec::default() };
        use_identity(&mut spec, &identity(number), &identity(number).usable_machine_key().unwrap());
        TailnetHost::new("db", spec)
    }

    fn with_rekey(value: &str) -> TailnetHost {
        let mut host = host(1);
        host.annotations_mut().insert(names::REKEY.into(), value.into());
        host
    }

    #[test]
    fn going_back_to_a_replaced_device_ends_its_retention() {
        let mut spec = host(1).spec;
        for (old, new) in [(1, 2), (2, 1)] {
            retain_device(&mut spec, &old.to_string(), Timestamp::UNIX_EPOCH);
            use_identity(&mut spec, &identity(new), &identity(new).usable_machine_key().unwrap());
            assert_eq!(spec.device_id, Some(new.to_string()));
            let retained: Vec<_> = spec.replaced_devices.iter().map(|device| Some(&device.machine_key)).collect();
            assert_eq!(retained, [identity(old).usable_machine_key().as_ref()]);
        }
        assert_eq!(spec.key.unwrap().generation, 3);
    }

    #[test]
    fn a_new_key_forgets_only_what_its_cause_allows() {
        for (decided_on, live, cause, kept) in [
            (&host(1), &host(1), Cause::LoginLost, [true, true, false]),
            (&host(1), &host(1), Cause::DeviceGone, [false, true, false]),
            (&with_rekey("true"), &with_rekey("true"), Cause::Requested, [false, false, false]),
            (&host(1), &with_rekey("true"), Cause::LoginLost, [true, true, true]),
        ] {
            let mut host = live.clone();
            record_key(&mut host, decided_on, &KeyRecord::default(), cause);
            let request = host.annotations().get(names::REKEY);
            assert_eq!(
                [host.spec.device_id.is_some(), host.spec.domain.is_some(), request.is_some()],
                kept,
                "{cause:?}"
            );
        }
    }

    #[test]
    fn a_removed_host_leaves_an_identity_that_nobody_has_used() {
        let in_use = [identity(3).usable_machine_key().unwrap()].into();
        let deleted = [identity(1), identity(2), identity(3), Identity::default()];
        assert_eq!(deleted.map(|stored| deletes_secret(&host(1), &stored, &in_use)), [true, false, true, true]);
    }

    #[test]
    fn the_burst_counts_claimed_hosts_or_replicas() {
        let (claimed, mut unclaimed) = (host(1), host(2));
        unclaimed.spec.unclaimed_since = Some(Time(Timestamp::UNIX_EPOCH));
        unclaimed.spec.key.as_mut().unwrap().limiter_full_at = Some(Time(Timestamp::MAX));
        let mut group = ProxyGroup::new("default", <_>::default());
        for (replicas, burst) in [(0, 1), (3, 3)] {
            group.spec.replicas = replicas;
            let limit = ReissueLimit::of(Some(&group), &[&claimed, &unclaimed]);
            assert_eq!(limit, ReissueLimit { burst, full_at: Some(Timestamp::MAX) });
        }
    }
}
