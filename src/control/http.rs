//! The HTTP client for both APIs: timeouts, authentication, and errors that are safe to show.

use std::time::{Duration, SystemTime};

use jiff::fmt::rfc2822::DateTimeParser;
use parking_lot::Mutex;
use reqwest::header::RETRY_AFTER;
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::token::{Bearer, ClientGrant};
use super::{Error, tls};
use crate::model::{quote, shorten, with_causes};
use crate::runtime::metrics;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(15);
/// A token keeps the scopes that it was issued with, so one that lacks a scope is replaced this soon.
const INCOMPLETE_TOKEN_LIFETIME: Duration = Duration::from_secs(5);

pub struct Http {
    client: Client,
    base: Url,
    bearer: Bearer,
    /// What the last token lacks. Empty if the server does not say which scopes a token has.
    missing_scopes: Mutex<Vec<&'static str>>,
}

#[derive(Deserialize)]
struct TokenReply {
    access_token: SecretString,
    expires_in: Option<u32>,
    #[serde(default)]
    scope: String,
}

pub struct ApiReply {
    url: String,
    body: String,
}

impl ApiReply {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        // The error leaves out the body and serde's message, because they may contain a key.
        serde_json::from_str(&self.body)
            .map_err(|_| Error::NotFound(format!("{} (the reply is not in its format)", self.url)))
    }
}

impl Http {
    pub fn new(base: &str, ca: Option<&str>, bearer: Bearer) -> Result<Self, Error> {
        let url = Url::parse(base).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let base = url.ok_or_else(|| Error::Unusable(format!("{} is not a URL; write https://<host>", quote(base))))?;
        let mut builder = Client::builder()
            .user_agent(concat!("tailport/", env!("CARGO_PKG_VERSION")))
            .timeout(TIMEOUT)
            .redirect(Policy::none()); // a redirect could send the client secret to another host
        if let Some(pem) = ca {
            builder = builder.tls_backend_preconfigured(tls::trusting(pem).map_err(Error::Unusable)?);
        }
        let client = builder.build().map_err(|error| Error::Unusable(with_causes(&error)))?;
        Ok(Self { client, base, bearer, missing_scopes: Mutex::default() })
    }

