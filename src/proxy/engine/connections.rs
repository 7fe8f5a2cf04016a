//! The connections that the engine forwards. The proxy accepts or refuses each one, and passes the engine a socket for
//! it.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::protocol::{ConnectionCommand, ConnectionEvent, ConnectionId, DeviceId, NewConnection};
use super::socket::EngineSocket;
use crate::model::Protocol;

/// How often the engine reports a connection's traffic.
pub const REPORT_PERIOD: Duration = Duration::from_millis(500);
const MAX_MESSAGE_SIZE: usize = 32 << 10;

/// Receives the total bytes that a connection has received from the tailnet and sent to it.
pub trait ByteCounter: Send + Sync {
    fn set_totals(&self, received: u64, sent: u64);
}

/// The connections of one run of the engine.
pub struct Connections {
    engine: EngineSocket,
    /// None once the engine has exited.
    open: Mutex<Option<HashMap<ConnectionId, Arc<SharedState>>>>,
    next_id: AtomicU64,
}

#[derive(Default)]
struct SharedState {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Kept until the engine's last event, so that all bytes of a reset connection are counted.
    stats: Option<Arc<dyn ByteCounter>>,
    is_connected: bool,
    had_traffic: bool,
    is_closed: bool,
    error: Option<String>,
}

impl SharedState {
    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_one();
    }
}

impl State {
    fn count(&self, received: u64, sent: u64) {
        if let Some(stats) = &self.stats {
            stats.set_totals(received, sent);
        }
    }
}

impl Connections {
    pub fn new(engine: EngineSocket) -> Arc<Self> {
        Arc::new(Self { engine, open: Mutex::new(Some(HashMap::new())), next_id: AtomicU64::new(2) })
    }

    /// Handles the engine's events until the engine exits. Then it marks every connection as closed.
    pub async fn serve(self: &Arc<Self>, accept: impl Fn(NewConnection, Connection)) {
        let mut message = vec![0; MAX_MESSAGE_SIZE];
        while let Ok(length @ 1..) = self.engine.receive(&mut message).await {
            for event in serde_json::Deserializer::from_slice(&message[..length]).into_iter() {
                match event {
                    Ok(event) => self.take(event, &accept),
                    Err(error) => tracing::warn!(%error, "the engine sent an unreadable event"),
                }
            }
        }
        let lost = self.open.lock().take();
        for shared in lost.iter().flat_map(HashMap::values) {
            shared.update(|state| state.is_closed = true);
        }
    }

    fn take(self: &Arc<Self>, event: ConnectionEvent, accept: &impl Fn(NewConnection, Connection)) {
        let find = |id| self.open.lock().as_ref()?.get(&id).cloned();
        match event {
            ConnectionEvent::Opened(new) => {
                let connection = self.add(new.id);
                accept(new, connection);
            }
            ConnectionEvent::Connected { id } => {
                if let Some(shared) = find(id) {
                    shared.update(|state| state.is_connected = true);
                }
            }
            ConnectionEvent::Active { id, received, sent } => {
                if let Some(shared) = find(id) {
                    shared.update(|state| {
                        state.count(received, sent);
                        state.had_traffic = true;
                    });
                }
            }
            ConnectionEvent::Closed { id, received, sent, error } => {
                if let Some(shared) = self.remove(id) {
                    shared.update(|state| {
                        state.count(received, sent);
                        (state.is_closed, state.error) = (true, error);
                    });
                }
            }
        }
    }

    fn add(self: &Arc<Self>, id: ConnectionId) -> Connection {
        let shared = Arc::new(SharedState::default());
        match self.open.lock().as_mut() {
            Some(open) => drop(open.insert(id, Arc::clone(&shared))),
            None => shared.state.lock().is_closed = true,
        }
        Connection { id, table: Arc::clone(self), shared, is_known_to_engine: true }
    }

    fn remove(&self, id: ConnectionId) -> Option<Arc<SharedState>> {
        self.open.lock().as_mut()?.remove(&id)
    }

    /// Dials through the tailnet, and makes the engine forward between that connection and `socket`.
    /// The socket gets `greeting` once the peer has answered, before any of its data.
    pub async fn dial(
        self: &Arc<Self>,
        device: DeviceId,
        protocol: Protocol,
        address: SocketAddr,
        (socket, greeting): (impl AsFd, &'static [u8]),
        stats: Arc<dyn ByteCounter>,
    ) -> io::Result<Connection> {
        let mut connection = self.add(self.next_id.fetch_add(2, Ordering::Relaxed));
        connection.shared.state.lock().stats = Some(stats);
        connection.is_known_to_engine = false;
        self.send(
            &ConnectionCommand::Dial { id: connection.id, device, protocol, address, greeting },
            Some(socket.as_fd()),
        )
        .await?;
        connection.is_known_to_engine = true;
        drop(socket);
        let outcome = |state: &mut State| {
            if state.is_connected {
                Some(Ok(()))
            } else if state.is_closed {
                Some(Err(io::Error::other(state.error.take().unwrap_or_else(|| "the engine has stopped".to_owned()))))
            } else {
                None
            }
        };
        connection.wait_for(outcome).await?;
        Ok(connection)
    }

    async fn send(&self, command: &ConnectionCommand, socket: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.engine.send(&serde_json::to_vec(command)?, socket).await
    }
}

/// Dropping a connection that has not ended refuses it, or resets both of its sides.
pub struct Connection {
    id: ConnectionId,
    table: Arc<Connections>,
    shared: Arc<SharedState>,
    is_known_to_engine: bool,
}

impl Connection {
    /// Passes the engine the socket to forward the client's connection to.
    pub async fn forward_to(&self, socket: impl AsFd, stats: Arc<dyn ByteCounter>) -> io::Result<()> {
        self.shared.state.lock().stats = Some(stats);
        self.table.send(&ConnectionCommand::Forward { id: self.id }, Some(socket.as_fd())).await
    }

    /// Waits until each side has all of the other's data, or has been reset.
    pub async fn closed(&self) {
        self.wait_for(|state| state.is_closed.then_some(())).await;
    }

    /// Waits for the next traffic report. Returns false if the connection closes first.
    pub async fn traffic(&self) -> bool {
        let outcome = |state: &mut State| {
            if state.is_closed { Some(false) } else { std::mem::take(&mut state.had_traffic).then_some(true) }
        };
        self.wait_for(outcome).await
    }

    async fn wait_for<T>(&self, outcome: impl Fn(&mut State) -> Option<T>) -> T {
        loop {
            if let Some(value) = outcome(&mut self.shared.state.lock()) {
                return value;
            }
            self.shared.changed.notified().await;
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let id = self.id;
        if !self.is_known_to_engine {
            self.table.remove(id);
        } else if !self.shared.state.lock().is_closed
            && let Ok(runtime) = Handle::try_current()
        {
            // A command fails only if the engine has exited, which also ended the connection.
            let table = Arc::clone(&self.table);
            runtime.spawn(async move { table.send(&ConnectionCommand::Cut { id }, None).await });
        }
    }
}
