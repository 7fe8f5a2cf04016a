//! `tailport migrate`.

use std::error::Error;
use std::fmt::Write;
use std::io;
use std::path::PathBuf;

use clap::Args;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, TypeMeta};
use kube::{Api, Client};

use super::Outcome;
use super::check::read_files;
use super::live::Connection;
use super::output::{self, Output, plain};
use crate::cluster;
use crate::inspect::manifests::Manifest;
use crate::migrate::API_GROUP;
use crate::migrate::migration::{Migration, Remark};

#[derive(Args)]
pub struct Migrate {
    /// YAML or JSON files, or - for standard input. Without files, the objects are read from the cluster
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

impl Migrate {
    pub async fn run(self) -> Outcome {
        let (mut manifests, unreadable) = read_files(&self.files)?;
        if let Some(finding) = unreadable.into_iter().next() {
            return Err(format!("{}: {}", finding.file.unwrap_or_default(), finding.message).into());
        }
        if self.files.is_empty() {
            manifests = read_cluster(&self.connection.client().await?).await?;
        }
        let migration = Migration::of(&manifests);
        self.output.show(&migration, || yaml(&migration).map_err(|error| io::Error::other(error.to_string())))?;
        Ok(output::exit_code(!migration.unsupported.is_empty()))
    }
}

/// Remarks are printed as YAML comments, so that the output can be piped to `tailport check` or `kubectl`.
fn yaml(Migration { objects, unsupported, notes }: &Migration) -> Result<String, Box<dyn Error>> {
    let mut text = String::new();
    for (label, remarks) in [("No equivalent", unsupported), ("Note", notes)] {
        for Remark { object, message } in remarks {
            writeln!(text, "# {label}: {}: {}", plain(object), plain(message))?;
        }
    }
    for object in objects {
        write!(text, "---\n{}", serde_saphyr::to_string(object)?)?;
    }
    Ok(if text.is_empty() { "# Nothing here is the official operator's.\n".to_owned() } else { text })
}

async fn read_cluster(client: &Client) -> Result<Vec<Manifest>, Box<dyn Error>> {
    let mut kinds = vec![ApiResource::erase::<Service>(&()), ApiResource::erase::<Ingress>(&())];
    match cluster::call(client.list_api_group_resources(&format!("{API_GROUP}/v1alpha1"))).await {
        Ok(served) => {
            for resource in served.resources.iter().filter(|resource| !resource.name.contains('/')) {
                let kind = GroupVersionKind::gvk(API_GROUP, "v1alpha1", &resource.kind);
                kinds.push(ApiResource::from_gvk_with_plural(&kind, &resource.name));
            }
        }
        Err(cluster::Error::Stale(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let mut manifests = Vec::new();
    for kind in kinds {
        let api = Api::<DynamicObject>::all_with(client.clone(), &kind);
        for mut object in cluster::call(api.list(&ListParams::default())).await? {
            // In a list of built-in objects, the items have no `apiVersion` or `kind`.
            object.types = Some(TypeMeta { api_version: kind.api_version.clone(), kind: kind.kind.clone() });
            manifests.push(Manifest { file: String::new(), object: serde_json::to_value(object)? });
        }
    }
    Ok(manifests)
}
