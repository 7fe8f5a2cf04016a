//! How a rule's requests are sent to its backends.

use serde::{Deserialize, Serialize};

use super::checks::AccessSecret;
use super::{AppProtocol, Pattern};

/// What an Ingress says about its backends, in place of their Services.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BackendOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<AppProtocol>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<ProxyTls>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connect_seconds: Option<u32>,
    /// How long a backend may take no more of the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub send_seconds: Option<u32>,
    /// How long it may send no more of its reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_seconds: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyTls {
    /// The name that the certificate needs. None for the backend's own.
    pub name: Option<String>,
    pub sends_name: bool,
    /// None to verify no more than any other route does.
    pub authorities: Option<AccessSecret>,
    /// How many intermediate certificates a chain may have.
    pub depth: usize,
    pub only_tls13: bool,
}

/// Which requests go to a rule's second backend, whatever the weights say.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Canary {
    pub header: Option<String>,
    /// None for the words `always` and `never`, which the cookie has too.
    pub value: Option<Pattern>,
    pub cookie: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retry {
    pub codes: Vec<u16>,
    /// Besides the first.
    pub attempts: u32,
    pub backoff_millis: u64,
    /// For each attempt.
    pub timeout_millis: Option<u64>,
}

/// Keeps a client with one endpoint, by a value that the client sends back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionPersistence {
    /// Of the cookie, or of the header.
    pub name: String,
    /// None for a header.
    pub cookie: Option<SessionCookie>,
    /// How long a session lasts.
    pub seconds: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionCookie {
    pub path: String,
    /// Whether it outlasts the browser.
    pub permanent: bool,
    /// Further attributes, each after `; `.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub attributes: String,
}
