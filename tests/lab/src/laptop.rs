//! A stock Tailscale client.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::blocking::Client;
use serde_json::Value;

use crate::kube::{body, items, text};
use crate::pki::http_client;
use crate::{Run, Tailnet, eventually, tools};

/// The default, so that `tailscale` needs no flag in the full lab.
const SYSTEM_SOCKET: &str = "/var/run/tailscale/tailscaled.sock";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Laptop {
    /// The process id of its `tailscaled`.
    pub process: u32,
    socket: PathBuf,
    local_api: Client,
    /// The SOCKS5 proxy of a client that has no tun device.
    pub socks: Option<SocketAddr>,
}

impl Laptop {
    pub(crate) fn userspace(tailnet: &Tailnet, hostname: &str, key: &str) -> Result<Self> {
        let on_loopback = tailnet.address.is_loopback();
        let socks = TcpListener::bind((if on_loopback { tailnet.address } else { Ipv4Addr::LOCALHOST.into() }, 0))?
            .local_addr()?;
        let mut daemon = tools::command("tailscaled");
        daemon.args(["--tun=userspace-networking", "--socks5-server", &socks.to_string()]);
        if on_loopback {
            daemon.envs(LOOPBACK_ONLY);
        }
        let socket = tailnet.sandbox.path(format!("tailscaled-{}.sock", socks.port()));
        Ok(Self { socks: Some(socks), ..Self::start(tailnet, daemon, socket, hostname, key)? })
    }

    pub(crate) fn with_tun(tailnet: &Tailnet) -> Result<Self> {
        Self::start(tailnet, tools::command("tailscaled"), SYSTEM_SOCKET.into(), "laptop", &tailnet.reusable_key(&[])?)
    }

    fn start(tailnet: &Tailnet, mut daemon: Command, socket: PathBuf, hostname: &str, key: &str) -> Result<Self> {
        let state = tempfile::tempdir_in(tailnet.sandbox.path(""))?.keep();
        daemon.envs([
            ("TS_NO_LOGS_NO_SUPPORT", "true"),
            ("TS_DISABLE_PORTMAPPER", "true"),
            ("SSL_CERT_FILE", &tailnet.ca),
        ]);
        daemon.env("TS_LOGS_DIR", &state).arg("--statedir").arg(&state).arg("--socket").arg(&socket);
        let process = tailnet.sandbox.daemon(&format!("tailscaled-{hostname}"), &mut daemon)?;
        let local_api = http_client(None)?.unix_socket(socket.clone()).build()?;
        let laptop = Self { process, socket, local_api, socks: None };
        eventually("tailscaled answers", || laptop.status())?;
        let flags = ["--netfilter-mode=off", "--timeout=60s"];
        laptop
            .tailscale()
            .args(["up", "--login-server", &tailnet.login_server, "--hostname", hostname, "--auth-key", key])
            .args(flags)
            .run()?;
        Ok(laptop)
    }

    pub fn tailscale(&self) -> Command {
        let mut command = tools::command("tailscale");
        command.arg("--socket").arg(&self.socket);
        command
    }

    /// As `tailscale status --json` prints it.
    pub fn status(&self) -> Result<Value> {
        body(self.local_api.get("http://local-tailscaled.sock/localapi/v0/status").send()?)
    }

    /// The addresses of each peer and Tailscale Service, IPv4 first, by the first label of its name.
    pub fn peers(&self) -> Result<HashMap<String, Vec<IpAddr>>> {
        let describe = |peer: &Value| {
            let name = text(&peer["DNSName"]).split('.').next().unwrap_or_default();
            (name.to_owned(), items(&peer["TailscaleIPs"]).filter_map(|address| text(address).parse().ok()).collect())
        };
        let status = self.status()?;
        let mut peers: HashMap<_, Vec<_>> =
            status["Peer"].as_object().into_iter().flat_map(|peers| peers.values()).map(describe).collect();
        for record in items(&status["ExtraRecords"]) {
            let name = text(&record["Name"]).split('.').next().unwrap_or_default();
            peers.entry(name.to_owned()).or_default().extend(text(&record["Value"]).parse::<IpAddr>());
        }
        Ok(peers)
    }

    /// An unknown name is an error. It is never sent to the machine's resolver.
    pub fn addresses_of(&self, host: &str) -> Result<Vec<IpAddr>> {
        self.peers()?.remove(host).with_context(|| format!("the laptop knows no host {host}"))
    }

    pub fn connect(&self, host: &str, port: u16) -> Result<TcpStream> {
        let address = *self.addresses_of(host)?.first().context("the host has no address")?;
        self.connect_to(SocketAddr::new(address, port)).with_context(|| format!("connecting to {host}:{port}"))
    }

    pub fn connect_to(&self, target: SocketAddr) -> Result<TcpStream> {
        let mut stream = TcpStream::connect_timeout(&self.socks.unwrap_or(target), CONNECT_TIMEOUT)?;
        if self.socks.is_some() {
            stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
            socks_connect(&mut stream, target)?;
        }
        stream.set_read_timeout(Some(READ_TIMEOUT))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

/// Makes a client work with only loopback, and not advertise the machine's other addresses.
pub(crate) const LOOPBACK_ONLY: [(&str, &str); 2] =
    [("TS_DEBUG_OMIT_LOCAL_ADDRS", "true"), ("TS_ASSUME_NETWORK_UP_FOR_TEST", "true")];

pub fn socks_connect(stream: &mut TcpStream, target: SocketAddr) -> Result<()> {
    stream.write_all(&[5, 1, 0])?;
    stream.read_exact(&mut [0; 2])?;
    let address = match target.ip() {
        IpAddr::V4(address) => [&[1][..], &address.octets()].concat(),
        IpAddr::V6(address) => [&[4][..], &address.octets()].concat(),
    };
    stream.write_all(&[&[5, 1, 0][..], &address, &target.port().to_be_bytes()].concat())?;
    let mut reply = [0; 4];
    stream.read_exact(&mut reply)?;
    ensure!(reply[1] == 0, "connection refused");
    let bound_address_and_port = if reply[3] == 1 { 6 } else { 18 };
    Ok(stream.read_exact(&mut vec![0; bound_address_and_port])?)
}
