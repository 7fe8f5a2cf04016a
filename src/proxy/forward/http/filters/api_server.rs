//! Sends a request to the Kubernetes API.

use std::sync::Arc;

use http_body_util::Either;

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
    let groups = grants::authorize(mode, &head, &identity.caller).map_err(Refusal::ApiServer)?;
    if mode == ApiServerMode::Auth {
        server.impersonate(&mut head.headers, &identity.caller, &groups).await.map_err(refuse)?;
    }
    exchange.permit = Some(session.permit().await?);
    let response = server.send(head, std::mem::replace(&mut request.body, RequestBody::Empty)).await;
    Ok(response.map_err(|error| session.log(&error, Refusal::BackendFailed))?.map(Either::Left))
}
