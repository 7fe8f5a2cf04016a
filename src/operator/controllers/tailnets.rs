//! Runs a devices loop for each tailnet in use, so that one failing control server stalls no other.

use std::collections::BTreeMap;

use futures::StreamExt;
use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::sync::watch;

use super::routes::Outcomes;
use crate::crd::ControlServer;
use crate::crd::conditions::Condition;
use crate::operator::context::Context;
use crate::operator::devices;
use crate::runtime::Wake;

/// What a devices loop tells the groups loop.
#[derive(Clone, Default, PartialEq)]
pub struct TailnetStatus {
    pub has_secret: bool,
    pub ca: Option<String>,
    /// None until the control server has answered, or failed to.
    pub health: Option<Condition>,
    /// For each group whose hosts are waiting, when the limiter allows the next key.
    pub next_keys: BTreeMap<String, Timestamp>,
}

/// By `ControlServer::tailnet`.
pub type TailnetStatuses = watch::Sender<BTreeMap<String, TailnetStatus>>;

pub async fn run(context: &Context<'_>, outcomes: &Outcomes, statuses: &TailnetStatuses) {
    let mut wake = Wake::on(&[&context.groups, &context.hosts]);
    let mut running = BTreeMap::<ControlServer, AbortHandle>::new();
    let mut loops = FuturesUnordered::new();
    loop {
        let wanted = servers_in_use(context);
        for (_, unused) in running.extract_if(.., |server, _| wanted.get(&server.tailnet()) != Some(server)) {
            unused.abort();
        }
        statuses
            .send_if_modified(|reports| reports.extract_if(.., |tailnet, _| !wanted.contains_key(tailnet)).count() > 0);
        for server in wanted.into_values() {
            running.entry(server.clone()).or_insert_with(|| {
                let (devices, handle) = abortable(devices::run(context, server, outcomes, statuses));
                loops.push(devices);
                handle
            });
        }
        tokio::select! {
            () = wake.change() => {}
            Some(_) = loops.next() => {}
        }
    }
}

/// A host remembers its server, so that it can be cleaned up when its group is gone.
fn servers_in_use(context: &Context) -> BTreeMap<String, ControlServer> {
    let (groups, hosts) = (context.groups.all(), context.hosts.all());
    let mut named: Vec<_> = groups.iter().filter_map(|group| group.spec.control_server.as_ref()).collect();
    named.sort();
    let remembered = hosts.iter().filter_map(|host| host.spec.control_server.as_ref());
    let all = remembered.chain(named).chain([&context.settings.policy.control_server]);
    all.map(|server| (server.tailnet(), server.clone())).collect()
}
