//! The identity Secret. It holds the engine's state under Tailscale's store keys, and the auth key until that is used.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use super::{RoutingRecord, names};
use crate::model::MachineKey;

const FORMAT: u32 = 1;
const FORMAT_ANNOTATION: &str = "tailport.dev/format";
const OWNER_ANNOTATION: &str = "tailport.dev/owner";
const CREDENTIALS_ANNOTATION: &str = "tailport.dev/credentials";
const ROUTING_ANNOTATION: &str = "tailport.dev/routing";
const AUTH_KEY: &str = "tailport-auth-key";
const PREVIOUS: &str = "tailport-previous";
/// The entries of the state whose keys a Secret cannot have, as a JSON object.
const OTHER_KEYS: &str = "tailport-other-keys";

// Tailscale's own store keys.
const MACHINE_KEY: &str = "_machinekey";
const PROFILES: &str = "_profiles";
const CURRENT_PROFILE: &str = "_current-profile";

pub type EngineState = BTreeMap<String, ByteString>;

/// The result of reading the Secret that should hold a host's identity.
pub enum StoredIdentity {
    Missing,
    /// A Secret of another type. tailport never reads, changes or deletes it, and gives no proxy access to it.
    Foreign,
    /// Written by a later release.
    TooNew,
    Present(Identity),
}

impl StoredIdentity {
    pub fn read(secret: Option<&Secret>) -> Self {
        let Some(secret) = secret else { return Self::Missing };
        let format = secret.annotations().get(FORMAT_ANNOTATION).and_then(|format| format.parse::<u32>().ok());
        if secret.type_.as_deref() != Some(Identity::SECRET_TYPE) {
            return Self::Foreign;
        }
        if format > Some(FORMAT) {
            return Self::TooNew;
        }
        let mut state = secret.data.clone().unwrap_or_default();
        let auth_key = state.remove(AUTH_KEY).and_then(|key| String::from_utf8(key.0).ok()).map(SecretString::from);
        let previous = state.remove(PREVIOUS).and_then(|json| serde_json::from_slice(&json.0).ok());
        let others = state.remove(OTHER_KEYS).and_then(|json| serde_json::from_slice::<EngineState>(&json.0).ok());
        state.extend(others.unwrap_or_default());
        Self::Present(Identity {
            owner: Identity::owner_of(secret).map(str::to_owned),
            credentials: secret.annotations().get(CREDENTIALS_ANNOTATION).cloned(),
            routing: secret.annotations().get(ROUTING_ANNOTATION).and_then(|json| serde_json::from_str(json).ok()),
            auth_key,
            previous,
            state,
        })
    }

    pub fn present(&self) -> Option<&Identity> {
        if let Self::Present(identity) = self { Some(identity) } else { None }
    }
}

#[derive(Clone, Default)]
pub struct Identity {
    /// The namespace that owns the host. After a restore, it stops other namespaces from inheriting the device.
    pub owner: Option<String>,
    /// A copy of `KeyRecord::credentials`. The copy remains when the TailnetHost is deleted.
    pub credentials: Option<String>,
    pub routing: Option<Box<RoutingRecord>>,
    pub auth_key: Option<SecretString>,
    pub state: EngineState,
    /// The state that `tailport restore` replaced, until the operator has found the restored identity's device.
    pub previous: Option<EngineState>,
}

impl Identity {
    pub const SECRET_TYPE: &str = "tailport.dev/identity";

    pub fn unregistered(owner: &str, machine_key: &MachineKey, auth_key: SecretString) -> Self {
        let state = EngineState::from([(MACHINE_KEY.to_owned(), ByteString(machine_key.to_stored()))]);
        Self { owner: Some(owner.to_owned()), auth_key: Some(auth_key), state, ..Self::default() }
    }

    /// A label for backup tools, which cannot select Secrets by type.
    pub fn label() -> (String, String) {
        (names::IDENTITY_LABEL.to_owned(), "true".to_owned())
    }

    pub fn owner_of(secret: &Secret) -> Option<&str> {
        secret.annotations().get(OWNER_ANNOTATION).map(String::as_str)
    }

    pub fn machine_key(&self) -> Option<MachineKey> {
        MachineKey::from_stored(&self.state.get(MACHINE_KEY)?.0)
    }

    pub fn public_machine_key(&self) -> Option<String> {
        self.machine_key().map(|key| key.public())
    }

    /// The device id in the stored profile. A proxy can write it, so use it only to ask the control server.
    pub fn device_id(&self) -> Option<String> {
        let profile: serde_json::Value = serde_json::from_slice(&self.state.get(self.current_profile()?)?.0).ok()?;
        profile["Config"]["NodeID"].as_str().filter(|id| !id.is_empty()).map(str::to_owned)
    }

    fn current_profile(&self) -> Option<&str> {
        str::from_utf8(&self.state.get(CURRENT_PROFILE)?.0).ok()
    }

    /// The public machine key, if the identity can join the tailnet: it has logged in, or it has an auth key.
    pub fn usable_machine_key(&self) -> Option<String> {
        if self.is_registered() || self.auth_key.is_some() { self.public_machine_key() } else { None }
    }

