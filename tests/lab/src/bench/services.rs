//! Tailscale Services, beside the official operator's ProxyGroup.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{NAMESPACE, Processes, Run, eventually, eventually_within};
use serde_json::{Value, json};

use super::load::Direction;
use super::memory::stay_idle;
use super::systems::{PORT, System};
use super::{Bench, outage};

const GROUP: &str = "many";
const TIMEOUT: Duration = Duration::from_mins(10);

fn replica(system: System, ordinal: u8) -> String {
    if system == System::Official { format!("theirs-{ordinal}") } else { format!("tailport-{GROUP}-{ordinal}") }
}

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { lab, systems, backend, table, .. } = bench;
    // The official operator does not approve its Services, so the policy does that for both.
    let settings = json!({"ExtraPeers": bench.count(1000), "AutoApproveServices": true});
    lab.tailnet.lab_api.set(&settings)?;
    lab.kube.apply(
        "ProxyGroup",
        GROUP,
        json!({"spec": {"type": "ingress", "publishAs": "Service", "strictBackends": false}}),
    )?;
    lab.add_official_group("theirs")?;
    lab.wait_for_rollout()?;

    for turn in 0..bench.turns(3) {
        for system in System::OPERATORS {
            table.add("new_service_seconds", system, add(bench, system, &[format!("svc-{}-{turn}", system.name())])?);
        }
    }
    let names: Vec<_> =
        (bench.turns(3)..bench.count(500) as usize).map(|number| format!("svc-tailport-{number}")).collect();
    table.add("many_services_seconds", System::Tailport, add(bench, System::Tailport, &names)?);
    stay_idle(bench, 40);
    for system in System::OPERATORS {
        for ordinal in 0..2 {
            let processes = Processes::of_pods(|pod| pod == replica(system, ordinal))?;
            table.add("services_replica_mib", system, processes.memory_mib()?);
        }
    }

    let address = |system: System| {
        let address = *lab.laptop.addresses_of(&format!("svc-{}-0", system.name()))?.first().context("no address")?;
        eventually("the path is direct", || {
            lab.laptop.tailscale().args(["ping", "--until-direct", &address.to_string()]).run()
        })?;
        anyhow::Ok(SocketAddr::new(address, PORT))
    };
    for _ in 0..bench.turns(20) {
        for system in System::OPERATORS {
            table.add(
                "service_down_mbps",
                system,
                backend.transfer(address(system)?, Direction::Down, bench.seconds(3))?,
            );
        }
        let device = systems.direct_address(System::Tailport)?;
        table.add("device_down_mbps", System::Tailport, backend.transfer(device, Direction::Down, bench.seconds(3))?);
    }
    for _ in 0..bench.turns(3) {
        for (row, crashes) in [("service_drain_seconds", false), ("service_crash_seconds", true)] {
            let (address, pod) = (address(System::Tailport)?, replica_with_clients(bench)?);
            outage::longest_gap(address, || true)?;
            let processes = Processes::of_pods(|name| name == pod)?;
            if crashes { processes.signal("KILL") } else { lab.kube.delete("Pod", &format!("{NAMESPACE}/{pod}")) }?;
            table.add(row, System::Tailport, outage::longest_gap(address, || processes.have_ended())?.as_secs_f64());
            if crashes {
                // The kubelet doubles its delay with each crash of one pod, so the next turn needs a new pod.
                lab.kube.replace_pod(&format!("{NAMESPACE}/{pod}"))?;
            }
            wait_until_all_serve(bench)?;
        }
    }
    clean_up(bench)
}

/// Returns the seconds until all the new names have answered.
fn add(Bench { lab, systems, .. }: &Bench, system: System, names: &[String]) -> Result<f64> {
    let start = Instant::now();
    if system == System::Official {
        for name in names {
            let annotations = json!({"tailscale.com/expose": "true", "tailscale.com/hostname": name, "tailscale.com/proxy-group": "theirs"});
            systems.service(name, &annotations)?;
        }
    } else {
        let lines: Value =
            names.iter().map(|name| (format!("{name}.{PORT}"), format!("default/backend:{PORT}"))).collect();
        let groups: Value = names.iter().map(|name| (format!("proxy-group.tailport.dev/{name}"), GROUP)).collect();
        let patch = json!({"metadata": {"annotations": groups}, "data": lines});
        lab.kube.patch("ConfigMap", &format!("{NAMESPACE}/tcp-services"), &patch)?;
    }
    systems.wait_for_answers(names, PORT)?;
    Ok(start.elapsed().as_secs_f64())
}

/// The pod to which the laptop sends its traffic for tailport's first Service.
fn replica_with_clients(Bench { lab, .. }: &Bench) -> Result<String> {
    let (status, address) = (lab.laptop.status()?, format!("{}/32", lab.laptop.addresses_of("svc-tailport-0")?[0]));
    let mut peers = status["Peer"].as_object().into_iter().flat_map(|peers| peers.values());
    let host = peers.find(|peer| peer["AllowedIPs"].as_array().is_some_and(|all| all.contains(&json!(address))));
    Ok(format!("tailport-{}", host.and_then(|peer| peer["HostName"].as_str()).context("no replica has the Service")?))
}

fn wait_until_all_serve(bench: &Bench) -> Result<()> {
    eventually_within(TIMEOUT, "both replicas advertise every Service", || {
        for ordinal in 0..2 {
            let host = bench.lab.kube.get("TailnetHost", &format!("{NAMESPACE}/{GROUP}-{ordinal}"))?;
            let services = host["status"]["proxy"]["services"].as_object().cloned().unwrap_or_default();
            ensure!(
                services.values().filter(|service| service["approved"] == true).count() == bench.count(500) as usize
            );
        }
        Ok(())
    })?;
    bench.lab.wait_for_rollout()?;
    stay_idle(bench, 8);
    Ok(())
}

fn clean_up(bench: &Bench) -> Result<()> {
    let Bench { lab, systems, .. } = bench;
    let names: Vec<_> = lab.tailnet.services()?.into_keys().collect();
    let (ours, theirs): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| name.starts_with("svc-tailport-"));
    systems.route(&ours, PORT, false)?;
    theirs.iter().try_for_each(|name| lab.kube.delete("Service", &format!("default/{name}")))?;
    eventually_within(TIMEOUT, "the Services have gone", || {
        ensure!(lab.tailnet.services()?.is_empty());
        Ok(())
    })?;
    lab.kubectl(&["delete", "proxygroups.tailport.dev/many", "proxygroups.tailscale.com/theirs"])?;
    lab.tailnet.lab_api.set(&json!({"ExtraPeers": 0, "AutoApproveServices": false}))
}
