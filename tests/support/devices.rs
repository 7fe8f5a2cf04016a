//! Helpers for devices, keys and identities.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Device, eventually, eventually_within};
use serde_json::{Value, json};

use super::{World, signal, text};

impl World {
    /// Gives each host a route to a new Service `data/db`, and returns their devices.
    pub fn add_hosts(&self, names: &[&str]) -> Result<Vec<Device>> {
        self.add_service("data/db")?;
        self.patch_routes(names.iter().map(|host| (format!("{host}.80"), "data/db:7000")).collect())?;
        names.iter().map(|host| self.wait_until_serving(host)).collect()
    }

    /// The auth keys that the mock has made for a host.
    pub fn keys_for(&self, host: &str) -> Result<Vec<Value>> {
        let mut keys = self.tailnet.lab_api.keys()?;
        keys.retain(|key| key["description"] == format!("tailport {host}"));
        Ok(keys)
    }

    pub fn rekey(&self, host: &str) -> Result<()> {
        self.annotate("TailnetHost", &format!("tailport/{host}"), json!({"tailport.dev/rekey": "true"}))
    }

    /// A host's identity Secret, as a backup tool would save it.
    pub fn identity(&self, host: &str) -> Result<Value> {
        let secret = self.kube.get("Secret", &format!("tailport/tailport-id-{host}"))?;
        let metadata = json!({"annotations": secret["metadata"]["annotations"]});
        Ok(json!({"metadata": metadata, "type": secret["type"], "data": secret["data"]}))
    }

    /// Waits until a host serves under its own name with a different device than `old`.
    pub fn wait_for_new_device(&self, old: &Device) -> Result<Device> {
        eventually_within(Duration::from_mins(2), &format!("{} has a new device", old.name), || {
            let new = self.tailnet.device(&old.name)?;
            ensure!(new.id != old.id && self.host(&old.name)?["spec"]["deviceID"] == *new.id, "it is {new:?}");
            Ok(())
        })?;
        self.connect(&old.name, 80, "data/db")?;
        self.wait_until_serving(&old.name)
    }

    /// Checks that each host serves as the same device, at the same addresses.
    pub fn check_devices_kept(&self, devices: &[Device]) -> Result<()> {
        for device in devices {
            self.connect(&device.name, 80, "data/db")?;
            let now = self.wait_until_serving(&device.name)?;
            ensure!(now == *device, "{device:?} has become {now:?}");
        }
        Ok(())
    }

    /// Kills a light lab's cluster and its pods. Its tailnet and its laptop stay.
    pub fn destroy_cluster(&self) -> Result<()> {
        let (pods, running) = (self.pods()?, self.kube.list("Pod", "tailport")?);
        pods.set_restarts(false);
        for daemon in ["kube-controller-manager", "kube-apiserver", "etcd"] {
            signal(self.sandbox.process(daemon)?, "KILL")?;
        }
        running.iter().try_for_each(|pod| signal(pods.process(text(&pod["metadata"]["name"]))?, "KILL"))
    }

    /// Restarts the operator and waits until it has listed the devices. Without a restart that could take 30 s.
    pub fn list_devices_again(&self) -> Result<()> {
        self.crash_leader()?;
        let since = self.tailnet.lab_api.journal()?.len();
        eventually("the operator has listed the devices", || {
            let calls = self.tailnet.lab_api.journal()?.split_off(since);
            ensure!(calls.iter().any(|call| call.line.ends_with("/-/devices") && call.status != 0));
            Ok(())
        })
    }
}
