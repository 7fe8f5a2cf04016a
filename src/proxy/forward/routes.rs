//! A host's route table, in which each new connection is looked up.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::dial::RoundRobin;
use super::metrics::{Metrics, RouteMetrics};
use crate::model::{Listener, Route};

/// A route, with the state that its connections share.
pub struct ActiveRoute {
    pub route: Route,
    pub metrics: Arc<RouteMetrics>,
    pub round_robin: RoundRobin,
}

/// A connection's view of its route. It closes when the route is removed.
pub type RouteWatch = watch::Receiver<Arc<ActiveRoute>>;

#[derive(Default)]
pub struct RouteTable(Mutex<HashMap<Listener, watch::Sender<Arc<ActiveRoute>>>>);

impl RouteTable {
    /// A removed route's connections end. A changed route's connections keep their backend.
    pub fn set(&self, metrics: &Arc<Metrics>, host: &str, routes: &[Route]) {
        let activate = |route: &Route| {
            let metrics = metrics.route(host, route.listener, &route.backend_name());
            Arc::new(ActiveRoute { route: route.clone(), metrics, round_robin: RoundRobin::default() })
        };
        let mut table = self.0.lock();
        let mut before = std::mem::take(&mut *table);
        for route in routes {
            let sender = before.remove(&route.listener).unwrap_or_else(|| watch::Sender::new(activate(route)));
            if sender.borrow().route != *route {
                sender.send_replace(activate(route));
            }
            table.insert(route.listener, sender);
        }
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn get(&self, listener: Listener) -> Option<RouteWatch> {
        self.0.lock().get(&listener).map(watch::Sender::subscribe)
    }
}
