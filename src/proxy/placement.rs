//! Takes hosts, and lets them go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::membership::Standing;
use super::traffic::HostTraffic;
use super::{Replica, host};
use crate::cluster::Cache;
use crate::crd::{Holder, TailnetHost};
use crate::plan::placement::{self, Drain, belongs_in, is_free, preferred, takers};
use crate::runtime::Wake;

const TICK: Duration = Duration::from_secs(2);
const DRAINING_TICK: Duration = Duration::from_millis(100);
/// Gathers a burst of changes into one look at all hosts.
const SPACING: Duration = Duration::from_millis(20);

/// A host whose task is running.
struct Held {
    holder: Holder,
    object: watch::Sender<Arc<TailnetHost>>,
    traffic: Arc<HostTraffic>,
    stop: CancellationToken,
}

struct Placement<'a> {
    replica: &'a Arc<Replica>,
    cache: &'a Cache<TailnetHost>,
    held: HashMap<String, Held>,
    /// Each ends with its host's name.
    tasks: JoinSet<String>,
    free_since: HashMap<String, Instant>,
    rebalanced_at: Instant,
    drain_until: Option<Instant>,
}

/// Returns once `shutdown` has come and every host has been let go.
pub async fn run(replica: &Arc<Replica>, cache: &Cache<TailnetHost>, shutdown: &CancellationToken) {
    let mut wake = Wake::on(&[cache, &replica.membership.standing]);
    let mut placement = Placement {
        replica,
        cache,
        held: HashMap::new(),
        tasks: JoinSet::new(),
        free_since: HashMap::new(),
        rebalanced_at: Instant::now(),
        drain_until: None,
    };
    while placement.drain_until.is_none() || !placement.held.is_empty() {
        let standing = replica.membership.standing.borrow().clone();
        placement.let_go(&standing);
        shutdown.run_until_cancelled(placement.take(&standing)).await;
        sleep(SPACING).await;
        tokio::select! {
            () = shutdown.cancelled(), if placement.drain_until.is_none() => {
                placement.drain_until = Some(Instant::now() + replica.settings.drain);
                replica.membership.begin_drain().await;
            }
            Some(ended) = placement.tasks.join_next() => placement.forget(ended),
            () = wake.change() => {}
            () = sleep(if placement.drain_until.is_some() { DRAINING_TICK } else { TICK }) => {}
        }
    }
}

impl Placement<'_> {
    fn forget(&mut self, ended: Result<String, JoinError>) {
        for ended in std::iter::once(ended).chain(std::iter::from_fn(|| self.tasks.try_join_next())) {
            // After a panic its device may still be running, and only the process's end is sure to stop it.
            let name = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            self.held.remove(&name);
        }
    }

    /// Passes changes on to the hosts that stay, and stops the others.
    fn let_go(&mut self, standing: &Standing) {
        let settings = &self.replica.settings;
        let takers = takers(&standing.seats, &settings.group);
        let drain = self.drain_until.map(|until| Drain {
            overdue: until <= Instant::now(),
            has_successor: takers.clone().any(|replica| replica != settings.pod_name),
            all_idle: self.held.values().all(|held| held.traffic.idle_for().is_some()),
        });
        for (name, held) in self.held.iter().filter(|(_, held)| !held.stop.is_cancelled()) {
            let latest =
                self.cache.get(Some(&settings.namespace), name).filter(|host| host.uid() == held.object.borrow().uid());
            let latest = latest
                .filter(|host| belongs_in(host, &settings.group) && standing.holder.as_ref() == Some(&held.holder));
            let idle_for = held.traffic.idle_for();
            let goes_home = self.rebalanced_at.elapsed() >= TICK
                && idle_for >= Some(settings.rebalance_after)
                && preferred(name, takers.clone()).is_some_and(|replica| replica != settings.pod_name)
                && self.replica.membership.is_in_contact();
            if goes_home {
                self.rebalanced_at = Instant::now();
            }
            match latest.filter(|_| !goes_home && !drain.is_some_and(|drain| placement::hands_over(drain, idle_for))) {
                Some(host) => {
                    held.object.send_if_modified(|known| !Arc::ptr_eq(&std::mem::replace(known, host), known));
                }
                None => held.stop.cancel(),
            }
        }
    }

    async fn take(&mut self, standing: &Standing) {
        let (settings, membership) = (&self.replica.settings, &self.replica.membership);
        let Some(holder) = standing.holder.as_ref().filter(|_| standing.settled && membership.is_valid()) else {
            return;
        };
        let mut hosts = self.cache.all();
        hosts.retain(|host| {
            belongs_in(host, &settings.group)
                && !self.held.contains_key(&host.name_any())
                && is_free(host, &standing.seats, &holder.id)
        });
        if hosts.is_empty() {
            return self.free_since.clear();
        }
        // What is known of the seats may be older than the hosts' holders.
        let Ok(Ok(seats)) = timeout(TICK, membership.all_seats()).await else { return };
        let before = std::mem::take(&mut self.free_since);
        for host in hosts.into_iter().filter(|host| is_free(host, &seats, &holder.id)) {
            let name = host.name_any();
            let since = before.get(&name).copied().unwrap_or_else(Instant::now);
            // If the preferred replica does not take it, for whatever reason, any other does.
            if preferred(&name, takers(&seats, &settings.group)) == Some(&settings.pod_name)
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
        let task = host::Host {
            replica: Arc::clone(self.replica),
            object: held.object.subscribe(),
            traffic: Arc::clone(&held.traffic),
            stop: held.stop.clone(),
        };
        let holder = held.holder.clone();
        self.held.insert(name.clone(), held);
        self.tasks.spawn(async move {
            task.hold(holder).await;
            name
        });
    }
}
