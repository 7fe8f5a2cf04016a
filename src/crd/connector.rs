//! Connector, and what a TailnetHost stores for one.

use std::collections::BTreeMap;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::TailnetHostSpec;
use crate::model::Audience;
use crate::model::subnet::Subnets;

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "tailport.dev",
    version = "v1alpha1",
    kind = "Connector",
    doc = "A subnet router, an exit node or an app connector, which runs as a host of an ingress group.",
    category = "tailport",
    derive = "PartialEq",
    status = "ConnectorStatus",
    printcolumn(name = "DNS name", type_ = "string", json_path = ".status.dnsName"),
    printcolumn(name = "Approved", type_ = "string", json_path = ".status.approved"),
    printcolumn(name = "Exit node", type_ = "boolean", json_path = ".spec.exitNode"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct ConnectorSpec {
    /// The host's name. The default is the Connector's name, followed by -connector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    /// The ingress group that runs the host. The default is the group named default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_group: Option<String>,
    /// The device's tags. The default is the group's tags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// Forwards TCP and UDP from the tailnet to some networks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnet_router: Option<SubnetRouter>,
    /// Whether clients may send their internet traffic through the host. The default is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_node: Option<bool>,
    /// Routes the domains that the tailnet's policy gives to the device's tags. It cannot be a subnet router or an exit
    /// node too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_connector: Option<AppConnector>,
    /// Whether the operator approves the routes through the API. If not, the tailnet's policy or an admin must.
    /// The default is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approve_routes: Option<bool>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SubnetRouter {
    /// IPv4, IPv6 and 4via6 prefixes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 500), inner(length(max = 100)))]
    pub advertise_routes: Vec<String>,
    /// Whether to advertise the cluster's Service ranges too, and make Services' DNS names resolve on the tailnet.
    /// The default is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_services: Option<bool>,
    /// Whether to route to the backends of HTTP routes, and of routes with an allow list. Clients can then get round
    /// those lists, and forge identity headers. The default is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub include_exposed: Option<bool>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AppConnector {
    /// Prefixes to advertise before any is learnt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 500), inner(length(max = 100)))]
    pub routes: Vec<String>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConnectorStatus {
    /// The generation that this describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The host's full name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_name: Option<String>,
    /// Its tailnet addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The routes that the device offers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub advertised_routes: Vec<String>,
    /// The routes that clients may use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approved_routes: Vec<String>,
    /// The routes that are not approved yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_routes: Vec<String>,
    /// How many routes an app connector has learnt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learnt_routes: Option<u32>,
    /// How many of the routes are approved, such as 2/3.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub approved: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

/// The part of a TailnetHost's spec that comes from a Connector.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Router {
    pub connector: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<String>,
    #[serde(default)]
    pub exit_node: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub app_connector: bool,
    /// Whether the operator approves the routes.
    #[serde(default)]
    pub approve: bool,
    /// The cluster's Service ranges, which the exit node does not open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub service_ranges: Vec<String>,
    /// The public addresses of the cluster's nodes and pods, which the exit node does not open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_ranges: Vec<String>,
    /// The ranges that are not routed to, by port. A * stands for all ports.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub closed: BTreeMap<String, Vec<String>>,
    /// Who may use the routes. If it is not set, the tailnet's policy alone decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<String>>,
    /// The entry that the tailnet's split DNS should have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns: Option<SplitDns>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SplitDns {
    pub domain: String,
    pub nameserver: String,
}

/// What the operator last saw of a device's approved routes. A route that then lost its approval was revoked.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SeenApprovals {
    /// The device that had the approvals.
    pub machine_key: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub approved: Vec<String>,
    /// The operator never approves these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub revoked: Vec<String>,
}

/// Which approvals and which split DNS entry are the operator's, and what an admin has revoked. The identity Secret has
/// this copy of the host's fields, so that it is retained, backed up and restored with the device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RoutingRecord {
    pub approved_routes: Vec<String>,
    pub seen_approvals: Option<SeenApprovals>,
    #[serde(rename = "splitDNS")]
    pub split_dns: Option<SplitDns>,
}

impl RoutingRecord {
    pub fn of(spec: &TailnetHostSpec) -> Option<Box<Self>> {
        let (approved_routes, seen_approvals) = (spec.approved_routes.clone(), spec.seen_approvals.clone());
        Some(Self { approved_routes, seen_approvals, split_dns: spec.split_dns.clone() })
            .filter(|record| *record != Self::default())
            .map(Box::new)
    }
}

impl SplitDns {
    pub fn is_served_by(&self, nameservers: &[String]) -> bool {
        nameservers.contains(&self.nameserver)
    }
}

impl Router {
    pub fn subnets(&self) -> Subnets {
        let parse = |all: &[String]| all.iter().filter_map(|one| one.parse::<IpNet>().ok()).collect();
        let list = |all: &Vec<String>| Audience::Only(all.iter().filter_map(|one| one.parse().ok()).collect());
        Subnets {
            routes: parse(&self.routes),
            exit_node: self.exit_node,
            learns: self.app_connector,
            service_ranges: parse(&self.service_ranges),
            cluster_ranges: parse(&self.cluster_ranges),
            closed: self.closed.iter().map(|(port, ranges)| (port.clone(), parse(ranges))).collect(),
            allow: self.allow.as_ref().map(list),
        }
    }

    pub fn advertised(&self) -> Vec<String> {
        self.subnets().advertised().map(|route| route.to_string()).collect()
    }
}

/// A proxy's report about the routes of a Connector's host.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RouterReport {
    pub advertised: Vec<String>,
    /// The routes for which the control server sends clients to this device.
    pub approved: Vec<String>,
    /// Whether the tailnet's split DNS has the entry that the spec asks for.
    pub has_dns: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learning: Option<Learning>,
}

/// What an app connector has learnt. The routes themselves are in its identity Secret.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Learning {
    /// How many domains the tailnet's policy gives to the device.
    pub domains: u32,
    pub routes: u32,
    /// How many of the routes clients do not get.
    pub waiting: u32,
    /// The last route that it refused to learn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
}
