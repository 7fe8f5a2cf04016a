//! Decides which TLS Secrets each host gets, and which copies of them must exist.
//!
//! A proxy has no rights outside the operator's namespace, so it reads a copy there. The copy is also the last good
//! certificate while its original is missing or invalid.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::crd::certificate::Certificate;
use crate::crd::conditions::format_time;
use crate::crd::{HostCertificate, ProxyGroup, TailnetHostSpec};
use crate::model::SecretRef;
use crate::model::port::is_within;

/// What the operator knows about a Secret.
#[derive(Clone)]
pub enum SecretState<T = Arc<Certificate>> {
    /// The API server has not answered yet.
    Unknown,
    /// The operator may not read it. Holds the fix.
    Forbidden(String),
    Missing,
    Present(Result<T, String>),
}

/// Each Secret costs the operator a watch, even if it does not exist.
pub(super) const SECRETS_PER_NAMESPACE: usize = 250;
const LONGEST_NOTICE: Duration = Duration::from_hours(15 * 24);

pub struct CertificatePlanner<'a> {
    /// The operator's namespace.
    pub namespace: &'a str,
    pub groups: &'a BTreeMap<String, Arc<ProxyGroup>>,
    pub now: Timestamp,
}

/// Issuers renew with a third of the lifetime left, so at a sixth something is wrong. A certificate that lasts for years is
/// renewed by hand, much later.
fn overdue_at(certificate: &Certificate) -> Timestamp {
    certificate.last_part(6).max(certificate.not_after.checked_sub(LONGEST_NOTICE).unwrap_or(Timestamp::MIN))
}

pub type Copies = BTreeMap<SecretRef, Arc<Certificate>>;

