//! WireGuard ports: a range for each group, and one port of it for each host.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use super::class::Choice;
use crate::crd::{PortRange, ProxyGroup, TailnetHostSpec};

/// For a group with static endpoints. Each pod has these ports to itself.
const POD_RANGE: PortRange = PortRange { port: 41641, end_port: Some(42140) };

/// For the peer relays of a group without a range. Other hosts bind ephemeral ports, which are higher.
const RELAY_RANGE: PortRange = PortRange { port: 30_000, end_port: Some(30_499) };
// A group with `hostNetwork` gets a slot, which gives it ports that no other group has. These ports are below the
// NodePorts and the kernel's ephemeral ports.
const SLOTS: u16 = 100;
const FIRST_HTTP_PORT: u16 = 19_000;
const FIRST_WIREGUARD_PORT: u16 = 20_000;
const PORTS_PER_SLOT: u16 = 100;

#[derive(Clone, Copy, Default)]
pub struct GroupPorts {
    pub wireguard: Option<PortRange>,
    /// The port for health checks and metrics. It is set only with `hostNetwork`.
    pub http: Option<u16>,
}

/// A group keeps the slot that its status shows.
pub fn of_groups(groups: &[Arc<ProxyGroup>], class_of: impl Fn(&ProxyGroup) -> Choice) -> BTreeMap<String, GroupPorts> {
    let held = |group: &ProxyGroup| {
        group.status.as_ref()?.host_network_port?.checked_sub(FIRST_HTTP_PORT).filter(|slot| *slot < SLOTS)
    };
    let range_of = |slot| {
        let port = FIRST_WIREGUARD_PORT + slot * PORTS_PER_SLOT;
        PortRange { port, end_port: Some(port + PORTS_PER_SLOT - 1) }
    };
    let is_clear = |slot: &u16| {
        groups.iter().filter_map(|group| group.spec.wireguard_ports).all(|own| !own.overlaps(range_of(*slot)))
    };
    let mut ordered: Vec<_> = groups.iter().collect();
    ordered.sort_by_key(|group| (held(group).is_none(), group.creation_timestamp(), group.name_any()));
    let (mut taken, mut ports) = (BTreeSet::new(), BTreeMap::new());
    for group in ordered {
        let (on_host, implied) = match class_of(group) {
            Ok(Some(class)) => (class.spec.host_network == Some(true), class.node_ports().map(|_| POD_RANGE)),
            Ok(None) => (false, None),
            Err(_) => (held(group).is_some(), group.status.as_ref().and_then(|status| status.wireguard_ports)),
        };
        let slot =
            held(group).into_iter().chain((0..SLOTS).filter(is_clear)).find(|slot| on_host && taken.insert(*slot));
        let wireguard = group.spec.wireguard_ports.or(slot.map(range_of)).or(implied);
        ports.insert(group.name_any(), GroupPorts { wireguard, http: slot.map(|slot| FIRST_HTTP_PORT + slot) });
    }
    ports
}

/// A host keeps its port while that port is in the range. If the range is full, a host gets no port and binds a random
/// one.
pub fn assign_to_hosts(
    hosts: &mut BTreeMap<String, TailnetHostSpec>,
    groups: &BTreeMap<String, Arc<ProxyGroup>>,
    was_in: impl Fn(&str, &str) -> bool,
) {
    let range_of = |host: &TailnetHostSpec| {
        groups.get(&host.group)?.status.as_ref()?.wireguard_ports.or(host.relay.as_ref().map(|_| RELAY_RANGE))
    };
    let mut taken = BTreeSet::new();
    for (name, host) in hosts.iter_mut() {
        let keeps =
            |port: &u16| was_in(name, &host.group) && range_of(host).is_some_and(|range| range.ports().contains(port));
        host.wireguard_port =
            host.wireguard_port.filter(|port| keeps(port) && taken.insert((host.group.clone(), *port)));
    }
    let mut untried = BTreeMap::new();
    for host in hosts
        .values_mut()
        .filter(|host| host.wireguard_port.is_none() && host.unclaimed_since.is_none() && host.service.is_none())
    {
        if let Some(range) = range_of(host) {
            let ports = untried.entry(host.group.clone()).or_insert_with(|| range.ports());
            host.wireguard_port = ports.find(|port| !taken.contains(&(host.group.clone(), *port)));
        }
    }
}
