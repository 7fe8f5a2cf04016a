//! One replica's view of its group's Leases: which are held, which have expired, and which it has promised not to
//! evict.
//!
//! A replica's hosts become free only when its Lease is cleared. The replica clears the Lease itself, or another
//! replica evicts it: that one clears the expired Lease with a compare-and-swap. A replica that cannot renew its Lease
//! asks all other replicas for a promise not to evict it. All times come from this replica's monotonic clock, so clocks
//! need not agree.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;

use crate::crd::{FORMAT, names};

const ADDRESS: &str = "tailport.dev/address";
const DRAINING: &str = "tailport.dev/draining";
const NO_CONTROL_SERVER: &str = "tailport.dev/control-server-unreachable";
/// `<format> <holder>`: the newest format of routes that the last holder reads. The holder is named, because an older
/// proxy that takes the Lease leaves the annotation as it is.
const READS: &str = "tailport.dev/reads-format";

/// The groups with a replica that does not read this release's routes. A released Lease still speaks for its replica,
/// which may only be restarting.
pub fn outdated_groups(leases: &[Arc<Lease>]) -> BTreeSet<String> {
    let used = leases.iter().filter(|lease| lease.spec.as_ref().is_some_and(|spec| spec.renew_time.is_some()));
    let outdated =
        used.map(|lease| (Member::read(lease), lease.annotations().get(READS))).filter(|(member, report)| {
            let (format, holder) = report.and_then(|report| report.split_once(' ')).unwrap_or_default();
            format.parse().unwrap_or(1) < FORMAT || member.holder.as_ref().is_some_and(|current| current != holder)
        });
    outdated.map(|(member, _)| member.group).collect()
}

/// The contents of one replica's Lease.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub group: String,
    pub replica: String,
    pub holder: Option<String>,
    /// The address at which the other replicas can reach it.
    pub address: String,
    pub draining: bool,
    pub cannot_reach_control: bool,
    pub duration: Duration,
}

impl Member {
    pub fn read(lease: &Lease) -> Self {
        let spec = lease.spec.clone().unwrap_or_default();
        Self {
            // A proxy can change its Lease's labels, but not its name.
            group: names::group_of_replica(&lease.name_any()).unwrap_or_default().to_owned(),
            replica: lease.name_any(),
            holder: spec.holder_identity.filter(|holder| !holder.is_empty()),
            address: lease.annotations().get(ADDRESS).cloned().unwrap_or_default(),
            draining: lease.annotations().contains_key(DRAINING),
            cannot_reach_control: lease.annotations().contains_key(NO_CONTROL_SERVER),
            duration: Duration::from_secs(
                spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok()).unwrap_or(0),
            ),
        }
    }

    pub fn written_to(&self, mut lease: Lease, now: Timestamp) -> Lease {
        lease.annotations_mut().insert(ADDRESS.to_owned(), self.address.clone());
        lease
            .annotations_mut()
            .extend(self.holder.as_ref().map(|holder| (READS.to_owned(), format!("{FORMAT} {holder}"))));
        for (flag, is_set) in [(DRAINING, self.draining), (NO_CONTROL_SERVER, self.cannot_reach_control)] {
            if is_set {
                lease.annotations_mut().insert(flag.to_owned(), "true".to_owned());
            } else {
                lease.annotations_mut().remove(flag);
            }
        }
        let spec = LeaseSpec {
            holder_identity: self.holder.clone(),
            lease_duration_seconds: i32::try_from(self.duration.as_secs()).ok().filter(|seconds| *seconds > 0),
            renew_time: Some(MicroTime(now)),
            ..LeaseSpec::default()
        };
        Lease { spec: Some(spec), ..lease }
    }
}

struct SeenLease {
    lease: Lease,
    member: Member,
    /// When this replica last saw a renewal of the Lease, or gave its holder a promise.
    extended_at: Instant,
    /// An eviction was sent, and may have taken effect even if no reply came.
    evicting: bool,
}

#[derive(Default)]
pub struct LeaseTable {
    leases: BTreeMap<String, SeenLease>,
    /// None while out of contact with the API server.
    observed_at: Option<Instant>,
}

