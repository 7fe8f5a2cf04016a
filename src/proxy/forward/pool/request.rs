//! A request as its backend gets it, which can be sent again if little of its body has been read.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use hyper::body::{Body, Bytes, Frame, SizeHint};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, Scheme};
use hyper::{Request, Uri, Version};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::body::{Failure, RequestBody, copy_of};
use crate::model::AppProtocol;

/// How much of a body is kept for another attempt.
const MAX_RECORDED: usize = 64 << 10;
/// What a frame counts as besides its data, so that many small ones have a limit too.
const FRAME_BYTES: usize = 64;
/// With these schemes, a server takes all later requests on the connection to be the same user's.
const CONNECTION_SCHEMES: [&[u8]; 3] = [b"ntlm", b"negotiate", b"kerberos"];

pub struct BackendRequest {
    pub is_http2: bool,
    head: Parts,
    body: Option<Arc<Mutex<Recording>>>,
    start: Instant,
}

/// How far the backend has got with a request, and since when.
#[derive(Clone, Copy)]
pub enum Progress {
    AwaitsClient,
    Sending(Instant),
    Sent(Instant),
}

struct Recording {
    source: RequestBody,
    size: SizeHint,
    frames: Vec<Frame<Bytes>>,
    /// None once a frame has not been kept.
    room: Option<usize>,
    /// Only this attempt may read.
    attempt: usize,
    reader: Option<Waker>,
    has_ended: bool,
    has_broken_off: bool,
    progress: Progress,
}

pub struct AttemptBody {
    recording: Option<Arc<Mutex<Recording>>>,
    attempt: usize,
    /// How many of the recorded frames it has had.
    position: usize,
    bytes: u64,
}

