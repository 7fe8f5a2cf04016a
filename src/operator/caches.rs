//! The caches that several controllers share, and the look-ups that they have in common.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    ConfigMap, Namespace, Node, NodeCondition, NodeSpec, NodeStatus, Pod, PodStatus, Secret, Service,
};
use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use kube::core::NamespaceResourceScope;
use kube::{Client, Resource, ResourceExt};

use super::inputs::InputCaches;
use super::settings::Settings;
use crate::cluster::{Cache, GatewayApi, Object, Scope};
use crate::crd::{Connector, Identity, PeerRelay, ProxyClass, ProxyGroup, TailnetHost, names};
use crate::plan::devices::removal::{self, Retention};
use crate::plan::routes::admission::Labels;
use crate::plan::workload::class;
use crate::runtime::Wake;
use crate::source::near_miss;

/// A cache that a controller can read only by subscribing to it. So a controller wakes on exactly the caches that it
/// reads, and never reads a cache before its first list.
pub struct SharedCache<K: Object>(Cache<K>);

impl<K: Object> SharedCache<K> {
    pub async fn subscribe(&self, wake: &mut Wake) -> &Cache<K> {
        wake.add(&self.0);
        self.0.listed().await;
        &self.0
    }

    /// For code that runs once, and is not a controller.
    pub async fn listed(&self) -> &Cache<K> {
        self.subscribe(&mut Wake::default()).await
    }
}

pub struct Caches {
    pub groups: SharedCache<ProxyGroup>,
    pub classes: SharedCache<ProxyClass>,
    pub connectors: SharedCache<Connector>,
    pub peer_relays: SharedCache<PeerRelay>,
    pub hosts: SharedCache<TailnetHost>,
    pub identities: SharedCache<Secret>,
    /// The proxies' pods.
    pub pods: SharedCache<Pod>,
    pub main_config_maps: SharedCache<ConfigMap>,
    pub services: SharedCache<Service>,
    pub ingresses: SharedCache<Ingress>,
    pub ingress_classes: SharedCache<IngressClass>,
    pub namespaces: SharedCache<Namespace>,
    pub nodes: SharedCache<Node>,
    /// Only the one that `tailport restore` writes.
    pub installation: SharedCache<ConfigMap>,
    inputs: InputCaches,
}

impl Caches {
    pub fn start(client: &Client, settings: &Settings) -> Self {
        let namespace = &settings.policy.namespace;
        let identities = Scope::namespace(client, namespace).fields(&format!("type={}", Identity::SECRET_TYPE));
        let inputs = InputCaches::start(client, &settings.for_routes());
        Self {
            groups: SharedCache(inputs.groups.clone()),
            classes: SharedCache(Cache::of([Scope::cluster(client)])),
            connectors: SharedCache(inputs.connectors.clone()),
            peer_relays: SharedCache(inputs.peer_relays.clone()),
            hosts: SharedCache(inputs.hosts.clone()),
            identities: SharedCache(Cache::of([identities])),
            pods: SharedCache(Cache::filtered(
                [Scope::namespace(client, namespace).labels(names::GROUP_LABEL)],
                trim_pod,
            )),
            main_config_maps: SharedCache(inputs.main.clone()),
            services: SharedCache(inputs.services.clone()),
            ingresses: SharedCache(inputs.ingresses.clone()),
            ingress_classes: SharedCache(inputs.ingress_classes.clone()),
            namespaces: SharedCache(inputs.watched.existing.clone()),
            nodes: SharedCache(Cache::filtered([Scope::cluster(client)], trim_node)),
            installation: SharedCache(Cache::of([Scope::namespace(client, namespace).named(names::INSTALLATION)])),
            inputs,
        }
    }

    /// As `SharedCache::subscribe`.
    pub async fn subscribe_to_gateway_api(&self, wake: &mut Wake) -> &GatewayApi {
        wake.add(&self.inputs.gateway_api);
        self.inputs.gateway_api.listed().await;
        &self.inputs.gateway_api
    }

    /// As `SharedCache::subscribe`.
    pub async fn subscribe_to_inputs(&self, wake: &mut Wake) -> &InputCaches {
        wake.add(&self.inputs);
        self.inputs.listed().await;
        &self.inputs
    }

    /// One scope for the whole cluster, or one for each watched namespace.
    pub fn watched<K: Object + Resource<Scope = NamespaceResourceScope>>(&self, client: &Client) -> Vec<Scope<K>> {
        self.inputs.watched.scopes(client)
    }
}

pub fn by_name<K: Object>(cache: &Cache<K>) -> BTreeMap<String, Arc<K>> {
    cache.all().into_iter().map(|object| (object.name_any(), object)).collect()
}

pub fn identity_of(identities: &Cache<Secret>, host: &TailnetHost) -> Option<Arc<Secret>> {
    identities.get(host.metadata.namespace.as_deref(), &names::identity_secret(&host.name_any()))
}

/// When a host that no route uses will be deleted.
pub fn deadline_of(groups: &Cache<ProxyGroup>, host: &TailnetHost, retention: &Retention) -> Option<Timestamp> {
    removal::deadline(host, retention, groups.get(None, &host.spec.group).as_deref())
}

pub fn class_of(classes: &Cache<ProxyClass>, group: &ProxyGroup, settings: &Settings) -> class::Choice {
    let named = group.spec.proxy_class.as_ref().filter(|name| !name.is_empty());
    let name = named.or(settings.default_class.as_ref());
    name.map(|name| class::usable(name, classes.get(None, name))).transpose()
}

pub fn namespace_labels(namespaces: &Cache<Namespace>) -> BTreeMap<String, Labels> {
    namespaces.all().iter().map(|namespace| (namespace.name_any(), namespace.labels().clone())).collect()
}

/// Both lists are empty unless edge nodes are enabled.
pub fn edge_and_other_nodes(nodes: &Cache<Node>, settings: &Settings) -> (Vec<Arc<Node>>, Vec<Arc<Node>>) {
    let Some(edge) = &settings.edge else { return Default::default() };
    nodes
        .all()
        .into_iter()
        .partition(|node| edge.labels.iter().all(|(key, value)| node.labels().get(key) == Some(value)))
}

fn trim_pod(pod: &mut Pod) -> bool {
    let with_named_ports = |Container { mut ports, .. }| {
        if let Some(all) = &mut ports {
            all.retain(|port| port.name.is_some());
        }
        Container { ports, ..Container::default() }
    };
    pod.spec = pod.spec.take().map(|PodSpec { containers, node_name, .. }| PodSpec {
        containers: containers.into_iter().map(with_named_ports).collect(),
        node_name,
        ..PodSpec::default()
    });
    pod.status = pod.status.take().map(|status| PodStatus {
        conditions: status.conditions,
        container_statuses: status.container_statuses,
        pod_ip: status.pod_ip,
        pod_ips: status.pod_ips,
        ..PodStatus::default()
    });
    true
}

fn trim_node(node: &mut Node) -> bool {
    node.spec = node.spec.take().map(|spec| NodeSpec { pod_cidrs: spec.pod_cidrs, ..NodeSpec::default() });
    node.annotations_mut().retain(|key, _| near_miss::looks_like_ours(key));
    // Drops the heartbeat time, which would signal a change every few seconds.
    let bare = |condition: NodeCondition| NodeCondition {
        type_: condition.type_,
        status: condition.status,
        ..NodeCondition::default()
    };
    node.status = node.status.take().map(|status| NodeStatus {
        addresses: status.addresses,
        conditions: status.conditions.map(|conditions| conditions.into_iter().map(bare).collect()),
        ..NodeStatus::default()
    });
    true
}
