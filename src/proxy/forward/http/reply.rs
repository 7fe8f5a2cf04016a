//! Responses: the backend's, and the proxy's own.

use std::pin::Pin;
use std::task::{Context, Poll};

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::time::sleep;

use super::exchange::Exchange;
use crate::proxy::forward::access::Denial;
use crate::proxy::forward::api_server::{self, grants};
use crate::proxy::forward::pool::{BackendBody, Failure};
use crate::proxy::forward::stalls::Stall;

/// A smaller frame is copied, since it would keep a whole read buffer alive while it waits for the client.
const SMALL_FRAME: usize = 2 << 10;

pub type Reply = Response<Either<BackendBody, Full<Bytes>>>;

/// Why the proxy answers a request itself. No text names an address in the cluster, or quotes the request.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    BadHost,
    BadTarget,
    AmbiguousPath,
    HeadersTooLarge,
    UnknownEncoding,
    OtherCertificate,
    NoRoute,
    NotAllowed,
    NotIdentified,
    NotSignedIn,
    NoClientCertificate,
    NoSecret,
    AuthFailed,
    BodyTooLarge,
    RateLimited,
    ApiServer(grants::ApiDenial),
    NoEndpoints,
    Overloaded,
    BackendFailed,
    InvalidRule,
    TimedOut,
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::NoRoute => Self::NoRoute,
            Denial::AmbiguousPath => Self::AmbiguousPath,
            Denial::NotAllowed => Self::NotAllowed,
        }
    }
}

impl Refusal {
    /// Whether the caller was admitted, and the backend has failed.
    pub fn is_of_backend(self) -> bool {
        matches!(self, Self::NoEndpoints | Self::BackendFailed | Self::InvalidRule | Self::TimedOut)
    }

    pub fn reply(self, for_kubectl: bool) -> Reply {
        let (status, text) = match self {
            Self::BadHost => (StatusCode::BAD_REQUEST, "The request needs exactly one valid Host."),
            Self::BadTarget => (StatusCode::BAD_REQUEST, "The request needs a path that starts with a slash."),
            Self::AmbiguousPath => {
                (StatusCode::BAD_REQUEST, "The path is ambiguous. Remove its dot segments, escapes and double slashes.")
            }
            Self::HeadersTooLarge => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "The headers are too large."),
            Self::UnknownEncoding => (StatusCode::NOT_IMPLEMENTED, "The only transfer coding is chunked."),
            Self::OtherCertificate => {
                (StatusCode::MISDIRECTED_REQUEST, "This connection's certificate is not for that host.")
            }
            Self::NoRoute => (StatusCode::NOT_FOUND, "No route matches this host and path."),
            Self::NotAllowed => (StatusCode::FORBIDDEN, "You are not allowed to use this route."),
            Self::NotIdentified => (StatusCode::FORBIDDEN, "The tailnet does not identify your device."),
            Self::NotSignedIn => (StatusCode::UNAUTHORIZED, "This route needs you to sign in."),
            Self::NoClientCertificate => (StatusCode::BAD_REQUEST, "This route needs a valid client certificate."),
            Self::NoSecret => {
                (StatusCode::SERVICE_UNAVAILABLE, "The route's Secret is not there, so it admits nobody.")
            }
            Self::AuthFailed => (StatusCode::INTERNAL_SERVER_ERROR, "The route's auth server gave no verdict."),
            Self::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "The body is larger than this route allows."),
            Self::RateLimited => (StatusCode::SERVICE_UNAVAILABLE, "You are over this route's limit. Try again later."),
            Self::ApiServer(denial) => (StatusCode::FORBIDDEN, denial.message()),
            Self::NoEndpoints => (StatusCode::SERVICE_UNAVAILABLE, "The route has no backend."),
            Self::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "Too many requests are running. Try again later."),
            Self::BackendFailed => (StatusCode::BAD_GATEWAY, "The backend did not answer."),
            Self::InvalidRule => (StatusCode::INTERNAL_SERVER_ERROR, "The route has an invalid backend."),
            Self::TimedOut => (StatusCode::GATEWAY_TIMEOUT, "The backend did not answer in time."),
        };
        // This one also refuses kubectl's discovery, which shows only plain text.
        let is_impersonation = matches!(self, Self::ApiServer(grants::ApiDenial::Impersonation));
        let (content_type, body) = if for_kubectl && !is_impersonation {
            ("application/json", api_server::status_object(status, text))
        } else {
            ("text/plain; charset=utf-8", format!("{text}\n"))
        };
        let mut reply = own(status, body);
        reply.extensions_mut().insert(self);
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        reply
    }
}

pub fn own(status: StatusCode, body: String) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(body)));
    *reply.status_mut() = status;
    reply
}

/// Keeps its exchange running until the last byte has been sent.
pub struct ReplyBody {
    pub body: Either<BackendBody, Full<Bytes>>,
    pub exchange: Option<Exchange>,
    pub stall: Stall,
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let deadline = self.exchange.as_mut().and_then(|exchange| exchange.deadline.as_mut());
        if deadline.is_some_and(|deadline| deadline.as_mut().poll(context).is_ready()) {
            return Poll::Ready(Some(Err("the route's timeout has ended".into())));
        }
        let read = Pin::new(&mut self.body).poll_frame(context);
        if let Some((limit, timer)) = self.exchange.as_mut().and_then(|exchange| exchange.pause.as_mut()) {
            if read.is_ready() {
                *timer = None;
            } else if timer.get_or_insert_with(|| Box::pin(sleep(*limit))).as_mut().poll(context).is_ready() {
                return Poll::Ready(Some(Err("the backend has paused for longer than the route allows".into())));
            }
        }
        if let (Poll::Ready(Some(Ok(frame))), Some(exchange)) = (&read, &mut self.exchange) {
            exchange.note(|line| line.sent += frame.data_ref().map_or(0, Bytes::len) as u64);
        }
        let detach = |data: Bytes| if data.len() < SMALL_FRAME { Bytes::copy_from_slice(&data) } else { data };
        self.stall.observe(read).map_ok(|frame| frame.map_data(detach))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
