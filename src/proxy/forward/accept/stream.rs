//! Serves a connection to a port: passes it to a backend as it is, terminates its TLS, or reads its requests.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;

use super::Traffic;
use crate::model::Protocol;
use crate::model::port::{FirstMessage, ListenerProtocol};
use crate::proxy::engine::Connection;
use crate::proxy::forward::access::{Admission, ClientConnection, Denial};
use crate::proxy::forward::backend_tls::Socket;
use crate::proxy::forward::certificates::Served;
use crate::proxy::forward::http::{self, Session, TlsSession};
use crate::proxy::forward::limits::Slot;
use crate::proxy::forward::port::ActiveBackend;
use crate::proxy::forward::stats::ConnectionStats;
use crate::proxy::forward::tls::{self, Hello};
use crate::proxy::forward::{tcp, udp};

impl Traffic {
    /// Gives the engine a socket to the backend, and waits for the end of the connection.
    pub(super) async fn pass_on(
        &self,
        client: &ClientConnection,
        admission: &Admission,
        connection: &Connection,
        stats: Arc<ConnectionStats>,
        slot: &mut Slot<'_>,
    ) -> io::Result<()> {
        if client.new.protocol == Protocol::Tcp {
            connection.forward_to(Box::pin(self.dial_tcp(client, admission)).await?, stats).await?;
            connection.closed().await;
            return Ok(());
        }
        // Its state would add to the memory of each TCP connection.
        Box::pin(self.pass_on_udp(client, admission, connection, stats, slot)).await
    }

    async fn pass_on_udp(
        &self,
        client: &ClientConnection,
        admission: &Admission,
        connection: &Connection,
        stats: Arc<ConnectionStats>,
        slot: &mut Slot<'_>,
    ) -> io::Result<()> {
        let backend = backend_of(admission)?;
        let socket = Box::pin(backend.dialer.udp(&client.new)).await?;
        let address = socket.peer_addr()?;
        note_destination(client, admission, address);
        connection.forward_to(socket.into_std()?, stats).await?;
        tokio::select! {
            () = udp::while_in_use(connection, slot, self.limits.udp_idle) => {}
            () = backend.dialer.balancer.left(address) => {}
            () = udp::backend_removed(client.port.clone(), &backend.dialer, address) => {}
        }
        Ok(())
    }

    /// Serves a connection in this process. `stream` leads to the client.
    pub async fn terminate(&self, client: &Arc<ClientConnection>, stream: Box<dyn Socket>) -> io::Result<()> {
        let serve_http = async |stream, tls| {
            http::serve(Session::new(client, tls, &self.budget, &self.group, self.api_server.clone())?, stream).await
        };
        if client.current_port().first_message() == FirstMessage::HttpRequest {
            return serve_http(stream, None).await;
        }
        let (hello, port) = (Hello::read(stream).await?, client.current_port());
        let name = hello.name.clone().unwrap_or_else(|| client.host.dns_name.borrow().clone());
        let listener = port.listener(&name).filter(|listener| !listener.closed).ok_or(Denial::NoRoute)?;
        let server_name = hello.name.clone();
        let certificate = async || tls::certificate(&client.host, &port, listener, server_name.as_deref()).await;
        let accept = async |hello: Hello, served: &Served, for_http| {
            let request = tls::certificate_request(&client.host, &port, &name);
            let stream = hello.accept(served, for_http, request.as_ref()).await?;
            client.certificate.set(stream.get_ref().1.peer_certificates(), request);
            io::Result::Ok(stream)
        };
        if listener.protocol == ListenerProtocol::Https {
            let served = certificate().await?;
            let stream = Box::new(accept(hello, &served, true).await?);
            return serve_http(stream, Some(TlsSession { server_name, served })).await;
        }

        let admission = admit(client, &name).await?;
        let dial = async || TcpStream::from_std(self.dial_tcp(client, &admission).await?);
        if listener.protocol == ListenerProtocol::TlsPassthrough {
            let (Hello { bytes, mut stream, .. }, mut socket) = (hello, dial().await?);
            socket.write_all(&bytes).await?;
            return tcp::copy(&mut stream, socket).await;
        }
        let (mut stream, backend) = (accept(hello, &*certificate().await?, false).await?, backend_of(&admission)?);
        if backend.settings.tls.is_none() {
            return tcp::copy(&mut stream, dial().await?).await;
        }
        copy_bidirectional(
            &mut stream,
            &mut backend.dialer.stream(client.new.client.ip(), self.limits.keepalive).await?,
        )
        .await
        .map(drop)
    }

    /// Dials are boxed, so that an open connection does not keep their memory.
    pub(super) async fn dial_tcp(
        &self,
        client: &ClientConnection,
        admission: &Admission,
    ) -> io::Result<std::net::TcpStream> {
        let proxy_protocol = admission.matched().and_then(|(matched, _)| matched.active.route.spec.proxy_protocol);
        let socket = backend_of(admission)?.dialer.tcp(&client.new).await?;
        if client.trail.is_some() {
            note_destination(client, admission, socket.peer_addr()?);
        }
        tcp::prepare_backend(socket, &client.new, proxy_protocol, self.limits.keepalive).await
    }
}

/// Admits a whole connection. `name` is the one that a TLS client asks for.
pub async fn admit(client: &ClientConnection, name: &str) -> io::Result<Arc<Admission>> {
    let port = client.current_port();
    let identity = client.identify_for(&port).await;
    let admission = client.admit(&port, name, None, identity.as_ref().map(|identity| &identity.caller), |_| {});
    if matches!(admission, Err(Denial::NotAllowed)) {
        port.metrics.series().refused.inc();
    }
    Ok(admission?)
}

fn note_destination(client: &ClientConnection, admission: &Admission, address: SocketAddr) {
    if let Some((trail, (matched, _))) = client.trail.as_ref().zip(admission.matched()) {
        trail.set(matched.active.route.source_of(matched.set), address);
    }
}

fn backend_of(admission: &Admission) -> io::Result<&Arc<ActiveBackend>> {
    let backend = admission.matched().and_then(|(matched, chosen)| matched.activated(chosen?));
    backend.ok_or_else(|| io::Error::other("the route has no backend"))
}

impl From<Denial> for io::Error {
    fn from(denial: Denial) -> Self {
        Self::other(match denial {
            Denial::NotAllowed => "the route's allow list or source ranges do not admit the client",
            Denial::NoRoute | Denial::AmbiguousPath => "no route",
        })
    }
}
