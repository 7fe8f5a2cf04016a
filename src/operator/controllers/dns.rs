//! The ConfigMap of records for CoreDNS.

use std::time::Duration;

use crate::cluster::{ActiveEvents, Cache, Event};
use crate::operator::context::Context;
use crate::plan::egress::dns::{self, Snapshot};
use crate::runtime::{Wake, reconcile};
use crate::source::egress::EgressService;

const KEY: &str = "hosts";
const SHORTEST_RESYNC: Duration = Duration::from_secs(30);

pub async fn run(context: &Context<'_>) {
    let (settings, name) = (context.settings, &context.settings.dns_config_map);
    let cache = Cache::of([name.scope(&context.client)]);
    tokio::join!(cache.listed(), context.services.listed(), context.nodes.listed());
    let wake = Wake::on(&[&cache, &context.services, &context.groups, &context.hosts, &context.nodes]);
    let mut events = ActiveEvents::default();
    reconcile("DNS", wake, settings.resync.max(SHORTEST_RESYNC), async || {
        let (edge_nodes, other_nodes) = context.edge_and_other_nodes();
        let (records, problems) = dns::plan(&Snapshot {
            namespace: context.namespace(),
            trusted: &settings.dns_namespaces,
            services: &EgressService::read_all(&context.services.all()),
            groups: &context.groups.all(),
            hosts: &context.hosts.all(),
            edge_nodes: &edge_nodes,
            other_nodes: &other_nodes,
        });
        events.update(&context.events, Event::of_problems(&problems));
        let mut config_map =
            cache.get(Some(&name.namespace), &name.name).map_or_else(|| name.empty(), |current| (*current).clone());
        if config_map.data.get_or_insert_default().insert(KEY.to_owned(), records.clone()) == Some(records) {
            return Ok(None);
        }
        context.store(&config_map).await.map(|()| None)
    })
    .await;
}
