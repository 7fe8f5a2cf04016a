//! Reads and writes one Azure network security group as a whole. This module does not use Kubernetes.
//!
//! Azure is known to enforce `If-Match` only on a write of the whole group. The group stays plain JSON, so that fields
//! and rules that tailport does not know are written back unchanged.

mod settings;
mod token;

use std::time::Duration;

use reqwest::header::{IF_MATCH, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio::time::{sleep, timeout};

pub use settings::{LoginMethod, Settings};

use self::token::Tokens;
use crate::model::{shorten, with_causes};
use crate::runtime::IdentityTokens;

const API_VERSION: &str = "2025-05-01";
const TIMEOUT: Duration = Duration::from_secs(30);
const OPERATION_TIMEOUT: Duration = Duration::from_mins(5);
const POLL: Duration = Duration::from_secs(2);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Someone else changed the group first. The caller must read it again.
    #[error("the security group changed while it was being written")]
    Superseded,
    #[error("Azure is throttling requests: {reason}")]
    Throttled { reason: String, wait: Option<Duration> },
    #[error("Azure: {0}")]
    Failed(String),
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        Self::Failed(with_causes(&error))
    }
}

pub struct SecurityGroup {
    http: reqwest::Client,
    url: Url,
    tokens: Tokens,
}

impl SecurityGroup {
    pub fn new(settings: &Settings, identity_tokens: IdentityTokens) -> Result<Self, Error> {
        let mut url = settings.group_url().map_err(Error::Failed)?;
        url.query_pairs_mut().append_pair("api-version", API_VERSION);
        let client = || reqwest::Client::builder().timeout(TIMEOUT).redirect(Policy::none());
        // The metadata service is link-local, and refuses requests that come through an HTTP proxy.
        let for_tokens = if settings.method() == LoginMethod::ManagedIdentity { client().no_proxy() } else { client() };
        Ok(Self {
            http: client().build()?,
            url,
            tokens: Tokens::new(for_tokens.build()?, settings.clone(), identity_tokens),
        })
    }

    pub async fn read(&self) -> Result<Value, Error> {
        Ok(self.send(self.http.get(self.url.clone())).await?.json().await?)
    }

    /// Writes a group that `read` returned, unless it has changed since. Waits until Azure has finished.
    pub async fn write(&self, group: &Value) -> Result<(), Error> {
        let etag = group["etag"].as_str().ok_or_else(|| Error::Failed("the security group has no ETag".to_owned()))?;
        let reply = self.send(self.http.put(self.url.clone()).header(IF_MATCH, etag).json(group)).await?;
        let header = |name| reply.headers().get(name)?.to_str().ok()?.parse::<Url>().ok();
        let Some(operation) = header("azure-asyncoperation").or_else(|| header("location")) else { return Ok(()) };
        if operation.origin() != self.url.origin() {
            return Err(Error::Failed("the operation's URL is on another host, which gets no token".to_owned()));
        }
        let followed = timeout(OPERATION_TIMEOUT, self.follow(operation, retry_after(&reply))).await;
        followed.map_err(|_| Error::Failed("the write has not finished in five minutes".to_owned()))?
    }

    async fn follow(&self, operation: Url, mut pause: Option<Duration>) -> Result<(), Error> {
        loop {
            sleep(pause.unwrap_or(POLL)).await;
            let reply = match self.send(self.http.get(operation.clone())).await {
                Err(Error::Throttled { wait, .. }) => {
                    pause = wait;
                    continue;
                }
                reply => reply?,
            };
            pause = retry_after(&reply);
            let accepted = reply.status() == StatusCode::ACCEPTED;
            let body: Value = reply.json().await.unwrap_or_default();
            match body["status"].as_str() {
                Some("Canceled") => return Err(Error::Superseded),
                Some("Failed") => return Err(Error::Failed(explain(&body))),
                Some("Succeeded") => return Ok(()),
                None if !accepted => return Ok(()),
                _ => {}
            }
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let token = self.tokens.current().await?;
        let outcome = checked(request.bearer_auth(token.expose_secret()).send().await?).await;
        if matches!(outcome, Err(Error::Failed(_))) {
            self.tokens.discard().await;
        }
        outcome
    }
}

async fn checked(reply: Response) -> Result<Response, Error> {
    let (status, wait) = (reply.status(), retry_after(&reply));
    if status.is_success() {
        return Ok(reply);
    }
    let reason = format!("{} {}", status.as_u16(), explain(&reply.json().await.unwrap_or_default()));
    Err(match status {
        StatusCode::PRECONDITION_FAILED => Error::Superseded,
        _ if status == StatusCode::TOO_MANY_REQUESTS || wait.is_some() => Error::Throttled { reason, wait },
        _ => Error::Failed(reason),
    })
}

/// Extracts the error message from a reply of Resource Manager or of a token service.
fn explain(body: &Value) -> String {
    let parts = [&body["error"]["code"], &body["error"]["message"], &body["error_description"], &body["message"]];
    shorten(&parts.into_iter().filter_map(Value::as_str).collect::<Vec<_>>().join(": "), 400)
}

fn retry_after(reply: &Response) -> Option<Duration> {
    let seconds = reply.headers().get(RETRY_AFTER)?.to_str().ok()?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds).clamp(Duration::from_secs(1), MAX_RETRY_AFTER))
}
