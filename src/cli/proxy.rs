//! The flags of `tailport proxy`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use kube::Config;

use super::{CommandResult, PodFlags, client, duration, period};
use crate::crd::{GroupType, names};
use crate::proxy::{self, Limits, Settings};
use crate::runtime;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub(super) pod: PodFlags,
    /// The operator's namespace
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    /// The pod's UID
    #[arg(long, env = "POD_UID")]
    pod_uid: String,
    /// The address at which the other replicas reach this one
    #[arg(long, env = "POD_IP")]
    pod_ip: IpAddr,
    /// The pod's address in each IP family. Egress listens on these, and on --pod-ip
    #[arg(long, env = "POD_IPS", value_delimiter = ',')]
    pod_ips: Vec<IpAddr>,
    /// The pod's node, for Services that prefer close endpoints
    #[arg(long, env = "NODE_NAME", default_value = "")]
    node_name: String,
    /// The ProxyGroup
    #[arg(long, env = "TAILPORT_GROUP")]
    group: String,
    /// The ProxyGroup's type
    #[arg(long, env = "TAILPORT_GROUP_TYPE", default_value = "ingress", value_parser = group_type)]
    group_type: GroupType,
    /// Whether the group publishes its hosts as Tailscale Services
    #[arg(long, env = "TAILPORT_SERVICES")]
    services: bool,
    /// The directory with tls.crt and tls.key, if an API server group has its own certificate
    #[arg(long, env = "TAILPORT_CERTIFICATE_DIR")]
    certificate_dir: Option<PathBuf>,
    /// Let egress use the tailnet's subnet routes
    #[arg(long, env = "TAILPORT_ACCEPT_ROUTES")]
    accept_routes: bool,
    /// The namespaces in which egress looks for its callers' pods. The default is all
    #[arg(long, env = "TAILPORT_WATCH_NAMESPACES", value_delimiter = ',')]
    watch_namespaces: Vec<String>,
    /// The control server's URL, if it is not Tailscale's
    #[arg(long, env = "TAILPORT_LOGIN_SERVER", default_value = "")]
    login_server: String,
    /// Additional CA certificates to trust, in PEM
    #[arg(long, env = "TAILPORT_CA", hide_env_values = true)]
    ca: Option<String>,
    /// Upload the devices' logs to Tailscale. A tailnet with network flow logs requires this
    #[arg(long, env = "TAILPORT_UPLOAD_LOGS")]
    upload_logs: bool,
    /// How long the other replicas wait before they take the hosts of a replica that does not renew its Lease
    #[arg(long, env = "TAILPORT_LEASE_DURATION", default_value = "8s", value_parser = period)]
    lease_duration: Duration,
    /// How long to keep serving hosts with open connections after SIGTERM
    #[arg(long, env = "TAILPORT_DRAIN", default_value = "20s", value_parser = duration)]
    drain: Duration,
    /// How long a host must be idle before it goes back to its preferred replica
    #[arg(long, env = "TAILPORT_REBALANCE_AFTER", default_value = "5m", value_parser = period)]
    rebalance_after: Duration,
    /// The longest outage that a connection always survives. A dead client or backend is dropped after twice this time
    #[arg(long, env = "TAILPORT_KEEPALIVE", default_value = "2m", value_parser = period)]
    keepalive: Duration,
    /// How long a UDP session may be idle before it ends
    #[arg(long, env = "TAILPORT_UDP_IDLE_TIMEOUT", default_value = "1m", value_parser = period)]
    udp_idle_timeout: Duration,
    /// The most TCP connections, and the most UDP sessions, that a host may have
    #[arg(long, env = "TAILPORT_MAX_CONNECTIONS_PER_HOST", default_value_t = 8192)]
    max_connections_per_host: usize,
    /// The most connections and sessions of all hosts together
    #[arg(long, env = "TAILPORT_MAX_CONNECTIONS", default_value_t = 32768)]
    max_connections: usize,
}

fn group_type(name: &str) -> Result<GroupType, &'static str> {
    GroupType::ALL.into_iter().find(|kind| kind.name() == name).ok_or("write ingress, egress or kube-apiserver")
}

impl Run {
    pub async fn run(self) -> CommandResult {
        let own = Config::infer().await?;
        let reader = |account: &str| {
            let mut config = own.clone();
            config.auth_info.impersonate = Some(format!("system:serviceaccount:{}:{account}", self.namespace));
            client::from_config(config)
        };
        let (pod_reader, endpoint_reader) = (reader(names::POD_READER)?, reader(names::ENDPOINT_READER)?);
        let settings = Settings {
            namespace: self.namespace,
            group: self.group,
            group_type: self.group_type,
            publishes_services: self.services,
            certificate_dir: self.certificate_dir,
            accept_routes: self.accept_routes,
            kubernetes: own,
            pod_reader,
            endpoint_reader,
            node_name: self.node_name,
            watch_namespaces: self.watch_namespaces.iter().map(|name| name.trim().to_ascii_lowercase()).collect(),
            pod_name: self.pod.name,
            pod_uid: self.pod_uid,
            pod_ip: self.pod_ip,
            pod_ips: self.pod_ips.into_iter().chain([self.pod_ip]).collect(),
            listen: self.pod.listen,
            login_server: self.login_server.trim().trim_end_matches('/').to_owned(),
            ca: self.ca,
            upload_logs: self.upload_logs,
            // A Lease holds whole seconds. Round down, so that the other replicas never use a shorter duration than
            // this one.
            lease_duration: Duration::from_secs(self.lease_duration.as_secs()),
            drain: self.drain,
            rebalance_after: self.rebalance_after,
            limits: Limits {
                per_host: self.max_connections_per_host,
                per_pod: self.max_connections,
                keepalive: self.keepalive.min(Duration::from_hours(9)), // the kernel's limit
                udp_idle: self.udp_idle_timeout,
            },
        };
        let (client, shutdown) = (client::in_pod().await?, runtime::shutdown_signal()?);
        let traffic_runtime = runtime::start("traffic")?;
        let outcome = proxy::run(client, settings, traffic_runtime.handle(), shutdown).await;
        // This waits for the open connections to write their log lines.
        tokio::task::block_in_place(|| drop(traffic_runtime));
        outcome?;
        Ok(ExitCode::SUCCESS)
    }
}
