//! Reads Gateway API's objects from manifests.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde::de::DeserializeOwned;

use super::{Checker, finding_for};
use crate::crd::gateway_api::GatewayObjects;
use crate::inspect::Finding;
use crate::inspect::manifests::Manifest;
use crate::model::Reason;
use crate::source::source_of;

impl Checker {
    pub(super) fn take_for_gateway(&mut self, manifest: &Manifest) {
        match manifest.kind().1 {
            "GatewayClass" => self.add(manifest, |all| &mut all.classes),
            "Gateway" => self.add(manifest, |all| &mut all.gateways),
            "ListenerSet" => self.add(manifest, |all| &mut all.listener_sets),
            "HTTPRoute" => self.add(manifest, |all| &mut all.http_routes),
            "GRPCRoute" => self.add(manifest, |all| &mut all.grpc_routes),
            "TLSRoute" => self.add(manifest, |all| &mut all.tls_routes),
            "TCPRoute" => self.add(manifest, |all| &mut all.tcp_routes),
            "UDPRoute" => self.add(manifest, |all| &mut all.udp_routes),
            "ReferenceGrant" => self.add(manifest, |all| &mut all.grants),
            "BackendTLSPolicy" => self.add(manifest, |all| &mut all.policies),
            "ConfigMap" => self.deserialize_as(manifest, manifest.object.clone(), |objects, map: ConfigMap| {
                let key = (map.namespace().unwrap_or_default(), map.name_any());
                Arc::make_mut(&mut objects.gateway_api).config_maps.insert(key, Arc::new(map));
            }),
            _ => {
                self.note(manifest, Reason::NotRead, "tailport does not read this kind; check its spelling".to_owned());
            }
        }
    }

    fn add<K: DeserializeOwned>(&mut self, manifest: &Manifest, list: fn(&mut GatewayObjects) -> &mut Vec<Arc<K>>) {
        self.deserialize_as(manifest, manifest.object.clone(), |objects, object| {
            list(Arc::make_mut(&mut objects.gateway_api)).push(Arc::new(object));
        });
    }
}

/// A note for each parentRef that leads out of the files.
pub fn missing_parents(objects: &GatewayObjects, files: &BTreeMap<String, Manifest>) -> Vec<Finding> {
    let mut notes = Vec::new();
    for route in objects.routes() {
        let source = source_of(route.kind, route.metadata, false);
        let parents = route.spec.parent_refs.iter().filter_map(|parent| {
            Some(format!("{} {}/{}", parent.gateway_kind()?, parent.namespace_or(&source.namespace), parent.name))
        });
        for parent in parents.filter(|parent| !files.contains_key(parent)) {
            let message = format!("{parent} is not in the files, so the route was not checked");
            notes.extend(files.get(&source.to_string()).map(|own| finding_for(own, "", Reason::NotRead, message)));
        }
    }
    notes
}
