//! This replica's Lease, and from it, for how long it may run its hosts. `docs/availability.md` has the argument.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::peers::Siblings;
use crate::cluster::{self, Error};
use crate::crd::{Holder, names};
use crate::plan::failover::lease_table::{Roster, Seat};
use crate::proxy::Settings;
use crate::runtime::{self, Health};

/// A Lease lasts this many ticks. It is renewed at each, and the hosts stop one before it lapses.
const TICKS: u32 = 5;

/// This replica's place in its group.
#[derive(Clone, Default, PartialEq)]
pub struct Standing {
    /// None until it has its Lease.
    pub holder: Option<Holder>,
    /// Whether siblings that started with it have had the time to join.
    pub settled: bool,
    pub seats: Vec<Seat>,
}

pub struct Membership {
    leases: Api<Lease>,
    pod_uid: String,
    tick: Duration,
    health: Health,
    siblings: Siblings,
    /// What this replica writes on its Lease.
    seat: Mutex<Seat>,
    roster: Mutex<Roster>,
    renew_now: Notify,
    valid_until: watch::Sender<Instant>,
    pub standing: watch::Sender<Standing>,
}

impl Membership {
    pub fn new(client: Client, settings: &Settings, health: Health) -> reqwest::Result<Self> {
        let seat = Seat {
            group: settings.group.clone(),
            replica: settings.pod_name.clone(),
            holder: Some(new_id(&settings.pod_uid)),
            address: SocketAddr::new(settings.pod_ip, settings.listen.port()).to_string(),
            draining: false,
            cannot_reach_control: false,
            duration: settings.lease_duration,
        };
        let tick = settings.lease_duration / TICKS;
        Ok(Self {
            leases: Api::namespaced(client, &settings.namespace),
            pod_uid: settings.pod_uid.clone(),
            tick,
            health,
            siblings: Siblings::new(tick)?,
            seat: Mutex::new(seat),
            roster: Mutex::default(),
            renew_now: Notify::new(),
            valid_until: watch::Sender::new(Instant::now()),
            standing: watch::Sender::default(),
        })
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.keep_lease(), self.keep_promises());
    }

    pub fn lease_duration(&self) -> Duration {
        self.tick * TICKS
    }

    pub fn is_valid(&self) -> bool {
        Instant::now() < *self.valid_until.borrow()
    }

    /// Whether the API server answers, without which a host that is let go cannot be taken.
    pub fn is_in_contact(&self) -> bool {
        self.roster.lock().seen_within(self.tick * 3 / 2, Instant::now().into_std())
    }

    pub fn readiness(&self) -> Result<(), &'static str> {
        if self.seat.lock().draining {
            Err("draining")
        } else if !self.is_valid() || !self.standing.borrow().settled {
            Err("waiting for its Lease")
        } else {
            Ok(())
        }
    }

    pub async fn may_serve(&self) {
        let _ = self.valid_until.subscribe().wait_for(|until| Instant::now() < *until).await;
    }

    pub async fn must_stop(&self) {
        while self.is_valid() {
            let until = *self.valid_until.borrow();
            sleep_until(until).await;
        }
    }

    pub fn renewals(&self) -> watch::Receiver<Instant> {
        self.valid_until.subscribe()
    }

    /// How long the engine may run if it hears no more: past an orderly stop, and short of the Lease's end.
    pub fn engine_allowance(&self) -> Duration {
        self.valid_until.borrow().saturating_duration_since(Instant::now()) + self.tick / 2
    }

    /// Puts on the Lease whether the control server answers, and tells whether that has changed.
    pub fn note_control_server(&self, is_reachable: bool) -> bool {
        let has_changed = std::mem::replace(&mut self.seat.lock().cannot_reach_control, !is_reachable) == is_reachable;
        if has_changed {
            self.renew_now.notify_one();
        }
        has_changed
    }

    /// Tells the siblings to take this replica's hosts as it lets them go.
    pub async fn begin_drain(&self) {
        self.seat.lock().draining = true;
        self.renew_now.notify_one();
        let me = self.seat.lock().replica.clone();
        let mut standing = self.standing.subscribe();
        let _ = timeout(
            self.tick,
            standing.wait_for(|now| now.seats.iter().any(|seat| seat.replica == me && seat.draining)),
        )
        .await;
    }

    /// Clears the Lease. No device may be running any more.
    pub async fn leave(&self) {
        let release = async {
            let me = self.seat.lock().holder.clone();
            match self.list().await?.into_iter().find(|lease| Seat::read(lease).holder == me) {
                Some(lease) => self.write(&Seat::default(), lease).await.map(drop),
                None => Ok(()),
            }
        };
        if !matches!(timeout(Duration::from_secs(2), release).await, Ok(Ok(()))) {
            tracing::warn!("could not release the Lease, so the siblings wait for it to lapse");
        }
    }

    /// The seats of all groups, read live.
    pub async fn all_seats(&self) -> Result<Vec<Seat>, Error> {
        let leases = cluster::call(self.leases.list(&ListParams::default().labels(names::GROUP_LABEL))).await?;
        Ok(leases.iter().map(Seat::read).collect())
    }

    /// Answers a sibling that cannot renew. With a promise goes the list of whom else it must ask.
    pub fn promise(&self, holder: &str) -> Option<Vec<String>> {
        let mut roster = self.roster.lock();
        roster.promise(holder, Instant::now().into_std()).then(|| addresses(&roster.seats()))
    }

    async fn list(&self) -> Result<Vec<Lease>, Error> {
        let group = self.seat.lock().group.clone();
        let labelled = ListParams::default().labels(&format!("{}={group}", names::GROUP_LABEL));
        let mut leases = cluster::call(self.leases.list(&labelled)).await?.items;
        leases.retain(|lease| Seat::read(lease).group == group);
        Ok(leases)
    }

    async fn write(&self, seat: &Seat, lease: Lease) -> Result<Lease, Error> {
        cluster::replace(&self.leases, &seat.written_to(lease, Timestamp::now())).await
    }

    async fn keep_lease(&self) {
        let mut joined_at = None;
        loop {
            self.health.beat();
            let started = Instant::now();
            let outcome = timeout(self.lease_duration(), self.sync(started)).await;
            if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::Unavailable("time-out".to_owned()))) {
                tracing::warn!(%error, "renewing the Lease");
                self.roster.lock().lose_contact();
            }
            let me = self.seat.lock().holder.clone().unwrap_or_default();
            let seats = self.roster.lock().seats();
            self.standing.send_if_modified(|standing| {
                joined_at = standing.holder.as_ref().and(joined_at.or(Some(started)));
                let all_here = seats.iter().all(|seat| seat.holder.is_some());
                let settled = joined_at.is_some_and(|time| standing.settled || all_here || time.elapsed() >= self.tick);
                let next = Standing { holder: standing.holder.clone(), settled, seats };
                std::mem::replace(standing, next) != *standing
            });
            let pause = if self.standing.borrow().settled { self.tick } else { self.tick / 4 };
            // A replica that stays out does not evict, so a lapse may lie in the past.
            let lapse = self.roster.lock().next_lapse(&me).map(Instant::from_std).filter(|time| *time > started);
            tokio::select! {
                () = sleep_until(lapse.into_iter().fold(started + pause, Instant::min)) => {}
                () = self.renew_now.notified() => {}
            }
        }
    }

    async fn sync(&self, started: Instant) -> Result<(), Error> {
        let mut leases = self.list().await?;
        let name = self.seat.lock().replica.clone();
        if self.roster.lock().is_unknown_to_siblings(&name, &leases) {
            self.roster.lock().observe(leases, Instant::now().into_std());
            return Ok(());
        }
        let own = leases.iter_mut().find(|lease| lease.name_any() == name);
        let seated = own.as_deref().and_then(|lease| Seat::read(lease).holder);
        if self.standing.borrow().holder.as_ref().is_some_and(|holder| seated.as_ref() != Some(&holder.id)) {
            self.start_over();
        }
        // An earlier run in this same pod is dead for certain. One in an earlier pod may only be cut off.
        if let Some(own) = own.filter(|_| seated.as_deref().is_none_or(|id| Holder::pod_uid(id) == self.pod_uid)) {
            let seat = self.seat.lock().clone();
            *own = self.write(&seat, own.clone()).await?;
            self.extend(started);
            let holder = seat.holder.map(|id| Holder { group: seat.group, replica: seat.replica, id });
            self.standing
                .send_if_modified(|standing| std::mem::replace(&mut standing.holder, holder) != standing.holder);
        }

        let me = self.seat.lock().holder.clone().unwrap_or_default();
        let lapsed = {
            let mut roster = self.roster.lock();
            if started.elapsed() > self.tick * 2 {
                roster.lose_contact(); // the siblings' renewals are as slow as this one
            }
            roster.observe(leases, Instant::now().into_std());
            roster.begin_evictions(&me, Instant::now().into_std())
        };
        for lease in lapsed {
            let replica = lease.name_any();
            match self.write(&Seat::default(), lease).await {
                Ok(_) => tracing::warn!(replica, "cleared a Lease that had lapsed"),
                Err(Error::Stale(_)) => {}
                Err(error) => return Err(error),
            }
            self.renew_now.notify_one();
        }
        Ok(())
    }

    /// After an eviction the hosts may be running elsewhere, so this replica joins again as a new one.
    fn start_over(&self) {
        tracing::warn!("a sibling has cleared this replica's Lease; giving up all hosts");
        self.valid_until.send_replace(Instant::now());
        self.seat.lock().holder = Some(new_id(&self.pod_uid));
        self.standing.send_replace(Standing::default());
    }

    /// Nobody evicts this replica within a Lease duration of `confirmed`.
    fn extend(&self, confirmed: Instant) {
        self.valid_until.send_modify(|until| *until = (*until).max(confirmed + self.tick * (TICKS - 1)));
    }

    /// While renewals fail, the promises of all siblings take their place.
    async fn keep_promises(&self) {
        loop {
            sleep(self.tick / 2).await;
            let asked = Instant::now();
            let overdue = *self.valid_until.borrow() < asked + self.tick * 5 / 2;
            let Standing { holder: Some(holder), seats, .. } = self.standing.borrow().clone() else { continue };
            let own_address = self.seat.lock().address.clone();
            let can_rely_on_promises = self.roster.lock().can_rely_on_promises();
            if overdue
                && can_rely_on_promises
                && self.siblings.all_promise(&holder.id, &own_address, addresses(&seats)).await
                && self.standing.borrow().holder == Some(holder)
            {
                self.extend(asked);
            }
        }
    }
}

fn new_id(pod_uid: &str) -> String {
    format!("{pod_uid}/{}", runtime::nonce())
}

fn addresses(seats: &[Seat]) -> Vec<String> {
    seats.iter().filter(|seat| seat.holder.is_some()).map(|seat| seat.address.clone()).collect()
}
