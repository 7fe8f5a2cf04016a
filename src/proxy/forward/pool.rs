//! Sends HTTP requests to one endpoint, over connections that are kept for later requests.

mod body;
mod connection;
mod request;
mod socket;

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::Response;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub use self::body::{Failure, RequestBody};
pub use self::connection::SendError;
use self::connection::{Connection, Outcome};
pub use self::request::{BackendRequest, Progress, is_grpc};
pub use self::socket::HttpSocket;
use super::backend_tls::Socket;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A backend may close an idle connection just as a request comes, and some do so after a second. A request that
/// cannot be repeated gets only a connection that has had a reply within this time.
const FRESH: Duration = Duration::from_millis(500);
const MAX_IDLE: usize = 128;
/// For requests that an endpoint turns away unread.
const MAX_ATTEMPTS: usize = 3;

#[derive(Default)]
pub struct Pool {
    /// How long a connection gets new requests.
    max_age: Option<Duration>,
    /// A private connection may be authenticated, so no other can take its place.
    is_private: bool,
    load: AtomicUsize,
    kept: Mutex<Kept>,
    /// Held while a connection for HTTP/2 is opened, since all who wait can use it. It has the last failure.
    opening: tokio::sync::Mutex<Option<(Instant, io::ErrorKind, String)>>,
}

#[derive(Default)]
struct Kept {
    /// The idle ones, the last used last.
    http1: Vec<Connection>,
    http2: Vec<Connection>,
    is_swept: bool,
}

/// The pools of one client whose backends authenticate connections, each with the pool that it stands in for.
#[derive(Default)]
pub struct PrivatePools(Mutex<Vec<(Arc<Pool>, Arc<Pool>)>>);

/// Counts as load, and keeps its connection from other requests, until it is dropped.
pub struct BackendBody {
    body: Incoming,
    _lease: Lease,
}

struct Lease {
    pool: Arc<Pool>,
    connection: Option<Connection>,
}

impl Pool {
    pub fn with_max_age(max_age: Duration) -> Arc<Self> {
        Arc::new(Self { max_age: Some(max_age), ..Self::default() })
    }

    /// How many requests are running.
    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    pub async fn send<F>(
        self: &Arc<Self>,
        request: &BackendRequest,
        open: impl Fn() -> F,
    ) -> Result<Response<BackendBody>, SendError>
    where
        F: Future<Output = io::Result<Box<dyn Socket>>>,
    {
        self.load.fetch_add(1, Relaxed);
        let (mut lease, mut attempts) = (Lease { pool: Arc::clone(self), connection: None }, 0);
        loop {
            attempts += 1;
            // If one kept connection was closed, the others probably are too.
            let kept = if attempts == 1 || request.is_http2 { self.take(request) } else { None };
            let (mut connection, was_kept) = match kept {
                Some(connection) => (connection, true),
                None => (Box::pin(self.open(request, &open)).await.map_err(SendError::Unsent)?, false),
            };
            let error = match connection.send(request).await {
                Outcome::Replied(response) => {
                    lease.connection = Some(connection);
                    return Ok(response.map(|body| BackendBody { body, _lease: lease }));
                }
                Outcome::Unread(error) if request.rewind() => SendError::Unread(error),
                Outcome::Closed(error) if was_kept && request.is_safe() && attempts == 1 => SendError::Unread(error),
                Outcome::Unread(error) | Outcome::Closed(error) => return Err(SendError::Backend(error)),
                Outcome::Failed(error) => return Err(error),
            };
            if attempts == MAX_ATTEMPTS {
                return Err(error);
            }
        }
    }

    fn take(&self, request: &BackendRequest) -> Option<Connection> {
        let mut kept = self.kept.lock();
        if request.is_http2 {
            kept.http2.retain(|connection| self.is_usable(connection));
            return kept.http2.iter_mut().find_map(Connection::share);
        }
        // One that is not ready is still sending a body that has had its reply.
        while let Some(position) = kept.http1.iter().rposition(|one| one.is_ready() || !self.is_usable(one)) {
            let connection = kept.http1.remove(position);
            if self.is_usable(&connection) {
                let is_fresh = connection.replied_at.elapsed() < FRESH;
                return (is_fresh || request.is_safe() || self.is_private).then_some(connection);
            }
        }
        None
    }

    async fn open<F>(self: &Arc<Self>, request: &BackendRequest, open: impl Fn() -> F) -> io::Result<Connection>
    where
        F: Future<Output = io::Result<Box<dyn Socket>>>,
    {
        if !request.is_http2 {
            return Connection::http1(open().await?).await;
        }
        let (asked_at, mut last_failure) = (Instant::now(), self.opening.lock().await);
        if let Some((_, kind, text)) = last_failure.as_ref().filter(|(failed_at, ..)| *failed_at > asked_at) {
            return Err(io::Error::new(*kind, text.clone()));
        }
        if let Some(connection) = self.take(request) {
            return Ok(connection);
        }
        let opened = async { Connection::http2(open().await?).await }.await;
        let mut connection =
            opened.inspect_err(|error| *last_failure = Some((Instant::now(), error.kind(), error.to_string())))?;
        let shared = connection.share().ok_or(io::ErrorKind::NotConnected)?;
        self.keep(|kept| kept.http2.push(connection));
        Ok(shared)
    }

    fn is_usable(&self, connection: &Connection) -> bool {
        !connection.is_closed()
            && connection.idle_for() < IDLE_TIMEOUT
            && self.max_age.is_none_or(|age| connection.opened_at.elapsed() < age)
    }

    fn keep(self: &Arc<Self>, add: impl FnOnce(&mut Kept)) {
        let mut kept = self.kept.lock();
        add(&mut kept);
        if !std::mem::replace(&mut kept.is_swept, true) {
            tokio::spawn(Self::sweep(Arc::downgrade(self)));
        }
    }

    /// Closes the connections that are of no more use, for as long as the pool has any.
    async fn sweep(pool: Weak<Self>) -> Option<()> {
        loop {
            sleep(IDLE_TIMEOUT / 6).await;
            let pool = pool.upgrade()?;
            let Kept { http1, http2, is_swept } = &mut *pool.kept.lock();
            http1.retain(|connection| pool.is_usable(connection));
            http2.retain(|connection| pool.is_usable(connection));
            *is_swept = !(http1.is_empty() && http2.is_empty());
            is_swept.then_some(())?;
        }
    }
}

impl PrivatePools {
    /// The pools for which the client has its own.
    pub fn shared(&self) -> Vec<Arc<Pool>> {
        self.0.lock().iter().map(|(shared, _)| Arc::clone(shared)).collect()
    }

    pub fn in_place_of(&self, shared: &Arc<Pool>, request: &BackendRequest) -> Arc<Pool> {
        let mut all = self.0.lock();
        if let Some((_, own)) = all.iter().find(|(other, _)| Arc::ptr_eq(other, shared)) {
            return Arc::clone(own);
        }
        if !request.authenticates_connection() {
            return Arc::clone(shared);
        }
        let own = Arc::new(Pool { is_private: true, ..Pool::default() });
        all.push((Arc::clone(shared), Arc::clone(&own)));
        own
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.load.fetch_sub(1, Relaxed);
        if let Some(mut connection) = self.connection.take().filter(Connection::is_http1) {
            connection.used_at = Instant::now();
            self.pool.keep(|kept| kept.http1.extend((kept.http1.len() < MAX_IDLE).then_some(connection)));
        }
    }
}

impl Body for BackendBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
