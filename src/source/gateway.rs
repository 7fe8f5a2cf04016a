//! Reads what a Gateway says about its host, and who may use a route.

mod auth;
pub mod matches;
pub mod rules;
mod sending;
pub mod unknown;

use std::sync::Arc;

use kube::ResourceExt;

use super::annotations::{self, Annotations};
use super::{Reader, near_miss, source_of};
use crate::crd::gateway_api::{Gateway, GatewayObjects, GatewaySpec, Infrastructure};
use crate::crd::names;
use crate::model::{Audience, Fault, Hostname, Reason, Source, SourceKind, Tags};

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
    names::APP_CAPABILITIES,
];

const ON_ROUTES: [&str; 8] = [
    names::IDENTITY_HEADERS,
    names::IDENTITY_TOKEN,
    names::TITLE,
    names::DESCRIPTION,
    names::LISTED,
    names::ALLOW,
    names::FUNNEL,
    names::BYPASS_IDENTITY,
];

pub struct GatewayRequest {
    pub source: Arc<Source>,
    pub object: Arc<Gateway>,
    pub host: Result<Hostname, Fault>,
    pub group: Result<String, Fault>,
    pub tags: Result<Option<Tags>, Fault>,
    pub app_capabilities: Vec<String>,
    /// Who may use the ports without TLS, and those with it.
    pub audiences: [Result<Audience, Fault>; 2],
    /// Set if the Gateway asks for something that it cannot be served without.
    pub refusal: Option<Fault>,
}

impl Reader<'_> {
    pub fn read_gateways(&mut self, objects: &GatewayObjects, chart_class: Option<&str>) {
        for route in objects.routes() {
            let Some(annotations) = &route.metadata.annotations else { continue };
            if annotations.contains_key(names::BYPASS_IDENTITY) {
                self.read_bypass(&source_of(route.kind, route.metadata, false), annotations);
            }
        }
        for gateway in objects.gateways.iter().filter(|gateway| objects.class_of(gateway).is_none()) {
            if chart_class != Some(&gateway.spec.gateway_class_name) {
                self.suspend_for_class(SourceKind::Gateway, &gateway.metadata, &gateway.spec.gateway_class_name);
            }
        }
        for gateway in objects.ours(chart_class) {
            let (source, annotations) =
                (source_of(SourceKind::Gateway, &gateway.metadata, false), gateway.annotations());
            for (key, fault) in annotations.keys().filter_map(|key| Some((key, near_miss::unknown(key, KNOWN, &[])?))) {
                self.report(&source, key, fault);
            }
            for (key, fault) in ignored_fields(&gateway.spec) {
                self.report(&source, &key, fault);
            }
            self.read_options(&source, annotations);
            let app_capabilities = annotations::app_capabilities(annotations).unwrap_or_else(|fault| {
                self.report(&source, names::APP_CAPABILITIES, fault);
                Vec::new()
            });
            let default_host = || Hostname::for_service(&source.namespace, &source.name.replace('.', "-"));
            let class_has_parameters =
                objects.class_of(gateway).is_some_and(|class| class.spec.parameters_ref.is_some());
            self.requests.gateways.push(GatewayRequest {
                host: annotations::read(annotations, names::HOSTNAME, str::parse)
                    .map(|named| named.unwrap_or_else(default_host)),
                group: annotations::group(annotations, names::PROXY_GROUP)
                    .map(|named| named.unwrap_or_else(|| names::DEFAULT_GROUP.to_owned())),
                tags: annotations::tags(annotations, names::TAGS),
                audiences: [false, true].map(|has_tls| {
                    near_miss::check(annotations.keys(), KNOWN, &["allow"])?;
                    annotations::audience(annotations, names::ALLOW, has_tls)
                }),
                refusal: refusal(gateway, class_has_parameters),
                object: Arc::clone(gateway),
                app_capabilities,
                source,
            });
        }
    }
}

