//! Taking a step. The writes are ordered so that a crash between any two leaks nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::link::Link;
use crate::cluster::{self, Notice};
use crate::control::{self, Access, ControlPlane, KeyRequest};
use crate::crd::conditions::Verdict;
use crate::crd::{Identity, KeyRecord, StoredIdentity, TailnetHost, TailnetHostSpec};
use crate::model::{Device, MachineKey, Tags};
use crate::operator::context::Context;
use crate::operator::metrics::count;
use crate::plan::device::{Cause, Step};

/// Short, because a key whose reply is lost can only be left to expire.
const KEY_LIFETIME: Duration = Duration::from_mins(10);
const CONFLICT_RETRIES: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error(transparent)]
    Control(#[from] control::Error),
}

/// A step, and the live objects that it was decided on.
pub struct Job {
    pub host: TailnetHost,
    pub secret: Option<Secret>,
    pub step: Step,
    /// From the limiter, for a reissue.
    pub limiter_full_at: Option<Timestamp>,
    /// Why the step cannot be taken after all.
    pub obstacle: Option<Verdict>,
}

impl Job {
    pub async fn run(
        &self,
        context: &Context<'_>,
        link: &Link<'_>,
        machine_keys: &BTreeSet<String>,
    ) -> Result<(), Failure> {
        let stored = StoredIdentity::read(self.secret.as_ref());
        let run = Run { job: self, context, link, identity: stored.present() };
        let spec = &self.host.spec;
        match (&self.step, link.access()) {
            (Step::Adopt(machine_key), _) => {
                let key = KeyRecord { generation: 1, machine_key: machine_key.clone(), ..KeyRecord::default() };
                run.change_spec(|spec| spec.key = Some(key.clone())).await
            }
            (Step::Confirm(id), _) => run.change_spec(|spec| spec.device_id = Some(id.clone())).await,
            (Step::LogOut, _) => run.change_spec(|spec| spec.log_out = spec.unclaimed_since.is_some()).await,
            (Step::RecordOwner, _) => match run.identity {
                Some(identity) => run.store(&Identity { owner: Some(spec.owner.clone()), ..identity.clone() }).await,
                None => Ok(()),
            },
            (Step::Retire, _) => run.retire(machine_keys).await,
            (Step::Issue(cause), Some(access)) => run.issue(access, *cause).await,
            (Step::Retag(device), Some(Access::Api(api))) if is_unchanged(&**api, device).await? => {
                let tags = Tags::from_checked(&spec.tags);
                api.retag(&device.id, &tags).await?;
                run.announce("DeviceRetagged", format!("gave device {} the tags {tags}", device.id));
                Ok(())
            }
            (Step::Rename(device), Some(Access::Api(api))) if is_unchanged(&**api, device).await? => {
                api.rename(&device.id, &spec.hostname).await?;
                run.announce(
                    "DeviceRenamed",
                    format!("renamed device {} from {} to {}", device.id, device.name, spec.hostname),
                );
                Ok(())
            }
            (Step::Reclaim(holder), Some(Access::Api(api))) if is_unchanged(&**api, holder).await? => {
                run.delete_device(&**api, holder, "it held the host's name and had long been offline").await
            }
            _ => Ok(()),
        }
    }
}

/// Whether a live read still shows the device that was listed.
async fn is_unchanged(api: &dyn ControlPlane, listed: &Device) -> Result<bool, Failure> {
    Ok(api.device(&listed.id).await?.as_ref() == Some(listed))
}

struct Run<'a> {
    job: &'a Job,
    context: &'a Context<'a>,
    link: &'a Link<'a>,
    identity: Option<&'a Identity>,
}

