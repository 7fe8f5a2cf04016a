//! What each client has used of a host's rate limits.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;

use governor::clock::DefaultClock;
use governor::state::keyed::HashMapStateStore;
use governor::{Quota, RateLimiter};
use parking_lot::Mutex;

use crate::model::filter::{Filter, RateLimit};
use crate::model::{Route, SourceRef};

/// Clients whose use has run out are forgotten after this many requests.
const SWEEP_EVERY: u32 = 1000;

/// By source and limit, so that an edit of something else resets no count.
#[derive(Default)]
pub struct Rates(Mutex<BTreeMap<(SourceRef, RateLimit), Arc<Limiter>>>);

struct Limiter {
    rates: Vec<RateLimiter<IpAddr, HashMapStateStore<IpAddr>, DefaultClock>>,
    running: Mutex<HashMap<IpAddr, u32>>,
}

/// A request counts as running until this is dropped.
pub struct Running(Arc<Limiter>, IpAddr);

impl Rates {
    /// None if the client is over the limit.
    pub fn admit(&self, source: &SourceRef, limit: &RateLimit, client: IpAddr) -> Option<Running> {
        let limiter =
            Arc::clone(self.0.lock().entry((source.clone(), limit.clone())).or_insert_with(|| Limiter::new(limit)));
        let count = *limiter.running.lock().entry(client).and_modify(|count| *count += 1).or_insert(1);
        let running = Running(Arc::clone(&limiter), client);
        if fastrand::u32(..SWEEP_EVERY) == 0 {
            limiter.rates.iter().for_each(RateLimiter::retain_recent);
        }
        let has_room = limit.at_once.is_none_or(|most| count <= most.get());
        (has_room && limiter.rates.iter().all(|rate| rate.check_key(&client).is_ok())).then_some(running)
    }

    pub fn retain(&self, routes: &[Route]) {
        let of_route = |route: &Route| {
            let filters = route.spec.rules().flat_map(|rule| &rule.filters);
            let limits =
                filters.filter_map(|filter| if let Filter::RateLimit(limit) = filter { Some(limit) } else { None });
            limits.map(|limit| (route.source.clone(), limit.clone())).collect::<Vec<_>>()
        };
        let used: BTreeSet<_> = routes.iter().flat_map(of_route).collect();
        self.0.lock().retain(|key, _| used.contains(key));
    }
}

impl Limiter {
    /// As in nginx, the burst comes on top of the first request.
    fn new(limit: &RateLimit) -> Arc<Self> {
        let quotas = [limit.per_second.map(Quota::per_second), limit.per_minute.map(Quota::per_minute)];
        let limiter = |quota: Quota| {
            let burst = NonZeroU32::MIN.saturating_add(quota.burst_size().get().saturating_mul(limit.burst));
            RateLimiter::hashmap(quota.allow_burst(burst))
        };
        Arc::new(Self { rates: quotas.into_iter().flatten().map(limiter).collect(), running: Mutex::default() })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut all = self.0.running.lock();
        if let Some(count) = all.remove(&self.1).filter(|count| *count > 1) {
            all.insert(self.1, count - 1);
        }
    }
}
