//! Egress from the cluster to the tailnet. The laptop is the target. It also connects to ClusterIPs, which it may only
//! because the Services admit anything.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Run, eventually, image, tools};
use serde_json::json;

use crate::WORLD;
use crate::support::{Backend, Session, World, items, text};

const READY: &str = "tailport.dev/Ready";

/// Applies the egress group, and returns the laptop's tailnet address.
fn prepare(world: &World) -> Result<IpAddr> {
    world.apply_group("out", json!({"type": "egress", "allowedNamespaces": {}}))?;
    Ok(world.tailnet.device("laptop")?.addresses[0])
}

/// Applies an egress Service that forwards TCP and UDP port 80 to `port`, and returns the Service's address.
fn service(world: &World, name: &str, target: &str, port: u16) -> Result<SocketAddr> {
    let ports = ["TCP", "UDP"]
        .map(|protocol| json!({"name": protocol.to_lowercase(), "port": 80, "targetPort": port, "protocol": protocol}));
    let annotations = json!({"tailport.dev/tailnet-target": target, "tailport.dev/proxy-group": "out", "tailport.dev/allow-from": "*"});
    let service =
        world.apply("Service", name, json!({"metadata": {"annotations": annotations}, "spec": {"ports": ports}}))?;
    Ok(SocketAddr::new(text(&service["spec"]["clusterIP"]).parse()?, 80))
}

