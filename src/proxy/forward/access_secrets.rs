//! A host's password files and CAs, ready for use.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::CertificateRevocationListDer;
use rustls::pki_types::pem::PemObject;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::client_certificates::ClientAuthorities;
use crate::crd::access_secret::Contents;
use crate::crd::certificate;
use crate::model::checks::{AccessSecret, SecretKind};

/// The time of a SHA-2 hash grows with the square of the password's length.
const MAX_PASSWORD: usize = 256;
const MAX_REMEMBERED: usize = 1000;

/// One hash is computed at a time, so that wrong passwords cannot take the pod's CPU.
static HASHING: Semaphore = Semaphore::const_new(1);

/// A Secret that is not here admits nobody.
pub type AccessSecrets = BTreeMap<AccessSecret, Arc<LoadedSecret>>;

pub struct LoadedSecret {
    pub version: String,
    pub clients: Option<Arc<ClientAuthorities>>,
    pub servers: Option<Arc<WebPkiServerVerifier>>,
    hashes: HashMap<String, String>,
    /// The digests of right credentials. A browser sends them with each request, and a hash is slow on purpose.
    verified: Mutex<HashSet<[u8; 32]>>,
    /// Each Secret has only one place in the queue for `HASHING`, so that a flood on one delays the others little.
    turn: tokio::sync::Mutex<()>,
}

impl LoadedSecret {
    pub fn new(kind: SecretKind, Contents { version, text, .. }: Contents) -> Self {
        let (clients, servers, hashes, verified, turn) = Default::default();
        let mut loaded = Self { version, clients, servers, hashes, verified, turn };
        if kind == SecretKind::Authorities {
            (loaded.clients, loaded.servers) = (Some(Arc::new(ClientAuthorities::new(&text))), server_verifier(&text));
        } else {
            // A user's first line counts.
            let lines = text.lines().rev().filter_map(|line| line.split_once(':'));
            loaded.hashes = lines.map(|(user, hash)| (user.to_owned(), hash.to_owned())).collect();
        }
        loaded
    }

    pub fn remembers(&self, credentials: &str) -> bool {
        self.verified.lock().contains(&<[u8; 32]>::from(Sha256::digest(credentials)))
    }

    /// `credentials` is `<user>:<password>`.
    pub async fn verify(&self, credentials: &str) -> Option<()> {
        let (user, password) = credentials.split_once(':').filter(|(_, password)| password.len() <= MAX_PASSWORD)?;
        let (hash, password, _turn) = (self.hashes.get(user)?.clone(), password.to_owned(), self.turn.lock().await);
        if self.remembers(credentials) {
            return Some(());
        }
        let permit = HASHING.acquire().await.ok()?;
        let is_right = tokio::task::spawn_blocking(move || (has_hash(&password, &hash), permit).0).await.ok()?;
        let mut verified = is_right.then(|| self.verified.lock())?;
        if verified.len() == MAX_REMEMBERED {
            verified.clear();
        }
        verified.insert(Sha256::digest(credentials).into());
        Some(())
    }
}

fn has_hash(password: &str, hash: &str) -> bool {
    match hash.strip_prefix("{SHA}") {
        Some(wanted) => {
            let own = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, password.as_bytes()));
            verify_slices_are_equal(own.as_bytes(), wanted.as_bytes()).is_ok()
        }
        None => htauth::verify_password(password, hash).unwrap_or(false),
    }
}

fn server_verifier(pem: &str) -> Option<Arc<WebPkiServerVerifier>> {
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let builder = WebPkiServerVerifier::builder_with_provider(certificate::authorities(pem)?.into(), provider);
    builder.with_crls(CertificateRevocationListDer::pem_slice_iter(pem.as_bytes()).flatten()).build().ok()
}
