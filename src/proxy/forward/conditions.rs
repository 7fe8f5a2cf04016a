//! A match's conditions besides its host and its path.

use hyper::header::{HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use super::headers;
use crate::model::port::RequestMatch;
use crate::model::sending::Canary;
use crate::model::{PathMatch, ValueMatch};

/// `path` is one reading of the request's path.
pub fn fulfils(by: &RequestMatch, head: &Parts, path: &[u8]) -> bool {
    fits_path(by, path) && fits_head(by, head)
}

/// For what the path's start does not decide.
pub fn fits_path(by: &RequestMatch, path: &[u8]) -> bool {
    by.last_segment.as_ref().is_none_or(|last| path.rsplit(|byte| *byte == b'/').next() == Some(last.as_bytes()))
        && match &by.path {
            PathMatch::Pattern(pattern) => pattern.matches(path),
            PathMatch::Leading(pattern) => pattern.matches(path),
            _ => true,
        }
}

/// None if the request leaves it to the weights.
pub fn wants_canary(Canary { header, value, cookie }: &Canary, request: &HeaderMap) -> Option<bool> {
    let by_word = |word: &[u8]| (word == b"always" || word == b"never").then_some(word == b"always");
    let by_header = header.as_ref().and_then(|name| request.get(name)).and_then(|sent| match value {
        Some(wanted) => wanted.matches(sent.as_bytes()).then_some(true),
        None => by_word(sent.as_bytes()),
    });
    by_header.or_else(|| by_word(headers::cookie(request, cookie.as_ref()?)?))
}

pub fn fits_head(by: &RequestMatch, head: &Parts) -> bool {
    let RequestMatch { path: _, last_segment: _, method, headers, query } = by;
    // A repeated header counts as one with a list, as RFC 9110 has it.
    let has_header = |(name, wanted): (&String, &ValueMatch)| {
        let values: Vec<_> = head.headers.get_all(name).iter().map(HeaderValue::as_bytes).collect();
        !values.is_empty() && wanted.matches(&values.join(&b','))
    };
    let has_parameter = |(name, wanted): (&String, &ValueMatch)| {
        let decoded = |text: &str| percent_decode_str(&text.replace('+', " ")).collect::<Vec<_>>();
        let mut pairs =
            head.uri.query().unwrap_or_default().split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find(|(key, _)| decoded(key) == name.as_bytes()).is_some_and(|(_, value)| wanted.matches(&decoded(value)))
    };
    method.as_ref().is_none_or(|method| method == head.method.as_str())
        && headers.iter().all(has_header)
        && query.iter().all(has_parameter)
}
