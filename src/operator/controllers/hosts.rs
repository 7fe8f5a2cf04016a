//! The conditions Ready and DeviceSynced of TailnetHosts. One write sets both, which avoids write conflicts.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::ResourceExt;

use crate::cluster;
use crate::crd::TailnetHost;
use crate::operator::caches::{Caches, deadline_of};
use crate::operator::context::Context;
use crate::operator::metrics::set_gauge;
use crate::operator::results::Results;
use crate::plan::status::host::{self, HostFacts};
use crate::plan::status::{replicas, runs_in};
use crate::plan::workload::sizing;
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::on(&[&results.tailnets]);
    let hosts = caches.hosts.subscribe(&mut wake).await;
    let groups = caches.groups.subscribe(&mut wake).await;
    let pods = caches.pods.subscribe(&mut wake).await;

    let api = context.api();
    // Since when each host's proxy has been behind, by the host's UID and the generation that the proxy has loaded.
    let mut behind_since = BTreeMap::new();
    reconcile("host status", wake, context.settings.resync, async || {
        let (all, tailnets, now) = (hosts.all(), results.tailnets.borrow().clone(), Timestamp::now());
        let mut claimed = BTreeMap::<&str, usize>::new();
        for host in all.iter().filter(|host| host.is_claimed()) {
            *claimed.entry(&host.spec.group).or_default() += 1;
        }
        context.metrics.host_ready.clear();
        for host in all.iter().filter(|host| host.is_claimed()) {
            let labels = [("host", host.name_any()), ("owner", host.spec.owner.clone())];
            set_gauge(&context.metrics.host_ready.get_or_create(&labels), host.is_ready().into());
        }
        for (label, ready) in [("true", true), ("false", false)] {
            let count = all.iter().filter(|host| host.is_claimed() && host.is_ready() == ready).count();
            set_gauge(&context.metrics.hosts.get_or_create(&[("ready", label)]), count);
        }
        let services = all.iter().filter(|host| !host.service_addresses().is_empty());
        set_gauge(&context.metrics.services, services.count());
        let progress = |host: &TailnetHost| (host.uid(), host.report().and_then(|report| report.observed_generation));
        let behind = all.iter().filter(|host| host::is_behind(host)).map(|host| progress(host));
        behind_since =
            behind.map(|key| (key.clone(), behind_since.get(&key).copied().unwrap_or_else(Instant::now))).collect();
        let loading = behind_since.values().filter_map(|since| host::LOAD_TIME.checked_sub(since.elapsed())).min();
        let pod_of =
            |host: &TailnetHost| host.holder().and_then(|holder| pods.get(Some(context.namespace()), &holder.replica));
        let is_running =
            |host: &&TailnetHost| host.holder().zip(pod_of(host)).is_some_and(|(holder, pod)| runs_in(holder, &pod));
        let mut replicas: Vec<_> = all
            .iter()
            .map(AsRef::as_ref)
            .filter(|host| host.spec.role().serves_services())
            .filter(is_running)
            .collect();
        replicas.sort_by_key(|host| &host.metadata.name);
        let update = |host: &mut TailnetHost| {
            if !host.spec.role().has_device() {
                let report = replicas::report(host, &replicas);
                if report.is_some() || host.status.is_some() {
                    host.status.get_or_insert_default().proxy = report;
                }
            }
            let pod = pod_of(host);
            let (group, uid) = (host.spec.group.as_str(), host.metadata.uid.as_deref().unwrap_or_default());
            let in_group = claimed.get(group).copied().unwrap_or(0);
            let facts = HostFacts {
                holder_pod: pod.as_deref(),
                device_synced: tailnets.values().find_map(|tailnet| tailnet.devices.get(uid)),
                deadline: deadline_of(groups, host, &context.retention),
                hosts_per_replica: sizing::hosts_per_replica(groups.get(None, group).as_deref(), in_group),
                behind_for: behind_since.get(&progress(host)).map_or(Duration::ZERO, Instant::elapsed),
                now,
            };
            host::update(host, &facts);
            let server = host.spec.control_server.as_ref().unwrap_or(&context.settings.policy.control_server);
            if let Some(all) = tailnets.get(&server.tailnet()).and_then(|tailnet| tailnet.dns.as_ref()) {
                host::set_dns_ready(host, all.get(&host.uid().unwrap_or_default()), now);
            }
        };
        cluster::each(all.iter().map(async |host| cluster::update_status(&api, &**host, update).await.map(drop)))
            .await?;
        Ok::<_, cluster::Error>(all.iter().filter_map(|host| host::start_time_left(host, now)).chain(loading).min())
    })
    .await;
}
