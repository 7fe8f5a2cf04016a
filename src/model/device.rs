//! A device as the control server lists it.

use std::time::SystemTime;

use x25519_dalek::{PublicKey, StaticSecret};

use super::Tags;

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub id: String,
    /// The first label of its DNS name.
    pub name: String,
    /// The rest of its DNS name, which only Tailscale's API gives.
    pub domain: Option<String>,
    /// In the format of `MachineKey::public`. Empty if the control server left it out.
    pub machine_key: String,
    pub tags: Tags,
    pub presence: Presence,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Online,
    OfflineSince(SystemTime),
    Unknown,
}

/// The key with which a device authenticates to the control server.
///
/// The operator creates the key. So it can recognise a host's device without trusting a proxy's report.
pub struct MachineKey(StaticSecret);

impl MachineKey {
    const STORED_PREFIX: &str = "privkey:";

    pub fn from_random(mut bytes: [u8; 32]) -> Self {
        // Tailscale stores its keys clamped.
        bytes[0] &= 0xf8;
        bytes[31] = bytes[31] & 0x7f | 0x40;
        Self(bytes.into())
    }

    /// Reads the form that Tailscale keeps in its state.
    pub fn from_stored(stored: &[u8]) -> Option<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(stored.strip_prefix(Self::STORED_PREFIX.as_bytes())?, &mut bytes).ok()?;
        Some(Self(bytes.into()))
    }

    pub fn to_stored(&self) -> Vec<u8> {
        (Self::STORED_PREFIX.to_owned() + &hex::encode(self.0.as_bytes())).into_bytes()
    }

    pub fn public(&self) -> String {
        format!("mkey:{}", hex::encode(PublicKey::from(&self.0).as_bytes()))
    }
}
