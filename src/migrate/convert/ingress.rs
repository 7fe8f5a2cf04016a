//! Ingresses, and the values from which something makes one.
//!
//! The official operator serves an Ingress at its MagicDNS name, and ignores the host's domain and the Secrets. tailport
//! uses both, so the conversion removes them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::annotations::{Role, annotate, is_variable};
use super::facts::CONTROLLER;
use super::site::Site;
use super::{Converter, escape, has_official_keys, official_name, remove};
use crate::crd::names;
use crate::inspect::manifests::text_at;
use crate::inspect::official::{CLASS, Class};
use crate::source::ingress::{CLASS_ANNOTATION, check_protection, nginx};

/// Where charts keep the name, best first.
const HOSTS: [&str; 6] = ["/tls/0/hosts/0", "/hosts/0/host", "/hosts/0/name", "/hosts/0", "/hostname", "/host"];

impl Converter<'_> {
    pub(super) fn ingress(&mut self, value: &mut Value, site: Site) {
        let (mut theirs, others): (Vec<_>, Vec<_>) = site
            .classes(value, Class::Ingress)
            .into_iter()
            .partition(|(_, name)| self.facts.official.has(Class::Ingress, name));
        let in_annotation = format!("{}/{}", site.annotations(), escape(CLASS_ANNOTATION));
        let is_in_annotation = self.facts.official.has(Class::Ingress, text_at(value, &in_annotation));
        if theirs.is_empty() && is_in_annotation {
            let advice = "the official operator reads only ingressClassName, so it does not serve this Ingress; set ingressClassName, or remove the annotation";
            return self.unsupported(&in_annotation, advice);
        } else if theirs.is_empty() {
            if !self.nginx_ingress(value, site) {
                self.other_ingress(value, site, others.first());
            }
            return;
        } else if let Some((pointer, advice)) = obstacle(value, site).or_else(|| self.misnamed_port(value)) {
            return self.unsupported(&pointer, advice);
        }

        self.remove_nginx_annotations(value, site);
        let group = self.site_annotations(value, site, Role::Ingress);
        self.backends(value, group);
        theirs.extend(is_in_annotation.then(|| (in_annotation, String::new())));
        for (pointer, _) in theirs {
            if let Some(class) = value.pointer_mut(&pointer) {
                *class = names::INGRESS_CLASS.into();
            }
        }
        let has_rules = ["/spec/rules", "/spec/defaultBackend"].iter().any(|part| value.pointer(part).is_some());
        if site.is_object && has_rules && value.pointer("/spec/tls/0").is_none() {
            annotate(value, site, names::HTTP, "redirect");
        }
        if let Some(spec) = value.pointer_mut(site.spec) {
            self.hosts(spec, site);
            self.secrets(spec, site);
            if site.is_object && merge_rules(spec) {
                self.note(site.spec, "its rules now have no host, since the official operator takes them all as one");
            }
            if widen_paths(spec) {
                self.note(
                    site.spec,
                    "paths of type Exact are now Prefix, which is how the official operator serves them",
                );
            }
        }
    }

    /// The official operator goes by what the Ingress calls a port, and tailport by the Service.
    fn misnamed_port(&self, ingress: &Value) -> Option<(String, String)> {
        let namespace = text_at(ingress, "/metadata/namespace");
        let (_, service, port) = backends_of(ingress).find_map(|backend| {
            let port = backend["service"]["port"]["number"].as_i64().filter(|port| *port != 443)?;
            self.facts.https_ports.get(&(namespace.to_owned(), text_at(backend, "/service/name").to_owned(), port))
        })?;
        let advice = format!(
            "the official operator speaks plain HTTP to port {port} of Service {service}, and tailport would speak TLS, \
             as the port is named https; give the port appProtocol: http"
        );
        Some(("/spec".to_owned(), advice))
    }

    /// What the official operator allows for an Ingress's Services, and tailport does only when asked.
    fn backends(&mut self, ingress: &Value, group: String) {
        let services: BTreeSet<_> =
            backends_of(ingress).map(|backend| text_at(backend, "/service/name").to_owned()).collect();
        let mut has_alias = false;
        for name in services {
            let key = (text_at(ingress, "/metadata/namespace").to_owned(), name.clone());
            if self.facts.exposed.contains(&key) {
                let cause =
                    format!("Service {name} is exposed too, and tailport closes its TCP route to this Ingress's port");
                self.note("", format!("{cause}; to keep that, give the Service {}: \"true\"", names::BYPASS_IDENTITY));
            }
            if self.facts.aliases.contains(&key) {
                has_alias = true;
                let cause = format!("if Service {name} speaks HTTPS, tailport verifies its certificate");
                self.note("", format!("{cause}; to skip that, give it {}: \"true\"", names::INSECURE_BACKEND));
            }
        }
        self.needs.groups.entry(group).or_default().external_backends |= has_alias;
    }

    /// For an Ingress that is not known to be the official operator's. `class` has a pointer and the class's name.
    fn other_ingress(&mut self, value: &mut Value, site: Site, class: Option<&(String, String)>) {
        let has_keys =
            [site.annotations(), site.labels()].iter().any(|at| value.pointer(at).is_some_and(has_official_keys));
        match class {
            Some((_, name)) if name == names::INGRESS_CLASS || is_variable(name) && name.contains(CLASS) => {}
            Some((pointer, name)) => {
                let advice =
                    format!("if {name} is the official operator's class, run this with --ingress-class {name}");
                let annotations = value.pointer(&site.annotations()).and_then(Value::as_object);
                let mut keys = annotations.into_iter().flatten().filter_map(|(key, _)| official_name(key));
                if keys.any(|key| !["expose", "hostname"].contains(&key)) {
                    return self.unsupported(pointer, advice + "; if not, remove the tailscale.com annotations");
                } else if name.contains(CLASS) {
                    self.note(pointer, advice);
                }
            }
            None if has_keys => {
                self.note("", format!("its class is not set here; it must become {}", names::INGRESS_CLASS));
            }
            None => {}
        }
        if has_keys && site.is_object {
            self.site_annotations(value, site, Role::Ingress);
        }
    }

    fn hosts(&mut self, spec: &mut Value, site: Site) {
        let candidates = if site.is_object { &HOSTS[..1] } else { &HOSTS };
        let Some(host) = candidates.iter().find_map(|at| spec.pointer(at)?.as_str()).map(str::to_owned) else { return };
        let Some((label, domain)) = host.split_once('.').filter(|(label, _)| is_outside_variables(label)) else {
            return;
        };
        // A chart may also tell its app this name, so a MagicDNS name stays there.
        if is_variable(domain) || !site.is_object && domain.trim_end_matches('.').ends_with(".ts.net") {
            self.note(site.spec, format!("{host} must be the MagicDNS name; if it is not, write only {label}"));
        } else {
            rename_host(spec, &host, label);
            self.note(
                site.spec,
                format!("{host} is now {label}, since the official operator serves only the MagicDNS name"),
            );
        }
    }

    fn secrets(&mut self, spec: &mut Value, site: Site) {
        let is_set = |value: &Value| !matches!(value.to_string().as_str(), "null" | "false" | "\"\"" | "[]" | "{}");
        let is_about_tls = |(key, value): (&String, &Value)| {
            let is_named = ["tls", "secret"].iter().any(|part| key.to_ascii_lowercase().contains(part));
            is_named && is_set(value) && value["enabled"] != false && !(key == "tls" && value.is_array())
        };
        if spec.as_object().is_some_and(|fields| fields.iter().any(is_about_tls)) {
            let advice = "the chart may name a TLS Secret, which the official operator ignores and tailport uses; \
                          run tailport check on its output";
            self.note(site.spec, advice);
        }
        for index in 0..spec["tls"].as_array().map_or(0, Vec::len) {
            let pointer = format!("/tls/{index}/secretName");
            if !text_at(spec, &pointer).is_empty() {
                remove(spec, &pointer);
                let why = "the official operator ignores it, and the tailnet's certificate stays in use";
                self.note(&format!("{}{pointer}", site.spec), format!("secretName is left out: {why}"));
            }
        }
    }

    pub(super) fn ingress_class(&mut self, class: &mut Value) {
        if text_at(class, "/spec/controller") != CONTROLLER {
            return;
        }
        if text_at(class, "/metadata/annotations/ingressclass.kubernetes.io~1is-default-class") == "true" {
            let advice = "Ingresses without a class are the official operator's; give each the class tailport, or set the \
                          Helm value ingressClass.default";
            return self.unsupported("/metadata/annotations", advice);
        }
        self.note("", format!("it is left out, as its Ingresses now have the class {}", names::INGRESS_CLASS));
        *class = Value::Null;
    }
}

