//! The flags of `tailport operator` and `tailport uninstall`.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::{Outcome, Pod, client, duration, period};
use crate::cluster::ElectionTiming;
use crate::crd::ControlServer;
use crate::model::{Hostname, Protocol, Tags, parse_dns_name, parse_label};
use crate::operator::{self, Account, AzureSettings, ConfigMapName, EdgeSettings, Process, Settings};
use crate::plan::routes::Policy;
use crate::plan::routes::admission::Labels;
use crate::plan::security_rules::Sources;
use crate::plan::workload::ProxyTemplate;
use crate::runtime;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pod: Pod,
    #[command(flatten)]
    installation: Installation,
    /// How long a standby waits for a silent leader
    #[arg(long, env = "TAILPORT_LEADER_LEASE_DURATION", default_value = "15s", value_parser = period)]
    leader_lease_duration: Duration,
    /// How long a leader carries on without renewing
    #[arg(long, env = "TAILPORT_LEADER_RENEW_DEADLINE", default_value = "10s", value_parser = period)]
    leader_renew_deadline: Duration,
    /// The pause between tries to take or renew the Lease
    #[arg(long, env = "TAILPORT_LEADER_RETRY_PERIOD", default_value = "2s", value_parser = period)]
    leader_retry_period: Duration,
}

impl Run {
    pub async fn run(self) -> Outcome {
        let election = ElectionTiming {
            lease_duration: self.leader_lease_duration,
            renew_deadline: self.leader_renew_deadline,
            retry_period: self.leader_retry_period,
        };
        if election.lease_duration <= election.renew_deadline || election.renew_deadline <= election.retry_period {
            return Err(
                "leader election needs leaseDuration > renewDeadline > retryPeriod, or two could lead at once".into()
            );
        }
        let process = Process { pod_name: self.pod.pod_name, listen: self.pod.listen, election };
        Ok(operator::run(client().await?, self.installation.settings()?, process, runtime::shutdown_signal()?).await?)
    }
}

#[derive(Args)]
pub struct Uninstall {
    #[command(flatten)]
    installation: Installation,
    /// What becomes of the devices and their identity Secrets
    #[arg(long, default_value = "delete")]
    devices: Devices,
    /// How long to try to delete them
    #[arg(long, default_value = "1m", value_parser = period)]
    timeout: Duration,
}

#[derive(Clone, PartialEq, ValueEnum)]
enum Devices {
    Delete,
    Retain,
}

impl Uninstall {
    pub async fn run(self) -> Outcome {
        Ok(operator::uninstall(
            client().await?,
            self.installation.settings()?,
            self.devices == Devices::Delete,
            self.timeout,
        )
        .await?)
    }
}

#[derive(Args)]
#[expect(clippy::struct_excessive_bools)] // they are flags
struct Installation {
    /// The operator's namespace
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    /// The main ConfigMap of TCP routes
    #[arg(long, env = "TCP_SERVICES_CONFIGMAP", value_name = "[NAMESPACE/]NAME", default_value = "tcp-services")]
    tcp_services_configmap: String,
    /// The main ConfigMap of UDP routes
    #[arg(long, env = "UDP_SERVICES_CONFIGMAP", value_name = "[NAMESPACE/]NAME", default_value = "udp-services")]
    udp_services_configmap: String,
    /// The host of routes that name none
    #[arg(long, env = "TAILPORT_SHARED_HOSTNAME", default_value = "cluster")]
    shared_hostname: Hostname,
    /// The tags of groups that name none
    #[arg(long, env = "TAILPORT_DEFAULT_TAGS", default_value = "tag:k8s")]
    default_tags: Tags,
    /// The control server's URL, if it is not Tailscale's
    #[arg(long, env = "TAILPORT_LOGIN_SERVER", default_value = "")]
    login_server: String,
    /// The base of its API, where that differs
    #[arg(long, env = "TAILPORT_API_URL", default_value = "")]
    api_url: String,
    /// The Secret with the credentials
    #[arg(long, env = "TAILPORT_CREDENTIALS_SECRET", default_value = "tailport-credentials")]
    credentials_secret: String,
    /// How long a host that nothing claims keeps its device
    #[arg(long, env = "TAILPORT_DEVICE_RETENTION", default_value = "10m", value_parser = duration)]
    device_retention: Duration,
    /// Let a host of the main ConfigMaps delete an offline device that has its name and tags
    #[arg(long, env = "TAILPORT_RECLAIM_NAMES")]
    reclaim_names: bool,
    /// How long that device must have been offline
    #[arg(long, env = "TAILPORT_RECLAIM_AFTER", default_value = "1h", value_parser = period)]
    reclaim_after: Duration,
    /// Watch only these namespaces, and the operator's
    #[arg(long, env = "TAILPORT_WATCH_NAMESPACES", value_delimiter = ',')]
    watch_namespaces: Vec<String>,
    /// Read annotations with tunack's prefix too
    #[arg(long, env = "TAILPORT_COMPAT_TUNACK")]
    compat_tunack: bool,
    /// Keep the tcp-service annotations as lines in this ConfigMap
    #[arg(long, env = "TAILPORT_MIRROR_TCP", value_name = "[NAMESPACE/]NAME", default_value = "")]
    mirror_tcp: String,
    /// Keep the udp-service annotations as lines in this ConfigMap
    #[arg(long, env = "TAILPORT_MIRROR_UDP", value_name = "[NAMESPACE/]NAME", default_value = "")]
    mirror_udp: String,
    /// Create those ConfigMaps if they are missing
    #[arg(long, env = "TAILPORT_MIRROR_CREATE")]
    mirror_create: bool,
    /// The ProxyClass of groups that name none
    #[arg(long, env = "TAILPORT_DEFAULT_PROXY_CLASS", default_value = "")]
    default_proxy_class: String,
    /// Run API server groups in auth mode. The chart grants the right that they need
    #[arg(long, env = "TAILPORT_ALLOW_IMPERSONATION")]
    allow_impersonation: bool,
    /// The ConfigMap of records for CoreDNS
    #[arg(long, env = "TAILPORT_DNS_CONFIGMAP", value_name = "[NAMESPACE/]NAME", default_value = "tailport-hosts")]
    dns_configmap: String,
    /// The namespaces, besides the operator's, whose egress Services get a record
    #[arg(long, env = "TAILPORT_DNS_TRUSTED_NAMESPACES", value_delimiter = ',')]
    dns_trusted_namespaces: Vec<String>,
    /// Keep an egress Service and a record for each edge node
    #[arg(long, env = "TAILPORT_EDGE_NODES")]
    edge_nodes: bool,
    /// The labels of edge nodes
    #[arg(long, env = "TAILPORT_EDGE_SELECTOR", value_name = "KEY=VALUE,...", default_value = "tailport.dev/edge=true", value_parser = labels)]
    edge_selector: Labels,
    /// The egress group that reaches them
    #[arg(long, env = "TAILPORT_EDGE_PROXY_GROUP", default_value = "")]
    edge_proxy_group: String,
    /// Keep rules in an Azure network security group, which these settings name
    #[arg(long, env = "TAILPORT_AZURE", value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Account>(json))]
    azure: Option<Account>,
    /// The labels of the pods that get a rule
    #[arg(long, env = "TAILPORT_AZURE_POD_SELECTOR", value_name = "KEY=VALUE,...", default_value = "updateNSG=true")]
    azure_pod_selector: String,
    /// Whom the rules let in
    #[arg(long, env = "TAILPORT_AZURE_SOURCE_PREFIXES", value_name = "CIDR,...", default_value = "*")]
    azure_source_prefixes: Sources,
    /// The longest time between two passes of a loop
    #[arg(long, env = "TAILPORT_RESYNC_PERIOD", default_value = "1m", value_parser = period)]
    resync_period: Duration,
    /// The proxies' image, resources and environment
    #[arg(long, env = "TAILPORT_PROXY_TEMPLATE", value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<ProxyTemplate>(json))]
    proxy_template: ProxyTemplate,
}

