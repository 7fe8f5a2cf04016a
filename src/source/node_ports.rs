//! The NodePorts of a load balancer. Kubernetes adds them unasked, and they bypass the tailnet's policy.

use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::ResourceExt;
use serde_json::Value;

use crate::crd::names;

pub fn has_node_port(port: &ServicePort) -> bool {
    port.node_port.is_some_and(|number| number != 0)
}

/// Whether the port has a NodePort that nobody asked for. Without `managedFields`, as in a file, none counts as such.
pub fn is_unasked(service: &Service, port: &ServicePort) -> bool {
    let key = format!(r#"k:{{"port":{},"protocol":"{}"}}"#, port.port, port.protocol.as_deref().unwrap_or("TCP"));
    let managers = service.managed_fields();
    let is_written = managers.iter().any(|manager| !spec_fields(manager)["f:ports"][&key]["f:nodePort"].is_null());
    has_node_port(port) && !managers.is_empty() && !is_written && !asks_for_all(service)
}

/// Only server-side apply tells a written `true` from the default. Any other tool shows that it wants the NodePorts
/// by setting the field back, so that it and the operator never take turns.
fn asks_for_all(service: &Service) -> bool {
    let is_applied = service.managed_fields().iter().any(|manager| {
        manager.operation.as_deref() == Some("Apply")
            && !spec_fields(manager)["f:allocateLoadBalancerNodePorts"].is_null()
    });
    service.spec.as_ref().is_some_and(|spec| spec.allocate_load_balancer_node_ports == Some(true))
        && (is_applied || service.annotations().contains_key(names::NODE_PORTS_RELEASED))
}

fn spec_fields(manager: &ManagedFieldsEntry) -> &Value {
    manager.fields_v1.as_ref().map_or(&Value::Null, |fields| &fields.0["f:spec"])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_port_is_unasked_unless_someone_wrote_it_or_insists() {
        let allocate = json!({"f:allocateLoadBalancerNodePorts": {}});
        let of_port =
            |protocol| json!({"f:ports": {format!(r#"k:{{"port":53,"protocol":"{protocol}"}}"#): {"f:nodePort": {}}}});
        for (operation, fields, allocates, was_released, expected) in [
            ("Apply", json!({}), true, false, true),
            ("Update", allocate.clone(), true, false, true),
            ("Apply", allocate.clone(), false, true, true),
            ("Update", of_port("TCP"), true, false, true),
            ("Update", of_port("UDP"), true, false, false),
            ("Apply", allocate.clone(), true, false, false),
            ("Update", allocate.clone(), true, true, false),
            ("", Value::Null, true, false, false),
        ] {
            let manager =
                (!operation.is_empty()).then(|| json!([{"operation": operation, "fieldsV1": {"f:spec": fields}}]));
            let annotations = was_released.then(|| json!({names::NODE_PORTS_RELEASED: "true"}));
            let port = json!({"port": 53, "protocol": "UDP", "nodePort": 30053});
            let service = json!({
                "metadata": {"managedFields": manager, "annotations": annotations},
                "spec": {"allocateLoadBalancerNodePorts": allocates},
            });
            let found =
                is_unasked(&serde_json::from_value(service.clone()).unwrap(), &serde_json::from_value(port).unwrap());
            assert_eq!(found, expected, "{service}");
        }
    }
}
