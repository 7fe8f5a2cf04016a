//! Session persistence: a cookie or a header that names an endpoint. Its value is `<endpoint's id>.<start>`.

use hyper::header::{HeaderMap, HeaderName, HeaderValue, SET_COOKIE};
use jiff::Timestamp;

use super::headers;
use crate::model::sending::SessionPersistence;

/// The id of the request's endpoint, if it has a session that has not ended.
pub fn read(settings: &SessionPersistence, request: &HeaderMap) -> Option<u64> {
    let value = if settings.cookie.is_some() {
        headers::cookie(request, &settings.name)?
    } else {
        request.get(&settings.name)?.as_bytes()
    };
    let (id, start) = str::from_utf8(value).ok()?.split_once('.')?;
    let age = Timestamp::now().as_second().abs_diff(start.parse().ok()?);
    u64::from_str_radix(id, 16).ok().filter(|_| settings.seconds.is_none_or(|seconds| age < seconds))
}

pub fn start(settings: &SessionPersistence, id: u64, is_https: bool, response: &mut HeaderMap) -> Option<()> {
    let SessionPersistence { name, cookie, seconds } = settings;
    let value = format!("{id:016x}.{}", Timestamp::now().as_second());
    let Some(cookie) = cookie else {
        response.insert(HeaderName::try_from(name).ok()?, value.try_into().ok()?);
        return Some(());
    };
    let lifetime =
        seconds.filter(|_| cookie.permanent).map(|seconds| format!("; Max-Age={seconds}")).unwrap_or_default();
    let secure = if is_https && !cookie.attributes.ends_with("; Secure") { "; Secure" } else { "" };
    let text = format!("{name}={value}; Path={}; HttpOnly{lifetime}{}{secure}", cookie.path, cookie.attributes);
    response.append(SET_COOKIE, HeaderValue::try_from(text).ok()?);
    Some(())
}
