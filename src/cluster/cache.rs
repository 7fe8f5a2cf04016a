//! Watched objects, and a signal when they change.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Namespace;
use kube::core::NamespaceResourceScope;
use kube::runtime::watcher::{self, Config, Event, watcher};
use kube::{Api, Client, Resource};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Object;
use super::contents::{Contents, ListState};
use super::decode::Decoded;
use crate::crd::Unread;
use crate::runtime::{Backoff, Changes, Wake};

/// Short, so that a watch whose connection died silently is soon replaced.
const WATCH_SECONDS: u32 = 60;
/// How long a refusal must last to count. An API server that is starting may refuse requests for a moment.
const REFUSAL_TIME: Duration = Duration::from_secs(10);

/// The objects that one watch covers.
pub struct Scope<K: Object> {
    api: Api<Decoded<K>>,
    config: Config,
    /// The namespace, if the cache does without it while it is missing or refused, and all that exist.
    optional: Option<(String, Cache<Namespace>)>,
    has_managed_fields: bool,
    may_be_unserved: bool,
}

impl<K: Object> Scope<K> {
    pub fn cluster(client: &Client) -> Self {
        let config = Config::default().timeout(WATCH_SECONDS);
        Self {
            api: Api::all(client.clone()),
            config,
            optional: None,
            has_managed_fields: false,
            may_be_unserved: false,
        }
    }

