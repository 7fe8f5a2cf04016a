//! Shared parts of the operator and the proxy: reconciling, back-off, health, metrics and shutdown.

mod backoff;
mod health;
pub mod metrics;
mod reconcile;
mod token;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub use backoff::Backoff;
pub use health::{Health, serve};
pub use reconcile::{Changes, Wake, reconcile};
pub use token::{IdentityTokens, TokenCache};

/// A token that SIGTERM or SIGINT cancels.
pub fn shutdown_signal() -> std::io::Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = CancellationToken::new();
    let trigger = shutdown.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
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
