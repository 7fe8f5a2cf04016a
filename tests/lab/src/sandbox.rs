//! A scratch directory and the processes that use it. Both are cleaned up even if their owner is killed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use crate::tools;

/// The cleanup script. It runs when its standard input closes, which also happens when the owner is killed.
const REAPER: &str = r#"read -r _; kill -s KILL -- "-$1"
for _ in $(seq 100); do rm -rf "$2" && eval "$3" && break; sleep 0.1; done"#;

pub struct Sandbox {
    dir: PathBuf,
    group: i32,
    children: Mutex<Vec<(String, Child)>>,
    reaper: Child,
}

impl Sandbox {
    pub fn new() -> Result<Self> {
        Self::with_cleanup("true")
    }

    /// `cleanup` is a shell command, repeated at the end until it succeeds.
    pub(crate) fn with_cleanup(cleanup: &str) -> Result<Self> {
        // Not under target/: the path of a Unix socket holds only 107 bytes.
        let dir = tempfile::Builder::new().prefix("tailport-lab-").tempdir()?.keep();
        fs::create_dir(dir.join("logs"))?;
        let quiet = |command: &mut Command| {
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()
        };
        let leader = quiet(&mut Command::new("cat"))?;
        let group = i32::try_from(leader.id())?;
        let reaper =
            quiet(Command::new("sh").args(["-c", REAPER, "reaper", &group.to_string()]).arg(&dir).arg(cleanup))?;
        Ok(Self { dir, group, children: Mutex::new(vec![("group leader".to_owned(), leader)]), reaper })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.join(name)
    }

    /// Writes a file, and returns its path as text for use in arguments and other files.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<String> {
        let path = self.path(name);
        fs::create_dir_all(path.parent().context("no parent directory")?)?;
        fs::write(&path, content)?;
        Ok(path.display().to_string())
    }

    /// Starts a process that logs to `logs/<name>`. The caller must wait for it.
    pub(crate) fn spawn(&self, name: &str, command: &mut Command) -> Result<Child> {
        let log = File::options().create(true).append(true).open(self.path("logs").join(name))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(self.group);
        command.spawn().with_context(|| format!("starting {name}"))
    }

    /// Starts a process that runs until the sandbox is dropped, and returns its id.
    pub fn daemon(&self, name: &str, command: &mut Command) -> Result<u32> {
        let child = self.spawn(name, command)?;
        let id = child.id();
        self.children.lock().push((name.to_owned(), child));
        Ok(id)
    }

    /// The id of the daemon with this name.
    pub fn process(&self, name: &str) -> Result<u32> {
        let children = self.children.lock();
        children.iter().rfind(|(daemon, _)| daemon == name).map(|(_, child)| child.id()).context("no such daemon")
    }

    /// The logs whose names start with `prefix`, one after the other.
    pub fn logs(&self, prefix: &str) -> Result<String> {
        let mut text = String::new();
        for entry in fs::read_dir(self.path("logs"))? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(prefix) {
                text += &String::from_utf8_lossy(&fs::read(entry.path())?);
            }
        }
        Ok(text)
    }

    /// Copies the logs to `target/lab/logs`, including those of a nested lab that ended before it could copy its own.
    fn keep_logs(&self) -> Result<()> {
        let thread = std::thread::current();
        let kept = tools::cache().join("logs").join(thread.name().unwrap_or("main").replace("::", "."));
        let copy = r#"for logs in logs */logs; do [ -z "$(ls "$logs")" ] || { rm -rf "$1"; mkdir -p "$1"; cp -r "$logs/." "$1"; }; done"#;
        Command::new("sh").current_dir(&self.dir).args(["-c", copy, "sh"]).arg(kept).run().map(drop)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.keep_logs();
        let _ = self.reaper.wait(); // `wait` closes the reaper's input, which starts the cleanup
        for (_, child) in self.children.get_mut() {
            let _ = child.wait();
        }
    }
}

/// A /16 of the loopback range that no other lab on this machine uses, so that all can have fixed ports.
#[derive(Clone, Copy)]
pub(crate) struct LoopbackBlock(u8);

impl LoopbackBlock {
    /// The claim lasts until the process exits, because a test's servers run that long too.
    pub fn claim() -> Result<Self> {
        let is_ours = |block: &Self| TcpListener::bind((block.address(255, 1), 9999)).map(std::mem::forget).is_ok();
        (96..255).map(Self).find(is_ours).context("no free block of loopback addresses; the lab needs Linux")
    }

    pub fn address(self, third: u8, fourth: u8) -> Ipv4Addr {
        Ipv4Addr::new(127, self.0, third, fourth)
    }

    /// Where the lab's servers run.
    pub fn location(self) -> Location {
        Location { address: self.address(255, 1).into(), process: None }
    }
}

/// Where a server runs: on `address`, and in the namespaces of `process` if there is one.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub address: IpAddr,
    pub process: Option<u32>,
}

impl Location {
    pub fn port(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address, port)
    }

    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        let Some(process) = self.process else { return tools::command(program) };
        let mut command = tools::command("nsenter");
        command.args(["--net", "--mount", "--target", &process.to_string()]).arg(program);
        command
    }

    pub fn script(self, script: &str) -> Result<String> {
        self.command("sh").args(["-ec", script]).run()
    }
}

pub trait Run {
    /// Runs the command, and returns its standard output. An error includes all the output.
    fn run(&mut self) -> Result<String>;
    /// Runs the command without capturing its output.
    fn run_streaming(&mut self) -> Result<()>;
}

impl Run for Command {
    fn run(&mut self) -> Result<String> {
        let name = describe(self);
        let output = self.output().with_context(|| format!("starting {name}"))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        ensure!(
            output.status.success(),
            "{name}: {}\n{stdout}{}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(stdout.into_owned())
    }

    fn run_streaming(&mut self) -> Result<()> {
        let name = describe(self);
        let status = self.status().with_context(|| format!("starting {name}"))?;
        ensure!(status.success(), "{name}: {status}");
        Ok(())
    }
}

fn describe(command: &Command) -> String {
    let words: Vec<_> =
        [command.get_program()].into_iter().chain(command.get_args()).map(OsStr::to_string_lossy).collect();
    format!("`{}`", words.join(" "))
}
