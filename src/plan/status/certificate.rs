//! Whether a route that terminates TLS has the certificates that its clients need.

use crate::crd::conditions::{Condition, format_time};
use crate::crd::{HostCertificate, ProxyReport, TailnetHost, TailnetHostSpec, TlsReport};
use crate::model::{Reason, Route};

/// The condition is true if the route still works, with a last good certificate.
pub fn problem(host: &TailnetHost, route: &Route, report: &ProxyReport, tls_report: &TlsReport) -> Option<Condition> {
    let renewal = tls_report.renewal_problem.as_ref().map(|problem| Condition::yes(Reason::RenewalFailed, problem));
    let current = if route.tls()?.optional {
        missed_by_group(&host.spec, route, report)
    } else {
        current_problem(host, route, report, tls_report)
    };
    current.or(renewal)
}

/// The group's certificate opens the HTTPS port of an Ingress without `tls`, and may then be of no use to its names.
fn missed_by_group(host: &TailnetHostSpec, route: &Route, report: &ProxyReport) -> Option<Condition> {
    host.certificates.iter().find(|entry| entry.of_group && entry.digest.is_some())?;
    let name = uncovered_names(host, route).into_iter().find(|name| report.dns_name.as_ref() != Some(name))?;
    Some(Condition::yes(Reason::CertificateMismatch, format!("only plain HTTP works: {}", mismatch(host, route, name))))
}

fn current_problem(
    host: &TailnetHost,
    route: &Route,
    report: &ProxyReport,
    tls_report: &TlsReport,
) -> Option<Condition> {
    let (of_group, own): (Vec<_>, Vec<_>) =
        host.spec.certificates.iter().filter(|entry| entry.is_for(route)).partition(|entry| entry.of_group);
    let invalid = |entry: &&HostCertificate| {
        let problem = Condition::no(Reason::InvalidCertificate, entry.problem.as_ref()?);
        Some(Condition { is_true: entry.digest.is_some(), ..problem })
    };
    let (own_problem, group_problem) = (own.iter().find_map(invalid), of_group.iter().find_map(invalid));
    if own_problem.is_some() {
        return own_problem;
    }
    if own.iter().chain(&of_group).any(|entry| entry.is_pending()) {
        return Some(pending());
    }
    let uncovered = uncovered_names(&host.spec, route);
    let is_magic_dns = |name: &String| report.dns_name.as_ref() == Some(name);
    let has_none = !report.has_certificate_for(route.key.listener.port);
    let problem = if let Some(name) = uncovered.iter().find(|name| !is_magic_dns(name)) {
        Condition::no(Reason::CertificateMismatch, mismatch(&host.spec, route, name))
    } else if has_none || !uncovered.is_empty() && tls_report.problem.is_some() {
        from_tailnet(tls_report)
    } else {
        return group_problem.filter(|problem| problem.is_true && own.is_empty());
    };
    Some(group_problem.filter(|problem| !problem.is_true && own.is_empty()).unwrap_or(problem))
}

fn pending() -> Condition {
    Condition::no(Reason::CertificatePending, "the certificate is being fetched")
}

/// The route's names for which no Secret has a certificate.
pub fn uncovered_names<'a>(host: &TailnetHostSpec, route: &'a Route) -> Vec<&'a String> {
    let is_covered = |name| host.certificates.iter().any(|entry| entry.is_for(route) && entry.covers.contains(name));
    route.tls().into_iter().flat_map(|tls| &tls.names).filter(|name| !is_covered(name)).collect()
}

/// Why a name has no certificate, and the fix.
pub fn mismatch(host: &TailnetHostSpec, route: &Route, name: &str) -> String {
    let cause = match host.certificates.iter().filter(|entry| entry.is_for(route)).min_by_key(|entry| entry.of_group) {
        Some(entry) if !entry.of_group => format!("the certificate in Secret {} does not cover {name}", entry.secret()),
        Some(_) if host.names().owns(name) => format!("the group's certificate does not cover {name}"),
        Some(_) => format!(
            "the group's certificate is served only for names that it covers and that start with {}., and {name} is not one",
            host.hostname
        ),
        None => format!("the tailnet issues a certificate only for the host's MagicDNS name, not for {name}"),
    };
    format!("{cause}; name a Secret that covers it in spec.tls, or correct the name")
}

fn from_tailnet(report: &TlsReport) -> Condition {
    match (&report.problem, &report.rate_limited_until) {
        (None, _) => pending(),
        (Some(problem), Some(until)) => Condition::no(
            Reason::CertificateRateLimited,
            format!(
                "the certificate authority's rate limit ends at {}; wait, or name a TLS Secret. It said: {problem}",
                format_time(until.0)
            ),
        ),
        (Some(problem), None) => Condition::no(
            Reason::NoCertificate,
            format!("{problem}; enable HTTPS on the tailnet, or name a TLS Secret here or in the group's spec.tls"),
        ),
    }
}
