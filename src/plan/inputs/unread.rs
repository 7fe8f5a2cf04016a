//! Planning while some objects cannot be read. They serve nothing, but keep their ports, guards and devices.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::{Inputs, RouteSettings, salvage};
use crate::crd::{TailnetHostSpec, Undecodable, Unread};
use crate::model::guard::Guard;
use crate::model::{Audience, Claim, Fault, Reason, Route, Source, SourceKind, SourceRef};
use crate::plan::routes::Plan;

impl Inputs {
    /// Leaves out all objects of a namespace in which some kind is not listed. With only some of them, an open route
    /// could be served without the guard beside it.
    pub fn with_unread(mut self, unread: &Unread) -> Self {
        self.unread.add(unread);
        for object in &unread.objects {
            salvage::add(&mut self.gateway_api, object);
        }
        let namespaces = &self.unread.namespaces;
        if namespaces.is_empty() {
            return self;
        }
        let gateway_api = Arc::make_mut(&mut self.gateway_api);
        macro_rules! leave_out {
            ($($objects:expr),*) => {$(
                $objects.retain(|one| one.meta().namespace.as_ref().is_none_or(|own| !namespaces.contains_key(own)));
            )*};
        }
        leave_out!(self.config_maps, self.services, self.ingresses, self.stateful_sets, self.slices);
        leave_out!(gateway_api.gateways, gateway_api.listener_sets, gateway_api.grants, gateway_api.policies);
        leave_out!(gateway_api.http_routes, gateway_api.grpc_routes, gateway_api.tls_routes);
        leave_out!(gateway_api.tcp_routes, gateway_api.udp_routes);
        // A namespace that does not exist has no objects.
        self.unread.namespaces.retain(|name, _| self.namespaces.iter().any(|one| one.name_any() == *name));
        self
    }

    /// What cannot be read, with the cause and the fix.
    pub fn unread_faults(&self) -> Vec<(ObjectReference, Fault)> {
        let objects = self.unread.objects.iter().map(|object| {
            let about = ObjectReference {
                api_version: Some(object.api_version.clone()),
                kind: Some(object.kind.clone()),
                namespace: object.metadata.namespace.clone(),
                name: object.metadata.name.clone(),
                uid: object.metadata.uid.clone(),
                ..ObjectReference::default()
            };
            (about, undecodable(object))
        });
        let namespaces = self.namespaces.iter().filter_map(|namespace| {
            let name = namespace.metadata.name.as_ref()?;
            let refusal = self.unread.namespaces.get(name)?.as_ref()?;
            // With this, the Event is in the namespace itself, where its users see it.
            let about = ObjectReference { namespace: Some(name.clone()), ..namespace.object_ref(&()) };
            let Fault { reason, message } = unreadable(name);
            Some((about, Fault::new(reason, format!("{message}. The API server said: {refusal}"))))
        });
        objects.chain(namespaces).collect()
    }

    /// Why the object that a stored route or guard comes from cannot be read.
    fn fault_of(&self, source: &SourceRef) -> Option<Fault> {
        let is_it = |object: &&Arc<Undecodable>| {
            let ObjectMeta { namespace, name, .. } = &object.metadata;
            object.kind == source.kind.name() && *namespace == source.namespace && name.as_ref() == Some(&source.name)
        };
        let namespace = source.namespace.as_ref().filter(|name| self.unread.namespaces.contains_key(*name));
        namespace
            .map(|name| unreadable(name))
            .or_else(|| self.unread.objects.iter().find(is_it).map(|it| undecodable(it)))
    }

    /// A claim for each stored route of an unread source. It closes the route, and lets no other source take its place.
    pub(super) fn held_claims(&self, settings: &RouteSettings) -> Vec<Claim> {
        let hosts = self.hosts.iter().filter(|_| self.unread != Unread::default());
        let routes = hosts.flat_map(|host| host.spec.routes.iter().map(move |route| (host, route)));
        let claims = routes.filter_map(|(host, route)| {
            let fault = self.fault_of(&route.source)?;
            let SourceRef { kind, namespace, name } = route.source.clone();
            let namespace = namespace?;
            let main =
                kind == SourceKind::ConfigMap && settings.main_config_maps.contains_key(&format!("{namespace}/{name}"));
            // Its age is not known, so it counts as the newest.
            let source = Source { created: Timestamp::MAX.into(), kind, namespace, name, uid: String::new(), main };
            Some(Claim {
                source: Arc::new(source),
                key: route.key.to_string(),
                host: host.spec.hostname.parse().ok()?,
                route: route.key.clone(),
                audience: Err(fault.clone()),
                config: Err(fault),
            })
        });
        claims.collect()
    }

