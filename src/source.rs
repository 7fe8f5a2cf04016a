//! Reads ConfigMaps, Services, Ingresses, Gateways, Connectors and PeerRelays into claims and problems. It does no I/O.

mod annotations;
mod config_map;
pub mod connector;
pub mod egress;
pub mod gateway;
pub mod host;
pub mod ingress;
mod line;
pub mod mirrored;
pub mod near_miss;
pub mod node_ports;
pub mod options;
mod peer_relay;
mod pods;
mod rewrites;
mod service;
pub mod suspended;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use kube::api::ObjectMeta;

pub use annotations::is_switched_on;
#[cfg(test)]
pub use config_map::Rank;
pub use options::SourceOptions;
pub use service::{SOURCE_RANGES, is_our_load_balancer, is_read, port_annotation, wants_virtual_ip};

use crate::crd::names;
use crate::model::{
    Claim, Fault, Handover, HostEntry, Hostname, Problem, Protocol, Source, SourceKind, SourceRef, Target,
};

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
    pub canaries: ingress::Canaries,
    pub connectors: Vec<connector::ConnectorRequest>,
    /// One for each replica of a PeerRelay.
    pub relays: Vec<(host::HostRequest, crate::crd::Relay)>,
    /// The sources whose TCP and TLS routes may lead to the backend of an HTTP route.
    pub bypassing: BTreeSet<SourceRef>,
    /// Only for the sources that have some.
    pub options: BTreeMap<SourceRef, SourceOptions>,
    /// The backends of invalid lines and annotations that ask for HTTP or have an allow list.
    pub invalid_uses: Vec<BackendUse>,
    /// One egress Service for each group that any names. None stands for those that name no group.
    pub egress: BTreeMap<Option<String>, SourceRef>,
    /// The egress Services that ask for a device of their own.
    pub egress_devices: BTreeSet<SourceRef>,
    /// Each keeps the hosts that it had.
    pub suspended: BTreeMap<SourceRef, suspended::Suspended>,
    /// By host name.
    pub handovers: BTreeMap<String, Handover>,
    /// The cause that an earlier plan has found, by old host.
    pub failing_renames: BTreeMap<Hostname, String>,
}

/// A route's use of a backend that trusts the proxies.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct BackendUse {
    /// Otherwise it is an HTTP route.
    pub is_plain: bool,
    pub target: Target,
    pub protocol: Protocol,
    pub source: SourceRef,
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

    /// Whether an annotation is true. An invalid one is reported.
    fn read_switch(&mut self, source: &Arc<Source>, annotations: &annotations::Annotations, key: &str) -> bool {
        let read = annotations::read(annotations, key, annotations::parse_bool);
        read.map_err(|fault| self.report(source, key, fault)) == Ok(Some(true))
    }

    fn read_bypass(&mut self, source: &Arc<Source>, annotations: &annotations::Annotations) {
        if self.read_switch(source, annotations, names::BYPASS_IDENTITY) {
            self.requests.bypassing.insert(source.reference());
        }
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
