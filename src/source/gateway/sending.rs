//! Reads a rule's timeouts, retries and session persistence.

use crate::crd::gateway_api::route::{CookieSpec, RetrySpec, SessionSpec, Timeouts};
use crate::model::sending::{Retry, SessionCookie, SessionPersistence};
use crate::model::{digest, quote};
use crate::source::rewrites::check_name;

const MAX_ATTEMPTS: u32 = 100;
const DEFAULT_BACKOFF_MILLIS: u64 = 25;
const MAX_BACKOFF_MILLIS: u64 = 60_000;

/// The timeout of the whole response, and the retries. Without those, both timeouts cover the same time.
pub fn timeout_and_retry(
    timeouts: &Timeouts,
    retry: Option<&RetrySpec>,
) -> Result<(Option<u64>, Option<Retry>), String> {
    let (whole, of_attempt) = (millis(timeouts.request.as_ref())?, millis(timeouts.backend_request.as_ref())?);
    let Some(RetrySpec { codes, attempts, backoff }) = retry.filter(|retry| retry.attempts != Some(0)) else {
        return Ok((whole.into_iter().chain(of_attempt).min(), None));
    };
    let (attempts, backoff_millis) =
        (attempts.unwrap_or(1), millis(backoff.as_ref())?.unwrap_or(DEFAULT_BACKOFF_MILLIS));
    if attempts > MAX_ATTEMPTS || backoff_millis > MAX_BACKOFF_MILLIS {
        return Err(format!("a retry may have up to {MAX_ATTEMPTS} attempts, and a backoff of up to 1m; lower them"));
    }
    if let Some(code) = codes.iter().find(|code| !(400..600).contains(*code)) {
        return Err(format!("{code} is not the status of a failure; retry only those from 400 to 599"));
    }
    Ok((whole, Some(Retry { codes: codes.clone(), attempts, backoff_millis, timeout_millis: of_attempt })))
}

/// `rule` names the rule among all of the cluster's, so that each gets a cookie of its own.
pub fn session(spec: &SessionSpec, rule: &[&str]) -> Result<SessionPersistence, String> {
    let SessionSpec { kind, absolute_timeout, cookie, header, session_name } = spec;
    let CookieSpec { name, path, lifetime_type } = cookie.clone().unwrap_or_default();
    let name = name.or(header.as_ref().map(|header| header.name.clone())).or(session_name.clone());
    let name = name.unwrap_or_else(|| format!("tailport-{:016x}", digest(rule)));
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)) {
        return Err(format!(
            "{} is not the name of a cookie or a header; use letters, digits and hyphens",
            quote(&name)
        ));
    }
    let path = path.unwrap_or_else(|| "/".to_owned());
    if !path.starts_with('/') || !path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b';') {
        return Err(format!(
            "{} is not a cookie's path; start it with a slash, and percent-encode the rest",
            quote(&path)
        ));
    }
    let cookie = match kind.as_deref() {
        None | Some("Cookie") => Some(SessionCookie {
            path,
            permanent: lifetime_type.as_deref() == Some("Permanent"),
            attributes: String::new(),
        }),
        Some("Header") => check_name(&name).map(|()| None)?,
        Some(other) => return Err(format!("{} is not a type of session; write Cookie or Header", quote(other))),
    };
    Ok(SessionPersistence {
        name,
        cookie,
        seconds: millis(absolute_timeout.as_ref())?.map(|millis| millis.div_ceil(1000)),
    })
}

/// Zero means no limit.
fn millis(text: Option<&String>) -> Result<Option<u64>, String> {
    let Some(text) = text else { return Ok(None) };
    let millis = humantime::parse_duration(text).ok().and_then(|time| u64::try_from(time.as_millis()).ok());
    Ok(Some(millis.ok_or_else(|| format!("{} is not a duration; write one like 30s", quote(text)))?)
        .filter(|millis| *millis > 0))
}
