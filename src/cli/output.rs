//! Standard output: JSON for scripts, and tables for people, in colour only on a terminal.

use std::io::{self, Write};
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use clap::{Args, ValueEnum};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::inspect::Finding;
use crate::model::{Reason, Severity, quote};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// The output format
    #[arg(short, long, default_value = "text", ignore_case = true)]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Output {
    pub fn is_json(self) -> bool {
        self.output == Format::Json
    }

    /// Prints the text, unless the output format is JSON.
    pub fn print_text(self, text: &str) -> io::Result<()> {
        if self.is_json() { Ok(()) } else { print(text) }
    }

    pub fn render(self, value: &impl Serialize, text: impl FnOnce() -> io::Result<String>) -> io::Result<String> {
        if self.is_json() { Ok(serde_json::to_string_pretty(value)? + "\n") } else { text() }
    }

    pub fn show(self, value: &impl Serialize, text: impl FnOnce() -> io::Result<String>) -> io::Result<()> {
        print(&self.render(value, text)?)
    }
}

pub fn print(text: &str) -> io::Result<()> {
    anstream::stdout().write_all(text.as_bytes())
}

pub fn exit_code(found_problem: bool) -> ExitCode {
    ExitCode::from(u8::from(found_problem))
}

/// Replaces control characters, so that text from the cluster cannot control the terminal or break a table.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn style_of(reason: Reason) -> Style {
    match reason.severity() {
        Severity::Ok => GOOD,
        Severity::Waiting | Severity::Warning => WARNING,
        Severity::Ignored | Severity::Error => BAD,
    }
}

pub fn paint(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", plain(text))
}

pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> io::Result<String> {
    let mut columns = TabWriter::new(Vec::new()).ansi(true);
    for row in rows {
        writeln!(columns, "{}", row.join("\t").trim_end())?;
    }
    let text = columns.into_inner().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

pub fn findings(style: Style, label: &str, all: &[Finding]) -> String {
    let line = |Finding { file, object, key, message, .. }: &Finding| {
        let key = if key.is_empty() { String::new() } else { quote(key) };
        let parts = [file.as_deref().unwrap_or_default(), object, &key, message];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        format!("{}: {}\n", paint(style, label), plain(&parts.join(": ")))
    };
    all.iter().map(line).collect()
}
