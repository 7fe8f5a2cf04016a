//! Leader election on a Lease.
//!
//! A leader stops `renew_deadline` after it sent its last successful renewal. The other candidates wait for the longer
//! `lease_duration`, counted from when they saw that renewal. So there are never two leaders, even if clocks differ.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, ready};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::{Error, call, replace, store};
use crate::crd::{Outages, names};

#[derive(Clone, Copy)]
pub struct ElectionTiming {
    pub lease_duration: Duration,
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

/// One uninterrupted period as the leader.
#[derive(Clone, Copy)]
pub struct Term {
    number: u64,
    valid_until: Instant,
}

/// The Lease is renewed in a task of its own, so that a controller's long pass cannot cost the leadership.
pub struct Election {
    term: watch::Receiver<Term>,
    outages: watch::Receiver<Outages>,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Election {
    pub fn start(api: Api<Lease>, identity: String, timing: ElectionTiming) -> Self {
        let (sender, term) = watch::channel(Term { number: 0, valid_until: Instant::now() });
        let mut candidate = Elector { api, identity, timing, seen: None, outages: watch::Sender::default() };
        let (outages, stop) = (candidate.outages.subscribe(), CancellationToken::new());
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            stopped.run_until_cancelled(candidate.run(&sender)).await;
            candidate.resign().await;
        });
        Self { term, outages, stop, task }
    }

    /// They are complete once a term is won, since an outage ends the term before it.
    pub fn outages(&self) -> Outages {
        self.outages.borrow().clone()
    }

    pub async fn won(&self) -> Term {
        let won = self.term.clone().wait_for(|term| Instant::now() < term.valid_until).await.map(|term| *term);
        match won {
            Ok(term) => term,
            Err(_) => std::future::pending().await,
        }
    }

    /// Resolves when `term` ends. It reads the clock at every poll, because timers fire late in a process that was
    /// frozen. So work that is polled after this future never runs past the end of the term.
    pub async fn lost(&self, term: Term) {
        let mut timer = pin!(sleep_until(term.valid_until));
        poll_fn(|context| {
            loop {
                let current = *self.term.borrow();
                if current.number != term.number || current.valid_until <= Instant::now() {
                    return Poll::Ready(());
                }
                if timer.deadline() != current.valid_until {
                    timer.as_mut().reset(current.valid_until);
                }
                ready!(timer.as_mut().poll(context));
            }
        })
        .await;
    }

    /// Releases the Lease, so that the next leader can start at once.
    pub async fn resign(self) {
        self.stop.cancel();
        let _ = self.task.await;
    }
}

struct Elector {
    api: Api<Lease>,
    identity: String,
    timing: ElectionTiming,
    /// The Lease's version, and when it was first seen.
    seen: Option<(Option<String>, Instant)>,
    outages: watch::Sender<Outages>,
}

impl Elector {
    async fn run(&mut self, term: &watch::Sender<Term>) {
        loop {
            let sent = Instant::now();
            match timeout(self.timing.renew_deadline / 2, self.take_or_renew()).await {
                Ok(Ok(true)) => term.send_modify(|term| {
                    term.number += u64::from(term.valid_until <= Instant::now());
                    term.valid_until = sent + self.timing.renew_deadline;
                }),
                Ok(Ok(false)) => {}
                Ok(Err(error)) => tracing::warn!(%error, "leader election"),
                Err(_) => tracing::warn!("leader election: the API server did not answer"),
            }
            sleep(self.timing.retry_period).await;
        }
    }

    async fn resign(&self) {
        let release = async {
            let mut lease = call(self.api.get(names::OPERATOR)).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                replace(&self.api, &lease).await?;
            }
            Ok::<(), Error>(())
        };
        if !matches!(timeout(self.timing.retry_period, release).await, Ok(Ok(()))) {
            tracing::warn!("could not release the Lease, so the next leader waits for it to expire");
        }
    }

    async fn take_or_renew(&mut self) -> Result<bool, Error> {
        let mut lease = call(self.api.get_opt(names::OPERATOR)).await?.unwrap_or_default();
        let version = lease.resource_version();
        let since = self.seen.take().filter(|(seen, _)| *seen == version).map_or_else(Instant::now, |(_, since)| since);
        self.seen = Some((version, since));

        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            let term = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
            if spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()) && since.elapsed() < term {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        let outages = Outages::record(&mut lease, self.timing.lease_duration, Timestamp::now());
        let spec = lease.spec.get_or_insert_default();
        spec.renew_time = now;
        spec.lease_duration_seconds = i32::try_from(self.timing.lease_duration.as_millis().div_ceil(1000)).ok();
        lease.metadata.name = Some(names::OPERATOR.to_owned());
        store(&self.api, &lease).await?;
        self.outages.send_replace(outages);
        Ok(true)
    }
}
