//! Gateway API, end to end. `cargo lab conformance` covers the rest of its specification.

use anyhow::{Context, Result, ensure};
use lab::{Authority, Run, eventually};
use serde_json::{Value, json};

use crate::support::web::Events;
use crate::support::{Session, World, condition, items, text};

const READY: &str = "tailport.dev/Ready";

fn apply_gateway(world: &World, annotations: &Value, listeners: Value) -> Result<()> {
    let spec = Value::from_iter([("gatewayClassName", json!("tailport")), ("listeners", listeners)]);
    world.apply("Gateway", "infra/web", json!({"metadata": {"annotations": annotations}, "spec": spec})).map(drop)
}

fn listener(name: &str, protocol: &str, port: u16) -> Value {
    json!({"name": name, "protocol": protocol, "port": port, "allowedRoutes": {"namespaces": {"from": "All"}}})
}

fn apply_route(world: &World, kind: &str, name: &str, mut spec: Value) -> Result<()> {
    spec["parentRefs"] = json!([{"namespace": "infra", "name": "web"}]);
    world.apply(kind, name, json!({"spec": spec})).map(drop)
}

fn rule(path: &str, service: &str, filters: &Value) -> Value {
    json!({"matches": [{"path": {"value": path}}], "filters": filters, "backendRefs": [{"name": service, "port": 8000}]})
}

/// Waits for a reason in tailport's entry of a route's status, and returns its message.
fn wait_for_route(world: &World, kind: &str, name: &str, condition_type: &str, reason: &str) -> Result<String> {
    eventually(&format!("{name} has {condition_type} {reason}"), || {
        let route = world.kube.get(kind, name)?;
        let ours = items(&route["status"]["parents"]).find(|entry| entry["controllerName"] == "tailport.dev/gateway");
        let holder = json!({"status": ours.context("it has no entry")?});
        let found = condition(&holder, condition_type);
        ensure!(
            found["reason"] == reason && found["observedGeneration"] == route["metadata"]["generation"],
            "{holder}"
        );
        Ok(text(&found["message"]).to_owned())
    })
}

