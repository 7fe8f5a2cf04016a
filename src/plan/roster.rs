//! One replica's view of its group's Leases: who is in, who has lapsed, and whom it has promised to spare.
//!
//! A replica's hosts become free only when its Lease is cleared, by itself or by a sibling's compare-and-swap.
//! Times are this replica's own monotonic ones, so clocks need not agree.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;

use crate::crd::names;

const ADDRESS: &str = "tailport.dev/address";
const DRAINING: &str = "tailport.dev/draining";

/// What a replica's Lease says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seat {
    pub group: String,
    pub replica: String,
    pub holder: Option<String>,
    /// Where its siblings can reach it.
    pub address: String,
    pub draining: bool,
    pub duration: Duration,
}

impl Seat {
    pub fn read(lease: &Lease) -> Self {
        let spec = lease.spec.clone().unwrap_or_default();
        Self {
            group: lease.labels().get(names::GROUP_LABEL).cloned().unwrap_or_default(),
            replica: lease.name_any(),
            holder: spec.holder_identity.filter(|holder| !holder.is_empty()),
            address: lease.annotations().get(ADDRESS).cloned().unwrap_or_default(),
            draining: lease.annotations().contains_key(DRAINING),
            duration: Duration::from_secs(
                spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok()).unwrap_or(0),
            ),
        }
    }

    pub fn written_to(&self, mut lease: Lease, now: Timestamp) -> Lease {
        lease.annotations_mut().insert(ADDRESS.to_owned(), self.address.clone());
        if self.draining {
            lease.annotations_mut().insert(DRAINING.to_owned(), "true".to_owned());
        } else {
            lease.annotations_mut().remove(DRAINING);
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

struct Watched {
    lease: Lease,
    seat: Seat,
    /// The last renewal that was seen, or promise that was given.
    spared_at: Instant,
    /// An eviction was sent, and may have taken effect even if no reply came.
    evicting: bool,
}

#[derive(Default)]
pub struct Roster {
    leases: BTreeMap<String, Watched>,
    /// None while out of contact with the API server.
    observed_at: Option<Instant>,
}

impl Roster {
    /// Takes in a fresh list of the group's Leases.
    pub fn observe(&mut self, leases: Vec<Lease>, now: Instant) {
        let mut before = std::mem::take(&mut self.leases);
        for lease in leases {
            let unchanged =
                before.remove(&lease.name_any()).filter(|old| old.lease.resource_version() == lease.resource_version());
            let mut watched = unchanged.unwrap_or_else(|| Watched {
                seat: Seat::read(&lease),
                lease,
                spared_at: now,
                evicting: false,
            });
            // After an outage nobody has had the chance to renew, so the clock starts again.
            if self.observed_at.is_none() {
                watched.spared_at = now;
            }
            self.leases.insert(watched.seat.replica.clone(), watched);
        }
        self.observed_at = Some(now);
    }

    pub fn lose_contact(&mut self) {
        self.observed_at = None;
    }

    pub fn seen_within(&self, period: Duration, now: Instant) -> bool {
        self.observed_at.is_some_and(|time| now.saturating_duration_since(time) < period)
    }

    pub fn seats(&self) -> Vec<Seat> {
        self.leases.values().map(|watched| watched.seat.clone()).collect()
    }

    /// When the next Lease lapses, unless it is renewed. `me` is this replica's holder id.
    pub fn next_lapse(&self, me: &str) -> Option<Instant> {
        self.leases
            .values()
            .filter(|watched| self.observed_at.is_some() && !watched.evicting)
            .filter_map(|watched| watched.lapses_at(me))
            .min()
    }

    /// The Leases to clear now. Their holders get no more promises.
    pub fn begin_evictions(&mut self, me: &str, now: Instant) -> Vec<Lease> {
        let lapsed = self
            .leases
            .values_mut()
            .filter(|watched| self.observed_at.is_some() && watched.lapses_at(me).is_some_and(|time| time <= now));
        let begin = |watched: &mut Watched| {
            watched.evicting = true;
            watched.lease.clone()
        };
        lapsed.map(begin).collect()
    }

    /// Promises not to evict a holder for one more Lease duration, unless it is too late for that.
    pub fn promise(&mut self, holder: &str, now: Instant) -> bool {
        let seated = self
            .leases
            .values_mut()
            .find(|watched| watched.seat.holder.as_deref() == Some(holder) && !watched.evicting);
        seated.map(|watched| watched.spared_at = now).is_some()
    }
}

impl Watched {
    fn lapses_at(&self, me: &str) -> Option<Instant> {
        self.seat.holder.as_ref().filter(|holder| *holder != me).and(self.spared_at.checked_add(self.seat.duration))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(holder: &str, version: u32) -> Vec<Lease> {
        let mut lease = Lease::default();
        lease.metadata.name = Some("r-1".into());
        lease.metadata.resource_version = Some(version.to_string());
        let seat = Seat { holder: Some(holder.into()), duration: Duration::from_secs(8), ..Seat::default() };
        vec![seat.written_to(lease, Timestamp::UNIX_EPOCH)]
    }

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs(seconds)
    }

    #[test]
    fn a_lease_lapses_a_duration_after_its_last_seen_renewal() {
        let (at, mut roster) = (clock(), Roster::default());
        for (second, version) in [(0, 1), (2, 2), (4, 2), (9, 2)] {
            roster.observe(lease("b", version), at(second));
            assert!(roster.begin_evictions("a", at(second)).is_empty());
        }
        assert_eq!(roster.next_lapse("a"), Some(at(10)));
        assert!(roster.begin_evictions("b", at(10)).is_empty(), "nobody evicts itself");
        assert_eq!(roster.begin_evictions("a", at(10)).len(), 1);
    }

    #[test]
    fn the_clock_starts_again_after_an_outage() {
        let (at, mut roster) = (clock(), Roster::default());
        roster.observe(lease("b", 1), at(0));
        roster.lose_contact();
        assert!(roster.begin_evictions("a", at(100)).is_empty());
        roster.observe(lease("b", 1), at(120));
        assert_eq!(roster.next_lapse("a"), Some(at(128)));
    }

    #[test]
    fn a_promise_and_an_eviction_exclude_each_other() {
        let (at, mut roster) = (clock(), Roster::default());
        roster.observe(lease("b", 1), at(0));
        assert!(roster.promise("b", at(7)) && !roster.promise("stranger", at(7)));
        assert!(roster.begin_evictions("a", at(14)).is_empty());
        assert_eq!(roster.begin_evictions("a", at(15)).len(), 1);
        assert!(!roster.promise("b", at(15)));
        roster.observe(lease("b", 2), at(16));
        assert!(roster.promise("b", at(16)), "a renewal shows that the eviction lost");
    }
}
