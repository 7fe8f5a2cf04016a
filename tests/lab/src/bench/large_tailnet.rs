//! Memory when one pod's hosts each see many peers, and all start together.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{NAMESPACE, Processes, Run, eventually_within};
use serde_json::json;

use super::Bench;
use super::memory::stay_idle;
use super::systems::System;

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { lab, systems, table, .. } = bench;
    let (hosts, seen) = (bench.count(100), bench.count(300));
    systems.grow_to(System::Tailport, hosts)?;
    scale(bench, 0)?;
    let others = u32::try_from(lab.tailnet.devices()?.len())? - 1;
    lab.tailnet.lab_api.set(&json!({"TaggedPeers": true, "ExtraPeers": seen.saturating_sub(others)}))?;

    let (proxy, seconds) = start_in_one_pod(bench, hosts)?;
    table.add("large_tailnet_seconds", System::Tailport, seconds);
    stay_idle(bench, 40);
    all_run(bench, hosts)?;
    // Both reads fail if the engine was killed in the meantime.
    table.add("large_tailnet_peak_mib", System::Tailport, proxy.peak_mib()?);
    table.add("large_tailnet_mib", System::Tailport, proxy.memory_mib()?);

    scale(bench, 0)?;
    lab.tailnet.lab_api.set(&json!({"TaggedPeers": false, "ExtraPeers": 0}))?;
    scale(bench, 2)
}

/// 500 hosts in one pod, which all see each other as under Tailscale's default policy.
pub fn measure_mutual(bench: &Bench) -> Result<()> {
    let (api, hosts) = (&bench.lab.tailnet.lab_api, bench.count(500));
    bench.systems.grow_to(System::Tailport, hosts)?;
    scale(bench, 0)?;
    api.set(&json!({"TaggedPeers": true}))?;
    let (proxy, _) = start_in_one_pod(bench, hosts)?;
    stay_idle(bench, 20);
    all_run(bench, hosts)?;
    bench.table.add("mutual_500_mib", System::Tailport, proxy.memory_mib()?);
    api.set(&json!({"TaggedPeers": false}))?;
    scale(bench, 2)
}

/// `tailport access` for 500 hosts that each see 1,000 peers. Their pods need more than the default memory.
pub fn measure_access(bench: &Bench) -> Result<()> {
    let (Bench { lab, systems, table, .. }, hosts, peers) = (bench, bench.count(500), bench.count(1000));
    systems.grow_to(System::Tailport, hosts)?;
    scale(bench, 0)?;
    let class = json!({"spec": {"statefulSet": {"pod": {"tailscaleContainer": {"resources": {"limits": {"memory": "12Gi"}}}}}}});
    lab.kube.apply("ProxyClass", "large", class)?;
    lab.kube.patch("ProxyGroup", "default", &json!({"spec": {"proxyClass": "large"}}))?;
    lab.tailnet.lab_api.set(&json!({"ExtraPeers": peers}))?;
    start_in_one_pod(bench, hosts)?;
    stay_idle(bench, 30);
    for _ in 0..bench.turns(3) {
        let start = Instant::now();
        let table_of_routes = lab.command("tailport").arg("access").run()?;
        table.add("access_seconds", System::Tailport, start.elapsed().as_secs_f64());
        ensure!(table_of_routes.matches("allowed").count() >= hosts as usize, "{table_of_routes}");
    }
    scale(bench, 0)?;
    lab.tailnet.lab_api.set(&json!({"ExtraPeers": 0}))?;
    lab.kube.patch("ProxyGroup", "default", &json!({"spec": {"proxyClass": null}}))?;
    scale(bench, 2)
}

/// Returns the pod's processes, and the seconds until all hosts ran.
fn start_in_one_pod(bench: &Bench, hosts: u32) -> Result<(Processes, f64)> {
    scale(bench, 1)?;
    let (proxy, start) = (System::Tailport.proxies()?, Instant::now());
    // The whole time depends on the hosts and their peers, so only a start that makes no progress fails.
    let mut running = 0;
    while running < hosts as usize {
        running = eventually_within(Duration::from_mins(1), &format!("more than {running} hosts run"), || {
            thread::sleep(Duration::from_secs(1));
            let now = running_hosts(bench)?;
            ensure!(now > running);
            Ok(now)
        })?;
    }
    Ok((proxy, start.elapsed().as_secs_f64()))
}

fn running_hosts(bench: &Bench) -> Result<usize> {
    let all = bench.lab.kube.list("TailnetHost", NAMESPACE)?;
    Ok(all.iter().filter(|host| host["status"]["proxy"]["login"] == "Running").count())
}

fn all_run(bench: &Bench, hosts: u32) -> Result<()> {
    let running = running_hosts(bench)?;
    ensure!(running == hosts as usize, "only {running} hosts run");
    Ok(())
}

pub fn scale(bench: &Bench, replicas: u32) -> Result<()> {
    bench.lab.kubectl(&["scale", "proxygroup", "default", &format!("--replicas={replicas}")])?;
    eventually_within(Duration::from_mins(2), "the group has scaled", || {
        let pods = bench.lab.kube.list("Pod", NAMESPACE)?;
        let proxies: Vec<_> =
            pods.iter().filter(|pod| pod["metadata"]["labels"]["tailport.dev/group"] == "default").collect();
        let is_ready = |pod: &&serde_json::Value| pod["status"]["containerStatuses"][0]["ready"] == true;
        ensure!(proxies.len() == replicas as usize && proxies.iter().all(is_ready));
        Ok(())
    })
}
