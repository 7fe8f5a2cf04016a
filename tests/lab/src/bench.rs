//! `cargo lab bench`: for how long new connections fail when a host moves, beside bare tsnet.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{Lab, NAMESPACE, Run, eventually, image, tools};
use serde_json::json;

const BACKEND_PORT: u16 = 7000;
/// A probe's time-out, and so the figures' resolution.
const PROBE: Duration = Duration::from_millis(100);
/// How long probes must succeed before a turn starts, and before it counts as over.
const STEADY: Duration = Duration::from_secs(3);

pub fn prepare() -> Result<()> {
    let out = tools::cache().join("bin/lab-baseline");
    tools::go("tests/lab/control")?
        .args(["build", "-tags", &tools::engine_tags()?, "-o"])
        .arg(out)
        .arg("./baseline")
        .show()
}

pub fn run(lab: &Lab, set: &[String], turns: usize) -> Result<()> {
    lab.install(set)?;
    let backend = start_backend(lab)?;
    start_baseline(lab, backend)?;
    lab.kube.apply(
        "Service",
        "default/backend",
        json!({"spec": {"type": "ExternalName", "externalName": backend.ip()}}),
    )?;
    lab.kube.apply(
        "ConfigMap",
        &format!("{NAMESPACE}/tcp-services"),
        json!({"data": {"tailport.80": format!("default/backend:{BACKEND_PORT}")}}),
    )?;

    let holder = || {
        let host = lab.kube.get("TailnetHost", &format!("{NAMESPACE}/tailport"))?;
        Ok(host["status"]["proxy"]["holder"]["replica"].as_str().unwrap_or_default().to_owned())
    };
    let baseline = || Ok(fs::read_to_string(lab.sandbox.path("baseline/holder"))?);
    let (mut moves, mut restarts, mut crashes) = (Vec::new(), Vec::new(), Vec::new());
    for turn in 1..=turns {
        moves.push(outage(lab, "tailport", &holder, |pod| lab.kube.delete("Pod", &format!("{NAMESPACE}/{pod}")))?);
        restarts.push(outage(lab, "tsnet", &baseline, |pod| lab.kube.delete("Pod", &format!("default/{pod}")))?);
        // Frozen and not killed, as on a lost node: the kubelet would start a killed container again at once.
        let mut frozen = String::new();
        crashes.push(outage(lab, "tailport", &holder, |pod| {
            frozen = processes_of(pod)?;
            signal("STOP", &frozen)
        })?);
        signal("CONT", &frozen)?;
        eprintln!(
            "lab: turn {turn} of {turns}: {:.1?}",
            [&moves, &restarts, &crashes].map(|samples| samples[turn - 1])
        );
    }
    println!("{:<15}{:<40}tsnet", "", "tailport");
    println!("{:<15}{:<40}{}", "move_seconds", summary(moves), summary(restarts));
    println!("{:<15}{:<40}-", "crash_seconds", summary(crashes));
    Ok(())
}

/// A move is either quick or loses a handshake, so the median alone says little.
fn summary(mut samples: Vec<Duration>) -> String {
    samples.sort();
    let at = |index: usize| samples.get(index).map_or(f64::NAN, Duration::as_secs_f64);
    let mean = samples
        .iter()
        .sum::<Duration>()
        .checked_div(samples.len().try_into().unwrap_or(0))
        .unwrap_or_default()
        .as_secs_f64();
    format!(
        "median {:.1}, mean {mean:.1} ({:.1} to {:.1})",
        at(samples.len() / 2),
        at(0),
        at(samples.len().saturating_sub(1))
    )
}

/// The longest time between two new connections that succeed, while a disturbed pod gives the host up.
fn outage(
    lab: &Lab,
    host: &str,
    holder: &dyn Fn() -> Result<String>,
    disturb: impl FnOnce(&str) -> Result<()>,
) -> Result<Duration> {
    lab.wait_for_rollout()?;
    let address = eventually("the host is on the tailnet", || {
        lab.laptop.addresses_of(host)?.first().copied().context("no address")
    })?;
    // A relayed path survives a move much better, and most clients do not have one.
    eventually("the path is direct", || {
        lab.laptop.tailscale().args(["ping", "--until-direct", &address.to_string()]).run()
    })?;
    let address = SocketAddr::new(address, 80);
    longest_gap(address, || Ok(true))?;
    let first = holder()?;
    disturb(&first)?;
    longest_gap(address, || Ok(![first.as_str(), ""].contains(&holder()?.as_str())))
}

/// Probes until they have long succeeded, and `has_moved`.
fn longest_gap(address: SocketAddr, has_moved: impl Fn() -> Result<bool>) -> Result<Duration> {
    let probe = || {
        let mut stream = TcpStream::connect_timeout(&address, PROBE)?;
        stream.set_read_timeout(Some(PROBE))?;
        stream.read_exact(&mut [0])
    };
    let (mut last_success, mut last_failure, mut longest) = (Instant::now(), Instant::now(), Duration::ZERO);
    let mut moved = false;
    while last_failure.elapsed() < STEADY {
        if !moved {
            (moved, last_failure) = (has_moved()?, Instant::now());
        }
        ensure!(last_success.elapsed() < Duration::from_mins(1), "{address} has been out for a minute");
        if probe().is_ok() {
            longest = longest.max(last_success.elapsed());
            last_success = Instant::now();
        } else {
            last_failure = Instant::now();
        }
        thread::sleep(PROBE / 5);
    }
    Ok(longest)
}

fn start_backend(lab: &Lab) -> Result<SocketAddr> {
    let listener = TcpListener::bind((lab.outside_address(), BACKEND_PORT))?;
    let address = listener.local_addr()?;
    thread::spawn(move || listener.incoming().flatten().for_each(|mut client| drop(client.write_all(b"."))));
    Ok(address)
}

fn start_baseline(lab: &Lab, backend: SocketAddr) -> Result<()> {
    let state = lab.sandbox.path("baseline");
    fs::create_dir(&state)?;
    let container = json!({
        "name": "tsnet", "image": image::BUSYBOX,
        "command": ["/lab/lab-baseline", "-dir=/state", "-control", lab.tailnet.login_server, "-backend", backend],
        "env": [{"name": "TS_AUTHKEY", "value": lab.tailnet.reusable_key(&["tag:k8s"])?}, {"name": "TS_NO_LOGS_NO_SUPPORT", "value": "true"}],
        "volumeMounts": [{"name": "state", "mountPath": "/state"}, {"name": "lab", "mountPath": "/lab"}],
    });
    let volumes = json!([{"name": "state", "hostPath": {"path": state}}, {"name": "lab", "hostPath": {"path": tools::cache().join("bin")}}]);
    let labels = json!({"app": "tsnet"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": volumes}});
    let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template});
    lab.kube.apply("Deployment", "default/tsnet", json!({"spec": spec})).map(drop)
}

/// The ids of a pod's processes, by the host name that they see.
fn processes_of(pod: &str) -> Result<String> {
    let in_pod =
        |id: &String| fs::read_to_string(format!("/proc/{id}/root/etc/hostname")).is_ok_and(|name| name.trim() == pod);
    let ids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(ids.filter(in_pod).collect::<Vec<_>>().join(" "))
}

fn signal(name: &str, processes: &str) -> Result<()> {
    Command::new("sh").args(["-c", &format!("kill -s {name} {processes}")]).run().map(drop)
}
