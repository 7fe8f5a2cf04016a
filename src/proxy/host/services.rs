//! The device of a replica whose group publishes Tailscale Services: it advertises all of them, and reports on each.

mod advertising;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use self::advertising::{Advertising, Approval};
use super::{DeviceIsUp, Replica, backends, certificates, in_cluster, open_ports, unreachable};
use crate::crd::{Login, ProxyReport, ServiceReport, TailnetHost, TlsReport};
use crate::model::{PortSpan, Route};
use crate::plan::devices::service::was_approved;
use crate::proxy::engine::{DeviceId, Service};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::metrics::HostMetrics;
use crate::proxy::forward::reach::RunningHost;
use crate::runtime::Wake;

/// Combines a burst of changes into one pass over all Services.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
/// How often the engine is asked for approvals: just after a change, and later.
const APPROVAL_POLLS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];
/// How long approvals count as being on their way. A new replica is not ready before it has them, or this has passed.
const APPROVAL_TIME: Duration = Duration::from_secs(10);

/// A Service that this replica serves. Dropping it ends its connections.
struct ServedService {
    object: watch::Sender<Arc<TailnetHost>>,
    traffic: Arc<HostTraffic>,
    report: watch::Sender<ProxyReport>,
    advertising: Advertising,
    _task: JoinSet<()>,
}

/// Takes the Services' addresses from the replica's traffic when it is dropped.
struct ServedServices<'a> {
    replica: &'a Arc<Replica>,
    own: &'a HostTraffic,
    device: DeviceId,
    /// By TailnetHost name.
    served: BTreeMap<String, ServedService>,
    changed: Arc<Notify>,
}

/// Never returns.
pub async fn run(replica: &Arc<Replica>, own: &HostTraffic, device: DeviceId, report: &watch::Sender<ProxyReport>) {
    let (is_up, mut wake) = (DeviceIsUp(replica), Wake::on(&[&replica.cache]));
    let mut services = ServedServices { replica, own, device, served: BTreeMap::new(), changed: Arc::default() };
    let _ = report.subscribe().wait_for(|report| report.login == Login::Running).await;
    let (mut applied, started_at, mut changed_at) = (None, Instant::now(), Instant::now());
    loop {
        services.load();
        let device_id = report.borrow().device_id.clone().unwrap_or_default();
        let wanted = (services.wanted(&device_id), !*own.draining.borrow());
        if applied.as_ref() != Some(&wanted) {
            let outcome = replica.requests.set_services(device, &wanted.0, wanted.1).await;
            applied = outcome.inspect_err(|error| tracing::warn!(%error, "advertising Services")).ok().map(|()| wanted);
            changed_at = Instant::now();
        }
        let mut is_waiting = true;
        if let Some((advertised, is_active)) = &applied
            && let Ok(approved) = replica.requests.approved_services(device).await
        {
            let reports = services.reports(&approved);
            is_waiting = reports.values().any(|report| !report.approved);
            let is_serving = !is_waiting && advertised.values().all(|service| service.active);
            if is_serving || started_at.elapsed() > APPROVAL_TIME {
                is_up.set(true);
            }
            let reports = if *is_active { reports } else { BTreeMap::new() };
            report.send_if_modified(|report| std::mem::replace(&mut report.services, reports) != report.services);
        }
        sleep(MIN_INTERVAL).await;
        let [soon, later] = APPROVAL_POLLS;
        let next_change = services.served.values().filter_map(|it| it.advertising.next_change(Instant::now())).min();
        tokio::select! {
            () = sleep_until(next_change.unwrap_or_else(Instant::now)), if next_change.is_some() => {}
            () = wake.change() => {}
            () = services.changed.notified() => {}
            () = own.until_draining(), if applied.as_ref().is_some_and(|(_, is_active)| *is_active) => {}
            () = sleep(if is_waiting && changed_at.elapsed() < APPROVAL_TIME { soon } else { later }) => {}
        }
    }
}

fn addresses_of(host: &TailnetHost) -> impl Iterator<Item = IpAddr> {
    host.service_addresses().iter().filter_map(|address| address.parse().ok())
}

/// The control server keeps clients with one replica, so a replica must not get them while a port lacks its certificate.
/// If none is coming, the other ports serve, unless another installation may do better.
fn should_wait(host: &TailnetHost, open: &[PortSpan], report: Option<&TlsReport>) -> bool {
    let is_required = |route: &&Route| route.needs_certificate() && route.tls().is_some_and(|tls| !tls.optional);
    let mut required = host.spec.routes.iter().filter(|route| route.listens()).filter(is_required);
    let Some(closed) = required.find(|route| !open.contains(&route.key.listener.span())) else { return false };
    let is_loading = host.spec.certificates.iter().any(|entry| entry.is_for(closed) && entry.problem.is_none());
    let is_ordering = closed.spec.secrets().next().is_none() && report.is_none_or(|report| report.problem.is_none());
    is_loading || is_ordering || host.spec.role().service().is_some_and(|service| service.shared)
}

