//! A host's route table, in which each new connection is looked up.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::dial::RoundRobin;
use super::metrics::{Metrics, RouteMetrics};
use crate::model::{Listener, Route};

/// A route, with the state that its connections share.
pub struct ActiveRoute {
    pub route: Route,
    pub metrics: Arc<RouteMetrics>,
    pub round_robin: RoundRobin,
    /// The first error since the last dial that worked. Later errors could differ only in the address.
    failure: Mutex<Option<String>>,
    dial_failed: Arc<Notify>,
}

impl ActiveRoute {
    /// Records a dial's duration and outcome.
    pub async fn record_dial<S>(&self, dial: impl Future<Output = io::Result<S>>) -> io::Result<S> {
        let outcome = self.metrics.time_dial(dial).await;
        match &outcome {
            Ok(_) => self.clear_failure(),
            Err(error) => {
                self.failure.lock().get_or_insert_with(|| error.to_string());
                self.dial_failed.notify_one();
            }
        }
        outcome
    }

    pub fn clear_failure(&self) {
        *self.failure.lock() = None;
    }
}

/// A connection's view of its route. It closes when the route is removed.
pub type RouteWatch = watch::Receiver<Arc<ActiveRoute>>;

#[derive(Default)]
pub struct RouteTable {
    routes: Mutex<BTreeMap<Listener, watch::Sender<Arc<ActiveRoute>>>>,
    pub dial_failed: Arc<Notify>,
}

impl RouteTable {
    /// A removed route's connections end. A changed route's connections keep their backend.
    pub fn set(&self, metrics: &Arc<Metrics>, host: &str, routes: &[Route]) {
        let activate = |route: &Route| {
            let metrics = metrics.route(host, route.listener, &route.backend_name());
            Arc::new(ActiveRoute {
                route: route.clone(),
                metrics,
                round_robin: RoundRobin::default(),
                failure: Mutex::default(),
                dial_failed: Arc::clone(&self.dial_failed),
            })
        };
        let mut table = self.routes.lock();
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
        self.routes.lock().clear();
    }

    /// The routes whose last dial failed, with their errors, sorted by port.
    pub fn failing(&self) -> Vec<(Arc<ActiveRoute>, String)> {
        let with_error = |sender: &watch::Sender<Arc<ActiveRoute>>| {
            let active = Arc::clone(&sender.borrow());
            let error = active.failure.lock().clone()?;
            Some((active, error))
        };
        self.routes.lock().values().filter_map(with_error).collect()
    }

    pub fn get(&self, listener: Listener) -> Option<RouteWatch> {
        self.routes.lock().get(&listener).map(watch::Sender::subscribe)
    }
}
