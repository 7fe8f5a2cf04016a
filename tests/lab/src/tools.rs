//! Finds, installs and builds the programs that the lab runs.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::stderr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use crate::Run;

pub(crate) const TAILSCALE: &str = "v1.102.5";

/// Debug information is a large part of a cold build. `.ci/run` has the same flags, to share what is compiled.
const GO_FLAGS: &str = "-trimpath -buildvcs=false -gcflags=all=-dwarf=false -ldflags=-w";

/// Programs from conda-forge, and their packages.
const CONDA: &[(&str, &str)] = &[
    ("etcd", "etcd=3.4.16"),
    ("kube-apiserver", "kubernetes-server=1.34.3"),
    ("kube-controller-manager", "kubernetes-server=1.34.3"),
    ("kube-scheduler", "kubernetes-server=1.34.3"),
    ("kubectl", "kubernetes-client=1.34.3"),
    ("kubelet", "kubernetes-node=1.34.3"),
    ("kube-proxy", "kubernetes-node=1.34.3"),
    ("helm", "kubernetes-helm=4.2.0"),
    ("coredns", "coredns=1.8.4"),
    ("actionlint", "actionlint=1.7.12"),
    ("initdb", "postgresql=18.6"),
    ("valkey-server", "valkey-server=9.1.0"),
    ("oauth2-proxy", "oauth2-proxy=7.15.1"),
    ("gitea", "gitea=1.25.5"),
    ("lua", "lua=5.1.5"),
    ("curl", "curl"),
    ("openssl", "openssl"),
];

/// What only the full lab needs, and its Debian packages.
const DEBIAN: &[(&str, &str)] = &[
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("runc", "runc"),
    ("ptp", "containernetworking-plugins"),
    ("ip", "iproute2"),
    ("iptables", "iptables"),
    ("haproxy", "haproxy"),
    ("pebble", "pebble"),
    ("conntrack", "conntrack"),
    ("busybox", "busybox-static"),
    ("nsenter", "util-linux"),
    ("tinyproxy", "tinyproxy-bin"),
    ("vsftpd", "vsftpd"),
    ("chromedriver", "chromium-driver"),
    ("/usr/lib/python3/dist-packages/jwt/__init__.py", "python3-jwt"),
    ("nc.openbsd", "netcat-openbsd"),
    ("git", "git"),
    ("ssh", "openssh-client"),
];

pub fn repository() -> &'static Path {
    let lab = Path::new(env!("CARGO_MANIFEST_DIR"));
    lab.ancestors().nth(2).unwrap_or(lab)
}

pub fn cache() -> PathBuf {
    repository().join("target/lab")
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The project's own programs, then the user's PATH, then what the lab installed.
pub fn search_path() -> OsString {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let installed = ["go", "conda/bin", "debian/usr/bin"].map(|dir| cache().join(dir));
    let system = ["/usr/sbin", "/sbin", "/usr/lib/cni", "/opt/cni/bin"].map(PathBuf::from);
    let dirs = [cache().join("bin")].into_iter().chain(env::split_paths(&inherited)).chain(installed).chain(system);
    env::join_paths(dirs).unwrap_or(inherited)
}

pub fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|dir| dir.join(program)).find(|path| path.is_file())
}

const PROXY_VARIABLES: [&str; 6] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"];

/// A command for use inside the lab. It ignores HTTP proxies, which cannot reach the lab.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", search_path());
    for variable in PROXY_VARIABLES {
        command.env_remove(variable);
    }
    command
}

/// Tells child processes to skip `prepare`. It is already done, and they may have no network.
pub const PREPARED: &str = "LAB_PREPARED";

/// Installs and builds what the light lab needs, once per process.
pub fn prepare() -> Result<()> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    if env::var_os(PREPARED).is_some() {
        return Ok(());
    }
    let work = || {
        let _lock = lock()?;
        install_conda_packages(&cache().join("conda"), &missing(CONDA))?;
        install_tailscale(&["tailscaled", "tailscale", "derper"])?;
        build_engine()?;
        crate::gateway_api::download()?;
        [("bin/lab-control", "."), ("bin/lab-web", "./web")].into_iter().try_for_each(|(program, package)| {
            go("tests/lab/control")?.args(["build", "-o"]).arg(cache().join(program)).arg(package).run_streaming()
        })
    };
    OUTCOME.get_or_init(|| work().map_err(|error| format!("{error:#}"))).clone().map_err(|error| anyhow!(error))
}

pub fn prepare_full() -> Result<()> {
    prepare()?;
    install_debian_packages(DEBIAN)
}

