//! A Gateway's `spec.tls`.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Reference, Unknown};

/// Each costs the operator a watch.
pub const MAX_CONFIG_MAPS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GatewayTls {
    pub backend: BackendSide,
    pub frontend: Frontend,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BackendSide {
    pub client_certificate_ref: Option<Reference>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Frontend {
    pub default: PortTls,
    pub per_port: Vec<PerPort>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PerPort {
    pub port: u16,
    pub tls: PortTls,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortTls {
    pub validation: Option<ClientValidation>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ClientValidation {
    pub ca_certificate_refs: Vec<Reference>,
    pub mode: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl GatewayTls {
    pub fn validation_for(&self, port: u16) -> Option<&ClientValidation> {
        self.of_port(port).validation.as_ref()
    }

    pub fn validations(&self) -> impl Iterator<Item = &ClientValidation> {
        let ports = self.frontend.per_port.iter().map(|one| &one.tls);
        ports.chain([&self.frontend.default]).filter_map(|tls| tls.validation.as_ref())
    }

    /// The namespaces and names of the ConfigMaps with the clients' CAs. None if there are too many.
    pub fn config_maps<'a>(&'a self, namespace: &'a str) -> Option<BTreeSet<(&'a str, &'a str)>> {
        let references =
            self.validations().flat_map(|one| &one.ca_certificate_refs).filter(|one| one.is_core("ConfigMap"));
        let all: BTreeSet<_> = references.map(|one| (one.namespace_or(namespace), &*one.name)).collect();
        (all.len() <= MAX_CONFIG_MAPS).then_some(all)
    }

    /// The fields that tailport does not have, and that could be about this port's clients.
    pub fn unknown_for(&self, port: u16) -> impl Iterator<Item = &Unknown> {
        let of_validation = self.validation_for(port).map(|validation| &validation.unknown);
        [&self.unknown, &self.frontend.unknown, &self.of_port(port).unknown].into_iter().chain(of_validation)
    }

    fn of_port(&self, port: u16) -> &PortTls {
        self.frontend.per_port.iter().find(|one| one.port == port).map_or(&self.frontend.default, |one| &one.tls)
    }
}

impl ClientValidation {
    pub fn is_insecure(&self) -> bool {
        self.mode.as_deref() == Some("AllowInsecureFallback")
    }
}