    /// Whether the state has the complete profile that Tailscale writes after a login.
    pub fn is_registered(&self) -> bool {
        let is_record = |key: &str| {
            let record =
                self.state.get(key).and_then(|value| serde_json::from_slice::<serde_json::Map<_, _>>(&value.0).ok());
            record.is_some_and(|record| !record.is_empty())
        };
        self.current_profile().is_some_and(is_record) && is_record(PROFILES)
    }

    /// Builds the Secret for this identity. It keeps the metadata that others added to the `existing` Secret.
    ///
    /// The Secret has no owner reference, so that it can be retained, backed up and restored.
    pub fn to_secret(&self, tailnet_host: &str, existing: Option<&Secret>) -> Secret {
        let fresh = || ObjectMeta {
            name: Some(names::identity_secret(tailnet_host)),
            labels: Some([Self::label()].into()),
            ..ObjectMeta::default()
        };
        let mut metadata = existing.map_or_else(fresh, |secret| secret.metadata.clone());
        let annotations = metadata.annotations.get_or_insert_default();
        annotations.insert(FORMAT_ANNOTATION.to_owned(), FORMAT.to_string());
        annotations.extend(self.owner.clone().map(|owner| (OWNER_ANNOTATION.to_owned(), owner)));
        let routing = self.routing.as_ref().map(|record| json!(record).to_string());
        for (key, value) in [(CREDENTIALS_ANNOTATION, self.credentials.clone()), (ROUTING_ANNOTATION, routing)] {
            annotations.remove(key);
            annotations.extend(value.map(|value| (key.to_owned(), value)));
        }
        let (mut data, others): (EngineState, _) = self.state.clone().into_iter().partition(|(key, _)| is_plain(key));
        let as_json = |key: &str, state: &EngineState| (key.to_owned(), ByteString(json!(state).to_string().into()));
        data.extend((!others.is_empty()).then(|| as_json(OTHER_KEYS, &others)));
        data.extend(self.previous.iter().map(|state| as_json(PREVIOUS, state)));
        data.extend(self.auth_key.iter().map(|key| (AUTH_KEY.to_owned(), ByteString(key.expose_secret().into()))));
        Secret { metadata, type_: Some(Self::SECRET_TYPE.to_owned()), data: Some(data), ..Secret::default() }
    }
}

/// Whether Kubernetes accepts the key in a Secret, and tailport has no use of its own for it.
fn is_plain(key: &str) -> bool {
    let is_valid = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    is_valid
        && (1..=253).contains(&key.len())
        && !key.starts_with('.')
        && ![AUTH_KEY, PREVIOUS, OTHER_KEYS].contains(&key)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, which every later release must open. The machine key is Alice's from RFC 7748.
    fn stored(format: &str, profile: &str) -> Secret {
        let data = [
            ("_machinekey", "privkey:77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"),
            ("_current-profile", "profile-1a2b"),
            ("_profiles", r#"{"1a2b": {"Key": "profile-1a2b"}}"#),
            ("profile-1a2b", profile),
        ];
        let data: EngineState =
            data.into_iter().map(|(key, value)| (key.to_owned(), ByteString(value.into()))).collect();
        let metadata = json!({"annotations": {"tailport.dev/format": format, "tailport.dev/owner": "data"}});
        serde_json::from_value(json!({"metadata": metadata, "type": "tailport.dev/identity", "data": data})).unwrap()
    }

    #[test]
    fn format_1_opens_and_is_written_back_unchanged() {
        let secret = stored("1", r#"{"WantRunning": true}"#);
        let StoredIdentity::Present(identity) = StoredIdentity::read(Some(&secret)) else { panic!("not read") };
        assert_eq!(
            identity.usable_machine_key().unwrap(),
            "mkey:8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
        );
        assert_eq!(identity.owner.as_deref(), Some("data"));
        assert_eq!(identity.to_secret("db", Some(&secret)), secret);
    }

    #[test]
    fn any_key_of_the_state_is_stored_under_a_key_that_a_secret_can_have() {
        let mut identity = StoredIdentity::read(Some(&stored("1", "{}"))).present().unwrap().clone();
        let odd = ["_serve/2f65", "", ".", "..a", "é", &"k".repeat(254), AUTH_KEY, PREVIOUS, OTHER_KEYS];
        identity.state.extend(odd.map(|key| (key.to_owned(), ByteString(vec![0xff, 1]))));
        let secret = identity.to_secret("db", None);
        let keys: Vec<_> = secret.data.iter().flat_map(EngineState::keys).collect();
        assert_eq!(keys, ["_current-profile", "_machinekey", "_profiles", "profile-1a2b", "tailport-other-keys"]);
        let read = StoredIdentity::read(Some(&secret)).present().unwrap().clone();
        assert!(read.state == identity.state && read.auth_key.is_none() && read.previous.is_none());
    }

    #[test]
    fn damage_and_later_formats_are_told_apart() {
        assert_eq!(StoredIdentity::read(Some(&stored("1", "garbage"))).present().unwrap().usable_machine_key(), None);
        assert!(matches!(StoredIdentity::read(Some(&stored("2", "{}"))), StoredIdentity::TooNew));
        assert!(matches!(StoredIdentity::read(Some(&Secret::default())), StoredIdentity::Foreign));
    }
}
