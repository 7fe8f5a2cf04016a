//! Watches the EndpointSlices of the backends' namespaces. The replica does that itself, so that a backend's rollout
//! needs no write, and no operator.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::view::{self, Summary, View};
use crate::cluster;
use crate::plan::balancing::{NamespaceSlices, Topology};
use crate::runtime::Backoff;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

pub struct SliceWatches {
    client: Client,
    is_in_contact: Arc<dyn Fn() -> bool + Send + Sync>,
    topology: watch::Sender<Arc<Topology>>,
    by_namespace: Mutex<HashMap<String, Weak<SliceWatch>>>,
}

/// One namespace's watch, which ends with the last backend that uses it.
pub struct SliceWatch {
    pub view: watch::Receiver<View<NamespaceSlices>>,
    pub topology: watch::Receiver<Arc<Topology>>,
    /// By Service.
    affinities: Mutex<HashMap<String, Weak<Affinities>>>,
    _task: AbortOnDropHandle<()>,
}

/// Each client's pod, and when it last used it. All ports of a Service share them.
pub type Affinities = Mutex<HashMap<IpAddr, (Option<IpAddr>, Instant)>>;

impl SliceWatch {
    pub fn affinities_of(&self, service: &str) -> Arc<Affinities> {
        let mut all = self.affinities.lock();
        let shared = all.get(service).and_then(Weak::upgrade).unwrap_or_default();
        all.retain(|_, affinities| affinities.strong_count() > 0);
        all.insert(service.to_owned(), Arc::downgrade(&shared));
        shared
    }
}

impl SliceWatches {
    pub fn new(client: Client, node: &str, is_in_contact: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let topology = watch::Sender::new(Arc::new(Topology { node: node.to_owned(), zone: None }));
        Self { client, is_in_contact: Arc::new(is_in_contact), topology, by_namespace: Mutex::default() }
    }

    pub async fn find_zone(&self) {
        let (nodes, node) = (Api::<Node>::all(self.client.clone()), self.topology.borrow().node.clone());
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(5));
        while !node.is_empty() {
            match cluster::call(nodes.get_metadata(&node)).await {
                Ok(found) => {
                    let zone = found.labels().get(ZONE_LABEL).cloned();
                    return drop(self.topology.send_replace(Arc::new(Topology { node, zone })));
                }
                // A new group's permissions arrive a moment after its pods.
                Err(error) => tracing::info!(%error, "reading the node's zone"),
            }
            backoff.wait().await;
        }
    }

    pub fn of(&self, namespace: &str) -> Arc<SliceWatch> {
        let mut all = self.by_namespace.lock();
        if let Some(running) = all.get(namespace).and_then(Weak::upgrade) {
            return running;
        }
        let (shared, view) = watch::channel(View::default());
        let (api, is_in_contact) = (Api::namespaced(self.client.clone(), namespace), Arc::clone(&self.is_in_contact));
        let task = tokio::spawn(async move { view::keep(&api, &shared, |view| Some(view), &*is_in_contact).await });
        let started = Arc::new(SliceWatch {
            view,
            topology: self.topology.subscribe(),
            affinities: Mutex::default(),
            _task: AbortOnDropHandle::new(task),
        });
        all.retain(|_, watch| watch.strong_count() > 0);
        all.insert(namespace.to_owned(), Arc::downgrade(&started));
        started
    }
}

impl Summary for NamespaceSlices {
    type Kind = EndpointSlice;

    fn selection() -> watcher::Config {
        watcher::Config::default().labels("!service.kubernetes.io/headless")
    }

    fn on_update(&mut self, slice: &EndpointSlice) -> bool {
        self.update(slice);
        true
    }

    fn on_delete(&mut self, slice: &EndpointSlice) -> bool {
        self.remove(slice);
        true
    }
}

#[cfg(test)]
impl SliceWatch {
    pub fn showing(view: watch::Receiver<View<NamespaceSlices>>) -> Arc<Self> {
        let topology = watch::Sender::default().subscribe();
        Arc::new(Self {
            view,
            topology,
            affinities: Mutex::default(),
            _task: AbortOnDropHandle::new(tokio::spawn(async {})),
        })
    }
}
