//! Cases in which a userspace TCP stack could differ from the kernel's. The lab's keepalive is 4 s.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Run, eventually, eventually_within, throughout};
use serde_json::json;
use socket2::{Domain, SockRef, Socket, Type};

use crate::WORLD;
use crate::connections::{read_all, route_to_listener};
use crate::support::World;

/// Four times the manual's time to detect a dead peer, and far less than TCP's own timeout.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(32);

/// Drops the packets that arrive for one end of a connection, until this value is dropped.
struct PacketLoss<'a>(&'a World, String);

impl<'a> PacketLoss<'a> {
    fn towards(world: &'a World, end: &TcpStream) -> Result<Self> {
        let (local, remote) = (end.local_addr()?, end.peer_addr()?);
        let loss = Self(world, format!("-p tcp -s {} --sport {} --dport {}", remote.ip(), remote.port(), local.port()));
        loss.change("-A")?;
        Ok(loss)
    }

    fn change(&self, verb: &str) -> Result<String> {
        self.0.command("iptables").args(["-w", verb, "INPUT"]).args(self.1.split(' ')).args(["-j", "DROP"]).run()
    }
}

impl Drop for PacketLoss<'_> {
    fn drop(&mut self) {
        let _ = self.change("-D");
    }
}

/// Writes until the connection breaks.
fn flood(mut stream: TcpStream) -> thread::JoinHandle<io::Result<u64>> {
    thread::spawn(move || io::copy(&mut io::repeat(0), &mut stream))
}

fn read_megabyte(stream: &TcpStream) -> Result<()> {
    ensure!(io::copy(&mut stream.take(1 << 20), &mut io::sink())? == 1 << 20, "the download has ended");
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_client_can_reuse_its_port_after_the_backend_closed_first() -> Result<()> {
    let world = WORLD.read();
    let listener = TcpListener::bind((world.outside_address(), 7801))?;
    thread::spawn(move || listener.incoming().flatten().for_each(|mut stream| drop(stream.write_all(b"bye"))));
    world.add_service_to_laptop("reuse", 7801)?;
    world.patch_routes(json!({"reuse.80": "data/reuse:7801"}))?;
    eventually("the host answers", || Ok(read_all(&world.laptop.connect("reuse", 80)?)?))?;
    let host = SocketAddr::new(world.laptop.addresses_of("reuse")?[0], 80);

    for attempt in 0..20 {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        eventually("the client's port is free", || {
            Ok(socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 7811)).into())?)
        })?;
        socket.connect_timeout(&host.into(), Duration::from_secs(10)).with_context(|| format!("attempt {attempt}"))?;
        assert_eq!(read_all(&socket.into())?, b"bye");
    }
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_paused_download_stays_open_and_recovers_from_packet_loss_in_seconds() -> Result<()> {
    let world = WORLD.read();
    let (mut client, server) = route_to_listener(&world, "paused", 7802)?(0)?;
    let backend = flood(server);
    read_megabyte(&client)?;
    throughout(Duration::from_secs(15), "the paused download stays open", || {
        ensure!(!backend.is_finished());
        Ok(())
    })?;

    // Reading the buffer empty opens the TCP window, and the data that is then sent is lost.
    let loss = PacketLoss::towards(&world, &client)?;
    client.set_read_timeout(Some(Duration::from_millis(500)))?;
    assert_eq!(io::copy(&mut client, &mut io::sink()).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
    drop(loss);
    client.set_read_timeout(Some(Duration::from_secs(5)))?;
    read_megabyte(&client).context("the download has stalled")
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_client_or_backend_that_vanishes_with_data_in_flight_is_dropped() -> Result<()> {
    let world = WORLD.read();
    let connect = route_to_listener(&world, "vanish", 7803)?;
    let ((lost_client, server), (client, lost_server)) = (connect(0)?, connect(0)?);
    let _losses = [PacketLoss::towards(&world, &lost_client)?, PacketLoss::towards(&world, &lost_server)?];
    let writers = [("client", flood(server)), ("backend", flood(client))];
    eventually_within(DEAD_PEER_TIMEOUT, "the other ends are reset", || {
        let held: Vec<_> = writers.iter().filter(|(_, writer)| !writer.is_finished()).map(|(lost, _)| lost).collect();
        ensure!(held.is_empty(), "still connected to the vanished {held:?}");
        Ok(())
    })
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_drain_waits_for_a_slow_download_whose_client_has_half_closed() -> Result<()> {
    const SIZE: usize = 400 << 10;
    let world = WORLD.read();
    world.apply_group("slow", json!({"replicas": 1, "drainSeconds": 80}))?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"proxy-group.tailport.dev/slow": "slow"}))?;
    let (client, mut server) = route_to_listener(&world, "slow", 7804)?(0)?;
    SockRef::from(&client).set_recv_buffer_size(32 << 10)?;
    client.shutdown(Shutdown::Write)?;
    server.write_all(&vec![7; SIZE])?;
    drop(server);

    let pod = || Ok::<_, anyhow::Error>(world.kube.get("Pod", "tailport/tailport-slow-0")?["metadata"]["uid"].clone());
    let draining = pod()?;
    world.kube.delete("Pod", "tailport/tailport-slow-0")?;
    throughout(Duration::from_secs(6), "the pod keeps the host", || {
        ensure!(pod()? == draining && world.holder("slow").is_ok());
        Ok(())
    })?;
    assert_eq!(read_all(&client)?.len(), SIZE);
    eventually_within(Duration::from_mins(1), "the pod ends before drainSeconds", || {
        ensure!(pod()? != draining);
        Ok(())
    })
}
