//! The annotations of ingress controllers other than ingress-nginx, which stay on an Ingress when its class is changed.

use super::nginx;
use crate::crd::names;
use crate::model::{Fault, Reason};
use crate::source::annotations::Annotations;

/// Parts of the other controllers' prefixes.
const CONTROLLERS: [&str; 6] = ["ingress", "nginx", "haproxy", "traefik", "konghq", "apisix"];
/// Parts of the names of annotations that keep clients out, or that can hold a rule which does.
const PROTECTION: [&str; 20] = [
    "auth",
    "oidc",
    "jwt",
    "whitelist",
    "allowlist",
    "allow-list",
    "allowed",
    "blacklist",
    "blocklist",
    "denylist",
    "deny-list",
    "cidrs",
    "client-ca",
    "modsecurity",
    "waf",
    "snippet",
    "middlewares",
    "tls.options",
    "plugin",
    "polic",
];
/// Parts of names that contain one of `PROTECTION`, but only set a response header or the versions of TLS.
const HARMLESS: [&str; 7] = [
    "cors",
    "referrer-policy",
    "content-security-policy",
    "feature-policy",
    "permissions-policy",
    "ssl-policy",
    "ssl-negotiation-policy",
];
/// Annotations without which the backend would get other requests than it expects.
const ROUTING: [&str; 5] = ["rewrite-target", "use-regex", "backend-protocol", "ssl-passthrough", "canary"];

/// The name of another controller's annotation, unless its value turns it off. Charts often write one setting for
/// several controllers, and then ingress-nginx's counts.
fn active_name(annotations: &Annotations, key: &str) -> Option<String> {
    let (value, lower_case) = (annotations.get(key)?.trim(), key.to_ascii_lowercase());
    let (prefix, name) = lower_case.split_once('/')?;
    let is_off = ["", "false", "off", "none"].iter().any(|off| value.eq_ignore_ascii_case(off))
        || name == "backend-protocol" && value.eq_ignore_ascii_case("http");
    let is_read = annotations.get(&nginx::key(name)).is_some_and(|twin| twin.trim() == value);
    let is_foreign = !key.starts_with(nginx::PREFIX) && CONTROLLERS.iter().any(|part| prefix.contains(part));
    (is_foreign && !is_off && !is_read).then(|| name.to_owned())
}

/// Fails if the Ingress asks for a protection that tailport does not give.
pub fn check_protection(annotations: &Annotations) -> Result<(), Fault> {
    let protects = |name: String| {
        !HARMLESS.iter().any(|part| name.contains(part)) && PROTECTION.iter().any(|part| name.contains(part))
    };
    let Some(key) = annotations.keys().find(|key| active_name(annotations, key).is_some_and(protects)) else {
        return Ok(());
    };
    let advice = format!(
        "annotation {key} asks for a protection that tailport does not give; remove it, and limit the callers with {}",
        names::ALLOW
    );
    Err(Fault::new(Reason::UnsupportedProtection, advice))
}

pub fn ignored(annotations: &Annotations, key: &str) -> Option<Fault> {
    let name = active_name(annotations, key).filter(|name| ROUTING.contains(&name.as_str()))?;
    let advice = format!("it is for another controller and has no effect; write {}", nginx::key(&name));
    Some(Fault::new(Reason::IgnoredOption, advice))
}
