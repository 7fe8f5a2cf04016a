//! The load balancer of a peer relay.

use kube::ResourceExt;

use super::{Path, PathInputs, SERVICE_PORT, objects, udp_service};
use crate::crd::TailnetHost;
use crate::crd::conditions::Condition;
use crate::model::Reason;
use crate::plan::egress::edge::service_name;
use crate::plan::workload::HTTP_PORT;

const AWS: &str = "service.beta.kubernetes.io/aws-load-balancer-";
/// AWS would otherwise make an internal balancer, and check its health with TCP on the UDP port.
const FOR_AWS: [(&str, &str); 6] = [
    ("type", "external"),
    ("nlb-target-type", "ip"),
    ("scheme", "internet-facing"),
    ("attributes", "load_balancing.cross_zone.enabled=true"),
    ("healthcheck-protocol", "http"),
    ("healthcheck-path", "/healthz"),
];

/// Does nothing for other hosts.
pub fn add(host: &TailnetHost, snapshot: &PathInputs, path: &mut Path) {
    if host.is_claimed() && host.spec.relay.is_none() {
        return;
    }
    let name = service_name("relay", &host.name_any());
    let Some((relay, target_port)) = host.spec.role().relay().zip(host.spec.wireguard_port) else {
        // A new load balancer would have another address.
        path.kept = Some(name);
        return;
    };
    let live = snapshot.services.get(&name);
    let is_default = match snapshot.class_of.get(&host.spec.group) {
        Some(Ok(class)) => class.as_ref().is_none_or(|class| class.node_ports().is_none()),
        Some(Err(_)) | None => live.is_some(),
    };
    if relay.service.is_none() && !is_default {
        return;
    }
    let settings = relay.service.clone().unwrap_or_default();
    let port = settings.port.unwrap_or(SERVICE_PORT);
    let (mut service, slice) = objects(host, &name, udp_service("LoadBalancer", port, None), target_port, snapshot);
    let of_group = snapshot.groups.get(&host.spec.group).and_then(|group| group.status.as_ref()?.host_network_port);
    let health_port = of_group.unwrap_or(HTTP_PORT).to_string();
    let defaults = FOR_AWS.into_iter().chain([("healthcheck-port", health_port.as_str())]);
    service.annotations_mut().extend(defaults.map(|(key, value)| (format!("{AWS}{key}"), value.to_owned())));
    service.annotations_mut().extend(settings.annotations);
    path.objects.push((service, slice));

    let entries = live.and_then(|live| live.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref());
    let addresses = entries.into_iter().flatten().filter_map(|entry| entry.ip.as_ref().or(entry.hostname.as_ref()));
    let endpoint = |address: &String| {
        if address.contains(':') { format!("[{address}]:{port}") } else { format!("{address}:{port}") }
    };
    let own: Vec<_> = addresses.map(endpoint).collect();
    if own.is_empty() {
        let advice = format!(
            "Service {name} has no address yet; if the cluster has no load balancers, use a group with static endpoints"
        );
        path.condition = Some(Condition::no(Reason::LoadBalancerPending, advice));
    }
    path.endpoints.retain(|known| !own.contains(known));
    path.endpoints.extend(own);
}
