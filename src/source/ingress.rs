//! Reads an Ingress. Each of its paths becomes a claim on port 443, and one on port 80.

mod foreign;
mod tls;

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::networking::v1::{HTTPIngressPath, Ingress, IngressBackend, IngressClass, IngressSpec};
use kube::ResourceExt;

pub use self::foreign::check_protection;
use super::annotations::{self, PlainHttp};
use super::{Reader, near_miss, source_of};
use crate::crd::names;
use crate::model::filter::Filter;
use crate::model::port::{ListenerProtocol, PortSpec, Rule};
use crate::model::{
    Audience, Claim, Fault, HostEntry, Hostname, HttpMatch, Listener, PathMatch, Protocol, Reason, RouteConfig,
    RouteKey, Source, SourceKind, Target, first_label, parse_label, quote,
};

const KNOWN: [&str; 7] = [
    names::HOSTNAME,
    names::PROXY_GROUP,
    names::TAGS,
    names::ALLOW,
    names::FUNNEL,
    names::HTTP,
    names::APP_CAPABILITIES,
];
/// The older way to write `ingressClassName`.
pub const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";
/// Each path is a route on two ports, and a host can have 1,000 routes.
const MAX_PATHS: usize = 500;
const MAX_PATH_LENGTH: usize = 512;

/// The IngressClasses that tailport serves.
pub struct Classes {
    ours: BTreeSet<String>,
    existing: BTreeSet<String>,
}

impl Classes {
    /// The chart's class counts even if its object is missing, so that deleting that object removes no host.
    pub fn new(from_chart: Option<&str>, classes: &[Arc<IngressClass>]) -> Self {
        let is_ours = |class: &&Arc<IngressClass>| {
            class.spec.as_ref().and_then(|spec| spec.controller.as_deref()) == Some(names::INGRESS_CONTROLLER)
        };
        let ours = classes.iter().filter(is_ours).map(|class| class.name_any()).chain(from_chart.map(str::to_owned));
        Self { ours: ours.collect(), existing: classes.iter().map(|class| class.name_any()).collect() }
    }

    pub fn serves(&self, ingress: &Ingress) -> bool {
        class_of(ingress).is_some_and(|class| self.ours.contains(class))
    }
}

fn class_of(ingress: &Ingress) -> Option<&str> {
    let class = ingress.spec.as_ref().and_then(|spec| spec.ingress_class_name.as_ref());
    class.or(ingress.annotations().get(CLASS_ANNOTATION)).map(|class| class.trim())
}

/// What the planner needs of an Ingress besides its claims: to choose its host, and to guard its paths.
pub struct IngressRequest {
    pub source: Arc<Source>,
    pub host: Hostname,
    pub naming: Naming,
    /// False for one of another class that has an allow list.
    pub is_ours: bool,
    /// Who may use it over TLS.
    pub audience: Audience,
    pub ports: &'static [u16],
    /// All of them, even those that make no claim.
    pub paths: Vec<IngressPath>,
}

/// Where the name of an Ingress's host comes from. An earlier one says more about what the user wants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Naming {
    /// The annotation cannot be read.
    Invalid,
    /// The annotation, or a name in `tls` that no rule has.
    Chosen,
    /// A name in `tls` that is also a rule's host.
    FromRule,
    /// The Ingress's own namespace and name.
    Generated,
}

/// One path, or the default backend.
pub struct IngressPath {
    /// For a path that is refused, or is served although it looks like a pattern: all that it could have meant.
    pub meant: Arc<HttpMatch>,
    /// None if it is refused.
    served: Option<Arc<HttpMatch>>,
    pub target: Result<Target, String>,
}

