//! The proxy's settings, from its flags.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use kube::{Client, Config};

use crate::crd::GroupType;

pub struct Settings {
    pub namespace: String,
    pub group: String,
    pub group_type: GroupType,
    pub publishes_services: bool,
    pub certificate_dir: Option<PathBuf>,
    pub accept_routes: bool,
    /// The Kubernetes API server that an API server group forwards requests to.
    pub kubernetes: Config,
    /// A replica that serves pods may read pods with this.
    pub pod_reader: Client,
    /// An ingress replica may read EndpointSlices with this.
    pub endpoint_reader: Client,
    pub node_name: String,
    /// Empty for all.
    pub watch_namespaces: BTreeSet<String>,
    pub pod_name: String,
    pub pod_uid: String,
    pub pod_ip: IpAddr,
    /// One for each IP family.
    pub pod_ips: BTreeSet<IpAddr>,
    pub listen: SocketAddr,
    pub login_server: String,
    pub ca: Option<String>,
    pub upload_logs: bool,
    pub lease_duration: Duration,
    pub drain: Duration,
    pub rebalance_after: Duration,
    pub limits: Limits,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// A host may have this many TCP connections, and as many UDP sessions.
    pub per_host: usize,
    pub per_pod: usize,
    pub keepalive: Duration,
    pub udp_idle: Duration,
}

impl Settings {
    /// Whether the replica has a device that no other replica runs.
    pub fn has_own_host(&self) -> bool {
        self.group_type == GroupType::Egress || self.publishes_services
    }
}
