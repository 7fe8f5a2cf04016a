//! A cache for one access token. The control server's client and Azure's both use it.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use secrecy::SecretString;
use tokio::sync::Mutex;
use tokio::time::Instant;

const MAX_LIFETIME: Duration = Duration::from_hours(24);

/// Returns a token that proves the operator's own identity to an audience.
pub type IdentityTokens = Arc<dyn Fn(String) -> BoxFuture<'static, Result<SecretString, String>> + Send + Sync>;

/// Holds the token, and the time to renew it.
#[derive(Default)]
pub struct TokenCache(Mutex<Option<(SecretString, Instant)>>);

impl TokenCache {
    /// `fetch` returns a new token and its lifetime. It runs only after three quarters of the last token's lifetime.
    pub async fn get<E>(
        &self,
        fetch: impl Future<Output = Result<(SecretString, Duration), E>>,
    ) -> Result<SecretString, E> {
        // The lock is held during the fetch, so that concurrent calls share one renewal.
        let mut current = self.0.lock().await;
        if let Some((token, _)) = current.as_ref().filter(|(_, renew_at)| Instant::now() < *renew_at) {
            return Ok(token.clone());
        }
        let (token, lifetime) = fetch.await?;
        *current = Some((token.clone(), Instant::now() + lifetime.min(MAX_LIFETIME) * 3 / 4));
        Ok(token)
    }

    /// Drops a token that the server no longer accepts.
    pub async fn discard(&self) {
        *self.0.lock().await = None;
    }
}
