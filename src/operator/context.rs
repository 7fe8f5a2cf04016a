//! The settings and caches that the loops share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{
    ConfigMap, Namespace, Node, NodeCondition, NodeStatus, Pod, PodStatus, Secret, Service, ServiceAccount,
};
use kube::api::{ObjectMeta, PostParams};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};

use super::Error;
use super::controllers::azure::AzureSettings;
use super::metrics::Metrics;
use crate::cluster::{self, Cache, Events, Object, Scope};
use crate::crd::{Identity, ProxyClass, ProxyGroup, TailnetHost, names};
use crate::model::Protocol;
use crate::plan::devices::removal;
use crate::plan::routes::Policy;
use crate::plan::routes::admission::Labels;
use crate::plan::workload::{ProxyTemplate, class};
use crate::runtime::IdentityTokens;
use crate::source::{self, Reader};

#[derive(Clone, Debug, PartialEq)]
pub struct ConfigMapName {
    pub namespace: String,
    pub name: String,
}

impl ConfigMapName {
    pub fn scope(&self, client: &Client) -> Scope<ConfigMap> {
        Scope::namespace(client, &self.namespace).named(&self.name)
    }

    pub fn empty(&self) -> ConfigMap {
        let metadata = ObjectMeta {
            name: Some(self.name.clone()),
            namespace: Some(self.namespace.clone()),
            ..ObjectMeta::default()
        };
        ConfigMap { metadata, ..ConfigMap::default() }
    }
}

#[derive(Clone)]
pub struct EdgeSettings {
    /// Selects the edge nodes.
    pub labels: Labels,
    pub group: Option<String>,
}

#[derive(Clone)]
pub struct Settings {
    pub policy: Policy,
    /// The users' main ConfigMaps, which are created if they are missing.
    pub main_config_maps: Vec<(Protocol, ConfigMapName)>,
    /// The chart's, of the same rank.
    pub chart_config_maps: Vec<(Protocol, ConfigMapName)>,
    pub mirrors: Vec<(Protocol, ConfigMapName)>,
    pub create_mirrors: bool,
    /// Empty for all namespaces. Otherwise it has the operator's too.
    pub watch_namespaces: BTreeSet<String>,
    pub tunack: bool,
    pub default_class: Option<String>,
    pub allow_impersonation: bool,
    pub dns_config_map: ConfigMapName,
    /// Whose egress Services get a DNS record. It has the operator's.
    pub dns_namespaces: BTreeSet<String>,
    pub edge: Option<EdgeSettings>,
    pub azure: Option<AzureSettings>,
    pub device_retention: Duration,
    pub reclaim_after: Option<Duration>,
    pub resync: Duration,
    pub proxy: ProxyTemplate,
}

pub struct Context<'a> {
    pub client: Client,
    pub settings: &'a Settings,
    pub metrics: &'a Metrics,
    pub events: Events,
    pub groups: Cache<ProxyGroup>,
    pub hosts: Cache<TailnetHost>,
    pub identities: Cache<Secret>,
    pub pods: Cache<Pod>,
    pub services: Cache<Service>,
    pub namespaces: Cache<Namespace>,
    pub classes: Cache<ProxyClass>,
    pub nodes: Cache<Node>,
    /// None if all namespaces are.
    watched: Option<Vec<String>>,
}

impl<'a> Context<'a> {
    /// Returns once the caches have listed, but for those that only some loops need and wait for.
    pub async fn start(
        client: &Client,
        settings: &'a Settings,
        metrics: &'a Metrics,
        events: Events,
    ) -> Result<Self, Error> {
        let namespace = &settings.policy.namespace;
        let namespaces = Cache::filtered([Scope::cluster(client)], trim_namespace);
        namespaces.listed().await;
        // A namespace that has been deleted took its Role with it, and would never list.
        let existing = settings.watch_namespaces.iter().filter(|name| namespaces.get(None, name).is_some());
        let watched: Option<Vec<_>> = (!settings.watch_namespaces.is_empty()).then(|| existing.cloned().collect());
        let context = Self {
            groups: Cache::of([Scope::cluster(client)]),
            hosts: Cache::of([Scope::namespace(client, namespace)]),
            identities: Cache::of([
                Scope::namespace(client, namespace).fields(&format!("type={}", Identity::SECRET_TYPE))
            ]),
            pods: Cache::filtered([Scope::namespace(client, namespace).labels(names::GROUP_LABEL)], trim_pod),
            services: Cache::filtered(Scope::each(client, watched.as_deref()), trim_service),
            watched,
            namespaces,
            classes: Cache::of([Scope::cluster(client)]),
            nodes: Cache::filtered([Scope::cluster(client)], trim_node),
            client: client.clone(),
            settings,
            metrics,
            events,
        };
        tokio::join!(
            context.groups.listed(),
            context.hosts.listed(),
            context.identities.listed(),
            context.pods.listed()
        );
        for group in context.groups.all() {
            let runner = group.status.as_ref().map(|status| &status.namespace);
            if let Some(other) = runner.filter(|runner| !runner.is_empty() && *runner != namespace) {
                return Err(Error::SecondInstallation { group: group.name_any(), namespace: other.clone() });
            }
        }
        Ok(context)
    }

