//! Makes an Ingress's claims.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::paths::{Reading, WrittenPath};
use super::sites::{Site, Sites};
use super::tls::TlsEntries;
use super::{IngressPath, IngressRequest, KNOWN, Naming, Parsed, check_protection, nginx};
use crate::crd::names;
use crate::model::filter::Filter;
use crate::model::port::{ListenerProtocol, PortSpec, Rule};
use crate::model::{
    Audience, Claim, Fault, HostEntry, Hostname, HttpMatch, Listener, PathMatch, Protocol, Reason, RouteConfig,
    RouteKey, Tags,
};
use crate::source::annotations::{self, PlainHttp};
use crate::source::{Reader, near_miss};

/// Each path is a route on two ports, and a host can have 1,000 routes.
const MAX_PATHS: usize = 500;
/// For a path that looks like a pattern, but is of a type that has none.
const TAKEN_LITERALLY: &str = "it looks like a pattern, but is taken literally; write the path's prefix alone";
const BESIDE_REGEX: &str = "another path of this host is a regular expression, so ingress-nginx also read this path as \
                            a regular expression, and ignored its case; tailport follows its pathType; to keep the old \
                            matching, add use-regex to this Ingress";

/// What an Ingress's paths compile to.
#[derive(Default)]
struct Compiled {
    rules: Vec<(Arc<HttpMatch>, Result<Rule, Fault>)>,
    paths: Vec<IngressPath>,
    /// By path. Each keeps the host.
    faults: Vec<(String, Fault)>,
    /// Set if a check cannot be made.
    closed: Option<Fault>,
}

/// What all claims of an Ingress have.
struct Shared<'a> {
    certificates: Result<TlsEntries<'a>, Fault>,
    capabilities: Vec<String>,
    group: Option<String>,
    tags: Option<Tags>,
}

impl<'a> Shared<'a> {
    fn read(Parsed { source, annotations, spec, nginx, .. }: &'a Parsed) -> Result<Self, Fault> {
        annotations::read(annotations, names::HOSTNAME, str::parse::<Hostname>)?;
        nginx.invalid.clone().map_or(Ok(()), Err)?;
        Ok(Self {
            certificates: TlsEntries::read(source, spec),
            group: annotations::group(annotations, names::PROXY_GROUP)?,
            capabilities: annotations::app_capabilities(annotations)?,
            tags: annotations::tags(annotations, names::TAGS)?,
        })
    }
}

