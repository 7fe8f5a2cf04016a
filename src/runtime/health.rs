//! The pod's HTTP port: `/healthz`, `/readyz`, and what the caller adds.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::Handle;

/// Liveness: the process's main loop must send a heartbeat, whether or not its work succeeds.
#[derive(Clone)]
pub struct Health {
    last_beat: Arc<Mutex<Instant>>,
    timeout: Duration,
}

impl Health {
    pub fn new(timeout: Duration) -> Self {
        Self { last_beat: Arc::new(Mutex::new(Instant::now())), timeout }
    }

    pub fn beat(&self) {
        *self.last_beat.lock() = Instant::now();
    }

    /// Returns a heartbeat that arrives only if `runtime` runs too.
    pub fn beat_through(&self, runtime: &Handle) -> impl Fn() + use<> {
        let (health, runtime) = (self.clone(), runtime.clone());
        move || {
            let health = health.clone();
            runtime.spawn(async move { health.beat() });
        }
    }

    /// Never returns.
    pub async fn beat_every(&self, period: Duration) {
        loop {
            self.beat();
            tokio::time::sleep(period).await;
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        if self.last_beat.lock().elapsed() < self.timeout { Ok(()) } else { Err("the main loop has stalled") }
    }
}

/// Starts serving in the background. `readiness` names what the process is waiting for.
pub async fn serve(
    address: SocketAddr,
    health: Health,
    readiness: impl Fn() -> Result<(), &'static str> + Clone + Send + Sync + 'static,
    routes: Router,
) -> io::Result<()> {
    let answer = |check: Result<(), &'static str>| {
        check.map_or_else(|why| (StatusCode::SERVICE_UNAVAILABLE, why), |()| (StatusCode::OK, "ok"))
    };
    let routes = routes
        .route("/healthz", get(async move || answer(health.check())))
        .route("/readyz", get(async move || answer(readiness())));
    listen(address, routes).await
}

/// Starts serving in the background.
pub async fn listen(address: SocketAddr, routes: Router) -> io::Result<()> {
    let listener = match TcpListener::bind(address).await {
        // The kernel may have no IPv6.
        Err(_) if address.ip().is_unspecified() => TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await,
        bound => bound,
    };
    let listener =
        listener.map_err(|error| io::Error::new(error.kind(), format!("listening on {address}: {error}")))?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn liveness_fails_without_a_heartbeat() {
        let health = Health::new(Duration::from_secs(30));
        *health.last_beat.lock() -= Duration::from_secs(31);
        assert!(health.check().is_err());
        health.beat();
        assert!(health.check().is_ok());
    }

    #[test]
    fn liveness_fails_while_the_other_runtime_is_stuck() {
        let (health, other) =
            (Health::new(Duration::from_secs(30)), tokio::runtime::Builder::new_current_thread().build().unwrap());
        *health.last_beat.lock() -= Duration::from_secs(31);
        health.beat_through(other.handle())();
        assert!(health.check().is_err());
        other.block_on(tokio::task::yield_now());
        assert!(health.check().is_ok());
    }
}
