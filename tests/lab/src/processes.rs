//! The processes of real pods, and what they use.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::net::{ipproto, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::Run;

/// The unit of the CPU times in /proc, which is constant on Linux.
const TICK: Duration = Duration::from_millis(10);

pub struct Processes(Vec<String>);

impl Processes {
    /// The processes of the pods whose name `is_wanted`. A process's pod is found from its `/etc/hostname`.
    pub fn of_pods(is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let in_pod = |id: &String| {
            fs::read_to_string(format!("/proc/{id}/root/etc/hostname")).is_ok_and(|name| is_wanted(name.trim()))
        };
        let ids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let found: Vec<_> = ids.filter(in_pod).collect();
        ensure!(!found.is_empty(), "no such pod is running");
        Ok(Self(found))
    }

    pub fn signal(&self, name: &str) -> Result<()> {
        // Killing a container's first process also kills the others, so a KILL may fail for them.
        let script = format!("kill -s {name} {} || [ {name} = KILL ]", self.0.join(" "));
        Command::new("sh").args(["-c", &script]).run().map(drop)
    }

    /// Asks for this receive buffer on each of their UDP sockets.
    pub fn set_udp_buffers(&self, bytes: usize) -> Result<()> {
        let mut changed = 0;
        for id in &self.0 {
            let process = pidfd_open(Pid::from_raw(id.parse()?).context("no process id")?, PidfdFlags::empty())?;
            let numbers = fs::read_dir(format!("/proc/{id}/fd"))?
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            let files = numbers.filter_map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok());
            for socket in files.filter(|file| sockopt::socket_protocol(file) == Ok(Some(ipproto::UDP))) {
                sockopt::set_socket_recv_buffer_size(socket, bytes)?;
                changed += 1;
            }
        }
        ensure!(changed > 0, "they have no UDP socket");
        Ok(())
    }

    pub fn have_ended(&self) -> bool {
        self.0.iter().all(|id| fs::read_link(format!("/proc/{id}/exe")).is_err())
    }

    /// Proportional set size, in which a page that several share counts once.
    pub fn memory_mib(&self) -> Result<f64> {
        self.sum_mib("smaps_rollup", "Pss:")
    }

    /// Anonymous resident memory. It is cheap to read, and is the only kind that a transfer adds to.
    pub fn private_mib(&self) -> Result<f64> {
        self.sum_mib("status", "RssAnon:")
    }

    /// The sum of each process's peak resident memory, as the kernel records it.
    pub fn peak_mib(&self) -> Result<f64> {
        self.sum_mib("status", "VmHWM:")
    }

    fn sum_mib(&self, file: &str, label: &str) -> Result<f64> {
        let mib = |id| {
            let text = fs::read_to_string(format!("/proc/{id}/{file}")).context("a process has ended")?;
            let kib = text.split_whitespace().skip_while(|word| *word != label).nth(1).context("no such figure")?;
            Ok(kib.parse::<f64>()? / 1024.0)
        };
        self.0.iter().map(mib).sum()
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        let mut ticks = 0;
        for id in &self.0 {
            let stat = fs::read_to_string(format!("/proc/{id}/stat"))?;
            let after_name = stat.rsplit_once(") ").context("an unreadable stat file")?.1;
            for user_or_system in after_name.split(' ').skip(11).take(2) {
                ticks += user_or_system.parse::<u32>()?;
            }
        }
        Ok(TICK * ticks)
    }
}
