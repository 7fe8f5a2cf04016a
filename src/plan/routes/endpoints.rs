//! Gives each route of a host its endpoints.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::conflicts::holders;
use super::ranges::keep_clients_on_one_pod;
use super::{Candidate, Grant, Plan, Planner, ResolvedHost};
use crate::model::checks::AuthRequest;
use crate::model::filter::Filter;
use crate::model::port::{ListenerProtocol, PortSpec, Rule};
use crate::model::{
    AppProtocol, Backend, Claim, Endpoints, Fault, Problem, Protocol, Reason, Route, SourceKind, Target,
};

/// The room for the problems of all routes of one host. Their sources get the whole messages in any case.
const PROBLEM_BYTES: usize = 40_000;
/// The limit on addresses in all routes of one host. It keeps the TailnetHost well below etcd's size limit.
pub(super) const ADDRESSES_PER_HOST: usize = 10_000;
/// The shared host always leaves room for this many tenants, so that a new tenant does not reduce the others' shares.
const EXPECTED_TENANTS: usize = 20;

/// What a backend is to a route that is not a Gateway's.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Main,
    Canary,
    Auth { has_tls: Option<bool> },
}

fn roles_of(spec: &PortSpec) -> Vec<(&Target, Role)> {
    let Some(rule) = spec.own_rule() else { return Vec::new() };
    let weighted = rule.backends.iter().map(|backend| backend.name.as_ref()).zip([Role::Main, Role::Canary]);
    let of_checks = rule.filters.iter().filter_map(|filter| match filter {
        Filter::ExternalAuth(auth) if let AuthRequest::Subrequest(request) = &auth.request => {
            Some((auth.server.as_ref(), Role::Auth { has_tls: request.has_tls }))
        }
        _ => None,
    });
    weighted.chain(of_checks).filter_map(|(name, role)| Some((&name?.target, role))).collect()
}

