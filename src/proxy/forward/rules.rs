//! Finds the HTTP route for a request's host and path.

use std::collections::HashMap;

use super::readings::{canonical, readings};
use crate::model::PathMatch;
use crate::model::port::HostMatching;

/// The rules of one listener, as indexes. A look-up takes the same time for any number of routes, apart from patterns.
#[derive(Default)]
pub struct RuleIndex {
    by_host: HashMap<String, Paths>,
    /// By the domain that follows `*.`.
    by_wildcard: HashMap<String, Paths>,
    any_host: Paths,
    fallback: Option<usize>,
    longest_path: usize,
    matching: HostMatching,
}

/// The routes that have one path are tried in the order in which they were added.
#[derive(Default)]
struct Paths {
    exact: HashMap<Vec<u8>, Vec<usize>>,
    prefixes: HashMap<Vec<u8>, Vec<usize>>,
    /// Each with the length of its literal start, the longest first.
    patterns: Vec<(usize, usize)>,
}

/// Whether a route takes a request whose host and path it matches.
type Takes<'a> = &'a dyn Fn(usize, &[u8]) -> bool;

/// The name that a request is for, in lower case and without a port.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub full: &'a str,
    /// The host's short name, if `full` is its MagicDNS name.
    pub short: Option<&'a str>,
}

#[derive(Debug, PartialEq)]
pub enum Lookup {
    Found(usize),
    NotFound,
    /// A backend could read the path as one that belongs to another route, or to none.
    Ambiguous,
}

impl RuleIndex {
    pub fn new(matching: HostMatching) -> Self {
        Self { matching, ..Self::default() }
    }

    /// No hostname stands for every name.
    pub fn add(&mut self, index: usize, hostnames: &[String], path: &PathMatch) {
        let text = match path {
            PathMatch::Exact(text) | PathMatch::Prefix(text) => text,
            PathMatch::Pattern(pattern) => pattern.start(),
            PathMatch::Leading(pattern) => pattern.text(),
            PathMatch::StartsWith(_) => return,
            PathMatch::Fallback => {
                self.fallback = Some(index);
                return;
            }
        };
        self.longest_path = self.longest_path.max(text.len());
        for hostname in hostnames.iter().map(Some).chain(hostnames.is_empty().then_some(None)) {
            let paths = match hostname.map(|name| (name, name.strip_prefix("*."))) {
                None => &mut self.any_host,
                Some((_, Some(domain))) => self.by_wildcard.entry(domain.to_owned()).or_default(),
                Some((name, None)) => self.by_host.entry(name.clone()).or_default(),
            };
            if let PathMatch::Pattern(_) = path {
                let position = paths.patterns.partition_point(|(length, _)| *length >= text.len());
                paths.patterns.insert(position, (text.len(), index));
                continue;
            }
            if let PathMatch::Leading(_) = path {
                // ingress-nginx's order: by length, and then backwards by text. A prefix has a slash at its end there.
                let own = text.len().saturating_sub(2);
                paths.patterns.insert(paths.patterns.partition_point(|(length, _)| *length > own), (own, index));
                continue;
            }
            let table = if let PathMatch::Exact(_) = path { &mut paths.exact } else { &mut paths.prefixes };
            table.entry(canonical(text.as_bytes()).into_owned()).or_default().push(index);
        }
    }

    /// The backend gets the path unchanged, so every way to read it must lead to the same route.
    pub fn find(&self, host: Name, path: &str, takes: Takes) -> Lookup {
        let path = canonical(path.as_bytes());
        let found = self.best(host, &path, takes);
        if readings(&path).iter().any(|path| self.best(host, path, takes) != found) {
            return Lookup::Ambiguous;
        }
        found.map_or(Lookup::NotFound, Lookup::Found)
    }

    /// A rule for the host wins over a wildcard, and that wins over a rule for any host. Then the longest path wins.
    fn best(&self, host: Name, path: &[u8], takes: Takes) -> Option<usize> {
        let longest = |paths: Option<&Paths>| paths?.longest_match(path, self.longest_path, takes);
        let precise =
            || longest(self.by_host.get(host.full)).max(longest(host.short.and_then(|short| self.by_host.get(short))));
        let domains = host.full.match_indices('.').filter_map(|(dot, _)| host.full.get(dot + 1..));
        let mut domains = domains.take(if self.matching == HostMatching::Gateway { usize::MAX } else { 1 });
        let wildcard = || domains.find_map(|domain| longest(self.by_wildcard.get(domain)));
        let found = precise().or_else(wildcard).or_else(|| longest(Some(&self.any_host)));
        found.map(|(_, index)| index).or(self.fallback)
    }
}

