//! Reads the rules of a route: their matches, filters and timeouts.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::unknown;
use crate::crd::gateway_api::route::{
    Comparison, Extended, FilterSpec, Fraction, MatchSpec, Method, MirrorSpec, PathModifier, RuleSpec, Timeouts,
    UrlChange,
};
use crate::crd::gateway_api::{AnyRoute, Reference, Unknown};
use crate::model::filter::{Filter, HeaderChanges, PathChange, Redirect};
use crate::model::port::{RequestMatch, Rule, WeightedBackend};
use crate::model::{BackendRef, Fault, PathMatch, Reason, SourceKind, header_starts_like, quote};
use crate::source::ingress::TAKEN_LITERALLY;

/// Backends trust headers that start like this to say who the client is.
const IDENTITY_HEADERS: [&str; 4] = ["tailscale-", "x-forwarded-for", "forwarded", "x-real-ip"];
/// A change to one of these could make the two sides disagree on where a message ends, or on what it is for.
const PROTOCOL_HEADERS: [&str; 7] =
    ["connection", "content-length", "expect", "host", "te", "transfer-encoding", "upgrade"];

pub struct RuleReader<F> {
    /// Returns None if the reference is invalid.
    resolve: F,
    has_list: bool,
    /// Where the rule that is being read stands in its route.
    at: String,
    /// Why some rules admit nobody. Each fault comes with its key.
    pub closed: Vec<(String, Fault)>,
    pub warnings: Vec<(String, Fault)>,
}

/// The rules of a route, with the default of its CRD.
pub fn specs_of(route: AnyRoute<'_>) -> Cow<'_, [RuleSpec]> {
    let is_defaulted = route.spec.rules.is_empty() && route.kind == SourceKind::HttpRoute;
    if is_defaulted { vec![RuleSpec::default()].into() } else { route.spec.rules.as_slice().into() }
}

impl<F: FnMut(&Reference) -> Option<BackendRef>> RuleReader<F> {
    pub fn new(resolve: F, has_list: bool) -> Self {
        Self { resolve, has_list, at: "spec".to_owned(), closed: Vec::new(), warnings: Vec::new() }
    }

    /// One value that tailport cannot honour refuses the whole route.
    pub fn read(&mut self, route: AnyRoute) -> Result<Vec<Rule>, Fault> {
        let has_requests = matches!(route.kind, SourceKind::HttpRoute | SourceKind::GrpcRoute);
        let of_route = self.check_fields(&route.spec.unknown);
        let mut rules = Vec::new();
        for (index, spec) in specs_of(route).iter().enumerate() {
            self.at = format!("rules[{index}]");
            let rule = self.rule(spec, has_requests);
            let mut rule =
                rule.map_err(|cause| Fault::new(Reason::UnsupportedValue, format!("{}: {cause}", self.at)))?;
            rule.filters.extend(of_route.clone());
            rules.push(rule);
        }
        Ok(rules)
    }

    /// The filter for a rule that has a field which must not be ignored.
    fn check_fields(&mut self, fields: &Unknown) -> Option<Filter> {
        self.warnings.extend(unknown::ignored(&self.at, fields));
        Some(self.close(Reason::UnsupportedValue, &unknown::advice(unknown::protection(fields)?)))
    }

    fn close(&mut self, reason: Reason, advice: &str) -> Filter {
        self.closed.push((self.at.clone(), Fault::new(reason, format!("{advice}. Until then the rule admits nobody"))));
        Filter::Unknown
    }

    fn rule(&mut self, spec: &RuleSpec, has_requests: bool) -> Result<Rule, String> {
        let mut filters = Vec::from_iter(self.check_fields(&spec.unknown));
        let mut matches = spec.matches.iter().map(request_match).collect::<Result<Vec<_>, _>>()?;
        for written in &spec.matches {
            // Without one of its conditions, a match would take more requests than its author meant.
            let condition = unknown::written(&written.unknown).next();
            filters.extend(condition.map(|field| self.close(Reason::UnsupportedValue, &unknown::advice(field))));
            let path = written.path.as_ref().map(|path| &path.value).filter(|path| PathMatch::looks_like_pattern(path));
            match path.map(|path| quote(path)) {
                Some(path) if self.has_list => {
                    return Err(format!("{path} is a pattern; write the path's prefix alone"));
                }
                Some(_) => self.warnings.push((self.at.clone(), Fault::new(Reason::IgnoredOption, TAKEN_LITERALLY))),
                None => {}
            }
        }
        if has_requests && matches.is_empty() {
            matches.push(PathMatch::prefix("/").into());
        }
        let mut backends = Vec::new();
        for backend in &spec.backend_refs {
            filters.extend(self.check_fields(&backend.unknown));
            let (name, weight) = ((self.resolve)(&backend.reference), backend.weight.unwrap_or(1));
            backends.push(WeightedBackend { name, weight, filters: self.filters(&backend.filters)? });
        }
        filters.extend(self.filters(&spec.filters)?);
        Ok(Rule { matches, filters, backends, timeout_millis: timeout(&spec.timeouts)? })
    }

    fn filters(&mut self, specs: &[FilterSpec]) -> Result<Vec<Filter>, String> {
        let mut filters =
            specs.iter().filter_map(|spec| self.filter(spec).transpose()).collect::<Result<Vec<_>, _>>()?;
        Filter::sort(&mut filters);
        Ok(filters)
    }

    /// None for a mirror whose backend is invalid, because Gateway API wants the rule to work without it.
    fn filter(&mut self, spec: &FilterSpec) -> Result<Option<Filter>, String> {
        let filter = match spec.kind.as_str() {
            "RequestHeaderModifier" if let Some(changes) = &spec.request_header_modifier => {
                Filter::RequestHeaders(header_changes(self.settings(changes))?)
            }
            "ResponseHeaderModifier" if let Some(changes) = &spec.response_header_modifier => {
                Filter::ResponseHeaders(header_changes(self.settings(changes))?)
            }
            "RequestRedirect" if let Some(change) = &spec.request_redirect => {
                Filter::Redirect(redirect(self.settings(change))?)
            }
            "URLRewrite" if let Some(change) = &spec.url_rewrite => {
                let UrlChange { hostname, path, .. } = self.settings(change);
                Filter::Rewrite { hostname: hostname.clone(), path: path.as_ref().map(path_change).transpose()? }
            }
            "RequestMirror" if let Some(mirror) = &spec.request_mirror => {
                let MirrorSpec { backend_ref, percent, fraction } = self.settings(mirror);
                let Some(backend) = (self.resolve)(backend_ref) else { return Ok(None) };
                let Fraction { numerator, denominator } =
                    fraction.unwrap_or(Fraction { numerator: percent.unwrap_or(100), denominator: None });
                Filter::Mirror { backend, numerator, denominator: denominator.unwrap_or(100) }
            }
            "CORS" if let Some(cors) = &spec.cors => Filter::Cors(self.settings(cors).clone()),
            other => {
                let advice = format!("tailport has no filter of type {}; remove it", quote(other));
                return Ok(Some(self.close(Reason::InvalidKind, &advice)));
            }
        };
        Ok(Some(self.check_fields(&spec.unknown).unwrap_or(filter)))
    }

    /// None of the filters that tailport has is an access check, so their other settings only get a warning.
    fn settings<'s, T>(&mut self, Extended { known, unknown }: &'s Extended<T>) -> &'s T {
        let at = format!("{}.filters", self.at);
        self.warnings.extend(unknown::written(unknown).map(|name| unknown::warning(&at, name)));
        known
    }
}

