//! What a source serves on a port. Lines, Services, Ingresses and Gateways all compile to these types.
//!
//! A TailnetHost stores them as they are. A change that an older proxy would misread needs a new `crd::FORMAT`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::checks::AccessSecret;
use super::filter::{ApiServerMode, Filter, PathChange, Redirect};
use super::sending::{BackendOptions, Canary, Retry, SessionPersistence};
use super::sign_in::{Listing, SignIn};
use super::{
    Audience, BackendRef, HttpMatch, PathMatch, Protocol, ProxyProtocol, SecretRef, SourceRef, Target, Tls, ValueMatch,
    shorten,
};

/// What a regular expression counts as, towards a limit in bytes. It stands for its memory and its time.
const PATTERN_BYTES: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PortSpec {
    /// They differ in their hostnames, and their protocols can share a port. Only a Gateway has more than one.
    pub listeners: Vec<PortListener>,
    /// Set if the port needs the certificate of a Secret, of the group or of the tailnet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_protocol: Option<ProxyProtocol>,
    /// The capabilities that the backends are told about.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub app_capabilities: Vec<String>,
    /// In PEM. If set, a client whose TLS the port terminates needs a certificate from one of these CAs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_authorities: Option<String>,
    /// Set if such a client is asked for a certificate, and served without a valid one too.
    #[serde(skip_serializing_if = "is_default")]
    pub any_client: bool,
    /// The certificate for backends that ask for one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_certificate: Option<SecretRef>,
    /// Set if the cluster's pods may use it too.
    #[serde(skip_serializing_if = "is_default")]
    pub in_cluster: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortListener {
    pub protocol: ListenerProtocol,
    #[serde(default, skip_serializing_if = "is_default")]
    pub matching: HostMatching,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    /// If empty, the group's or the tailnet's certificate is served.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<SecretRef>,
    /// A closed listener keeps its clients away from listeners with wider hostnames.
    #[serde(default, skip_serializing_if = "is_default")]
    pub closed: bool,
    /// The oldest first.
    pub routes: Vec<RuleSet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ListenerProtocol {
    Http,
    Https,
    TlsTerminate,
    TlsPassthrough,
    Tcp,
    Udp,
}

/// What a client sends first. Only listeners that agree on it can share a port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FirstMessage {
    Anything,
    HttpRequest,
    TlsHello,
}

/// Which API's meaning a listener gives to host names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HostMatching {
    /// `*` is one or more labels. A TLS connection is good for all names of its listener.
    #[default]
    Gateway,
    /// `*` is one label, and the host's short name also stands for its MagicDNS name. A TLS connection is good for the
    /// names that get its certificate.
    Ingress,
}

