//! Runs a step. The writes are ordered so that a crash between any two of them leaks nothing.

mod destroy;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::session::ApiSession;
use crate::cluster::{self, Event};
use crate::control::{self, ApiAccess, ControlPlane, KeyRequest};
use crate::crd::conditions::Condition;
use crate::crd::{Identity, KeyRecord, ProxyGroup, StoredIdentity, TailnetHost, TailnetHostSpec, names};
use crate::model::{Device, Fault, MachineKey, Reason, Tags};
use crate::operator::context::Context;
use crate::operator::metrics::count;
use crate::plan::devices::{Cause, Step, changes, removal};

/// Short, because a key cannot be revoked if the reply that carries it is lost. It can only expire.
const KEY_LIFETIME: Duration = Duration::from_mins(10);
const CONFLICT_RETRIES: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error(transparent)]
    Control(#[from] control::Error),
    /// A live read did not give the proof that the step needs.
    #[error("{0}")]
    Unconfirmed(String),
    #[error("{}", .0.message)]
    Refused(Fault),
}

impl StepError {
    /// Adds the fix. None for an error that the next pass does not repeat. `scope` is the OAuth scope that the step
    /// needs beside those for devices, and `tags` are the host's.
    pub fn explain(self, session: &ApiSession, scope: Option<&str>, tags: &[String]) -> Option<Fault> {
        Some(match (self, scope) {
            (Self::Cluster(cluster::Error::Stale(_)), _) => return None,
            (Self::Cluster(error), _) => Fault::new(Reason::KubernetesError, error.to_string()),
            (Self::Unconfirmed(cause), _) => Fault::new(Reason::DeviceUnconfirmed, cause),
            (Self::Refused(fault), _) => fault,
            (Self::Control(control::Error::Forbidden(_)), Some(scope)) => session.missing_scope(scope),
            (Self::Control(error), _) => session.explain(&error, tags),
        })
    }
}

/// A step, and the live objects that it was decided on.
pub struct Job {
    pub host: TailnetHost,
    pub secret: Option<Secret>,
    pub group: Option<Arc<ProxyGroup>>,
    pub step: Step,
    /// From the limiter, for a reissue.
    pub limiter_full_at: Option<Timestamp>,
    /// Why the step cannot be taken after all.
    pub obstacle: Option<Condition>,
}

impl Job {
    pub async fn run(
        &self,
        context: &Context<'_>,
        session: &ApiSession<'_>,
        machine_keys: &BTreeSet<String>,
    ) -> Result<(), StepError> {
        let identity = StoredIdentity::read(self.secret.as_ref()).present().cloned().unwrap_or_default();
        let run = RunningJob { job: self, context, session, identity };
        let spec = &self.host.spec;
        let now = Time(Timestamp::now());
        match (&self.step, session.access()) {
            (Step::Adopt(machine_key), _) => {
                run.change_spec(|spec| changes::use_identity(spec, &run.identity, machine_key)).await
            }
            (Step::TakeOver(old), _) => run.take_over(old).await,
            (Step::Restore { machine_key, retain }, _) => run.restore(machine_key, retain.as_deref()).await,
            (Step::Reject(why), _) => run.reject(why).await,
            (Step::MarkMissing, _) => run.change_spec(|spec| spec.identity_missing_since = Some(now.clone())).await,
            (Step::MarkFound, _) => run.change_spec(|spec| spec.identity_missing_since = None).await,
            (Step::EmptySecret, _) => {
                run.log("writing an empty identity Secret for the proxy to fill, as no login is stored");
                run.store(changes::for_host(spec, Identity::default())).await
            }
            (Step::UpdateSecret, _) => run.store(changes::for_host(spec, run.identity.clone())).await,
            (Step::Confirm(id), _) => {
                run.change_spec(|spec| {
                    spec.device_id = Some(id.clone());
                    spec.key.get_or_insert_default().credentials = Some(session.credentials().to_owned());
                })
                .await
            }
            (Step::RecordDomain(domain), _) => run.change_spec(|spec| spec.domain = Some(domain.clone())).await,
            (Step::DropRekeyRequest, _) => run.change_host(|host| changes::drop_rekey_request(host, &self.host)).await,
            (Step::LogOut, _) => {
                run.log(&format!("asking the proxy to log the device out, as {}", destroy::REMOVED));
                run.change_spec(|spec| spec.log_out = spec.unclaimed_since.is_some()).await
            }
            (Step::DeleteReplaced(old), _) => {
                run.delete_replaced(old, "a restored identity replaced it, and its retention ended").await?;
                run.change_spec(|spec| spec.replaced_devices.retain(|device| device != old)).await
            }
            (Step::Retire, _) => run.retire(machine_keys).await,
            (Step::Issue(cause), Some(access)) => run.issue(access, *cause).await,
            (Step::Retag(device), Some(ApiAccess::Api(api))) if is_unchanged(&**api, device).await? => {
                let tags = Tags::from_checked(&spec.tags);
                api.retag(&device.id, &tags).await?;
                run.post_event(Reason::DeviceRetagged, format!("gave device {} the tags {tags}", device.id));
                Ok(())
            }
            (Step::Rename(device), Some(ApiAccess::Api(api))) if is_unchanged(&**api, device).await? => {
                api.rename(&device.id, &spec.hostname).await?;
                run.post_event(
                    Reason::DeviceRenamed,
                    format!("renamed device {} from {} to {}", device.id, device.name, spec.hostname),
                );
                Ok(())
            }
            (Step::Reclaim(holder), Some(ApiAccess::Api(api))) if is_unchanged(&**api, holder).await? => {
                run.delete_device(&**api, holder, "it held the host's name and had long been offline").await
            }
            _ => Ok(()),
        }
    }
}

