//! Server-side apply that skips unchanged objects.

use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::{Cache, Error, Object, call};
use crate::crd::names;
use crate::model::digest;

/// Applies `wanted`, unless the cached object already contains all of it. This also reverts changes by others.
/// Returns whether it wrote, in which case the cache is out of date.
pub async fn apply<K: Object>(api: &Api<K>, cache: &Cache<K>, wanted: K) -> Result<bool, Error> {
    let live = cache.get(wanted.meta().namespace.as_deref(), &wanted.name_any());
    apply_over(api, live.as_deref(), wanted).await
}

/// The same for an object that is not cached.
pub async fn apply_over<K: Object>(api: &Api<K>, live: Option<&K>, mut wanted: K) -> Result<bool, Error> {
    let fingerprint = format!("{:016x}", digest(&[&json!(wanted).to_string()]));
    wanted.annotations_mut().insert(names::APPLIED.to_owned(), fingerprint);
    let name = wanted.name_any();
    if live.is_some_and(|live| contains(&json!(live), &json!(wanted))) {
        return Ok(false);
    }
    call(api.patch(&name, &PatchParams::apply(names::OPERATOR).force(), &Patch::Apply(&wanted))).await.map(|_| true)
}

/// Whether `live` has every field of `wanted`. It may have more fields.
fn contains(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (Value::Object(live), Value::Object(wanted)) => {
            wanted.iter().all(|(key, wanted)| live.get(key).is_some_and(|live| contains(live, wanted)))
        }
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len() && live.iter().zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        _ => live == wanted,
    }
}
