//! The tailnet's certificate for a Tailscale Service. One replica orders it, and all read it from a Secret.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use tokio::time::sleep;

use super::Loader;
use super::tailnet::{NotIssued, read_order, time_until};
use crate::cluster::{self, Error};
use crate::crd::certificate::{Certificate, KEYS, NEXT_ORDER_KEY};
use crate::crd::names;
use crate::proxy::engine::Order;
use crate::runtime::Backoff;

/// Longer than the engine takes for an order.
const ORDER_TIME: Duration = Duration::from_secs(130);
const POLL: Duration = Duration::from_secs(1);

/// How long no replica may order a certificate.
fn wait_of(secret: &Secret) -> Option<Duration> {
    time_until(str::from_utf8(&secret.data.as_ref()?.get(NEXT_ORDER_KEY)?.0).ok()?.parse().ok()?)
}

fn set_wait(secret: &mut Secret, wait: Duration) {
    let time = Timestamp::now().checked_add(wait).unwrap_or(Timestamp::MAX);
    secret.data.get_or_insert_default().insert(NEXT_ORDER_KEY.to_owned(), ByteString(time.to_string().into()));
}

impl Loader<'_> {
    pub(super) async fn fetch_shared(&self, to_replace: Option<&Certificate>) -> Result<Certificate, NotIssued> {
        let (host, secrets) = (self.object.borrow().clone(), &self.replica.secrets);
        let (name, service, mut backoff) =
            (names::service_certificate(&host.name_any()), &host.spec.hostname, Backoff::quick());
        loop {
            // The Secret, and the permission to read it, arrive a moment after the host.
            let Ok(mut secret) = cluster::call(secrets.get(&name)).await else {
                backoff.wait().await;
                continue;
            };
            let (now, dns_name) = (Timestamp::now(), self.traffic.dns_name.borrow().clone());
            let stored = Certificate::from_secret(&secret).ok().filter(|it| it.not_after > now && it.covers(&dns_name));
            let stored = stored.filter(|stored| to_replace.is_none_or(|old| old.digest != stored.digest));
            match (stored, wait_of(&secret)) {
                (Some(stored), _) => return Ok(stored),
                (_, Some(wait)) if wait > ORDER_TIME => {
                    return Err(NotIssued::RateLimited("another replica has met a rate limit".to_owned(), wait));
                }
                (_, Some(_)) => sleep(POLL).await,
                _ if !self.replica.requests.has_https(self.device, service).await.unwrap_or(false) => {
                    return Err(NotIssued::NotOffered);
                }
                _ => {
                    // Of the replicas that try this compare-and-swap, one wins.
                    set_wait(&mut secret, ORDER_TIME);
                    match cluster::replace(secrets, &secret).await {
                        Ok(secret) => return self.order(secret, service).await,
                        Err(_) => backoff.wait().await,
                    }
                }
            }
        }
    }

    async fn order(&self, mut secret: Secret, service: &str) -> Result<Certificate, NotIssued> {
        let account_key = self.account_key().await;
        let order = self.replica.requests.certificate(self.device, Some(service), &account_key, false).await;
        if let Ok(Some(Order::Issued { chain, key })) = &order {
            let values = [chain, key].map(|pem| ByteString(pem.clone().into()));
            secret.data = Some(KEYS.map(str::to_owned).into_iter().zip(values).collect());
        }
        let outcome = read_order(order);
        set_wait(&mut secret, if let Err(NotIssued::RateLimited(_, wait)) = &outcome { *wait } else { Duration::ZERO });
        // A certificate that is not saved would be ordered again.
        let mut backoff = Backoff::quick();
        while let Err(Error::Unavailable(_)) = cluster::replace(&self.replica.secrets, &secret).await {
            backoff.wait().await;
        }
        outcome
    }
}
