//! Cross-origin resource sharing.

use hyper::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, HeaderMap, HeaderValue, ORIGIN, VARY,
};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};

use crate::model::filter::Cors;
use crate::model::port::is_within;
use crate::proxy::forward::headers;
use crate::proxy::forward::http::reply::{self, Reply};

const DEFAULT_MAX_AGE: u32 = 5;

pub fn answer_preflight(head: &Parts) -> Option<Reply> {
    is_preflight(head).then(|| reply::own(StatusCode::NO_CONTENT, String::new()))
}

/// Whether a browser asks for permission.
fn is_preflight(head: &Parts) -> bool {
    head.method == Method::OPTIONS
        && head.headers.contains_key(ORIGIN)
        && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

/// The headers for a request's response. For an origin that is not allowed there are none.
fn permissions(cors: &Cors, head: &Parts) -> HeaderMap {
    let mut granted = HeaderMap::new();
    let is_allowed = |origin: &&HeaderValue| {
        origin.to_str().is_ok_and(|origin| cors.allow_origins.iter().any(|pattern| admits(pattern, origin)))
    };
    let Some(origin) = head.headers.get(ORIGIN).filter(is_allowed) else { return granted };
    // Browsers ignore a `*` in a request with credentials, so what the browser asked for is repeated in its place.
    let list = |names: &[String], asked: Option<&HeaderValue>| match names {
        [] => None,
        _ if names.iter().any(|name| name == "*") => asked.cloned(),
        _ => names.join(", ").try_into().ok(),
    };
    let all = HeaderValue::from_static("*");
    let mut entries = vec![
        (ACCESS_CONTROL_ALLOW_ORIGIN, Some(origin.clone())),
        (ACCESS_CONTROL_ALLOW_CREDENTIALS, cors.allow_credentials.then(|| HeaderValue::from_static("true"))),
        (ACCESS_CONTROL_EXPOSE_HEADERS, list(&cors.expose_headers, Some(&all).filter(|_| !cors.allow_credentials))),
    ];
    if is_preflight(head) {
        entries.extend([
            (ACCESS_CONTROL_ALLOW_METHODS, list(&cors.allow_methods, head.headers.get(ACCESS_CONTROL_REQUEST_METHOD))),
            (ACCESS_CONTROL_ALLOW_HEADERS, list(&cors.allow_headers, head.headers.get(ACCESS_CONTROL_REQUEST_HEADERS))),
            (ACCESS_CONTROL_MAX_AGE, Some(cors.max_age.unwrap_or(DEFAULT_MAX_AGE).into())),
        ]);
    }
    granted.extend(entries.into_iter().filter_map(|(name, value)| Some((name, value?))));
    granted
}

/// The filter decides alone, so the backend's own permissions are removed.
pub fn apply(cors: &Cors, head: &Parts, response: &mut HeaderMap) {
    headers::remove_if(response, |name| name.starts_with("access-control-"));
    response.extend(permissions(cors, head));
    response.append(VARY, HeaderValue::from_static("Origin"));
}

fn admits(pattern: &str, origin: &str) -> bool {
    let (pattern, origin) = (pattern.to_ascii_lowercase(), origin.to_ascii_lowercase());
    pattern == "*"
        || parts_of(&pattern).zip(parts_of(&origin)).is_some_and(
            |([scheme, names, port], [own_scheme, name, own_port])| {
                (scheme, port) == (own_scheme, own_port) && is_within(name, names)
            },
        )
}

/// An origin's scheme, name and port.
fn parts_of(origin: &str) -> Option<[&str; 3]> {
    let (scheme, authority) = origin.split_once("://")?;
    let (name, port) = authority.rsplit_once(':').unwrap_or((authority, if scheme == "https" { "443" } else { "80" }));
    Some([scheme, name, port])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_needs_the_same_scheme_and_port() {
        for (pattern, origin, expected) in [
            ("*", "null", true),
            ("https://a.test", "https://A.test:443", true),
            ("https://*.a.test", "https://c.b.a.test", true),
            ("https://*.a.test", "https://a.test", false),
            ("https://*.a.test", "https://b.a.test.evil.test", false),
            ("https://a.test", "http://a.test", false),
            ("https://a.test", "https://a.test:8443", false),
            ("https://a.test", "null", false),
        ] {
            assert_eq!(admits(pattern, origin), expected, "{pattern} {origin}");
        }
    }
}
