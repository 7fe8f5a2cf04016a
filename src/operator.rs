//! `tailport operator`: the loops, while this process leads.

mod context;
mod controllers;
mod devices;
mod metrics;
mod uninstall;

use std::net::SocketAddr;

use kube::{Api, Client};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use context::{ConfigMapName, EdgeSettings, Settings};
pub use controllers::azure::{Account, AzureSettings};
pub use uninstall::{helm_is_uninstalling, uninstall};

use self::context::Context;
use self::controllers::{
    azure, classes, direct, dns, edge, egress, groups, hosts, identities, mirror, routes, services, tailnets,
};
use self::metrics::Metrics;
use crate::cluster::{self, Election, ElectionTiming, Events};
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
    // A standby counts as ready, or a rollout would wait for ever for a leader that only the old pod can be.
    runtime::serve(process.listen, health.clone(), || Ok(()), metrics.routes()).await?;

    // Named after the pod alone, so that a restarted container need not wait for its own Lease to lapse.
    let identity = process.pod_name;
    let mut election =
        Election::new(Api::namespaced(client.clone(), &settings.policy.namespace), identity, process.election, health);
    let mut outcome = Ok(());
    while outcome.is_ok() && shutdown.run_until_cancelled(election.win()).await.is_some() {
        tracing::info!("leading");
        metrics.leader.set(1);
        // No loop spawns a task that writes, so nothing is written once this future is dropped.
        tokio::select! {
            biased;
            () = election.keep() => tracing::warn!("could not renew the Lease, so standing by"),
            () = shutdown.cancelled() => {}
            ended = Box::pin(lead(&client, &settings, &metrics)) => outcome = ended,
        }
        metrics.stand_by();
    }
    election.resign().await;
    outcome
}

async fn lead(client: &Client, settings: &Settings, metrics: &Metrics) -> Result<(), Error> {
    let (events, posting) = Events::new(client.clone());
    let context = Context::start(client, settings, metrics, events).await?;
    let (tailnets, outcome, egress) = (watch::Sender::default(), watch::Sender::default(), watch::Sender::default());
    tokio::join!(
        posting,
        routes::run(&context, &outcome),
        egress::run(&context, &egress),
        services::run(&context, &outcome, &egress),
        edge::run(&context),
        dns::run(&context),
        classes::run(&context),
        direct::run(&context),
        azure::run(&context),
        mirror::run(&context),
        groups::run(&context, &tailnets),
        tailnets::run(&context, &outcome, &tailnets),
        identities::run(&context),
        hosts::run(&context),
    );
    Ok(())
}
