//! Access tokens for Resource Manager.
//!
//! The `azure_identity` crate is not used. For workload identity it needs a token file, and therefore a webhook. It
//! also refuses a sign-in host without TLS, which the tests use. The three requests are short enough to write here.

use std::time::Duration;

use reqwest::{Client, RequestBuilder};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::settings::url_of;
use super::{Error, LoginMethod, Settings, checked};
use crate::runtime::{IdentityTokens, TokenCache};

const ASSERTION_AUDIENCE: &str = "api://AzureADTokenExchange";

pub struct Tokens {
    http: Client,
    settings: Settings,
    identity: IdentityTokens,
    cache: TokenCache,
}

impl Tokens {
    pub fn new(http: Client, settings: Settings, identity: IdentityTokens) -> Self {
        Self { http, settings, identity, cache: TokenCache::default() }
    }

    pub async fn discard(&self) {
        self.cache.discard().await;
    }

    pub async fn current(&self) -> Result<SecretString, Error> {
        self.cache.get(self.fetch()).await
    }

    async fn fetch(&self) -> Result<(SecretString, Duration), Error> {
        let request = self.request().await.map_err(Error::Failed)?;
        let reply: Value = checked(request.send().await?).await?.json().await?;
        let token = SecretString::from(
            reply["access_token"].as_str().ok_or_else(|| Error::Failed("the sign-in gave no token".to_owned()))?,
        );
        // The metadata service sends its numbers as strings.
        let lifetime = reply["expires_in"].as_u64().or_else(|| reply["expires_in"].as_str()?.parse().ok()).unwrap_or(0);
        Ok((token, Duration::from_secs(lifetime)))
    }

    async fn request(&self) -> Result<RequestBuilder, String> {
        let Settings { tenant_id, client_id, resource_manager_endpoint: manager, .. } = &self.settings;
        let (kind, field, credential) = match self.settings.method() {
            LoginMethod::ClientSecret => (None, "client_secret", self.settings.client_secret.clone()),
            LoginMethod::WorkloadIdentity => {
                let kind = ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer");
                (Some(kind), "client_assertion", (self.identity)(ASSERTION_AUDIENCE.to_owned()).await?)
            }
            LoginMethod::ManagedIdentity | LoginMethod::Auto => {
                let url = url_of(&self.settings.metadata_endpoint, &["metadata", "identity", "oauth2", "token"])?;
                // azure.json may name the identity by its resource id.
                let identity = if client_id.starts_with('/') { "msi_res_id" } else { "client_id" };
                let query =
                    [("api-version", "2018-02-01"), ("resource", &format!("{manager}/")), (identity, client_id)];
                let query: Vec<_> = query.into_iter().filter(|(_, value)| !value.is_empty()).collect();
                return Ok(self.http.get(url).header("Metadata", "true").query(&query));
            }
        };
        if tenant_id.is_empty() || client_id.is_empty() {
            return Err("this way to sign in needs azure.tenantId and azure.clientId".to_owned());
        }
        let scope = format!("{manager}/.default");
        let form = [
            ("grant_type", "client_credentials"),
            ("client_id", client_id),
            ("scope", &scope),
            (field, credential.expose_secret()),
        ];
        let url = url_of(&self.settings.authority_host, &[tenant_id, "oauth2", "v2.0", "token"])?;
        Ok(self.http.post(url).form(&form.into_iter().chain(kind).collect::<Vec<_>>()))
    }
}