/// Takes programs and their packages.
pub(crate) fn install_debian_packages(table: &[(&str, &'static str)]) -> Result<()> {
    let _lock = lock()?;
    let packages = missing(table);
    if packages.is_empty() {
        return Ok(());
    }
    if !is_root() || find("apt-get").is_none() {
        bail!("the full lab needs these Debian packages, or their equivalents: {}", packages.join(" "));
    }
    let apt = || installer("apt-get");
    apt().args(["update", "-qq"]).run_streaming()?;
    apt()
        .env("DEBIAN_FRONTEND", "noninteractive")
        .args(["install", "-qq", "--yes", "--no-install-recommends"])
        .args(packages)
        .run_streaming()
}

/// Gets `prometheus` or `promtool`. conda-forge has no promtool. Debian's package is only unpacked, because installing it
/// would start a server.
pub fn unpack_prometheus(program: &str) -> Result<()> {
    if find(program).is_some() {
        return Ok(());
    }
    let (_lock, scratch) = (lock()?, tempfile::tempdir()?);
    let fetch = format!("apt-get download -qq {program} 2>/dev/null || apt-get download -qq prometheus");
    let script = format!(r#"{fetch} || {{ apt-get update -qq; {fetch}; }}; dpkg-deb --extract ./*.deb "$0""#);
    let unpacked =
        installer("sh").current_dir(&scratch).args(["-ec", &script]).arg(cache().join("debian")).run_streaming();
    unpacked.with_context(|| format!("the tests need {program}; put it on PATH"))
}

pub fn install_helm() -> Result<()> {
    let packages: Vec<_> = missing(CONDA).into_iter().filter(|package| package.contains("helm")).collect();
    install_conda_packages(&cache().join("conda"), &packages)
}

pub fn build_engine() -> Result<()> {
    go("engine")?
        .args(["build", "-tags", &engine_tags()?, "-o"])
        .arg(cache().join("bin/tailport-engine"))
        .run_streaming()
}

/// Builds `tailport`, and returns its path.
pub fn build_tailport(release: bool) -> Result<PathBuf> {
    if release {
        return build_release(None);
    }
    built_executable(cargo().args(["build", "--bin", "tailport"]), "tailport")
}

/// Builds an optimised `tailport` that knows its commit. Without a target it is for this machine.
pub fn build_release(target: Option<&str>) -> Result<PathBuf> {
    let commit =
        Command::new("git").current_dir(repository()).args(["describe", "--always", "--dirty", "--exclude=*"]).run();
    let mut cargo = cargo();
    cargo
        .args(["build", "--locked", "--release", "--bin", "tailport"])
        .args(target.map(|name| format!("--target={name}")));
    built_executable(cargo.envs(commit.ok().map(|commit| ("TAILPORT_COMMIT", commit.trim().to_owned()))), "tailport")
}

/// Runs a Cargo build, and returns where it put the executable of one target.
pub fn built_executable(cargo: &mut Command, target: &str) -> Result<PathBuf> {
    let artifacts = built_artifacts(cargo)?.into_iter();
    let mut executables =
        artifacts.filter(|a| a["target"]["name"] == target).filter_map(|a| a["executable"].as_str().map(PathBuf::from));
    executables.next().with_context(|| format!("Cargo built no {target}"))
}

/// Runs a Cargo build, and returns its JSON messages.
pub fn built_artifacts(cargo: &mut Command) -> Result<Vec<Value>> {
    let messages = cargo.arg("--message-format=json-render-diagnostics").stderr(stderr()).run()?;
    Ok(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(repository());
    // `cargo run` sets these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The `go` command, in one of the repository's modules.
pub fn go(module: &str) -> Result<Command> {
    find("go").context("the lab needs Go 1.26: see https://go.dev/doc/install")?;
    let mut go = installer("go");
    go.current_dir(repository().join(module)).env("CGO_ENABLED", "0").env("GOFLAGS", GO_FLAGS);
    if ["engine", "tests/lab/conformance"].contains(&module) {
        go.env("GOTOOLCHAIN", toolchain_of(&repository().join(module))?);
    }
    Ok(go)
}

/// The engine and Gateway API's suite need a later Go than the lab. Naming the version makes Go download it, even where the default is
/// `GOTOOLCHAIN=local`.
pub fn toolchain_of(directory: &Path) -> Result<String> {
    let module = fs::read_to_string(directory.join("go.mod"))?;
    let version = module.lines().find_map(|line| line.strip_prefix("go ")).context("go.mod names no Go")?;
    Ok(format!("go{version}"))
}

pub fn engine_tags() -> Result<String> {
    Ok(fs::read_to_string(repository().join("engine/build-tags"))?.trim().to_owned())
}

/// A command that writes to standard error, to keep standard output free for the user's command.
fn installer(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", search_path()).stdout(stderr());
    command
}

fn lock() -> Result<File> {
    fs::create_dir_all(cache().join("bin"))?;
    let file = File::create(cache().join("lock"))?;
    file.lock()?;
    Ok(file)
}

fn missing(table: &[(&str, &'static str)]) -> Vec<&'static str> {
    let mut packages: Vec<_> = table.iter().filter(|(program, _)| find(program).is_none()).map(|row| row.1).collect();
    packages.dedup();
    packages
}

/// Installs conda-forge packages in a directory, which is created if it is missing.
pub fn install_conda_packages(prefix: &Path, packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let Some(conda) = ["micromamba", "mamba", "conda"].into_iter().find(|program| find(program).is_some()) else {
        bail!(
            "the lab needs the programs of these conda-forge packages: {}. Put them on PATH, or install micromamba \
             (https://mamba.readthedocs.io) and the lab will fetch them",
            packages.join(" ")
        );
    };
    eprintln!("lab: installing {}", packages.join(" "));
    let verb = if prefix.join("conda-meta").exists() { "install" } else { "create" };
    let flags = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"];
    installer(conda).arg(verb).args(flags).arg(prefix).args(packages).run_streaming()
}

pub(crate) fn install_tailscale(programs: &[&str]) -> Result<()> {
    let absent = programs.iter().filter(|program| find(program).is_none());
    let packages: Vec<_> = absent.map(|program| format!("tailscale.com/cmd/{program}@{TAILSCALE}")).collect();
    if packages.is_empty() {
        return Ok(());
    }
    eprintln!("lab: building {}", packages.join(" "));
    go(".")?.env("GOBIN", cache().join("go")).arg("install").args(packages).run_streaming()
}
