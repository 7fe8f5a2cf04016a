//! How long this replica may run its hosts. `failover` extends the time, and the hosts and the engine stop when it
//! ends.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// A Lease lasts this many ticks. It is renewed at each tick, and the hosts stop one tick before it expires.
const TICKS: u32 = 5;

/// Clones share the same deadline.
#[derive(Clone)]
pub struct LeaseTimer {
    tick: Duration,
    valid_until: watch::Sender<Instant>,
}

impl LeaseTimer {
    pub fn new(lease_duration: Duration) -> Self {
        Self { tick: lease_duration / TICKS, valid_until: watch::Sender::new(Instant::now()) }
    }

    pub fn tick(&self) -> Duration {
        self.tick
    }

    pub fn lease_duration(&self) -> Duration {
        self.tick * TICKS
    }

    /// No other replica will clear this replica's Lease for a whole Lease duration after `confirmed`.
    pub fn extend(&self, confirmed: Instant) {
        self.valid_until.send_modify(|until| *until = (*until).max(confirmed + self.tick * (TICKS - 1)));
    }

    pub fn expire(&self) {
        self.valid_until.send_replace(Instant::now());
    }

    pub fn remaining(&self) -> Duration {
        self.valid_until.borrow().saturating_duration_since(Instant::now())
    }

    pub fn is_valid(&self) -> bool {
        !self.remaining().is_zero()
    }

    pub async fn valid(&self) {
        let _ = self.valid_until.subscribe().wait_for(|until| Instant::now() < *until).await;
    }

    pub async fn expired(&self) {
        while self.is_valid() {
            let until = *self.valid_until.borrow();
            sleep_until(until).await;
        }
    }

    pub fn renewals(&self) -> watch::Receiver<Instant> {
        self.valid_until.subscribe()
    }

    /// How long the engine may run without a heartbeat: longer than an orderly stop, and shorter than the Lease.
    pub fn engine_timeout(&self) -> Duration {
        self.remaining() + self.tick / 2
    }
}
