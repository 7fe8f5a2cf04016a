//! TailnetHost, the only interface between the operator and the proxies.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::access_secret::HostSecret;
use super::dns_name::DnsName;
use super::{
    ControlServer, EgressRoute, Holder, Login, ProxyReport, Relay, Router, SeenApprovals, SplitDns, conditions, names,
    route,
};
use crate::model::guard::Guard;
use crate::model::{Route, RouteKey, SecretRef};

/// Only the operator writes the spec. A proxy can write any part of the status, so every field that limits or
/// authorises the operator's actions is in the spec.
#[derive(CustomResource, JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "tailport.dev",
    version = "v1alpha1",
    kind = "TailnetHost",
    doc = "A name on a tailnet, and its routes. The operator makes these from ConfigMaps, Services, Ingresses, Gateways and Connectors.",
    namespaced,
    shortname = "th",
    category = "tailport",
    derive = "PartialEq",
    status = "TailnetHostStatus",
    printcolumn(name = "DNS name", type_ = "string", json_path = ".status.proxy.dnsName"),
    printcolumn(name = "Address", type_ = "string", json_path = ".status.proxy.addresses[0]"),
    printcolumn(name = "Ports", type_ = "string", json_path = ".status.ports"),
    printcolumn(name = "Replica", type_ = "string", json_path = ".status.proxy.holder.replica"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[allow(clippy::duplicated_attributes)] // several columns have one type
#[allow(clippy::struct_excessive_bools)] // they are independent fields
pub struct TailnetHostSpec {
    /// The name that the host asks the tailnet for.
    pub hostname: String,
    /// The ProxyGroup that runs the host.
    pub group: String,
    pub tags: Vec<String>,
    /// The namespace that the host belongs to.
    pub owner: String,
    /// Whether a main ConfigMap claims the host.
    #[serde(default)]
    pub main: bool,
    /// Whether a main ConfigMap has handed the host over to its owner. The owner may then use an identity of another
    /// namespace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub handed_over: bool,
    /// Set if the host is not on the installation's tailnet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_server: Option<ControlServer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "route")]
    #[schemars(with = "Vec<route::StoredRoute>")]
    pub routes: Vec<Route>,
    /// The restricted paths that the routes do not have themselves: those of refused rules, and those on other hosts.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "route::read_guards")]
    #[schemars(schema_with = "route::any_objects")]
    pub guards: Vec<Guard>,
    /// The TLS Secrets of the routes and of the group. Their keys are in copies that only the group's pods can read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub certificates: Vec<HostCertificate>,
    /// The Secrets with the passwords and CAs that the routes check callers against. They have copies too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<HostSecret>,
    /// The valid domains of the host's group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub domains: Vec<String>,
    /// The host's names under those domains.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns_names: Vec<DnsName>,
    /// The TailnetHost whose device this host takes over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// The TailnetHosts whose device this host took over, and when. Their names stay with its namespace for the retention.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former_names: BTreeMap<String, Time>,
    /// Set once another host has taken over the device.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub renamed: bool,
    /// Set for the host of an egress replica, or of an egress Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress: Option<Egress>,
    /// Set for a host that is a Tailscale Service, and has no device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<HostService>,
    /// Set for the device on which this replica serves its group's Tailscale Services.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    /// Set if the host is deleted without retention, so that its name can change between a device and a Service.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub republish: bool,
    /// Set for the host of a Connector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub router: Option<Router>,
    /// Set for a host of a PeerRelay.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relay: Option<Relay>,
    /// The routes that the operator has approved. It withdraws no other approval.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approved_routes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen_approvals: Option<SeenApprovals>,
    /// The entry that the operator has added to the tailnet's split DNS. It removes no other entry. The domain *
    /// stands for all entries with this name server.
    #[serde(rename = "splitDNS", skip_serializing_if = "Option::is_none")]
    pub split_dns: Option<SplitDns>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wireguard_port: Option<u16>,
    /// Addresses and ports that the host advertises to its peers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub static_endpoints: Vec<String>,
    /// When the host lost its last claim. The host is deleted when deviceRetention has passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unclaimed_since: Option<Time>,
    /// Why an unclaimed host does not count as removed. While this is set, deviceRetention does not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_because: Option<String>,
    /// The objects whose routes an unclaimed host had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_sources: Vec<String>,
    /// Set if an unclaimed host is deleted now, because its group has too many in retention.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub evicted: bool,
    /// Asks the proxy to log the device out, because there is no API to delete it with.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub log_out: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<KeyRecord>,
    /// The device that has the host's machine key.
    #[serde(rename = "deviceID", skip_serializing_if = "Option::is_none")]
    pub device_id: Option<String>,
    /// For an egress host or one that pods can use, the tailnet's MagicDNS domain. Only names in it get a record in the cluster's DNS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// When the identity Secret was found missing or damaged. A proxy that still runs the identity writes it back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity_missing_since: Option<Time>,
    /// Devices that a restored identity has replaced. Each is deleted when deviceRetention has passed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced_devices: Vec<ReplacedDevice>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostService {
    /// Whether other installations may serve it too.
    #[serde(default)]
    pub shared: bool,
    /// Set while this installation owns the Service. Only then do the replicas advertise it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The replicas' devices that have been approved for it. The operator approves none of them again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approved_devices: Vec<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostCertificate {
    pub namespace: String,
    pub secret_name: String,
    /// Whether this is the group's certificate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub of_group: bool,
    /// Identifies the certificate to serve. It is absent if there is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// Those of the routes' names that it is served for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub covers: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl HostCertificate {
    pub fn secret(&self) -> SecretRef {
        SecretRef { namespace: self.namespace.clone(), name: self.secret_name.clone() }
    }

    /// Whether the operator has not read the Secret yet.
    pub fn is_pending(&self) -> bool {
        self.digest.is_none() && self.problem.is_none()
    }

    /// Whether the route may be served with this certificate.
    pub fn is_for(&self, route: &Route) -> bool {
        let is_named = |secret: &SecretRef| secret.namespace == self.namespace && secret.name == self.secret_name;
        route.tls().is_some() && (self.of_group || route.spec.secrets().any(is_named))
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplacedDevice {
    pub id: String,
    pub machine_key: String,
    pub since: Time,
}

/// The values of the annotation with which a user asks for a new identity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rekey {
    /// Always delete the device, and create a new one.
    Always,
    /// Create a new device only if the control server reports that the old one does not exist.
    IfMissing,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Egress {
    /// The only replica that may run the host. It is empty for the host of a Service, which any replica may run.
    pub replica: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<EgressRoute>,
}

/// The host's latest auth key. The key itself is in the identity Secret until it is used.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeyRecord {
    /// Rises with each new key, so that a report about an old key can be recognised.
    pub generation: u32,
    /// The public machine key. Only a device with this key belongs to the host.
    pub machine_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issued_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    /// When the group's key rate limiter is full again, as of this host's last new key. A restarted operator resumes
    /// from this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limiter_full_at: Option<Time>,
    /// A digest of the credentials that created the key or last saw the device. Other credentials may be for another
    /// tailnet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<String>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TailnetHostStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// A summary of the routes' ports.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ports: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<ProxyReport>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

impl TailnetHostSpec {
    /// The TCP ports that pods may use.
    pub fn in_cluster_ports(&self) -> BTreeSet<u16> {
        self.routes.iter().filter(|route| route.spec.in_cluster).map(|route| route.key.listener.port).collect()
    }

    pub fn route(&self, key: &RouteKey) -> Option<&Route> {
        self.routes.get(self.routes.binary_search_by(|route| route.key.cmp(key)).ok()?)
    }
}

impl TailnetHost {
    pub fn is_claimed(&self) -> bool {
        self.spec.unclaimed_since.is_none()
    }

    /// The only replica that may run the host, if there is one.
    pub fn own_replica(&self) -> Option<&String> {
        self.spec.role().own_replica()
    }

    /// The addresses of a Tailscale Service that the replicas should advertise. Empty for any other host.
    pub fn service_addresses(&self) -> &[String] {
        self.spec.role().service().filter(|_| self.is_claimed()).map_or(&[], |service| &service.addresses)
    }

    pub fn is_ready(&self) -> bool {
        conditions::get(self.conditions(), conditions::READY).is_some_and(|condition| condition.is_true)
    }

    /// Whether the device must remain when the host is deleted, so that another program or host can run it.
    pub fn hands_device_over(&self) -> bool {
        self.spec.renamed || self.annotations().contains_key(names::KEEP_DEVICE)
    }

    /// Parses the rekey annotation. The error is the invalid value.
    pub fn rekey_request(&self) -> Result<Option<Rekey>, &str> {
        let value = self.annotations().get(names::REKEY).map_or("", |value| value.trim());
        match value.to_ascii_lowercase().as_str() {
            "" | "false" => Ok(None),
            "true" => Ok(Some(Rekey::Always)),
            "if-missing" => Ok(Some(Rekey::IfMissing)),
            _ => Err(value),
        }
    }

    /// Whether the user has marked the host as removed. That overrides every reason to keep it.
    pub fn is_marked_removed(&self) -> bool {
        self.annotations().get(names::REMOVE).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
    }

    /// The spec for this host when nothing claims it. The retention starts when `kept_because` becomes None.
    pub fn unclaimed_spec(&self, kept_because: Option<String>, now: Timestamp) -> TailnetHostSpec {
        let egress = self.spec.egress.clone().map(|egress| Egress { routes: Vec::new(), ..egress });
        let unclaimed_since = match &self.spec.unclaimed_since {
            Some(since) if kept_because.is_some() || self.spec.kept_because.is_none() => Some(since.clone()),
            _ => Some(Time(now)),
        };
        let sources = self.spec.routes.iter().map(|route| route.source.to_string());
        let of_egress = self.spec.egress.iter().filter(|it| it.replica.is_empty()).flat_map(|egress| &egress.routes);
        let sources = sources.chain(of_egress.map(|route| format!("Service {}", route.service)));
        let sources: BTreeSet<_> = sources.chain(self.spec.former_sources.iter().cloned()).collect();
        let (routes, guards, certificates) = Default::default();
        TailnetHostSpec {
            former_sources: Vec::from_iter(sources),
            routes,
            guards,
            certificates,
            egress,
            router: None,
            relay: None,
            unclaimed_since,
            kept_because,
            ..self.spec.clone()
        }
    }

    pub fn route(&self, key: &RouteKey) -> Option<&Route> {
        self.spec.route(key)
    }

    pub fn machine_key(&self) -> Option<&str> {
        self.spec.key.as_ref().map(|key| key.machine_key.as_str())
    }

    pub fn report(&self) -> Option<&ProxyReport> {
        self.status.as_ref()?.proxy.as_ref()
    }

    pub fn holder(&self) -> Option<&Holder> {
        self.report()?.holder.as_ref()
    }

    /// The login state, if the proxy has reported one for the current key.
    pub fn login(&self) -> Option<Login> {
        let generation = self.spec.key.as_ref().map(|key| key.generation);
        self.report().filter(|report| report.key_generation == generation).map(|report| report.login)
    }

    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}
