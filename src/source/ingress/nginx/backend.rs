//! The annotations that say how requests are sent to the backend.

use super::invalid;
use super::values::{Values, items, parse_bool, parse_number, parse_seconds, parse_token, secret_in};
use crate::model::checks::{AccessSecret, SecretKind};
use crate::model::sending::{BackendOptions, ProxyTls, SessionCookie, SessionPersistence};
use crate::model::{AppProtocol, SecretRef, parse_dns_name, quote};
use crate::source::rewrites;

#[derive(Default)]
pub struct BackendSettings {
    pub options: BackendOptions,
    /// It may have a certificate for backends that ask for one.
    pub secret: Option<SecretRef>,
    /// Its cookie's path is empty unless the user has chosen one.
    session: Option<SessionPersistence>,
}

impl BackendSettings {
    pub(super) fn read(values: &mut Values) -> Self {
        let protocol = values.routing("backend-protocol", |name| match name.to_ascii_uppercase().as_str() {
            "HTTP" | "AUTO_HTTP" => Ok(AppProtocol::Http),
            "HTTPS" | "GRPCS" => Ok(AppProtocol::Https),
            "GRPC" => Ok(AppProtocol::H2c),
            _ => Err(format!("tailport has no protocol {}; write HTTP, HTTPS, GRPC or GRPCS", quote(name))),
        });
        let secret = values.protection("proxy-ssl-secret", secret_in(&values.source.namespace));
        let [connect_seconds, send_seconds, read_seconds] =
            ["proxy-connect-timeout", "proxy-send-timeout", "proxy-read-timeout"]
                .map(|name| values.tuning(name, parse_seconds));
        let options =
            BackendOptions { protocol, tls: tls(values, secret.as_ref()), connect_seconds, send_seconds, read_seconds };
        Self { options, secret, session: session(values) }
    }

    /// Each path has a cookie of its own, since it can have a Service of its own.
    pub fn session(&self, path: &str) -> Option<SessionPersistence> {
        let mut session = self.session.clone()?;
        if let Some(cookie) = session.cookie.as_mut().filter(|cookie| cookie.path.is_empty()) {
            let own = path.strip_suffix('/').unwrap_or(path);
            cookie.path = parse_cookie_path(own).unwrap_or("/".to_owned());
        }
        Some(session)
    }
}

fn tls(values: &mut Values, secret: Option<&SecretRef>) -> Option<ProxyTls> {
    let verifies = values.protection("proxy-ssl-verify", parse_bool) == Some(true);
    if verifies && secret.is_none() {
        values
            .close(invalid("proxy-ssl-verify", "it has no proxy-ssl-secret; name a Secret that has the CA in ca.crt"));
    }
    let authorities = secret
        .filter(|_| verifies)
        .map(|secret| AccessSecret { secret: secret.clone(), kind: SecretKind::Authorities });
    let only_tls13 = values.protection("proxy-ssl-protocols", |list| {
        let [has_old, has_new] =
            ["TLSv1.2", "TLSv1.3"].map(|wanted| items(list).any(|one| one.eq_ignore_ascii_case(wanted)));
        (has_old || has_new).then_some(!has_old).ok_or("tailport has only TLSv1.2 and TLSv1.3; add one".to_owned())
    });
    let tls = ProxyTls {
        name: values.protection("proxy-ssl-name", |name| parse_dns_name("the name", name)),
        sends_name: values.routing("proxy-ssl-server-name", parse_bool) == Some(true),
        authorities,
        depth: values.protection("proxy-ssl-verify-depth", parse_number).unwrap_or(1) as usize,
        only_tls13: only_tls13 == Some(true),
    };
    (tls.name.is_some() || tls.sends_name || tls.authorities.is_some() || tls.only_tls13).then_some(tls)
}

fn session(values: &mut Values) -> Option<SessionPersistence> {
    values.tuning("affinity", |kind| {
        kind.eq_ignore_ascii_case("cookie")
            .then_some(())
            .ok_or_else(|| format!("{} is not a choice; write cookie", quote(kind)))
    })?;
    let [max_age, expires] =
        ["session-cookie-max-age", "session-cookie-expires"].map(|name| values.tuning(name, parse_seconds));
    let same_site = values.tuning("session-cookie-samesite", |word| {
        let found = ["None", "Lax", "Strict"].into_iter().find(|known| known.eq_ignore_ascii_case(word));
        found.ok_or_else(|| format!("{} is not a choice; write None, Lax or Strict", quote(word)))
    });
    let domain =
        values.tuning("session-cookie-domain", |name| parse_dns_name("the domain", name.trim_start_matches('.')));
    let attributes = [
        domain.map(|domain| format!("; Domain={domain}")),
        same_site.map(|word| format!("; SameSite={word}")),
        values.tuning("session-cookie-secure", parse_bool).filter(|is_on| *is_on).map(|_| "; Secure".to_owned()),
    ];
    let seconds = max_age.or(expires).map(u64::from);
    let cookie = SessionCookie {
        path: values.tuning("session-cookie-path", parse_cookie_path).unwrap_or_default(),
        permanent: seconds.is_some(),
        attributes: attributes.into_iter().flatten().collect(),
    };
    let name = values.tuning("session-cookie-name", parse_token).unwrap_or("INGRESSCOOKIE".to_owned());
    Some(SessionPersistence { name, cookie: Some(cookie), seconds })
}

fn parse_cookie_path(path: &str) -> Result<String, String> {
    rewrites::check_path(path)?;
    (!path.is_empty() && !path.contains(';'))
        .then(|| path.to_owned())
        .ok_or("a cookie's path has no semicolon; remove it".to_owned())
}
