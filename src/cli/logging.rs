//! What the processes log, and in which form.

use std::io::{IsTerminal, stderr};

use clap::{Args, ValueEnum};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::proxy::CONNECTION_LOG;

#[derive(Args)]
pub struct Logging {
    /// How much to log. At trace, a proxy also prints Tailscale's own log
    #[arg(long = "log-level", env = "TAILPORT_LOG_LEVEL", default_value = "info")]
    level: LevelFilter,
    /// The form of each line
    #[arg(long = "log-format", env = "TAILPORT_LOG_FORMAT", default_value = "text", ignore_case = true)]
    format: Format,
    /// Have a proxy log each connection when it ends, at any level
    #[arg(long = "log-connections", env = "TAILPORT_LOG_CONNECTIONS")]
    connections: bool,
}

#[derive(Clone, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    /// For commands that people run, which show only why a watch fails.
    pub const QUIET: Self = Self { level: LevelFilter::WARN, format: Format::Text, connections: false };

    pub fn start(&self) {
        let connections = if self.connections { LevelFilter::INFO } else { LevelFilter::OFF };
        // Libraries stay quiet at any level: kube logs the bodies that it cannot parse, Secrets too.
        let filter = EnvFilter::new(format!("error,tailport={},{CONNECTION_LOG}={connections}", self.level));
        let lines = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(stderr);
        match self.format {
            Format::Text => lines.with_ansi(stderr().is_terminal()).init(),
            Format::Json => lines.json().flatten_event(true).with_span_list(false).init(),
        }
    }
}