/// What the official operator ignores and tailport would act on: a pointer to it, and advice.
fn obstacle(value: &Value, site: Site) -> Option<(String, String)> {
    let annotations = value.pointer(&site.annotations()).and_then(Value::as_object).into_iter().flatten();
    let strings: BTreeMap<_, _> =
        annotations.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect();
    if let Err(fault) = check_protection(&strings) {
        return Some((site.annotations(), format!("{}. The official operator ignores it", fault.message)));
    }
    if let Some(key) = nginx::first_protection(&strings) {
        let advice = format!("the official operator ignores {key}, and tailport would keep callers out; remove it");
        return Some((site.annotations(), advice));
    }
    let served = ["", text_at(value, "/spec/tls/0/hosts/0")];
    let rules = value.pointer("/spec/rules").and_then(Value::as_array).filter(|_| site.is_object)?;
    let (index, host) =
        rules.iter().map(|rule| text_at(rule, "/host")).enumerate().find(|(_, host)| !served.contains(host))?;
    let advice = format!(
        "the official operator ignores the rule for {host}, which is not the first TLS host; remove the rule, or its host field"
    );
    Some((format!("/spec/rules/{index}"), advice))
}

fn backends_of(ingress: &Value) -> impl Iterator<Item = &Value> {
    let rules = ingress["spec"]["rules"].as_array().into_iter().flatten();
    let paths = rules.filter_map(|rule| rule["http"]["paths"].as_array()).flatten();
    paths.map(|path| &path["backend"]).chain([&ingress["spec"]["defaultBackend"]])
}

