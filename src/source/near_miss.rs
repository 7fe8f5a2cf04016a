//! Annotations that look like tailport's, but have no effect.

use strsim::damerau_levenshtein;

use crate::crd::names::{self, API_GROUP};
use crate::model::{Fault, Reason, first_label, quote};

/// The prefixes of a ConfigMap's annotations for one host.
pub const HOST_PREFIXES: [&str; 5] = [
    names::HOST_TAGS_PREFIX,
    names::HOST_PROXY_GROUP_PREFIX,
    names::HOST_OWNER_PREFIX,
    names::HOST_ALLOW_PREFIX,
    names::HOST_TLS_SECRET_PREFIX,
];

/// Whether an annotation's prefix is tailport's, or is close to it. The record of an adoption does not count.
pub fn looks_like_ours(key: &str) -> bool {
    let prefix = key.split('/').next().unwrap_or_default().to_ascii_lowercase();
    let domain = prefix.rmatch_indices('.').nth(1).map_or(&*prefix, |(dot, _)| &prefix[dot + 1..]);
    let is_close = prefix.split('.').any(|label| label == "tailport") || damerau_levenshtein(domain, API_GROUP) <= 2;
    is_close && ![names::ADOPT_RECORD, names::APPLIED].contains(&key)
}

/// Returns a fault if `key` looks like ours, but is neither in `known` nor starts with one of `prefixes`.
pub fn unknown(key: &str, known: &[&str], prefixes: &[&str]) -> Option<Fault> {
    if !looks_like_ours(key) || known.contains(&key) || prefixes.iter().any(|prefix| key.starts_with(prefix)) {
        return None;
    }
    let lower_case = key.to_ascii_lowercase();
    if prefixes.is_empty() && HOST_PREFIXES.iter().any(|prefix| lower_case.starts_with(prefix)) {
        return Some(Fault::new(
            Reason::UnknownAnnotation,
            "it has an effect only on a ConfigMap of routes; move it there",
        ));
    }
    let name = lower_case.rsplit('/').next().unwrap_or_default();
    let candidates =
        known.iter().map(ToString::to_string).chain(prefixes.iter().map(|prefix| format!("{prefix}{name}")));
    // A host's name matches any prefix exactly, so tailport's own prefix must not be corrected to one of those.
    let candidates =
        candidates.filter(|other| !lower_case.starts_with(names::PREFIX) || other.starts_with(names::PREFIX));
    let nearest = candidates.min_by_key(|other| damerau_levenshtein(&lower_case, other))?;
    Some(Fault::new(Reason::UnknownAnnotation, format!("there is no such annotation here; did you mean {nearest}?")))
}

/// Whether a word is `meant` with a typo, or with something added to it.
pub fn resembles(word: &str, meant: &str) -> bool {
    let word = word.to_ascii_lowercase();
    word.contains(meant) || damerau_levenshtein(&word, meant) <= if meant == "allow" { 2 } else { 1 }
}

/// Returns a fault for the first unknown annotation that was probably meant as one of `words`. Ignoring it could open
/// a route to clients whom the user wanted to keep out.
pub fn check<'a>(mut keys: impl Iterator<Item = &'a String>, known: &[&str], words: &[&str]) -> Result<(), Fault> {
    let fault = keys.find_map(|key| {
        let (prefix, name) = key.split_once('/').unwrap_or((key, ""));
        let is_meant = words.iter().any(|word| resembles(name, word) || resembles(first_label(prefix), word));
        let fault = unknown(key, known, &[]).filter(|_| is_meant)?;
        Some(closing(key, &fault))
    });
    fault.map_or(Ok(()), Err)
}

/// The fault of a route that an unknown annotation closes.
pub fn closing(key: &str, unknown: &Fault) -> Fault {
    Fault::new(Reason::InvalidAnnotation, format!("annotation {}: {}", quote(key), unknown.message))
}

/// Returns a fault if `key` looks like ours, on an object whose annotations tailport does not read.
pub fn misplaced(key: &str) -> Option<Fault> {
    let advice = format!(
        "it has no effect on this object; move it to a Service, an Ingress, a Gateway, a main ConfigMap, or a ConfigMap with the label {}",
        names::SERVICES_LABEL
    );
    looks_like_ours(key).then(|| Fault::new(Reason::UnknownAnnotation, advice))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_gets_the_annotation_that_was_meant() {
        let on_config_map = |key| unknown(key, &[names::TAGS], &HOST_PREFIXES).map(|fault| fault.message);
        let on_service = |key| unknown(key, &[names::EXPOSE, names::TAGS], &[]).map(|fault| fault.message);
        for (message, words) in [
            (on_config_map("tag.tailport.dev/db"), "tags.tailport.dev/db?"),
            (on_config_map("tailport.dev/tag"), "tailport.dev/tags?"),
            (on_config_map("tailport.io/tags"), "tailport.dev/tags?"),
            (on_service("tailprot.dev/expose"), "tailport.dev/expose?"),
            (on_service("tailport/expose"), "tailport.dev/expose?"),
            (on_service("Tailport.dev/expose"), "tailport.dev/expose?"),
            (on_service("tags.tailport.dev/db"), "only on a ConfigMap"),
        ] {
            assert!(message.as_ref().is_some_and(|message| message.contains(words)), "{message:?} lacks {words}");
        }
        for key in [
            "tags.tailport.dev/db",
            "tailport.dev/tags",
            "tailscale.com/expose",
            "checksum/tailport",
            "teleport.dev/name",
        ] {
            assert_eq!(on_config_map(key), None, "{key}");
        }
    }
}
