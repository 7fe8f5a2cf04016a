//! Watches those of Gateway API's kinds that the cluster has. Their CRDs may come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::{Cache, Error, Object, Scope, Watched, WatchedNamespaces, call};
use crate::crd::Unread;
use crate::crd::gateway_api::{
    BackendTlsPolicy, GROUP, Gateway, GatewayClass, GatewayObjects, GrpcRoute, HttpRoute, ListenerSet, ReferenceGrant,
    TcpRoute, TlsRoute, UdpRoute,
};
use crate::model::is_object_name;
use crate::runtime::{Backoff, Changes};

const DISCOVERY_PERIOD: Duration = Duration::from_secs(10);

/// The versions and plurals of Gateway API that the API server has.
#[derive(Default)]
pub struct GatewayKinds(BTreeSet<(String, String)>);

impl GatewayKinds {
    pub async fn discover(client: &Client) -> Result<Self, Error> {
        let (groups, mut kinds) = (call(client.list_api_groups()).await?.groups, BTreeSet::new());
        for version in groups.into_iter().filter(|group| group.name == GROUP).flat_map(|group| group.versions) {
            let resources = call(client.list_api_group_resources(&version.group_version)).await?.resources;
            kinds.extend(resources.into_iter().map(|resource| (version.version.clone(), resource.name)));
        }
        Ok(Self(kinds))
    }

    pub fn has<K: Object>(&self) -> bool {
        self.0.contains(&(K::version(&()).into_owned(), K::plural(&()).into_owned()))
    }
}

type Latest = (Arc<GatewayObjects>, Unread);

/// Dropping it ends its watches.
pub struct GatewayApi {
    /// None until all the kinds that the cluster has are listed.
    latest: watch::Sender<Option<Latest>>,
    _task: JoinSet<()>,
}

impl GatewayApi {
    pub fn start(client: &Client, namespaces: &WatchedNamespaces, chart_class: Option<&str>) -> Self {
        let (latest, mut task) = (watch::Sender::new(None), JoinSet::new());
        let watcher = Watcher {
            client: client.clone(),
            namespaces: namespaces.clone(),
            changed: watch::Sender::new(()),
            kinds: GatewayKinds::default(),
        };
        task.spawn(watcher.run(chart_class.map(str::to_owned), latest.clone()));
        Self { latest, _task: task }
    }

    pub async fn listed(&self) {
        // This struct holds a sender, so the channel stays open.
        let _ = self.latest.subscribe().wait_for(Option::is_some).await;
    }

    pub fn objects(&self) -> Arc<GatewayObjects> {
        self.read(&mut Unread::default())
    }

    /// Like `objects`, and adds what is left out to `unread`.
    pub fn read(&self, unread: &mut Unread) -> Arc<GatewayObjects> {
        let (objects, own) = self.latest.borrow().clone().unwrap_or_default();
        unread.add(&own);
        objects
    }
}

impl Watched for GatewayApi {
    fn first_list(&self) -> BoxFuture<'_, ()> {
        self.listed().boxed()
    }
}

impl Changes for GatewayApi {
    fn changes(&self) -> BoxStream<'static, ()> {
        self.latest.changes()
    }
}

struct Watcher {
    client: Client,
    namespaces: WatchedNamespaces,
    changed: watch::Sender<()>,
    kinds: GatewayKinds,
}

#[derive(Default)]
struct GatewayCaches {
    classes: Option<Cache<GatewayClass>>,
    gateways: Option<Cache<Gateway>>,
    listener_sets: Option<Cache<ListenerSet>>,
    http_routes: Option<Cache<HttpRoute>>,
    grpc_routes: Option<Cache<GrpcRoute>>,
    tls_routes: Option<Cache<TlsRoute>>,
    tcp_routes: Option<Cache<TcpRoute>>,
    udp_routes: Option<Cache<UdpRoute>>,
    grants: Option<Cache<ReferenceGrant>>,
    policies: Option<Cache<BackendTlsPolicy>>,
    /// One watch for each, so that the cluster's other ConfigMaps are not cached.
    config_maps: BTreeMap<(String, String), Cache<ConfigMap>>,
}

