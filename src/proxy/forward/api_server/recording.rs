//! Sends sessions and requests to the recorders of a caller's grant.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::USER_AGENT;
use hyper::http::request::Parts;
use hyper::http::uri::PathAndQuery;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::grants::Policy;
use super::session;
use crate::proxy::engine::{ApiEvent, NewConnection, Requests, Upload, Verdict};
use crate::proxy::forward::metrics::Metrics;

/// The API server's own limit for a body.
pub const MAX_EVENT_BODY: u64 = 3 << 20;
/// How long a session waits for a recorder that takes nothing, with `enforceRecorder` and without.
const ENFORCED_PATIENCE: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(2);
const PIECE_BYTES: usize = 32 << 10;

/// For one request.
pub struct Recorder {
    pub requests: Requests,
    pub metrics: Arc<Metrics>,
    pub client: NewConnection,
    pub policy: Policy,
}

impl Recorder {
    /// Counts and logs an outcome. A failure remains only if recording is enforced.
    fn judge(&self, kind: &'static str, outcome: io::Result<()>) -> io::Result<()> {
        self.metrics.count_recording(kind, outcome.is_ok());
        let Err(error) = outcome else { return Ok(()) };
        tracing::warn!(%error, kind, client = %self.client.client, enforced = self.policy.is_enforced, "a recording has failed");
        if self.policy.is_enforced { Err(error) } else { Ok(()) }
    }

    pub async fn send_event(&self, head: &Parts, body: &[u8]) -> io::Result<()> {
        let event = ApiEvent {
            method: head.method.as_str(),
            url: head.uri.path_and_query().map_or("/", PathAndQuery::as_str),
            user_agent: head.headers.get(USER_AGENT).and_then(|value| value.to_str().ok()).unwrap_or_default(),
            body: BASE64_STANDARD.encode(body),
        };
        self.judge("event", self.requests.record_event(&self.client, &self.policy.recorders, &event).await)
    }

    /// Call it before the request is sent, so that no command starts without its recorder.
    pub async fn start(self, head: &Parts) -> io::Result<Option<Box<Recording>>> {
        let started = match session::of(head) {
            Some(session) => self.requests.record_session(&self.client, &self.policy.recorders, &session).await,
            None if session::may_be(head) => {
                Err(io::Error::other("it is no binary WebSocket or SPDY session at a plain path"))
            }
            None => return Ok(None),
        };
        match started {
            Ok((upload, verdict)) => Ok(Some(Box::new(Recording { recorder: self, upload, verdict }))),
            Err(error) => self.judge("session", Err(error)).map(|()| None),
        }
    }
}

pub struct Recording {
    recorder: Recorder,
    upload: Upload,
    verdict: Verdict,
}

struct Tap {
    /// None once the recording has failed.
    upload: Mutex<Option<Upload>>,
    patience: Duration,
    is_enforced: bool,
    stalled: CancellationToken,
}

impl Tap {
    async fn send(&self, is_output: bool, piece: &[u8]) -> io::Result<()> {
        let mut upload = self.upload.lock().await;
        if let Some(open) = upload.as_mut() {
            match timeout(self.patience, open.send(is_output, piece)).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(_)) => {} // the verdict has the cause
                Err(_) => self.stalled.cancel(),
            }
            *upload = None;
        }
        if self.is_enforced { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }

    /// Each piece goes to the recording before it goes on.
    async fn copy(
        &self,
        is_output: bool,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<u64> {
        let (mut buffer, mut total) = (vec![0; PIECE_BYTES], 0);
        self.send(is_output, &[]).await?;
        loop {
            let length = from.read(&mut buffer).await?;
            if length == 0 {
                return to.shutdown().await.map(|()| total);
            }
            self.send(is_output, &buffer[..length]).await?;
            to.write_all(&buffer[..length]).await?;
            to.flush().await?;
            total += length as u64;
        }
    }
}

impl Recording {
    /// Returns how many bytes came from the client, and how many went to it.
    pub async fn carry(
        self,
        client: impl AsyncRead + AsyncWrite,
        server: impl AsyncRead + AsyncWrite,
    ) -> io::Result<(u64, u64)> {
        let Self { recorder, upload, mut verdict } = self;
        let is_enforced = recorder.policy.is_enforced;
        let patience = if is_enforced { ENFORCED_PATIENCE } else { PATIENCE };
        let stalled = CancellationToken::new();
        let tap = Tap { upload: Mutex::new(Some(upload)), patience, is_enforced, stalled: stalled.clone() };
        // A task of its own, so that it also counts a session whose connection is cut.
        let judged = tokio::spawn(async move {
            let outcome = stalled.run_until_cancelled(verdict.wait()).await;
            recorder.judge("session", outcome.unwrap_or_else(|| Err(io::Error::other("the recorder is too slow"))))
        });
        let ((from_client, to_client), (from_server, to_server)) = (split(client), split(server));
        let copying = pin!(async {
            tokio::try_join!(tap.copy(false, from_client, to_server), tap.copy(true, from_server, to_client))
        });
        tokio::select! {
            copied = copying => copied,
            Ok(Err(error)) = judged => Err(error),
        }
    }
}
