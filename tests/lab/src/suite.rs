//! `cargo lab test`.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::{Run, Server, tools};

/// Tests mostly wait, so several can run at once. Each starts an API server, so not many can.
const THREADS: &str = "4";

/// The modules of `tests/full` that have a lab of their own. A process can be the laptop of only one lab.
const OWN_LABS: [&str; 9] =
    ["policy", "recording", "relays", "https", "nodes", "ipv6", "manual", "neighbours", "switching"];

/// The shared lab's tests of TCP and UDP. They run again in a lab whose default group publishes Tailscale Services.
const ALSO_WITH_SERVICES: [&str; 4] = ["connections::", "datagrams::", "differential::", "tcp_edge_cases::"];

/// The modules of `tests/full` that run the official operator.
const WITH_OFFICIAL_OPERATOR: [&str; 3] = ["adopt::", "recording::", "switching::"];

/// The library's ignored tests in this module need a control server. Its other ignored tests are measurements.
const WITH_CONTROL_SERVER: &str = "control::";

/// The ignored tests in this module need programs that take long to build.
const NEIGHBOURS: &str = "neighbours::";

/// Installs and builds the programs of the labs that this user can run.
pub fn prepare() -> Result<()> {
    if tools::is_root() { tools::prepare_full().and_then(|()| lab::official::prepare()) } else { tools::prepare() }
}

/// Prepares only what the chosen tests need.
pub fn run(filters: &[String]) -> Result<()> {
    let [unit, light, mut full] = Tests::build(["tailport", "light", "full"], filters)?;
    require_matches(filters, &[&unit, &light, &full])?;
    let mut failed = Vec::new();
    let mut part = |name: &'static str, outcome: Result<()>| {
        if let Err(error) = outcome {
            eprintln!("{error:#}");
            failed.push(name);
        }
    };
    let contracts = unit.ignored_in(WITH_CONTROL_SERVER)?;
    let fast: Vec<_> = unit.names.iter().filter(|name| !contracts.contains(name)).collect();
    if !fast.is_empty() {
        part("unit", on_loopback(&unit.command(&[], &fast)));
    }
    if !contracts.is_empty() || !light.names.is_empty() {
        tools::prepare()?;
    }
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
    if !contracts.is_empty() {
        part("API clients", on_loopback(&unit.command(&["--ignored"], &contracts)));
    }
    if light.has_any_in(&["monitoring::"]) {
        part("installing promtool", tools::unpack_prometheus("promtool"));
    }
    if !light.names.is_empty() {
        part("light lab", on_loopback(&light.command(&[], &light.names)));
    }
    for test in full.names.extract_if(.., |test| test.starts_with(NEIGHBOURS)) {
        println!("test {test} ... skipped: run cargo lab neighbours");
    }
    part("full lab", run_full(full, None));
    ensure!(
        failed.is_empty(),
        "tests failed: {}. Logs are in {}",
        failed.join(", "),
        tools::cache().join("logs").display()
    );
    Ok(())
}

/// `cargo lab neighbours`.
pub fn with_neighbours(filters: &[String]) -> Result<()> {
    let [mut light, mut full] = Tests::build(["light", "full"], filters)?;
    for tests in [&mut light, &mut full] {
        tests.names = tests.ignored_in(NEIGHBOURS)?;
    }
    require_matches(filters, &[&light, &full])?;
    tools::prepare()?;
    lab::neighbours::prepare()?;
    let outcome =
        if light.names.is_empty() { Ok(()) } else { on_loopback(&light.command(&["--ignored"], &light.names)) };
    run_full(full, None).and(outcome)
}

/// A test program, and those of its tests that the filters choose.
struct Tests {
    executable: PathBuf,
    names: Vec<String>,
}

impl Tests {
    /// One Cargo command builds all targets, so that they compile in parallel.
    fn build<const N: usize>(targets: [&str; N], filters: &[String]) -> Result<[Self; N]> {
        let flag = |target| if target == "tailport" { "--lib".to_owned() } else { format!("--test={target}") };
        let built = tools::built_artifacts(tools::cargo().args(["test", "--no-run"]).args(targets.map(flag)))?;
        let mut all = Vec::new();
        for target in targets {
            let artifact = built.iter().find(|it| it["target"]["name"] == target && it["profile"]["test"] == true);
            let executable = artifact.and_then(|it| it["executable"].as_str()).context("Cargo built no tests")?;
            let mut names = list(executable.as_ref(), &[])?;
            names.retain(|name| filters.is_empty() || filters.iter().any(|filter| name.contains(filter)));
            all.push(Self { executable: executable.into(), names });
        }
        all.try_into().ok().context("a target is missing")
    }

