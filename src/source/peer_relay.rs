//! PeerRelays.

use std::net::SocketAddr;
use std::sync::Arc;

use kube::ResourceExt;

use super::host::{HostRequest, written};
use super::{Reader, near_miss, source_of};
use crate::crd::{PeerRelay, Relay};
use crate::model::subnet::is_forbidden;
use crate::model::{Fault, Reason, SourceKind, quote};

const ELASTIC_IP: &str = "service.beta.kubernetes.io/aws-load-balancer-eip-allocations";
const SUBNET: &str = "service.beta.kubernetes.io/aws-load-balancer-subnets";

impl Reader<'_> {
    pub fn read_peer_relay(&mut self, relay: &Arc<PeerRelay>) {
        let (source, spec) = (source_of(SourceKind::PeerRelay, &relay.metadata, false), &relay.spec);
        for (key, fault) in relay.annotations().keys().filter_map(|key| Some((key, near_miss::unknown(key, &[], &[])?)))
        {
            self.report(&source, key, fault);
        }
        let mut endpoints = Vec::new();
        for text in &spec.static_endpoints {
            match text.trim().parse::<SocketAddr>() {
                Ok(endpoint) if endpoint.port() > 0 && !is_forbidden(endpoint.ip()) => {
                    endpoints.push(endpoint.to_string());
                }
                _ => {
                    let advice = format!(
                        "{} is no address and port that a client can use; write it like 192.0.2.1:41641",
                        quote(text)
                    );
                    self.report(&source, "spec.staticEndpoints", Fault::new(Reason::InvalidRoute, advice));
                }
            }
        }
        for replica in 0..spec.replicas.unwrap_or(1) {
            let name = format!("{}-{replica}", written(spec.hostname_prefix.as_ref()).unwrap_or(&source.name));
            let mut host =
                HostRequest::new(&source, &name, "spec.hostnamePrefix", spec.proxy_group.as_ref(), &spec.tags);
            let mut service = spec.service.clone();
            match spec.aws.as_ref().map(|aws| aws.elastic_ips.get(usize::from(replica))) {
                Some(Some(own)) => {
                    let pinned = [(ELASTIC_IP, &own.allocation_id), (SUBNET, &own.subnet_id)];
                    service
                        .get_or_insert_default()
                        .annotations
                        .extend(pinned.map(|(key, id)| (key.to_owned(), id.clone())));
                }
                Some(None) => {
                    host.group = Err(Fault::invalid(format!("{name} has no entry in aws.elasticIPs; add one")));
                }
                None => {}
            }
            let relay = Relay { name: source.name.clone(), replica, service, endpoints: endpoints.clone() };
            self.requests.relays.push((host, relay));
        }
    }
}
