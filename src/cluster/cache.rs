//! Watched objects, and a signal when they change.

use std::pin::pin;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use kube::core::error_boundary::InvalidObject;
use kube::core::{DeserializeGuard, NamespaceResourceScope};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Object;
use crate::runtime::{Backoff, Changes, Wake};

/// Short, so that a watch whose connection died silently is soon replaced.
const WATCH_SECONDS: u32 = 60;

/// The objects that one watch covers.
pub struct Scope<K: Object> {
    // Without the guard, one object that cannot be decoded would fail every list.
    api: Api<DeserializeGuard<K>>,
    config: Config,
}

impl<K: Object> Scope<K> {
    pub fn cluster(client: &Client) -> Self {
        Self { api: Api::all(client.clone()), config: Config::default().timeout(WATCH_SECONDS) }
    }

    pub fn namespace(client: &Client, namespace: &str) -> Self
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        Self { api: Api::namespaced(client.clone(), namespace), ..Self::cluster(client) }
    }

    /// One scope for each of `namespaces`, or one for the whole cluster if that is None.
    pub fn each(client: &Client, namespaces: Option<&[String]>) -> Vec<Self>
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        let each = |names: &[String]| names.iter().map(|name| Self::namespace(client, name)).collect();
        namespaces.map_or_else(|| vec![Self::cluster(client)], each)
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { config: self.config.labels(selector), ..self }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { config: self.config.fields(selector), ..self }
    }

    pub fn named(self, name: &str) -> Self {
        self.fields(&format!("metadata.name={name}"))
    }
}

/// A cache of any kind.
pub trait Watched: Changes + Sync {
    fn first_list(&self) -> BoxFuture<'_, ()>;
}

/// The objects of one or more watches. Dropping the cache and all its clones ends the watches.
#[derive(Clone)]
pub struct Cache<K: Object> {
    stores: Vec<Store<K>>,
    changed: watch::Sender<()>,
    _watches: Arc<JoinSet<()>>,
}

impl<K: Object> Cache<K> {
    pub fn of(scopes: impl IntoIterator<Item = Scope<K>>) -> Self {
        Self::filtered(scopes, |_| true)
    }

    /// `prepare` may drop fields that nobody reads. It returns whether a change to this object should wake a
    /// controller.
    pub fn filtered(
        scopes: impl IntoIterator<Item = Scope<K>>,
        prepare: impl Fn(&mut K) -> bool + Clone + Send + 'static,
    ) -> Self {
        Self::start(scopes, prepare, watch::Sender::new(()))
    }

    /// For caches that come and go while a controller runs. They all signal their changes on `changed`.
    pub fn signalling(scopes: impl IntoIterator<Item = Scope<K>>, changed: &watch::Sender<()>) -> Self {
        Self::start(scopes, |_| true, changed.clone())
    }

    fn start(
        scopes: impl IntoIterator<Item = Scope<K>>,
        prepare: impl Fn(&mut K) -> bool + Clone + Send + 'static,
        changed: watch::Sender<()>,
    ) -> Self {
        let mut watches = JoinSet::new();
        let start = |scope| {
            let writer = Writer::default();
            let store = writer.as_reader();
            watches.spawn(run_watch(scope, writer, prepare.clone(), changed.clone()));
            store
        };
        let stores = scopes.into_iter().map(start).collect();
        Self { stores, changed, _watches: Arc::new(watches) }
    }

    /// Waits for the first list. Until then, an object that is missing from the cache may still exist.
    pub async fn listed(&self) {
        for store in &self.stores {
            // The writer lives as long as the cache does.
            let _ = store.wait_until_ready().await;
        }
    }

    pub fn is_listed(&self) -> bool {
        tokio::task::unconstrained(self.listed()).now_or_never().is_some()
    }

    /// Makes `wake` fire on this cache's changes, and waits for the first list.
    pub async fn subscribed(self, wake: &mut Wake) -> Self {
        wake.add(&self);
        self.listed().await;
        self
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.stores.iter().flat_map(Store::state).collect()
    }

    pub fn get(&self, namespace: Option<&str>, name: &str) -> Option<Arc<K>> {
        let mut reference = ObjectRef::new(name);
        reference.namespace = namespace.map(str::to_owned);
        self.stores.iter().find_map(|store| store.get(&reference))
    }
}

impl<K: Object> Watched for Cache<K> {
    fn first_list(&self) -> BoxFuture<'_, ()> {
        self.listed().boxed()
    }
}

impl<K: Object> Changes for Cache<K> {
    fn changes(&self) -> BoxStream<'static, ()> {
        self.changed.changes()
    }
}

async fn run_watch<K: Object>(
    scope: Scope<K>,
    mut writer: Writer<K>,
    prepare: impl Fn(&mut K) -> bool,
    changed: watch::Sender<()>,
) {
    let kind = K::kind(&());
    let store = writer.as_reader();
    let mut backoff = Backoff::quick();
    let mut events = pin!(watcher(scope.api, scope.config));
    while let Some(event) = events.next().await {
        let mut should_signal = true;
        let mut decode = |DeserializeGuard::<K>(decoded)| {
            let log_invalid =
                |bad: InvalidObject| tracing::warn!(name = bad.metadata.name, "ignoring a {kind} that cannot be read");
            let mut object = decoded.map_err(log_invalid).ok()?;
            object.meta_mut().managed_fields = None;
            should_signal = prepare(&mut object);
            Some(object)
        };
        let event = match event {
            Ok(Event::Init) => Some(Event::Init),
            Ok(Event::InitDone) => Some(Event::InitDone),
            Ok(Event::InitApply(object)) => decode(object).map(Event::InitApply),
            Ok(Event::Apply(object)) => decode(object).map(Event::Apply),
            Ok(Event::Delete(object)) => decode(object).map(Event::Delete),
            Err(error) => {
                tracing::warn!(%error, "watching {kind} objects");
                backoff.wait().await;
                None
            }
        };
        let Some(event) = event else { continue };
        let signal = match &event {
            Event::Init | Event::InitApply(_) => None,
            Event::Apply(object) => Some(should_signal && differs(store.get(&ObjectRef::from_obj(object)), object)),
            Event::InitDone | Event::Delete(_) => Some(should_signal),
        };
        writer.apply_watcher_event(&event);
        if let Some(signal) = signal {
            backoff.reset();
            changed.send_if_modified(|()| signal);
        }
    }
}

fn differs<K: Object>(old: Option<Arc<K>>, new: &K) -> bool {
    old.map(Arc::unwrap_or_clone).is_none_or(|mut old| {
        old.meta_mut().resource_version = new.resource_version();
        old != *new
    })
}
