//! Every call that deletes a device or a Secret, or revokes a key. Each is logged first, with its proof.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::{RunningJob, StepError};
use crate::cluster;
use crate::control::{ApiAccess, ControlPlane};
use crate::crd::{KeyRecord, ReplacedDevice, StoredIdentity};
use crate::model::{Device, Reason};
use crate::operator::metrics::count;
use crate::plan::devices::{Cause, View, changes};

pub const REMOVED: &str = "the user removed the host and its retention ended";

impl RunningJob<'_> {
    pub(super) async fn retire(&self, machine_keys: &BTreeSet<String>) -> Result<(), StepError> {
        let host = &self.job.host;
        let proof = match host.spec.evicted {
            _ if host.hands_device_over() => "the host hands its device over to another program or host",
            true => "the user removed the host, and its group has too many in retention",
            false => REMOVED,
        };
        if let Some(machine_key) = host.machine_key()
            && !host.hands_device_over()
        {
            self.purge(machine_key, proof).await?;
        }
        for old in &host.spec.replaced_devices {
            self.delete_replaced(old, proof).await?;
        }
        let is_identity = StoredIdentity::read(self.job.secret.as_ref()).present().is_some();
        if let Some(secret) = &self.job.secret
            && is_identity
            && changes::deletes_secret(host, &self.identity, machine_keys)
        {
            self.log(&format!("deleting Secret {}, as {proof}", secret.name_any()));
            cluster::delete(&self.context.api(), secret).await?;
        }
        Ok(cluster::delete(&self.context.api(), host).await?)
    }

    /// Revokes the old key and deletes the old device, as far as `cause` requires.
    pub(super) async fn end_old_key(&self, old: &KeyRecord, cause: Cause) -> Result<(), StepError> {
        let why = cause.explain();
        match (cause, self.api()) {
            (Cause::LoginLost, Some(api)) => self.revoke_unused_key(api, why).await,
            (Cause::LoginLost, None) => {}
            (Cause::DeviceGone, Some(api)) => {
                if let Some(device) = self.live_devices(api, &old.machine_key).await?.first() {
                    return Err(StepError::Unconfirmed(format!("device {} seemed to be gone, but is back", device.id)));
                }
                self.revoke_unused_key(api, why).await;
            }
            _ => self.purge(&old.machine_key, why).await?,
        }
        self.log(&format!("replacing the login of auth key number {}, as {why}", old.generation));
        Ok(())
    }

    /// Deletes every device that has this machine key, and revokes an unused auth key that could register another.
    pub(super) async fn purge(&self, machine_key: &str, why: &str) -> Result<(), StepError> {
        let Some(api) = self.api() else { return Ok(()) };
        self.revoke_unused_key(api, why).await;
        for device in self.live_devices(api, machine_key).await? {
            self.delete_device(api, &device, why).await?;
        }
        Ok(())
    }

    pub(super) async fn delete_replaced(&self, old: &ReplacedDevice, why: &str) -> Result<(), StepError> {
        let Some(api) = self.api() else { return Ok(()) };
        match live_device(api, &old.id, &old.machine_key).await? {
            Some(device) => self.delete_device(api, &device, why).await,
            None => Ok(()),
        }
    }

    pub(super) async fn delete_device(
        &self,
        api: &dyn ControlPlane,
        device: &Device,
        why: &str,
    ) -> Result<(), StepError> {
        let group = &self.job.host.spec.group;
        self.log(&format!("deleting device {} ({}), as {why}", device.id, device.name));
        api.delete(&device.id).await?;
        // A deleted group's metric series must not be created again.
        if self.job.group.is_some() {
            count(&self.context.metrics.devices_deleted, group);
        }
        self.post_event(Reason::DeviceDeleted, format!("deleted device {} ({}), as {why}", device.id, device.name));
        Ok(())
    }

    fn api(&self) -> Option<&dyn ControlPlane> {
        match self.session.access()? {
            ApiAccess::Api(api) => Some(&**api),
            ApiAccess::KeyOnly(_) => None,
        }
    }

    fn key_may_be_unused(&self) -> bool {
        changes::key_may_be_unused(&self.job.host.spec, &self.identity)
    }

    async fn revoke_unused_key(&self, api: &dyn ControlPlane, why: &str) {
        if !self.key_may_be_unused() {
            return;
        }
        let Some(id) = self.job.host.spec.key.as_ref().and_then(|key| key.id.as_ref()) else { return };
        self.log(&format!("revoking the auth key with id {id}, as {why}"));
        if let Err(error) = api.revoke_key(id, &self.identity.auth_key.clone().unwrap_or_default()).await {
            tracing::debug!(%error, id, "leaving a key to expire");
        }
    }

    /// Reads each device that has the host's machine key by its id. The list may lack the device that the spec records.
    async fn live_devices(&self, api: &dyn ControlPlane, machine_key: &str) -> Result<Vec<Device>, StepError> {
        let mut ids: BTreeSet<_> = match self.session.view() {
            View::Listed(listing, _) if !self.key_may_be_unused() => {
                listing.with_machine_key(machine_key).map(|device| device.id.clone()).collect()
            }
            // A device could have registered since the last list.
            _ => api
                .devices()
                .await?
                .into_iter()
                .filter(|device| device.machine_key == machine_key)
                .map(|device| device.id)
                .collect(),
        };
        ids.extend(self.job.host.spec.device_id.clone());
        if self.identity.public_machine_key().as_deref() == Some(machine_key) {
            ids.extend(self.identity.device_id());
        }
        let mut devices = Vec::new();
        for id in ids {
            devices.extend(live_device(api, &id, machine_key).await?);
        }
        Ok(devices)
    }
}

/// None if the device is gone, or its id now belongs to another machine.
async fn live_device(api: &dyn ControlPlane, id: &str, machine_key: &str) -> Result<Option<Device>, StepError> {
    match api.device(id).await? {
        Some(device) if device.machine_key.is_empty() => Err(StepError::Unconfirmed(format!(
            "the control server shows device {id} without its machine key, so it may not be the host's; \
             if it is, delete it in the admin console"
        ))),
        device => Ok(device.filter(|device| device.machine_key == machine_key)),
    }
}
