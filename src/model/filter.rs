//! What a rule does to a request and its response. Each filter has a file in `proxy/forward/http/filters`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::BackendRef;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Filter {
    RequestHeaders(HeaderChanges),
    ResponseHeaders(HeaderChanges),
    Redirect(Redirect),
    /// To the same URL on port 443, with a status that keeps the method.
    HttpsRedirect,
    Rewrite {
        hostname: Option<String>,
        path: Option<PathChange>,
    },
    Mirror {
        backend: BackendRef,
        numerator: u32,
        denominator: u32,
    },
    Cors(Cors),
    /// Sends the request to the Kubernetes API.
    ApiServer(ApiServerMode),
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
    /// A browser's preflight must be answered before any filter redirects or mirrors it.
    pub fn sort(filters: &mut [Self]) {
        filters.sort_by_key(|filter| !matches!(filter, Self::Cors(_)));
    }

    pub fn mirror(&self) -> Option<&BackendRef> {
        if let Self::Mirror { backend, .. } = self { Some(backend) } else { None }
    }
}
