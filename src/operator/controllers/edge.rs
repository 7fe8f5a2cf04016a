//! The egress Services of edge nodes. If edge nodes are disabled, this controller only deletes leftover Services.

use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::ResourceExt;

use crate::cluster::{self, ActiveEvents, Cache, Error, Event, Scope};
use crate::crd::names;
use crate::model::Reason;
use crate::operator::caches::{Caches, by_name, edge_and_other_nodes};
use crate::operator::context::Context;
use crate::operator::settings::ConfigMapName;
use crate::plan::egress::edge::{self, KUBELET_PORT};
use crate::runtime::{Wake, reconcile};

/// The most Events about bad entries that are active at one time.
const MAX_WARNINGS: usize = 100;

pub async fn run(context: &Context<'_>, caches: &Caches) {
    let (settings, api) = (context.settings.edge.as_ref(), context.api::<Service>());
    let name = ConfigMapName { namespace: context.namespace().to_owned(), name: names::EDGE_PORTS.to_owned() };
    let mut wake = Wake::default();
    let nodes = caches.nodes.subscribe(&mut wake).await;
    let config = Cache::of(settings.map(|_| name.scope(&context.client))).subscribed(&mut wake).await;
    // The shared cache has only parts of each Service, and these Services are written back whole.
    let labelled = Scope::namespace(&context.client, context.namespace()).labels(names::EDGE_NODE_LABEL);
    let services = Cache::of([labelled]).subscribed(&mut wake).await;

    let mut events = ActiveEvents::default();
    reconcile("edge nodes", wake, context.settings.resync, async || {
        let config_map = config.get(Some(&name.namespace), &name.name);
        if settings.is_some() && config_map.is_none() {
            let data = [("ports".to_owned(), format!("{KUBELET_PORT}\n"))].into();
            context.store(&ConfigMap { data: Some(data), ..name.empty() }).await?;
        }
        let (ports, problems) = edge::read_ports(config_map.as_deref());
        let warning = |problem| Some(Event::warning(config_map.as_deref()?, Reason::InvalidEntry, problem));
        events.update(&context.events, problems.into_iter().take(MAX_WARNINGS).filter_map(warning));

        let mut surplus = by_name(&services);
        let mut changed = Vec::new();
        for node in edge_and_other_nodes(nodes, context.settings).0 {
            let current = surplus.remove(&edge::service_name("node", &node.name_any()));
            let wanted = edge::service(
                &node.name_any(),
                current.as_deref(),
                &ports,
                settings.and_then(|edge| edge.group.as_deref()),
            );
            changed.extend((current.as_deref() != Some(&wanted)).then_some(wanted));
        }
        let stored =
            cluster::each(changed.iter().map(async |service| cluster::store(&api, service).await.map(drop))).await;
        stored.and(cluster::each(surplus.values().map(|service| cluster::delete(&api, service))).await)?;
        Ok::<_, Error>(None)
    })
    .await;
}
