//! Translates the settings of Tailscale's official operator and of ingress-nginx for tailport. This module does no I/O.

pub mod adoption;
mod check;
mod convert;
mod leftovers;
pub mod migration;
#[cfg(test)]
mod tests;
mod yaml;

const FINALIZER: &str = "tailscale.com/finalizer";
const EXPOSE: &str = crate::source::suspended::OFFICIAL_EXPOSE;
const PROXY_GROUP: &str = "tailscale.com/proxy-group";
const PROXY_CLASS: &str = "tailscale.com/proxy-class";

pub const RANGES_WARNING: &str =
    "tailport enforces its source ranges against tailnet addresses, where the official operator ignores them";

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
