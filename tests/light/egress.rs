//! Who may use an egress Service. A caller is a socket that is bound to the loopback address in a Pod's status.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::eventually;
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::support::{Backend, Session, World, items, text};

const READY: &str = "tailport.dev/Ready";

fn caller(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 0, 100 + number)
}

fn add_pod(world: &World, name: &str, address: Ipv4Addr) -> Result<()> {
    let pod = json!({"spec": {"containers": [{"name": "main", "image": "unused"}]}});
    eventually("the namespace accepts pods", || world.apply("Pod", name, pod.clone()))?;
    let status = json!({"status": {"phase": "Running", "podIP": address}});
    world.kube.patch("Pod", &format!("{name}/status"), &status).map(drop)
}

fn dial(from: Ipv4Addr, to: SocketAddr) -> Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_read_timeout(Some(Duration::from_secs(15)))?;
    socket.bind(&SocketAddr::from((from, 0)).into())?;
    socket.connect(&to.into())?;
    Ok(socket)
}

fn echo(socket: &UdpSocket) -> Result<()> {
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    Ok(socket.send(b"datagram").and_then(|_| socket.recv(&mut [0; 16])).map(drop)?)
}

/// Adds the Service `a/db`, and returns where its replica listens for TCP and for UDP.
fn prepare(world: &World) -> Result<[SocketAddr; 2]> {
    // The laptop forwards incoming connections to loopback.
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    Backend::start("db", ("127.0.0.1", port))?;
    world.apply_group("out", json!({"type": "egress", "replicas": 1, "allowedNamespaces": {}}))?;
    let ports = ["TCP", "UDP"].map(|name| json!({"name": name.to_lowercase(), "protocol": name, "port": port}));
    let metadata = json!({"annotations": {"tailport.dev/tailnet-target": "laptop"}});
    world.apply("Service", "a/db", json!({"metadata": metadata, "spec": {"ports": ports}}))?;
    assert_eq!(world.wait_for_reason("Service", "a/db", READY, "Serving")?, "forwards to laptop, for pods in a");
    let (status, pod) =
        (world.kube.get("ProxyGroup", "out")?["status"].take(), world.kube.get("Pod", "tailport/tailport-out-0")?);
    let listener = |protocol| {
        let route = items(&status["egressRoutes"]).find(|route| route["protocol"] == protocol).unwrap();
        format!("{}:{}", text(&pod["status"]["podIP"]), route["listenPort"]).parse()
    };
    Ok([listener("TCP")?, listener("UDP")?])
}

#[test]
fn an_egress_service_admits_only_its_namespaces_pods_even_without_the_operator() -> Result<()> {
    let world = World::with_mock(&[])?;
    let [tcp, udp] = prepare(&world)?;
    let open = |number| Session::open(dial(caller(number), tcp)?.into());
    let is_refused = |number| open(number).is_err_and(|error| error.to_string().contains("reset"));
    let allow = |list: &str| world.annotate("Service", "a/db", json!({"tailport.dev/allow-from": list}));
    add_pod(&world, "a/app", caller(1))?;
    add_pod(&world, "b/app", caller(2))?;
    let mut own = eventually("its own namespace gets in", || open(1))?;
    assert!(is_refused(2) && is_refused(3));

    allow("b")?;
    let mut guest = eventually("a listed namespace gets in", || open(2))?;
    allow("c")?;
    guest.expect_end()?;
    own.echo()?;

    world.scale_operator(0)?;
    let early = dial(caller(3), tcp)?;
    add_pod(&world, "a/new", caller(3))?;
    Session::open(early.into())?.echo()?;

    // The address goes to another namespace, while the first pod's status still has it.
    let datagrams = UdpSocket::bind((caller(1), 0))?;
    datagrams.connect(udp)?;
    eventually("UDP passes", || echo(&datagrams))?;
    add_pod(&world, "b/successor", caller(1))?;
    eventually("the address is refused", || {
        ensure!(is_refused(1) && echo(&datagrams).is_err());
        Ok(())
    })?;

    for (group, is_allowed) in [("out", true), ("default", false)] {
        let account = format!("--as=system:serviceaccount:tailport:tailport-{group}");
        let can = |what: &[&str]| world.kubectl(&[&["auth", "can-i", &account], what].concat()).is_ok();
        assert_eq!(can(&["impersonate", "serviceaccounts/tailport.pod-reader"]), is_allowed);
        assert!(!can(&["impersonate", "serviceaccounts/tailport"]) && !can(&["list", "pods"]));
    }
    Ok(())
}

#[test]
fn an_egress_service_says_when_its_callers_cannot_be_identified() -> Result<()> {
    let world = World(lab::Lab::light(&crate::support::options(lab::Server::TAILSCALE))?);
    world.kube.apply("Namespace", "a", json!({}))?;
    world.install_and_wait(&["watchNamespaces={a}"])?;
    let [tcp, _] = prepare(&world)?;
    add_pod(&world, "a/app", caller(1))?;
    eventually("its own namespace gets in", || Session::open(dial(caller(1), tcp)?.into()))?;

    world.sandbox.expect_warnings(&["watching pods"])?;
    world.kube.delete("RoleBinding", "a/tailport.pod-reader")?;
    world.replace_pod("tailport-out-0")?;
    assert!(world.wait_for_reason("Service", "a/db", READY, "TargetUnreachable")?.contains("cannot read which pods"));
    Ok(())
}