    /// Leaves each unread object with one problem, which `unread_faults` has, and says so in a route's status.
    pub(super) fn refuse_unread(&self, plan: &mut Plan) {
        plan.problems.retain(|problem| self.fault_of(&problem.source.reference()).is_none());
        for route in plan.gateway_api.routes.values_mut() {
            let Some(fault) = self.fault_of(&route.source.reference()) else { continue };
            for attachment in &mut route.attachments {
                (attachment.refusal, attachment.unresolved) = (Some(fault.clone()), None);
            }
        }
    }

    /// Keeps the paths closed that an unread source restricts. Its allow list may have changed, so they admit nobody.
    pub(super) fn keep_guards(&self, planned: &mut BTreeMap<String, TailnetHostSpec>) {
        for host in self.hosts.iter().filter(|_| self.unread != Unread::default()) {
            let Some(spec) = planned.get_mut(&host.name_any()).filter(|spec| !spec.routes.is_empty()) else { continue };
            // The old proxies of a group that is being upgraded would ignore them.
            if spec.routes.iter().any(|route| route.earlier_form.is_some()) {
                continue;
            }
            let has_funnel = spec.routes.iter().any(Route::uses_funnel);
            let implied = host.spec.routes.iter().flat_map(|route| Guard::of_route(route, has_funnel));
            let implied = implied.map(|guard| Guard { by_name: true, ..guard });
            // An undecodable route is in the plan, with closed rules.
            let is_missing = |guard: &Guard| {
                let is_listed =
                    guard.source.namespace.as_ref().is_none_or(|own| !self.unread.namespaces.contains_key(own));
                self.fault_of(&guard.source).is_some() && !(is_listed && guard.source.kind.is_route())
            };
            for mut guard in host.spec.guards.iter().cloned().chain(implied).filter(is_missing) {
                if guard.audience != Audience::Tailnet {
                    guard.audience = Audience::nobody();
                }
                if !spec.guards.contains(&guard) {
                    spec.guards.push(guard);
                }
            }
        }
    }

    /// Stops the retention of each host that something unread may still ask for.
    pub(super) fn keep_devices(
        &self,
        planned: &mut BTreeMap<String, TailnetHostSpec>,
        settings: &RouteSettings,
        now: Timestamp,
    ) {
        for host in self.hosts.iter().filter(|_| self.unread != Unread::default()) {
            let is_removed =
                |spec: &&mut TailnetHostSpec| spec.unclaimed_since.is_some() && spec.kept_because.is_none();
            let Some(spec) = planned.get_mut(&host.name_any()).filter(is_removed) else { continue };
            if spec.republish || host.is_marked_removed() || host.hands_device_over() {
                continue;
            }
            if let Some(reason) = self.reason_to_keep(spec, settings) {
                let kept = host.unclaimed_spec(Some(reason), now);
                (spec.unclaimed_since, spec.kept_because, spec.evicted) =
                    (kept.unclaimed_since, kept.kept_because, false);
            }
        }
    }

    fn reason_to_keep(&self, host: &TailnetHostSpec, settings: &RouteSettings) -> Option<String> {
        let may_ask = |namespace: &str| {
            let has_main = settings.main_config_maps.keys().any(|full| full.starts_with(&format!("{namespace}/")));
            namespace == host.owner || host.hostname == settings.policy.shared_host.as_str() || host.main && has_main
        };
        let is_needed = |object: &&Arc<Undecodable>| match (&*object.kind, object.metadata.name.as_deref()) {
            ("TailnetHost" | "ProxyClass", _) => false,
            ("ProxyGroup", name) => name == Some(&host.group),
            ("Namespace", name) => name.is_some_and(may_ask),
            ("Connector" | "PeerRelay", _) => host.owner == settings.policy.namespace,
            _ => object.metadata.namespace.as_deref().is_none_or(may_ask),
        };
        let of_object = self.unread.objects.iter().find(is_needed).map(|object| undecodable(object));
        let of_namespace = || self.unread.namespaces.keys().find(|name| may_ask(name)).map(|name| unreadable(name));
        Some(of_object.or_else(of_namespace)?.message)
    }
}

fn undecodable(object: &Undecodable) -> Fault {
    let advice =
        format!("tailport cannot read {object}, and refuses it: {}; correct that, or upgrade tailport", object.cause);
    Fault::new(Reason::InvalidObject, advice)
}

fn unreadable(namespace: &str) -> Fault {
    let advice = format!(
        "the operator cannot read namespace {namespace}, so its routes are closed; run helm upgrade to restore the \
         operator's Role there"
    );
    Fault::new(Reason::NamespaceUnreadable, advice)
}