#[test]
fn the_crds_may_come_later_and_each_kind_of_route_serves() -> Result<()> {
    let world = World::light(&["defaultGroup.replicas=1"])?;
    assert_eq!(world.tailport(&["status", "--namespace=default"])?.1["entries"], json!([]));
    assert!(!world.sandbox.logs("pod-")?.to_lowercase().contains("gateway"));
    world.install_gateway_api()?;

    let authority = Authority::new(&world.sandbox)?;
    let secret = authority.secret(&["*.example.com"], 2090)?;
    world.apply("Secret", "certs/wildcard", secret.clone())?;
    let pem = ["tls.crt", "tls.key"].map(|key| text(&secret["stringData"][key])).concat();
    let pem = format!("-tls={}", world.sandbox.write("backend.pem", pem)?);
    world.start_web("a/secure", &json!({"port": 8000}), &[&pem, "serve"])?;
    world.add_web("a/plain", 8000)?;
    world.add_service("a/db")?;

    let terminate = json!({"certificateRefs": [{"namespace": "certs", "name": "wildcard"}]});
    let [mut https, mut pass, mut broker] =
        [("https", "HTTPS"), ("pass", "TLS"), ("broker", "TLS")].map(|(name, protocol)| listener(name, protocol, 443));
    (https["tls"], broker["tls"], pass["tls"]) = (terminate.clone(), terminate, json!({"mode": "Passthrough"}));
    (pass["hostname"], broker["hostname"]) = (json!("pass.example.com"), json!("mq.example.com"));
    apply_gateway(&world, &json!({}), json!([https, pass, broker, listener("db", "TCP", 5432)]))?;
    let to = |service: &str, port: u16| json!([{"backendRefs": [{"name": service, "port": port}]}]);
    apply_route(&world, "TCPRoute", "a/db", json!({"rules": to("db", 7000)}))?;
    apply_route(&world, "TLSRoute", "a/pass", json!({"hostnames": ["pass.example.com"], "rules": to("secure", 8000)}))?;
    world.annotate("TLSRoute", "a/pass", json!({"tailport.dev/bypass-identity": "true"}))?;
    apply_route(&world, "TLSRoute", "a/mq", json!({"hostnames": ["mq.example.com"], "rules": to("db", 7000)}))?;
    apply_route(&world, "HTTPRoute", "a/web", json!({"rules": [rule("/", "secure", &json!([]))]}))?;
    let mut grpc = to("plain", 8000);
    grpc[0]["matches"] = json!([{"method": {"service": "lab.Echo"}}]);
    apply_route(&world, "GRPCRoute", "a/echo", json!({"rules": grpc}))?;

    // Without the grant, only the listeners that need the Secret are closed.
    let at = |url| ["--cacert", &authority.root, url];
    world.connect("infra-web", 5432, "a/db")?;
    let passed = world.wait_for_status("infra-web", &at("https://pass.example.com/"), 200)?.seen()?;
    assert!(passed["tls"] == true && passed["headers"]["Tailscale-Node-Name"].is_null(), "{passed}");
    assert!(world.get("infra-web", &["--insecure", "https://app.example.com/"]).is_err());
    wait_for_route(&world, "HTTPRoute", "a/web", READY, "RefNotPermitted")?;
    let from = json!([{"group": "gateway.networking.k8s.io", "kind": "Gateway", "namespace": "infra"}]);
    world.apply(
        "ReferenceGrant",
        "certs/web",
        json!({"spec": {"from": from, "to": [{"group": "", "kind": "Secret"}]}}),
    )?;

    let call =
        [&["--http2", "--header", "Content-Type: application/grpc"], &at("https://app.example.com/lab.Echo/Say")[..]];
    let called = world.wait_for_status("infra-web", &call.concat(), 200)?.seen()?;
    assert_eq!([&called["name"], &called["protocol"]], ["a/plain", "HTTP/2.0"]);
    // curl's gopher client sends the path as a line, and prints what comes back.
    let mut client = world.laptop.curl("infra-web")?;
    client.args(["--max-time", "3"]).args(at("gophers://mq.example.com:443/1ping"));
    assert_eq!(String::from_utf8(client.output()?.stdout)?, "a/db\nping\r\n");

    world.apply("ConfigMap", "a/ca", json!({"data": {"ca.crt": std::fs::read_to_string(&authority.root)?}}))?;
    for (hostname, status) in [("secure.example.com", 200), ("secure.example.org", 502)] {
        let validation =
            json!({"hostname": hostname, "caCertificateRefs": [{"group": "", "kind": "ConfigMap", "name": "ca"}]});
        let spec =
            json!({"targetRefs": [{"group": "", "kind": "Service", "name": "secure"}], "validation": validation});
        world.apply("BackendTLSPolicy", "a/secure", json!({"spec": spec}))?;
        world.wait_for_status("infra-web", &at("https://app.example.com/"), status)?;
    }
    assert!(wait_for_route(&world, "HTTPRoute", "a/web", READY, "DialFailed")?.contains("secure.example.org"));

    let (_, report) = world.tailport(&["status"])?;
    let rows: Vec<_> =
        items(&report["routes"]).map(|row| format!("{} {}", text(&row["source"]), text(&row["state"]))).collect();
    let expected =
        ["HTTPRoute a/web DialFailed", "GRPCRoute a/echo Serving", "TLSRoute a/pass Serving", "TCPRoute a/db Serving"];
    assert!(expected.iter().all(|row| rows.contains(&(*row).to_owned())), "{rows:?}");
    let (code, diagnosis) = world.tailport(&["doctor", "infra-web"])?;
    assert!(code == 1 && diagnosis.to_string().contains("secure.example.org"), "{diagnosis}");
    assert!(world.tailport(&["status", "--namespace=a"])?.1.to_string().contains("DialFailed"));

    world.uninstall()?;
    assert_eq!(world.kube.get("HTTPRoute", "a/web")?["status"]["parents"], json!([]));
    assert_eq!(world.kube.get("Gateway", "infra/web")?["status"]["addresses"], json!([]));
    Ok(())
}

