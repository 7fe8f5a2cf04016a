//! Asks the user whether to carry out a plan.

use std::io::{self, IsTerminal};

use clap::Args;

use super::output::Output;

#[derive(Args)]
pub struct Confirmation {
    /// Carry out the plan without asking. Without this flag and without a terminal, the plan is only shown
    #[arg(short, long)]
    yes: bool,
    /// Only show the plan
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
}

impl Confirmation {
    pub fn is_given(&self, output: Output) -> io::Result<bool> {
        if self.yes || self.dry_run || output.is_json() || !io::stdin().is_terminal() {
            return Ok(self.yes);
        }
        eprint!("Go ahead? [y/N] ");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        Ok(["y", "yes"].contains(&answer.trim().to_ascii_lowercase().as_str()))
    }
}
