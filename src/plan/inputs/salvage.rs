//! What still counts of a Gateway API object that cannot be decoded. Without it, a route's requests would go to a wider
//! rule, and a policy's backend would be dialled without TLS.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::crd::Undecodable;
use crate::crd::gateway_api::route::{RouteSpec, RuleSpec};
use crate::crd::gateway_api::{BackendTlsPolicy, GatewayObjects, GrpcRoute, HttpRoute, PolicySpec, TlsRoute};

pub fn add(objects: &mut Arc<GatewayObjects>, object: &Undecodable) {
    let (metadata, status, spec) = (object.metadata.clone(), object.status.clone(), &object.spec);
    match &*object.kind {
        "HTTPRoute" => {
            Arc::make_mut(objects).http_routes.push(HttpRoute { metadata, spec: route(spec), status }.into());
        }
        "GRPCRoute" => {
            Arc::make_mut(objects).grpc_routes.push(GrpcRoute { metadata, spec: route(spec), status }.into());
        }
        "TLSRoute" => Arc::make_mut(objects).tls_routes.push(TlsRoute { metadata, spec: route(spec), status }.into()),
        "BackendTLSPolicy" => {
            // A policy without a CA is invalid, which closes its backends.
            let spec = PolicySpec { target_refs: readable(&spec["targetRefs"]), validation: <_>::default() };
            Arc::make_mut(objects).policies.push(BackendTlsPolicy { metadata, spec, status }.into());
        }
        _ => {}
    }
}

/// Each rule gets a filter that tailport does not have, so it admits nobody.
fn route(spec: &Value) -> RouteSpec {
    let closed = |rule: &Value| RuleSpec {
        // Without matches, a rule takes every request.
        matches: serde_json::from_value(rule["matches"].clone()).unwrap_or_default(),
        filters: readable(&json!([{"type": "Undecodable"}])),
        backend_refs: readable(&rule["backendRefs"]),
        ..RuleSpec::default()
    };
    let rules =
        spec["rules"].as_array().map_or_else(|| vec![closed(&Value::Null)], |all| all.iter().map(closed).collect());
    let hostnames = serde_json::from_value(spec["hostnames"].clone()).unwrap_or_default();
    RouteSpec { parent_refs: readable(&spec["parentRefs"]), hostnames, rules, ..RouteSpec::default() }
}

fn readable<T: DeserializeOwned>(list: &Value) -> Vec<T> {
    list.as_array().into_iter().flatten().filter_map(|item| T::deserialize(item).ok()).collect()
}
