//! The path that a rewrite or a redirect gives a request. Guards judge it before the filter applies it.

use super::readings::may_climb;
use crate::model::PathMatch;
use crate::model::filter::PathChange;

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
