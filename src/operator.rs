//! `tailport operator`: runs the controllers while this process is the leader.

mod caches;
mod context;
mod controllers;
mod devices;
mod inputs;
mod metrics;
mod public;
mod results;
mod secrets;
mod service_network;
mod settings;
mod uninstall;

use std::net::SocketAddr;

use kube::{Api, Client, ResourceExt};
use tokio_util::sync::CancellationToken;

pub use inputs::InputCaches;
pub use settings::{Account, AzureSettings, ConfigMapName, EdgeSettings, Settings};
pub use uninstall::{helm_is_uninstalling, uninstall};

use self::caches::Caches;
use self::context::Context;
use self::metrics::Metrics;
use self::public::PublicPort;
use crate::cluster::{self, Election, ElectionTiming, Events};
use crate::crd::Outages;
use crate::plan::devices::removal::Retention;
use crate::runtime::{self, Health};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error(
        "tailport already runs ProxyGroup {group} from namespace {namespace}, and a cluster has one installation; uninstall that one. \
         If it is gone, run: kubectl patch proxygroup {group} --subresource=status --type=merge -p '{{\"status\":null}}'"
    )]
    SecondInstallation { group: String, namespace: String },
}

pub struct Process {
    pub pod_name: String,
    pub listen: SocketAddr,
    pub election: ElectionTiming,
}

pub async fn run(
    client: Client,
    settings: Settings,
    process: Process,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let metrics = Metrics::default();
    let health = Health::new(process.election.lease_duration * 2);
    // A standby counts as ready. Otherwise a rollout would never finish, because the old pod stays the leader.
    runtime::serve(process.listen, health.clone(), || Ok(()), metrics.routes()).await?;

    let public = PublicPort::start(&client, &settings.policy.namespace);
    runtime::listen(SocketAddr::new(process.listen.ip(), process.listen.port().saturating_add(1)), public.routes())
        .await?;
    // The identity is only the pod's name, so that a restarted container need not wait for its own Lease to expire.
    let identity = process.pod_name;
    let leases = Api::namespaced(client.clone(), &settings.policy.namespace);
    let election = Election::start(leases, identity, process.election);
    let leader_loop = async {
        loop {
            let term = election.won().await;
            tracing::info!("this operator is the leader");
            metrics.leader.set(1);
            // No controller spawns a task that writes, so nothing is written once `run_as_leader` is dropped.
            tokio::select! {
                biased;
                () = election.lost(term) => tracing::warn!("could not renew the Lease, so this operator is on standby"),
                outcome = Box::pin(run_as_leader(&client, &settings, &metrics, &public, election.outages())) => return outcome,
            }
            metrics.stand_by();
        }
    };
    let outcome = tokio::select! {
        () = shutdown.cancelled() => Ok(()),
        outcome = leader_loop => outcome,
        // The Lease is renewed in its own task, even if the controllers' task is stuck. The liveness probe detects
        // that.
        () = health.beat_every(process.election.retry_period) => Ok(()),
    };
    election.resign().await;
    outcome
}

async fn run_as_leader(
    client: &Client,
    settings: &Settings,
    metrics: &Metrics,
    public: &PublicPort,
    outages: Outages,
) -> Result<(), Error> {
    let (events, posting) = Events::new(client.clone());
    let retention = Retention { period: settings.device_retention, outages };
    let context = Context { client: client.clone(), settings, metrics, public, events, retention };
    let caches = start_caches(&context).await?;
    tokio::join!(posting, controllers::run(&context, &caches));
    Ok(())
}

/// Fails if another installation runs this cluster's ProxyGroups.
async fn start_caches(context: &Context<'_>) -> Result<Caches, Error> {
    let caches = Caches::start(&context.client, context.settings);
    for group in caches.groups.listed().await.all() {
        let installed_in = group.status.as_ref().map(|status| &status.namespace);
        if let Some(other) =
            installed_in.filter(|installed_in| !installed_in.is_empty() && *installed_in != context.namespace())
        {
            return Err(Error::SecondInstallation { group: group.name_any(), namespace: other.clone() });
        }
    }
    Ok(caches)
}