impl Watcher {
    async fn run(mut self, chart_class: Option<String>, latest: watch::Sender<Option<Latest>>) {
        let (mut caches, mut changes, mut backoff) =
            (GatewayCaches::default(), self.changed.subscribe(), Backoff::quick());
        // To plan without knowing the kinds would remove every Gateway's routes.
        while let Err(error) = self.discover().await {
            tracing::warn!(%error, "asking which of Gateway API's kinds the cluster has");
            backoff.wait().await;
        }
        let mut next_discovery = Instant::now() + DISCOVERY_PERIOD;
        loop {
            let current = self.read(&mut caches, chart_class.as_deref()).await;
            latest.send_if_modified(|latest| latest.replace(current) != *latest);
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(next_discovery) => {
                    // After a failure, the kinds that were known stay.
                    let _ = self.discover().await;
                    next_discovery = Instant::now() + DISCOVERY_PERIOD;
                }
            }
        }
    }

    async fn discover(&mut self) -> Result<(), Error> {
        GatewayKinds::discover(&self.client).await.map(|kinds| self.kinds = kinds)
    }

    async fn read(&self, caches: &mut GatewayCaches, chart_class: Option<&str>) -> Latest {
        tokio::join!(
            self.follow(&mut caches.classes, || vec![Scope::cluster(&self.client)]),
            self.follow(&mut caches.gateways, || self.namespaces.scopes(&self.client)),
            self.follow(&mut caches.listener_sets, || self.namespaces.scopes(&self.client)),
            self.follow(&mut caches.http_routes, || self.namespaces.scopes(&self.client)),
            self.follow(&mut caches.grpc_routes, || self.namespaces.scopes(&self.client)),
            self.follow(&mut caches.tls_routes, || self.namespaces.scopes(&self.client)),
            self.follow(&mut caches.tcp_routes, || self.namespaces.scopes(&self.client)),
            self.follow(&mut caches.udp_routes, || self.namespaces.scopes(&self.client)),
            self.follow(&mut caches.grants, || self.namespaces.scopes(&self.client)),
            self.follow(&mut caches.policies, || self.namespaces.scopes(&self.client)),
        );
        let mut unread = Unread::default();
        let mut objects = GatewayObjects {
            classes: read(caches.classes.as_ref(), &mut unread),
            gateways: read(caches.gateways.as_ref(), &mut unread),
            listener_sets: read(caches.listener_sets.as_ref(), &mut unread),
            http_routes: read(caches.http_routes.as_ref(), &mut unread),
            grpc_routes: read(caches.grpc_routes.as_ref(), &mut unread),
            tls_routes: read(caches.tls_routes.as_ref(), &mut unread),
            tcp_routes: read(caches.tcp_routes.as_ref(), &mut unread),
            udp_routes: read(caches.udp_routes.as_ref(), &mut unread),
            grants: read(caches.grants.as_ref(), &mut unread),
            policies: read(caches.policies.as_ref(), &mut unread),
            config_maps: BTreeMap::new(),
        };
        let wanted = objects.ca_config_maps(chart_class);
        caches.config_maps.retain(|key, _| wanted.contains(key));
        for key in wanted {
            let (namespace, name) = &key;
            let start =
                || Cache::signalling([self.namespaces.scope(&self.client, namespace).named(name)], &self.changed);
            // The API server would refuse a watch with any other name for ever.
            if !is_object_name(name) {
                continue;
            }
            let cache = caches.config_maps.entry(key.clone()).or_insert_with(start);
            cache.listed().await;
            objects.config_maps.extend(cache.read(&mut unread).pop().map(|found| (key.clone(), found)));
        }
        (Arc::new(objects), unread)
    }

    /// Starts or ends a kind's watch if its CRD has come or gone.
    async fn follow<K: Object>(&self, cache: &mut Option<Cache<K>>, scopes: impl Fn() -> Vec<Scope<K>>) {
        if self.kinds.has::<K>() {
            cache.get_or_insert_with(|| Cache::signalling(scopes(), &self.changed)).listed().await;
        } else {
            // Deleting a CRD deletes its objects first. While objects are left, it is only discovery that lacks it.
            let mut unread = Unread::default();
            cache.take_if(|cache| cache.read(&mut unread).is_empty() && unread.objects.is_empty());
        }
    }
}

fn read<K: Object>(cache: Option<&Cache<K>>, unread: &mut Unread) -> Vec<Arc<K>> {
    cache.map(|cache| cache.read(unread)).unwrap_or_default()
}
