//! Walks through a document, and converts each of the official operator's settings that it finds.
//!
//! A setting is recognised by its keys and not by its place. So one walk serves plain objects, a chart's values, patches,
//! and objects from which another controller makes a Service.

mod annotations;
mod class;
mod embedded;
mod facts;
mod ingress;
mod installation;
mod kinds;
mod nginx;
mod service;
mod site;

use serde_json::{Map, Value};

pub use self::facts::Facts;
use self::facts::Needs;
pub use self::ingress::rename_host;
pub use self::service::remove_from_ports;
use self::site::Site;
use super::{Comment, Path, leftovers};
use crate::inspect::manifests::{kind_of, text_at, title_of};
use crate::inspect::official::{self, API_GROUP, Class, LAST_APPLIED, NOT_WRITTEN, POD_LABELS, PREFIX};
pub use annotations::is_egress;

pub struct Converted {
    /// None if nothing changes. Otherwise the document, unless it is no longer needed, and then any that are added.
    pub documents: Option<Vec<Value>>,
    /// New objects that cannot stand in the document's file.
    pub apart: Vec<Value>,
    pub comments: Vec<Comment>,
}

pub fn document(old: &Value, facts: &Facts) -> Converted {
    let mut converter = Converter::new(facts);
    converter.is_manifest =
        old["kind"].is_string() && old["metadata"].is_object() && kind_of(old).0 != "kustomize.config.k8s.io";
    let (mut documents, mut apart) = (converter.document(old), converter.api_servers);
    if converter.is_manifest && !apart.is_empty() {
        documents.get_or_insert_with(|| vec![old.clone()]).append(&mut apart);
    }
    converter.comments.dedup_by(|one, other| (&one.path, &one.message) == (&other.path, &other.message));
    Converted { documents, apart, comments: converter.comments }
}

/// The object after its conversion, with the fields that the cluster wrote, and what could not be converted.
pub fn live_object(object: &Value, facts: &Facts) -> (Value, Vec<String>) {
    let (mut converter, mut ours) = (Converter::new(facts), object.clone());
    converter.by_kind(&mut ours);
    let unsupported = converter.comments.into_iter().filter(|comment| comment.is_unsupported);
    (ours, unsupported.map(|comment| comment.message).collect())
}

struct Converter<'a> {
    facts: &'a Facts,
    /// The place that is being converted.
    path: Path,
    /// The title of the nearest Kubernetes object around it.
    object: String,
    comments: Vec<Comment>,
    added: Vec<Value>,
    /// The groups for the API server proxies in Helm values, which may be inside a string.
    api_servers: Vec<Value>,
    /// Whether the file's document is a Kubernetes object, so that others can follow it.
    is_manifest: bool,
    needs: Needs,
}

fn escape(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

fn unescape(step: &str) -> String {
    step.replace("~1", "/").replace("~0", "~")
}

fn fields_at<'v>(value: &'v mut Value, pointer: &str) -> Option<&'v mut Map<String, Value>> {
    value.pointer_mut(pointer)?.as_object_mut()
}

/// Removes a field, and the mappings around it that this leaves empty, up to those of the object itself.
fn remove(value: &mut Value, pointer: &str) -> Option<Value> {
    let (parent, key) = pointer.rsplit_once('/')?;
    let fields = fields_at(value, parent)?;
    let removed = fields.remove(&unescape(key))?;
    if fields.is_empty() && !["", "/spec", "/metadata"].contains(&parent) {
        remove(value, parent);
    }
    Some(removed)
}

fn has_official_keys(fields: &Value) -> bool {
    fields.as_object().is_some_and(|fields| fields.keys().any(|key| official_name(key).is_some()))
}

/// What follows the prefix in one of the official operator's annotations or labels.
fn official_name(key: &str) -> Option<&str> {
    official::names_in(key).next().filter(|name| key.strip_prefix(PREFIX) == Some(name))
}

impl<'a> Converter<'a> {
    fn new(facts: &'a Facts) -> Self {
        let (path, object, comments, added, api_servers, needs) = Default::default();
        Self { facts, path, object, comments, added, api_servers, is_manifest: false, needs }
    }

    fn document(&mut self, old: &Value) -> Option<Vec<Value>> {
        let mut new = old.clone();
        self.value(&mut new);
        let added = std::mem::take(&mut self.added);
        (new != *old).then(|| [new].into_iter().filter(|new| !new.is_null()).chain(added).collect())
    }

    /// `pointer` leads from the current place to the one that is meant.
    fn comment(&mut self, is_unsupported: bool, pointer: &str, message: String) {
        let steps = pointer.split('/').skip(1).map(unescape);
        let path = self.path.iter().cloned().chain(steps).collect();
        self.comments.push(Comment { is_unsupported, path, inner_line: 0, object: self.object.clone(), message });
    }

    fn note(&mut self, pointer: &str, message: impl Into<String>) {
        self.comment(false, pointer, message.into());
    }

    fn unsupported(&mut self, pointer: &str, message: impl Into<String>) {
        self.comment(true, pointer, message.into());
    }

