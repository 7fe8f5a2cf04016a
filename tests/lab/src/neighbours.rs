//! The real programs that users run beside tailport. They are built from their Go modules.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Lab, Run, tools};

/// Each program, its module and its version.
const PROGRAMS: [(&str, &str, &str); 5] = [
    ("cert-manager", "github.com/cert-manager/cert-manager", "v1.21.3"),
    ("external-dns", "sigs.k8s.io/external-dns", "v0.24.0"),
    ("helm-controller", "github.com/fluxcd/helm-controller", "v1.7.3"),
    ("kube-router", "github.com/cloudnativelabs/kube-router/v2", "v2.1.0"),
    ("source-controller", "github.com/fluxcd/source-controller", "v1.10.3"),
];

/// Not optimising halves the time of the build.
const GC_FLAGS: &str = "-gcflags=all=-dwarf=false -N -l";

fn source_of(program: &str) -> PathBuf {
    tools::cache().join("neighbours").join(program)
}

/// They need as late a Go as the engine.
fn go_in(directory: &Path) -> Result<Command> {
    let mut go = tools::go("engine")?;
    go.current_dir(directory);
    Ok(go)
}

pub fn prepare() -> Result<()> {
    tools::unpack_prometheus("prometheus")?;
    if tools::is_root() {
        tools::install_debian_packages(&[("ipset", "ipset")])?;
    }
    fs::create_dir_all(source_of(""))?;
    for (program, module, version) in PROGRAMS {
        let (source, built) = (source_of(program), tools::cache().join("go").join(program));
        if source.exists() && built.exists() {
            continue;
        }
        eprintln!("lab: building {program} {version}");
        let mut download = go_in(&source_of(""))?;
        download.stdout(Stdio::piped()).args(["mod", "download", "-json", &format!("{module}@{version}")]);
        let report: Value = serde_json::from_str(&download.run()?)?;
        let original = report["Dir"].as_str().context("Go named no directory")?;
        tools::command("cp").args(["-rT", "--no-preserve=mode", original]).arg(&source).run()?;
        // A downloaded module lacks the modules in its subdirectories.
        go_in(&source)?.args(["mod", "edit", &format!("-dropreplace={module}/api")]).run_streaming()?;
        let own_main = tools::repository().join(format!("tests/lab/neighbours/{program}.go"));
        if own_main.exists() {
            fs::copy(own_main, source.join("main.go"))?;
        }
        go_in(&source)?.args(["build", "-mod=mod", GC_FLAGS, "-o"]).arg(built).run_streaming()?;
    }
    Ok(())
}

impl Lab {
    /// Installs the CRDs in a directory of a program's module.
    pub fn install_crds_of(&self, program: &str, directory: &str) -> Result<()> {
        let crds = source_of(program).join(directory);
        self.command("kubectl").args(["apply", "--server-side", "--filename"]).arg(crds).run()?;
        self.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]).map(drop)
    }

    /// Runs a program beside the control plane, as the cluster's administrator, until the lab ends.
    pub fn start_neighbour(&self, program: &str, arguments: &[&str]) -> Result<()> {
        let mut command = self.servers.command(program);
        self.sandbox
            .daemon(program, command.env("KUBECONFIG", self.sandbox.path("kubeconfig")).args(arguments))
            .map(drop)
    }
}
