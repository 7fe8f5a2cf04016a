//! The status of exposed and egress Services. Nothing else of a Service is ever written.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::egress::EgressConditions;
use super::routes::{Outcome, Outcomes};
use crate::cluster::{self, Error};
use crate::crd::TailnetHost;
use crate::crd::conditions::{self, Condition};
use crate::crd::names::{OPERATOR, SERVICE_CONDITION};
use crate::model::Problem;
use crate::operator::context::{Context, by_name};
use crate::plan::status;
use crate::runtime::{Wake, reconcile};
use crate::source::is_our_load_balancer;

pub async fn run(context: &Context<'_>, outcomes: &Outcomes, egress: &EgressConditions) {
    let wake = Wake::on(&[outcomes, egress, &context.services, &context.hosts]);
    reconcile("Service status", wake, context.settings.resync, async || {
        let latest = outcomes.borrow().clone().zip(egress.borrow().clone());
        match latest {
            Some((outcome, egress)) => report(context, &outcome, &egress).await.map(|()| None),
            None => Ok(None),
        }
    })
    .await;
}

#[derive(Default)]
struct Exposure<'a> {
    hosts: Vec<&'a TailnetHost>,
    problems: Vec<&'a Problem>,
}

/// Services that neither `outcome` nor `egress` mentions lose what was written on them.
pub async fn report(
    context: &Context<'_>,
    outcome: &Outcome,
    egress: &BTreeMap<String, Condition>,
) -> Result<(), Error> {
    let hosts = by_name(&context.hosts);
    let mut exposures = HashMap::<&str, Exposure>::new();
    for (source, names) in &outcome.granted {
        exposures
            .entry(&source.uid)
            .or_default()
            .hosts
            .extend(names.iter().filter_map(|name| hosts.get(name).map(AsRef::as_ref)));
    }
    for problem in &outcome.problems {
        exposures.entry(&problem.source.uid).or_default().problems.push(problem);
    }
    let services = context.services.all();
    let standing_of = |service: &Service| {
        let uid = service.metadata.uid.as_deref()?;
        let exposure = exposures.get(uid).map(|exposure| status::of_service(&exposure.hosts, &exposure.problems));
        egress.get(uid).map(|condition| (condition.clone(), Vec::new())).or(exposure)
    };
    cluster::each(services.iter().map(|service| write_status(context, service, standing_of(service)))).await
}

async fn write_status(
    context: &Context<'_>,
    service: &Service,
    events: Option<(Condition, Vec<LoadBalancerIngress>)>,
) -> Result<(), Error> {
    let current = service.status.clone().unwrap_or_default();
    let current = (
        current.conditions.unwrap_or_default(),
        current.load_balancer.and_then(|status| status.ingress).unwrap_or_default(),
    );
    let (mut conditions, mut ingress) = current.clone();
    match &events {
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
        ingress = events.map(|(_, ingress)| ingress).unwrap_or_default();
    }
    if (&conditions, &ingress) == (&current.0, &current.1) {
        return Ok(());
    }
    // The lists are replaced whole, so the version guards what others have put in them.
    let patch = json!({
        "metadata": {"resourceVersion": service.resource_version()},
        "status": {"conditions": conditions, "loadBalancer": {"ingress": ingress}},
    });
    let api = Api::<Service>::namespaced(context.client.clone(), &service.namespace().unwrap_or_default());
    let as_us = PatchParams { field_manager: Some(OPERATOR.to_owned()), ..PatchParams::default() };
    cluster::call(api.patch_status(&service.name_any(), &as_us, &Patch::Merge(patch))).await.map(drop)
}
