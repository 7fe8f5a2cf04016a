//! ingress-nginx's annotations, and the rules that they compile to.

mod auth;
mod backend;
mod canary;
mod checks;
mod cors;
mod lists;
mod routing;
mod values;

pub use self::auth::{AuthServer, AuthUrl};
use self::backend::BackendSettings;
use self::canary::CanaryShare;
use self::checks::Checks;
pub use self::lists::{first_protection, is_honoured};
use self::routing::Routing;
use self::values::{Values, parse_bool};
use super::paths::WrittenPath;
use crate::crd::names;
use crate::model::filter::{Filter, HeaderChanges, PathChange};
use crate::model::port::Rule;
use crate::model::{Fault, HttpMatch, PathMatch, Reason, Source, SourceKind, Target};
use crate::source::annotations::{self, Annotations, PlainHttp};
use crate::source::source_of;

pub const PREFIX: &str = "nginx.ingress.kubernetes.io/";

pub fn key(name: &str) -> String {
    format!("{PREFIX}{name}")
}

pub fn invalid(name: &str, cause: &str) -> Fault {
    annotations::invalid(&key(name), cause)
}

#[derive(Default)]
pub(super) struct Settings {
    /// Whether the Ingress has any of these annotations.
    pub is_present: bool,
    /// Set if a protection cannot be given.
    pub closed: Option<Fault>,
    /// Set if that protection is for all Ingresses of its names.
    pub closes_site: Option<Fault>,
    /// Set if requests would go elsewhere than the user wants.
    pub invalid: Option<Fault>,
    /// By annotation.
    pub warnings: Vec<(String, Fault)>,
    pub aliases: Vec<String>,
    pub passthrough: bool,
    pub canary: Option<CanaryShare>,
    pub checks: Checks,
    pub backend: BackendSettings,
    routing: Routing,
    cors: Option<Filter>,
}

impl Settings {
    pub fn read(source: &Source, annotations: &Annotations, has_root: bool) -> Self {
        if !annotations.keys().any(|key| key.starts_with(PREFIX)) {
            return Self::default();
        }
        let mut values = Values::new(source, annotations);
        lists::judge(&mut values);
        let (checks, mut passthrough) =
            (Checks::read(&mut values), values.routing("ssl-passthrough", parse_bool) == Some(true));
        let (aliases, canary) = (routing::aliases(&mut values), CanaryShare::read(&mut values));
        let (backend, routing, cors) =
            (BackendSettings::read(&mut values), Routing::read(&mut values), cors::read(&mut values));
        if passthrough && !has_root {
            let advice = "it has no effect without the path /; add that, or remove it";
            values.warnings.push((key("ssl-passthrough"), Fault::new(Reason::UnknownAnnotation, advice)));
            passthrough = false;
        } else if passthrough {
            lists::judge_beside_passthrough(&mut values);
        }
        let Values { closed, invalid, warnings, .. } = values;
        Self {
            closed,
            is_present: true,
            closes_site: closes_site(source, annotations),
            invalid,
            warnings,
            aliases,
            passthrough,
            canary,
            checks,
            backend,
            routing,
            cors,
        }
    }

    /// `chosen` is tailport's own annotation.
    pub fn plain_http(&self, chosen: Option<PlainHttp>, has_tls: bool) -> PlainHttp {
        let Routing { ssl_redirect, force_ssl_redirect, .. } = self.routing;
        match chosen {
            Some(PlainHttp::Off) => PlainHttp::Off,
            _ if self.passthrough => PlainHttp::Redirect,
            Some(chosen) => chosen,
            None if force_ssl_redirect || has_tls && ssl_redirect != Some(false) => PlainHttp::Redirect,
            None => PlainHttp::Serve,
        }
    }

    /// As a regular expression, `/` takes what the prefix takes.
    pub fn is_regex(&self, path: &WrittenPath) -> bool {
        !self.passthrough && (self.routing.use_regex && !path.is_root() || self.routing.target_of(path).is_some())
    }

    pub fn redirects_all(&self) -> bool {
        self.routing.redirect.is_some()
    }

    pub fn rewrite_of(&self, path: &WrittenPath) -> Option<&PathChange> {
        self.routing.target_of(path)?.as_ref().ok()
    }

    pub fn redirect_of(&self, path: &WrittenPath) -> Option<&Filter> {
        self.routing.redirect.as_ref().or_else(|| self.routing.target_of(path)?.as_ref().err())
    }

