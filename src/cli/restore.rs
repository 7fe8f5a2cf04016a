//! `tailport restore`.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use clap::Args;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use serde::Serialize;

use super::CommandResult;
use super::check::read_at_most;
use super::cluster_id::ClusterId;
use super::confirmation::Confirmation;
use super::identities::{self, Location};
use super::output::{self, BAD, GOOD, Output, WARNING, paint, plain};
use crate::cluster::{self, Error};
use crate::crd::{Backup, Identity, StoredIdentity, TailnetHost, names};
use crate::plan::devices::restore::{self, Action, Decision, RestoreFacts};

/// The operator and the proxies write the same Secrets, so a write can conflict.
const CONFLICT_RETRIES: usize = 10;

#[derive(Args)]
pub struct Restore {
    /// A file that `tailport backup` wrote, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    location: Location,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct RestorePlan {
    identities: Vec<RestoredHost>,
    /// What happens to the backup's cluster id, if the installation has another.
    #[serde(rename = "clusterID", skip_serializing_if = "Option::is_none")]
    cluster_id: Option<String>,
    done: bool,
}

#[derive(Serialize)]
struct RestoredHost {
    host: String,
    #[serde(rename = "deviceID")]
    device_id: Option<String>,
    action: Action,
    message: String,
}

/// A backup, and the installation that it is restored into.
struct Restoration {
    client: Client,
    namespace: String,
    backup: Backup,
    machine_keys: BTreeMap<String, String>,
}

impl Restore {
    pub async fn run(self) -> CommandResult {
        let file = self.file.display();
        let bytes =
            read_at_most(&self.file, Backup::MAX_FILE_SIZE).map_err(|error| format!("reading {file}: {error}"))?;
        let backup = Backup::from_json(&bytes)
            .map_err(|cause| format!("{file}: {cause}. Nothing was restored; use another copy"))?;
        let (client, namespace) = self.location.find().await?;
        let stored = identities::list(&client, &namespace).await?;
        let machine_keys = stored
            .into_iter()
            .filter_map(|(host, stored)| Some((stored.present()?.usable_machine_key()?, host)))
            .collect();
        let restoration = Restoration { client, namespace, backup, machine_keys };

        let mut plan = RestorePlan { identities: Vec::new(), cluster_id: None, done: false };
        for (host, saved) in &restoration.backup.identities {
            let (Decision { action, message, .. }, _) = restoration.decide(host, saved).await?;
            plan.identities.push(RestoredHost { host: host.clone(), device_id: saved.device_id(), action, message });
        }
        self.output.print_text(&plan.describe()?)?;
        let new_id = restoration.plan_cluster_id(&mut plan).await?;
        self.output.print_text(&plan.cluster_id.as_ref().map(|text| format!("{text}\n")).unwrap_or_default())?;
        if !plan.identities.iter().any(RestoredHost::writes) && new_id.is_none() {
            plan.done = true;
            self.output.print_text("There is nothing to write.\n")?;
        } else if self.confirmation.is_given(self.output)? {
            if let Some((installation, id)) = new_id {
                installation.set(id).await?;
            }
            for entry in plan.identities.iter_mut().filter(|entry| entry.writes()) {
                let host = entry.host.clone();
                restoration.write(entry).await.map_err(|error| {
                    let namespace = &restoration.namespace;
                    format!(
                        "restoring host {host}: {error}. Check that namespace {namespace} exists, and run this again"
                    )
                })?;
            }
            plan.done = true;
            self.output
                .print_text("Restored. Each host uses its identity once it has a route; see tailport status.\n")?;
        } else {
            self.output.print_text("Nothing was changed. To do this, add --yes.\n")?;
        }
        self.output.show(&plan, || Ok(String::new()))?;
        Ok(output::exit_code(plan.identities.iter().any(|entry| entry.action == Action::Refused)))
    }
}

