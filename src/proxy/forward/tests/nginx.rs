//! ingress-nginx's annotations for paths, redirects and backends.

use super::Who::{Admin, Member};
use super::*;

/// Each line is `<path> <status, or Service and target, or Location>`.
async fn expect(hosts: &Hosts, name: &str, lines: &[&str]) {
    for line in lines {
        let (path, expected) = line.split_once(' ').unwrap();
        let answer = hosts.get(Member, "web", &format!("http://{name}{path}")).await;
        let found = match (answer.header("location"), answer.status) {
            (Some(url), status) => format!("{status} {url}"),
            (None, 200) => format!("{} {}", answer.seen["name"], answer.seen["target"]).replace('"', ""),
            (None, status) => status.to_string(),
        };
        assert_eq!(found, expected, "{path}: {:#?}", hosts.plan.problems);
    }
}

#[tokio::test]
async fn a_regular_expression_takes_the_start_of_a_path_in_any_case_and_the_longest_wins() {
    let hosts = Hosts::serving(&[
        of_nginx("api", &["rewrite-target=/$2"], &["a.test/api(/|$)(.*) app"]),
        of_nginx("rest", &["use-regex=True"], &["a.test/(.*) other", "a.test/v[0-9] app", "a.test/v1/x other"]),
        of_nginx("jail", &["rewrite-target=/public/$1?from=$1"], &["a.test/jail/(.*) app"]),
        of_nginx("plain", &["proxy-buffering=on"], &["a.test/plain/path app"]),
        of_nginx("bare", &["rewrite-target=/new?"], &["a.test/bare/it app"]),
        of_nginx("away", &["rewrite-target=https://b.test/$1"], &["a.test/away/(.*) app"]),
    ])
    .await;
    assert_eq!(hosts.plan.problems, []);
    let lines = [
        "/api a/app /",
        "/API/a%20b/%C3%A9%2F?q=1 a/app /a%20b/%C3%A9%2F?q=1",
        "/apis a/other /apis",
        "/V2more a/app /V2more",
        "/v1/x a/app /v1/x",
        "/jail/a&admin=1?q a/app /public/a&admin=1?from=a%26admin%3D1&q",
        "/jail/a/../b 400",
        "/jail/%2e%2e/admin 400",
        "/Plain/paths a/app /Plain/paths",
        "/bare/items?q a/app /new",
        "/away/x?q=1 302 https://b.test/x?q=1",
    ];
    expect(&hosts, "a.test", &lines).await;
}

#[tokio::test]
async fn names_and_redirects_are_for_the_whole_site() {
    let first = ["server-alias=b.test, *.c.test", "app-root=/start", "from-to-www-redirect=true"];
    let hosts = Hosts::serving(&[
        of_nginx("first", &first, &["a.test/* app"]),
        of_nginx("old", &["permanent-redirect=https://new.test$request_uri"], &["a.test/old gone"]),
        with(
            of_nginx("bare", &["permanent-redirect=https://new.test"], &[]),
            "/spec/rules/-",
            json!({"host": "d.test"}),
        ),
        of_nginx("soon", &["temporal-redirect=/later", "temporal-redirect-code=307"], &["a.test/soon/* app"]),
    ])
    .await;
    assert_eq!(hosts.plan.problems, []);
    for name in ["a.test", "b.test", "x.c.test"] {
        let root = format!("/ 302 http://{name}/start");
        expect(&hosts, name, &[&root, "/a a/app /a", "/old/a?b 301 https://new.test/old/a?b", "/soon 307 /later"])
            .await;
    }
    expect(&hosts, "d.test", &["/a 301 https://new.test"]).await;
    expect(&hosts, "www.a.test", &["/a?b 308 http://a.test/a?b"]).await;
}

#[tokio::test]
async fn port_80_redirects_as_the_annotations_say() {
    for (setting, has_tls, status) in [
        ("ssl-redirect=false", true, 200),
        ("ssl-redirect=true", true, 301),
        ("ssl-redirect=true", false, 200),
        ("force-ssl-redirect=true", false, 301),
    ] {
        let tls = if has_tls { json!([{"hosts": ["web"]}]) } else { json!([]) };
        let hosts = Hosts::serving(&[with(of_nginx("web", &[setting], &["/ app"]), "/spec/tls", tls)]).await;
        assert_eq!(hosts.get(Member, "web", "http://web/").await.status, status, "{setting} {has_tls}");
    }
}

