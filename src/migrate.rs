//! Translates the settings of Tailscale's official operator and of ingress-nginx for tailport. This module does no I/O.

pub mod adoption;
mod check;
mod convert;
mod leftovers;
pub mod migration;
#[cfg(test)]
mod tests;
mod yaml;

use serde_json::Value;

use crate::inspect::official::LAST_APPLIED;

pub const FINALIZER: &str = "tailscale.com/finalizer";
const EXPOSE: &str = crate::source::suspended::OFFICIAL_EXPOSE;
const PROXY_GROUP: &str = "tailscale.com/proxy-group";
const PROXY_CLASS: &str = "tailscale.com/proxy-class";

pub const RANGES_WARNING: &str =
    "tailport enforces its source ranges against tailnet addresses, where the official operator ignores them";

#[derive(Default)]
pub struct Options {
    /// More names of the official operator's IngressClass.
    pub ingress_classes: Vec<String>,
    /// The classes of ingress-nginx whose Ingresses become tailport's.
    pub nginx_classes: Vec<String>,
    /// Whether the files are to be edited. What cannot be edited then counts as unsupported.
    pub in_place: bool,
}

/// The keys and indices that lead to a value in a document.
type Path = Vec<String>;

/// Something to tell the user about one place in a document.
#[derive(Clone)]
struct Comment {
    /// Whether the user must act, because something has no equivalent or could not be converted.
    is_unsupported: bool,
    path: Path,
    /// For a place inside a string that holds YAML: its line in that string.
    inner_line: usize,
    /// The title of the nearest Kubernetes object around the place.
    object: String,
    message: String,
}

/// Whether Helm, Flux or a like tool has yet to fill something in.
fn has_variable(value: &Value) -> bool {
    match value {
        Value::String(text) => ["${", "{{", "$("].iter().any(|start| text.contains(start)),
        Value::Array(items) => items.iter().any(has_variable),
        Value::Object(fields) => fields.iter().any(|(key, field)| key != LAST_APPLIED && has_variable(field)),
        _ => false,
    }
}
