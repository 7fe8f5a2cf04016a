//! What the tailnet policy lets a caller do with the Kubernetes API. The rules are those of Tailscale's own proxy.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use hyper::http::request::Parts;
use serde::Deserialize;
use serde_json::Value;
use strsim::damerau_levenshtein;

use super::session;
use crate::model::{ApiServerMode, Caller};

const CAPABILITY: &str = "tailscale.com/cap/kubernetes";
/// Older policies have this name. It counts only for groups, and only without the other.
const OLD_CAPABILITY: &str = "https://tailscale.com/cap/kubernetes";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApiDenial {
    InvalidGrant,
    SessionMustBeRecorded,
    NoRecorder,
    Impersonation,
}

impl ApiDenial {
    pub fn message(self) -> &'static str {
        match self {
            Self::InvalidGrant => {
                "Your grant of tailscale.com/cap/kubernetes cannot be read, or has a misspelt or misplaced enforceRecorder. Correct it in the tailnet policy."
            }
            Self::SessionMustBeRecorded => {
                "Your grant has enforceRecorder, and only a binary WebSocket or SPDY session at a plain path can be recorded."
            }
            Self::NoRecorder => {
                "Your grant has enforceRecorder, but no recorder that exists. Correct it in the tailnet policy."
            }
            Self::Impersonation => {
                "Requests run as your tailnet identity, and cannot impersonate another. Remove --as and its related flags."
            }
        }
    }
}

/// One value of the capability. Its keys are in lower case.
#[derive(Deserialize)]
struct ApiGrant {
    impersonate: Option<Impersonate>,
    #[serde(rename = "recorderaddrs")]
    recorders: Option<Vec<SocketAddr>>,
    #[serde(rename = "enforcerecorder")]
    enforces_recorder: Option<bool>,
    #[serde(rename = "enableevents")]
    enables_events: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl ApiGrant {
    /// Ignoring a misspelt or misplaced `enforceRecorder` would allow sessions that nobody records.
    fn has_typo(&self) -> bool {
        let misplaced = self.impersonate.iter().flat_map(|inner| inner.others.keys());
        self.others
            .keys()
            .chain(misplaced)
            .any(|key| key.contains("enforce") || damerau_levenshtein(key, "enforcerecorder") <= 2)
    }
}

#[derive(Deserialize)]
struct Impersonate {
    groups: Option<Vec<String>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// What a caller's grants ask to have recorded.
pub struct Policy {
    pub recorders: Vec<SocketAddr>,
    pub is_enforced: bool,
    pub has_events: bool,
}

/// Returns the caller's Kubernetes groups and what to record, if the request may go on.
pub fn authorize(mode: ApiServerMode, head: &Parts, caller: &Caller) -> Result<(BTreeSet<String>, Policy), ApiDenial> {
    let mut grants = read(caller, CAPABILITY)?;
    let policy = Policy {
        recorders: grants.iter().filter_map(|grant| grant.recorders.clone()).flatten().collect(),
        is_enforced: grants.iter().any(|grant| grant.enforces_recorder == Some(true)),
        has_events: grants.iter().any(|grant| grant.enables_events == Some(true)),
    };
    if policy.is_enforced && policy.recorders.is_empty() {
        return Err(ApiDenial::NoRecorder);
    } else if policy.is_enforced && session::may_be(head) && session::of(head).is_none() {
        return Err(ApiDenial::SessionMustBeRecorded);
    } else if mode != ApiServerMode::Auth {
        return Ok((BTreeSet::new(), policy));
    }
    if head.headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
        return Err(ApiDenial::Impersonation);
    }
    if grants.is_empty() {
        grants = read(caller, OLD_CAPABILITY)?;
    }
    let granted: BTreeSet<_> = grants.into_iter().filter_map(|grant| grant.impersonate?.groups).flatten().collect();
    Ok((if granted.is_empty() { caller.tags.iter().cloned().collect() } else { granted }, policy))
}

fn read(caller: &Caller, capability: &str) -> Result<Vec<ApiGrant>, ApiDenial> {
    let values = caller.capabilities.get(capability).into_iter().flatten().flatten().filter(|value| !value.is_null());
    let parse = |value| ApiGrant::deserialize(with_lower_case_keys(value)).ok().filter(|grant| !grant.has_typo());
    values.map(|value| parse(value).ok_or(ApiDenial::InvalidGrant)).collect()
}

/// Go ignores the case of keys, so a policy that works with Tailscale's proxy may have any.
fn with_lower_case_keys(value: &Value) -> Value {
    let Value::Object(fields) = value else { return value.clone() };
    fields.iter().map(|(key, value)| (key.to_ascii_lowercase(), with_lower_case_keys(value))).collect()
}

#[cfg(test)]
mod tests {
    use hyper::Request;
    use serde_json::json;

