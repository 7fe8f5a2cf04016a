//! Waiting for conditions.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

const TIMEOUT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(150);
const SLOWEST_POLL: Duration = Duration::from_millis(500);

/// Retries `check` until it succeeds. After a timeout it returns the last error.
pub fn eventually<T>(what: &str, check: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_within(TIMEOUT, what, check)
}

pub fn eventually_within<T>(timeout: Duration, what: &str, mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        let start = Instant::now();
        match check() {
            // Run a slow check less often, so that it leaves CPU for the processes under test.
            Err(_) if Instant::now() < deadline => sleep((4 * start.elapsed()).clamp(POLL, SLOWEST_POLL)),
            result => return result.with_context(|| format!("waited {timeout:?} for this: {what}")),
        }
    }
}

/// Checks that something stays true for a whole period.
pub fn throughout(period: Duration, what: &str, mut check: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < period {
        check().with_context(|| format!("after {:?}, this was no longer true: {what}", start.elapsed()))?;
        sleep(POLL);
    }
    Ok(())
}
