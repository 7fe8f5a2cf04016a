//! Reads a client's TLS hello, and terminates its TLS.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::server::{Accepted, Acceptor};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;
use tokio_rustls::server::{StartHandshake, TlsStream};

use super::backend_tls::Socket;
use super::certificates::{Certificates, Served};
use super::client_certificates::CertificateRequest;
use super::host_traffic::HostTraffic;
use super::port::{ActiveListener, Port};
use crate::model::covers;

/// For each of the two halves of a handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the first client that asks for the MagicDNS name waits for its certificate to be issued.
const ORDER_TIMEOUT: Duration = Duration::from_mins(1);
/// Enough for most hellos. rustls refuses one of more than 64 KiB.
const READ_SIZE: usize = 2048;

/// A connection whose client has said which name it wants.
pub struct Hello {
    accepted: Accepted,
    /// In lower case. None if the client sent no name.
    pub name: Option<String>,
    /// All that the client has sent, for a backend that terminates TLS itself.
    pub bytes: Vec<u8>,
    pub stream: Box<dyn Socket>,
}

impl Hello {
    pub async fn read(mut stream: Box<dyn Socket>) -> io::Result<Self> {
        let (mut acceptor, mut bytes) = (Acceptor::default(), Vec::new());
        let read = async {
            loop {
                let (start, mut chunk) = (bytes.len(), (&mut stream).take(READ_SIZE as u64));
                bytes.reserve(READ_SIZE);
                if chunk.read_buf(&mut bytes).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                let mut new = bytes.get(start..).unwrap_or_default();
                while !new.is_empty() && acceptor.read_tls(&mut new)? > 0 {}
                if let Some(accepted) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
                    return io::Result::Ok(accepted);
                }
            }
        };
        let accepted = timeout(HANDSHAKE_TIMEOUT, read).await??;
        let name = accepted.client_hello().server_name().map(|name| name.trim_end_matches('.').to_owned());
        Ok(Self { accepted, name, bytes, stream })
    }

    /// Finishes the handshake.
    pub async fn accept(
        self,
        served: &Served,
        for_http: bool,
        request: Option<&CertificateRequest>,
    ) -> io::Result<TlsStream<Box<dyn Socket>>> {
        let mut config = served.config(for_http);
        if let Some(request) = request {
            config = request.added_to(&config)?;
        }
        let start = StartHandshake::from_parts(self.accepted, self.stream);
        timeout(HANDSHAKE_TIMEOUT, start.into_stream(config)).await?
    }
}

/// The first certificate for a name among the listener's, the group's and the tailnet's.
pub async fn certificate(
    host: &HostTraffic,
    port: &Port,
    ActiveListener { secrets, .. }: &ActiveListener,
    name: Option<&str>,
) -> io::Result<Arc<Served>> {
    let (dns_name, route) = (host.dns_name.borrow().clone(), port.first_route());
    let is_covered = |all: &Certificates| all.choices(secrets, route).covering(&dns_name).is_some();
    if name == Some(&dns_name) && !is_covered(&host.certificates.borrow()) {
        host.needs_tailnet_certificate.send_if_modified(|is_needed| !std::mem::replace(is_needed, true));
        let mut changes = host.certificates.subscribe();
        let _ = timeout(ORDER_TIMEOUT, changes.wait_for(|all| all.of_tailnet.is_some() || all.tailnet_failed)).await;
    }
    let (name, all) = (name.unwrap_or(&dns_name), host.certificates.borrow());
    let choices = all.choices(secrets, route);
    let served = choices.covering(name).or_else(|| choices.fallback(name)).cloned();
    served.ok_or_else(|| io::Error::other(format!("the host has no certificate for {name}")))
}

/// Browsers show a dialog when they are asked, so only the clients of a name that needs a certificate are.
pub fn certificate_request(host: &HostTraffic, port: &Port, name: &str) -> Option<CertificateRequest> {
    if let Some(authorities) = port.client_authorities.clone() {
        let is_optional = port.first_route().is_some_and(|route| route.spec.any_client);
        return Some(if is_optional {
            CertificateRequest::Ask(vec![authorities])
        } else {
            CertificateRequest::Demand(authorities)
        });
    }
    let is_own = *host.dns_name.borrow() == name || host.certificates.borrow().names.is_implied(name);
    let is_for_name = |wanted: &String| covers(wanted, name) || *wanted == port.hostname && is_own;
    let checks = port.certificate_checks.iter().filter(|(wanted, _)| wanted.as_ref().is_none_or(is_for_name));
    let (named, secrets): (BTreeSet<_>, _) = (checks.map(|(_, secret)| secret).collect(), host.secrets.borrow());
    let authorities = named.iter().filter_map(|secret| secrets.get(secret)?.clients.clone());
    (!named.is_empty()).then(|| CertificateRequest::Ask(authorities.collect()))
}
