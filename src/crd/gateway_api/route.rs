//! The spec of a route. One type serves all five kinds, since their fields never clash.

use serde::{Deserialize, Serialize};

use super::{Reference, Unknown};
use crate::model::filter::{Cors, HeaderChanges};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RouteSpec {
    pub parent_refs: Vec<Reference>,
    pub hostnames: Vec<String>,
    pub rules: Vec<RuleSpec>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RuleSpec {
    pub name: Option<String>,
    pub matches: Vec<MatchSpec>,
    pub filters: Vec<FilterSpec>,
    pub backend_refs: Vec<BackendSpec>,
    pub timeouts: Timeouts,
    pub retry: Option<Extended<RetrySpec>>,
    pub session_persistence: Option<Extended<SessionSpec>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MatchSpec {
    pub path: Option<Comparison>,
    pub method: Option<Method>,
    pub headers: Vec<Comparison>,
    pub query_params: Vec<Comparison>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Comparison {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub name: String,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Method {
    Http(String),
    Grpc {
        #[serde(rename = "type")]
        kind: Option<String>,
        service: Option<String>,
        method: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackendSpec {
    #[serde(flatten)]
    pub reference: Reference,
    pub weight: Option<u32>,
    #[serde(default)]
    pub filters: Vec<FilterSpec>,
    /// It comes after `reference`, which takes its own fields first.
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Timeouts {
    pub request: Option<String>,
    pub backend_request: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RetrySpec {
    pub codes: Vec<u16>,
    pub attempts: Option<u32>,
    pub backoff: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionSpec {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub absolute_timeout: Option<String>,
    /// Gateway API 1.6 has the alias, and `sessionName`.
    #[serde(alias = "cookieConfig")]
    pub cookie: Option<CookieSpec>,
    pub header: Option<Reference>,
    pub session_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CookieSpec {
    pub name: Option<String>,
    pub path: Option<String>,
    pub lifetime_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FilterSpec {
    #[serde(rename = "type")]
    pub kind: String,
    pub request_header_modifier: Option<Extended<HeaderChanges>>,
    pub response_header_modifier: Option<Extended<HeaderChanges>>,
    pub request_redirect: Option<Extended<UrlChange>>,
    pub url_rewrite: Option<Extended<UrlChange>>,
    pub request_mirror: Option<Extended<MirrorSpec>>,
    pub cors: Option<Extended<Cors>>,
    pub external_auth: Option<Extended<AuthSpec>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AuthSpec {
    pub protocol: String,
    pub backend_ref: Option<Reference>,
    pub http: Option<Extended<HttpAuthSpec>>,
    pub forward_body: Option<ForwardBody>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HttpAuthSpec {
    pub path: String,
    pub allowed_headers: Vec<String>,
    pub allowed_response_headers: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ForwardBody {
    pub max_size: u32,
}

/// Settings whose unknown fields get a warning.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extended<T> {
    #[serde(flatten)]
    pub known: T,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UrlChange {
    pub scheme: Option<String>,
    pub hostname: Option<String>,
    pub port: Option<u16>,
    pub path: Option<PathModifier>,
    pub status_code: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PathModifier {
    pub replace_full_path: Option<String>,
    pub replace_prefix_match: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MirrorSpec {
    pub backend_ref: Reference,
    pub percent: Option<u32>,
    pub fraction: Option<Fraction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fraction {
    pub numerator: u32,
    pub denominator: Option<u32>,
}

impl RouteSpec {
    /// Mirrors and the servers of checks count too.
    pub fn backend_references(&self) -> impl Iterator<Item = &Reference> {
        let of_filters = self.filters().filter_map(|filter| match (&filter.request_mirror, &filter.external_auth) {
            (Some(mirror), _) => Some(&mirror.known.backend_ref),
            (None, auth) => auth.as_ref()?.known.backend_ref.as_ref(),
        });
        self.rules.iter().flat_map(|rule| &rule.backend_refs).map(|backend| &backend.reference).chain(of_filters)
    }

    pub fn has_external_auth(&self) -> bool {
        self.filters().any(|filter| filter.external_auth.is_some())
    }

    fn filters(&self) -> impl Iterator<Item = &FilterSpec> {
        let of_backends = self.rules.iter().flat_map(|rule| &rule.backend_refs).flat_map(|backend| &backend.filters);
        self.rules.iter().flat_map(|rule| &rule.filters).chain(of_backends)
    }
}
