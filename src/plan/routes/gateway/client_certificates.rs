//! A Gateway's `spec.tls`: the CAs for its clients' certificates, and its own certificate for its backends.

use super::not_permitted;
use super::policies::authority;
use crate::crd::gateway_api::Reference;
use crate::crd::gateway_api::tls::MAX_CONFIG_MAPS;
use crate::model::{Fault, Reason, SecretRef, Source, quote};
use crate::plan::routes::Planner;
use crate::source::gateway::{GatewayRequest, unknown};

/// For the CAs of one port.
const MAX_BYTES: usize = 64_000;

/// What a port asks of its clients' certificates.
#[derive(Clone, Default)]
pub struct ClientCheck {
    /// In PEM. None if no client is asked for a certificate.
    pub authorities: Option<String>,
    /// Set if a client without a valid one is served too.
    pub any_client: bool,
    /// Set if the port cannot check its clients, and so may not terminate TLS.
    pub refusal: Option<Fault>,
    /// The first CA that cannot be used.
    pub unresolved: Option<Fault>,
}

impl Planner<'_> {
    pub(super) fn client_check(
        &self,
        GatewayRequest { source, object, .. }: &GatewayRequest,
        port: u16,
    ) -> ClientCheck {
        let tls = &object.spec.tls;
        // A field that is misspelt or new here could be all that stands between a client and the backends.
        if let Some(field) = tls.unknown_for(port).flat_map(unknown::written).next() {
            return ClientCheck {
                refusal: Some(Fault::new(Reason::UnsupportedValue, unknown::advice(field))),
                ..ClientCheck::default()
            };
        }
        let Some(validation) = tls.validation_for(port) else { return ClientCheck::default() };
        if tls.config_maps(&source.namespace).is_none() {
            let advice = format!("tls.frontend names more than {MAX_CONFIG_MAPS} ConfigMaps; put several CAs in one");
            return ClientCheck { refusal: Some(Fault::new(Reason::LimitReached, advice)), ..ClientCheck::default() };
        }
        let read: Vec<_> =
            validation.ca_certificate_refs.iter().map(|one| self.client_authority(source, one)).collect();
        let pem = read.iter().flatten().copied().collect::<Vec<_>>().join("\n");
        let refusal = if pem.is_empty() {
            Some(Fault::new(
                Reason::NoValidCACertificate,
                "tls.frontend has no valid CA for this port; correct its caCertificateRefs",
            ))
        } else {
            let advice = format!("the CAs in tls.frontend have more than {MAX_BYTES} bytes for this port; name fewer");
            (pem.len() > MAX_BYTES).then(|| Fault::new(Reason::LimitReached, advice))
        };
        let (authorities, any_client) = (refusal.is_none().then_some(pem), validation.is_insecure());
        ClientCheck { authorities, any_client, refusal, unresolved: read.into_iter().find_map(Result::err) }
    }

    fn client_authority(&self, gateway: &Source, reference: &Reference) -> Result<&str, Fault> {
        let (namespace, name) = (reference.namespace_or(&gateway.namespace), &reference.name);
        if !reference.is_core("ConfigMap") {
            return Err(Fault::new(
                Reason::InvalidCACertificateKind,
                format!("{} is not a ConfigMap; name one", quote(name)),
            ));
        }
        if !self.may_refer(gateway, "ConfigMap", namespace, name) {
            return Err(not_permitted(gateway, "ConfigMap", namespace, name));
        }
        authority(namespace, reference, &self.snapshot.gateway_api)
    }

    pub(super) fn client_certificate(&self, request: &GatewayRequest) -> Option<Result<SecretRef, Fault>> {
        let secret = self.secret(&request.source, request.object.spec.tls.backend.client_certificate_ref.as_ref()?);
        Some(secret.map_err(|fault| match fault.reason {
            Reason::InvalidCertificateRef => Fault { reason: Reason::InvalidClientCertificateRef, ..fault },
            _ => fault,
        }))
    }
}
