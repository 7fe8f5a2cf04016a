//! The rows of Connectors and PeerRelays.

use super::Row;
use crate::crd::conditions::{self, Condition, READY};
use crate::crd::{TailnetHost, TailnetHostSpec};
use crate::model::subnet::EXIT_ROUTES;
use crate::model::{Link, Reason};
use crate::plan::inputs::Inputs;
use crate::plan::status::peer_relay;

/// One row for each of a host's subnet routes, and one for its exit node or its apps.
pub fn rows(spec: &TailnetHostSpec, inputs: &Inputs) -> Vec<Row> {
    let Some(router) = &spec.router else { return Vec::new() };
    let connector = inputs.connectors.iter().find(|one| one.metadata.name.as_ref() == Some(&router.connector));
    let status =
        connector.and_then(|one| one.status.clone().filter(|it| it.observed_generation == one.metadata.generation));
    let status = status.unwrap_or_default();
    let ready = conditions::get(&status.conditions, READY).unwrap_or_else(|| Condition::no(Reason::Pending, ""));
    // While some routes wait for their approval, the others work.
    let runs = ready.is_true || matches!(ready.reason.link(), Link::Routes | Link::Credentials);
    let row = |routes: &[String], backend: &str| {
        let works = |route| status.approved_routes.contains(route) && status.advertised_routes.contains(route);
        let (state, message) = match routes.iter().all(works) {
            true if runs => (Reason::Serving, String::new()),
            _ if ready.is_true => (Reason::Pending, String::new()),
            _ => (ready.reason, ready.message.clone()),
        };
        Row {
            host: Some(spec.hostname.clone()),
            subnets: routes.to_vec(),
            allow: router.allow.clone(),
            tailnet_ips: status.addresses.clone(),
            backend: format!("{backend} {}", spec.hostname),
            group: spec.group.clone(),
            tags: spec.tags.clone(),
            ..Row::new(format!("Connector {}", router.connector), routes.join(","), state, message)
        }
    };
    let exit = router.exit_node.then(|| row(&EXIT_ROUTES.map(|route| route.to_string()), "exit node"));
    let kind = if router.app_connector { "app connector" } else { "subnet router" };
    let apps = router.app_connector.then(|| {
        let message = if ready.reason == Reason::Serving { String::new() } else { ready.message.clone() };
        Row { address: "apps".to_owned(), state: ready.reason, message, ..row(&[], kind) }
    });
    router.routes.iter().map(|route| row(std::slice::from_ref(route), kind)).chain(exit).chain(apps).collect()
}

pub fn of_relay(spec: &TailnetHostSpec, live: Option<&TailnetHost>) -> Option<Row> {
    let (relay, live) = (spec.role().relay()?, live.filter(|host| host.spec.relay == spec.relay));
    let ready = live.map_or_else(|| Condition::no(Reason::Pending, ""), peer_relay::of_host);
    let report = live.and_then(TailnetHost::report);
    let endpoints =
        report.and_then(|report| Some(report.relay.as_ref()?.endpoints.join(","))).filter(|all| !all.is_empty());
    Some(Row {
        host: Some(spec.hostname.clone()),
        tailnet_ips: report.map(|report| report.addresses.clone()).unwrap_or_default(),
        backend: format!("peer relay {}", spec.hostname),
        group: spec.group.clone(),
        tags: spec.tags.clone(),
        ..Row::new(
            format!("PeerRelay {}", relay.name),
            endpoints.unwrap_or_else(|| spec.hostname.clone()),
            ready.reason,
            ready.message,
        )
    })
}
