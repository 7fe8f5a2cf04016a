//! How a rule's requests are sent to its backends.

use serde::{Deserialize, Serialize};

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
}
