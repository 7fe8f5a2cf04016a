//! Makes `kubectl tailport` work. It runs the `tailport` in the same directory, so that the program is shipped only
//! once.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let program = env::current_exe().unwrap_or_default().with_file_name("tailport");
    let error = Command::new(&program).arg0("kubectl tailport").args(env::args_os().skip(1)).exec();
    eprintln!("kubectl-tailport: starting {}: {error}", program.display());
    ExitCode::from(2)
}
