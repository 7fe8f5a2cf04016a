//! Leader election on a Lease.
//!
//! A leader gives up `renew_deadline` after sending its last good renewal. Others wait the longer
//! `lease_duration` from when they saw that renewal, so the two never overlap, whatever the clocks say.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Error, call, replace, store};
use crate::crd::names;
use crate::runtime::Health;

#[derive(Clone, Copy)]
pub struct ElectionTiming {
    pub lease_duration: Duration,
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

pub struct Election {
    api: Api<Lease>,
    identity: String,
    timing: ElectionTiming,
    health: Health,
    /// The Lease's version, and when it was first seen.
    seen: Option<(Option<String>, Instant)>,
    renewed_at: Instant,
}

impl Election {
    pub fn new(api: Api<Lease>, identity: String, timing: ElectionTiming, health: Health) -> Self {
        Self { api, identity, timing, health, seen: None, renewed_at: Instant::now() }
    }

    pub async fn win(&mut self) {
        while !self.attempt().await {
            sleep(self.timing.retry_period).await;
        }
    }

    /// Renews the Lease, and returns when the leadership is over.
    pub async fn keep(&mut self) {
        loop {
            let deadline = self.renewed_at + self.timing.renew_deadline;
            let renewal = async {
                sleep(self.timing.retry_period).await;
                self.attempt().await;
            };
            tokio::select! {
                biased;
                () = sleep_until(deadline) => return,
                () = renewal => {}
            }
            // The timer above lags by a turn in a process that has just been thawed.
            if Instant::now() >= deadline {
                return;
            }
        }
    }

    /// Lets the next leader start at once.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = call(self.api.get(names::OPERATOR)).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                replace(&self.api, &lease).await?;
            }
            Ok::<(), Error>(())
        };
        if !matches!(timeout(self.timing.retry_period, release).await, Ok(Ok(()))) {
            tracing::warn!("could not release the Lease, so the next leader waits for it to lapse");
        }
    }

    async fn attempt(&mut self) -> bool {
        self.health.beat();
        let sent = Instant::now();
        let outcome = timeout(self.timing.renew_deadline / 2, self.take_or_renew()).await;
        let outcome = outcome.unwrap_or_else(|_| Err(Error::Unavailable("time-out".to_owned())));
        let leads = outcome.inspect_err(|error| tracing::warn!(%error, "leader election")).unwrap_or(false);
        if leads {
            self.renewed_at = sent;
        }
        leads
    }

    async fn take_or_renew(&mut self) -> Result<bool, Error> {
        let mut lease = call(self.api.get_opt(names::OPERATOR)).await?.unwrap_or_default();
        let version = lease.resource_version();
        let since = self.seen.take().filter(|(seen, _)| *seen == version).map_or_else(Instant::now, |(_, since)| since);
        self.seen = Some((version, since));

        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            let term = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
            if spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()) && since.elapsed() < term {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = i32::try_from(self.timing.lease_duration.as_millis().div_ceil(1000)).ok();
        lease.metadata.name = Some(names::OPERATOR.to_owned());
        store(&self.api, &lease).await.map(|_| true)
    }
}
