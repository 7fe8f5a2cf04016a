//! Changes the headers of a request or of a response.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use crate::model::filter::{Header, HeaderChanges};

/// The operator has refused the routes that name an identity header, or one that frames a message.
pub fn change(HeaderChanges { set, add, remove }: &HeaderChanges, headers: &mut HeaderMap) {
    let parse =
        |header: &Header| HeaderName::try_from(&header.name).ok().zip(HeaderValue::try_from(&header.value).ok());
    for name in remove {
        headers.remove(name);
    }
    for (name, value) in set.iter().filter_map(parse) {
        headers.insert(name, value);
    }
    for (name, value) in add.iter().filter_map(parse) {
        headers.append(name, value);
    }
}