impl Reader<'_> {
    pub fn read_ingresses(&mut self, ingresses: &[Arc<Ingress>], classes: &Classes) {
        for (ingress, spec) in ingresses.iter().filter_map(|ingress| Some((ingress, ingress.spec.as_ref()?))) {
            let class = class_of(ingress);
            if classes.serves(ingress) {
                self.read_ingress(ingress, spec);
                continue;
            }
            if let Some(class) = class.filter(|class| !classes.existing.contains(*class)) {
                self.suspend_for_class(SourceKind::Ingress, &ingress.metadata, class);
            }
            self.suspend_if_adopted(SourceKind::Ingress, &ingress.metadata, class);
            if ingress.annotations().contains_key(names::ALLOW) {
                // Its class may be a typo, so its paths stay guarded. Nothing else of it counts.
                let mut alone = Reader::new(self.namespace, self.shared_host, self.tunack);
                alone.read_ingress(ingress, spec);
                let read = alone.requests.ingresses.into_iter();
                self.requests.ingresses.extend(read.map(|request| IngressRequest { is_ours: false, ..request }));
            }
        }
    }

    fn read_ingress(&mut self, ingress: &Ingress, spec: &IngressSpec) {
        let (source, annotations) = (source_of(SourceKind::Ingress, &ingress.metadata, false), ingress.annotations());
        for (key, value) in annotations {
            if let Some(fault) = near_miss::unknown(key, &KNOWN, &[]).or_else(|| foreign::ignored(key, value)) {
                self.report(&source, key, fault);
            }
        }
        let named_host = annotations::read(annotations, names::HOSTNAME, str::parse::<Hostname>);
        let (host, naming) = match &named_host {
            Ok(Some(host)) => (host.clone(), Naming::Chosen),
            Ok(None) => default_host(&source, spec),
            Err(_) => (default_host(&source, spec).0, Naming::Invalid),
        };
        let has_tls = spec.tls.as_ref().is_some_and(|tls| !tls.is_empty());
        let plain_http = annotations::plain_http(annotations);
        let checked = near_miss::check(annotations.keys(), &KNOWN, &["allow", "http"])
            .and(check_protection(annotations))
            .and(plain_http.clone());
        let plain_http =
            plain_http.ok().flatten().unwrap_or(if has_tls { PlainHttp::Redirect } else { PlainHttp::Serve });
        let audience_for =
            |is_tls| checked.clone().and_then(|_| annotations::audience(annotations, names::ALLOW, is_tls));
        let over_tls = Audience::or_nobody(&audience_for(true));
        let paths = self.paths(&source, spec, &host, over_tls.allow_list().is_some());
        let shared = named_host.clone().and_then(|_| {
            let certificates = tls::TlsEntries::read(&source, spec);
            let group = annotations::group(annotations, names::PROXY_GROUP)?;
            Ok((
                certificates,
                annotations::app_capabilities(annotations)?,
                group,
                annotations::tags(annotations, names::TAGS)?,
            ))
        });

        let ports: &[u16] = if plain_http == PlainHttp::Off { &[443] } else { &[443, 80] };
        for &port in ports {
            let (is_tls, listener) = (port == 443, Listener { port, protocol: Protocol::Tcp });
            let (audience, protocol) = (audience_for(is_tls), ListenerProtocol::of(Protocol::Tcp, is_tls, true));
            let optional = !has_tls && plain_http == PlainHttp::Serve && audience != Ok(Audience::Internet);
            for (matches, target) in paths.iter().filter_map(|path| Some((path.served.as_ref()?, &path.target))) {
                let config =
                    shared.as_ref().map_err(Fault::clone).and_then(|(certificates, capabilities, group, tags)| {
                        let rule = match target.clone().map_err(Fault::invalid)? {
                            _ if !is_tls && plain_http == PlainHttp::Redirect => Rule::answering(Filter::HttpsRedirect),
                            target => Rule::to_service(target),
                        };
                        let mut spec = PortSpec::single(protocol, Some(matches), rule);
                        if is_tls {
                            spec = certificates.as_ref().map_err(Fault::clone)?.add_to(spec, matches, optional)?;
                        }
                        spec.app_capabilities.clone_from(capabilities);
                        Ok(RouteConfig::new(spec, group.clone(), tags.clone()))
                    });
                let rule = if matches.is_fallback() { "defaultBackend".to_owned() } else { matches.to_string() };
                let claims = if named_host.is_ok() { &mut self.requests.claims } else { &mut self.requests.unreadable };
                claims.push(Claim {
                    source: Arc::clone(&source),
                    key: format!("{} {rule}", if is_tls { "https" } else { "http" }),
                    host: host.clone(),
                    route: RouteKey { listener, matches: Some(Arc::clone(matches)) },
                    audience: audience.clone(),
                    config,
                });
            }
        }
        self.requests.ingresses.push(IngressRequest {
            source,
            host,
            naming,
            is_ours: true,
            audience: over_tls,
            ports,
            paths,
        });
    }

    /// Reports the paths that cannot be served, and keeps their host.
    fn paths(&mut self, source: &Arc<Source>, spec: &IngressSpec, host: &Hostname, has_list: bool) -> Vec<IngressPath> {
        let of_default = |backend| IngressPath {
            meant: Arc::default(),
            served: Some(Arc::default()),
            target: target(source, backend),
        };
        let mut paths: Vec<_> = spec.default_backend.iter().map(of_default).collect();
        let (mut faults, mut served_paths) = (Vec::new(), paths.len());
        for rule in spec.rules.iter().flatten() {
            let name = rule.host.as_deref().map(str::to_ascii_lowercase).filter(|host| !host.is_empty());
            let with_name = |path| Arc::new(HttpMatch { host: name.clone(), path });
            for path in rule.http.iter().flat_map(|http| &http.paths) {
                let text = path.path.as_deref().filter(|path| !path.is_empty()).unwrap_or("/");
                let (read, is_pattern) = (path_match(text, path, has_list), PathMatch::looks_like_pattern(text));
                let meant = match &read {
                    Ok(read) if !is_pattern => with_name(read.clone()),
                    // Every path starts with the same bytes as its own beginning.
                    _ => with_name(PathMatch::around_pattern(&text[..text.floor_char_boundary(MAX_PATH_LENGTH)])),
                };
                served_paths += usize::from(read.is_ok());
                let fault = match &read {
                    Err(cause) => Some(Fault::invalid(cause.clone())),
                    Ok(_) if served_paths == MAX_PATHS + 1 => Some(Fault::new(
                        Reason::LimitReached,
                        format!("the Ingress has more than {MAX_PATHS} paths; move those from here on to another host"),
                    )),
                    Ok(_) => is_pattern.then(|| Fault::new(Reason::IgnoredOption, TAKEN_LITERALLY)),
                };
                faults.extend(fault.map(|fault| (text, fault)));
                let served = read.ok().filter(|_| served_paths <= MAX_PATHS).map(with_name);
                paths.push(IngressPath { meant, served, target: target(source, &path.backend) });
            }
        }
        if paths.is_empty() {
            faults.push(("spec", Fault::invalid("the Ingress has no path; add one, or a defaultBackend".to_owned())));
        }
        for (key, mut fault) in faults {
            if has_list && !paths.is_empty() {
                fault.message += ". Until then the requests that it could mean get 403";
            }
            let entry = HostEntry { source: Arc::clone(source), key: key.to_owned(), host: host.clone() };
            self.requests.broken.push(entry);
            self.report(source, key, fault);
        }
        paths
    }
}

