//! Runs a controller: one pass over the whole state after each burst of changes, and also periodically.

use std::fmt::Display;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{BoxStream, SelectAll};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::WatchStream;

use super::{Backoff, metrics};

/// A burst ends after this long without a change.
const QUIET: Duration = Duration::from_millis(25);
const MAX_BURST: Duration = Duration::from_secs(1);

/// Something whose changes can wake a controller.
pub trait Changes {
    fn changes(&self) -> BoxStream<'static, ()>;
}

impl<T: Clone + Send + Sync + 'static> Changes for watch::Sender<T> {
    fn changes(&self) -> BoxStream<'static, ()> {
        WatchStream::from_changes(self.subscribe()).map(drop).boxed()
    }
}

/// The changes that wake one controller.
pub struct Wake(SelectAll<BoxStream<'static, ()>>);

impl Default for Wake {
    fn default() -> Self {
        // Without a source it must wait for ever, and an empty `SelectAll` would end at once.
        Self([futures::stream::pending().boxed()].into_iter().collect())
    }
}

impl Wake {
    pub fn on(sources: &[&dyn Changes]) -> Self {
        let mut wake = Self::default();
        for source in sources {
            wake.add(*source);
        }
        wake
    }

    pub fn add(&mut self, source: &dyn Changes) {
        self.0.push(source.changes());
    }

    pub async fn change(&mut self) {
        self.0.next().await;
    }

    pub async fn burst(&mut self) {
        self.change().await;
        let end = Instant::now() + MAX_BURST;
        while Instant::now() + QUIET < end && timeout(QUIET, self.change()).await.is_ok() {}
    }
}

/// Runs `pass` for ever. A pass may return the time after which it wants to run again.
pub async fn reconcile<E: Display>(
    name: &'static str,
    mut wake: Wake,
    period: Duration,
    mut pass: impl AsyncFnMut() -> Result<Option<Duration>, E>,
) {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
    let mut failing = false;
    loop {
        let (start, outcome) = (Instant::now(), pass().await);
        metrics::count_pass(name, outcome.is_ok(), start.elapsed());
        let pause = match outcome {
            Ok(again) => {
                backoff.reset();
                failing = false;
                again.unwrap_or(period)
            }
            Err(error) => {
                // A single failure is usually a harmless write conflict, so it is not logged.
                if std::mem::replace(&mut failing, true) {
                    tracing::warn!(%error, "the {name} controller will try again");
                }
                backoff.delay()
            }
        };
        tokio::select! {
            () = wake.burst() => {}
            () = sleep(pause.min(period)) => {}
        }
    }
}
