//! Connectors.

use super::host::{HostRequest, written};
use std::sync::Arc;

use ipnet::IpNet;
use kube::ResourceExt;

use super::{Reader, annotations, near_miss, source_of};
use crate::crd::{Connector, names};
use crate::model::subnet::parse_prefix;
use crate::model::{Audience, Fault, Reason, Source, SourceKind};

const KNOWN: [&str; 1] = [names::ALLOW];
/// As in the CRD's schema.
const MAX_ROUTES: usize = 500;

#[expect(clippy::struct_excessive_bools)] // they are independent fields of the spec
#[derive(Clone)]
pub struct ConnectorRequest {
    pub host: HostRequest,
    /// The valid ones, in the order in which they are written.
    pub routes: Vec<IpNet>,
    pub cluster_services: bool,
    pub include_exposed: bool,
    pub exit_node: bool,
    pub app_connector: bool,
    /// The routes of an appConnector that stands beside a router's fields.
    pub conflicting_app: Option<Vec<IpNet>>,
    pub audience: Audience,
    pub approve: bool,
}

impl Reader<'_> {
    pub fn read_connectors(&mut self, connectors: &[Arc<Connector>]) {
        for connector in connectors {
            let request = self.read_connector(connector);
            self.requests.connectors.push(request);
        }
    }

    fn read_connector(&mut self, connector: &Connector) -> ConnectorRequest {
        let (source, spec) = (source_of(SourceKind::Connector, &connector.metadata, false), &connector.spec);
        let mut router = spec.subnet_router.clone().unwrap_or_default();
        let (cluster_services, exit_node) = (router.cluster_services == Some(true), spec.exit_node == Some(true));
        let is_router = !router.advertise_routes.is_empty() || cluster_services || exit_node;
        match &spec.app_connector {
            Some(_) if is_router => {
                let advice = "a subnet router or an exit node cannot be an app connector too; it stays what it was, until each has a Connector of its own";
                self.report(&source, "spec.appConnector", Fault::new(Reason::InvalidRoute, advice));
            }
            Some(app) => router.advertise_routes.clone_from(&app.routes),
            None if is_router => {}
            None => {
                let advice = "it routes nothing; set subnetRouter.advertiseRoutes, subnetRouter.clusterServices, exitNode or appConnector";
                self.report(&source, "spec", Fault::new(Reason::InvalidRoute, advice));
            }
        }
        if router.advertise_routes.len() > MAX_ROUTES {
            let advice = format!("it has more than {MAX_ROUTES} routes; merge them, or add a Connector");
            self.report(&source, "spec.subnetRouter", Fault::new(Reason::LimitReached, advice));
        }
        let mut prefixes = Vec::new();
        for text in router.advertise_routes.iter().take(MAX_ROUTES) {
            match parse_prefix(text) {
                Ok(prefix) => prefixes.push(prefix),
                Err(advice) => self.report(&source, text.trim(), Fault::new(Reason::InvalidRoute, advice)),
            }
        }
        let default = format!("{}-connector", connector.name_any());
        let name = written(spec.hostname.as_ref()).unwrap_or(&default);
        ConnectorRequest {
            audience: self.audience_of_connector(&source, connector.annotations()),
            include_exposed: router.include_exposed == Some(true),
            host: HostRequest::new(&source, name, "spec.hostname", spec.proxy_group.as_ref(), &spec.tags),
            conflicting_app: spec
                .app_connector
                .as_ref()
                .filter(|_| is_router)
                .map(|app| app.routes.iter().filter_map(|text| parse_prefix(text).ok()).collect()),
            app_connector: spec.app_connector.is_some() && !is_router,
            routes: prefixes,
            cluster_services,
            exit_node,
            approve: spec.approve_routes != Some(false),
        }
    }

    fn audience_of_connector(&mut self, source: &Arc<Source>, all: &annotations::Annotations) -> Audience {
        for (key, fault) in all.keys().filter_map(|key| Some((key, near_miss::unknown(key, &KNOWN, &[])?))) {
            self.report(source, key, fault);
        }
        let checked = near_miss::check(all.keys(), &KNOWN, &["allow"]);
        checked.and_then(|()| annotations::audience(all, names::ALLOW, false)).unwrap_or_else(|fault| {
            let message = format!("{}. Until then it admits nobody", fault.message.trim_end_matches('?'));
            self.report(source, "annotations", Fault { message, ..fault });
            Audience::nobody()
        })
    }
}
