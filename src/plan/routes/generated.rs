//! The hosts that groups create for themselves. No source may claim their names.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;

use super::{Plan, Planner, Policy, Snapshot, object_name};
use crate::crd::{Egress, EgressDevice, ProxyGroup, TailnetHostSpec, names};
use crate::model::filter::Filter;
use crate::model::port::{ListenerProtocol, PortSpec, Rule};
use crate::model::{
    Audience, Fault, Hostname, HttpMatch, Listener, Problem, Protocol, Reason, Route, RouteKey, SourceKind, SourceRef,
    Tls,
};
use crate::source::source_of;

const DNS: u16 = 53;
const HTTP: u16 = 80;
const HTTPS: u16 = 443;

fn api_server_host(group: &ProxyGroup) -> Option<String> {
    Some(group.api_server()?.hostname.unwrap_or_else(|| group.name_any()))
}

impl Planner<'_> {
    /// A group does not get a host that a tenant had before it.
    pub(super) fn report_taken_hosts(&mut self, plan: &Plan) {
        for group in self.snapshot.groups.values().filter(|group| !group.is_being_deleted()) {
            for GeneratedHost { hostname, routes, .. } in own_hosts(group) {
                let planned = plan.hosts.get(&object_name(&hostname, group.other_tailnet(&self.policy.control_server)));
                if let Some(other) = planned.filter(|spec| spec.routes != routes) {
                    let advice =
                        format!("host {hostname} is in use by namespace {}; free it, or use another name", other.owner);
                    let source = source_of(SourceKind::ProxyGroup, &group.metadata, false);
                    self.problems.push(Problem { source, key: hostname, fault: Fault::new(Reason::HostTaken, advice) });
                }
            }
        }
    }

    /// If two groups want the same name, the older group gets it.
    pub(super) fn generated_hosts(&self) -> BTreeMap<String, TailnetHostSpec> {
        let mut groups: Vec<_> = self.snapshot.groups.values().filter(|group| !group.is_being_deleted()).collect();
        groups.sort_by_key(|group| group.creation_timestamp());
        let mut hosts = BTreeMap::new();
        for group in groups {
            let tailnet = group.other_tailnet(&self.policy.control_server);
            for GeneratedHost { hostname, routes, egress, replica, tenant } in hosts_of(group) {
                let name = object_name(&hostname, tailnet);
                let current = self.snapshot.hosts.get(&name).map(|host| &host.spec);
                // A host of the other kind must go first, and a tenant keeps a host that it had before the group.
                let is_service = group.publishes_services() && replica.is_none();
                let is_shared =
                    tenant.is_some() || egress.is_none() && replica.is_none() && group.api_server().is_none();
                let handed_over = tenant.as_ref().is_some_and(|(owner, _)| self.handed_to(&hostname) == Some(owner));
                let (owner, tags) = tenant
                    .unwrap_or_else(|| (self.policy.namespace.clone(), group.tags(&self.policy.default_tags).to_vec()));
                if current.is_some_and(|spec| {
                    spec.role().has_device() == is_service || is_shared && spec.owner != owner && !handed_over
                }) {
                    continue;
                }
                hosts.entry(name).or_insert_with(|| TailnetHostSpec {
                    hostname,
                    group: group.name_any(),
                    tags,
                    owner,
                    control_server: tailnet.cloned(),
                    routes,
                    egress,
                    replica,
                    router: None,
                    relay: None,
                    main: false,
                    handed_over,
                    unclaimed_since: None,
                    kept_because: None,
                    log_out: false,
                    ..current.cloned().unwrap_or_default()
                });
            }
        }
        hosts
    }
}

/// The group that each reserved TailnetHost name belongs to. A `*` matches any ordinal of a replica. All
/// ordinals are reserved, so that scaling a group up never takes a host from a source.
pub(super) struct ReservedNames(BTreeMap<String, String>);

impl ReservedNames {
    pub(super) fn of(policy: &Policy, snapshot: &Snapshot) -> Self {
        let mut reserved = BTreeMap::new();
        for (name, group) in &snapshot.groups {
            let replicas = group.has_replica_hosts().then(|| group.replica_host_prefix() + "*");
            let on_tailnet = |host: String| object_name(&host, group.other_tailnet(&policy.control_server));
            let is_free = |host: &String| snapshot.hosts.get(host).is_none_or(|it| it.spec.owner == policy.namespace);
            let own = own_hosts(group).into_iter().map(|host| on_tailnet(host.hostname)).filter(is_free);
            let of_services = hosts_of_services(group).map(|host| on_tailnet(host.hostname));
            let is_its_own =
                |host: &String| snapshot.hosts.get(host).is_none_or(|it| it.spec.egress.is_some() || !it.is_claimed());
            let own = own.chain(of_services.filter(is_its_own));
            for host in replicas.or_else(|| api_server_host(group)).map(on_tailnet).into_iter().chain(own) {
                reserved.entry(host).or_insert(name.clone());
            }
        }
        Self(reserved)
    }

