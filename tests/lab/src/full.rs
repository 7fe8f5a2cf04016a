//! The full lab's Linux namespaces. The caller becomes the laptop, and a veth pair connects it to the node.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::net::Ipv4Addr;
use std::process::ExitStatus;

use anyhow::{Result, ensure};

use crate::sandbox::Location;
use crate::{Sandbox, eventually, tools};

pub(crate) const NODE: Ipv4Addr = Ipv4Addr::new(10, 99, 0, 1);
pub(crate) const LAPTOP: Ipv4Addr = Ipv4Addr::new(10, 99, 0, 2);
pub(crate) const POD_CIDR: &str = "10.244.0.0/24";
pub(crate) const SERVICE_CIDR: &str = "10.96.0.0/16";
pub(crate) const API_SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 1);

const INSIDE: &str = "LAB_INSIDE_NAMESPACES";

/// The kubelet leaves its cgroups behind. Cgroups that are in use, also by another lab, cannot be removed.
const REMOVE_CGROUPS: &str =
    "find /sys/fs/cgroup/k8s.io /sys/fs/cgroup/*/k8s.io -depth -type d -exec rmdir {} + 2>&1 | { ! grep -q busy; }";

/// The sysctls that the kubelet would set for the whole machine. The lab mounts files with these values over them, so
/// the kubelet changes nothing.
const KUBELET_SYSCTLS: [(&str, u32); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

/// Runs a command in new network, mount and process namespaces, where it may call `Lab::full`.
pub fn enter_namespaces(command: &[OsString]) -> Result<ExitStatus> {
    ensure!(tools::is_root(), "the full lab runs real pods, so it needs root");
    tools::prepare_full()?;
    let sandbox = Sandbox::with_cleanup(REMOVE_CGROUPS)?;
    // If this process dies, the shell is killed. The shell is PID 1, so every process in the namespace dies with it.
    let status = tools::command("setpriv")
        .args(["--pdeathsig=KILL", "unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"])
        .args(["sh", "-c", r#""$@"; exit $?"#, "init"])
        .args(command)
        .env(INSIDE, "true")
        .env(tools::PREPARED, "true")
        .env("TMPDIR", sandbox.path(""))
        .status()?;
    Ok(status)
}

pub fn inside_namespaces() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Sets up this process's network as the laptop, creates the node's namespaces, and returns the node's location.
pub(crate) fn set_up_network(sandbox: &Sandbox) -> Result<Location> {
    ensure!(inside_namespaces(), "the full lab must run under `cargo lab`, which gives it namespaces of its own");
    let here = Location { address: LAPTOP, process: None };
    let resolver = sandbox.write("resolv.conf", "nameserver 100.100.100.100\nsearch tailnet.test\n")?;
    // The resolver's file may be a link into /run.
    here.script(&format!(
        r#"real=$(realpath -m /etc/resolv.conf); mount -t tmpfs tmpfs /run; mkdir -p /run/tailscale
        [ -e "$real" ] || install -D /dev/null "$real"; mount --bind {resolver} "$real""#
    ))?;

    let holder = sandbox.daemon("node", tools::command("unshare").args(["--net", "--mount", "sleep", "infinity"]))?;
    eventually("the node has its namespaces", || {
        ensure!(fs::read_to_string(format!("/proc/{holder}/comm"))?.trim() == "sleep");
        Ok(())
    })?;
    here.script(&format!(
        "ip link set lo up; ip link add eth0 type veth peer name eth0 netns {holder}
        ip address add {LAPTOP}/24 dev eth0; ip link set eth0 up; ip route add default via {NODE}"
    ))?;

    let node = Location { address: NODE, process: Some(holder) };
    let dir = sandbox.path("");
    let dir = dir.display();
    node.script(&format!(
        "ip link set lo up; ip address add {NODE}/24 dev eth0; ip link set eth0 up
        ip link add nowhere type bridge; ip link set nowhere up; ip route add default dev nowhere
        echo 1 > /proc/sys/net/ipv4/ip_forward
        mount --make-rshared /; mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /var/log
        mkdir {dir}/var-lib {dir}/var-lib-work
        mount -t overlay -o lowerdir=/var/lib,upperdir={dir}/var-lib,workdir={dir}/var-lib-work overlay /var/lib"
    ))?;
    for (name, value) in KUBELET_SYSCTLS {
        let copy = sandbox.write(&format!("sysctl/{name}"), value.to_string())?;
        node.script(&format!("[ ! -e /proc/sys/{name} ] || mount --bind {copy} /proc/sys/{name}"))?;
    }
    Ok(node)
}