/// At least the requests that a rule could have meant, whatever is wrong with it.
pub fn meant_by(rule: &RuleSpec) -> Vec<RequestMatch> {
    let is_exact = |one: &&Comparison| check_exact(one.kind.as_deref()).is_ok();
    let widen = |spec: &MatchSpec| {
        let readable = MatchSpec {
            path: None,
            method: spec
                .method
                .clone()
                .filter(|one| !matches!(one, Method::Grpc { kind, .. } if check_exact(kind.as_deref()).is_err())),
            headers: spec.headers.iter().filter(is_exact).cloned().collect(),
            query_params: spec.query_params.iter().filter(is_exact).cloned().collect(),
            unknown: Unknown::new(),
        };
        let mut meant = request_match(&readable).unwrap_or_default();
        if let Some(path) = &spec.path {
            let literal = path_match(path).ok().filter(|_| !PathMatch::looks_like_pattern(&path.value));
            meant.path = literal.unwrap_or_else(|| PathMatch::around_pattern(&path.value));
        }
        meant
    };
    if rule.matches.is_empty() { vec![PathMatch::prefix("/").into()] } else { rule.matches.iter().map(widen).collect() }
}

/// The change of the path among these filters.
pub fn rewrite_in<'a>(filters: impl Iterator<Item = &'a FilterSpec>) -> Option<PathChange> {
    path_change(filters.filter_map(|filter| filter.url_rewrite.as_ref()?.known.path.as_ref()).last()?).ok()
}

fn path_match(Comparison { kind, value, .. }: &Comparison) -> Result<PathMatch, String> {
    match kind.as_deref() {
        None | Some("PathPrefix") => Ok(PathMatch::prefix(value)),
        Some("Exact") => Ok(PathMatch::Exact(value.clone())),
        Some(other) => Err(format!("a path of type {} is not supported; use PathPrefix or Exact", quote(other))),
    }
}

