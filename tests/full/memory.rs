//! The proxy under a memory limit.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::eventually;
use serde_json::json;

use crate::WORLD;
use crate::support::{World, condition, items};

const HOSTS: usize = 16;
/// Without a budget each would get megabytes of buffers, and together they would exceed the limit.
const STALLED_PER_HOST: usize = 15;
const ACTIVE_PER_HOST: usize = 2;
const SIZE: u64 = 8 << 20;

/// Sends `SIZE` bytes while it receives, and returns the number of bytes received.
fn exchange(mut stream: &TcpStream) -> io::Result<u64> {
    thread::scope(|scope| {
        scope.spawn(move || {
            io::copy(&mut io::repeat(1).take(SIZE), &mut stream).and_then(|_| stream.shutdown(Shutdown::Write))
        });
        io::copy(&mut { stream }, &mut io::sink())
    })
}

/// The first byte selects an exchange (`x`) or an endless download.
fn serve(mut stream: TcpStream) -> io::Result<u64> {
    let mut choice = [0];
    stream.read_exact(&mut choice)?;
    if choice == *b"x" { exchange(&stream) } else { io::copy(&mut io::repeat(0), &mut stream) }
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn parallel_and_stalled_transfers_do_not_get_a_proxy_killed() -> Result<()> {
    let world = WORLD.write();
    let listener = TcpListener::bind((world.outside_address(), 7700))?;
    thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(thread::spawn(|| serve(stream)))));
    world.add_service_to_laptop("bulk", 7700)?;
    world.apply_group("bulk", json!({"replicas": 1, "drainSeconds": 0}))?;
    let hosts: Vec<_> = (0..HOSTS).map(|number| format!("bulk-{number}")).collect();
    let groups = hosts.iter().map(|host| (format!("proxy-group.tailport.dev/{host}"), "bulk"));
    world.annotate("ConfigMap", "tailport/tcp-services", groups.collect())?;
    world.patch_routes(hosts.iter().map(|host| (format!("{host}.80"), "data/bulk:7700")).collect())?;
    let open = |host: &str, choice: &[u8]| -> Result<TcpStream> {
        let mut stream = eventually("the host answers", || world.laptop.connect(host, 80))?;
        stream.set_read_timeout(Some(Duration::from_mins(2)))?;
        stream.write_all(choice)?;
        Ok(stream)
    };

    let mut stalled = Vec::new();
    for host in hosts.iter().cycle().take(HOSTS * STALLED_PER_HOST) {
        let stream = open(host, b"d")?;
        io::copy(&mut (&stream).take(SIZE / 8), &mut io::sink())?;
        stalled.push(stream);
    }
    let active =
        hosts.iter().cycle().take(HOSTS * ACTIVE_PER_HOST).map(|host| open(host, b"x")).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        for transfer in active.iter().map(|stream| scope.spawn(|| exchange(stream))).collect::<Vec<_>>() {
            assert_eq!(transfer.join().unwrap().unwrap(), SIZE);
        }
    });
    check_never_killed(&world, "tailport-bulk-0")?;
    drop(stalled);
    world.patch_routes(hosts.iter().map(|host| (format!("{host}.80"), ())).collect())?;
    world.kube.delete("ProxyGroup", "bulk")?;
    eventually("the group is gone", || {
        ensure!(!world.kube.exists("ProxyGroup", "bulk")?);
        Ok(())
    })
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_memory_limit_that_is_too_small_is_reported_with_a_sufficient_limit_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    let limit = |memory: &str| {
        let resources = json!({"requests": {"memory": "32Mi"}, "limits": {"memory": memory}});
        world.apply(
            "ProxyClass",
            "small",
            json!({"spec": {"statefulSet": {"pod": {"tailscaleContainer": {"resources": resources}}}}}),
        )
    };
    limit("128Mi")?;
    world.apply_group("small", json!({"replicas": 1, "drainSeconds": 0, "proxyClass": "small"}))?;
    world.add_service_to_laptop("small", 7701)?;
    world.tailnet.lab_api.set(&json!({"ExtraPeers": 1500}))?;
    let hosts: Vec<_> = (0..12).map(|number| format!("small-{number}")).collect();
    let groups = hosts.iter().map(|host| (format!("proxy-group.tailport.dev/{host}"), "small"));
    world.annotate("ConfigMap", "tailport/tcp-services", groups.collect())?;
    world.patch_routes(hosts.iter().map(|host| (format!("{host}.80"), "data/small:7701")).collect())?;

    let outcome = (|| {
        let message = eventually("the group names a limit for all its hosts", || {
            let message = world.wait_for_reason("ProxyGroup", "small", "Ready", "MemoryLimit")?;
            ensure!(message.contains("128Mi is too small for 12 hosts that each see 15"), "{message}");
            Ok(message)
        })?;
        eventually("some hosts serve, and the others and doctor say why they do not", || {
            let reason = |host: &String| Ok(condition(&world.host(host)?, "Ready")["reason"].clone());
            let reasons = hosts.iter().map(reason).collect::<Result<Vec<_>>>()?;
            ensure!(reasons.iter().all(|reason| reason == "Serving" || reason == "MemoryLimit"), "{reasons:?}");
            ensure!(reasons.contains(&"Serving".into()), "{reasons:?}");
            let waiting =
                reasons.iter().position(|reason| reason == "MemoryLimit").context("no host waits for memory")?;
            let (code, findings) = world.tailport(&["doctor", &hosts[waiting]])?;
            ensure!(code == 1 && findings.to_string().contains(&message), "{findings}");
            Ok(())
        })?;
        check_never_killed(&world, "tailport-small-0")?;

        limit(message.rsplit(' ').next().context("the message has no limit")?)?;
        world.wait_for_reason("ProxyGroup", "small", "Ready", "Available")?;
        hosts.iter().try_for_each(|host| world.wait_for_host(host, "Serving").map(drop))?;
        check_never_killed(&world, "tailport-small-0")
    })();
    world.tailnet.lab_api.set(&json!({"ExtraPeers": 0}))?;
    world.patch_routes(hosts.iter().map(|host| (format!("{host}.80"), ())).collect())?;
    world.kube.delete("ProxyGroup", "small")?;
    outcome
}

pub fn check_never_killed(world: &World, pod: &str) -> Result<()> {
    let object = world.kube.get("Pod", &format!("tailport/{pod}"))?;
    ensure!(object["spec"]["containers"][0]["resources"]["limits"]["memory"].is_string());
    ensure!(items(&object["status"]["containerStatuses"]).all(|container| container["restartCount"] == 0));
    // The kernel could have killed only the engine, which does not restart the container.
    let log = world.kubectl(&["logs", pod])?;
    ensure!(log.contains("Running") && !log.contains("has stopped"), "{log}");
    Ok(())
}
