//! The command line. Only here are flags read and clients built.

mod crds;
mod operator;
mod proxy;

use std::error::Error;
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use kube::{Client, Config};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

type Outcome = Result<(), Box<dyn Error>>;

/// Puts Kubernetes Services on a Tailscale or Headscale tailnet
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// How much to log. At trace, a proxy also prints Tailscale's own log
    #[arg(long, global = true, env = "TAILPORT_LOG_LEVEL", default_value = "info")]
    log_level: LevelFilter,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the operator
    Operator(Box<operator::Run>),
    /// Run one replica of a ProxyGroup. The operator starts these
    Proxy(Box<proxy::Run>),
    /// Stop the operator and clean up after it. Helm runs this on uninstall
    Uninstall(Box<operator::Uninstall>),
    /// Print the custom resource definitions, or apply them
    Crds(crds::Crds),
}

/// What a process learns from its pod.
#[derive(Args)]
struct Pod {
    /// The pod's name
    #[arg(long, env = "POD_NAME")]
    pod_name: String,
    /// Where to serve health checks and metrics
    #[arg(long, env = "TAILPORT_LISTEN", default_value = "[::]:8080")]
    listen: SocketAddr,
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let Cli { log_level, command } = Cli::parse();
    // Libraries stay quiet at any level: kube logs the bodies that it cannot parse, Secrets too.
    let filter = EnvFilter::new(format!("error,tailport={log_level}"));
    let colour = std::io::stderr().is_terminal();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(colour)
        .with_writer(std::io::stderr)
        .init();

    let work = async {
        match command {
            Command::Operator(flags) => Box::pin(flags.run()).await,
            Command::Proxy(flags) => flags.run().await,
            Command::Uninstall(flags) => Box::pin(flags.run()).await,
            Command::Crds(flags) => flags.run().await,
        }
    };
    match tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| runtime.block_on(Box::pin(work))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tailport: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn client() -> Result<Client, Box<dyn Error>> {
    let mut config = Config::infer().await?;
    // Every loop has its own back-off, and a write that is sent again unasked would be decided on old facts.
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

fn duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_hours(24 * 3650);
    let duration =
        humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok().filter(|duration| *duration <= LONGEST);
    duration.ok_or_else(|| "write a duration of at most ten years, such as 30s, 10m or 1h30m".to_owned())
}

/// A duration that something is timed by, and that must not be zero.
fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|period| period.as_secs() >= 1).ok_or_else(|| "it must be at least 1s".to_owned())
}
