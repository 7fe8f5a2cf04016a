//! Exponential back-off with jitter, for retries without a limit.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
    longest: Duration,
}

impl Backoff {
    /// Each delay is between half and all of a limit, which starts at `first` and doubles up to `longest`.
    pub fn new(first: Duration, longest: Duration) -> Self {
        // The jitter can double a delay, so both limits are halved.
        let builder = ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(longest / 2);
        let builder = builder.with_jitter().without_max_times();
        Self { builder, delays: builder.build(), longest }
    }

    /// For calls to the API server, which mostly fail only for a moment.
    pub fn quick() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(5))
    }

    pub fn delay(&mut self) -> Duration {
        self.delays.next().unwrap_or(self.longest)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delay()).await;
    }

    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_longest_and_start_again() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(8));
        for _ in 0..2 {
            for limit in [2, 4, 8, 8, 8, 8].map(Duration::from_secs) {
                assert!((limit / 2..=limit).contains(&backoff.delay()));
            }
            backoff.reset();
        }
    }
}