/// Whether a live read still shows the device that was listed.
async fn is_unchanged(api: &dyn ControlPlane, listed: &Device) -> Result<bool, StepError> {
    Ok(api.device(&listed.id).await?.as_ref() == Some(listed))
}

struct RunningJob<'a> {
    job: &'a Job,
    context: &'a Context<'a>,
    session: &'a ApiSession<'a>,
    /// The identity in the Secret. It is empty if the Secret holds none.
    identity: Identity,
}

impl RunningJob<'_> {
    /// Writes the spec last, because a proxy uses only the identity whose machine key is in the spec.
    async fn issue(&self, access: &ApiAccess, cause: Cause) -> Result<(), StepError> {
        let spec = &self.job.host.spec;
        let limiter_full_at = self.job.limiter_full_at.map(Time);
        if let Some(old) = &spec.key {
            // Record the limiter's state first, so that even a crash loop gets no more keys than the limiter allows.
            self.change_spec(|spec| spec.key.get_or_insert_default().limiter_full_at.clone_from(&limiter_full_at))
                .await?;
            self.end_old_key(old, cause).await?;
        }
        let generation = spec.key.as_ref().map_or(1, |old| old.generation.saturating_add(1));
        let mut record = KeyRecord {
            generation,
            issued_at: Some(Time(Timestamp::now())),
            limiter_full_at,
            credentials: Some(self.session.credentials().to_owned()),
            ..KeyRecord::default()
        };
        let auth_key = match access {
            ApiAccess::Api(api) => {
                let request = KeyRequest {
                    hostname: &spec.hostname,
                    tags: &Tags::from_checked(&spec.tags),
                    ephemeral: self.job.group.as_ref().is_some_and(|group| group.spec.ephemeral),
                    lifetime: KEY_LIFETIME,
                };
                let key = api.create_key(&request).await?;
                record.id = Some(key.id);
                record.expires_at = key.expires.and_then(|time| time.try_into().ok()).map(Time);
                key.secret
            }
            ApiAccess::KeyOnly(key) => key.clone(),
        };
        let machine_key = if cause.keeps_device() { self.identity.machine_key() } else { None };
        let machine_key = machine_key.map_or_else(new_machine_key, Ok)?;
        record.machine_key = machine_key.public();
        let identity = Identity::unregistered(&spec.owner, &machine_key, auth_key);
        self.store(Identity { credentials: record.credentials.clone(), ..identity }).await?;
        self.change_host(|host| changes::record_key(host, &self.job.host, &record, cause)).await?;
        count(&self.context.metrics.keys_issued, &spec.group);
        self.post_event(Reason::KeyIssued, format!("issued auth key number {generation}, as {}", cause.explain()));
        Ok(())
    }

    /// The old host keeps its Secret until this one has the machine key, so a crash leaves at least one copy.
    async fn take_over(&self, old: &str) -> Result<(), StepError> {
        let (context, spec) = (self.context, &self.job.host.spec);
        let host = cluster::call(context.api::<TailnetHost>().get(old)).await?;
        if !removal::has_stopped(&host, Timestamp::now()) || host.spec.owner != spec.owner {
            return Ok(());
        }
        let secret = cluster::call(context.api::<Secret>().get_opt(&names::identity_secret(old))).await?;
        let identity = StoredIdentity::read(secret.as_ref()).present().cloned().unwrap_or_default();
        let Some(machine_key) = identity.public_machine_key().filter(|key| host.machine_key() == Some(key)) else {
            let advice = format!("Secret {} lacks the identity; put it back", names::identity_secret(old));
            return Err(StepError::Refused(Fault::new(Reason::IdentityMissing, advice)));
        };
        self.store(identity.clone()).await?;
        self.change_spec(|spec| changes::use_identity(spec, &identity, &machine_key)).await?;
        self.post_event(Reason::DeviceRenamed, format!("the host has taken over the device of {old}"));
        Ok(())
    }

    /// Switches to the identity in the Secret. `retain` is the current device's id, if that device stays for the
    /// retention.
    async fn restore(&self, machine_key: &str, retain: Option<&str>) -> Result<(), StepError> {
        let Some(old) = &self.job.host.spec.key else { return Ok(()) };
        if retain.is_none() {
            self.purge(&old.machine_key, "the user restored the host's own identity in its place").await?;
        }
        self.change_spec(|spec| {
            if let Some(id) = retain {
                changes::retain_device(spec, id, Timestamp::now());
            }
            changes::use_identity(spec, &self.identity, machine_key);
        })
        .await?;
        let device = self.identity.device_id().unwrap_or_default();
        self.post_event(
            Reason::IdentityRestored,
            format!("the host now uses the restored identity of device {device}"),
        );
        Ok(())
    }

    /// Puts back the state that `tailport restore` replaced. If there is none, empties the Secret for the proxy to
    /// fill.
    async fn reject(&self, why: &str) -> Result<(), StepError> {
        let message = format!("removing the restored identity from the Secret, as {why}; the host keeps its own");
        self.context.events.post(Event::warning(&self.job.host, Reason::IdentityRejected, message));
        let state = self.identity.previous.clone().unwrap_or_default();
        self.store(changes::for_host(&self.job.host.spec, Identity { state, ..Identity::default() })).await
    }

    async fn store(&self, identity: Identity) -> Result<(), StepError> {
        let secret = identity.to_secret(&self.job.host.name_any(), self.job.secret.as_ref());
        Ok(cluster::store(&self.context.api(), &secret).await.map(drop)?)
    }

    async fn change_spec(&self, change: impl Fn(&mut TailnetHostSpec)) -> Result<(), StepError> {
        self.change_host(|host| change(&mut host.spec)).await
    }

    /// Changes this controller's fields of the host. Retries after a conflict, unless the host's UID or key has
    /// changed.
    async fn change_host(&self, change: impl Fn(&mut TailnetHost)) -> Result<(), StepError> {
        let (api, decided_on) = (self.context.api::<TailnetHost>(), &self.job.host);
        let version = |host: &TailnetHost| (host.uid(), host.spec.key.as_ref().map(|key| key.generation));
        let mut host = decided_on.clone();
        for _ in 0..CONFLICT_RETRIES {
            change(&mut host);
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

    fn post_event(&self, reason: Reason, message: String) {
        self.context.events.post(Event::normal(&self.job.host, reason, message));
    }

    /// Call this before a destructive step, because the step's reply may be lost or the operator may crash.
    fn log(&self, message: &str) {
        tracing::info!(host = self.job.host.name_any(), "{message}");
    }
}

fn new_machine_key() -> Result<MachineKey, control::Error> {
    let mut random = [0; 32];
    getrandom::fill(&mut random)
        .map_err(|error| control::Error::Unusable(format!("the system gives no random bytes: {error}")))?;
    Ok(MachineKey::from_random(random))
}
