//! A connection to a backend, with TLS if the backend needs it.

mod by_secret;
mod unverified;
mod verified;

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::ServerCertVerifier;
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::ServerName;
use rustls::{ALL_VERSIONS, ClientConfig, version};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use self::by_secret::BySecret;
use self::unverified::AcceptAll;
use super::access_secrets::AccessSecrets;
use crate::model::sending::ProxyTls;
use crate::model::{AppProtocol, Backend, BackendTls, Endpoints};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ONLY_TLS13: &[&rustls::SupportedProtocolVersion] = &[&version::TLS13];

type SetupError = Box<dyn Error + Send + Sync>;

/// A connection, with or without TLS.
pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

#[derive(Clone)]
pub struct TlsClient {
    pub config: Arc<ClientConfig>,
    pub name: ServerName<'static>,
}

impl TlsClient {
    #[must_use]
    pub fn presenting(mut self, certificate: Option<Arc<dyn ResolvesClientCert>>) -> Self {
        if let Some(certificate) = certificate {
            Arc::make_mut(&mut self.config).client_auth_cert_resolver = certificate;
        }
        self
    }

    /// An ExternalName is verified by that name. For a pod, only a policy or an Ingress says which name or CA it should have.
    pub fn for_backend(backend: &Backend, secrets: &watch::Sender<AccessSecrets>) -> Result<Option<Self>, SetupError> {
        let Backend {
            endpoints,
            app_protocol,
            tls,
            insecure,
            proxy_tls,
            port: _,
            balancing: _,
            connect_seconds: _,
            closed_ports: _,
            identity_headers: _,
            sticky: _,
        } = backend;
        let external =
            if let Endpoints::Dns { name, .. } = endpoints { Some(name.trim_end_matches('.')) } else { None };
        let of_ingress = proxy_tls.as_ref().and_then(|tls| tls.name.as_deref());
        let name = tls.as_ref().map(|policy| &*policy.hostname).or(of_ingress).or(external);
        let verifier: Arc<dyn ServerCertVerifier> = match (tls, proxy_tls) {
            (Some(policy), _) => verified::verifier(policy)?,
            _ if *app_protocol != AppProtocol::Https => return Ok(None),
            (_, Some(ProxyTls { authorities: Some(secret), depth, .. })) => {
                Arc::new(BySecret { all: secrets.subscribe(), secret: secret.clone(), depth: *depth })
            }
            _ if external.is_some() && !insecure => verified::verifier(&BackendTls::default())?,
            _ => Arc::new(AcceptAll),
        };
        let only_tls13 = proxy_tls.as_ref().is_some_and(|tls| tls.only_tls13);
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder = builder.with_protocol_versions(if only_tls13 { ONLY_TLS13 } else { ALL_VERSIONS })?;
        let mut config = builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
        config.resumption = Resumption::disabled();
        config.enable_sni = external.is_some() || proxy_tls.as_ref().is_none_or(|tls| tls.sends_name);
        // For an address, no name is sent.
        let name = name.map_or(Ok(Ipv4Addr::UNSPECIFIED.into()), |name| name.to_owned().try_into())?;
        Ok(Some(Self { config: Arc::new(config), name }))
    }
}

pub async fn open(
    socket: impl Socket + 'static,
    tls: Option<&TlsClient>,
    is_http2: bool,
) -> io::Result<Box<dyn Socket>> {
    let Some(TlsClient { mut config, name }) = tls.cloned() else { return Ok(Box::new(socket)) };
    if is_http2 {
        Arc::make_mut(&mut config).alpn_protocols = vec![b"h2".to_vec()];
    }
    Ok(Box::new(timeout(HANDSHAKE_TIMEOUT, TlsConnector::from(config).connect(name, socket)).await??))
}
