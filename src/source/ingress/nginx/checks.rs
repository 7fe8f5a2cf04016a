//! The annotations that keep callers out, or limit them.

use std::num::NonZeroU32;

use ipnet::IpNet;

use super::auth::AuthUrl;
use super::values::{Values, items, parse_bool, parse_number, parse_url, secret_in};
use super::{invalid, key};
use crate::crd::names;
use crate::model::checks::{AccessSecret, ClientCertificate, Demand, SecretKind, SourceRanges};
use crate::model::filter::{Filter, RateLimit};
use crate::model::subnet::parse_range;
use crate::model::subnet::{TAILNET, overlap};
use crate::model::{Fault, Pattern, Reason, quote};
use crate::source::annotations::is_switched_on;

/// ingress-nginx's default.
const BURST: u32 = 5;

#[derive(Default)]
pub struct Checks {
    pub ranges: Option<Filter>,
    pub client_certificate: Option<Filter>,
    pub body_limit: Option<Filter>,
    pub rate_limit: Option<Filter>,
    pub basic_auth: Option<Filter>,
    pub auth: Option<AuthUrl>,
}

impl Checks {
    pub fn read(values: &mut Values) -> Self {
        let client_certificate = client_certificate(values);
        let body_limit = values.tuning("proxy-body-size", parse_size).filter(|bytes| *bytes > 0).map(Filter::BodyLimit);
        let (ranges, rate_limit, basic_auth) = (ranges(values), rate_limit(values), basic_auth(values));
        Self { ranges, client_certificate, body_limit, rate_limit, basic_auth, auth: AuthUrl::read(values) }
    }
}

fn ranges(values: &mut Values) -> Option<Filter> {
    const NAMES: [&str; 2] = ["allowlist-source-range", "whitelist-source-range"];
    for name in NAMES {
        if values.annotations.get(&key(name)).is_some_and(|list| items(list).next().is_none()) {
            values.close(invalid(name, "it is empty, which admits nobody; list the ranges, or remove it"));
        }
    }
    let [new, old] = NAMES.map(|name| Some((name, values.protection(name, parse_ranges)?)));
    if new.as_ref().zip(old.as_ref()).is_some_and(|(new, old)| new.1 != old.1) {
        values.close(invalid(NAMES[1], "allowlist-source-range has other ranges; keep one of the two"));
    }
    let (name, allow) = new.or(old).unwrap_or_default();
    let has_tailnet = allow.iter().any(|range| TAILNET.iter().any(|own| overlap(own, range)));
    if !allow.is_empty() && !has_tailnet && !is_switched_on(values.annotations, names::FUNNEL) {
        let advice = format!(
            "no tailnet address is in these ranges, so every caller gets 403; add {}, or use {} in its place",
            TAILNET[0],
            names::ALLOW
        );
        values.warnings.push((key(name), Fault::new(Reason::NoTailnetAddress, advice)));
    }
    let deny = values.protection("denylist-source-range", parse_ranges).unwrap_or_default();
    (!allow.is_empty() || !deny.is_empty()).then_some(Filter::SourceRanges(SourceRanges { allow, deny }))
}

fn basic_auth(values: &mut Values) -> Option<Filter> {
    values.protection("auth-type", |kind| {
        let advice = || format!("tailport has only the type basic, not {}; use that, or {}", quote(kind), names::ALLOW);
        kind.eq_ignore_ascii_case("basic").then_some(()).ok_or_else(advice)
    })?;
    let kind = values.protection("auth-secret-type", |kind| match kind.to_ascii_lowercase().as_str() {
        "auth-file" => Ok(SecretKind::PasswordFile),
        "auth-map" => Ok(SecretKind::PasswordMap),
        _ => Err(format!("{} is not a choice; write auth-file or auth-map", quote(kind))),
    });
    let Some(secret) = values.protection("auth-secret", secret_in(&values.source.namespace)) else {
        values.close(invalid("auth-type", "it has no auth-secret; name the Secret with the passwords"));
        return None;
    };
    let realm = values.tuning("auth-realm", |realm| Ok(realm.replace(char::is_control, " "))).unwrap_or_default();
    Some(Filter::BasicAuth {
        passwords: AccessSecret { secret, kind: kind.unwrap_or(SecretKind::PasswordFile) },
        realm,
    })
}

pub fn client_certificate(values: &mut Values) -> Option<Filter> {
    let demand = values.protection("auth-tls-verify-client", |word| match word.to_ascii_lowercase().as_str() {
        "optional" => Ok(Some(Demand::Optional)),
        "optional_no_ca" => Ok(Some(Demand::Nothing)),
        _ => parse_bool(word)
            .map(|is_on| is_on.then_some(Demand::Required))
            .map_err(|_| format!("{} is not a choice; write on, off, optional or optional_no_ca", quote(word))),
    });
    let demand = demand.unwrap_or(Some(Demand::Required))?;
    let secret = values.protection("auth-tls-secret", secret_in(&values.source.namespace))?;
    Some(Filter::ClientCertificate(Box::new(ClientCertificate {
        authorities: AccessSecret { secret, kind: SecretKind::Authorities },
        demand,
        depth: values.protection("auth-tls-verify-depth", parse_number).unwrap_or(1) as usize,
        subject: values.protection("auth-tls-match-cn", Pattern::anywhere),
        error_page: values.tuning("auth-tls-error-page", parse_url),
        passed_on: values.tuning("auth-tls-pass-certificate-to-upstream", parse_bool) == Some(true),
    })))
}

fn rate_limit(values: &mut Values) -> Option<Filter> {
    let [per_second, per_minute, at_once, burst] =
        ["limit-rps", "limit-rpm", "limit-connections", "limit-burst-multiplier"]
            .map(|name| values.routing(name, parse_number).and_then(NonZeroU32::new));
    let exempt =
        ["limit-allowlist", "limit-whitelist"].map(|name| values.routing(name, parse_ranges).unwrap_or_default());
    let burst = burst.map_or(BURST, NonZeroU32::get);
    per_second.or(per_minute).or(at_once)?;
    Some(Filter::RateLimit(RateLimit { per_second, per_minute, burst, at_once, exempt: exempt.concat() }))
}

fn parse_ranges(list: &str) -> Result<Vec<IpNet>, String> {
    let parse = |text: &str| {
        parse_range(text)
            .map(|range| range.trunc())
            .ok_or_else(|| format!("{} is not a range; write it like 100.64.0.0/10", quote(text)))
    };
    let mut ranges = items(list).map(parse).collect::<Result<Vec<_>, _>>()?;
    ranges.sort();
    ranges.dedup();
    Ok(ranges)
}

/// Bytes, or a number with a unit, as in `8m`, `8MB` or `8Mi`.
fn parse_size(text: &str) -> Result<u64, String> {
    let lower_case = text.to_ascii_lowercase();
    let lower_case = lower_case.trim_end_matches(['i', 'b']);
    let mut units = [("k", 10), ("m", 20), ("g", 30), ("t", 40), ("", 0)].into_iter();
    let bytes =
        units.find_map(|(unit, shift)| lower_case.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(1 << shift));
    bytes.ok_or_else(|| format!("{} is not a size, so bodies have no limit; write it like 100m", quote(text)))
}
