//! Takes YAML text to the planner's input and to a plan, for the tests of any module.
//!
//! The text is read as `tailport check` reads it, with the operator in the namespace `tailport`. So a missing group or
//! namespace allows everything, and a Service without a ClusterIP gets 192.0.2.1. EndpointSlices and TailnetHosts are
//! read too, and a Service that has a selector but no slice gets one ready endpoint of its own in 198.51.100.0/24.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::manifests::{self, Manifest};
use super::offline::{self, Checker};
use crate::crd::{SplitDns, TailnetHost, TailnetHostSpec};
use crate::model::Protocol;
use crate::plan::fixtures::slice_labels;
use crate::plan::inputs::{Inputs, RouteSettings};
use crate::plan::routes::backend::service_of;
use crate::plan::routes::connectors::ServiceNetwork;
use crate::plan::routes::{Plan, Policy};

pub const NOW: Timestamp = Timestamp::UNIX_EPOCH;

pub fn settings() -> RouteSettings {
    let main = [("tailport/tcp-services", Protocol::Tcp), ("tailport/udp-services", Protocol::Udp)];
    RouteSettings {
        policy: Policy {
            namespace: "tailport".to_owned(),
            shared_host: "cluster".parse().unwrap(),
            default_tags: "tag:k8s".parse().unwrap(),
            control_server: <_>::default(),
            ingress_nginx: false,
            retention: std::time::Duration::from_hours(72),
        },
        main_config_maps: main.map(|(name, protocol)| (name.to_owned(), protocol)).into(),
        tunack: false,
        ingress_class: Some("tailport".to_owned()),
        gateway_class: Some("tailport".to_owned()),
        watch_namespaces: <_>::default(),
    }
}

/// Panics if an object cannot be read.
pub fn inputs(yaml: &str) -> Inputs {
    let manifests = manifests::parse("", yaml.as_bytes()).unwrap();
    let (mut slices, hosts) = (of_kind(&manifests, "EndpointSlice"), of_kind(&manifests, "TailnetHost"));
    let (Checker { inputs, report, .. }, _) = offline::read(manifests, settings(), "default", &[]);
    assert!(report.problems.is_empty(), "{}", json!(report.problems));

    let has_slice = |service: &Service| {
        let key = service.namespace().zip(service.metadata.name.clone());
        slices.iter().any(|slice: &Arc<EndpointSlice>| service_of(slice) == key)
    };
    let assumed: Vec<_> = inputs
        .services
        .iter()
        .filter(|one| !has_slice(one))
        .zip(1..)
        .filter_map(|(one, number)| slice_of(one, number))
        .collect();
    slices.extend(assumed);
    let dns = SplitDns { domain: "cluster.local".to_owned(), nameserver: "10.96.0.10".to_owned() };
    let network = Some(ServiceNetwork { ranges: vec!["10.96.0.0/16".parse().unwrap()], dns: Some(dns) });
    Inputs { slices, hosts, network, ..inputs }
}

pub fn plan(yaml: &str) -> Plan {
    inputs(yaml).plan(&settings(), NOW).plan
}

/// Plans an edit: `previous` has the hosts of the plan before it.
pub fn plan_after(yaml: &str, previous: &BTreeMap<String, TailnetHostSpec>) -> Plan {
    Inputs { hosts: stored(previous), ..inputs(yaml) }.plan(&settings(), NOW).plan
}

/// The hosts as the API server would return them, once each device has its key.
pub fn stored(hosts: &BTreeMap<String, TailnetHostSpec>) -> Vec<Arc<TailnetHost>> {
    let store = |(name, spec): (&String, &TailnetHostSpec)| {
        let mut spec = json!(spec);
        if spec["key"].is_null() && spec["service"].is_null() {
            spec["key"] = json!({"generation": 1, "machineKey": "mkey:1"});
        }
        let metadata = json!({"namespace": "tailport", "name": name, "uid": name, "generation": 1});
        Arc::new(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    };
    hosts.iter().map(store).collect()
}

fn of_kind<K: DeserializeOwned>(manifests: &[Manifest], kind: &str) -> Vec<Arc<K>> {
    let own = manifests.iter().filter(|manifest| manifest.kind().1 == kind);
    own.map(|manifest| Arc::new(serde_json::from_value(manifest.object.clone()).unwrap())).collect()
}

fn slice_of(service: &Service, number: u32) -> Option<Arc<EndpointSlice>> {
    let spec = service.spec.as_ref().filter(|spec| spec.selector.is_some())?;
    let port = |port: &ServicePort| {
        let number = if let Some(IntOrString::Int(number)) = port.target_port { number } else { port.port };
        json!({"name": port.name, "port": number, "protocol": port.protocol})
    };
    let (namespace, name) = (service.namespace(), service.name_any());
    let slice = json!({
        "metadata": {"namespace": namespace, "name": name, "labels": slice_labels(&name)},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [format!("198.51.100.{}", number % 256)]}],
        "ports": spec.ports.iter().flatten().map(port).collect::<Vec<_>>(),
    });
    Some(Arc::new(serde_json::from_value(slice).unwrap()))
}
