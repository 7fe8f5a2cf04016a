//! Client certificates: those that a port demands of its clients, and the one that it shows its backends.

use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;
use rustls::client::ResolvesClientCert;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{ServerConfig, SignatureScheme};
use tokio::sync::watch;

use super::certificates::Certificates;
use crate::crd::certificate;
use crate::model::SecretRef;

/// Without a valid CA it admits nobody.
pub struct ClientAuthorities(Option<Arc<dyn ClientCertVerifier>>);

impl ClientAuthorities {
    pub fn new(pem: &str) -> Self {
        let builder = |roots| WebPkiClientVerifier::builder_with_provider(roots, aws_lc_rs::default_provider().into());
        Self(certificate::authorities(pem).and_then(|roots| builder(roots.into()).build().ok()))
    }

    /// No session is resumed, since that would skip the check.
    pub fn demanded_by(&self, plain: &ServerConfig) -> io::Result<Arc<ServerConfig>> {
        let verifier = self.0.clone().ok_or_else(|| io::Error::other("the port has no valid CA for its clients"))?;
        let builder = ServerConfig::builder_with_provider(Arc::clone(plain.crypto_provider()));
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let mut config =
            builder.with_client_cert_verifier(verifier).with_cert_resolver(Arc::clone(&plain.cert_resolver));
        config.alpn_protocols.clone_from(&plain.alpn_protocols);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Arc::new(config))
    }

    fn admit(&self, chain: &[CertificateDer]) -> bool {
        let verify = |(verifier, (leaf, rest)): (&Arc<dyn ClientCertVerifier>, _)| {
            verifier.verify_client_cert(leaf, rest, UnixTime::now())
        };
        self.0.as_ref().zip(chain.split_first()).is_some_and(|both| verify(both).is_ok())
    }
}

/// What a client showed in its handshake. It is empty if the proxy has not terminated the client's TLS.
#[derive(Default)]
pub struct PresentedCertificate(Mutex<Option<Presented>>);

struct Presented {
    chain: Vec<CertificateDer<'static>>,
    verified_by: Option<Arc<ClientAuthorities>>,
}

impl PresentedCertificate {
    pub fn set(&self, chain: Option<&[CertificateDer<'static>]>, verified_by: Option<Arc<ClientAuthorities>>) {
        *self.0.lock() = Some(Presented { chain: chain.unwrap_or_default().to_vec(), verified_by });
    }

    /// The port may have changed since the handshake.
    pub fn satisfies(&self, authorities: Option<&Arc<ClientAuthorities>>) -> bool {
        let Some(authorities) = authorities else { return true };
        self.0.lock().as_mut().is_none_or(|Presented { chain, verified_by }| {
            let is_valid =
                verified_by.as_ref().is_some_and(|last| Arc::ptr_eq(last, authorities)) || authorities.admit(chain);
            *verified_by = is_valid.then(|| Arc::clone(authorities));
            is_valid
        })
    }
}

/// Looks the Secret up at each handshake, so that a renewal needs no new route.
pub fn of_host(all: &watch::Sender<Certificates>, secret: &SecretRef) -> Arc<dyn ResolvesClientCert> {
    Arc::new(OwnCertificate { all: all.subscribe(), secret: secret.clone() })
}

struct OwnCertificate {
    all: watch::Receiver<Certificates>,
    secret: SecretRef,
}

impl ResolvesClientCert for OwnCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.all.borrow().own.get(&self.secret)?.certificate.signer))
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl fmt::Debug for OwnCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret {}", self.secret)
    }
}
