//! Resolves a route's backendRefs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::not_permitted;
use super::policies::Policies;
use crate::crd::ProxyGroup;
use crate::crd::gateway_api::Reference;
use crate::model::{
    Backend, BackendRef, Backends, Endpoints, Fault, Protocol, Reason, ServicePort, Source, SourceKind, Target, quote,
};
use crate::plan::routes::Planner;
use crate::plan::routes::backend::{ServiceKey, key_of};

pub struct BackendResolver<'a> {
    pub planner: &'a Planner<'a>,
    pub policies: &'a Policies,
    /// The Gateway's group.
    pub group: Option<&'a ProxyGroup>,
}

/// What the backendRefs of one route lead to. Each fault comes with its key.
#[derive(Default)]
pub struct Resolution {
    pub backends: Backends,
    pub services: BTreeSet<ServiceKey>,
    pub unresolved: Vec<(String, Fault)>,
    /// For references that are valid, but do not work now.
    pub failures: Vec<(String, Fault)>,
}

impl BackendResolver<'_> {
    /// Returns the backend's name, or None if its share of the traffic must fail.
    pub fn resolve(&self, route: &Source, reference: &Reference, found: &mut Resolution) -> Option<BackendRef> {
        let target = target_of(route, reference);
        let (name, catalog) = (target.to_string(), &self.planner.snapshot.catalog);
        let protocol = if route.kind == SourceKind::UdpRoute { Protocol::Udp } else { Protocol::Tcp };
        let endpoints = match self.check(route, reference, &target).and_then(|()| catalog.resolve(&target, protocol)) {
            Ok(endpoints) => endpoints,
            Err(fault) if fault.reason == Reason::NoEndpoints => Endpoints::Unavailable,
            Err(fault) => {
                found.unresolved.push((name, fault));
                return None;
            }
        };
        if matches!(route.kind, SourceKind::TcpRoute | SourceKind::TlsRoute) {
            let checked = self.planner.check_plain_route(&route.reference(), &target);
            checked.map_err(|fault| found.failures.push((name.clone(), fault))).ok()?;
        }
        found.failures.extend(catalog.check_endpoints(&target).err().map(|fault| (name.clone(), fault)));

        let mut tls = None;
        if !matches!(route.kind, SourceKind::TcpRoute | SourceKind::UdpRoute) {
            found.services.insert(key_of(&target));
            let policy = self.policies.for_port(&key_of(&target), catalog.port_name(&target, protocol));
            tls = policy.map_err(|fault| found.failures.push((name.clone(), fault))).ok()?;
        }
        let backend = Backend { tls, ..catalog.backend(&target, protocol, endpoints) };
        let name = BackendRef { target, for_tls_route: route.kind == SourceKind::TlsRoute };
        found.backends.insert(name.clone(), Arc::new(backend));
        Some(name)
    }

    fn check(&self, route: &Source, reference: &Reference, target: &Target) -> Result<(), Fault> {
        let Target { namespace, service, .. } = target;
        if !reference.is_core("Service") {
            return Err(Fault::new(Reason::InvalidKind, format!("{} is not a Service; name one", quote(service))));
        }
        if reference.port.is_none_or(|port| port == 0) {
            return Err(Fault::new(
                Reason::PortNotFound,
                format!("the reference to {} has no port; add one", quote(service)),
            ));
        }
        if !self.planner.may_refer(route, "Service", namespace, service) {
            return Err(not_permitted(route, "Service", namespace, service));
        }
        let is_tenants = [&route.namespace, namespace].iter().any(|one| self.planner.as_tenant(one).is_some());
        let checked = self.group.filter(|_| is_tenants).map(|group| self.planner.check_external_backend(target, group));
        checked.unwrap_or(Ok(())).map_err(|fault| Fault { reason: Reason::RefNotPermitted, ..fault })
    }
}

pub fn target_of(route: &Source, reference: &Reference) -> Target {
    Target {
        namespace: reference.namespace_or(&route.namespace).to_owned(),
        service: reference.name.clone(),
        port: ServicePort::Number(reference.port.unwrap_or_default()),
        pod: None,
    }
}