impl Paths {
    /// Returns the length of the match and its route. An exact match counts as the longest. A pattern counts as its
    /// literal start, and wins over a prefix of that length.
    fn longest_match(&self, path: &[u8], limit: usize, takes: Takes) -> Option<(usize, usize)> {
        let first = |routes: Option<&Vec<usize>>| routes?.iter().copied().find(|index| takes(*index, path));
        if let Some(index) = first(self.exact.get(path)) {
            return Some((usize::MAX, index));
        }
        let mut segment_ends =
            (0..=path.len().min(limit)).rev().filter(|end| path.get(*end).is_none_or(|next| *next == b'/'));
        let prefix = segment_ends.find_map(|end| Some((end, first(self.prefixes.get(path.get(..end)?))?)));
        let mut patterns =
            self.patterns.iter().copied().take_while(|(length, _)| prefix.is_none_or(|(end, _)| *length >= end));
        patterns.find(|(_, index)| takes(*index, path)).or(prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::HttpMatch;

    /// Each rule is `[<host>]<prefix>`, `[<host>]=<exact path>`, or `*` for the fallback.
    fn find(rules: &[&str], name: &str, path: &str) -> Lookup {
        let parse = |rule: &&str| {
            let Some(start) = rule.find(['/', '=']) else { return HttpMatch::default() };
            let (host, path) = rule.split_at(start);
            let prefix = PathMatch::Prefix(path.trim_end_matches('/').to_owned());
            let path = path.strip_prefix('=').map_or(prefix, |exact| PathMatch::Exact(exact.to_owned()));
            HttpMatch { host: Some(host.to_owned()).filter(|host| !host.is_empty()), path }
        };
        let matches: Vec<_> = rules.iter().map(parse).collect();
        let mut index = RuleIndex::new(HostMatching::Ingress);
        matches.iter().enumerate().for_each(|(at, one)| index.add(at, one.host.as_slice(), &one.path));
        index.find(Name { full: name, short: (name == "web.tail.test").then_some("web") }, path, &|_, _| true)
    }

    /// The tables in Kubernetes' documentation of Ingress, and more.
    #[test]
    fn hosts_and_paths_match_as_the_ingress_api_says() {
        for (rules, host, path, expected) in [
            (&["/"][..], "", "/any/path", Some(0)),
            (&["=/foo"], "", "/foo", Some(0)),
            (&["=/foo"], "", "/bar", None),
            (&["=/foo"], "", "/foo/", None),
            (&["=/foo/"], "", "/foo", None),
            (&["/foo"], "", "/foo", Some(0)),
            (&["/foo"], "", "/foo/", Some(0)),
            (&["/foo/"], "", "/foo", Some(0)),
            (&["/foo/"], "", "/foo/", Some(0)),
            (&["/aaa/bb"], "", "/aaa/bbb", None),
            (&["/aaa/bbb"], "", "/aaa/bbb", Some(0)),
            (&["/aaa/bbb/"], "", "/aaa/bbb", Some(0)),
            (&["/aaa/bbb"], "", "/aaa/bbb/", Some(0)),
            (&["/aaa/bbb"], "", "/aaa/bbb/ccc", Some(0)),
            (&["/aaa/bbb"], "", "/aaa/bbbxyz", None),
            (&["/", "/aaa"], "", "/aaa/ccc", Some(1)),
            (&["/", "/aaa", "/aaa/bbb"], "", "/aaa/bbb", Some(2)),
            (&["/", "/aaa", "/aaa/bbb"], "", "/ccc", Some(0)),
            (&["/aaa", "*"], "", "/ccc", Some(1)),
            (&["/foo", "=/foo"], "", "/foo", Some(1)),
            (&["/foo"], "", "/FOO", None),
            (&["*.foo.com/"], "bar.foo.com", "/", Some(0)),
            (&["*.foo.com/"], "baz.bar.foo.com", "/", None),
            (&["*.foo.com/"], "foo.com", "/", None),
            (&["/a/b", "*.foo.com/a", "bar.foo.com/"], "bar.foo.com", "/a/b", Some(2)),
            (&["/a/b", "*.foo.com/a", "bar.foo.com/"], "baz.foo.com", "/a/b", Some(1)),
            (&["/", "bar.foo.com/a"], "bar.foo.com", "/b", Some(0)),
            (&["web.tail.test/", "web/a"], "web.tail.test", "/a", Some(1)),
            (&["web/"], "web.other.test", "/", None),
            (&["/", "/café au"], "", "/caf%C3%a9%20au/lait", Some(1)),
        ] {
            assert_eq!(
                find(rules, host, path),
                expected.map_or(Lookup::NotFound, Lookup::Found),
                "{rules:?} {host}{path}"
            );
        }
    }

    #[test]
    fn a_path_that_could_belong_to_two_routes_gets_neither() {
        let rules = ["/", "/admin", "/open"];
        for path in [
            "/open/../admin",
            "/open/%2e%2E/admin",
            "/open/..%2Fadmin",
            "/open/..\\admin",
            "/open/..%5cadmin",
            "/open/..;/admin",
            "/open//../admin",
            "/open/../admin/%2e%2e/open",
            "/./admin",
            "//admin",
            "/%61dmin",
            "/%2561dmin",
            "/open/%252e%252e/admin",
            "/admin%2fx",
            "/admin;x",
            "/admin/..",
        ] {
            assert_eq!(find(&rules, "", path), Lookup::Ambiguous, "{path}");
            assert_eq!(find(&["*"], "", path), Lookup::Found(0), "{path}");
        }
        for path in ["/open/a%2Fb", "/open/a/../b", "/open//a;b", "/open/.well-known", "/open/%", "/open/%zz%4"] {
            assert_eq!(find(&rules, "", path), Lookup::Found(2), "{path}");
        }
        assert_eq!(find(&["/open"], "", "/open/../secret"), Lookup::Ambiguous);
    }
}
