//! The hosts that groups make for themselves, whose names nobody else may have.

use std::collections::BTreeMap;

use kube::ResourceExt;

use super::{Planner, object_name};
use crate::crd::{Egress, GroupType, ProxyGroup, Route, TailnetHostSpec, names};
use crate::model::{Fault, Hostname, Reason};

const HTTPS: u16 = 443;

fn api_server_host(group: &ProxyGroup) -> Option<String> {
    Some(group.api_server()?.hostname.unwrap_or_else(|| group.name_any()))
}

impl Planner<'_> {
    /// Of two groups that want one name, the older has it.
    pub(super) fn generated_hosts(&self) -> BTreeMap<String, TailnetHostSpec> {
        let mut groups: Vec<_> = self.snapshot.groups.values().filter(|group| !group.is_being_deleted()).collect();
        groups.sort_by_key(|group| group.creation_timestamp());
        let mut hosts = BTreeMap::new();
        for group in groups {
            let tailnet = group.other_tailnet(&self.policy.control_server);
            for (hostname, routes, egress) in hosts_of(group) {
                let name = object_name(&hostname, tailnet);
                let current = self.snapshot.hosts.get(&name).map(|host| &host.spec);
                hosts.entry(name).or_insert_with(|| TailnetHostSpec {
                    hostname,
                    group: group.name_any(),
                    tags: group.tags(&self.policy.default_tags).to_vec(),
                    owner: self.policy.namespace.clone(),
                    control_server: tailnet.cloned(),
                    routes,
                    egress,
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

    /// Every ordinal is reserved, so that scaling a group up takes no host from anyone.
    pub(super) fn reservation(&self, name: &str, host: &Hostname) -> Option<Fault> {
        let reserves = |group: &ProxyGroup| {
            let ordinal = host
                .as_str()
                .strip_prefix(&group.replica_host_prefix())
                .filter(|_| group.spec.kind == GroupType::Egress);
            let generates = ordinal.is_some_and(|digits| digits.parse::<u8>().is_ok())
                || api_server_host(group).as_deref() == Some(host.as_str());
            generates && object_name(host.as_str(), group.other_tailnet(&self.policy.control_server)) == name
        };
        let group = self.snapshot.groups.values().find(|group| reserves(group))?.name_any();
        Some(Fault::new(Reason::HostTaken, format!("host {host} is reserved for ProxyGroup {group}; use another name")))
    }
}

fn hosts_of(group: &ProxyGroup) -> Vec<(String, Vec<Route>, Option<Egress>)> {
    let name = group.name_any();
    if let Some((settings, hostname)) = group.api_server().zip(api_server_host(group)) {
        let (source, backend) = (format!("ProxyGroup {name}"), "the Kubernetes API".to_owned());
        return vec![(
            hostname,
            vec![Route { port: HTTPS, source, backend, api_server: Some(settings.mode), ..Route::default() }],
            None,
        )];
    }
    let routes: Vec<_> = group.egress_routes().iter().filter(|route| route.released_at.is_none()).cloned().collect();
    let replica = |ordinal| {
        let egress = Egress { replica: names::replica(&name, ordinal), routes: routes.clone() };
        (format!("{}{ordinal}", group.replica_host_prefix()), Vec::new(), Some(egress))
    };
    (0..group.spec.replicas).filter(|_| group.spec.kind == GroupType::Egress).map(replica).collect()
}
