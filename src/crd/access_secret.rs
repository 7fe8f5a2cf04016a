//! Password hashes and CAs from users' Secrets, and the copies in which the operator gives them to the proxies.

use std::sync::LazyLock;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use regex::Regex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::certificate;
use crate::model::checks::{AccessSecret, SecretKind};
use crate::model::{SecretRef, quote};

pub const COPY_TYPE: &str = "tailport.dev/access";
const MAX_BYTES: usize = 256 << 10;
const KINDS: [SecretKind; 3] = [SecretKind::PasswordFile, SecretKind::PasswordMap, SecretKind::Authorities];

/// Any client can make a proxy compute a hash, so its cost has a limit: 14 for bcrypt, and 999,999 rounds for SHA-2.
#[expect(clippy::expect_used)] // the expression is a constant
static HASH: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r"\$2[aby]\$(0[4-9]|1[0-4])\$[./A-Za-z0-9]{53}",
        r"\$apr1\$[!-#%-~]{0,8}\$[./A-Za-z0-9]{22}",
        r"\$[56]\$(rounds=[0-9]{4,6}\$)?[./A-Za-z0-9]{1,16}\$([./A-Za-z0-9]{43}|[./A-Za-z0-9]{86})",
        r"\{SHA\}[+/A-Za-z0-9]{27}=",
    ];
    Regex::new(&format!("^(?:{})$", forms.join("|"))).expect("a valid expression")
});

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostSecret {
    pub namespace: String,
    pub secret_name: String,
    pub kind: SecretKind,
    /// Identifies the copy to use. If it is absent, the routes that need the Secret admit nobody.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl HostSecret {
    pub fn reference(&self) -> AccessSecret {
        let secret = SecretRef { namespace: self.namespace.clone(), name: self.secret_name.clone() };
        AccessSecret { secret, kind: self.kind }
    }
}

#[derive(Clone, PartialEq)]
pub struct Contents {
    /// It is no digest, since that would let a reader of the TailnetHost test passwords.
    pub version: String,
    /// Lines of `<user>:<hash>`, or CAs and revocation lists in PEM.
    pub text: String,
    /// What was left out.
    pub warning: Option<String>,
}

impl Contents {
    /// No message quotes a value.
    pub fn read(kind: SecretKind, secret: &Secret) -> Result<Self, String> {
        let all = || secret.data.iter().flatten().map(|(key, value)| (key, String::from_utf8_lossy(&value.0)));
        let value = |wanted: &str| all().find(|(key, _)| *key == wanted).map(|(_, text)| text);
        let (text, warning) = match kind {
            SecretKind::PasswordFile => {
                let file = value("auth").ok_or("it has no key auth; put the htpasswd file there")?;
                let lines = file.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
                let lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
                passwords(lines.map(|(line, number)| (format!("line {number}"), line.to_owned())))?
            }
            SecretKind::PasswordMap => passwords(
                all().map(|(user, hash)| (format!("key {}", quote(user)), format!("{user}:{}", hash.trim()))),
            )?,
            SecretKind::Authorities => {
                let pem = value("ca.crt").ok_or("it has no key ca.crt; put the CA there")?;
                (authorities(&pem, value("ca.crl").as_deref())?, None)
            }
        };
        if text.len() > MAX_BYTES {
            return Err(format!("it has more than {MAX_BYTES} bytes; remove some entries"));
        }
        let [uid, version] = [secret.uid(), secret.resource_version()].map(Option::unwrap_or_default);
        Ok(Self { version: format!("{uid}.{version}"), text, warning })
    }

    pub fn from_copy(copy: &Secret) -> Option<Self> {
        let value = |key: &str| String::from_utf8(copy.data.as_ref()?.get(key)?.0.clone()).ok();
        Some(Self { version: value("version")?, text: value("text")?, warning: value("warning") })
    }

    pub fn to_copy(&self, original: &AccessSecret) -> Secret {
        let fields = [("version", Some(&self.version)), ("text", Some(&self.text)), ("warning", self.warning.as_ref())];
        let data =
            fields.into_iter().filter_map(|(key, text)| Some((key.to_owned(), ByteString(text?.clone().into()))));
        Secret {
            metadata: ObjectMeta { name: Some(copy_name(original)), ..ObjectMeta::default() },
            type_: Some(COPY_TYPE.to_owned()),
            data: Some(data.collect()),
            ..Secret::default()
        }
    }
}

/// Each line comes with its place in the Secret. One that cannot be used keeps only its own user out.
fn passwords(lines: impl Iterator<Item = (String, String)>) -> Result<(String, Option<String>), String> {
    let (mut text, mut warning) = (String::new(), None);
    for (place, line) in lines {
        match line.split(':').collect::<Vec<_>>()[..] {
            [user, hash, ..] if HASH.is_match(hash) && !user.is_empty() => text.extend([user, ":", hash, "\n"]),
            _ => drop(warning.get_or_insert_with(|| {
                format!(
                    "its {place} has no bcrypt, APR1, SHA-1 or SHA-2 hash of a usual cost; make one with htpasswd -B"
                )
            })),
        }
    }
    if text.is_empty() { Err(warning.unwrap_or("it has no user; add one".to_owned())) } else { Ok((text, warning)) }
}

/// Only certificates and revocation lists are copied, even if the files have a key too.
fn authorities(pem: &str, revoked: Option<&str>) -> Result<String, String> {
    certificate::authorities(pem).ok_or("its ca.crt is not a PEM certificate; put the CA there")?;
    let lists = CertificateRevocationListDer::pem_slice_iter(revoked.unwrap_or_default().as_bytes()).flatten();
    let lists: Vec<_> = lists.map(|list| pem::Pem::new("X509 CRL", list.to_vec())).collect();
    if revoked.is_some_and(|text| !text.trim().is_empty()) && lists.is_empty() {
        return Err("its ca.crl is not a PEM revocation list; correct it, or remove it".to_owned());
    }
    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten();
    let all: Vec<_> = certificates.map(|one| pem::Pem::new("CERTIFICATE", one.to_vec())).chain(lists).collect();
    let text = pem::encode_many(&all);
    certificate::client_verifier(&text).ok_or("its ca.crl is not a revocation list of version 2; make one")?;
    Ok(text)
}

fn prefix_of(kind: SecretKind) -> &'static str {
    match kind {
        SecretKind::PasswordFile => "tailport-auth-",
        SecretKind::PasswordMap => "tailport-users-",
        SecretKind::Authorities => "tailport-ca-",
    }
}

pub fn copy_name(AccessSecret { secret: SecretRef { namespace, name }, kind }: &AccessSecret) -> String {
    format!("{}{namespace}.{name}", prefix_of(*kind))
}

/// The inverse of `copy_name`.
pub fn original_of(copy: &str) -> Option<AccessSecret> {
    let (kind, rest) = KINDS.into_iter().find_map(|kind| Some((kind, copy.strip_prefix(prefix_of(kind))?)))?;
    let (namespace, name) = rest.split_once('.')?;
    Some(AccessSecret { secret: SecretRef { namespace: namespace.to_owned(), name: name.to_owned() }, kind })
}
