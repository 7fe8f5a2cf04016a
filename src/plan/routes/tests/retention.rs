//! Which hosts without routes keep their devices.

use crate::inspect::fixtures::{self, NOW};
use crate::plan::inputs::Inputs;

/// Whether the only host of `before` is kept once the objects are `after`.
fn is_kept(before: &str, after: &str) -> bool {
    let plan = |inputs: Inputs| inputs.plan(&fixtures::settings(), NOW).plan.hosts;
    let hosts = plan(fixtures::inputs(before));
    let name = hosts.keys().next().unwrap();
    let mut inputs = Inputs { hosts: fixtures::stored(&hosts), ..fixtures::inputs(after) };
    inputs.groups.retain(|group| group.metadata.name.as_deref() == Some("default"));
    let host = plan(inputs).remove(name).unwrap();
    host.unclaimed_since.is_none() || host.kept_because.is_some()
}

fn service(annotations: &str) -> String {
    format!(
        "{{apiVersion: v1, kind: Service, metadata: {{name: db, annotations: {{{annotations}}}}}, \
         spec: {{selector: {{a: b}}, clusterIP: None, ports: [{{port: 1}}]}}}}"
    )
}

#[test]
fn an_adopted_device_stays_under_its_old_manifest_but_not_after_a_rename() {
    let exposed = service("tailport.dev/expose: 'true'");
    for (after, expected) in [
        ("tailscale.com/expose: 'true'", true),
        ("tailscale.com/expose: 'true', tailport.dev/hostname: left", true),
        ("tailscale.com/expose: 'true', tailport.dev/expose: 'true', tailport.dev/hostname: new", false),
        ("", false),
    ] {
        assert_eq!(is_kept(&exposed, &service(after)), expected, "{after}");
    }
}

#[test]
fn a_host_stays_without_its_stateful_set_its_gateway_class_or_its_egress_group() {
    let set = "{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {serviceName: db, replicas: 1}}";
    let class = "{apiVersion: gateway.networking.k8s.io/v1, kind: GatewayClass, metadata: {name: own}, \
                 spec: {controllerName: tailport.dev/gateway}}";
    let gateway = "{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: gw}, \
                   spec: {gatewayClassName: own, listeners: [{name: a, protocol: HTTP, port: 80}]}}";
    let group = "{apiVersion: tailport.dev/v1alpha1, kind: ProxyGroup, metadata: {name: out}, spec: {type: egress, replicas: 1}}";
    for (missing, asking) in [
        (set, &*service("tailport.dev/expose: pods")),
        (class, gateway),
        (group, &service("tailport.dev/tailnet-target: far")),
        (group, &service("tailport.dev/tailnet-target: far, tailport.dev/proxy-group: out")),
    ] {
        let both = format!("{missing}\n---\n{asking}");
        assert!(is_kept(&both, asking) && !is_kept(&both, ""), "{asking}");
    }
}
