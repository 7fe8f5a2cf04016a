//! Writes the log to standard error. Each write wakes the container runtime, so lines of the access log share one.

use std::io::{self, BufWriter, Stderr, Write, stderr};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::Metadata;
use tracing_subscriber::fmt::MakeWriter;

use crate::runtime::{CONNECTION_LOG, REQUEST_LOG};

/// A pipe takes this much in one piece, so no line of the engine can land inside one of these.
const BATCH_SIZE: usize = 4096;
const MAX_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Output {
    lines: Arc<Mutex<BufWriter<Stderr>>>,
    /// The thread that flushes the lines that wait. Without it, none waits.
    flusher: Option<Thread>,
}

pub struct Line<'a> {
    output: &'a Output,
    can_wait: bool,
}

impl Output {
    pub fn new(has_access_log: bool) -> Self {
        let lines = Arc::new(Mutex::new(BufWriter::with_capacity(BATCH_SIZE, stderr())));
        let unbatched = Self { lines: Arc::clone(&lines), flusher: None };
        let flush_when_woken = move || {
            loop {
                thread::park();
                thread::sleep(MAX_DELAY);
                unbatched.flush();
            }
        };
        let flusher = has_access_log.then(|| thread::Builder::new().spawn(flush_when_woken).ok()).flatten();
        Self { lines, flusher: flusher.map(|flusher| flusher.thread().clone()) }
    }

    pub fn flush(&self) {
        // A log that fails has nowhere to say so.
        let _ = self.lines.lock().flush();
    }
}

impl<'a> MakeWriter<'a> for Output {
    type Writer = Line<'a>;

    fn make_writer(&'a self) -> Line<'a> {
        Line { output: self, can_wait: false }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Line<'a> {
        Line { output: self, can_wait: [CONNECTION_LOG, REQUEST_LOG].contains(&event.target()) }
    }
}

impl Write for Line<'_> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut lines = self.output.lines.lock();
        let is_first = lines.buffer().is_empty();
        lines.write_all(line)?;
        match self.output.flusher.as_ref().filter(|_| self.can_wait) {
            Some(flusher) if is_first => flusher.unpark(),
            Some(_) => {}
            None => lines.flush()?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.lines.lock().flush()
    }
}
