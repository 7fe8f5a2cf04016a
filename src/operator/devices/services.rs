//! Creates, approves and deletes the Tailscale Services of one tailnet's hosts.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::ResourceExt;
use tokio::time::Instant;

use super::session::Session;
use super::steps::Failure;
use crate::cluster::{self, Event};
use crate::control::{self, ApiAccess};
use crate::crd::TailnetHost;
use crate::crd::conditions::Condition;
use crate::model::{Fault, Reason, Tags, TailscaleService};
use crate::operator::context::Context;
use crate::plan::devices::service::{self, Facts, Step};
use crate::runtime::Backoff;

const LIST_PERIOD: Duration = Duration::from_secs(30);
/// How long a list counts as a second proof that a Service does not exist.
const FRESH: Duration = Duration::from_secs(2);
const RETRY_PERIOD: Duration = Duration::from_secs(5);
/// How long a replica may take to learn of its approval.
const APPROVAL_WAIT: Duration = Duration::from_secs(10);
const JOBS_PER_PASS: usize = 64;
const CONCURRENCY: usize = 8;
/// More than a host ever needs, so that a server that ignores a write is not asked for ever.
const STEPS_PER_JOB: usize = 4;

/// What one pass works on.
pub struct Pass<'a> {
    pub context: &'a Context<'a>,
    pub session: &'a Session<'a>,
    pub installation: &'a str,
    pub hosts: &'a [Arc<TailnetHost>],
    pub replicas: &'a [&'a TailnetHost],
    /// Whether the user has removed a host, and its retention has passed.
    pub is_due: &'a dyn Fn(&TailnetHost) -> bool,
}

#[derive(Default)]
pub struct Services {
    /// Why no Service can be published on this tailnet.
    pub fault: Option<Fault>,
    /// By name. It is kept up to date with this operator's own writes.
    listed: BTreeMap<String, TailscaleService>,
    listed_at: Option<Instant>,
    /// By host.
    failures: HashMap<String, Pause>,
    /// When each device was approved, by host and device id.
    approved_at: HashMap<(String, String), Instant>,
}

struct Pause {
    fault: Fault,
    /// The pause ends early if the host's tags change.
    tags: Vec<String>,
    until: Instant,
    backoff: Backoff,
}

impl Services {
    /// Returns whether work is left for the next pass, and the last error of the control server.
    pub async fn sync(&mut self, pass: &Pass<'_>) -> (bool, Option<control::Error>) {
        let api = match pass.session.access().filter(|_| pass.session.last_error().is_none()) {
            _ if pass.hosts.is_empty() && pass.replicas.is_empty() => None,
            Some(ApiAccess::Api(api)) => Some(api.services()),
            Some(ApiAccess::KeyOnly(_)) => Some(None),
            None => return (false, None),
        };
        let Some(api) = api.flatten() else {
            *self = Self { fault: api.map(|_| unavailable()), ..Self::default() };
            pass.forget_unpublished().await;
            return (false, None);
        };
        let names: HashMap<_, _> = pass.hosts.iter().map(|host| (host.name_any(), &host.spec.tags)).collect();
        self.failures.retain(|name, pause| names.get(name) == Some(&&pause.tags));
        self.approved_at.retain(|_, time| time.elapsed() < APPROVAL_WAIT);
        let has_writes = self.jobs(pass).any(|(_, step, _)| !matches!(step, Step::Idle(_)));
        let period = if self.fault.is_some() {
            RETRY_PERIOD
        } else if has_writes {
            FRESH
        } else {
            LIST_PERIOD
        };
        if self.listed_at.is_none_or(|time| time.elapsed() >= period) {
            self.listed_at = Some(Instant::now());
            match api.list().await {
                Ok(all) => {
                    (self.listed, self.fault) = (all.into_iter().map(|one| (one.name.clone(), one)).collect(), None);
                }
                Err(control::Error::NotFound(_)) => self.fault = Some(unavailable()),
                Err(error) => self.fault = Some(explain(pass.session, &error, &[])),
            }
        }
        if let Some(fault) = &self.fault {
            // After a passing failure, a host may have a Service that it has not recorded.
            if [Reason::ServicesUnavailable, Reason::PermissionMissing].contains(&fault.reason) {
                pass.forget_unpublished().await;
            }
            return (false, None);
        }
        let jobs: Vec<_> = self.jobs(pass).take(JOBS_PER_PASS).collect();
        let has_more = jobs.len() == JOBS_PER_PASS;
        let run = async |(host, step, devices): (&TailnetHost, Step, Vec<&str>)| {
            let mut found = self.listed.get(&host.spec.hostname).cloned();
            let outcome = match step {
                Step::Idle(_) => pass.approve(api, host, &devices).await,
                _ => pass.publish(api, host, &mut found).await,
            };
            (host.clone(), devices.into_iter().map(str::to_owned).collect::<Vec<_>>(), found, outcome)
        };
        let outcomes: Vec<_> = stream::iter(jobs).map(run).buffer_unordered(CONCURRENCY).collect().await;
        let mut last_error = None;
        for (host, devices, found, outcome) in outcomes {
            self.listed.remove(&host.spec.hostname);
            self.listed.extend(found.map(|service| (service.name.clone(), service)));
            if let Err(Failure::Control(error)) = &outcome {
                last_error = Some(error.clone());
            }
            self.record(pass.session, &host, devices, outcome);
        }
        (has_more, last_error)
    }

