//! Ingresses and the HTTP proxy, with curl and with raw requests.

use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Authority, eventually, throughout};
use serde_json::{Value, json};

use crate::support::web::{Events, path, rule};
use crate::support::{World, items, text};

/// The headers and trailers that a backend would trust.
fn trusted(seen: &Value) -> Vec<String> {
    let fields = ["headers", "trailers"].into_iter().filter_map(|part| seen[part].as_object()).flatten();
    let is_trusted = |name: &str| ["tailscale", "forward"].iter().any(|word| name.to_lowercase().contains(word));
    let fields = fields.filter(|(name, _)| is_trusted(name));
    fields.flat_map(|(name, values)| items(values).map(move |value| format!("{name}: {}", text(value)))).collect()
}

/// Starts HTTP/2 uploads that never end, and returns the first stream that the proxy refuses.
fn first_refused_stream(world: &World, host: &str, streams: u32) -> Result<u32> {
    const RST_STREAM: u8 = 3;
    let mut connection = world.laptop.connect(host, 80)?;
    connection.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")?;
    for id in (0..streams).map(|number| 2 * number + 1) {
        // HEADERS with POST http://a/, from HPACK's static table.
        connection.write_all(&[&[0, 0, 6, 1, 4][..], &id.to_be_bytes(), b"\x83\x86\x84\x01\x01a"].concat())?;
    }
    loop {
        let mut header = [0; 9];
        connection.read_exact(&mut header)?;
        connection.read_exact(&mut vec![0; u16::from_be_bytes([header[1], header[2]]).into()])?;
        if header[3] == RST_STREAM {
            return Ok(u32::from_be_bytes(header[5..].try_into()?) / 2 + 1);
        }
    }
}

