//! What a cluster has, or may have, that a cache cannot show. Its absence from the cache proves nothing.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use kube::api::ObjectMeta;
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unread {
    pub objects: Vec<Arc<Undecodable>>,
    /// The namespaces in which some kind is not listed. Each has the API server's refusal, if that is the cause.
    pub namespaces: BTreeMap<String, Option<String>>,
}

/// An object that does not fit its Rust type, for example because a later release wrote it.
#[derive(Clone, Debug, PartialEq)]
pub struct Undecodable {
    pub api_version: String,
    pub kind: String,
    pub metadata: ObjectMeta,
    pub spec: Value,
    pub status: Value,
    /// It never quotes a Secret's data.
    pub cause: String,
}

impl Unread {
    pub fn add_namespace(&mut self, namespace: &str, refusal: Option<&String>) {
        let first = self.namespaces.entry(namespace.to_owned()).or_default();
        *first = first.take().or_else(|| refusal.cloned());
    }

    pub fn add(&mut self, other: &Self) {
        self.objects.extend_from_slice(&other.objects);
        other.namespaces.iter().for_each(|(namespace, refusal)| self.add_namespace(namespace, refusal.as_ref()));
    }
}

/// As in `HTTPRoute shop/admin`.
impl fmt::Display for Undecodable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.metadata.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        write!(f, "{} {namespace}{}", self.kind, self.metadata.name.as_deref().unwrap_or_default())
    }
}
