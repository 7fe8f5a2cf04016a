//! The flags of `tailport operator` and `tailport uninstall`.

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::installation::Installation;
use super::{CommandResult, Logging, PodFlags, client, period};
use crate::cluster::ElectionTiming;
use crate::operator::{self, Process};
use crate::runtime;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub(super) pod: PodFlags,
    #[command(flatten)]
    installation: Installation,
    /// How long a standby waits before it takes a Lease that is not renewed
    #[arg(long, env = "TAILPORT_LEADER_LEASE_DURATION", default_value = "15s", value_parser = period)]
    leader_lease_duration: Duration,
    /// How long the leader keeps working while it cannot renew the Lease
    #[arg(long, env = "TAILPORT_LEADER_RENEW_DEADLINE", default_value = "10s", value_parser = period)]
    leader_renew_deadline: Duration,
    /// The pause between attempts to take or renew the Lease
    #[arg(long, env = "TAILPORT_LEADER_RETRY_PERIOD", default_value = "2s", value_parser = period)]
    leader_retry_period: Duration,
}

impl Run {
    pub async fn run(self) -> CommandResult {
        let election = ElectionTiming {
            lease_duration: self.leader_lease_duration,
            renew_deadline: self.leader_renew_deadline,
            retry_period: self.leader_retry_period,
        };
        if election.lease_duration <= election.renew_deadline || election.renew_deadline <= election.retry_period {
            return Err(
                "leader election needs leaseDuration > renewDeadline > retryPeriod, or there could be two leaders"
                    .into(),
            );
        }
        let process = Process { pod_name: self.pod.name, listen: self.pod.listen, election };
        operator::run(client::in_pod().await?, self.installation.settings()?, process, runtime::shutdown_signal()?)
            .await?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Uninstall {
    #[command(flatten)]
    pub(super) logging: Logging,
    #[command(flatten)]
    installation: Installation,
    /// What to do with the devices and their identity Secrets
    #[arg(long, default_value = "retain")]
    devices: Devices,
    /// How long to try to delete the devices
    #[arg(long, default_value = "1m", value_parser = period)]
    timeout: Duration,
    /// Do nothing unless Helm is uninstalling this release
    #[arg(long, value_name = "NAME")]
    helm_release: Option<String>,
}

#[derive(Clone, PartialEq, ValueEnum)]
enum Devices {
    Delete,
    Retain,
}

impl Uninstall {
    pub async fn run(self) -> CommandResult {
        let (client, settings) = (client::in_pod().await?, self.installation.settings()?);
        if let Some(release) = &self.helm_release
            && !operator::helm_is_uninstalling(&client, &settings.policy.namespace, release).await?
        {
            tracing::info!(release, "Helm is not uninstalling the release, so nothing is removed");
            return Ok(ExitCode::SUCCESS);
        }
        operator::uninstall(client, settings, self.devices == Devices::Delete, self.timeout).await?;
        Ok(ExitCode::SUCCESS)
    }
}
