//! Changes the host and the path that a backend gets.

use super::{Original, Outgoing};
use crate::model::filter::PathChange;
use crate::proxy::forward::http::reply::Refusal;
use crate::proxy::forward::new_path::{change_path, change_query};

pub fn apply(
    hostname: Option<&str>,
    path: Option<&PathChange>,
    original: Original,
    request: &mut Outgoing,
) -> Result<(), Refusal> {
    if let Some(hostname) = hostname {
        request.authority = hostname.parse().map_err(|_| Refusal::InvalidRule)?;
    }
    if path.is_some() {
        request.head.uri = changed_target(path, original)?.parse().map_err(|_| Refusal::InvalidRule)?;
    }
    Ok(())
}

/// The new path, with the query.
pub fn changed_target(
    change: Option<&PathChange>,
    Original { head, matched, .. }: Original,
) -> Result<String, Refusal> {
    let matched = &matched.by.ok_or(Refusal::InvalidRule)?.path;
    let path = change_path(change, matched, head.uri.path()).ok_or(Refusal::AmbiguousPath)?;
    Ok(change_query(change, matched, head.uri.path(), head.uri.query())
        .map_or(path.clone(), |query| format!("{path}?{query}")))
}
