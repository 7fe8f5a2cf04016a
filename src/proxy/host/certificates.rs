//! Loads a host's certificates, and reports which ports have one.

mod shared;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Replica;
use crate::cluster;
use crate::crd::certificate::{self, Certificate};
use crate::crd::{GroupType, HostCertificate, Login, ProxyReport, TailnetHost, names};
use crate::model::{Route, shorten};
use crate::proxy::engine::{DeviceId, Order};
use crate::proxy::forward::certificates::{Certificates, Served};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::metrics::ExpiryMetrics;
use crate::proxy::forward::pool::Failure;
use crate::runtime::Backoff;

/// Tailscale renews a certificate only when it is asked for it, and tries again each time that it is asked.
const RENEWAL_CHECK: Duration = Duration::from_hours(1);
/// How soon a host notices that HTTPS was enabled on the tailnet. Only the engine is asked.
const OFFER_CHECK: Duration = Duration::from_secs(5);
const MOUNT_CHECK: Duration = Duration::from_mins(1);
/// The wait after a rate limit that does not say when it ends.
const RATE_LIMIT_WAIT: Duration = Duration::from_hours(1);

pub struct Loader<'a> {
    pub replica: &'a Replica,
    pub traffic: &'a HostTraffic,
    pub object: &'a watch::Receiver<Arc<TailnetHost>>,
    pub device: DeviceId,
    pub report: &'a watch::Sender<ProxyReport>,
}

enum Refused {
    NotOffered,
    RateLimited(String, Duration),
    Failed(Failure),
}

