//! Renews this replica's Lease, which decides how long the replica may run its hosts. `docs/availability.md` explains
//! why this is safe.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::peers::{PromiseError, PromiseRequest, ReplicaClient, Verifier};
use crate::cluster::{self, Error};
use crate::crd::{Holder, names};
use crate::plan::failover::lease_table::{LeaseTable, Member};
use crate::proxy::lease_timer::LeaseTimer;
use crate::proxy::settings::Settings;

/// This replica's view of its group.
#[derive(Clone, Default, PartialEq)]
pub struct MemberState {
    /// None until this replica holds its Lease.
    pub holder: Option<Holder>,
    /// Whether the other replicas that started at the same time have had time to join.
    pub settled: bool,
    pub members: Vec<Member>,
}

pub struct Membership {
    leases: Api<Lease>,
    pod_uid: String,
    timer: LeaseTimer,
    /// Tells the liveness probe that the renewals go on.
    beat: Box<dyn Fn() + Send + Sync>,
    replicas: ReplicaClient,
    verifier: Mutex<Verifier>,
    /// What this replica writes on its Lease.
    member: Mutex<Member>,
    lease_table: Mutex<LeaseTable>,
    renew_now: Notify,
    /// Set while the pod must not be Ready, because it cannot start hosts.
    pub waits_for_control_server: AtomicBool,
    pub member_state: watch::Sender<MemberState>,
}

impl Membership {
    pub fn new(
        client: Client,
        settings: &Settings,
        timer: LeaseTimer,
        beat: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, PromiseError> {
        let replicas = ReplicaClient::new(timer.tick())?;
        let member = Member {
            group: settings.group.clone(),
            replica: settings.pod_name.clone(),
            holder: Some(replicas.new_id(&settings.pod_uid)),
            address: SocketAddr::new(settings.pod_ip, settings.listen.port()).to_string(),
            draining: false,
            cannot_reach_control: false,
            duration: settings.lease_duration,
        };
        Ok(Self {
            leases: Api::namespaced(client, &settings.namespace),
            pod_uid: settings.pod_uid.clone(),
            beat: Box::new(beat),
            replicas,
            verifier: Mutex::default(),
            timer,
            member: Mutex::new(member),
            lease_table: Mutex::default(),
            renew_now: Notify::new(),
            waits_for_control_server: AtomicBool::new(true),
            member_state: watch::Sender::default(),
        })
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.renew_lease(), self.collect_promises());
    }

    /// Whether the API server answers. Without it, no replica can take a released host.
    pub fn is_in_contact(&self) -> bool {
        self.lease_table.lock().seen_within(self.timer.tick() * 3 / 2, Instant::now().into_std())
    }

