//! `tailport crds`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};

use super::CommandResult;
use super::live::ClusterFlags;
use crate::cluster;
use crate::crd::{self, names};

#[derive(Args)]
pub struct Crds {
    /// Apply the CRDs to the cluster. Helm runs this on upgrade, because it never upgrades a CRD itself
    #[arg(long, conflicts_with = "out")]
    apply: bool,
    /// Write one file for each CRD into this directory
    #[arg(long, value_name = "DIR")]
    out: Vec<PathBuf>,
    #[command(flatten)]
    connection: ClusterFlags,
}

impl Crds {
    pub async fn run(self) -> CommandResult {
        for definition in crd::definitions() {
            let name = definition.name_any();
            if self.apply {
                let (api, forced) = (
                    Api::<CustomResourceDefinition>::all(self.connection.client().await?),
                    PatchParams::apply(names::OPERATOR).force(),
                );
                cluster::call(api.patch(&name, &forced, &Patch::Apply(&definition))).await?;
                continue;
            }
            let yaml =
                format!("# Generated from src/crd by `tailport crds`.\n{}", serde_saphyr::to_string(&definition)?);
            if self.out.is_empty() {
                write!(std::io::stdout(), "---\n{yaml}")?;
            }
            for directory in &self.out {
                let path = directory.join(format!("{name}.yaml"));
                std::fs::write(&path, &yaml).map_err(|error| format!("writing {}: {error}", path.display()))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
