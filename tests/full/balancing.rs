//! Routes to a ClusterIP follow the Service's pods.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Run, eventually, image, throughout};
use serde_json::{Value, json};

use crate::WORLD;
use crate::support::web::Events;
use crate::support::{Backend, World, text};

/// Who answers 12 requests.
fn answering(world: &World, host: &str, path: &str) -> Result<BTreeSet<String>> {
    (0..12).map(|_| Ok(world.get(host, &[&format!("http://{host}{path}")])?.body.trim().to_owned())).collect()
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn requests_follow_selectors_readiness_and_new_pods_without_the_operator() -> Result<()> {
    let world = WORLD.write();
    let run = |name: &str, app: &str| {
        let script = format!("cd /tmp; echo {name} > index.html; touch ready; exec httpd -f -p 8080");
        let probe = json!({"httpGet": {"path": "/ready", "port": 8080}, "periodSeconds": 1, "failureThreshold": 1});
        let container =
            json!({"name": "main", "image": image::BUSYBOX, "command": ["sh", "-c", script], "readinessProbe": probe});
        let pod = json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container], "terminationGracePeriodSeconds": 0}});
        eventually("the namespace accepts pods", || world.apply("Pod", &format!("data/{name}"), pod.clone()))
    };
    let select = |app: &str| {
        world.apply(
            "Service",
            "data/colours",
            json!({"spec": {"selector": {"app": app}, "ports": [{"port": 80, "targetPort": 8080}]}}),
        )
    };
    let reach = |names: &[&str]| {
        eventually(&format!("only {names:?} answer"), || {
            let found = answering(&world, "colours", "/")?;
            ensure!(found.iter().eq(names), "{found:?}");
            Ok(())
        })
    };
    for (name, app) in [("blue", "blue"), ("green-1", "green"), ("green-2", "green")] {
        run(name, app)?;
    }
    select("blue")?;
    world.patch_routes(json!({"colours.80": "data/colours:80::HTTP"}))?;
    reach(&["blue"])?;
    let generation = world.host("colours")?["metadata"]["generation"].take();
    select("green")?;
    reach(&["green-1", "green-2"])?;
    assert_eq!(world.host("colours")?["metadata"]["generation"], generation);

    world.kubectl(&["scale", "deployment/tailport", "--replicas=0"])?;
    let outcome = (|| {
        world.kubectl(&["wait", "--for=delete", "pod", "--selector=app.kubernetes.io/component=operator"])?;
        world.kubectl(&["--namespace=data", "exec", "green-1", "--", "rm", "/tmp/ready"])?;
        reach(&["green-2"])?;
        world.kube.delete("Pod", "data/green-2")?;
        reach(&["The route has no backend."])?;
        run("green-3", "green")?;
        reach(&["green-3"])
    })();
    world.kubectl(&["scale", "deployment/tailport", "--replicas=1"])?;
    world.patch_routes(json!({"colours.80": null}))?;
    world.wait_for_rollout().and(outcome)
}

