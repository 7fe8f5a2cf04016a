//! Limits the connections and UDP sessions of each host and of the pod, and chooses the session to evict.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::model::Protocol;
use crate::plan::failover::placement::HostActivity;
use crate::proxy::settings::Limits;

/// One host's connections and sessions, counted until they have ended.
pub struct HostUsage {
    pub id: HostId,
    open: Arc<Mutex<Open>>,
}

struct Open {
    /// When each has started, in that order.
    since: BTreeMap<u64, Instant>,
    started: u64,
    last_closed: Instant,
}

pub type HostId = u64;
/// Rises with each use of a session, so the session that has been idle longest has the lowest number.
type UseNumber = u64;

impl Default for HostUsage {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let open = Open { since: BTreeMap::new(), started: 0, last_closed: Instant::now() };
        Self { id: NEXT.fetch_add(1, Ordering::Relaxed), open: Arc::new(Mutex::new(open)) }
    }
}

impl HostUsage {
    /// For another host, which has limits of its own but is idle only together with this one.
    pub fn on_same_device(&self) -> Self {
        Self { open: Arc::clone(&self.open), ..Self::default() }
    }

    pub fn activity(&self) -> HostActivity {
        let Open { since, last_closed, .. } = &*self.open.lock();
        match since.values().next().zip(since.values().next_back()) {
            Some((first, last)) => HostActivity::Busy { oldest: first.elapsed(), youngest: last.elapsed() },
            None => HostActivity::Idle(last_closed.elapsed()),
        }
    }
}

pub struct Slots {
    limits: Limits,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    connections: usize,
    /// Dropping a sender evicts its session.
    sessions: BTreeMap<UseNumber, (HostId, oneshot::Sender<()>)>,
    hosts: HashMap<HostId, HostSlots>,
    last_use: UseNumber,
}

#[derive(Default)]
struct HostSlots {
    connections: usize,
    sessions: BTreeSet<UseNumber>,
}

impl Table {
    fn add_session(&mut self, host: HostId, evict: oneshot::Sender<()>) -> UseNumber {
        self.last_use += 1;
        self.sessions.insert(self.last_use, (host, evict));
        self.hosts.entry(host).or_default().sessions.insert(self.last_use);
        self.last_use
    }

    fn remove_session(&mut self, use_number: UseNumber) -> Option<oneshot::Sender<()>> {
        let (host, evict) = self.sessions.remove(&use_number)?;
        self.change_host(host, |slots| {
            slots.sessions.remove(&use_number);
        });
        Some(evict)
    }

    fn change_host(&mut self, host: HostId, change: impl FnOnce(&mut HostSlots)) {
        let slots = self.hosts.entry(host).or_default();
        change(slots);
        if slots.connections == 0 && slots.sessions.is_empty() {
            self.hosts.remove(&host);
        }
    }

    /// Returns whether there was a session to evict.
    fn evict(&mut self, use_number: Option<UseNumber>) -> bool {
        use_number.and_then(|use_number| self.remove_session(use_number)).is_some()
    }
}

impl Slots {
    pub fn new(limits: Limits) -> Self {
        Self { limits, table: Mutex::default() }
    }

    /// At a limit, this evicts the UDP session that has been idle longest. It never evicts a TCP connection.
    pub fn take<'a>(&'a self, host: &'a HostUsage, protocol: Protocol) -> io::Result<Slot<'a>> {
        let Limits { per_host, per_pod, .. } = self.limits;
        let full = |who, limit, value| {
            Err(io::Error::other(format!("the {who} has reached its limit of {limit} connections (proxy.{value})")))
        };
        let mut table = self.table.lock();
        let (open, longest_idle) = match (table.hosts.get(&host.id), protocol) {
            (Some(slots), Protocol::Tcp) => (slots.connections, None),
            (Some(slots), Protocol::Udp) => (slots.sessions.len(), slots.sessions.first().copied()),
            (None, _) => (0, None),
        };
        if open >= per_host && !table.evict(longest_idle) {
            return full("host", per_host, "maxConnectionsPerHost");
        }
        let longest_idle = table.sessions.keys().next().copied();
        if table.connections + table.sessions.len() >= per_pod && !table.evict(longest_idle) {
            return full("pod", per_pod, "maxConnections");
        }
        let session = if protocol == Protocol::Udp {
            let (evict, evicted) = oneshot::channel();
            Some((table.add_session(host.id, evict), evicted))
        } else {
            table.connections += 1;
            table.change_host(host.id, |slots| slots.connections += 1);
            None
        };
        let Open { since, started, .. } = &mut *host.open.lock();
        *started += 1;
        since.insert(*started, Instant::now());
        Ok(Slot { slots: self, host, number: *started, session })
    }
}

/// Counts a connection or a session for as long as it lives.
pub struct Slot<'a> {
    slots: &'a Slots,
    host: &'a HostUsage,
    number: u64,
    session: Option<(UseNumber, oneshot::Receiver<()>)>,
}

impl Slot<'_> {
    pub fn record_traffic(&mut self) {
        let mut table = self.slots.table.lock();
        if let Some((use_number, _)) = &mut self.session
            && let Some(evict) = table.remove_session(*use_number)
        {
            *use_number = table.add_session(self.host.id, evict);
        }
    }

    /// Resolves when this session is evicted. It must not be awaited again after that.
    pub async fn evicted(&mut self) {
        match &mut self.session {
            Some((_, evicted)) => drop(evicted.await),
            None => std::future::pending().await,
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut table = self.slots.table.lock();
        if let Some((use_number, _)) = self.session {
            table.remove_session(use_number);
        } else {
            table.connections -= 1;
            table.change_host(self.host.id, |slots| slots.connections -= 1);
        }
        let mut open = self.host.open.lock();
        open.since.remove(&self.number);
        open.last_closed = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;

    fn slots(per_host: usize, per_pod: usize) -> Slots {
        Slots::new(Limits { per_host, per_pod, keepalive: Duration::MAX, udp_idle: Duration::MAX })
    }

    fn is_evicted(slot: &mut Slot) -> bool {
        slot.evicted().now_or_never().is_some()
    }

    #[test]
    fn a_full_host_gives_up_its_own_longest_idle_session() {
        let (slots, host, other) = (slots(2, 10), HostUsage::default(), HostUsage::default());
        let [mut others, mut used, mut idle] =
            [&other, &host, &host].map(|host| slots.take(host, Protocol::Udp).unwrap());
        used.record_traffic();
        let _new = slots.take(&host, Protocol::Udp).unwrap();
        assert_eq!([&mut others, &mut used, &mut idle].map(is_evicted), [false, false, true]);
    }

    #[test]
    fn sessions_cannot_keep_connections_out_of_a_full_pod() {
        let (slots, host, other) = (slots(2, 2), HostUsage::default(), HostUsage::default());
        let mut session = slots.take(&other, Protocol::Udp).unwrap();
        let connections = [(); 2].map(|()| slots.take(&host, Protocol::Tcp).unwrap());
        assert!(is_evicted(&mut session));
        assert!(slots.take(&other, Protocol::Udp).is_err() && slots.take(&host, Protocol::Tcp).is_err());
        assert_eq!(host.activity().idle_for(), None);
        drop((session, connections));
        assert!(host.activity().idle_for().is_some() && slots.table.lock().hosts.is_empty());
    }
}
