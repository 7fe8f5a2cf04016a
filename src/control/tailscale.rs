//! Tailscale's API v2, which Headscale has too from 0.30.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::json;

use super::http::Http;
use super::{AuthKey, ControlPlane, DeviceRoutes, Error, KeyRequest, ServicesApi, parse_time, presence};
use crate::model::{Device, Tags};

const DESCRIPTION_LIMIT: usize = 50;
const SPLIT_DNS: [&str; 5] = ["v2", "tailnet", "-", "dns", "split-dns"];

pub struct Tailscale(pub Arc<Http>);

#[derive(Deserialize)]
struct WireAuthKey {
    id: String,
    key: SecretString,
    expires: Option<String>,
}

#[derive(Deserialize)]
struct WireDevices {
    devices: Vec<WireDevice>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireDevice {
    node_id: String,
    /// A whole DNS name from Tailscale, and one label from Headscale.
    name: String,
    machine_key: Option<String>,
    tags: Option<Vec<String>>,
    connected_to_control: Option<bool>,
    last_seen: Option<String>,
    enabled_routes: Option<BTreeSet<String>>,
}

impl From<WireDevice> for Device {
    fn from(wire: WireDevice) -> Self {
        // Headscale has no such field, and gives a time only for a device that is offline.
        let online = wire.connected_to_control.unwrap_or(wire.last_seen.is_none());
        let dns_name = wire.name.trim_end_matches('.').to_ascii_lowercase();
        let (name, domain) = dns_name.split_once('.').map_or((&*dns_name, None), |(name, domain)| (name, Some(domain)));
        Self {
            id: wire.node_id,
            name: name.to_owned(),
            domain: domain.map(str::to_owned),
            machine_key: wire.machine_key.unwrap_or_default(),
            tags: Tags::from_checked(wire.tags.iter().flatten()),
            presence: presence(online, wire.last_seen.as_deref()),
        }
    }
}

impl From<WireDevice> for DeviceRoutes {
    fn from(WireDevice { name, machine_key, enabled_routes, .. }: WireDevice) -> Self {
        Self { name, machine_key: machine_key.unwrap_or_default(), approved: enabled_routes.unwrap_or_default() }
    }
}

#[async_trait]
impl ControlPlane for Tailscale {
    async fn create_key(&self, request: &KeyRequest<'_>) -> Result<AuthKey, Error> {
        let create = json!({"reusable": false, "preauthorized": true, "ephemeral": request.ephemeral, "tags": request.tags.to_vec()});
        let body = json!({
            "description": format!("tailport {}", request.hostname).chars().take(DESCRIPTION_LIMIT).collect::<String>(),
            "expirySeconds": request.lifetime.as_secs(),
            "capabilities": {"devices": {"create": create}},
        });
        let key: WireAuthKey = self.0.post(&["v2", "tailnet", "-", "keys"], &body).await?.parse()?;
        Ok(AuthKey { id: key.id, secret: key.key, expires: parse_time(key.expires.as_deref()) })
    }

    async fn revoke_key(&self, id: &str, _secret: &SecretString) -> Result<(), Error> {
        self.0.delete(&["v2", "tailnet", "-", "keys", id]).await
    }

    async fn devices(&self) -> Result<Vec<Device>, Error> {
        let list: WireDevices = self.0.get(&["v2", "tailnet", "-", "devices"]).await?;
        Ok(list.devices.into_iter().map(Device::from).collect())
    }

    fn services(&self) -> Option<ServicesApi<'_>> {
        Some(ServicesApi(&self.0))
    }

    fn missing_scopes(&self) -> Vec<&'static str> {
        self.0.missing_scopes()
    }

    async fn get_device(&self, id: &str) -> Result<Device, Error> {
        self.0.get::<WireDevice>(&["v2", "device", id]).await.map(Device::from)
    }

    async fn send_delete(&self, id: &str) -> Result<(), Error> {
        self.0.delete(&["v2", "device", id]).await
    }

    async fn rename(&self, id: &str, name: &str) -> Result<(), Error> {
        self.0.post(&["v2", "device", id, "name"], &json!({"name": name})).await.map(drop)
    }

    async fn retag(&self, id: &str, tags: &Tags) -> Result<(), Error> {
        self.0.post(&["v2", "device", id, "tags"], &json!({"tags": tags.to_vec()})).await.map(drop)
    }

    /// Reads the device and not its routes, which would need another scope.
    async fn routes(&self, id: &str) -> Result<DeviceRoutes, Error> {
        self.0.get_all_fields::<WireDevice>(&["v2", "device", id]).await.map(DeviceRoutes::from)
    }

    async fn all_routes(&self) -> Result<Vec<DeviceRoutes>, Error> {
        let list: WireDevices = self.0.get_all_fields(&["v2", "tailnet", "-", "devices"]).await?;
        Ok(list.devices.into_iter().map(DeviceRoutes::from).collect())
    }

    async fn approve_routes(&self, id: &str, routes: &BTreeSet<String>) -> Result<(), Error> {
        self.0.post(&["v2", "device", id, "routes"], &json!({"routes": routes})).await.map(drop)
    }

    async fn split_dns(&self) -> Result<Option<BTreeMap<String, Vec<String>>>, Error> {
        match self.0.get::<BTreeMap<String, Option<Vec<String>>>>(&SPLIT_DNS).await {
            Ok(domains) => Ok(Some(domains.into_iter().filter_map(|(domain, to)| Some((domain, to?))).collect())),
            Err(Error::NotFound(_)) => Ok(None), // Headscale
            Err(error) => Err(error),
        }
    }

    async fn set_split_dns(&self, changes: &BTreeMap<String, Option<String>>) -> Result<(), Error> {
        let lists = changes.iter().map(|(domain, to)| (domain, to.as_ref().map(|one| [one])));
        self.0.patch(&SPLIT_DNS, &json!(lists.collect::<BTreeMap<_, _>>())).await
    }
}
