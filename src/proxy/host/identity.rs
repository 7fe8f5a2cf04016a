//! Reading and saving a host's identity Secret.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::sync::watch;

use crate::cluster::{self, Error};
use crate::crd::{EngineState, Identity, ProxyReport, StoredIdentity, TailnetHost, names};
use crate::model::shorten;
use crate::runtime::Backoff;

/// How long saves must fail before that is reported. Most failures are conflicts, and pass at once.
const REPORT_AFTER: Duration = Duration::from_secs(5);

/// Stores the identity that has this machine key. The operator may put another identity in the Secret at any time.
pub struct IdentityStore<'a> {
    pub api: &'a Api<Secret>,
    pub host: &'a str,
    pub machine_key: &'a str,
    pub report: &'a watch::Sender<ProxyReport>,
}

impl IdentityStore<'_> {
    /// Waits until the Secret can be read and holds this identity. The permission to read it arrives a moment after the
    /// Secret.
    pub async fn load(&self) -> Identity {
        let mut backoff = Backoff::quick();
        loop {
            match self.read().await {
                Ok(Some((_, identity))) if identity.usable_machine_key().is_some() => return identity,
                Ok(_) => {}
                Err(error) => tracing::debug!(%error, "reading the identity"),
            }
            backoff.wait().await;
        }
    }

    /// Saves each new state until `identities` closes, and saves again while `host` reports that the Secret has lost
    /// it. Sets `registered` once the first state is saved.
    pub async fn keep(
        &self,
        mut identities: watch::Receiver<Identity>,
        mut host: watch::Receiver<Arc<TailnetHost>>,
        registered: &watch::Sender<bool>,
    ) {
        let (mut backoff, mut saved) = (Backoff::quick(), true);
        loop {
            let is_registered = identities.borrow().is_registered();
            let secret_lacks_it = async {
                if saved {
                    host.wait_for(|host| host.spec.identity_missing_since.is_some()).await.ok()?;
                }
                backoff.wait().await;
                Some(())
            };
            tokio::select! {
                changed = identities.changed() => if changed.is_err() { return },
                Some(()) = secret_lacks_it, if is_registered => {}
            }
            saved = self.save_latest(&mut identities).await;
            if saved {
                registered.send_replace(true);
            }
        }
    }

    /// Tries until the API server has answered. Returns false if the Secret is missing or holds another identity.
    async fn save_latest(&self, identities: &mut watch::Receiver<Identity>) -> bool {
        let (mut backoff, since) = (Backoff::quick(), Instant::now());
        loop {
            let state = identities.borrow_and_update().state.clone();
            match self.save(state).await {
                Ok(saved) => {
                    self.report.send_if_modified(|report| report.identity_problem.take().is_some());
                    return saved;
                }
                Err(error) if since.elapsed() < REPORT_AFTER => tracing::debug!(%error, "saving the identity"),
                Err(error) => {
                    let problem = Some(shorten(&error.to_string(), 300));
                    let is_new = self.report.send_if_modified(|report| {
                        std::mem::replace(&mut report.identity_problem, problem) != report.identity_problem
                    });
                    if is_new {
                        tracing::warn!(%error, "saving the identity");
                    }
                }
            }
            backoff.wait().await;
        }
    }

    /// The same write removes the used auth key.
    async fn save(&self, state: EngineState) -> Result<bool, Error> {
        let Some((secret, stored)) = self.read().await? else { return Ok(false) };
        let next = Identity { auth_key: None, state, ..stored }.to_secret(self.host, Some(&secret));
        if next != secret {
            cluster::replace(self.api, &next).await?;
        }
        Ok(true)
    }

    /// Reads the Secret, unless it has another identity's machine key. The identity may be empty or damaged.
    async fn read(&self) -> Result<Option<(Secret, Identity)>, Error> {
        let secret = cluster::call(self.api.get_opt(&names::identity_secret(self.host))).await?;
        Ok(match StoredIdentity::read(secret.as_ref()) {
            StoredIdentity::Present(identity)
                if identity.public_machine_key().is_none_or(|key| key == self.machine_key) =>
            {
                secret.zip(Some(identity))
            }
            _ => None,
        })
    }
}
