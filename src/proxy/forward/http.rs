//! The HTTP server. It serves one client's connection, over HTTP/1.1 or HTTP/2.

mod exchange;
mod filters;
mod reply;
mod reply_body;
mod request;
mod send;
mod sign_in;
mod targets;

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::copy_bidirectional;
use tokio::time::{sleep, timeout};

use self::request::MAX_HEADER_BYTES;
pub use self::request::{Session, TlsSession};
use self::targets::EscapingSocket;
use super::backend_tls::Socket;

/// A connection without a running request is closed after this time, which also limits how slowly headers can come.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEADERS: usize = 200;
const MAX_STREAMS: u32 = 250;
/// How much of its uploads an HTTP/2 client may send ahead of the backends.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 4 << 20;
/// How much the proxy holds for one HTTP/1.1 connection.
const BUFFER_SIZE: usize = 128 << 10;
/// How much it holds of one download over HTTP/2.
const STREAM_BUFFER_SIZE: usize = 32 << 10;
/// While the pod has no free memory, a connection is closed if one of its bodies has not moved for this long.
const MAX_STALL: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_secs(1);

pub async fn serve(session: Session, stream: Box<dyn Socket>) -> io::Result<()> {
    let session = &Arc::new(session);
    tokio::select! {
        () = serve_requests(session, EscapingSocket::new(stream, Arc::clone(&session.saved_targets))) => Ok(()),
        () = is_stalled_in_full_pod(session) => {
            Err(io::Error::other("a transfer has stalled while the pod is at its memory limit; raise it, or add replicas"))
        }
    }
}

async fn serve_requests(session: &Arc<Session>, stream: EscapingSocket) {
    let mut builder = Builder::new(TokioExecutor::new()).title_case_headers(true);
    // Tools like nc end their side after the request. Over TLS, an end means that the client has gone.
    let half_close = session.tls.is_none();
    builder.http1().half_close(half_close).max_buf_size(BUFFER_SIZE).max_headers(MAX_HEADERS).header_read_timeout(None);
    builder
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buf_size(STREAM_BUFFER_SIZE);
    let shared = Arc::clone(session);
    let service = service_fn(move |request| {
        let session = Arc::clone(&shared);
        async move { Ok::<_, Infallible>(session.handle(request).await) }
    });

    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let is_done = tokio::select! {
        _ = &mut connection => true,
        () = should_close(session) => false,
    };
    if !is_done {
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            _ = connection => {}
            // The end of a reply may still wait for a slow client.
            () = has_been_idle(session, if session.activity.first_request.is_cancelled() { IDLE_TIMEOUT } else { TICK }) => return,
        }
    }
    let tunnel = session.tunnel.lock().take();
    if let Some((client, backend, mut exchange)) = tunnel
        && let Ok((client, backend)) = tokio::try_join!(client, backend)
    {
        // From here it is a connection like one of a TCP route.
        exchange.permit = None;
        let (mut client, mut backend) = (TokioIo::new(client), TokioIo::new(backend));
        let copied = match exchange.recording.take() {
            Some(recording) => Box::pin(recording.carry(client, backend)).await,
            None => copy_bidirectional(&mut client, &mut backend).await,
        };
        if let Some((line, (received, sent))) = exchange.line.as_mut().zip(copied.ok()) {
            (line.received, line.sent) = (Arc::new(received.into()), sent);
        }
    }
}

/// During a drain, a connection closes after its running requests, so that the host can move. A client may not repeat a
/// request that meets the close. So one that has just connected, or has just had a reply, gets time for one more.
async fn should_close(session: &Session) {
    let draining = async {
        session.client.host.until_draining().await;
        if !session.activity.first_request.is_cancelled() {
            let _ = timeout(TICK * 2, session.activity.first_request.cancelled()).await;
        }
        if !session.is_http2.load(Ordering::Relaxed) {
            sleep(TICK.saturating_sub(session.activity.idle_for())).await;
        }
    };
    tokio::select! {
        () = draining => {}
        () = has_been_idle(session, IDLE_TIMEOUT) => {}
    }
}

/// `budget` counts on requests that are quiet to stay so, and does not count uploads. This is for when that fails.
async fn is_stalled_in_full_pod(session: &Session) {
    let mut is_exhausted = session.budget.is_exhausted.subscribe();
    while is_exhausted.wait_for(|is_exhausted| *is_exhausted).await.is_ok() && session.stalls.longest() < MAX_STALL {
        sleep(TICK).await;
    }
}

/// Resolves once no request has run for `period`, counted from this call at the earliest.
async fn has_been_idle(session: &Session, period: Duration) {
    let mut wait = period;
    while !wait.is_zero() {
        sleep(wait).await;
        wait = period.saturating_sub(session.activity.idle_for());
    }
}
