//! The engine's process, which is started again if it dies, and its commands and events.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{env, io};

use parking_lot::Mutex;
use secrecy::ExposeSecret;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{self, ChildStdin, ChildStdout};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use super::protocol::{Addressed, AppSettings, DeviceId, EngineCommand, EngineEvent, PeerName, Ports};
use super::requests::Requests;
use crate::crd::{Identity, Router, TailnetHostSpec};
use crate::proxy::lease_timer::LeaseTimer;
use crate::proxy::settings::Settings;
use crate::runtime::Backoff;

const PROGRAM: &str = "tailport-engine";
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// The engine inherits only variables with these prefixes. Tailscale would read an auth key from some other variables.
const INHERITED: [&str; 12] = [
    // These make Tailscale keep certificates in the identity. Ordering a certificate at every move would hit rate
    // limits.
    "KUBERNETES_SERVICE_",
    "PATH",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "SSL_CERT_",
    "GOGC",
    "GOMEMLIMIT",
    "GOMAXPROCS",
    "GODEBUG",
    "TS_DEBUG_",
    "TS_ASSUME_",
];

pub fn command(
    settings: &Settings,
    scratch: &Path,
    socket: &Path,
    requests: &Requests,
) -> io::Result<process::Command> {
    let mut command = process::Command::new(PROGRAM);
    let is_inherited = |name: &str| INHERITED.iter().any(|prefix| name.to_ascii_uppercase().starts_with(prefix));
    command.env_clear().envs(env::vars_os().filter(|(name, _)| is_inherited(&name.to_string_lossy())));
    command.env("HOME", scratch).env("TS_NO_LOGS_NO_SUPPORT", (!settings.upload_logs).to_string());
    if let Some(ca) = &settings.ca {
        // Go trusts this directory as well as the system's bundle.
        let roots = scratch.join("roots");
        std::fs::create_dir(&roots)?;
        std::fs::write(roots.join("ca.crt"), ca)?;
        command.env("SSL_CERT_DIR", roots);
    }
    command.arg("-dir").arg(scratch.join("devices")).arg("-socket").arg(socket).arg("-requests").arg(&requests.socket);
    command.arg(format!("-accept-routes={}", settings.accept_routes));
    command.arg(format!("-keepalive={}ms", settings.limits.keepalive.as_millis()));
    command.arg(format!("-verbose={}", tracing::enabled!(tracing::Level::TRACE)));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    Ok(command)
}

/// One run of the engine's process.
struct Running {
    commands: UnboundedSender<EngineCommand>,
    devices: HashMap<DeviceId, UnboundedSender<EngineEvent>>,
}

#[derive(Default)]
pub struct Engine {
    /// The container's free memory, in bytes.
    pub available_memory: watch::Sender<u64>,
    running: Mutex<Option<Running>>,
    hidden: Mutex<Vec<PeerName>>,
    started: watch::Sender<()>,
    stuck: Notify,
    last_device: AtomicU64,
}

