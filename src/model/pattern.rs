//! Regular expressions for paths and values. They run in linear time.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{quote, template};

const MAX_LENGTH: usize = 1024;
/// For the compiled expression, and again for its cache.
const MAX_BYTES: usize = 64 << 10;

/// It must match the whole text. `\w` and its like stand for ASCII only, as in RE2.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Pattern {
    text: String,
    /// Every proxy decodes every host, so it is compiled only where it is used.
    compiled: Arc<OnceLock<Option<Regex>>>,
}

/// A path as ingress-nginx reads it: it must match the start of the request's path, in any letter case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct LeadingPattern {
    text: String,
    whole: Pattern,
}

/// How much of a `LeadingPattern` its literal start says.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// It takes what is below those segments.
    Segments,
    /// It takes whatever starts like that.
    Start,
    /// It takes only some of that.
    Part,
}

/// What a header or a query parameter must be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ValueMatch {
    Exact(String),
    Pattern { pattern: Pattern },
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("the regular expression has more than {MAX_LENGTH} characters; shorten it"));
        }
        // Alone too, because `a)|(b` would be valid between the anchors.
        let checked = [text, &anchored(text)].into_iter().try_for_each(|form| compile(form, MAX_BYTES).map(drop));
        checked.map(|()| text.to_owned().into()).map_err(|error| match error {
            regex::Error::Syntax(shown) => {
                let cause = shown.rsplit("error: ").next().unwrap_or_default();
                format!("{} is not a regular expression ({cause}); write it in RE2's syntax", quote(text))
            }
            _ => format!("{} needs more than {MAX_BYTES} bytes; use smaller counts in its repetitions", quote(text)),
        })
    }

    #[must_use]
    pub fn ignoring_case(&self) -> Self {
        format!("(?i){}", self.text).into()
    }

    /// Matches a text that has a match anywhere in it.
    pub fn anywhere(text: &str) -> Result<Self, String> {
        Self::parse(text).map(|_| format!("(?s:.*)(?:{text})(?s:.*)").into())
    }

    pub fn literal(text: &str) -> Result<Self, String> {
        Self::parse(&regex::escape(text))
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        self.regex().is_some_and(|regex| regex.is_match(text))
    }

    /// `parse` has checked the size, and what was added since must not fail on it.
    fn regex(&self) -> Option<&Regex> {
        self.compiled.get_or_init(|| compile(&anchored(&self.text), usize::MAX).ok()).as_ref()
    }

    /// What every path that it matches starts with.
    pub fn start(&self) -> &str {
        literal_start(&self.text).0
    }

    /// The longest prefix that all its paths are within.
    pub fn whole_segments(&self) -> &str {
        let (start, is_whole) = literal_start(&self.text);
        if is_whole { start } else { start.rsplit_once('/').map_or("", |(segments, _)| segments) }
    }
}

impl LeadingPattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        Pattern::parse(text).map(|_| text.to_owned().into())
    }

    pub fn literal(text: &str) -> Result<Self, String> {
        Self::parse(&regex::escape(text))
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// It matches the same, but its start is spelt as a guard compares paths.
    #[must_use]
    pub fn folded(&self, fold: impl Fn(&[u8]) -> String) -> Self {
        Self { text: fold(self.text.as_bytes()), whole: self.whole.clone() }
    }

    pub fn matches(&self, path: &[u8]) -> bool {
        self.whole.matches(path)
    }

    /// Empty if the group has no part in the match.
    pub fn group<'p>(&self, path: &'p [u8], number: usize) -> &'p [u8] {
        let found = self.whole.regex().and_then(|regex| regex.captures(path)?.get(number));
        found.map_or(&[], |found| found.as_bytes())
    }

    /// The paths that a rewrite makes of its matches. None unless the first group that it uses starts with a name.
    pub fn rewritten(&self, target: &str) -> Option<Self> {
        let groups = groups_in(&self.text);
        let group = |name: &str| groups.get(template::group_of(name)? - 1).copied();
        let (start, rest) = target.split_at(target.find('$')?);
        let rest = template::expand(rest, |name| Some(group(name).unwrap_or_default().to_owned()));
        let has_name =
            rest.trim_start_matches(['(', '/', '?', ':']).starts_with(|first: char| first.is_ascii_alphanumeric());
        Self::parse(&(regex::escape(start) + &rest)).ok().filter(|_| has_name)
    }

    pub fn start(&self) -> (&str, Reach) {
        let (start, is_whole) = literal_start(&self.text);
        let rest = self.text.strip_prefix(start).unwrap_or("?");
        match start.strip_suffix('/') {
            // As a regular expression, `/a/*` also takes `/ab`.
            _ if is_whole && rest == "/*" && !start.is_empty() => (start, Reach::Start),
            _ if is_whole => (start, Reach::Segments),
            _ if !["", ".*", "(.*)", "/?(.*)"].contains(&rest) => (start, Reach::Part),
            Some(segments) => (segments, Reach::Segments),
            None => (start, Reach::Start),
        }
    }
}

