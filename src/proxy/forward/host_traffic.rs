//! What the connections of one host share.

use super::access_log::{self, Refusals, Who};
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::access_secrets::AccessSecrets;
use super::callers::Callers;
use super::certificates::Certificates;
use super::headers::CallerHeaders;
use super::limits::HostUsage;
use super::rates::Rates;
use super::routes::RouteTable;
use super::subnets::SubnetTable;
use crate::model::Listener;
use crate::proxy::engine::NewConnection;
use crate::runtime::CONNECTION_LOG;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct HostTraffic {
    /// The TailnetHost's.
    pub name: watch::Sender<String>,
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
    pub refusals: Refusals,
    last_failure: Mutex<Option<Instant>>,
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

    /// True at most once in each interval, so that a failing backend does not flood the log.
    pub fn may_log_failure(&self) -> bool {
        let mut last = self.last_failure.lock();
        last.is_none_or(|time| time.elapsed() > LOG_INTERVAL).then(|| *last = Some(Instant::now())).is_some()
    }

    pub fn log_refusal(&self, new: &NewConnection, identity: Option<&CallerHeaders>, cause: &io::Error) {
        let port = self.routes.get(Listener::new(new.dialed.port(), new.protocol)).filter(|_| !new.routed);
        let source = port.and_then(|port| Some(port.borrow().first_route()?.source.to_string()));
        self.log_refused(new.client, &new.dialed, source.as_deref(), identity, cause);
    }

    /// `dialed` is what the client asked for.
    pub fn log_refused(
        &self,
        client: SocketAddr,
        dialed: &dyn Display,
        source: Option<&str>,
        identity: Option<&CallerHeaders>,
        cause: &dyn Display,
    ) {
        let (host, Who { user, tags, device, namespace }) = (self.name.borrow().clone(), Who::of(identity));
        match self.refusals.count(&host) {
            true if access_log::logs_connections() => {
                tracing::info!(target: CONNECTION_LOG, %client, user, tags, device, namespace, host, %dialed, source, decision = "refused", %cause, "connection");
            }
            true => tracing::warn!(%cause, %client, host, %dialed, source, "refused a connection"),
            false => {}
        }
    }
}