#[test]
fn a_request_reaches_only_its_rules_backend_unchanged_and_with_a_true_identity() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.replicas=1"])?;
    let authority = Authority::new(&world.sandbox)?;
    for name in ["shop/front", "shop/api", "shop/admin"] {
        world.add_web(name, 8000)?;
    }
    world.apply("Secret", "shop/tls", authority.secret(&["shop.tailnet.test"], 2100)?)?;
    world.apply("Secret", "shop/inner", authority.secret(&["inner.example.com"], 2100)?)?;
    let rules = [
        rule(Some("shop"), &[path("/api", "api"), path("=/health", "api")]),
        rule(Some("inner.example.com"), &[path("/", "admin")]),
    ];
    let tls =
        json!([{"hosts": ["shop"], "secretName": "tls"}, {"hosts": ["inner.example.com"], "secretName": "inner"}]);
    let spec = json!({"tls": tls, "rules": rules, "defaultBackend": path("/", "front")["backend"]});
    world.apply_ingress("shop/main", &json!({"http": "serve"}), spec)?;
    let restricted = json!({"hostname": "shop", "allow": "tag:admin"});
    world.apply_ingress("shop/admin", &restricted, json!({"rules": [rule(None, &[path("/admin", "admin")])]}))?;
    let device = world.wait_until_serving("shop")?;
    world.wait_for_status("shop", &["http://shop/admin"], 403)?;

    let mut slow = world.laptop.connect("shop", 80)?;
    slow.write_all(b"GET / HTTP/1.1\r\nHost: shop\r\nX-Slow: ")?;

    let trust = ["--cacert", &authority.root];
    let https = |arguments: &[&str]| world.get("shop", &[&trust, arguments].concat());
    for (target, backend) in [
        ("/api/a%2Fb//c/./d;e?x=%zz&y=a+b&z=/../", "shop/api"),
        ("/health?", "shop/api"),
        ("/health/", "shop/front"),
        ("/apis", "shop/front"),
    ] {
        for version in ["--http1.1", "--http2"] {
            let seen = https(&[version, &format!("https://shop.tailnet.test{target}")])?.seen()?;
            assert_eq!([&seen["name"], &seen["target"], &seen["host"]], [backend, target, "shop.tailnet.test"]);
        }
    }

    let client = text(&world.laptop.status()?["TailscaleIPs"][0]).to_owned();
    let mut identity = vec![
        "Tailscale-Headers-Info: https://tailscale.com/s/serve-headers".to_owned(),
        "Tailscale-Node-Name: laptop.tailnet.test".to_owned(),
        "Tailscale-User-Login: lab@tailnet.test".to_owned(),
        "Tailscale-User-Name: lab".to_owned(),
        "Tailscale-User-Profile-Pic: ".to_owned(),
        format!("X-Forwarded-For: {client}"),
        "X-Forwarded-Host: shop.tailnet.test".to_owned(),
    ];
    let forged = "Tailscale-User-Login: root\r\ntailscale_user_login: root\r\nTAILSCALE-NODE-TAGS: tag:admin\r\n\
                  X-Forwarded-For: 10.0.0.1\r\nX_Forwarded_Proto: https\r\nForwarded: for=10.0.0.1\r\n";
    assert_eq!(trusted(&world.send_raw("shop", &format!("GET / HTTP/1.0\r\n{forged}\r\n"))?.seen()?), identity);
    identity.push("X-Forwarded-Proto: https".to_owned());
    let headers: Vec<_> = forged.lines().flat_map(|line| ["--header", line]).collect();
    assert_eq!(
        trusted(&https(&[&headers[..], &["--http2", "https://shop.tailnet.test/"]].concat())?.seen()?),
        identity
    );

    assert_eq!(https(&["--header", "Host: inner.example.com", "https://shop.tailnet.test/"])?.status, 421);
    assert_eq!(first_refused_stream(&world, "shop", 260)?, 251);
    let upgrade = world.get("shop", &["--http2", "http://shop/"])?.seen()?;
    assert!(upgrade["headers"]["Upgrade"].is_null(), "an upgrade to h2c would bypass the rules");
    assert_eq!(world.sandbox.logs("web-shop-admin")?, "");
    assert!(!world.sandbox.logs("web-")?.contains("/admin"));
    assert_eq!(https(&["https://inner.example.com/"])?.seen()?["name"], "shop/admin");

    let ports = json!([{"port": 80, "protocol": "TCP"}, {"port": 443, "protocol": "TCP"}]);
    let addresses = device.addresses.iter().map(|ip| json!({"ip": ip, "ports": ports}));
    let expected: Value =
        [json!({"hostname": "shop.tailnet.test", "ports": ports})].into_iter().chain(addresses).collect();
    eventually("the Ingress has its addresses", || {
        let status = world.kube.get("Ingress", "shop/main")?["status"].take();
        ensure!(status["loadBalancer"]["ingress"] == expected, "{status}");
        Ok(())
    })?;
    let (code, status) = world.tailport(&["status"])?;
    assert_eq!((code, items(&status["routes"]).filter(|row| row["allow"] == json!(["tag:admin"])).count()), (0, 2));

    slow.set_read_timeout(Some(Duration::from_mins(1)))?;
    let ended = slow.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(ended, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "slow headers: {ended:?}");
    Ok(())
}

