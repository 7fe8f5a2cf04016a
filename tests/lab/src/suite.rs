//! `cargo lab test`.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Result, ensure};
use lab::{Run, tools};

/// Tests mostly wait, so several can run at once. Each starts an API server, so not many can.
const THREADS: &str = "4";

/// Installs and builds the programs of the labs that this user can run.
pub fn prepare() -> Result<()> {
    if tools::is_root() { tools::prepare_full().and_then(|()| lab::official::prepare()) } else { tools::prepare() }
}

pub fn run(filters: &[String]) -> Result<()> {
    prepare()?;
    let mut failed = Vec::new();
    let mut part = |name: &'static str, outcome: Result<()>| {
        if let Err(error) = outcome {
            eprintln!("{error:#}");
            failed.push(name);
        }
    };
    part("installing promtool", tools::install_promtool());
    if filters.is_empty() {
        let go_test = |module, tags: &str| {
            tools::go(module)?
                .stdout(std::io::stdout())
                .args(["test", "-vet=off", "-tags", tags, "./..."])
                .run_streaming()
        };
        part("engine", go_test("engine", &tools::engine_tags()?));
        part("control server", go_test("tests/lab/control", ""));
    }

    let build = |selection: &[&str], target| {
        tools::built_executable(tools::cargo().args(["test", "--no-run"]).args(selection), target)
    };
    let threads = env::var("RUST_TEST_THREADS").unwrap_or_else(|_| THREADS.to_owned());
    let arguments = |executable: std::path::PathBuf| -> Vec<OsString> {
        [executable.into(), format!("--test-threads={threads}").into()]
            .into_iter()
            .chain(filters.iter().map(Into::into))
            .collect()
    };
    part("unit", on_loopback(&arguments(build(&["--lib"], "tailport")?)));
    part("light lab", on_loopback(&arguments(build(&["--test", "light"], "light")?)));
    if tools::is_root() {
        let mut command = arguments(build(&["--test", "full"], "full")?);
        command.push("--ignored".into());
        part("full lab", in_full_lab(&command));
    } else {
        eprintln!("lab: skipped tests/full, which runs real pods and so needs root");
    }
    ensure!(
        failed.is_empty(),
        "tests failed: {}. Logs are in {}",
        failed.join(", "),
        tools::cache().join("logs").display()
    );
    Ok(())
}

fn in_full_lab(command: &[OsString]) -> Result<()> {
    let status = lab::enter_namespaces(command)?;
    ensure!(status.success(), "the full lab's tests ended with {status}");
    Ok(())
}

/// Runs tests in a network that has only loopback, where the system allows making one.
fn on_loopback(command: &[OsString]) -> Result<()> {
    let isolated = |program: &[OsString]| {
        let mut unshare = tools::command("unshare");
        unshare.args((!tools::is_root()).then_some("--map-root-user"));
        unshare.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]).args(program);
        unshare
    };
    let mut tests = if isolated(&["true".into()]).run().is_ok() {
        isolated(command)
    } else {
        let mut plain = Command::new("env");
        plain.args(command);
        plain
    };
    tests.current_dir(tools::repository()).env(tools::PREPARED, "true").run_streaming()
}
