//! The status, Events and metrics of Connectors.

use jiff::Timestamp;
use kube::{Api, ResourceExt};

use crate::cluster::{self, ActiveEvents, Event};
use crate::crd::Connector;
use crate::crd::conditions::{self, DNS_READY, READY};
use crate::model::{Link, Reason, Severity};
use crate::operator::caches::{Caches, by_name};
use crate::operator::context::Context;
use crate::operator::metrics::set_gauge;
use crate::operator::results::Results;
use crate::plan::status::connector::{self, ConnectorFacts};
use crate::plan::status::route;
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::on(&[&results.routes, &results.tailnets]);
    let connectors = caches.connectors.subscribe(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;

    let api = Api::<Connector>::all(context.client.clone());
    let mut events = ActiveEvents::default();
    reconcile("Connector status", wake, context.settings.resync, async || {
        let Some(routes) = results.routes.borrow().clone() else { return Ok(None) };
        let (hosts, tailnets, now) = (by_name(hosts), results.tailnets.borrow().clone(), Timestamp::now());
        let (mut warnings, mut writes, mut again) = (Vec::new(), Vec::new(), None);
        context.metrics.connector_routes.clear();
        for current in connectors.all() {
            let (uid, mut next) = (current.uid().unwrap_or_default(), (*current).clone());
            let planned = routes.connectors.get(&uid).filter(|one| one.generation == current.metadata.generation);
            let host = planned.and_then(|planned| hosts.get(&planned.host.as_ref()?.0)).map(AsRef::as_ref);
            // The status names a generation, so it waits until the host has that generation's routes.
            let is_written = |(_, router): &(_, _)| host.is_none_or(|host| host.spec.role().router() == Some(router));
            let problems: Vec<_> = routes.problems.iter().filter(|problem| problem.source.uid == uid).collect();
            let is_stuck = problems.iter().any(|problem| problem.fault.reason == Reason::HostNotWritten);
            if planned.is_some_and(|planned| is_stuck || planned.host.as_ref().is_none_or(is_written)) {
                let routing = host.and_then(ResourceExt::uid);
                let routing = routing.and_then(|uid| tailnets.values().find_map(|tailnet| tailnet.routing.get(&uid)));
                connector::update(&mut next, &ConnectorFacts { host, problems: &problems, routing, now });
            }
            let delay = host.and_then(|host| route::warning_delay(host, now));
            again = again.into_iter().chain(delay).min();
            warnings.extend(warnings_of(&next).filter(|_| delay.is_none()));
            count_routes(context, &next);
            if next != *current {
                let (api, current) = (&api, current);
                writes.push(async move {
                    let write = |object: &mut Connector| object.status.clone_from(&next.status);
                    cluster::update_status(api, &*current, write).await.map(drop)
                });
            }
        }
        events.update(&context.events, warnings);
        cluster::each(writes).await.map(|()| again)
    })
    .await;
}

/// The routes controller reports the problems of the spec.
fn warnings_of(connector: &Connector) -> impl Iterator<Item = Event> {
    let all =
        [READY, DNS_READY].into_iter().filter_map(|kind| conditions::get(&connector.status.as_ref()?.conditions, kind));
    all.filter(|one| !one.is_true && one.reason.severity() != Severity::Waiting && one.reason.link() != Link::Entry)
        .map(|failing| Event::warning(connector, failing.reason, failing.message))
}

fn count_routes(context: &Context, connector: &Connector) {
    let Some(status) = &connector.status else { return };
    for (state, routes) in [("approved", &status.approved_routes), ("waiting", &status.waiting_routes)] {
        let labels = [("connector", connector.name_any()), ("state", state.to_owned())];
        set_gauge(&context.metrics.connector_routes.get_or_create(&labels), routes.len());
    }
}

pub async fn clear_status(context: &Context<'_>, caches: &Caches) -> Result<(), cluster::Error> {
    let (api, all) = (Api::<Connector>::all(context.client.clone()), caches.connectors.listed().await.all());
    let clear =
        async |connector: &Connector| cluster::update_status(&api, connector, |one| one.status = None).await.map(drop);
    cluster::each(all.iter().map(|connector| clear(connector))).await
}
