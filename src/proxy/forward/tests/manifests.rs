//! The objects of these tests. A name without a namespace is in `a`, and an annotation without a prefix is tailport's.

use serde_json::{Value, json};

pub const SERVICES: [&str; 3] = ["a/app", "a/other", "b/app"];

pub fn object(api_version: &str, kind: &str, name: &str, annotations: &Value, spec: &Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("a", name));
    let full = |key: &String| if key.contains('/') { key.clone() } else { format!("tailport.dev/{key}") };
    let annotations: Value = annotations.as_object().unwrap().iter().map(|(key, it)| (full(key), it.clone())).collect();
    let metadata = json!({"namespace": namespace, "name": name, "annotations": annotations});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

pub fn of_gateway_api(kind: &str, name: &str, annotations: &Value, spec: &Value) -> Value {
    object("gateway.networking.k8s.io/v1", kind, name, annotations, spec)
}

pub fn service(name: &str) -> Value {
    let ports = json!([{"name": "web", "port": 80}, {"name": "metrics", "port": 90}]);
    object("v1", "Service", name, &json!({}), &json!({"selector": {"app": name.replace('/', "-")}, "ports": ports}))
}

pub fn lines(name: &str, annotations: &Value, data: &Value) -> Value {
    let mut config_map = object("v1", "ConfigMap", name, annotations, data);
    config_map["data"] = config_map.as_object_mut().unwrap().remove("spec").unwrap();
    with(config_map, "/metadata/labels", json!({"tailport.dev/services": "tcp"}))
}

/// Each rule is `[<host>]<prefix> <Service>`.
pub fn ingress(name: &str, annotations: &Value, rules: &[&str]) -> Value {
    let rule = |text: &&str| {
        let (place, service) = text.split_once(' ').unwrap();
        let (host, path) = place.split_at(place.find('/').unwrap());
        let backend = json!({"service": {"name": service, "port": {"number": 80}}});
        let host = Some(host).filter(|host| !host.is_empty());
        json!({"host": host, "http": {"paths": [{"path": path, "pathType": "Prefix", "backend": backend}]}})
    };
    let spec = json!({"ingressClassName": "tailport", "rules": rules.iter().map(rule).collect::<Value>()});
    object("networking.k8s.io/v1", "Ingress", name, annotations, &spec)
}

/// The Gateway `a/gateway`, whose host is `gw`. Its listeners `http` and `https` take every namespace's routes.
pub fn gateway(annotations: &Value) -> Value {
    let listener = |name: &str, port: u16| json!({"name": name, "protocol": name.to_uppercase(), "port": port, "allowedRoutes": {"namespaces": {"from": "All"}}});
    let spec = json!({"gatewayClassName": "tailport", "listeners": [listener("http", 80), listener("https", 443)]});
    with(of_gateway_api("Gateway", "gateway", annotations, &spec), "/metadata/annotations/tailport.dev~1hostname", "gw")
}

pub fn route(name: &str, annotations: &Value, prefix: &str, service: &str) -> Value {
    let rule = json!({"matches": [{"path": {"value": prefix}}], "backendRefs": [{"name": service, "port": 80}]});
    let spec = json!({"parentRefs": [{"namespace": "a", "name": "gateway"}], "rules": [rule]});
    of_gateway_api("HTTPRoute", name, annotations, &spec)
}

/// Lets the routes of `a` use the Services of `b`.
pub fn grant() -> Value {
    let from = json!([{"group": "gateway.networking.k8s.io", "kind": "HTTPRoute", "namespace": "a"}]);
    let spec = json!({"from": from, "to": [{"group": "", "kind": "Service"}]});
    object("gateway.networking.k8s.io/v1beta1", "ReferenceGrant", "b/grant", &json!({}), &spec)
}

/// Sets the field at a JSON pointer. `-` adds to a list.
pub fn with(mut object: Value, pointer: &str, value: impl Into<Value>) -> Value {
    let (parent, field) = pointer.rsplit_once('/').unwrap();
    match object.pointer_mut(parent).unwrap() {
        Value::Array(items) => items.push(value.into()),
        fields => fields[field.replace("~1", "/")] = value.into(),
    }
    object
}

pub fn annotated(object: Value, key: &str, value: &str) -> Value {
    let key = if key.contains('/') { key.replace('/', "~1") } else { format!("tailport.dev~1{key}") };
    with(object, &format!("/metadata/annotations/{key}"), value)
}

/// An Ingress of the host `web`. The settings are ingress-nginx's annotations, as `<name>=<value>`.
pub fn of_nginx(name: &str, settings: &[&str], rules: &[&str]) -> Value {
    let pairs = settings.iter().map(|setting| setting.split_once('=').unwrap());
    let annotations = pairs.map(|(name, value)| (format!("nginx.ingress.kubernetes.io/{name}"), json!(value)));
    annotated(ingress(name, &annotations.collect(), rules), "hostname", "web")
}
