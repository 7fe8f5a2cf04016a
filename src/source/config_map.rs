//! Reads ConfigMap lines of the form `<host>.<port>: <namespace>/<service>:<port>`.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use super::annotations::{self, Annotations};
use super::{Reader, mirrored, near_miss, source_of};
use crate::crd::names;
use crate::model::{
    Access, Claim, Fault, Handover, HostEntry, Hostname, Listener, Protocol, ProxyProtocol, Reason, RouteConfig,
    RouteOptions, Source, SourceKind, Target, parse_label, parse_port, quote,
};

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
        let annotations =
            config_map.annotations().iter().map(|(key, value)| (key.to_ascii_lowercase(), value.clone())).collect();
        for key in config_map.annotations().keys().filter(|key| *key != names::MIRRORED) {
            if let Some(fault) = near_miss::unknown(
                &key.to_ascii_lowercase(),
                &[names::PROXY_GROUP, names::TAGS],
                &near_miss::HOST_PREFIXES,
            ) {
                self.report(&source, key, fault);
            }
        }
        for (key, value) in config_map.annotations() {
            if let Err(fault) = self.read_handover(&source, key, value) {
                self.report(&source, key, fault);
            }
        }
        for key in config_map.binary_data.iter().flat_map(|data| data.keys()) {
            self.record_broken_line(&source, key);
            self.report(
                &source,
                key,
                Fault::invalid("it is under binaryData; save it as UTF-8 text, under data".to_owned()),
            );
        }
        // Skip mirrored lines, because their Services make their own claims with their own priority.
        let mirrored = mirrored::ours(config_map);
        for (key, value) in config_map.data.iter().flatten().filter(|(key, _)| !mirrored.contains_key(*key)) {
            self.read_line(&source, &annotations, protocol, key, value);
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
        let host = match parse_key(key, self.shared_host) {
            Ok((host, _)) => Ok(host),
            Err(_) => key.split('.').next().unwrap_or_default().parse(),
        };
        self.requests.broken.extend(host.map(|host| HostEntry {
            source: Arc::clone(source),
            key: key.to_owned(),
            host,
        }));
    }

    fn read_line(
        &mut self,
        source: &Arc<Source>,
        annotations: &Annotations,
        protocol: Protocol,
        key: &str,
        value: &str,
    ) {
        let value = value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if value.is_empty() {
            return;
        }
        let (host, port) = match parse_key(key, self.shared_host) {
            Ok(route) => route,
            Err(cause) => {
                self.record_broken_line(source, key);
                return self.report(source, key, Fault::invalid(cause));
            }
        };
        let config = parse_value(value, &source.namespace, protocol).and_then(|value| {
            self.check_namespace(source, &value.target)?;
            if let Some(word) = value.ignored {
                let advice =
                    format!("{} is ignored; after a TCP port, ::PROXY or ::PROXYv2 sends a PROXY header", quote(word));
                self.report(source, key, Fault::new(Reason::IgnoredOption, advice));
            }
            let for_host = |prefix: &str, general: &str| {
                Some(format!("{prefix}{host}"))
                    .filter(|key| annotations.contains_key(key))
                    .unwrap_or(general.to_owned())
            };
            Ok(RouteConfig {
                options: RouteOptions {
                    target: value.target,
                    proxy_protocol: value.proxy_protocol,
                    access: Access::EVERYONE,
                },
                group: annotations::group(annotations, &for_host(names::HOST_PROXY_GROUP_PREFIX, names::PROXY_GROUP))?,
                tags: annotations::tags(annotations, &for_host(names::HOST_TAGS_PREFIX, names::TAGS))?,
            })
        });
        self.requests.claims.push(Claim {
            source: Arc::clone(source),
            key: key.to_owned(),
            host,
            listener: Listener { port, protocol },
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

fn parse_key(key: &str, shared_host: &Hostname) -> Result<(Hostname, u16), String> {
    let (host, port) = key.rsplit_once('.').map_or((None, key), |(host, port)| (Some(host), port));
    if port.is_empty() || port.bytes().any(|byte| byte.is_ascii_alphabetic()) {
        return Err("the key has no port; write <host>.<port>, as in db.5432".to_owned());
    }
    Ok((host.map_or_else(|| Ok(shared_host.clone()), str::parse)?, parse_port(port)?))
}

struct Value<'a> {
    target: Target,
    proxy_protocol: Option<ProxyProtocol>,
    /// An unknown word. ingress-nginx ignores such words, so the route must still work.
    ignored: Option<&'a str>,
}

/// Reads `<target>[:<header from clients>[:<header to the backend>]]`.
fn parse_value<'a>(value: &'a str, namespace: &str, protocol: Protocol) -> Result<Value<'a>, Fault> {
    let (target, options) =
        value.match_indices(':').nth(1).map_or((value, ""), |(at, _)| (&value[..at], &value[at + 1..]));
    let target = Target::parse(target, namespace).map_err(Fault::invalid)?;
    let (accept, send) =
        options.split_once(':').map_or((options.trim(), ""), |(accept, send)| (accept.trim(), send.trim()));
    let header = |word: &str| match (protocol, word.to_ascii_lowercase().as_str()) {
        (Protocol::Tcp, "proxy" | "proxyv1") => Some(ProxyProtocol::V1),
        (Protocol::Tcp, "proxyv2") => Some(ProxyProtocol::V2),
        _ => None,
    };
    if header(accept).is_some() {
        return Err(Fault::invalid(
            ":PROXY would accept a PROXY header from clients, who could forge their address with it; \
             remove it, or write ::PROXY to send one to the backend"
                .to_owned(),
        ));
    }
    let ignored = [accept, send].into_iter().find(|word| !word.is_empty() && header(word).is_none());
    Ok(Value { target, proxy_protocol: header(send), ignored })
}