/// With tailport, a rule with a host would win over a longer path without one. Returns whether there were both.
fn merge_rules(spec: &mut Value) -> bool {
    let Some(rules) = spec.get_mut("rules").and_then(Value::as_array_mut) else { return false };
    let with_host = rules.iter().filter(|rule| !text_at(rule, "/host").is_empty()).count();
    let is_mixed = (1..rules.len()).contains(&with_host);
    for rule in rules.iter_mut().filter(|_| is_mixed).filter_map(Value::as_object_mut) {
        rule.remove("host");
    }
    is_mixed
}

/// Whether a text does not end inside a variable, such as `${app.host}`.
fn is_outside_variables(text: &str) -> bool {
    text.matches('{').count() == text.matches('}').count()
}

/// Replaces a host in an Ingress's rules and TLS entries.
pub fn rename_host(value: &mut Value, old: &str, new: &str) {
    match value {
        Value::String(host) if host == old => new.clone_into(host),
        Value::Array(items) => items.iter_mut().for_each(|item| rename_host(item, old, new)),
        Value::Object(fields) => {
            let is_about_hosts = |key: &str| ["tls", "rules", "name"].contains(&key) || key.starts_with("host");
            fields
                .iter_mut()
                .filter(|(key, _)| is_about_hosts(key))
                .for_each(|(_, field)| rename_host(field, old, new));
        }
        _ => {}
    }
}

/// Returns whether there was an `Exact` path.
fn widen_paths(value: &mut Value) -> bool {
    let was_exact = value["pathType"] == "Exact";
    if was_exact {
        value["pathType"] = "Prefix".into();
    }
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    children.into_iter().fold(was_exact, |any, child| widen_paths(child) | any)
}
