//! `tailport migrate`.

mod files;

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::{Ingress, IngressClass, NetworkPolicy};
use kube::Client;
use kube::api::{ApiResource, GroupVersionKind};
use serde_json::Value;
use similar::TextDiff;

use super::live::{self, ClusterFlags};
use super::output::{self, Output, plain};
use super::{CommandResult, installation};
use crate::cluster;
use crate::inspect::official::API_GROUP;
use crate::migrate::Options;
use crate::migrate::migration::{Change, Migration, Remark};

/// As for any other error.
const UNREADABLE: u8 = 2;
/// After this time, the rest of a huge file gets a longer diff that is just as correct.
const DIFF_TIME: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Migrate {
    /// YAML or JSON files, directories, or - for standard input. Without any, the objects are read from the cluster
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print the changes to the files as a diff
    #[arg(long, requires = "files")]
    diff: bool,
    /// Change the files, keeping their comments and layout
    #[arg(long, requires = "files")]
    write: bool,
    /// Another name of the official operator's IngressClass, if that class is not among the files
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    ingress_class: Vec<String>,
    /// Also give the Ingresses of this class of ingress-nginx tailport's class. That takes their sites off the internet
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    nginx_class: Vec<String>,
    #[command(flatten)]
    connection: ClusterFlags,
    #[command(flatten)]
    output: Output,
}

impl Migrate {
    pub async fn run(self) -> CommandResult {
        if self.write && self.files.iter().any(|file| file == "-") {
            return Err("--write cannot change standard input; name a file".into());
        }
        let options = Options {
            ingress_classes: self.ingress_class.clone(),
            nginx_classes: self.nginx_class.clone(),
            in_place: self.diff || self.write,
        };
        let mut migration = if self.files.is_empty() {
            Migration::of_objects(&read_cluster(&self.connection.client().await?).await?, &options)
        } else {
            files::migrate(&self.files, &options, self.write)
        };
        migration.check(installation::default_settings()?, Timestamp::now());
        self.output.show(&migration, || Ok(self.describe(&migration)))?;
        for Remark { file, message, .. } in &migration.unreadable {
            eprintln!("error: {}: {}", plain(file), plain(message));
        }
        if migration.unreadable.is_empty() {
            Ok(output::exit_code(!migration.unsupported.is_empty() || !migration.problems.is_empty()))
        } else {
            Ok(ExitCode::from(UNREADABLE))
        }
    }

    /// Remarks are printed as YAML comments, so that the output can be piped to `tailport check` or `kubectl`.
    fn describe(&self, migration: &Migration) -> String {
        let mut text = String::new();
        for (label, remarks) in
            [("No equivalent", &migration.unsupported), ("Problem", &migration.problems), ("Note", &migration.notes)]
        {
            for Remark { file, line, object, message } in remarks {
                let place = line.map_or_else(|| file.clone(), |line| format!("{file}:{line}"));
                let parts: Vec<_> =
                    [label, &place, object, message].into_iter().filter(|part| !part.is_empty()).collect();
                let _ = writeln!(text, "# {}", plain(&parts.join(": ")));
            }
        }
        for Change { file, before, after, .. } in &migration.changed {
            if self.diff {
                let diff = TextDiff::configure().timeout(DIFF_TIME).diff_lines(before, after);
                let _ = write!(text, "{}", diff.unified_diff().header(file, file));
            } else if self.write {
                let _ = writeln!(text, "# Changed: {}", plain(file));
            }
        }
        for document in migration.texts.iter().filter(|_| !self.diff && !self.write) {
            let _ = writeln!(text, "---\n{}", document.trim_start_matches(['\r', '\n']).trim_end_matches(['\r', '\n']));
        }
        if text.is_empty() && migration.unreadable.is_empty() {
            return "# Nothing here is the official operator's.\n".to_owned();
        }
        text
    }
}

async fn read_cluster(client: &Client) -> Result<Vec<Value>, Box<dyn Error>> {
    let mut kinds = Vec::new();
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
    kinds.extend([
        ApiResource::erase::<Service>(&()),
        ApiResource::erase::<Ingress>(&()),
        ApiResource::erase::<IngressClass>(&()),
        ApiResource::erase::<NetworkPolicy>(&()),
    ]);
    live::list_all(client, &kinds).await
}