/// Adds one endpoint on the laptop, in a slice of its own.
fn add_endpoint(world: &World, service: &str, port: u16, mut endpoint: Value) -> Result<()> {
    endpoint["addresses"] = json!([world.outside_address()]);
    let metadata = json!({"labels": {"kubernetes.io/service-name": service}});
    let slice =
        json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"port": port}], "endpoints": [endpoint]});
    world.apply("EndpointSlice", &format!("data/{service}-{port}"), slice).map(drop)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_services_affinity_hints_and_traffic_policy_hold_for_connections_too() -> Result<()> {
    let world = WORLD.read();
    world.kubectl(&["label", "--overwrite", "node/node1", "topology.kubernetes.io/zone=near"])?;
    // A proxy reads its zone when it starts.
    world.apply_group("zoned", json!({"replicas": 1, "drainSeconds": 0}))?;
    let set = |affinity: &str, hints: [Value; 2]| {
        let spec = json!({"ports": [{"port": 80}], "internalTrafficPolicy": "Local", "sessionAffinity": affinity});
        world.apply("Service", "data/spread", json!({"spec": spec}))?;
        [7961, 7962].into_iter().zip(hints).try_for_each(|(port, hints)| {
            add_endpoint(&world, "spread", port, json!({"nodeName": "elsewhere", "hints": hints}))
        })
    };
    let greet = |is_wanted: fn(&[&str]) -> bool| {
        eventually("the connections go to the right endpoints", || {
            let found =
                (0..6).map(|_| Ok(world.try_connect("spread", 80)?.greeting)).collect::<Result<BTreeSet<_>>>()?;
            ensure!(is_wanted(&found.iter().map(String::as_str).collect::<Vec<_>>()), "{found:?}");
            Ok(())
        })
    };
    for (name, port) in [("one", 7961), ("two", 7962)] {
        Backend::start(name, (world.outside_address(), port))?;
    }
    set("None", [json!(null), json!(null)])?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"proxy-group.tailport.dev/spread": "zoned"}))?;
    world.patch_routes(json!({"spread.80": "data/spread:80"}))?;
    greet(|found| found == ["one", "two"])?;
    set("None", ["far", "near"].map(|zone| json!({"forZones": [{"name": zone}]})))?;
    greet(|found| found == ["two"])?;
    set("None", [json!(null), json!(null)])?;
    greet(|found| found == ["one", "two"])?;
    set("ClientIP", [json!(null), json!(null)])?;
    greet(|found| found.len() == 1)?;
    world.patch_routes(json!({"spread.80": null}))?;
    world.kube.delete("ProxyGroup", "zoned")
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_lost_endpoint_is_noticed_and_a_leaving_one_finishes_its_requests() -> Result<()> {
    let world = WORLD.read();
    let address = world.outside_address();
    for port in [7971, 7972, 7973] {
        let mut server = world.command("lab-web");
        world.sandbox.daemon(
            &format!("web-{port}"),
            server.args(["-name", &port.to_string(), "serve", &format!("{address}:{port}")]),
        )?;
    }
    let ports = json!([{"port": 80, "appProtocol": "kubernetes.io/h2c"}]);
    world.apply("Service", "data/lossy", json!({"spec": {"ports": ports}}))?;
    add_endpoint(&world, "lossy", 7971, json!({}))?;
    world.patch_routes(json!({"lossy.80": "data/lossy:80::HTTP"}))?;
    let name = || Ok::<_, anyhow::Error>(text(&world.get("lossy", &["http://lossy/"])?.seen()?["name"]).to_owned());
    let reach = |wanted: &str| {
        eventually("the new endpoint answers", || {
            ensure!([name()?, name()?] == [wanted; 2]);
            Ok(())
        })
    };
    reach("7971")?;
    let leaving = Events::open(world.laptop.curl("lossy")?.arg("http://lossy/events"))?;
    add_endpoint(&world, "lossy", 7972, json!({}))?;
    add_endpoint(&world, "lossy", 7971, json!({"conditions": {"ready": false, "terminating": true}}))?;
    reach("7972")?;
    world.command("curl").arg(format!("http://{address}:7971/release")).run()?;
    leaving.finish()?;

    // The endpoint stays in its slice, as it does for 40 s after its node is lost.
    let lost = Events::open(world.laptop.curl("lossy")?.arg("http://lossy/events"))?;
    world.command("iptables").args(["-A", "INPUT", "-p", "tcp", "--dport", "7972", "-j", "DROP"]).run()?;
    assert_eq!(world.get("lossy", &["http://lossy/"])?.status, 502);
    assert!(lost.finish().is_err());
    add_endpoint(&world, "lossy", 7973, json!({}))?;
    reach("7973")?;
    throughout(Duration::from_secs(3), "every request avoids the lost endpoint", || name().map(drop))?;
    world.patch_routes(json!({"lossy.80": null}))
}
