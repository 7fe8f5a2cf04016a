//! The rows of Connectors.

use super::Row;
use crate::crd::TailnetHostSpec;
use crate::crd::conditions::{self, Condition, READY};
use crate::model::subnet::EXIT_ROUTES;
use crate::model::{Link, Reason};
use crate::plan::inputs::Inputs;

/// One row for each of a host's subnet routes, and one for its exit node.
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
    router.routes.iter().map(|route| row(std::slice::from_ref(route), "subnet router")).chain(exit).collect()
}
