//! The Ready condition of TailnetHosts.

use jiff::Timestamp;

use crate::cluster;
use crate::crd::TailnetHost;
use crate::crd::conditions::{self, READY};
use crate::operator::context::Context;
use crate::operator::metrics::show;
use crate::plan::status;
use crate::plan::workload::sizing;
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>) {
    let api = context.api();
    let wake = Wake::on(&[&context.hosts, &context.pods, &context.groups]);
    reconcile("host status", wake, context.settings.resync, async || {
        let hosts = context.hosts.all();
        for (label, ready) in [("true", true), ("false", false)] {
            let count = hosts.iter().filter(|host| host.is_claimed() && host.is_ready() == ready).count();
            show(&context.metrics.hosts.get_or_create(&[("ready", label)]), count);
        }
        let update = async |host| cluster::update_status(&api, host, |host| judge(context, host)).await.map(drop);
        cluster::each(hosts.iter().map(|host| update(host))).await.map(|()| None)
    })
    .await;
}

fn judge(context: &Context, host: &mut TailnetHost) {
    let pod = host.holder().and_then(|holder| context.pods.get(Some(context.namespace()), &holder.replica));
    let hosts_per_replica = || {
        let group = &host.spec.group;
        let claimed =
            context.hosts.all().iter().filter(|other| other.spec.group == *group && other.is_claimed()).count();
        sizing::hosts_per_replica(context.groups.get(None, group).as_deref(), claimed)
    };
    let Some(ready) = status::of_host(host, pod.as_deref(), context.deadline_of(host), hosts_per_replica) else {
        return;
    };
    let (ports, generation) = (status::ports_of(host), host.metadata.generation);
    let status = host.status.get_or_insert_default();
    status.ports = ports;
    status.observed_generation = generation;
    conditions::set(&mut status.conditions, READY, &ready, generation, Timestamp::now());
}
