//! A TCP forwarder that can be shut. It stands at a light pod's address, so that tests can cut pods off from each other.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

/// The connections that have passed, or None while it is shut.
pub(crate) struct Door(Arc<Mutex<Option<Vec<TcpStream>>>>);

impl Door {
    pub fn between(outside: impl ToSocketAddrs, inside: &str) -> io::Result<Self> {
        let (listener, inside) = (TcpListener::bind(outside)?, inside.to_owned());
        let door = Self(Arc::new(Mutex::new(Some(Vec::new()))));
        let passed = Arc::clone(&door.0);
        thread::spawn(move || {
            for visitor in listener.incoming().flatten() {
                if let Some(passed) = passed.lock().as_mut() {
                    passed.extend(join(&visitor, &inside).ok().map(|()| visitor));
                }
            }
        });
        Ok(door)
    }

    pub fn set_open(&self, open: bool) {
        for visitor in std::mem::replace(&mut *self.0.lock(), open.then(Vec::new)).into_iter().flatten() {
            let _ = visitor.shutdown(Shutdown::Both);
        }
    }
}

fn join(visitor: &TcpStream, inside: &str) -> io::Result<()> {
    let host = TcpStream::connect(inside)?;
    for (mut from, mut to) in [(visitor.try_clone()?, host.try_clone()?), (host, visitor.try_clone()?)] {
        thread::spawn(move || {
            let _ = io::copy(&mut from, &mut to);
            to.shutdown(Shutdown::Both)
        });
    }
    Ok(())
}
