//! ingress-nginx's Ingresses, of which only the class changes, and its annotations on the official operator's.

use serde_json::Value;

use super::site::Site;
use super::{Converter, escape, remove};
use crate::crd::names;
use crate::inspect::manifests::text_at;
use crate::inspect::official::Class;
use crate::source::ingress::{CLASS_ANNOTATION, nginx};

/// A chart's values for an Ingress have one of these. An ACME solver and ingress-nginx's own chart name the class too.
const OF_INGRESS: [&str; 6] = ["hosts", "host", "hostname", "rules", "tls", "enabled"];

fn keys_in(value: &Value, site: Site, prefix: &str) -> Vec<String> {
    let all = value.pointer(&site.annotations()).and_then(Value::as_object).into_iter().flatten();
    all.filter(|(key, _)| key.starts_with(prefix)).map(|(key, _)| key.clone()).collect()
}

impl Converter<'_> {
    /// Returns whether its class was changed.
    pub(super) fn nginx_ingress(&mut self, value: &mut Value, site: Site) -> bool {
        let is_of_controller =
            value.get("ingressClassResource").is_some() || self.path.iter().any(|key| key == "http01");
        let has_field = |field: &&str| value.get(field).or(value["spec"].get(field)).is_some();
        if !site.is_object && (is_of_controller || !OF_INGRESS.iter().any(has_field)) {
            return false;
        }
        let in_annotation = format!("{}/{}", site.annotations(), escape(CLASS_ANNOTATION));
        let mut places = site.classes(value, Class::Ingress);
        places.push((in_annotation.clone(), text_at(value, &in_annotation).to_owned()));
        let class = places.first().map_or("", |(_, name)| name.trim()).to_owned();
        if !self.facts.nginx_classes.contains(&class) {
            let has_annotations = class != names::INGRESS_CLASS && !keys_in(value, site, nginx::PREFIX).is_empty();
            if !class.is_empty() && (class.contains("nginx") || has_annotations) {
                self.needs.left_with_nginx.push(class);
            } else if has_annotations && site.is_object && !self.facts.nginx_classes.is_empty() {
                self.note(
                    "",
                    format!(
                        "it names no class, so it is left alone; to move it, set its class to {}",
                        names::INGRESS_CLASS
                    ),
                );
            } else if has_annotations && site.is_object {
                self.needs.left_with_nginx.push("nginx".to_owned());
            }
            return false;
        }
        for (pointer, _) in places.iter().filter(|(_, name)| !name.is_empty()) {
            if let Some(class) = value.pointer_mut(pointer) {
                *class = names::INGRESS_CLASS.into();
            }
        }
        self.needs.moved_from_nginx.extend(site.is_object.then(|| self.object.clone()));
        let check = if site.is_object { "" } else { "; run tailport check on the chart's output" };
        self.note(
            "",
            format!("only the tailnet can reach it now, and its names must resolve to its host there{check}"),
        );
        if !keys_in(value, site, "cert-manager.io/").is_empty() {
            self.note(
                &site.annotations(),
                "Let's Encrypt cannot reach the tailnet, so its issuer needs a DNS-01 solver",
            );
        }
        true
    }

    /// They have no effect with the official operator, and would have one with tailport.
    pub(super) fn remove_nginx_annotations(&mut self, value: &mut Value, site: Site) {
        for key in keys_in(value, site, nginx::PREFIX) {
            let pointer = format!("{}/{}", site.annotations(), escape(&key));
            remove(value, &pointer);
            self.note(&pointer, format!("{key} is left out: the official operator ignores it"));
        }
    }
}