    /// Leaves null in place of an object that is no longer needed.
    fn value(&mut self, value: &mut Value) {
        match value {
            Value::Object(_) if value["apiVersion"].is_string() && value["kind"].is_string() => self.object(value),
            Value::Object(_) => self.settings(value),
            Value::Array(items) => {
                let mut index = 0;
                items.retain_mut(|item| {
                    let was_null = item.is_null();
                    self.inside(index.to_string(), item);
                    index += 1;
                    was_null || !item.is_null()
                });
            }
            Value::String(text) => self.string(text),
            _ => {}
        }
    }

    fn inside(&mut self, step: String, value: &mut Value) {
        self.path.push(step);
        self.value(value);
        self.path.pop();
    }

    fn object(&mut self, object: &mut Value) {
        let is_live = object["metadata"]["resourceVersion"].is_string() || object["metadata"]["uid"].is_string();
        if is_live && object["metadata"]["labels"]["tailscale.com/managed"] == "true" {
            return;
        }
        let title = if object["metadata"].is_object() { title_of(object) } else { self.object.clone() };
        let (outer, before) = (std::mem::replace(&mut self.object, title), is_live.then(|| object.clone()));
        self.by_kind(object);
        if before.is_some_and(|before| *object != before) && object.is_object() {
            make_portable(object);
        }
        self.object = outer;
    }

    fn by_kind(&mut self, object: &mut Value) {
        let (group, kind) = kind_of(object);
        match (group, kind) {
            (API_GROUP, _) => self.official_kind(object),
            ("", "Service") => self.with_children(object, |this, object| this.service(object, Site::OBJECT)),
            ("networking.k8s.io" | "extensions", "Ingress") => {
                self.with_children(object, |this, object| this.ingress(object, Site::OBJECT));
            }
            (_, "IngressClass") => self.ingress_class(object),
            (_, "CustomResourceDefinition") if text_at(object, "/spec/group") == API_GROUP => {
                self.note("", "it is part of the official operator; remove it with that");
            }
            (_, "CustomResourceDefinition") => {}
            (_, kind) if kind.ends_with("NetworkPolicy") => self.network_policy(object),
            _ => self.settings(object),
        }
    }

    /// For a mapping that is none of the known kinds.
    fn settings(&mut self, value: &mut Value) {
        if self.assignment(value) {
            return;
        }
        self.installation(value);
        self.reference(value);
        self.with_children(value, |this, value| {
            let [service, ingress] =
                [Class::LoadBalancer, Class::Ingress].map(|class| Site::of(value, class, this.is_near_ingress()));
            if service.classes(value, Class::LoadBalancer).iter().any(|(_, name)| name == official::CLASS) {
                this.service(value, service);
            }
            if !ingress.classes(value, Class::Ingress).is_empty() {
                this.ingress(value, ingress);
            } else if this.is_near_ingress() {
                this.nginx_ingress(value, Site::of(value, Class::Ingress, true));
            }
            if has_official_keys(value) {
                this.loose_annotations(value);
            }
        });
    }

    /// Converts a mapping and then its fields, unless it is left to the user. What then remains is named.
    fn with_children(&mut self, value: &mut Value, convert: impl FnOnce(&mut Self, &mut Value)) {
        let known = self.comments.len();
        convert(self, value);
        if self.comments[known..].iter().any(|comment| comment.is_unsupported) {
            return;
        }
        let is_near_ingress = self.is_near_ingress();
        for (key, child) in value.as_object_mut().into_iter().flatten() {
            if NOT_WRITTEN.contains(&key.as_str()) || official_name(key).is_some() {
                continue;
            }
            let class = child.as_str().filter(|_| official::class_field(key, is_near_ingress).is_some());
            for advice in leftovers::in_line(&format!("{key} {}", class.unwrap_or_default()), &self.facts.official) {
                self.unsupported(&format!("/{}", escape(key)), advice);
            }
            self.inside(key.clone(), child);
        }
    }

    fn is_near_ingress(&self) -> bool {
        self.path.iter().any(|key| key.to_ascii_lowercase().contains("ingress"))
    }

    fn network_policy(&mut self, policy: &Value) {
        let text = policy.get("spec").map(Value::to_string).unwrap_or_default();
        let names_namespace = ["metadata.name\":\"tailscale", "namespace\":\"tailscale", "\"values\":[\"tailscale"];
        if official::names_in(&text).any(|name| POD_LABELS.contains(&name))
            || names_namespace.iter().any(|part| text.contains(part))
        {
            self.note("/spec", format!("make it admit tailport's pods too: {}", leftovers::SELECTOR_ADVICE));
        }
    }
}

/// Removes what the cluster wrote, which does not belong in a manifest.
fn make_portable(object: &mut Value) {
    remove(object, "/status");
    remove(object, &format!("/metadata/annotations/{}", escape(LAST_APPLIED)));
    if let Some(metadata) = fields_at(object, "/metadata") {
        metadata.retain(|key, _| ["name", "namespace", "labels", "annotations"].contains(&key.as_str()));
    }
    if kind_of(object) == ("", "Service") {
        remove(object, "/spec/clusterIPs");
        if text_at(object, "/spec/clusterIP") != "None" {
            remove(object, "/spec/clusterIP");
        }
    }
}
