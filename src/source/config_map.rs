//! Reads ConfigMap lines of the form `<host>.<port>: <namespace>/<service>:<port>`.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use super::annotations::{self, Annotations};
use super::line::{LineOptions, LineValue, parse_key};
use super::{BackendUse, Reader, mirrored, near_miss, source_of};
use crate::crd::names;
use crate::model::port::{ListenerProtocol, PortSpec, Rule};
use crate::model::{
    Audience, Claim, Fault, Handover, HostEntry, Hostname, Listener, Protocol, Reason, RouteConfig, RouteKey, Source,
    SourceKind, Target, Tls, first_label, parse_label, quote,
};

const KNOWN: &[&str] = &[
    names::IDENTITY_HEADERS,
    names::IDENTITY_TOKEN,
    names::TITLE,
    names::DESCRIPTION,
    names::LISTED,
    names::IN_CLUSTER,
    names::RENAMED_FROM,
    names::PROXY_GROUP,
    names::TAGS,
    names::ALLOW,
    names::FUNNEL,
    names::TLS_SECRET,
    names::APP_CAPABILITIES,
    names::BYPASS_IDENTITY,
];

/// What applies to all lines of one ConfigMap.
struct Shared {
    source: Arc<Source>,
    protocol: Protocol,
    /// With their keys in lower case.
    annotations: Annotations,
    /// The misspelt allow annotations. Each closes the lines of one host, or all lines if it names no host.
    near_misses: Vec<(Option<String>, Fault)>,
}

#[derive(Clone, Copy)]
pub enum Rank {
    Main(Protocol),
    /// A team ConfigMap, whose label gives the protocol.
    Team,
}

