//! A Connector's routes, in which each routed connection is looked up.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::metrics::{Metrics, RouteMetrics};
use crate::crd::Router;
use crate::model::subnet::{EXIT_ROUTES, Subnets};
use crate::model::{Listener, Protocol};

#[derive(Default)]
pub struct SubnetTable {
    pub subnets: Subnets,
    pub connector: String,
    metrics: BTreeMap<(IpNet, Protocol), Arc<RouteMetrics>>,
}

impl SubnetTable {
    /// A route's series have its prefix as their backend, and port 0, so that clients cannot add series.
    pub fn new(all: &Arc<Metrics>, host: &str, router: Option<&Router>) -> Self {
        let (subnets, connector) =
            router.map(|router| (router.subnets(), router.connector.clone())).unwrap_or_default();
        let learnt = EXIT_ROUTES.into_iter().filter(|_| subnets.learns);
        let keys = subnets.advertised().chain(learnt).flat_map(|route| Protocol::ALL.map(|protocol| (route, protocol)));
        let series = |(route, protocol): (IpNet, Protocol)| {
            ((route, protocol), all.route(host, Listener::new(0, protocol), &route.to_string()))
        };
        Self { metrics: keys.map(series).collect(), subnets, connector }
    }

    /// The address to dial for a client's destination, and the metrics of its route.
    pub fn find(&self, protocol: Protocol, dialed: SocketAddr) -> io::Result<(SocketAddr, Arc<RouteMetrics>)> {
        let port = Listener::new(dialed.port(), protocol);
        let (route, address) = self.subnets.destination(dialed.ip(), port).map_err(io::Error::other)?;
        let metrics = self.metrics.get(&(route, protocol)).ok_or_else(|| io::Error::other("no route"))?;
        Ok((SocketAddr::new(address, dialed.port()), Arc::clone(metrics)))
    }
}
