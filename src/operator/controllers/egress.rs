//! Gives egress Services their port assignments and EndpointSlices.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, ResourceExt};

use crate::cluster::{self, ActiveEvents, Cache, Error, Event};
use crate::crd::{EgressRoute, ProxyGroup};
use crate::operator::caches::{Caches, by_name, namespace_labels};
use crate::operator::context::Context;
use crate::operator::results::Results;
use crate::plan::egress::{self, EgressPlan, EgressSnapshot, MANAGED_BY};
use crate::plan::inputs::identity_owners;
use crate::runtime::{Wake, reconcile};
use crate::source::egress::EgressService;

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::default();
    let services = caches.services.subscribe(&mut wake).await;
    let groups = caches.groups.subscribe(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;
    let pods = caches.pods.subscribe(&mut wake).await;
    let namespaces = caches.namespaces.subscribe(&mut wake).await;
    let identities = caches.identities.subscribe(&mut wake).await;
    let config_maps = caches.main_config_maps.subscribe(&mut wake).await;
    let slices = our_slices(context, caches).subscribed(&mut wake).await;

    let settings = context.settings.for_routes();
    let mut events = ActiveEvents::default();
    reconcile("egress", wake, context.settings.resync, async || {
        let snapshot = EgressSnapshot {
            policy: &context.settings.policy,
            groups: by_name(groups),
            hosts: hosts.all(),
            pods: by_name(pods),
            identity_owners: identity_owners(
                identities.all().iter().map(|secret| &secret.metadata),
                &context.settings.policy,
            ),
            handed_to: settings.handed_to(&config_maps.all()),
            namespace_labels: namespace_labels(namespaces),
        };
        let mut services = EgressService::read_all(&services.all());
        for service in &mut services {
            service.check_callers_are_watched(&context.settings.watch_namespaces);
        }
        let EgressPlan { routes, slices: wanted, conditions, problems } =
            egress::plan(&services, &snapshot, Timestamp::now());
        events.update(&context.events, Event::of_problems(&problems));
        let conditions = Some(Arc::new(conditions));
        results.egress.send_if_modified(|current| std::mem::replace(current, conditions) != *current);

        let assignments =
            routes.iter().filter_map(|(name, routes)| Some(assign(context, snapshot.groups.get(name)?, routes)));
        let assigned = cluster::each(assignments).await;
        assigned.and(sync_slices(context, &slices, wanted).await).map(|()| None)
    })
    .await;
}

pub async fn delete_slices(context: &Context<'_>, caches: &Caches) -> Result<(), Error> {
    let slices = our_slices(context, caches);
    slices.listed().await;
    sync_slices(context, &slices, Vec::new()).await
}

fn our_slices(context: &Context, caches: &Caches) -> Cache<EndpointSlice> {
    let selector = format!("{}={}", MANAGED_BY.0, MANAGED_BY.1);
    Cache::of(caches.watched(&context.client).into_iter().map(|scope| scope.labels(&selector)))
}

async fn assign(context: &Context<'_>, group: &ProxyGroup, routes: &[EgressRoute]) -> Result<(), Error> {
    // Write only if the assignments have not changed since the plan. Otherwise a port could be assigned twice.
    let change = |live: &mut ProxyGroup| {
        if live.egress_routes() == group.egress_routes() && live.egress_routes() != routes {
            live.status.get_or_insert_default().egress_routes = routes.to_vec();
        }
    };
    cluster::update_status(&Api::all(context.client.clone()), group, change).await.map(drop)
}

async fn sync_slices(
    context: &Context<'_>,
    cache: &Cache<EndpointSlice>,
    wanted: Vec<EndpointSlice>,
) -> Result<(), Error> {
    let api = |slice: &EndpointSlice| Api::namespaced(context.client.clone(), &slice.namespace().unwrap_or_default());
    let key = |slice: &EndpointSlice| (slice.namespace(), slice.name_any(), slice.address_type.clone());
    let keep: BTreeSet<_> = wanted.iter().map(key).collect();
    let mut surplus = cache.all();
    surplus.retain(|slice| !keep.contains(&key(slice)));
    let pruned = cluster::each(surplus.iter().map(async |slice| cluster::delete(&api(slice), &**slice).await)).await;
    pruned.and(
        cluster::each(wanted.into_iter().map(async |slice| cluster::apply(&api(&slice), cache, slice).await.map(drop)))
            .await,
    )
}
