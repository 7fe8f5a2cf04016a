//! A socket to an HTTP backend. Its buffers are small, and it notices a lost node within 15 s.

use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

/// The kernel doubles it. By itself it would let the buffer grow to megabytes.
const RECEIVE_BUFFER: usize = 64 << 10;
const MAX_UNSENT: u32 = 64 << 10;
/// hyper doubles its buffer whenever a read fills it, and this fills none of 32 KiB.
const READ_SIZE: u64 = (32 << 10) - 1;
/// The kernel's keepalive covers only a socket with nothing to send.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(5)).with_interval(Duration::from_secs(2)).with_retries(3);
/// For one with data. `TCP_USER_TIMEOUT` would also drop a backend that has only paused in reading.
const MAX_SILENCE: Duration = Duration::from_secs(10);
const CHECK_PERIOD: Duration = Duration::from_secs(1);

pub struct HttpSocket {
    socket: Take<TcpStream>,
    next_check: Pin<Box<Sleep>>,
    /// Whether the backend may not have acknowledged all data.
    is_sending: bool,
    /// It waits for the next check. A backend that refuses an upload closes early, and its reply must be read first.
    write_error: Option<io::ErrorKind>,
}

impl HttpSocket {
    /// A backend that is not `in_cluster` may be far away, and so needs a large receive buffer.
    pub fn new(socket: TcpStream, in_cluster: bool) -> io::Result<Self> {
        let options = SockRef::from(&socket);
        options.set_tcp_nodelay(true)?;
        options.set_tcp_keepalive(&KEEPALIVE)?;
        options.set_tcp_notsent_lowat(MAX_UNSENT)?;
        if in_cluster {
            options.set_recv_buffer_size(RECEIVE_BUFFER)?;
        }
        Ok(Self {
            socket: socket.take(0),
            next_check: Box::pin(sleep(CHECK_PERIOD)),
            is_sending: true,
            write_error: None,
        })
    }

    /// Fails if the backend is lost. Otherwise the task wakes for the next check.
    fn check(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while self.is_sending && self.next_check.as_mut().poll(context).is_ready() {
            if let Some(kind) = self.write_error {
                return Err(kind.into());
            }
            let info = tcp_info(self.socket.get_ref())?;
            let is_unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
            if is_unanswered && Duration::from_millis(info.tcpi_last_ack_recv.into()) >= MAX_SILENCE {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "the backend's node has stopped answering"));
            }
            self.is_sending = info.tcpi_unacked > 0 || info.tcpi_backoff > 0 || info.tcpi_probes > 0;
            self.next_check.as_mut().reset(Instant::now() + CHECK_PERIOD);
        }
        Ok(())
    }
}

#[expect(unsafe_code, reason = "no crate that tailport uses can read TCP_INFO")]
fn tcp_info(socket: &TcpStream) -> io::Result<libc::tcp_info> {
    let mut length = libc::socklen_t::try_from(size_of::<libc::tcp_info>()).map_err(io::Error::other)?;
    // SAFETY: the struct has only integers, so any bytes are valid for it, and the kernel writes at most `length` bytes.
    let (code, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        (
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &raw mut length,
            ),
            info,
        )
    };
    if code == 0 { Ok(info) } else { Err(io::Error::last_os_error()) }
}

impl AsyncRead for HttpSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.socket.set_limit(READ_SIZE);
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        if read.is_pending() {
            self.check(context)?;
        }
        read
    }
}

impl AsyncWrite for HttpSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if !std::mem::replace(&mut self.is_sending, true) {
            self.next_check.as_mut().reset(Instant::now() + CHECK_PERIOD);
        }
        self.check(context)?;
        if self.write_error.is_none() {
            match ready!(Pin::new(self.socket.get_mut()).poll_write_vectored(context, data)) {
                Ok(written) => return Poll::Ready(Ok(written)),
                Err(error) => self.write_error = Some(error.kind()),
            }
            self.next_check.as_mut().reset(Instant::now() + CHECK_PERIOD);
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.socket.get_mut()).poll_shutdown(context)
    }
}
