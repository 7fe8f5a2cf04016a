//! What every source's requests have in common: their framing, their names and their identity headers.

use super::Who::{Internet, Member};
use super::*;

/// Each kind of source serves `a/app` on ports 80 and 443 of its own host.
async fn every_source() -> (Hosts, [&'static str; 4]) {
    let capability = json!({"app-capabilities": "example.com/cap/a"});
    let exposed = annotated(annotated(service("a/app"), "https", "80"), "http", "serve");
    let objects = [
        lines("lines", &capability, &json!({"line.80": "app:80::HTTP", "line.443": "app:80::HTTPS"})),
        annotated(exposed, "app-capabilities", "example.com/cap/a"),
        annotated(ingress("site", &capability, &["/ app"]), "hostname", "web"),
        gateway(&capability),
        route("site", &json!({}), "/", "app"),
    ];
    (Hosts::serving(&objects).await, ["line", "a-app", "web", "gw"])
}

#[tokio::test]
async fn a_backend_gets_the_target_unchanged_and_only_the_proxys_word_on_the_caller() {
    let forged = "Tailscale-User-Login: root\r\ntailscale_user_login: root\r\nTAILSCALE-NODE-TAGS: tag:admin\r\n\
                  X-Forwarded-For: 10.0.0.1\r\nX_Forwarded_Proto: https\r\nForwarded: for=10.0.0.1\r\n";
    let (hosts, names) = every_source().await;
    for host in names {
        let request = format!(
            "POST /a%2Fb//c/./d;e?x=%zz&z=/../ HTTP/1.1\r\nHost: {host}\r\n{forged}\
             Connection: close, Tailscale-User-Login, X-Forwarded-For, Host\r\n\
             Trailer: Tailscale-User-Login, X-Sum\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n{forged}X-Sum: 1\r\n\r\n"
        );
        let seen = send(hosts.connect(Member, host, 80, "").await, &request).await.seen;
        let expected = json!([
            format!("host: {host}"),
            r#"tailscale-app-capabilities: {"example.com/cap/a":null}"#,
            "tailscale-headers-info: https://tailscale.com/s/serve-headers",
            "tailscale-node-name: laptop",
            "tailscale-user-login: ada@example.com",
            "tailscale-user-name: ",
            "tailscale-user-profile-pic: ",
            "trailer: Tailscale-User-Login, X-Sum",
            "transfer-encoding: chunked",
            "x-forwarded-for: 100.64.0.2",
            format!("x-forwarded-host: {host}"),
            "x-real-ip: 100.64.0.2",
            "x-sum: 1",
        ]);
        assert_eq!((&seen["target"], &seen["headers"]), (&json!("/a%2Fb//c/./d;e?x=%zz&z=/../"), &expected));
        let over_tls =
            hosts.get_with(Member, host, &format!("https://{host}.tail.test/"), forged).await.seen.to_string();
        assert!(over_tls.contains("x-forwarded-proto: https") && !over_tls.contains("root"), "{over_tls}");
    }
}

#[tokio::test]
async fn each_source_on_a_port_has_its_own_capabilities_and_funnel_has_no_identity() {
    let first = ingress("one", &json!({"hostname": "web", "app-capabilities": "example.com/cap/a"}), &["/ app"]);
    let second = ingress("two", &json!({"hostname": "web", "funnel": "true"}), &["/two other"]);
    let hosts = Hosts::serving(&[first, second]).await;
    let seen =
        async |who, path: &str| hosts.get(who, "web", &format!("https://web.tail.test{path}")).await.seen.to_string();
    assert!(seen(Member, "/").await.contains("cap/a"));
    let (of_member, of_internet) = (seen(Member, "/two").await, seen(Internet, "/two").await);
    assert!(!of_member.contains("cap/a") && of_member.matches("user-login").count() == 1, "{of_member}");
    assert!(of_internet.contains("funnel-request: ?1") && !of_internet.contains("user-login"), "{of_internet}");
}

#[tokio::test]
async fn a_request_that_two_servers_could_read_differently_is_refused() {
    let admin = ingress("admin", &json!({"hostname": "web", "allow": "tag:admin"}), &["/admin other"]);
    let hosts = Hosts::serving(&[ingress("site", &json!({"hostname": "web"}), &["/ app", "/api app"]), admin]).await;
    let smuggled = "GET /admin HTTP/1.1\r\nHost: web\r\n\r\n";
    let chunked = format!("Content-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n22\r\n{smuggled}\r\n0\r\n");
    for (line, rest, status) in [
        ("GET /api/../admin", "Host: web\r\n", 400),
        ("GET /api/%2e%2e%2fadmin", "Host: web\r\n", 400),
        ("GET //admin", "Host: web\r\n", 400),
        ("GET http://web/admin", "Host: inner.example.com\r\n", 403),
        ("GET http://a@web/", "Host: web\r\n", 400),
        ("GET /", "Host: web\r\nHost: inner.example.com\r\n", 400),
        ("GET /", "", 400),
        ("CONNECT web:80", "Host: web\r\n", 400),
        ("POST /", "Host: web\r\nContent-Length: 0\r\nContent-Length: 35\r\n", 400),
        ("POST /", "Host: web\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n", 501),
        ("POST /", &format!("Host: web\r\n{chunked}"), 200),
        ("GET /", &format!("Host: web\r\nX-Large: {}\r\n", "a".repeat(70_000)), 431),
    ] {
        let request = format!("{line} HTTP/1.1\r\nConnection: close\r\n{rest}\r\n");
        assert_eq!(
            send(hosts.connect(Member, "web", 80, "").await, &request).await.status,
            status,
            "{line} {rest:.80}"
        );
    }
    assert_eq!(*hosts.received.lock(), ["a/app /"]);
}

#[tokio::test]
async fn wildcards_and_the_short_name_mean_what_each_api_says() {
    let site = ingress("site", &json!({"hostname": "web"}), &["*.a.test/ app", "web/ other"]);
    let named = with(route("site", &json!({}), "/", "app"), "/spec/hostnames", json!(["*.a.test", "gw"]));
    let hosts = Hosts::serving(&[site, gateway(&json!({})), named]).await;
    hosts
        .expect(Member, &["web http://b.a.test/ 200", "web http://c.b.a.test/ 404", "web http://web.tail.test/ 200"])
        .await;
    hosts
        .expect(Member, &["gw http://b.a.test/ 200", "gw http://c.b.a.test/ 200", "gw http://gw.tail.test/ 404"])
        .await;
}

#[tokio::test]
async fn a_tls_connection_is_not_good_for_another_certificate_or_listener() {
    let listener = json!({"name": "b", "protocol": "HTTPS", "port": 443, "hostname": "b.test"});
    let site = ingress("site", &json!({"hostname": "web"}), &["/ app"]);
    let hosts = Hosts::serving(&[
        site,
        with(gateway(&json!({})), "/spec/listeners/-", listener),
        route("site", &json!({}), "/", "app"),
    ])
    .await;
    for (host, name, status) in [("web", "b.test", 421), ("gw", "b.test", 421), ("gw", "c.test", 200)] {
        let connection = hosts.connect(Member, host, 443, &format!("{host}.tail.test")).await;
        let request = format!("GET / HTTP/1.1\r\nHost: {name}\r\nConnection: close\r\n\r\n");
        assert_eq!(send(connection, &request).await.status, status, "{host} {name}");
    }
}