    pub fn readiness(&self) -> Result<(), &'static str> {
        if self.member.lock().draining {
            Err("draining")
        } else if !self.timer.is_valid() || !self.member_state.borrow().settled {
            Err("waiting for its Lease")
        } else {
            Ok(())
        }
    }

    /// Records on the Lease whether the control server answers. Returns whether that has changed.
    pub fn record_control_server(&self, is_reachable: bool) -> bool {
        let has_changed =
            std::mem::replace(&mut self.member.lock().cannot_reach_control, !is_reachable) == is_reachable;
        if has_changed {
            self.renew_now.notify_one();
        }
        has_changed
    }

    /// Tells the other replicas to take this replica's hosts as it releases them.
    pub async fn begin_drain(&self) {
        self.member.lock().draining = true;
        self.renew_now.notify_one();
        let me = self.member.lock().replica.clone();
        let mut member_state = self.member_state.subscribe();
        let _ = timeout(
            self.timer.tick(),
            member_state.wait_for(|now| now.members.iter().any(|member| member.replica == me && member.draining)),
        )
        .await;
    }

    /// Clears the Lease. All devices must have stopped.
    pub async fn release(&self) {
        let release = async {
            let me = self.member.lock().holder.clone();
            match self.list().await?.into_iter().find(|lease| Member::read(lease).holder == me) {
                Some(lease) => self.write(&Member::default(), lease).await.map(drop),
                None => Ok(()),
            }
        };
        if !matches!(timeout(Duration::from_secs(2), release).await, Ok(Ok(()))) {
            tracing::warn!("could not release the Lease, so the other replicas wait for it to expire");
        }
    }

    /// Reads the Leases of all groups from the API server.
    pub async fn all_members(&self) -> Result<Vec<Member>, Error> {
        let leases = cluster::call(self.leases.list(&ListParams::default().labels(names::GROUP_LABEL))).await?;
        Ok(leases.iter().map(Member::read).collect())
    }

    /// Answers another replica that cannot renew its Lease. A promise includes the addresses of all replicas that it
    /// must ask.
    pub fn promise(&self, request: &PromiseRequest) -> Option<Vec<String>> {
        let own_address = self.member.lock().address.clone();
        let members = self.lease_table.lock().members();
        let is_genuine = self.verifier.lock().accepts(request, &own_address, &members);
        let mut lease_table = self.lease_table.lock();
        (is_genuine && lease_table.promise(&request.holder, Instant::now().into_std()))
            .then(|| addresses(&lease_table.members()))
    }

    async fn list(&self) -> Result<Vec<Lease>, Error> {
        let group = self.member.lock().group.clone();
        let labelled = ListParams::default().labels(&format!("{}={group}", names::GROUP_LABEL));
        let mut leases = cluster::call(self.leases.list(&labelled)).await?.items;
        leases.retain(|lease| Member::read(lease).group == group);
        Ok(leases)
    }

    async fn write(&self, member: &Member, lease: Lease) -> Result<Lease, Error> {
        cluster::replace(&self.leases, &member.written_to(lease, Timestamp::now())).await
    }

    async fn renew_lease(&self) {
        let mut joined_at = None;
        loop {
            (self.beat)();
            let started = Instant::now();
            let outcome = timeout(self.timer.lease_duration(), self.sync(started)).await;
            if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::Unavailable("time-out".to_owned()))) {
                tracing::warn!(%error, "renewing the Lease");
                self.lease_table.lock().lose_contact();
            }
            let me = self.member.lock().holder.clone().unwrap_or_default();
            let members = self.lease_table.lock().members();
            self.member_state.send_if_modified(|member_state| {
                joined_at = member_state.holder.as_ref().and(joined_at.or(Some(started)));
                let all_here = members.iter().all(|member| member.holder.is_some());
                let settled = joined_at
                    .is_some_and(|time| member_state.settled || all_here || time.elapsed() >= self.timer.tick());
                let next = MemberState { holder: member_state.holder.clone(), settled, members };
                std::mem::replace(member_state, next) != *member_state
            });
            let pause = if self.member_state.borrow().settled { self.timer.tick() } else { self.timer.tick() / 4 };
            // A replica that has not joined yet does not evict, so an expiry may be in the past.
            let expiry = self.lease_table.lock().next_expiry(&me).map(Instant::from_std).filter(|time| *time > started);
            tokio::select! {
                () = sleep_until(expiry.into_iter().fold(started + pause, Instant::min)) => {}
                () = self.renew_now.notified() => {}
            }
        }
    }

    async fn sync(&self, started: Instant) -> Result<(), Error> {
        let mut leases = self.list().await?;
        let name = self.member.lock().replica.clone();
        if self.lease_table.lock().is_unknown_to_others(&name, &leases) {
            self.lease_table.lock().observe_while_waiting(leases, Instant::now().into_std());
            return Ok(());
        }
        let own = leases.iter_mut().find(|lease| lease.name_any() == name);
        let lease_holder = own.as_deref().and_then(|lease| Member::read(lease).holder);
        if self.member_state.borrow().holder.as_ref().is_some_and(|holder| lease_holder.as_ref() != Some(&holder.id)) {
            self.rejoin();
        }
        // An earlier process in this pod has certainly exited. A process in an earlier pod may still run, cut off from
        // the API server.
        if let Some(own) = own
            && lease_holder.as_deref().is_none_or(|id| Holder::pod_uid(id) == self.pod_uid)
        {
            let member = self.member.lock().clone();
            *own = self.write(&member, own.clone()).await?;
            self.timer.extend(started);
            let holder = member.holder.map(|id| Holder { group: member.group, replica: member.replica, id });
            self.member_state.send_if_modified(|member_state| {
                std::mem::replace(&mut member_state.holder, holder) != member_state.holder
            });
        }

        let me = self.member.lock().holder.clone().unwrap_or_default();
        let expired = {
            let mut lease_table = self.lease_table.lock();
            if started.elapsed() > self.timer.tick() * 2 {
                lease_table.lose_contact(); // the other replicas' renewals are as slow as this one
            }
            lease_table.observe(leases, Instant::now().into_std());
            lease_table.begin_evictions(&me, Instant::now().into_std())
        };
        for lease in expired {
            let replica = lease.name_any();
            match self.write(&Member::default(), lease).await {
                Ok(_) => tracing::warn!(replica, "cleared a Lease that had expired"),
                Err(Error::Stale(_)) => {}
                Err(error) => return Err(error),
            }
            self.renew_now.notify_one();
        }
        Ok(())
    }

    /// After an eviction the hosts may be running elsewhere, so this replica joins again as a new one.
    fn rejoin(&self) {
        tracing::warn!("another replica has cleared this replica's Lease; giving up all hosts");
        self.timer.expire();
        self.member.lock().holder = Some(self.replicas.new_id(&self.pod_uid));
        self.member_state.send_replace(MemberState::default());
    }

    /// While renewals fail, promises from all other replicas replace them.
    async fn collect_promises(&self) {
        loop {
            sleep(self.timer.tick() / 2).await;
            let asked = Instant::now();
            let overdue = self.timer.remaining() < self.timer.tick() * 5 / 2;
            let MemberState { holder: Some(holder), members, .. } = self.member_state.borrow().clone() else {
                continue;
            };
            let own_address = self.member.lock().address.clone();
            let can_rely_on_promises = self.lease_table.lock().can_rely_on_promises();
            if overdue
                && can_rely_on_promises
                && self.replicas.all_promise(&holder.id, &own_address, addresses(&members)).await
                && self.member_state.borrow().holder == Some(holder)
            {
                self.timer.extend(asked);
            }
        }
    }
}

fn addresses(members: &[Member]) -> Vec<String> {
    members.iter().filter(|member| member.holder.is_some()).map(|member| member.address.clone()).collect()
}
