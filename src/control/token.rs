//! How the operator authenticates to the control server's API.

use secrecy::SecretString;

use crate::runtime::{IdentityTokens, TokenCache};

/// A way to get access tokens.
pub enum Grant {
    OAuth { client_id: String, client_secret: SecretString },
    Federated { client_id: String, audience: String, identity_tokens: IdentityTokens },
}

pub enum Bearer {
    Fixed(SecretString),
    Granted(Grant, TokenCache),
}

impl Bearer {
    pub fn granted(grant: Grant) -> Self {
        Self::Granted(grant, TokenCache::default())
    }
}