    use super::*;

    const PODS: &str = "/api/v1/namespaces/a/pods";

    fn caller(capability: &str, grants: &Value) -> Caller {
        let capabilities = [(capability.to_owned(), grants.as_array().cloned())].into();
        Caller { tags: vec!["tag:ci".into()], capabilities, ..Caller::default() }
    }

    fn head(path: &str) -> Parts {
        Request::get(path).body(()).unwrap().into_parts().0
    }

    #[test]
    fn what_must_be_recorded_and_cannot_be_is_refused_in_both_modes() {
        let (enforce, recorder) = (json!({"enforceRecorder": true}), json!({"recorderAddrs": ["100.64.0.9:80"]}));
        let (session, request) = (Some(ApiDenial::SessionMustBeRecorded), Some(ApiDenial::NoRecorder));
        let invalid = Some(ApiDenial::InvalidGrant);
        for (grants, for_sessions, for_others) in [
            (json!([recorder, {"enableEvents": true, "enforceRecorder": false}]), None, None),
            (json!([recorder, enforce]), session, None),
            (json!([recorder, {"EnforceRecorder": true}]), session, None),
            (json!([recorder, enforce, {"enableEvents": true}]), session, None),
            (json!([enforce, {"recorder": ["tag:recorder"]}]), request, request),
            (json!([{"enforceRecorder": "true"}]), invalid, invalid),
            (json!([recorder, {"enforceRecoder": true}]), invalid, invalid),
            (json!([recorder, {"enforce_recording": true}]), invalid, invalid),
            (json!([recorder, {"impersonate": enforce}]), invalid, invalid),
            (json!([recorder, {"comment": "enforced elsewhere"}]), None, None),
        ] {
            let sessions = [
                "/app/exec?command=sh",
                "/app/attach",
                "/app/%65xec",
                "%2Fapp%2fexec",
                "//app/exec/",
                "/app/log/../exec",
            ];
            let others = ["", "/exec", "/app/log?container=exec", "/app/portforward"];
            let cases =
                sessions.map(|rest| (rest, for_sessions)).into_iter().chain(others.map(|rest| (rest, for_others)));
            for (rest, expected) in cases {
                for mode in [ApiServerMode::Auth, ApiServerMode::NoAuth] {
                    let outcome = authorize(mode, &head(&format!("{PODS}{rest}")), &caller(CAPABILITY, &grants));
                    assert_eq!(outcome.err(), expected, "{grants} {rest}");
                }
            }
        }
    }

    #[test]
    fn tags_are_groups_only_if_no_grant_names_a_group() {
        for (capability, grants, expected) in [
            (CAPABILITY, Value::Null, "tag:ci"),
            (CAPABILITY, json!([{"impersonate": {"groups": []}}, {}]), "tag:ci"),
            (CAPABILITY, json!([{"impersonate": {"groups": ["B"]}}, {"Impersonate": {"Groups": ["A", "B"]}}]), "A B"),
            (OLD_CAPABILITY, json!([{"impersonate": {"groups": ["old"]}}]), "old"),
        ] {
            let (groups, _) = authorize(ApiServerMode::Auth, &head(PODS), &caller(capability, &grants)).unwrap();
            assert_eq!(Vec::from_iter(groups).join(" "), expected);
        }
    }

    #[test]
    fn a_caller_can_impersonate_only_with_its_own_credentials() {
        for name in ["impersonate-user", "impersonate-group", "impersonate-uid", "impersonate-extra-scopes"] {
            let mut head = head(PODS);
            head.headers.insert(name, "admin".parse().unwrap());
            let denial = |mode| authorize(mode, &head, &Caller::default()).err();
            assert_eq!(
                [denial(ApiServerMode::Auth), denial(ApiServerMode::NoAuth)],
                [Some(ApiDenial::Impersonation), None]
            );
        }
    }
}
