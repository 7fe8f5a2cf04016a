//! Schedules the steps for the devices and the Tailscale Services of one tailnet's hosts.
//!
//! Each step is decided twice: from the caches, and then from live reads. It runs only if both decisions agree.

mod limiter;
mod name_servers;
mod pauses;
mod routers;
mod services;
mod session;
mod steps;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::ResourceExt;

use self::limiter::Limiter;
use self::name_servers::NameServerSync;
use self::pauses::Pauses;
use self::routers::RouterSync;
use self::services::ServiceList;
use self::session::ApiSession;
use self::steps::{Job, StepError};
use super::caches::{Caches, deadline_of, identity_of};
use super::context::Context;
use super::metrics::count;
use super::results::{Results, TailnetStatus};
use crate::cluster::{self, ActiveEvents, Cache, Error, Event};
use crate::crd::conditions::Condition;
use crate::crd::{ControlServer, Identity, ProxyGroup, StoredIdentity, TailnetHost, names};
use crate::model::{Fault, Reason, TailscaleService};
use crate::plan::devices::changes::{self, ReissueLimit};
use crate::plan::devices::schedule::{self, HostStep};
use crate::plan::devices::service::{self, Listed, ServiceFacts, ServiceStep};
use crate::plan::devices::{self, Assessment, Cause, DeviceFacts, Step, split_dns};
use crate::runtime::{Wake, reconcile};

/// How many single devices one pass reads from the control server.
const READS_PER_PASS: usize = 64;
/// How often deadlines are checked.
const TICK: Duration = Duration::from_secs(5);

/// A step that live reads have confirmed.
enum Work {
    Device(Box<Job>),
    Service(Box<TailnetHost>, ServiceStep),
}

struct Scheduler<'a> {
    context: &'a Context<'a>,
    results: &'a Results,
    all_hosts: &'a Cache<TailnetHost>,
    identities: &'a Cache<Secret>,
    groups: &'a Cache<ProxyGroup>,
    namespaces: &'a Cache<Namespace>,
    restored: &'a Cache<ConfigMap>,
    session: ApiSession<'a>,
    limiter: Limiter,
    routers: RouterSync,
    name_servers: NameServerSync,
    /// The condition DNSReady, by the host's UID. None before the first pass.
    dns: Option<Arc<BTreeMap<String, Condition>>>,
    services: ServiceList,
    /// What marks this installation's Tailscale Services.
    installation: String,
    assessment: Assessment,
    /// Set while hosts wait for the user because many devices are gone.
    mass_loss: Option<Condition>,
    /// The condition DeviceSynced, by the host's UID.
    conditions: Arc<BTreeMap<String, Condition>>,
    /// The hosts on this tailnet that are devices.
    hosts: Vec<Arc<TailnetHost>>,
    /// Those of them that serve Tailscale Services.
    replicas: Vec<Arc<TailnetHost>>,
    /// The hosts on this tailnet that are Tailscale Services.
    service_hosts: Vec<Arc<TailnetHost>>,
    machine_keys: BTreeSet<String>,
    /// By machine key.
    registered_at: HashMap<String, Timestamp>,
    pauses: Pauses,
    events: ActiveEvents,
}

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results, server: ControlServer) {
    let mut wake = Wake::on(&[&results.routes]);
    let mut devices = Scheduler {
        context,
        results,
        all_hosts: caches.hosts.subscribe(&mut wake).await,
        identities: caches.identities.subscribe(&mut wake).await,
        groups: caches.groups.subscribe(&mut wake).await,
        namespaces: caches.namespaces.listed().await,
        restored: caches.installation.subscribe(&mut wake).await,
        session: ApiSession::start(context, server, &mut wake).await,
        conditions: Arc::default(),
        limiter: Limiter::default(),
        routers: RouterSync::default(),
        name_servers: NameServerSync::default(),
        dns: None,
        services: ServiceList::default(),
        installation: String::new(),
        replicas: Vec::new(),
        service_hosts: Vec::new(),
        assessment: Assessment::default(),
        mass_loss: None,
        hosts: Vec::new(),
        machine_keys: BTreeSet::new(),
        registered_at: HashMap::new(),
        pauses: Pauses::default(),
        events: ActiveEvents::default(),
    };
    reconcile("devices", wake, TICK, async || devices.pass().await).await;
}

