//! The hosts, paths and certificates of routes that terminate TLS or proxy HTTP.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::pattern::{LeadingPattern, Pattern, literal_start};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tls {
    /// The DNS names that clients will ask for, if the source says so.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// Whether the port may stay closed for lack of a certificate, without that being a problem.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SecretRef {
    pub namespace: String,
    pub name: String,
}

/// The requests that a route takes. Several routes can share a port if they differ in this.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HttpMatch {
    /// In lower case. It may start with `*.`. None matches every host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub path: PathMatch,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PathMatch {
    Exact(String),
    /// Whole segments. It has no slash at its end, so `/` is the empty prefix.
    Prefix(String),
    /// A regular expression for the whole path.
    Pattern(Pattern),
    /// Of two that match, the longer text wins.
    Leading(LeadingPattern),
    /// The literal start of a pattern. Only a guard has this.
    StartsWith(String),
    /// The requests that no other route of the port takes.
    #[default]
    Fallback,
}

impl PathMatch {
    pub fn prefix(path: &str) -> Self {
        Self::Prefix(path.trim_end_matches('/').to_owned())
    }

    /// The shortest path that it takes. For a regular expression it is the root.
    pub fn example(&self) -> &str {
        match self {
            Self::Exact(path) | Self::Prefix(path) | Self::StartsWith(path) if !path.is_empty() => path,
            _ => "/",
        }
    }

    /// Whether a path was probably meant as a wildcard or a regular expression.
    pub fn looks_like_pattern(path: &str) -> bool {
        path.contains(['*', '(', '[', '^', '?', '|', '{', '\\']) || path.contains(".+") || path.ends_with('$')
    }

    /// At least the paths that a wildcard or a regular expression could match.
    pub fn around_pattern(pattern: &str) -> Self {
        match literal_start(pattern) {
            (start, true) => Self::Prefix(start.to_owned()),
            (start, false) => Self::StartsWith(start.to_owned()),
        }
    }
}

impl HttpMatch {
    pub fn is_fallback(&self) -> bool {
        *self == Self::default()
    }
}

/// `git.example.com/api/*` for a prefix, `/health` for an exact path, `~/v[0-9]` for a pattern, `~*/v[0-9]` for
/// one of ingress-nginx, and `*` for the fallback.
impl fmt::Display for HttpMatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.host.as_deref().unwrap_or_default())?;
        match &self.path {
            PathMatch::Exact(path) => f.write_str(path),
            PathMatch::Prefix(path) => write!(f, "{path}/*"),
            PathMatch::Pattern(pattern) => write!(f, "~{pattern}"),
            PathMatch::Leading(pattern) => write!(f, "~*{}", pattern.text()),
            PathMatch::StartsWith(start) => write!(f, "{start}*"),
            PathMatch::Fallback => f.write_str("*"),
        }
    }
}

impl fmt::Display for SecretRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Any punctuation counts as a hyphen, because CGI and many frameworks turn it all into `_`.
pub fn header_starts_like(name: &str, prefix: &str) -> bool {
    let plain = |byte: u8| if byte.is_ascii_alphanumeric() { byte.to_ascii_lowercase() } else { b'-' };
    name.bytes().take(prefix.len()).map(plain).eq(prefix.bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_covered_from_its_literal_start() {
        for (pattern, covered) in [
            ("/admin/*", "/admin/*"),
            ("^/admin(/|$)(.*)", "/admin/*"),
            ("/*", "/*"),
            ("/admins?/x", "/admin*"),
            ("/api/v[0-9]+/admin", "/api/v*"),
            ("/a.b/.*", "/a*"),
            ("/ops/(a|b)", "/ops/*"),
            ("/admin|/ops", "*"),
            (r"/a\(|/ops", "*"),
            ("(?i)/admin", "*"),
            ("admin/*", "*"),
        ] {
            let matches = HttpMatch { host: None, path: PathMatch::around_pattern(pattern) };
            assert_eq!(matches.to_string(), covered, "{pattern}");
        }
    }
}
