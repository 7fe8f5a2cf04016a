//! The operator's settings, from its flags.

use std::collections::BTreeSet;
use std::time::Duration;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use kube::api::ObjectMeta;
use serde::Deserialize;

use crate::azure;
use crate::cluster::Scope;
use crate::model::Protocol;
use crate::plan::direct::security_rules::Sources;
use crate::plan::inputs::RouteSettings;
use crate::plan::routes::Policy;
use crate::plan::routes::admission::Labels;
use crate::plan::workload::ProxyTemplate;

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
#[expect(clippy::struct_excessive_bools)] // they are flags
pub struct Settings {
    pub policy: Policy,
    /// The users' main ConfigMaps, which are created if they are missing.
    pub main_config_maps: Vec<(Protocol, ConfigMapName)>,
    /// The main ConfigMaps that the chart manages. They have the same priority as the users' main ConfigMaps.
    pub chart_config_maps: Vec<(Protocol, ConfigMapName)>,
    pub mirrors: Vec<(Protocol, ConfigMapName)>,
    pub create_mirrors: bool,
    /// Empty for all namespaces. Otherwise it includes the operator's namespace.
    pub watch_namespaces: BTreeSet<String>,
    pub ingress_class: Option<String>,
    pub gateway_class: Option<String>,
    /// Empty if they are to be found in the cluster.
    pub service_ranges: Vec<IpNet>,
    /// Besides those that the nodes declare.
    pub pod_ranges: Vec<IpNet>,
    pub cluster_domain: Option<String>,
    pub cluster_id: Option<String>,
    pub own_tls_secrets_only: bool,
    pub tunack: bool,
    pub default_class: Option<String>,
    pub allow_impersonation: bool,
    pub dns_config_map: ConfigMapName,
    /// The namespaces whose egress Services get a DNS record, including the operator's namespace.
    pub dns_namespaces: BTreeSet<String>,
    pub edge: Option<EdgeSettings>,
    pub azure: Option<AzureSettings>,
    pub device_retention: Duration,
    pub reclaim_after: Option<Duration>,
    pub resync: Duration,
    pub proxy: ProxyTemplate,
}

impl Settings {
    pub fn for_routes(&self) -> RouteSettings {
        let main = self.main_config_maps.iter().chain(&self.chart_config_maps);
        RouteSettings {
            policy: self.policy.clone(),
            main_config_maps: main
                .map(|(protocol, map)| (format!("{}/{}", map.namespace, map.name), *protocol))
                .collect(),
            tunack: self.tunack,
            ingress_class: self.ingress_class.clone(),
            gateway_class: self.gateway_class.clone(),
            watch_namespaces: self.watch_namespaces.clone(),
        }
    }
}

#[derive(Clone, Deserialize)]
pub struct Account {
    /// The Secret with `azure.json` or `client_secret`, if any.
    #[serde(default)]
    pub secret: String,
    #[serde(flatten)]
    pub settings: azure::Settings,
}

#[derive(Clone)]
pub struct AzureSettings {
    pub account: Account,
    /// A label selector.
    pub pods: String,
    pub sources: Sources,
}
