//! The memory of the operators, and of the proxies when idle, in a transfer and with open connections.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use lab::{NAMESPACE, Processes, eventually};
use serde_json::json;

use super::load::{self, Direction};
use super::systems::System;
use super::{Bench, large_tailnet};

/// Memory counts as released once no more than this share of the growth is left.
const LEFT_OVER: f64 = 0.25;

pub fn measure(bench: &Bench) -> Result<()> {
    let Bench { systems, table, .. } = bench;
    systems.grow_to(System::Official, bench.count(20))?;
    systems.grow_to(System::Tailport, bench.count(50))?;
    stay_idle(bench, 20);
    table.add("idle_mib_per_host", System::Official, per_host(bench, System::Official)?);
    for _ in 0..bench.turns(3) {
        System::ALL.into_iter().try_for_each(|system| transfer(bench, system))?;
    }

    systems.grow_to(System::Tailport, bench.count(100))?;
    add_unrelated_objects(bench)?;
    stay_idle(bench, 20);
    table.add("idle_mib_per_host", System::Tailport, per_host(bench, System::Tailport)?);
    for system in System::OPERATORS {
        table.add("operator_mib", system, system.operator()?.memory_mib()?);
    }

    bench.lab.tailnet.lab_api.set(&json!({"TaggedPeers": true}))?;
    stay_idle(bench, 30);
    for system in System::OPERATORS {
        table.add("meshed_mib_per_host", system, per_host(bench, system)?);
    }
    bench.lab.tailnet.lab_api.set(&json!({"TaggedPeers": false}))?;
    System::OPERATORS.into_iter().try_for_each(|system| systems.remove_extra_hosts(system))
}

pub fn measure_connections(bench: &Bench) -> Result<()> {
    // Pods that have run many hosts still give memory back, which would hide the growth.
    large_tailnet::scale(bench, 0)?;
    large_tailnet::scale(bench, 2)?;
    stay_idle(bench, 20);
    // The UDP sessions stay open during the next step, which would otherwise reuse their memory.
    udp_sessions(bench)?;
    System::ALL.into_iter().try_for_each(|system| open_connections(bench, system))
}

/// Sends no traffic for this long, so that the next measurement is of an idle system.
pub fn stay_idle(bench: &Bench, seconds: u32) {
    thread::sleep(bench.seconds(seconds));
}

fn per_host(bench: &Bench, system: System) -> Result<f64> {
    let hosts = u32::try_from(bench.systems.hosts(system).len())?;
    Ok(system.proxies()?.memory_mib()? / f64::from(hosts))
}

fn transfer(bench: &Bench, system: System) -> Result<()> {
    let (address, proxies) = (bench.systems.direct_address(system)?, system.proxies()?);
    let (idle, period, backend) = (proxies.private_mib()?, bench.seconds(3), &bench.backend);
    let (peak, speed) = thread::scope(|scope| {
        let transfers = scope.spawn(|| {
            backend.transfer(address, Direction::Up, period)?;
            backend.transfer(address, Direction::Down, period)
        });
        let mut peak = idle;
        while !transfers.is_finished() {
            peak = peak.max(proxies.private_mib()?);
            thread::sleep(Duration::from_millis(20));
        }
        anyhow::Ok((peak, transfers.join().map_err(|_| anyhow!("the transfer panicked"))??))
    })?;
    bench.table.add("transfer_peak_mib", system, peak - idle);
    if system == System::Tailport {
        bench.table.add("crowded_down_mbps", system, speed);
        bench.table.add("given_back_seconds", system, seconds_until(&proxies, idle + (peak - idle) * LEFT_OVER)?);
    }
    Ok(())
}

/// Returns the seconds until the proxies use at most `mib`. Gives up after three minutes.
fn seconds_until(proxies: &Processes, mib: f64) -> Result<f64> {
    let start = Instant::now();
    while proxies.private_mib()? > mib && start.elapsed() < Duration::from_mins(3) {
        thread::sleep(Duration::from_millis(200));
    }
    Ok(start.elapsed().as_secs_f64())
}

fn add_unrelated_objects(bench: &Bench) -> Result<()> {
    let (kube, text) = (&bench.lab.kube, "x".repeat(2048));
    kube.apply("Namespace", "unrelated", json!({}))?;
    for number in 0..bench.count(2000) {
        let name = format!("unrelated/object-{number}");
        kube.apply("Service", &name, json!({"spec": {"clusterIP": "None", "ports": [{"port": 80}]}}))?;
        kube.apply("ConfigMap", &name, json!({"data": {"text": text}}))?;
        kube.apply("Secret", &name, json!({"stringData": {"text": text}}))?;
    }
    Ok(())
}

fn udp_sessions(bench: &Bench) -> Result<()> {
    let (address, proxies) = (bench.systems.direct_address(System::Tailport)?, System::Tailport.proxies()?);
    let line =
        json!({format!("{}.{}", bench.systems.first_host(System::Tailport)?, address.port()): "default/backend:echo"});
    bench.lab.kube.patch("ConfigMap", &format!("{NAMESPACE}/udp-services"), &json!({"data": line}))?;
    eventually("UDP answers", || Ok(load::udp_request(address)?))?;
    let (before, count) = (proxies.private_mib()?, bench.count(5000));
    // The sockets stay open so that no two have the same port.
    let _clients = (0..count).map(|_| load::udp_request(address)).collect::<Result<Vec<_>, _>>()?;
    stay_idle(bench, 10);
    let growth = proxies.private_mib()? - before;
    bench.table.add("kib_per_udp_session", System::Tailport, growth * 1024.0 / f64::from(count));
    Ok(())
}

fn open_connections(bench: &Bench, system: System) -> Result<()> {
    let (address, proxies, count) = (bench.systems.direct_address(system)?, system.proxies()?, bench.count(5000));
    let before = proxies.private_mib()?;
    let mut open = (0..count).map(|_| load::open(address)).collect::<Result<Vec<_>, _>>()?;
    stay_idle(bench, 10);
    let growth = proxies.private_mib()? - before;
    open.iter_mut().try_for_each(load::ping)?;
    bench.table.add("kib_per_connection", system, growth * 1024.0 / f64::from(count));
    Ok(())
}
