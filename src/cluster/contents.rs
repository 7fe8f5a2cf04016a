//! What one watch has seen.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::api::ObjectMeta;
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};

use super::Object;
use super::decode::Decoded;
use crate::crd::Undecodable;

/// A namespace and a name.
type Key = (Option<String>, String);
type Entries<K> = BTreeMap<Key, Result<Arc<K>, Arc<Undecodable>>>;

#[derive(Clone, Debug, PartialEq)]
pub enum ListState {
    /// The first list has not come yet.
    Pending,
    Done,
    /// The namespace does not exist, or has just appeared.
    NoNamespace,
    /// Holds the API server's message.
    Refused(String),
}

pub struct Contents<K> {
    pub listing: ListState,
    pub entries: Entries<K>,
    /// The list that is coming in. It replaces `entries` when it is complete.
    next: Entries<K>,
}

fn key_of(metadata: &ObjectMeta) -> Key {
    (metadata.namespace.clone(), metadata.name.clone().unwrap_or_default())
}

impl<K: Object> Contents<K> {
    pub fn empty(listing: ListState) -> Self {
        Self { listing, entries: Entries::new(), next: Entries::new() }
    }

    /// Returns whether the entries differ in more than a resource version.
    pub fn apply(&mut self, event: Event<Decoded<K>>) -> bool {
        let entry = |decoded: Decoded<K>| (key_of(decoded.meta()), decoded.0.map(Arc::new).map_err(Arc::from));
        match event {
            Event::Init => self.next.clear(),
            Event::InitApply(decoded) => self.next.extend([entry(decoded)]),
            Event::InitDone => {
                (self.entries, self.listing) = (std::mem::take(&mut self.next), ListState::Done);
                return true;
            }
            Event::Apply(decoded) => {
                let (key, new) = entry(decoded);
                return match (self.entries.insert(key, new.clone()), new) {
                    (Some(Ok(old)), Ok(new)) => {
                        let mut old = Arc::unwrap_or_clone(old);
                        old.meta_mut().resource_version = new.resource_version();
                        old != *new
                    }
                    _ => true,
                };
            }
            Event::Delete(decoded) => return self.entries.remove(&key_of(decoded.meta())).is_some(),
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Service;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_object_that_stops_decoding_is_set_aside_until_it_is_fixed_or_deleted() {
        let with_port = |port: Value| -> Decoded<Service> {
            serde_json::from_value(json!({"metadata": {"name": "db"}, "spec": {"ports": [{"port": port}]}})).unwrap()
        };
        let (good, bad) = (|| with_port(json!(80)), || with_port(json!("http")));
        let mut contents = Contents::empty(ListState::Pending);
        for (event, has_changed, decodes) in [
            (Event::Init, false, None),
            (Event::InitApply(good()), false, None),
            (Event::InitDone, true, Some(true)),
            (Event::Apply(good()), false, Some(true)),
            (Event::Apply(bad()), true, Some(false)),
            (Event::Init, false, Some(false)),
            (Event::InitApply(bad()), false, Some(false)),
            (Event::InitDone, true, Some(false)),
            (Event::Apply(good()), true, Some(true)),
            (Event::Delete(bad()), true, None),
        ] {
            let step = format!("{event:?}");
            assert_eq!(contents.apply(event), has_changed, "{step}");
            assert_eq!(contents.entries.values().next().map(Result::is_ok), decodes, "{step}");
        }
    }
}
