//! The ConfigMap of records for CoreDNS.

use std::time::Duration;

use crate::cluster::{ActiveEvents, Cache, Event};
use crate::operator::caches::{Caches, edge_and_other_nodes};
use crate::operator::context::Context;
use crate::operator::results::Results;
use crate::plan::egress::dns::{self, DnsInputs};
use crate::runtime::{Wake, reconcile};
use crate::source::egress::EgressService;

const HOSTS_KEY: &str = "hosts";
/// k3s and AKS import the keys of the ConfigMap `coredns-custom` that end like this.
const DIRECTIVES_KEY: &str = "tailport.override";
const MIN_RESYNC: Duration = Duration::from_secs(30);

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let (settings, name) = (context.settings, &context.settings.dns_config_map);
    let mut wake = Wake::on(&[&results.routes]);
    let services = caches.services.subscribe(&mut wake).await;
    let groups = caches.groups.subscribe(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;
    let nodes = caches.nodes.subscribe(&mut wake).await;
    let cache = Cache::of([name.scope(&context.client)]).subscribed(&mut wake).await;

    let mut events = ActiveEvents::default();
    reconcile("DNS", wake, settings.resync.max(MIN_RESYNC), async || {
        let (edge_nodes, other_nodes) = edge_and_other_nodes(nodes, settings);
        let mut config_map =
            cache.get(Some(&name.namespace), &name.name).map_or_else(|| name.empty(), |current| (*current).clone());
        let before = config_map.data.clone();
        let (mut records, mut problems) = dns::plan(&DnsInputs {
            namespace: context.namespace(),
            trusted: &settings.dns_namespaces,
            services: &EgressService::read_all(&services.all()),
            groups: &groups.all(),
            hosts: &hosts.all(),
            edge_nodes: &edge_nodes,
            other_nodes: &other_nodes,
            hosts_file: before.as_ref().and_then(|data| data.get(HOSTS_KEY)).map_or("", String::as_str),
        });
        let (routes, hosts) = (results.routes.borrow().clone(), hosts.all());
        let granted = routes.as_ref().map_or(&[][..], |routes| &routes.granted);
        let cluster_ip = |name: &str| {
            services.get(Some(context.namespace()), name)?.spec.as_ref()?.cluster_ip.as_ref()?.parse().ok()
        };
        problems.extend(records.add_hosts(&hosts, cluster_ip, granted, &settings.dns_namespaces));
        events.update(&context.events, Event::of_problems(&problems));
        let files = [(HOSTS_KEY.to_owned(), records.hosts_file()), (DIRECTIVES_KEY.to_owned(), records.directives())];
        config_map.data.get_or_insert_default().extend(files);
        if config_map.data == before {
            return Ok(None);
        }
        context.store(&config_map).await.map(|()| None)
    })
    .await;
}
