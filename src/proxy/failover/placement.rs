//! Takes and releases hosts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::lease::{MemberState, Membership};
use crate::cluster::{Cache, Error};
use crate::crd::{Holder, TailnetHost};
use crate::plan::failover::placement::{
    Drain, HandoverStep, available_replicas, handover, is_free, may_run, preferred,
};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::host::{Host, Replica};
use crate::runtime::{Backoff, Wake};

const TICK: Duration = Duration::from_secs(2);
const DRAINING_TICK: Duration = Duration::from_millis(50);
/// How long a busy host gets to close its HTTP connections and return to its preferred replica.
const RETURN_TIME: Duration = Duration::from_secs(6);
/// A replica that has too many hosts waits only this part of `rebalance_after`, from the last change of the replicas.
const UNEVEN_DIVISOR: u32 = 10;
/// How long a replica with a host of its own still gets new connections, once it has begun to drain.
const ENDPOINT_LAG: Duration = Duration::from_secs(3);
/// Combines a burst of changes into one pass over all hosts.
const MIN_INTERVAL: Duration = Duration::from_millis(20);

/// A host whose task is running.
struct Held {
    holder: Holder,
    object: watch::Sender<Arc<TailnetHost>>,
    traffic: Arc<HostTraffic>,
    stop: CancellationToken,
    paused_since: Option<Instant>,
    /// When the host last began to leave for its preferred replica.
    returning_since: Option<Instant>,
}

impl Held {
    fn is_returning(&self) -> bool {
        self.returning_since.is_some_and(|since| since.elapsed() < RETURN_TIME)
    }

    /// None for `drain` means that the host stays. Returns whether to release it now.
    fn hand_over(&mut self, drain: Option<Drain>) -> bool {
        let paused_for = self.paused_since.map(|since| since.elapsed()).unwrap_or_default();
        let step =
            drain.map_or(HandoverStep::Serve, |drain| handover(drain, self.traffic.usage.activity(), paused_for));
        self.paused_since = (step != HandoverStep::Serve).then(|| self.paused_since.unwrap_or_else(Instant::now));
        set(&self.traffic.paused, self.paused_since.is_some());
        step == HandoverStep::Release
    }
}

fn set(flag: &watch::Sender<bool>, value: bool) {
    flag.send_if_modified(|old| std::mem::replace(old, value) != value);
}

struct Placement<'a> {
    replica: &'a Arc<Replica>,
    membership: &'a Membership,
    cache: &'a Cache<TailnetHost>,
    held: HashMap<String, Held>,
    /// Each task returns its host's name.
    tasks: JoinSet<(String, Result<(), Error>)>,
    /// When a host whose last task failed may be tried again.
    retries: HashMap<String, (Instant, Backoff)>,
    free_since: HashMap<String, Instant>,
    rebalanced_at: Instant,
    /// The holders of the group's Leases, and since when.
    holders: (Vec<Option<String>>, Instant),
    draining_since: Option<Instant>,
}

/// Returns after `shutdown`, once every host has been released.
pub async fn run(
    replica: &Arc<Replica>,
    membership: &Membership,
    cache: &Cache<TailnetHost>,
    shutdown: &CancellationToken,
) {
    let mut wake = Wake::on(&[cache, &membership.member_state]);
    let mut placement = Placement {
        replica,
        membership,
        cache,
        held: HashMap::new(),
        tasks: JoinSet::new(),
        retries: HashMap::new(),
        free_since: HashMap::new(),
        rebalanced_at: Instant::now(),
        holders: (Vec::new(), Instant::now()),
        draining_since: None,
    };
    while placement.draining_since.is_none() || !placement.held.is_empty() {
        let member_state = membership.member_state.borrow().clone();
        placement.release(&member_state);
        shutdown.run_until_cancelled(placement.take(&member_state)).await;
        shutdown.run_until_cancelled(placement.rebalance(&member_state)).await;
        sleep(MIN_INTERVAL).await;
        let is_moving = placement.draining_since.is_some() || placement.held.values().any(Held::is_returning);
        let tick = if is_moving { DRAINING_TICK } else { TICK };
        let retries = placement.retries.values().filter_map(|(time, _)| time.checked_duration_since(Instant::now()));
        let pause = retries.fold(tick, Duration::min);
        tokio::select! {
            () = shutdown.cancelled(), if placement.draining_since.is_none() => {
                placement.draining_since = Some(Instant::now());
                membership.begin_drain().await;
            }
            Some(ended) = placement.tasks.join_next() => placement.remove_finished(ended),
            () = wake.change() => {}
            () = sleep(pause) => {}
        }
    }
}