    fn has_any_in(&self, modules: &[&str]) -> bool {
        self.names.iter().any(|name| modules.iter().any(|module| name.starts_with(module)))
    }

    fn ignored_in(&self, module: &str) -> Result<Vec<String>> {
        let mut ignored = list(&self.executable, &["--ignored"])?;
        ignored.retain(|name| name.starts_with(module) && self.names.contains(name));
        Ok(ignored)
    }

    fn command(&self, flags: &[&str], names: &[impl AsRef<str>]) -> Vec<OsString> {
        let threads = env::var("RUST_TEST_THREADS").unwrap_or_else(|_| THREADS.to_owned());
        let start = [self.executable.clone().into(), format!("--test-threads={threads}").into(), "--exact".into()];
        start.into_iter().chain(flags.iter().copied().chain(names.iter().map(AsRef::as_ref)).map(Into::into)).collect()
    }
}

fn list(executable: &Path, flags: &[&str]) -> Result<Vec<String>> {
    let listing = Command::new(executable).arg("--list").args(flags).run()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
}

fn require_matches(filters: &[String], programs: &[&Tests]) -> Result<()> {
    for filter in filters {
        let matches = programs.iter().flat_map(|tests| &tests.names).any(|name| name.contains(filter));
        ensure!(matches, "no test has {filter:?} in its name");
    }
    Ok(())
}

/// Runs the tests of `tests/full`. `path` replaces the tests' PATH.
pub fn in_full_labs(filters: &[String], path: Option<&OsString>) -> Result<()> {
    ensure!(tools::is_root(), "the full lab runs real pods, so it needs root");
    let [tests] = Tests::build(["full"], filters)?;
    require_matches(filters, &[&tests])?;
    run_full(tests, path)
}

fn why_skipped(test: &str) -> Option<&'static str> {
    if !tools::is_root() {
        return Some("it runs real pods, which needs root");
    }
    if !is_on_headscale() && test.ends_with("_on_a_real_headscale") {
        return Some("it needs a real Headscale, and HEADSCALE is not set");
    }
    (is_on_headscale() && test.ends_with("_on_the_mock")).then_some("it needs the mock, and HEADSCALE is set")
}

fn is_on_headscale() -> bool {
    matches!(Server::from_env(), Server::Headscale(_))
}

/// Runs one process for each lab, and then names the tests that cannot run here.
fn run_full(mut tests: Tests, path: Option<&OsString>) -> Result<()> {
    let mut skipped: Vec<_> = tests
        .names
        .iter()
        .filter_map(|test| Some(format!("test {test} ... skipped: {}", why_skipped(test)?)))
        .collect();
    tests.names.retain(|test| why_skipped(test).is_none());
    if tests.has_any_in(&WITH_OFFICIAL_OPERATOR) {
        lab::official::prepare()?;
    }
    let mut labs = BTreeMap::<_, Vec<_>>::new();
    for test in &tests.names {
        let own_lab = OWN_LABS.into_iter().find(|module| test.split("::").next() == Some(module));
        labs.entry(own_lab.unwrap_or("shared")).or_default().push(test);
        match ALSO_WITH_SERVICES.iter().any(|module| test.starts_with(module)) {
            true if is_on_headscale() => {
                skipped.push(format!("test {test} with Tailscale Services ... skipped: Headscale has none"));
            }
            true => labs.entry("services").or_default().push(test),
            false => {}
        }
    }
    let mut failed = Vec::new();
    for (lab, names) in labs {
        let mut command = vec!["env".into(), format!("LAB_NAME={lab}").into()];
        command.extend(path.map(|path| OsString::from_iter(["PATH=".as_ref(), path.as_os_str()])));
        command.extend(tests.command(&["--ignored"], &names));
        let (passed, logs) = (lab::enter_namespaces(&command)?.success(), tools::cache().join("logs"));
        let kept = logs.join(lab);
        if logs.join("main").exists() {
            let _ = fs::remove_dir_all(&kept);
            fs::rename(logs.join("main"), &kept)?;
        }
        if kept.exists() && lab::logs::check(&kept).inspect_err(|error| eprintln!("{error:#}")).is_err() || !passed {
            failed.push(lab);
        }
    }
    if !skipped.is_empty() {
        println!("{}\n\nfull lab: {} skipped", skipped.join("\n"), skipped.len());
    }
    ensure!(failed.is_empty(), "tests failed in these full labs: {}", failed.join(", "));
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