#[tokio::test]
async fn the_backend_gets_its_host_and_its_prefix() {
    let settings = ["upstream-vhost=$service_name.$namespace.svc:8080", "x-forwarded-prefix=/$1", "rewrite-target=/$2"];
    let hosts = Hosts::serving(&[of_nginx("web", &settings, &["/(one|two)/(.*) app"])]).await;
    let answer = hosts.get_with(Member, "web", "http://web/two/x", "X-Forwarded-Prefix: /evil\r\n").await;
    assert_eq!([answer.sent("host"), answer.sent("x-forwarded-prefix")], [["app.a.svc:8080"], ["/two"]]);
}

#[tokio::test]
async fn a_canary_gets_its_requests_by_header_cookie_and_weight_under_the_main_ingresss_list() {
    let main = annotated(of_nginx("main", &[], &["a.test/ app"]), "allow", "tag:admin");
    let canary = |more: &[&str]| {
        let settings = [&["canary=true", "canary-by-header=X-Try", "canary-by-cookie=try"], more].concat();
        of_nginx("canary", &settings, &["a.test/ other"])
    };
    let mut hosts = Hosts::serving(&[]).await;
    for (more, headers, expected) in [
        (&[][..], "", "a/app"),
        (&[], "X-Try: always\r\nCookie: try=never\r\n", "a/other"),
        (&[], "X-Try: maybe\r\nCookie: a=b; try=always\r\n", "a/other"),
        (&["canary-weight=100"], "", "a/other"),
        (&["canary-weight=100"], "X-Try: never\r\n", "a/app"),
        (&["canary-by-header-value=a.b"], "X-Try: a.b\r\n", "a/other"),
        (&["canary-by-header-value=a.b"], "X-Try: always\r\n", "a/app"),
        (&["canary-by-header-pattern=b[0-9]"], "X-Try: ab1c\r\n", "a/other"),
        (&["canary-weight=all"], "X-Try: always\r\n", "a/app"),
        (&["canary-weight=100", "auth-url=http://other/verify"], "", "a/app"),
    ] {
        hosts.apply(&[main.clone(), canary(more)]);
        let answer = hosts.get_with(Admin, "web", "http://a.test/", headers).await;
        assert_eq!(answer.seen["name"], expected, "{more:?} {headers}");
        assert_eq!(hosts.get_with(Member, "web", "http://a.test/", headers).await.status, 403);
    }
    assert!(hosts.reports("canary", Reason::UnsupportedProtection));
    let of_other_tenant = with(canary(&["canary-weight=100"]), "/metadata/namespace", "b");
    assert!(hosts.apply(&[main, of_other_tenant]).reports("canary", Reason::NoMainIngress));
}

#[tokio::test]
async fn a_cookie_keeps_a_client_with_its_canary() {
    let settings = ["affinity=cookie", "session-cookie-max-age=60", "session-cookie-samesite=lax"];
    let objects = |weight| {
        [of_nginx("main", &settings, &["/shop app"]), of_nginx("new", &["canary=true", weight], &["/shop other"])]
    };
    let mut hosts = Hosts::serving(&objects("canary-weight=100")).await;
    let first = hosts.get(Member, "web", "http://web/shop").await;
    let (cookie, attributes) = first.header("set-cookie").unwrap().split_once("; ").unwrap();
    assert_eq!(attributes, "path=/shop; httponly; max-age=60; samesite=lax");
    hosts.apply(&objects("canary-weight=0"));
    let cookie = format!("Cookie: {}\r\n", cookie.replace("ingresscookie", "INGRESSCOOKIE"));
    assert_eq!(hosts.get_with(Member, "web", "http://web/shop", &cookie).await.seen["name"], "a/other");
    expect(&hosts, "web", &["/shop a/app /shop"]).await;
}