impl Restoration {
    fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Returns the installation and its next id, if that is to change.
    async fn plan_cluster_id(&self, plan: &mut RestorePlan) -> Result<Option<(ClusterId, &str)>, Error> {
        let Some(saved) = &self.backup.cluster_id else { return Ok(None) };
        let installation = match ClusterId::read(&self.client, &self.namespace).await {
            Err(Error::Refused(_)) => {
                plan.cluster_id = Some(format!(
                    "You may not read this installation's id. To take over the backup's Tailscale Services, set the \
                     Helm value cluster.id to {saved}."
                ));
                return Ok(None);
            }
            read => read?,
        };
        if installation.current == *saved {
            return Ok(None);
        }
        let api = Api::<TailnetHost>::namespaced(self.client.clone(), &self.namespace);
        let has_services = match cluster::call(api.list(&<_>::default())).await {
            Err(Error::Stale(_)) => false,
            hosts => hosts?.iter().any(|host| !host.service_addresses().is_empty()),
        };
        // The installation's own Tailscale Services would no longer be its own.
        if installation.is_configured() || has_services {
            plan.cluster_id = Some(format!(
                "This installation keeps its id, {}. To take over the backup's Tailscale Services, set the Helm value \
                 cluster.id to {saved}.",
                installation.current
            ));
            return Ok(None);
        }
        plan.cluster_id =
            Some(format!("This installation gets the id {saved}, and with it the backup's Tailscale Services."));
        Ok(Some((installation, saved)))
    }

    /// Returns the decision, and the Secret that it is based on.
    async fn decide(&self, name: &str, saved: &Identity) -> Result<(Decision, Option<Secret>), Error> {
        let secret = cluster::call(self.secrets().get_opt(&names::identity_secret(name))).await?;
        let host =
            match cluster::call(Api::<TailnetHost>::namespaced(self.client.clone(), &self.namespace).get(name)).await {
                Err(Error::Stale(_)) => None, // also if the CRDs are not installed yet
                host => Some(host?),
            };
        let facts = RestoreFacts {
            name,
            host: host.as_ref(),
            stored: &StoredIdentity::read(secret.as_ref()),
            machine_keys: &self.machine_keys,
            namespace: &self.namespace,
            backup_namespace: &self.backup.namespace,
        };
        Ok((restore::decide(saved, &facts), secret))
    }

    /// Decides again from the live objects, writes the Secret, and records the decision in `entry`.
    async fn write(&self, entry: &mut RestoredHost) -> Result<(), Error> {
        let Some(saved) = self.backup.identities.get(&entry.host) else { return Ok(()) };
        let mut outcome = Ok(());
        for _ in 0..CONFLICT_RETRIES {
            let (Decision { action, message, identity }, secret) = self.decide(&entry.host, saved).await?;
            if action == Action::Refused {
                return Err(Error::Refused(message));
            }
            (entry.action, entry.message) = (action, message);
            let Some(identity) = identity else { return Ok(()) };
            outcome =
                cluster::store(&self.secrets(), &identity.to_secret(&entry.host, secret.as_ref())).await.map(drop);
            if !matches!(outcome, Err(Error::Stale(_))) {
                break;
            }
        }
        outcome
    }
}

impl RestoredHost {
    fn writes(&self) -> bool {
        matches!(self.action, Action::Create | Action::Replace)
    }
}

impl RestorePlan {
    fn describe(&self) -> io::Result<String> {
        let cells = |RestoredHost { host, device_id, action, message }: &RestoredHost| {
            let style = match action {
                Action::Create | Action::Unchanged => GOOD,
                Action::Replace => WARNING,
                Action::Refused => BAD,
            };
            let action = paint(style, &format!("{action:?}").to_lowercase());
            [plain(host), plain(device_id.as_deref().unwrap_or("-")), action, plain(message)]
        };
        let head = ["HOST", "DEVICE", "ACTION", ""].map(str::to_owned);
        output::table([head].into_iter().chain(self.identities.iter().map(cells)))
    }
}
