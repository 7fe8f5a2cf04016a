//! The namespaces that sources are read in.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Namespace;
use kube::core::NamespaceResourceScope;
use kube::{Client, Resource};

use super::{Cache, Object, Scope};

#[derive(Clone)]
pub struct WatchedNamespaces {
    /// The operator's namespace.
    pub own: String,
    /// Empty for the whole cluster.
    pub names: BTreeSet<String>,
    pub existing: Cache<Namespace>,
}

impl WatchedNamespaces {
    /// One scope for each watched namespace, or one for the whole cluster.
    pub fn scopes<K: Object + Resource<Scope = NamespaceResourceScope>>(&self, client: &Client) -> Vec<Scope<K>> {
        if self.names.is_empty() {
            return vec![Scope::cluster(client)];
        }
        self.names.iter().map(|name| self.scope(client, name)).collect()
    }

    /// If only some namespaces are watched, the operator's rights come from a Role in each, and go with it. So no
    /// other namespace than its own may hold up a cache.
    pub fn scope<K: Object + Resource<Scope = NamespaceResourceScope>>(
        &self,
        client: &Client,
        namespace: &str,
    ) -> Scope<K> {
        let scope = Scope::namespace(client, namespace);
        if self.names.is_empty() || namespace == self.own { scope } else { scope.optional(namespace, &self.existing) }
    }
}
