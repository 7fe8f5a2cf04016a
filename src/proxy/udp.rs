//! One UDP session: the datagrams between one client port and one backend.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::BufReader;
use tokio::net::{UdpSocket, UnixStream, unix};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::frame::{self, Outgoing};
use super::tally::Tally;
use super::traffic::RouteWatch;

/// However a session ends, the client's next datagram starts a new one.
pub async fn forward(mut client: UnixStream, mut route: RouteWatch, idle: Duration, tally: &Tally) -> io::Result<()> {
    let first = Arc::clone(&route.borrow());
    let backend = tally.route.dial(first.backend.connect_udp()).await?;
    let peer = backend.peer_addr()?;
    let (from_client, to_client) = client.split();
    let activity = Notify::new();
    tokio::select! {
        _ = upstream(from_client, &backend, &activity, tally) => {}
        _ = downstream(&backend, to_client, &activity, tally) => {}
        () = async { while timeout(idle, activity.notified()).await.is_ok() {} } => {}
        // UDP has no reset to tell a client that its backend has gone.
        _ = route.wait_for(|now| !now.backend.still_has(peer, &first.backend)) => {}
    }
    Ok(())
}

async fn upstream(from: unix::ReadHalf<'_>, to: &UdpSocket, activity: &Notify, tally: &Tally) -> io::Result<()> {
    let (mut from, mut datagram) = (BufReader::with_capacity(2048, from), Vec::new());
    loop {
        frame::read(&mut from, &mut datagram).await?;
        activity.notify_one();
        tally.count_received(to.send(&datagram).await?);
    }
}

async fn downstream(from: &UdpSocket, mut to: unix::WriteHalf<'_>, activity: &Notify, tally: &Tally) -> io::Result<()> {
    let mut frame = Outgoing::with_capacity(frame::LARGEST);
    loop {
        tally.count_sent(from.recv_buf(frame.begin()).await?);
        activity.notify_one();
        frame.send(&mut to).await?;
    }
}
