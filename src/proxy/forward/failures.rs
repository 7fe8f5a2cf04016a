//! Why a backend's clients fail, for the host's status.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::crd::DialFailure;

/// How many requests in a row must fail. One can fail whenever a pod stops.
const REQUESTS: usize = 3;
/// Only a client's request can show that requests work again, and none may come.
const REPORT_TIME: Duration = Duration::from_mins(5);

pub struct Failures {
    /// The first error since the last dial that worked. Later errors could differ only in the address.
    dial: Mutex<Option<(io::ErrorKind, String)>>,
    requests: Mutex<Option<FailedRequests>>,
    failed: Arc<Notify>,
}

struct FailedRequests {
    count: usize,
    first_error: String,
    last_at: Instant,
}

impl Failures {
    pub fn new(failed: Arc<Notify>) -> Self {
        Self { dial: Mutex::default(), requests: Mutex::default(), failed }
    }

    /// A failure of the same kind keeps its first text, since each new text is a write to the host's status.
    pub fn of_dial(&self, error: Option<&io::Error>) {
        let mut failure = self.dial.lock();
        if failure.as_ref().map(|(kind, _)| *kind) != error.map(io::Error::kind) {
            *failure = error.map(|error| (error.kind(), error.to_string()));
            self.failed.notify_one();
        }
    }

    /// For a request that has reached the backend.
    pub fn of_request(&self, error: Option<&io::Error>) {
        let mut failed = self.requests.lock();
        let before = failed.take();
        let Some(error) = error else { return };
        let (count, first_error) = before.map_or_else(|| (1, error.to_string()), |it| (it.count + 1, it.first_error));
        *failed = Some(FailedRequests { count, first_error, last_at: Instant::now() });
        self.failed.notify_one();
    }

    pub fn has_failed_dial(&self) -> bool {
        self.dial.lock().is_some()
    }

    pub fn cause(&self) -> Option<String> {
        self.dial.lock().as_ref().map(|(_, text)| text.clone()).or_else(|| {
            let failed = self.requests.lock();
            let failed = failed.as_ref().filter(|it| it.count >= REQUESTS && it.last_at.elapsed() < REPORT_TIME)?;
            Some(format!("{}: {}", DialFailure::NO_REPLY, failed.first_error))
        })
    }
}
