//! What the lines of the access log share, and the limit on those about refusals.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::{Instrument, Level};

use super::headers::CallerHeaders;
use crate::runtime::{CONNECTION_LOG, REQUEST_LOG};

const REFUSAL_PERIOD: Duration = Duration::from_secs(10);
/// In each period, for each host. Without an access log it is one.
const REFUSALS_LOGGED: u64 = 20;

pub fn logs_connections() -> bool {
    tracing::enabled!(target: CONNECTION_LOG, Level::INFO)
}

pub fn logs_requests() -> bool {
    tracing::enabled!(target: REQUEST_LOG, Level::INFO)
}

/// The source that has taken a connection, and the address that the proxy has dialled for it.
#[derive(Default)]
pub struct Trail(OnceLock<(String, SocketAddr)>);

impl Trail {
    pub fn if_logged() -> Option<Arc<Self>> {
        logs_connections().then(Arc::default)
    }

    pub fn set(&self, source: &impl Display, destination: SocketAddr) {
        self.0.get_or_init(|| (source.to_string(), destination));
    }

    pub fn get(&self) -> (Option<&str>, Option<String>) {
        self.0.get().map(|(source, destination)| (source.as_str(), destination.to_string())).unzip()
    }
}

/// The fields that say who a client is.
#[derive(Default)]
pub struct Who<'a> {
    pub user: Option<&'a str>,
    pub tags: Option<String>,
    pub device: Option<&'a str>,
    /// That of a pod.
    pub namespace: Option<&'a str>,
}

impl<'a> Who<'a> {
    pub fn of(identity: Option<&'a CallerHeaders>) -> Self {
        identity.map_or_else(Self::default, |CallerHeaders { caller, .. }| Self {
            user: caller.user(),
            tags: (!caller.tags.is_empty()).then(|| caller.tags.join(",")),
            device: Some(caller.device.as_str()).filter(|name| !name.is_empty()),
            namespace: caller.namespace.as_deref(),
        })
    }
}

/// Counts a host's refusals, so that a flood of them does not flood the log.
#[derive(Default)]
pub struct Refusals(Arc<Mutex<u64>>);

impl Refusals {
    /// Whether this refusal gets a line. One line at the end of the period counts the others.
    pub fn count(&self, host: &str) -> bool {
        let (mut count, limit) =
            (self.0.lock(), if logs_connections() || logs_requests() { REFUSALS_LOGGED } else { 1 });
        *count += 1;
        if *count == 1 {
            let (total, host) = (Arc::clone(&self.0), host.to_owned());
            let summarise = async move {
                tokio::time::sleep(REFUSAL_PERIOD).await;
                let (count, seconds) =
                    (std::mem::take(&mut *total.lock()).saturating_sub(limit), REFUSAL_PERIOD.as_secs());
                if count > 0 && logs_connections() {
                    tracing::info!(target: CONNECTION_LOG, host, count, seconds, "more refusals");
                } else if count > 0 && logs_requests() {
                    tracing::info!(target: REQUEST_LOG, host, count, seconds, "more refusals");
                } else if count > 0 {
                    tracing::warn!(host, count, seconds, "more refusals");
                }
            };
            tokio::spawn(summarise.in_current_span());
        }
        *count <= limit
    }
}
