//! The body of a request to a backend.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::Version;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::EXPECT;
use hyper::http::request::Parts;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::proxy::forward::headers;
use crate::proxy::forward::stalls::{Stall, Stalls};

/// How many frames a mirror may fall behind. After that its request is cut off, so that it never slows the client.
const MIRROR_FRAMES: usize = 32;
/// How long a client may go on sending a body that has had its reply, and how long it may pause in that.
const LINGER: Duration = Duration::from_secs(10);
const LINGER_PAUSE: Duration = Duration::from_secs(1);

pub type Failure = Box<dyn Error + Send + Sync>;

/// None marks the end of a whole body.
type Copied = Option<Frame<Bytes>>;

pub enum RequestBody {
    Empty,
    /// The client's body, without the trailers that it must not set, and the mirrors that get copies of it.
    Client(ClientBody, Vec<mpsc::Sender<Copied>>),
    Copy(mpsc::Receiver<Copied>, SizeHint),
    /// A body that has been read whole. It is empty once it is sent.
    Whole(Bytes),
}

/// What is left of it when nobody reads it any more is read and dropped. Many clients miss a reply that comes with a reset.
pub struct ClientBody {
    /// None only while it is dropped.
    body: Option<Incoming>,
    /// Reading would tell the client to send it.
    awaits_continue: bool,
    stall: Stall,
    /// How many more bytes it may have. None once it has had more.
    room: Option<u64>,
    unwanted_trailers: Vec<String>,
    /// Counts its bytes, for the log.
    received: Option<Arc<AtomicU64>>,
}

impl Drop for ClientBody {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream() && !self.awaits_continue) {
            tokio::spawn(timeout(LINGER, async move {
                while let Ok(Some(Ok(_))) = timeout(LINGER_PAUSE, body.frame()).await {}
            }));
        }
    }
}

impl RequestBody {
    pub fn of_client(head: &Parts, body: Incoming, stalls: &Arc<Stalls>, received: Option<Arc<AtomicU64>>) -> Self {
        if body.is_end_stream() {
            return Self::Empty;
        }
        let awaits_continue = head.version == Version::HTTP_11 && head.headers.contains_key(EXPECT);
        Self::Client(
            ClientBody {
                body: Some(body),
                awaits_continue,
                stall: stalls.start(),
                room: Some(u64::MAX),
                unwanted_trailers: Vec::new(),
                received,
            },
            Vec::new(),
        )
    }

    pub fn limit(&mut self, bytes: u64) {
        if let Self::Client(client, _) = self {
            client.room = Some(bytes);
        }
    }

    pub fn remove_trailer(&mut self, name: &str) {
        if let Self::Client(client, _) = self {
            client.unwanted_trailers.push(name.to_owned());
        }
    }

    pub fn is_too_large(&self) -> bool {
        matches!(self, Self::Client(ClientBody { room: None, .. }, _))
    }

    /// A body that gets the same frames as they are read from this one.
    pub fn copy(&mut self) -> Self {
        match self {
            Self::Client(ClientBody { body: Some(body), .. }, mirrors) => {
                let (sender, receiver) = mpsc::channel(MIRROR_FRAMES);
                mirrors.push(sender);
                Self::Copy(receiver, body.size_hint())
            }
            _ => Self::Empty,
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        Poll::Ready(match &mut *self {
            Self::Empty | Self::Client(ClientBody { body: None, .. }, _) => None,
            Self::Whole(bytes) => Some(std::mem::take(bytes)).filter(|it| !it.is_empty()).map(Frame::data).map(Ok),
            Self::Copy(frames, _) => {
                ready!(frames.poll_recv(context)).ok_or_else(|| "the copy was cut off".into()).transpose()
            }
            Self::Client(
                ClientBody { body: Some(body), awaits_continue, stall, room, unwanted_trailers, received },
                mirrors,
            ) => {
                *awaits_continue = false;
                let mut frame = ready!(stall.observe(Pin::new(&mut *body).poll_frame(context))).transpose()?;
                let size = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
                received.as_ref().map(|total| total.fetch_add(size as u64, Relaxed));
                *room = room.and_then(|room| room.checked_sub(size as u64));
                room.ok_or("the body is over the route's limit")?;
                if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
                    headers::remove_reserved(trailers);
                    for name in unwanted_trailers {
                        headers::remove_like(trailers, name);
                    }
                }
                if let Some(frame) = &frame {
                    mirrors.retain(|mirror| mirror.try_send(copy_of(frame)).is_ok());
                }
                // hyper does not poll again after a body's last byte, or after its trailers.
                if frame.as_ref().is_none_or(Frame::is_trailers) || body.is_end_stream() {
                    for mirror in mirrors.drain(..) {
                        let _ = mirror.try_send(None);
                    }
                }
                frame.map(Ok)
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Empty => true,
            Self::Client(client, _) => client.body.as_ref().is_none_or(Body::is_end_stream),
            Self::Copy(..) => false,
            Self::Whole(bytes) => bytes.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Empty => SizeHint::with_exact(0),
            Self::Client(client, _) => client.body.as_ref().map(Body::size_hint).unwrap_or_default(),
            Self::Copy(_, size) => *size,
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}

pub fn copy_of(frame: &Frame<Bytes>) -> Copied {
    frame.data_ref().cloned().map(Frame::data).or_else(|| frame.trailers_ref().cloned().map(Frame::trailers))
}
