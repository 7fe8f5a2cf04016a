//! Cross-origin resource sharing, as ingress-nginx does it.

use hyper::header::{ACCESS_CONTROL_ALLOW_ORIGIN, HeaderMap, HeaderValue, ORIGIN, VARY};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};

use super::headers;
use crate::model::filter::FixedCors;
use crate::proxy::forward::http::reply::{self, Reply};

pub fn answer_preflight(cors: &FixedCors, head: &Parts) -> Option<Reply> {
    (head.method == Method::OPTIONS && allowed_origin(cors, head).is_some())
        .then(|| reply::own(StatusCode::NO_CONTENT, String::new()))
}

pub fn apply(cors: &FixedCors, head: &Parts, response: &mut HeaderMap) {
    if let Some(origin) = allowed_origin(cors, head) {
        response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers::set(&cors.headers, response);
    }
    if cors.origins.is_some() {
        response.append(VARY, HeaderValue::from_static("Origin"));
    }
}

/// A `*` is sent as it is, so that browsers give no other site the user's credentials.
fn allowed_origin(cors: &FixedCors, head: &Parts) -> Option<HeaderValue> {
    let Some(allowed) = &cors.origins else { return Some(HeaderValue::from_static("*")) };
    let origin = head.headers.get(ORIGIN)?;
    let own = origin.to_str().ok()?.to_ascii_lowercase();
    let is_label =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let admits = |pattern: &String| match pattern.split_once('*') {
        Some((start, end)) => own.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)).is_some_and(is_label),
        None => *pattern == own,
    };
    allowed.iter().any(admits).then(|| origin.clone())
}
