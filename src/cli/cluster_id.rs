//! Takes an installation's cluster id into a backup, and out of it.

use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::api::ObjectMeta;
use kube::{Api, Client};

use super::installation;
use super::live::find_operator;
use crate::cluster::{self, Error};
use crate::crd::names;

/// What decides the id of the installation in a namespace.
pub struct ClusterId {
    config_maps: Api<ConfigMap>,
    /// The Helm value.
    configured: Option<String>,
    restored: Option<ConfigMap>,
    pub current: String,
}

impl ClusterId {
    pub async fn read(client: &Client, namespace: &str) -> Result<Self, Error> {
        let configured = find_operator(client).await?.and_then(|operator| installation::cluster_id_of(&operator));
        let config_maps = Api::namespaced(client.clone(), namespace);
        let restored = cluster::call(config_maps.get_opt(names::INSTALLATION)).await?;
        let kube_system = cluster::call(Api::<Namespace>::all(client.clone()).get_opt("kube-system")).await?;
        let current = cluster::installation_id(configured.as_ref(), restored.as_ref(), kube_system.as_ref());
        Ok(Self { config_maps, configured, restored, current })
    }

    /// Whether the Helm value would override a restored id.
    pub fn is_configured(&self) -> bool {
        self.configured.is_some()
    }

    pub async fn set(self, id: &str) -> Result<(), Error> {
        let fresh = || ObjectMeta { name: Some(names::INSTALLATION.to_owned()), ..ObjectMeta::default() };
        let metadata = self.restored.map_or_else(fresh, |existing| existing.metadata);
        let data = Some([(names::CLUSTER_ID.to_owned(), id.to_owned())].into());
        cluster::store(&self.config_maps, &ConfigMap { metadata, data, ..ConfigMap::default() }).await.map(drop)
    }
}
