//! The state of one namespace's routes, from only the objects in that namespace.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Event, Service};
use k8s_openapi::api::networking::v1::Ingress;
use kube::ResourceExt;
use serde::Serialize;
use serde_json::Value;

use super::rows;
use crate::crd::conditions::{self, Condition};
use crate::crd::gateway_api::GatewayObjects;
use crate::crd::names;
use crate::model::{Hostname, Reason, Severity, quote};
use crate::plan::inputs::full_name;
use crate::source::ingress::Classes;
use crate::source::{Reader, source_of};

pub struct NamespaceObjects {
    pub services: Vec<Service>,
    /// The ConfigMaps that have the team label.
    pub config_maps: Vec<ConfigMap>,
    pub ingresses: Vec<Arc<Ingress>>,
    /// Only the Gateways and the routes.
    pub gateway_api: GatewayObjects,
    /// The operator's Events. None if the caller may not list them.
    pub events: Option<Vec<Event>>,
}

/// A Service, or one key of a ConfigMap, one rule of an Ingress, a Gateway, or a route on one Gateway.
#[derive(Serialize)]
pub struct EntryState {
    pub source: String,
    pub key: String,
    /// The name of the Service that the entry points at.
    pub service: Option<String>,
    pub state: Reason,
    pub message: String,
}

impl EntryState {
    pub fn is_healthy(&self) -> bool {
        self.state.severity() == Severity::Ok
    }
}

impl NamespaceObjects {
    /// `shared_host` only has to be a valid name, because no entry shows it.
    pub fn entries(&self, shared_host: &Hostname) -> Vec<EntryState> {
        let mut entries: Vec<_> = self.services.iter().filter_map(|service| of_service(service, shared_host)).collect();
        // The operator decides which namespaces a line may point at, so this treats the namespace as trusted.
        let namespace = self.config_maps.first().and_then(ResourceExt::namespace).unwrap_or_default();
        let mut reader = Reader::new(&namespace, shared_host, false);
        reader.read_config_maps(std::iter::empty(), self.config_maps.iter().cloned().map(Arc::new));
        let latest = self.latest_events();
        // IngressClasses are outside the namespace, so another class counts only if the operator has reported on it.
        for ingress in &self.ingresses {
            let is_reported = latest.keys().any(|(uid, _)| ingress.metadata.uid.as_deref() == Some(uid));
            let class =
                ingress.spec.as_ref().and_then(|spec| spec.ingress_class_name.as_deref()).filter(|_| is_reported);
            reader.read_ingresses(&[Arc::clone(ingress)], &Classes::new(class.or(Some(names::INGRESS_CLASS)), &[]));
        }
        for claim in reader.requests.claims {
            let service = rows::service_of(&claim);
            let (state, message) =
                match (claim.audience.and(claim.config), latest.get(&(&*claim.source.uid, &*quote(&claim.key)))) {
                    (Err(fault), _) => (fault.reason, fault.message),
                    (_, Some((reason, message))) => (*reason, (*message).to_owned()),
                    _ if self.events.is_none() => (
                        Reason::Unknown,
                        "the state of this line is in its Events, and you may not list Events".to_owned(),
                    ),
                    _ => (
                        Reason::NoRecentEvent,
                        "the operator has reported no problem with this line in the last hour".to_owned(),
                    ),
                };
            entries.push(EntryState { source: claim.source.to_string(), key: claim.key, service, state, message });
        }
        entries.extend(reader.problems.into_iter().map(|problem| EntryState {
            source: problem.source.to_string(),
            key: problem.key,
            service: None,
            state: problem.fault.reason,
            message: problem.fault.message,
        }));
        entries.extend(of_gateway_api(&self.gateway_api));
        entries.sort_by(|a, b| (&a.source, &a.key).cmp(&(&b.source, &b.key)));
        entries
    }

    /// The last reason and message, by the object's UID and the quoted key.
    fn latest_events(&self) -> BTreeMap<(&str, &str), (Reason, &str)> {
        let mut events: Vec<_> = self.events.iter().flatten().collect();
        // An Event's timestamps have only seconds, but its name ends with nanoseconds.
        events.sort_by_key(|event| &event.metadata.name);
        let read = events.into_iter().filter_map(|event| {
            let (key, message) = event.message.as_ref()?.split_once(": ")?;
            Some(((event.involved_object.uid.as_deref()?, key), (Reason::from_name(event.reason.as_ref()?), message)))
        });
        read.collect()
    }
}

fn of_service(service: &Service, shared_host: &Hostname) -> Option<EntryState> {
    let stored = service.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let Condition { reason, message, .. } = conditions::get(stored, names::SERVICE_CONDITION).or_else(|| {
        let mut reader = Reader::new("", shared_host, false);
        reader.read_service(service);
        let asks = !reader.requests.claims.is_empty() || service.annotations().contains_key(names::TAILNET_TARGET);
        asks.then(|| {
            Condition::no(Reason::Pending, "the operator has not acted on it, or does not watch the namespace")
        })
    })?;
    let source = format!("Service {}", full_name(service));
    Some(EntryState { source, key: String::new(), service: Some(service.name_any()), state: reason, message })
}

/// These have conditions, so their Events are not needed.
fn of_gateway_api(objects: &GatewayObjects) -> Vec<EntryState> {
    let read = |holder: &Value| serde_json::from_value::<Vec<_>>(holder["conditions"].clone()).unwrap_or_default();
    let mut entries = Vec::new();
    for gateway in &objects.gateways {
        let ready = conditions::get(&read(&gateway.status), names::SERVICE_CONDITION);
        entries.extend(ready.map(|Condition { reason, message, .. }| EntryState {
            source: format!("Gateway {}", full_name(&**gateway)),
            key: String::new(),
            service: None,
            state: reason,
            message,
        }));
    }
    for route in objects.routes() {
        let parents = route.status["parents"].as_array().into_iter().flatten();
        for parent in parents.filter(|parent| parent["controllerName"] == names::GATEWAY_CONTROLLER) {
            let all = read(parent);
            let states = ["Accepted", "ResolvedRefs", names::SERVICE_CONDITION].map(|kind| conditions::get(&all, kind));
            entries.extend(states.into_iter().flatten().min_by_key(|state| state.is_true).map(|worst| EntryState {
                source: source_of(route.kind, route.metadata, false).to_string(),
                key: parent["parentRef"]["name"].as_str().unwrap_or_default().to_owned(),
                service: route.spec.backend_references().next().map(|backend| backend.name.clone()),
                state: worst.reason,
                message: worst.message,
            }));
        }
    }
    entries
}
