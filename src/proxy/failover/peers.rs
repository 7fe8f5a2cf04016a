//! The HTTP request with which a replica asks the others for a promise not to take its hosts.
//!
//! The request carries the replica's holder id, which only a client that can read the Leases knows.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use futures::future::try_join_all;
use reqwest::Client;

const PATH: &str = "/promise";

/// `promise` answers another replica's request.
pub fn routes(promise: impl Fn(&str) -> Option<Vec<String>> + Clone + Send + Sync + 'static) -> Router {
    Router::new().route(PATH, post(async move |holder: String| promise(&holder).map(Json).ok_or(StatusCode::CONFLICT)))
}

pub struct ReplicaClient(Client);

impl ReplicaClient {
    pub fn new(timeout: Duration) -> reqwest::Result<Self> {
        // Requests are rare, and a pooled connection to a replica that has restarted would fail one.
        Client::builder().pool_max_idle_per_host(0).no_proxy().tls_certs_only([]).timeout(timeout).build().map(Self)
    }

    /// Asks every replica at `addresses`, and every replica in their replies, because a new replica may have joined.
    pub async fn all_promise(&self, holder: &str, own_address: &str, mut addresses: Vec<String>) -> bool {
        let mut asked = BTreeSet::from([own_address.to_owned()]);
        loop {
            addresses.retain(|address| asked.insert(address.clone()));
            if addresses.is_empty() {
                return true;
            }
            match try_join_all(addresses.iter().map(|address| self.ask(address, holder))).await {
                Ok(known) => addresses = known.concat(),
                Err(error) => {
                    tracing::warn!(%error, "another replica gave no promise");
                    return false;
                }
            }
        }
    }

    async fn ask(&self, address: &str, holder: &str) -> Result<Vec<String>, Box<dyn std::error::Error + Send + Sync>> {
        let url = format!("http://{}{PATH}", address.parse::<SocketAddr>()?);
        Ok(self.0.post(url).body(holder.to_owned()).send().await?.error_for_status()?.json().await?)
    }
}