fn dial(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, Duration::from_secs(2))?;
    stream.set_read_timeout(Some(Duration::from_secs(15)))?;
    Ok(stream)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_service_reaches_a_device_by_any_of_its_names() -> Result<()> {
    let world = WORLD.read();
    let laptop = prepare(&world)?;
    Backend::start("on the tailnet", (laptop, 7200))?;
    for (name, target) in [("short", "laptop"), ("full", "Laptop.tailnet.test."), ("address", &laptop.to_string())] {
        let address = service(&world, &format!("data/{name}"), target, 7200)?;
        world.wait_for_reason("Service", &format!("data/{name}"), READY, "Serving")?;
        let mut session = eventually("TCP passes", || Session::open(dial(address)?))?;
        assert_eq!(session.greeting, "on the tailnet");
        session.echo()?;
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        let mut reply = [0; 16];
        assert_eq!(
            eventually("UDP passes", || Ok(socket
                .send_to(b"datagram", address)
                .and_then(|_| socket.recv(&mut reply))?))?,
            8
        );
    }
    let slice = world.kube.get("EndpointSlice", "data/short.tailport")?;
    assert_eq!(items(&slice["endpoints"]).count(), 2);

    let listener = TcpListener::bind((laptop, 7201))?;
    let address = service(&world, "data/halves", "laptop", 7201)?;
    world.wait_for_reason("Service", "data/halves", READY, "Serving")?;
    for client_first in [true, false] {
        let (client, (server, _)) = (eventually("the port opens", || dial(address))?, listener.accept()?);
        let (first, second) = if client_first { (client, server) } else { (server, client) };
        for (mut from, mut to) in [(&first, &second), (&second, &first)] {
            from.write_all(b"all of it").and_then(|()| from.shutdown(Shutdown::Write))?;
            let mut received = String::new();
            to.read_to_string(&mut received)?;
            assert_eq!(received, "all of it");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_pod_is_admitted_from_its_first_connection_and_other_namespaces_are_not() -> Result<()> {
    let world = WORLD.read();
    Backend::start("private", (prepare(&world)?, 7205))?;
    let address = service(&world, "data/private", "laptop", 7205)?;
    eventually("the Service works", || Session::open(dial(address)?))?;
    world.annotate("Service", "data/private", json!({"tailport.dev/allow-from": null}))?;
    eventually("the Service is private", || {
        ensure!(world.wait_for_reason("Service", "data/private", READY, "Serving")?.ends_with("for pods in data"));
        Ok(())
    })?;
    let script = format!("echo \"got $(sleep 6 | nc -w 6 {} 80)\"; exec sleep 1000", address.ip());
    for (namespace, expected) in [("data", "got private"), ("apps", "got")] {
        world.run_pod(&format!("{namespace}/first-try"), "first-try", &script)?;
        let said = eventually("the pod has tried", || {
            let logs = world.kubectl(&["--namespace", namespace, "logs", "first-try"])?;
            Ok(logs.lines().find(|line| line.starts_with("got")).context("no result")?.trim().to_owned())
        })?;
        assert_eq!(said, expected);
    }
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn egress_reaches_only_what_the_tailnet_allows_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    let laptop = prepare(&world)?;
    // Pods reach this server, and resolve the name, without the tailnet.
    let backend = Backend::start("off the tailnet", (world.outside_address(), 7202))?;
    let by_address = service(&world, "data/sideways", &world.outside_address().to_string(), 7202)?;
    service(&world, "data/cluster-name", "kubernetes.default.svc.lab.internal", 443)?;
    for name in ["data/sideways", "data/cluster-name"] {
        assert!(world.wait_for_reason("Service", name, READY, "TargetUnreachable")?.contains("is not on the tailnet"));
        world.wait_for_event(name, &["Warning TargetUnreachable"])?;
    }
    assert!(dial(by_address).and_then(Session::open).is_err() && backend.open() + backend.resets() == 0);

    Backend::start("denied", (laptop, 7203))?;
    let denied = service(&world, "data/denied", "laptop", 7203)?;
    world.wait_for_reason("Service", "data/denied", READY, "Serving")?;
    let all_but = json!([{"SrcIPs": ["*"], "DstPorts": [{"IP": "*", "Ports": {"First": 0, "Last": 7202}}]}]);
    world.tailnet.lab_api.set(&json!({"packetFilter": all_but}))?;
    eventually("an Event reports the denial", || {
        let _ = dial(denied).and_then(Session::open);
        ensure!(world.events("data/denied")?.iter().any(|event| event.contains("access rules deny the port")));
        Ok(())
    })?;
    world.tailnet.lab_api.set(&json!({}))?;

    let router = world.tailnet.join("router", &[])?;
    router.tailscale().args(["set", &format!("--advertise-routes={}/32", world.outside_address())]).run()?;
    world.tailnet.approve_routes("router", &[&format!("{}/32", world.outside_address())])?;
    world.kube.apply("ProxyClass", "routes", json!({"spec": {"tailscale": {"acceptRoutes": true}}}))?;
    world.kube.patch("ProxyGroup", "out", &json!({"spec": {"proxyClass": "routes"}}))?;
    world.wait_for_rollout()?;
    assert_eq!(
        eventually("an accepted subnet route reaches the server", || Session::open(dial(by_address)?))?.greeting,
        "off the tailnet"
    );
    // Other tests rely on that address being off the tailnet.
    world.tailnet.delete_device("router")
}

/// Corefiles for the recipes of `docs/egress.md`: the name of each, and where it mounts the operator's ConfigMap.
fn corefiles(upstream: &str) -> Result<[(&'static str, &'static str, String); 2]> {
    let manual = std::fs::read_to_string(tools::repository().join("docs/egress.md"))?;
    let stanza = &manual[manual.find("hosts /etc/tailport/hosts").unwrap()..];
    let kubeadm = &stanza[..=stanza.find('}').unwrap()];
    // What k3s has without any edit.
    let k3s = "hosts /etc/coredns/NodeHosts {\nttl 60\nfallthrough\n}\nimport /etc/coredns/custom/*.override";
    let corefile = |lines| format!(".:53 {{\nerrors\n{lines}\nforward . {upstream}\nreload 2s 1s\n}}\n");
    Ok([("kubeadm", "/etc/tailport", corefile(kubeadm)), ("k3s", "/etc/coredns/custom", corefile(k3s))])
}

/// Starts CoreDNS in a pod, and returns its address.
fn start_coredns(world: &World, name: &str, records_at: &str, corefile: &str) -> Result<String> {
    let files = json!({"Corefile": corefile, "NodeHosts": "192.0.2.9 k3s-node"});
    world.apply("ConfigMap", &format!("kube-system/{name}"), json!({"data": files}))?;
    let host_paths = [
        ("program", tools::find("coredns").unwrap().canonicalize()?, "/coredns"),
        ("lib", "/lib".into(), "/lib"),
        ("lib64", "/lib64".into(), "/lib64"),
    ];
    let config_maps = [(name, "/etc/coredns"), ("tailport-hosts", records_at)];
    let volumes = host_paths.iter().map(|(name, path, _)| json!({"name": name, "hostPath": {"path": path}}));
    let volumes: Vec<_> =
        volumes.chain(config_maps.map(|(name, _)| json!({"name": name, "configMap": {"name": name}}))).collect();
    let mounts = host_paths.iter().map(|(name, _, at)| (*name, *at)).chain(config_maps);
    let mounts: Vec<_> = mounts.map(|(name, at)| json!({"name": name, "mountPath": at, "readOnly": true})).collect();
    let container = json!({"name": "coredns", "image": image::BUSYBOX, "command": ["/coredns", "-conf", "/etc/coredns/Corefile"], "volumeMounts": mounts});
    let pod = format!("kube-system/{name}");
    world.apply("Pod", &pod, json!({"spec": {"containers": [container], "volumes": volumes}}))?;
    eventually("CoreDNS runs", || {
        let pod = world.kube.get("Pod", &pod)?;
        ensure!(pod["status"]["phase"] == "Running", "{}", pod["status"]);
        Ok(text(&pod["status"]["podIP"]).to_owned())
    })
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn pods_reach_devices_and_edge_nodes_by_name_through_coredns() -> Result<()> {
    let world = WORLD.read();
    let laptop = prepare(&world)?;
    let upstream = text(&world.kube.get("Node", "node1")?["status"]["addresses"][0]["address"]).to_owned();
    for (name, records_at, corefile) in corefiles(&upstream)? {
        let server = start_coredns(&world, name, records_at, &corefile)?;
        let script = format!("echo nameserver {server} > /etc/resolv.conf; exec sleep 1000");
        world.run_pod(&format!("apps/{name}"), "client", &script)?;
    }

    // The records come while CoreDNS runs.
    Backend::start("by name", (laptop, 7204))?;
    service(&world, "apps/laptop", "laptop", 7204)?;
    // A client in userspace mode forwards incoming connections to loopback.
    Backend::start("kubelet", ("127.0.0.1", 10250))?;
    let _edge = world.tailnet.join("edge-1", &[])?;
    world.kube.apply("Node", "edge-1", json!({"metadata": {"labels": {"tailport.dev/edge": "true"}}}))?;

    for client in ["kubeadm", "k3s"] {
        let run = |command: &[&str]| world.kubectl(&[&["--namespace=apps", "exec", client, "--"], command].concat());
        for (host, port, greeting) in [
            ("laptop", "80", "by name"),
            ("laptop.tailnet.test", "80", "by name"),
            ("edge-1", "10250", "kubelet"),
            ("node1", "10256", ""),
        ] {
            eventually(&format!("a pod reaches {host} on {client}"), || {
                let reply = run(&["nc", "-w", "3", host, port])?;
                ensure!(reply.trim() == greeting, "{reply:?}");
                Ok(())
            })?;
        }
        assert!(run(&["nslookup", "-type=a", "kubernetes.default.svc.lab.internal"])?.contains("10.96.0.1"));
        assert!(client != "k3s" || run(&["nslookup", "-type=a", "k3s-node"])?.contains("192.0.2.9"));
    }
    Ok(())
}
