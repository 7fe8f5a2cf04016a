//! A connection to a backend, with TLS if the backend needs it.

mod unverified;
mod verified;

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::tcp;
use crate::model::{AppProtocol, Backend, Endpoints};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_mins(2);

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
    /// Without `tls`, a backend's certificate is not verified, because nothing says which name or CA it should have.
    pub fn for_backend(Backend { endpoints, app_protocol, tls, .. }: &Backend) -> Result<Option<Self>, SetupError> {
        if let Some(policy) = tls {
            return Ok(Some(Self { config: verified::config(policy)?, name: policy.hostname.clone().try_into()? }));
        }
        if *app_protocol != AppProtocol::Https {
            return Ok(None);
        }
        let external = if let Endpoints::Dns { name, .. } = endpoints { name.clone().try_into().ok() } else { None };
        // For an address, no name is sent.
        Ok(Some(Self { config: unverified::config()?, name: external.unwrap_or(Ipv4Addr::UNSPECIFIED.into()) }))
    }
}

pub async fn open(socket: TcpStream, tls: Option<&TlsClient>, is_http2: bool) -> io::Result<Box<dyn Socket>> {
    tcp::detect_dead_peer(&socket, KEEPALIVE)?;
    let Some(TlsClient { mut config, name }) = tls.cloned() else { return Ok(Box::new(socket)) };
    if is_http2 {
        Arc::make_mut(&mut config).alpn_protocols = vec![b"h2".to_vec()];
    }
    Ok(Box::new(timeout(HANDSHAKE_TIMEOUT, TlsConnector::from(config).connect(name, socket)).await??))
}
