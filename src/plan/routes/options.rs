//! Applies the annotations that every kind of source has.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::gateway::target_of;
use super::{Plan, Planner};
use crate::crd::names;
use crate::model::port::{ListenerProtocol, PortSpec};
use crate::model::sign_in::SignIn;
use crate::model::{Claim, Fault, Protocol, Reason, Source, SourceKind, Target};
use crate::source::ingress::IngressRequest;
use crate::source::options::{self, NEEDS_HTTP, SourceOptions};
use crate::source::source_of;

/// A backend, and the headers by which some route tells it who is calling.
pub(super) type TrustedHeaders = Vec<(Target, BTreeSet<String>)>;

fn names_in(sign_in: &SignIn) -> BTreeSet<String> {
    sign_in.headers.iter().map(|header| header.name.clone()).collect()
}

fn of_rules(spec: &PortSpec) -> impl Iterator<Item = (Target, BTreeSet<String>)> {
    let sets = spec.rule_sets().filter(|set| !set.sign_in.headers.is_empty());
    sets.flat_map(|set| set.backends().map(|backend| (backend.target.clone(), names_in(&set.sign_in))))
}

impl Planner<'_> {
    /// A Gateway's routes get theirs when they attach.
    pub(super) fn apply_options(&mut self, claim: &Claim, spec: &mut Arc<PortSpec>) {
        self.open_to_pods(claim, spec);
        let options = self.options.get(&claim.source.reference());
        let (mut sign_in, listing) = options.map(|own| (own.sign_in.clone(), own.listing.clone())).unwrap_or_default();
        if !spec.has(ListenerProtocol::is_http) || spec.service().is_none() {
            sign_in = SignIn::default();
        }
        // A ConfigMap's lines can lead to the Services of different teams.
        if let Some(audience) = sign_in.token_audience.as_mut().filter(|_| claim.source.kind == SourceKind::ConfigMap) {
            *audience = format!("{audience}/{}.{}", claim.host, claim.route.listener.port);
        }
        if spec.rule_sets().any(|set| set.source.is_none() && (set.sign_in != sign_in || set.listing != listing)) {
            for set in Arc::make_mut(spec).listeners.iter_mut().flat_map(|listener| &mut listener.routes) {
                (set.sign_in, set.listing) = (sign_in.clone(), listing.clone());
            }
        }
    }

    /// Closes a source that asks for sign-in and has only plain routes, on which a client could write any header.
    pub(super) fn refuse_plain_sign_in(&self, claims: &mut [Claim]) {
        let is_plain = |claim: &Claim| claim.config.as_ref().is_ok_and(|it| !it.spec.has(ListenerProtocol::is_http));
        let with_http: BTreeSet<_> =
            claims.iter().filter(|one| !is_plain(one)).map(|one| Arc::clone(&one.source)).collect();
        for claim in claims.iter_mut().filter(|claim| !with_http.contains(&claim.source)) {
            let options =
                self.options.get(&claim.source.reference()).filter(|_| claim.source.kind != SourceKind::Gateway);
            if options.is_some_and(|options| options.sign_in != SignIn::default()) {
                claim.audience = Err(Fault::new(Reason::InvalidAnnotation, NEEDS_HTTP));
            }
        }
    }

    /// What sources ask for, so that a refused source protects its backend too.
    pub(super) fn trusted_headers(&self, claims: &[Claim], ingresses: &[IngressRequest]) -> TrustedHeaders {
        let of_source = |source: &Source| self.options.get(&source.reference()).map(|own| own.header_names.clone());
        let mut all = Vec::new();
        for (claim, config) in claims.iter().filter_map(|claim| Some((claim, claim.config.as_ref().ok()?))) {
            all.extend(config.spec.service().cloned().zip(of_source(&claim.source)));
        }
        for ingress in ingresses {
            all.extend(
                ingress.paths.iter().filter_map(|path| path.target.clone().ok().zip(of_source(&ingress.source))),
            );
        }
        let of_gateways: Vec<_> = self.options.values().filter(|own| own.source.kind == SourceKind::Gateway).collect();
        for route in self.snapshot.gateway_api.routes() {
            let source = source_of(route.kind, route.metadata, false);
            // Of a Gateway whose annotation is valid, the headers are in the routes' rules.
            let is_parent = |own: &&SourceOptions| {
                own.sign_in.headers.is_empty()
                    && route.spec.parent_refs.iter().any(|parent| {
                        parent.name == own.source.name
                            && *parent.namespace.as_ref().unwrap_or(&source.namespace) == own.source.namespace
                    })
            };
            let mut names = route.metadata.annotations.as_ref().map(options::header_names).unwrap_or_default();
            names.extend(of_gateways.iter().copied().filter(is_parent).flat_map(|own| own.header_names.clone()));
            let targets = route.spec.backend_references().map(|reference| target_of(&source, reference));
            let granted = targets.filter(|to| self.may_refer(&source, "Service", &to.namespace, &to.service));
            all.extend(granted.map(|target| (target, names.clone())));
        }
        all.extend(
            claims.iter().filter_map(|claim| claim.config.as_ref().ok()).flat_map(|config| of_rules(&config.spec)),
        );
        all
    }

    /// Tells each HTTP backend which headers its pods trust.
    pub(super) fn protect_headers(&self, mut trusted: TrustedHeaders, plan: &mut Plan) {
        trusted.extend(plan.hosts.values().flat_map(|host| &host.routes).flat_map(|route| of_rules(&route.spec)));
        trusted.retain(|(_, names)| !names.is_empty());
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for (target, names) in BTreeSet::from_iter(&trusted) {
            for port in self.ports_used_by(target, Protocol::Tcp) {
                by_namespace.entry(port.service.0.clone()).or_default().push((port, names));
            }
        }
        let routes = plan.hosts.values_mut().flat_map(|host| &mut host.routes).filter(|_| !trusted.is_empty());
        for (name, backend) in
            routes.filter(|route| route.spec.has(ListenerProtocol::is_http)).flat_map(|route| &mut route.backends)
        {
            let same_service = trusted.iter().filter(|(target, _)| {
                (&target.namespace, &target.service) == (&name.target.namespace, &name.target.service)
            });
            let mut names: BTreeSet<_> = same_service.flat_map(|(_, names)| names.clone()).collect();
            for port in self.ports_behind(&name.target, Protocol::Tcp) {
                let near = by_namespace.get(&port.service.0).into_iter().flatten();
                names.extend(
                    near.filter(|(other, _)| port.shares_pods_with(other)).flat_map(|(_, names)| (*names).clone()),
                );
            }
            if backend.identity_headers != names {
                Arc::make_mut(backend).identity_headers = names;
            }
        }
    }

    /// Lets pods use a claim's route, if its source asks for that.
    fn open_to_pods(&mut self, claim: &Claim, spec: &mut Arc<PortSpec>) {
        let is_wanted = self.options.get(&claim.source.reference()).is_some_and(|options| options.in_cluster);
        let listener = claim.route.listener;
        let is_possible = listener.protocol == Protocol::Tcp && !listener.is_range();
        if is_wanted && !is_possible {
            let advice =
                format!("{} opens only single TCP ports to pods; they must use the Service", names::IN_CLUSTER);
            self.report_to(claim, Fault::new(Reason::IgnoredOption, advice));
        }
        if spec.in_cluster != (is_wanted && is_possible) {
            Arc::make_mut(spec).in_cluster = is_wanted && is_possible;
        }
    }
}
