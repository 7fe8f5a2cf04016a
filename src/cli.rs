//! The command line. Only this module reads flags and builds Kubernetes clients.

mod access;
mod adopt;
mod backup;
mod check;
mod client;
mod cluster_id;
mod confirmation;
mod crds;
mod doctor;
mod identities;
mod installation;
mod live;
mod logging;
mod migrate;
mod namespace;
mod operator;
mod output;
mod policy;
#[cfg(target_os = "linux")]
mod proxy;
mod restore;
mod status;

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::logging::Logging;
use crate::runtime;

type CommandResult = Result<ExitCode, Box<dyn Error>>;

/// Puts Kubernetes Services on a Tailscale or Headscale tailnet
#[derive(Parser)]
#[command(
    version = runtime::version_and_commit(),
    after_help = "Exit codes: 0 all is well, 1 a problem was found, 2 the command could not do its job."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the routes and problems in manifest files, or what an upgrade would close in a cluster
    Check(check::Check),
    /// List every route of the cluster, with the entries that were refused
    Status(status::Status),
    /// Find out why a host does not work, and how to fix it
    Doctor(doctor::Doctor),
    /// Show who can reach which route, by the tailnet's policy and the allow lists
    Access(access::Access),
    /// Print the least tailnet policy that the routes need. This changes nothing
    Policy(policy::Policy),
    /// Print tailport's equivalents of the official operator's objects. This changes nothing
    Migrate(migrate::Migrate),
    /// Take over a proxy of the official operator, with its device, name and addresses
    Adopt(adopt::Adopt),
    /// Write the hosts' identities to a file, so that a new cluster can have the same devices
    Backup(backup::Backup),
    /// Load the identities of a backup, before or after their routes are applied
    Restore(restore::Restore),
    /// Print a script that completes these commands in a shell
    Completions { shell: Shell },
    /// Run the operator
    Operator(Box<operator::Run>),
    /// Run one replica of a ProxyGroup. The operator starts these
    #[cfg(target_os = "linux")]
    Proxy(Box<proxy::Run>),
    /// Stop the operator and clean up after it. Helm runs this on uninstall
    Uninstall(Box<operator::Uninstall>),
    /// Print the custom resource definitions, or apply them
    Crds(crds::Crds),
}

/// The settings that the operator and the proxy both get from their pod.
#[derive(Args)]
struct PodFlags {
    /// The pod's name
    #[arg(long = "pod-name", env = "POD_NAME")]
    name: String,
    /// Where to serve health checks and metrics
    #[arg(long, env = "TAILPORT_LISTEN", default_value = "[::]:8080")]
    listen: SocketAddr,
    #[command(flatten)]
    logging: Logging,
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let Cli { command } = Cli::parse();
    let log = match &command {
        Command::Operator(flags) => &flags.pod.logging,
        #[cfg(target_os = "linux")]
        Command::Proxy(flags) => &flags.pod.logging,
        Command::Uninstall(flags) => &flags.logging,
        _ => &Logging::QUIET,
    }
    .start();
    tracing::info!(version = runtime::VERSION, commit = runtime::COMMIT, "starting tailport");

    let work = async {
        match command {
            Command::Check(flags) => Box::pin(flags.run()).await,
            Command::Status(flags) => Box::pin(flags.run()).await,
            Command::Doctor(flags) => Box::pin(flags.run()).await,
            Command::Access(flags) => Box::pin(flags.run()).await,
            Command::Policy(flags) => Box::pin(flags.run()).await,
            Command::Migrate(flags) => Box::pin(flags.run()).await,
            Command::Adopt(flags) => Box::pin(flags.run()).await,
            Command::Backup(flags) => Box::pin(flags.run()).await,
            Command::Restore(flags) => Box::pin(flags.run()).await,
            Command::Completions { shell } => completions(shell),
            Command::Operator(flags) => Box::pin(flags.run()).await,
            #[cfg(target_os = "linux")]
            Command::Proxy(flags) => flags.run().await,
            Command::Uninstall(flags) => Box::pin(flags.run()).await,
            Command::Crds(flags) => flags.run().await,
        }
    };
    let outcome = runtime::start("main").map_err(Into::into).and_then(|runtime| runtime.block_on(Box::pin(work)));
    log.flush();
    match outcome {
        Ok(code) => code,
        // The program that reads the output, such as `head`, has closed the pipe.
        Err(error)
            if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::from(2)
        }
        Err(error) => {
            eprintln!("tailport: {error}");
            ExitCode::from(2)
        }
    }
}

fn completions(shell: Shell) -> CommandResult {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tailport", &mut script);
    output::print(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

fn duration(text: &str) -> Result<Duration, String> {
    const MAX_DURATION: Duration = Duration::from_hours(24 * 3650);
    let duration =
        humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok().filter(|duration| *duration <= MAX_DURATION);
    duration.ok_or_else(|| "write a duration of at most ten years, such as 30s, 10m or 1h30m".to_owned())
}

/// Parses a duration of at least one second, for a timer.
fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|period| period.as_secs() >= 1).ok_or_else(|| "it must be at least 1s".to_owned())
}