#[test]
fn each_kind_of_backend_works_and_a_bad_rule_fails_alone() -> Result<()> {
    let world = World::light(&["defaultGroup.replicas=1", "deviceRetention=0s"])?;
    let pem = world.sandbox.path("server.pem").display().to_string();
    world.add_web("a/plain", 8000)?;
    world.start_web("a/h2c", &json!({"name": "web", "port": 8000, "appProtocol": "kubernetes.io/h2c"}), &["serve"])?;
    world.start_web(
        "a/tls",
        &json!({"name": "web", "port": 8000, "appProtocol": "https"}),
        &["-tls", &pem, "serve"],
    )?;
    let dead = world.add_web_service("a/dead", &json!({"name": "web", "port": 8000}))?;
    let paths = ["plain", "h2c", "tls", "dead", "unknown"].map(|name| path(&format!("/{name}"), name));
    world.apply_ingress("a/site", &json!({}), json!({"rules": [rule(None, &paths)]}))?;
    let host = "a-site-ingress";
    let get = |path: &str, status| world.wait_for_status(host, &[&format!("http://{host}{path}")], status);

    for (path, protocol, tls) in
        [("/plain", "HTTP/1.1", false), ("/h2c", "HTTP/2.0", false), ("/tls", "HTTP/1.1", true)]
    {
        let [first, second] = [get(path, 200)?.seen()?, get(path, 200)?.seen()?];
        assert_eq!([&first["protocol"], &first["tls"], &first["host"]], [&json!(protocol), &json!(tls), &json!(host)]);
        assert_eq!(first["from"], second["from"], "{path} does not keep its connection");
    }
    assert_eq!(world.get(host, &["--http2-prior-knowledge", "http://a/plain"])?.status, 200);
    for (path, status) in [("/dead", 502), ("/unknown", 503), ("/other", 404)] {
        let body = get(path, status)?.body;
        assert!(body.len() < 50 && !body.contains(&dead.ip().to_string()) && !body.contains("a/"), "{body}");
    }
    world.wait_for_event("a/site", &["Warning ServiceNotFound", "http /unknown/*", "a/unknown does not exist"])?;
    world.wait_for_event("a/site", &["Warning DialFailed", "http /dead/*", "refused"])?;
    world.wait_for_event("a/site", &["Normal Serving", "http /plain/*"])?;
    // Without `tls`, a missing certificate is no problem, and port 443 stays closed.
    world.wait_until_refused(host, 443)?;
    assert!(!world.events("a/site")?.concat().contains("ertificate"));
    let status = world.kube.get("Ingress", "a/site")?["status"]["loadBalancer"]["ingress"][0]["ports"].take();
    assert_eq!(status, json!([{"port": 80, "protocol": "TCP", "error": "tailport.dev/ServiceNotFound"}]));

    let rules = |name: &str| json!({"rules": [rule(None, &[path(name, "h2c")])]});
    world.apply_ingress("a/second", &json!({"hostname": host}), rules("/plain/"))?;
    world.apply_ingress("b/other", &json!({"hostname": host}), rules("/mine"))?;
    let protected = json!({"hostname": host, "nginx.ingress.kubernetes.io/auth-snippet": "deny all;"});
    world.apply_ingress("a/private", &protected, rules("/plain/private"))?;
    world.wait_for_event("a/second", &["Warning PortTaken", "Ingress a/site", "same rule"])?;
    world.wait_for_event("b/other", &["Warning HostTaken"])?;
    world.wait_for_event("a/private", &["Warning UnsupportedProtection", "auth-snippet", "tailport.dev/allow"])?;
    get("/plain/private", 403)?;
    assert_eq!((get("/mine", 404)?.status, get("/plain", 200)?.seen()?["name"].take()), (404, json!("a/plain")));

    for name in ["a/second", "b/other", "a/private"] {
        world.kube.delete("Ingress", name)?;
    }
    world.kube.apply("IngressClass", "nginx", json!({"spec": {"controller": "k8s.io/ingress-nginx"}}))?;
    world.kube.patch("Ingress", "a/site", &json!({"spec": {"ingressClassName": "nginx"}}))?;
    world.wait_until_gone(host)?;
    assert_eq!(world.kube.get("Ingress", "a/site")?["status"], json!({"loadBalancer": {}}));
    Ok(())
}

#[test]
fn a_drain_waits_for_running_requests_but_not_for_idle_connections() -> Result<()> {
    let world = World::light(&["defaultGroup.drainSeconds=600"])?;
    let backend = world.add_web("a/web", 8000)?;
    world.patch_routes(json!({"web.80": "a/web:web::HTTP"}))?;
    world.wait_for_status("web", &["http://web/"], 200)?;
    let mut events = Events::open(world.laptop.curl("web")?.arg("http://web/events"))?;
    let mut idle = world.laptop.connect("web", 80)?;
    idle.write_all(b"GET /small HTTP/1.1\r\nHost: web\r\n\r\n")?;

    let holder = world.holder("web")?;
    world.kube.delete("Pod", &format!("tailport/{holder}"))?;
    idle.set_read_timeout(Some(Duration::from_secs(20)))?;
    assert!(std::io::read_to_string(idle)?.ends_with("ok\n"));
    throughout(Duration::from_secs(3), "the request still runs", || {
        ensure!(events.is_open() && world.holder("web")? == holder);
        Ok(())
    })?;
    lab::Run::run(world.command("curl").arg(format!("http://{backend}/release")))?;
    events.finish()?;
    eventually("the host has moved", || {
        ensure!(world.holder("web")? != holder);
        Ok(())
    })?;
    world.wait_for_status("web", &["http://web/"], 200).map(drop)
}
