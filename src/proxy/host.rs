//! Runs the hosts that this replica holds: their devices, their identity Secrets and their status.

mod backends;
mod certificate;
mod egress;
mod identity;
mod paths;
mod status;
mod task;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use k8s_openapi::api::core::v1::Secret;
use kube::Api;

pub use task::Host;

use super::engine::{Engine, Requests};
use super::forward::accept::Traffic;
use super::forward::api_server::ApiServer;
use super::lease_timer::LeaseTimer;
use super::settings::Settings;
use crate::crd::TailnetHost;

/// What the tasks of all hosts share.
pub struct Replica {
    pub settings: Settings,
    pub hosts: Api<TailnetHost>,
    pub secrets: Api<Secret>,
    pub lease: LeaseTimer,
    pub engine: Engine,
    pub requests: Requests,
    pub traffic: Arc<Traffic>,
    pub api_server: Option<Arc<ApiServer>>,
    /// Whether an egress replica's one host can carry traffic.
    pub egress_is_up: AtomicBool,
}
