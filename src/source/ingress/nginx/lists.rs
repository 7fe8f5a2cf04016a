//! Which annotations are honoured, harmless, ignored with a Warning, or close their routes. `docs/reference.md` has the
//! same lists.

use strsim::damerau_levenshtein;

use super::values::Values;
use super::{PREFIX, invalid, key};
use crate::crd::names;
use crate::model::{Fault, Reason};
use crate::source::annotations::Annotations;

/// Those that keep callers out.
const CHECKS: [&str; 9] = [
    "allowlist-source-range",
    "whitelist-source-range",
    "denylist-source-range",
    "auth-type",
    "auth-secret",
    "auth-tls-secret",
    "auth-tls-match-cn",
    "auth-url",
    "auth-response-headers",
];

/// Each comes with those that have no effect without it.
const HONOURED: [(&str, &[&str]); 35] = [
    ("use-regex", &[]),
    ("rewrite-target", &[]),
    ("app-root", &[]),
    ("server-alias", &[]),
    ("upstream-vhost", &[]),
    ("x-forwarded-prefix", &[]),
    ("ssl-redirect", &[]),
    ("force-ssl-redirect", &[]),
    ("permanent-redirect", &["permanent-redirect-code"]),
    ("temporal-redirect", &["temporal-redirect-code"]),
    ("from-to-www-redirect", &[]),
    ("backend-protocol", &[]),
    ("proxy-ssl-secret", &["proxy-ssl-verify-depth"]),
    ("proxy-ssl-verify", &[]),
    ("proxy-ssl-name", &[]),
    ("proxy-ssl-server-name", &[]),
    ("proxy-ssl-protocols", &[]),
    ("ssl-passthrough", &[]),
    ("proxy-connect-timeout", &[]),
    ("proxy-send-timeout", &[]),
    ("proxy-read-timeout", &[]),
    (
        "affinity",
        &[
            "session-cookie-name",
            "session-cookie-path",
            "session-cookie-domain",
            "session-cookie-max-age",
            "session-cookie-expires",
            "session-cookie-samesite",
            "session-cookie-secure",
        ],
    ),
    (
        "canary",
        &[
            "canary-weight",
            "canary-weight-total",
            "canary-by-header",
            "canary-by-header-value",
            "canary-by-header-pattern",
            "canary-by-cookie",
        ],
    ),
    ("allowlist-source-range", &[]),
    ("whitelist-source-range", &[]),
    ("denylist-source-range", &[]),
    ("auth-type", &["auth-secret", "auth-secret-type", "auth-realm"]),
    (
        "auth-tls-secret",
        &[
            "auth-tls-verify-client",
            "auth-tls-verify-depth",
            "auth-tls-match-cn",
            "auth-tls-error-page",
            "auth-tls-pass-certificate-to-upstream",
        ],
    ),
    (
        "auth-url",
        &["auth-signin", "auth-signin-redirect-param", "auth-method", "auth-response-headers", "auth-request-redirect"],
    ),
    ("limit-rps", &[]),
    ("limit-rpm", &[]),
    ("limit-connections", &[]),
    ("proxy-body-size", &[]),
    (
        "enable-cors",
        &[
            "cors-allow-origin",
            "cors-allow-methods",
            "cors-allow-headers",
            "cors-expose-headers",
            "cors-allow-credentials",
            "cors-max-age",
        ],
    ),
    ("", &["limit-burst-multiplier", "limit-allowlist", "limit-whitelist"]),
];

/// They tune nginx itself, or ask for what tailport does anyway.
const HARMLESS: [&str; 30] = [
    "affinity-mode",
    "auth-always-set-cookie",
    "auth-cache-duration",
    "auth-cache-key",
    "auth-keepalive",
    "auth-keepalive-requests",
    "auth-keepalive-share-vars",
    "auth-keepalive-timeout",
    "client-body-buffer-size",
    "connection-proxy-header",
    "disable-proxy-intercept-errors",
    "enable-access-log",
    "enable-rewrite-log",
    "http2-push-preload",
    "load-balance",
    "modsecurity-transaction-id",
    "preserve-trailing-slash",
    "proxy-buffer-size",
    "proxy-buffering",
    "proxy-buffers-number",
    "proxy-busy-buffers-size",
    "proxy-http-version",
    "proxy-max-temp-file-size",
    "proxy-next-upstream-timeout",
    "proxy-next-upstream-tries",
    "proxy-request-buffering",
    "relative-redirects",
    "session-cookie-change-on-failure",
    "ssl-prefer-server-ciphers",
    "use-port-in-redirects",
];

