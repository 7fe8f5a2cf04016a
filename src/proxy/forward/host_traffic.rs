//! What the connections of one host share.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::access_secrets::AccessSecrets;
use super::callers::Callers;
use super::certificates::Certificates;
use super::limits::HostUsage;
use super::rates::Rates;
use super::routes::RouteTable;
use super::subnets::SubnetTable;
use crate::proxy::engine::NewConnection;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct HostTraffic {
    pub routes: RouteTable,
    pub subnets: watch::Sender<SubnetTable>,
    pub callers: Callers,
    pub certificates: watch::Sender<Certificates>,
    pub secrets: watch::Sender<AccessSecrets>,
    pub rates: Rates,
    /// The name that the control server gave the device. It is empty until the device runs.
    pub dns_name: watch::Sender<String>,
    /// Set once the tailnet's certificate is needed. An order uses up the tailnet's quota, and publishes the name.
    pub needs_tailnet_certificate: watch::Sender<bool>,
    /// Set while the host should move to another replica as soon as it has no connections.
    pub draining: watch::Sender<bool>,
    /// Set while new connections get no answer, because the move is near.
    pub paused: watch::Sender<bool>,
    pub usage: HostUsage,
    last_logged: Mutex<Option<Instant>>,
}

impl HostTraffic {
    /// For a Tailscale Service on this host's device. It drains with the device, and its connections keep that busy.
    pub fn for_service(&self) -> Self {
        Self { draining: self.draining.clone(), usage: self.usage.on_same_device(), ..Self::default() }
    }

    /// Routed connections to what `table` does not have end.
    pub fn set_subnets(&self, table: SubnetTable) {
        self.subnets.send_if_modified(|current| std::mem::replace(current, table).subnets != current.subnets);
    }

    pub async fn until_draining(&self) {
        let _ = self.draining.subscribe().wait_for(|is_draining| *is_draining).await;
    }

    /// None while the host has connections.
    pub fn idle_for(&self) -> Option<Duration> {
        self.usage.activity().idle_for()
    }

    /// Logs at most once in each interval, so that a flood of connections does not flood the log.
    pub fn log_refusal(&self, new: &NewConnection, error: &io::Error) {
        let mut last_logged = self.last_logged.lock();
        if last_logged.is_none_or(|time| time.elapsed() > LOG_INTERVAL) {
            *last_logged = Some(Instant::now());
            tracing::warn!(%error, client = %new.client, dialed = %new.dialed, "refused a {} connection", new.protocol);
        }
    }
}
