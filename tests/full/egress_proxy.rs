//! Egress Services with a device of their own, and those that lead to the whole tailnet.

use std::fs;
use std::io::{Read, Write, read_to_string};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Run, eventually};
use serde_json::{Value, json};

use crate::WORLD;
use crate::support::{Backend, Session, World, condition, signal, text};

const READY: &str = "tailport.dev/Ready";

/// The annotations' keys get tailport's prefix. The laptop may use the Service, unless they say otherwise.
fn add_egress(world: &World, name: &str, port: u16, annotations: &Value) -> Result<SocketAddr> {
    world.kube.apply("ProxyClass", "subnets", json!({"spec": {"tailscale": {"acceptRoutes": true}}}))?;
    let tenants = json!([{"namespaceSelector": {}, "tags": ["tag:db", "tag:k8s"]}]);
    world.apply_group(
        "teams",
        json!({"type": "egress", "allowedNamespaces": {}, "proxyClass": "subnets", "tenants": tenants}),
    )?;
    let mut all = json!({"tailport.dev/proxy-group": "teams", "tailport.dev/allow-from": "*"});
    for (key, value) in annotations.as_object().unwrap() {
        all[format!("tailport.dev/{key}")] = value.clone();
    }
    let service =
        world.apply("Service", name, json!({"metadata": {"annotations": all}, "spec": {"ports": [{"port": port}]}}))?;
    Ok(SocketAddr::new(text(&service["spec"]["clusterIP"]).parse()?, port))
}

fn dial(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, Duration::from_secs(2))?;
    stream.set_read_timeout(Some(Duration::from_secs(15)))?;
    Ok(stream)
}

