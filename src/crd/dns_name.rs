//! The names that a host has under its group's domains.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{TailnetHost, TailnetHostSpec};
use crate::model::port::{is_within, precision};
use crate::model::{Route, first_label};

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DnsName {
    /// A * at its start stands for one or more labels.
    pub name: String,
    /// The namespace that the name belongs to.
    pub namespace: String,
    /// Set if the host has the name only because it is called like that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub implied: bool,
    /// The names under a wildcard that belong to other namespaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<String>,
    /// When the name lost its last route. It stays with its namespace until deviceRetention has passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_at: Option<Time>,
}

impl DnsName {
    pub fn serves(&self, name: &str) -> bool {
        self.released_at.is_none()
            && is_within(name, &self.name)
            && !self.except.iter().any(|other| is_within(name, other))
    }
}

/// The domain that a name is, or is under. The longest wins.
pub fn domain_of<'a>(name: &str, domains: &'a [String]) -> Option<&'a String> {
    let includes =
        |domain: &&String| name.strip_suffix(*domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    domains.iter().filter(includes).max_by_key(|domain| domain.len())
}

/// The host that a name leads to. If one namespace has the name on several hosts, the oldest wins.
pub fn host_for<'a>(name: &str, hosts: impl Iterator<Item = &'a Arc<TailnetHost>>) -> Option<&'a Arc<TailnetHost>> {
    let fit = |host: &'a Arc<TailnetHost>| {
        let own = host.spec.dns_names.iter().filter(|own| own.serves(name));
        let age = std::cmp::Reverse((&host.metadata.creation_timestamp, &host.metadata.name));
        Some(((own.map(|own| precision(&own.name)).max()?, age), host))
    };
    hosts.filter(|host| host.is_claimed()).filter_map(fit).max_by_key(|(rank, _)| *rank).map(|(_, host)| host)
}

/// What decides for which names a tenant's host gets the group's certificate.
#[derive(Clone, Default, PartialEq)]
pub struct HostNames {
    pub hostname: String,
    pub domains: Vec<String>,
    pub owned: Vec<DnsName>,
}

impl HostNames {
    pub fn owns(&self, name: &str) -> bool {
        self.owned.iter().any(|own| own.serves(name))
    }

    /// Whether a name is the host's own under the first domain. It then stands for the short name, as the MagicDNS name does.
    pub fn is_implied(&self, name: &str) -> bool {
        self.owned.iter().any(|own| own.implied && own.serves(name))
    }

    pub fn gets_group_certificate(&self, name: &str) -> bool {
        if domain_of(name, &self.domains).is_some() { self.owns(name) } else { first_label(name) == self.hostname }
    }
}

impl TailnetHostSpec {
    pub fn names(&self) -> HostNames {
        HostNames { hostname: self.hostname.clone(), domains: self.domains.clone(), owned: self.dns_names.clone() }
    }

    pub fn active_names(&self) -> impl Iterator<Item = &DnsName> {
        self.dns_names.iter().filter(|name| name.released_at.is_none() && self.unclaimed_since.is_none())
    }

    pub fn is_name_server(&self) -> bool {
        self.routes.iter().any(Route::is_dns)
    }
}
