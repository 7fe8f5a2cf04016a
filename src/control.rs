//! The control server's API: Tailscale's or Headscale's. This module does not use Kubernetes.

mod credentials;
mod headscale;
mod http;
mod services;
mod tailscale;
#[cfg(test)]
mod tests;
mod tls;
mod token;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use secrecy::SecretString;

pub use credentials::{Credentials, ca_of};
pub use services::ServicesApi;

use self::credentials::ApiLogin;
use self::headscale::Headscale;
use self::http::Http;
use self::tailscale::Tailscale;
use self::token::Bearer;
use crate::model::{Device, Presence, Tags};

const TAILSCALE_API: &str = "https://api.tailscale.com";

/// Each variant needs a different fix. No message contains a key or a token.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The failure may be temporary.
    #[error("the control server's API is failing: {reason}")]
    Unavailable { reason: String, throttled: bool, retry_after: Option<Duration> },
    #[error("the control server rejects the credentials: {0}")]
    Unauthorized(String),
    #[error("the credentials lack a permission: {0}")]
    Forbidden(String),
    #[error("the control server refuses the tags: {0}")]
    TagsRefused(String),
    /// The object or the whole API does not exist. A wrong base URL gives the same reply as a missing object.
    #[error("no Tailscale or Headscale API answers at {0}")]
    NotFound(String),
    #[error("the control server refuses the request: {0}")]
    Rejected(String),
    #[error("the credentials cannot be used: {0}")]
    Unusable(String),
}

impl Error {
    /// Whether the API itself reported that a device does not exist. A redirect, a page in another format, or a 404
    /// from a reverse proxy does not count.
    pub fn is_about_a_missing_device(&self) -> bool {
        const MESSAGES: [&str; 3] = ["404 no manageable device", "404 device not found", "404 node not found"];
        matches!(self, Self::NotFound(reply) if MESSAGES.iter().any(|message| reply.contains(message)))
    }
}

pub struct KeyRequest<'a> {
    pub hostname: &'a str,
    pub tags: &'a Tags,
    pub ephemeral: bool,
    pub lifetime: Duration,
}

/// A single-use, pre-authorised key.
pub struct AuthKey {
    pub id: String,
    pub secret: SecretString,
    pub expires: Option<SystemTime>,
}

pub struct DeviceRoutes {
    pub name: String,
    pub machine_key: String,
    pub approved: BTreeSet<String>,
}

#[async_trait]
pub trait ControlPlane: Send + Sync {
    async fn create_key(&self, request: &KeyRequest<'_>) -> Result<AuthKey, Error>;
    /// Headscale 0.27 finds a key only by its secret.
    async fn revoke_key(&self, id: &str, secret: &SecretString) -> Result<(), Error>;
    async fn devices(&self) -> Result<Vec<Device>, Error>;
    async fn get_device(&self, id: &str) -> Result<Device, Error>;
    async fn send_delete(&self, id: &str) -> Result<(), Error>;
    async fn rename(&self, id: &str, name: &str) -> Result<(), Error>;
    async fn retag(&self, id: &str, tags: &Tags) -> Result<(), Error>;
    async fn routes(&self, id: &str) -> Result<DeviceRoutes, Error>;
    async fn all_routes(&self) -> Result<Vec<DeviceRoutes>, Error>;
    /// Replaces all of a device's approved routes.
    async fn approve_routes(&self, id: &str, routes: &BTreeSet<String>) -> Result<(), Error>;

    /// The name servers of each domain. None if the control server has no API for that.
    async fn split_dns(&self) -> Result<Option<BTreeMap<String, Vec<String>>>, Error>;
    /// Changes only these domains. None removes one.
    async fn set_split_dns(&self, changes: &BTreeMap<String, Option<String>>) -> Result<(), Error>;

    /// None if the control server can have no Tailscale Services.
    fn services(&self) -> Option<ServicesApi<'_>> {
        None
    }

    /// The OAuth scopes that the last token lacks.
    fn missing_scopes(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Set if the server is too old for some clients.
    fn upgrade_advice(&self) -> Option<String> {
        None
    }

    /// Reads one device. After a 404 it lists the devices, to prove that the 404 came from the real API.
    async fn device(&self, id: &str) -> Result<Option<Device>, Error> {
        match self.get_device(id).await {
            Err(Error::NotFound(_)) => Ok(self.devices().await?.into_iter().find(|device| device.id == id)),
            found => found.map(Some),
        }
    }

    /// Succeeds only if the device is gone afterwards. A 404 alone is no proof: a token that may not delete also gets
    /// it.
    async fn delete(&self, id: &str) -> Result<(), Error> {
        match self.send_delete(id).await {
            Err(Error::NotFound(_)) => match self.device(id).await? {
                None => Ok(()),
                Some(_) => Err(Error::Forbidden(format!("device {id} is listed, but deleting it answers 404"))),
            },
            deleted => deleted,
        }
    }
}

/// The kind of access that the credentials allow.
#[derive(Clone)]
pub enum ApiAccess {
    Api(Arc<dyn ControlPlane>),
    KeyOnly(SecretString),
}

/// Creates the client for these credentials. With an API key, it first asks the server which API it has.
pub async fn connect(login_server: &str, api_url: &str, credentials: Credentials) -> Result<ApiAccess, Error> {
    let Credentials { login, ca, headscale_user } = credentials;
    let http = |bearer| Http::new(&api_base(login_server, api_url), ca.as_deref(), bearer).map(Arc::new);
    match login {
        ApiLogin::AuthKey(key) => Ok(ApiAccess::KeyOnly(key)),
        ApiLogin::Client(grant) => Ok(ApiAccess::Api(Arc::new(Tailscale(http(Bearer::granted(grant))?)))),
        ApiLogin::ApiKey(key) => {
            let http = http(Bearer::Fixed(key))?;
            let v2 = Tailscale(Arc::clone(&http));
            match v2.devices().await {
                Err(Error::NotFound(_)) => {
                    Ok(ApiAccess::Api(Arc::new(Headscale { http, user: headscale_user, version: <_>::default() })))
                }
                answer => answer.map(|_| ApiAccess::Api(Arc::new(v2))),
            }
        }
    }
}

/// The URL that `/api/...` is added to.
fn api_base(login_server: &str, api_url: &str) -> String {
    let given =
        [api_url, login_server].into_iter().map(|url| url.trim().trim_end_matches('/')).find(|url| !url.is_empty());
    match given {
        None | Some("https://controlplane.tailscale.com" | "https://login.tailscale.com") => TAILSCALE_API.to_owned(),
        Some(url) => {
            ["/api/v2", "/api/v1"].iter().find_map(|suffix| url.strip_suffix(suffix)).unwrap_or(url).to_owned()
        }
    }
}

/// Parses a time that may be absent, null or empty.
fn parse_time(text: Option<&str>) -> Option<SystemTime> {
    text?.parse::<jiff::Timestamp>().ok().filter(|time| time.as_second() > 0).map(SystemTime::from)
}

fn presence(online: bool, last_seen: Option<&str>) -> Presence {
    if online { Presence::Online } else { parse_time(last_seen).map_or(Presence::Unknown, Presence::OfflineSince) }
}
