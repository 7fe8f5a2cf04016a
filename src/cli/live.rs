//! Connects the interactive commands to the cluster.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, ObjectMeta};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};

use super::{client, installation};
use crate::cluster;
use crate::crd::{Identity, names};
use crate::inspect::Report;
use crate::operator::InputCaches;
use crate::plan::inputs::{Inputs, RouteSettings};

const LIST_TIMEOUT: Duration = Duration::from_secs(30);
pub const NOT_INSTALLED: &str =
    "tailport is not installed in this cluster; install the chart, or choose another --context";

#[derive(Args)]
pub struct Connection {
    /// The kubeconfig file, in place of $KUBECONFIG
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use
    #[arg(long)]
    context: Option<String>,
}

impl Connection {
    pub async fn client(&self) -> Result<Client, Box<dyn Error>> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => {
                Config::infer().await.map_err(|_| "found no usable kubeconfig; set KUBECONFIG, or give --kubeconfig")?
            }
        };
        client::from_config(config)
    }
}

pub async fn find_operator(client: &Client) -> Result<Option<Deployment>, cluster::Error> {
    let ours = ListParams::default()
        .labels("app.kubernetes.io/name=tailport")
        .fields(&format!("metadata.name={}", names::OPERATOR));
    Ok(cluster::call(Api::all(client.clone()).list(&ours)).await?.into_iter().next())
}

/// What the operator plans routes from, as the caller can see it.
pub struct Live {
    pub settings: RouteSettings,
    pub caches: InputCaches,
    /// The metadata of the identity Secrets. None if the caller may not list Secrets.
    pub identities: Option<Vec<ObjectMeta>>,
    /// Empty if the caller may not list them.
    leases: Vec<Arc<Lease>>,
}

impl Live {
    pub async fn find(client: &Client) -> Result<Self, Box<dyn Error>> {
        Self::watch(client, &find_operator(client).await?.ok_or(NOT_INSTALLED)?).await
    }

    pub async fn watch(client: &Client, operator: &Deployment) -> Result<Self, Box<dyn Error>> {
        let settings = installation::settings_of(operator, &operator.namespace().unwrap_or_default())?;
        let watched: Vec<_> = settings.watch_namespaces.iter().cloned().collect();
        let watched = Some(&watched[..]).filter(|names| !names.is_empty());
        let caches = InputCaches::start(client, &settings, InputCaches::namespaces(client), watched);
        let advice =
            "could not list what the operator reads; you need permission to list and watch the kinds named above";
        tokio::time::timeout(LIST_TIMEOUT, caches.listed()).await.map_err(|_| advice)?;
        let mut live = Self { settings, caches, identities: None, leases: Vec::new() };
        live.list_identities(client).await?;
        Ok(live)
    }

    /// The identities are not watched, because a watch would bring their keys. The Leases come with them, since a
    /// caller may lack the right to either.
    pub async fn list_identities(&mut self, client: &Client) -> Result<(), cluster::Error> {
        let api = Api::<Secret>::namespaced(client.clone(), &self.settings.policy.namespace);
        let of_our_type = ListParams::default().fields(&format!("type={}", Identity::SECRET_TYPE));
        self.identities = match cluster::call(api.list_metadata(&of_our_type)).await {
            Err(cluster::Error::Refused(_)) => None,
            list => Some(list?.into_iter().map(|secret| secret.metadata).collect()),
        };
        let api = Api::<Lease>::namespaced(client.clone(), &self.settings.policy.namespace);
        self.leases = match cluster::call(api.list(&ListParams::default().labels(names::GROUP_LABEL))).await {
            Err(cluster::Error::Refused(_)) => Vec::new(),
            list => list?.into_iter().map(Arc::new).collect(),
        };
        Ok(())
    }

    pub fn inputs(&self) -> Inputs {
        Inputs { leases: self.leases.clone(), ..self.caches.read(self.identities.clone().unwrap_or_default()) }
    }

    pub fn report(&self, inputs: &Inputs) -> Report {
        Report::of(inputs, &self.settings, Timestamp::now())
    }
}
