//! Shared parts of the operator and the proxy: reconciling, back-off, health, metrics and shutdown.

mod backoff;
mod health;
pub mod metrics;
mod reconcile;
mod token;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;

pub use backoff::Backoff;
pub use health::{Health, listen, serve};
pub use reconcile::{Changes, Wake, reconcile};
pub use token::{IdentityTokens, TokenCache};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Builds for a release or an image set this.
pub const COMMIT: &str = match option_env!("TAILPORT_COMMIT") {
    Some(commit) => commit,
    None => "unknown",
};

/// The targets of the connection log and the request log, which have levels of their own.
pub const CONNECTION_LOG: &str = "connections";
pub const REQUEST_LOG: &str = "requests";

/// Each thread costs memory, and a large node would give a pod dozens.
const MAX_THREADS: usize = 4;

/// Starts a runtime whose threads have this name.
pub fn start(name: &str) -> std::io::Result<Runtime> {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    Builder::new_multi_thread().worker_threads(threads).thread_name(name).enable_all().build()
}

pub fn version_and_commit() -> &'static str {
    static TEXT: LazyLock<String> = LazyLock::new(|| format!("{VERSION} (commit {COMMIT})"));
    &TEXT
}

/// A token that SIGTERM or SIGINT cancels.
pub fn shutdown_signal() -> std::io::Result<CancellationToken> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close()?;
    let shutdown = CancellationToken::new();
    let trigger = shutdown.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            Ok(()) = tokio::signal::ctrl_c() => {}
        }
        tracing::info!("shutting down");
        trigger.cancel();
    });
    Ok(shutdown)
}

/// A random value that distinguishes one start of a process from another.
pub fn nonce() -> String {
    format!("{:016x}", getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)))
}
