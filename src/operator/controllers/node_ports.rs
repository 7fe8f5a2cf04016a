//! Releases the NodePorts that Kubernetes gave a load balancer of tailport's class, and that nobody asked for.

use k8s_openapi::api::core::v1::{Service, ServicePort};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::cluster::{self, ActiveEvents, Error, Event};
use crate::crd::names;
use crate::model::Reason;
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::runtime::{Wake, reconcile};
use crate::source::is_our_load_balancer;
use crate::source::node_ports::is_unasked;

pub async fn run(context: &Context<'_>, caches: &Caches) {
    let mut wake = Wake::default();
    let services = caches.services.subscribe(&mut wake).await;

    let params = PatchParams { field_manager: Some(names::OPERATOR.to_owned()), ..PatchParams::default() };
    let mut events = ActiveEvents::default();
    reconcile("NodePorts", wake, context.settings.resync, async || {
        let (all, warnings) = (services.all(), Mutex::new(Vec::new()));
        let wanted = all.iter().filter_map(|service| Some((&**service, Patch::Merge(patch_for(service)?))));
        let releases = wanted.map(async |(service, patch)| {
            let api = Api::<Service>::namespaced(context.client.clone(), &service.namespace().unwrap_or_default());
            let outcome = cluster::call(api.patch(&service.name_any(), &params, &patch)).await;
            if outcome.is_ok() {
                let news =
                    "released the NodePorts that Kubernetes added, because they bypass the tailnet's access rules";
                context.events.post(Event::normal(service, Reason::NodePortsReleased, news));
            } else if let Err(Error::Refused(cause)) = &outcome {
                let advice = format!(
                    "its NodePorts bypass the tailnet's access rules, and cannot be released; \
                     set allocateLoadBalancerNodePorts: false and remove each nodePort. The API server said: {cause}"
                );
                warnings.lock().push(Event::warning(service, Reason::NodePortsOpen, advice));
            }
            outcome.map(drop)
        });
        let written = cluster::each(releases).await;
        events.update(&context.events, warnings.into_inner());
        written.map(|()| None)
    })
    .await;
}

/// None if there is nothing to release.
fn patch_for(service: &Service) -> Option<Value> {
    let ports = service.spec.as_ref().filter(|_| is_our_load_balancer(service))?.ports.as_ref()?;
    let without = |port: &ServicePort| ServicePort {
        node_port: port.node_port.filter(|_| !is_unasked(service, port)),
        ..port.clone()
    };
    let next: Vec<_> = ports.iter().map(without).collect();
    (next != *ports).then(|| {
        json!({
            "metadata": {"resourceVersion": service.resource_version(), "annotations": {names::NODE_PORTS_RELEASED: "true"}},
            "spec": {"allocateLoadBalancerNodePorts": false, "ports": next},
        })
    })
}
