//! The keys, identities and devices of one tailnet's hosts.
//!
//! Each step is decided twice: from the caches, and then from live reads. It runs only if both decisions agree.

mod limiter;
mod routers;
mod services;
mod session;
mod steps;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use tokio::time::Instant;

use self::limiter::Limiter;
use self::routers::Routers;
use self::services::{Pass, Services};
use self::session::Session;
use self::steps::{Failure, Job};
use super::caches::{Caches, deadline_of, identity_of, installation_id};
use super::context::Context;
use super::metrics::count;
use super::results::{Results, TailnetStatus};
use crate::cluster::{self, ActiveEvents, Cache, Error, Event};
use crate::crd::conditions::Condition;
use crate::crd::{ControlServer, Identity, ProxyGroup, StoredIdentity, TailnetHost, names};
use crate::model::Reason;
use crate::plan::devices::changes::{self, ReissueLimit};
use crate::plan::devices::{self, Assessment, Cause, Facts, Step, schedule};
use crate::runtime::{Backoff, Wake, reconcile};

/// How many single devices one pass reads from the control server.
const READS_PER_PASS: usize = 64;
/// How often deadlines are checked.
const TICK: Duration = Duration::from_secs(5);

/// A step that must wait, after a failure or for the limiter.
struct Pause {
    /// The paused step and the host's tags. The pause ends early if either changes.
    about: (Step, Vec<String>),
    until: Instant,
    condition: Option<Condition>,
    next_key: Option<Timestamp>,
    backoff: Backoff,
}

impl Pause {
    fn is_about(&self, host: &TailnetHost, step: &Step) -> bool {
        self.about.0 == *step && self.about.1 == host.spec.tags
    }
}

struct Devices<'a> {
    context: &'a Context<'a>,
    results: &'a Results,
    all_hosts: &'a Cache<TailnetHost>,
    identities: &'a Cache<Secret>,
    groups: &'a Cache<ProxyGroup>,
    session: Session<'a>,
    limiter: Limiter,
    routers: Routers,
    services: Services,
    /// What marks this installation's Tailscale Services.
    installation: String,
    /// The DeviceSynced conditions of the hosts that are Tailscale Services.
    service_conditions: Vec<(Arc<TailnetHost>, Condition)>,
    assessment: Assessment,
    /// Set while hosts wait for the user because many devices are gone.
    mass_loss: Option<Condition>,
    /// The condition DeviceSynced, by the host's UID.
    conditions: Arc<BTreeMap<String, Condition>>,
    /// The hosts on this tailnet that are devices.
    hosts: Vec<Arc<TailnetHost>>,
    machine_keys: BTreeSet<String>,
    /// By machine key.
    registered_at: HashMap<String, Timestamp>,
    /// By host.
    pauses: HashMap<String, Pause>,
    events: ActiveEvents,
}

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results, server: ControlServer) {
    let mut wake = Wake::on(&[&results.routes]);
    let mut devices = Devices {
        context,
        results,
        all_hosts: caches.hosts.subscribe(&mut wake).await,
        identities: caches.identities.subscribe(&mut wake).await,
        groups: caches.groups.subscribe(&mut wake).await,
        session: Session::start(context, server, &mut wake).await,
        conditions: Arc::default(),
        limiter: Limiter::default(),
        routers: Routers::default(),
        services: Services::default(),
        installation: installation_id(caches, context.settings).await,
        service_conditions: Vec::new(),
        assessment: Assessment::default(),
        mass_loss: None,
        hosts: Vec::new(),
        machine_keys: BTreeSet::new(),
        registered_at: HashMap::new(),
        pauses: HashMap::new(),
        events: ActiveEvents::default(),
    };
    reconcile("devices", wake, TICK, async || devices.pass().await).await;
}

/// Whether the latest plan agrees that no source asks for the host.
fn is_removed(results: &Results, host: &TailnetHost) -> bool {
    results.routes.borrow().as_ref().is_some_and(|plan| plan.removed.contains(&host.name_any()))
}

