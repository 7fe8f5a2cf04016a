//! Everything that routes are planned from. The operator fills it from caches and `tailport check` from files, and all
//! plan with the same function, so that the commands cannot disagree with the operator.

mod salvage;
#[cfg(test)]
mod tests;
mod unread;
mod unwritten;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::failover::lease_table::outdated_groups;
use super::routes::backend::{Catalog, ServiceKey, key_of};
use super::routes::connectors::{NodeNetwork, ServiceNetwork};
use super::routes::{self, Plan, Policy, Snapshot, renames};
use crate::crd::gateway_api::GatewayObjects;
use crate::crd::{Connector, Identity, PeerRelay, ProxyGroup, TailnetHost, Unread, names};
use crate::model::{Protocol, SourceKind};
use crate::source::egress::{self, EgressService};
use crate::source::ingress::Classes;
use crate::source::{Reader, SourceRequests, source_of};

/// The operator's settings that affect routes.
#[derive(Clone)]
pub struct RouteSettings {
    pub policy: Policy,
    /// By `namespace/name`.
    pub main_config_maps: BTreeMap<String, Protocol>,
    pub tunack: bool,
    pub ingress_class: Option<String>,
    pub gateway_class: Option<String>,
    /// Empty for all namespaces.
    pub watch_namespaces: BTreeSet<String>,
}

impl RouteSettings {
    fn reader(&self) -> Reader<'_> {
        Reader::new(&self.policy.namespace, &self.policy.shared_host, self.tunack)
    }

    fn main(&self, config_map: &Arc<ConfigMap>) -> Option<(Protocol, Arc<ConfigMap>)> {
        Some((*self.main_config_maps.get(&full_name(&**config_map))?, Arc::clone(config_map)))
    }

    /// By hostname, the namespace that a main ConfigMap hands the host to.
    pub fn handed_to(&self, config_maps: &[Arc<ConfigMap>]) -> BTreeMap<String, String> {
        let mut reader = self.reader();
        for (_, main) in config_maps.iter().filter_map(|map| self.main(map)) {
            reader.read_handovers(&source_of(SourceKind::ConfigMap, &main.metadata, true), &main);
        }
        reader.requests.handovers.into_iter().filter_map(|(host, handover)| Some((host, handover.namespace?))).collect()
    }
}

#[derive(Clone, Default)]
pub struct Inputs {
    /// The main ConfigMaps, and those with the team label.
    pub config_maps: Vec<Arc<ConfigMap>>,
    pub services: Vec<Arc<Service>>,
    pub ingresses: Vec<Arc<Ingress>>,
    pub ingress_classes: Vec<Arc<IngressClass>>,
    pub gateway_api: Arc<GatewayObjects>,
    pub connectors: Vec<Arc<Connector>>,
    pub peer_relays: Vec<Arc<PeerRelay>>,
    pub stateful_sets: Vec<Arc<StatefulSet>>,
    pub slices: Vec<Arc<EndpointSlice>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub groups: Vec<Arc<ProxyGroup>>,
    pub hosts: Vec<Arc<TailnetHost>>,
    /// The metadata of the identity Secrets, which names their owners.
    pub identities: Vec<ObjectMeta>,
    /// The replicas' Leases, which say what they can read.
    pub leases: Vec<Arc<Lease>>,
    /// None if it is not known. A Connector then keeps what its host has.
    pub network: Option<ServiceNetwork>,
    /// Only the operator and `check --cluster` read the nodes.
    pub nodes: NodeNetwork,
    /// Set it through `with_unread`.
    pub unread: Unread,
}

pub struct Planned {
    /// Its problems include those found while reading, and are sorted by source and key.
    pub plan: Plan,
    pub snapshot: Snapshot,
    /// The Services whose EndpointSlices the plan depends on.
    pub backends: BTreeSet<ServiceKey>,
}

/// `namespace/name`.
pub fn full_name(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

pub fn by_name<K: ResourceExt>(objects: &[Arc<K>]) -> BTreeMap<String, Arc<K>> {
    objects.iter().map(|object| (object.name_any(), Arc::clone(object))).collect()
}

/// By TailnetHost name. An identity without an owner belongs to the operator's namespace, so that no tenant can inherit it.
pub fn identity_owners<'a>(
    identities: impl IntoIterator<Item = &'a ObjectMeta>,
    policy: &Policy,
) -> BTreeMap<String, String> {
    let owner = |metadata: &ObjectMeta| {
        let host = names::host_of_identity(metadata.name.as_deref()?)?;
        let secret = Secret { metadata: metadata.clone(), ..Secret::default() };
        Some((host.to_owned(), Identity::owner_of(&secret).unwrap_or(&policy.namespace).to_owned()))
    };
    identities.into_iter().filter_map(owner).collect()
}

