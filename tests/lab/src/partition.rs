//! A TCP forwarder that can be shut. It stands at a light pod's address, so that tests can cut pods off from each other.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

/// The connections that have passed, or None while it is shut.
pub(crate) struct Partition(Arc<Mutex<Option<Vec<TcpStream>>>>);

impl Partition {
    pub fn start(listen: impl ToSocketAddrs, target: &str) -> io::Result<Self> {
        let (listener, target) = (TcpListener::bind(listen)?, target.to_owned());
        let partition = Self(Arc::new(Mutex::new(Some(Vec::new()))));
        let clients = Arc::clone(&partition.0);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if let Some(clients) = clients.lock().as_mut() {
                    clients.extend(forward(&client, &target).ok().map(|()| client));
                }
            }
        });
        Ok(partition)
    }

    pub fn set_reachable(&self, reachable: bool) {
        for client in std::mem::replace(&mut *self.0.lock(), reachable.then(Vec::new)).into_iter().flatten() {
            let _ = client.shutdown(Shutdown::Both);
        }
    }
}

fn forward(client: &TcpStream, target: &str) -> io::Result<()> {
    let server = TcpStream::connect(target)?;
    for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client.try_clone()?)] {
        thread::spawn(move || {
            let _ = io::copy(&mut from, &mut to);
            to.shutdown(Shutdown::Both)
        });
    }
    Ok(())
}