    fn step(&self, pass: &Pass, host: &TailnetHost) -> Step {
        pass.decide(host, self.listed.get(&host.spec.hostname))
    }

    /// The hosts that need a write. For an idle one, that is the approval of these devices.
    fn jobs<'a>(&self, pass: &Pass<'a>) -> impl Iterator<Item = (&'a TailnetHost, Step, Vec<&'a str>)> {
        let is_paused =
            |host: &TailnetHost| self.failures.get(&host.name_any()).is_some_and(|pause| pause.until > Instant::now());
        pass.hosts.iter().filter(move |host| !is_paused(host)).filter_map(|host| {
            let (step, name) = (self.step(pass, host), host.name_any());
            let is_new = |id: &&str| !self.approved_at.contains_key(&(name.clone(), (*id).to_owned()));
            let is_idle = matches!(step, Step::Idle(_));
            let devices: Vec<_> = service::unapproved(host, pass.replicas).filter(|id| is_idle && is_new(id)).collect();
            (!is_idle || !devices.is_empty()).then_some((&**host, step, devices))
        })
    }

    fn record(&mut self, session: &Session, host: &TailnetHost, devices: Vec<String>, outcome: Result<(), Failure>) {
        let (name, earlier) = (host.name_any(), self.failures.remove(&host.name_any()));
        let fault = match outcome {
            Ok(()) => {
                return self.approved_at.extend(devices.into_iter().map(|id| ((name.clone(), id), Instant::now())));
            }
            Err(Failure::Cluster(cluster::Error::Stale(_))) => return,
            Err(Failure::Cluster(error)) => Fault::new(Reason::KubernetesError, error.to_string()),
            Err(Failure::Unconfirmed(cause)) => Fault::new(Reason::RequestRefused, cause),
            Err(Failure::Control(error)) => explain(session, &error, &host.spec.tags),
        };
        let new = || Backoff::new(Duration::from_millis(500), Duration::from_mins(1));
        let mut backoff = earlier.map_or_else(new, |pause| pause.backoff);
        let until = Instant::now() + backoff.delay();
        self.failures.insert(name, Pause { fault, tags: host.spec.tags.clone(), until, backoff });
    }

    /// The host's DeviceSynced condition. An API failure shows only on a host that needs the API.
    pub fn condition(&self, pass: &Pass, host: &TailnetHost) -> Option<Condition> {
        let needs_api = host.service_addresses().is_empty() && (host.is_claimed() || (pass.is_due)(host));
        if let Some(fault) = pass.session.last_error().or(self.fault.as_ref()) {
            return needs_api.then(|| fault.into());
        }
        let has_work = service::unapproved(host, pass.replicas).next().is_some();
        match self.step(pass, host) {
            Step::Idle(condition) if !has_work || !self.failures.contains_key(&host.name_any()) => condition,
            _ => self.failures.get(&host.name_any()).map(|pause| Condition::from(&pause.fault)),
        }
    }

    /// For the groups. Listing works with a scope that only reads, so a refused write counts too.
    pub fn health(&self) -> Option<&Fault> {
        let refused =
            || self.failures.values().map(|pause| &pause.fault).find(|fault| fault.reason == Reason::PermissionMissing);
        self.fault.as_ref().or_else(refused)
    }

    pub fn next_retry(&self) -> Option<Duration> {
        self.failures.values().filter_map(|pause| pause.until.checked_duration_since(Instant::now())).min()
    }
}

