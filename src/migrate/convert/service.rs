//! Services, and the values from which something makes one.

use serde_json::Value;

use super::annotations::{Role, annotate, is_egress, is_true};
use super::site::Site;
use super::{Converter, fields_at, has_official_keys, remove};
use crate::crd::names;
use crate::inspect::manifests::text_at;
use crate::inspect::official::{CLASS, Class};
use crate::migrate::{EXPOSE, FINALIZER, RANGES_WARNING};
use crate::source::SOURCE_RANGES;

pub const EGRESS_ADVICE: &str = "tailport forwards only the ports that a Service lists; write a ClusterIP Service without a \
    selector. Either list the ports, and name the device in tailport.dev/tailnet-target; or write * there, list one port, and \
    give the pods ALL_PROXY=socks5h://<Service>:<port>";

impl Converter<'_> {
    pub(super) fn service(&mut self, value: &mut Value, site: Site) {
        let part = |pointer: &str| value.pointer(pointer).cloned().unwrap_or_default();
        let (annotations, spec) = (part(&site.annotations()), part(site.spec));
        let classes = site.classes(value, Class::LoadBalancer);
        let class_field = classes.iter().find(|(_, name)| name == CLASS).map(|(pointer, _)| pointer.clone());
        let has_keys = has_official_keys(&annotations) || has_official_keys(&part(&site.labels()));
        let is_in_use = value["metadata"]["finalizers"].as_array().is_some_and(|all| all.contains(&FINALIZER.into()));
        if class_field.is_none() && !has_keys && !is_in_use {
            return;
        }
        let (is_exposed, is_egress) = (class_field.is_some() || is_true(&annotations[EXPOSE]), is_egress(&annotations));
        let has_ports = spec["ports"].as_array().is_some_and(|ports| !ports.is_empty());
        let is_alias = spec["type"] == "ExternalName";
        let obstacle = if is_egress {
            (!site.is_object || !has_ports).then_some(EGRESS_ADVICE)
        } else if is_in_use && !is_exposed && spec["type"] != "LoadBalancer" {
            Some("the official operator is still removing its proxy; keep that operator until it is done")
        } else if !is_exposed {
            let is_default = site.is_object
                && (is_in_use || spec["type"] == "LoadBalancer" && classes.is_empty() && annotations[EXPOSE].is_null());
            is_default.then_some(
                "it is on the tailnet only if the official operator is the default load balancer, which tailport never is; \
                 give it loadBalancerClass: tailscale and migrate again, or remove its annotations",
            )
        } else if spec["clusterIP"] == "None" {
            Some("the official operator does not expose a headless Service; write tailport.dev/expose to expose it now")
        } else {
            (site.is_object && is_alias && !has_ports)
                .then_some("tailport forwards only the ports that a Service lists; list them, and migrate again")
        };
        if let Some(advice) = obstacle {
            return self.unsupported(&site.annotations(), advice);
        }

        let group = self.site_annotations(value, site, Role::Service);
        if is_egress {
            return self.egress(value, &group);
        }
        let has_selector = spec["selector"].as_object().is_some_and(|selector| !selector.is_empty());
        // A patch has neither a selector nor, usually, ports.
        let is_external = is_alias || site.is_object && has_ports && !has_selector;
        self.needs.groups.entry(group).or_default().external_backends |= is_exposed && is_external;
        if let Some(pointer) = class_field {
            self.load_balancer(value, site, &pointer);
            if spec["loadBalancerSourceRanges"].as_array().is_some_and(|all| !all.is_empty())
                || annotations[SOURCE_RANGES].is_string()
            {
                self.note(site.spec, RANGES_WARNING);
            }
        }
    }

    fn egress(&mut self, service: &mut Value, group: &str) {
        if let Some(spec) = fields_at(service, "/spec") {
            spec.retain(|key, _| key == "ports");
            spec.insert("type".to_owned(), "ClusterIP".into());
        }
        // The official operator uses the Service's port as the device's port.
        remove_from_ports(service, &["targetPort", "nodePort"]);
        if group == names::DEFAULT_GROUP {
            self.note("", "it needs a ProxyGroup of type egress that allows its namespace and any tags");
        }
        if service["metadata"]["annotations"][names::ALLOW_FROM].is_null() {
            let advice = "only pods of its own namespace can use it now; to keep it open to others, list their namespaces, \
                          or *, in the annotation";
            self.note("", format!("{advice} {}", names::ALLOW_FROM));
        }
    }

    fn load_balancer(&mut self, value: &mut Value, site: Site, class_field: &str) {
        if let Some(class) = value.pointer_mut(class_field) {
            *class = names::LOAD_BALANCER_CLASS.into();
        }
        self.note(
            class_field,
            "Kubernetes cannot change a load balancer's class; replace the Service, or use tailport adopt",
        );
        // The official operator leaves the mode unset, so pods reach the Service at its tailnet address.
        if site.is_object || value.pointer(&site.annotations()).is_some_and(Value::is_object) {
            annotate(value, site, names::IP_MODE, "VIP");
        } else {
            self.note(
                class_field,
                format!("if pods dial its tailnet address, add the annotation {}: VIP", names::IP_MODE),
            );
        }
        if site.is_object && text_at(value, "/spec/type") == "LoadBalancer" {
            value["spec"]["allocateLoadBalancerNodePorts"] = false.into();
            remove(value, "/spec/healthCheckNodePort");
            remove_from_ports(value, &["nodePort"]);
        }
    }
}

pub fn remove_from_ports(service: &mut Value, fields: &[&str]) {
    let ports = service.pointer_mut("/spec/ports").and_then(Value::as_array_mut);
    for port in ports.into_iter().flatten().filter_map(Value::as_object_mut) {
        port.retain(|key, _| !fields.contains(&key.as_str()));
    }
}
