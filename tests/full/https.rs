//! HTTPS with the tailnet's certificates, real clients, and Funnel. These tests share a lab that has an ACME server.

mod load;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Acme, Lab, Layout, Processes, Run, Server, eventually, throughout};
use serde_json::{Value, json};

use crate::support::web::{Reply, path, rule};
use crate::support::{Backend, World, items, options, signal, text};

static LAB: LazyLock<(World, Acme)> = LazyLock::new(|| {
    let world = World(Lab::full(&options(Server::TAILSCALE), Layout::default()).unwrap());
    let acme = world.start_acme().unwrap();
    set_policy(&world, false).unwrap();
    world
        .install(&[&acme.helm_values()[..], &["defaultGroup.allowExternalBackends=true".to_owned()]].concat())
        .unwrap();
    (world, acme)
});

/// The laptop also acts as a Funnel relay.
fn set_policy(world: &World, funnel: bool) -> Result<()> {
    let filter = json!([
        {"SrcIPs": ["*"], "DstPorts": [{"IP": "*", "Ports": {"First": 0, "Last": 65535}}]},
        {"SrcIPs": ["*"], "CapGrant": [{"Dsts": ["0.0.0.0/0", "::/0"], "CapMap": {"https://tailscale.com/cap/ingress": null}}]},
    ]);
    world.tailnet.lab_api.set(&json!({"certificates": true, "funnel": funnel, "packetFilter": filter}))
}

/// A group of its own, whose pods order from this directory.
fn add_group(world: &World, name: &str, directory: &str, spec: Value) -> Result<()> {
    add_group_with_container(world, name, directory, spec, json!({}))
}

fn add_group_with_container(
    world: &World,
    name: &str,
    directory: &str,
    mut spec: Value,
    mut container: Value,
) -> Result<()> {
    container["env"] = json!([{"name": Acme::VARIABLE, "value": directory}]);
    world.kube.apply(
        "ProxyClass",
        name,
        json!({"spec": {"statefulSet": {"pod": {"tailscaleContainer": container}}}}),
    )?;
    (spec["type"], spec["proxyClass"], spec["allowedNamespaces"]) = (json!("ingress"), json!(name), json!({}));
    spec["allowExternalBackends"] = true.into();
    world.kube.apply("ProxyGroup", name, json!({"spec": spec})).map(drop)
}

/// An Ingress as people write it for Tailscale's operator.
fn add_ingress(world: &World, host: &str, service: &str, annotations: &Value) -> Result<()> {
    let spec = json!({"tls": [{"hosts": [host]}], "defaultBackend": path("/", service)["backend"]});
    world.apply_ingress(&format!("apps/{host}"), annotations, spec)
}

/// curl with no help: it finds the host by its name.
fn curl(world: &World, acme: &Acme, host: &str, path: &str) -> Command {
    let mut curl = world.command("curl");
    curl.args(["--silent", "--show-error", "--connect-timeout", "5", "--cacert", &acme.root]);
    curl.arg(format!("https://{host}.tailnet.test{path}"));
    curl
}

