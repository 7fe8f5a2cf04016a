//! The statuses of Gateway API's objects. This controller writes no other part of them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, ObjectMeta, Patch, PatchParams};
use kube::core::GroupVersionKind;
use serde_json::{Value, json};

use crate::cluster::{self, Error};
use crate::crd::TailnetHost;
use crate::crd::gateway_api::{GROUP, GatewayObjects};
use crate::crd::names::OPERATOR;
use crate::operator::caches::{Caches, by_name};
use crate::operator::context::Context;
use crate::operator::results::{Exposure, Results};
use crate::plan::routes::gateway::Outcome;
use crate::plan::status::gateway::{self as status, Serving};
use crate::plan::status::route;
use crate::runtime::{Wake, reconcile};

/// One object's status, as it is and as it should be.
struct Update<'a> {
    kind: &'static str,
    metadata: &'a ObjectMeta,
    old: &'a Value,
    new: Value,
}

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::on(&[&results.routes]);
    let gateway_api = caches.subscribe_to_gateway_api(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;

    // The last status of each Gateway and ListenerSet that tailport serves, by UID.
    let mut written = BTreeMap::new();
    reconcile("Gateway API status", wake, context.settings.resync, async || {
        let Some(routes) = results.routes.borrow().clone() else { return Ok(None) };
        let (hosts, objects, now) = (by_name(hosts), gateway_api.objects(), Timestamp::now());
        let exposures = routes.exposures(&hosts);
        let classes = objects.classes.iter().filter(|class| class.is_ours());
        let mut updates: Vec<_> = classes
            .map(|class| Update {
                kind: "GatewayClass",
                metadata: &class.metadata,
                old: &class.status,
                new: status::of_class(class, now),
            })
            .collect();
        updates.extend(of_parents(&objects, &routes.gateway_api, &exposures, &hosts, &mut written, now));
        updates.extend(of_routes_and_policies(&objects, &routes.gateway_api, &exposures, now));
        write_all(context, updates).await.map(|()| None)
    })
    .await;
}

/// Removes tailport's addresses and entries from the objects that it serves.
pub async fn clear_status(context: &Context<'_>, caches: &Caches) -> Result<(), Error> {
    let (objects, now) = (caches.subscribe_to_gateway_api(&mut Wake::default()).await.objects(), Timestamp::now());
    let mut updates = of_routes_and_policies(&objects, &Outcome::default(), &HashMap::new(), now);
    updates.extend(objects.ours(context.settings.gateway_class.as_deref()).map(|gateway| Update {
        kind: "Gateway",
        metadata: &gateway.metadata,
        old: &gateway.status,
        new: status::of_abandoned(&gateway.status, gateway.metadata.generation, now),
    }));
    write_all(context, updates).await
}

fn serving<'a>(exposures: &'a HashMap<&str, Exposure>, gateway: &str) -> Serving<'a> {
    exposures.get(gateway).map(|own| Serving { routes: &own.routes, problems: &own.problems }).unwrap_or_default()
}

fn uid(metadata: &ObjectMeta) -> &str {
    metadata.uid.as_deref().unwrap_or_default()
}

fn of_parents<'a>(
    objects: &'a GatewayObjects,
    outcome: &Outcome,
    exposures: &HashMap<&str, Exposure>,
    hosts: &BTreeMap<String, Arc<TailnetHost>>,
    written: &mut BTreeMap<String, Value>,
    now: Timestamp,
) -> Vec<Update<'a>> {
    let gateways = objects.gateways.iter().map(|one| ("Gateway", &one.metadata, &one.status));
    let sets = objects.listener_sets.iter().map(|one| ("ListenerSet", &one.metadata, &one.status));
    let before = std::mem::take(written);
    let update = |(kind, metadata, old): (&'static str, &'a ObjectMeta, &'a Value)| {
        let is_refused = exposures.get(uid(metadata)).is_some_and(|exposure| exposure.routes.is_empty());
        let is_retained =
            |entry: &Value| route::is_retained(hosts, metadata.namespace.as_deref(), entry["value"].as_str());
        let with_retained = |mut new: Value| {
            if is_refused && old["addresses"].as_array().is_some_and(|listed| listed.iter().any(is_retained)) {
                new["addresses"].clone_from(&old["addresses"]);
            }
            new
        };
        let Some(own) = outcome.parents.get(uid(metadata)) else {
            // It has left tailport's care, and no other controller has written a status yet.
            let ours = before.get(uid(metadata)).filter(|ours| is_applied(ours, old))?;
            written.insert(uid(metadata).to_owned(), ours.clone());
            return Some(Update {
                kind,
                metadata,
                old,
                new: with_retained(status::of_abandoned(old, metadata.generation, now)),
            });
        };
        let status_of = if kind == "Gateway" { status::of_gateway } else { status::of_listener_set };
        let is_current = own.generation == metadata.generation;
        let new = if is_current { status_of(old, own, serving(exposures, &own.gateway.uid), now) } else { old.clone() };
        let new = with_retained(new);
        written.insert(uid(metadata).to_owned(), new.clone());
        Some(Update { kind, metadata, old, new })
    };
    gateways.chain(sets).filter_map(update).collect()
}

/// An object that was edited after the plan waits for the next one.
fn of_routes_and_policies<'a>(
    objects: &'a GatewayObjects,
    outcome: &Outcome,
    exposures: &HashMap<&str, Exposure>,
    now: Timestamp,
) -> Vec<Update<'a>> {
    let routes = objects.routes().filter_map(|route| {
        let (metadata, own) = (route.metadata, outcome.routes.get(uid(route.metadata)));
        let new = status::of_route(route.status, own, |gateway| serving(exposures, gateway), now);
        let is_current = own.is_none_or(|own| own.generation == metadata.generation);
        is_current.then_some(Update { kind: route.kind.name(), metadata, old: route.status, new })
    });
    let policies = objects.policies.iter().filter_map(|policy| {
        let (metadata, own) = (&policy.metadata, outcome.policies.get(uid(&policy.metadata)));
        let new = status::of_policy(&policy.status, own, now);
        let is_current = own.is_none_or(|own| own.generation == metadata.generation);
        is_current.then_some(Update { kind: "BackendTLSPolicy", metadata, old: &policy.status, new })
    });
    routes.chain(policies).collect()
}

/// The CRDs of an older Gateway API drop these fields, so their absence is no reason to write again.
fn is_applied(new: &Value, old: &Value) -> bool {
    let is_dropped = |name: &str| ["supportedFeatures", "attachedListenerSets"].contains(&name) && old[name].is_null();
    new.as_object().into_iter().flatten().all(|(name, value)| old[name] == *value || is_dropped(name))
}

async fn write_all(context: &Context<'_>, mut updates: Vec<Update<'_>>) -> Result<(), Error> {
    updates.retain(|update| !is_applied(&update.new, update.old));
    let params = PatchParams { field_manager: Some(OPERATOR.to_owned()), ..PatchParams::default() };
    let writes = updates.iter().map(async |Update { kind, metadata, new, .. }| {
        let (client, resource) =
            (context.client.clone(), ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", kind)));
        let api: Api<DynamicObject> = match &metadata.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": metadata.resource_version}, "status": new}));
        cluster::call(api.patch_status(metadata.name.as_deref().unwrap_or_default(), &params, &patch)).await.map(drop)
    });
    cluster::each(writes).await
}
