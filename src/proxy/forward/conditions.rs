//! A match's conditions besides its host and its path.

use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use crate::model::port::RequestMatch;

/// `path` is one reading of the request's path.
pub fn fulfils(by: &RequestMatch, head: &Parts, path: &[u8]) -> bool {
    let RequestMatch { path: _, last_segment, method, headers, query } = by;
    // A repeated header counts as one with a list, as RFC 9110 has it.
    let has_header = |(name, wanted): (&String, &String)| {
        let values: Vec<_> = head.headers.get_all(name).iter().map(HeaderValue::as_bytes).collect();
        !values.is_empty() && values.join(&b',') == wanted.as_bytes()
    };
    let has_parameter = |(name, wanted): (&String, &String)| {
        let is = |text: &str, plain: &str| percent_decode_str(&text.replace('+', " ")).eq(plain.bytes());
        let mut pairs =
            head.uri.query().unwrap_or_default().split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find(|(key, _)| is(key, name)).is_some_and(|(_, value)| is(value, wanted))
    };
    last_segment.as_ref().is_none_or(|last| path.rsplit(|byte| *byte == b'/').next() == Some(last.as_bytes()))
        && method.as_ref().is_none_or(|method| method == head.method.as_str())
        && headers.iter().all(has_header)
        && query.iter().all(has_parameter)
}
