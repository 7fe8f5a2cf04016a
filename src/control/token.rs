//! How the operator authenticates to the control server's API.

use secrecy::SecretString;

use crate::runtime::{IdentityTokens, TokenCache};

/// A way to get access tokens.
pub enum ClientGrant {
    OAuth { client_id: String, client_secret: SecretString },
    Federated { client_id: String, audience: String, identity_tokens: IdentityTokens },
}

pub enum Bearer {
    Fixed(SecretString),
    Granted(ClientGrant, TokenCache),
}

impl Bearer {
    pub fn granted(grant: ClientGrant) -> Self {
        Self::Granted(grant, TokenCache::default())
    }
}
