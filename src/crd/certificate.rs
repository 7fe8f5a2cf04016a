//! TLS certificates, and the Secrets in which the operator gives them and an ACME account to the proxies.

use std::borrow::Cow;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;
use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::CertifiedKey;
use sha2::{Digest, Sha256};
use x509_parser::extensions::GeneralName;

use crate::model::{SecretRef, covers, first_label};

/// The type of the operator's copies of TLS Secrets.
pub const COPY_TYPE: &str = "tailport.dev/certificate";
/// The type of the Secret in which a group's replicas share the tailnet's certificate for a Tailscale Service.
pub const SERVICE_TYPE: &str = "tailport.dev/service-certificate";
/// In that Secret: the time before which no replica may order a certificate.
pub const NEXT_ORDER_KEY: &str = "next-order";
pub const ACCOUNT_TYPE: &str = "tailport.dev/acme-account";
pub const ACCOUNT_KEY: &str = "account.key";
/// The longest name of a TLS Secret whose copy still has a valid name.
pub const MAX_NAME_LENGTH: usize = 170;
pub const NO_CHAIN: &str = "it has no tls.crt";
pub const KEYS: [&str; 2] = ["tls.crt", "tls.key"];

/// A certificate chain with its matching key.
pub struct Certificate {
    pub signer: Arc<CertifiedKey>,
    /// In lower case.
    pub dns_names: Vec<String>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// Identifies the chain. It says nothing about the key.
    pub digest: String,
    /// The chain and the key in PEM.
    pem: [ByteString; 2],
}

impl Certificate {
    /// Errors do not include the parsers' own messages, which can quote a key.
    pub fn from_pem(chain_pem: &[u8], key_pem: &[u8]) -> Result<Self, String> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain_pem).collect::<Result<_, _>>().unwrap_or_default();
        let (_, leaf) = chain
            .first()
            .and_then(|leaf| x509_parser::parse_x509_certificate(leaf).ok())
            .ok_or("its tls.crt is not a PEM certificate")?;
        let alternative_names = leaf.subject_alternative_name().ok().flatten();
        let dns_names = alternative_names.iter().flat_map(|names| &names.value.general_names);
        let dns_names = dns_names
            .filter_map(|name| if let GeneralName::DNSName(name) = name { Some(name.to_lowercase()) } else { None })
            .collect();
        let [not_before, not_after] = [leaf.validity().not_before, leaf.validity().not_after]
            .map(|time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX));
        let digest = hex::encode(&Sha256::digest(chain_pem)[..16]);

        let key = PrivateKeyDer::from_pem_slice(key_pem).map_err(|_| "its tls.key is not an unencrypted PEM key")?;
        let signer = CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => "its tls.key does not match the first certificate in its tls.crt",
            _ => "it is not an X.509 v3 certificate with an ECDSA key, an Ed25519 key, or an RSA key of 2048 bits or more",
        })?;
        let pem = [chain_pem, key_pem].map(|pem| ByteString(pem.to_vec()));
        Ok(Self { signer: Arc::new(signer), dns_names, not_before, not_after, digest, pem })
    }

    pub fn from_secret(secret: &Secret) -> Result<Self, String> {
        let [chain, key] = KEYS.map(|key| secret.data.as_ref()?.get(key));
        Self::from_pem(&chain.ok_or(NO_CHAIN)?.0, &key.ok_or("it has no tls.key")?.0)
    }

    /// The copy has nothing else of the original Secret.
    pub fn to_copy(&self, original: &SecretRef) -> Secret {
        Secret {
            metadata: ObjectMeta { name: Some(copy_name(original)), ..ObjectMeta::default() },
            type_: Some(COPY_TYPE.to_owned()),
            data: Some(KEYS.map(str::to_owned).into_iter().zip(self.pem.clone()).collect()),
            ..Secret::default()
        }
    }

    pub fn chain_pem(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.pem[0].0)
    }

    /// The time at which only one part in `parts` of its lifetime is left.
    pub fn last_part(&self, parts: i32) -> Timestamp {
        self.not_after.checked_sub(self.not_after.duration_since(self.not_before) / parts).unwrap_or(self.not_before)
    }

    pub fn covers(&self, name: &str) -> bool {
        self.dns_names.iter().any(|pattern| covers(pattern, name))
    }

    /// Whether it covers any name that starts with this label.
    pub fn covers_label(&self, label: &str) -> bool {
        self.dns_names.iter().any(|pattern| ["*", label].contains(&first_label(pattern)))
    }
}

/// The CAs in a PEM file. None unless it has at least one, and all are valid.
pub fn authorities(pem: &str) -> Option<RootCertStore> {
    let mut store = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        store.add(certificate.ok()?).ok()?;
    }
    (!store.is_empty()).then_some(store)
}

/// Verifies clients against the CAs and the revocation lists in a PEM file.
pub fn client_verifier(pem: &str) -> Option<Arc<dyn ClientCertVerifier>> {
    let builder =
        WebPkiClientVerifier::builder_with_provider(authorities(pem)?.into(), aws_lc_rs::default_provider().into());
    builder.with_crls(CertificateRevocationListDer::pem_slice_iter(pem.as_bytes()).flatten()).build().ok()
}

/// How many of the certificates after a chain's first are not roots.
pub fn depth(rest: &[CertificateDer]) -> usize {
    let is_root = |one: &CertificateDer| {
        x509_parser::parse_x509_certificate(one).is_ok_and(|(_, it)| it.subject() == it.issuer())
    };
    rest.iter().filter(|one| !is_root(one)).count()
}

/// A namespace has no dot in its name, so two Secrets never get the same copy.
pub fn copy_name(SecretRef { namespace, name }: &SecretRef) -> String {
    format!("tailport-tls-{namespace}.{name}")
}

/// The inverse of `copy_name`.
pub fn original_of(copy: &str) -> Option<SecretRef> {
    let (namespace, name) = copy.strip_prefix("tailport-tls-")?.split_once('.')?;
    Some(SecretRef { namespace: namespace.to_owned(), name: name.to_owned() })
}

#[cfg(test)]
pub mod tests {
    use rcgen::{CertificateParams, KeyPair, date_time_ymd};

    use super::*;

    pub fn pem(names: &[&str], until_year: i32) -> (String, String) {
        let mut params = CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        params.not_after = date_time_ymd(until_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
    }

    pub fn certificate(names: &[&str], until_year: i32) -> Arc<Certificate> {
        let (chain, key) = pem(names, until_year);
        Arc::new(Certificate::from_pem(chain.as_bytes(), key.as_bytes()).unwrap())
    }

    #[test]
    fn a_bad_pair_is_refused_without_quoting_it() {
        let ((chain, key), (_, other_key)) = (pem(&["*.Example.com"], 2030), pem(&[], 2030));
        let read = |chain: &str, key: &str| Certificate::from_pem(chain.as_bytes(), key.as_bytes());
        let good = read(&chain.replace('\n', "\r\n"), &(chain.clone() + &key)).ok().unwrap();
        assert!(good.covers("a.example.com") && !good.covers("example.com") && !good.covers("a.b.example.com"));
        assert_eq!(good.not_after.to_string(), "2030-01-01T00:00:00Z");
        for (chain, key, cause) in [
            (&*chain, &*other_key, "does not match"),
            (&key, &chain, "tls.crt is not"),
            ("", &key, "tls.crt is not"),
            (&chain, &key[..100], "tls.key is not"),
        ] {
            let error = read(chain, key).err().unwrap();
            assert!(error.contains(cause) && !error.contains("BEGIN"), "{error}");
        }
    }
}
