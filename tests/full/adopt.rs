//! `tailport adopt`, with the real official operator.

use std::process::Stdio;

use anyhow::{Result, ensure};
use lab::{Run, eventually};
use serde_json::{Value, json};

use crate::WORLD;
use crate::support::{Backend, World, items, text};

fn official_pods(world: &World, service: &str) -> Result<usize> {
    let pods = world.kube.list("Pod", lab::official::NAMESPACE)?;
    Ok(pods.iter().filter(|pod| pod["metadata"]["labels"]["tailscale.com/parent-resource"] == service).count())
}

fn adopt(world: &World, arguments: &[&str]) -> Result<Value> {
    let (code, plan) = world.tailport(&[&["adopt"], arguments].concat())?;
    ensure!(code == 0, "{plan:#}");
    Ok(plan)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn an_official_proxys_device_is_adopted_and_given_back_on_the_mock() -> Result<()> {
    let world = WORLD.read();
    world.install_official(None)?;
    Backend::start("legacy", (world.outside_address(), 7600))?;
    let annotations = json!({"tailscale.com/expose": "true", "tailscale.com/hostname": "legacy"});
    let class = json!({"type": "LoadBalancer", "loadBalancerClass": "tailscale", "loadBalancerSourceRanges": ["100.64.0.0/10"]});
    let cases = [
        ("plain", "legacy", json!({"metadata": {"annotations": annotations}})),
        ("balanced", "data-balanced", json!({"spec": class})),
    ];
    for (service, _, patch) in &cases {
        world.add_service_to_laptop(service, 7600)?;
        world.kube.patch("Service", &format!("data/{service}"), patch)?;
    }
    for (_, host, _) in &cases {
        world.connect(host, 7600, "legacy")?;
    }
    let (_, migration) = world.tailport(&["migrate"])?;
    let names: Vec<_> = items(&migration["objects"]).map(|object| text(&object["metadata"]["name"])).collect();
    assert_eq!(names, ["lab", "balanced", "plain"]);

    let before = world.kube.get("Service", "data/plain")?;
    let (code, refusal) =
        eventually("the proxy has recorded its device", || world.tailport(&["adopt", "data/plain", "--yes"]))?;
    assert!(code == 1 && text(&refusal["obstacles"][0]).contains("allowExternalBackends"), "{refusal}");
    world.kube.patch("ProxyGroup", "default", &json!({"spec": {"allowExternalBackends": true}}))?;
    assert_eq!(eventually("there is no obstacle", || adopt(&world, &["plain", "-n", "data"]))?["done"], false);
    assert_eq!(world.kube.get("Service", "data/plain")?["metadata"]["annotations"], before["metadata"]["annotations"]);

    for (service, host, _) in &cases {
        let (name, device) = (format!("data/{service}"), world.tailnet.device(host)?);
        let original = world.kube.get("Service", &name)?;
        let plan = adopt(&world, &[&name, "--yes"])?;
        assert_eq!((&plan["done"], text(&plan["deviceID"])), (&json!(true), device.id.as_str()));
        assert_eq!(text(&plan["steps"][3]).contains("source ranges"), *service == "balanced");
        assert_eq!((world.wait_until_serving(host)?, official_pods(&world, service)?), (device.clone(), 0));
        world.connect(host, 7600, "legacy")?;
        adopt(&world, &[&name, "--yes"])?;

        adopt(&world, &[&name, "--undo", "--yes"])?;
        assert!(world.host(host).is_err() && !world.kube.exists("Secret", &format!("tailport/tailport-id-{host}"))?);
        assert_eq!((world.tailnet.device(host)?, official_pods(&world, service)?), (device, 1));
        world.connect(host, 7600, "legacy")?;
        let restored = world.kube.get("Service", &name)?;
        let spec = ["/spec/loadBalancerClass", "/spec/loadBalancerSourceRanges", "/spec/clusterIP"];
        for field in ["/metadata/annotations", "/metadata/finalizers"].into_iter().chain(spec) {
            assert_eq!(restored.pointer(field), original.pointer(field));
        }
    }

    user_mistakes_keep_the_device(&world)?;
    assert!(!world.tailnet.lab_api.ran_twice()?.iter().any(|name| cases.iter().any(|case| case.1 == name)));
    Ok(())
}

fn user_mistakes_keep_the_device(world: &World) -> Result<()> {
    let device = world.tailnet.device("legacy")?;
    let check = || -> Result<()> {
        assert_eq!(world.tailnet.device("legacy")?, device);
        world.connect("legacy", 7600, "legacy").map(drop)
    };
    let expose_officially = |expose: bool| {
        world.annotate("Service", "data/plain", json!({"tailscale.com/expose": expose.then_some("true")}))?;
        eventually("the official operator has acted", || {
            let finalizers = items(&world.kube.get("Service", "data/plain")?["metadata"]["finalizers"]).count();
            ensure!([official_pods(world, "plain")?, finalizers] == [usize::from(expose); 2]);
            Ok(())
        })
    };
    world.command("tailport").args(["adopt", "data/plain", "--yes"]).run()?;

    // An undo is interrupted, and the user adopts the device again.
    let undo = ["adopt", "data/plain", "--undo", "--yes"];
    let mut undoing = world.command("tailport").args(undo).stdout(Stdio::null()).spawn()?;
    eventually("the undo has begun", || {
        ensure!(world.kube.get("Service", "data/plain")?["metadata"]["annotations"]["tailport.dev/expose"].is_null());
        Ok(())
    })?;
    undoing.kill()?;
    undoing.wait()?;
    adopt(world, &["data/plain", "--yes"])?;
    check()?;

    // An old manifest is applied again, and then the adoption is undone.
    expose_officially(true)?;
    adopt(world, &undo[1..])?;
    check()?;

    // The old manifest is applied again and then corrected, so the official operator runs its cleanup.
    adopt(world, &["data/plain", "--yes"])?;
    expose_officially(true)?;
    expose_officially(false)?;
    world.wait_until_serving("legacy")?;
    check()
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn an_official_egress_device_is_adopted_and_given_back_on_the_mock() -> Result<()> {
    // The Service names no group, so there must be only one for egress. Other tests of this lab add their own.
    let world = WORLD.write();
    for group in world.kube.list("ProxyGroup", "")?.iter().filter(|group| group["spec"]["type"] == "egress") {
        world.kube.delete("ProxyGroup", text(&group["metadata"]["name"]))?;
    }
    eventually("there is no egress group", || {
        ensure!(world.kube.list("ProxyGroup", "")?.iter().all(|group| group["spec"]["type"] != "egress"));
        Ok(())
    })?;
    world.install_official(None)?;
    world.apply_group("out", json!({"type": "egress", "allowedNamespaces": {}}))?;
    let laptop = world.tailnet.device("laptop")?.addresses[0];
    Backend::start("warehouse", (laptop, 7610))?;
    let spec = json!({"type": "ExternalName", "externalName": "placeholder", "ports": [{"port": 7610}]});
    world.apply(
        "Service",
        "data/outbound",
        json!({"metadata": {"annotations": {"tailscale.com/tailnet-ip": laptop}}, "spec": spec}),
    )?;
    world.run_pod("data/outbound-client", "outbound-client", "exec sleep 1000")?;
    let answers = || {
        eventually("the pod reaches the device", || {
            let reply = world.kubectl(&[
                "--namespace=data",
                "exec",
                "outbound-client",
                "--",
                "nc",
                "-w",
                "2",
                "outbound",
                "7610",
            ])?;
            ensure!(reply.trim() == "warehouse", "{reply}");
            Ok(())
        })
    };
    answers()?;
    let device = world.tailnet.device("data-outbound")?;
    eventually("there is no obstacle", || adopt(&world, &["data/outbound"]))?;
    for (arguments, pods) in [(&["data/outbound", "--yes"][..], 0), (&["data/outbound", "--undo", "--yes"], 1)] {
        adopt(&world, arguments)?;
        assert_eq!(
            (world.tailnet.device("data-outbound")?, official_pods(&world, "outbound")?),
            (device.clone(), pods)
        );
        answers()?;
    }
    world.kube.delete("Service", "data/outbound")
}