    pub fn missing_scopes(&self) -> Vec<&'static str> {
        self.missing_scopes.lock().clone()
    }

    /// Each part of `path` is escaped, so an id cannot select another endpoint.
    fn url(&self, path: &[&str]) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("api").extend(path);
        }
        url
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.client.request(method, self.url(path))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, Error> {
        self.authorized(|| self.request(Method::GET, path)).await?.parse()
    }

    /// Reads a page beside the API, without the credentials.
    pub async fn get_public<T: DeserializeOwned>(&self, page: &str) -> Result<T, Error> {
        let url = format!("{}/{page}", self.base.as_str().trim_end_matches('/'));
        Self::exchange(self.client.get(url), &SecretString::default()).await?.parse()
    }

    /// Tailscale leaves some fields of a device out, unless they are asked for.
    pub async fn get_all_fields<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, Error> {
        let request = || {
            let mut url = self.url(path);
            url.set_query(Some("fields=all"));
            self.client.get(url)
        };
        self.authorized(request).await?.parse()
    }

    pub async fn put(&self, path: &[&str], body: &(impl Serialize + Sync)) -> Result<(), Error> {
        self.authorized(|| self.request(Method::PUT, path).json(body)).await.map(drop)
    }

    pub async fn patch(&self, path: &[&str], body: &(impl Serialize + Sync)) -> Result<(), Error> {
        self.authorized(|| self.request(Method::PATCH, path).json(body)).await.map(drop)
    }

    pub async fn post(&self, path: &[&str], body: &(impl Serialize + Sync)) -> Result<ApiReply, Error> {
        self.authorized(|| self.request(Method::POST, path).json(body)).await
    }

    pub async fn delete(&self, path: &[&str]) -> Result<(), Error> {
        self.authorized(|| self.request(Method::DELETE, path)).await.map(drop)
    }

    async fn authorized(&self, request: impl Fn() -> RequestBuilder) -> Result<ApiReply, Error> {
        let send = |token: SecretString| {
            let request = request().bearer_auth(token.expose_secret());
            async move { self.send(request, &token).await }
        };
        let (grant, cache) = match &self.bearer {
            Bearer::Fixed(token) => return send(token.clone()).await,
            Bearer::Granted(grant, cache) => (grant, cache),
        };
        match send(cache.get(self.fetch_token(grant)).await?).await {
            // The server has not acted on the request, so it is safe to send again.
            Err(Error::Unauthorized(_)) => {
                cache.discard().await;
                send(cache.get(self.fetch_token(grant)).await?).await
            }
            // The user may add the missing permission, and only a new token has it.
            Err(Error::Forbidden(reason)) => {
                cache.discard().await;
                Err(Error::Forbidden(reason))
            }
            outcome => outcome,
        }
    }

    async fn fetch_token(&self, grant: &ClientGrant) -> Result<(SecretString, Duration), Error> {
        let (endpoint, client_id, field, credential) = match grant {
            ClientGrant::OAuth { client_id, client_secret } => {
                ("token", client_id, "client_secret", client_secret.clone())
            }
            ClientGrant::Federated { client_id, audience, identity_tokens } => {
                let token = identity_tokens(audience.clone()).await.map_err(Error::Unusable)?;
                ("token-exchange", client_id, "jwt", token)
            }
        };
        let form =
            [("grant_type", "client_credentials"), ("client_id", client_id), (field, credential.expose_secret())];
        let request = self.request(Method::POST, &["v2", "oauth", endpoint]).form(&form);
        let TokenReply { access_token, expires_in, scope } = match self.send(request, &credential).await {
            Err(Error::Rejected(reason) | Error::Forbidden(reason)) => return Err(Error::Unauthorized(reason)),
            reply => reply?.parse()?,
        };
        let missing = missing_scopes(&scope);
        let lifetime = if missing.is_empty() {
            Duration::from_secs(expires_in.unwrap_or(3600).into())
        } else {
            INCOMPLETE_TOKEN_LIFETIME
        };
        *self.missing_scopes.lock() = missing;
        Ok((access_token, lifetime))
    }

    /// `secret` is the request's credential. It is removed from errors, in case the server quotes it.
    async fn send(&self, request: RequestBuilder, secret: &SecretString) -> Result<ApiReply, Error> {
        let reply = Self::exchange(request, secret).await;
        let outcome = match &reply {
            Ok(_) => "ok",
            Err(Error::Unavailable { throttled: true, .. }) => "throttled",
            Err(Error::Unavailable { .. }) => "unavailable",
            Err(_) => "refused",
        };
        metrics::count_call("control", outcome);
        reply
    }

    async fn exchange(request: RequestBuilder, secret: &SecretString) -> Result<ApiReply, Error> {
        let unreachable = |error: reqwest::Error| {
            if error.is_builder() {
                return Error::Unusable(
                    "a value holds characters that cannot be sent; check it for line breaks".to_owned(),
                );
            }
            Error::Unavailable { reason: with_causes(&error), throttled: false, retry_after: None }
        };
        let response = request.send().await.map_err(unreachable)?;
        let (status, url) = (response.status(), response.url().to_string());
        let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
        let body = response.text().await.map_err(unreachable)?;
        if status.is_success() {
            return Ok(ApiReply { url, body });
        }
        let reason = format!("{} {}", status.as_u16(), redact(&message_in(&body), secret));
        let about_tags = reason.contains("requested tags") || reason.contains("assign tag");
        Err(match status {
            StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN if about_tags => Error::TagsRefused(reason),
            StatusCode::UNAUTHORIZED => Error::Unauthorized(reason),
            StatusCode::FORBIDDEN => Error::Forbidden(reason),
            StatusCode::NOT_FOUND => Error::NotFound(format!("{url} ({reason})")),
            _ if status.is_redirection() => Error::NotFound(format!("{url} ({status})")),
            StatusCode::TOO_MANY_REQUESTS => Error::Unavailable { reason, throttled: true, retry_after },
            _ if status.is_server_error() => {
                Error::Unavailable { reason, throttled: retry_after.is_some(), retry_after }
            }
            _ => Error::Rejected(reason),
        })
    }
}

/// `granted` is separated by spaces. `all`, and the older scope `devices`, include both scopes that are needed.
fn missing_scopes(granted: &str) -> Vec<&'static str> {
    let granted: Vec<_> = granted.split_whitespace().collect();
    let has = |scope: &str| granted.is_empty() || [scope, "all", "devices"].iter().any(|name| granted.contains(name));
    ["auth_keys", "devices:core"].into_iter().filter(|scope| !has(scope)).collect()
}

/// The server's error message. Each server puts it in a different field.
fn message_in(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    ["message", "error_description", "detail", "error"]
        .iter()
        .find_map(|field| json[field].as_str())
        .unwrap_or(body)
        .to_owned()
}

fn redact(message: &str, secret: &SecretString) -> String {
    let message = message.replace(secret.expose_secret(), "[secret]");
    let words = message
        .split_whitespace()
        .map(|word| if word.contains("tskey-") || word.contains("hskey-") { "[secret]" } else { word });
    shorten(&words.collect::<Vec<_>>().join(" "), 300)
}

/// The header is a number of seconds, or a date.
fn parse_retry_after(value: &str) -> Option<Duration> {
    let until_date =
        || SystemTime::from(DateTimeParser::new().parse_timestamp(value).ok()?).duration_since(SystemTime::now()).ok();
    Some(value.trim().parse().map(Duration::from_secs).ok().or_else(until_date)?.min(MAX_RETRY_AFTER))
}
