//! A backend server for the tests' routes.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use anyhow::Result;

/// On TCP it sends a greeting, a line with its name, and then echoes. On UDP it echoes, and answers `who` with its
/// name and the sender's port.
#[derive(Clone, Default)]
pub struct Backend(Arc<Counts>);

#[derive(Default)]
struct Counts {
    open: AtomicUsize,
    resets: AtomicUsize,
}

impl Backend {
    pub fn start(name: &str, address: impl ToSocketAddrs) -> Result<Self> {
        let (listener, socket, backend) = (TcpListener::bind(&address)?, UdpSocket::bind(&address)?, Self::default());
        let (greeting, shared) = (format!("{name}\n"), backend.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (greeting, shared) = (greeting.clone(), shared.clone());
                thread::spawn(move || shared.serve(&stream, &greeting));
            }
        });
        let name = name.to_owned();
        thread::spawn(move || {
            let mut buffer = vec![0; 65536];
            while let Ok((length, from)) = socket.recv_from(&mut buffer) {
                let who = format!("{name} {}", from.port());
                let _ =
                    socket.send_to(if &buffer[..length] == b"who" { who.as_bytes() } else { &buffer[..length] }, from);
            }
        });
        Ok(backend)
    }

    fn serve(&self, mut stream: &TcpStream, greeting: &str) {
        self.0.open.fetch_add(1, SeqCst);
        let outcome = stream.write_all(greeting.as_bytes()).and_then(|()| io::copy(&mut { stream }, &mut stream));
        self.0.resets.fetch_add(outcome.is_err().into(), SeqCst);
        self.0.open.fetch_sub(1, SeqCst);
    }

    pub fn open(&self) -> usize {
        self.0.open.load(SeqCst)
    }

    /// How many connections ended with a reset.
    pub fn resets(&self) -> usize {
        self.0.resets.load(SeqCst)
    }
}
