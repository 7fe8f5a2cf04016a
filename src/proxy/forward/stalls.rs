//! Which of one connection's bodies have data that their receiver does not take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Default)]
pub struct Stalls {
    /// When each body was last read, unless it is waiting for its sender.
    since: Mutex<BTreeMap<u64, Instant>>,
    next: AtomicU64,
}

/// One body's entry.
pub struct Stall(Arc<Stalls>, u64);

impl Stalls {
    pub fn start(self: &Arc<Self>) -> Stall {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        self.since.lock().insert(number, Instant::now());
        Stall(Arc::clone(self), number)
    }

    pub fn longest(&self) -> Duration {
        self.since.lock().values().min().map(Instant::elapsed).unwrap_or_default()
    }
}

impl Stall {
    /// Takes the result of each read of the body.
    pub fn observe<T>(&self, read: Poll<Option<T>>) -> Poll<Option<T>> {
        let mut since = self.0.since.lock();
        match read {
            Poll::Ready(Some(_)) => since.insert(self.1, Instant::now()),
            Poll::Ready(None) | Poll::Pending => since.remove(&self.1),
        };
        read
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.since.lock().remove(&self.1);
    }
}
