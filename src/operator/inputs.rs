//! The caches that fill the planner's input. The operator and the commands for people share them.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{BoxStream, select_all};
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use kube::api::ObjectMeta;
use kube::{Client, ResourceExt};
use parking_lot::RwLock;

use crate::cluster::{Cache, GatewayApi, Scope, Watched, WatchedNamespaces};
use crate::crd::{Connector, PeerRelay, ProxyGroup, TailnetHost, Unread, names};
use crate::plan::inputs::{Inputs, RouteSettings};
use crate::plan::routes::backend::{ServiceKey, service_of};
use crate::runtime::Changes;
use crate::source::suspended::OFFICIAL_EXPOSE;
use crate::source::{self, near_miss};

pub struct InputCaches {
    pub(super) services: Cache<Service>,
    pub(super) ingresses: Cache<Ingress>,
    pub(super) ingress_classes: Cache<IngressClass>,
    pub(super) gateway_api: GatewayApi,
    pub(super) connectors: Cache<Connector>,
    pub(super) peer_relays: Cache<PeerRelay>,
    pub(super) watched: WatchedNamespaces,
    pub(super) groups: Cache<ProxyGroup>,
    pub(super) main: Cache<ConfigMap>,
    pub hosts: Cache<TailnetHost>,
    teams: Cache<ConfigMap>,
    stateful_sets: Cache<StatefulSet>,
    slices: Cache<EndpointSlice>,
    /// Endpoints change often, so only these Services' EndpointSlices count as a change.
    backends: Arc<RwLock<BTreeSet<ServiceKey>>>,
}

impl InputCaches {
    pub fn start(client: &Client, settings: &RouteSettings) -> Self {
        let watched = WatchedNamespaces {
            own: settings.policy.namespace.clone(),
            names: settings.watch_namespaces.clone(),
            existing: Cache::filtered([Scope::cluster(client)], trim_namespace),
        };
        let backends = Arc::<RwLock<BTreeSet<ServiceKey>>>::default();
        let wanted = Arc::clone(&backends);
        let trim_slice = move |slice: &mut EndpointSlice| {
            slice.metadata.annotations = None;
            slice.metadata.owner_references = None;
            for endpoint in &mut slice.endpoints {
                (endpoint.target_ref, endpoint.node_name, endpoint.hints) = (None, None, None);
            }
            service_of(slice).is_some_and(|service| wanted.read().contains(&service))
        };
        let main = settings.main_config_maps.keys().filter_map(|full| full.split_once('/'));
        Self {
            services: Cache::filtered(watched.scopes(client).into_iter().map(Scope::with_managed_fields), trim_service),
            ingresses: Cache::filtered(watched.scopes(client), trim_ingress),
            ingress_classes: Cache::of([Scope::cluster(client)]),
            gateway_api: GatewayApi::start(client, &watched, settings.gateway_class.as_deref()),
            connectors: Cache::of([Scope::cluster(client)]),
            peer_relays: Cache::of([Scope::cluster(client).if_served()]),
            groups: Cache::of([Scope::cluster(client)]),
            hosts: Cache::of([Scope::namespace(client, &settings.policy.namespace)]),
            main: Cache::of(main.map(|(namespace, name)| watched.scope(client, namespace).named(name))),
            teams: Cache::of(watched.scopes(client).into_iter().map(|scope| scope.labels(names::SERVICES_LABEL))),
            stateful_sets: Cache::filtered(watched.scopes(client), trim_stateful_set),
            slices: Cache::filtered(watched.scopes(client), trim_slice),
            backends,
            watched,
        }
    }

    fn each(&self) -> [&dyn Watched; 13] {
        let Self {
            services,
            ingresses,
            ingress_classes,
            gateway_api,
            connectors,
            peer_relays,
            watched,
            groups,
            hosts,
            main,
            teams,
            stateful_sets,
            slices,
            backends: _,
        } = self;
        [
            services,
            ingresses,
            ingress_classes,
            gateway_api,
            connectors,
            peer_relays,
            &watched.existing,
            groups,
            hosts,
            main,
            teams,
            stateful_sets,
            slices,
        ]
    }

    pub async fn listed(&self) {
        for cache in self.each() {
            cache.first_list().await;
        }
    }

    /// `identities` has the metadata of the identity Secrets, which not every user may list.
    pub fn read(&self, identities: Vec<ObjectMeta>) -> Inputs {
        let mut unread = Unread::default();
        // A main ConfigMap may have the team label too.
        let mut config_maps = [self.main.read(&mut unread), self.teams.read(&mut unread)].concat();
        config_maps.sort_by(|a, b| a.metadata.uid.cmp(&b.metadata.uid));
        config_maps.dedup_by(|a, b| a.metadata.uid == b.metadata.uid);
        let inputs = Inputs {
            config_maps,
            services: self.services.read(&mut unread),
            ingresses: self.ingresses.read(&mut unread),
            ingress_classes: self.ingress_classes.read(&mut unread),
            gateway_api: self.gateway_api.read(&mut unread),
            connectors: self.connectors.read(&mut unread),
            peer_relays: self.peer_relays.read(&mut unread),
            stateful_sets: self.stateful_sets.read(&mut unread),
            slices: self.slices.read(&mut unread),
            namespaces: self.watched.existing.read(&mut unread),
            groups: self.groups.read(&mut unread),
            hosts: self.hosts.read(&mut unread),
            identities,
            ..Inputs::default()
        };
        inputs.with_unread(&unread)
    }

    /// Sets the Services whose EndpointSlices count as a change. Returns whether any is new, in which case a change
    /// since `read` may have gone unnoticed.
    pub fn follow(&self, backends: BTreeSet<ServiceKey>) -> bool {
        let mut current = self.backends.write();
        let has_new = !backends.is_subset(&current);
        *current = backends;
        has_new
    }
}

impl Changes for InputCaches {
    fn changes(&self) -> BoxStream<'static, ()> {
        select_all(self.each().map(Changes::changes)).boxed()
    }
}

fn trim_namespace(namespace: &mut Namespace) -> bool {
    namespace.annotations_mut().retain(|key, _| near_miss::looks_like_ours(key));
    true
}

fn trim_service(service: &mut Service) -> bool {
    service.labels_mut().retain(|key, _| key == names::EDGE_NODE_LABEL);
    service.metadata.owner_references = None;
    // They show who asked for a load balancer's NodePorts.
    if !source::is_our_load_balancer(service) {
        service.metadata.managed_fields = None;
    }
    service
        .annotations_mut()
        .retain(|key, _| source::is_read(key) || [names::ADOPT_RECORD, OFFICIAL_EXPOSE].contains(&key.as_str()));
    true
}

fn trim_ingress(ingress: &mut Ingress) -> bool {
    (ingress.metadata.labels, ingress.metadata.owner_references) = (None, None);
    ingress.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
    true
}

fn trim_stateful_set(set: &mut StatefulSet) -> bool {
    (set.metadata.annotations, set.metadata.labels, set.metadata.generation, set.status) = Default::default();
    set.spec = set.spec.take().map(|StatefulSetSpec { service_name, replicas, ordinals, .. }| StatefulSetSpec {
        service_name,
        replicas,
        ordinals,
        ..StatefulSetSpec::default()
    });
    true
}