/// Whether the latest plan agrees that no source asks for the host.
fn is_removed(results: &Results, host: &TailnetHost) -> bool {
    results.routes.borrow().as_ref().is_some_and(|plan| plan.removed.contains(&host.name_any()))
}

impl Scheduler<'_> {
    async fn pass(&mut self) -> Result<Option<Duration>, Error> {
        if self.session.reload() {
            self.pauses.0.clear();
            self.routers.sync_all_soon();
            self.name_servers.sync_all_soon();
            self.services = ServiceList::default();
        }
        self.installation = cluster::installation_id(
            self.context.settings.cluster_id.as_ref(),
            self.restored.all().first().map(AsRef::as_ref),
            self.namespaces.get(None, "kube-system").as_deref(),
        );
        self.publish();
        self.load_hosts();
        let due = self.due();
        let has_fresh_list = schedule::wants_fresh_list(due.iter().map(|(_, step)| step), self.session.may_list_now());
        self.session.refresh(has_fresh_list).await;
        let has_more_reads = self.read_unlisted_devices().await;
        if self.service_hosts.is_empty() && self.replicas.is_empty() {
            self.services = ServiceList::default();
        } else {
            self.services.refresh(&self.session, due.iter().any(|(_, step)| step.needs_fresh_services())).await;
        }

        let (batch, has_more_steps) = schedule::batch(self.due(), has_fresh_list);
        let mut jobs = Vec::new();
        for work in join_all(batch.into_iter().map(|(host, step)| self.verify(host, step))).await {
            jobs.extend(work?.and_then(|work| self.permit(work)));
        }
        let outcomes = join_all(jobs.iter().map(|work| self.run(work))).await;
        for (work, (outcome, service)) in jobs.into_iter().zip(outcomes) {
            self.record_outcome(work, outcome, service);
        }
        self.routers.sync(self.context, &self.session, &self.hosts).await;
        let all = [&self.hosts[..], &self.service_hosts].concat();
        self.name_servers.sync(self.context, &self.session, &all).await;
        self.dns = Some(Arc::new(split_dns::conditions(&all, &self.name_servers.outcomes)));
        self.update_conditions();
        self.publish();
        Ok(if has_more_reads || has_more_steps { Some(Duration::from_millis(100)) } else { self.next_wake() })
    }

    fn load_hosts(&mut self) {
        let now = Timestamp::now();
        let served = self.all_hosts.all().into_iter().filter(|host| self.session.serves(host));
        (self.hosts, self.service_hosts) = served.partition(|host| host.spec.role().has_device());
        self.replicas = self.hosts.iter().filter(|host| host.spec.role().serves_services()).cloned().collect();
        self.replicas.sort_by_key(|host| host.name_any());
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
        self.limiter.retain(|group| self.groups.get(None, group).is_some());
    }

    /// Returns whether some devices are left for the next pass.
    async fn read_unlisted_devices(&mut self) -> bool {
        self.session.expire_answers();
        let unread = |(_, step)| if let HostStep::Device(Step::Get(id)) = step { Some(id) } else { None };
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
        let old = host.spec.renamed_from.as_ref().and_then(|old| self.all_hosts.get(Some(context.namespace()), old));
        devices::decide(&DeviceFacts {
            renamed_from: old.as_deref(),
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
            retention: &context.retention,
            reclaim_after: context.settings.reclaim_after,
            now: Timestamp::now(),
        })
    }

    fn decide_service(&self, host: &TailnetHost, listed: Listed) -> ServiceStep {
        let is_due = host.spec.split_dns.is_none()
            && is_removed(self.results, host)
            && self.deadline_of(host).is_some_and(|time| time <= Timestamp::now());
        let (replicas, installation) = (&self.replicas, &self.installation);
        service::decide(&ServiceFacts { host, listed, replicas, installation, is_due })
    }

    fn listed(&self, host: &TailnetHost) -> Listed<'_> {
        self.services.get(&self.session, &host.spec.hostname)
    }

    fn is_ephemeral(&self, host: &TailnetHost) -> bool {
        self.groups.get(None, &host.spec.group).is_some_and(|group| group.spec.ephemeral)
    }

    fn deadline_of(&self, host: &TailnetHost) -> Option<Timestamp> {
        deadline_of(self.groups, host, &self.context.retention)
    }

    /// Devices come first, since the Services need their replicas' devices.
    fn steps(&self) -> impl Iterator<Item = (&Arc<TailnetHost>, HostStep)> {
        let of_device = |host| HostStep::Device(self.decide(host, identity_of(self.identities, host).as_deref()));
        let of_service = |host| HostStep::Service(self.decide_service(host, self.listed(host)));
        let devices = self.hosts.iter().map(move |host| (host, of_device(host)));
        devices.chain(self.service_hosts.iter().map(move |host| (host, of_service(host))))
    }

    fn is_possible(&self, host: &TailnetHost, step: &HostStep) -> bool {
        self.session.last_error().is_none() || !matches!(step, HostStep::Device(step) if step.needs_api(host))
    }

    fn due(&self) -> Vec<(Arc<TailnetHost>, HostStep)> {
        let is_due = |(host, step): &(&Arc<TailnetHost>, HostStep)| {
            step.is_work() && self.is_possible(host, step) && !self.pauses.is_paused(host, step)
        };
        self.steps().filter(is_due).map(|(host, step)| (Arc::clone(host), step)).collect()
    }

    /// Reads the live host and its Secret, and returns the work if they lead to the same step.
    async fn verify(&self, cached: Arc<TailnetHost>, step: HostStep) -> Result<Option<Work>, Error> {
        let name = cached.name_any();
        let live = cluster::call(self.context.api::<TailnetHost>().get_opt(&name)).await?;
        let Some(host) = live.filter(|host| host.uid() == cached.uid()) else { return Ok(None) };
        let step = match step {
            HostStep::Device(step) => step,
            HostStep::Service(step) => {
                let is_same = self.decide_service(&host, self.listed(&host)) == step;
                return Ok(is_same.then(|| Work::Service(Box::new(host), step)));
            }
        };
        let secret = cluster::call(self.context.api::<Secret>().get_opt(&names::identity_secret(&name))).await?;
        // The cache holds only identity Secrets, so only a live read finds another type of Secret with the same name.
        let is_foreign = matches!(StoredIdentity::read(secret.as_ref()), StoredIdentity::Foreign) && host.is_claimed();
        let obstacle = match self.decide(&host, secret.as_ref()) {
            Step::Idle(condition) if is_foreign => condition,
            live if live == step => None,
            _ => return Ok(None),
        };
        let group = self.groups.get(None, &host.spec.group);
        Ok(Some(Work::Device(Box::new(Job { host, secret, group, step, limiter_full_at: None, obstacle }))))
    }

    /// Returns the work if the rate limiter allows it, and pauses it otherwise. This runs before anything is deleted.
    fn permit(&mut self, mut work: Work) -> Option<Work> {
        let Work::Device(job) = &mut work else { return Some(work) };
        let (group, step) = (&job.host.spec.group, HostStep::Device(job.step.clone()));
        if job.obstacle.is_some() {
            self.pauses.start(&job.host, step, None).condition = job.obstacle.take();
            return None;
        }
        let Step::Issue(cause) = job.step else { return Some(work) };
        if cause == Cause::NewHost {
            let Err(wait) = self.limiter.first_key(group) else { return Some(work) };
            self.pauses.start(&job.host, step, Some(wait));
            return None;
        }
        let group_hosts: Vec<_> =
            self.hosts.iter().map(AsRef::as_ref).filter(|host| host.spec.group == *group).collect();
        let (limit, now) = (ReissueLimit::of(job.group.as_deref(), &group_hosts), Timestamp::now());
        match self.limiter.reissue(group, limit.burst, limit.full_at, now) {
            Ok(full_at) => {
                job.limiter_full_at = Some(full_at);
                Some(work)
            }
            Err(wait) => {
                count(&self.context.metrics.keys_delayed, group);
                let (condition, next_key) = changes::rate_limited(&job.host, cause, wait, now);
                let pause = self.pauses.start(&job.host, step, Some(wait));
                (pause.condition, pause.next_key) = (Some(condition), Some(next_key));
                None
            }
        }
    }

    /// For a Tailscale Service, it also returns the latest read of that Service.
    async fn run(&self, work: &Work) -> (Result<(), StepError>, Option<TailscaleService>) {
        let host = match work {
            Work::Device(job) => return (job.run(self.context, &self.session, &self.machine_keys).await, None),
            Work::Service(host, _) => &**host,
        };
        let listed = match (self.listed(host), work) {
            (Listed::Found(listed), _) => listed,
            // The host never had a Service.
            (_, Work::Service(_, ServiceStep::DeleteHost)) => {
                return (cluster::delete(&self.context.api(), host).await.map_err(StepError::from), None);
            }
            _ => return (Ok(()), None),
        };
        let (mut found, decide) = (listed.cloned(), |host: &TailnetHost, live: Listed| self.decide_service(host, live));
        (services::run(self.context, &self.session, host.clone(), &mut found, decide).await, found)
    }

    /// Pauses the step even after a success, so that a step that had no effect is not repeated in a tight loop.
    fn record_outcome(&mut self, work: Work, outcome: Result<(), StepError>, service: Option<TailscaleService>) {
        let (host, step, scope) = match work {
            Work::Device(job) => (job.host, HostStep::Device(job.step), None),
            Work::Service(host, step) => {
                self.services.set(&host.spec.hostname, service);
                (*host, HostStep::Service(step), Some(services::SCOPE))
            }
        };
        if let Err(StepError::Control(error)) = &outcome {
            self.session.back_off_if_needed(error);
        }
        let fault = outcome.err().and_then(|error| error.explain(&self.session, scope, &host.spec.tags));
        self.pauses.start(&host, step, None).condition = fault.as_ref().map(Condition::from);
    }

    /// Computes each host's DeviceSynced condition. An API failure shows only on the hosts that need the API.
    fn update_conditions(&mut self) {
        let (mut by_host, mut waiting) = (Vec::new(), BTreeSet::new());
        for (host, step) in self.steps() {
            let pause = self.pauses.get(host, &step);
            waiting.extend(pause.map(|_| host.name_any()));
            let failure = pause.and_then(|pause| pause.condition.clone());
            let condition = match step {
                HostStep::Device(Step::Idle(condition)) | HostStep::Service(ServiceStep::Idle(condition)) => condition,
                HostStep::Service(ServiceStep::Approve { meanwhile, .. }) => failure.or(Some(meanwhile)),
                _ if self.is_possible(host, &step) => failure,
                _ => self.session.last_error().map(Condition::from),
            };
            by_host.extend(condition.map(|condition| (Arc::clone(host), condition)));
        }
        self.pauses.0.retain(|name, _| waiting.contains(name));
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
        for (group, time) in self.pauses.0.iter().filter_map(|(name, pause)| Some((group_of(name)?, pause.next_key?))) {
            next_keys.entry(group).and_modify(|latest| *latest = time.max(*latest)).or_insert(time);
        }
        let (devices, routing) = (Arc::clone(&self.conditions), self.routers.results.clone());
        let mut report = TailnetStatus {
            next_keys,
            devices,
            routing,
            dns: self.dns.clone(),
            services: self.services_fault(),
            ..self.session.status()
        };
        if let (None, Some(loss)) = (self.session.last_error(), &self.mass_loss) {
            report.health = Some(loss.clone());
        }
        self.results
            .tailnets
            .send_if_modified(|statuses| statuses.insert(self.session.tailnet(), report.clone()) != Some(report));
    }

    /// For the groups. Listing works with a scope that only reads, so a refused write counts too.
    fn services_fault(&self) -> Option<Fault> {
        let of_services = self.pauses.0.values().filter(|pause| matches!(pause.step, HostStep::Service(_)));
        let mut failures = of_services.filter_map(|pause| pause.condition.as_ref());
        let refused = failures.find(|failure| failure.reason == Reason::PermissionMissing);
        self.services.fault.clone().or(refused.map(|failure| Fault::new(failure.reason, &failure.message)))
    }

    fn next_wake(&self) -> Option<Duration> {
        let (now, hosts) = (Timestamp::now(), self.hosts.iter().chain(&self.service_hosts));
        let deadlines = hosts.filter_map(|host| self.deadline_of(host)?.duration_since(now).try_into().ok());
        let waits_for_list = self.steps().any(|(_, step)| step == HostStep::Device(Step::List));
        deadlines.chain(self.pauses.time_to_next_end()).chain(waits_for_list.then_some(Duration::from_secs(1))).min()
    }
}
