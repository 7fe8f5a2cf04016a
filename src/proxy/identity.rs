//! Reading and saving a host's identity Secret.

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::sync::watch;

use crate::cluster::{self, Error};
use crate::crd::{EngineState, Identity, StoredIdentity, names};
use crate::runtime::Backoff;

/// The identity with one machine key. The operator may put another in its Secret at any time.
pub struct IdentityStore<'a> {
    pub api: &'a Api<Secret>,
    pub host: &'a str,
    pub machine_key: &'a str,
}

impl IdentityStore<'_> {
    /// Waits until the Secret can be read and holds this identity. The right to read it comes a moment after it does.
    pub async fn load(&self) -> Identity {
        let mut backoff = Backoff::quick();
        loop {
            match self.read().await {
                Ok(Some((_, identity))) => return identity,
                Ok(None) => {}
                Err(error) => tracing::debug!(%error, "reading the identity"),
            }
            backoff.wait().await;
        }
    }

    /// Saves each new state until they end, and says in `registered` when the first is safe.
    pub async fn keep(&self, mut identities: watch::Receiver<Identity>, registered: &watch::Sender<bool>) {
        while identities.changed().await.is_ok() {
            let mut backoff = Backoff::quick();
            loop {
                let state = identities.borrow_and_update().state.clone();
                match self.save(state).await {
                    Ok(saved) => {
                        registered.send_replace(saved);
                        break;
                    }
                    Err(error) => tracing::warn!(%error, "saving the identity"),
                }
                backoff.wait().await;
            }
        }
    }

    /// The used auth key goes in the same write. Returns false if the Secret no longer holds this identity.
    async fn save(&self, state: EngineState) -> Result<bool, Error> {
        let Some((secret, stored)) = self.read().await? else { return Ok(false) };
        let next = Identity { auth_key: None, state, ..stored }.to_secret(self.host, Some(&secret));
        if next != secret {
            cluster::replace(self.api, &next).await?;
        }
        Ok(true)
    }

    async fn read(&self) -> Result<Option<(Secret, Identity)>, Error> {
        let secret = cluster::call(self.api.get_opt(&names::identity_secret(self.host))).await?;
        Ok(match StoredIdentity::read(secret.as_ref()) {
            StoredIdentity::Present(identity) if identity.usable_as().as_deref() == Some(self.machine_key) => {
                secret.zip(Some(identity))
            }
            _ => None,
        })
    }
}
