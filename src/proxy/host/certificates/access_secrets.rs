//! Loads the operator's copies of password files and CAs.

use std::convert::Infallible;
use std::sync::Arc;

use super::Loader;
use crate::cluster;
use crate::crd::access_secret::{Contents, HostSecret, copy_name};
use crate::proxy::forward::access_secrets::{AccessSecrets, LoadedSecret};
use crate::runtime::Backoff;

impl Loader<'_> {
    /// A version that has been replaced is dropped even if its successor cannot be read, since it may admit more.
    pub(super) async fn load_access_secrets(&self) -> Infallible {
        let (mut object, mut backoff) = (self.object.clone(), Backoff::quick());
        loop {
            let host = Arc::clone(&object.borrow_and_update());
            let (mut all, mut is_current) = (AccessSecrets::new(), true);
            for entry in host.spec.secrets.iter().filter(|entry| entry.version.is_some()) {
                let loaded = self.load_access_secret(entry).await;
                is_current &= loaded.as_ref().map(|loaded| &loaded.version) == entry.version.as_ref();
                all.extend(loaded.map(|loaded| (entry.reference(), loaded)));
            }
            self.traffic.secrets.send_replace(all);
            if !is_current {
                // The permission to read a new copy arrives a moment after the spec that names it.
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            if object.wait_for(|now| now.spec.secrets != host.spec.secrets).await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn load_access_secret(&self, entry: &HostSecret) -> Option<Arc<LoadedSecret>> {
        let current = self.traffic.secrets.borrow().get(&entry.reference()).cloned();
        if current.as_ref().map(|loaded| &loaded.version) == entry.version.as_ref() {
            return current;
        }
        let copy = cluster::call(self.replica.secrets.get(&copy_name(&entry.reference()))).await;
        let copy = copy.inspect_err(|error| tracing::debug!(%error, "reading the Secret of a check")).ok()?;
        Some(Arc::new(LoadedSecret::new(entry.kind, Contents::from_copy(&copy)?)))
    }
}