#[tokio::test]
async fn cors_answers_a_preflight_before_any_check_and_only_for_its_origins() {
    let settings =
        ["enable-cors=true", "cors-allow-origin=https://*.a.test, https://b.test", "auth-url=http://other/verify"];
    let mut hosts = Hosts::serving(&[of_nginx("web", &settings, &["/ app"])]).await;
    let preflight = async |hosts: &Hosts, origin: &str| {
        let request = format!("OPTIONS / HTTP/1.1\r\nHost: web\r\nConnection: close\r\nOrigin: {origin}\r\n\r\n");
        let answer = send(hosts.connect(Member, "web", 80, "").await, &request).await;
        (answer.status, answer.header("access-control-allow-origin").map(str::to_owned))
    };
    assert_eq!(preflight(&hosts, "https://x.a.test").await, (204, Some("https://x.a.test".into())));
    for origin in ["https://y.x.a.test", "https://b.test.evil.test", "http://b.test"] {
        assert_eq!(preflight(&hosts, origin).await, (401, None), "{origin}");
    }
    hosts.apply(&[of_nginx("web", &settings[..1], &["/ app"])]);
    assert_eq!(preflight(&hosts, "https://c.test").await, (204, Some("*".into())));
    let answer = hosts.get(Member, "web", "http://web/").await;
    assert_eq!((answer.status, answer.header("access-control-max-age")), (200, Some("1728000")));
}

#[tokio::test]
async fn a_body_over_the_limit_gets_413_with_or_without_a_length() {
    let hosts = Hosts::serving(&[of_nginx("web", &["proxy-body-size=1K"], &["/ app"])]).await;
    for (size, status) in [(1024, 200), (1025, 413)] {
        let body = "x".repeat(size);
        for rest in [
            format!("Content-Length: {size}\r\n\r\n{body}"),
            format!("Transfer-Encoding: chunked\r\n\r\n{size:x}\r\n{body}\r\n0\r\n\r\n"),
        ] {
            let request = format!("POST / HTTP/1.1\r\nHost: web\r\nConnection: close\r\n{rest}");
            assert_eq!(send(hosts.connect(Member, "web", 80, "").await, &request).await.status, status, "{rest:.30}");
        }
    }
}

#[tokio::test]
async fn a_limit_counts_each_client_over_all_paths_and_outlasts_an_edit() {
    let objects = |paths: &[&str]| [of_nginx("web", &["limit-rpm=1", "limit-burst-multiplier=2"], paths)];
    let mut hosts = Hosts::serving(&objects(&["/a app", "/b app"])).await;
    expect(&hosts, "web", &["/a a/app /a", "/b a/app /b", "/a a/app /a", "/b 503"]).await;
    expect(hosts.apply(&objects(&["/c app"])), "web", &["/c 503"]).await;
    hosts.expect(Admin, &["web http://web/c 200"]).await;

    hosts.apply(&[of_nginx("web", &["limit-connections=1"], &["/ app"])]);
    let mut running = hosts.connect(Member, "web", 80, "").await;
    running.write_all(b"GET /endless HTTP/1.1\r\nHost: web\r\n\r\n").await.unwrap();
    running.read_u8().await.unwrap();
    expect(&hosts, "web", &["/ 503"]).await;
    hosts.expect(Admin, &["web http://web/ 200", "web http://web/ 200"]).await;
}

#[tokio::test]
async fn a_backend_that_pauses_for_longer_than_its_timeout_is_cut_off() {
    let hosts = Hosts::serving(&[of_nginx("web", &["proxy-read-timeout=1"], &["/ app"])]).await;
    let slow_upload = async {
        let mut connection = hosts.connect(Member, "web", 80, "").await;
        connection
            .write_all(b"POST / HTTP/1.1\r\nHost: web\r\nConnection: close\r\nContent-Length: 2\r\n\r\na")
            .await
            .unwrap();
        // These take the whole timeout, one after the other.
        assert_eq!(hosts.get(Member, "web", "http://web/silent").await.status, 504);
        assert_eq!(hosts.get(Member, "web", "http://web/endless").await.seen["name"], "a/app");
        send(connection, "b").await.status
    };
    assert_eq!(slow_upload.await, 200);
}
