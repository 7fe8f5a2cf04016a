//! Changes the host and the path that a backend gets.

use super::{Original, Outgoing};
use crate::model::PathMatch;
use crate::model::filter::PathChange;
use crate::proxy::forward::http::reply::Refusal;
use crate::proxy::forward::readings::may_climb;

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
    Ok(head.uri.query().map_or(path.clone(), |query| format!("{path}?{query}")))
}

/// None if the rest of the client's path could lead out of a new prefix.
pub fn change_path(change: Option<&PathChange>, matched: &PathMatch, path: &str) -> Option<String> {
    let changed = match (change, matched) {
        (None, _) => path.to_owned(),
        (Some(PathChange::Prefix(new)), PathMatch::Prefix(old)) => {
            // Segments are counted, since the client may have encoded the prefix.
            let end = path.match_indices('/').nth(old.matches('/').count());
            let rest = end.and_then(|(end, _)| path.get(end..)).unwrap_or_default();
            Some(format!("{new}{rest}")).filter(|_| !may_climb(rest))?
        }
        (Some(PathChange::Whole(new) | PathChange::Prefix(new)), _) => new.clone(),
    };
    Some(if changed.is_empty() { "/".to_owned() } else { changed })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_replaced_by_whole_segments_and_cannot_be_left() {
        for (path, old, new, expected) in [
            ("/foo/bar", "/foo", "/xyz", Some("/xyz/bar")),
            ("/foo", "/foo", "/xyz", Some("/xyz")),
            ("/foo/", "/foo", "/xyz", Some("/xyz/")),
            ("/foo/bar", "/foo", "", Some("/bar")),
            ("/foo", "/foo", "", Some("/")),
            ("/a%2Fb", "", "/public", Some("/public/a%2Fb")),
            ("/../admin", "", "/public", None),
            ("/%2e%2E%2fadmin", "", "/public", None),
            ("/%252e%252e/admin", "", "/public", None),
            ("/..;/admin", "", "/public", None),
        ] {
            let (change, matched) = (PathChange::Prefix(new.into()), PathMatch::Prefix(old.into()));
            assert_eq!(change_path(Some(&change), &matched, path).as_deref(), expected, "{path}");
        }
    }
}
