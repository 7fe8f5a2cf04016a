//! Rate limits for each group's auth keys.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::{Clock, DefaultClock};
use governor::middleware::NoOpMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use jiff::Timestamp;

const REISSUE_PERIOD: Duration = Duration::from_secs(30);
/// First keys have a higher limit, so that a hundred new hosts do not wait fifty minutes.
const FIRST_KEYS: Quota = Quota::per_second(NonZeroU32::new(5).unwrap()).allow_burst(NonZeroU32::new(100).unwrap());

type Governor<C> = RateLimiter<NotKeyed, InMemoryState, C, NoOpMiddleware<<C as Clock>::Instant>>;

pub struct Limiter<C: Clock = DefaultClock> {
    clock: C,
    first_keys: HashMap<String, Governor<C>>,
    /// When each group has its whole burst again. This is all the state for new keys, since it must survive a restart
    /// and a change of the burst, and governor's cannot.
    full_at: HashMap<String, Timestamp>,
}

impl<C: Clock + Default> Default for Limiter<C> {
    fn default() -> Self {
        Self { clock: C::default(), first_keys: HashMap::new(), full_at: HashMap::new() }
    }
}

impl<C: Clock + Clone> Limiter<C> {
    /// Takes a permit. The error is the time to wait for one.
    pub fn first_key(&mut self, group: &str) -> Result<(), Duration> {
        let fresh = || RateLimiter::direct_with_clock(FIRST_KEYS, self.clock.clone());
        let permit = self.first_keys.entry(group.to_owned()).or_insert_with(fresh).check();
        permit.map_err(|refusal| refusal.wait_time_from(self.clock.now()))
    }

    /// Takes a permit, and returns when the limiter will be full again. The error is the time to wait for a permit.
    ///
    /// `recorded` is the latest time that an earlier call returned, so that a restart grants no new burst.
    pub fn reissue(
        &mut self,
        group: &str,
        burst: usize,
        recorded: Option<Timestamp>,
        now: Timestamp,
    ) -> Result<Timestamp, Duration> {
        let capacity = REISSUE_PERIOD * u32::try_from(burst.max(1)).unwrap_or(1);
        let full_at = self.full_at.entry(group.to_owned()).or_insert(recorded.unwrap_or(now));
        // A time far ahead, as after a jump of the clock, counts only as an empty limiter.
        let spent = Duration::try_from(full_at.duration_since(now)).unwrap_or_default().min(capacity);
        let wait = (spent + REISSUE_PERIOD).saturating_sub(capacity);
        *full_at = now.checked_add(if wait.is_zero() { spent + REISSUE_PERIOD } else { spent }).unwrap_or(now);
        if wait.is_zero() { Ok(*full_at) } else { Err(wait) }
    }

    pub fn retain(&mut self, exists: impl Fn(&str) -> bool) {
        self.first_keys.retain(|group, _| exists(group));
        self.full_at.retain(|group, _| exists(group));
    }
}

#[cfg(test)]
mod tests {
    use governor::clock::FakeRelativeClock;

    use super::*;

    /// The seconds at which a host that asks every second gets a key.
    fn grants(seconds: i64, burst_at: impl Fn(i64) -> usize, restarts_at: impl Fn(i64) -> bool) -> Vec<i64> {
        let mut limiter = Limiter::<FakeRelativeClock>::default();
        let (mut recorded, mut grants) = (None, Vec::new());
        for second in 0..seconds {
            if restarts_at(second) {
                limiter = Limiter::default();
            }
            if let Ok(full_at) =
                limiter.reissue("group", burst_at(second), recorded, Timestamp::from_second(second).unwrap())
            {
                recorded = Some(full_at);
                grants.push(second);
            }
            limiter.clock.advance(Duration::from_secs(1));
        }
        grants
    }

    #[test]
    fn a_burst_and_then_one_every_thirty_seconds() {
        assert_eq!(grants(100, |_| 3, |_| false), [0, 1, 2, 30, 60, 90]);
    }

    #[test]
    fn restarts_never_add_keys_or_stop_them() {
        for period in [1, 7, 29, 45] {
            let grants = grants(600, |_| 3, |second| second % period == 0);
            assert!(grants.iter().zip(0..).all(|(second, earlier)| earlier < 3 + second / 30), "{period}: {grants:?}");
            assert!(grants.len() >= 12, "{period}: {grants:?}");
        }
    }

    #[test]
    fn growth_adds_only_the_difference() {
        assert_eq!(grants(25, |second| if second < 10 { 2 } else { 4 }, |_| false), [0, 1, 10, 11]);
    }

    #[test]
    fn groups_are_apart_and_a_deleted_one_is_forgotten() {
        let mut limiter = Limiter::<FakeRelativeClock>::default();
        let ask = |limiter: &mut Limiter<_>, group| limiter.reissue(group, 1, None, Timestamp::UNIX_EPOCH).is_ok();
        assert!(ask(&mut limiter, "a") && !ask(&mut limiter, "a") && ask(&mut limiter, "b"));
        assert_eq!((0..200).filter(|_| limiter.first_key("a").is_ok()).count(), 100);
        limiter.retain(|group| group == "b");
        assert!(ask(&mut limiter, "a") && !ask(&mut limiter, "b"));
    }
}
