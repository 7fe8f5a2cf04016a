//! Reads an Ingress. Each of its paths becomes a claim on port 443, and one on port 80.

mod claims;
mod foreign;
pub mod nginx;
mod paths;
mod sites;
mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::networking::v1::{Ingress, IngressClass, IngressSpec};
use kube::ResourceExt;

pub use self::foreign::check_protection;
use self::paths::WrittenPath;
use self::sites::Sites;
use super::annotations::{self, Annotations};
use super::{Reader, near_miss, source_of};
use crate::crd::names;
use crate::model::filter::PathChange;
use crate::model::{Audience, Hostname, HttpMatch, Source, SourceKind, Target, first_label};

const KNOWN: &[&str] = &[
    names::IDENTITY_HEADERS,
    names::IDENTITY_TOKEN,
    names::TITLE,
    names::DESCRIPTION,
    names::LISTED,
    names::IN_CLUSTER,
    names::RENAMED_FROM,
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

/// The canary Ingress that has a share in a main Ingress's rule.
pub type Canaries = BTreeMap<(Arc<Source>, Option<Arc<HttpMatch>>), Arc<Source>>;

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

pub fn class_of(ingress: &Ingress) -> Option<&str> {
    let class = ingress.spec.as_ref().and_then(|spec| spec.ingress_class_name.as_ref());
    class.or(ingress.annotations().get(CLASS_ANNOTATION)).map(|class| class.trim())
}

/// What the planner needs of an Ingress besides its claims: to choose its host, and to guard its paths.
pub struct IngressRequest {
    pub source: Arc<Source>,
    pub host: Hostname,
    pub naming: Naming,
    pub group: Option<String>,
    /// The DNS names that its host could be called after. Empty if the user has chosen the host.
    pub dns_names: Vec<String>,
    /// False for one of another class that restricts some paths.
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
    pub target: Result<Target, String>,
    pub rewrite: Option<PathChange>,
    /// The ids of its checks.
    pub checks: Vec<u64>,
    pub is_passed_through: bool,
}

/// What one Ingress says, before the others that have its names are considered.
struct Parsed<'a> {
    source: Arc<Source>,
    annotations: &'a Annotations,
    spec: &'a IngressSpec,
    host: Hostname,
    naming: Naming,
    nginx: nginx::Settings,
    paths: Vec<WrittenPath<'a>>,
}

impl<'a> Parsed<'a> {
    fn new(ingress: &'a Ingress) -> Option<Self> {
        let (source, spec) = (source_of(SourceKind::Ingress, &ingress.metadata, false), ingress.spec.as_ref()?);
        let annotations = ingress.annotations();
        let (host, naming) = match annotations::read(annotations, names::HOSTNAME, str::parse::<Hostname>) {
            Ok(Some(host)) => (host, Naming::Chosen),
            Ok(None) => default_host(&source, spec),
            Err(_) => (default_host(&source, spec).0, Naming::Invalid),
        };
        let mut paths = paths::written(&source, spec);
        let nginx = nginx::Settings::read(&source, annotations, paths.iter().any(WrittenPath::is_root));
        if nginx.redirects_all() {
            paths.extend(paths::of_bare_hosts(spec));
        }
        Some(Self { source, annotations, spec, host, naming, nginx, paths })
    }

    fn dns_names(&self) -> Vec<String> {
        let of_tls = self.spec.tls.iter().flatten().flat_map(|tls| tls.hosts.iter().flatten());
        let is_short = of_tls.clone().next().is_some_and(|name| !name.contains('.'));
        if is_short || self.annotations.get(names::HOSTNAME).is_some_and(|host| !host.trim().is_empty()) {
            return Vec::new();
        }
        self.paths.iter().filter_map(|path| path.name.as_ref()).chain(of_tls).cloned().collect()
    }
}

impl Reader<'_> {
    pub fn read_ingresses(&mut self, ingresses: &[Arc<Ingress>], classes: &Classes) {
        let (ours, others): (Vec<_>, Vec<_>) = ingresses.iter().partition(|ingress| classes.serves(ingress));
        let mut ours: Vec<_> = ours.into_iter().filter_map(|ingress| Parsed::new(ingress)).collect();
        ours.sort_by(|one, other| one.source.cmp(&other.source));
        for Parsed { source, annotations, nginx, .. } in &ours {
            let unknown = |key| near_miss::unknown(key, KNOWN, &[]).or_else(|| foreign::ignored(annotations, key));
            let faults = annotations.keys().filter_map(|key| Some((key.clone(), unknown(key)?)));
            faults.chain(nginx.warnings.clone()).for_each(|(key, fault)| self.report(source, &key, fault));
        }
        let mut sites = Sites::new(&ours);
        for canary in ours.iter().filter(|ingress| ingress.nginx.canary.is_some()) {
            for (key, fault) in sites.add_canary(canary) {
                self.report(&canary.source, &key, fault);
            }
        }
        let others: Vec<_> = others.into_iter().filter(|ingress| ingress.spec.is_some()).collect();
        let is_restricted = |ingress: &&&Arc<Ingress>| {
            ingress.annotations().contains_key(names::ALLOW) || nginx::first_protection(ingress.annotations()).is_some()
        };
        let mut restricted: Vec<_> =
            others.iter().filter(is_restricted).filter_map(|it| Some((Parsed::new(it)?, class_of(it)))).collect();
        restricted.sort_by(|(one, _), (other, _)| one.source.cmp(&other.source));
        for (other, class) in restricted {
            sites.add_other_class(&other);
            self.guard_other_class(other, class, &sites);
        }
        for main in ours.iter().filter(|ingress| ingress.nginx.canary.is_none()) {
            self.read_options(&main.source, main.annotations);
            self.claim_paths(main, &sites);
        }
        for ingress in others {
            let class = class_of(ingress);
            if let Some(class) = class.filter(|class| !classes.existing.contains(*class)) {
                self.suspend_for_class(SourceKind::Ingress, &ingress.metadata, class);
            }
            self.suspend_if_adopted(SourceKind::Ingress, &ingress.metadata, class);
        }
    }

    /// Its class may be a typo, or it may be a part of a site that has not been moved yet. So its paths stay guarded.
    fn guard_other_class(&mut self, mut parsed: Parsed, class: Option<&str>, sites: &Sites) -> Option<()> {
        let was_meant = class.is_some_and(|class| near_miss::resembles(class, names::INGRESS_CLASS))
            || parsed.annotations.keys().any(|key| near_miss::looks_like_ours(key));
        let namespace = &parsed.source.namespace;
        let is_in_site = |path: &WrittenPath| path.name.as_ref().is_some_and(|name| sites.has(namespace, name));
        parsed.paths.retain(|path| was_meant || is_in_site(path) && !path.is_root());
        let mut alone = Reader::new(self.namespace, self.shared_host, self.tunack);
        alone.claim_paths(&parsed, &Sites::new(std::slice::from_ref(&parsed)));
        let read = alone.requests.ingresses.pop().filter(|request| !request.paths.is_empty())?;
        self.requests.ingresses.push(IngressRequest { is_ours: false, ..read });
        Some(())
    }
}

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
