//! Fields of Gateway API's objects that tailport does not know. A later release of that API may add some.

use strsim::damerau_levenshtein;

use crate::crd::gateway_api::Unknown;
use crate::model::{Fault, Reason, quote};

/// Parts of the names of fields that could keep clients out.
const PROTECTION: [&str; 16] = [
    "access", "acl", "allow", "auth", "client", "deny", "filter", "frontend", "jwt", "limit", "oidc", "polic", "secur",
    "valid", "verif", "waf",
];
/// Fields in which a typo changes what a route takes or does.
const KNOWN: [&str; 14] = [
    "allowedRoutes",
    "backendRefs",
    "certificateRefs",
    "filters",
    "headers",
    "hostname",
    "hostnames",
    "listeners",
    "matches",
    "method",
    "parentRefs",
    "path",
    "queryParams",
    "rules",
];

/// The fields that ask for something.
pub fn written(fields: &Unknown) -> impl Iterator<Item = &str> {
    let is_empty = |value: &serde_json::Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    fields.iter().filter(move |(_, value)| !is_empty(value)).map(|(name, _)| name.as_str())
}

/// The first field that must not be ignored: it could be an access check, or is a typo for one that narrows a route.
pub fn protection(fields: &Unknown) -> Option<&str> {
    written(fields).find(|name| could_protect(name))
}

/// A warning for each of the other fields. `at` is the path to them.
pub fn ignored<'a>(at: &'a str, fields: &'a Unknown) -> impl Iterator<Item = (String, Fault)> {
    written(fields).filter(|name| !could_protect(name)).map(move |name| warning(at, name))
}

pub fn warning(at: &str, name: &str) -> (String, Fault) {
    (
        format!("{at}.{name}"),
        Fault::new(Reason::IgnoredOption, "tailport has no such field, so it has no effect; remove it"),
    )
}

/// The cause and the fix for a field that is not ignored.
pub fn advice(name: &str) -> String {
    match meant(name) {
        Some(meant) => format!("there is no field {}; write {meant}", quote(name)),
        None => format!("tailport has no field {}, which could keep callers out; remove it", quote(name)),
    }
}

fn could_protect(name: &str) -> bool {
    meant(name).is_some() || PROTECTION.iter().any(|part| name.to_ascii_lowercase().contains(part))
}

fn meant(name: &str) -> Option<&'static str> {
    let distance = |known: &str| damerau_levenshtein(&name.to_ascii_lowercase(), &known.to_ascii_lowercase());
    KNOWN.into_iter().filter(|known| *known != name && distance(known) <= 2).min_by_key(|known| distance(known))
}
