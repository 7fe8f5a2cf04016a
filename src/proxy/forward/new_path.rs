//! The path that a rewrite or a redirect gives a request. Guards judge it before the filter applies it.

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::readings::{canonical, may_climb};
use crate::model::filter::{NewQuery, PathChange};
use crate::model::{PathMatch, template};

/// What `canonical` has decoded.
const IN_PATH: &AsciiSet = &CONTROLS.add(b' ');
/// A part of the path must not become a parameter of its own.
const IN_QUERY: &AsciiSet = &IN_PATH.add(b'&').add(b';').add(b'=').add(b'+');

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
        (Some(PathChange::Groups { path: new, .. }), _) => {
            let new = template::expand(new, |name| group(name, matched, path, false));
            Some(if new.starts_with('/') { new } else { format!("/{new}") }).filter(|new| !may_climb(new))?
        }
        (Some(PathChange::Whole(new) | PathChange::Prefix(new)), _) => new.clone(),
    };
    Some(if changed.is_empty() { "/".to_owned() } else { changed })
}

/// None if the request is to have no query.
pub fn change_query(change: Option<&PathChange>, matched: &PathMatch, path: &str, old: Option<&str>) -> Option<String> {
    let Some(PathChange::Groups { query: NewQuery { text, keeps_old }, .. }) = change else {
        return old.map(str::to_owned);
    };
    let new = template::expand(text, |name| group(name, matched, path, true));
    let parts = [&*new].into_iter().chain(old.filter(|_| *keeps_old)).filter(|part| !part.is_empty());
    Some(parts.collect::<Vec<_>>().join("&")).filter(|query| !query.is_empty())
}

/// The value of a variable such as `$1`. None for other variables.
pub fn group(name: &str, matched: &PathMatch, path: &str, is_in_query: bool) -> Option<String> {
    let (number, path) = (template::group_of(name)?, canonical(path.as_bytes()));
    let found = if let PathMatch::Leading(pattern) = matched { pattern.group(&path, number) } else { &[] };
    Some(percent_encode(found, if is_in_query { IN_QUERY } else { IN_PATH }).to_string())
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
