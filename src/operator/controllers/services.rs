//! The status of exposed and egress Services. This controller writes no other part of a Service.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::cluster::{self, Cache, Error};
use crate::crd::TailnetHost;
use crate::crd::conditions::{self, Condition};
use crate::crd::names::{OPERATOR, SERVICE_CONDITION};
use crate::operator::caches::{Caches, by_name};
use crate::operator::context::Context;
use crate::operator::results::{Results, RoutesResult};
use crate::plan::status::{route, service};
use crate::runtime::{Wake, reconcile};
use crate::source::is_our_load_balancer;

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::on(&[&results.routes, &results.egress]);
    let services = caches.services.subscribe(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;

    reconcile("Service status", wake, context.settings.resync, async || {
        let latest = results.routes.borrow().clone().zip(results.egress.borrow().clone());
        match latest {
            Some((routes, egress)) => report(context, services, hosts, &routes, &egress).await.map(|()| None),
            None => Ok(None),
        }
    })
    .await;
}

/// Writes each Service's status. Clears tailport's status from Services that are in neither `routes` nor `egress`.
pub async fn report(
    context: &Context<'_>,
    services: &Cache<Service>,
    hosts: &Cache<TailnetHost>,
    routes: &RoutesResult,
    egress: &BTreeMap<String, Condition>,
) -> Result<(), Error> {
    let hosts = by_name(hosts);
    let exposures = routes.exposures(&hosts);
    let services = services.all();
    let status_of = |service: &Service| {
        let uid = service.metadata.uid.as_deref()?;
        let exposure = exposures.get(uid).map(|exposure| {
            let (condition, ingress) = service::of_service(service, &exposure.routes, &exposure.problems);
            let listed = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
            let is_retained = |entry: &LoadBalancerIngress| {
                route::is_retained(&hosts, service.metadata.namespace.as_deref(), entry.ip.as_deref())
            };
            let retained = listed.filter(|listed| exposure.routes.is_empty() && listed.iter().any(is_retained));
            (condition, retained.cloned().unwrap_or(ingress))
        });
        egress.get(uid).map(|condition| (condition.clone(), Vec::new())).or(exposure)
    };
    cluster::each(services.iter().map(|service| write_status(context, service, status_of(service)))).await
}

async fn write_status(
    context: &Context<'_>,
    service: &Service,
    status: Option<(Condition, Vec<LoadBalancerIngress>)>,
) -> Result<(), Error> {
    let current = service.status.clone().unwrap_or_default();
    let current = (
        current.conditions.unwrap_or_default(),
        current.load_balancer.and_then(|status| status.ingress).unwrap_or_default(),
    );
    let (mut conditions, mut ingress) = current.clone();
    match &status {
        Some((condition, _)) => {
            conditions::set(
                &mut conditions,
                SERVICE_CONDITION,
                condition,
                service.metadata.generation,
                Timestamp::now(),
            );
        }
        None => conditions.retain(|condition| condition.type_ != SERVICE_CONDITION),
    }
    if is_our_load_balancer(service) {
        ingress = status.map(|(_, ingress)| ingress).unwrap_or_default();
    }
    if (&conditions, &ingress) == (&current.0, &current.1) {
        return Ok(());
    }
    // The patch replaces whole lists, so `resourceVersion` protects the entries that others have added.
    let patch = json!({
        "metadata": {"resourceVersion": service.resource_version()},
        "status": {"conditions": conditions, "loadBalancer": {"ingress": ingress}},
    });
    let api = Api::<Service>::namespaced(context.client.clone(), &service.namespace().unwrap_or_default());
    let params = PatchParams { field_manager: Some(OPERATOR.to_owned()), ..PatchParams::default() };
    cluster::call(api.patch_status(&service.name_any(), &params, &Patch::Merge(patch))).await.map(drop)
}
