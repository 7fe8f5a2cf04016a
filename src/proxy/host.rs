//! Runs the hosts that this replica holds: their devices, their identity Secrets and their status.

mod backends;
mod certificates;
mod drops;
mod egress;
mod funnel;
mod identity;
mod in_cluster;
mod paths;
mod relay;
mod router;
mod services;
pub mod siblings;
mod status;
mod task;
mod unreachable;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

pub use task::Host;

use super::engine::{Engine, Requests};
use super::forward::accept::Traffic;
use super::forward::certificates::Certificates;
use super::forward::pods::Pods;
use super::lease_timer::LeaseTimer;
use super::settings::Settings;
use crate::cluster::Cache;
use crate::crd::TailnetHost;
use crate::model::{Listener, PortSpan, Protocol, Route};

/// What the tasks of all hosts share.
pub struct Replica {
    pub settings: Settings,
    pub hosts: Api<TailnetHost>,
    pub cache: Cache<TailnetHost>,
    pub secrets: Api<Secret>,
    pub pods: Arc<Pods>,
    pub lease: LeaseTimer,
    pub engine: Engine,
    pub requests: Requests,
    pub udp_drops: drops::UdpDrops,
    pub traffic: Arc<Traffic>,
    /// Runs all clients' connections. In the main runtime, a flood of requests would delay the Lease's renewal until
    /// every host has stopped.
    pub traffic_runtime: Handle,
    /// The key of the group's ACME account, once a host has needed it.
    pub acme_account: OnceCell<String>,
    /// For a replica that has a host of its own: whether that can carry traffic.
    pub device_is_up: AtomicBool,
}

/// Sets `Replica::device_is_up`, and clears it when dropped.
struct DeviceIsUp<'a>(&'a Replica);

impl DeviceIsUp<'_> {
    fn set(&self, is_up: bool) {
        self.0.device_is_up.store(is_up, Ordering::Relaxed);
    }
}

impl Drop for DeviceIsUp<'_> {
    fn drop(&mut self) {
        self.set(false);
    }
}

/// The TCP and the UDP ports to listen on. A port that needs a certificate stays closed until it has one.
fn open_ports(host: &TailnetHost, all: &Certificates) -> [Vec<PortSpan>; 2] {
    let with_certificate = certificates::ports_with_certificate(host, all);
    let is_ready = |route: &&Route| !route.needs_certificate() || with_certificate.contains(&route.key.listener.port);
    let open = host.spec.routes.iter().filter(|route| route.listens()).filter(is_ready).map(|route| route.key.listener);
    Protocol::ALL.map(|protocol| open.clone().filter(|one| one.protocol == protocol).map(Listener::span).collect())
}