    pub fn namespace(&self) -> &'a str {
        &self.settings.policy.namespace
    }

    /// The API for a kind, in the operator's namespace.
    pub fn api<K: Object + Resource<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), self.namespace())
    }

    pub fn identity_of(&self, host: &TailnetHost) -> Option<Arc<Secret>> {
        self.identities.get(Some(self.namespace()), &names::identity_secret(&host.name_any()))
    }

    pub fn deadline_of(&self, host: &TailnetHost) -> Option<Timestamp> {
        removal::deadline(host, self.settings.device_retention, self.groups.get(None, &host.spec.group).as_deref())
    }

    pub fn is_ephemeral(&self, host: &TailnetHost) -> bool {
        self.groups.get(None, &host.spec.group).is_some_and(|group| group.spec.ephemeral)
    }

    /// One scope for the cluster, or one for each watched namespace.
    pub fn watched<K: Object + Resource<Scope = NamespaceResourceScope>>(&self) -> Vec<Scope<K>> {
        Scope::each(&self.client, self.watched.as_deref())
    }

    /// Both are empty unless edge nodes are enabled.
    pub fn edge_and_other_nodes(&self) -> (Vec<Arc<Node>>, Vec<Arc<Node>>) {
        let Some(edge) = &self.settings.edge else { return Default::default() };
        self.nodes
            .all()
            .into_iter()
            .partition(|node| edge.labels.iter().all(|(key, value)| node.labels().get(key) == Some(value)))
    }

    /// Asks for a token for each exchange. A projected volume would fix one audience for the pod's life.
    pub fn identity_tokens(&self) -> IdentityTokens {
        let accounts = self.api::<ServiceAccount>();
        Arc::new(move |audience| {
            let accounts = accounts.clone();
            Box::pin(async move {
                let spec = TokenRequestSpec {
                    audiences: vec![audience],
                    expiration_seconds: Some(600),
                    bound_object_ref: None,
                };
                let request = TokenRequest { spec, ..TokenRequest::default() };
                let reply =
                    cluster::call(accounts.create_token_request(names::OPERATOR, &PostParams::default(), &request))
                        .await;
                let token = reply
                    .map_err(|error| format!("asking Kubernetes for an identity token: {error}"))?
                    .status
                    .map(|status| status.token);
                Ok(token.unwrap_or_default().into())
            })
        })
    }

    pub fn class_of(&self, group: &ProxyGroup) -> class::Choice {
        let named = group.spec.proxy_class.as_ref().filter(|name| !name.is_empty());
        let name = named.or(self.settings.default_class.as_ref());
        name.map(|name| class::usable(name, self.classes.get(None, name))).transpose()
    }

    pub fn namespace_labels(&self) -> BTreeMap<String, Labels> {
        self.namespaces.all().iter().map(|namespace| (namespace.name_any(), namespace.labels().clone())).collect()
    }

    /// Creates or replaces a ConfigMap, in any namespace.
    pub async fn store(&self, config_map: &ConfigMap) -> Result<(), cluster::Error> {
        let api = Api::namespaced(self.client.clone(), config_map.metadata.namespace.as_deref().unwrap_or_default());
        cluster::store(&api, config_map).await.map(drop)
    }

    /// What the Services ask for.
    pub fn read_services(&self, services: &[Arc<Service>]) -> Reader<'a> {
        let mut reader = Reader::new(&self.settings.policy.shared_host, self.settings.tunack);
        for service in services {
            reader.read_service(service);
        }
        reader
    }
}

pub fn by_name<K: Object>(cache: &Cache<K>) -> BTreeMap<String, Arc<K>> {
    cache.all().into_iter().map(|object| (object.name_any(), object)).collect()
}

fn trim_pod(pod: &mut Pod) -> bool {
    pod.spec = None;
    pod.status = pod.status.take().map(|status| PodStatus {
        conditions: status.conditions,
        pod_ip: status.pod_ip,
        ..PodStatus::default()
    });
    true
}

fn trim_namespace(namespace: &mut Namespace) -> bool {
    namespace.metadata.annotations = None;
    true
}

fn trim_node(node: &mut Node) -> bool {
    (node.spec, node.metadata.annotations) = (None, None);
    // Without the heartbeat's time, which would signal a change every few seconds.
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

fn trim_service(service: &mut Service) -> bool {
    service.labels_mut().retain(|key, _| key == names::EDGE_NODE_LABEL);
    service.metadata.owner_references = None;
    service.annotations_mut().retain(|key, _| source::is_read(key));
    true
}
