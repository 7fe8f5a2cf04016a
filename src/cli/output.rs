//! Standard output: JSON for scripts, and tables for people, in colour only on a terminal.

use std::io::{self, Write};
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use clap::{Args, ValueEnum};
use serde::Serialize;
use tabwriter::TabWriter;
use terminal_size::{Width, terminal_size_of};

use crate::inspect::Finding;
use crate::model::{Reason, Severity};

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

/// Shortens the longest cells in the middle, until the table fits the terminal. A painted cell stays as it is.
pub fn fitted<const N: usize>(rows: Vec<[String; N]>) -> Vec<[String; N]> {
    const WITHOUT_TERMINAL: usize = 200;
    fitted_to(terminal_size_of(io::stdout()).map_or(WITHOUT_TERMINAL, |(Width(width), _)| width.into()), rows)
}

fn fitted_to<const N: usize>(width: usize, mut rows: Vec<[String; N]>) -> Vec<[String; N]> {
    const GAP: usize = 2;
    /// An IPv4 address is never cut.
    const SHORTEST: usize = 15;
    let length = |cell: &String| anstream::adapter::strip_str(cell).to_string().chars().count();
    let columns: [usize; N] = std::array::from_fn(|at| rows.iter().map(|row| length(&row[at])).max().unwrap_or(0));
    let fits = |most: &usize| columns.iter().map(|column| column.min(most) + GAP).sum::<usize>() <= width + GAP;
    let most = (SHORTEST..=width).rev().find(fits).unwrap_or(SHORTEST);
    for cell in rows.iter_mut().flatten().filter(|cell| !cell.contains(char::is_control) && length(cell) > most) {
        let (start, end) = (cell.chars().take(most / 2), cell.chars().skip(length(cell) - (most - 1) / 2));
        *cell = start.chain(['…']).chain(end).collect();
    }
    rows
}

pub fn findings(style: Style, label: &str, all: &[Finding]) -> String {
    let line = |(Finding { file, object, message, .. }, keys): (&Finding, String)| {
        let parts = [file.as_deref().unwrap_or_default(), object, &keys, message];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        format!("{}: {}\n", paint(style, label), plain(&parts.join(": ")))
    };
    Finding::merged(all).into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_fits_its_terminal_and_keeps_its_short_cells() {
        let row = |path: &str| [format!("web:443 /{path}/end"), "100.100.100.100".to_owned(), paint(GOOD, "Serving")];
        let text = table(fitted_to(60, vec![row("a"), row(&"é".repeat(1000))])).unwrap();
        let text = anstream::adapter::strip_str(&text).to_string();
        assert!(
            text.lines().all(|line| line.chars().count() == 60 && line.ends_with("100.100.100.100  Serving")),
            "{text}"
        );
        assert!(text.contains("web:443 /a/end ") && text.contains("é…é") && text.contains("é/end"), "{text}");
    }
}
