//! Source ranges, passwords, client certificates and auth servers, and the ways around them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::sign::SingleCertAndKey;

use super::Who::{Admin, Internet, Member};
use super::client_certificates::authority;
use super::*;
use crate::crd::access_secret::Contents;
use crate::model::SecretRef;
use crate::model::checks::{AccessSecret, SecretKind};
use crate::proxy::forward::access_secrets::LoadedSecret;

const BASIC: [&str; 3] = ["auth-type=basic", "auth-secret=a/access", "auth-realm=Say \"please\""];
/// From OpenSSL and libxcrypt. The password is `open sesame`.
const HASHES: &str = "\
apr1:$apr1$BY8o2pbw$5/MseK0imwbWFack6Y4b4/
sha256:$5$M61p7mUTuYMFFmeF$0ppGOoLnJP1AH3DEaDgSw1b6TdiQ9O6OAnkEtxZv9Z/
sha512:$6$uzHJ/Y6HVjkFV3IE$Yy4uOX9Gx42AevU2Nqb3xs5i79TLjDL9tzPaoV1lqb98AatzkVfNk4.YCK24C1hl32EBItXDuFwwdoZhaoYMR.
bcrypt:$2y$04$bnNPBn4596TpOmJmO0Yb.eMQLkGHEktb3HGXgST/nIrQ47Xuma/Ou
sha1:{SHA}W8r/fyL/UzygmbNAjq2HbA67qac=
";

/// Gives the host `web` the Secret `a/access`, as the operator and the proxy's loader would.
fn load(hosts: &Hosts, kind: SecretKind, key: &str, text: &str) {
    let secret = serde_json::from_value(json!({"data": {key: BASE64_STANDARD.encode(text)}})).unwrap();
    let loaded = Arc::new(LoadedSecret::new(kind, Contents::read(kind, &secret).unwrap()));
    let secret = SecretRef { namespace: "a".into(), name: "access".into() };
    hosts.by_name["web"].secrets.send_replace([(AccessSecret { secret, kind }, loaded)].into());
}

fn basic(credentials: &str) -> String {
    format!("Authorization: basic {}\r\n", BASE64_STANDARD.encode(credentials))
}

#[tokio::test]
async fn a_range_counts_both_of_a_devices_addresses() {
    let mut hosts = Hosts::serving(&[]).await;
    for (setting, [admin, member]) in [
        ("whitelist-source-range=10.0.0.0/8,\n 100.64.0.1", [200, 403]),
        ("allowlist-source-range=fd7a:115c:a1e0::/48", [200, 200]),
        ("denylist-source-range=100.64.0.1/32", [403, 200]),
        ("denylist-source-range=fd7a:115c:a1e0::1", [403, 403]),
        ("whitelist-source-range=100.64.0.1/33", [403, 403]),
        ("whitelist-source-range= ", [403, 403]),
        ("whitelist-source-ranges=100.64.0.1", [403, 403]),
        ("whitelist-source-range=192.168.0.0/16", [403, 403]),
    ] {
        hosts.apply(&[of_nginx("site", &[], &["/ app"]), of_nginx("admin", &[setting], &["/admin app"])]);
        for (who, status) in [(Admin, admin), (Member, member)] {
            assert_eq!(hosts.get(who, "web", "http://web/admin").await.status, status, "{setting} {who:?}");
        }
    }
    assert!(hosts.reports("admin", Reason::NoTailnetAddress));
}