impl BackendRequest {
    /// `host` is what the backend sees as the request's host.
    pub fn new(
        mut head: Parts,
        host: &Authority,
        body: RequestBody,
        protocol: AppProtocol,
        has_tls: bool,
    ) -> Result<Self, Failure> {
        let is_http2 = (protocol == AppProtocol::H2c || is_grpc(&head)) && !head.headers.contains_key(UPGRADE);
        let (mut uri, size) = (head.uri.into_parts(), body.size_hint());
        if is_http2 {
            uri.scheme = Some(if has_tls { Scheme::HTTPS } else { Scheme::HTTP });
            (head.version, uri.authority) = (Version::HTTP_2, Some(host.clone()));
            head.headers.remove(HOST);
        } else {
            (head.version, uri.scheme, uri.authority) = (Version::HTTP_11, None, None);
            head.headers.insert(HOST, host.as_str().try_into()?);
            if !body.is_end_stream() && size.exact().is_none() {
                head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
        }
        head.uri = Uri::from_parts(uri)?;
        let start = Instant::now();
        let recording = (!body.is_end_stream()).then(|| Recording {
            source: body,
            size,
            frames: Vec::new(),
            room: Some(MAX_RECORDED + 16 * FRAME_BYTES),
            attempt: 0,
            reader: None,
            has_ended: false,
            has_broken_off: false,
            progress: Progress::Sending(start),
        });
        Ok(Self { is_http2, head, body: recording.map(|recording| Arc::new(Mutex::new(recording))), start })
    }

    /// Whether it has no effect, so that a backend may get it twice.
    pub fn is_safe(&self) -> bool {
        self.head.method.is_safe() && self.body.is_none()
    }

    pub fn authenticates_connection(&self) -> bool {
        self.head.headers.get_all(AUTHORIZATION).iter().any(|value| {
            let starts_with = |scheme: &&[u8]| {
                value.as_bytes().trim_ascii().get(..scheme.len()).is_some_and(|own| own.eq_ignore_ascii_case(scheme))
            };
            CONNECTION_SCHEMES.iter().any(starts_with)
        })
    }

    pub fn has_broken_off(&self) -> bool {
        self.body.as_ref().is_some_and(|recording| recording.lock().has_broken_off)
    }

    pub fn is_too_large(&self) -> bool {
        self.body.as_ref().is_some_and(|recording| recording.lock().source.is_too_large())
    }

    pub fn progress(&self) -> Progress {
        self.body.as_ref().map_or(Progress::Sent(self.start), |recording| recording.lock().progress)
    }

    /// Returns whether another attempt can have the whole body. If so, the last attempt gets no more of it.
    pub fn rewind(&self) -> bool {
        let Some(mut recording) = self.body.as_ref().map(|recording| recording.lock()) else { return true };
        let is_whole = recording.room.is_some() && !recording.has_broken_off;
        if is_whole {
            recording.attempt += 1;
            recording.reader.take().into_iter().for_each(Waker::wake);
        }
        is_whole
    }

    pub(super) fn attempt(&self) -> Request<AttemptBody> {
        let attempt = self.body.as_ref().map_or(0, |recording| recording.lock().attempt);
        Request::from_parts(
            self.head.clone(),
            AttemptBody { recording: self.body.clone(), attempt, position: 0, bytes: 0 },
        )
    }
}

/// There will be no further attempt.
impl Drop for BackendRequest {
    fn drop(&mut self) {
        if let Some(recording) = &self.body {
            recording.lock().room = None;
        }
    }
}

impl Recording {
    fn read(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let read = if self.has_ended { Poll::Ready(None) } else { Pin::new(&mut self.source).poll_frame(context) };
        self.progress = match &read {
            Poll::Pending => Progress::AwaitsClient,
            Poll::Ready(Some(Ok(frame))) if frame.is_data() && !self.source.is_end_stream() => {
                Progress::Sending(Instant::now())
            }
            Poll::Ready(_) => Progress::Sent(Instant::now()),
        };
        match &read {
            Poll::Pending => self.reader = Some(context.waker().clone()),
            Poll::Ready(None) => self.has_ended = true,
            Poll::Ready(Some(Err(_))) => self.has_broken_off = true,
            Poll::Ready(Some(Ok(frame))) => {
                let size = FRAME_BYTES + frame.data_ref().map_or(0, Bytes::len);
                self.room = self.room.and_then(|room| room.checked_sub(size));
                if self.room.is_some() {
                    // A frame's own bytes keep a much larger buffer alive.
                    self.frames
                        .extend(copy_of(frame).map(|frame| frame.map_data(|data| Bytes::copy_from_slice(&data))));
                } else {
                    self.frames = Vec::new();
                }
            }
        }
        read
    }
}

impl Body for AttemptBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let Self { recording, attempt, position, bytes } = &mut *self;
        let Some(mut recording) = recording.as_ref().map(|recording| recording.lock()) else {
            return Poll::Ready(None);
        };
        if recording.attempt != *attempt {
            return Poll::Ready(Some(Err("the request has gone elsewhere".into())));
        }
        let read = match recording.frames.get(*position) {
            Some(frame) => Poll::Ready(copy_of(frame).map(Ok)),
            None => recording.read(context),
        };
        if let Poll::Ready(Some(Ok(frame))) = &read {
            (*position, *bytes) = (*position + 1, *bytes + frame.data_ref().map_or(0, Bytes::len) as u64);
        }
        read
    }

    fn is_end_stream(&self) -> bool {
        self.recording.as_ref().map(|recording| recording.lock()).is_none_or(|recording| {
            recording.attempt == self.attempt
                && self.position >= recording.frames.len()
                && recording.source.is_end_stream()
        })
    }

    fn size_hint(&self) -> SizeHint {
        let whole = self.recording.as_ref().map_or(Some(0), |recording| recording.lock().size.exact());
        whole.map(|whole| SizeHint::with_exact(whole.saturating_sub(self.bytes))).unwrap_or_default()
    }
}

pub fn is_grpc(head: &Parts) -> bool {
    let content_type = head.headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    head.version == Version::HTTP_2
        && (content_type == b"application/grpc" || content_type.starts_with(b"application/grpc+"))
}
