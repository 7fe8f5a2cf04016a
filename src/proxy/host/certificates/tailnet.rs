//! Orders and renews the certificate for a host's MagicDNS name.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio::time::{sleep, timeout};

use super::Loader;
use crate::cluster;
use crate::crd::certificate::{self, Certificate};
use crate::crd::conditions::format_time;
use crate::crd::{Login, TlsReport, names};
use crate::model::shorten;
use crate::proxy::engine::Order;
use crate::proxy::forward::certificates::{Certificates, Served};
use crate::proxy::forward::pool::Failure;
use crate::runtime::Backoff;

/// How often the certificate authority is asked whether it advises a renewal.
const RENEWAL_CHECK: Duration = Duration::from_hours(1);
/// How soon a host notices that HTTPS was enabled on the tailnet. Only the engine is asked.
const OFFER_CHECK: Duration = Duration::from_secs(5);
const MOUNT_CHECK: Duration = Duration::from_mins(1);
/// The wait after a rate limit that does not say when it ends.
const RATE_LIMIT_WAIT: Duration = Duration::from_hours(1);
/// Let's Encrypt limits failed orders, and advises these waits after the first. The group's hosts share one account.
const RETRY_WAITS: [Duration; 4] =
    [Duration::from_secs(10), Duration::from_mins(1), Duration::from_mins(10), Duration::from_mins(100)];
const LAST_RETRY_WAIT: Duration = Duration::from_hours(24);
const MESSAGE_LENGTH: usize = 500;

pub(super) enum NotIssued {
    NotOffered,
    RateLimited(String, Duration),
    Failed(Failure),
}

impl NotIssued {
    /// The cause, and how long to wait. `failures` counts the failed orders since the last good one.
    fn explain(&self, failures: &mut usize) -> (String, Duration) {
        let (cause, wait) = match self {
            Self::NotOffered => ("the control server issues no certificates".to_owned(), OFFER_CHECK),
            Self::RateLimited(message, wait) => (message.clone(), *wait),
            Self::Failed(error) => (error.to_string(), RETRY_WAITS.get(*failures).copied().unwrap_or(LAST_RETRY_WAIT)),
        };
        *failures += usize::from(matches!(self, Self::Failed(_)));
        (shorten(&cause, MESSAGE_LENGTH), wait)
    }
}

