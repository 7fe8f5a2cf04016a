//! The values of nginx's variables for one request.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Original;
use crate::model::template::{self, MORE_ARGS};
use crate::proxy::forward::headers::FORWARDED_HOST;
use crate::proxy::forward::new_path;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn expand(text: &str, Original { session, head, name: host, matched }: Original) -> String {
    let (query, target) =
        (head.uri.query().unwrap_or_default(), head.uri.path_and_query().map_or("/", |it| it.as_str()));
    let unless_empty = |mark: &str| if query.is_empty() { String::new() } else { mark.to_owned() };
    let value_of = |name: &str, is_in_query| {
        Some(match name {
            "args" | "query_string" => query.to_owned(),
            "is_args" => unless_empty("?"),
            MORE_ARGS => unless_empty("&") + query,
            "uri" | "document_uri" => head.uri.path().to_owned(),
            "request_uri" => target.to_owned(),
            "escaped_request_uri" => utf8_percent_encode(target, RESERVED).to_string(),
            "host" => host.to_owned(),
            "http_host" | "best_http_host" => head.headers.get(FORWARDED_HOST)?.to_str().ok()?.to_owned(),
            "scheme" | "pass_access_scheme" => if session.tls.is_some() { "https" } else { "http" }.to_owned(),
            "remote_addr" => session.client.new.client.ip().to_string(),
            "request_method" => head.method.to_string(),
            _ => new_path::group(name, &matched.by?.path, head.uri.path(), is_in_query)?,
        })
    };
    let (start, rest) = text.split_at(text.find('?').unwrap_or(text.len()));
    template::expand(start, |name| value_of(name, false)) + &template::expand(rest, |name| value_of(name, true))
}
