//! Tells the sources of a host that could not be written. Their last change is not in force, whatever the plan says.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use super::{Inputs, RouteSettings, full_name};
use crate::model::{Fault, Problem, Reason, Source, SourceKind};
use crate::plan::routes::Plan;
use crate::source::source_of;

impl Inputs {
    /// `causes` is by TailnetHost name.
    pub fn report_unwritten(&self, plan: &mut Plan, causes: &BTreeMap<String, String>, settings: &RouteSettings) {
        for (name, cause) in causes {
            let advice = format!(
                "TailnetHost {name} cannot be written, so no change to its routes or allow lists is in force; \
                 an administrator must correct this: {cause}"
            );
            let fault = Fault::new(Reason::HostNotWritten, advice);
            let mut entries = self.entries_on(name, plan, settings);
            for route in plan.gateway_api.routes.values_mut() {
                for attachment in &mut route.attachments {
                    if entries.iter().any(|(source, _)| *source == attachment.gateway) {
                        attachment.failure = Some(fault.clone());
                        entries.insert((Arc::clone(&route.source), "parentRefs".to_owned()));
                    }
                }
            }
            // They come first, since a status shows its first problem.
            let problems = entries.into_iter().map(|(source, key)| Problem { source, key, fault: fault.clone() });
            plan.problems.splice(..0, problems);
        }
    }

    /// The sources that have a route on the host, or are to get one. Those without conditions come with each
    /// of their keys.
    fn entries_on(&self, name: &str, plan: &Plan, settings: &RouteSettings) -> BTreeSet<(Arc<Source>, String)> {
        let granted = plan.granted.iter().filter(|grant| grant.host == name);
        let lines = granted.filter(|grant| matches!(grant.source.kind, SourceKind::ConfigMap | SourceKind::Ingress));
        let mut entries: BTreeSet<_> = lines.map(|grant| (Arc::clone(&grant.source), grant.key.clone())).collect();

        let stored = self.hosts.iter().find(|host| host.name_any() == name).map(|host| &host.spec);
        let specs: Vec<_> = stored.into_iter().chain(plan.hosts.get(name)).collect();
        let on_host: BTreeSet<_> = specs.iter().flat_map(|spec| &spec.routes).map(|route| &route.source).collect();
        let parents: BTreeSet<_> = specs.iter().filter_map(|spec| spec.role().parent()).collect();
        let is_on_host =
            |source: &Source| on_host.contains(&source.reference()) || parents.contains(&source.reference());
        for source in self.sources(settings).filter(|source| is_on_host(source)) {
            if entries.iter().all(|(known, _)| *known != source) {
                entries.insert((source, format!("host {name}")));
            }
        }
        entries
    }

    fn sources(&self, settings: &RouteSettings) -> impl Iterator<Item = Arc<Source>> {
        let is_main = |map: &_| settings.main_config_maps.contains_key(&full_name(map));
        let maps =
            self.config_maps.iter().map(move |map| source_of(SourceKind::ConfigMap, &map.metadata, is_main(&**map)));
        let others = (self.services.iter().map(|one| (SourceKind::Service, &one.metadata)))
            .chain(self.ingresses.iter().map(|one| (SourceKind::Ingress, &one.metadata)))
            .chain(self.gateway_api.gateways.iter().map(|one| (SourceKind::Gateway, &one.metadata)))
            .chain(self.connectors.iter().map(|one| (SourceKind::Connector, &one.metadata)))
            .chain(self.peer_relays.iter().map(|one| (SourceKind::PeerRelay, &one.metadata)));
        maps.chain(others.map(|(kind, metadata)| source_of(kind, metadata, false)))
    }
}