impl From<String> for LeadingPattern {
    fn from(text: String) -> Self {
        Self { whole: format!("(?i:{text})(?s:.*)").into(), text }
    }
}

impl From<LeadingPattern> for String {
    fn from(pattern: LeadingPattern) -> Self {
        pattern.text
    }
}

impl ValueMatch {
    pub fn matches(&self, value: &[u8]) -> bool {
        match self {
            Self::Exact(text) => text.as_bytes() == value,
            Self::Pattern { pattern } => pattern.matches(value),
        }
    }
}

/// The numbered groups of a regular expression, with their brackets.
fn groups_in(text: &str) -> Vec<&str> {
    let (mut open, mut groups, mut is_in_class, mut bytes) = (Vec::new(), Vec::new(), false, text.bytes().enumerate());
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'[' | b']' => is_in_class = byte == b'[',
            b'(' if !is_in_class => open.push(at),
            b')' if !is_in_class => groups.extend(open.pop().and_then(|start| Some((start, text.get(start..=at)?)))),
            _ => {}
        }
    }
    groups.sort_unstable();
    let is_numbered = |group: &&str| !group.starts_with("(?") || group.starts_with("(?<") || group.starts_with("(?P<");
    groups.into_iter().map(|(_, group)| group).filter(is_numbered).collect()
}

fn anchored(text: &str) -> String {
    format!("^(?:{text})$")
}

fn compile(text: &str, size_limit: usize) -> Result<Regex, regex::Error> {
    RegexBuilder::new(text).unicode(false).size_limit(size_limit).dfa_size_limit(MAX_BYTES).build()
}

/// What all paths of a wildcard or a regular expression start with, and whether that is whole segments.
pub(super) fn literal_start(pattern: &str) -> (&str, bool) {
    const ALL_BELOW: [&str; 6] = ["/*", "/**", "/.*", "/(.*)", "(/|$)(.*)", "(/.*)?"];
    const SPECIAL: [char; 12] = ['*', '(', '[', '^', '?', '|', '{', '\\', '.', '+', '$', ')'];
    let pattern = pattern.trim_start_matches('^');
    let mut prefixes = ALL_BELOW.iter().filter_map(|end| pattern.trim_end_matches('$').strip_suffix(end));
    if let Some(prefix) = prefixes.find(|rest| !rest.contains(SPECIAL) && (rest.is_empty() || rest.starts_with('/'))) {
        return (prefix.trim_end_matches('/'), true);
    }
    let (literal, rest) = pattern.split_at(pattern.find(SPECIAL).unwrap_or(pattern.len()));
    // A repetition makes the character before it optional.
    let literal = literal.strip_suffix(|_| rest.starts_with(['*', '?', '{'])).unwrap_or(literal);
    (if has_outer_alternative(rest) || !literal.starts_with('/') { "" } else { literal }, false)
}

/// Whether a regular expression may have a `|` outside its groups, after which any path could follow.
fn has_outer_alternative(expression: &str) -> bool {
    let depths = expression.bytes().scan(0, |depth, byte| {
        *depth += i32::from(byte == b'(') - i32::from(byte == b')');
        Some((*depth, byte))
    });
    // With escapes or classes, a bracket may not be one.
    let is_unclear = expression.contains(['\\', '[']);
    depths.into_iter().any(|(depth, byte)| byte == b'|' && (depth <= 0 || is_unclear))
}

impl From<String> for Pattern {
    fn from(text: String) -> Self {
        Self { text, compiled: Arc::default() }
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Pattern {}

impl PartialOrd for Pattern {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Pattern {
    fn cmp(&self, other: &Self) -> Ordering {
        self.text.cmp(&other.text)
    }
}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_the_whole_text_and_has_limits() {
        let pattern = Pattern::parse(r"/a|/v\d+").unwrap();
        assert_eq!(
            ["/v12", "/a", "/a/b", "/x/v1", "/A"].map(|path| pattern.matches(path.as_bytes())),
            [true, true, false, false, false]
        );
        assert!(pattern.ignoring_case().matches(b"/A"));
        for (text, cause) in [
            ("a)|(b", "unopened group"),
            ("/(?!admin)", "look-around"),
            ("(?x)a#", "unclosed group"),
            ("(a{100}){100}", "bytes"),
            (&"a".repeat(1025), "1024 characters"),
        ] {
            let error = Pattern::parse(text).unwrap_err();
            assert!(error.contains(cause) && !error.contains('\n'), "{error}");
        }
    }
}