impl ServedServices<'_> {
    fn load(&mut self) {
        let Replica { cache, settings, traffic, .. } = &**self.replica;
        let mut before = std::mem::take(&mut self.served);
        for host in cache.all().into_iter().filter(|host| host.spec.group == settings.group) {
            let name = host.name_any();
            if host.service_addresses().is_empty() {
                continue;
            }
            let kept = before.remove(&name).filter(|served| served.object.borrow().uid() == host.uid());
            let is_current =
                kept.as_ref().is_some_and(|it| it.object.borrow().metadata.generation == host.metadata.generation);
            let served = kept.unwrap_or_else(|| self.start(&host));
            if !is_current {
                traffic.set_routes(&served.traffic, &name, &host.spec);
                served.object.send_replace(host);
            }
            self.served.insert(name, served);
        }
        let with_addresses = |served: &ServedService| {
            let addresses: Vec<_> = addresses_of(&served.object.borrow()).collect();
            addresses.into_iter().map(|address| (address, Arc::clone(&served.traffic))).collect::<Vec<_>>()
        };
        traffic.set_services(self.served.values().flat_map(with_addresses).collect());
    }

    fn start(&self, host: &Arc<TailnetHost>) -> ServedService {
        let (object, traffic) = (watch::Sender::new(Arc::clone(host)), Arc::new(self.own.for_service()));
        let report = watch::Sender::new(ProxyReport { tls: Some(TlsReport::default()), ..ProxyReport::default() });
        let (replica, changed, device) = (Arc::clone(self.replica), Arc::clone(&self.changed), self.device);
        let (name, watched, own, shared) = (host.name_any(), object.subscribe(), Arc::clone(&traffic), report.clone());
        let mut task = JoinSet::new();
        task.spawn(async move {
            let loader =
                certificates::Loader { replica: &replica, traffic: &own, object: &watched, device, report: &shared };
            let (metrics, mut reports) =
                (HostMetrics { metrics: &replica.traffic.metrics, host: &name }, shared.subscribe());
            let pass_on = async {
                while reports.changed().await.is_ok() {
                    metrics.set_up(reports.borrow().login == Login::Running);
                    changed.notify_one();
                }
            };
            let addresses = addresses_of(&watched.borrow()).collect();
            let running = RunningHost { traffic: Arc::clone(&own), device, addresses };
            tokio::join!(
                loader.run(),
                unreachable::watch(&replica, watched.clone(), running, &shared),
                in_cluster::keep(&replica, watched.clone(), &own, &shared),
                backends::watch(&own.routes, &shared),
                pass_on
            );
        });
        ServedService { object, traffic, report, advertising: Advertising::default(), _task: task }
    }

    /// By the Service's name.
    fn wanted(&mut self, device_id: &str) -> BTreeMap<String, Service> {
        let of = |served: &mut ServedService| {
            let (host, all) = (served.object.borrow(), served.traffic.certificates.borrow());
            let [tcp, udp] = open_ports(&host, &all);
            let approval = match served.report.borrow().login {
                Login::Running => Approval::Seen,
                _ if was_approved(&host, device_id) => Approval::Expected,
                _ => Approval::Missing,
            };
            let can_serve = !should_wait(&host, &tcp, served.report.borrow().tls.as_ref());
            let active = served.advertising.is_active(approval, can_serve, Instant::now());
            (host.spec.hostname.clone(), Service { addresses: addresses_of(&host).collect(), tcp, udp, active })
        };
        self.served.values_mut().map(of).collect()
    }

    /// `approved` has the DNS names of the approved Services. Each Service's own task is told its part.
    fn reports(&self, approved: &BTreeMap<String, String>) -> BTreeMap<String, ServiceReport> {
        let of = |(name, served): (&String, &ServedService)| {
            let host = served.object.borrow();
            let dns_name = approved.get(&host.spec.hostname);
            if let Some(name) = dns_name {
                served.traffic.dns_name.send_if_modified(|known| std::mem::replace(known, name.clone()) != *name);
            }
            let login = if dns_name.is_some() { Login::Running } else { Login::Starting };
            served.report.send_if_modified(|report| std::mem::replace(&mut report.login, login) != login);
            let own = served.report.borrow();
            let report = ServiceReport {
                generation: host.metadata.generation.unwrap_or_default(),
                approved: dns_name.is_some(),
                tls: own.tls.clone().filter(|tls| *tls != TlsReport::default()),
                dial_failures: own.dial_failures.clone(),
                in_cluster: own.in_cluster.clone(),
                unreachable: own.unreachable.clone(),
            };
            (name.clone(), report)
        };
        self.served.iter().map(of).collect()
    }
}

impl Drop for ServedService {
    fn drop(&mut self) {
        self.traffic.routes.clear();
    }
}

impl Drop for ServedServices<'_> {
    fn drop(&mut self) {
        self.replica.traffic.set_services(<_>::default());
    }
}