impl Loader<'_> {
    /// Gets the certificate once it is needed, and keeps it current. After a failure the last good one stays.
    pub(super) async fn keep_tailnet_certificate(&self) -> Infallible {
        let mut failures = 0;
        loop {
            let _ = self.traffic.needs_tailnet_certificate.subscribe().wait_for(|is_needed| *is_needed).await;
            let _ = self.report.subscribe().wait_for(|report| report.login == Login::Running).await;
            // The limit is in the status, so that it also holds for the replica that takes the host next.
            let limited_until = self.report.borrow().tls.as_ref().and_then(|tls| tls.rate_limited_until.clone());
            if let Some(wait) = limited_until.and_then(|until| time_until(until.0)) {
                self.traffic.certificates.send_modify(|all| all.tailnet_failed = true);
                sleep(wait).await;
                continue;
            }
            let mut renamed = self.traffic.dns_name.subscribe();
            let pause = match self.fetch(None).await {
                Ok(certificate) => {
                    self.serve(Some(certificate));
                    self.report_tls(|tls| (tls.problem, tls.rate_limited_until) = (None, None));
                    self.renew_if_due(&mut failures).await
                }
                Err(refusal) => {
                    let (cause, wait) = refusal.explain(&mut failures);
                    let until = matches!(refusal, NotIssued::RateLimited(..)).then(|| in_whole_seconds(wait)).flatten();
                    self.serve(None);
                    self.report_tls(|tls| {
                        (tls.problem, tls.rate_limited_until, tls.renewal_problem) = (Some(cause), until, None);
                    });
                    wait
                }
            };
            let _ = timeout(pause, renamed.changed()).await;
        }
    }

    /// Returns when to look again.
    async fn renew_if_due(&self, failures: &mut usize) -> Duration {
        let Some(served) = self.traffic.certificates.borrow().of_tailnet.clone() else { return MOUNT_CHECK };
        let current = &served.certificate;
        let left = time_until(current.not_after).unwrap_or_default();
        let soon_enough = |wait: Duration| wait.min(left / 10).max(Duration::from_secs(1));
        if self.replica.settings.certificate_dir.is_some() {
            return soon_enough(MOUNT_CHECK);
        }
        let advised = self.replica.requests.renewal_time(self.device, &current.chain_pem()).await;
        let is_due = Timestamp::now() >= advised.unwrap_or_else(|_| current.last_part(3));
        let outcome = if is_due { self.fetch(Some(current)).await.map(|new| self.serve(Some(new))) } else { Ok(()) };
        let Err(refusal) = outcome else {
            *failures = 0;
            self.report_tls(|tls| tls.renewal_problem = None);
            return soon_enough(RENEWAL_CHECK);
        };
        let ((cause, wait), end) = (refusal.explain(failures), format_time(current.not_after));
        let problem = format!("the tailnet's certificate expires at {end}, and was not renewed: {cause}");
        self.report_tls(|tls| tls.renewal_problem = Some(problem));
        if matches!(refusal, NotIssued::RateLimited(..)) { wait.min(left) } else { soon_enough(wait) }
    }

    /// The stored certificate, or a new one if that is missing or is `to_replace`.
    async fn fetch(&self, to_replace: Option<&Certificate>) -> Result<Certificate, NotIssued> {
        if !self.object.borrow().spec.role().has_device() {
            return Box::pin(self.fetch_shared(to_replace)).await;
        }
        let order = if let Some(directory) = &self.replica.settings.certificate_dir {
            let [chain, key] = certificate::KEYS.map(|file| tokio::fs::read_to_string(directory.join(file)));
            tokio::try_join!(chain, key).map(|(chain, key)| Some(Order::Issued { chain, key }))
        } else {
            let account_key = self.account_key().await;
            self.replica.requests.certificate(self.device, None, &account_key, to_replace.is_some()).await
        };
        read_order(order)
    }

    /// Waits for the group's ACME account, which the operator creates with the group's first TLS route.
    pub(super) async fn account_key(&self) -> String {
        let (name, mut backoff) = (names::acme_account(&self.replica.settings.group), Backoff::quick());
        let key = async || {
            let mut data = cluster::call(self.replica.secrets.get(&name)).await.ok()?.data?;
            String::from_utf8(data.remove(certificate::ACCOUNT_KEY)?.0).ok()
        };
        loop {
            match self.replica.acme_account.get_or_try_init(async || key().await.ok_or(())).await {
                Ok(key) => return key.clone(),
                Err(()) => backoff.wait().await,
            }
        }
    }

    fn report_tls(&self, change: impl FnOnce(&mut TlsReport)) {
        self.report.send_if_modified(|report| {
            let Some(tls) = &mut report.tls else { return false };
            let before = tls.clone();
            change(tls);
            if let Some(problem) = tls.problem.as_ref().or(tls.renewal_problem.as_ref()).filter(|_| *tls != before) {
                tracing::info!(problem, "the host did not get the tailnet's certificate");
            }
            *tls != before
        });
    }

    fn serve(&self, certificate: Option<Certificate>) {
        self.traffic.certificates.send_if_modified(|all| {
            let state = |all: &Certificates| (all.tailnet_failed, all.of_tailnet.as_ref().map(Arc::as_ptr));
            let before = state(all);
            all.tailnet_failed = certificate.is_none();
            let is_new =
                |new: &Certificate| all.of_tailnet.as_ref().is_none_or(|old| old.certificate.digest != new.digest);
            let last_good = all.of_tailnet.clone().filter(|old| old.certificate.not_after > Timestamp::now());
            all.of_tailnet = certificate.filter(is_new).and_then(|new| Served::new(new).ok()).or(last_good);
            state(all) != before
        });
    }
}

pub(super) fn read_order(order: io::Result<Option<Order>>) -> Result<Certificate, NotIssued> {
    match order.map_err(|error| NotIssued::Failed(error.into()))?.ok_or(NotIssued::NotOffered)? {
        Order::Issued { chain, key } => {
            Certificate::from_pem(chain.as_bytes(), key.as_bytes()).map_err(|cause| NotIssued::Failed(cause.into()))
        }
        Order::RateLimited { message, seconds: 0 } => Err(NotIssued::RateLimited(message, RATE_LIMIT_WAIT)),
        Order::RateLimited { message, seconds } => {
            Err(NotIssued::RateLimited(message, Duration::from_secs(seconds.into())))
        }
    }
}

pub(super) fn time_until(time: Timestamp) -> Option<Duration> {
    time.duration_since(Timestamp::now()).try_into().ok()
}

/// A status holds no fractions of a second.
fn in_whole_seconds(wait: Duration) -> Option<Time> {
    Timestamp::from_second(Timestamp::now().checked_add(wait).ok()?.as_second() + 1).ok().map(Time)
}
