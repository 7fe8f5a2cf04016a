//! An egress route to the whole tailnet: its callers name their destinations by SOCKS5, HTTP CONNECT or a request's URL.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use http_body_util::{Either, Empty};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1 as client;
use hyper::header::HOST;
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, timeout, timeout_at};

use super::EgressListener;
use super::handshake::{Failure, Tunnel};
use crate::model::{parse_dns_name, shorten};
use crate::proxy::engine::Connection;
use crate::proxy::forward::headers;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a refused client has to read why.
const LINGER: Duration = Duration::from_secs(1);

impl EgressListener {
    pub(super) async fn serve_proxy(&self, mut socket: TcpStream, client: SocketAddr) -> io::Result<()> {
        let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
        let log = |error: io::Error| self.refuse(client, "", Failure::Malformed, &error);
        let Ok(Ok(tunnel)) = timeout_at(deadline, Tunnel::of(&socket)).await else { return Ok(()) };
        let Some(tunnel) = tunnel else { return self.serve_requests(socket, client).await };
        let outcome = match timeout_at(deadline, tunnel.read(&mut socket)).await.unwrap_or_else(|late| Err(late.into()))
        {
            Ok(Ok((name, port))) => self.open(&name, port, (&socket, tunnel.success()), client).await,
            Ok(Err(failure)) => {
                Err(self.refuse(client, "", failure, &"only TCP connections by SOCKS5 or HTTP are served"))
            }
            Err(error) => Err(log(error)),
        };
        match outcome {
            Ok(connection) => {
                drop(socket);
                connection.closed().await;
            }
            Err(failure) => {
                SockRef::from(&socket).set_linger(None)?;
                socket.write_all(&tunnel.failure(failure)).await?;
                socket.shutdown().await?;
                let _ = timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
            }
        }
        Ok(())
    }

    fn refuse(&self, client: SocketAddr, dialed: &str, failure: Failure, cause: &dyn std::fmt::Display) -> Failure {
        let (dialed, identity) = (shorten(dialed, 300).escape_debug().to_string(), self.pods.identify(client.ip()));
        self.host.log_refused(client, &dialed, Some(&self.source()), Some(&identity), cause);
        failure
    }

    async fn open(
        &self,
        name: &str,
        port: u16,
        socket: (impl AsFd, &'static [u8]),
        client: SocketAddr,
    ) -> Result<Connection, Failure> {
        let refuse =
            |failure, cause: &dyn std::fmt::Display| self.refuse(client, &format!("{name}:{port}"), failure, cause);
        let address = if let Ok(address) = name.trim_matches(['[', ']']).parse::<IpAddr>() {
            address.to_canonical()
        } else {
            let name = parse_dns_name("name", name).map_err(|cause| refuse(Failure::Malformed, &cause))?;
            let found = self
                .requests
                .resolve(self.device, std::slice::from_ref(&name))
                .await
                .map_err(|error| refuse(Failure::Unreachable, &error))?;
            let unknown = "the tailnet has no such name, or hides it from the device's tags";
            found.get(&name).ok_or_else(|| refuse(Failure::Unknown, &unknown))?.address
        };
        self.dial_at(Some(SocketAddr::new(address, port)), socket, client).await.map_err(|error| {
            let failure = match error.to_string() {
                text if error.kind() == io::ErrorKind::PermissionDenied || text.contains("not on the tailnet") => {
                    Failure::NotAllowed
                }
                text if text.contains("refused") => Failure::Refused,
                _ => Failure::Unreachable,
            };
            refuse(failure, &error)
        })
    }

    async fn serve_requests(&self, socket: TcpStream, client: SocketAddr) -> io::Result<()> {
        SockRef::from(&socket).set_linger(None)?;
        let answer = service_fn(async |request| {
            let outcome = self.send(request, client).await.map(|reply| reply.map(Either::Left));
            Ok::<_, Infallible>(outcome.unwrap_or_else(|failure| {
                let mut reply = Response::new(Either::Right(Empty::<Bytes>::new()));
                *reply.status_mut() = failure.codes().1;
                reply
            }))
        });
        let mut builder = server::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HANDSHAKE_TIMEOUT)
            .preserve_header_case(true)
            .half_close(true);
        builder.serve_connection(TokioIo::new(socket), answer).await.map_err(io::Error::other)
    }

    /// Each request gets a connection of its own, since the next may be for another host.
    async fn send(&self, request: Request<Incoming>, client: SocketAddr) -> Result<Response<Incoming>, Failure> {
        let (mut head, body) = request.into_parts();
        let Some(authority) = head.uri.authority().filter(|_| head.uri.scheme_str() == Some("http")).cloned() else {
            return Err(self.refuse(
                client,
                "",
                Failure::Malformed,
                &"the request has no http:// URL; use the Service as a proxy",
            ));
        };
        let (name, port) = (authority.host(), authority.port_u16().unwrap_or(80));
        let failed = |error: &dyn std::fmt::Display| self.refuse(client, name, Failure::Refused, error);
        let (ours, theirs) = UnixStream::pair().map_err(|error| failed(&error))?;
        let connection = self.open(name, port, (theirs, &[]), client).await?;
        let handshake = client::Builder::new().preserve_header_case(true).handshake(TokioIo::new(ours));
        let (mut sender, transfer) = handshake.await.map_err(|error| failed(&error))?;
        tokio::spawn(async move {
            let _ = transfer.await;
            let _ = timeout(LINGER, connection.closed()).await;
        });
        headers::remove_hop_by_hop(&mut head.headers);
        let host = authority.as_str().rsplit('@').next().unwrap_or_default();
        head.headers.insert(HOST, host.parse().map_err(|error| failed(&error))?);
        head.uri = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        let mut reply = sender.send_request(Request::from_parts(head, body)).await.map_err(|error| failed(&error))?;
        headers::remove_hop_by_hop(reply.headers_mut());
        Ok(reply)
    }
}
