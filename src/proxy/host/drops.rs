//! The datagrams that the node drops before WireGuard can read them.

use std::collections::HashMap;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::crd::FullBuffer;

/// All hosts share one reading of the kernel's tables for this long.
const MAX_AGE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct UdpDrops(Mutex<Option<(Instant, HashMap<u16, u64>)>>);

impl UdpDrops {
    /// The total of the sockets on this port.
    pub async fn at(&self, port: u16) -> u64 {
        let mut known = self.0.lock().await;
        if known.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() > MAX_AGE) {
            let (v4, v6) =
                tokio::join!(tokio::fs::read_to_string("/proc/net/udp"), tokio::fs::read_to_string("/proc/net/udp6"));
            *known = Some((Instant::now(), drops_by_port(&(v4.unwrap_or_default() + &v6.unwrap_or_default()))));
        }
        known.as_ref().and_then(|(_, drops)| drops.get(&port)).copied().unwrap_or(0)
    }
}

fn drops_by_port(table: &str) -> HashMap<u16, u64> {
    let row = |line: &str| {
        let (_, port) = line.split_whitespace().nth(1)?.split_once(':')?;
        Some((u16::from_str_radix(port, 16).ok()?, line.split_whitespace().last()?.parse::<u64>().ok()?))
    };
    let mut totals = HashMap::new();
    for (port, drops) in table.lines().filter_map(row).filter(|(_, drops)| *drops > 0) {
        *totals.entry(port).or_default() += drops;
    }
    totals
}

/// The buffer that WireGuard's sockets get. A pod cannot read `rmem_max` on older kernels, so this asks for one.
pub fn buffer_limit() -> Option<u32> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    socket.set_recv_buffer_size(FullBuffer::WANTED_BYTES as usize).ok()?;
    // The kernel doubles the size, for its own bookkeeping.
    (socket.recv_buffer_size().ok()? / 2).try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    #[tokio::test]
    async fn the_datagrams_that_a_full_socket_loses_are_counted() {
        let [full, other] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        socket2::SockRef::from(&full).set_recv_buffer_size(4096).unwrap();
        for _ in 0..100 {
            other.send_to(&[0; 1200], full.local_addr().unwrap()).unwrap();
        }
        full.set_nonblocking(true).unwrap();
        let received = std::iter::from_fn(|| full.recv(&mut [0]).ok()).count() as u64;
        let drops = UdpDrops::default();
        assert_eq!(drops.at(full.local_addr().unwrap().port()).await, 100 - received);
        assert_eq!((received < 100, drops.at(other.local_addr().unwrap().port()).await), (true, 0));
    }
}
