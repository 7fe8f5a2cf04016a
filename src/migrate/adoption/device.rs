//! The Secret of an official proxy. The official operator finds a device only through that Secret. So its data is moved
//! to other keys, where it stays for an undo.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;

use crate::crd::{EngineState, Identity};

const HIDDEN_PREFIX: &str = "tailport.";
const TAILSCALE_SERVERS: [&str; 3] = ["", "https://controlplane.tailscale.com", "https://login.tailscale.com"];

/// The device in an official proxy's Secret, before or after `hide_device`.
pub struct OfficialDevice {
    pub id: String,
    pub dns_name: String,
    pub addresses: Vec<String>,
    pub identity: Identity,
    control_url: String,
}

fn is_store_key(key: &str) -> bool {
    key.starts_with('_') || key.starts_with("profile-")
}

/// The identity, the certificate and its ACME account. The old proxy's serve config would take the ports.
fn is_copied(key: &str) -> bool {
    let is_for_certificate = matches!(key.rsplit_once('.'), Some((_, "crt" | "key" | "pem")));
    is_store_key(key) && !key.starts_with("_serve") || is_for_certificate
}

impl OfficialDevice {
    pub fn of(secret: &Secret, owner: &str) -> Result<Self, &'static str> {
        let mut secret = secret.clone();
        unhide_device(&mut secret, None);
        let data = secret.data.unwrap_or_default();
        let text =
            |key: &str| data.get(key).map(|value| String::from_utf8_lossy(&value.0).into_owned()).unwrap_or_default();
        let state: EngineState = data.clone().into_iter().filter(|(key, _)| is_copied(key)).collect();
        let profile: Value = serde_json::from_str(&text(&text("_current-profile"))).unwrap_or_default();
        let device = Self {
            id: text("device_id"),
            dns_name: text("device_fqdn").trim_end_matches('.').to_owned(),
            addresses: serde_json::from_str(&text("device_ips")).unwrap_or_default(),
            identity: Identity { owner: Some(owner.to_owned()), state, ..Identity::default() },
            control_url: profile["ControlURL"].as_str().unwrap_or_default().to_owned(),
        };
        let is_complete = device.identity.usable_machine_key().is_some() && !device.dns_name.is_empty();
        is_complete
            .then_some(device)
            .ok_or("its proxy has not logged in, so there is no device to keep; use tailport migrate")
    }

    /// The name that the control server assigned, which clients use.
    pub fn hostname(&self) -> &str {
        self.dns_name.split('.').next().unwrap_or_default()
    }

    pub fn is_on(&self, login_server: &str) -> bool {
        let both = [self.control_url.as_str(), login_server].map(|url| url.trim_end_matches('/'));
        both[0] == both[1] || both.iter().all(|url| TAILSCALE_SERVERS.contains(url))
    }
}

/// Renames the Secret's keys, so that the official operator can neither run the device nor delete it.
pub fn hide_device(secret: &mut Secret) {
    let rename = |(key, value): (String, ByteString)| {
        (if is_store_key(&key) || key.starts_with("device_") { format!("{HIDDEN_PREFIX}{key}") } else { key }, value)
    };
    let (hidden, rest): (BTreeMap<_, _>, BTreeMap<_, _>) =
        secret.data.take().into_iter().flatten().partition(|(key, _)| key.starts_with(HIDDEN_PREFIX));
    // Keys that were put aside earlier win. They belong to the device, and a proxy that started later wrote its own.
    secret.data = Some(rest.into_iter().map(rename).chain(hidden).collect());
}

/// Undoes `hide_device`. `newer` is the same device's state as tailport last saved it.
pub fn unhide_device(secret: &mut Secret, newer: Option<&Identity>) {
    let data = secret.data.get_or_insert_default();
    let hidden: Vec<_> = data.extract_if(.., |key, _| key.starts_with(HIDDEN_PREFIX)).collect();
    data.extend(hidden.into_iter().map(|(key, value)| (key.trim_start_matches(HIDDEN_PREFIX).to_owned(), value)));
    data.extend(newer.into_iter().flat_map(|identity| identity.state.clone()));
}