    /// The filters that come before a request is changed, in the order of nginx's phases.
    pub fn filters(&self, path: &WrittenPath, of_site: Option<&Filter>, auth: Option<Filter>) -> Vec<Filter> {
        let Checks { ranges, client_certificate, body_limit, rate_limit, basic_auth, .. } = &self.checks;
        let own = client_certificate.as_ref().filter(|own| Some(*own) != of_site);
        let first = [ranges.as_ref(), of_site, own, self.cors.as_ref()];
        let first = first.into_iter().flatten().cloned();
        if let Some(redirect) = self.redirect_of(path).filter(|_| !self.passthrough) {
            return first.chain([redirect.clone()]).collect();
        }
        let without_password = HeaderChanges { remove: vec!["Authorization".to_owned()], ..HeaderChanges::default() };
        let rest = [body_limit, rate_limit, basic_auth].into_iter().flatten().cloned().chain(auth);
        first.chain(rest).chain(basic_auth.as_ref().map(|_| Filter::RequestHeaders(without_password))).collect()
    }

    pub fn rule(
        &self,
        path: &WrittenPath,
        mut filters: Vec<Filter>,
        canary: Option<(&CanaryShare, &Target)>,
    ) -> Result<Rule, Fault> {
        if let [.., Filter::RedirectTo { .. }] = filters[..] {
            return Ok(Rule { filters, ..Rule::default() });
        }
        let target = path.target.clone().map_err(Fault::invalid)?;
        let (hostname, rewrite) = (self.routing.upstream_host(&target)?, self.rewrite_of(path).cloned());
        filters.extend(self.routing.forwarded_prefix.clone().map(Filter::ForwardedPrefix));
        filters
            .extend((hostname.is_some() || rewrite.is_some()).then_some(Filter::Rewrite { hostname, path: rewrite }));
        let session =
            self.backend.session(if self.is_regex(path) || path.looks_like_pattern() { "/" } else { path.plain() });
        let mut rule = Rule { filters, session, options: self.backend.options.clone(), ..Rule::to_service(target) };
        if let Some((share, target)) = canary {
            share.add_to(&mut rule, target);
        }
        Ok(rule)
    }

    pub fn app_root(&self, name: Option<&String>) -> Option<(HttpMatch, Filter)> {
        let url = format!("$scheme://${{http_host}}{}", self.routing.app_root.as_ref().filter(|_| !self.passthrough)?);
        let matches = HttpMatch { host: name.cloned(), path: PathMatch::Exact("/".to_owned()) };
        Some((matches, Filter::RedirectTo { url, status: 302 }))
    }

    /// From the name with `www.` to the one without, or the other way round.
    pub fn www_redirect(&self, path: &WrittenPath) -> Option<(HttpMatch, Filter)> {
        let name = path.name.as_ref().filter(|name| self.routing.from_to_www && !name.starts_with('*'))?;
        let other = name.strip_prefix("www.").map_or_else(|| format!("www.{name}"), str::to_owned);
        let matches = HttpMatch { host: Some(other), path: PathMatch::prefix("/") };
        Some((matches, Filter::RedirectTo { url: format!("$scheme://{name}$request_uri"), status: 308 }))
    }
}

/// Reads only the annotations that are for a whole site.
fn closes_site(source: &Source, annotations: &Annotations) -> Option<Fault> {
    let of_site = annotations.iter().filter(|(key, _)| lists::is_for_site(key));
    let of_site = of_site.map(|(key, value)| (key.clone(), value.clone())).collect();
    let mut values = Values::new(source, &of_site);
    lists::judge(&mut values);
    checks::client_certificate(&mut values);
    values.closed
}

/// What refuses an Ingress with these annotations, whatever else it has. Other tools may still fill in their variables.
pub fn refusal_anywhere(annotations: &Annotations) -> Option<Fault> {
    let mut plain = annotations.clone();
    plain.retain(|key, value| {
        key.ends_with("-source-range") && !value.contains('$') && !value.contains('{') || key == names::FUNNEL
    });
    let source = source_of(SourceKind::Ingress, &<_>::default(), false);
    let Settings { closed, warnings, .. } = Settings::read(&source, &plain, false);
    let of_ranges = warnings.into_iter().map(|(_, fault)| fault).find(|fault| fault.reason == Reason::NoTailnetAddress);
    lists::CLOSING.iter().find_map(|name| lists::closing(annotations, name)).or(closed).or(of_ranges)
}
