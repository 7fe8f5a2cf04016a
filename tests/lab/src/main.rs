//! `cargo lab`.

mod bench;
mod conformance;
mod demo;
mod matrix;
mod package;
mod suite;
mod upgrade;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Context, Result};
use clap::{Args, Parser};
use lab::{Lab, Layout, Options, Server, generated, image, tools};

/// Passes the path of the built `tailport` to the process inside the namespaces.
const TAILPORT: &str = "LAB_TAILPORT";

/// A real cluster and a real tailnet on this machine
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
enum Command {
    /// Add a ConfigMap line, reach its host over the tailnet, and remove the line again
    Demo {
        /// Open a shell on the laptop while the host is up
        #[arg(long)]
        shell: bool,
        #[command(flatten)]
        setup: Setup,
    },
    /// Run all tests, Rust and Go
    Test {
        /// Run only the Rust tests whose names contain one of these. Each must match a test
        filters: Vec<String>,
    },
    /// Compare tailport's performance with the official operator and bare tsnet
    Bench {
        #[command(flatten)]
        flags: bench::Flags,
        #[command(flatten)]
        setup: Setup,
    },
    /// Run Gateway API's conformance suite
    Conformance {
        #[command(flatten)]
        flags: conformance::Flags,
        #[command(flatten)]
        setup: Setup,
    },
    /// Build the product's image, for `docker load` or `ctr images import`
    Image {
        #[arg(long, value_name = "FILE", default_value = "target/tailport-image.tar")]
        out: PathBuf,
    },
    /// Build all that a release publishes
    Package(package::Flags),
    /// Run tests with the oldest and the newest Kubernetes, and with Helm 3 and 4
    Matrix {
        /// Run the full lab's tests whose names contain one of these
        #[arg(default_values = matrix::DEFAULT_FILTERS)]
        filters: Vec<String>,
    },
    /// Run tailport beside the real cert-manager, external-dns, Flux, Prometheus and kube-router
    Neighbours {
        /// Run only the tests whose names contain one of these
        filters: Vec<String>,
    },
    /// Run a command on the laptop of a fresh full lab, with the chart installed
    Run {
        #[command(flatten)]
        setup: Setup,
        #[arg(last = true, required = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Install an earlier commit, create every kind of host, and upgrade it in place under traffic
    Upgrade {
        #[arg(value_name = "REV")]
        revision: String,
        /// Do not upgrade, but save that commit's stored objects and its interface in this directory
        #[arg(long, value_name = "DIR")]
        save: Option<PathBuf>,
        #[command(flatten)]
        setup: Setup,
    },
    /// Regenerate the CRDs, the plain manifests and the reference
    Generate,
    /// Install and build the lab's programs, and print a PATH that includes them
    Path,
}

#[derive(Args)]
struct Setup {
    /// Set a Helm value
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Use this Headscale as the control server
    #[arg(long, value_name = "PROGRAM", env = "HEADSCALE")]
    headscale: Option<PathBuf>,
    /// Use an optimised build of tailport
    #[arg(long)]
    release: bool,
    #[command(flatten)]
    layout: Layout,
}

impl Setup {
    fn options(&self) -> Result<Options> {
        let tailport =
            env::var_os(TAILPORT).map_or_else(|| tools::build_tailport(self.release), |path| Ok(path.into()))?;
        Ok(Options { tailport, server: self.headscale.clone().map_or(Server::TAILSCALE, Server::Headscale) })
    }

    /// Runs this same command again inside the full lab's namespaces, and does `work` there.
    fn in_full_lab(&self, work: impl FnOnce(&Lab) -> Result<ExitCode>) -> Result<ExitCode> {
        let options = self.options()?;
        if lab::inside_namespaces() {
            eprintln!("lab: starting a cluster and a tailnet");
            return work(&Lab::full(&options, self.layout)?);
        }
        let mut variable = OsString::from(format!("{TAILPORT}="));
        variable.push(options.tailport);
        let again = ["env".into(), variable, env::current_exe()?.into()].into_iter().chain(env::args_os().skip(1));
        lab::enter_namespaces(&again.collect::<Vec<_>>()).map(exit_code)
    }
}

fn main() -> Result<ExitCode> {
    match Command::parse() {
        Command::Demo { shell, setup } => {
            let has_certificates = tools::is_root() && setup.headscale.is_none();
            let run_demo = |lab: &Lab| demo::run(lab, &setup.set, shell, has_certificates).map(|()| ExitCode::SUCCESS);
            if tools::is_root() {
                return setup.in_full_lab(run_demo);
            }
            eprintln!("lab: not root, so the pods will be plain processes");
            return run_demo(&Lab::light(&setup.options()?)?);
        }
        Command::Run { setup, command } => {
            return setup.in_full_lab(|lab| {
                lab.install(&setup.set)?;
                let (program, arguments) = command.split_first().context("no command")?;
                let status = lab.command(program).args(arguments).status();
                status.map(exit_code).with_context(|| format!("starting {}", program.display()))
            });
        }
        Command::Bench { flags, setup } => {
            if !lab::inside_namespaces() {
                bench::prepare()?;
            }
            let setup = Setup { release: true, ..setup };
            return setup.in_full_lab(|lab| bench::run(lab, &setup.set, &flags).map(|()| ExitCode::SUCCESS));
        }
        Command::Conformance { flags, setup } => {
            if !lab::inside_namespaces() {
                conformance::build()?;
            }
            return setup.in_full_lab(|lab| conformance::run(lab, &setup.set, &flags).map(exit_code));
        }
        Command::Upgrade { revision, save, setup } => {
            let release = upgrade::Release::at(&revision)?;
            release.build()?;
            return setup.in_full_lab(|lab| {
                upgrade::run(lab, &release, &setup.set, setup.headscale.is_some(), save.as_deref())
                    .map(|()| ExitCode::SUCCESS)
            });
        }
        Command::Test { filters } => suite::run(&filters)?,
        Command::Neighbours { filters } => suite::with_neighbours(&filters)?,
        Command::Package(flags) => package::run(&flags)?,
        Command::Matrix { filters } => matrix::run(&filters)?,
        Command::Image { out } => {
            tools::build_engine()?;
            image::product(&tools::build_tailport(true)?, &out)?;
            println!("wrote {} to {}", image::PRODUCT, out.display());
        }
        Command::Generate => {
            for (file, content) in generated::files(&tools::build_tailport(false)?)? {
                std::fs::write(tools::repository().join(file), content)?;
            }
        }
        Command::Path => {
            suite::prepare()?;
            println!("{}", tools::search_path().display());
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The exit code as a shell reports it: 128 plus the signal for a killed process.
fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
