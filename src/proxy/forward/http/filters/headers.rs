//! Changes the headers of a request or of a response.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use crate::model::filter::{Header, HeaderChanges};
use crate::proxy::forward::headers::remove_like;
use crate::proxy::forward::http::reply::Refusal;

/// The operator has refused the routes that name an identity header, or one that frames a message.
pub fn change(changes: &HeaderChanges, headers: &mut HeaderMap) {
    for name in &changes.remove {
        headers.remove(name);
    }
    set(&changes.set, headers);
    for (name, value) in changes.add.iter().filter_map(parse) {
        headers.append(name, value);
    }
}

pub fn set(all: &[Header], headers: &mut HeaderMap) {
    for (name, value) in all.iter().filter_map(parse) {
        headers.insert(name, value);
    }
}

/// For a value that depends on the request.
pub fn set_text(name: &'static str, value: String, headers: &mut HeaderMap) -> Result<(), Refusal> {
    remove_like(headers, name);
    headers.insert(name, value.try_into().map_err(|_| Refusal::BadTarget)?);
    Ok(())
}

fn parse(header: &Header) -> Option<(HeaderName, HeaderValue)> {
    HeaderName::try_from(&header.name).ok().zip(HeaderValue::try_from(&header.value).ok())
}
