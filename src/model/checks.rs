//! The settings of the filters that check who is calling, and the Secrets that they need.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BackendRef, Caller, Pattern, SecretRef};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceRanges {
    /// Empty for every address.
    pub allow: Vec<IpNet>,
    pub deny: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientCertificate {
    pub authorities: AccessSecret,
    pub demand: Demand,
    /// How many intermediate certificates a chain may have.
    pub depth: usize,
    pub subject: Option<Pattern>,
    /// Where a client that fails is sent.
    pub error_page: Option<String>,
    /// Whether the backend gets the whole certificate.
    pub passed_on: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Demand {
    Required,
    /// A client needs none, but one that it shows must be valid.
    Optional,
    /// The backend decides.
    Nothing,
}

/// Asks a server whether a request may pass.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExternalAuth {
    /// None if the reference is invalid, so that every request fails.
    pub server: Option<BackendRef>,
    pub request: AuthRequest,
    /// The headers of the server's reply that the backend gets. None for all.
    pub response_headers: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AuthRequest {
    /// Gateway API's: the client's method and path, with some of its headers. The client gets the server's refusal.
    Copy { prefix: String, headers: Vec<String> },
    /// nginx's: one URL for all requests, with all of the client's headers.
    Subrequest(Subrequest),
}

/// Its texts can have variables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Subrequest {
    pub host: String,
    pub target: String,
    /// None if the Service's port decides.
    pub has_tls: Option<bool>,
    pub method: Option<String>,
    /// For the header `X-Auth-Request-Redirect`.
    pub redirect: String,
    /// Where a client goes after a 401.
    pub sign_in: Option<String>,
}

/// The part of a Secret that a check needs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AccessSecret {
    pub secret: SecretRef,
    pub kind: SecretKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum SecretKind {
    PasswordFile,
    PasswordMap,
    Authorities,
}

impl SourceRanges {
    /// A device has an IPv4 and an IPv6 address, and chooses which it calls from. So both count.
    pub fn admit(&self, address: IpAddr, caller: Option<&Caller>) -> bool {
        let of_device = caller.map(|caller| &caller.addresses).filter(|all| all.contains(&address));
        let is_in = |ranges: &[IpNet]| {
            let mut all = of_device.into_iter().flatten().chain([&address]);
            all.any(|one| ranges.iter().any(|range| range.contains(one)))
        };
        (self.allow.is_empty() || is_in(&self.allow)) && !is_in(&self.deny)
    }
}

impl fmt::Display for AccessSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret {}", self.secret)
    }
}
