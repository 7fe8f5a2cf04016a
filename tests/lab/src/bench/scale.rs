//! How tailport's costs grow with the number of hosts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{NAMESPACE, eventually_within};

use super::memory::stay_idle;
use super::systems::System;
use super::{Bench, hosts};

/// The resources whose writes are counted. Leases are left out because they are renewed at a fixed rate, and
/// ConfigMaps because the benchmark edits them.
const RESOURCES: [&str; 7] = ["tailnethosts", "proxygroups", "secrets", "roles", "services", "statefulsets", "events"];
const QUIET: Duration = Duration::from_secs(3);

pub fn measure(bench: &Bench) -> Result<()> {
    System::OPERATORS.into_iter().try_for_each(|system| bench.systems.remove_extra_hosts(system))?;
    for total in [10, 100, 500].map(|total| bench.count(total)) {
        let add = |what: &str, value| bench.table.add(&format!("hosts_{total}_{what}"), System::Tailport, value);
        let (before, had) = (stable_write_count(bench)?, bench.systems.hosts(System::Tailport).len());
        let added = f64::from(total - u32::try_from(had)?);
        add("seconds", bench.systems.grow_to(System::Tailport, total)?);
        add("writes_per_host", (stable_write_count(bench)? - before) / added);

        eventually_within(Duration::from_mins(5), "no host has an active peer", || {
            std::thread::sleep(QUIET);
            let hosts = bench.lab.kube.list("TailnetHost", NAMESPACE)?;
            ensure!(hosts.iter().all(|host| host["status"]["proxy"]["peers"].is_null()));
            Ok(())
        })?;
        let processes = [System::Tailport.proxies()?, System::Tailport.operator()?];
        let cpu_time = || processes.iter().map(lab::Processes::cpu_time).sum::<Result<Duration>>();
        let (used, start) = (cpu_time()?, Instant::now());
        stay_idle(bench, 20);
        add("idle_millicores", cpu_time()?.saturating_sub(used).div_duration_f64(start.elapsed()) * 1000.0);
        add("proxies_mib", processes[0].memory_mib()?);
        add("operator_mib", processes[1].memory_mib()?);

        let before = stable_write_count(bench)?;
        bench.systems.route(&[bench.systems.first_host(System::Tailport)?], 9, true)?;
        add("writes_per_edit", stable_write_count(bench)? - before);
        bench.systems.route(&[bench.systems.first_host(System::Tailport)?], 9, false)?;
        stable_write_count(bench)?;
        add("new_port_seconds", hosts::add_port(bench)?);
    }
    Ok(())
}

/// The API server's own count of writes, once it has stopped rising.
fn stable_write_count(bench: &Bench) -> Result<f64> {
    let mut last = writes(bench)?;
    eventually_within(Duration::from_mins(5), "the writes have stopped", || {
        std::thread::sleep(QUIET);
        let earlier = std::mem::replace(&mut last, writes(bench)?);
        ensure!(last <= earlier, "there were {} more", last - earlier);
        Ok(last)
    })
}

fn writes(bench: &Bench) -> Result<f64> {
    let has =
        |line: &str, label, values: &[&str]| values.iter().any(|value| line.contains(&format!(",{label}=\"{value}\"")));
    let metrics = bench.lab.kubectl(&["get", "--raw=/metrics"])?;
    let counts = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total")
            && has(line, "resource", &RESOURCES)
            && has(line, "verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"])
    });
    counts.map(|line| Ok(line.rsplit(' ').next().context("no count")?.parse::<f64>()?)).sum()
}
