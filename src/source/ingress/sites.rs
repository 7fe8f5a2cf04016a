//! A site is what the Ingresses of one namespace serve under one name. Some of ingress-nginx's annotations are for the
//! whole site, whichever of its Ingresses has them.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;

use super::Parsed;
use super::nginx::{self, AuthServer, AuthUrl};
use super::paths::WrittenPath;
use crate::crd::names;
use crate::model::checks::{AuthRequest, ExternalAuth, Subrequest};
use crate::model::filter::Filter;
use crate::model::{AppProtocol, Fault, LeadingPattern, Reason, Target, quote};
use crate::source::near_miss;

/// The name and the namespace. Rules without a name are a site of their Ingress's host.
type SiteKey<'p> = (&'p str, &'p str);
/// The namespace, the name and the path.
type PathKey<'p> = (&'p str, Option<&'p str>, Option<&'p str>);

#[derive(Default)]
pub struct Sites<'p> {
    by_name: BTreeMap<SiteKey<'p>, Site<'p>>,
    mains: BTreeMap<PathKey<'p>, &'p Parsed<'p>>,
    canaries: BTreeMap<PathKey<'p>, (&'p Parsed<'p>, &'p Target)>,
}

#[derive(Default)]
pub struct Site<'p> {
    /// Those of the oldest Ingress first.
    pub paths: Vec<(&'p Parsed<'p>, &'p WrittenPath<'p>)>,
    pub aliases: BTreeSet<&'p String>,
    pub client_certificate: Option<&'p Filter>,
    pub has_regex: bool,
    pub closed: Option<Fault>,
}

fn site_key<'p>(ingress: &'p Parsed, path: &'p WrittenPath) -> SiteKey<'p> {
    (path.name.as_deref().unwrap_or(ingress.host.as_str()), &ingress.source.namespace)
}

fn path_key<'p>(ingress: &'p Parsed, path: &'p WrittenPath) -> PathKey<'p> {
    (&ingress.source.namespace, path.name.as_deref(), path.text)
}

impl<'p> Sites<'p> {
    /// `ingresses` come oldest first.
    pub fn new(ingresses: &'p [Parsed<'p>]) -> Self {
        let mut all = Self::default();
        for ingress in ingresses.iter().filter(|ingress| ingress.nginx.canary.is_none()) {
            for path in &ingress.paths {
                all.mains.entry(path_key(ingress, path)).or_insert(ingress);
                let (site, nginx) = (all.by_name.entry(site_key(ingress, path)).or_default(), &ingress.nginx);
                site.paths.push((ingress, path));
                site.aliases.extend(&nginx.aliases);
                site.client_certificate = site.client_certificate.or(nginx.checks.client_certificate.as_ref());
                site.has_regex |= nginx.is_regex(path);
                if let (None, Some(Fault { reason, message })) = (&site.closed, &nginx.closes_site) {
                    site.closed =
                        Some(Fault::new(*reason, format!("{} has the same host, and its {message}", ingress.source)));
                }
            }
        }
        all
    }

    /// A site that was moved only in part must not lose a protection that the rest has for all of it.
    pub fn add_other_class(&mut self, other: &Parsed) {
        let Parsed { source, nginx, paths, .. } = other;
        let is_for_site = nginx.closes_site.is_some() || nginx.checks.client_certificate.is_some();
        for ((name, _), site) in self.by_name.iter_mut().filter(|((_, own), _)| is_for_site && *own == source.namespace)
        {
            let mut on_site = paths.iter().filter(|path| path.name.as_deref() == Some(name));
            let missing = on_site.find(|path| site.paths.iter().all(|(_, served)| served.plain() != path.plain()));
            if let Some(path) = missing.filter(|_| site.client_certificate.is_none()) {
                let advice = format!(
                    "{source} is of another class, and protects all of {name} with auth-tls-secret or server-snippet; \
                     move it too, or give this Ingress a rule for its path {}",
                    quote(path.plain())
                );
                site.closed.get_or_insert(Fault::new(Reason::UnsupportedProtection, advice));
            }
        }
    }

    pub fn has(&self, namespace: &str, name: &str) -> bool {
        self.by_name.contains_key(&(name, namespace))
    }

    pub fn of(&self, ingress: &'p Parsed, path: &'p WrittenPath) -> Option<&Site<'p>> {
        self.by_name.get(&site_key(ingress, path))
    }

    pub fn canary_of(&self, ingress: &'p Parsed, path: &'p WrittenPath) -> Option<(&'p Parsed<'p>, &'p Target)> {
        self.canaries.get(&path_key(ingress, path)).copied()
    }

    /// Returns the canary's problems, by key. A path that has an error gets no traffic.
    pub fn add_canary(&mut self, canary: &'p Parsed<'p>) -> Vec<(String, Fault)> {
        let mut faults = BTreeMap::new();
        for path in &canary.paths {
            let (key, text) = (path_key(canary, path), path.text.unwrap_or("defaultBackend"));
            let missing =
                "no main Ingress of this namespace and class has this host and path; add one, or remove canary";
            let main = self.mains.get(&key).ok_or(Fault::new(Reason::NoMainIngress, missing));
            let added = main.and_then(|main| {
                canary.nginx.invalid.clone().map_or(Ok(()), Err)?;
                faults.extend(differences(canary, main)?);
                if let Some((first, _)) = self.canaries.get(&key) {
                    let advice = format!("{} is this path's canary already; remove one of the two", first.source);
                    return Err(Fault::new(Reason::PortTaken, advice));
                }
                path.target.as_ref().map_err(|cause| Fault::invalid(cause.clone()))
            });
            match added {
                Ok(target) => drop(self.canaries.insert(key, (canary, target))),
                Err(fault) => drop(faults.insert(text.to_owned(), fault)),
            }
        }
        faults.into_iter().collect()
    }

    /// A URL of one of the namespace's own sites leads straight to its Service, since a pod cannot dial a host.
    pub fn auth_filter(&self, url: &AuthUrl, own: Option<&Site>, namespace: &str) -> Result<Filter, String> {
        let site = match &url.server {
            AuthServer::SameHost => own,
            AuthServer::At(target) => self.by_name.get(&(&target.service, namespace)).filter(|_| target.is_outside()),
        };
        let (target, has_tls) = match (site, &url.server) {
            (None, AuthServer::At(target)) => (target.clone(), url.request.has_tls),
            _ => site.and_then(|site| site.backend_for(&url.request.target, own.is_some_and(|own| ptr::eq(own, site)))).ok_or(
                "tailport cannot tell which Service answers this URL without a check or a rewrite; write the URL of the Service, as in \
                 http://<name>.<namespace>.svc:<port>/<path>",
            )?,
        };
        let request = AuthRequest::Subrequest(Subrequest { has_tls, ..url.request.clone() });
        let response_headers = Some(url.response_headers.clone());
        Ok(Filter::ExternalAuth(Box::new(ExternalAuth { server: Some(target.into()), request, response_headers })))
    }

    /// Whether the URL's name is a site of other namespaces only.
    pub fn is_elsewhere(&self, url: &AuthUrl, namespace: &str) -> bool {
        let AuthServer::At(Target { service: name, .. }) = &url.server else { return false };
        let first = self.by_name.range((name.as_str(), "")..).next();
        name.contains('.') && !self.has(namespace, name) && first.is_some_and(|((other, _), _)| other == name)
    }
}

