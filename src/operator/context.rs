//! What every controller has: the settings, and the means to write objects, Events and metrics.

use std::sync::Arc;

use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use kube::api::PostParams;
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource};

use super::metrics::Metrics;
use super::public::PublicPort;
use super::settings::Settings;
use crate::cluster::{self, Events, Object};
use crate::crd::names;
use crate::plan::devices::removal::Retention;
use crate::runtime::IdentityTokens;

pub struct Context<'a> {
    pub client: Client,
    pub settings: &'a Settings,
    pub metrics: &'a Metrics,
    pub public: &'a PublicPort,
    pub events: Events,
    pub retention: Retention,
}

impl<'a> Context<'a> {
    pub fn namespace(&self) -> &'a str {
        &self.settings.policy.namespace
    }

    /// The API for a kind, in the operator's namespace.
    pub fn api<K: Object + Resource<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), self.namespace())
    }

    /// Requests a new ServiceAccount token for each exchange. A projected volume would allow only one audience for the
    /// pod's life.
    pub fn identity_tokens(&self) -> IdentityTokens {
        let accounts = self.api::<ServiceAccount>();
        Arc::new(move |audience| {
            let accounts = accounts.clone();
            Box::pin(async move {
                let spec = TokenRequestSpec {
                    audiences: vec![audience],
                    expiration_seconds: Some(600),
                    bound_object_ref: None,
                };
                let request = TokenRequest { spec, ..TokenRequest::default() };
                let reply =
                    cluster::call(accounts.create_token_request(names::OPERATOR, &PostParams::default(), &request))
                        .await;
                let token = reply
                    .map_err(|error| format!("asking Kubernetes for an identity token: {error}"))?
                    .status
                    .map(|status| status.token);
                Ok(token.unwrap_or_default().into())
            })
        })
    }

    /// Creates or replaces a ConfigMap, in any namespace.
    pub async fn store(&self, config_map: &ConfigMap) -> Result<(), cluster::Error> {
        let api = Api::namespaced(self.client.clone(), config_map.metadata.namespace.as_deref().unwrap_or_default());
        cluster::store(&api, config_map).await.map(drop)
    }
}
