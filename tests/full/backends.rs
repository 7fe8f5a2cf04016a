//! Headless and ExternalName Services.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use lab::eventually;
use serde_json::json;

use crate::WORLD;
use crate::support::{Backend, items, text};

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_headless_service_is_balanced_over_endpoints_that_answer() -> Result<()> {
    let world = WORLD.read();
    for name in ["one", "two"] {
        world.run_pod(&format!("data/{name}"), "pool", &format!("exec nc -ll -p 9000 -e echo {name}"))?;
    }
    world.run_pod("data/deaf", "pool", "exec sleep 1000")?;
    let spec = json!({"clusterIP": "None", "selector": {"app": "pool"}, "ports": [{"name": "main", "port": 80, "targetPort": 9000}]});
    world.apply("Service", "data/pool", json!({"spec": spec}))?;
    world.patch_routes(json!({"pool.80": "data/pool:main"}))?;
    let answers_from = |endpoints: usize, wanted: &[&str]| {
        eventually("the route has the ready endpoints", || {
            let backend = &world.host("pool")?["spec"]["routes"][0]["spec"]["backends"]["data/pool:main"];
            ensure!(items(&backend["endpoints"]["addresses"]).count() == endpoints, "{backend}");
            Ok(())
        })?;
        world.wait_for_host("pool", "Serving")?;
        world.connect("pool", 80, wanted[0])?;
        let greetings = (0..9).map(|_| Ok(world.try_connect("pool", 80)?.greeting)).collect::<Result<BTreeSet<_>>>()?;
        ensure!(greetings.iter().eq(wanted), "{greetings:?}");
        Ok(())
    };
    answers_from(3, &["one", "two"])?;
    world.kube.delete("Pod", "data/one")?;
    answers_from(2, &["two"])?;
    for pod in ["data/two", "data/deaf"] {
        world.kube.delete("Pod", pod)?;
    }
    assert!(world.wait_for_host("pool", "NoBackend")?.contains("no ready endpoint"));
    world.wait_until_refused("pool", 80)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn an_external_name_is_resolved_and_checked_at_every_dial() -> Result<()> {
    let world = WORLD.read();
    Backend::start("outside", (world.outside_address(), 8080))?;
    // A headless Service's DNS record is whatever its endpoints say, so the name can change under the route.
    world.apply("Service", "data/record", json!({"spec": {"clusterIP": "None", "ports": [{"port": 8080}]}}))?;
    let point_at = |address: &str| {
        let subsets = json!([{"addresses": [{"ip": address}], "ports": [{"port": 8080}]}]);
        world.apply("Endpoints", "data/record", json!({"subsets": subsets}))
    };
    point_at(&world.outside_address().to_string())?;
    let alias = |name: &str, target: &str| {
        world.apply(
            "Service",
            &format!("data/{name}"),
            json!({"spec": {"type": "ExternalName", "externalName": target}}),
        )
    };
    alias("alias", "record.data.svc.lab.internal")?;
    alias("loopback", "127.0.0.1")?;
    world.patch_routes(json!({"alias.1": "data/alias:8080", "alias.2": "data/loopback:8080"}))?;
    world.connect("alias", 1, "outside")?;
    let ports = json!([{"port": 5432, "targetPort": 8080}]);
    let spec = json!({"type": "ExternalName", "externalName": world.outside_address(), "ports": ports});
    world.apply("Service", "data/ledger", json!({"spec": spec}))?;
    world.patch_routes(json!({"alias.3": "data/ledger:5432"}))?;
    world.connect("alias", 3, "outside")?;

    // The proxy's health port is 8080. A connection to it would stay open and silent, while a refused one is reset.
    let is_refused = |port| {
        world.laptop.connect("alias", port).map_or(Ok(()), |stream| {
            stream.set_read_timeout(Some(std::time::Duration::from_secs(2)))?;
            let error = stream.peek(&mut [0]).err();
            ensure!(
                error.as_ref().is_some_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset),
                "{error:?}"
            );
            Ok(())
        })
    };
    is_refused(2)?;
    let holder = world.holder("alias")?;
    point_at(text(&world.kube.get("Pod", &format!("tailport/{holder}"))?["status"]["podIP"]))?;
    eventually("a name that now resolves to the proxy itself is refused", || is_refused(1))?;
    assert!(world.kubectl(&["logs", &holder])?.contains("resolves only to addresses that are loopback"));
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn an_external_names_certificate_is_verified_unless_its_service_says_otherwise() -> Result<()> {
    let world = WORLD.read();
    let pem = format!("-tls={}", world.sandbox.path("server.pem").display());
    world.start_web("data/private-ca", &json!({"port": 8443}), &[&pem, "serve"])?;
    let ports = json!([{"name": "https", "port": 8443}]);
    let spec = json!({"type": "ExternalName", "externalName": "private-ca.data.svc.lab.internal", "ports": ports});
    world.apply("Service", "data/far", json!({"spec": spec}))?;
    world.patch_routes(json!({"far.80": "data/far:https::HTTP"}))?;
    world.wait_for_status("far", &["http://far/"], 502)?;
    world.wait_for_event("tailport/tcp-services", &["invalid peer certificate", "insecure-backend"])?;
    world.annotate("Service", "data/far", json!({"tailport.dev/insecure-backend": "true"}))?;
    world.wait_for_status("far", &["http://far/"], 200).map(drop)
}