fn ignored_fields(spec: &GatewaySpec) -> impl Iterator<Item = (String, Fault)> {
    let Infrastructure { labels, annotations, .. } = &spec.infrastructure;
    let reserved = labels.keys().chain(annotations.keys()).filter(|key| !is_passed_on(key)).map(|key| {
        let advice = "it is not passed on, since it would make an operator act on the Service; remove it";
        (format!("infrastructure {key}"), Fault::new(Reason::IgnoredOption, advice))
    });
    let is_unused = |port: &u16| {
        spec.listeners.iter().all(|listener| listener.port != *port)
            && spec.allowed_listeners.namespaces.from.as_deref().is_none_or(|from| from == "None")
    };
    let unused = spec.tls.frontend.per_port.iter().map(|one| one.port).filter(is_unused).map(|port| {
        (
            format!("tls.frontend.perPort {port}"),
            Fault::new(Reason::IgnoredOption, "no listener has this port; correct it"),
        )
    });
    let of_backend = unknown::written(&spec.tls.backend.unknown).map(|name| unknown::warning("tls.backend", name));
    unknown::ignored("spec", &spec.unknown).chain(reserved).chain(unused).chain(of_backend)
}

/// Whether a key of `spec.infrastructure` goes on the Gateway's Service.
pub fn is_passed_on(key: &str) -> bool {
    !near_miss::looks_like_ours(key) && !key.starts_with("tailscale.com/")
}

fn refusal(gateway: &Gateway, class_has_parameters: bool) -> Option<Fault> {
    if class_has_parameters || gateway.spec.infrastructure.parameters_ref.is_some() {
        return Some(no_parameters());
    }
    if let Some(field) = unknown::protection(&gateway.spec.unknown) {
        return Some(Fault::new(Reason::UnsupportedValue, unknown::advice(field)));
    }
    let is_unsupported = |address: &serde_json::Value| {
        address["value"].as_str().is_some_and(|value| !value.is_empty())
            || address["routability"].as_str().is_some_and(|value| !value.is_empty())
            || address["type"].as_str().is_some_and(|kind| !["IPAddress", "Hostname"].contains(&kind))
    };
    gateway.spec.addresses.iter().any(is_unsupported).then(|| {
        let advice = format!(
            "the tailnet chooses the addresses; remove spec.addresses, and set the name with {}",
            names::HOSTNAME
        );
        Fault::new(Reason::UnsupportedAddress, advice)
    })
}

pub fn no_parameters() -> Fault {
    let advice = format!("tailport takes no parameters; remove parametersRef, and use {}", names::PROXY_GROUP);
    Fault::new(Reason::InvalidParameters, advice)
}

/// Whom a route admits, if its Gateway does. Without `is_neighbour`, which says that both are in one namespace, the
/// internet gets a route only if the route asks for that itself.
pub fn route_audience(annotations: &Annotations, is_neighbour: bool) -> Result<Audience, Fault> {
    near_miss::check(annotations.keys(), &ON_ROUTES, &["allow"])?;
    let is_silent = annotations::read(annotations, names::FUNNEL, annotations::parse_bool)?.is_none();
    match annotations::audience(annotations, names::ALLOW, true)? {
        Audience::Tailnet if is_silent && is_neighbour => Ok(Audience::Internet),
        audience => Ok(audience),
    }
}

/// The annotations of a route that look like tailport's, but have no effect there.
pub fn ignored_on_route(annotations: &Annotations, has_funnel: bool) -> impl Iterator<Item = (&String, Fault)> {
    annotations.iter().filter_map(move |(key, value)| {
        let fault = if key == names::FUNNEL && !has_funnel && annotations::parse_bool(value.trim()) == Ok(true) {
            Fault::new(Reason::IgnoredOption, "the route stays private, because its Gateway lacks it; add it there too")
        } else if KNOWN.contains(&key.as_str()) && !ON_ROUTES.contains(&key.as_str()) {
            Fault::new(Reason::UnknownAnnotation, "it has no effect on a route; move it to the Gateway")
        } else {
            near_miss::unknown(key, &ON_ROUTES, &[])?
        };
        Some((key, fault))
    })
}