impl Site<'_> {
    /// The Service of the longest path that takes a request, and whether it has TLS. On the guarded site itself `/` does
    /// not count: it leads to the app, which may answer any path with 200.
    fn backend_for(&self, target: &str, is_guarded: bool) -> Option<(Target, Option<bool>)> {
        let takes = |path: &WrittenPath| {
            if self.has_regex && path.looks_like_pattern() {
                let matches =
                    |text: &str| LeadingPattern::parse(path.plain()).is_ok_and(|it| it.matches(text.as_bytes()));
                return matches(target) && !(is_guarded && matches("/any"));
            }
            let rest = target.strip_prefix(path.plain().trim_end_matches('/'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '?']))
                && !(is_guarded && path.plain() == "/")
        };
        let taking = self.paths.iter().rev().filter(|(_, path)| takes(path));
        let (Parsed { nginx, .. }, path) = taking.max_by_key(|(_, path)| path.text.map(str::len))?;
        let is_open = nginx.closed.is_none() && nginx.checks.auth.is_none() && nginx.checks.basic_auth.is_none();
        let is_direct = is_open && nginx.rewrite_of(path).is_none() && nginx.redirect_of(path).is_none();
        let has_tls = nginx.backend.options.protocol.map(|protocol| protocol == AppProtocol::Https);
        Some((path.target.clone().ok().filter(|_| is_direct)?, has_tls))
    }
}

/// A canary's requests get the main Ingress's settings. It must not ask for a protection that this would take away.
fn differences(canary: &Parsed, main: &Parsed) -> Result<Vec<(String, Fault)>, Fault> {
    let mut own = canary.annotations.clone();
    own.retain(|key, value| main.annotations.get(key).map(|theirs| theirs.trim()) != Some(value.trim()));
    let advice = format!("a canary gets the settings of {}; give that the same value, or remove it here", main.source);
    let of_tailport = own
        .keys()
        .find(|key| near_miss::looks_like_ours(key) && key.rsplit('/').any(|part| near_miss::resembles(part, "allow")));
    if let Some(key) = nginx::first_protection(&own).or(of_tailport) {
        return Err(Fault::new(Reason::UnsupportedProtection, format!("annotation {}: {advice}", quote(key))));
    }
    super::check_protection(&own)?;
    own.retain(|key, _| key.starts_with(names::PREFIX) || nginx::is_honoured(key) && !key.contains("/canary"));
    Ok(own.into_keys().map(|key| (key, Fault::new(Reason::UnknownAnnotation, &advice))).collect())
}
