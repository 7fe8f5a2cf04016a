//! One TCP connection. A FIN passes as a FIN and a reset as a reset, in both directions.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadHalf};
use tokio::net::{TcpStream, UnixStream, tcp, unix};

use super::engine::Greeting;
use super::frame::{self, Incoming, Outgoing};
use super::tally::Tally;
use super::traffic::RouteWatch;
use super::{header, splice};

/// So many go unanswered, over one more keepalive period, before a backend counts as dead.
const KEEPALIVE_PROBES: u32 = 4;

pub async fn forward(
    mut client: UnixStream,
    greeting: &Greeting,
    route: RouteWatch,
    keepalive: Duration,
    tally: &Tally,
) -> io::Result<()> {
    let route = Arc::clone(&route.borrow());
    let mut backend = tally.route.dial(route.backend.connect_tcp()).await?;
    prepare(&backend, keepalive)?;
    if let Some(version) = route.proxy_protocol() {
        backend.write_all(&header::encode(version, greeting.client, greeting.dialed)).await?;
    }
    carry(&mut client, &mut backend, tally).await;
    Ok(())
}

/// From here on, every end of the socket but a clean one is a reset, also this process's death.
pub fn prepare(socket: &TcpStream, keepalive: Duration) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (socket, interval) = (SockRef::from(socket), (keepalive / KEEPALIVE_PROBES).max(Duration::from_secs(1)));
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(keepalive).with_interval(interval).with_retries(KEEPALIVE_PROBES),
    )?;
    socket.set_linger(Some(Duration::ZERO))
}

/// Joins a connection of the engine's to a prepared socket, until both have finished or one breaks.
pub async fn carry(framed: &mut UnixStream, socket: &mut TcpStream, tally: &Tally) {
    let (from, to) = socket.split();
    if join(framed, from, to, tally).await.is_ok() {
        let _ = SockRef::from(&*socket).set_linger(None);
    }
}

/// What a backend's bytes come from.
pub trait Source: AsyncRead + Unpin {
    fn socket(&self) -> Option<&TcpStream> {
        None
    }
}

impl Source for ReadHalf<DuplexStream> {}

impl Source for tcp::ReadHalf<'_> {
    fn socket(&self) -> Option<&TcpStream> {
        Some(self.as_ref())
    }
}

enum Upstream {
    Finished,
    /// The backend takes no more, but what it has already sent is still wanted.
    BackendClosed(io::Error),
}

/// The tailnet's side is called the client, as it is for ingress.
pub async fn join(
    client: &mut UnixStream,
    from_backend: impl Source,
    to_backend: impl AsyncWrite + Unpin,
    tally: &Tally,
) -> io::Result<()> {
    let (mut from_client, to_client) = client.split();
    let mut down = pin!(downstream(from_backend, to_client, tally));
    let ended = {
        let mut up = pin!(upstream(&mut from_client, to_backend, tally));
        tokio::select! {
            ended = &mut up => ended?,
            finished = &mut down => {
                finished?;
                return if let Upstream::BackendClosed(error) = up.await? { Err(error) } else { Ok(()) };
            }
        }
    };
    match ended {
        Upstream::BackendClosed(error) => down.await.and(Err(error)),
        // After its FIN the client sends nothing, so a read ends only if it is lost.
        Upstream::Finished => tokio::select! {
            biased;
            finished = down => finished,
            _ = from_client.read_u8() => Err(io::ErrorKind::ConnectionReset.into()),
        },
    }
}

async fn upstream(
    from: &mut unix::ReadHalf<'_>,
    mut to: impl AsyncWrite + Unpin,
    tally: &Tally,
) -> io::Result<Upstream> {
    let (mut buffer, mut frames) = (Vec::new(), Incoming::default());
    loop {
        frame::refit(&mut buffer);
        if from.read_buf(&mut buffer).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut bytes = &buffer[..];
        while let Some(payload) = frames.next(&mut bytes) {
            if payload.is_empty() {
                return Ok(to.shutdown().await.map_or_else(Upstream::BackendClosed, |()| Upstream::Finished));
            }
            if let Err(error) = to.write_all(payload).await {
                return Ok(Upstream::BackendClosed(error));
            }
            tally.count_received(payload.len());
        }
    }
}

async fn downstream(mut from: impl Source, mut to: unix::WriteHalf<'_>, tally: &Tally) -> io::Result<()> {
    let mut frame = Outgoing::with_capacity(0);
    loop {
        let length = from.read_buf(frame.refit()).await?;
        frame.send(&mut to).await?;
        tally.count_sent(length);
        if length == 0 {
            return Ok(());
        }
        if let Some(socket) = from.socket().filter(|_| length > frame::LARGEST / 2) {
            frame = Outgoing::with_capacity(0);
            splice::while_busy(socket, &mut to, tally).await?;
        }
    }
}
