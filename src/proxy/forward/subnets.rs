//! A Connector's routes, in which each routed connection is looked up.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::metrics::{Metrics, RouteMetrics};
use crate::model::subnet::Subnets;
use crate::model::{Listener, Protocol};

#[derive(Default)]
pub struct SubnetTable {
    pub subnets: Subnets,
    metrics: BTreeMap<(IpNet, Protocol), Arc<RouteMetrics>>,
}

impl SubnetTable {
    /// A route's series have its prefix as their backend, and port 0, so that clients cannot add series.
    pub fn new(all: &Arc<Metrics>, host: &str, subnets: Subnets) -> Self {
        let keys = subnets.advertised().flat_map(|route| Protocol::ALL.map(|protocol| (route, protocol)));
        let series = |(route, protocol): (IpNet, Protocol)| {
            ((route, protocol), all.route(host, Listener::new(0, protocol), &route.to_string()))
        };
        Self { metrics: keys.map(series).collect(), subnets }
    }

    /// The address to dial for a client's destination, and the metrics of its route.
    pub fn find(&self, protocol: Protocol, dialed: SocketAddr) -> io::Result<(SocketAddr, Arc<RouteMetrics>)> {
        let port = Listener::new(dialed.port(), protocol);
        let (route, address) = self.subnets.destination(dialed.ip(), port).map_err(io::Error::other)?;
        let metrics = self.metrics.get(&(route, protocol)).ok_or_else(|| io::Error::other("no route"))?;
        Ok((SocketAddr::new(address, dialed.port()), Arc::clone(metrics)))
    }
}
