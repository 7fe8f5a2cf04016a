//! ingress-nginx's Ingresses, of which only the class changes, and its annotations on the official operator's.

use serde_json::Value;

use super::site::Site;
use super::{Converter, escape, remove};
use crate::crd::names;
use crate::inspect::manifests::text_at;
use crate::inspect::official::Class;
use crate::migrate::has_variable;
use crate::source::ingress::{CLASS_ANNOTATION, nginx};

/// A chart's values for an Ingress have one of these, unless their key says what they are for.
const OF_INGRESS: [&str; 6] = ["hosts", "host", "hostname", "rules", "tls", "enabled"];
/// Parts of the keys under which an ACME solver names the class.
const OF_SOLVER: [&str; 4] = ["http01", "solver", "issuer", "acme"];
const LOOSE: &str = "if these are for an Ingress of the official operator, remove ingress-nginx's annotations: they would start to work";

/// Whether the class under these keys is a solver's, or is that of ingress-nginx's own chart.
pub fn is_of_controller<'a>(mut keys: impl DoubleEndedIterator<Item = &'a str> + Clone) -> bool {
    keys.clone().any(|key| OF_SOLVER.iter().any(|part| key.to_ascii_lowercase().contains(part)))
        || keys.next_back().is_some_and(|key| ["controller", "ingressClassResource"].contains(&key))
}

fn keys_in(value: &Value, site: Site, prefix: &str) -> Vec<String> {
    let all = value.pointer(&site.annotations()).and_then(Value::as_object).into_iter().flatten();
    all.filter(|(key, _)| key.starts_with(prefix)).map(|(key, _)| key.clone()).collect()
}

impl Converter<'_> {
    /// Returns whether its class was changed.
    pub(super) fn nginx_ingress(&mut self, value: &mut Value, site: Site) -> bool {
        let has_field = |field: &&str| value.get(field).or(value["spec"].get(field)).is_some();
        let is_ingress = OF_INGRESS.iter().any(has_field)
            || self.path.last().is_some_and(|key| key.to_ascii_lowercase().ends_with("ingress"));
        if !site.is_object && (!is_ingress || is_of_controller(self.path.iter().map(String::as_str))) {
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
            } else if has_annotations && self.facts.needs.has_official_ingress {
                self.note(&site.annotations(), LOOSE);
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
        if !site.is_object || has_variable(value) {
            self.judge_annotations(value, site);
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

    /// For what `check` cannot read.
    fn judge_annotations(&mut self, value: &Value, site: Site) {
        let all = value.pointer(&site.annotations()).and_then(Value::as_object).into_iter().flatten();
        let texts = all.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())));
        if let Some(fault) = nginx::refusal_anywhere(&texts.collect()) {
            self.unsupported(&site.annotations(), fault.message);
        }
    }

    /// Converts the class in a JSON patch's operation or a Helm parameter. Returns whether there was one.
    pub(super) fn nginx_assignment(&mut self, path: &str, separator: char, value: &mut Value) -> bool {
        let class = text_at(value, "/value").trim().to_owned();
        if is_of_controller(path.rsplit_once(separator).map_or("", |(parent, _)| parent).split(separator)) {
            return false;
        }
        let is_moved = self.facts.nginx_classes.contains(&class);
        if is_moved {
            value["value"] = names::INGRESS_CLASS.into();
            self.note("", "only the tailnet can reach this Ingress now; run tailport check on what is applied");
        } else if class.contains("nginx") {
            self.needs.left_with_nginx.push(class);
        }
        is_moved
    }

    /// For a patch that gives an Ingress the official operator's class.
    pub(super) fn note_patched_annotations(&mut self) {
        self.needs.has_official_ingress = true;
        if !self.facts.needs.left_with_nginx.is_empty() || !self.facts.needs.moved_from_nginx.is_empty() {
            self.note("", "if this Ingress has ingress-nginx's annotations, remove them: they would start to work");
        }
    }

    /// They have no effect with the official operator, and would have one with tailport.
    pub(super) fn remove_nginx_annotations(&mut self, value: &mut Value, site: Site) {
        self.needs.has_official_ingress = true;
        for key in keys_in(value, site, nginx::PREFIX) {
            let pointer = format!("{}/{}", site.annotations(), escape(&key));
            remove(value, &pointer);
            self.note(&pointer, format!("{key} is left out: the official operator ignores it"));
        }
    }
}
