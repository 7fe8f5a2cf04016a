//! ingress-nginx's annotations that need Secrets, TLS or another server.

use anyhow::{Result, ensure};
use lab::{Authority, eventually};
use serde_json::{Value, json};

use crate::support::web::{path, rule};
use crate::support::{World, items, text};

/// The password is `open sesame`.
const ADA: &str = "ada:{SHA}W8r/fyL/UzygmbNAjq2HbA67qac=";

/// An Ingress of the host `web`, with one path.
fn apply(world: &World, name: &str, settings: &Value, (host, at, service): (&str, &str, &str)) -> Result<()> {
    let all = settings.as_object().unwrap().iter();
    let mut annotations: Value =
        all.map(|(key, value)| (format!("nginx.ingress.kubernetes.io/{key}"), value.clone())).collect();
    (annotations["hostname"], annotations["http"]) = ("web".into(), "serve".into());
    let tls = json!([{"hosts": [host], "secretName": "tls"}]);
    world.apply_ingress(name, &annotations, json!({"tls": tls, "rules": [rule(Some(host), &[path(at, service)])]}))
}

fn start(set: &[&str]) -> Result<(World, Authority)> {
    let world = World::light(set)?;
    let authority = Authority::new(&world.sandbox)?;
    world.add_web("a/app", 8000)?;
    world.apply("Secret", "a/tls", authority.secret(&["*.corp.test"], 2100)?)?;
    Ok((world, authority))
}

/// Returns the path of a file with the Secret's certificate and key.
fn save(world: &World, name: &str, secret: &Value) -> Result<String> {
    world.sandbox.write(name, ["tls.crt", "tls.key"].map(|key| text(&secret["stringData"][key])).concat())
}

#[test]
fn passwords_and_authorities_follow_their_secrets_through_a_restart() -> Result<()> {
    let (world, authority) = start(&["defaultGroup.replicas=1"])?;
    apply(&world, "a/basic", &json!({"auth-type": "basic", "auth-secret": "users"}), ("basic.corp.test", "/", "app"))?;
    apply(&world, "a/mutual", &json!({"auth-tls-secret": "a/ca"}), ("mutual.corp.test", "/", "app"))?;
    world.wait_for_event("a/basic", &["Warning InvalidSecret", "Secret a/users", "does not exist"])?;
    let signed_in = |user| ["--user", user, "http://basic.corp.test/"];
    world.wait_for_status("web", &signed_in("ada:open sesame"), 503)?;

    world.apply("Secret", "a/users", json!({"stringData": {"auth": ADA}}))?;
    world.apply(
        "Secret",
        "a/ca",
        json!({"stringData": {"ca.crt": authority.own_secret()["stringData"]["tls.crt"]}}),
    )?;
    let own = save(&world, "client.pem", &authority.secret(&["ada"], 2100)?)?;
    let mutual = ["--cert", &own, "--cacert", &authority.root, "https://mutual.corp.test/"];
    let expect_both = || {
        world.wait_for_status("web", &signed_in("ada:open sesame"), 200)?;
        let seen = world.wait_for_status("web", &mutual, 200)?.seen()?;
        assert_eq!(seen["headers"]["Ssl-Client-Verify"], json!(["SUCCESS"]));
        assert_eq!(
            [world.get("web", &signed_in("ada:wrong"))?.status, world.get("web", &mutual[2..])?.status],
            [401, 400]
        );
        anyhow::Ok(())
    };
    expect_both()?;
    world.scale_operator(0)?;
    world.replace_pod(&world.holder("web")?)?;
    expect_both()?;
    world.scale_operator(1)?;

    world.apply("Secret", "a/users", json!({"stringData": {"auth": ADA.replace("ada", "bob")}}))?;
    world.wait_for_status("web", &signed_in("bob:open sesame"), 200)?;
    assert_eq!(world.get("web", &signed_in("ada:open sesame"))?.status, 401);
    let shown = json!([world.kube.list("TailnetHost", "")?, world.kube.list("Event", "")?]).to_string();
    assert!(!(shown + &world.sandbox.logs("pod-")?).contains(&ADA[9..]));

    for name in ["a/users", "a/ca"] {
        world.kube.delete("Secret", name)?;
    }
    world.wait_for_status("web", &signed_in("bob:open sesame"), 503)?;
    world.wait_for_status("web", &mutual, 503)?;
    eventually("the copies are gone", || {
        ensure!(world.kube.list("Secret", "tailport")?.iter().all(|secret| secret["type"] != "tailport.dev/access"));
        Ok(())
    })
}

