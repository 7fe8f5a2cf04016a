//! The results that controllers pass to each other. Each is a channel, which can wake a controller as a cache does.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::watch;

use crate::crd::conditions::Condition;
use crate::crd::{Router, TailnetHost};
use crate::model::{Fault, Problem, RouteKey};
use crate::plan::routes::backend::ServiceKey;
use crate::plan::routes::{Grant, gateway};
use crate::plan::status::connector::Routing;

#[derive(Default)]
pub struct Results {
    /// None until the routes controller has made a plan.
    pub routes: watch::Sender<Option<Arc<RoutesResult>>>,
    /// Each egress Service's condition, by the Service's UID. None until the egress controller has made a plan.
    pub egress: watch::Sender<Option<Arc<BTreeMap<String, Condition>>>>,
    /// By `ControlServer::tailnet`.
    pub tailnets: watch::Sender<BTreeMap<String, TailnetStatus>>,
}

#[derive(Default, PartialEq)]
pub struct RoutesResult {
    pub granted: Vec<Grant>,
    pub problems: Vec<Problem>,
    pub gateway_api: gateway::Outcome,
    /// What each Connector was planned from, and what it got. By the Connector's UID.
    pub connectors: BTreeMap<String, PlannedConnector>,
    /// The generation that each PeerRelay was planned from, by its UID.
    pub peer_relays: BTreeMap<String, Option<i64>>,
    /// The hosts that no source asks for any more. A host's own spec may be older than the sources.
    pub removed: BTreeSet<String>,
    pub with_hand_written_slices: BTreeSet<ServiceKey>,
}

#[derive(PartialEq)]
pub struct PlannedConnector {
    pub generation: Option<i64>,
    /// The TailnetHost's name, and its part of the spec.
    pub host: Option<(String, Router)>,
}

/// One source's open routes and problems.
#[derive(Default)]
pub struct Exposure<'a> {
    pub routes: Vec<(&'a TailnetHost, &'a RouteKey)>,
    pub problems: Vec<&'a Problem>,
}

impl RoutesResult {
    /// By the source's UID.
    pub fn exposures<'a>(&'a self, hosts: &'a BTreeMap<String, Arc<TailnetHost>>) -> HashMap<&'a str, Exposure<'a>> {
        let mut exposures = HashMap::<&str, Exposure>::new();
        for grant in &self.granted {
            let route = hosts.get(&grant.host).map(|host| (&**host, &grant.route));
            exposures.entry(&grant.source.uid).or_default().routes.extend(route);
        }
        for problem in &self.problems {
            exposures.entry(&problem.source.uid).or_default().problems.push(problem);
        }
        exposures
    }
}

/// What the devices controller of one tailnet has found.
#[derive(Clone, Default, PartialEq)]
pub struct TailnetStatus {
    /// Whether the credentials Secret exists.
    pub has_secret: bool,
    pub ca: Option<String>,
    /// The condition ControlPlaneReady. None until the control server has answered, or has failed to.
    pub health: Option<Condition>,
    /// When the limiter allows the next key, for each group whose hosts are waiting.
    pub next_keys: BTreeMap<String, Timestamp>,
    /// The condition DeviceSynced, by the host's UID. A host that is not here keeps the condition that it has.
    pub devices: Arc<BTreeMap<String, Condition>>,
    /// The condition DNSReady, by the host's UID. While this is None, each host keeps the condition that it has.
    pub dns: Option<Arc<BTreeMap<String, Condition>>>,
    /// Why no Tailscale Service can be published.
    pub services: Option<Fault>,
    /// For the hosts of Connectors, by the host's UID.
    pub routing: BTreeMap<String, Routing>,
}
