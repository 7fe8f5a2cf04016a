//! The operator's Prometheus metrics.

use axum::Router;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::runtime;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
pub struct Group {
    pub group: String,
}

#[derive(Default)]
pub struct Metrics {
    pub groups: Family<[(&'static str, &'static str); 1], Gauge>,
    pub leader: Gauge,
    pub keys_issued: Family<Group, Counter>,
    pub keys_delayed: Family<Group, Counter>,
    pub devices_deleted: Family<Group, Counter>,
}

pub fn count(family: &Family<Group, Counter>, group: &str) {
    family.get_or_create(&Group { group: group.to_owned() }).inc();
}

impl Metrics {
    pub fn routes(&self) -> Router {
        let mut registry = Registry::with_prefix("tailport");
        registry.register("leader", "Whether this operator leads", self.leader.clone());
        registry.register("proxy_groups", "ProxyGroups of each type", self.groups.clone());
        registry.register("keys_issued", "Auth keys given to hosts", self.keys_issued.clone());
        registry.register(
            "keys_delayed",
            "Times that the limiter made a host wait for a key",
            self.keys_delayed.clone(),
        );
        registry.register("devices_deleted", "Devices deleted from the tailnet", self.devices_deleted.clone());
        runtime::metrics_route(registry)
    }

    /// Drops the series of a group that is gone.
    pub fn forget(&self, group: &str) {
        for family in [&self.keys_issued, &self.keys_delayed, &self.devices_deleted] {
            family.remove(&Group { group: group.to_owned() });
        }
    }
}