    /// `name` is the TailnetHost's name, which starts with `host`.
    pub(super) fn refusal(&self, name: &str, host: &Hostname) -> Option<Fault> {
        let as_replica = || {
            let (prefix, ordinal) = host.as_str().rsplit_once('-')?;
            ordinal.parse::<u8>().ok()?;
            self.0.get(&name.replacen(host.as_str(), &format!("{prefix}-*"), 1))
        };
        let group = self.0.get(name).or_else(as_replica)?;
        Some(Fault::new(Reason::HostTaken, format!("host {host} is reserved for ProxyGroup {group}; use another name")))
    }
}

#[derive(Default)]
struct GeneratedHost {
    hostname: String,
    routes: Vec<Route>,
    egress: Option<Egress>,
    replica: Option<String>,
    /// The owner and the tags of an egress Service's host.
    tenant: Option<(String, Vec<String>)>,
}

fn hosts_of(group: &ProxyGroup) -> Vec<GeneratedHost> {
    let name = group.name_any();
    if let Some((settings, hostname)) = group.api_server().zip(api_server_host(group)) {
        let key = RouteKey { listener: Listener::new(HTTPS, Protocol::Tcp), matches: None };
        let source = SourceRef { kind: SourceKind::ProxyGroup, namespace: None, name };
        let route = Route::new(key, source, Audience::Tailnet.into(), PortSpec::for_api_server(settings.mode).into());
        return vec![GeneratedHost { hostname, routes: vec![route], ..GeneratedHost::default() }];
    }
    if !group.has_replica_hosts() {
        return own_hosts(group);
    }
    let routes: Vec<_> = group
        .egress_routes()
        .iter()
        .filter(|route| route.released_at.is_none() && route.device.is_none())
        .cloned()
        .collect();
    let replica = |ordinal| {
        let (hostname, replica) = (format!("{}{ordinal}", group.replica_host_prefix()), names::replica(&name, ordinal));
        if group.publishes_services() {
            GeneratedHost { hostname, replica: Some(replica), ..GeneratedHost::default() }
        } else {
            GeneratedHost {
                hostname,
                egress: Some(Egress { replica, routes: routes.clone() }),
                ..GeneratedHost::default()
            }
        }
    };
    (0..group.spec.replicas).map(replica).chain(own_hosts(group)).chain(hosts_of_services(group)).collect()
}

/// The hosts of the egress Services that have a device of their own.
fn hosts_of_services(group: &ProxyGroup) -> impl Iterator<Item = GeneratedHost> {
    let mut hosts = BTreeMap::new();
    for route in group.egress_routes().iter().filter(|route| route.released_at.is_none()) {
        let Some(EgressDevice { hostname, tags, .. }) = &route.device else { continue };
        let tenant = Some((route.namespace().to_owned(), tags.clone()));
        let host = hosts.entry(hostname).or_insert(GeneratedHost {
            hostname: hostname.clone(),
            tenant,
            ..GeneratedHost::default()
        });
        host.egress.get_or_insert(Egress { replica: String::new(), routes: Vec::new() }).routes.push(route.clone());
    }
    hosts.into_values()
}

/// The hosts whose routes the proxies answer themselves.
fn own_hosts(group: &ProxyGroup) -> Vec<GeneratedHost> {
    let route = |listener, spec: PortSpec| {
        let source = SourceRef { kind: SourceKind::ProxyGroup, namespace: None, name: group.name_any() };
        let key = RouteKey { listener, matches: spec.own_match().map(Arc::new) };
        Route::new(key, source, Audience::Tailnet.into(), spec.into())
    };
    let dns = |protocol| {
        let spec = PortSpec::single(ListenerProtocol::of(protocol, false, false), None, Rule::answering(Filter::Dns));
        route(Listener::new(DNS, protocol), spec)
    };
    let host = |hostname, routes| GeneratedHost { hostname, routes, ..GeneratedHost::default() };
    let page = |port| {
        let protocol = ListenerProtocol::of(Protocol::Tcp, port == HTTPS, true);
        let spec = PortSpec::single(protocol, Some(&HttpMatch::default()), Rule::answering(Filter::StartPage));
        route(Listener::new(port, Protocol::Tcp), spec.with_tls(&[], &Tls { optional: true, ..Tls::default() }))
    };
    let name_server = group.name_server().map(|name| host(name, Protocol::ALL.map(dns).into()));
    let start_page = group.spec.start_page.as_ref().map(|it| host(it.hostname.clone(), [HTTP, HTTPS].map(page).into()));
    name_server.into_iter().chain(start_page).collect()
}
