//! Keeps Services' port annotations as lines in another ingress controller's ConfigMaps.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Service};

use crate::cluster::{self, ActiveEvents, Cache, Event};
use crate::model::{Claim, Fault, Problem, Reason};
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::operator::results::Results;
use crate::plan::inputs::Inputs;
use crate::plan::routes::mirror::{self, Refusals};
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mirrors = &context.settings.mirrors;
    if mirrors.is_empty() {
        return;
    }
    let mut wake = Wake::on(&[&results.routes]);
    let services = caches.services.subscribe(&mut wake).await;
    let config_maps =
        Cache::of(mirrors.iter().map(|(_, name)| name.scope(&context.client))).subscribed(&mut wake).await;

    let mut events = ActiveEvents::default();
    reconcile("mirror", wake, context.settings.resync, async || {
        let Some(routes) = results.routes.borrow().clone() else { return Ok(None) };
        let refusals =
            Refusals { problems: &routes.problems, with_hand_written_slices: &routes.with_hand_written_slices };
        let (writes, problems) = plan(context, services, &config_maps, &refusals);
        events.update(&context.events, Event::of_problems(&problems));
        cluster::each(writes.iter().map(|config_map| context.store(config_map))).await.map(|()| None)
    })
    .await;
}

fn plan(
    context: &Context,
    services: &Cache<Service>,
    config_maps: &Cache<ConfigMap>,
    refusals: &Refusals,
) -> (Vec<ConfigMap>, Vec<Problem>) {
    let settings = context.settings.for_routes();
    let reader = Inputs { services: services.all(), ..Inputs::default() }.read(&settings);
    let claims = [reader.requests.claims, reader.requests.unreadable].concat();
    let service_of = |claim: &Claim| services.get(Some(&claim.source.namespace), &claim.source.name);
    let (mut writes, mut problems) = (Vec::new(), Vec::new());
    for (protocol, name) in &context.settings.mirrors {
        let existing = config_maps.get(Some(&name.namespace), &name.name);
        if existing.is_none() && !context.settings.create_mirrors {
            let advice = format!(
                "it is not mirrored, because ConfigMap {}/{} does not exist; create it, or set the Helm value mirror.create",
                name.namespace, name.name
            );
            let fault = Fault::new(Reason::NotMirrored, advice);
            let problem = |claim: &Claim| Problem {
                source: Arc::clone(&claim.source),
                key: claim.key.clone(),
                fault: fault.clone(),
            };
            problems.extend(mirror::candidates(&claims, *protocol).map(problem));
            continue;
        }
        let current = existing.as_deref().cloned().unwrap_or_else(|| name.empty());
        let (wanted, refused) = mirror::plan(&current, *protocol, &claims, service_of, refusals, context.namespace());
        problems.extend(refused);
        if existing.as_deref() != Some(&wanted) {
            writes.push(wanted);
        }
    }
    (writes, problems)
}