/// The rules of one object for some host names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RuleSet {
    /// Set for a Gateway's route. Otherwise the rules belong to the source of the whole `PortSpec`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<SourceRef>,
    /// Empty for every name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hostnames: Vec<String>,
    /// Set if a Gateway's route admits fewer callers than its Gateway does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audience: Option<Audience>,
    #[serde(skip_serializing_if = "is_default")]
    pub sign_in: SignIn,
    #[serde(skip_serializing_if = "is_default")]
    pub listing: Listing,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Rule {
    /// Empty unless the rule is for HTTP or gRPC.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub matches: Vec<RequestMatch>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<Filter>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub backends: Vec<WeightedBackend>,
    /// For the whole response, with all attempts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_millis: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<SessionPersistence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<Canary>,
    #[serde(skip_serializing_if = "is_default")]
    pub options: BackendOptions,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RequestMatch {
    pub path: PathMatch,
    /// A gRPC method of any service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_segment: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// The names are in lower case.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, ValueMatch>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub query: BTreeMap<String, ValueMatch>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightedBackend {
    /// None if the reference is invalid, so that its share of the traffic fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<BackendRef>,
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub weight: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<Filter>,
}

impl PortSpec {
    /// One listener with one rule, as a line, a Service's port or an Ingress's path asks for.
    pub fn single(protocol: ListenerProtocol, matches: Option<&HttpMatch>, mut rule: Rule) -> Self {
        rule.matches.extend(matches.map(|matches| RequestMatch::from(matches.path.clone())));
        let hostnames = Vec::from_iter(matches.and_then(|matches| matches.host.clone()));
        let listener = PortListener {
            protocol,
            matching: if protocol.is_http() { HostMatching::Ingress } else { HostMatching::Gateway },
            hostname: None,
            secrets: Vec::new(),
            closed: false,
            routes: vec![RuleSet { hostnames, rules: vec![rule], ..RuleSet::default() }],
        };
        Self { listeners: vec![listener], ..Self::default() }
    }

    pub fn for_api_server(mode: ApiServerMode) -> Self {
        let rule = Rule::answering(Filter::ApiServer(mode));
        let mut spec = Self::single(ListenerProtocol::Https, Some(&HttpMatch::default()), rule);
        // kubectl can verify one name and ask for another.
        spec.listeners.iter_mut().for_each(|listener| listener.matching = HostMatching::Gateway);
        spec
    }

    /// Gives the listeners that terminate TLS these Secrets.
    pub fn with_tls(mut self, secrets: &[SecretRef], tls: &Tls) -> Self {
        for listener in self.listeners.iter_mut().filter(|listener| listener.protocol.terminates_tls()) {
            (listener.secrets, self.tls) = (secrets.to_vec(), Some(tls.clone()));
        }
        self
    }

    pub fn first_message(&self) -> FirstMessage {
        self.listeners.first().map_or(FirstMessage::Anything, |listener| listener.protocol.first_message())
    }

    pub fn rule_sets(&self) -> impl Iterator<Item = &RuleSet> + Clone {
        self.listeners.iter().flat_map(|listener| &listener.routes)
    }

    pub fn has(&self, is_wanted: impl Fn(ListenerProtocol) -> bool) -> bool {
        self.listeners.iter().any(|listener| is_wanted(listener.protocol))
    }

    /// The rule of a source that is not a Gateway.
    pub fn own_rule(&self) -> Option<&Rule> {
        self.rule_sets().next().filter(|set| set.source.is_none())?.rules.first()
    }

    /// The requests that the source has claimed, unless it has the whole port.
    pub fn own_match(&self) -> Option<HttpMatch> {
        let path = self.own_rule().filter(|_| !self.is_api_server())?.matches.first()?.path.clone();
        Some(HttpMatch { host: self.rule_sets().next()?.hostnames.first().cloned(), path })
    }

    /// The Service of a source that is not a Gateway.
    pub fn service(&self) -> Option<&Target> {
        Some(&self.own_rule()?.backends.first()?.name.as_ref()?.target)
    }

    /// `service`, and then those of its canary and of its checks.
    pub fn own_targets(&self) -> impl Iterator<Item = &Target> {
        let own = self.rule_sets().filter(|set| set.source.is_none());
        own.flat_map(RuleSet::references).map(|name| &name.target)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rule_sets().flat_map(|set| &set.rules)
    }

    pub fn access_secrets(&self) -> impl Iterator<Item = &AccessSecret> {
        self.rules().flat_map(|rule| {
            let of_backends = rule.options.tls.iter().filter_map(|tls| tls.authorities.as_ref());
            rule.filters.iter().filter_map(Filter::secret).chain(of_backends)
        })
    }

    /// Whether `old` lacks one of its checks, and so must not be served in its place.
    pub fn adds_checks_to(&self, old: &Self) -> bool {
        let is_in_old = |rule: &Rule| old.rules().any(|one| one.matches == rule.matches && one.has_checks_of(rule));
        !self.rules().filter(|rule| rule.has_checks()).all(is_in_old)
    }

    pub fn is_redirect(&self) -> bool {
        self.own_rule().is_some_and(|rule| rule.filters.contains(&Filter::HttpsRedirect))
    }

    pub fn is_start_page(&self) -> bool {
        self.own_rule().is_some_and(|rule| rule.filters == [Filter::StartPage])
    }

    pub fn is_dns(&self) -> bool {
        self.own_rule().is_some_and(|rule| rule.filters == [Filter::Dns])
    }

    /// The DNS names that the rules are for, each with the rules.
    pub fn dns_names(&self) -> impl Iterator<Item = (&String, &RuleSet)> {
        let sets = self.listeners.iter().flat_map(|listener| listener.routes.iter().map(move |set| (listener, set)));
        let names = sets.flat_map(|(listener, set)| {
            let of_tls = self.tls.iter().flat_map(|tls| &tls.names).filter(|_| set.source.is_none());
            let own = set.hostnames.iter().map(|name| narrower(name, listener.hostname.as_ref()));
            own.chain(of_tls).map(move |name| (name, set))
        });
        // A name without a dot stands for the MagicDNS name.
        names.filter(|(name, _)| name.contains('.'))
    }

    pub fn is_api_server(&self) -> bool {
        self.own_rule().is_some_and(|rule| matches!(rule.filters[..], [Filter::ApiServer(_)]))
    }

    /// The backend, as tables and metrics name it.
    pub fn backend_name(&self) -> String {
        match self.service() {
            Some(target) => target.to_string(),
            None if self.is_redirect() => "a redirect to HTTPS".to_owned(),
            None if let Some([.., Filter::RedirectTo { url, .. }]) = self.own_rule().map(|rule| &rule.filters[..]) => {
                format!("a redirect to {}", shorten(url, 100))
            }
            None if self.is_start_page() => "the start page".to_owned(),
            None if self.is_dns() => "the group's DNS".to_owned(),
            None if self.is_api_server() => "the Kubernetes API".to_owned(),
            None => "the Gateway's routes".to_owned(),
        }
    }

    /// The TLS Secrets that the open listeners name.
    pub fn secrets(&self) -> impl Iterator<Item = &SecretRef> + Clone {
        self.listeners.iter().filter(|listener| !listener.closed).flat_map(|listener| &listener.secrets)
    }
}

impl ListenerProtocol {
    pub fn of(transport: Protocol, has_tls: bool, is_http: bool) -> Self {
        match (transport, has_tls, is_http) {
            (Protocol::Udp, ..) => Self::Udp,
            (Protocol::Tcp, false, false) => Self::Tcp,
            (Protocol::Tcp, true, false) => Self::TlsTerminate,
            (Protocol::Tcp, false, true) => Self::Http,
            (Protocol::Tcp, true, true) => Self::Https,
        }
    }

    pub fn transport(self) -> Protocol {
        if self == Self::Udp { Protocol::Udp } else { Protocol::Tcp }
    }

    pub fn first_message(self) -> FirstMessage {
        match self {
            Self::Http => FirstMessage::HttpRequest,
            Self::Https | Self::TlsTerminate | Self::TlsPassthrough => FirstMessage::TlsHello,
            Self::Tcp | Self::Udp => FirstMessage::Anything,
        }
    }

    pub fn terminates_tls(self) -> bool {
        matches!(self, Self::Https | Self::TlsTerminate)
    }

    pub fn is_http(self) -> bool {
        matches!(self, Self::Http | Self::Https)
    }

    /// The protocol's name in Gateway API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Http => "HTTP",
            Self::Https => "HTTPS",
            Self::TlsTerminate | Self::TlsPassthrough => "TLS",
            Self::Tcp | Self::Udp => self.transport().name(),
        }
    }
}

