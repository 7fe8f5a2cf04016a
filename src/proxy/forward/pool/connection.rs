//! One connection to a backend, and what a failure on it says about the request.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::Response;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::Instant;

use super::request::{AttemptBody, BackendRequest};
use crate::model::with_causes;
use crate::proxy::forward::backend_tls::Socket;

/// It limits a response's headers.
const BUFFER_SIZE: usize = 128 << 10;
const MAX_HEADERS: usize = 1000;
const STREAM_WINDOW: u32 = 128 << 10;
/// The connection's window has room for all of them, so clients who have stopped reading stall no other request.
const MAX_STREAMS: u32 = 100;

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("the backend has no ready endpoint")]
    NoEndpoints,
    /// There is no connection to the endpoint, so another may get the request.
    #[error("{0}")]
    Unsent(io::Error),
    /// The endpoint accepts connections, but has not taken the request. Another may get it.
    #[error("{0}")]
    Unread(io::Error),
    /// The endpoint has failed, and may have acted on the request.
    #[error("{0}")]
    Backend(io::Error),
    /// The client's body has broken off, which says nothing about the endpoint.
    #[error("{0}")]
    Client(io::Error),
}

pub enum Outcome {
    Replied(Response<Incoming>),
    /// It was not sent, or the backend has said that it did not act on it.
    Unread(io::Error),
    /// The backend has closed the connection without a reply.
    Closed(io::Error),
    Failed(SendError),
}

pub struct Connection {
    sender: Sender,
    pub opened_at: Instant,
    /// The backend's idle timer has not started before this.
    pub replied_at: Instant,
    pub used_at: Instant,
}

enum Sender {
    Http1(http1::SendRequest<AttemptBody>),
    /// The pool and each running request have a clone of the `Arc`.
    Http2(http2::SendRequest<AttemptBody>, Arc<()>),
}

impl Connection {
    /// Replies may be as sloppy as other proxies allow. The client gets them in a clean form.
    pub async fn http1(socket: Box<dyn Socket>) -> io::Result<Self> {
        let mut builder = http1::Builder::new();
        builder.title_case_headers(true).max_buf_size(BUFFER_SIZE).max_headers(MAX_HEADERS);
        builder.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
        builder.ignore_invalid_headers_in_responses(true);
        let (sender, connection) = builder.handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        Ok(Self::new(Sender::Http1(sender)))
    }

    /// It sends no pings, since gRPC servers close a connection that sends many.
    pub async fn http2(socket: Box<dyn Socket>) -> io::Result<Self> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS);
        builder.max_send_buf_size(BUFFER_SIZE);
        let (sender, connection) = builder.handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self::new(Sender::Http2(sender, Arc::default())))
    }

    fn new(sender: Sender) -> Self {
        let now = Instant::now();
        Self { sender, opened_at: now, replied_at: now, used_at: now }
    }

    /// A handle for one more request, if the connection has room for it.
    pub fn share(&mut self) -> Option<Self> {
        let Sender::Http2(sender, users) = &self.sender else { return None };
        (Arc::strong_count(users) <= MAX_STREAMS as usize).then(|| {
            self.used_at = Instant::now();
            Self::new(Sender::Http2(sender.clone(), Arc::clone(users)))
        })
    }

    pub fn is_http1(&self) -> bool {
        matches!(self.sender, Sender::Http1(_))
    }

    pub fn is_ready(&self) -> bool {
        matches!(&self.sender, Sender::Http1(sender) if sender.is_ready())
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender, _) => sender.is_closed(),
        }
    }

    pub fn idle_for(&self) -> Duration {
        match &self.sender {
            Sender::Http2(_, users) if Arc::strong_count(users) > 1 => Duration::ZERO,
            _ => self.used_at.elapsed(),
        }
    }

    pub async fn send(&mut self, request: &BackendRequest) -> Outcome {
        let outcome = match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request.attempt()).await,
            Sender::Http2(sender, _) => sender.try_send_request(request.attempt()).await,
        };
        self.replied_at = Instant::now();
        let (is_unsent, error) = match outcome {
            Ok(response) => return Outcome::Replied(response),
            Err(mut failure) => (failure.take_message().is_some(), failure.into_error()),
        };
        let described = io::Error::other(with_causes(&error));
        if request.has_broken_off() || error.is_user() {
            Outcome::Failed(SendError::Client(described))
        } else if is_unsent || cause(&error).is_some_and(is_refused_stream) {
            Outcome::Unread(described)
        } else if error.is_incomplete_message() || is_reset(&error) {
            Outcome::Closed(described)
        } else {
            Outcome::Failed(SendError::Backend(described))
        }
    }
}

impl From<SendError> for io::Error {
    fn from(error: SendError) -> Self {
        match error {
            SendError::Unsent(error)
            | SendError::Unread(error)
            | SendError::Backend(error)
            | SendError::Client(error) => error,
            SendError::NoEndpoints => Self::other(error),
        }
    }
}

fn cause<E: Error + 'static>(error: &hyper::Error) -> Option<&E> {
    error.source()?.downcast_ref()
}

/// A stream gets a GOAWAY's error only if it is past the last one that the backend has taken.
fn is_refused_stream(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
}

fn is_reset(error: &hyper::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    cause(error).is_some_and(|error: &io::Error| matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof))
}