impl LeaseTable {
    /// Records a new list of the group's Leases.
    pub fn observe(&mut self, leases: Vec<Lease>, now: Instant) {
        let mut before = std::mem::take(&mut self.leases);
        for lease in leases {
            let unchanged =
                before.remove(&lease.name_any()).filter(|old| old.lease.resource_version() == lease.resource_version());
            let mut watched = unchanged.unwrap_or_else(|| SeenLease {
                member: Member::read(&lease),
                lease,
                extended_at: now,
                evicting: false,
            });
            // No replica could renew during an outage, so the expiry time starts again.
            if self.observed_at.is_none() {
                watched.extended_at = now;
            }
            self.leases.insert(watched.member.replica.clone(), watched);
        }
        self.observed_at = Some(now);
    }

    /// Records a list while this replica waits to join. The other replicas may be running on promises that this replica
    /// does not see, so their Leases do not begin to expire yet.
    pub fn observe_while_waiting(&mut self, leases: Vec<Lease>, now: Instant) {
        self.observe(leases, now);
        self.lose_contact();
    }

    pub fn lose_contact(&mut self) {
        self.observed_at = None;
    }

    pub fn seen_within(&self, period: Duration, now: Instant) -> bool {
        self.observed_at.is_some_and(|time| now.saturating_duration_since(time) < period)
    }

    pub fn members(&self) -> Vec<Member> {
        self.leases.values().map(|watched| watched.member.clone()).collect()
    }

    /// When the next Lease expires, unless it is renewed. `me` is this replica's holder id.
    pub fn next_expiry(&self, me: &str) -> Option<Instant> {
        self.leases
            .values()
            .filter(|watched| self.observed_at.is_some() && !watched.evicting)
            .filter_map(|watched| watched.expires_at(me))
            .min()
    }

    /// The Leases to clear now. Their holders get no more promises.
    pub fn begin_evictions(&mut self, me: &str, now: Instant) -> Vec<Lease> {
        let expired = self
            .leases
            .values_mut()
            .filter(|watched| self.observed_at.is_some() && watched.expires_at(me).is_some_and(|time| time <= now));
        let begin = |watched: &mut SeenLease| {
            watched.evicting = true;
            watched.lease.clone()
        };
        expired.map(begin).collect()
    }

    /// Whether a replica that was added to the group must wait before it joins. `leases` is a new list.
    ///
    /// Other replicas that cannot renew may be relying on each other's promises. They do not know about the new Lease
    /// until one of them renews.
    pub fn is_unknown_to_others(&self, replica: &str, leases: &[Lease]) -> bool {
        let renewed_at = |lease: &Lease| lease.spec.as_ref()?.renew_time.clone();
        let has_renewed = |lease: &Lease| {
            self.leases.get(&lease.name_any()).is_some_and(|watched| renewed_at(&watched.lease) != renewed_at(lease))
        };
        let is_new = leases.iter().any(|lease| lease.name_any() == replica && renewed_at(lease).is_none());
        let holders = leases.iter().filter(|lease| Member::read(lease).holder.is_some()).count();
        is_new && holders >= 2 && !leases.iter().any(has_renewed)
    }

    /// Whether promises can replace renewals. They cannot if a Lease is empty or the group has only one: a new pod may
    /// take that Lease, and it has promised nothing.
    pub fn can_rely_on_promises(&self) -> bool {
        self.leases.len() >= 2 && self.leases.values().all(|watched| watched.member.holder.is_some())
    }

    /// Promises not to evict a holder for one more Lease duration. Returns false if it cannot, as when the eviction has
    /// begun.
    pub fn promise(&mut self, holder: &str, now: Instant) -> bool {
        if !self.can_rely_on_promises() {
            return false;
        }
        let found = self
            .leases
            .values_mut()
            .find(|watched| watched.member.holder.as_deref() == Some(holder) && !watched.evicting);
        found.map(|watched| watched.extended_at = now).is_some()
    }
}