impl Inputs {
    /// What the objects ask for.
    pub fn read<'a>(&self, settings: &'a RouteSettings) -> Reader<'a> {
        let mut reader = settings.reader();
        reader.read_stateful_sets(&self.stateful_sets);
        reader.read_connectors(&self.connectors);
        self.peer_relays.iter().for_each(|relay| reader.read_peer_relay(relay));
        self.services.iter().for_each(|service| reader.read_service(service));
        let with_device = self.services.iter().filter(|service| egress::may_want_device(service));
        reader.requests.egress_devices =
            with_device.map(|one| source_of(SourceKind::Service, &one.metadata, false).reference()).collect();
        for EgressService { source, group, .. } in EgressService::read_all(&self.services) {
            reader.requests.egress.entry(group.ok().flatten()).or_insert_with(|| source.reference());
        }
        let main = self.config_maps.iter().filter_map(|map| settings.main(map));
        let teams = self.config_maps.iter().filter(|map| map.labels().contains_key(names::SERVICES_LABEL));
        reader.read_config_maps(main, teams.cloned());
        reader.read_ingresses(&self.ingresses, &self.classes(settings));
        reader.read_gateways(&self.gateway_api, settings.gateway_class.as_deref());
        reader
    }

    pub fn classes(&self, settings: &RouteSettings) -> Classes {
        Classes::new(settings.ingress_class.as_deref(), &self.ingress_classes)
    }

    pub fn plan(&self, settings: &RouteSettings, now: Timestamp) -> Planned {
        let (reader, snapshot) = (self.read(settings), self.snapshot(settings));
        let backends = self.backends(&reader, &snapshot.catalog, settings);
        let mut plan = self.plan_routes(reader.requests, settings, &snapshot, now);
        self.keep_guards(&mut plan.hosts);
        self.keep_devices(&mut plan.hosts, settings, now);
        plan.problems.extend(reader.problems);
        self.refuse_unread(&mut plan);
        // The caches have no order. Sorting keeps messages that list problems stable.
        plan.problems.sort_by(|a, b| (&a.source, &a.key).cmp(&(&b.source, &b.key)));
        Planned { plan, snapshot, backends }
    }

    /// Only a whole plan shows that a rename would leave its source without routes. A second plan then refuses it.
    fn plan_routes(
        &self,
        requests: SourceRequests,
        settings: &RouteSettings,
        snapshot: &Snapshot,
        now: Timestamp,
    ) -> Plan {
        let plan_with = |mut requests: SourceRequests| {
            requests.claims.extend(self.held_claims(settings));
            routes::plan(requests, &settings.policy, snapshot, now)
        };
        let starting = renames::starting(&requests, snapshot);
        let plan = plan_with(requests);
        let failing_renames = renames::failing(starting, snapshot, &plan);
        if failing_renames.is_empty() {
            return plan;
        }
        plan_with(SourceRequests { failing_renames, ..self.read(settings).requests })
    }

    fn snapshot(&self, settings: &RouteSettings) -> Snapshot {
        Snapshot {
            groups: by_name(&self.groups),
            hosts: by_name(&self.hosts),
            namespace_labels: self.namespaces.iter().map(|one| (one.name_any(), one.labels().clone())).collect(),
            identity_owners: identity_owners(&self.identities, &settings.policy),
            catalog: Catalog::new(&self.services, &self.slices, &settings.watch_namespaces),
            gateway_api: Arc::clone(&self.gateway_api),
            network: self.network.clone(),
            nodes: self.nodes.clone(),
            is_partial: self.unread != Unread::default(),
            outdated_groups: outdated_groups(&self.leases),
        }
    }

    fn backends(&self, reader: &Reader, catalog: &Catalog, settings: &RouteSettings) -> BTreeSet<ServiceKey> {
        let claimed = reader.requests.claims.iter().filter_map(|claim| claim.config.as_ref().ok());
        let claimed = claimed.flat_map(|config| config.spec.own_targets());
        let kept = self.hosts.iter().flat_map(|host| &host.spec.routes).filter(|route| route.problem.is_some());
        let targets =
            claimed.chain(kept.flat_map(|route| route.spec.own_targets())).filter(|target| !target.is_outside());
        let of_paths = reader.requests.ingresses.iter().flat_map(|ingress| &ingress.paths);
        let targets = targets.chain(of_paths.filter_map(|path| path.target.as_ref().ok()));
        let mut backends = self.gateway_api.backend_services(settings.gateway_class.as_deref());
        backends.extend(targets.chain(reader.requests.invalid_uses.iter().map(|one| &one.target)).map(key_of));
        backends.extend(backends.iter().filter_map(|alias| catalog.behind_alias(alias)).cloned().collect::<Vec<_>>());
        if !self.connectors.is_empty() {
            // A Connector also closes the other Services that lead to a backend's pods.
            let namespaces: BTreeSet<_> = backends.iter().map(|(namespace, _)| namespace.clone()).collect();
            let all = self.services.iter().map(|one| (one.namespace().unwrap_or_default(), one.name_any()));
            backends.extend(all.filter(|(namespace, _)| namespaces.contains(namespace)));
        }
        backends
    }
}