fn wait_for_page(world: &World, acme: &Acme, host: &str) -> Result<Value> {
    eventually(&format!("{host} serves HTTPS"), || Reply::of(&mut curl(world, acme, host, "/"))?.seen())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn hosts_share_an_account_and_a_certificate_moves_with_its_host_and_is_renewed() -> Result<()> {
    let world = &LAB.0;
    let acme = world.start_acme_on(14001, Duration::from_mins(2))?;
    add_group(world, "short", &acme.directory, json!({"drainSeconds": 0}))?;
    world.add_web("apps/page", 8001)?;
    for host in ["one", "two"] {
        add_ingress(world, host, "page", &json!({"proxy-group": "short"}))?;
    }
    for host in ["one", "two"] {
        let headers = wait_for_page(world, &acme, host)?["headers"].take();
        assert_eq!(headers["Tailscale-User-Login"], json!(["lab@tailnet.test"]));
    }
    let account =
        |host| Ok(world.identity(host)?["data"]["acme-account.key.pem"].as_str().context("no account")?.to_owned());
    let accounts = eventually("the accounts are saved", || {
        ["one", "two"].map(account).into_iter().collect::<Result<BTreeSet<_>>>()
    })?;
    assert_eq!(accounts.len(), 1);
    let location = ["--silent", "--output", "/dev/null", "--write-out", "%{redirect_url}", "http://one/a"];
    assert_eq!(world.command("curl").args(location).run()?, "https://one.tailnet.test/a");

    let expiry = || {
        let log = String::from_utf8(curl(world, &acme, "one", "/").arg("--verbose").output()?.stderr)?;
        ensure!(log.contains("verify ok"), "{log}");
        Ok(log.lines().find(|line| line.contains("expire date")).context("no certificate")?.to_owned())
    };
    let first = expiry()?;
    world.kube.delete("Pod", &format!("tailport/{}", world.holder("one")?))?;
    world.wait_for_rollout()?;
    assert_eq!(eventually("the host answers after its move", expiry)?, first);
    assert_eq!(world.sandbox.logs("pebble-14001")?.matches("Issued certificate").count(), 2);
    // Every request must succeed, so the old certificate cannot have expired first.
    while expiry()? == first {
        thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_failed_renewal_is_reported_and_no_useless_certificate_is_ordered() -> Result<()> {
    let world = &LAB.0;
    let acme = world.start_acme_on(14006, Duration::from_secs(90))?;
    add_group(world, "failing", &acme.directory, json!({"replicas": 1}))?;
    world.add_web("apps/stale", 8016)?;
    let (group, name) = (json!({"proxy-group": "failing"}), "waiting.example.com");
    let rules = [rule(Some(name), &[path("/", "stale")])];
    world.apply_ingress(
        "apps/waiting",
        &group,
        json!({"tls": [{"hosts": [name], "secretName": "later"}], "rules": rules}),
    )?;
    world.apply_ingress(
        "apps/plain",
        &group,
        json!({"rules": [rule(Some("plain.example.com"), &[path("/", "stale")])]}),
    )?;
    world.wait_for_host("waiting", "InvalidCertificate")?;
    add_ingress(world, "stale", "stale", &group)?;
    wait_for_page(world, &acme, "stale")?;
    let (issued, pebble) = (|| world.sandbox.logs("pebble-14006"), world.sandbox.process("pebble-14006")?);
    throughout(Duration::from_secs(10), "only one certificate is ordered", || {
        ensure!(issued()?.matches("Issued certificate").count() == 1);
        Ok(())
    })?;
    signal(pebble, "KILL")?;
    world.wait_for_event("apps/stale", &["Warning RenewalFailed", "expires at 20"])?;
    Reply::of(&mut curl(world, &acme, "stale", "/"))?.seen().map(drop)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_rate_limit_is_shown_and_waited_out_even_by_a_new_pod() -> Result<()> {
    let (world, acme) = &*LAB;
    let limiter = world.add_web("apps/limiter", 8002)?;
    add_group(world, "limited", &format!("http://{limiter}/acme?{}", acme.directory), json!({"replicas": 1}))?;
    add_ingress(world, "late", "limiter", &json!({"proxy-group": "limited"}))?;
    world.wait_for_event("apps/late", &["Warning CertificateRateLimited", "ends at 20", "too many certificates"])?;
    world.replace_pod("tailport-limited-0")?;
    wait_for_page(world, acme, "late")?;
    assert_eq!(world.sandbox.logs("web-apps-limiter")?.matches("refused an order").count(), 1);
    world.wait_for_host("late", "Serving").map(drop)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn git_grpc_and_websocket_clients_work() -> Result<()> {
    let (world, acme) = &*LAB;
    let repositories = world.sandbox.path("git").display().to_string();
    let script = "git init -q project; cd project; head -c 3000000 /dev/urandom > file; git add file
                  git -c user.name=lab -c user.email=lab@tailnet.test commit -qm first";
    fs::create_dir(&repositories)?;
    world.command("sh").current_dir(&repositories).args(["-ec", script]).run()?;
    world.start_web("apps/git-web", &json!({"port": 8003}), &["-git", &repositories, "serve"])?;
    world.start_web("apps/git-ssh", &json!({"port": 8004}), &["-git", &repositories, "serve-ssh"])?;
    world.add_web("apps/chat", 8005)?;
    let etcd = format!("http://{}", world.add_web_service("apps/etcd", &json!({"port": 8006}))?);
    let mut server = world.command("etcd");
    server
        .args(["--listen-client-urls", &etcd, "--advertise-client-urls", &etcd, "--data-dir"])
        .arg(world.sandbox.path("grpc"));
    world.sandbox.daemon("grpc", &mut server)?;
    let lines = json!({
        "git.443": "git-web:8003::HTTPS", "git.22": "git-ssh:8004", "git.2379": "etcd:8006::HTTPS", "git.8443": "chat:web::HTTPS",
    });
    world.apply_team_routes("apps/routes", lines)?;

    for (name, url) in [("https", "https://git.tailnet.test/project/.git"), ("ssh", "ssh://git.tailnet.test/project")] {
        let mut git = world.command("git");
        git.env("GIT_SSL_CAINFO", &acme.root).args(["clone", "--quiet", url]).arg(world.sandbox.path(name));
        git.env(
            "GIT_SSH_COMMAND",
            "ssh -F none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ConnectTimeout=5",
        );
        eventually(&format!("git clones {url}"), || git.run())?;
        assert!(fs::read(world.sandbox.path(name).join("file"))? == fs::read(format!("{repositories}/project/file"))?);
    }

    let etcdctl = |arguments: &[&str]| {
        let mut etcdctl = world.command("etcdctl");
        etcdctl.args(["--endpoints=https://git.tailnet.test:2379", "--cacert", &acme.root]).args(arguments);
        etcdctl
    };
    eventually("a gRPC call works", || etcdctl(&["put", "key", "first"]).run())?;
    let mut watch = etcdctl(&["watch", "--rev=1", "key"]).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map_while(Result::ok);
    assert!(lines.any(|line| line == "first"));
    etcdctl(&["put", "key", "second"]).run()?;
    assert!(lines.any(|line| line == "second"));
    watch.kill()?;
    // A gRPC error is in the trailers.
    assert!(etcdctl(&["get", "--rev=99", "key"]).run().unwrap_err().to_string().contains("future revision"));

    let mut client = world.command("lab-web");
    client.env("SSL_CERT_FILE", &acme.root).args(["websocket", "wss://git.tailnet.test:8443/websocket"]);
    assert_eq!(eventually("a WebSocket echoes", || client.run())?, "hello\n");
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn bodies_stream_and_an_allow_list_holds_for_udp() -> Result<()> {
    let (world, acme) = &*LAB;
    add_group(world, "bulk", &acme.directory, json!({"replicas": 1}))?;
    world.add_web("apps/files", 8007)?;
    add_ingress(world, "files", "files", &json!({"proxy-group": "bulk"}))?;
    wait_for_page(world, acme, "files")?;
    let (pod, file) = (Processes::of_pods(|pod| pod == "tailport-bulk-0")?, world.sandbox.path("zeros"));
    let (before, bytes) = (pod.peak_mib()?, 150_000_000);
    File::create(&file)?.set_len(bytes)?;
    let seen = curl(world, acme, "files", "/upload").arg("--upload-file").arg(&file).run()?;
    assert_eq!(serde_json::from_str::<Value>(&seen)?["length"], bytes);
    // The client is slower than the backend, so a proxy that read ahead would hold the rest.
    let mut download = curl(world, acme, "files", &format!("/zeros?{bytes}"));
    download.args(["--limit-rate", "15M", "--output", "/dev/null", "--write-out", "%{size_download}"]);
    assert_eq!(download.run()?, bytes.to_string());
    let growth = pod.peak_mib()? - before;
    assert!(growth < 50.0, "the pod grew by {growth} MiB");

    Backend::start("echo", (world.outside_address(), 8008))?;
    world.add_service_to_laptop("echo", 8008)?;
    let allow = |list: &str| {
        let annotations =
            json!({"tailport.dev/expose": "true", "tailport.dev/proxy-group": "bulk", "tailport.dev/allow": list});
        world.annotate("Service", "data/echo", annotations)
    };
    allow("lab@tailnet.test")?;
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    socket.connect((world.wait_until_serving("data-echo")?.addresses[0], 8008))?;
    let echoes = |expected: bool| {
        ensure!(socket.send(b"ping").and_then(|_| socket.recv(&mut [0; 4])).is_ok() == expected);
        Ok(())
    };
    eventually("the listed user gets an answer", || echoes(true))?;
    allow("ada@tailnet.test")?;
    eventually("the session ends", || echoes(false))?;
    throughout(Duration::from_secs(3), "no new session starts", || echoes(false))
}

/// Asks a host's peer API to take a client from the internet, as Tailscale's relays do.
fn relay_to(world: &World, host: &str, client: &str) -> Result<TcpStream> {
    let status = world.laptop.status()?;
    let name = format!("{host}.tailnet.test");
    let peer = status["Peer"].as_object().unwrap().values().find(|peer| text(&peer["DNSName"]).starts_with(&name));
    let api = text(items(&peer.context("no peer")?["PeerAPIURL"]).next().context("no peer API")?)
        .trim_start_matches("http://");
    let mut stream = world.laptop.connect_to(api.parse()?)?;
    let headers = format!("Host: {api}\r\nTailscale-Ingress-Src: {client}\r\nTailscale-Ingress-Target: {name}:443\r\n");
    write!(stream, "POST /v0/ingress HTTP/1.1\r\n{headers}Content-Length: 0\r\n\r\n")?;
    let mut reply = [0; b"HTTP/1.1 101 Switching Protocols\r\n\r\n".len()];
    stream.read_exact(&mut reply)?;
    ensure!(reply.starts_with(b"HTTP/1.1 101"), "{}", String::from_utf8_lossy(&reply));
    Ok(stream)
}

fn through_funnel(world: &World, acme: &Acme, path: &str, client: &str) -> Result<Reply> {
    let (mut to_host, listener) = (relay_to(world, "public", client)?, TcpListener::bind("127.0.0.1:0")?);
    let address: SocketAddr = listener.local_addr()?;
    thread::spawn(move || {
        let mut to_curl = listener.accept()?.0;
        let (mut from_curl, mut from_host) = (to_curl.try_clone()?, to_host.try_clone()?);
        thread::spawn(move || io::copy(&mut from_host, &mut to_curl));
        io::copy(&mut from_curl, &mut to_host)
    });
    let forged = ["--header", "Tailscale-User-Login: root", "--connect-to", &format!("::{address}")];
    Reply::of(curl(world, acme, "public", path).args(forged))
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn funnel_opens_only_its_own_routes_and_carries_no_identity() -> Result<()> {
    let (world, acme) = &*LAB;
    add_group(world, "funnel", &acme.directory, json!({"replicas": 1}))?;
    world.add_web("apps/site", 8009)?;
    let inner = json!({"tls": [{"hosts": ["public"]}], "rules": [rule(None, &[path("/inner", "site")])]});
    world.apply_ingress("apps/inner", &json!({"proxy-group": "funnel"}), inner)?;
    add_ingress(world, "public", "site", &json!({"proxy-group": "funnel", "funnel": "true"}))?;
    world.wait_for_event("apps/public", &["Warning NotAllowed", "spec.allowFunnel"])?;
    world.wait_for_host("public", "Serving")?;
    let closed = || {
        let refusal = relay_to(world, "public", "203.0.113.7:1234").err().context("it is open")?;
        ensure!(refusal.to_string().contains("Connection refused"), "{refusal}");
        Ok(())
    };
    eventually("the peer API of a host without Funnel is closed", closed)?;

    world.kube.patch("ProxyGroup", "funnel", &json!({"spec": {"allowFunnel": true}}))?;
    world.wait_for_event("apps/public", &["Warning FunnelUnavailable", "node attribute"])?;
    set_policy(world, true)?;
    // The relay's word for the client's address must not lend it the identity of a device.
    let client = format!("{}:1234", text(&world.laptop.status()?["TailscaleIPs"][0]));
    for client in ["203.0.113.7:1234", &client] {
        let seen = eventually("the internet gets through", || through_funnel(world, acme, "/", client)?.seen())?;
        let ours: Vec<_> =
            seen["headers"].as_object().unwrap().keys().filter(|name| name.starts_with("Tailscale")).collect();
        assert_eq!(ours, ["Tailscale-Funnel-Request"]);
        assert_eq!(seen["headers"]["X-Forwarded-For"], json!([client.trim_end_matches(":1234")]));
        assert_eq!(through_funnel(world, acme, "/inner", client)?.status, 403);
    }
    assert_eq!(wait_for_page(world, acme, "public")?["headers"]["Tailscale-User-Login"], json!(["lab@tailnet.test"]));

    world.replace_pod("tailport-funnel-0")?;
    eventually("Funnel works after a restart", || through_funnel(world, acme, "/", &client)?.seen())?;
    add_ingress(world, "public", "site", &json!({"proxy-group": "funnel"}))?;
    eventually("the peer API is closed again", closed)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn the_replicas_of_a_tailscale_service_share_one_order() -> Result<()> {
    let world = &LAB.0;
    let acme = world.start_acme_on(14005, Duration::from_hours(24))?;
    add_group(world, "many", &acme.directory, json!({"publishAs": "Service", "drainSeconds": 0}))?;
    world.add_web("apps/published", 8015)?;
    add_ingress(world, "published", "published", &json!({"proxy-group": "many"}))?;
    for replica in ["tailport-many-0", "tailport-many-1"] {
        assert_eq!(wait_for_page(world, &acme, "published")?["headers"]["Tailscale-User-Login"][0], "lab@tailnet.test");
        world.wait_for_host("published", "Serving")?;
        world.replace_pod(replica)?;
    }
    wait_for_page(world, &acme, "published")?;
    assert_eq!(world.sandbox.logs("pebble-14005")?.matches("Issued certificate").count(), 1);
    world.kube.delete("Ingress", "apps/published")
}
