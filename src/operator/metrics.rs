//! The operator's Prometheus metrics.

use axum::Router;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;

use crate::runtime::metrics;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
pub struct Group {
    pub group: String,
}

#[derive(Default)]
pub struct Metrics {
    pub groups: Family<[(&'static str, &'static str); 1], Gauge>,
    pub hosts: Family<[(&'static str, &'static str); 1], Gauge>,
    pub connector_routes: Family<[(&'static str, String); 2], Gauge>,
    pub services: Gauge,
    pub problems: Gauge,
    pub namespace_problems: Family<[(&'static str, String); 1], Gauge>,
    pub host_ready: Family<[(&'static str, String); 2], Gauge>,
    pub leader: Gauge,
    pub keys_issued: Family<Group, Counter>,
    pub keys_delayed: Family<Group, Counter>,
    pub devices_deleted: Family<Group, Counter>,
}

pub fn count(family: &Family<Group, Counter>, group: &str) {
    family.get_or_create(&Group { group: group.to_owned() }).inc();
}

pub fn set_gauge(gauge: &Gauge, count: usize) {
    gauge.set(count.try_into().unwrap_or(i64::MAX));
}

impl Metrics {
    pub fn routes(&self) -> Router {
        metrics::routes(|registry| {
            registry.register("leader", "Whether this operator is the leader", self.leader.clone());
            registry.register("proxy_groups", "ProxyGroups of each type", self.groups.clone());
            registry.register("hosts", "Hosts that have routes, by whether they are ready", self.hosts.clone());
            registry.register("services", "Hosts that are published as Tailscale Services", self.services.clone());
            registry.register("route_problems", "Problems with ConfigMap lines and annotations", self.problems.clone());
            registry.register(
                "namespace_problems",
                "Problems, by their source's namespace",
                self.namespace_problems.clone(),
            );
            registry.register("host_ready", "Whether a host is ready, with its owner", self.host_ready.clone());
            registry.register(
                "connector_routes",
                "A Connector's routes, by their state",
                self.connector_routes.clone(),
            );
            registry.register("keys_issued", "Auth keys given to hosts", self.keys_issued.clone());
            registry.register("keys_delayed", "Times that the limiter held a key back", self.keys_delayed.clone());
            registry.register("devices_deleted", "Devices deleted from the tailnet", self.devices_deleted.clone());
        })
    }

    /// Resets the gauges, because a standby does not know the current state.
    pub fn stand_by(&self) {
        self.leader.set(0);
        self.problems.set(0);
        self.services.set(0);
        self.groups.clear();
        self.hosts.clear();
        self.host_ready.clear();
        self.namespace_problems.clear();
        self.connector_routes.clear();
    }

    /// Creates the group's counters at zero, so that Prometheus sees their first increase.
    pub fn add_group(&self, group: &str) {
        for family in [&self.keys_issued, &self.keys_delayed, &self.devices_deleted] {
            family.get_or_create(&Group { group: group.to_owned() }).inc_by(0);
        }
    }

    /// Drops the series of a group that is gone.
    pub fn remove_group(&self, group: &str) {
        for family in [&self.keys_issued, &self.keys_delayed, &self.devices_deleted] {
            family.remove(&Group { group: group.to_owned() });
        }
    }
}
