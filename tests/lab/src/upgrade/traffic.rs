//! Clients that keep using every host, and the server behind them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use lab::Run;
use reqwest::blocking::Client;
use reqwest::{StatusCode, Url};

const TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(200);
/// Short, so that a refused client would find even a brief gap.
const REFUSED_PAUSE: Duration = Duration::from_millis(50);

/// Echoes TCP and UDP on port 7000 of all the laptop's addresses.
pub fn start_echo_server() -> Result<()> {
    let (listener, socket) = (TcpListener::bind("0.0.0.0:7000")?, UdpSocket::bind("0.0.0.0:7000")?);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    thread::spawn(move || {
        let mut buffer = [0; 64];
        while let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let _ = socket.send_to(&buffer[..length], from);
        }
    });
    Ok(())
}

/// A client. It dials the address that its host had before the upgrade.
pub enum Probe {
    Tcp(SocketAddr),
    Udp(SocketAddr),
    Http(Client, Url),
    /// The arguments of a `kubectl` that reaches the API server's host.
    Kubectl(Vec<String>),
}

impl Probe {
    /// Each request has a new connection, and follows redirects.
    pub fn http(host: IpAddr, url: Url) -> Result<Self> {
        let client = Client::builder().no_proxy().timeout(TIMEOUT).pool_max_idle_per_host(0);
        let client = client.resolve(url.domain().context("the URL has no name")?, SocketAddr::new(host, 0));
        Ok(Self::Http(client.tls_danger_accept_invalid_certs(true).build()?, url))
    }

    /// Succeeds if the backend answers.
    pub fn once(&self) -> Result<()> {
        match self {
            Self::Tcp(address) => {
                let mut stream = TcpStream::connect_timeout(address, TIMEOUT)?;
                stream.set_read_timeout(Some(TIMEOUT))?;
                stream.write_all(b"ping\n")?;
                // The echo of a PROXY header may come first.
                let mut lines = BufReader::new(stream).lines();
                while lines.next().context("no echo")?? != "ping" {}
            }
            Self::Udp(address) => {
                let socket = UdpSocket::bind("0.0.0.0:0")?;
                socket.set_read_timeout(Some(TIMEOUT))?;
                socket.send_to(b"ping", address)?;
                ensure!(socket.recv(&mut [0; 64])? == 4, "no echo");
            }
            Self::Http(client, url) => drop(client.get(url.clone()).send()?.error_for_status()?),
            Self::Kubectl(arguments) => drop(lab::tools::command("kubectl").args(arguments).run()?),
        }
        Ok(())
    }

    /// Succeeds if the host itself turns the client away. A host that is down does not count.
    pub fn is_refused(&self) -> Result<()> {
        let Err(error) = self.once() else { bail!("the backend answers") };
        let status = error.downcast_ref::<reqwest::Error>().and_then(reqwest::Error::status);
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        let is_reset = matches!(kind, Some(io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset));
        if is_reset || status == Some(StatusCode::FORBIDDEN) { Ok(()) } else { Err(error) }
    }

    /// Probes while `running` returns true, and returns the numbers of answers and of tries.
    pub fn count_answers(&self, running: impl Fn() -> bool) -> (usize, usize) {
        let (mut answers, mut tries) = (0, 0);
        while running() {
            answers += usize::from(self.once().is_ok());
            tries += 1;
            thread::sleep(REFUSED_PAUSE);
        }
        (answers, tries)
    }

    /// Probes while `running` returns true, and returns the longest time without an answer.
    pub fn longest_outage(&self, running: impl Fn() -> bool) -> Duration {
        let (mut longest, mut failing_since) = (Duration::ZERO, None);
        while running() {
            let started = Instant::now();
            failing_since = if self.once().is_ok() { None } else { failing_since.or(Some(started)) };
            longest = longest.max(failing_since.map_or(Duration::ZERO, |since| since.elapsed()));
            thread::sleep(PAUSE);
        }
        longest
    }
}
