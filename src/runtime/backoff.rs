//! Exponential back-off with jitter.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// For calls to the API server, which mostly fail only for a moment.
    pub const fn quick() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(5))
    }

    /// Between half and all of a delay that doubles each time.
    pub fn delay(&mut self) -> Duration {
        let ceiling = self.next;
        self.next = (ceiling * 2).min(self.longest);
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delay()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
