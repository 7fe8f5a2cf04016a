//! Which headers a rule may change, and which paths it may give a request.

use crate::model::filter::HeaderChanges;
use crate::model::sign_in::TOKEN_HEADER;
use crate::model::{header_starts_like, quote};

/// Backends trust headers that start like this to say who the client is.
const IDENTITY_HEADERS: [&str; 5] = ["tailscale-", TOKEN_HEADER, "x-forwarded-for", "forwarded", "x-real-ip"];
/// A change to one of these could make the two sides disagree on where a message ends, or on what it is for.
const PROTOCOL_HEADERS: [&str; 7] =
    ["connection", "content-length", "expect", "host", "te", "transfer-encoding", "upgrade"];

pub fn check_name(name: &str) -> Result<(), String> {
    let cause = if IDENTITY_HEADERS.iter().any(|prefix| header_starts_like(name, prefix)) {
        "tells backends who the client is"
    } else if PROTOCOL_HEADERS.iter().any(|fixed| name.eq_ignore_ascii_case(fixed)) {
        "belongs to HTTP itself (URLRewrite changes the host)"
    } else {
        return Ok(());
    };
    Err(format!("the header {} {cause}, so no filter may change it; remove it", quote(name)))
}

pub fn checked(changes: &HeaderChanges) -> Result<HeaderChanges, String> {
    let mut written = changes.set.iter().chain(&changes.add);
    written.clone().map(|header| &header.name).chain(&changes.remove).try_for_each(|name| check_name(name))?;
    match written.find(|header| header.value.chars().any(|one| one.is_control() && one != '\t')) {
        Some(header) => {
            Err(format!("the value of {} has a line end or a control character; remove it", quote(&header.name)))
        }
        None => Ok(changes.clone()),
    }
}

/// Checks a path that a filter gives a request. It may be empty.
pub fn check_path(path: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,;=:@/%".contains(&byte);
    if !path.bytes().all(is_allowed) || !(path.is_empty() || path.starts_with('/')) {
        return Err(format!("{} is not a path; start it with a slash, and percent-encode the rest", quote(path)));
    }
    Ok(())
}
