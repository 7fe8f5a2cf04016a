//! Sends a copy of a request to another backend, and drops the response. Nothing that a mirror does affects the client.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::header::UPGRADE;
use tokio::time::timeout;

use super::{Original, Outgoing};
use crate::model::BackendRef;
use crate::proxy::forward::balancer::Asker;
use crate::proxy::forward::pool::{BackendRequest, PrivatePools};

const TIMEOUT: Duration = Duration::from_mins(1);

pub fn send(backend: &BackendRef, [numerator, denominator]: [u32; 2], original: Original, request: &mut Outgoing) {
    let is_chosen = fastrand::u32(..denominator.max(1)) < numerator && !request.head.headers.contains_key(UPGRADE);
    let Some(backend) = original.matched.active.backends.get(backend).filter(|_| is_chosen) else { return };
    let of_pod = original.session.budget.try_take(original.session.budget_key());
    let Some(permits) = Arc::clone(&backend.copies).try_acquire_owned().ok().zip(of_pod) else { return };
    let (backend, head, authority) = (Arc::clone(backend), request.head.clone(), request.authority.clone());
    let body = request.body.copy();
    tokio::spawn(timeout(TIMEOUT, async move {
        let (_permits, dialer) = (permits, &backend.dialer);
        let copy = BackendRequest::new(head, &authority, body, backend.settings.app_protocol, dialer.has_tls()).ok()?;
        let mut response = dialer.send(&copy, Asker::default(), &PrivatePools::default()).await.ok()?.0.into_body();
        // Only a connection whose response was read can be used again.
        while response.frame().await?.is_ok() {}
        Some(())
    }));
}
