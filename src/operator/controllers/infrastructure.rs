//! The Services that carry Gateways' infrastructure labels and annotations.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Service;
use kube::{Api, ResourceExt};

use crate::cluster::{self, ActiveEvents, Cache, Error, Event, apply};
use crate::crd::names;
use crate::model::Reason;
use crate::operator::caches::{Caches, by_name};
use crate::operator::context::Context;
use crate::operator::results::Results;
use crate::plan::infrastructure;
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::on(&[&results.routes]);
    let gateway_api = caches.subscribe_to_gateway_api(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;
    let services = &labelled_services(context, caches).subscribed(&mut wake).await;

    let mut events = ActiveEvents::default();
    reconcile("infrastructure", wake, context.settings.resync, async || {
        let Some(routes) = results.routes.borrow().clone() else { return Ok(None) };
        let (hosts, objects, mut surplus) = (by_name(hosts), gateway_api.objects(), by_owner(services));
        let (mut warnings, mut outcome) = (Vec::new(), Ok(None));
        for gateway in objects.ours(context.settings.gateway_class.as_deref()) {
            let uid = gateway.uid().unwrap_or_default();
            let host =
                routes.granted.iter().find(|grant| grant.source.uid == uid).and_then(|grant| hosts.get(&grant.host));
            let Some(dns_name) = host.and_then(|host| host.report()?.dns_name.as_deref()) else {
                surplus.remove(&uid);
                continue;
            };
            let Some(service) = infrastructure::service(gateway, dns_name) else { continue };
            surplus.remove(&uid);
            if let Err(error) = apply(&api_for(context, &service), services, service).await {
                let message = format!("the Service for spec.infrastructure cannot be written: {error}");
                warnings.push(Event::warning(&**gateway, Reason::IgnoredOption, message));
                outcome = Err(error);
            }
        }
        events.update(&context.events, warnings);
        delete(context, surplus).await.and(outcome)
    })
    .await;
}

/// For an uninstall.
pub async fn delete_all(context: &Context<'_>, caches: &Caches) -> Result<(), Error> {
    let services = labelled_services(context, caches);
    services.listed().await;
    delete(context, by_owner(&services)).await
}

/// The shared cache drops the labels and the owners.
fn labelled_services(context: &Context<'_>, caches: &Caches) -> Cache<Service> {
    Cache::of(caches.watched(&context.client).into_iter().map(|scope| scope.labels(names::INFRASTRUCTURE_LABEL)))
}

/// By the Gateway's UID. A user's Service with the same label has another name.
fn by_owner(services: &Cache<Service>) -> BTreeMap<String, Service> {
    let owned = services
        .all()
        .into_iter()
        .filter_map(|service| Some((service.owner_references().first()?.uid.clone(), (*service).clone())));
    owned.filter(|(uid, service)| service.name_any() == infrastructure::service_name(uid)).collect()
}

async fn delete(context: &Context<'_>, services: BTreeMap<String, Service>) -> Result<(), Error> {
    cluster::each(services.values().map(async |service| cluster::delete(&api_for(context, service), service).await))
        .await
}

fn api_for(context: &Context<'_>, service: &Service) -> Api<Service> {
    Api::namespaced(context.client.clone(), &service.namespace().unwrap_or_default())
}