/// Each row has what happens in their place, and the values that ask for just that.
const IGNORED: [(&[&str], &str, &[&str]); 14] = [
    (&["affinity-canary-behavior"], "a session stays with its canary; remove it", &["sticky"]),
    (&["custom-headers"], "the response gets no headers; use an HTTPRoute with a ResponseHeaderModifier", &[]),
    (
        &["custom-http-errors", "default-backend"],
        "clients get the backend's own errors, and 503 while it has no pod; remove it",
        &[],
    ),
    (
        &["enable-opentelemetry", "opentelemetry-operation-name", "opentelemetry-trust-incoming-span"],
        "the proxy passes trace headers on, and adds no span; remove it",
        &[],
    ),
    (&["fastcgi-index", "fastcgi-params-configmap"], "tailport has no FastCGI; remove it", &[]),
    (&["limit-rate", "limit-rate-after"], "downloads run at full speed; remove it", &["0"]),
    (
        &["mirror-target", "mirror-host", "mirror-request-body"],
        "requests are not mirrored; use an HTTPRoute with a RequestMirror",
        &[],
    ),
    (
        &["proxy-cookie-domain", "proxy-cookie-path", "proxy-redirect-from", "proxy-redirect-to"],
        "the backend's cookies and redirects are not changed; give the app its public URL",
        &[],
    ),
    (
        &["proxy-next-upstream"],
        "only a request that reached no pod is sent again; use an HTTPRoute with a retry",
        &["error", "error timeout"],
    ),
    (&["satisfy"], "a caller must pass all checks; keep only one of them", &["all"]),
    (&["service-upstream"], "requests go to the Service's pods, and not to its ClusterIP; remove it", &[]),
    (&["session-cookie-conditional-samesite-none"], "every browser gets the same cookie; remove it", &[]),
    (&["ssl-ciphers", "proxy-ssl-ciphers"], "the ciphers are always ECDHE with AES-GCM or ChaCha20; remove it", &[]),
    (
        &["upstream-hash-by", "upstream-hash-by-subset", "upstream-hash-by-subset-size"],
        "requests go to any pod; use affinity: cookie, or the Service's sessionAffinity",
        &[],
    ),
];

/// Each can hold a rule that keeps callers out.
pub const CLOSING: [&str; 9] = [
    "auth-proxy-set-headers",
    "auth-snippet",
    "configuration-snippet",
    "enable-global-auth",
    "enable-modsecurity",
    "enable-owasp-core-rules",
    "modsecurity-snippet",
    "server-snippet",
    "stream-snippet",
];

/// Those that have an effect on connections that are passed through, or that no such Ingress is worse without.
const WITH_PASSTHROUGH: [&str; 6] =
    ["ssl-", "force-ssl-redirect", "backend-protocol", "server-alias", "from-to-www", "proxy-"];

fn honoured() -> impl Iterator<Item = &'static str> {
    HONOURED.iter().flat_map(|(name, others)| others.iter().chain([name])).copied().filter(|name| !name.is_empty())
}

fn known() -> impl Iterator<Item = &'static str> {
    honoured().chain(HARMLESS).chain(CLOSING).chain(IGNORED.iter().flat_map(|(names, ..)| names.iter().copied()))
}

pub fn is_honoured(key: &str) -> bool {
    key.strip_prefix(PREFIX).is_some_and(|name| honoured().any(|known| known == name))
}

fn is_off(value: &str) -> bool {
    ["", "false", "off"].iter().any(|off| value.trim().eq_ignore_ascii_case(off))
}

/// The protection that an annotation is, or is a typo of.
fn protection_meant_by(name: &str) -> Option<&'static str> {
    let (lower_case, is_known) = (name.to_ascii_lowercase(), known().any(|known| known == name));
    let distance = |meant: &&str| damerau_levenshtein(&lower_case, meant);
    let nearest = CHECKS.into_iter().chain(CLOSING).min_by_key(distance)?;
    (distance(&nearest) <= if is_known { 0 } else { 2 }).then_some(nearest)
}

pub fn is_for_site(key: &str) -> bool {
    let name = key.strip_prefix(PREFIX).map(|name| protection_meant_by(name).unwrap_or(name));
    name.is_some_and(|name| name.starts_with("auth-tls-") || name == "server-snippet")
}

