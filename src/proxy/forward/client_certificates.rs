//! Client certificates: those that a port demands of its clients, and the one that it shows its backends.

mod any_client;

use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::CertifiedKey;
use rustls::{ServerConfig, SignatureScheme};
use tokio::sync::watch;

use self::any_client::AnyClient;
use super::certificates::Certificates;
use crate::crd::certificate;
use crate::model::SecretRef;

/// Without a valid CA it admits nobody.
pub struct ClientAuthorities(Option<Arc<dyn ClientCertVerifier>>);

/// What a handshake asks of the client.
pub enum CertificateRequest {
    Demand(Arc<ClientAuthorities>),
    /// The handshake succeeds with any certificate, or with none. The CAs help the client to choose.
    Ask(Vec<Arc<ClientAuthorities>>),
}

impl CertificateRequest {
    /// No session is resumed, since that would skip the check.
    pub fn added_to(&self, plain: &ServerConfig) -> io::Result<Arc<ServerConfig>> {
        let verifier = match self {
            Self::Demand(own) => {
                own.0.clone().ok_or_else(|| io::Error::other("the port has no valid CA for its clients"))?
            }
            Self::Ask(all) => {
                let hints = all.iter().flat_map(|one| &one.0).flat_map(|verifier| verifier.root_hint_subjects());
                Arc::new(AnyClient::new(hints.cloned().collect(), plain.crypto_provider()))
            }
        };
        let builder = ServerConfig::builder_with_provider(Arc::clone(plain.crypto_provider()));
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let mut config =
            builder.with_client_cert_verifier(verifier).with_cert_resolver(Arc::clone(&plain.cert_resolver));
        config.alpn_protocols.clone_from(&plain.alpn_protocols);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Arc::new(config))
    }
}

impl ClientAuthorities {
    pub fn new(pem: &str) -> Self {
        Self(certificate::client_verifier(pem))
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
    /// None if the client was not asked.
    chain: Option<Arc<[CertificateDer<'static>]>>,
    verified_by: Option<Arc<ClientAuthorities>>,
}

impl PresentedCertificate {
    pub fn set(&self, chain: Option<&[CertificateDer<'static>]>, request: Option<CertificateRequest>) {
        let chain = request.as_ref().map(|_| chain.unwrap_or_default().into());
        let verified_by = if let Some(CertificateRequest::Demand(own)) = request { Some(own) } else { None };
        *self.0.lock() = Some(Presented { chain, verified_by });
    }

    /// None if the client was not asked.
    pub fn chain(&self) -> Option<Arc<[CertificateDer<'static>]>> {
        self.0.lock().as_ref()?.chain.clone()
    }

    /// The port may have changed since the handshake.
    pub fn satisfies(&self, authorities: Option<&Arc<ClientAuthorities>>) -> bool {
        let Some(authorities) = authorities else { return true };
        self.0.lock().as_mut().is_none_or(|Presented { chain, verified_by }| {
            let is_valid = verified_by.as_ref().is_some_and(|last| Arc::ptr_eq(last, authorities))
                || authorities.admit(chain.as_deref().unwrap_or_default());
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