    pub fn namespace(client: &Client, namespace: &str) -> Self
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        Self { api: Api::namespaced(client.clone(), namespace), ..Self::cluster(client) }
    }

    pub(super) fn optional(self, namespace: &str, existing: &Cache<Namespace>) -> Self {
        Self { optional: Some((namespace.to_owned(), existing.clone())), ..self }
    }

    /// For a kind that an installation of an earlier release lacks. It then has no objects.
    pub fn if_served(self) -> Self {
        Self { may_be_unserved: true, ..self }
    }

    /// They are large, so they are otherwise dropped.
    pub fn with_managed_fields(self) -> Self {
        Self { has_managed_fields: true, ..self }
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
    /// One for each watch, with its namespace if that is optional.
    stores: Vec<(Option<String>, watch::Sender<Contents<K>>)>,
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
        prepare: impl Fn(&mut K) -> bool + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::start(scopes, prepare, watch::Sender::new(()))
    }

    /// For caches that come and go while a controller runs. They all signal their changes on `changed`.
    pub fn signalling(scopes: impl IntoIterator<Item = Scope<K>>, changed: &watch::Sender<()>) -> Self {
        Self::start(scopes, |_| true, changed.clone())
    }

    fn start(
        scopes: impl IntoIterator<Item = Scope<K>>,
        prepare: impl Fn(&mut K) -> bool + Clone + Send + Sync + 'static,
        changed: watch::Sender<()>,
    ) -> Self {
        let mut watches = JoinSet::new();
        let start = |scope: Scope<K>| {
            let namespace = scope.optional.as_ref().map(|(namespace, _)| namespace.clone());
            let contents = watch::Sender::new(Contents::empty(ListState::Pending));
            let watch = Watch { scope, contents: contents.clone(), prepare: prepare.clone(), changed: changed.clone() };
            watches.spawn(watch.run());
            (namespace, contents)
        };
        let stores = scopes.into_iter().map(start).collect();
        Self { stores, changed, _watches: Arc::new(watches) }
    }

    /// Waits for the first list. Until then, an object that is missing from the cache may still exist. That also goes
    /// for what `read` finds unread.
    pub async fn listed(&self) {
        for (_, store) in &self.stores {
            // The cache holds a sender, so the channel stays open.
            let _ = store.subscribe().wait_for(|contents| contents.listing != ListState::Pending).await;
        }
    }

    pub fn is_listed(&self) -> bool {
        self.stores.iter().all(|(_, store)| store.borrow().listing != ListState::Pending)
    }

    /// Makes `wake` fire on this cache's changes, and waits for the first list.
    pub async fn subscribed(self, wake: &mut Wake) -> Self {
        wake.add(&self);
        self.listed().await;
        self
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.read(&mut Unread::default())
    }

    /// Like `all`, and adds what is left out to `unread`.
    pub fn read(&self, unread: &mut Unread) -> Vec<Arc<K>> {
        let mut objects = Vec::new();
        for (namespace, store) in &self.stores {
            let contents = store.borrow();
            match (namespace, &contents.listing) {
                (None, _) | (_, ListState::Done) => {}
                (Some(namespace), ListState::Refused(refusal)) => unread.add_namespace(namespace, Some(refusal)),
                (Some(namespace), ListState::Pending | ListState::NoNamespace) => unread.add_namespace(namespace, None),
            }
            for entry in contents.entries.values() {
                match entry {
                    Ok(object) => objects.push(Arc::clone(object)),
                    Err(undecodable) => unread.objects.push(Arc::clone(undecodable)),
                }
            }
        }
        objects
    }

    pub fn get(&self, namespace: Option<&str>, name: &str) -> Option<Arc<K>> {
        let key = (namespace.map(str::to_owned), name.to_owned());
        self.stores.iter().find_map(|(_, store)| store.borrow().entries.get(&key)?.clone().ok())
    }

    /// For a kind without namespaces.
    async fn wait_until_exists(&self, name: &str, wanted: bool) {
        let mut changes = self.changed.subscribe();
        self.listed().await;
        while self.get(None, name).is_some() != wanted {
            let _ = changes.changed().await;
        }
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

struct Watch<K: Object, P> {
    scope: Scope<K>,
    contents: watch::Sender<Contents<K>>,
    prepare: P,
    changed: watch::Sender<()>,
}

impl<K: Object, P: Fn(&mut K) -> bool> Watch<K, P> {
    async fn run(self) {
        let Some((namespace, existing)) = &self.scope.optional else { return self.follow().await };
        loop {
            tokio::select! {
                biased;
                () = existing.wait_until_exists(namespace, false) => self.forget(ListState::NoNamespace),
                () = self.follow() => tokio::time::sleep(REFUSAL_TIME / 2).await,
            }
            existing.wait_until_exists(namespace, true).await;
        }
    }

    /// Returns if an optional namespace's watch is refused after its list. It then has to be listed again.
    async fn follow(&self) {
        let (kind, namespace) = (K::kind(&()), self.scope.optional.as_ref().map(|(namespace, _)| namespace));
        let (mut backoff, mut refused_since, mut logged) = (Backoff::quick(), None, None);
        let mut events = pin!(watcher(self.scope.api.clone(), self.scope.config.clone()));
        while let Some(event) = events.next().await {
            let error = match event {
                Ok(event) => {
                    if !matches!(event, Event::Init | Event::InitApply(_)) {
                        backoff.reset();
                        (refused_since, logged) = (None, None);
                    }
                    self.apply(event);
                    continue;
                }
                Err(error) => error,
            };
            let is_unserved =
                matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404);
            if is_unserved && self.scope.may_be_unserved {
                self.forget(ListState::Done);
                backoff.wait().await;
                continue;
            }
            // An expired watch is routine, and only needs a new list.
            let is_expired = matches!(&error, watcher::Error::WatchError(status) if status.code == 410);
            let is_news = logged.replace(error.to_string()) != logged;
            if is_news && !is_expired && !matches!(self.contents.borrow().listing, ListState::Refused(_)) {
                tracing::warn!(%error, namespace, "watching {kind} objects");
            }
            if let Some(refusal) = refusal_in(&error).filter(|_| namespace.is_some()) {
                if !matches!(error, watcher::Error::InitialListFailed(_)) {
                    return;
                }
                if refused_since.get_or_insert_with(Instant::now).elapsed() >= REFUSAL_TIME {
                    self.forget(ListState::Refused(refusal.to_owned()));
                }
            }
            backoff.wait().await;
        }
    }

    fn apply(&self, mut event: Event<Decoded<K>>) {
        let (mut is_wanted, is_deletion) = (true, matches!(event, Event::Delete(_)));
        if let Event::InitApply(decoded) | Event::Apply(decoded) | Event::Delete(decoded) = &mut event {
            match &mut decoded.0 {
                Ok(object) => {
                    object.meta_mut().managed_fields.take_if(|_| !self.scope.has_managed_fields);
                    is_wanted = (self.prepare)(object);
                }
                Err(_) if is_deletion => {}
                Err(bad) => {
                    let (namespace, name) = (&bad.metadata.namespace, &bad.metadata.name);
                    tracing::warn!(kind = bad.kind, namespace, name, cause = bad.cause, "an object cannot be decoded");
                }
            }
        }
        if self.contents.send_if_modified(|contents| contents.apply(event)) && is_wanted {
            self.changed.send_replace(());
        }
    }

    fn forget(&self, listing: ListState) {
        if self.contents.borrow().listing != listing {
            self.contents.send_replace(Contents::empty(listing));
            self.changed.send_replace(());
        }
    }
}

fn refusal_in(error: &watcher::Error) -> Option<&str> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => (status.code == 403).then_some(&*status.message),
        _ => None,
    }
}