impl RuleSet {
    /// What it counts as, towards a host's limit in bytes.
    pub fn size(&self) -> usize {
        let patterns: usize = self.rules.iter().flat_map(|rule| &rule.matches).map(RequestMatch::patterns).sum();
        stored_size(self) + patterns * PATTERN_BYTES
    }

    /// The backends that clients are sent to. Mirrors do not count.
    pub fn backends(&self) -> impl Iterator<Item = &BackendRef> {
        self.rules.iter().flat_map(|rule| &rule.backends).filter_map(|backend| backend.name.as_ref())
    }

    /// `backends`, the mirrors, and the servers of checks.
    pub fn references(&self) -> impl Iterator<Item = &BackendRef> {
        self.backends().chain(self.rules.iter().flat_map(Rule::all_filters).filter_map(Filter::backend))
    }
}

impl Rule {
    pub fn to_service(target: Target) -> Self {
        let backend = WeightedBackend { name: Some(target.into()), weight: 1, filters: Vec::new() };
        Self { backends: vec![backend], ..Self::default() }
    }

    /// A rule whose filter answers the request.
    pub fn answering(filter: Filter) -> Self {
        Self { filters: vec![filter], ..Self::default() }
    }

    /// The filters of a request that goes to `backend`, in their order.
    pub fn filters_for<'a>(&'a self, backend: Option<&'a WeightedBackend>) -> impl Iterator<Item = &'a Filter> + Clone {
        self.filters.iter().chain(backend.into_iter().flat_map(|backend| &backend.filters))
    }