impl Reader<'_> {
    pub(super) fn claim_paths<'p>(&mut self, ingress: &'p Parsed<'p>, sites: &Sites<'p>) {
        let Parsed { source, annotations, spec, host, naming, nginx, .. } = ingress;
        let (has_tls, chosen) =
            (spec.tls.as_ref().is_some_and(|tls| !tls.is_empty()), annotations::plain_http(annotations));
        let mut checked = near_miss::check(annotations.keys(), KNOWN, &["allow", "http"])
            .and(check_protection(annotations))
            .and(nginx.closed.clone().map_or(Ok(()), Err))
            .and(chosen.clone());
        let audience_of = |is_tls| annotations::audience(annotations, names::ALLOW, is_tls);
        let has_list = Audience::or_nobody(&checked.clone().and_then(|_| audience_of(true))).allow_list().is_some();
        let Compiled { rules, paths, faults, closed } = self.compile(ingress, sites, has_list);
        checked = checked.and_then(|value| closed.map_or(Ok(value), Err));
        let has_checks = paths.iter().any(|path| !path.checks.is_empty());
        self.report_paths(ingress, faults, (has_list || has_checks) && !paths.is_empty());

        let (plain_http, shared) = (nginx.plain_http(chosen.ok().flatten(), has_tls), Shared::read(ingress));
        let ports: &[u16] = if plain_http == PlainHttp::Off { &[443] } else { &[443, 80] };
        for &port in ports {
            let (is_tls, listener) = (port == 443, Listener::new(port, Protocol::Tcp));
            let audience = checked.clone().and_then(|_| audience_of(is_tls));
            let optional = !has_tls && plain_http == PlainHttp::Serve && audience != Ok(Audience::Internet);
            for (matches, rule) in &rules {
                let config = shared.as_ref().map_err(Fault::clone).and_then(|shared| {
                    let mut rule = rule.clone()?;
                    let has_backend = !rule.backends.is_empty();
                    if !is_tls && plain_http == PlainHttp::Redirect && has_backend {
                        rule = Rule::answering(Filter::HttpsRedirect);
                    }
                    let spec = if is_tls && nginx.passthrough && has_backend {
                        passed_through(matches, rule)
                    } else {
                        let client_certificate = nginx.backend.secret.clone().filter(|_| !rule.backends.is_empty());
                        let spec =
                            PortSpec::single(ListenerProtocol::of(Protocol::Tcp, is_tls, true), Some(matches), rule);
                        let spec =
                            PortSpec { client_certificate, app_capabilities: shared.capabilities.clone(), ..spec };
                        let certificates = || shared.certificates.as_ref().map_err(Fault::clone);
                        if is_tls { certificates()?.add_to(spec, matches, optional)? } else { spec }
                    };
                    Ok(RouteConfig::new(spec, shared.group.clone(), shared.tags.clone()))
                });
                let rule = if matches.is_fallback() { "defaultBackend".to_owned() } else { matches.to_string() };
                let claims =
                    if *naming == Naming::Invalid { &mut self.requests.unreadable } else { &mut self.requests.claims };
                claims.push(Claim {
                    source: Arc::clone(source),
                    key: format!("{} {rule}", if is_tls { "https" } else { "http" }),
                    host: host.clone(),
                    route: RouteKey { listener, matches: Some(Arc::clone(matches)) },
                    // A last good route may lack the checks.
                    audience: config.as_ref().err().filter(|_| has_checks).cloned().map_or(audience.clone(), Err),
                    config,
                });
            }
        }
        self.requests.ingresses.push(IngressRequest {
            source: Arc::clone(source),
            host: host.clone(),
            naming: *naming,
            group: annotations::group(annotations, names::PROXY_GROUP).ok().flatten(),
            dns_names: ingress.dns_names(),
            is_ours: true,
            audience: Audience::or_nobody(&checked.and_then(|_| audience_of(true))),
            ports,
            paths,
        });
    }

    fn report_paths(
        &mut self,
        Parsed { source, host, .. }: &Parsed,
        faults: Vec<(String, Fault)>,
        is_restricted: bool,
    ) {
        for (key, mut fault) in faults {
            if is_restricted && fault.reason != Reason::DiffersFromNginx {
                fault.message += ". Until then the requests that it could mean get 403";
            }
            self.report(source, &key, fault);
            self.requests.broken.push(HostEntry { source: Arc::clone(source), key, host: host.clone() });
        }
    }

    fn compile<'p>(&mut self, ingress: &'p Parsed<'p>, sites: &Sites<'p>, has_list: bool) -> Compiled {
        let (Parsed { source, nginx, .. }, mut all, no_site) = (ingress, Compiled::default(), Site::default());
        let mut redirects = BTreeMap::new();
        for path in &ingress.paths {
            let (site, canary) = (sites.of(ingress, path).unwrap_or(&no_site), sites.canary_of(ingress, path));
            let auth = nginx.checks.auth.as_ref().map(|url| sites.auth_filter(url, Some(site), &source.namespace));
            let auth = auth.transpose().map_err(|cause| nginx::invalid("auth-url", &cause));
            all.closed = all.closed.or(site.closed.clone()).or(auth.clone().err());
            let filters = nginx.filters(path, site.client_certificate, auth.ok().flatten());
            let checks: Vec<_> = filters.iter().filter_map(Filter::check_id).collect();

            // ingress-nginx reads all of a site's paths alike. An Ingress that was not written for it keeps its own.
            let follows_site = path.looks_like_pattern() || nginx.is_present && !path.is_root();
            let is_regex = nginx.is_regex(path) || site.has_regex && follows_site;
            let read = path.read(Reading { is_regex, has_list, has_checks: !checks.is_empty() });
            let is_literal = !is_regex && path.looks_like_pattern();
            let remark = match &read {
                Err(cause) => Some(Fault::invalid(cause.clone())),
                Ok(_) if is_literal => Some(Fault::new(Reason::IgnoredOption, TAKEN_LITERALLY)),
                Ok(PathMatch::Leading(_)) => None,
                Ok(_) => {
                    (site.has_regex && !path.is_root()).then(|| Fault::new(Reason::DiffersFromNginx, BESIDE_REGEX))
                }
            };
            let text = path.text.unwrap_or("defaultBackend");
            all.faults.extend(remark.map(|fault| (text.to_owned(), fault)));
            let rule = check_passthrough(ingress, path, site).and_then(|()| {
                let canary = canary.and_then(|(other, target)| Some((other.nginx.canary.as_ref()?, target)));
                nginx.rule(path, filters, canary)
            });
            let aliases = site.aliases.iter().filter(|alias| !sites.has(&source.namespace, alias));
            for name in [path.name.as_ref()].into_iter().chain(aliases.map(|alias| Some(*alias))) {
                let with_name = |path| Arc::new(HttpMatch { host: name.cloned(), path });
                // A default backend has no name, and takes the requests for an alias as it is.
                if path.text.is_none() && name.is_some() {
                    continue;
                }
                all.paths.push(IngressPath {
                    meant: with_name(read.clone().ok().filter(|_| !is_literal).unwrap_or_else(|| path.around())),
                    target: path.target.clone(),
                    rewrite: nginx.rewrite_of(path).cloned(),
                    checks: checks.clone(),
                    is_passed_through: nginx.passthrough,
                });
                let Ok(matches) = read.clone().map(with_name) else { continue };
                let shares = canary
                    .map(|(other, _)| ((Arc::clone(source), Some(Arc::clone(&matches))), Arc::clone(&other.source)));
                self.requests.canaries.extend(shares);
                all.rules.push((matches, rule.clone()));
                if all.rules.len() == MAX_PATHS + 1 {
                    let advice =
                        format!("the Ingress has more than {MAX_PATHS} paths; move those from here on to another host");
                    all.faults.push((text.to_owned(), Fault::new(Reason::LimitReached, advice)));
                }
                redirects.extend(nginx.app_root(name));
            }
            let is_free = |(matches, _): &(HttpMatch, _)| {
                matches.host.as_ref().is_some_and(|name| !sites.has(&source.namespace, name))
            };
            redirects.extend(nginx.www_redirect(path).filter(is_free));
        }
        if ingress.paths.is_empty() {
            all.faults.push((
                "spec".to_owned(),
                Fault::invalid("the Ingress has no path; add one, or a defaultBackend".to_owned()),
            ));
        }
        if nginx.checks.auth.as_ref().is_some_and(|url| sites.is_elsewhere(url, &source.namespace)) {
            let advice =
                "its host is on the tailnet, where a proxy cannot dial it; write the URL of the server's Service";
            self.report(source, &nginx::key("auth-url"), Fault::new(Reason::DiffersFromNginx, advice));
        }
        all.rules.truncate(MAX_PATHS);
        all.rules.retain(|(matches, _)| !redirects.contains_key(&**matches));
        all.rules
            .extend(redirects.into_iter().map(|(matches, filter)| (Arc::new(matches), Ok(Rule::answering(filter)))));
        all
    }
}