impl Planner<'_> {
    pub(super) fn add_routes(&mut self, host: ResolvedHost, plan: &mut Plan) {
        let address_limits = self.address_limits(&host);
        let ResolvedHost { name, mut spec, candidates } = host;
        let (mut routes, mut room) = (BTreeMap::new(), PROBLEM_BYTES);
        let ranges = holders(&candidates).into_values().map(|candidate| &candidate.claim);
        let ranges: Vec<_> = ranges.filter(|claim| claim.route.listener.is_range()).cloned().collect();
        for candidate in candidates {
            let limit = address_limits.get(self.owner_of(&candidate.claim)).copied().unwrap_or(1);
            let (mut backends, mut problem) = (candidate.config.backends.clone(), candidate.entry_fault.clone());
            let canary =
                self.canaries.get(&(Arc::clone(&candidate.claim.source), candidate.claim.route.matches.clone()));
            let canary = canary.filter(|_| candidate.entry_fault.is_none()).cloned();
            for (target, role) in roles_of(&candidate.config.spec) {
                let (backend, fault, not_ready) = self.backend_of(&candidate, target, role, &spec.group, limit);
                let source = canary.as_ref().filter(|_| role == Role::Canary).unwrap_or(&candidate.claim.source);
                let report = |fault| Problem { source: Arc::clone(source), key: candidate.claim.key.clone(), fault };
                self.problems.extend(fault.iter().cloned().chain(not_ready).map(report));
                backends.entry(target.clone().into()).or_insert(Arc::new(backend));
                problem = fault.filter(|_| role != Role::Canary).or(problem);
            }
            let Candidate { claim, config, access, .. } = candidate;
            let problem = problem.map(|fault| {
                room = room.saturating_sub(fault.message.len());
                if room > 0 { fault.message } else { fault.reason.to_string() }
            });
            let route = Route {
                backends,
                problem,
                ..Route::new(claim.route.clone(), claim.source.reference(), access, config.spec)
            };
            if route.is_open() {
                let Claim { source, key, route, .. } = claim;
                let grant = |source| Grant { source, key: key.clone(), host: name.clone(), route: route.clone() };
                plan.granted.extend([source].into_iter().chain(canary).map(grant));
            }
            routes.entry(route.key.clone()).or_insert(route);
        }
        for claim in &ranges {
            self.close_ports(&name, claim, &mut routes, plan);
        }
        keep_clients_on_one_pod(&mut routes);
        let is_plain = |route: &&mut Route| !route.is_of_gateway() && !route.spec.has(ListenerProtocol::is_http);
        for backend in routes.values_mut().filter(is_plain).flat_map(|route| route.backends.values_mut()) {
            Arc::make_mut(backend).balancing.take_if(|balancing| !balancing.is_for_connections());
        }
        spec.routes = routes.into_values().collect();
        plan.hosts.insert(name, spec);
    }

    /// The first fault says why the backend has no endpoints, and the second that none of them is ready.
    fn backend_of(
        &mut self,
        candidate: &Candidate,
        target: &Target,
        role: Role,
        group: &str,
        limit: usize,
    ) -> (Backend, Option<Fault>, Option<Fault>) {
        let (claim, catalog) = (&candidate.claim, &self.snapshot.catalog);
        let admitted = if role == Role::Main { Ok(()) } else { self.check_further_backend(claim, target, group) };
        let (endpoints, fault) = match admitted.and_then(|()| self.endpoints_of(candidate, target, group, limit)) {
            Ok(endpoints) => (endpoints, None),
            Err(fault) => (Endpoints::Unavailable, Some(fault)),
        };
        // The route stays open and the host unchanged, so that it works from the moment that a pod is ready.
        let not_ready = catalog.check_endpoints(target).err().filter(|_| endpoints != Endpoints::Unavailable);
        let mut backend = catalog.backend(target, claim.route.listener.protocol, endpoints);
        match (role, candidate.config.spec.own_rule()) {
            (Role::Auth { has_tls: Some(has_tls) }, _) => {
                backend.app_protocol = if has_tls { AppProtocol::Https } else { AppProtocol::Http };
            }
            _ if !candidate.config.spec.has(ListenerProtocol::is_http) => {
                backend.app_protocol = AppProtocol::default();
            }
            (Role::Main | Role::Canary, Some(Rule { options, .. })) => {
                backend.app_protocol = options.protocol.unwrap_or(backend.app_protocol);
                (backend.proxy_tls, backend.connect_seconds) = (options.tls.clone(), options.connect_seconds);
                if let (Some(tls), Endpoints::Addresses(_)) = (&mut backend.proxy_tls, &backend.endpoints) {
                    tls.name.get_or_insert_with(|| format!("{}.{}.svc", target.service, target.namespace));
                }
            }
            _ => {}
        }
        (backend, fault, not_ready)
    }

    fn endpoints_of(
        &mut self,
        candidate: &Candidate,
        target: &Target,
        group: &str,
        limit: usize,
    ) -> Result<Endpoints, Fault> {
        if candidate.access.audience.is_nobody() {
            return Ok(Endpoints::Unavailable);
        }
        self.check_strict_backend(candidate, target, group)?;
        let (claim, catalog) = (&candidate.claim, &self.snapshot.catalog);
        let protocol = claim.route.listener.protocol;
        if protocol == Protocol::Tcp
            && target.range().is_none()
            && !candidate.config.spec.has(ListenerProtocol::is_http)
        {
            self.check_plain_route(&claim.source.reference(), target)?;
        }
        Ok(match catalog.resolve(target, protocol)? {
            Endpoints::Dns { name, port } if claim.source.kind == SourceKind::ConfigMap => Endpoints::Dns {
                name,
                port: self.external_port(claim, port, catalog.external_target_port(target, protocol)),
            },
            Endpoints::Addresses(all) => Endpoints::from_addresses(all.into_iter().take(limit).collect()),
            endpoints => endpoints,
        })
    }

    fn external_port(&mut self, claim: &Claim, port: u16, target_port: Option<u16>) -> u16 {
        match target_port {
            Some(target_port) if self.policy.ingress_nginx => return target_port,
            Some(target_port) => {
                let advice = format!(
                    "the ExternalName Service is dialled at its port {port}; to dial its targetPort {target_port} as \
                     ingress-nginx does, set the Helm value compat.ingressNginx"
                );
                self.report_to(claim, Fault::new(Reason::TargetPortIgnored, advice));
            }
            None => {}
        }
        port
    }

    /// How many addresses each route of a namespace may have. On the shared host, the operator's namespace gets half of
    /// the limit, and the tenants divide the other half.
    fn address_limits(&self, host: &ResolvedHost) -> BTreeMap<String, usize> {
        let mut routes = BTreeMap::<_, usize>::new();
        for candidate in holders(&host.candidates).into_values() {
            *routes.entry(self.owner_of(&candidate.claim)).or_default() += 1;
        }
        let is_shared = host.spec.hostname == self.policy.shared_host.as_str();
        let share_of = |namespace: &str| match self.as_tenant(namespace) {
            _ if !is_shared => ADDRESSES_PER_HOST,
            None => ADDRESSES_PER_HOST / 2,
            Some(_) => ADDRESSES_PER_HOST / 2 / routes.len().max(EXPECTED_TENANTS),
        };
        routes.iter().map(|(&namespace, count)| (namespace.to_owned(), (share_of(namespace) / count).max(1))).collect()
    }
}
