//! What a rule does to a request and its response. Each filter has a file in `proxy/forward/http/filters`.

use std::num::NonZeroU32;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::checks::{AccessSecret, ClientCertificate, ExternalAuth, SourceRanges};
use super::{BackendRef, digest};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Filter {
    RequestHeaders(HeaderChanges),
    ResponseHeaders(HeaderChanges),
    Redirect(Redirect),
    /// To the same URL on port 443, with a status that keeps the method.
    HttpsRedirect,
    /// The URL can have variables.
    RedirectTo {
        url: String,
        status: u16,
    },
    Rewrite {
        hostname: Option<String>,
        path: Option<PathChange>,
    },
    Mirror {
        backend: BackendRef,
        numerator: u32,
        denominator: u32,
    },
    /// Sets `X-Forwarded-Prefix`. It can have variables.
    ForwardedPrefix(String),
    Cors(Cors),
    FixedCors(FixedCors),
    /// In bytes.
    BodyLimit(u64),
    RateLimit(RateLimit),
    SourceRanges(SourceRanges),
    ClientCertificate(Box<ClientCertificate>),
    BasicAuth {
        passwords: AccessSecret,
        realm: String,
    },
    ExternalAuth(Box<ExternalAuth>),
    /// Sends the request to the Kubernetes API.
    ApiServer(ApiServerMode),
    /// Answers DNS queries for the group's domains. It is the whole of a TCP or UDP rule.
    Dns,
    /// Lists the routes that the caller can open.
    StartPage,
    /// Stands for a filter or field that tailport does not have. It could be an access check, so its rule admits nobody.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeaderChanges {
    pub set: Vec<Header>,
    pub add: Vec<Header>,
    pub remove: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub name: String,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Redirect {
    pub scheme: Option<String>,
    pub hostname: Option<String>,
    pub port: Option<u16>,
    pub path: Option<PathChange>,
    pub status: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PathChange {
    Whole(String),
    /// Replaces the prefix that the rule matched. It has no slash at its end.
    Prefix(String),
    /// Both can name the groups of the rule's regular expression.
    Groups {
        path: String,
        query: NewQuery,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewQuery {
    pub text: String,
    /// Whether the client's query follows.
    pub keeps_old: bool,
}

/// CORS as ingress-nginx has it: every allowed origin gets the same headers, and every OPTIONS request is a preflight.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FixedCors {
    /// In lower case. A `*` in one stands for one label. None for every origin.
    pub origins: Option<Vec<String>>,
    pub headers: Vec<Header>,
}

/// For each client's address, over all rules of a source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RateLimit {
    pub per_second: Option<NonZeroU32>,
    pub per_minute: Option<NonZeroU32>,
    /// How many times its rate a client may be ahead.
    pub burst: u32,
    pub at_once: Option<NonZeroU32>,
    pub exempt: Vec<IpNet>,
}

/// The fields are those of Gateway API.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Cors {
    pub allow_origins: Vec<String>,
    pub allow_credentials: bool,
    pub allow_methods: Vec<String>,
    pub allow_headers: Vec<String>,
    pub expose_headers: Vec<String>,
    pub max_age: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApiServerMode {
    #[default]
    Auth,
    NoAuth,
}

impl Filter {
    /// A browser's preflight has no credentials, so it is answered first. Then the caller is checked, before any filter
    /// redirects or mirrors the request.
    pub fn sort(filters: &mut [Self]) {
        filters.sort_by_key(|filter| (!matches!(filter, Self::Cors(_)), !filter.is_check()));
    }

    /// Whether it keeps some callers out.
    pub fn is_check(&self) -> bool {
        matches!(
            self,
            Self::SourceRanges(_) | Self::ClientCertificate(_) | Self::BasicAuth { .. } | Self::ExternalAuth(_)
        )
    }

    /// Equal checks have the same id. It has 53 bits, which any reader of JSON keeps.
    pub fn check_id(&self) -> Option<u64> {
        self.is_check().then(|| digest(&[&serde_json::json!(self).to_string()]) >> 11)
    }

    /// A mirror, or the server of a check.
    pub fn backend(&self) -> Option<&BackendRef> {
        if let Self::ExternalAuth(auth) = self { auth.server.as_ref() } else { self.mirror() }
    }

    pub fn secret(&self) -> Option<&AccessSecret> {
        match self {
            Self::BasicAuth { passwords, .. } => Some(passwords),
            Self::ClientCertificate(check) => Some(&check.authorities),
            _ => None,
        }
    }

    pub fn mirror(&self) -> Option<&BackendRef> {
        if let Self::Mirror { backend, .. } = self { Some(backend) } else { None }
    }
}
