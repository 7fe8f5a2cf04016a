//! The flags of `tailport operator` and `tailport uninstall`.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::{Outcome, Pod, client, duration, period};
use crate::cluster::ElectionTiming;
use crate::crd::ControlServer;
use crate::model::{Hostname, Protocol, Tags, parse_label};
use crate::operator::{self, ConfigMapName, Process, Settings};
use crate::plan::routes::Policy;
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
    /// The longest time between two passes of a loop
    #[arg(long, env = "TAILPORT_RESYNC_PERIOD", default_value = "1m", value_parser = period)]
    resync_period: Duration,
    /// The proxies' image, resources and environment
    #[arg(long, env = "TAILPORT_PROXY_TEMPLATE", value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<ProxyTemplate>(json))]
    proxy_template: ProxyTemplate,
}

impl Installation {
    fn settings(self) -> Result<Settings, String> {
        let namespaces = self.watch_namespaces.iter().filter(|namespace| !namespace.trim().is_empty());
        let mut watch_namespaces: BTreeSet<_> =
            namespaces.map(|name| parse_label("namespace", name)).collect::<Result<_, _>>()?;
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
        let parse = |text: &str| {
            let (namespace, name) = text.split_once('/').unwrap_or((&self.namespace, text));
            let labels: Result<Vec<_>, _> = name.split('.').map(|label| parse_label("ConfigMap name", label)).collect();
            Ok(ConfigMapName { namespace: parse_label("namespace", namespace)?, name: labels?.join(".") })
        };
        let given = Protocol::ALL.into_iter().zip(names).filter(|(_, text)| !text.trim().is_empty());
        given.map(|(protocol, text)| parse(text).map(|name| (protocol, name))).collect()
    }
}
