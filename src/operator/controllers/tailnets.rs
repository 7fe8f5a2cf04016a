//! Runs a devices controller for each tailnet in use, so that a failing control server does not block the others.

use std::collections::BTreeMap;

use futures::StreamExt;
use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;

use crate::cluster::Cache;
use crate::crd::{ControlServer, ProxyGroup, TailnetHost};
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::operator::devices;
use crate::operator::results::Results;
use crate::runtime::Wake;

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::default();
    let groups = caches.groups.subscribe(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;

    let mut running = BTreeMap::<ControlServer, AbortHandle>::new();
    let mut controllers = FuturesUnordered::new();
    loop {
        let wanted = servers_in_use(context, groups, hosts);
        for (_, unused) in running.extract_if(.., |server, _| wanted.get(&server.tailnet()) != Some(server)) {
            unused.abort();
        }
        results.tailnets.send_if_modified(|statuses| {
            statuses.extract_if(.., |tailnet, _| !wanted.contains_key(tailnet)).count() > 0
        });
        for server in wanted.into_values() {
            running.entry(server.clone()).or_insert_with(|| {
                let (devices, handle) = abortable(devices::run(context, caches, results, server));
                controllers.push(devices);
                handle
            });
        }
        tokio::select! {
            () = wake.change() => {}
            Some(_) = controllers.next() => {}
        }
    }
}

/// Includes the servers in the hosts' specs, so that a host can be cleaned up after its group is gone.
fn servers_in_use(
    context: &Context,
    groups: &Cache<ProxyGroup>,
    hosts: &Cache<TailnetHost>,
) -> BTreeMap<String, ControlServer> {
    let (groups, hosts) = (groups.all(), hosts.all());
    let mut named: Vec<_> = groups.iter().filter_map(|group| group.spec.control_server.as_ref()).collect();
    named.sort();
    let remembered = hosts.iter().filter_map(|host| host.spec.control_server.as_ref());
    let all = remembered.chain(named).chain([&context.settings.policy.control_server]);
    all.map(|server| (server.tailnet(), server.clone())).collect()
}
