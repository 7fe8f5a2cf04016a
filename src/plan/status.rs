//! Computes the status of a host, a route, a group, a Service, an Ingress, a Connector and Gateway API's objects.

pub mod certificate;
pub mod connector;
pub mod gateway;
pub mod group;
pub mod host;
pub mod ingress;
pub mod peer_relay;
pub mod replicas;
pub mod route;
pub mod service;
#[cfg(test)]
mod tests;

use k8s_openapi::api::core::v1::Pod;

use crate::crd::Holder;
use crate::crd::conditions::READY;

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == READY && condition.status == "True")
}

pub fn runs_in(holder: &Holder, pod: &Pod) -> bool {
    // A draining pod is not Ready, but still serves the hosts that it holds.
    pod.metadata.uid.as_deref() == Some(Holder::pod_uid(&holder.id))
        && (is_ready(pod) || pod.metadata.deletion_timestamp.is_some())
}
