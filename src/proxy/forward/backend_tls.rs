//! A connection to a backend, with TLS if the backend needs it.

mod unverified;
mod verified;

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::model::{AppProtocol, Backend, BackendTls, Endpoints};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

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

    /// An ExternalName is verified by that name. For a pod, only a policy says which name or CA it should have.
    pub fn for_backend(backend: &Backend) -> Result<Option<Self>, SetupError> {
        let verified = |policy: &BackendTls| {
            Ok(Some(Self { config: verified::config(policy)?, name: policy.hostname.clone().try_into()? }))
        };
        let Backend { endpoints, app_protocol, tls, insecure, port: _, balancing: _ } = backend;
        let name = match (tls, endpoints) {
            (Some(policy), _) => return verified(policy),
            _ if *app_protocol != AppProtocol::Https => return Ok(None),
            (_, Endpoints::Dns { name, .. }) if !insecure => {
                return verified(&BackendTls { hostname: name.trim_end_matches('.').to_owned(), ..<_>::default() });
            }
            (_, Endpoints::Dns { name, .. }) => name.clone().try_into().ok(),
            _ => None,
        };
        // For an address, no name is sent.
        Ok(Some(Self { config: unverified::config()?, name: name.unwrap_or(Ipv4Addr::UNSPECIFIED.into()) }))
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