impl Engine {
    pub fn readiness(&self) -> Result<(), &'static str> {
        self.running.lock().as_ref().map(drop).ok_or("the engine is not running")
    }

    pub async fn supervise(&self, mut command: process::Command, lease: &LeaseTimer) {
        let mut backoff = Backoff::quick();
        loop {
            lease.valid().await;
            let started = Instant::now();
            let Err(error) = self.run(&mut command, lease).await;
            // This closes each device's event channel, which tells its host to start the device again.
            *self.running.lock() = None;
            tracing::warn!(%error, "{PROGRAM} has stopped, and will be started again");
            if started.elapsed() > Duration::from_secs(30) {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }

    async fn run(&self, command: &mut process::Command, lease: &LeaseTimer) -> io::Result<Infallible> {
        let mut child = command.spawn()?;
        let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let (commands, queue) = unbounded_channel();
        *self.running.lock() = Some(Running { commands, devices: HashMap::new() });
        self.send_hidden();
        self.started.send_replace(());
        let ended = tokio::select! {
            ended = write_commands(stdin, queue, lease) => ended,
            ended = self.read_events(stdout, lease.lease_duration()) => ended,
            () = self.stuck.notified() => Err(io::Error::other("a device would not stop")),
        };
        let _ = child.start_kill();
        let status = child.wait().await?;
        Err(ended.err().unwrap_or_else(|| io::Error::other(status.to_string())))
    }

    async fn read_events(&self, stdout: ChildStdout, time_limit: Duration) -> io::Result<()> {
        let mut lines = BufReader::new(stdout).lines();
        let silent = |_| io::Error::other("it does not answer");
        while let Some(line) = timeout(time_limit, lines.next_line()).await.map_err(silent)?? {
            // serde's own message could quote a key.
            let Addressed { device, event } =
                serde_json::from_str(&line).map_err(|_| io::Error::other("it sent an unreadable event"))?;
            if let EngineEvent::Full = event {
                tracing::warn!("refused a connection, as the pod is at its memory limit; raise it, or add replicas");
            } else if let EngineEvent::Memory { available } = event {
                self.available_memory.send_replace(available);
            } else if let Some(running) = self.running.lock().as_mut() {
                if let EngineEvent::Stopped = event {
                    running.devices.remove(&device);
                } else if let Some(events) = running.devices.get(&device) {
                    let _ = events.send(event);
                }
            }
        }
        Ok(())
    }

    /// Keeps these peers out of every device's network map.
    pub fn hide(&self, peers: &[PeerName]) {
        if std::mem::replace(&mut *self.hidden.lock(), peers.to_vec()) != peers {
            self.send_hidden();
        }
    }

    fn send_hidden(&self) {
        if let Some(running) = self.running.lock().as_ref() {
            let _ = running.commands.send(EngineCommand::Hide { peers: self.hidden.lock().clone() });
        }
    }

    /// Waits for the engine, and starts a device with no open port.
    pub async fn start(
        &self,
        host: &TailnetHostSpec,
        control_url: &str,
        identity: &Identity,
        recent_peers: &[String],
    ) -> EngineDevice<'_> {
        let id = self.last_device.fetch_add(1, Ordering::Relaxed) + 1;
        let mut started = self.started.subscribe();
        loop {
            if let Some(running) = self.running.lock().as_mut() {
                let (sender, events) = unbounded_channel();
                running.devices.insert(id, sender);
                let device = EngineDevice { id, events, commands: running.commands.clone(), engine: self };
                // Headscale refuses a registered device that sends an auth key.
                let auth_key = if identity.is_registered() {
                    None
                } else {
                    identity.auth_key.as_ref().map(|key| key.expose_secret().to_owned())
                };
                let (hostname, control_url, state) =
                    (host.hostname.clone(), control_url.to_owned(), identity.state.clone());
                device.send(EngineCommand::Start {
                    device: id,
                    hostname,
                    control_url,
                    auth_key,
                    state,
                    port: host.wireguard_port.filter(|_| host.relay.is_none()),
                    is_relay: host.relay.is_some(),
                    app: AppSettings::of(host.role().router()),
                    routes: host.role().router().map(Router::advertised).unwrap_or_default(),
                    recent_peers: recent_peers.iter().filter_map(|address| address.parse().ok()).collect(),
                });
                return device;
            }
            let _ = started.changed().await;
        }
    }
}

async fn write_commands(
    mut stdin: ChildStdin,
    mut queue: UnboundedReceiver<EngineCommand>,
    lease: &LeaseTimer,
) -> io::Result<()> {
    let mut renewals = lease.renewals();
    renewals.mark_changed();
    loop {
        let command = tokio::select! {
            biased;
            Ok(()) = renewals.changed() => {
                EngineCommand::Heartbeat { valid_millis: lease.engine_timeout().as_millis().try_into().unwrap_or(u64::MAX) }
            }
            Some(command) = queue.recv() => command,
            else => return Ok(()),
        };
        let mut line = serde_json::to_vec(&command)?;
        line.push(b'\n');
        stdin.write_all(&line).await?;
    }
}

pub struct EngineDevice<'a> {
    pub id: DeviceId,
    /// Ends when the device has stopped, or the engine has.
    pub events: UnboundedReceiver<EngineEvent>,
    commands: UnboundedSender<EngineCommand>,
    engine: &'a Engine,
}

impl EngineDevice<'_> {
    /// If the engine has exited, the command is dropped. The device is gone too.
    fn send(&self, command: EngineCommand) {
        let _ = self.commands.send(command);
    }

    pub fn listen(&self, ports: Ports) {
        self.send(EngineCommand::Listen { device: self.id, ports });
    }

    pub fn advertise(&self, endpoints: &[String]) {
        let endpoints = endpoints.iter().filter_map(|endpoint| endpoint.parse().ok()).collect();
        self.send(EngineCommand::Advertise { device: self.id, endpoints });
    }

    pub fn log_out(&self) {
        self.send(EngineCommand::Logout { device: self.id });
    }

    /// Passes the device's last events to `handle`, and returns when the device is certainly off the tailnet.
    pub async fn stop(mut self, mut handle: impl FnMut(EngineEvent)) {
        self.send(EngineCommand::Stop { device: self.id });
        loop {
            match timeout(STOP_TIMEOUT, self.events.recv()).await {
                Ok(Some(event)) => handle(event),
                Ok(None) => return,
                Err(_) => self.engine.stuck.notify_waiters(),
            }
        }
    }
}