impl Loader<'_> {
    /// It never ends.
    pub async fn run(&self) {
        tokio::join!(self.load_secrets(), self.keep_tailnet_certificate(), self.report_ports());
    }

    /// Loads the operator's copies of TLS Secrets. An old certificate stays until its successor has been read.
    async fn load_secrets(&self) -> Infallible {
        let (mut object, mut backoff) = (self.object.clone(), Backoff::quick());
        loop {
            let host = Arc::clone(&object.borrow_and_update());
            let (mut loaded, mut is_current) = (Vec::new(), true);
            for entry in host.spec.certificates.iter().filter(|entry| entry.digest.is_some()) {
                let served = self.load(entry).await;
                is_current &= served.as_ref().map(|served| &served.certificate.digest) == entry.digest.as_ref();
                loaded.extend(served.map(|served| (entry, served)));
            }
            self.traffic.certificates.send_modify(|all| {
                all.hostname.clone_from(&host.spec.hostname);
                all.namespace.clone_from(&self.replica.settings.namespace);
                let (of_group, own): (Vec<_>, Vec<_>) = loaded.into_iter().partition(|(entry, _)| entry.of_group);
                all.of_group = of_group.into_iter().next().map(|(_, served)| served);
                all.own = own.into_iter().map(|(entry, served)| (entry.secret(), served)).collect();
            });
            if !is_current {
                // The permission to read a new copy arrives a moment after the spec that names it.
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            if object.wait_for(|now| now.spec.certificates != host.spec.certificates).await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn load(&self, entry: &HostCertificate) -> Option<Arc<Served>> {
        let current = {
            let all = self.traffic.certificates.borrow();
            if entry.of_group { all.of_group.clone() } else { all.own.get(&entry.secret()).cloned() }
        };
        if current.as_ref().map(|served| &served.certificate.digest) == entry.digest.as_ref() {
            return current;
        }
        let copy = cluster::call(self.replica.secrets.get(&certificate::copy_name(&entry.secret()))).await;
        let copy = copy.inspect_err(|error| tracing::debug!(%error, "reading a certificate")).ok();
        copy.and_then(|copy| Served::new(Certificate::from_secret(&copy).ok()?).ok()).or(current)
    }

    /// Gets the tailnet's certificate once it is needed, and keeps it current. After a failure the last good one stays.
    async fn keep_tailnet_certificate(&self) -> Infallible {
        let mut backoff = Backoff::new(Duration::from_secs(10), Duration::from_mins(15));
        loop {
            let _ = self.traffic.needs_tailnet_certificate.subscribe().wait_for(|is_needed| *is_needed).await;
            let _ = self.report.subscribe().wait_for(|report| report.login == Login::Running).await;
            // The limit is in the status, so that it also holds for the replica that takes the host next.
            let limited_until = self.report.borrow().tls.as_ref().and_then(|tls| tls.rate_limited_until.clone());
            if let Some(Ok(wait)) = limited_until.map(|until| until.0.duration_since(Timestamp::now()).try_into()) {
                self.traffic.certificates.send_modify(|all| all.tailnet_failed = true);
                sleep(wait).await;
            }
            let mut renamed = self.traffic.dns_name.subscribe();
            let (certificate, problem, until, pause) = match self.fetch().await {
                Ok(certificate) => {
                    backoff.reset();
                    let left =
                        certificate.not_after.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::ZERO);
                    let longest =
                        if self.replica.settings.certificate_dir.is_some() { MOUNT_CHECK } else { RENEWAL_CHECK };
                    (Some(certificate), None, None, (left / 10).clamp(Duration::from_secs(1), longest))
                }
                Err(Refused::RateLimited(message, wait)) => {
                    (None, Some(message), Timestamp::now().checked_add(wait).ok(), Duration::from_secs(1))
                }
                Err(Refused::NotOffered) => {
                    (None, Some("the control server issues no certificates".to_owned()), None, OFFER_CHECK)
                }
                // The back-off is slow, because a certificate authority limits failed orders.
                Err(Refused::Failed(error)) => (None, Some(error.to_string()), None, backoff.delay()),
            };
            self.publish(certificate, problem.map(|problem| shorten(&problem, 500)), until);
            let _ = timeout(pause, renamed.changed()).await;
        }
    }

    async fn fetch(&self) -> Result<Certificate, Refused> {
        if !self.object.borrow().spec.role().has_device() {
            return Box::pin(self.fetch_shared()).await;
        }
        let order = match &self.replica.settings.certificate_dir {
            Some(directory) => {
                let [chain, key] = certificate::KEYS.map(|file| tokio::fs::read_to_string(directory.join(file)));
                tokio::try_join!(chain, key).map(|(chain, key)| Some(Order::Issued { chain, key }))
            }
            None => self.replica.requests.certificate(self.device, None, &self.account_key().await).await,
        };
        read_order(order)
    }

    /// Waits for the group's ACME account, which the operator creates with the group's first TLS route.
    async fn account_key(&self) -> String {
        let (name, mut backoff) = (names::acme_account(&self.replica.settings.group), Backoff::quick());
        loop {
            let key = async || {
                let data = cluster::call(self.replica.secrets.get(&name))
                    .await
                    .ok()?
                    .data?
                    .remove(certificate::ACCOUNT_KEY)?;
                String::from_utf8(data.0).ok()
            };
            match self.replica.acme_account.get_or_try_init(async || key().await.ok_or(())).await {
                Ok(key) => return key.clone(),
                Err(()) => backoff.wait().await,
            }
        }
    }

    fn publish(&self, certificate: Option<Certificate>, problem: Option<String>, until: Option<Timestamp>) {
        self.report.send_if_modified(|report| {
            let Some(tls) = &mut report.tls else { return false };
            let until = until.and_then(whole_seconds).map(Time);
            let is_news = (&tls.problem, &tls.rate_limited_until) != (&problem, &until);
            if is_news && problem.is_some() {
                tracing::info!(problem, "the host did not get the tailnet's certificate");
            }
            (tls.problem, tls.rate_limited_until) = (problem, until);
            is_news
        });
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

    async fn report_ports(&self) -> Infallible {
        let (mut object, mut certificates) = (self.object.clone(), self.traffic.certificates.subscribe());
        let mut dns_name = self.traffic.dns_name.subscribe();
        let mut metrics = ExpiryMetrics::new(&self.replica.traffic.metrics, object.borrow().name_any());
        loop {
            let host = Arc::clone(&object.borrow_and_update());
            let (ports, expiry) = {
                let all = certificates.borrow_and_update();
                (ports_with_certificate(&host, &all), expiry_times(&host, &all))
            };
            metrics.set(expiry);
            if needs_tailnet_certificate(&host, &dns_name.borrow_and_update()) {
                self.traffic
                    .needs_tailnet_certificate
                    .send_if_modified(|is_needed| !std::mem::replace(is_needed, true));
            }
            self.report.send_if_modified(|report| {
                let before = (report.tls.clone(), report.certificate_problem.take());
                let tls = report.tls.get_or_insert_default();
                if self.replica.settings.group_type == GroupType::KubeApiserver && ports.is_empty() {
                    let fix =
                        "enable HTTPS on the tailnet, or name a good TLS Secret in kubeAPIServer.certificateSecret";
                    let problem = tls.problem.as_ref().map(|problem| format!("{problem}; {fix}"));
                    report.certificate_problem = problem.or(Some("the certificate is being fetched".to_owned()));
                }
                tls.ports = ports.into_iter().collect();
                (&report.tls, &report.certificate_problem) != (&before.0, &before.1)
            });
            tokio::select! {
                Ok(()) = object.changed() => {}
                Ok(()) = certificates.changed() => {}
                Ok(()) = dns_name.changed() => {}
            }
        }
    }
}

fn read_order(order: io::Result<Option<Order>>) -> Result<Certificate, Refused> {
    match order.map_err(|error| Refused::Failed(error.into()))?.ok_or(Refused::NotOffered)? {
        Order::Issued { chain, key } => {
            Certificate::from_pem(chain.as_bytes(), key.as_bytes()).map_err(|cause| Refused::Failed(cause.into()))
        }
        Order::RateLimited { message, seconds: 0 } => Err(Refused::RateLimited(message, RATE_LIMIT_WAIT)),
        Order::RateLimited { message, seconds } => {
            Err(Refused::RateLimited(message, Duration::from_secs(seconds.into())))
        }
    }
}

/// A status holds no fractions of a second.
fn whole_seconds(time: Timestamp) -> Option<Timestamp> {
    Timestamp::from_second(time.as_second() + 1).ok()
}

pub fn ports_with_certificate(host: &TailnetHost, all: &Certificates) -> BTreeSet<u16> {
    let has_one = |route: &&Route| !all.choices(route.spec.secrets(), Some(route)).is_empty();
    let routes = host.spec.routes.iter().filter(|route| route.terminates_tls()).filter(has_one);
    routes.map(|route| route.key.listener.port).collect()
}

/// A host that has another certificate orders the tailnet's only when a client asks for its MagicDNS name.
fn needs_tailnet_certificate(host: &TailnetHost, dns_name: &String) -> bool {
    host.spec.routes.iter().filter(|route| route.terminates_tls() && route.listens()).any(|route| {
        let mut others = host.spec.certificates.iter().filter(|entry| entry.is_for(route));
        if route.tls().is_some_and(|tls| tls.names.contains(dns_name)) {
            !others.any(|entry| entry.covers.contains(dns_name) || entry.is_pending())
        } else {
            route.uses_funnel() || !others.any(|entry| entry.digest.is_some() || entry.is_pending())
        }
    })
}

fn expiry_times(host: &TailnetHost, all: &Certificates) -> Vec<(String, Timestamp)> {
    let of_group = host.spec.certificates.iter().find(|entry| entry.of_group).zip(all.of_group.as_ref());
    let own = all.own.iter().map(|(secret, served)| (secret.to_string(), served));
    let named = own.chain(of_group.map(|(entry, served)| (entry.secret().to_string(), served)));
    let named = named.chain(all.of_tailnet.iter().map(|served| ("tailnet".to_owned(), served)));
    named.map(|(name, served)| (name, served.certificate.not_after)).collect()
}
