//! API calls with a timeout, and writes that can only change the object that was read.

use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};

use super::Object;
use crate::crd::names;
use crate::runtime::metrics;

/// A tower layer on kube's client cannot replace this timeout. Such a layer stops counting when a reply's headers
/// arrive, so a stalled body would hang the caller. A timeout on bodies would also end idle watches.
const TIMEOUT: Duration = Duration::from_secs(15);
const CONCURRENCY: usize = 8;
const CONFLICT_RETRIES: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The object that was read is out of date or gone. The caller must read it again, and decide again.
    #[error("{0}")]
    Stale(String),
    /// The API server refused the request. A retry will not help until someone changes something.
    #[error("{0}")]
    Refused(String),
    #[error("the API server did not answer: {0}")]
    Unavailable(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => match status.code {
                404 | 409 => Self::Stale(status.message),
                429 | 500.. => Self::Unavailable(status.message),
                _ => Self::Refused(status.message),
            },
            // serde's message is left out, because it could quote a Secret.
            kube::Error::SerdeError(_) => Self::Unavailable("its reply could not be read".to_owned()),
            other => Self::Unavailable(other.to_string()),
        }
    }
}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    let reply = tokio::time::timeout(TIMEOUT, Box::pin(request)).await;
    let reply = reply.map_or_else(|_| Err(Error::Unavailable(format!("waited {TIMEOUT:?}"))), |reply| Ok(reply?));
    let outcome = match &reply {
        Ok(_) => "ok",
        Err(Error::Stale(_)) => "stale",
        Err(Error::Refused(_)) => "refused",
        Err(Error::Unavailable(_)) => "unavailable",
    };
    metrics::count_call("kubernetes", outcome);
    reply
}

fn post_params() -> PostParams {
    PostParams { field_manager: Some(names::OPERATOR.to_owned()), dry_run: false }
}

pub async fn create<K: Object>(api: &Api<K>, object: &K) -> Result<K, Error> {
    call(api.create(&post_params(), object)).await
}

/// A compare-and-swap on the object's `resourceVersion`.
pub async fn replace<K: Object>(api: &Api<K>, object: &K) -> Result<K, Error> {
    call(api.replace(&object.name_any(), &post_params(), object)).await
}

/// Replaces the object if it has a `resourceVersion`, and creates it otherwise.
pub async fn store<K: Object>(api: &Api<K>, object: &K) -> Result<K, Error> {
    if object.resource_version().is_some() { replace(api, object).await } else { create(api, object).await }
}

/// Deletes exactly this version of this object. Succeeds if the object is already gone.
pub async fn delete<K: Object>(api: &Api<K>, object: &K) -> Result<(), Error> {
    let preconditions = Preconditions { uid: object.uid(), resource_version: object.resource_version() };
    call(api.delete_opt(&object.name_any(), &DeleteParams::background().preconditions(preconditions))).await.map(drop)
}

/// Updates a status that has several writers, unless `change` changes nothing. After a conflict, `change` runs again on
/// the live object, so it must check its own preconditions.
pub async fn update_status<K: Object>(api: &Api<K>, object: &K, change: impl Fn(&mut K)) -> Result<K, Error> {
    let name = object.name_any();
    let mut current = object.clone();
    for _ in 0..CONFLICT_RETRIES {
        let mut next = current.clone();
        change(&mut next);
        if next == current {
            return Ok(current);
        }
        match call(api.replace_status(&name, &post_params(), &next)).await {
            Err(Error::Stale(_)) => current = call(api.get(&name)).await?,
            written => return written,
        }
        if current.uid() != object.uid() {
            break;
        }
    }
    Err(Error::Stale(format!("{name} was replaced, or keeps changing")))
}

/// Runs all the jobs, a few at a time, even if some fail. Returns the first error.
pub async fn each<F: Future<Output = Result<(), Error>>>(jobs: impl IntoIterator<Item = F>) -> Result<(), Error> {
    stream::iter(jobs).buffer_unordered(CONCURRENCY).fold(Ok(()), async |so_far, outcome| so_far.and(outcome)).await
}
