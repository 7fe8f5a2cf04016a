//! UDP's limits: the number of sessions, and the size of a datagram. The lab allows a host 50 sessions.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Run, eventually, throughout};
use serde_json::json;

use crate::WORLD;
use crate::support::{Backend, World};

/// Routes these ports of a host to an echo server, and returns the host's addresses.
fn echo_host(world: &World, host: &str, ports: &[u16], backend: u16) -> Result<Vec<IpAddr>> {
    Backend::start(host, (world.outside_address(), backend))?;
    world.add_service_to_laptop(host, backend)?;
    let lines: serde_json::Value =
        ports.iter().map(|port| (format!("{host}.{port}"), format!("data/{host}:udp"))).collect();
    world.kube.patch("ConfigMap", "tailport/udp-services", &json!({"data": lines}))?;
    let addresses = eventually("the laptop knows the host", || world.laptop.addresses_of(host))?;
    for port in ports {
        eventually("the host answers", || send_and_receive(&client(addresses[0], *port)?, b"hello"))?;
    }
    Ok(addresses)
}

fn client(host: IpAddr, port: u16) -> Result<UdpSocket> {
    let socket = UdpSocket::bind(if host.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    socket.connect((host, port))?;
    Ok(socket)
}

fn send_and_receive(socket: &UdpSocket, request: &[u8]) -> Result<Vec<u8>> {
    socket.send(request)?;
    let mut answer = vec![0; 65536];
    let length = socket.recv(&mut answer)?;
    answer.truncate(length);
    Ok(answer)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn one_shot_clients_evict_the_longest_idle_session_and_are_never_refused() -> Result<()> {
    let world = WORLD.read();
    let host = echo_host(&world, "oneshot", &[53], 7806)?[0];
    let clients = (0..200).map(|_| client(host, 53)).collect::<Result<Vec<_>>>()?;
    let mut sessions = Vec::new();
    for (number, client) in clients.iter().enumerate() {
        sessions.push(send_and_receive(client, b"who").with_context(|| format!("client {number}"))?);
    }
    assert_eq!(send_and_receive(&clients[199], b"who")?, sessions[199], "the newest session has gone");
    let mut kept = 0;
    for (client, session) in clients.iter().zip(&sessions).rev().take(60) {
        kept += usize::from(send_and_receive(client, b"who")? == *session);
    }
    assert!(kept <= 50, "{kept} of the last 60 sessions are open, with a limit of 50");
    assert_ne!(send_and_receive(&clients[0], b"who")?, sessions[0], "the oldest session is still there");
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn large_datagrams_pass_on_both_families() -> Result<()> {
    let world = WORLD.read();
    for host in echo_host(&world, "sizes", &[1], 7807)? {
        for size in [0, 1232, 1233, 1253, 9000, 60_000] {
            eventually(&format!("{size} bytes pass to {host}"), || echo(host, 1, size))?;
        }
    }
    Ok(())
}

fn echo(host: IpAddr, port: u16, size: usize) -> Result<()> {
    let mut datagram = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut datagram);
    ensure!(send_and_receive(&client(host, port)?, &datagram)? == datagram, "the datagram changed");
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn large_datagrams_pass_only_where_the_access_rules_allow_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    let addresses = echo_host(&world, "filtered-sizes", &[1, 2], 7827)?;
    eventually("both ports are open", || echo(addresses[1], 2, 9000))?;
    let only_port_1 = json!([{"SrcIPs": ["*"], "DstPorts": [{"IP": "*", "Ports": {"First": 1, "Last": 1}}]}]);
    world.tailnet.lab_api.set(&json!({"PacketFilter": only_port_1}))?;
    let is_denied = |size| {
        ensure!(echo(addresses[1], 2, size).is_err(), "{size} bytes were answered");
        Ok(())
    };
    let outcome = eventually("the access rules apply", || is_denied(1)).and_then(|()| {
        eventually("the open port accepts large datagrams", || echo(addresses[1], 1, 9000))?;
        throughout(Duration::from_secs(3), "the closed port drops large datagrams", || is_denied(9000))
    });
    world.tailnet.lab_api.set(&json!({}))?;
    eventually("the access rules are removed", || echo(addresses[1], 2, 1))?;
    outcome
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_udp_route_moves_an_open_session_to_its_new_backend() -> Result<()> {
    let world = WORLD.read();
    world.install_gateway_api()?;
    let listener = json!({"name": "dns", "protocol": "UDP", "port": 53});
    let spec = json!({"type": "ingress", "replicas": 1, "allowedNamespaces": {}, "allowExternalBackends": true});
    world.kube.apply("ProxyGroup", "gateways", json!({"spec": spec}))?;
    let metadata = json!({"annotations": {"tailport.dev/proxy-group": "gateways"}});
    let spec = json!({"gatewayClassName": "tailport", "listeners": [listener]});
    world.apply("Gateway", "data/udp", json!({"metadata": metadata, "spec": spec}))?;
    let socket = client(eventually("the laptop knows the host", || world.laptop.addresses_of("data-udp"))?[0], 53)?;
    for (name, port) in [("udp-first", 7391), ("udp-second", 7392)] {
        Backend::start(name, (world.outside_address(), port))?;
        world.add_service_to_laptop(name, port)?;
        let rule = json!({"backendRefs": [{"name": name, "port": port}]});
        world.apply("UDPRoute", "data/udp", json!({"spec": {"parentRefs": [{"name": "udp"}], "rules": [rule]}}))?;
        eventually("the backend answers", || {
            ensure!(send_and_receive(&socket, b"who")?.starts_with(name.as_bytes()));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_host_answers_pings_at_each_address() -> Result<()> {
    let world = WORLD.read();
    let addresses = echo_host(&world, "pinged", &[7], 7808)?;
    // A replica changes how it answers for a Service within 2 s.
    throughout(Duration::from_secs(3), "the host answers pings", || {
        let ping = |address: &IpAddr| world.laptop.tailscale().args(["ping", "--icmp", &address.to_string()]).run();
        addresses.iter().try_for_each(|address| ping(address).map(drop))
    })
}