fn unavailable() -> Fault {
    let advice = "Tailscale Services need Tailscale's API, which Headscale and an auth key alone do not give; \
                  use a group without publishAs";
    Fault::new(Reason::ServicesUnavailable, advice)
}

fn explain(session: &Session, error: &control::Error, tags: &[String]) -> Fault {
    match error {
        control::Error::Forbidden(_) => session.missing_scope("services"),
        _ => session.explain(error, tags),
    }
}

impl Pass<'_> {
    fn decide(&self, host: &TailnetHost, found: Option<&TailscaleService>) -> Step {
        service::decide(&Facts { host, found, installation: self.installation, is_due: (self.is_due)(host) })
    }

    /// Without the API, a removed host can go only if it never had a Service.
    async fn forget_unpublished(&self) {
        let never_published =
            |host: &&Arc<TailnetHost>| host.spec.role().service().is_some_and(|it| it.addresses.is_empty());
        for host in self.hosts.iter().filter(|host| (self.is_due)(host)).filter(never_published) {
            // The next pass tries again.
            let _ = cluster::delete(&self.context.api(), &**host).await;
        }
    }

    async fn approve(&self, api: control::Services<'_>, host: &TailnetHost, devices: &[&str]) -> Result<(), Failure> {
        for device in devices {
            api.approve(&host.spec.hostname, device).await?;
        }
        Ok(())
    }

    /// Takes a host's steps from live reads. `found` is the listed Service at first, and the last read afterwards.
    async fn publish(
        &self,
        api: control::Services<'_>,
        cached: &TailnetHost,
        found: &mut Option<TailscaleService>,
    ) -> Result<(), Failure> {
        let (hosts, name) = (self.context.api::<TailnetHost>(), &cached.spec.hostname);
        let mut host = cluster::call(hosts.get(&cached.name_any())).await?;
        if host.uid() != cached.uid() {
            return Ok(());
        }
        let live = api.get(name).await?;
        if live.is_none() && found.take().is_some() {
            *found = api.list().await?.into_iter().find(|service| service.name == *name);
        } else {
            *found = live;
        }
        for _ in 0..STEPS_PER_JOB {
            match self.decide(&host, found.as_ref()) {
                Step::Idle(_) => return Ok(()),
                Step::Put(service) => {
                    api.put(&service).await?;
                    tracing::info!(host = host.name_any(), comment = service.comment, tags = %service.tags, "wrote svc:{name}");
                    *found = api.get(name).await?;
                }
                Step::Record(addresses) => {
                    host.spec.service.get_or_insert_default().addresses = addresses;
                    host = cluster::replace(&hosts, &host).await?;
                }
                Step::Delete => {
                    let message = format!("deleting svc:{name}, as the user removed the host and its retention ended");
                    self.context.events.post(Event::normal(&host, Reason::ServiceDeleted, message));
                    api.delete(name).await?;
                    *found = None;
                }
                Step::DeleteHost => return Ok(cluster::delete(&hosts, &host).await?),
            }
        }
        let tags = Tags::from_checked(&host.spec.tags);
        Err(Failure::Unconfirmed(format!(
            "the control server does not keep the comment of svc:{name}, or its tags {tags}"
        )))
    }
}
