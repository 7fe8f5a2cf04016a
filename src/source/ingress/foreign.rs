//! Other ingress controllers' annotations, which stay on an Ingress when its class is changed.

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
/// Annotations without which the backend would get other requests than it expects, and what to do about each.
const ROUTING: [(&str, &str); 5] = [
    ("rewrite-target", "the backend gets the path unchanged; make it serve that path"),
    ("use-regex", "paths are not regular expressions; write paths of type Prefix"),
    ("backend-protocol", "set appProtocol on the Service's port"),
    ("ssl-passthrough", "TLS is terminated; to pass it through, expose the Service's port as TCP"),
    ("canary", "traffic is not split; remove this Ingress"),
];

/// The name of another controller's annotation, unless its value turns it off.
fn active_name(key: &str, value: &str) -> Option<String> {
    let key = key.to_ascii_lowercase();
    let (prefix, name) = key.split_once('/')?;
    let is_off = ["", "false", "off", "none"].iter().any(|off| value.trim().eq_ignore_ascii_case(off));
    (!is_off && CONTROLLERS.iter().any(|part| prefix.contains(part))).then(|| name.to_owned())
}

/// Fails if the Ingress asks for a protection that tailport does not give.
pub fn check_protection(annotations: &Annotations) -> Result<(), Fault> {
    let protects = |name: String| {
        !HARMLESS.iter().any(|part| name.contains(part)) && PROTECTION.iter().any(|part| name.contains(part))
    };
    let Some((key, _)) = annotations.iter().find(|(key, value)| active_name(key, value).is_some_and(protects)) else {
        return Ok(());
    };
    let advice = format!(
        "annotation {key} asks for a protection that tailport does not give; remove it, and limit the callers with {}",
        names::ALLOW
    );
    Err(Fault::new(Reason::UnsupportedProtection, advice))
}

pub fn ignored(key: &str, value: &str) -> Option<Fault> {
    let name = active_name(key, value).filter(|_| !value.trim().eq_ignore_ascii_case("http"))?;
    let (_, advice) = ROUTING.iter().find(|(known, _)| *known == name)?;
    Some(Fault::new(Reason::IgnoredOption, format!("it is for another controller and has no effect: {advice}")))
}