impl CertificatePlanner<'_> {
    /// The Secrets that the hosts' routes may use. No other Secret is read. Those that are served now are never left out.
    pub fn referenced(&self, hosts: &BTreeMap<String, TailnetHostSpec>) -> BTreeSet<SecretRef> {
        let entries = hosts.values().flat_map(|host| &host.certificates);
        let served: BTreeSet<_> = entries.filter(|entry| entry.digest.is_some()).map(HostCertificate::secret).collect();
        let named = hosts.values().flat_map(|host| self.secrets_of(host));
        let named: BTreeSet<_> =
            named.map(|(of_group, secret)| (!of_group && !served.contains(&secret), secret)).collect();
        let mut counts = BTreeMap::<_, usize>::new();
        let fitting = named.into_iter().filter(|(is_new, secret)| {
            let count = counts.entry(secret.namespace.clone()).or_default();
            *count += 1;
            !is_new || *count <= SECRETS_PER_NAMESPACE
        });
        fitting.map(|(_, secret)| secret).collect()
    }

    /// Sets each host's `certificates`, and returns the copies that they refer to.
    pub fn assign(
        &self,
        hosts: &mut BTreeMap<String, TailnetHostSpec>,
        originals: &BTreeMap<SecretRef, SecretState>,
        copies: &Copies,
    ) -> Copies {
        let (mut wanted, referenced) = (Copies::new(), self.referenced(hosts));
        let too_many = SecretState::Forbidden(format!(
            "its namespace has reached the limit of {SECRETS_PER_NAMESPACE} TLS Secrets; name fewer, such as one with a wildcard"
        ));
        for host in hosts.values_mut() {
            let mut covered = BTreeSet::new();
            let entry = |(of_group, secret): (bool, SecretRef)| {
                let original = originals.get(&secret).unwrap_or(&SecretState::Unknown);
                let original = if referenced.contains(&secret) { original } else { &too_many };
                let (served, problem) = self.choose(&secret, original, copies.get(&secret));
                wanted.extend(served.map(|served| (secret.clone(), Arc::clone(served))));
                let mut entry = HostCertificate {
                    namespace: secret.namespace,
                    secret_name: secret.name,
                    of_group,
                    digest: served.map(|served| served.digest.clone()),
                    covers: Vec::new(),
                    problem,
                };
                entry.covers =
                    served.map(|served| self.covered_names(host, &entry, served, &mut covered)).unwrap_or_default();
                entry
            };
            host.certificates = self.secrets_of(host).into_iter().map(entry).collect();
        }
        wanted
    }

    /// Each Secret comes with whether it is the group's.
    fn secrets_of(&self, host: &TailnetHostSpec) -> BTreeSet<(bool, SecretRef)> {
        let own = host.routes.iter().flat_map(|route| route.spec.secrets().chain(&route.spec.client_certificate));
        let mut secrets: BTreeSet<_> = own.map(|own| (false, own.clone())).collect();
        if let Some(tls) = self.groups.get(&host.group).and_then(|group| group.spec.tls.as_ref())
            && host.routes.iter().any(|route| route.tls().is_some())
        {
            secrets.insert((true, SecretRef { namespace: self.namespace.to_owned(), name: tls.secret_name.clone() }));
        }
        secrets
    }

    /// The certificate to serve, and what is wrong with the Secret.
    fn choose<'c>(
        &self,
        secret: &SecretRef,
        original: &'c SecretState,
        copy: Option<&'c Arc<Certificate>>,
    ) -> (Option<&'c Arc<Certificate>>, Option<String>) {
        let last_good = copy.filter(|copy| copy.not_after > self.now);
        let problem = match original {
            SecretState::Unknown => return (last_good, None),
            SecretState::Forbidden(fix) => {
                return (None, Some(format!("tailport may not read Secret {secret}; {fix}")));
            }
            SecretState::Present(Ok(certificate)) if certificate.not_after > self.now => {
                let overdue = (self.now >= overdue_at(certificate)).then(|| {
                    let end = format_time(certificate.not_after);
                    format!("the certificate in Secret {secret} expires at {end}, and has not been renewed; check its issuer")
                });
                return (Some(certificate), overdue);
            }
            SecretState::Present(Ok(expired)) => {
                format!("the certificate in Secret {secret} expired at {}; renew it", format_time(expired.not_after))
            }
            SecretState::Present(Err(cause)) => {
                format!("Secret {secret} cannot be used, because {cause}; make it with kubectl create secret tls")
            }
            SecretState::Missing => format!("Secret {secret} does not exist; create it, or correct the name"),
        };
        let until =
            last_good.map(|copy| format!(". The last good certificate stays until {}", format_time(copy.not_after)));
        (last_good, Some(problem + &until.unwrap_or_default()))
    }

    /// `known` has the routes and names that an earlier Secret covers. Listing them again would multiply the host's size.
    fn covered_names(
        &self,
        host: &TailnetHostSpec,
        entry: &HostCertificate,
        certificate: &Certificate,
        known: &mut BTreeSet<(usize, String)>,
    ) -> Vec<String> {
        let (mut covered, own) = (BTreeSet::new(), host.names());
        // A Gateway's listener can be wider than the names of its routes.
        let may_use = |name: &str| {
            own.gets_group_certificate(name) || host.active_names().any(|owned| is_within(&owned.name, name))
        };
        for (position, route) in host.routes.iter().enumerate().filter(|(_, route)| entry.is_for(route)) {
            let any_name = !entry.of_group || route.source.namespace.as_deref() == Some(self.namespace);
            let names = route.tls().into_iter().flat_map(|tls| &tls.names);
            let names = names.filter(|name| certificate.covers(name) && (any_name || may_use(name)));
            covered.extend(names.filter(|name| entry.of_group || known.insert((position, (*name).clone()))));
        }
        covered.into_iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::crd::certificate::tests::certificate;
    use crate::plan::fixtures as f;

    fn assigned(source: &str, original: &SecretState, copy: Option<&Arc<Certificate>>) -> Vec<HostCertificate> {
        let tls = json!({"secrets": ["own"], "names": ["web.example.com", "other.example.com"]});
        let route =
            json!({"protocol": "TCP", "port": 443, "source": source, "backend": "a/b:1", "guarded": {"tls": tls}});
        let mut hosts = [("web".to_owned(), f::host("web", &json!({"spec": {"routes": [route]}})).spec.clone())].into();
        let groups = f::by_name(&[f::group("default", &json!({"spec": {"tls": {"secretName": "wildcard"}}}))]);
        let facts =
            CertificatePlanner { namespace: "op", groups: &groups, now: "2027-01-01T00:00:00Z".parse().unwrap() };
        let secrets = facts.referenced(&hosts);
        let originals = secrets.iter().map(|secret| (secret.clone(), original.clone())).collect();
        let copies = secrets.iter().filter_map(|secret| Some((secret.clone(), Arc::clone(copy?)))).collect();
        let wanted = facts.assign(&mut hosts, &originals, &copies);
        let entries = hosts.remove("web").unwrap().certificates;
        for entry in &entries {
            assert_eq!(wanted.get(&entry.secret()).map(|copy| &copy.digest), entry.digest.as_ref());
        }
        entries
    }

    #[test]
    fn a_bad_secret_is_reported_and_the_last_good_certificate_stays_until_it_expires() {
        let [new, old, expired] = [2031, 2030, 2020].map(|year| certificate(&["*.example.com"], year));
        for (original, copy, served, problem) in [
            (SecretState::Present(Ok(new.clone())), Some(&old), Some(&new), None),
            (SecretState::Unknown, Some(&old), Some(&old), None),
            (SecretState::Missing, None, None, Some("a/own does not exist")),
            (SecretState::Missing, Some(&old), Some(&old), Some("stays until 2030")),
            (SecretState::Present(Err("it has no tls.key".into())), Some(&expired), None, Some("no tls.key")),
            (SecretState::Present(Ok(expired.clone())), Some(&expired), None, Some("expired at 2020")),
            (SecretState::Forbidden("allow it".into()), Some(&old), None, Some("may not read")),
        ] {
            let entry = assigned("Ingress a/web", &original, copy).remove(0);
            assert_eq!(entry.digest.as_ref(), served.map(|served| &served.digest), "{problem:?}");
            assert_eq!(entry.problem.is_some(), problem.is_some());
            assert!(entry.problem.unwrap_or_default().contains(problem.unwrap_or_default()));
        }
    }

    #[test]
    fn a_certificate_that_is_not_renewed_is_reported_two_weeks_before_it_expires() {
        let certificate = certificate(&["*.example.com"], 2030);
        let (original, groups) = (SecretState::Present(Ok(certificate)), BTreeMap::new());
        for (day, is_reported) in [("2029-12-16", false), ("2029-12-18", true)] {
            let now = format!("{day}T00:00:00Z").parse().unwrap();
            let secret = SecretRef { namespace: "a".into(), name: "own".into() };
            let (served, problem) =
                CertificatePlanner { namespace: "op", groups: &groups, now }.choose(&secret, &original, None);
            assert!(served.is_some());
            assert_eq!(problem.is_some_and(|problem| problem.contains("expires at 2030")), is_reported, "{day}");
        }
    }

    #[test]
    fn a_tenant_gets_the_groups_certificate_only_for_its_own_name() {
        let wildcard = SecretState::Present(Ok(certificate(&["*.example.com"], 2030)));
        let covered = |source| assigned(source, &wildcard, None).into_iter().map(|entry| entry.covers.len());
        assert!(covered("Ingress a/web").eq([2, 1]));
        assert!(covered("Ingress op/web").eq([2, 2]));
    }
}
