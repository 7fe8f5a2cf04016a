//! Egress to the laptop, beside the official operator's.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Processes, eventually, eventually_within, socks_connect};
use serde_json::{Value, json};

use super::Bench;
use super::load::{self, Backend, Direction};
use super::memory::stay_idle;
use super::systems::{PROBE_TIMEOUT, System};

const NAMESPACE: &str = "egress";

fn add(bench: &Bench, name: &str, annotations: &Value, spec: &Value) -> Result<Value> {
    bench.lab.kube.apply(
        "Service",
        &format!("{NAMESPACE}/{name}"),
        json!({"metadata": {"annotations": annotations}, "spec": spec}),
    )
}

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { lab, table, .. } = bench;
    let backend = Backend::start(lab.tailnet.device("laptop")?.addresses[0])?;
    let (target, port) = (backend.address.ip().to_string(), backend.address.port());
    let at = |address: &Value| anyhow::Ok(SocketAddr::new(address.as_str().context("no address")?.parse()?, port));
    lab.kube.apply("Namespace", NAMESPACE, json!({}))?;
    lab.kube.apply("ProxyGroup", "out", json!({"spec": {"type": "egress", "replicas": 1, "allowedNamespaces": {}}}))?;
    let ours = |name: &str, target: &str| {
        let annotations = json!({"tailport.dev/tailnet-target": target, "tailport.dev/allow-from": "*"});
        at(&add(bench, name, &annotations, &json!({"ports": [{"port": port}]}))?["spec"]["clusterIP"])
    };
    let (plain, proxy) = (ours("plain", &target)?, ours("proxy", "*")?);
    add(
        bench,
        "official",
        &json!({"tailscale.com/tailnet-ip": target}),
        &json!({"type": "ExternalName", "externalName": "placeholder"}),
    )?;
    // Its Service is an alias of its pod, and the laptop reaches only ClusterIPs.
    let selector = json!({"tailscale.com/parent-resource": "official"});
    let front = json!({"spec": {"selector": selector, "ports": [{"port": port}]}});
    let front_name = format!("{}/front", lab::official::NAMESPACE);
    let official = at(&lab.kube.apply("Service", &front_name, front)?["spec"]["clusterIP"])?;
    let through_socks = || {
        let mut stream = load::connect(proxy, Duration::from_secs(20))?;
        socks_connect(&mut stream, backend.address).map(|()| stream)
    };
    for address in [plain, official] {
        eventually("egress answers", || Ok(load::probe(address, PROBE_TIMEOUT * 5)?))?;
    }
    eventually("the proxy answers", through_socks)?;
    stay_idle(bench, 5);
    for _ in 0..bench.turns(5) {
        for (system, address) in [(System::Tailport, plain), (System::Official, official)] {
            for (row, direction) in [("egress_down_mbps", Direction::Down), ("egress_up_mbps", Direction::Up)] {
                table.add(row, system, backend.transfer(address, direction, bench.seconds(3))?);
            }
            table.add(
                "egress_connections_per_second",
                system,
                load::rate(bench.seconds(2), || load::open(address).map(drop))?,
            );
        }
        table.add(
            "egress_socks_down_mbps",
            System::Tailport,
            backend.transfer_on(through_socks()?, Direction::Down, bench.seconds(3))?,
        );
    }

    let (pod, count) = (Processes::of_pods(|pod| pod == "tailport-out-0")?, bench.count(100));
    stay_idle(bench, 20);
    let before = pod.memory_mib()?;
    for name in (0..count).map(|number| format!("identity-{number}")) {
        let annotations = json!({"tailport.dev/tailnet-target": target, "tailport.dev/hostname": name});
        add(bench, &name, &annotations, &json!({"ports": [{"port": port}]}))?;
    }
    eventually_within(Duration::from_mins(5), "all identities run", || {
        let hosts = lab.kube.list("TailnetHost", lab::NAMESPACE)?;
        let running = hosts
            .iter()
            .filter(|host| host["spec"]["owner"] == NAMESPACE && host["status"]["proxy"]["login"] == "Running");
        ensure!(running.count() == count as usize);
        Ok(())
    })?;
    stay_idle(bench, 20);
    table.add("egress_100_identities_mib", System::Tailport, pod.memory_mib()? - before);
    lab.kubectl(&["delete", "services", "--all", "--namespace", NAMESPACE])?;
    lab.kube.delete("Service", &front_name)?;
    lab.kubectl(&["delete", "proxygroups.tailport.dev", "out"]).map(drop)
}