impl SeenLease {
    fn expires_at(&self, me: &str) -> Option<Instant> {
        self.member
            .holder
            .as_ref()
            .filter(|holder| *holder != me)
            .and(self.extended_at.checked_add(self.member.duration))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease_of(replica: &str, holder: Option<&str>, version: u32) -> Lease {
        let mut lease = Lease::default();
        lease.metadata.name = Some(replica.into());
        lease.metadata.resource_version = Some(version.to_string());
        let member = Member { holder: holder.map(Into::into), duration: Duration::from_secs(8), ..Member::default() };
        member.written_to(lease, Timestamp::from_second(version.into()).unwrap())
    }

    /// A group of two, whose other Lease is held by `a`.
    fn lease(holder: &str, version: u32) -> Vec<Lease> {
        vec![lease_of("r-0", Some("a"), version), lease_of("r-1", Some(holder), version)]
    }

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs(seconds)
    }

    #[test]
    fn a_lease_expires_one_duration_after_its_last_seen_renewal() {
        let (at, mut lease_table) = (clock(), LeaseTable::default());
        for (second, version) in [(0, 1), (2, 2), (4, 2), (9, 2)] {
            lease_table.observe(lease("b", version), at(second));
            assert!(lease_table.begin_evictions("a", at(second)).is_empty());
        }
        assert_eq!(lease_table.next_expiry("a"), Some(at(10)));
        let evicted: Vec<_> = lease_table.begin_evictions("a", at(10)).iter().map(ResourceExt::name_any).collect();
        assert_eq!(evicted, ["r-1"], "nobody evicts itself");
    }

    #[test]
    fn the_clock_starts_again_after_an_outage() {
        let (at, mut lease_table) = (clock(), LeaseTable::default());
        lease_table.observe(lease("b", 1), at(0));
        lease_table.lose_contact();
        assert!(lease_table.begin_evictions("a", at(100)).is_empty());
        lease_table.observe(lease("b", 1), at(120));
        assert_eq!(lease_table.next_expiry("a"), Some(at(128)));
    }

    #[test]
    fn the_time_before_a_replica_joins_does_not_count() {
        let (at, mut lease_table) = (clock(), LeaseTable::default());
        lease_table.observe_while_waiting(lease("b", 1), at(0));
        lease_table.observe(lease("b", 1), at(60));
        assert_eq!(lease_table.next_expiry("c"), Some(at(68)));
    }

    #[test]
    fn a_promise_and_an_eviction_exclude_each_other() {
        let (at, mut lease_table) = (clock(), LeaseTable::default());
        lease_table.observe(lease("b", 1), at(0));
        assert!(lease_table.promise("b", at(7)) && !lease_table.promise("stranger", at(7)));
        assert!(lease_table.begin_evictions("a", at(14)).is_empty());
        assert_eq!(lease_table.begin_evictions("a", at(15)).len(), 1);
        assert!(!lease_table.promise("b", at(15)));
        lease_table.observe(lease("b", 2), at(16));
        assert!(lease_table.promise("b", at(16)), "a renewal shows that the eviction lost");
    }

    #[test]
    fn promises_count_only_in_a_full_group_of_several() {
        let (held, empty) = (|name| lease_of(name, Some(name), 1), lease_of("c", None, 1));
        for (leases, expected) in
            [(vec![held("a")], false), (vec![held("a"), held("b")], true), (vec![held("a"), held("b"), empty], false)]
        {
            let mut lease_table = LeaseTable::default();
            lease_table.observe(leases, Instant::now());
            assert_eq!([lease_table.can_rely_on_promises(), lease_table.promise("a", Instant::now())], [expected; 2]);
        }
    }

    #[test]
    fn an_added_replica_waits_until_another_replica_renews() {
        let with_new = |version| [lease("b", version), vec![Lease { spec: None, ..lease_of("r-2", None, 1) }]].concat();
        let mut lease_table = LeaseTable::default();
        assert!(lease_table.is_unknown_to_others("r-2", &with_new(1)));
        lease_table.observe(with_new(1), Instant::now());
        assert!(lease_table.is_unknown_to_others("r-2", &with_new(1)));
        assert!(!lease_table.is_unknown_to_others("r-2", &with_new(2)));
        assert!(!lease_table.is_unknown_to_others("r-2", &with_new(1)[1..]), "one replica alone stops by itself");
        assert!(!lease_table.is_unknown_to_others("r-1", &with_new(1)));
    }
}
