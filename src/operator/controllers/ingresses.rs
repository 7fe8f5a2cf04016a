//! The status of Ingresses. This controller writes no other part of an Ingress.

use std::collections::HashMap;

use k8s_openapi::api::networking::v1::{Ingress, IngressLoadBalancerIngress};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::cluster::{self, Error};
use crate::crd::names::OPERATOR;
use crate::operator::caches::{Caches, by_name};
use crate::operator::context::Context;
use crate::operator::results::Results;
use crate::plan::status::{ingress, route};
use crate::runtime::{Wake, reconcile};
use crate::source::ingress::Classes;

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::on(&[&results.routes]);
    let ingresses = caches.ingresses.subscribe(&mut wake).await;
    let classes = caches.ingress_classes.subscribe(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;

    // The last status of each Ingress that tailport serves, by UID.
    let mut written = HashMap::new();
    reconcile("Ingress status", wake, context.settings.resync, async || {
        let Some(routes) = results.routes.borrow().clone() else { return Ok(None) };
        let (hosts, all) = (by_name(hosts), ingresses.all());
        let exposures = routes.exposures(&hosts);
        let classes = Classes::new(context.settings.ingress_class.as_deref(), &classes.all());

        let (before, mut writes) = (std::mem::take(&mut written), Vec::new());
        for object in &all {
            let uid = object.uid().unwrap_or_default();
            let (namespace, listed) = (object.metadata.namespace.as_deref(), status_of(object));
            let is_retained = || listed.iter().any(|entry| route::is_retained(&hosts, namespace, entry.ip.as_deref()));
            if let Some(refused) = exposures.get(&*uid).filter(|exposure| exposure.routes.is_empty() && is_retained()) {
                let status = ingress::refused(listed, &refused.problems);
                writes.push(write_status(context, object, status.clone()));
                written.insert(uid, status);
            } else if classes.serves(object) {
                let status = exposures.get(&*uid).map(|exposure| ingress::status(&exposure.routes, &exposure.problems));
                writes.push(write_status(context, object, status.clone().unwrap_or_default()));
                written.insert(uid, status.unwrap_or_default());
            } else if let Some(ours) = before.get(&uid).filter(|ours| !ours.is_empty() && *ours == status_of(object)) {
                // The Ingress has moved to another class, whose controller has not written a status yet. A plan that
                // still has its routes is older than that, and cannot say whether it keeps its device.
                if exposures.get(&*uid).is_none_or(|exposure| exposure.routes.is_empty()) {
                    writes.push(write_status(context, object, Vec::new()));
                }
                written.insert(uid, ours.clone());
            }
        }
        cluster::each(writes).await.map(|()| None)
    })
    .await;
}

/// Removes tailport's addresses from the Ingresses that it serves.
pub async fn clear_status(context: &Context<'_>, caches: &Caches) -> Result<(), Error> {
    let classes = Classes::new(context.settings.ingress_class.as_deref(), &caches.ingress_classes.listed().await.all());
    let all = caches.ingresses.listed().await.all();
    let served = all.iter().filter(|object| classes.serves(object));
    cluster::each(served.map(|object| write_status(context, object, Vec::new()))).await
}

fn status_of(object: &Ingress) -> &[IngressLoadBalancerIngress] {
    object.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_deref()).unwrap_or_default()
}

async fn write_status(
    context: &Context<'_>,
    object: &Ingress,
    status: Vec<IngressLoadBalancerIngress>,
) -> Result<(), Error> {
    if status == status_of(object) {
        return Ok(());
    }
    let patch = json!({
        "metadata": {"resourceVersion": object.resource_version()},
        "status": {"loadBalancer": {"ingress": status}},
    });
    let api = Api::<Ingress>::namespaced(context.client.clone(), &object.namespace().unwrap_or_default());
    let params = PatchParams { field_manager: Some(OPERATOR.to_owned()), ..PatchParams::default() };
    cluster::call(api.patch_status(&object.name_any(), &params, &Patch::Merge(patch))).await.map(drop)
}