/// The first annotation that keeps callers out, or could.
pub fn first_protection(annotations: &Annotations) -> Option<&String> {
    let protects = |key: &str| key.strip_prefix(PREFIX).and_then(protection_meant_by).is_some();
    annotations.iter().find(|(key, value)| !is_off(value) && protects(key)).map(|(key, _)| key)
}

pub fn closing(annotations: &Annotations, name: &str) -> Option<Fault> {
    let key = Some(key(name)).filter(|key| annotations.get(key).is_some_and(|value| !is_off(value)))?;
    let advice = format!(
        "annotation {key} can hold a protection that tailport does not give; remove it, and limit the callers with {}",
        names::ALLOW
    );
    Some(Fault::new(Reason::UnsupportedProtection, advice))
}

/// Reports each annotation that has no effect.
pub(super) fn judge(values: &mut Values) {
    let annotations = values.annotations;
    for (name, value) in annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, value.trim()))) {
        let switch = HONOURED.iter().find(|(_, others)| others.contains(&name)).map(|(switch, _)| *switch);
        let missing = switch.filter(|switch| !switch.is_empty() && values.text(switch).is_none() && !is_off(value));
        let unknown = |advice: String| (key(name), Fault::new(Reason::UnknownAnnotation, advice));
        if let Some(switch) = missing {
            let advice = format!("it has no effect without {switch}; add that, or remove it");
            // The controller's own settings may have had the rest of the check.
            if CHECKS.contains(&switch) {
                values.close(invalid(name, &advice));
            } else {
                values.warnings.push(unknown(advice));
            }
        } else if value.is_empty() && ["auth-type", "auth-tls-secret", "auth-url"].contains(&name) {
            values
                .warnings
                .push(unknown("it is empty, so nobody is checked; give it a value, or remove it".to_owned()));
        } else if CLOSING.contains(&name) {
            values.closed = values.closed.take().or_else(|| closing(annotations, name));
        } else if let Some((_, advice, usual)) = IGNORED.iter().find(|(names, ..)| names.contains(&name)) {
            if !is_off(value) && !usual.contains(&value) {
                values.warn(name, format!("it is ignored: {advice}"));
            }
        } else if !known().any(|known| known == name) {
            let distance = |known: &&str| damerau_levenshtein(&name.to_ascii_lowercase(), known);
            let fix = known().min_by_key(distance).filter(|nearest| distance(nearest) <= 3);
            let fix = fix.map_or("remove it".to_owned(), |nearest| format!("did you mean {nearest}?"));
            let advice = format!("ingress-nginx has no such annotation; {fix}");
            if protection_meant_by(name).is_some() && !is_off(value) {
                values.close(invalid(name, &advice));
            } else {
                values.warnings.push(unknown(advice));
            }
        }
    }
}

/// The proxy sees no request, so it can check only the client's address.
pub(super) fn judge_beside_passthrough(values: &mut Values) {
    let advice = "with ssl-passthrough the proxy sees no request; remove one of the two";
    let has_effect =
        |name: &&str| name.ends_with("-source-range") || WITH_PASSTHROUGH.iter().any(|start| name.starts_with(start));
    for name in HONOURED.iter().map(|(name, _)| *name).filter(|name| !has_effect(name)) {
        match values.text(name) {
            Some(_) if CHECKS.contains(&name) => values.close(invalid(name, advice)),
            Some(value) if !is_off(value) => {
                values.warnings.push((key(name), Fault::new(Reason::UnknownAnnotation, advice)));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_annotation_in_its_list() {
        let reference = include_str!("../../../../docs/reference.md");
        let section = |title: &str| reference.split("\n#").find(|text| text.starts_with(title)).unwrap();
        let lists = [
            (include_str!("../../../../docs/ingress-nginx.md"), honoured().collect()),
            (section("## Harmless"), HARMLESS.to_vec()),
            (section("## Ignored"), IGNORED.map(|(names, ..)| names).concat()),
            (section("## Closing"), CLOSING.to_vec()),
        ];
        for (text, names) in lists {
            assert_eq!(names.iter().find(|name| !text.contains(&format!("`{name}`"))), None);
        }
        assert_eq!(known().count(), known().collect::<std::collections::BTreeSet<_>>().len());
    }
}
