//! Assigns each port of an egress Service a port on which the replicas listen.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use crate::crd::{EgressDevice, EgressRoute, ProxyGroup};
use crate::model::{Fault, Protocol, Reason};
use crate::plan::shares::Shares;
use crate::source::egress::{EgressPort, EgressService};

/// These ports are above the kubelet's and kube-proxy's, because a group may use `hostNetwork`.
const LISTEN_PORTS: Range<u16> = 11_000..19_000;
/// Released ports count too, so that one group cannot use up the ports of all groups.
const ROUTES_PER_GROUP: usize = 1000;
/// How long a released port is not reused. This is far longer than kube-proxy keeps an endpoint, or conntrack keeps a
/// UDP flow.
const QUARANTINE: SignedDuration = SignedDuration::from_mins(10);

/// A Service's `namespace/name`, its port and its protocol.
type ServicePortKey = (String, u16, Protocol);

pub struct Assignments<'a> {
    /// The operator's namespace.
    namespace: &'a str,
    /// By group.
    routes: BTreeMap<String, BTreeMap<ServicePortKey, EgressRoute>>,
    /// By group.
    shares: BTreeMap<String, Shares>,
    /// The ports of all groups, because two groups may share a node's network.
    taken: BTreeSet<u16>,
    /// The ports that have not been tried yet.
    untried: Range<u16>,
}

impl<'a> Assignments<'a> {
    /// Every route starts as released, and `assign` makes it active again.
    pub fn new(namespace: &'a str, groups: impl Iterator<Item = &'a ProxyGroup>, now: Timestamp) -> Self {
        let released = |route: &EgressRoute| {
            let released_at = route.released_at.clone().or(Some(Time(now)));
            ((route.service.clone(), route.service_port, route.protocol), EgressRoute { released_at, ..route.clone() })
        };
        let routes: BTreeMap<_, BTreeMap<_, _>> =
            groups.map(|group| (group.name_any(), group.egress_routes().iter().map(released).collect())).collect();
        let taken = routes.values().flat_map(BTreeMap::values).map(|route| route.listen_port).collect();
        let shares_of = |routes: &BTreeMap<ServicePortKey, EgressRoute>| {
            let mut shares = Shares::new(ROUTES_PER_GROUP);
            for route in routes.values() {
                shares.add(tenant_of(&route.service, namespace), 1);
            }
            shares
        };
        let shares = routes.iter().map(|(group, routes)| (group.clone(), shares_of(routes))).collect();
        Self { namespace, routes, shares, taken, untried: LISTEN_PORTS }
    }

    /// A port that the Service has, or has recently released, keeps its number.
    pub fn assign(
        &mut self,
        group: &str,
        service: &EgressService,
        port: &EgressPort,
        (target, device): (&str, Option<&EgressDevice>),
        quota: Option<u16>,
    ) -> Result<(), Fault> {
        let (allow_from, service) = (service.allow_from.clone(), service.key());
        let &EgressPort { protocol, port: service_port, target_port, .. } = port;
        let (routes, key) =
            (self.routes.entry(group.to_owned()).or_default(), (service.clone(), service_port, protocol));
        let listen_port = if let Some(route) = routes.get(&key) {
            route.listen_port
        } else {
            let full = |cause: String| {
                let advice = format!(
                    "port {service_port} is left out: {cause}. Recently released ports count too; use another group, or wait"
                );
                Fault::new(Reason::LimitReached, advice)
            };
            let tenant = tenant_of(&service, self.namespace);
            let shares = self.shares.entry(group.to_owned()).or_insert_with(|| Shares::new(ROUTES_PER_GROUP));
            shares
                .check(tenant, 1, "ports")
                .map_err(|limit| full(format!("ProxyGroup {group} has reached {limit}")))?;
            if let Some(quota) = quota.filter(|quota| tenant.is_some_and(|own| shares.used_by(own) >= (*quota).into()))
            {
                return Err(full(format!(
                    "the namespace has reached its quota of {quota} routes in ProxyGroup {group}"
                )));
            }
            let free = self.untried.find(|number| !self.taken.contains(number));
            let free = free.ok_or_else(|| full(format!("all groups together have {} ports", LISTEN_PORTS.len())))?;
            shares.add(tenant, 1);
            free
        };
        let service_name = target.strip_prefix(EgressRoute::SERVICE_PREFIX);
        routes.insert(
            key,
            EgressRoute {
                service,
                service_port,
                protocol,
                listen_port,
                target: service_name.unwrap_or(target).to_owned(),
                target_is_service: service_name.is_some(),
                target_port,
                allow_from,
                device: device.cloned(),
                released_at: None,
            },
        );
        Ok(())
    }

    /// Each group's routes, except released routes whose quarantine is over.
    pub fn finish(self, now: Timestamp) -> BTreeMap<String, Vec<EgressRoute>> {
        let finish = |(group, routes): (String, BTreeMap<ServicePortKey, EgressRoute>)| {
            let mut routes: Vec<_> = routes.into_values().collect();
            routes
                .retain(|route| route.released_at.as_ref().is_none_or(|time| now.duration_since(time.0) < QUARANTINE));
            routes.sort_by_key(|route| route.listen_port);
            (group, routes)
        };
        self.routes.into_iter().map(finish).collect()
    }
}

/// The namespace of `namespace/name`, unless that is the operator's.
fn tenant_of<'s>(service: &'s str, operator_namespace: &str) -> Option<&'s str> {
    service.split('/').next().filter(|namespace| *namespace != operator_namespace)
}

/// The routes that groups have in their status and have not released.
pub struct ActiveRoutes<'a>(BTreeMap<&'a str, Vec<(&'a ProxyGroup, &'a EgressRoute)>>);

impl<'a> ActiveRoutes<'a> {
    pub fn of(groups: impl Iterator<Item = &'a ProxyGroup>) -> Self {
        let mut by_service = BTreeMap::<_, Vec<_>>::new();
        for group in groups {
            for route in group.egress_routes().iter().filter(|route| route.released_at.is_none()) {
                by_service.entry(route.service.as_str()).or_default().push((group, route));
            }
        }
        Self(by_service)
    }

    /// `service` is `namespace/name`. While a Service moves to another group, it has routes in both groups.
    pub fn of_service(&self, service: &str) -> &[(&'a ProxyGroup, &'a EgressRoute)] {
        self.0.get(service).map_or(&[], Vec::as_slice)
    }
}
