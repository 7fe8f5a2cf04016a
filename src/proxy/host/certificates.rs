//! Loads a host's certificates, and reports which ports have one.

mod access_secrets;
mod shared;
mod tailnet;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use tokio::sync::watch;

use super::Replica;
use crate::cluster;
use crate::crd::certificate::{self, Certificate};
use crate::crd::{GroupType, HostCertificate, ProxyReport, TailnetHost};
use crate::model::{Route, covers};
use crate::proxy::engine::DeviceId;
use crate::proxy::forward::certificates::{Certificates, Served};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::metrics::ExpiryMetrics;
use crate::runtime::Backoff;

pub struct Loader<'a> {
    pub replica: &'a Replica,
    pub traffic: &'a HostTraffic,
    pub object: &'a watch::Receiver<Arc<TailnetHost>>,
    pub device: DeviceId,
    pub report: &'a watch::Sender<ProxyReport>,
}

impl Loader<'_> {
    /// It never ends.
    pub async fn run(&self) {
        tokio::join!(
            self.load_secrets(),
            self.load_access_secrets(),
            self.keep_tailnet_certificate(),
            self.report_ports()
        );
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

    async fn report_ports(&self) -> Infallible {
        let (mut object, mut certificates) = (self.object.clone(), self.traffic.certificates.subscribe());
        let (mut dns_name, mut was_needed) = (self.traffic.dns_name.subscribe(), false);
        let mut metrics = ExpiryMetrics::new(&self.replica.traffic.metrics, object.borrow().name_any());
        loop {
            let host = Arc::clone(&object.borrow_and_update());
            let (ports, expiry) = {
                let all = certificates.borrow_and_update();
                (ports_with_certificate(&host, &all), expiry_times(&host, &all))
            };
            metrics.set(expiry);
            // A certificate that the host has is kept current, since clients may be using it.
            let is_needed = needs_tailnet_certificate(&host, &dns_name.borrow_and_update());
            if is_needed || was_needed && certificates.borrow().of_tailnet.is_none() {
                self.traffic
                    .needs_tailnet_certificate
                    .send_if_modified(|old| std::mem::replace(old, is_needed) != is_needed);
            }
            was_needed = is_needed;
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

pub fn ports_with_certificate(host: &TailnetHost, all: &Certificates) -> BTreeSet<u16> {
    let has_one = |route: &&Route| !all.choices(route.spec.secrets(), Some(route)).is_empty();
    let routes = host.spec.routes.iter().filter(|route| route.terminates_tls()).filter(has_one);
    routes.map(|route| route.key.listener.port).collect()
}

/// Otherwise the host orders the tailnet's certificate only when a client asks for its MagicDNS name.
fn needs_tailnet_certificate(host: &TailnetHost, dns_name: &str) -> bool {
    host.spec.routes.iter().filter(|route| route.terminates_tls() && route.listens()).any(|route| {
        let mut others = host.spec.certificates.iter().filter(|entry| entry.is_for(route));
        let names = route.tls().map_or(&[][..], |tls| &tls.names);
        if let Some(name) = names.iter().find(|name| covers(name, dns_name)) {
            !others.any(|entry| entry.covers.contains(name) || entry.is_pending())
        } else {
            // The tailnet's certificate is no help to clients that ask for other names, as while cert-manager issues one.
            route.uses_funnel() || names.is_empty() && !others.any(|entry| entry.digest.is_some() || entry.is_pending())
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