impl Placement<'_> {
    fn remove_finished(&mut self, ended: Result<(String, Result<(), Error>), JoinError>) {
        for ended in std::iter::once(ended).chain(std::iter::from_fn(|| self.tasks.try_join_next())) {
            // After a panic the host's device may still be running, and only exiting the process is certain to stop it.
            let (name, outcome) = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            self.held.remove(&name);
            let earlier = self.retries.remove(&name);
            if let Err(error) = outcome {
                // The first failures are normal, because the permission for a new host arrives a moment after the host.
                let mut backoff = earlier.map_or_else(Backoff::quick, |(_, backoff)| backoff);
                let delay = backoff.delay();
                if delay > TICK {
                    tracing::warn!(host = name, %error, "cannot take or release the host");
                }
                self.retries.insert(name, (Instant::now() + delay, backoff));
            }
        }
    }

    /// Passes changes on to the hosts that stay, and stops the others.
    fn release(&mut self, member_state: &MemberState) {
        let settings = &self.replica.settings;
        let available_replicas = available_replicas(&member_state.members, &settings.group);
        let has_successor = available_replicas.clone().any(|replica| replica != settings.pod_name);
        let draining_for = self.draining_since.map(|since| since.elapsed());
        let all_idle = self.held.values().all(|held| held.traffic.idle_for().is_some());
        for (name, held) in self.held.iter_mut().filter(|(_, held)| !held.stop.is_cancelled()) {
            let latest =
                self.cache.get(Some(&settings.namespace), name).filter(|host| host.uid() == held.object.borrow().uid());
            let latest = latest.filter(|host| {
                may_run(host, &settings.group, &settings.pod_name) && member_state.holder.as_ref() == Some(&held.holder)
            });
            let pinned = held.object.borrow().own_replica().is_some();
            let drain = draining_for.filter(|time| !pinned || *time >= ENDPOINT_LAG);
            let drain =
                drain.map(|time| Drain { overdue: time >= settings.drain, has_successor, all_idle, can_move: !pinned });
            let returning = Drain { overdue: false, has_successor, all_idle: false, can_move: true };
            let returning = held.is_returning().then_some(returning);
            // This also withdraws the Tailscale Services, so it comes before the lag.
            let is_draining = has_successor && (draining_for.is_some() || returning.is_some());
            set(&held.traffic.draining, is_draining || pinned && *held.traffic.draining.borrow());
            let must_release = held.hand_over(drain.or(returning));
            match latest {
                Some(host) if !must_release => {
                    held.object.send_if_modified(|known| !Arc::ptr_eq(&std::mem::replace(known, host), known));
                }
                _ => held.stop.cancel(),
            }
        }
    }

    /// Sends one host back to its preferred replica. Starting it there needs both the API server and the control server.
    async fn rebalance(&mut self, member_state: &MemberState) {
        let Replica { settings, traffic, requests, .. } = &**self.replica;
        if self.rebalanced_at.elapsed() < TICK || !self.membership.is_in_contact() {
            return;
        }
        self.rebalanced_at = Instant::now();
        let holders: Vec<_> = member_state.members.iter().map(|member| member.holder.clone()).collect();
        if self.holders.0 != holders {
            self.holders = (holders, Instant::now());
        }
        let mut counts = HashMap::<_, usize>::new();
        for holder in self.cache.all().iter().filter_map(|host| host.holder()) {
            *counts.entry(holder.replica.clone()).or_default() += 1;
        }
        let may_even_out = self.holders.1.elapsed() >= settings.rebalance_after / UNEVEN_DIVISOR
            && !self.held.values().any(Held::is_returning);
        let is_due = |(name, held): &(&String, &mut Held)| {
            let replica = preferred(name, available_replicas(&member_state.members, &settings.group));
            let replica = replica.filter(|_| held.object.borrow().own_replica().is_none());
            let Some(replica) = replica.filter(|replica| *replica != settings.pod_name) else { return false };
            let is_uneven = counts.get(&settings.pod_name) > Some(&(counts.get(replica).unwrap_or(&0) + 1));
            // A host with a long connection stays, and each attempt closes its other connections.
            let may_try = held.returning_since.is_none_or(|since| since.elapsed() >= settings.rebalance_after);
            held.traffic.idle_for() >= Some(settings.rebalance_after) || may_even_out && is_uneven && may_try
        };
        if let Some((_, held)) = fastrand::choice(self.held.iter_mut().filter(is_due).collect::<Vec<_>>())
            && let Some(device) = traffic.device_of(&held.traffic)
            && timeout(TICK, requests.is_connected(device)).await == Ok(true)
        {
            held.returning_since = Some(Instant::now());
        }
    }

    async fn take(&mut self, member_state: &MemberState) {
        let (settings, membership) = (&self.replica.settings, self.membership);
        if !member_state.settled || !self.replica.lease.is_valid() {
            return;
        }
        let Some(holder) = &member_state.holder else {
            return;
        };
        self.retries.retain(|name, _| self.cache.get(Some(&settings.namespace), name).is_some());
        let mut hosts = self.cache.all();
        hosts.retain(|host| {
            // The status of a Tailscale Service names a replica too, which has nothing to release.
            let is_ours = host.holder() == Some(holder) && host.spec.role().has_device();
            (may_run(host, &settings.group, &settings.pod_name) || is_ours)
                && self.retries.get(&host.name_any()).is_none_or(|(time, _)| *time <= Instant::now())
                && !self.held.contains_key(&host.name_any())
                && is_free(host, &member_state.members, &holder.id)
        });
        if hosts.is_empty() {
            return self.free_since.clear();
        }
        // The known Leases may be older than the hosts' holders, so read them again.
        let Ok(Ok(members)) = timeout(TICK, membership.all_members()).await else { return };
        let before = std::mem::take(&mut self.free_since);
        for host in hosts.into_iter().filter(|host| is_free(host, &members, &holder.id)) {
            let name = host.name_any();
            let since = before.get(&name).copied().unwrap_or_else(Instant::now);
            // If the preferred replica does not take the host in time, any other replica does.
            if host.own_replica().is_some()
                || host.holder() == Some(holder)
                || preferred(&name, available_replicas(&members, &settings.group)) == Some(&settings.pod_name)
                || since.elapsed() > settings.lease_duration
            {
                self.hold(name, host, holder.clone());
            } else {
                self.free_since.insert(name, since);
            }
        }
    }

    fn hold(&mut self, name: String, host: Arc<TailnetHost>, holder: Holder) {
        let held = Held {
            holder,
            object: watch::Sender::new(host),
            traffic: Arc::default(),
            stop: CancellationToken::new(),
            paused_since: None,
            returning_since: None,
        };
        if !may_run(&held.object.borrow(), &held.holder.group, &self.replica.settings.pod_name) {
            held.stop.cancel(); // the host is taken only to release it
        }
        let task = Host {
            replica: Arc::clone(self.replica),
            object: held.object.subscribe(),
            traffic: Arc::clone(&held.traffic),
            stop: held.stop.clone(),
        };
        let holder = held.holder.clone();
        self.held.insert(name.clone(), held);
        self.tasks.spawn(async move { (name, task.hold(holder).await) });
    }
}
