//! Reads an installation's identity Secrets for `backup`, `restore` and `status`.

use std::collections::BTreeMap;
use std::error::Error;

use clap::Args;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::live::{ClusterFlags, find_operator};
use crate::cluster;
use crate::crd::{Identity, StoredIdentity, names};
use crate::model::parse_label;

/// The cluster and namespace of the identity Secrets.
#[derive(Args)]
pub struct Location {
    /// The operator's namespace. It is needed only while tailport is not installed
    #[arg(short, long, value_parser = |text: &str| parse_label("namespace", text))]
    namespace: Option<String>,
    #[command(flatten)]
    connection: ClusterFlags,
}

impl Location {
    pub async fn find(&self) -> Result<(Client, String), Box<dyn Error>> {
        let client = self.connection.client().await?;
        let namespace = match &self.namespace {
            Some(namespace) => Some(namespace.clone()),
            None => find_operator(&client).await?.and_then(|operator| operator.namespace()),
        };
        Ok((
            client,
            namespace.ok_or("tailport is not installed in this cluster; give --namespace, or another --context")?,
        ))
    }
}

/// Returns the identities, by TailnetHost name.
pub async fn list(client: &Client, namespace: &str) -> Result<BTreeMap<String, StoredIdentity>, cluster::Error> {
    select(client, namespace, "").await
}

/// The same for one host. It needs no more rights than `list`.
pub async fn find(
    client: &Client,
    namespace: &str,
    host: &str,
) -> Result<BTreeMap<String, StoredIdentity>, cluster::Error> {
    select(client, namespace, &format!(",metadata.name={}", names::identity_secret(host))).await
}

async fn select(
    client: &Client,
    namespace: &str,
    fields: &str,
) -> Result<BTreeMap<String, StoredIdentity>, cluster::Error> {
    let of_our_type = ListParams::default().fields(&format!("type={}{fields}", Identity::SECRET_TYPE));
    let secrets = cluster::call(Api::<Secret>::namespaced(client.clone(), namespace).list(&of_our_type)).await?;
    let entry = |secret: &Secret| {
        Some((names::host_of_identity(&secret.name_any())?.to_owned(), StoredIdentity::read(Some(secret))))
    };
    Ok(secrets.iter().filter_map(entry).collect())
}