fn request_match(
    MatchSpec { path, method, headers, query_params, unknown: _ }: &MatchSpec,
) -> Result<RequestMatch, String> {
    let mut read = RequestMatch {
        path: path.as_ref().map_or(Ok(PathMatch::prefix("/")), path_match)?,
        headers: exact_values(headers, str::to_ascii_lowercase)?,
        query: exact_values(query_params, str::to_owned)?,
        ..RequestMatch::default()
    };
    match method {
        Some(Method::Http(method)) => read.method = Some(method.clone()),
        Some(Method::Grpc { kind, service, method }) => {
            check_exact(kind.as_deref())?;
            match [service, method].map(|name| name.as_ref().filter(|name| !name.is_empty())) {
                [Some(service), Some(method)] => read.path = PathMatch::Exact(format!("/{service}/{method}")),
                [Some(service), None] => read.path = PathMatch::Prefix(format!("/{service}")),
                [None, method] => read.last_segment = method.cloned(),
            }
        }
        None => {}
    }
    Ok(read)
}

/// Only the first comparison for a name counts.
fn exact_values(comparisons: &[Comparison], key_of: fn(&str) -> String) -> Result<BTreeMap<String, String>, String> {
    let mut values = BTreeMap::new();
    for Comparison { kind, name, value } in comparisons {
        check_exact(kind.as_deref())?;
        values.entry(key_of(name)).or_insert_with(|| value.clone());
    }
    Ok(values)
}

fn check_exact(kind: Option<&str>) -> Result<(), String> {
    let other = kind.filter(|kind| *kind != "Exact");
    other.map_or(Ok(()), |kind| Err(format!("a match of type {} is not supported; use Exact", quote(kind))))
}

fn header_changes(changes: &HeaderChanges) -> Result<HeaderChanges, String> {
    let written = changes.set.iter().chain(&changes.add);
    for name in written.clone().map(|header| &header.name).chain(&changes.remove) {
        let cause = if IDENTITY_HEADERS.iter().any(|prefix| header_starts_like(name, prefix)) {
            "tells backends who the client is"
        } else if PROTOCOL_HEADERS.iter().any(|fixed| name.eq_ignore_ascii_case(fixed)) {
            "belongs to HTTP itself (URLRewrite changes the host)"
        } else {
            continue;
        };
        return Err(format!("the header {} {cause}, so no filter may change it; remove it", quote(name)));
    }
    match written.into_iter().find(|header| header.value.chars().any(|one| one.is_control() && one != '\t')) {
        Some(header) => {
            Err(format!("the value of {} has a line end or a control character; remove it", quote(&header.name)))
        }
        None => Ok(changes.clone()),
    }
}

fn redirect(UrlChange { scheme, hostname, port, path, status_code }: &UrlChange) -> Result<Redirect, String> {
    let status = status_code.unwrap_or(302);
    if ![301, 302, 303, 307, 308].contains(&status) {
        return Err(format!("{status} is not the status of a redirect; use 301, 302, 303, 307 or 308"));
    }
    let path = path.as_ref().map(path_change).transpose()?;
    Ok(Redirect { scheme: scheme.clone(), hostname: hostname.clone(), port: *port, path, status })
}

fn path_change(PathModifier { replace_full_path, replace_prefix_match }: &PathModifier) -> Result<PathChange, String> {
    let path =
        replace_full_path.as_ref().or(replace_prefix_match.as_ref()).ok_or("a path filter has no path; add one")?;
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,;=:@/%".contains(&byte);
    if !path.bytes().all(is_allowed) || !(path.is_empty() || path.starts_with('/')) {
        return Err(format!("{} is not a path; start it with a slash, and percent-encode the rest", quote(path)));
    }
    Ok(match replace_full_path {
        Some(_) => PathChange::Whole(path.clone()),
        None => PathChange::Prefix(path.trim_end_matches('/').to_owned()),
    })
}

/// Both timeouts cover the same time, because a request is not retried. Zero means no limit.
fn timeout(Timeouts { request, backend_request }: &Timeouts) -> Result<Option<u64>, String> {
    let parse = |text: &String| {
        let duration = humantime::parse_duration(text).ok().and_then(|time| u64::try_from(time.as_millis()).ok());
        duration.ok_or_else(|| format!("{} is not a duration; write one like 30s", quote(text)))
    };
    let limits = request.iter().chain(backend_request).map(parse).collect::<Result<Vec<_>, _>>()?;
    Ok(limits.into_iter().filter(|millis| *millis > 0).min())
}
