//! Reads the matches of a rule.

use std::collections::BTreeMap;

use crate::crd::gateway_api::route::{Comparison, MatchSpec, Method, RuleSpec};
use crate::model::port::RequestMatch;
use crate::model::{PathMatch, Pattern, ValueMatch, quote};

const REGULAR_EXPRESSION: &str = "RegularExpression";

pub fn read(MatchSpec { path, method, headers, query_params, unknown: _ }: &MatchSpec) -> Result<RequestMatch, String> {
    let mut read = RequestMatch {
        path: path.as_ref().map_or(Ok(PathMatch::prefix("/")), path_match)?,
        headers: values(headers, str::to_ascii_lowercase)?,
        query: values(query_params, str::to_owned)?,
        ..RequestMatch::default()
    };
    match method {
        Some(Method::Http(method)) => read.method = Some(method.clone()),
        Some(Method::Grpc { kind, service, method }) => {
            match [service, method].map(|name| name.as_deref().filter(|name| !name.is_empty())) {
                names if is_pattern(kind.as_deref())? => {
                    let [service, method] = names.map(segment_pattern);
                    read.path = PathMatch::Pattern(Pattern::parse(&format!("/(?:{})/(?:{})", service?, method?))?);
                }
                [Some(service), Some(method)] => read.path = PathMatch::Exact(format!("/{service}/{method}")),
                [Some(service), None] => read.path = PathMatch::Prefix(format!("/{service}")),
                [None, method] => read.last_segment = method.map(str::to_owned),
            }
        }
        None => {}
    }
    Ok(read)
}

/// A path that takes fewer requests than its author probably meant, with the cause and the fix.
pub fn misleading_path(spec: &MatchSpec) -> Option<String> {
    let Comparison { kind, value, .. } = spec.path.as_ref()?;
    let advice = match kind.as_deref() {
        Some(REGULAR_EXPRESSION) if value.ends_with("/*") => "ends like a wildcard; write /.* for all paths below it",
        Some(REGULAR_EXPRESSION)
            if value.starts_with('^') && !value.trim_end_matches(')').ends_with(['$', '*', '+']) =>
        {
            "must match the whole path; end it with $, or with .* for all paths that start so"
        }
        Some(REGULAR_EXPRESSION) => return None,
        _ if PathMatch::looks_like_pattern(value) => {
            "looks like a pattern, but is taken literally; write its prefix alone, or use the type RegularExpression"
        }
        _ => return None,
    };
    Some(format!("{} {advice}", quote(value)))
}

/// At least the requests that a rule could have meant, whatever is wrong with it.
pub fn meant_by(rule: &RuleSpec) -> Vec<RequestMatch> {
    let is_exact = |kind: &Option<String>| is_pattern(kind.as_deref()) == Ok(false);
    let widen = |spec: &MatchSpec| {
        let readable = MatchSpec {
            method: spec.method.clone().filter(|one| !matches!(one, Method::Grpc { kind, .. } if !is_exact(kind))),
            headers: spec.headers.iter().filter(|one| is_exact(&one.kind)).cloned().collect(),
            query_params: spec.query_params.iter().filter(|one| is_exact(&one.kind)).cloned().collect(),
            ..MatchSpec::default()
        };
        let mut meant = read(&readable).unwrap_or_default();
        if let Some(path) = &spec.path {
            let is_literal = path.kind.as_deref() != Some(REGULAR_EXPRESSION) && misleading_path(spec).is_none();
            let literal = is_literal.then(|| path_match(path).ok()).flatten();
            meant.path = literal.unwrap_or_else(|| PathMatch::around_pattern(&path.value));
        }
        meant
    };
    if rule.matches.is_empty() { vec![PathMatch::prefix("/").into()] } else { rule.matches.iter().map(widen).collect() }
}

fn path_match(Comparison { kind, value, .. }: &Comparison) -> Result<PathMatch, String> {
    match kind.as_deref() {
        None | Some("PathPrefix") => Ok(PathMatch::prefix(value)),
        Some("Exact") => Ok(PathMatch::Exact(value.clone())),
        Some(REGULAR_EXPRESSION) => Pattern::parse(value).map(PathMatch::Pattern),
        Some(other) => {
            Err(format!("{} is not a type of path; write PathPrefix, Exact or {REGULAR_EXPRESSION}", quote(other)))
        }
    }
}

/// For a gRPC service or method. Its anchors would not match in the middle of the path.
fn segment_pattern(text: Option<&str>) -> Result<&str, String> {
    let text = text.unwrap_or("[^/]+");
    Pattern::parse(text).map(|_| text.trim_start_matches('^').trim_end_matches('$'))
}

/// Only the first comparison for a name counts.
fn values(comparisons: &[Comparison], key_of: fn(&str) -> String) -> Result<BTreeMap<String, ValueMatch>, String> {
    let mut values = BTreeMap::new();
    for Comparison { kind, name, value } in comparisons {
        let value = if is_pattern(kind.as_deref())? {
            ValueMatch::Pattern { pattern: Pattern::parse(value)? }
        } else {
            ValueMatch::Exact(value.clone())
        };
        values.entry(key_of(name)).or_insert(value);
    }
    Ok(values)
}

fn is_pattern(kind: Option<&str>) -> Result<bool, String> {
    match kind {
        None | Some("Exact") => Ok(false),
        Some(REGULAR_EXPRESSION) => Ok(true),
        Some(other) => Err(format!("{} is not a type of match; write Exact or {REGULAR_EXPRESSION}", quote(other))),
    }
}