#[tokio::test]
async fn each_usual_hash_admits_its_password_until_the_secret_changes() {
    let hosts = Hosts::serving(&[of_nginx("web", &BASIC, &["/ app"])]).await;
    let get = async |credentials: &str| hosts.get_with(Member, "web", "http://web/", &basic(credentials)).await;
    assert_eq!(get("apr1:open sesame").await.status, 503);
    load(
        &hosts,
        SecretKind::PasswordFile,
        "auth",
        &format!("\u{feff}# users\r\n{}plain:open sesame", HASHES.replace('\n', "\r\n")),
    );
    for user in HASHES.lines().map(|line| line.split(':').next().unwrap()) {
        for _ in ["computed", "remembered"] {
            assert_eq!(get(&format!("{user}:open sesame")).await.sent("authorization"), [""; 0], "{user}");
            assert_eq!(get(&format!("{user}:open sesam")).await.status, 401, "{user}");
        }
    }
    for credentials in ["plain:open sesame", "nobody:open sesame", "apr1", ":", ""] {
        assert_eq!(get(credentials).await.header("www-authenticate"), Some(r#"basic realm="say \"please\"""#));
    }
    load(&hosts, SecretKind::PasswordFile, "auth", HASHES.lines().last().unwrap());
    assert_eq!(get("apr1:open sesame").await.status, 401);
}

#[tokio::test]
async fn no_edit_and_no_other_rule_leads_around_a_password() {
    let site = annotated(of_nginx("site", &[], &["a.test/ app", "/ app"]), "funnel", "true");
    let admin = |more: &[&str]| of_nginx("admin", &[&BASIC[..], more].concat(), &["a.test/admin app"]);
    let specific = with(admin(&[]), "/spec/rules/0/http/paths/0/pathType", "ImplementationSpecific");
    let edits = [
        (admin(&[]), "/ADMIN"),
        (specific, "/admin.php"),
        (admin(&["rewrite-target=/admin/x"]), "/admin/x"),
        (with(admin(&["rewrite-target=/$1"]), "/spec/rules/0/http/paths/0/path", "/((?:admin|ops).*)"), "/admin/x"),
        (with(admin(&["rewrite-target=/$1"]), "/spec/rules/0/http/paths/0/path", "/x/(admin.*)"), "/admin"),
        (with(of_nginx("admin", &BASIC, &["/admin app"]), "/spec/ingressClassName", "tailprot"), "/admin"),
        (admin(&["auth-url=http://$host/verify"]), "/admin"),
        (admin(&["auth-response-header=X-User"]), "/admin"),
        (admin(&["backend-protocol=FCGI"]), "/admin"),
        (admin(&["configuration-snippet=deny all;"]), "/admin"),
        (admin(&["auth-secret=b/access"]), "/admin"),
        (admin(&["auth-type="]), "/admin"),
        (admin(&["auth-type=digest"]), "/admin"),
        (admin(&["use-regex=yes"]), "/admin"),
        (annotated(admin(&[]), "proxy-group", "no such group"), "/admin"),
        (with(admin(&[]), "/spec/ingressClassName", "nginx"), "/admin"),
        (with(admin(&["use-regex=true"]), "/spec/rules/0/http/paths/0/path", "/admin(?!x)"), "/admin"),
    ];
    for (edited, path) in edits {
        // Once as a new Ingress, and once as an edit of one that had no password.
        for before in [vec![], vec![of_nginx("admin", &[], &["a.test/admin app"])]] {
            let mut hosts = Hosts::serving(&[before, vec![site.clone()]].concat()).await;
            load(hosts.apply(&[site.clone(), edited.clone()]), SecretKind::PasswordFile, "auth", HASHES);
            for (who, origin) in
                [(Member, "http://a.test"), (Member, "http://web"), (Internet, "https://web.tail.test")]
            {
                let status = hosts.get(who, "web", &format!("{origin}{path}")).await.status;
                assert!([401, 403].contains(&status), "{status} for {origin}{path} with {edited}");
                assert_eq!(hosts.get(who, "web", &format!("{origin}/open")).await.status, 200, "{edited}");
            }
        }
    }
}

#[tokio::test]
async fn a_request_that_runs_ends_when_its_rule_gets_a_check() {
    let mut hosts = Hosts::serving(&[of_nginx("web", &[], &["/ app"])]).await;
    let mut running = hosts.connect(Member, "web", 80, "").await;
    running.write_all(b"GET /endless HTTP/1.1\r\nHost: web\r\n\r\n").await.unwrap();
    running.read_u8().await.unwrap();
    hosts.apply(&[of_nginx("web", &BASIC, &["/ app"])]);
    tokio::time::timeout(Duration::from_secs(20), running.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_client_certificate_is_for_the_whole_name() {
    let [(pem, good), (_, foreign)] = [authority(), authority()];
    let objects = |more: &[&str]| {
        let first = of_nginx("first", &[&["auth-tls-secret=a/access"], more].concat(), &["web/first app"]);
        [first, of_nginx("second", &[], &["web/ app", "open.test/ other"])]
    };
    let mut hosts = Hosts::serving(&objects(&[])).await;
    let get = async |hosts: &Hosts, server_name: &str, own: Option<&Certificate>| {
        let own = own.map(|own| Arc::new(SingleCertAndKey::from(Arc::clone(&own.signer))) as _);
        let connection = hosts.serve_with(hosts.client(Member, "web", 443).unwrap(), server_name, own).await;
        let request =
            "GET / HTTP/1.1\r\nHost: web.tail.test\r\nSSL_Client_Verify: SUCCESS\r\nConnection: close\r\n\r\n";
        send(connection, request).await
    };
    assert_eq!(get(&hosts, "web.tail.test", Some(&good)).await.status, 503);
    load(&hosts, SecretKind::Authorities, "ca.crt", &pem);
    let answer = get(&hosts, "web.tail.test", Some(&good)).await;
    assert_eq!(
        [answer.sent("ssl-client-verify"), answer.sent("ssl-client-subject-dn")],
        [["SUCCESS"], [r"CN=ada\,OU=admins"]]
    );
    assert_eq!(get(&hosts, "open.test", Some(&good)).await.status, 421);
    hosts.expect(Member, &["web http://web/ 400", "web http://open.test/ 200"]).await;

    for (setting, statuses) in [
        ("auth-tls-verify-client=on", [200, 400, 400]),
        ("auth-tls-error-page=https://help.test", [200, 302, 302]),
        ("auth-tls-verify-client=optional", [200, 400, 200]),
        ("auth-tls-verify-client=optional_no_ca", [200, 200, 200]),
        ("auth-tls-match-cn=CN=ada", [200, 400, 400]),
        (r"auth-tls-match-cn=[^\\],OU=admins", [403, 400, 400]),
    ] {
        hosts.apply(&objects(&[setting]));
        for (own, status) in [Some(&good), Some(&foreign), None].into_iter().zip(statuses) {
            let answer = get(&hosts, "web.tail.test", own).await;
            assert_eq!(answer.status, status, "{setting} {}", own.is_some());
            assert!(status != 200 || answer.sent("ssl_client_verify").is_empty());
        }
    }
    let [first, second] = objects(&["auth-tls-match-cn=CN=bob"]);
    hosts.apply(&[first, annotated(second, "nginx.ingress.kubernetes.io/auth-tls-secret", "access")]);
    assert_eq!(get(&hosts, "web.tail.test", Some(&good)).await.status, 403);

    let [first, second] = objects(&[]);
    let half_moved = [with(first, "/spec/ingressClassName", "nginx"), second];
    for broken in [objects(&["auth-tls-verify-client=maybe"]), objects(&["auth-tls-match-cm=a"]), half_moved] {
        assert!(hosts.apply(&broken).plan.hosts["web"].routes.iter().all(|route| !route.is_open()), "{broken:?}");
        assert!(hosts.plan.problems.iter().any(|problem| problem.source.name == "second"));
    }
}

#[tokio::test]
async fn no_canary_and_no_wildcard_takes_a_guarded_request() {
    let (site, admin) = (of_nginx("site", &[], &["a.b.test/ app"]), of_nginx("admin", &BASIC, &["a.b.test/admin app"]));
    let canary = of_nginx("new", &["canary=true", "canary-weight=100"], &["a.b.test/ other"]);
    let passed = of_nginx("passed", &["ssl-passthrough=true"], &["*.b.test/ other"]);
    let mut hosts = Hosts::serving(&[site.clone(), admin, canary.clone(), passed]).await;
    hosts.expect(Member, &["web http://a.b.test/ADMIN 403", "web http://a.b.test/ 200"]).await;
    assert!(hosts.reports("passed", Reason::InvalidAnnotation));
    assert!(hosts.apply(&[site, annotated(canary, "alow", "tag:a")]).reports("new", Reason::UnsupportedProtection));
}

#[tokio::test]
async fn an_auth_server_decides_and_names_the_user() {
    let settings =
        ["auth-url=http://other.a.svc.cluster.local/verify?h=$host", "auth-response-headers=X-Seen, X-Group"];
    let objects =
        |more: &[&str]| [annotated(of_nginx("web", &[&settings[..], more].concat(), &["/ app"]), "funnel", "true")];
    let mut hosts = Hosts::serving(&objects(&[])).await;
    let forged = "X-Verdict: 202\r\nX_Seen: me\r\nX-Group: admins\r\nX-Original-URL: http://web/open\r\n";
    let answer = hosts.get_with(Member, "web", "http://web/a?b", forged).await;
    assert_eq!([answer.sent("x-group"), answer.sent("x_seen")], [[""; 0]; 2]);
    assert_eq!(
        (answer.sent("tailscale-user-login"), answer.header("set-cookie")),
        (vec!["ada@example.com"], Some("s=1"))
    );
    let [seen] = answer.sent("x-seen")[..] else { panic!("{}", answer.seen) };
    for part in
        ["GET {", "/verify?h=web", "x-original-url: http://web/a?b", "tailscale-user-login: ada@", "host: other.a.svc"]
    {
        assert!(seen.contains(part), "{seen} lacks {part}");
    }

    let status = async |hosts: &Hosts, who, verdict| {
        hosts.get_with(who, "web", "https://web.tail.test/a?b&c", &format!("X-Verdict: {verdict}\r\n")).await
    };
    for (verdict, expected) in [(200, 200), (401, 401), (403, 403), (302, 500), (404, 500), (503, 500)] {
        for who in [Member, Internet] {
            assert_eq!(status(&hosts, who, verdict).await.status, expected, "{verdict} {who:?}");
        }
    }
    assert_eq!(status(&hosts, Member, 401).await.header("www-authenticate"), Some("bearer"));
    hosts.apply(&objects(&["auth-signin=https://sso.test/start", "auth-method=head"]));
    let location = "https://sso.test/start?rd=https://web.tail.test%2fa%3fb%26c";
    assert_eq!(status(&hosts, Member, 401).await.header("location"), Some(location));
    assert!(status(&hosts, Member, 200).await.sent("x-seen")[0].starts_with("HEAD"));

    hosts.apply(&objects(&["auth-url=http://gone/verify"]));
    assert!(status(&hosts, Member, 200).await.status == 500 && hosts.reports("web", Reason::ServiceNotFound));
    hosts.apply(&objects(&["auth-url=http://other/verify$request_uri"]));
    hosts.expect(Member, &["web http://web/../open 400"]).await;
}

#[tokio::test]
async fn a_url_with_the_requests_host_leads_to_that_sites_service() {
    let app = of_nginx("app", &["auth-url=https://$host/verify/me"], &["a.test/ app"]);
    let mut hosts = Hosts::serving(&[app.clone(), of_nginx("sso", &[], &["a.test/verify other"])]).await;
    assert_eq!(hosts.get_with(Member, "web", "http://a.test/", "X-Verdict: 200\r\n").await.status, 200);
    assert_eq!(*hosts.received.lock(), ["a/other /verify/me", "a/app /"]);
    let by_pattern = of_nginx("sso", &["use-regex=true"], &["a.test/ver.*/me other"]);
    hosts.apply(&[app.clone(), by_pattern]).expect(Member, &["web http://a.test/ 401"]).await;
    assert!(
        hosts
            .apply(&[app.clone(), of_nginx("sso", &BASIC, &["a.test/verify other"])])
            .reports("app", Reason::InvalidAnnotation)
    );
    // The app itself would answer 200.
    assert!(hosts.apply(&[app]).reports("app", Reason::InvalidAnnotation));
    assert!(hosts.plan.hosts["web"].routes.iter().all(|route| !route.is_open()));
}

#[tokio::test]
async fn a_tenants_auth_server_counts_as_an_external_backend() {
    for (url, is_allowed, status) in
        [("app.b.svc", false, 500), ("app.b.svc", true, 200), ("sso.test", false, 500), ("other", false, 200)]
    {
        let spec = json!({"type": "ingress", "allowedNamespaces": {}, "allowExternalBackends": is_allowed});
        let group = json!({"apiVersion": "tailport.dev/v1alpha1", "kind": "ProxyGroup", "metadata": {"name": "default"}, "spec": spec});
        let hosts =
            Hosts::serving(&[group, of_nginx("web", &[&format!("auth-url=http://{url}/verify")], &["/ app"])]).await;
        assert_eq!(hosts.get_with(Member, "web", "http://web/", "X-Verdict: 200\r\n").await.status, status, "{url}");
        assert_eq!(hosts.reports("web", Reason::NotAllowed), status == 500);
    }
}

#[tokio::test]
async fn a_routes_external_auth_gets_a_copy_and_fails_closed() {
    let objects = |pointer: &str, value: Value| {
        let http = json!({"path": "/verify", "allowedHeaders": ["X-Verdict"]});
        let auth = with(
            json!({"protocol": "HTTP", "backendRef": {"name": "other", "port": 80}, "http": http}),
            pointer,
            value,
        );
        let filters = json!([{"type": "ExternalAuth", "externalAuth": auth}]);
        let admin = with(route("admin", &json!({}), "/admin", "app"), "/spec/rules/0/filters", filters);
        [gateway(&json!({})), route("site", &json!({}), "/", "app"), admin]
    };
    let mut hosts = Hosts::serving(&objects("/protocol", json!("HTTP"))).await;
    let answer = hosts.get_with(Member, "gw", "http://gw/admin?a", "X-Verdict: 200\r\nCookie: secret\r\n").await;
    let seen = answer.sent("x-seen")[0];
    assert!(seen.contains("/verify/admin?a") && seen.contains("ada@example.com") && !seen.contains("secret"), "{seen}");
    assert_eq!(answer.sent("tailscale-user-login"), ["ada@example.com"]);
    let refusal = hosts.get_with(Member, "gw", "http://gw/admin", "X-Verdict: 302\r\n").await;
    assert_eq!((refusal.status, &refusal.seen["name"]), (302, &json!("a/other")));
    hosts.expect(Member, &["gw http://gw/ADMIN 403", "gw http://gw/open 200"]).await;

    for (pointer, value, status) in [
        ("/backendRef/name", json!("gone"), 500),
        ("/backendRef/namespace", json!("b"), 500),
        ("/protocol", json!("GRPC"), 403),
        ("/forwardBody", json!({"maxSize": 100}), 403),
    ] {
        hosts.apply(&objects(pointer, value));
        assert_eq!(
            hosts.get_with(Member, "gw", "http://gw/admin", "X-Verdict: 200\r\n").await.status,
            status,
            "{pointer}"
        );
    }
    for (pointer, target) in [("/spec/parentRefs/0/name", "/admin"), ("/spec/rules/0/backendRefs/0/name", "/ADMIN")] {
        let [gateway, site, admin] = objects("/protocol", json!("HTTP"));
        hosts.apply(&[gateway, site, with(admin, pointer, "typo")]);
        hosts.expect(Member, &[&format!("gw http://gw{target} 403"), "gw http://gw/open 200"]).await;
    }
}
