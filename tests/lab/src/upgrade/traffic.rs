//! Clients that keep using every host, and the server behind them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::Run;

const TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(200);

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
    /// The arguments of a `kubectl` that reaches the API server's host.
    Kubectl(Vec<String>),
}

impl Probe {
    pub fn once(&self) -> Result<()> {
        match self {
            Self::Tcp(address) => {
                let mut stream = TcpStream::connect_timeout(address, TIMEOUT)?;
                stream.set_read_timeout(Some(TIMEOUT))?;
                stream.write_all(b"ping\n")?;
                // The echo of a PROXY header may come first.
                ensure!(BufReader::new(stream).lines().map_while(Result::ok).any(|line| line == "ping"), "no echo");
            }
            Self::Udp(address) => {
                let socket = UdpSocket::bind("0.0.0.0:0")?;
                socket.set_read_timeout(Some(TIMEOUT))?;
                socket.send_to(b"ping", address)?;
                ensure!(socket.recv(&mut [0; 64])? == 4, "no echo");
            }
            Self::Kubectl(arguments) => drop(lab::tools::command("kubectl").args(arguments).run()?),
        }
        Ok(())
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