    /// How the path changes on its way to `backend`.
    pub fn rewrite_for<'a>(&'a self, backend: Option<&'a WeightedBackend>) -> Option<&'a PathChange> {
        let change = |filter: &'a Filter| if let Filter::Rewrite { path, .. } = filter { path.as_ref() } else { None };
        self.filters_for(backend).filter_map(change).last()
    }

    /// Each backend and mirror that can get a request, and how the path changes on the way.
    pub fn destinations(&self) -> impl Iterator<Item = (&BackendRef, Option<&PathChange>)> {
        self.backends.iter().flat_map(|backend| {
            let names = backend.name.iter().chain(self.filters_for(Some(backend)).filter_map(Filter::mirror));
            names.map(|name| (name, self.rewrite_for(Some(backend))))
        })
    }

    pub fn replaces_prefix(&self) -> bool {
        self.all_filters().any(|filter| {
            matches!(
                filter,
                Filter::Rewrite { path: Some(PathChange::Prefix(_)), .. }
                    | Filter::Redirect(Redirect { path: Some(PathChange::Prefix(_)), .. })
            )
        })
    }

    pub fn has_checks(&self) -> bool {
        self.filters.iter().any(Filter::is_check)
    }

    pub fn checks(&self) -> Vec<u64> {
        self.filters.iter().filter_map(Filter::check_id).collect()
    }

    pub fn has_checks_of(&self, other: &Self) -> bool {
        other.filters.iter().filter(|filter| filter.is_check()).all(|check| self.filters.contains(check))
    }

    pub fn admits_nobody(&self) -> bool {
        self.all_filters().any(|filter| *filter == Filter::Unknown)
    }

    fn all_filters(&self) -> impl Iterator<Item = &Filter> {
        self.filters.iter().chain(self.backends.iter().flat_map(|backend| &backend.filters))
    }
}

impl RequestMatch {
    fn patterns(&self) -> usize {
        let values = self.headers.values().chain(self.query.values());
        usize::from(matches!(self.path, PathMatch::Pattern(_) | PathMatch::Leading(_)))
            + values.filter(|value| matches!(value, ValueMatch::Pattern { .. })).count()
    }

    /// Among matches for one host and path, the greater wins. This is Gateway API's order.
    pub fn conditions(&self) -> impl Ord + use<> {
        (self.last_segment.is_some(), self.method.is_some(), self.headers.len(), self.query.len())
    }
}

impl From<PathMatch> for RequestMatch {
    fn from(path: PathMatch) -> Self {
        Self { path, ..Self::default() }
    }
}

/// Whether every name that `name` stands for is also one of `pattern`. In Gateway API, `*` is one or more labels.
pub fn is_within(name: &str, pattern: &str) -> bool {
    pattern.strip_prefix('*').map_or(name == pattern, |domain| name.len() > domain.len() && name.ends_with(domain))
}

/// The names of a route that its listener lets through.
pub fn narrower<'a>(of_route: &'a String, of_listener: Option<&'a String>) -> &'a String {
    of_listener.filter(|own| is_within(own, of_route)).unwrap_or(of_route)
}

/// How few names a hostname stands for. Every name counts as 0.
pub fn precision(hostname: &str) -> usize {
    if hostname.starts_with('*') { hostname.len() } else { usize::MAX }
}

/// The `precision` of the hostname that fits a client's name best, if one does. An empty list fits every name.
pub fn fit(hostnames: &[String], name: &str) -> Option<usize> {
    let fitting = hostnames.iter().filter(|hostname| is_within(name, hostname));
    fitting.map(|hostname| precision(hostname)).max().or(hostnames.is_empty().then_some(0))
}

/// How many bytes a value takes in a TailnetHost.
pub fn stored_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn one() -> u32 {
    1
}

#[expect(clippy::trivially_copy_pass_by_ref)] // serde passes a reference
fn is_one(weight: &u32) -> bool {
    *weight == 1
}
