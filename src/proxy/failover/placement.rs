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
use crate::plan::failover::placement::{self, Drain, available_replicas, is_free, may_run, preferred};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::host::{Host, Replica};
use crate::runtime::{Backoff, Wake};

const TICK: Duration = Duration::from_secs(2);
const DRAINING_TICK: Duration = Duration::from_millis(100);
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
        draining_since: None,
    };
    while placement.draining_since.is_none() || !placement.held.is_empty() {
        let member_state = membership.member_state.borrow().clone();
        placement.release(&member_state);
        shutdown.run_until_cancelled(placement.take(&member_state)).await;
        shutdown.run_until_cancelled(placement.rebalance(&member_state)).await;
        sleep(MIN_INTERVAL).await;
        let tick = if placement.draining_since.is_some() { DRAINING_TICK } else { TICK };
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
        let pinned = settings.has_own_host();
        let has_successor = available_replicas.clone().any(|replica| replica != settings.pod_name);
        let draining_for = self.draining_since.map(|since| since.elapsed());
        let drain = draining_for.filter(|time| !pinned || *time >= ENDPOINT_LAG).map(|time| Drain {
            overdue: time >= settings.drain,
            has_successor,
            all_idle: self.held.values().all(|held| held.traffic.idle_for().is_some()),
        });
        for (name, held) in self.held.iter().filter(|(_, held)| !held.stop.is_cancelled()) {
            let latest =
                self.cache.get(Some(&settings.namespace), name).filter(|host| host.uid() == held.object.borrow().uid());
            let latest = latest.filter(|host| {
                may_run(host, &settings.group, &settings.pod_name) && member_state.holder.as_ref() == Some(&held.holder)
            });
            // This also withdraws the Tailscale Services, so it comes before the lag.
            if draining_for.is_some() && has_successor {
                held.traffic.draining.cancel();
            }
            let idle_for = held.traffic.idle_for();
            let must_release = drain.is_some_and(|drain| placement::hands_over(drain, idle_for));
            match latest {
                Some(host) if !must_release => {
                    held.object.send_if_modified(|known| !Arc::ptr_eq(&std::mem::replace(known, host), known));
                }
                _ => held.stop.cancel(),
            }
        }
    }

    /// Releases one idle host to its preferred replica. Starting it there needs both the API server and the control
    /// server.
    async fn rebalance(&mut self, member_state: &MemberState) {
        let Replica { settings, traffic, requests, .. } = &**self.replica;
        if self.rebalanced_at.elapsed() < TICK || settings.has_own_host() || !self.membership.is_in_contact() {
            return;
        }
        self.rebalanced_at = Instant::now();
        let is_away = |name| {
            preferred(name, available_replicas(&member_state.members, &settings.group))
                .is_some_and(|replica| replica != settings.pod_name)
        };
        let due = self
            .held
            .iter()
            .filter(|(name, held)| held.traffic.idle_for() >= Some(settings.rebalance_after) && is_away(name));
        if let Some((_, held)) = fastrand::choice(due.collect::<Vec<_>>())
            && let Some(device) = traffic.device_of(&held.traffic)
            && timeout(TICK, requests.is_connected(device)).await == Ok(true)
        {
            held.stop.cancel();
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
        let held =
            Held { holder, object: watch::Sender::new(host), traffic: Arc::default(), stop: CancellationToken::new() };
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
