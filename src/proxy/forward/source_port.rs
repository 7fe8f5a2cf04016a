//! Chooses the source port of a connection to a backend.
//!
//! If the client closes first, the port stays in TIME-WAIT for a minute. With half of all ports in that state, the kernel
//! needs milliseconds to find a free one. The sysctl `tcp_tw_reuse` needs privileges. But a socket that is bound to a port
//! may always reuse it, if the backend sends TCP timestamps.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::net::{TcpSocket, TcpStream};

/// The kernel chooses for this many connections. They use at most 10,000 of its 28,000 ports in a minute.
const KERNEL_QUOTA: Quota =
    Quota::per_second(NonZeroU32::new(100).unwrap()).allow_burst(NonZeroU32::new(4000).unwrap());
/// The ports from here are above the kernel's default range, since it gives a bound port to no other connection.
const FIRST_OWN_PORT: u16 = u16::MAX - 4095;

static KERNEL_CHOICES: LazyLock<DefaultDirectRateLimiter> = LazyLock::new(|| RateLimiter::direct(KERNEL_QUOTA));
static OWN_CHOICES: AtomicU16 = AtomicU16::new(0);

pub async fn connect(backend: SocketAddr) -> io::Result<TcpStream> {
    if KERNEL_CHOICES.check().is_ok() {
        return TcpStream::connect(backend).await;
    }
    connect_from(FIRST_OWN_PORT + OWN_CHOICES.fetch_add(1, Relaxed) % (u16::MAX - FIRST_OWN_PORT + 1), backend).await
}

/// Lets the kernel choose if the port is in use.
async fn connect_from(port: u16, backend: SocketAddr) -> io::Result<TcpStream> {
    let bound = async {
        let (socket, any): (_, IpAddr) = if backend.is_ipv4() {
            (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into())
        } else {
            (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into())
        };
        socket.set_reuseaddr(true)?;
        socket.bind((any, port).into())?;
        socket.connect(backend).await
    };
    match bound.await {
        Err(error) if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable) => {
            TcpStream::connect(backend).await
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_port_is_reused_in_time_wait_and_not_while_it_is_open() {
        let backend = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = backend.local_addr().unwrap();
        let open = async |port| {
            let ours = connect_from(port, address).await.unwrap();
            let (theirs, seen) = backend.accept().await.unwrap();
            (ours, theirs, seen.port())
        };
        let (mut ours, mut theirs, port) = open(0).await;
        assert_ne!(open(port).await.2, port);

        ours.shutdown().await.unwrap();
        assert_eq!(theirs.read(&mut [0]).await.unwrap(), 0);
        drop(theirs);
        assert_eq!(ours.read(&mut [0]).await.unwrap(), 0);
        drop(ours);
        assert_eq!(open(port).await.2, port);
    }
}
