//! The ports of egress Services, as a group's status and its hosts store them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::Protocol;

/// One port of an egress Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EgressRoute {
    /// The Service, as namespace/name.
    pub service: String,
    /// The Service's port.
    pub service_port: u16,
    /// TCP or UDP.
    pub protocol: Protocol,
    /// The port on which the replicas listen for this route.
    pub listen_port: u16,
    /// A name or an address on the tailnet. With *, the caller names its destination by SOCKS5 or HTTP.
    pub target: String,
    /// Whether the target must be a Tailscale Service.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub target_is_service: bool,
    /// The target's port.
    pub target_port: u16,
    /// The namespaces whose pods may connect, besides the Service's own. A * stands for any caller. If the list is
    /// empty, a Service in the operator's namespace takes any caller, unless it has a device or the target *.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_from: Vec<String>,
    /// Set if the Service has a device of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<EgressDevice>,
    /// When the route was removed. Its listenPort is not reused for a while, because endpoints may still point to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_at: Option<Time>,
}

impl EgressRoute {
    pub const ANY_TARGET: &str = "*";
    pub const SERVICE_PREFIX: &str = "svc:";

    /// The target as the user wrote it.
    pub fn full_target(&self) -> String {
        format!("{}{}", if self.target_is_service { Self::SERVICE_PREFIX } else { "" }, self.target)
    }

    pub fn namespace(&self) -> &str {
        self.service.split('/').next().unwrap_or_default()
    }

    pub fn is_proxy(&self) -> bool {
        self.target == Self::ANY_TARGET
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EgressDevice {
    /// The name of its host.
    pub hostname: String,
    /// The device's tags.
    pub tags: Vec<String>,
    /// The device through which it reaches other addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_node: Option<String>,
}
