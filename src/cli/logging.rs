//! The log level and format.

mod output;

use std::io::{IsTerminal, stderr};

use clap::{Args, ValueEnum};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use self::output::Output;
use crate::runtime::{CONNECTION_LOG, REQUEST_LOG};

#[derive(Args)]
pub struct Logging {
    /// How much to log. At trace, a proxy also prints Tailscale's own log
    #[arg(long = "log-level", env = "TAILPORT_LOG_LEVEL", default_value = "info")]
    level: LevelFilter,
    /// The log format
    #[arg(long = "log-format", env = "TAILPORT_LOG_FORMAT", default_value = "text", ignore_case = true)]
    format: Format,
    /// Make a proxy log each connection when it ends, at any log level
    #[arg(long = "log-connections", env = "TAILPORT_LOG_CONNECTIONS")]
    connections: bool,
    /// Make a proxy log each HTTP request when it ends, at any log level
    #[arg(long = "log-requests", env = "TAILPORT_LOG_REQUESTS")]
    requests: bool,
}

#[derive(Clone, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    /// For the interactive commands, which only log why a watch fails.
    pub const QUIET: Self =
        Self { level: LevelFilter::WARN, format: Format::Text, connections: false, requests: false };

    /// Flush the result before the process exits.
    pub fn start(&self) -> Output {
        let [connections, requests] =
            [self.connections, self.requests].map(|on| if on { LevelFilter::INFO } else { LevelFilter::OFF });
        // Libraries log only errors, because kube logs any body that it cannot parse, even a Secret. tailport logs
        // the errors of kube's client and of TLS itself, with their context.
        let filter = EnvFilter::new(format!(
            "error,kube_client=off,rustls_platform_verifier=off,tailport={},{CONNECTION_LOG}={connections},{REQUEST_LOG}={requests}",
            self.level
        ));
        let output = Output::new(self.connections || self.requests);
        let lines = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(output.clone());
        match self.format {
            Format::Text => lines.with_ansi(stderr().is_terminal()).init(),
            Format::Json => lines.json().flatten_event(true).with_span_list(false).init(),
        }
        output
    }
}
