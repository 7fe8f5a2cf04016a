//! A host's route table, in which each new connection is looked up.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::dial::Dialer;
use super::port::{Port, PortParts};
use crate::crd::TailnetHostSpec;
use crate::model::Listener;

/// A backend whose last dial failed, or whose requests keep failing.
pub struct Failing {
    pub listener: Listener,
    pub backend: String,
    pub dialer: Arc<Dialer>,
    pub error: String,
}

/// A connection's view of its port. It closes when the port's last route is removed.
pub type PortWatch = watch::Receiver<Arc<Port>>;

#[derive(Default)]
pub struct RouteTable {
    ports: Mutex<BTreeMap<Listener, watch::Sender<Arc<Port>>>>,
    pub dial_failed: Arc<Notify>,
}

impl RouteTable {
    /// A removed route's connections end. A changed route's connections keep their backend.
    pub fn set(&self, spec: &TailnetHostSpec, parts: &PortParts) {
        let mut table = self.ports.lock();
        let mut before = std::mem::take(&mut *table);
        for routes in spec.routes.chunk_by(|a, b| a.key.listener == b.key.listener) {
            let Some(listener) = routes.first().map(|route| route.key.listener) else { continue };
            let sender = before.remove(&listener);
            let old = sender.as_ref().map(|sender| Arc::clone(&sender.borrow()));
            let is_same = |old: &Arc<Port>| {
                old.routes.iter().map(|active| &active.route).eq(routes)
                    && (old.guards == parts.guards || !old.has_http())
            };
            let port = if old.as_ref().is_some_and(is_same) { None } else { Port::new(routes, old.as_deref(), parts) };
            let sender = match (sender, port.map(Arc::new)) {
                (Some(sender), Some(port)) => {
                    sender.send_replace(port);
                    Some(sender)
                }
                (sender, port) => sender.or(port.map(watch::Sender::new)),
            };
            table.extend(sender.map(|sender| (listener, sender)));
        }
    }

    pub fn clear(&self) {
        self.ports.lock().clear();
    }

    /// Sorted by port.
    pub fn failing(&self) -> Vec<Failing> {
        let ports: Vec<_> = self.ports.lock().iter().map(|(at, sender)| (*at, Arc::clone(&sender.borrow()))).collect();
        let mut failing = Vec::new();
        for (listener, port) in ports {
            failing.extend(port.backends().into_iter().filter_map(|(backend, active)| {
                Some(Failing {
                    listener,
                    backend,
                    error: active.dialer.failures.cause()?,
                    dialer: Arc::clone(&active.dialer),
                })
            }));
        }
        failing
    }

    pub fn all(&self) -> Vec<(Listener, PortWatch)> {
        self.ports.lock().iter().map(|(listener, port)| (*listener, port.subscribe())).collect()
    }

    /// A port's own route wins over a range.
    pub fn get(&self, listener: Listener) -> Option<PortWatch> {
        let ports = self.ports.lock();
        let in_range = || Some(ports.iter().find(|(range, _)| range.overlaps(listener))?.1);
        ports.get(&listener).or_else(in_range).map(watch::Sender::subscribe)
    }
}