impl Reader<'_> {
    /// A main ConfigMap that also has the team label is read only once, as a main ConfigMap.
    pub fn read_config_maps(
        &mut self,
        main: impl Iterator<Item = (Protocol, Arc<ConfigMap>)>,
        teams: impl Iterator<Item = Arc<ConfigMap>>,
    ) {
        let mut read = BTreeSet::new();
        for (protocol, config_map) in main {
            self.read_config_map(&config_map, Rank::Main(protocol));
            read.insert(config_map.uid());
        }
        for config_map in teams.filter(|config_map| !read.contains(&config_map.uid())) {
            self.read_config_map(&config_map, Rank::Team);
        }
    }

    pub fn read_config_map(&mut self, config_map: &ConfigMap, rank: Rank) {
        let source = source_of(SourceKind::ConfigMap, &config_map.metadata, matches!(rank, Rank::Main(_)));
        let label = config_map.labels().get(names::SERVICES_LABEL).map_or("", String::as_str);
        let protocol = match (rank, Protocol::from_name(label)) {
            (Rank::Main(protocol), _) | (Rank::Team, Some(protocol)) => protocol,
            (Rank::Team, None) => {
                let fault = Fault::invalid(format!("the label is {}; set it to tcp or udp", quote(label)));
                for key in config_map.data.iter().flat_map(|data| data.keys()) {
                    self.record_broken_line(&source, key);
                }
                return self.report(&source, names::SERVICES_LABEL, fault);
            }
        };
        let annotations: Annotations =
            config_map.annotations().iter().map(|(key, value)| (key.to_ascii_lowercase(), value.clone())).collect();
        for key in config_map.annotations().keys().filter(|key| *key != names::MIRRORED) {
            if let Some(fault) = near_miss::unknown(&key.to_ascii_lowercase(), KNOWN, &near_miss::HOST_PREFIXES) {
                self.report(&source, key, fault);
            }
        }
        self.read_handovers(&source, config_map);
        for key in config_map.binary_data.iter().flat_map(|data| data.keys()) {
            self.record_broken_line(&source, key);
            self.report(
                &source,
                key,
                Fault::invalid("it is under binaryData; save it as UTF-8 text, under data".to_owned()),
            );
        }
        self.read_bypass(&source, &annotations);
        self.read_options(&source, &annotations);
        // Skip mirrored lines, because their Services make their own claims with their own priority.
        let mirrored = mirrored::ours(config_map);
        let near_misses = annotations.keys().filter_map(|key| self.misspelt_allow(key)).collect();
        let (shared, first_claim) = (Shared { source, protocol, annotations, near_misses }, self.requests.claims.len());
        for (key, value) in config_map.data.iter().flatten().filter(|(key, _)| !mirrored.contains_key(*key)) {
            self.read_line(&shared, key, value);
        }
        self.report_unused_allow_lists(&shared, first_claim);
        self.note_left_behind(&shared);
    }

    /// If `key` is a misspelt allow annotation, returns the host that it names, and the fault of the lines it closes.
    fn misspelt_allow(&self, key: &str) -> Option<(Option<String>, Fault)> {
        let (prefix, name) = key.split_once('/').unwrap_or((key, ""));
        let host = Some(first_label(name).to_owned());
        if key.starts_with(names::HOST_ALLOW_PREFIX) {
            let cause = parse_key(name, self.shared_host, Protocol::Tcp).err().filter(|_| name.contains('.'))?;
            return Some((host, annotations::invalid(key, &cause)));
        }
        let fault = near_miss::closing(key, &near_miss::unknown(key, KNOWN, &near_miss::HOST_PREFIXES)?);
        if near_miss::resembles(first_label(prefix), "allow") {
            Some((host, fault))
        } else {
            near_miss::resembles(name, "allow").then_some((None, fault))
        }
    }

    /// Reports each allow list that is for no line, since a typo in its host or port leaves a route open.
    fn report_unused_allow_lists(&mut self, Shared { source, annotations, protocol, .. }: &Shared, first_claim: usize) {
        let mut unused: BTreeSet<_> =
            annotations.keys().filter(|key| key.starts_with(names::HOST_ALLOW_PREFIX)).collect();
        for claim in self.requests.claims.iter().skip(first_claim) {
            if unused.is_empty() {
                return;
            }
            for key in allow_keys(&claim.key, &claim.host, claim.route.listener) {
                unused.remove(&key);
            }
        }
        for key in unused {
            let advice =
                "no line of this ConfigMap has that host and port, so it protects nothing; correct or remove it";
            self.report(source, key, Fault::new(Reason::UnknownAnnotation, advice));
            // A range has been edited, and its list has not.
            let Ok((host, listed)) =
                parse_key(key.trim_start_matches(names::HOST_ALLOW_PREFIX), self.shared_host, *protocol)
            else {
                continue;
            };
            for claim in self.requests.claims.iter_mut().skip(first_claim) {
                let [exact, ..] = allow_keys(&claim.key, &claim.host, claim.route.listener);
                if claim.host == host && claim.route.listener.overlaps(listed) && !annotations.contains_key(&exact) {
                    claim.audience =
                        Err(annotations::invalid(key, &format!("it has other ports than the line; write {exact}")));
                }
            }
        }
    }

    fn note_left_behind(&mut self, Shared { source, annotations, .. }: &Shared) {
        let Some(options) = self.requests.options.get_mut(&source.reference()) else { return };
        let Some(Ok(old)) = &options.renamed_from else { return };
        let names_old = |key: &&String| {
            near_miss::HOST_PREFIXES
                .iter()
                .filter_map(|prefix| key.strip_prefix(prefix))
                .any(|name| first_label(name) == old.as_str())
        };
        options.left_behind = annotations
            .keys()
            .find(names_old)
            .map(|key| annotations::invalid(key, "it is for the old host; give it the new name"));
    }

    pub fn read_handovers(&mut self, source: &Arc<Source>, config_map: &ConfigMap) {
        for (key, value) in config_map.annotations() {
            if let Err(fault) = self.read_handover(source, key, value) {
                self.report(source, key, fault);
            }
        }
    }

    /// Does nothing unless `key` is `owner.tailport.dev/<host>`.
    fn read_handover(&mut self, source: &Arc<Source>, key: &str, value: &str) -> Result<(), Fault> {
        if value.trim().is_empty() {
            return Ok(());
        }
        let lower_case = key.to_ascii_lowercase();
        let Some(host) = lower_case.strip_prefix(names::HOST_OWNER_PREFIX) else {
            return Ok(());
        };
        let invalid = |cause: String| Fault::new(Reason::InvalidAnnotation, cause);
        let host: Hostname = host.parse().map_err(invalid)?;
        if !source.main {
            return Err(Fault::new(
                Reason::NotAllowed,
                "only a main ConfigMap can hand a host over; move the annotation there",
            ));
        }
        if host == *self.shared_host {
            return Err(invalid("the shared host is open to all namespaces; remove the annotation".to_owned()));
        }
        let namespace = parse_label("namespace", value);
        let handover = Handover { source: Arc::clone(source), key: key.to_owned(), namespace: namespace.clone().ok() };
        let first = self.requests.handovers.entry(host.to_string()).or_insert(handover);
        if first.namespace != Some(namespace.map_err(invalid)?) {
            first.namespace = None;
            return Err(invalid(format!("{} hands host {host} to another namespace; make them agree", first.source)));
        }
        Ok(())
    }

    /// Records the host that an invalid line names, so that a typo does not remove the host.
    fn record_broken_line(&mut self, source: &Arc<Source>, key: &str) {
        let host = match parse_key(key, self.shared_host, Protocol::Tcp) {
            Ok((host, _)) => Ok(host),
            Err(_) => key.split('.').next().unwrap_or_default().parse(),
        };
        self.requests.broken.extend(host.map(|host| HostEntry {
            source: Arc::clone(source),
            key: key.to_owned(),
            host,
        }));
    }

    fn read_line(&mut self, shared: &Shared, key: &str, value: &str) {
        let Shared { source, protocol, annotations, .. } = shared;
        let value = value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if value.is_empty() {
            return;
        }
        let (host, listener) = match parse_key(key, self.shared_host, *protocol) {
            Ok(route) => route,
            Err(cause) => {
                self.record_broken_line(source, key);
                return self.report(source, key, Fault::invalid(cause));
            }
        };
        let looks_like_http = value
            .rsplit(':')
            .take(2)
            .any(|word| ["http", "https"].iter().any(|meant| near_miss::resembles(word, meant)));
        let value = LineValue::split(value, listener);
        let options = value.options();
        let has_bad_option = options.is_err();
        let audience = options
            .as_ref()
            .map_err(Fault::clone)
            .and_then(|options| shared.audience(key, &host, listener, options.tls));
        let LineOptions { proxy_protocol, tls, http, ignored } = options.unwrap_or_default();
        let route = RouteKey { listener, matches: http.then(Arc::default) };
        let config = value.target(&source.namespace).and_then(|target| {
            self.check_namespace(source, &target)?;
            if let Some(whole) = ignored {
                let advice = format!(
                    "{} has an option that is ignored; the options after a TCP port are ::PROXY, ::PROXYv2, ::HTTPS, \
                     ::HTTP and ::TLS",
                    quote(whole)
                );
                self.report(source, key, Fault::new(Reason::IgnoredOption, advice));
            }
            let for_host = |prefix: &str, general: &str| shared.first_present([format!("{prefix}{host}")], general);
            let listener_protocol = ListenerProtocol::of(*protocol, tls, http);
            let mut spec = PortSpec::single(listener_protocol, route.matches.as_deref(), Rule::to_service(target));
            spec.proxy_protocol = proxy_protocol;
            if http {
                spec.app_capabilities = annotations::app_capabilities(annotations)?;
            }
            if tls {
                let key = for_host(names::HOST_TLS_SECRET_PREFIX, names::TLS_SECRET);
                spec = spec.with_tls(&annotations::tls_secrets(annotations, &key, &source.namespace)?, &Tls::default());
            }
            let group = annotations::group(annotations, &for_host(names::HOST_PROXY_GROUP_PREFIX, names::PROXY_GROUP))?;
            Ok(RouteConfig::new(
                spec,
                group,
                annotations::tags(annotations, &for_host(names::HOST_TAGS_PREFIX, names::TAGS))?,
            ))
        });
        let is_plain = !(http || has_bad_option && looks_like_http);
        if (config.is_err() || has_bad_option)
            && (!is_plain || !has_bad_option && Audience::or_nobody(&audience).allow_list().is_some())
            && let Ok(target) = value.target(&source.namespace)
            && self.check_namespace(source, &target).is_ok()
        {
            let (protocol, source) = (*protocol, source.reference());
            self.requests.invalid_uses.push(BackendUse { is_plain, target, protocol, source });
        }
        self.requests.claims.push(Claim {
            source: Arc::clone(source),
            key: key.to_owned(),
            host,
            route,
            audience,
            config,
        });
    }

    /// Only main ConfigMaps, and ConfigMaps in the operator's namespace, may point at another namespace.
    fn check_namespace(&self, source: &Source, target: &Target) -> Result<(), Fault> {
        let (theirs, ours) = (&target.namespace, &source.namespace);
        if source.main || ours == self.namespace || theirs == ours {
            return Ok(());
        }
        let advice = format!(
            "it points at namespace {theirs}, but a team ConfigMap may point only at its own, {ours}; \
             move the line to a ConfigMap in {theirs}, or to a main ConfigMap"
        );
        Err(Fault::new(Reason::NotAllowed, advice))
    }
}

impl Shared {
    fn first_present(&self, specific: impl IntoIterator<Item = String>, general: &str) -> String {
        specific.into_iter().find(|key| self.annotations.contains_key(key)).unwrap_or_else(|| general.to_owned())
    }

    fn audience(&self, key: &str, host: &Hostname, listener: Listener, has_tls: bool) -> Result<Audience, Fault> {
        let is_named = |named: &String| named == host.as_str() || named == key;
        if let Some((_, fault)) = self.near_misses.iter().find(|(named, _)| named.as_ref().is_none_or(is_named)) {
            return Err(fault.clone());
        }
        annotations::audience(
            &self.annotations,
            &self.first_present(allow_keys(key, host, listener), names::ALLOW),
            has_tls,
        )
    }
}

/// The annotations that can hold a line's allow list, the most specific first.
fn allow_keys(key: &str, host: &Hostname, listener: Listener) -> [String; 3] {
    let (prefix, port) = (names::HOST_ALLOW_PREFIX, listener.span());
    [format!("{prefix}{host}.{port}"), format!("{prefix}{}", key.to_ascii_lowercase()), format!("{prefix}{host}")]
}
