//! Connectors, with stock clients. The networks behind them are servers of this process, which only pods can reach.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, ToSocketAddrs};
use std::thread;

use anyhow::{Result, ensure};
use lab::{Laptop, Processes, Run, eventually, tools};
use serde_json::{Value, json};
use socket2::SockRef;

use crate::WORLD;
use crate::families::echo_datagram;
use crate::support::{Backend, Session, World, text};

const VIA_SITE: &str = "fd7a:115c:a1e0:b1a:0:7";

fn at(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), port)
}

fn via(address: &str, port: u16) -> SocketAddr {
    at(&format!("{VIA_SITE}:{address}"), port)
}

fn reach(client: &Laptop, address: SocketAddr) -> Result<Session> {
    eventually(&format!("{address} answers"), || Session::open(client.connect_to(address)?))
}

#[track_caller]
fn assert_refused(client: &Laptop, address: SocketAddr) {
    let error = client.connect_to(address).unwrap_err();
    assert!(error.to_string().to_lowercase().contains("refused"), "{address}: {error}");
}

/// A Connector whose routes the laptop takes, until this is dropped.
struct Router<'a>(&'a World, &'a str);

impl<'a> Router<'a> {
    fn apply(world: &'a World, name: &'a str, mut spec: Value) -> Result<Self> {
        spec["hostname"] = name.into();
        world.kube.apply("Connector", name, json!({"spec": spec}))?;
        world.laptop.tailscale().args(["set", "--accept-routes"]).run()?;
        world.wait_for_reason("Connector", name, "Ready", "Serving")?;
        Ok(Self(world, name))
    }
}