impl Devices<'_> {
    async fn pass(&mut self) -> Result<Option<Duration>, Error> {
        if self.session.reload() {
            self.pauses.clear();
            self.routers.sync_all_soon();
            self.services = Services::default();
        }
        self.publish();
        self.load_hosts();
        let has_fresh_list =
            schedule::wants_fresh_list(self.due().iter().map(|(_, step)| step), self.session.may_list_now());
        self.session.refresh(has_fresh_list).await;
        let has_more_reads = self.read_unlisted_devices().await;

        let (batch, has_more_steps) = schedule::batch(self.due(), has_fresh_list);
        let verified = join_all(batch.into_iter().map(|(host, step)| self.verify(host, step))).await;
        let mut jobs = Vec::new();
        for job in verified {
            jobs.extend(job?.and_then(|job| self.permit(job)));
        }
        let outcomes = join_all(jobs.iter().map(|job| job.run(self.context, &self.session, &self.machine_keys))).await;
        for (job, outcome) in jobs.iter().zip(outcomes) {
            self.record_outcome(job, outcome);
        }
        self.routers.sync(self.context, &self.session, &self.hosts).await;
        let has_more_services = self.sync_services().await;
        self.update_conditions();
        self.publish();
        let has_more = has_more_reads || has_more_steps || has_more_services;
        Ok(if has_more { Some(Duration::from_millis(100)) } else { self.next_wake() })
    }

    fn load_hosts(&mut self) {
        let now = Timestamp::now();
        self.hosts = self.all_hosts.all();
        self.hosts.retain(|host| self.session.serves(host) && host.spec.role().has_device());
        // The hosts with the oldest keys go first, so that a host that keeps asking for keys cannot starve the others.
        self.hosts.sort_by_key(|host| host.spec.key.as_ref().and_then(|key| key.issued_at.clone()));
        self.machine_keys = self.hosts.iter().filter_map(|host| host.machine_key().map(str::to_owned)).collect();

        self.registered_at.retain(|key, _| self.machine_keys.contains(key));
        for host in self.hosts.iter().filter(|host| host.spec.device_id.is_none()) {
            let identity = StoredIdentity::read(identity_of(self.identities, host).as_deref());
            if let Some(key) =
                identity.present().filter(|identity| identity.is_registered()).and_then(Identity::usable_machine_key)
            {
                self.registered_at.entry(key).or_insert(now);
            }
        }
        let names: BTreeSet<_> = self.hosts.iter().map(|host| host.name_any()).collect();
        self.pauses.retain(|name, _| names.contains(name));
        self.limiter.retain(|group| self.groups.get(None, group).is_some());
    }

    /// Returns whether some Services are left for the next pass.
    async fn sync_services(&mut self) -> bool {
        let mut hosts = self.all_hosts.all();
        hosts.retain(|host| !host.spec.role().has_device() && self.session.serves(host));
        let replicas = self.hosts.iter().filter(|host| host.spec.role().serves_services() && host.is_claimed());
        let replicas: Vec<_> = replicas.map(AsRef::as_ref).collect();
        let (context, results, groups) = (self.context, self.results, self.groups);
        let is_due = |host: &TailnetHost| {
            let deadline = deadline_of(groups, host, context.settings.device_retention);
            is_removed(results, host) && deadline.is_some_and(|deadline| deadline <= Timestamp::now())
        };
        let (session, installation) = (&self.session, &self.installation);
        let pass = Pass { context, session, installation, hosts: &hosts, replicas: &replicas, is_due: &is_due };
        let (has_more, error) = self.services.sync(&pass).await;
        let condition_of = |host: &Arc<TailnetHost>| Some((Arc::clone(host), self.services.condition(&pass, host)?));
        self.service_conditions = hosts.iter().filter_map(condition_of).collect();
        error.inspect(|error| self.session.back_off_if_needed(error));
        has_more
    }

    /// Returns whether some devices are left for the next pass.
    async fn read_unlisted_devices(&mut self) -> bool {
        self.session.expire_answers();
        let unread = |(_, step)| if let Step::Get(id) = step { Some(id) } else { None };
        let mut ids = self.steps().filter_map(unread);
        let (batch, more) = (ids.by_ref().take(READS_PER_PASS).collect(), ids.next().is_some());
        drop(ids);
        self.session.read_devices(batch).await;
        let hosts = self.hosts.iter().map(|host| (&**host, self.is_ephemeral(host)));
        self.assessment = Assessment::of(hosts, self.session.view(), self.session.credentials());
        self.session.set_wrong_tailnet(self.assessment.is_wrong_tailnet);
        more && self.session.last_error().is_none()
    }

    fn decide(&self, host: &TailnetHost, secret: Option<&Secret>) -> Step {
        let context = self.context;
        devices::decide(&Facts {
            host,
            identity: &StoredIdentity::read(secret),
            ephemeral: self.is_ephemeral(host),
            view: self.session.view(),
            tailnet: self.assessment,
            credentials: self.session.credentials(),
            machine_keys: &self.machine_keys,
            registered_at: host.machine_key().and_then(|key| self.registered_at.get(key)).copied(),
            deadline: if is_removed(self.results, host) { self.deadline_of(host) } else { None },
            namespace: context.namespace(),
            retention: context.settings.device_retention,
            reclaim_after: context.settings.reclaim_after,
            now: Timestamp::now(),
        })
    }

    fn is_ephemeral(&self, host: &TailnetHost) -> bool {
        self.groups.get(None, &host.spec.group).is_some_and(|group| group.spec.ephemeral)
    }

    fn deadline_of(&self, host: &TailnetHost) -> Option<Timestamp> {
        deadline_of(self.groups, host, self.context.settings.device_retention)
    }

    fn steps(&self) -> impl Iterator<Item = (&Arc<TailnetHost>, Step)> {
        self.hosts.iter().map(|host| (host, self.decide(host, identity_of(self.identities, host).as_deref())))
    }

    fn pause_of(&self, host: &TailnetHost, step: &Step) -> Option<&Pause> {
        self.pauses.get(&host.name_any()).filter(|pause| pause.is_about(host, step))
    }

    fn is_possible(&self, host: &TailnetHost, step: &Step) -> bool {
        self.session.last_error().is_none() || !step.needs_api(host)
    }

    fn due(&self) -> Vec<(Arc<TailnetHost>, Step)> {
        let is_due = |(host, step): &(&Arc<TailnetHost>, Step)| {
            !matches!(step, Step::Idle(_) | Step::Get(_))
                && self.is_possible(host, step)
                && self.pause_of(host, step).is_none_or(|pause| pause.until <= Instant::now())
        };
        self.steps().filter(is_due).map(|(host, step)| (Arc::clone(host), step)).collect()
    }

    /// Reads the live host and Secret, and returns a job if they lead to the same step.
    async fn verify(&self, cached: Arc<TailnetHost>, step: Step) -> Result<Option<Job>, Error> {
        let name = cached.name_any();
        let Some(host) = cluster::call(self.context.api::<TailnetHost>().get_opt(&name)).await? else {
            return Ok(None);
        };
        let secret = cluster::call(self.context.api::<Secret>().get_opt(&names::identity_secret(&name))).await?;
        let live = self.decide(&host, secret.as_ref());
        // The cache holds only identity Secrets, so only a live read finds another type of Secret with the same name.
        let obstacle = matches!(StoredIdentity::read(secret.as_ref()), StoredIdentity::Foreign) && host.is_claimed();
        let job = Job {
            group: self.groups.get(None, &host.spec.group),
            host,
            secret,
            step,
            limiter_full_at: None,
            obstacle: None,
        };
        Ok(match live {
            Step::Idle(condition) if obstacle => Some(Job { obstacle: condition, ..job }),
            live => (live == job.step && job.host.uid() == cached.uid()).then_some(job),
        })
    }

    /// Returns the job if the rate limiter allows it, and pauses it otherwise. This runs before anything is deleted.
    fn permit(&mut self, mut job: Job) -> Option<Job> {
        let group = job.host.spec.group.clone();
        if let Some(condition) = job.obstacle.take() {
            self.pause(&job, Some(condition), None);
            return None;
        }
        let Step::Issue(cause) = job.step else { return Some(job) };
        if cause == Cause::NewHost {
            let Err(wait) = self.limiter.first_key(&group) else { return Some(job) };
            self.pause(&job, None, Some(wait));
            return None;
        }
        let group_hosts: Vec<_> =
            self.hosts.iter().map(AsRef::as_ref).filter(|host| host.spec.group == group).collect();
        let (limit, now) = (ReissueLimit::of(job.group.as_deref(), &group_hosts), Timestamp::now());
        match self.limiter.reissue(&group, limit.burst, limit.full_at, now) {
            Ok(full_at) => Some(Job { limiter_full_at: Some(full_at), ..job }),
            Err(wait) => {
                count(&self.context.metrics.keys_delayed, &group);
                let (condition, next_key) = changes::rate_limited(&job.host, cause, wait, now);
                self.pause(&job, Some(condition), Some(wait)).next_key = Some(next_key);
                None
            }
        }
    }

    /// Pauses a step for `wait`, or with exponential back-off if that is None.
    fn pause(&mut self, job: &Job, condition: Option<Condition>, wait: Option<Duration>) -> &mut Pause {
        let mut backoff = match self.pauses.remove(&job.host.name_any()) {
            Some(earlier) if earlier.is_about(&job.host, &job.step) => earlier.backoff,
            _ => Backoff::new(Duration::from_millis(500), Duration::from_mins(1)),
        };
        let until = Instant::now() + wait.unwrap_or_else(|| backoff.delay());
        let pause =
            Pause { about: (job.step.clone(), job.host.spec.tags.clone()), until, condition, next_key: None, backoff };
        self.pauses.entry(job.host.name_any()).insert_entry(pause).into_mut()
    }

    fn record_outcome(&mut self, job: &Job, outcome: Result<(), Failure>) {
        match outcome {
            // Pause even after a success, so that a step that had no effect is not repeated in a tight loop.
            Ok(()) | Err(Failure::Cluster(Error::Stale(_))) => {
                self.pause(job, None, None);
            }
            Err(Failure::Cluster(error)) => {
                self.pause(job, Some(Condition::no(Reason::KubernetesError, error.to_string())), None);
            }
            Err(Failure::Unconfirmed(cause)) => {
                self.pause(job, Some(Condition::no(Reason::DeviceUnconfirmed, cause)), None);
            }
            Err(Failure::Control(error)) => {
                let fault = self.session.explain(&error, &job.host.spec.tags);
                self.session.back_off_if_needed(&error);
                self.pause(job, Some(Condition::from(&fault)), None);
            }
        }
    }

    /// Computes each host's DeviceSynced condition. An API failure shows only on the hosts that need the API.
    fn update_conditions(&mut self) {
        let mut by_host = std::mem::take(&mut self.service_conditions);
        let mut waiting = BTreeSet::new();
        for (host, step) in self.steps() {
            let pause = self.pause_of(host, &step);
            waiting.extend(pause.map(|_| host.name_any()));
            let condition = match step {
                Step::Idle(condition) => condition,
                _ if self.is_possible(host, &step) => pause.and_then(|pause| pause.condition.clone()),
                _ => self.session.last_error().map(Condition::from),
            };
            by_host.extend(condition.map(|condition| (Arc::clone(host), condition)));
        }
        self.pauses.retain(|name, _| waiting.contains(name));
        self.mass_loss = by_host
            .iter()
            .map(|(_, condition)| condition)
            .find(|condition| condition.reason == Reason::DevicesVanished)
            .cloned();

        let failing = by_host.iter().filter(|(_, condition)| !condition.is_true);
        let warnings = failing.map(|(host, condition)| Event::warning(&**host, condition.reason, &condition.message));
        self.events.update(&self.context.events, warnings.chain(self.routers.warnings(&self.hosts)));
        let by_uid = by_host.into_iter().map(|(host, condition)| (host.uid().unwrap_or_default(), condition));
        self.conditions = Arc::new(by_uid.collect());
    }

    fn publish(&self) {
        let group_of =
            |name: &String| Some(self.all_hosts.get(Some(self.context.namespace()), name)?.spec.group.clone());
        let mut next_keys = BTreeMap::new();
        for (group, time) in self.pauses.iter().filter_map(|(name, pause)| Some((group_of(name)?, pause.next_key?))) {
            next_keys.entry(group).and_modify(|latest| *latest = time.max(*latest)).or_insert(time);
        }
        let (devices, routing) = (Arc::clone(&self.conditions), self.routers.results.clone());
        let mut report = TailnetStatus {
            next_keys,
            devices,
            routing,
            services: self.services.health().cloned(),
            ..self.session.status()
        };
        if let (None, Some(loss)) = (self.session.last_error(), &self.mass_loss) {
            report.health = Some(loss.clone());
        }
        self.results
            .tailnets
            .send_if_modified(|statuses| statuses.insert(self.session.tailnet(), report.clone()) != Some(report));
    }

    fn next_wake(&self) -> Option<Duration> {
        let now = Timestamp::now();
        let deadlines =
            self.hosts.iter().filter_map(|host| self.deadline_of(host)?.duration_since(now).try_into().ok());
        let pauses = self.pauses.values().filter_map(|pause| pause.until.checked_duration_since(Instant::now()));
        let list_retry = self.steps().any(|(_, step)| step == Step::List).then_some(Duration::from_secs(1));
        deadlines.chain(pauses).chain(list_retry).chain(self.services.next_retry()).min()
    }
}
