//! Responses: the backend's, and the proxy's own.

use http_body_util::{Either, Full};
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

use crate::proxy::forward::access::Denial;
use crate::proxy::forward::api_server::{self, grants};
use crate::proxy::forward::pool::BackendBody;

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
    NotRecorded,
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
            Self::NotRecorded => {
                (StatusCode::BAD_GATEWAY, "Your grant has enforceRecorder, and no recorder took the recording.")
            }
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