#[test]
fn oauth2_proxy_signs_a_user_in() -> Result<()> {
    let (world, authority) = start(&["defaultGroup.replicas=1"])?;
    let address = world.add_web_service("a/sso", &json!({"name": "web", "port": 4180}))?;
    let mut server = world.command("oauth2-proxy");
    server
        .args([format!("--http-address={address}"), format!("--htpasswd-file={}", world.sandbox.write("users", ADA)?)]);
    // Users sign in with its own form, so its provider is never asked.
    server.args(["--provider=keycloak", "--client-id=a", "--client-secret=b", "--email-domain=*", "--reverse-proxy"]);
    server.args(["login", "redeem", "validate"].map(|kind| format!("--{kind}-url=http://127.0.0.1:1/")));
    server.args(["--cookie-secret=0123456789abcdef", "--set-xauthrequest", "--whitelist-domain=app.corp.test"]);
    world.sandbox.daemon("oauth2-proxy", &mut server)?;
    let settings = json!({
        "auth-url": "https://$host/oauth2/auth", "auth-signin": "https://$host/oauth2/sign_in?rd=$escaped_request_uri",
        "auth-response-headers": "X-Auth-Request-User",
    });
    apply(&world, "a/app", &settings, ("app.corp.test", "/", "app"))?;
    apply(&world, "a/sso", &json!({}), ("app.corp.test", "/oauth2", "sso"))?;

    let jar = world.sandbox.write("cookies", "")?;
    let browser = ["--location", "--cacert", &authority.root, "--cookie", &jar, "--cookie-jar", &jar];
    let page =
        [&browser[..], &["--header", "X-Auth-Request-User: root", "https://app.corp.test/wiki?a=1&b=2"]].concat();
    let form = world.wait_for_status("web", &page, 200)?.body;
    assert!(form.contains("name=\"password\"") && form.contains("value=\"/wiki?a=1&amp;b=2\""), "{form}");
    let sign_in = |password: &str| {
        let fields = format!("username=ada&password={password}&rd=/wiki");
        world.get("web", &[&browser[..], &["--data", &fields, "https://app.corp.test/oauth2/sign_in"]].concat())
    };
    assert_eq!(sign_in("wrong")?.status, 401);
    assert_eq!(sign_in("open+sesame")?.seen()?["target"], "/wiki");
    assert_eq!(world.get("web", &page)?.seen()?["headers"]["X-Auth-Request-User"], json!(["ada"]));

    world.kube.delete("Service", "a/sso")?;
    world.wait_for_event("a/app", &["Warning ServiceNotFound", "a/sso"])?;
    world.wait_for_status("web", &page, 500).map(drop)
}

#[test]
fn a_backend_is_verified_or_gets_the_clients_own_tls_and_the_inventory_says_so() -> Result<()> {
    let (world, authority) = start(&["defaultGroup.replicas=1"])?;
    let pem = save(&world, "backend.pem", &authority.secret(&["inner.test", "own.corp.test"], 2100)?)?;
    for name in ["a/verified", "a/passed"] {
        world.start_web(name, &json!({"name": "web", "port": 8443}), &["-tls", &pem, "serve"])?;
    }
    world.apply(
        "Secret",
        "a/ca",
        json!({"stringData": {"ca.crt": authority.own_secret()["stringData"]["tls.crt"]}}),
    )?;
    let verify = |name: &str| {
        let settings = json!({"backend-protocol": "HTTPS", "proxy-ssl-secret": "a/ca", "proxy-ssl-verify": "on", "proxy-ssl-name": name});
        apply(&world, "a/verified", &settings, ("app.corp.test", "/", "verified"))
    };
    let pass = |range: &str| {
        let settings = json!({"ssl-passthrough": "true", "allowlist-source-range": range});
        apply(&world, "a/passed", &settings, ("own.corp.test", "/", "passed"))
    };
    verify("inner.test")?;
    pass("100.64.0.0/10")?;
    let [app, own] = ["https://app.corp.test/", "https://own.corp.test/"].map(|url| ["--cacert", &authority.root, url]);
    assert_eq!(world.wait_for_status("web", &app, 200)?.seen()?["name"], "a/verified");
    let seen = world.wait_for_status("web", &own, 200)?.seen()?;
    assert!(seen["name"] == "a/passed" && seen["headers"]["X-Forwarded-For"].is_null(), "{seen}");
    assert_eq!(world.get("web", &["http://own.corp.test/"])?.status, 301);

    verify("other.test")?;
    pass("100.127.0.1")?;
    world.wait_for_status("web", &app, 502)?;
    world.wait_for_event("a/verified", &["Warning DialFailed", "proxy-ssl-name"])?;
    eventually("the range applies", || world.get("web", &own).err().map(drop).ok_or(anyhow::anyhow!("it answers")))?;

    for (name, key) in [("fine", "proxy-buffering"), ("hashed", "upstream-hash-by"), ("snippet", "server-snippet")] {
        let spec = json!({"ingressClassName": "nginx", "defaultBackend": path("/", "app")["backend"]});
        let metadata = json!({"annotations": {format!("nginx.ingress.kubernetes.io/{key}"): "on"}});
        world.apply("Ingress", &format!("a/{name}"), json!({"metadata": metadata, "spec": spec}))?;
    }
    let (code, report) = world.tailport(&["check", "--cluster", "--nginx-class=nginx"])?;
    let verdicts: Vec<_> = items(&report["ingresses"]).map(|entry| text(&entry["verdict"])).collect();
    assert_eq!((code, verdicts), (1, vec!["works", "differs", "refused"]), "{report}");
    let report = world.tailport(&["check", "--cluster"])?.1;
    assert!(text(&report["notes"][0]["message"]).starts_with("3 Ingresses of ingress-nginx"), "{report}");
    Ok(())
}
