//! Finds the warnings and errors that a pod logs again and again. They show faults that no test looks for.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::Sandbox;

/// How often one process may log the same line.
const MOST: usize = 4;
/// Among the logs, so that it stays with them. Each line has words that a test expects.
const EXPECTED: &str = "expected-warnings";
const LEVELS: [&str; 4] = [" WARN ", " ERROR ", r#""level":"WARN""#, r#""level":"ERROR""#];

/// What pods log while they cannot reach the API server, the control server or each other.
pub const OUTAGE: &[&str] = &[
    "the API server did not answer",
    "another replica gave no promise",
    "the control server's API is failing",
    "watching pods",
    "the object has been modified",
    "controller will try again",
];

impl Sandbox {
    /// Lets the pods repeat lines that have any of these words.
    pub fn expect_warnings(&self, words: &[&str]) -> Result<()> {
        let mut file = File::options().create(true).append(true).open(self.path("logs").join(EXPECTED))?;
        Ok(file.write_all((words.join("\n") + "\n").as_bytes())?)
    }
}

/// Checks a lab's directory of logs.
pub fn check(logs: &Path) -> Result<()> {
    let expected = fs::read_to_string(logs.join(EXPECTED)).unwrap_or_default();
    let mut found = Vec::new();
    for file in files_in(logs)? {
        let name = file.strip_prefix(logs)?.display().to_string();
        if name.starts_with("pod-") || name.starts_with("pods/") && name.contains("/tailport_") {
            let text = String::from_utf8_lossy(&fs::read(&file)?).into_owned();
            let unexpected = repeated(&text).filter(|line| !expected.lines().any(|words| line.contains(words)));
            found.extend(unexpected.map(|line| format!("{name}: {line}")));
        }
    }
    ensure!(found.is_empty(), "pods repeat these lines; fix the cause, or use expect_warnings:\n{}", found.join("\n"));
    Ok(())
}

/// A light lab's pod keeps its log when it restarts.
fn repeated(log: &str) -> impl Iterator<Item = &str> {
    log.split("starting tailport").flat_map(|process| {
        let mut counts = BTreeMap::<_, usize>::new();
        for line in process.lines().filter_map(|line| LEVELS.iter().find_map(|level| line.split_once(level))) {
            *counts.entry(line.1).or_default() += 1;
        }
        counts.into_iter().filter(|(_, count)| *count > MOST).map(|(line, _)| line)
    })
}

fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        files.extend(if path.is_dir() { files_in(&path)? } else { vec![path] });
    }
    Ok(files)
}
