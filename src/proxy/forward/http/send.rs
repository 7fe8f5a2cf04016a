//! Sends a request to its rule's backend, with the rule's timeout, retries and session.

use std::time::Duration;

use http_body_util::Either;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::exchange::Exchange;
use super::filters::{Original, Outgoing};
use super::reply::{Refusal, Reply};
use crate::model::sending::BackendOptions;
use crate::proxy::forward::balancer::Asker;
use crate::proxy::forward::persistence;
use crate::proxy::forward::pool::{BackendRequest, Progress, SendError};
use crate::proxy::forward::port::ActiveBackend;
use crate::runtime::Backoff;

/// How many times its base the pause between two attempts can grow to.
const MAX_BACKOFF: u32 = 10;

pub async fn send(
    original: Original<'_>,
    backend: &ActiveBackend,
    request: Outgoing,
    exchange: &mut Exchange,
) -> Result<Reply, Refusal> {
    let (session, rule, dialer) = (original.session, original.matched.rule, &backend.dialer);
    let Outgoing { head, authority, body } = request;
    let request = BackendRequest::new(head, &authority, body, backend.settings.app_protocol, dialer.has_tls());
    let request = request.map_err(|error| session.log(&error, Refusal::BadTarget))?;
    let pinned = rule.session.as_ref().and_then(|settings| persistence::read(settings, &original.head.headers));
    let asker = Asker { address: Some(session.client.new.client.ip()), pinned };

    let end = after(rule.timeout_millis);
    exchange.permit = Some(until(end, session.permit()).await??);
    let (mut attempts, mut backoff) = (0, None);
    loop {
        let attempt_end =
            end.into_iter().chain(after(rule.retry.as_ref().and_then(|retry| retry.timeout_millis))).min();
        let outcome = tokio::select! {
            biased;
            outcome = until(attempt_end, dialer.send(&request, asker, &session.private_pools)) => outcome,
            () = has_paused(&request, &rule.options) => Err(Refusal::TimedOut),
        };
        let retry = rule.retry.as_ref().filter(|retry| {
            let is_wanted = match &outcome {
                Ok(Ok((response, _))) => retry.codes.contains(&response.status().as_u16()),
                Ok(Err(error)) => matches!(error, SendError::Unsent(_) | SendError::Unread(_) | SendError::NoEndpoints),
                Err(_) => attempt_end != end,
            };
            is_wanted && attempts < retry.attempts && request.rewind()
        });
        if let Some(base) = retry.map(|retry| Duration::from_millis(retry.backoff_millis)) {
            drop(outcome);
            attempts += 1;
            until(end, backoff.get_or_insert_with(|| Box::new(Backoff::new(base * 2, base * 2 * MAX_BACKOFF))).wait())
                .await?;
            continue;
        }
        let (mut response, id) = outcome?.map_err(|error| match error {
            SendError::NoEndpoints => Refusal::NoEndpoints,
            _ if request.is_too_large() => Refusal::BodyTooLarge,
            error => session.log(&error.into(), Refusal::BackendFailed),
        })?;
        if let Some((settings, id)) = rule.session.as_ref().zip(id).filter(|_| id != pinned) {
            persistence::start(settings, id, session.tls.is_some(), response.headers_mut());
        }
        exchange.deadline = attempt_end.map(|end| Box::pin(sleep_until(end)));
        exchange.pause = rule.options.read_seconds.map(|seconds| (Duration::from_secs(seconds.into()), None));
        return Ok(response.map(Either::Left));
    }
}

/// Resolves when the backend has taken no more of the request, or has not answered it, for too long. The time that a
/// client needs for its upload does not count.
async fn has_paused(request: &BackendRequest, options: &BackendOptions) {
    let Some(shortest) = options.send_seconds.into_iter().chain(options.read_seconds).min() else {
        return std::future::pending().await;
    };
    Box::pin(watch_progress(request, options, shortest)).await;
}

async fn watch_progress(request: &BackendRequest, options: &BackendOptions, shortest: u32) {
    loop {
        let end = match request.progress() {
            Progress::AwaitsClient => None,
            Progress::Sending(since) => options.send_seconds.map(|seconds| (since, seconds)),
            Progress::Sent(since) => options.read_seconds.map(|seconds| (since, seconds)),
        };
        let [end, next_look] = [end, Some((Instant::now(), shortest))]
            .map(|limit| limit.map(|(since, seconds)| since + Duration::from_secs(seconds.into())));
        match end.into_iter().chain(next_look).min().filter(|time| *time > Instant::now()) {
            Some(time) => sleep_until(time).await,
            None => return,
        }
    }
}

fn after(millis: Option<u64>) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(millis?))
}

async fn until<T>(end: Option<Instant>, work: impl Future<Output = T>) -> Result<T, Refusal> {
    match end {
        Some(end) => Box::pin(timeout_at(end, work)).await.map_err(|_| Refusal::TimedOut),
        None => Ok(work.await),
    }
}
