//! PeerRelay, and what a TailnetHost stores for one.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "tailport.dev",
    version = "v1alpha1",
    kind = "PeerRelay",
    doc = "Relays traffic between devices that have no direct path. Each replica is a host of an ingress group.",
    category = "tailport",
    derive = "PartialEq",
    status = "PeerRelayStatus",
    printcolumn(name = "Endpoints", type_ = "string", json_path = ".status.endpoints[*].address"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct PeerRelaySpec {
    /// Each host's name is this, a dash and its number. The default is the PeerRelay's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname_prefix: Option<String>,
    /// The ingress group that runs the hosts. The default is the group named default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_group: Option<String>,
    /// The devices' tags. The default is the group's tags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// How many hosts relay. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 20))]
    pub replicas: Option<u8>,
    /// Each host's load balancer. In a group with static endpoints, there is one only if this is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<RelayService>,
    /// More addresses and ports at which clients reach the relay, such as the outside of a NAT.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20), inner(length(max = 100)))]
    pub static_endpoints: Vec<String>,
    /// For the AWS Load Balancer Controller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aws: Option<RelayAws>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RelayService {
    /// They replace the default annotations of the same names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// The load balancer's UDP port. The default is 41641.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub port: Option<u16>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RelayAws {
    /// One for each replica, in their order. The group's pods must run in the subnets' zone.
    #[serde(rename = "elasticIPs")]
    pub elastic_ips: Vec<ElasticIp>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ElasticIp {
    /// The Elastic IP, such as eipalloc-0123abcd.
    #[serde(rename = "allocationID")]
    pub allocation_id: String,
    /// A public subnet, such as subnet-0123abcd.
    #[serde(rename = "subnetID")]
    pub subnet_id: String,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerRelayStatus {
    /// The generation that this describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Where the relays tell clients to send.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<RelayEndpoint>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RelayEndpoint {
    /// The host's number.
    pub replica: u8,
    /// An IP address.
    pub address: String,
    /// A UDP port.
    pub port: u16,
}

/// The part of a TailnetHost's spec that comes from a PeerRelay. The host's `wireguardPort` and `staticEndpoints` are
/// then the relay's, since a relay needs no direct path of its own.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Relay {
    /// The PeerRelay's name.
    pub name: String,
    pub replica: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<RelayService>,
    /// Those that the PeerRelay lists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<String>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RelayReport {
    pub listening: bool,
    /// With the load balancer's name resolved.
    pub endpoints: Vec<String>,
}
