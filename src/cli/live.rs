//! Connects the interactive commands to the cluster.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ApiResource, DynamicObject, ListParams, ObjectMeta, TypeMeta};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use serde_json::Value;

use super::{client, installation};
use crate::cluster;
use crate::crd::{Identity, Unread, names};
use crate::inspect::Report;
use crate::operator::InputCaches;
use crate::plan::inputs::{Inputs, RouteSettings};

const LIST_TIMEOUT: Duration = Duration::from_secs(30);
pub const NOT_INSTALLED: &str =
    "tailport is not installed in this cluster; install the chart, or choose another --context";

#[derive(Args)]
pub struct ClusterFlags {
    /// The kubeconfig file, in place of $KUBECONFIG
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use
    #[arg(long)]
    context: Option<String>,
}

impl ClusterFlags {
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

/// The objects of all namespaces, as a file would have them.
pub async fn list_all(client: &Client, kinds: &[ApiResource]) -> Result<Vec<Value>, Box<dyn Error>> {
    let mut objects = Vec::new();
    for kind in kinds {
        let api = Api::<DynamicObject>::all_with(client.clone(), kind);
        for mut object in cluster::call(api.list(&ListParams::default())).await? {
            // In a list of built-in objects, the items have no `apiVersion` or `kind`.
            object.types = Some(TypeMeta { api_version: kind.api_version.clone(), kind: kind.kind.clone() });
            objects.push(serde_json::to_value(object)?);
        }
    }
    Ok(objects)
}

/// What the operator plans routes from, as the caller can see it.
pub struct Live {
    pub settings: RouteSettings,
    pub caches: InputCaches,
    /// The metadata of the identity Secrets. None if the caller may not list Secrets.
    pub identities: Option<Vec<ObjectMeta>>,
    /// Empty if the caller may not list them.
    leases: Vec<Arc<Lease>>,
    refused_to_operator: Unread,
}

impl Live {
    pub async fn find(client: &Client) -> Result<Self, Box<dyn Error>> {
        Self::watch(client, &find_operator(client).await?.ok_or(NOT_INSTALLED)?).await
    }

    pub async fn watch(client: &Client, operator: &Deployment) -> Result<Self, Box<dyn Error>> {
        let settings = installation::settings_of(operator, &operator.namespace().unwrap_or_default())?;
        let caches = InputCaches::start(client, &settings);
        let advice =
            "could not list what the operator reads; you need permission to list and watch the kinds named above";
        tokio::time::timeout(LIST_TIMEOUT, caches.listed()).await.map_err(|_| advice)?;
        let refusal = caches.read(Vec::new()).unread.namespaces.into_values().flatten().next();
        if let Some(refusal) = refusal {
            return Err(format!("{advice}: {refusal}").into());
        }
        let mut live =
            Self { settings, caches, identities: None, leases: Vec::new(), refused_to_operator: Unread::default() };
        live.refresh(client).await?;
        Ok(live)
    }

    /// Asks for what is not watched. A watch of the identities would bring their keys, and a caller may lack the right
    /// to any of these.
    pub async fn refresh(&mut self, client: &Client) -> Result<(), cluster::Error> {
        self.refused_to_operator = refused_to_operator(client, &self.settings).await?;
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
        let inputs =
            Inputs { leases: self.leases.clone(), ..self.caches.read(self.identities.clone().unwrap_or_default()) };
        inputs.with_unread(&self.refused_to_operator)
    }

    pub fn report(&self, inputs: &Inputs) -> Report {
        Report::of(inputs, &self.settings, Timestamp::now())
    }
}

/// The watched namespaces in which the operator has lost its Role. Finds none if the caller may not ask.
async fn refused_to_operator(client: &Client, settings: &RouteSettings) -> Result<Unread, cluster::Error> {
    let (own, mut unread) = (&settings.policy.namespace, Unread::default());
    for namespace in &settings.watch_namespaces {
        let spec = SubjectAccessReviewSpec {
            user: Some(format!("system:serviceaccount:{own}:{}", names::OPERATOR)),
            groups: Some(vec!["system:serviceaccounts".to_owned(), format!("system:serviceaccounts:{own}")]),
            resource_attributes: Some(ResourceAttributes {
                namespace: Some(namespace.clone()),
                resource: Some("services".to_owned()),
                verb: Some("list".to_owned()),
                ..ResourceAttributes::default()
            }),
            ..SubjectAccessReviewSpec::default()
        };
        match cluster::create(&Api::all(client.clone()), &SubjectAccessReview { spec, ..<_>::default() }).await {
            Err(cluster::Error::Refused(_)) => break,
            Err(error) => return Err(error),
            Ok(review) if review.status.as_ref().is_some_and(|status| !status.allowed) => {
                unread.add_namespace(namespace, Some(&"it may not list Services".to_owned()));
            }
            Ok(_) => {}
        }
    }
    Ok(unread)
}
