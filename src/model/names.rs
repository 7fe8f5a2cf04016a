//! Host names, ports and tags as users type them.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

const LABEL_LIMIT: usize = 63;

/// One lower-case DNS label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hostname(String);

impl Hostname {
    /// `<namespace>-<name>`. If that is too long, a digest of both parts replaces its end.
    pub fn for_service(namespace: &str, name: &str) -> Self {
        let whole = format!("{namespace}-{name}");
        if whole.len() <= LABEL_LIMIT {
            return Self(whole);
        }
        let suffix = format!("-{:016x}", digest(&[namespace, name]));
        let start: String = whole.chars().take(LABEL_LIMIT - suffix.len()).collect();
        Self(start + &suffix)
    }

    /// `api-staging` for `api.staging.corp.example`.
    pub fn for_dns_name(name: &str, domain: &str) -> Option<Self> {
        let labels = name.strip_suffix(domain)?.strip_suffix('.').unwrap_or(first_label(domain)).replace('*', "any");
        let joined = labels.split_once('.').map(|(first, rest)| Self::for_service(first, &rest.replace('.', "-")));
        joined.map_or(labels, |host| host.0).parse().ok()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Hostname {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_label("host", text).map(Self)
    }
}

impl fmt::Display for Hostname {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Parses a DNS label in upper or lower case. `what` is the label's name in the error.
pub fn parse_label(what: &str, text: &str) -> Result<String, String> {
    let label = text.trim();
    let valid = (1..=LABEL_LIMIT).contains(&label.len())
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && label.trim_matches('-') == label;
    if valid {
        return Ok(label.to_ascii_lowercase());
    }
    Err(format!(
        "{what} {} is not a DNS label; use 1 to {LABEL_LIMIT} letters, digits and hyphens, with no hyphen at either end",
        quote(label)
    ))
}

/// Parses a DNS name. A trailing dot is allowed.
pub fn parse_dns_name(what: &str, text: &str) -> Result<String, String> {
    let name = text.trim().trim_end_matches('.');
    if name.len() > 253 {
        return Err(format!("{what} {} is longer than 253 characters", quote(name)));
    }
    Ok(name.split('.').map(|label| parse_label(what, label)).collect::<Result<Vec<_>, _>>()?.join("."))
}

/// Whether a text has only the characters of a Kubernetes object's name.
pub fn is_object_name(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
}

pub fn first_label(name: &str) -> &str {
    name.split_once('.').map_or(name, |(first, _)| first)
}

/// Whether `name` is `pattern`, or matches it with a `*` that stands for exactly one label. Both are in lower case.
pub fn covers(pattern: &str, name: &str) -> bool {
    let wildcard = pattern.strip_prefix("*.").zip(name.split_once('.'));
    pattern == name || wildcard.is_some_and(|(domain, (label, rest))| !label.is_empty() && rest == domain)
}

pub fn parse_port(text: &str) -> Result<u16, String> {
    let digits = text.trim();
    match digits.parse() {
        Ok(port) if port != 0 && !digits.starts_with('+') => Ok(port),
        _ => Err(format!("{} is not a port; use a number from 1 to 65535", quote(digits))),
    }
}

/// A set of tailnet tags, in lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tags(BTreeSet<String>);

impl Tags {
    /// From tags that a schema or a server has already checked.
    pub fn from_checked<'a>(tags: impl IntoIterator<Item = &'a String>) -> Self {
        Self(tags.into_iter().map(|tag| tag.to_ascii_lowercase()).collect())
    }

    pub fn first_outside(&self, allowed: &Self) -> Option<&String> {
        self.0.iter().find(|tag| !allowed.0.contains(*tag))
    }

    pub fn to_vec(&self) -> Vec<String> {
        self.0.iter().cloned().collect()
    }
}

impl FromStr for Tags {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const LIMIT: usize = 32;
        let tags: BTreeSet<_> =
            text.split(',').map(|tag| tag.trim().to_ascii_lowercase()).filter(|tag| !tag.is_empty()).collect();
        let valid = |tag: &str| {
            let name = tag.strip_prefix("tag:").unwrap_or_default();
            name.starts_with(|first: char| first.is_ascii_alphabetic())
                && name.len() <= LABEL_LIMIT
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        if let Some(bad) = tags.iter().find(|tag| !valid(tag)) {
            return Err(format!(
                "{} is not a tag; write tag:<name> with a letter first, then letters, digits and hyphens",
                quote(bad)
            ));
        }
        if !(1..=LIMIT).contains(&tags.len()) {
            return Err(format!("give 1 to {LIMIT} tags, as in tag:db,tag:prod"));
        }
        Ok(Self(tags))
    }
}

impl fmt::Display for Tags {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_vec().join(","))
    }
}

/// A hash that is the same in every release, since names and placements depend on it.
pub fn digest(parts: &[&str]) -> u64 {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0])).finalize();
    hash.iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// Escapes and shortens a user's text for use in a message.
pub fn quote(text: &str) -> String {
    format!("{:?}", shorten(text, 100))
}

/// Formats an error and its causes on one line.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Cuts text to about `limit` bytes.
pub fn shorten(text: &str, limit: usize) -> String {
    if text.len() <= limit { text.to_owned() } else { format!("{}...", &text[..text.floor_char_boundary(limit)]) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_service_names_are_shortened_apart() {
        let long = "n".repeat(60);
        let names = [("a-b", long.clone()), ("a", format!("b-{long}")), ("a-b", format!("{long}x"))]
            .map(|(namespace, name)| Hostname::for_service(namespace, &name));
        assert!(names.iter().all(|name| name.as_str().parse().as_ref() == Ok(name)));
        assert_eq!(names.iter().collect::<BTreeSet<_>>().len(), 3);
        assert_eq!(Hostname::for_service("data", "db").as_str(), "data-db");
    }

    #[test]
    fn the_digest_never_changes() {
        // printf 'data\0db\0' | sha256sum
        assert_eq!(digest(&["data", "db"]), 0xadca_7ef9_f65b_6b88);
    }

    #[test]
    fn tags_ignore_case_order_and_spaces() {
        assert_eq!(" Tag:Web ,\ntag:db,".parse::<Tags>().unwrap().to_string(), "tag:db,tag:web");
        for bad in ["", "db", "tag:", "tag:1a", "tag:a b", "tag:a;tag:b"] {
            assert!(bad.parse::<Tags>().is_err(), "{bad}");
        }
    }

    #[test]
    fn quoting_bounds_and_escapes() {
        assert_eq!(quote("a\nb"), r#""a\nb""#);
        assert!(quote(&"é".repeat(10_000)).len() < 110);
    }
}
