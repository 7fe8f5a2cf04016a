//! Reads ConfigMaps, Services, Ingresses, Gateways and Connectors into claims and problems. It does no I/O.

mod annotations;
mod config_map;
pub mod connector;
pub mod egress;
pub mod gateway;
pub mod ingress;
mod line;
pub mod mirrored;
pub mod near_miss;
pub mod node_ports;
mod pods;
mod service;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use kube::api::ObjectMeta;

#[cfg(test)]
pub use config_map::Rank;
pub use service::{SOURCE_RANGES, is_our_load_balancer, is_read, port_annotation, wants_virtual_ip};

use crate::model::{Claim, Fault, Handover, HostEntry, Hostname, Problem, Source, SourceKind};

/// What the objects ask for.
#[derive(Default)]
pub struct SourceRequests {
    pub claims: Vec<Claim>,
    /// Claims whose hosts are not known. They only keep the routes that their source already has, on any host.
    pub unreadable: Vec<Claim>,
    /// Invalid lines in which only the host name could be read.
    pub broken: Vec<HostEntry>,
    /// Their claims depend on other objects, so `plan::gateway` makes them.
    pub gateways: Vec<gateway::GatewayRequest>,
    pub ingresses: Vec<ingress::IngressRequest>,
    pub connectors: Vec<connector::ConnectorRequest>,
    /// By host name.
    pub handovers: BTreeMap<String, Handover>,
}

/// Collects the claims and problems of the objects that it reads.
pub struct Reader<'a> {
    /// The operator's namespace.
    namespace: &'a str,
    shared_host: &'a Hostname,
    /// Whether tunack's annotation prefix counts as ours.
    tunack: bool,
    /// By the namespace and name of their Service.
    stateful_sets: BTreeMap<(String, String), Vec<pods::Ordinals>>,
    pub requests: SourceRequests,
    pub problems: Vec<Problem>,
}

impl<'a> Reader<'a> {
    pub fn new(namespace: &'a str, shared_host: &'a Hostname, tunack: bool) -> Self {
        let (stateful_sets, requests, problems) = Default::default();
        Self { namespace, shared_host, tunack, stateful_sets, requests, problems }
    }

    fn report(&mut self, source: &Arc<Source>, key: &str, fault: Fault) {
        self.problems.push(Problem { source: Arc::clone(source), key: key.to_owned(), fault });
    }
}

pub fn source_of(kind: SourceKind, metadata: &ObjectMeta, main: bool) -> Arc<Source> {
    Arc::new(Source {
        created: metadata.creation_timestamp.as_ref().map_or(SystemTime::UNIX_EPOCH, |time| time.0.into()),
        kind,
        namespace: metadata.namespace.clone().unwrap_or_default(),
        name: metadata.name.clone().unwrap_or_default(),
        uid: metadata.uid.clone().unwrap_or_default(),
        main,
    })
}
