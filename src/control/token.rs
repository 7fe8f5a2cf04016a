//! Bearer tokens, and renewing them.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use reqwest::Method;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Error;
use super::http::Http;

/// Gives a token that proves the operator's own identity to an audience.
pub type IdentityTokens = Arc<dyn Fn(String) -> BoxFuture<'static, Result<SecretString, String>> + Send + Sync>;

/// A way to get access tokens.
pub enum Grant {
    OAuth { client_id: String, client_secret: SecretString },
    Federated { client_id: String, audience: String, identity_tokens: IdentityTokens },
}

pub enum Bearer {
    Fixed(SecretString),
    Granted { grant: Grant, current: Mutex<Option<(SecretString, Instant)>> },
}

#[derive(Deserialize)]
struct Granted {
    access_token: SecretString,
    expires_in: Option<u32>,
}

impl Bearer {
    pub fn granted(grant: Grant) -> Self {
        Self::Granted { grant, current: Mutex::new(None) }
    }

    pub async fn token(&self, http: &Http) -> Result<SecretString, Error> {
        let (grant, current) = match self {
            Self::Fixed(token) => return Ok(token.clone()),
            Self::Granted { grant, current } => (grant, current),
        };
        // Held through the request, so that calls side by side share one renewal.
        let mut current = current.lock().await;
        if let Some((token, _)) = current.as_ref().filter(|(_, renew_at)| Instant::now() < *renew_at) {
            return Ok(token.clone());
        }
        let Granted { access_token, expires_in } = grant.redeem(http).await?;
        let lifetime = Duration::from_secs(expires_in.unwrap_or(3600).into());
        *current = Some((access_token.clone(), Instant::now() + lifetime * 3 / 4));
        Ok(access_token)
    }

    /// Drops a token that the server no longer takes, and tells whether another can be had.
    pub async fn discard(&self) -> bool {
        let Self::Granted { current, .. } = self else { return false };
        *current.lock().await = None;
        true
    }
}

impl Grant {
    async fn redeem(&self, http: &Http) -> Result<Granted, Error> {
        let (endpoint, client_id, field, proof) = match self {
            Self::OAuth { client_id, client_secret } => ("token", client_id, "client_secret", client_secret.clone()),
            Self::Federated { client_id, audience, identity_tokens } => {
                let token = identity_tokens(audience.clone()).await.map_err(Error::Unusable)?;
                ("token-exchange", client_id, "jwt", token)
            }
        };
        let form = [("grant_type", "client_credentials"), ("client_id", client_id), (field, proof.expose_secret())];
        let request = http.request(Method::POST, &["v2", "oauth", endpoint]).form(&form);
        match http.send(request, &proof).await {
            Ok(reply) => reply.parse(),
            Err(Error::Rejected(reason) | Error::Forbidden(reason)) => Err(Error::Unauthorized(reason)),
            Err(error) => Err(error),
        }
    }
}
