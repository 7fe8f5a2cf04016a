//! TLS to a backend that has a BackendTLSPolicy.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};
use x509_parser::extensions::GeneralName;

use super::SetupError;
use crate::crd::certificate;
use crate::model::{BackendTls, covers};

pub fn verifier(policy: &BackendTls) -> Result<Arc<dyn ServerCertVerifier>, SetupError> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let chain: Arc<dyn ServerCertVerifier> = match &policy.authorities {
        Some(pem) => {
            let roots = certificate::authorities(pem).ok_or("the policy has no valid CA")?;
            WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&provider)).build()?
        }
        None => Arc::new(rustls_platform_verifier::Verifier::new(Arc::clone(&provider))?),
    };
    let (dns_names, uris) = (policy.dns_names.clone(), policy.uris.clone());
    let has_names = !(dns_names.is_empty() && uris.is_empty());
    Ok(if has_names { Arc::new(AlternativeNames { chain, dns_names, uris }) } else { chain })
}

/// Demands one of these names in place of the name that was asked for.
#[derive(Debug)]
struct AlternativeNames {
    chain: Arc<dyn ServerCertVerifier>,
    dns_names: Vec<String>,
    uris: Vec<String>,
}

impl AlternativeNames {
    fn is_in(&self, leaf: &CertificateDer) -> Option<bool> {
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf).ok()?;
        Some(leaf.subject_alternative_name().ok()??.value.general_names.iter().any(|name| match name {
            GeneralName::DNSName(name) => self.dns_names.iter().any(|wanted| covers(&name.to_lowercase(), wanted)),
            GeneralName::URI(uri) => self.uris.iter().any(|wanted| wanted == uri),
            _ => false,
        }))
    }
}

impl ServerCertVerifier for AlternativeNames {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chain.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            // rustls compares the name last, so this error means that the chain is valid.
            Ok(_) | Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. })) => {}
            Err(error) => return Err(error),
        }
        let verified = (self.is_in(leaf) == Some(true)).then(ServerCertVerified::assertion);
        verified.ok_or(CertificateError::NotValidForName.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chain.supported_verify_schemes()
    }
}