/// For a path that looks like a pattern, but is of a type that has none.
const TAKEN_LITERALLY: &str = "it looks like a pattern, but is taken literally; write the path's prefix alone";

/// The same name as Tailscale's operator chooses, so that URLs survive a migration.
fn default_host(source: &Source, spec: &IngressSpec) -> (Hostname, Naming) {
    let first = spec.tls.iter().flatten().next().and_then(|tls| tls.hosts.as_ref()?.first());
    let Some(host) = first.and_then(|name| first_label(name).parse().ok()) else {
        let host = Hostname::for_service(&source.namespace, &(source.name.replace('.', "-") + "-ingress"));
        return (host, Naming::Generated);
    };
    let is_of_rule = spec.rules.iter().flatten().any(|rule| rule.host.as_ref() == first);
    (host, if is_of_rule { Naming::FromRule } else { Naming::Chosen })
}

/// `ImplementationSpecific` means `Prefix`. A pattern that was taken literally would leave its paths to other rules, so
/// it is refused if they are restricted.
fn path_match(
    text: &str,
    HTTPIngressPath { path_type, .. }: &HTTPIngressPath,
    has_list: bool,
) -> Result<PathMatch, String> {
    if text.len() > MAX_PATH_LENGTH {
        return Err(format!("the path is longer than {MAX_PATH_LENGTH} characters; shorten it"));
    }
    match path_type.as_str() {
        _ if !text.starts_with('/') => Err("the path does not start with a slash; add one".to_owned()),
        kind if (has_list || kind == "ImplementationSpecific") && PathMatch::looks_like_pattern(text) => Err(
            "wildcards and regular expressions are not supported; write the path's prefix alone, with the type Prefix"
                .to_owned(),
        ),
        "Exact" => Ok(PathMatch::Exact(text.to_owned())),
        "Prefix" | "ImplementationSpecific" => Ok(PathMatch::prefix(text)),
        other => Err(format!("{} is not a pathType; write Prefix or Exact", quote(other))),
    }
}

fn target(source: &Source, backend: &IngressBackend) -> Result<Target, String> {
    let service = backend.service.as_ref().ok_or("the backend is not a Service; name one")?;
    let port =
        service.port.as_ref().and_then(|port| port.name.clone().or(port.number.map(|number| number.to_string())));
    Ok(Target {
        namespace: source.namespace.clone(),
        service: parse_label("Service name", &service.name)?,
        port: port.ok_or("the backend has no port; give its name or number")?.parse()?,
        pod: None,
    })
}