#[test]
fn teams_share_a_name_and_each_route_fails_alone() -> Result<()> {
    let world = World::light(&["defaultGroup.replicas=1"])?;
    world.install_gateway_api()?;
    world.install(&["defaultGroup.replicas=1"])?;
    world.wait_for_reason("GatewayClass", "tailport", "Accepted", "Accepted")?;
    for name in ["a/web", "a/copy", "b/web"] {
        world.add_web(name, 8000)?;
    }
    world.add_service("b/db")?;
    let listeners = json!([listener("http", "HTTP", 80), listener("db", "TCP", 5432)]);
    apply_gateway(&world, &json!({"tailport.dev/hostname": "portal"}), listeners.clone())?;
    let mirror = json!([{"type": "RequestMirror", "requestMirror": {"backendRef": {"name": "copy", "port": 8000}}}]);
    apply_route(&world, "HTTPRoute", "a/web", json!({"rules": [rule("/", "web", &mirror)]}))?;
    apply_route(&world, "HTTPRoute", "b/web", json!({"rules": [rule("/b", "web", &json!([]))]}))?;
    apply_route(&world, "TCPRoute", "b/db", json!({"rules": [{"backendRefs": [{"name": "db", "port": 7000}]}]}))?;

    let forged = ["--header", "Tailscale-Node-Name: boss", "--data", "12345", "http://portal/posted"];
    let seen = world.wait_for_status("portal", &forged, 200)?.seen()?;
    assert!(seen["length"] == 5 && text(&seen["headers"]["Tailscale-Node-Name"][0]).starts_with("laptop"), "{seen}");
    eventually("the mirror has read a whole copy", || {
        ensure!(world.sandbox.logs("web-a-copy")?.contains("POST /posted"));
        Ok(())
    })?;
    let mut events = Events::open(world.laptop.curl("portal")?.arg("http://portal/events"))?;
    let mut session = world.connect("portal", 5432, "b/db")?;

    // Another controller's entry survives every write.
    let since = "2026-01-01T00:00:00Z";
    let state =
        json!({"type": "Accepted", "status": "True", "reason": "Accepted", "message": "", "lastTransitionTime": since});
    let parent = json!({"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "other"});
    let theirs = json!({"controllerName": "example.com/other", "parentRef": parent, "conditions": [state]});
    let patch = json!({"status": {"parents": [theirs]}}).to_string();
    world
        .command("kubectl")
        .args(["-n=b", "patch", "httproute/web", "--subresource=status", "--type=merge", "-p", &patch])
        .run()?;

    let set = json!({"set": [{"name": "tailscale_user_login", "value": "boss"}]});
    let forging = json!([{"type": "RequestHeaderModifier", "requestHeaderModifier": set}]);
    apply_route(&world, "HTTPRoute", "b/web", json!({"rules": [rule("/b", "web", &forging)]}))?;
    wait_for_route(&world, "HTTPRoute", "b/web", "Accepted", "UnsupportedValue")?;
    let auth =
        json!([{"type": "ExtensionRef", "extensionRef": {"group": "example.com", "kind": "Auth", "name": "sso"}}]);
    apply_route(&world, "HTTPRoute", "b/web", json!({"rules": [rule("/b", "web", &auth)]}))?;
    world.wait_for_status("portal", &["http://portal/b"], 403)?;
    apply_route(&world, "HTTPRoute", "b/web", json!({"rules": [rule("/b", "web", &json!([]))]}))?;
    assert_eq!(world.wait_for_status("portal", &["http://portal/b"], 200)?.seen()?["name"], "b/web");
    assert_eq!(world.get("portal", &["http://portal/x/../b"])?.status, 400);
    world.annotate("HTTPRoute", "b/web", json!({"tailport.dev/alow": "tag:admin"}))?;
    world.wait_for_status("portal", &["http://portal/b"], 403)?;
    wait_for_route(&world, "HTTPRoute", "b/web", READY, "InvalidAnnotation")?;
    assert_eq!(world.kube.get("HTTPRoute", "b/web")?["status"]["parents"][0], theirs);

    // No edit has cut a connection, and neither does a bad annotation.
    apply_gateway(&world, &json!({"tailport.dev/hostname": "not a name"}), listeners.clone())?;
    world.wait_for_event("infra/web", &["InvalidAnnotation", "last good value stays"])?;
    session.echo()?;
    assert!(events.is_open());

    world.annotate("TCPRoute", "b/db", json!({"tailport.dev/allow": "tag:admin"}))?;
    session.expect_end()?;
    assert!(world.laptop.connect("portal", 5432).and_then(Session::open).is_err());
    apply_gateway(&world, &json!({"tailport.dev/hostname": "portal", "tailport.dev/allow": "tag:admin"}), listeners)?;
    world.wait_for_status("portal", &["http://portal/"], 403)?;
    eventually("the running request is cut off", || {
        ensure!(!events.is_open());
        Ok(())
    })?;
    world.check_nothing_leaked()
}

#[test]
fn infrastructure_labels_go_on_a_service_that_lasts_as_long_as_they_do() -> Result<()> {
    let world = World::light(&["defaultGroup.replicas=1"])?;
    world.install_gateway_api()?;
    apply_gateway(&world, &json!({}), json!([listener("http", "HTTP", 80)]))?;
    let set = |labels: Value| {
        world.kube.patch("Gateway", "infra/web", &json!({"spec": {"infrastructure": {"labels": labels}}}))
    };
    let wait_for = |expected: &str| {
        eventually("the Gateway's Service is right", || {
            let fields = "--output=jsonpath={.items[*].metadata.labels.team} {.items[*].spec.externalName}";
            let found = world.kubectl(&[
                "--namespace=infra",
                "get",
                "services",
                "--selector=gateway.networking.k8s.io/gateway-name=web,!tailport.dev/services",
                fields,
            ])?;
            ensure!(found.trim() == expected, "{found}");
            Ok(())
        })
    };
    set(json!({"team": "a", "tailport.dev/services": "tcp"}))?;
    wait_for("a infra-web.tailnet.test")?;
    world.wait_for_event("infra/web", &["IgnoredOption", "tailport.dev/services"])?;
    set(json!({"team": "b"}))?;
    wait_for("b infra-web.tailnet.test")?;
    set(json!(null))?;
    wait_for("")
}
