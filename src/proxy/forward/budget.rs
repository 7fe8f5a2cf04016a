//! Divides the pod's free memory among HTTP requests. Each host and each client leaves room for the next.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::limits::HostId;
use crate::proxy::settings::Limits;

/// What a request holds if its client stops reading: the buffers of its backend's socket, and those in this process.
const REQUEST_BYTES: u64 = 256 << 10;
/// There is always room for this many, so that a pod that is full of hosts still serves.
const MIN_ROOM: usize = 16;
/// As many as one HTTP/2 connection can send. Further requests are refused at once.
const MAX_WAITING: usize = 250;
const WAIT: Duration = Duration::from_secs(10);

type Client = (HostId, IpAddr);

pub struct Budget {
    /// Set while the pod has no free memory.
    pub is_exhausted: watch::Sender<bool>,
    limits: Limits,
    state: Mutex<State>,
    has_more: Notify,
}

#[derive(Default)]
struct State {
    /// How many requests the last measurement has room for. None without a memory limit.
    measured: Option<usize>,
    /// `running` at the last measurements, the oldest first. The buffers of later requests may not have filled yet.
    running_before: [usize; 3],
    running: usize,
    of_hosts: HashMap<HostId, usize>,
    of_clients: HashMap<Client, usize>,
    waiting: usize,
    waiting_of_clients: HashMap<Client, usize>,
}

/// Counts a request for as long as it lives.
pub struct Permit(Arc<Budget>, Client);

struct Waiting<'a>(&'a Budget, Client);

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { is_exhausted: watch::Sender::default(), limits, state: Mutex::default(), has_more: Notify::new() }
    }

    /// Takes the engine's measurement of the container's free memory, in bytes.
    pub fn set_available(&self, bytes: u64) {
        let mut state = self.state.lock();
        let [_, older, newer] = state.running_before;
        state.running_before = [older, newer, state.running];
        state.measured = (bytes / REQUEST_BYTES).try_into().ok();
        self.is_exhausted.send_if_modified(|was| std::mem::replace(was, bytes == 0) != *was);
        self.has_more.notify_waiters();
    }

    /// A host may have three quarters of the room that the others leave, and a client half of what its host's other
    /// clients leave.
    pub fn try_take(self: &Arc<Self>, client: Client) -> Option<Permit> {
        let mut state = self.state.lock();
        let (of_host, of_client) = (count(&state.of_hosts, &client.0), count(&state.of_clients, &client));
        let host_limit = ((self.room(&state) + of_host) * 3 / 4).min(self.limits.per_host);
        (of_client < host_limit.saturating_sub(of_host)).then(|| {
            state.running += 1;
            *state.of_hosts.entry(client.0).or_default() += 1;
            *state.of_clients.entry(client).or_default() += 1;
            Permit(Arc::clone(self), client)
        })
    }

    /// Waits for room. None if there was none in time, or if too many are waiting.
    pub async fn take(self: &Arc<Self>, client: Client) -> Option<Permit> {
        if let Some(permit) = self.try_take(client) {
            return Some(permit);
        }
        let _waiting = self.enqueue(client)?;
        let permit = async {
            loop {
                let has_more = self.has_more.notified();
                if let Some(permit) = self.try_take(client) {
                    return permit;
                }
                has_more.await;
            }
        };
        timeout(WAIT, permit).await.ok()
    }

    fn enqueue(&self, client: Client) -> Option<Waiting<'_>> {
        let mut state = self.state.lock();
        let fits =
            count(&state.waiting_of_clients, &client) < MAX_WAITING && state.waiting < MAX_WAITING + self.room(&state);
        fits.then(|| {
            state.waiting += 1;
            *state.waiting_of_clients.entry(client).or_default() += 1;
            Waiting(self, client)
        })
    }

    /// For how many more requests the pod has memory and sockets.
    fn room(&self, state: &State) -> usize {
        let unmeasured = state.running.saturating_sub(state.running_before[0]);
        let for_memory = state.measured.map_or(usize::MAX, |measured| measured.saturating_sub(unmeasured));
        for_memory.min(self.limits.per_pod.saturating_sub(state.running)).max(MIN_ROOM)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.running -= 1;
        decrease(&mut state.of_hosts, &self.1.0);
        decrease(&mut state.of_clients, &self.1);
        if state.waiting > 0 {
            self.0.has_more.notify_waiters();
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.waiting -= 1;
        decrease(&mut state.waiting_of_clients, &self.1);
    }
}

fn count<K: Eq + Hash>(counts: &HashMap<K, usize>, key: &K) -> usize {
    counts.get(key).copied().unwrap_or(0)
}

fn decrease<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => drop(counts.remove(key)),
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn budget(requests: u64) -> Arc<Budget> {
        let budget =
            Budget::new(Limits { per_host: 8192, per_pod: 32768, keepalive: Duration::MAX, udp_idle: Duration::MAX });
        budget.set_available(requests * REQUEST_BYTES);
        Arc::new(budget)
    }

    fn take_all(budget: &Arc<Budget>, host: HostId, client: u8) -> Vec<Permit> {
        std::iter::from_fn(|| budget.try_take((host, [100, 64, 0, client].into()))).collect()
    }

    #[test]
    fn each_client_and_each_host_leaves_room_for_the_next() {
        let budget = budget(800);
        let of_host: Vec<_> = (0..20).map(|client| take_all(&budget, 1, client)).collect();
        assert_eq!([of_host[0].len(), of_host[1].len(), of_host.iter().map(Vec::len).sum()], [300, 150, 600]);
        assert_eq!(take_all(&budget, 2, 0).len(), 75);

        // Requests that turn out to take no memory leave room for more.
        (0..3).for_each(|_| budget.set_available(800 * REQUEST_BYTES));
        assert_eq!(take_all(&budget, 2, 0).len(), 300);
        drop(of_host);
        assert!(budget.state.lock().of_clients.is_empty());
    }

    #[tokio::test]
    async fn a_request_waits_for_room_unless_too_many_do() {
        let (budget, client) = (budget(0), (1, [100, 64, 0, 0].into()));
        let mut running = take_all(&budget, 1, 0);
        let mut waiting: Vec<_> = (0..MAX_WAITING).map(|_| Box::pin(budget.take(client))).collect();
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));
        assert!(budget.take(client).now_or_never().unwrap().is_none());
        running.pop().unwrap();
        assert!(waiting.remove(0).await.is_some());
    }
}
