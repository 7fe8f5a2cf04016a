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

use crate::cluster::{Cache, GatewayApi, Scope, Watched};
use crate::crd::{Connector, ProxyGroup, TailnetHost, names};
use crate::plan::inputs::{Inputs, RouteSettings};
use crate::plan::routes::backend::{ServiceKey, service_of};
use crate::runtime::Changes;
use crate::source::{self, near_miss};

pub struct InputCaches {
    pub(super) services: Cache<Service>,
    pub(super) ingresses: Cache<Ingress>,
    pub(super) ingress_classes: Cache<IngressClass>,
    pub(super) gateway_api: GatewayApi,
    pub(super) connectors: Cache<Connector>,
    pub(super) namespaces: Cache<Namespace>,
    pub(super) groups: Cache<ProxyGroup>,
    pub hosts: Cache<TailnetHost>,
    main: Cache<ConfigMap>,
    teams: Cache<ConfigMap>,
    stateful_sets: Cache<StatefulSet>,
    slices: Cache<EndpointSlice>,
    /// Endpoints change often, so only these Services' EndpointSlices count as a change.
    backends: Arc<RwLock<BTreeSet<ServiceKey>>>,
}

impl InputCaches {
    pub fn namespaces(client: &Client) -> Cache<Namespace> {
        Cache::filtered([Scope::cluster(client)], trim_namespace)
    }

    /// `watched` is None for the whole cluster.
    pub fn start(
        client: &Client,
        settings: &RouteSettings,
        namespaces: Cache<Namespace>,
        watched: Option<&[String]>,
    ) -> Self {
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
            services: Cache::filtered(Scope::each(client, watched), trim_service),
            ingresses: Cache::filtered(Scope::each(client, watched), trim_ingress),
            ingress_classes: Cache::of([Scope::cluster(client)]),
            gateway_api: GatewayApi::start(client, watched, settings.gateway_class.as_deref()),
            connectors: Cache::of([Scope::cluster(client)]),
            namespaces,
            groups: Cache::of([Scope::cluster(client)]),
            hosts: Cache::of([Scope::namespace(client, &settings.policy.namespace)]),
            main: Cache::of(main.map(|(namespace, name)| Scope::namespace(client, namespace).named(name))),
            teams: Cache::of(Scope::each(client, watched).into_iter().map(|scope| scope.labels(names::SERVICES_LABEL))),
            stateful_sets: Cache::filtered(Scope::each(client, watched), trim_stateful_set),
            slices: Cache::filtered(Scope::each(client, watched), trim_slice),
            backends,
        }
    }

    fn each(&self) -> [&dyn Watched; 12] {
        let Self {
            services,
            ingresses,
            ingress_classes,
            gateway_api,
            connectors,
            namespaces,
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
            namespaces,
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
        // A main ConfigMap may have the team label too.
        let mut config_maps = [self.main.all(), self.teams.all()].concat();
        config_maps.sort_by(|a, b| a.metadata.uid.cmp(&b.metadata.uid));
        config_maps.dedup_by(|a, b| a.metadata.uid == b.metadata.uid);
        let mut groups = self.groups.all();
        groups.sort_by_key(|group| group.name_any());
        Inputs {
            config_maps,
            services: self.services.all(),
            ingresses: self.ingresses.all(),
            ingress_classes: self.ingress_classes.all(),
            gateway_api: self.gateway_api.objects(),
            connectors: self.connectors.all(),
            stateful_sets: self.stateful_sets.all(),
            slices: self.slices.all(),
            namespaces: self.namespaces.all(),
            groups,
            hosts: self.hosts.all(),
            identities,
            leases: Vec::new(),
            network: None,
        }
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
    service.annotations_mut().retain(|key, _| source::is_read(key));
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
