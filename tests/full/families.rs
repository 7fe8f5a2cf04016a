//! Ingress and egress in each IP family that a lab has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Run, eventually};
use serde_json::json;

use crate::support::{Backend, Session, World, items, text};

pub fn check_ingress(world: &World) -> Result<()> {
    world.run_pod("data/page", "page", "echo hello > /tmp/index.html; exec httpd -f -p 8000 -h /tmp")?;
    for outside in world.outside_addresses() {
        let family = if outside.is_ipv4() { "IPv4" } else { "IPv6" };
        let host = family.to_lowercase();
        for (kind, cluster_ip) in [("virtual", ""), ("headless", "None")] {
            let ports = json!([{"port": 8000}]);
            let spec =
                json!({"selector": {"app": "page"}, "ipFamilies": [family], "clusterIP": cluster_ip, "ports": ports});
            world.apply("Service", &format!("data/{kind}-{host}"), json!({"spec": spec}))?;
        }
        Backend::start(family, (outside, 7400))?;
        world.add_service_at(&host, SocketAddr::new(outside, 7400))?;
        world.patch_routes(json!({
            format!("{host}.80"): format!("data/virtual-{host}:8000"),
            format!("{host}.81"): format!("data/headless-{host}:8000"),
            format!("{host}.82"): format!("data/{host}:7400"),
        }))?;
        let udp = json!({"data": {format!("{host}.82"): format!("data/{host}:7400")}});
        world.kube.patch("ConfigMap", "tailport/udp-services", &udp)?;

        // The tailnet has both families, whatever the cluster has.
        for address in world.wait_until_serving(&host)?.addresses {
            for port in [80, 81] {
                let url = format!("http://{}/", SocketAddr::new(address, port));
                assert_eq!(eventually(&url, || world.command("curl").args(["-sSfm3", &url]).run())?, "hello\n");
            }
            let session = eventually("TCP passes", || Session::open(world.laptop.connect_to((address, 82).into())?))?;
            assert_eq!(session.greeting, family);
            eventually("UDP passes", || echo_datagram((address, 82).into()))?;
        }
    }
    Ok(())
}

pub fn check_egress(world: &World) -> Result<()> {
    world.apply_group("out", json!({"type": "egress", "allowedNamespaces": {}, "drainSeconds": 0}))?;
    Backend::start("on the tailnet", (world.tailnet.device("laptop")?.addresses[0], 7401))?;
    let ports = json!([{"name": "tcp", "port": 7401}, {"name": "udp", "port": 7401, "protocol": "UDP"}]);
    let metadata = json!({"annotations": {"tailport.dev/tailnet-target": "laptop"}});
    let spec = json!({"ipFamilyPolicy": "PreferDualStack", "ports": ports});
    let service = world.apply("Service", "data/laptop", json!({"metadata": metadata, "spec": spec}))?;
    world.wait_for_reason("Service", "data/laptop", "tailport.dev/Ready", "Serving")?;
    world.run_pod("data/client", "client", "exec sleep 1000")?;

    let addresses: Vec<_> = items(&service["spec"]["clusterIPs"]).map(text).collect();
    assert_eq!(addresses.len(), world.outside_addresses().len());
    for address in &addresses {
        eventually(&format!("a pod reaches {address}"), || {
            let reply =
                world.kubectl(&["--namespace=data", "exec", "client", "--", "nc", "-w", "3", address, "7401"])?;
            ensure!(reply.trim() == "on the tailnet", "{reply:?}");
            Ok(())
        })?;
    }
    // The laptop is no pod.
    world.annotate("Service", "data/laptop", json!({"tailport.dev/allow-from": "*"}))?;
    for address in addresses {
        eventually("UDP passes", || echo_datagram(SocketAddr::new(address.parse()?, 7401)))?;
    }
    world.kubectl(&["delete", "proxygroup", "out"]).map(drop)
}

pub fn echo_datagram(address: SocketAddr) -> Result<()> {
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut reply) = (UdpSocket::bind((any, 0))?, [0; 16]);
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    socket.send_to(b"datagram", address)?;
    let length = socket.recv(&mut reply)?;
    ensure!(&reply[..length] == b"datagram");
    Ok(())
}