impl Run<'_> {
    /// The spec is written last: a proxy uses only the identity whose machine key stands there.
    async fn issue(&self, access: &Access, cause: Cause) -> Result<(), Failure> {
        let spec = &self.job.host.spec;
        let limiter_full_at = self.job.limiter_full_at.map(Time);
        if let Some(old) = &spec.key {
            // First, so that not even a crash loop gets more keys than the limiter allows.
            self.change_spec(|spec| {
                spec.key = Some(KeyRecord { limiter_full_at: limiter_full_at.clone(), ..old.clone() });
            })
            .await?;
            self.purge(&old.machine_key, cause.explain()).await?;
        }
        let generation = spec.key.as_ref().map_or(1, |old| old.generation.saturating_add(1));
        let mut record =
            KeyRecord { generation, issued_at: Some(Time(Timestamp::now())), limiter_full_at, ..KeyRecord::default() };
        let (auth_key, machine_key) = match access {
            Access::Api(api) => {
                let ephemeral = self.context.groups.get(None, &spec.group).is_some_and(|group| group.spec.ephemeral);
                let request = KeyRequest {
                    hostname: &spec.hostname,
                    tags: &Tags::from_checked(&spec.tags),
                    ephemeral,
                    lifetime: KEY_LIFETIME,
                };
                let key = api.create_key(&request).await?;
                record.id = Some(key.id);
                record.expires_at = key.expires.and_then(|time| time.try_into().ok()).map(Time);
                (key.secret, None)
            }
            // The old device cannot be deleted, so the same machine logs in again and keeps its name.
            Access::KeyOnly(key) => (key.clone(), self.identity.and_then(Identity::machine_key)),
        };
        let machine_key = machine_key.map_or_else(new_machine_key, Ok)?;
        record.machine_key = machine_key.public();
        self.store(&Identity::unregistered(&spec.owner, &machine_key, auth_key)).await?;
        self.change_spec(|spec| (spec.key, spec.device_id) = (Some(record.clone()), None)).await?;
        count(&self.context.metrics.keys_issued, &spec.group);
        self.announce("KeyIssued", format!("issued auth key number {generation}, as {}", cause.explain()));
        Ok(())
    }

    async fn retire(&self, machine_keys: &BTreeSet<String>) -> Result<(), Failure> {
        let host = &self.job.host;
        let not_yet_adopted = || self.identity?.usable_as().filter(|key| !machine_keys.contains(key));
        let machine_key = host.spec.key.as_ref().map(|key| key.machine_key.clone()).or_else(not_yet_adopted);
        if let Some(machine_key) = machine_key.filter(|_| !host.hands_device_over()) {
            self.purge(&machine_key, "nothing claims the host").await?;
        }
        if let (Some(secret), Some(_)) = (&self.job.secret, self.identity) {
            cluster::delete(&self.context.api(), secret).await?;
        }
        Ok(cluster::delete(&self.context.api(), host).await?)
    }

    /// Leaves nothing on the tailnet that has this machine key, or can still get it there.
    async fn purge(&self, machine_key: &str, why: &str) -> Result<(), Failure> {
        let Some(Access::Api(api)) = self.link.access() else { return Ok(()) };
        let spec = &self.job.host.spec;
        let devices: Vec<_> = if let (Some(_), Some(Some(listing))) = (&spec.device_id, self.link.listing()) {
            listing.with_machine_key(machine_key).cloned().collect()
        } else {
            if let Some(id) = spec.key.as_ref().and_then(|key| key.id.as_ref()) {
                let secret = self.identity.and_then(|identity| identity.auth_key.clone()).unwrap_or_default();
                if let Err(error) = api.revoke_key(id, &secret).await {
                    tracing::debug!(%error, id, "leaving a key to expire");
                }
            }
            // Only now, since a device could have registered until the key was revoked.
            api.devices().await?.into_iter().filter(|device| device.machine_key == machine_key).collect()
        };
        for listed in devices {
            if api.device(&listed.id).await?.is_some_and(|live| live.machine_key == machine_key) {
                self.delete_device(&**api, &listed, why).await?;
            }
        }
        Ok(())
    }

    async fn delete_device(&self, api: &dyn ControlPlane, device: &Device, why: &str) -> Result<(), Failure> {
        api.delete(&device.id).await?;
        count(&self.context.metrics.devices_deleted, &self.job.host.spec.group);
        self.announce("DeviceDeleted", format!("deleted device {} ({}), as {why}", device.id, device.name));
        Ok(())
    }

    async fn store(&self, identity: &Identity) -> Result<(), Failure> {
        let secret = identity.to_secret(&self.job.host.name_any(), self.job.secret.as_ref());
        Ok(cluster::store(&self.context.api(), &secret).await.map(drop)?)
    }

    /// Changes this loop's part of the spec. Others may write theirs meanwhile, as long as the key stays the same.
    async fn change_spec(&self, change: impl Fn(&mut TailnetHostSpec)) -> Result<(), Failure> {
        let (api, decided_on) = (self.context.api::<TailnetHost>(), &self.job.host);
        let version = |host: &TailnetHost| (host.uid(), host.spec.key.as_ref().map(|key| key.generation));
        let mut host = decided_on.clone();
        for _ in 0..CONFLICT_RETRIES {
            change(&mut host.spec);
            match cluster::replace(&api, &host).await {
                Err(cluster::Error::Stale(_)) => host = cluster::call(api.get(&host.name_any())).await?,
                written => return Ok(written.map(drop)?),
            }
            if version(&host) != version(decided_on) {
                break;
            }
        }
        Err(cluster::Error::Stale(format!("{} has changed", host.name_any())).into())
    }

    fn announce(&self, reason: &str, message: String) {
        self.context.events.post(Notice::normal(&self.job.host, reason, message));
    }
}

fn new_machine_key() -> Result<MachineKey, control::Error> {
    let mut random = [0; 32];
    getrandom::fill(&mut random)
        .map_err(|error| control::Error::Unusable(format!("the system gives no random bytes: {error}")))?;
    Ok(MachineKey::from_random(random))
}
