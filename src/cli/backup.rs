//! `tailport backup`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;
use tempfile::NamedTempFile;

use super::CommandResult;
use super::cluster_id::ClusterId;
use super::identities::{self, Location};
use super::output::{self, BAD, Output};
use crate::cluster::Error;
use crate::crd::{self, StoredIdentity, names};
use crate::inspect::Finding;
use crate::model::Reason;

#[derive(Args)]
pub struct Backup {
    /// The file to write. It holds private keys, so only its owner can read it
    file: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    location: Location,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct BackupReport {
    file: String,
    hosts: Vec<String>,
    /// The Secrets that were left out.
    problems: Vec<Finding>,
}

impl Backup {
    pub async fn run(self) -> CommandResult {
        let (client, namespace) = self.location.find().await?;
        let (mut saved, mut machine_keys, mut problems) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
        for (host, stored) in identities::list(&client, &namespace).await? {
            let cause = match stored {
                StoredIdentity::Present(identity) => match identity.usable_machine_key() {
                    None => "it is damaged; see tailport doctor",
                    Some(_) if !identity.is_registered() => "its host has not logged in yet; back up again when it has",
                    Some(key) if machine_keys.contains(&key) => "it is a copy of another identity; delete one of them",
                    Some(key) => {
                        machine_keys.insert(key);
                        saved.insert(host, identity);
                        continue;
                    }
                },
                _ => "a later release of tailport wrote it; back up with that release",
            };
            let object = format!("Secret {namespace}/{}", names::identity_secret(&host));
            let message = format!("it is left out, because {cause}");
            problems.push(Finding { host: Some(host), ..Finding::new(object, Reason::LeftOut, message) });
        }
        // An empty file could overwrite the last good backup.
        if saved.is_empty() {
            return Err(format!("namespace {namespace} has no working identity, so no file was written").into());
        }

        let cluster_id = match ClusterId::read(&client, &namespace).await {
            Err(Error::Refused(cause)) => {
                let message = format!("it is left out, so Tailscale Services would need the Helm value; {cause}");
                problems.push(Finding::new("cluster.id".to_owned(), Reason::LeftOut, message));
                None
            }
            read => Some(read?.current),
        };
        let report =
            BackupReport { file: self.file.display().to_string(), hosts: saved.keys().cloned().collect(), problems };
        let json = crd::Backup { namespace, cluster_id, identities: saved }.to_json()?;
        self.write(&json).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => format!("{} exists; choose another name, or add --overwrite", report.file),
            _ => format!("writing {}: {error}", report.file),
        })?;
        self.output.show(&report, || {
            let summary = format!("Wrote the identities of {} hosts to {}.\n", report.hosts.len(), report.file);
            Ok(summary + &output::findings(BAD, "problem", &report.problems))
        })?;
        Ok(output::exit_code(!report.problems.is_empty()))
    }

    /// Writes the file atomically, with mode 0600.
    fn write(&self, json: &str) -> io::Result<()> {
        let mut file = NamedTempFile::new_in(self.file.parent().unwrap_or(Path::new(".")))?;
        file.write_all(json.as_bytes())?;
        file.as_file().sync_all()?;
        if self.overwrite { file.persist(&self.file) } else { file.persist_noclobber(&self.file) }?;
        Ok(())
    }
}
