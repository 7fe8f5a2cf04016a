//! Checks the TLS Secrets that routes use, if they are in the files.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

use super::{CheckReport, secrets};
use crate::crd::TailnetHostSpec;
use crate::crd::certificate::{Certificate, KEYS};
use crate::inspect::Finding;
use crate::inspect::manifests::Manifest;
use crate::model::{Reason, Route, first_label};
use crate::plan::routes::certificates::{CertificatePlanner, Copies, SecretState};
use crate::plan::status::certificate::{mismatch, uncovered_names};

/// `files` has the manifests by title.
pub fn check(
    mut hosts: BTreeMap<String, TailnetHostSpec>,
    facts: &CertificatePlanner<'_>,
    files: &BTreeMap<String, Manifest>,
    report: &mut CheckReport,
) {
    let originals = facts.referenced(&hosts).into_iter().filter_map(|secret| {
        let certificate = Certificate::from_secret(&readable(files.get(&format!("Secret {secret}"))?)?);
        Some((secret, SecretState::Present(certificate.map(Arc::new))))
    });
    facts.assign(&mut hosts, &originals.collect(), &Copies::new());

    // An Ingress has a route for each path, and they share its certificates.
    let mut found = BTreeMap::new();
    for host in hosts.values() {
        let has_group = files.contains_key(&format!("ProxyGroup {}", host.group));
        for route in host.routes.iter().filter(|route| route.tls().is_some_and(|tls| !tls.optional)) {
            for (reason, message) in findings(host, route, has_group) {
                found.insert((route.source.to_string(), message), reason);
            }
        }
    }
    for ((object, message), reason) in found {
        let list = if reason == Reason::NotRead { &mut report.notes } else { &mut report.problems };
        let file = files.get(&object).map(|manifest| manifest.file.clone());
        list.push(Finding { file, ..Finding::new(object, reason, message) });
    }
}

/// None if it is encrypted, or has placeholders for another tool to fill.
fn readable(manifest: &Manifest) -> Option<Secret> {
    let data = secrets::data_of(manifest)?;
    let is_pem = |value: &ByteString| String::from_utf8_lossy(&value.0).contains("-----BEGIN");
    let is_filled = data.values().any(is_pem) && KEYS.iter().filter_map(|key| data.get(*key)).all(is_pem);
    is_filled.then(|| Secret { data: Some(data), ..Secret::default() })
}

/// The reason `NotRead` marks a note.
fn findings(host: &TailnetHostSpec, route: &Route, has_group: bool) -> Vec<(Reason, String)> {
    let unserved = host.certificates.iter().filter(|entry| entry.is_for(route) && entry.digest.is_none());
    let of_secrets = unserved.map(|entry| {
        let note =
            || format!("Secret {} is not in the files, or is not plain PEM, so it was not checked", entry.secret());
        entry.problem.clone().map_or_else(|| (Reason::NotRead, note()), |cause| (Reason::InvalidCertificate, cause))
    });
    let of_secrets: Vec<_> = of_secrets.collect();
    if !of_secrets.is_empty() {
        return of_secrets;
    }
    let may_be_magic_dns = |name: &str| first_label(name) == host.hostname && name.ends_with(".ts.net");
    let of_name = |name: &String| {
        let cause = mismatch(host, route, name);
        if has_group {
            (Reason::CertificateMismatch, cause)
        } else {
            (
                Reason::NotRead,
                format!("{cause}. Clients will fail unless ProxyGroup {} has a certificate for this name", host.group),
            )
        }
    };
    uncovered_names(host, route).into_iter().filter(|name| !may_be_magic_dns(name)).map(of_name).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::crd::certificate::tests::{certificate, pem};
    use crate::inspect::Finding;
    use crate::inspect::manifests::Manifest;
    use crate::inspect::tests::check;
    use crate::model::SecretRef;

    /// The problems and the notes for an Ingress that has two paths.
    fn findings(name: &str, secret: &Value, group: Option<&Value>) -> [Vec<String>; 2] {
        let object = |version, kind, name, mut rest: Value| {
            (rest["apiVersion"], rest["kind"], rest["metadata"]) = (json!(version), json!(kind), json!({"name": name}));
            Manifest { file: String::new(), object: rest }
        };
        let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
        let paths = ["/a", "/b"].map(|path| json!({"path": path, "pathType": "Prefix", "backend": backend}));
        let ingress = json!({"spec": {
            "ingressClassName": "tailport", "tls": [{"hosts": [name], "secretName": "own"}],
            "rules": [{"host": name, "http": {"paths": paths}}],
        }});
        let mut files = vec![
            object("networking.k8s.io/v1", "Ingress", "web", ingress),
            object("v1", "Service", "web", json!({"spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}})),
            object("v1", "Secret", if secret.is_null() { "other" } else { "own" }, secret.clone()),
        ];
        files.extend(group.map(|group| object("tailport.dev/v1alpha1", "ProxyGroup", "default", group.clone())));
        let report = check(files);
        assert!(!report.routes.is_empty() && !json!(report).to_string().contains("BEGIN"));
        [report.problems, report.notes].map(|list| list.into_iter().map(|one: Finding| one.message).collect())
    }

    #[test]
    fn a_secret_in_the_files_is_checked_and_any_other_gets_a_note() {
        let group = json!({"spec": {"type": "ingress", "allowedNamespaces": {}}});
        let plain = |(chain, key): (String, String)| json!({"stringData": {"tls.crt": chain, "tls.key": key}});
        let [good, expired, other] = [2030, 1969, 2030].map(|year| pem(&["web.example.com"], year));
        let original = SecretRef { namespace: String::new(), name: String::new() };
        let encoded = json!({"data": certificate(&["*.example.com"], 2030).to_copy(&original).data});
        for (name, secret, group, problem, note) in [
            ("web.example.com", plain(good.clone()), Some(&group), "", ""),
            ("web.example.com", encoded, None, "", ""),
            ("web.tail1.ts.net", plain(good.clone()), Some(&group), "", ""),
            ("web.example.org", plain(good.clone()), Some(&group), "does not cover web.example.org", ""),
            ("web.example.org", plain(good.clone()), None, "", "unless ProxyGroup default"),
            ("web.example.com", plain(expired), None, "expired at 1969", ""),
            ("web.example.com", plain((good.0.clone(), other.1)), None, "does not match", ""),
            ("web.example.com", json!({"stringData": {"cert": good.0}}), None, "has no tls.crt", ""),
            ("web.example.com", plain((good.0.clone(), "${KEY}".into())), None, "", "was not checked"),
            ("web.example.com", json!({"data": {"tls.key": "ENC[AES256_GCM]"}}), None, "", "was not checked"),
            ("web.example.com", Value::Null, None, "", "default/own is not in the files"),
        ] {
            for (found, expected) in findings(name, &secret, group).iter().zip([problem, note]) {
                assert_eq!(found.len(), usize::from(!expected.is_empty()), "{problem}{note}: {found:?}");
                assert!(found.iter().all(|message| message.contains(expected)), "{expected}: {found:?}");
            }
        }
    }
}
