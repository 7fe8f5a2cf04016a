//! Reads the rules of a route: their filters and backends, and what closes them.

use std::borrow::Cow;

use super::{auth, matches, sending, unknown};
use crate::crd::gateway_api::route::{Extended, FilterSpec, Fraction, MirrorSpec, PathModifier, RuleSpec, UrlChange};
use crate::crd::gateway_api::{AnyRoute, Reference, Unknown};
use crate::model::filter::{Filter, PathChange, Redirect};
use crate::model::port::{Rule, WeightedBackend};
use crate::model::{BackendRef, Fault, PathMatch, Reason, SourceKind, quote};
use crate::source::rewrites;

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
        let of_route = self.check_fields(&route.spec.unknown);
        let mut rules = Vec::new();
        for (index, spec) in specs_of(route).iter().enumerate() {
            self.at = format!("rules[{index}]");
            let rule = self.rule(spec, route);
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

    fn rule(&mut self, spec: &RuleSpec, route: AnyRoute) -> Result<Rule, String> {
        let mut filters = Vec::from_iter(self.check_fields(&spec.unknown));
        let mut matches = spec.matches.iter().map(matches::read).collect::<Result<Vec<_>, _>>()?;
        for written in &spec.matches {
            // Without one of its conditions, a match would take more requests than its author meant.
            let condition = unknown::written(&written.unknown).next();
            filters.extend(condition.map(|field| self.close(Reason::UnsupportedValue, &unknown::advice(field))));
            match matches::misleading_path(written) {
                Some(advice) if self.has_list => return Err(advice),
                Some(advice) => self.warnings.push((self.at.clone(), Fault::new(Reason::IgnoredOption, advice))),
                None => {}
            }
        }
        if matches!(route.kind, SourceKind::HttpRoute | SourceKind::GrpcRoute) && matches.is_empty() {
            matches.push(PathMatch::prefix("/").into());
        }
        let mut backends = Vec::new();
        for backend in &spec.backend_refs {
            filters.extend(self.check_fields(&backend.unknown));
            let (name, weight) = ((self.resolve)(&backend.reference), backend.weight.unwrap_or(1));
            let own = self.filters(&backend.filters)?;
            if own.iter().any(Filter::is_check) {
                filters.push(
                    self.close(Reason::UnsupportedValue, "a backendRef has an ExternalAuth; move it to the rule"),
                );
            }
            backends.push(WeightedBackend { name, weight, filters: own });
        }
        filters.extend(self.filters(&spec.filters)?);
        let retry = spec.retry.as_ref().map(|retry| self.settings_at("retry", retry));
        let (timeout_millis, retry) = sending::timeout_and_retry(&spec.timeouts, retry)?;
        let session = spec.session_persistence.as_ref().map(|session| self.settings_at("sessionPersistence", session));
        let [namespace, name] =
            [&route.metadata.namespace, &route.metadata.name].map(|part| part.as_deref().unwrap_or_default());
        let session = session
            .map(|session| sending::session(session, &[namespace, name, spec.name.as_ref().unwrap_or(&self.at)]));
        let rule = Rule {
            matches,
            filters,
            backends,
            timeout_millis,
            retry,
            session: session.transpose()?,
            ..Rule::default()
        };
        if rule.replaces_prefix() && rule.matches.iter().any(|by| matches!(by.path, PathMatch::Pattern(_))) {
            return Err("a regular expression has no prefix to replace; use ReplaceFullPath".to_owned());
        }
        Ok(rule)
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
                Filter::RequestHeaders(rewrites::checked(self.settings(changes))?)
            }
            "ResponseHeaderModifier" if let Some(changes) = &spec.response_header_modifier => {
                Filter::ResponseHeaders(rewrites::checked(self.settings(changes))?)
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
            "ExternalAuth" if let Some(auth) = &spec.external_auth => match auth::read(auth, &mut self.resolve) {
                Ok(auth) => Filter::ExternalAuth(Box::new(auth)),
                Err(advice) => self.close(Reason::UnsupportedValue, &advice),
            },
            other => {
                let advice = format!("tailport has no filter of type {}; remove it", quote(other));
                return Ok(Some(self.close(Reason::InvalidKind, &advice)));
            }
        };
        Ok(Some(self.check_fields(&spec.unknown).unwrap_or(filter)))
    }

    /// For a filter that is no access check, so that its other settings only get a warning.
    fn settings<'s, T>(&mut self, settings: &'s Extended<T>) -> &'s T {
        self.settings_at("filters", settings)
    }

    fn settings_at<'s, T>(&mut self, field: &str, Extended { known, unknown }: &'s Extended<T>) -> &'s T {
        let at = format!("{}.{field}", self.at);
        self.warnings.extend(unknown::written(unknown).map(|name| unknown::warning(&at, name)));
        known
    }
}

/// The change of the path among these filters.
pub fn rewrite_in<'a>(filters: impl Iterator<Item = &'a FilterSpec>) -> Option<PathChange> {
    path_change(filters.filter_map(|filter| filter.url_rewrite.as_ref()?.known.path.as_ref()).last()?).ok()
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
    rewrites::check_path(path)?;
    Ok(match replace_full_path {
        Some(_) => PathChange::Whole(path.clone()),
        None => PathChange::Prefix(path.trim_end_matches('/').to_owned()),
    })
}