impl Installation {
    fn settings(self) -> Result<Settings, String> {
        let mut watch_namespaces = namespaces(&self.watch_namespaces)?;
        if !watch_namespaces.is_empty() {
            watch_namespaces.insert(self.namespace.clone());
        }
        let mirrors = self.config_maps([&self.mirror_tcp, &self.mirror_udp])?;
        if matches!(&mirrors[..], [(_, tcp), (_, udp)] if tcp == udp) {
            return Err("mirror.tcp and mirror.udp name one ConfigMap; give each its own".to_owned());
        }
        Ok(Settings {
            main_config_maps: self.config_maps([&self.tcp_services_configmap, &self.udp_services_configmap])?,
            chart_config_maps: self.config_maps(["tailport-tcp-services", "tailport-udp-services"])?,
            mirrors,
            create_mirrors: self.mirror_create,
            watch_namespaces,
            tunack: self.compat_tunack,
            default_class: given(&self.default_proxy_class),
            allow_impersonation: self.allow_impersonation,
            dns_config_map: self.config_map(&self.dns_configmap)?,
            dns_namespaces: namespaces(&self.dns_trusted_namespaces)?
                .into_iter()
                .chain([self.namespace.clone()])
                .collect(),
            edge: self
                .edge_nodes
                .then(|| EdgeSettings { labels: self.edge_selector, group: given(&self.edge_proxy_group) }),
            azure: self.azure.map(|account| AzureSettings {
                account,
                pods: self.azure_pod_selector,
                sources: self.azure_source_prefixes,
            }),
            device_retention: self.device_retention,
            reclaim_after: self.reclaim_names.then_some(self.reclaim_after),
            resync: self.resync_period,
            proxy: self.proxy_template,
            policy: Policy {
                namespace: self.namespace,
                shared_host: self.shared_hostname,
                default_tags: self.default_tags,
                control_server: ControlServer {
                    login_server: self.login_server.trim().to_owned(),
                    api_url: self.api_url.trim().to_owned(),
                    credentials_secret: self.credentials_secret.trim().to_owned(),
                },
            },
        })
    }

    /// From a name for TCP and one for UDP. An empty name is no ConfigMap.
    fn config_maps(&self, names: [&str; 2]) -> Result<Vec<(Protocol, ConfigMapName)>, String> {
        let present = Protocol::ALL.into_iter().zip(names).filter(|(_, text)| given(text).is_some());
        present.map(|(protocol, text)| self.config_map(text).map(|name| (protocol, name))).collect()
    }

    fn config_map(&self, text: &str) -> Result<ConfigMapName, String> {
        let (namespace, name) = text.split_once('/').unwrap_or((&self.namespace, text));
        Ok(ConfigMapName {
            namespace: parse_label("namespace", namespace)?,
            name: parse_dns_name("ConfigMap name", name)?,
        })
    }
}

/// The chart sets every variable, so a blank one counts as absent.
fn given(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn namespaces(names: &[String]) -> Result<BTreeSet<String>, String> {
    names.iter().filter_map(|name| given(name)).map(|name| parse_label("namespace", &name)).collect()
}

fn labels(selector: &str) -> Result<Labels, String> {
    let pair = |term: &str| term.split_once('=').and_then(|(key, value)| Some((given(key)?, value.trim().to_owned())));
    selector
        .split(',')
        .map(|term| pair(term).ok_or_else(|| "write key=value, with commas between several".to_owned()))
        .collect()
}
