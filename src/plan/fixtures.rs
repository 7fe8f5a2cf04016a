//! Objects for the planners' tests. Each function takes JSON that is merged into a default object.

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::routes::Policy;
use crate::crd::{ProxyClass, ProxyGroup, TailnetHost};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn policy() -> Policy {
    let (shared_host, default_tags) = ("cluster".parse().unwrap(), "tag:k8s".parse().unwrap());
    Policy {
        namespace: "op".into(),
        shared_host,
        default_tags,
        control_server: <_>::default(),
        ingress_nginx: false,
        retention: std::time::Duration::from_hours(72),
    }
}

pub fn by_name<K: ResourceExt>(objects: &[Arc<K>]) -> std::collections::BTreeMap<String, Arc<K>> {
    objects.iter().map(|object| (object.name_any(), Arc::clone(object))).collect()
}

/// As a JSON merge patch does.
fn merge(value: &mut Value, patch: &Value) {
    let (Some(fields), Some(changes)) = (value.as_object_mut(), patch.as_object()) else {
        return value.clone_from(patch);
    };
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(json!({})), change);
        }
    }
}

/// `name` may start with `namespace/`. The default is the operator's namespace.
pub fn object<K: DeserializeOwned>(name: &str, usual: &Value, patch: &Value) -> Arc<K> {
    let (namespace, name) = name.split_once('/').unwrap_or(("op", name));
    let metadata =
        json!({"namespace": namespace, "name": name, "uid": name, "generation": 1, "creationTimestamp": at(0)});
    let mut object = json!({"metadata": metadata});
    merge(&mut object, usual);
    merge(&mut object, patch);
    Arc::new(serde_json::from_value(object).unwrap())
}

pub fn group(name: &str, patch: &Value) -> Arc<ProxyGroup> {
    object(name, &json!({"spec": {"type": "ingress", "allowedNamespaces": {}}}), patch)
}

pub fn class(name: &str, spec: &Value) -> Arc<ProxyClass> {
    object(name, &json!({}), &json!({"spec": spec}))
}

pub fn service(name: &str, patch: &Value) -> Arc<Service> {
    let ports = json!([{"name": "sql", "port": 5432, "protocol": "TCP"}]);
    object(name, &json!({"spec": {"selector": {"app": "db"}, "clusterIP": "10.0.0.1", "ports": ports}}), patch)
}

/// As Kubernetes labels the EndpointSlices that it makes.
pub fn slice_labels(service: &str) -> Value {
    json!({"kubernetes.io/service-name": service, "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"})
}

/// A host that runs on `pod("tailport-default-0")`, and has one open route.
pub fn host(name: &str, patch: &Value) -> Arc<TailnetHost> {
    let route = json!({"protocol": "TCP", "port": 80, "source": "Service op/db", "backend": "op/db:80", "addresses": ["10.0.0.1:80"]});
    let key = json!({"generation": 1, "machineKey": "mkey:1", "issuedAt": at(0)});
    let holder = json!({"group": "default", "replica": "tailport-default-0", "id": "tailport-default-0/1"});
    let spec = json!({"hostname": name, "group": "default", "tags": ["tag:k8s"], "owner": "op", "routes": [route], "key": key, "deviceID": "1"});
    let proxy = json!({
        "holder": holder, "login": "Running", "keyGeneration": 1, "observedGeneration": 1,
        "dnsName": format!("{name}.tail.test"), "addresses": ["100.64.0.1"],
    });
    object(name, &json!({"spec": spec, "status": {"proxy": proxy}}), patch)
}

pub fn pod(name: &str, patch: &Value) -> Arc<Pod> {
    let status = json!({"podIP": "10.1.0.1", "conditions": [{"type": "Ready", "status": "True"}]});
    object(name, &json!({"metadata": {"labels": {"tailport.dev/group": "default"}}, "status": status}), patch)
}

pub fn node(name: &str, address: &str) -> Arc<Node> {
    object(name, &json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}}), &json!({}))
}

/// A status condition.
pub fn condition(kind: &str, is_true: bool, reason: &str) -> Value {
    let status = if is_true { "True" } else { "False" };
    json!({"type": kind, "status": status, "reason": reason, "message": "", "lastTransitionTime": at(0)})
}

pub static POLICY: LazyLock<Policy> = LazyLock::new(policy);
