//! The official operator's annotations and labels.

use serde_json::{Map, Value, json};

use super::site::Site;
use super::{Converter, escape, official_name, remove};
use crate::crd::names;
use crate::inspect::official::{FORWARD, POD_LABELS, PREFIX};
use crate::migrate::leftovers::{CLASS_ADVICE, SELECTOR_ADVICE};
use crate::migrate::{PROXY_CLASS, PROXY_GROUP};
use crate::model::Tags;

/// The kind of object that some annotations end up on.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Service,
    Ingress,
}

/// Whether a value is exactly what the official operator takes as true. Charts quote a boolean.
pub fn is_true(value: &Value) -> bool {
    value == "true" || value == true
}

/// Whether a text is filled in later, by Helm, Flux or a like tool.
pub fn is_variable(text: &str) -> bool {
    text.contains(['$', '{'])
}

pub fn is_egress(annotations: &Value) -> bool {
    let is_target = |key: &str| official_name(key).is_some_and(|name| TARGETS.contains(&name));
    annotations.as_object().into_iter().flatten().any(|(key, value)| is_target(key) && !value.is_null() && value != "")
}

const TARGETS: [&str; 3] = ["tailnet-ip", "tailnet-fqdn", "ts-tailnet-target-ip"];

impl Converter<'_> {
    /// Converts a site's annotations and labels. Returns the name of its group, and records what it needs of that.
    pub(super) fn site_annotations(&mut self, value: &mut Value, site: Site, role: Role) -> String {
        let pointer = site.annotations();
        let (class_label, before) = (site.labels(), value.pointer(&pointer).cloned());
        let mut annotations = before.clone().filter(Value::is_object).unwrap_or_else(|| json!({}));
        // The label wins over the annotation. As labels, the other keys have no effect.
        let labels = value.pointer(&class_label).and_then(Value::as_object).cloned().unwrap_or_default();
        for (key, label) in labels.into_iter().filter(|(key, _)| official_name(key).is_some()) {
            let at = format!("{class_label}/{}", escape(&key));
            if key == PROXY_CLASS {
                annotations[PROXY_CLASS] = label;
            } else {
                self.note(&at, format!("the label {key} has no effect, and is left out"));
            }
            remove(value, &at);
        }
        let group = self.annotations(&mut annotations, &pointer, Some(role));
        if annotations != json!({}) {
            set_annotations(value, site, annotations);
        } else if before.is_some_and(|before| before != annotations && before.is_object()) {
            remove(value, &pointer);
        }
        group
    }

    /// For annotations that may end up on a Service or on an Ingress.
    pub(super) fn loose_annotations(&mut self, annotations: &mut Value) {
        if is_egress(annotations) {
            return self.unsupported("", super::service::EGRESS_ADVICE);
        }
        let is_labels = self.path.last().is_some_and(|key| key.to_ascii_lowercase().ends_with("labels"));
        if is_labels && let Some(class) = annotations.as_object_mut().and_then(|labels| labels.remove(PROXY_CLASS)) {
            self.note("", format!("the label for the ProxyClass {class} is left out: {CLASS_ADVICE}"));
        }
        let is_of_service = self.path.iter().any(|key| key.to_ascii_lowercase().contains("service"));
        if self.is_near_ingress() && !is_of_service && annotations["tailscale.com/hostname"].is_string() {
            self.note("", "if this is for an Ingress, remove the hostname: the official operator ignores it there");
        }
        self.annotations(annotations, "", None);
    }

    /// `pointer` leads to the annotations. Returns the name of the group.
    fn annotations(&mut self, annotations: &mut Value, pointer: &str, role: Option<Role>) -> String {
        let (is_egress, has_group) = (is_egress(annotations), annotations[PROXY_GROUP].is_string());
        let (may_be_service, may_be_ingress) = (role != Some(Role::Ingress), role != Some(Role::Service));
        let mut ours = Map::new();
        for (key, value) in annotations.as_object().cloned().unwrap_or_default() {
            let at = format!("{pointer}/{}", escape(&key));
            let converted = match official_name(&key) {
                None => Some((key.as_str(), value)),
                Some(name) if POD_LABELS.contains(&name) => {
                    self.note(&at, SELECTOR_ADVICE);
                    Some((key.as_str(), value))
                }
                Some("hostname" | "tags") if is_egress && has_group => {
                    self.note(&at, format!("{key} has no effect on a group of the official operator, and is left out"));
                    None
                }
                Some("expose") if may_be_service && !is_egress => Some((names::EXPOSE, self.flag(&at, value))),
                Some("hostname") if may_be_service => Some((names::HOSTNAME, value)),
                Some("tags") => Some((names::TAGS, value)),
                Some("proxy-group") => Some((names::PROXY_GROUP, value)),
                Some(name) if may_be_service && TARGETS.contains(&name) && value != "" => {
                    Some((names::TAILNET_TARGET, value))
                }
                // The official operator has no Funnel on a group.
                Some("funnel") if may_be_ingress && !(has_group && is_true(&value)) => {
                    Some((names::FUNNEL, self.flag(&at, value)))
                }
                Some("http-endpoint") if may_be_ingress && has_group && value == "enabled" => {
                    Some((names::HTTP, "serve".into()))
                }
                Some("http-redirect") if may_be_ingress && value.as_str().is_some_and(is_variable) => {
                    self.unsupported(&at, format!("write {}, with the value redirect or off", names::HTTP));
                    Some((key.as_str(), value))
                }
                // A null removes the annotation, in a patch.
                Some("http-redirect") if may_be_ingress && value.is_null() => Some((names::HTTP, value)),
                Some("http-redirect") if may_be_ingress => {
                    Some((names::HTTP, if is_true(&value) { "redirect" } else { "off" }.into()))
                }
                Some("proxy-class") if !has_group => {
                    self.group_for_class(&at, &value, is_egress).map(|group| (names::PROXY_GROUP, group.into()))
                }
                Some(FORWARD) if may_be_ingress && !has_group && is_true(&value) => {
                    Some((names::IN_CLUSTER, "true".into()))
                }
                Some(name) => {
                    self.note(
                        &at,
                        format!("{PREFIX}{name} has no effect here with the official operator, and is left out"),
                    );
                    None
                }
            };
            if let Some((key, value)) = converted {
                ours.entry(key).or_insert(value);
            }
        }
        *annotations = Value::Object(ours);
        self.record_needs(annotations)
    }

    /// tailport also takes "True". That must not open what was closed.
    fn flag(&mut self, pointer: &str, value: Value) -> Value {
        match value.as_str() {
            Some(word) if !["true", "false", ""].contains(&word) && !is_variable(word) => {
                self.note(pointer, format!("the official operator takes {value} as false, so it is now \"false\""));
                "false".into()
            }
            _ => value,
        }
    }

    /// The group that is added to a ProxyClass for the objects that name that class.
    pub(super) fn group_for_class(&mut self, pointer: &str, class: &Value, is_egress: bool) -> Option<String> {
        let Some(name) = class.as_str().filter(|name| self.facts.classes.contains(*name)) else {
            let why = "it is not among the files, or sets nothing that tailport needs";
            self.note(pointer, format!("the ProxyClass {class} is left out, as {why}; {CLASS_ADVICE}"));
            return None;
        };
        let group = format!("{}-{}", name.replace('.', "-"), if is_egress { "egress" } else { "hosts" });
        self.needs.groups.entry(group.clone()).or_default().class = Some(name.to_owned());
        Some(group)
    }

    fn record_needs(&mut self, annotations: &Value) -> String {
        let group = annotations[names::PROXY_GROUP].as_str().unwrap_or(names::DEFAULT_GROUP).to_owned();
        if annotations[names::PROXY_GROUP].is_null() && annotations[names::TAILNET_TARGET].is_string() {
            return group; // the default group is not for egress
        }
        let needs = self.needs.groups.entry(group.clone()).or_default();
        let tags = annotations[names::TAGS].as_str().and_then(|tags| tags.parse::<Tags>().ok());
        needs.tags.extend(tags.iter().flat_map(Tags::to_vec));
        needs.funnel |= is_true(&annotations[names::FUNNEL]);
        group
    }
}

fn set_annotations(value: &mut Value, site: Site, annotations: Value) {
    if let Some(metadata) = super::fields_at(value, site.metadata) {
        metadata.insert("annotations".to_owned(), annotations);
    }
}

/// Adds an annotation, unless it is there.
pub fn annotate(value: &mut Value, site: Site, key: &str, text: &str) {
    let mut annotations = value.pointer(&site.annotations()).and_then(Value::as_object).cloned().unwrap_or_default();
    annotations.entry(key).or_insert(text.into());
    set_annotations(value, site, annotations.into());
}
