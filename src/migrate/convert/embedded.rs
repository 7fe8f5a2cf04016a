//! Settings that are written inside strings: YAML in a string, JSON patches, and Helm's parameters.

use serde_json::{Value, json};

use super::Converter;
use crate::crd::names;
use crate::inspect::manifests;
use crate::inspect::official::{self, Class, POD_LABELS, PREFIX, SPELLINGS};
use crate::migrate::yaml::{self, Outline};
use crate::migrate::{Comment, leftovers};

/// YAML in a string in YAML, and so on, is followed only while the path is shorter than this.
const MAX_DEPTH: usize = 64;
/// tailport's prefix, in the order of `SPELLINGS`.
const OUR_SPELLINGS: [&str; 3] = [names::PREFIX, "tailport.dev~1", "tailport\\.dev/"];

impl Converter<'_> {
    pub(super) fn string(&mut self, text: &mut String) {
        let advice: Vec<_> = (text.lines().zip(1..))
            .flat_map(|(line, number)| {
                leftovers::in_line(line, &self.facts.official).into_iter().map(move |advice| (number, advice))
            })
            .collect();
        // In a JSON patch, a class and its field stand on two lines.
        let mut classes = self.facts.moving.0.iter().map(String::as_str).chain([official::CLASS, "nginx"]);
        let may_name_class = text.contains('\n') && text.contains("lass") && classes.any(|class| text.contains(class));
        if advice.is_empty() && !may_name_class && !text.contains("apiServerProxyConfig:") {
            return;
        }
        if self.path.len() < MAX_DEPTH
            && let Some(converted) = self.embedded_yaml(text)
        {
            *text = converted;
            return;
        }
        let is_block = text.contains('\n');
        let is_selector = official::names_in(text).next().is_some()
            && official::names_in(text).all(|name| POD_LABELS.contains(&name));
        for (number, message) in advice {
            self.comment(!is_selector, "", message);
            if let Some(comment) = self.comments.last_mut().filter(|_| is_block) {
                comment.inner_line = number;
            }
        }
    }

    /// None if the text is not YAML that holds mappings, or if it cannot be edited.
    fn embedded_yaml(&mut self, text: &str) -> Option<String> {
        let documents = manifests::documents(text).ok()?;
        let outline = Outline::of(text, &documents)?;
        let (mut edits, mut comments) = (Vec::new(), Vec::new());
        for (old, document) in documents.iter().zip(&outline.documents) {
            if !old.is_object() && !old.is_array() {
                return None;
            }
            let first = self.comments.len();
            let new = self.document(old);
            for comment in self.comments.split_off(first) {
                let inner_line = comment.inner_line + outline.line(document, &comment.path[self.path.len()..]);
                comments.push(Comment { path: self.path.clone(), inner_line, ..comment });
            }
            if let Some(new) = new {
                edits.extend(outline.edits(document, old, &new)?);
            }
        }
        self.comments.extend(comments);
        yaml::apply(text, 0..text.len(), &edits)
    }

    /// Converts a JSON patch's operation or a Helm parameter, which give a field's path as text. Leaves null if it is no
    /// longer needed. Returns whether the mapping was one of those, with a setting of the official operator.
    pub(super) fn assignment(&mut self, value: &mut Value) -> bool {
        let (field, separator) = if value["op"].is_string() { ("path", '/') } else { ("name", '.') };
        let Some(path) =
            value[field].as_str().filter(|_| field == "path" || value.get("value").is_some()).map(str::to_owned)
        else {
            return false;
        };
        let mut spellings = SPELLINGS.into_iter().zip(OUR_SPELLINGS);
        let key = spellings.find_map(|(theirs, ours)| Some((ours, path.split_once(theirs)?)));
        let Some((our_prefix, (parent, name))) = key else {
            let class =
                path.rsplit(separator).next().and_then(|key| official::class_field(key, path.contains("ingress")));
            if path == "apiServerProxyConfig.mode" && value["value"] != "false" && self.facts.api_servers.is_empty() {
                let advice = "the official operator is also an API server proxy; move this setting into the chart's values, and run migrate again";
                self.unsupported("", advice);
            }
            let Some(class) = class else { return false };
            if !self.facts.official.has(class, value["value"].as_str().unwrap_or_default()) {
                return class == Class::Ingress && self.nginx_assignment(&path, separator, value);
            }
            value["value"] = class.ours().into();
            if class == Class::Ingress {
                self.note_patched_annotations();
            }
            return true;
        };
        let theirs = format!("{PREFIX}{name}");
        let mut annotations = json!({&theirs: value["value"]});
        if parent.contains("labels") && name == "proxy-class" {
            self.note("", format!("the label for a ProxyClass is left out: {}", leftovers::CLASS_ADVICE));
            annotations = json!({});
        }
        self.loose_annotations(&mut annotations);
        match annotations.as_object().and_then(|converted| converted.iter().next()) {
            Some((key, _)) if *key == theirs => {}
            Some((key, converted)) => {
                value[field] = format!("{parent}{}", key.replace(names::PREFIX, our_prefix)).into();
                if let Some(old) = value.get_mut("value") {
                    old.clone_from(converted);
                }
            }
            None => *value = Value::Null,
        }
        true
    }
}
