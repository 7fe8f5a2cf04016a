//! Network partitions for the light lab. A TCP forwarder listens on each pod's address, so that a test can make the
//! pod unreachable for other pods.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

/// Holds the forwarded connections, or None while the pod is unreachable.
pub(crate) struct Partition(Arc<Mutex<Option<Vec<TcpStream>>>>);

impl Partition {
    pub fn start(listen: impl ToSocketAddrs, target: &str) -> io::Result<Self> {
        let (listener, target) = (TcpListener::bind(listen)?, target.to_owned());
        let partition = Self(Arc::new(Mutex::new(Some(Vec::new()))));
        let clients = Arc::clone(&partition.0);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if let Some(clients) = clients.lock().as_mut()
                    && forward(&client, &target).is_ok()
                {
                    clients.push(client);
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
