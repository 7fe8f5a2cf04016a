//! The HTTP request with which a replica asks the others for a promise not to take its hosts.
//!
//! The request carries the replica's holder id, which every group's proxies can read. So the id ends with a public key,
//! and the request is signed with that key. Only a group's own replicas can write an id to its Leases.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use futures::future::try_join_all;
use reqwest::Client;

use crate::plan::failover::lease_table::Member;
use crate::runtime;

const PATH: &str = "/promise";
/// A number that rises with each request, a space, and the signature.
const PROOF: &str = "tailport-proof";

pub type PromiseError = Box<dyn Error + Send + Sync>;

pub struct PromiseRequest {
    pub holder: String,
    proof: String,
}

/// `promise` answers another replica's request.
pub fn routes(promise: impl Fn(&PromiseRequest) -> Option<Vec<String>> + Clone + Send + Sync + 'static) -> Router {
    let answer = async move |headers: HeaderMap, holder: String| {
        let proof = headers.get(PROOF).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned();
        promise(&PromiseRequest { holder, proof }).map(Json).ok_or(StatusCode::CONFLICT)
    };
    Router::new().route(PATH, post(answer))
}

/// It names the recipient, since a stranger who gets a lost replica's address also gets the requests for it.
fn signed_text(holder: &str, recipient: &str, number: u64) -> String {
    format!("{PATH} {holder} {recipient} {number}")
}

/// The number of each holder's last request, so that no request counts twice.
#[derive(Default)]
pub struct Verifier(HashMap<String, u64>);

impl Verifier {
    /// Whether one of `members` has made this request for the replica at `own_address`, and it is new.
    pub fn accepts(&mut self, request: &PromiseRequest, own_address: &str, members: &[Member]) -> bool {
        let is_member = |id: &String| members.iter().any(|member| member.holder.as_ref() == Some(id));
        self.0.retain(|id, _| is_member(id));
        let signed_number = || {
            let (number, signature) = request.proof.split_once(' ')?;
            let (number, key) = (number.parse().ok()?, hex::decode(request.holder.rsplit('/').next()?).ok()?);
            let text = signed_text(&request.holder, own_address, number);
            UnparsedPublicKey::new(&ED25519, key).verify(text.as_bytes(), &hex::decode(signature).ok()?).ok()?;
            Some(number)
        };
        let number = is_member(&request.holder).then(signed_number).flatten();
        let number = number.filter(|number| self.0.get(&request.holder).is_none_or(|last| number > last));
        number.map(|number| self.0.insert(request.holder.clone(), number)).is_some()
    }
}

pub struct ReplicaClient {
    client: Client,
    /// It never leaves this process.
    key: Ed25519KeyPair,
    sent: AtomicU64,
}

impl ReplicaClient {
    pub fn new(timeout: Duration) -> Result<Self, PromiseError> {
        // Requests are rare, and a pooled connection to a replica that has restarted would fail one.
        let client = Client::builder().pool_max_idle_per_host(0).no_proxy().tls_certs_only([]).timeout(timeout);
        Ok(Self { client: client.build()?, key: Ed25519KeyPair::generate()?, sent: AtomicU64::new(0) })
    }

    /// A holder id that this client can sign for.
    pub fn new_id(&self, pod_uid: &str) -> String {
        format!("{pod_uid}/{}/{}", runtime::nonce(), hex::encode(self.key.public_key()))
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

    fn request(&self, holder: &str, recipient: &str) -> PromiseRequest {
        let number = self.sent.fetch_add(1, Ordering::Relaxed);
        let signature = self.key.sign(signed_text(holder, recipient, number).as_bytes());
        PromiseRequest { holder: holder.to_owned(), proof: format!("{number} {}", hex::encode(signature)) }
    }

    async fn ask(&self, address: &str, holder: &str) -> Result<Vec<String>, PromiseError> {
        let url = format!("http://{}{PATH}", address.parse::<SocketAddr>()?);
        let PromiseRequest { holder, proof } = self.request(holder, address);
        Ok(self.client.post(url).header(PROOF, proof).body(holder).send().await?.error_for_status()?.json().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_members_own_new_request_for_this_replica_counts() {
        let [replica, stranger] = [(); 2].map(|()| ReplicaClient::new(Duration::ZERO).unwrap());
        let (id, mut verifier) = (replica.new_id("uid"), Verifier::default());
        let members = [Member { holder: Some(id.clone()), ..Member::default() }];
        let (older, newer) = (replica.request(&id, "here"), replica.request(&id, "here"));
        for (case, request, expected) in [
            ("unsigned", &PromiseRequest { holder: id.clone(), proof: String::new() }, false),
            ("another's id", &stranger.request(&id, "here"), false),
            ("no member", &stranger.request(&stranger.new_id("uid"), "here"), false),
            ("for another replica", &replica.request(&id, "there"), false),
            ("its own", &newer, true),
            ("repeated", &newer, false),
            ("overtaken", &older, false),
            ("the next", &replica.request(&id, "here"), true),
        ] {
            assert_eq!(verifier.accepts(request, "here", &members), expected, "{case}");
        }
    }
}
