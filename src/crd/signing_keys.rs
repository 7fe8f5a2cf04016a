//! The Secret with a group's keys. They sign identity tokens, and the questions to its replicas.
//!
//! Each entry is a P-256 key in PKCS #8, under the Unix time from which it signs.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::names;
use crate::model::digest;

pub const SECRET_TYPE: &str = "tailport.dev/signing-keys";
const ALGORITHM: Algorithm = Algorithm::ES256;

const KEY_LIFE: SignedDuration = SignedDuration::from_hours(30 * 24);
/// A key is published for this long before and after it signs, so that an app's cached copy always has it.
const OVERLAP: SignedDuration = SignedDuration::from_hours(2 * 24);
const TOKEN_SECONDS: i64 = 120;
/// Libraries refuse a token from the future.
const CLOCK_SKEW_SECONDS: i64 = 30;

pub struct SigningKeys {
    issuer: String,
    /// By the time from which each signs.
    keys: BTreeMap<Timestamp, (EncodingKey, Jwk)>,
}

impl SigningKeys {
    /// It leaves out the entries that it cannot read.
    pub fn read(secret: &Secret) -> Self {
        let group =
            secret.metadata.labels.as_ref().and_then(|all| all.get(names::GROUP_LABEL)).map_or("", String::as_str);
        let key = |name: &String, der: &[u8]| {
            rcgen::KeyPair::try_from(der).ok().filter(|key| key.is_compatible(&rcgen::PKCS_ECDSA_P256_SHA256))?;
            let private = EncodingKey::from_ec_der(der);
            let mut public = Jwk::from_encoding_key(&private, ALGORITHM).ok()?;
            public.common.key_id = Some(format!("{group}.{:016x}", digest(&[&json!(public).to_string()])));
            public.common.public_key_use = Some(PublicKeyUse::Signature);
            Some((Timestamp::from_second(name.parse().ok()?).ok()?, (private, public)))
        };
        let namespace = secret.metadata.namespace.as_deref().unwrap_or_default();
        Self {
            issuer: format!("http://{}.{namespace}/groups/{group}", names::KEYS_SERVICE),
            keys: secret.data.iter().flatten().filter_map(|(name, der)| key(name, &der.0)).collect(),
        }
    }

    pub fn public(&self) -> impl Iterator<Item = &Jwk> {
        self.keys.values().map(|(_, public)| public)
    }

    /// The entries to keep, and the entry for a new key if one is due.
    pub fn rotation(&self, now: Timestamp) -> (Vec<String>, Option<String>) {
        let first_needed = self.keys.range(..=now - OVERLAP).next_back().map_or(Timestamp::MIN, |(start, _)| *start);
        let due = match self.keys.keys().next_back() {
            Some(newest) => (now.duration_since(*newest) >= KEY_LIFE - OVERLAP).then(|| now + OVERLAP),
            None => Some(now),
        };
        let name = |start: Timestamp| start.as_second().to_string();
        (self.keys.range(first_needed..).map(|(start, _)| name(*start)).collect(), due.map(name))
    }

    /// `claims` is an object. None if there is no key.
    pub fn sign(&self, audience: &str, mut claims: Value, now: Timestamp) -> Option<String> {
        let (_, (private, public)) = self.keys.range(..=now).next_back().or(self.keys.first_key_value())?;
        let second = now.as_second();
        (claims["iss"], claims["aud"]) = (self.issuer.as_str().into(), audience.into());
        (claims["iat"], claims["exp"]) = ((second - CLOCK_SKEW_SECONDS).into(), (second + TOKEN_SECONDS).into());
        jsonwebtoken::encode(&Header { kid: public.common.key_id.clone(), ..Header::new(ALGORITHM) }, &claims, private)
            .ok()
    }

    /// The claims of a valid token.
    pub fn verify(&self, token: &str, audience: &str) -> Option<Value> {
        let mut validation = Validation::new(ALGORITHM);
        validation.set_audience(&[audience]);
        validation.set_required_spec_claims(&["aud", "exp"]);
        let mut keys = self.public().filter_map(|public| DecodingKey::from_jwk(public).ok());
        keys.find_map(|key| Some(jsonwebtoken::decode(token, &key, &validation).ok()?.claims))
    }
}

pub fn generate() -> Result<ByteString, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map(|key| ByteString(key.serialize_der()))
}

/// The audience of a question. It names the replica, since a stranger may get a lost replica's address.
pub fn audience_of_replica(address: &str) -> String {
    format!("replica/{address}")
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// As the operator does it.
    pub fn rotate(secret: &mut Secret, now: Timestamp) -> SigningKeys {
        let (kept, due) = SigningKeys::read(secret).rotation(now);
        let data = secret.data.get_or_insert_default();
        data.retain(|name, _| kept.contains(name));
        data.extend(due.map(|name| (name, generate().unwrap())));
        SigningKeys::read(secret)
    }

    #[test]
    fn a_copy_of_the_keys_that_is_a_day_old_or_a_day_newer_has_the_one_that_signs() {
        let (mut secret, mut copies, mut used) = (Secret::default(), Vec::new(), Vec::new());
        for day in 0..100 {
            let now = Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * day);
            let keys = rotate(&mut secret, now);
            used.push(jsonwebtoken::decode_header(keys.sign("a", json!({}), now).unwrap()).unwrap().kid);
            copies.push(keys.public().map(|key| key.common.key_id.clone()).collect::<Vec<_>>());
        }
        assert!(copies.windows(3).zip(&used[1..]).all(|(near, key)| near.iter().all(|all| all.contains(key))));
        used.dedup();
        assert_eq!((used.len(), copies.iter().map(Vec::len).max()), (4, Some(2)));
    }
}