/// The proxy sees only the name, so no other rule for that name would be applied.
fn check_passthrough(ingress: &Parsed, path: &WrittenPath, site: &Site) -> Result<(), Fault> {
    let is_full = |name: &String| name.contains('.') && !name.starts_with('*');
    let cause = match path.name.as_ref().is_some_and(is_full) && site.aliases.iter().copied().all(is_full) {
        _ if !ingress.nginx.passthrough => return Ok(()),
        true if path.is_root() && site.paths.len() == 1 => return Ok(()),
        true => "it passes all of a host's connections on; give the host only the path /",
        false => {
            "it goes by the name in a handshake; give each rule a full name without a wildcard, and remove defaultBackend"
        }
    };
    Err(nginx::invalid("ssl-passthrough", cause))
}

fn passed_through(matches: &HttpMatch, rule: Rule) -> PortSpec {
    let ranges = rule.filters.into_iter().filter(|filter| matches!(filter, Filter::SourceRanges(_)));
    let rule = Rule { filters: ranges.collect(), backends: rule.backends, ..Rule::default() };
    let mut spec = PortSpec::single(ListenerProtocol::TlsPassthrough, Some(matches), rule);
    spec.listeners.iter_mut().for_each(|listener| listener.hostname.clone_from(&matches.host));
    spec
}
