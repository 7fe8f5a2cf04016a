//! A tailnet policy whose parts say which objects need them. As text it is HuJSON, with those as comments.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::{Value, json};

const NAMES_SHOWN: usize = 8;
/// The sections whose parts are items of a list.
const LISTS: [&str; 2] = ["grants", "nodeAttrs"];

#[derive(Default)]
pub struct Document {
    root: Part,
    /// The groups that are on other tailnets.
    pub(super) left_out: BTreeSet<String>,
}

/// What the ports of one grant have in common.
pub(super) struct Grant {
    pub src: BTreeSet<String>,
    pub dst: String,
    /// Its name, and one value in JSON, or none.
    pub capability: Option<(String, &'static str)>,
}

#[derive(Default)]
struct Part {
    /// Null if it has parts.
    value: Value,
    parts: BTreeMap<String, Part>,
    /// What the user must add.
    request: Option<String>,
    objects: BTreeSet<String>,
}

fn push_new(list: &mut Value, item: String) {
    let mut items: BTreeSet<String> = serde_json::from_value(list.take()).unwrap_or_default();
    items.insert(item);
    *list = json!(items);
}

impl Document {
    fn part(&mut self, path: &[&str], about: &str) -> &mut Part {
        let part = path.iter().fold(&mut self.root, |part, key| part.parts.entry((*key).to_owned()).or_default());
        part.objects.insert(about.to_owned());
        part
    }

    /// The first value stays.
    pub(super) fn set(&mut self, path: &[&str], value: Value, about: &str) {
        let part = self.part(path, about);
        if part.value.is_null() {
            part.value = value;
        }
    }

    pub(super) fn ask_for(&mut self, path: &[&str], harmless: Value, request: &str, about: &str) {
        let part = self.part(path, about);
        (part.value, part.request) = (harmless, Some(request.to_owned()));
    }

    pub(super) fn append(&mut self, path: &[&str], item: String, about: &str) {
        push_new(&mut self.part(path, about).value, item);
    }

    pub(super) fn grant(&mut self, Grant { src, dst, capability }: Grant, port: Option<String>, about: &str) {
        let value = &mut self.part(&["grants", &json!([dst, src, capability]).to_string()], about).value;
        (value["src"], value["dst"]) = (json!(src), json!([dst]));
        if let Some((name, text)) = capability {
            value["app"] = json!({name: Vec::from_iter(serde_json::from_str::<Value>(text))});
        }
        if let Some(port) = port {
            push_new(&mut value["ip"], port);
        }
    }

    pub fn to_json(&self) -> Value {
        let mut policy = self.root.to_json("");
        // Without the key, Headscale allows everything.
        policy["grants"] = policy["grants"].as_array().cloned().unwrap_or_default().into();
        policy
    }
}

impl Part {
    fn to_json(&self, key: &str) -> Value {
        if !self.value.is_null() {
            self.value.clone()
        } else if LISTS.contains(&key) {
            self.parts.values().map(|part| part.to_json("")).collect()
        } else {
            self.parts.iter().map(|(key, part)| (key, part.to_json(key))).collect()
        }
    }

    fn write_parts(&self, f: &mut fmt::Formatter<'_>, is_list: bool, depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        for (key, part) in &self.parts {
            let label = if is_list { String::new() } else { format!("{}: ", json!(key)) };
            if part.value.is_null() {
                let (is_list, [open, close]) =
                    if LISTS.contains(&key.as_str()) { (true, ['[', ']']) } else { (false, ['{', '}']) };
                writeln!(f, "{indent}{label}{open}")?;
                part.write_parts(f, is_list, depth + 1)?;
                writeln!(f, "{indent}{close},")?;
                continue;
            }
            let more =
                (part.objects.len() > NAMES_SHOWN).then(|| format!("and {} more", part.objects.len() - NAMES_SHOWN));
            let objects: Vec<_> = part.objects.iter().take(NAMES_SHOWN).cloned().chain(more).collect();
            let comment = format!("{} {}", part.request.as_deref().unwrap_or("For"), objects.join(", "));
            writeln!(f, "{indent}// {}\n{indent}{label}{},", comment.replace(char::is_control, " "), part.value)?;
        }
        Ok(())
    }
}

impl fmt::Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "// Merge this into the tailnet's policy. A grant for a tag opens its ports on every host that has the tag."
        )?;
        for group in &self.left_out {
            writeln!(f, "// ProxyGroup {group} is on another tailnet. For that, add --proxy-group {group}.")?;
        }
        writeln!(f, "{{")?;
        self.root.write_parts(f, false, 1)?;
        writeln!(f, "{}}}", if self.root.parts.contains_key("grants") { "" } else { "  \"grants\": [],\n" })
    }
}
