//! The custom resources, the formats of tailport's Secrets, and the names of things.

pub mod access_secret;
mod backup;
pub mod certificate;
pub mod conditions;
#[allow(clippy::duplicated_attributes)]
mod connector;
pub mod dns_name;
mod egress_route;
pub mod gateway_api;
mod host_role;
mod identity;
pub mod names;
mod outages;
#[allow(clippy::duplicated_attributes)]
mod peer_relay;
#[allow(clippy::duplicated_attributes)]
mod proxy_class;
mod proxy_group;
mod proxy_report;
mod route;
mod service_monitor;
pub mod signing_keys;
#[allow(clippy::duplicated_attributes)] // each printcolumn repeats `type_`
mod tailnet_host;
#[cfg(test)]
mod tests;
mod unread;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use kube::CustomResourceExt;

pub use backup::Backup;
pub use connector::{
    Connector, ConnectorStatus, Learning, Router, RouterReport, RoutingRecord, SeenApprovals, SplitDns,
};
pub use egress_route::{EgressDevice, EgressRoute};
pub use host_role::HostRole;
pub use identity::{EngineState, Identity, StoredIdentity};
pub use outages::Outages;
pub use peer_relay::{PeerRelay, PeerRelayStatus, Relay, RelayEndpoint, RelayReport};
pub use proxy_class::{ContainerSettings, NodePorts, PodSettings, ProxyClass, ProxyClassSpec};
pub use proxy_group::{ControlServer, GroupDevice, GroupType, PortRange, ProxyGroup, ProxyGroupStatus, Tenant};
pub use proxy_report::{
    DialFailure, EgressReport, FullBuffer, Holder, InClusterPort, Login, MemoryShortage, Obstacle, Peers, ProxyReport,
    ServiceReport, TlsReport,
};
pub use route::FORMAT;
pub use service_monitor::ServiceMonitor;
pub use tailnet_host::{
    Egress, HostCertificate, HostService, KeyRecord, Rekey, ReplacedDevice, TailnetHost, TailnetHostSpec,
};
pub use unread::{Undecodable, Unread};

pub fn definitions() -> [CustomResourceDefinition; 5] {
    [Connector::crd(), PeerRelay::crd(), ProxyClass::crd(), ProxyGroup::crd(), TailnetHost::crd()].map(
        |mut definition| {
            let versions = definition.spec.versions.iter_mut();
            for schema in versions.filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut()) {
                use_known_formats(schema);
                if ["Connector", "PeerRelay", "ProxyGroup"].contains(&definition.spec.names.kind.as_str()) {
                    start_unobserved(schema);
                }
            }
            definition
        },
    )
}

/// Helm and Flux take an object without a status for ready, so a new one gets a status that is out of date.
fn start_unobserved(schema: &mut JSONSchemaProps) {
    if let Some(status) = schema.properties.as_mut().and_then(|properties| properties.get_mut("status")) {
        status.default = Some(JSON(serde_json::json!({"observedGeneration": -1})));
    }
}

/// The API server warns about Rust's unsigned formats at every apply.
fn use_known_formats(schema: &mut JSONSchemaProps) {
    if schema.format.as_ref().is_some_and(|format| format.starts_with("uint")) {
        schema.format = Some("int32".to_owned());
    }
    schema.properties.iter_mut().flat_map(|properties| properties.values_mut()).for_each(use_known_formats);
    if let Some(JSONSchemaPropsOrBool::Schema(value)) = &mut schema.additional_properties {
        use_known_formats(value);
    }
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        use_known_formats(item);
    }
}