impl Drop for Router<'_> {
    fn drop(&mut self) {
        let _ = self.0.kube.delete("Connector", self.1);
        let _ = self.0.laptop.tailscale().args(["set", "--accept-routes=false"]).run();
    }
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_subnet_router_carries_tcp_and_udp_by_the_address_that_was_dialled() -> Result<()> {
    let world = WORLD.write();
    let (laptop, outside) = (&world.laptop, world.outside_address());
    world.add_network("10.200.0.0/16")?;
    let backend = Backend::start("office", (outside, 7800))?;
    let routes = json!(["10.200.0.0/16", format!("{VIA_SITE}::/96")]);
    let _router = Router::apply(&world, "office", json!({"subnetRouter": {"advertiseRoutes": routes}}))?;

    // netstack mixes up the two spellings of one address, so they take turns.
    for address in [at("10.200.0.1", 7800), via("10.200.0.1", 7800)].repeat(2) {
        reach(laptop, address)?.echo()?;
        eventually("UDP passes", || echo_datagram(address))?;
        assert_refused(laptop, SocketAddr::new(address.ip(), 7899));
    }

    let ping = |to: SocketAddr| world.command("busybox").args(["ping", "-c1", "-W2", &to.ip().to_string()]).run();
    for address in [at("10.200.0.1", 0), via("10.200.0.1", 0)] {
        eventually("the ping is answered", || ping(address))?;
    }
    world.on_node("iptables -t raw -I PREROUTING -d 10.200.0.77 -j DROP")?;
    assert!(ping(at("10.200.0.77", 0)).is_err() && ping(via("127.0.0.1", 0)).is_err());

    // The backend answers after the client's FIN, and closes while most of its reply is still on the way.
    let listener = TcpListener::bind((outside, 7851))?;
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let length = io::copy(&mut stream, &mut io::sink()).unwrap_or(0);
            let _ = io::copy(&mut io::repeat(1).take(length << 20), &mut stream);
        }
    });
    for address in [at("10.200.0.2", 7851), via("10.200.0.3", 7851)] {
        let mut stream = laptop.connect_to(address)?;
        stream.write_all(b"four")?;
        stream.shutdown(Shutdown::Write)?;
        assert_eq!(io::copy(&mut stream, &mut io::sink())?, 4 << 20);
    }
    let resets = backend.resets();
    SockRef::from(reach(laptop, at("10.200.0.4", 7800))?.stream.get_ref()).set_linger(Some(<_>::default()))?;
    eventually("the backend gets the reset", || {
        ensure!(backend.resets() > resets);
        Ok(())
    })?;

    Backend::start("own", (outside, 7852))?;
    world.add_service_to_laptop("own", 7852)?;
    world.patch_routes(json!({"office.7800": "data/own:7852", "office.7899": "data/own:7852"}))?;
    world.connect("office", 7899, "own")?;
    assert_eq!(reach(laptop, at("10.200.0.1", 7800))?.greeting, "office");
    assert_refused(laptop, at("10.200.0.1", 7899));
    world.patch_routes(json!({"office.7800": null, "office.7899": null}))?;

    // Port 8080 of the pod is open, on its address and on loopback.
    let holder = world.holder("office")?;
    let pod = world.kube.get("Pod", &format!("tailport/{holder}"))?;
    let pod = text(&pod["status"]["podIP"]);
    world.on_node(&format!("busybox wget -qO- http://{pod}:8080/metrics | grep 'backend=\"10.200.0.0/16\"'"))?;
    world.add_network("169.254.7.7/32")?;
    for address in [via(pod, 8080), via("127.0.0.1", 8080), via("0.0.0.0", 8080), via("169.254.7.7", 7800)] {
        assert!(laptop.connect_to(address).is_err(), "{address}");
    }
    assert!(echo_datagram(via("169.254.7.7", 7800)).is_err());

    let device = world.tailnet.device("office")?;
    world.replace_pod(&holder)?;
    let mut session = reach(laptop, at("10.200.0.1", 7800))?;
    assert_eq!(world.tailnet.device("office")?, device);
    let narrower = json!({"spec": {"subnetRouter": {"advertiseRoutes": ["10.200.9.0/24"]}}});
    let open = backend.open();
    session.echo()?;
    world.kube.patch("Connector", "office", &narrower)?;
    eventually("a withdrawn route's connection ends", || {
        ensure!(backend.open() < open);
        Ok(())
    })
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_connector_keeps_out_of_a_guarded_backend_and_admits_only_its_allow_list() -> Result<()> {
    let (world, servers) = (WORLD.write(), "nc -ll -p 3000 -e cat & exec nc -ll -p 3001 -e cat");
    world.run_pod("data/panel", "panel", servers)?;
    let ports = json!([{"name": "web", "port": 80, "targetPort": 3000}, {"name": "other", "port": 3001}]);
    let service =
        world.apply("Service", "data/panel", json!({"spec": {"selector": {"app": "panel"}, "ports": ports}}))?;
    let pod = world.kube.get("Pod", "data/panel")?;
    let (cluster_ip, pod_ip) = (text(&service["spec"]["clusterIP"]), text(&pod["status"]["podIP"]));
    let routes = json!([format!("{VIA_SITE}::/96")]);
    let _router = Router::apply(&world, "inside", json!({"subnetRouter": {"advertiseRoutes": routes}}))?;
    let open = |address| {
        eventually(&format!("{address} answers"), || {
            let stream = io::BufReader::new(world.laptop.connect_to(address)?);
            let mut session = Session { stream, greeting: String::new() };
            session.echo().map(|()| session)
        })
    };
    let (guarded, other) = ([via(cluster_ip, 80), via(pod_ip, 3000)], via(pod_ip, 3001));
    let sessions = [open(guarded[0])?, open(guarded[1])?];

    let backend = json!({"service": {"name": "panel", "port": {"name": "web"}}});
    let ingress = json!({
        "metadata": {"annotations": {"tailport.dev/allow": "tag:admin"}},
        "spec": {"ingressClassName": "tailport", "defaultBackend": backend},
    });
    world.apply("Ingress", "data/panel", ingress)?;
    for (mut session, address) in sessions.into_iter().zip(guarded) {
        session.expect_end()?;
        assert_refused(&world.laptop, address);
    }
    let mut session = open(other)?;
    let switch = |on: bool| json!({"spec": {"subnetRouter": {"includeExposed": on}}});
    world.kube.patch("Connector", "inside", &switch(true))?;
    open(guarded[0])?;

    world.annotate("Connector", "inside", json!({"tailport.dev/allow": "tag:admin"}))?;
    session.expect_end()?;
    assert_refused(&world.laptop, other);
    world.annotate("Connector", "inside", json!({"tailport.dev/allow": "*@tailnet.test"}))?;
    open(other)?;
    world.annotate("Connector", "inside", json!({"tailport.dev/allow": "everybody"}))?;
    assert!(world.wait_for_reason("Connector", "inside", "Ready", "InvalidAnnotation")?.contains("admits nobody"));
    world.kube.delete("Ingress", "data/panel")
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_routers_memory_returns_after_20000_destinations() -> Result<()> {
    const CLIENTS: u32 = 4;
    let world = WORLD.write();
    world.add_network("10.202.0.0/16")?;
    Backend::start("many", (world.outside_address(), 7810))?;
    // In the default group, other tests' hosts can move to its pod meanwhile.
    world.apply_group("many", json!({"replicas": 1}))?;
    let spec = json!({"proxyGroup": "many", "subnetRouter": {"advertiseRoutes": ["10.202.0.0/16"]}});
    let _router = Router::apply(&world, "many", spec)?;
    let destination = |number| SocketAddr::new(IpAddr::V4(Ipv4Addr::from_bits(0x0aca_0001 + number)), 7810);
    reach(&world.laptop, destination(0))?;
    let holder = world.holder("many")?;
    let proxy = Processes::of_pods(|pod| pod == holder)?;
    let idle = proxy.private_mib()?;

    let (laptop, destination) = (&world.laptop, &destination);
    let visit = |number| {
        reach(laptop, destination(number))?;
        eventually("UDP passes", || echo_datagram(destination(number)))
    };
    thread::scope(|scope| {
        let client = |first| scope.spawn(move || (first..20_000).step_by(CLIENTS as usize).try_for_each(visit));
        (0..CLIENTS).map(client).collect::<Vec<_>>().into_iter().try_for_each(|client| client.join().unwrap())
    })?;
    eventually("the memory is given back", || {
        let now = proxy.private_mib()?;
        ensure!(now < idle + 10.0, "it has grown from {idle} to {now} MiB");
        Ok(())
    })
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn an_exit_node_opens_the_internet_with_dns_and_no_private_range() -> Result<()> {
    let world = WORLD.write();
    let (internet, closed) = ("198.51.100.1", ["10.203.0.1", "169.254.7.8", "240.0.0.1"]);
    Backend::start("server", (world.outside_address(), 7820))?;
    world.run_pod("data/prober", "prober", "exec sleep 1000")?;
    for address in closed.into_iter().chain([internet]) {
        world.add_network(address)?;
        let greeting =
            world.kubectl(&["--namespace=data", "exec", "prober", "--", "nc", "-w", "1", address, "7820"])?;
        assert_eq!(greeting.trim(), "server");
    }
    let _router = Router::apply(&world, "exit", json!({"exitNode": true}))?;
    // The laptop runs the servers, so its own traffic must not take the exit node.
    let client = world.tailnet.join("traveller", &[])?;
    eventually("the exit node is offered", || client.tailscale().args(["set", "--exit-node=exit"]).run())?;
    reach(&client, at(internet, 7820))?.echo()?;
    for address in closed {
        assert!(client.connect_to(at(address, 7820)).is_err(), "{address}");
    }
    eventually("the exit node answers DNS queries", || {
        let answer = client.tailscale().args(["dns", "query", "kubernetes.default.svc.lab.internal"]).run()?;
        ensure!(answer.contains("10.96.0.1"), "{answer}");
        Ok(())
    })?;
    world.tailnet.delete_device("traveller")
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn the_example_makes_the_clusters_services_resolve_and_answer_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    Backend::start("by name", (world.outside_address(), 7830))?;
    let service = world.add_service_to_laptop("named", 7830)?;
    let example = tools::repository().join("deploy/examples/routers/cluster-services.yaml");
    world.command("kubectl").args(["apply", "--filename"]).arg(example).run()?;
    let _router = Router(&world, "services");
    world.laptop.tailscale().args(["set", "--accept-routes"]).run()?;
    world.wait_for_reason("Connector", "services", "Ready", "Serving")?;

    let address = at(text(&service["spec"]["clusterIP"]), 7830);
    eventually("the name resolves, to an address behind the router", || {
        ensure!("named.data.svc.lab.internal:7830".to_socket_addrs()?.eq([address]));
        ensure!(world.command("ip").args(["route", "get", &address.ip().to_string()]).run()?.contains("tailscale0"));
        Ok(())
    })?;
    assert_eq!(reach(&world.laptop, address)?.greeting, "by name");
    Ok(())
}

/// For a lab with IPv6.
pub fn check_ipv6_subnet(world: &World) -> Result<()> {
    world.add_network("fd00:200::/64")?;
    Backend::start("six", (world.outside_address(), 7840))?;
    let spec = json!({"subnetRouter": {"advertiseRoutes": ["fd00:200::/64"], "clusterServices": true}});
    let _router = Router::apply(world, "six", spec)?;
    assert_eq!(world.tailnet.approved_routes("six")?, ["fd00:200::/64", "fd00:96::/112"]);
    reach(&world.laptop, at("fd00:200::5", 7840))?.echo()?;
    eventually("UDP passes", || echo_datagram(at("fd00:200::6", 7840)))
}
