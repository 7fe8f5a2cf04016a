//! The hosts that groups create for themselves. No source may claim their names.

use std::collections::BTreeMap;

use kube::ResourceExt;

use super::{Planner, Policy, Snapshot, object_name};
use crate::crd::{Egress, ProxyGroup, TailnetHostSpec, names};
use crate::model::port::PortSpec;
use crate::model::{Audience, Fault, Hostname, Listener, Protocol, Reason, Route, RouteKey, SourceKind, SourceRef};

const HTTPS: u16 = 443;

fn api_server_host(group: &ProxyGroup) -> Option<String> {
    Some(group.api_server()?.hostname.unwrap_or_else(|| group.name_any()))
}

impl Planner<'_> {
    /// If two groups want the same name, the older group gets it.
    pub(super) fn generated_hosts(&self) -> BTreeMap<String, TailnetHostSpec> {
        let mut groups: Vec<_> = self.snapshot.groups.values().filter(|group| !group.is_being_deleted()).collect();
        groups.sort_by_key(|group| group.creation_timestamp());
        let mut hosts = BTreeMap::new();
        for group in groups {
            let tailnet = group.other_tailnet(&self.policy.control_server);
            for GeneratedHost { hostname, routes, egress, replica } in hosts_of(group) {
                let name = object_name(&hostname, tailnet);
                let current = self.snapshot.hosts.get(&name).map(|host| &host.spec);
                // A Service of that name must go first.
                if current.is_some_and(|spec| !spec.role().has_device()) {
                    continue;
                }
                hosts.entry(name).or_insert_with(|| TailnetHostSpec {
                    hostname,
                    group: group.name_any(),
                    tags: group.tags(&self.policy.default_tags).to_vec(),
                    owner: self.policy.namespace.clone(),
                    control_server: tailnet.cloned(),
                    routes,
                    egress,
                    replica,
                    router: None,
                    main: false,
                    handed_over: false,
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
            if let Some(host) = replicas.or_else(|| api_server_host(group)) {
                reserved.entry(object_name(&host, group.other_tailnet(&policy.control_server))).or_insert(name.clone());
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
        return Vec::new();
    }
    let routes: Vec<_> = group.egress_routes().iter().filter(|route| route.released_at.is_none()).cloned().collect();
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
    (0..group.spec.replicas).map(replica).collect()
}