/// The error is the status line.
fn tunnel(proxy: SocketAddr, target: &str) -> Result<TcpStream> {
    let (mut stream, mut reply) = (dial(proxy)?, [0; 19]);
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes())?;
    stream.read_exact(&mut reply)?;
    ensure!(&reply == b"HTTP/1.1 200 OK\r\n\r\n", "{}", String::from_utf8_lossy(&reply));
    Ok(stream)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_team_dials_from_its_own_device_which_survives_a_move_and_a_refusal() -> Result<()> {
    let world = WORLD.read();
    let listener = TcpListener::bind((world.tailnet.device("laptop")?.addresses[0], 7210))?;
    let settings = json!({"tailnet-target": "laptop", "tags": "Tag:DB"});
    let services =
        [add_egress(&world, "sales/one", 7210, &settings)?, add_egress(&world, "sales/two", 7210, &settings)?];
    let device = world.wait_until_serving("sales-egress-db")?;
    assert_eq!(device.tags, ["tag:db"]);
    let check = || {
        for service in services {
            let _client = eventually("the Service connects", || {
                let mut client = dial(service)?;
                client.set_read_timeout(Some(Duration::from_millis(500)))?;
                ensure!(client.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
                Ok(client)
            })?;
            assert_eq!(listener.accept()?.1.ip(), device.addresses[0]);
        }
        anyhow::Ok(())
    };
    check()?;
    world.replace_pod(&world.holder("sales-egress-db")?)?;
    check()?;

    add_egress(
        &world,
        "rivals/one",
        7210,
        &json!({"tailnet-target": "laptop", "tags": "tag:db", "hostname": "sales-egress-db"}),
    )?;
    world.wait_for_reason("Service", "rivals/one", READY, "HostTaken")?;
    for (service, tags, reason) in
        [("sales/one", "tag:web", "NotAllowed"), ("sales/two", "tag:d b", "InvalidAnnotation")]
    {
        world.annotate("Service", service, json!({"tailport.dev/tags": tags}))?;
        world.wait_for_reason("Service", service, READY, reason)?;
    }
    eventually("the device is kept, and nothing passes", || {
        ensure!(
            text(&world.host("sales-egress-db")?["spec"]["keptBecause"]).contains("refused")
                && dial(services[0]).is_err()
        );
        Ok(())
    })?;
    for service in ["sales/one", "sales/two"] {
        world.annotate("Service", service, json!({"tailport.dev/tags": "tag:db"}))?;
    }
    check()
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_team_that_is_handed_a_device_never_dials_with_its_old_tags_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    let listener = TcpListener::bind((world.tailnet.device("laptop")?.addresses[0], 7217))?;
    let settings = |tags| json!({"tailnet-target": "laptop", "tags": tags, "hostname": "handed"});
    let hand_to =
        |owner| world.annotate("ConfigMap", "tailport/tcp-services", json!({"owner.tailport.dev/handed": owner}));
    add_egress(&world, "givers/one", 7217, &settings("tag:db"))?;
    let device = world.wait_until_serving("handed")?;
    let service = add_egress(&world, "takers/one", 7217, &settings("tag:k8s"))?;

    world.tailnet.lab_api.inject(&json!([{"match": "POST /api/.*/tags", "status": 500}]))?;
    hand_to(Some("takers"))?;
    let while_failing = eventually("the new owner waits for the tags", || {
        let host = world.host("handed")?;
        let (proxy, ready) =
            (&host["status"]["proxy"], condition(&world.kube.get("Service", "takers/one")?, READY).clone());
        ensure!(host["spec"]["owner"] == "takers" && proxy["observedGeneration"] == host["metadata"]["generation"]);
        ensure!(proxy["egress"].is_null() && text(&ready["message"]).contains("still has tag:db"), "{proxy} {ready}");
        ensure!(dial(service).is_err());
        Ok(())
    });
    world.tailnet.lab_api.clear_faults()?;
    while_failing?;

    world.wait_for_reason("Service", "takers/one", READY, "Serving")?;
    let _client = eventually("the new owner connects", || dial(service))?;
    assert_eq!(listener.accept()?.1.ip(), device.addresses[0]);
    assert_eq!(world.tailnet.device("handed")?.tags, ["tag:k8s"]);
    world.wait_for_reason("Service", "givers/one", READY, "HostTaken")?;
    hand_to(None).map(drop)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn stock_clients_reach_the_whole_tailnet_and_nothing_else() -> Result<()> {
    let world = WORLD.read();
    let (laptop, repositories) = (world.tailnet.device("laptop")?.addresses[0], world.sandbox.path("proxied"));
    fs::create_dir(&repositories)?;
    let script = "git init -q project; cd project; echo hello > file; git add file; git -c user.name=lab -c user.email=lab@tailnet.test commit -qm first";
    world.command("sh").current_dir(&repositories).args(["-ec", script]).run()?;
    for (port, command) in [(7211, "serve"), (7212, "serve-ssh")] {
        let mut server = world.command("lab-web");
        world
            .sandbox
            .daemon(command, server.arg("-git").arg(&repositories).args([command, &format!("{laptop}:{port}")]))?;
    }
    world.sandbox.daemon("plain", world.command("lab-web").args(["serve", &format!("{laptop}:7216")]))?;
    let proxy = add_egress(&world, "sales/all", 1080, &json!({"tailnet-target": "*"}))?;
    let run = |variables: &str, command: &str| {
        world.command("sh").current_dir(&repositories).args(["-ec", &format!("{variables} {command}")]).run()
    };
    let ssh = format!(
        "ssh -F none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o 'ProxyCommand=nc.openbsd -x {proxy} %h %p'"
    );
    let python = "/usr/bin/python3 -c 'import urllib.request as u; u.urlopen(\"http://laptop:7216/\").read()'";
    for (variables, command) in [
        (format!("ALL_PROXY=socks5h://{proxy}"), "curl -sSfm5 http://laptop:7216/"),
        (format!("ALL_PROXY=socks5://{proxy}"), &format!("curl -sSfm5 http://{laptop}:7216/")),
        (format!("ALL_PROXY=http://{proxy}"), "curl -sSfm5 --proxytunnel http://Laptop.tailnet.test.:7216/"),
        (
            format!("http_proxy=http://{proxy}"),
            "curl -sSfm5 --data x http://laptop:7216/ http://laptop.tailnet.test:7216/",
        ),
        (format!("http_proxy=http://{proxy}"), python),
        (format!("ALL_PROXY=socks5h://{proxy}"), "git clone -q http://laptop:7211/project/.git by-http"),
        (format!("GIT_SSH_COMMAND=\"{ssh}\""), "git clone -q ssh://laptop:7212/project by-ssh"),
    ] {
        eventually(command, || run(&variables, command))?;
    }

    let listener = TcpListener::bind((laptop, 7213))?;
    let (client, (server, from)) = (tunnel(proxy, "laptop:7213")?, listener.accept()?);
    assert_ne!(from.ip(), laptop);
    for (mut from, to) in [(&client, &server), (&server, &client)] {
        from.write_all(b"all of it").and_then(|()| from.shutdown(Shutdown::Write))?;
        assert_eq!(read_to_string(to)?, "all of it");
    }

    Backend::start("off the tailnet", (world.outside_address(), 7214))?;
    let outside = format!("{}:7214", world.outside_address());
    for (target, status) in [
        ("127.0.0.1:8080", "403"),
        ("[::ffff:127.0.0.1]:8080", "403"),
        (&outside, "403"),
        ("localhost:8080", "502"),
        ("laptop:1", "502"),
        ("laptop", "400"),
    ] {
        let refusal = tunnel(proxy, target).unwrap_err().to_string();
        assert!(refusal.contains(status), "{target}: {refusal}");
    }
    assert!(
        run("", &format!("curl -sSm5 -x socks5h://{proxy} http://laptop:1/")).unwrap_err().to_string().contains("(5)")
    );
    let mut slow = dial(proxy)?;
    slow.write_all(b"CONNECT laptop")?;
    assert!(read_to_string(slow)?.starts_with("HTTP/1.1 400"));
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn names_behind_a_router_and_an_exit_node_work_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    let (laptop, internet) = (world.tailnet.device("laptop")?.addresses[0], "198.51.100.7:7215");
    Backend::start("far away", (world.outside_address(), 7215))?;
    ["10.205.0.0/24", "198.51.100.7"].into_iter().try_for_each(|range| world.add_network(range))?;
    let spec = json!({"hostname": "way-out", "exitNode": true, "subnetRouter": {"advertiseRoutes": ["10.205.0.0/24", "fd7a:115c:a1e0:b1a:0:9::/96"]}});
    world.kube.apply("Connector", "way-out", json!({"spec": spec}))?;
    let records = world.sandbox.write("office-hosts", "10.205.0.1 db.office.test\n127.0.0.1 loop.office.test\n")?;
    let corefile = world
        .sandbox
        .write("office-dns", format!(".:5353 {{\nbind {laptop}\nhosts {records} {{\nttl 1\nreload 1s\n}}\n}}\n"))?;
    let dns = world.sandbox.daemon("office-dns", world.command("coredns").args(["-conf", &corefile]))?;
    world
        .tailnet
        .lab_api
        .set(&json!({"taggedPeers": true, "SplitDNS": {"office.test": [format!("{laptop}:5353")]}}))?;

    let named = add_egress(&world, "sales/managed", 7215, &json!({"tailnet-target": "db.office.test"}))?;
    let mut open = eventually("the name leads behind the router", || Session::open(dial(named)?))?;
    let proxy = add_egress(&world, "sales/world", 1080, &json!({"tailnet-target": "*", "exit-node": "way-out"}))?;
    for target in [internet, "db.office.test:7215", "10-205-0-1-via-9:7215"] {
        assert_eq!(eventually(target, || Session::open(tunnel(proxy, target)?))?.greeting, "far away");
    }
    assert!(tunnel(proxy, "loop.office.test:8080").unwrap_err().to_string().contains("403"));
    world.sandbox.write("cluster-hosts", "198.51.100.7 www.example.test\n")?;
    eventually("the exit node resolves other names", || Session::open(tunnel(proxy, "www.example.test:7215")?))?;

    world.sandbox.write("office-hosts", "10.206.0.1 db.office.test\n")?;
    world.wait_for_reason("Service", "sales/managed", READY, "TargetUnreachable")?;
    open.echo()?;

    world.kube.delete("Connector", "way-out")?;
    assert!(world.wait_for_reason("Service", "sales/world", READY, "TargetUnreachable")?.contains("exit node"));
    assert!(tunnel(proxy, internet).is_err());
    signal(dns, "TERM")?;
    world.tailnet.lab_api.set(&json!({"taggedPeers": false, "SplitDNS": {"office.test": null}}))
}
