//! What the tailnet policy lets a caller do with the Kubernetes API. The rules are those of Tailscale's own proxy.

use std::collections::BTreeSet;

use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use crate::model::{ApiServerMode, Caller};

const CAPABILITY: &str = "tailscale.com/cap/kubernetes";
/// Older policies have this name. It counts only for groups, and only without the other.
const OLD_CAPABILITY: &str = "https://tailscale.com/cap/kubernetes";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApiDenial {
    InvalidGrant,
    SessionMustBeRecorded,
    RequestMustBeRecorded,
    Impersonation,
}

impl ApiDenial {
    pub fn message(self) -> &'static str {
        match self {
            Self::InvalidGrant => {
                "Your grant of tailscale.com/cap/kubernetes cannot be read. Correct it in the tailnet policy."
            }
            Self::SessionMustBeRecorded => {
                "Your grant has enforceRecorder, and this proxy cannot record sessions, so it refuses exec and attach."
            }
            Self::RequestMustBeRecorded => {
                "Your grant has enforceRecorder, with enableEvents or with no recorder, and this proxy cannot record requests."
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
    recorders: Option<Vec<String>>,
    #[serde(rename = "enforcerecorder")]
    enforces_recorder: Option<bool>,
    #[serde(rename = "enableevents")]
    enables_events: Option<bool>,
}

#[derive(Deserialize)]
struct Impersonate {
    groups: Option<Vec<String>>,
}

/// Returns the caller's Kubernetes groups, if the request may go on.
pub fn authorize(mode: ApiServerMode, head: &Parts, caller: &Caller) -> Result<BTreeSet<String>, ApiDenial> {
    let mut grants = read(caller, CAPABILITY)?;
    if grants.iter().any(|grant| grant.enforces_recorder == Some(true)) {
        let has_recorder = grants.iter().any(|grant| grant.recorders.as_ref().is_some_and(|all| !all.is_empty()));
        if !has_recorder || grants.iter().any(|grant| grant.enables_events == Some(true)) {
            return Err(ApiDenial::RequestMustBeRecorded);
        }
        if may_be_session(head.uri.path()) {
            return Err(ApiDenial::SessionMustBeRecorded);
        }
    }
    if mode != ApiServerMode::Auth {
        return Ok(BTreeSet::new());
    }
    if head.headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
        return Err(ApiDenial::Impersonation);
    }
    if grants.is_empty() {
        grants = read(caller, OLD_CAPABILITY)?;
    }
    let granted: BTreeSet<_> = grants.into_iter().filter_map(|grant| grant.impersonate?.groups).flatten().collect();
    Ok(if granted.is_empty() { caller.tags.iter().cloned().collect() } else { granted })
}

fn read(caller: &Caller, capability: &str) -> Result<Vec<ApiGrant>, ApiDenial> {
    let values = caller.capabilities.get(capability).into_iter().flatten().flatten().filter(|value| !value.is_null());
    values
        .map(|value| ApiGrant::deserialize(with_lower_case_keys(value)).map_err(|_| ApiDenial::InvalidGrant))
        .collect()
}

/// Go ignores the case of keys, so a policy that works with Tailscale's proxy may have any.
fn with_lower_case_keys(value: &Value) -> Value {
    let Value::Object(fields) = value else { return value.clone() };
    fields.iter().map(|(key, value)| (key.to_ascii_lowercase(), with_lower_case_keys(value))).collect()
}

/// Whether the API server, or a proxy in front of it, could take the path for a pod's `exec` or `attach`.
fn may_be_session(path: &str) -> bool {
    let path = percent_decode_str(path).decode_utf8_lossy().to_ascii_lowercase();
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    segments.iter().any(|segment| matches!(*segment, "." | ".."))
        || segments.windows(3).any(|three| matches!(three, ["pods", _, "exec" | "attach"]))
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
    fn what_must_be_recorded_is_refused_in_both_modes() {
        let (enforce, recorder) = (json!({"enforceRecorder": true}), json!({"recorderAddrs": ["100.64.0.9:80"]}));
        let (session, request) = (Some(ApiDenial::SessionMustBeRecorded), Some(ApiDenial::RequestMustBeRecorded));
        let invalid = Some(ApiDenial::InvalidGrant);
        for (grants, for_sessions, for_others) in [
            (json!([recorder, {"enableEvents": true, "enforceRecorder": false}]), None, None),
            (json!([recorder, enforce]), session, None),
            (json!([recorder, {"EnforceRecorder": true}]), session, None),
            (json!([recorder, enforce, {"enableEvents": true}]), request, request),
            (json!([enforce, {"recorder": ["tag:recorder"]}]), request, request),
            (json!([{"enforceRecorder": "true"}]), invalid, invalid),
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
            let groups = authorize(ApiServerMode::Auth, &head(PODS), &caller(capability, &grants)).unwrap();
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
