//! While the control server is down, a host that moves cannot start. These rules keep hosts where they run.

use crate::crd::{Identity, Login, TailnetHost};
use crate::plan::failover::lease_table::Member;

/// Whether a replica that cannot reach the control server should stop being Ready. That blocks a rollout and the
/// eviction of the other replicas. A replica that runs a host stays Ready, because an unready pod may always be
/// evicted.
pub fn should_be_unready<'a>(replica: &str, group_hosts: impl IntoIterator<Item = &'a TailnetHost>) -> bool {
    let running = group_hosts.into_iter().filter(|host| host.login() == Some(Login::Running));
    let holders: Vec<_> = running.filter_map(TailnetHost::holder).map(|holder| &holder.replica).collect();
    !holders.is_empty() && holders.iter().all(|holder| *holder != replica)
}

/// Whether to block all evictions in a group: a replica cannot reach the control server, and a running host needs that
/// server to start again.
pub fn blocks_evictions<'a>(
    replicas: &[Member],
    group_hosts: impl IntoIterator<Item = &'a TailnetHost>,
    identity_of: impl Fn(&TailnetHost) -> Option<Identity>,
) -> bool {
    let needs_control_server = |host: &TailnetHost| {
        host.login() == Some(Login::Running) && !identity_of(host).is_some_and(|identity| has_network_map(&identity))
    };
    replicas.iter().any(|member| member.cannot_reach_control) && group_hosts.into_iter().any(needs_control_server)
}

/// The engine saves the network map under this key, if the tailnet allows it.
fn has_network_map(identity: &Identity) -> bool {
    identity.state.contains_key("tailport-network-map")
}
