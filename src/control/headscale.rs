//! Headscale's API v1, for 0.27 to 0.29.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;

use super::http::Http;
use super::{AuthKey, ControlPlane, DeviceRoutes, Error, KeyRequest, parse_time, presence};
use crate::model::{Device, Tags, quote};

/// Earlier versions tell a client that each peer has the client's own capabilities. Tailscale 1.106 then uses a
/// handshake that the engine does not have.
const FOR_CURRENT_CLIENTS: [u32; 3] = [0, 29, 8];

pub struct Headscale {
    pub http: Arc<Http>,
    /// A user's name or id. Headscale 0.27 needs a user to create a key.
    pub user: Option<String>,
    /// As of the last list of devices.
    pub version: Mutex<Option<String>>,
}

#[derive(Deserialize)]
struct WireVersion {
    version: String,
}

#[derive(Deserialize)]
struct WireUsers {
    users: Vec<WireUser>,
}

#[derive(Deserialize)]
struct WireUser {
    id: String,
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireCreated {
    pre_auth_key: WirePreAuthKey,
}

#[derive(Deserialize)]
struct WirePreAuthKey {
    id: String,
    key: SecretString,
    expiration: Option<String>,
}

#[derive(Deserialize)]
struct WireNodes {
    nodes: Vec<WireNode>,
}

#[derive(Deserialize)]
struct WireOneNode {
    node: WireNode,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireNode {
    id: String,
    given_name: String,
    machine_key: String,
    /// From 0.28.
    tags: Option<Vec<String>>,
    /// Up to 0.27.
    forced_tags: Option<Vec<String>>,
    #[serde(default)]
    online: bool,
    last_seen: Option<String>,
    approved_routes: Option<BTreeSet<String>>,
}

impl From<WireNode> for DeviceRoutes {
    fn from(WireNode { given_name, machine_key, approved_routes, .. }: WireNode) -> Self {
        Self { name: given_name, machine_key, approved: approved_routes.unwrap_or_default() }
    }
}

impl From<WireNode> for Device {
    fn from(wire: WireNode) -> Self {
        Self {
            id: wire.id,
            name: wire.given_name.to_ascii_lowercase(),
            domain: None,
            machine_key: wire.machine_key,
            tags: Tags::from_checked(wire.tags.iter().chain(&wire.forced_tags).flatten()),
            presence: presence(wire.online, wire.last_seen.as_deref()),
        }
    }
}

impl Headscale {
    /// Looks up the id each time, because ids change when Headscale's database is rebuilt.
    async fn user_id(&self) -> Result<Option<String>, Error> {
        let Some(wanted) = &self.user else { return Ok(None) };
        let WireUsers { users } = self.http.get(&["v1", "user"]).await?;
        let user =
            users.iter().find(|user| user.name == *wanted).or_else(|| users.iter().find(|user| user.id == *wanted));
        user.map(|user| Some(user.id.clone()))
            .ok_or_else(|| Error::Unusable(format!("Headscale has no user {}", quote(wanted))))
    }
}

#[async_trait]
impl ControlPlane for Headscale {
    async fn create_key(&self, request: &KeyRequest<'_>) -> Result<AuthKey, Error> {
        let expiration = Timestamp::now().checked_add(request.lifetime).unwrap_or(Timestamp::MAX);
        let body = json!({
            "user": self.user_id().await?,
            "reusable": false,
            "ephemeral": request.ephemeral,
            "aclTags": request.tags.to_vec(),
            "expiration": expiration.to_string(),
        });
        let created: WireCreated = match self.http.post(&["v1", "preauthkey"], &body).await {
            // Headscale answers 500 for a missing user, as it does for a temporary failure.
            Err(Error::Unavailable { reason, .. }) if self.user.is_none() && reason.contains("user not found") => {
                return Err(Error::Unusable(format!(
                    "this Headscale needs the name of a user in the key `user`: {reason}"
                )));
            }
            reply => reply?.parse()?,
        };
        let key = created.pre_auth_key;
        Ok(AuthKey { id: key.id, secret: key.key, expires: parse_time(key.expiration.as_deref()) })
    }

    /// Expires the key and does not delete it, because Headscale reads from a node's key whether the node is ephemeral.
    /// The body has the fields for all versions, and each version ignores the fields that it does not know.
    async fn revoke_key(&self, id: &str, secret: &SecretString) -> Result<(), Error> {
        let body = json!({"id": id, "user": self.user_id().await?, "key": secret.expose_secret()});
        self.http.post(&["v1", "preauthkey", "expire"], &body).await.map(drop)
    }

    async fn devices(&self) -> Result<Vec<Device>, Error> {
        let list: WireNodes = self.http.get(&["v1", "node"]).await?;
        *self.version.lock() = self.http.get_public("version").await.ok().map(|WireVersion { version }| version);
        Ok(list.nodes.into_iter().map(Device::from).collect())
    }

    fn upgrade_advice(&self) -> Option<String> {
        let version = self.version.lock().clone()?;
        let numbers = version.trim_start_matches('v').split(['.', '-', '+']).take(3).map(str::parse);
        let [major, minor, patch] = FOR_CURRENT_CLIENTS;
        (numbers.collect::<Result<Vec<u32>, _>>().ok()?.as_slice() < &FOR_CURRENT_CLIENTS[..]).then(|| {
            format!(
                "clients with Tailscale 1.106 or later cannot reach the hosts through Headscale {}; upgrade Headscale \
                 to {major}.{minor}.{patch} or later",
                quote(&version)
            )
        })
    }

    async fn get_device(&self, id: &str) -> Result<Device, Error> {
        self.http.get::<WireOneNode>(&["v1", "node", id]).await.map(|reply| reply.node.into())
    }

    async fn send_delete(&self, id: &str) -> Result<(), Error> {
        self.http.delete(&["v1", "node", id]).await
    }

    async fn rename(&self, id: &str, name: &str) -> Result<(), Error> {
        self.http.post(&["v1", "node", id, "rename", name], &json!({})).await.map(drop)
    }

    async fn retag(&self, id: &str, tags: &Tags) -> Result<(), Error> {
        self.http.post(&["v1", "node", id, "tags"], &json!({"tags": tags.to_vec()})).await.map(drop)
    }

    async fn routes(&self, id: &str) -> Result<DeviceRoutes, Error> {
        self.http.get::<WireOneNode>(&["v1", "node", id]).await.map(|reply| reply.node.into())
    }

    async fn all_routes(&self) -> Result<Vec<DeviceRoutes>, Error> {
        let list: WireNodes = self.http.get(&["v1", "node"]).await?;
        Ok(list.nodes.into_iter().map(DeviceRoutes::from).collect())
    }

    async fn approve_routes(&self, id: &str, routes: &BTreeSet<String>) -> Result<(), Error> {
        self.http.post(&["v1", "node", id, "approve_routes"], &json!({"routes": routes})).await.map(drop)
    }

    async fn split_dns(&self) -> Result<Option<BTreeMap<String, Vec<String>>>, Error> {
        Ok(None)
    }

    async fn set_split_dns(&self, _changes: &BTreeMap<String, Option<String>>) -> Result<(), Error> {
        Err(Error::Rejected("Headscale has no API for split DNS".to_owned()))
    }
}
