//! Sends a request to the Kubernetes API.

use crate::proxy::forward::api_server::recording::{MAX_EVENT_BODY, Recorder};
use std::sync::Arc;

use http_body_util::{BodyExt, Either};
use hyper::body::Bytes;

use super::Outgoing;
use crate::model::ApiServerMode;
use crate::proxy::forward::api_server::grants;
use crate::proxy::forward::headers::CallerHeaders;
use crate::proxy::forward::http::Session;
use crate::proxy::forward::http::exchange::Exchange;
use crate::proxy::forward::http::reply::{Refusal, Reply};
use crate::proxy::forward::pool::{Failure, RequestBody};

/// The caller is looked up for each request, so that removing a grant takes effect at once.
pub async fn send(
    mode: ApiServerMode,
    session: &Session,
    request: &mut Outgoing,
    exchange: &mut Exchange,
) -> Result<Reply, Refusal> {
    let (server, mut head) = (session.api_server.as_ref().ok_or(Refusal::NoRoute)?, request.head.clone());
    let refuse = |error: Failure| session.log(&error, Refusal::NotIdentified);
    let caller = session.client.who_is.who_is(&session.client.new).await.map_err(|error| refuse(error.into()))?;
    let identity = exchange.identity.insert(Arc::new(CallerHeaders::new(caller)));
    let (groups, policy) = grants::authorize(mode, &head, &identity.caller).map_err(Refusal::ApiServer)?;
    if mode == ApiServerMode::Auth {
        server.impersonate(&mut head.headers, &identity.caller, &groups).await.map_err(refuse)?;
    }
    exchange.permit = Some(session.permit().await?);
    if !policy.recorders.is_empty() {
        let (requests, metrics) = (server.requests.clone(), Arc::clone(&exchange.metrics.all));
        let recorder = Recorder { requests, metrics, client: session.client.new, policy };
        if recorder.policy.has_events {
            let body = read_whole(&mut request.body).await?;
            recorder.send_event(&head, &body).await.map_err(|_| Refusal::NotRecorded)?;
        }
        exchange.recording = recorder.start(&head).await.map_err(|_| Refusal::NotRecorded)?;
    }
    let response = server.send(head, std::mem::replace(&mut request.body, RequestBody::Empty)).await;
    Ok(response.map_err(|error| session.log(&error, Refusal::BackendFailed))?.map(Either::Left))
}

async fn read_whole(body: &mut RequestBody) -> Result<Bytes, Refusal> {
    body.limit(MAX_EVENT_BODY);
    let bytes = body.collect().await.map_err(|_| Refusal::BodyTooLarge)?.to_bytes();
    if !bytes.is_empty() {
        *body = RequestBody::Whole(bytes.clone());
    }
    Ok(bytes)
}
