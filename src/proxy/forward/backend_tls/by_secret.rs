//! TLS to a backend whose CA is in an Ingress's Secret.

use std::fmt;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};
use tokio::sync::watch;

use crate::crd::certificate;
use crate::model::checks::AccessSecret;
use crate::proxy::forward::access_secrets::AccessSecrets;

/// Looks the Secret up at each handshake, so that a new CA needs no new route.
pub struct BySecret {
    pub all: watch::Receiver<AccessSecrets>,
    pub secret: AccessSecret,
    pub depth: usize,
}

impl BySecret {
    fn current(&self) -> Result<Arc<WebPkiServerVerifier>, Error> {
        let verifier = self.all.borrow().get(&self.secret).and_then(|secret| secret.servers.clone());
        verifier.ok_or_else(|| Error::General(format!("the CA of {} is not loaded", self.secret)))
    }
}

impl ServerCertVerifier for BySecret {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if certificate::depth(intermediates) > self.depth {
            return Err(Error::General("its chain is longer than proxy-ssl-verify-depth".to_owned()));
        }
        self.current()?.verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.current()?.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.current()?.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}

impl fmt::Debug for BySecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.secret.fmt(f)
    }
}
