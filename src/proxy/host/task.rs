//! Runs one host, from when this replica takes it until the replica releases it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::identity::IdentityStore;
use super::status::StatusWriter;
use super::{
    Replica, backends, certificates, egress, funnel, in_cluster, open_ports, paths, relay, router, services,
    unreachable,
};
use crate::cluster::Error;
use crate::crd::{EngineState, GroupType, Holder, Identity, KeyRecord, Login, ProxyReport, TailnetHost};
use crate::model::{PortSpan, shorten};
use crate::proxy::engine::{DeviceId, DeviceStatus, EngineDevice, EngineEvent, Ports};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::reach::RunningHost;
use crate::proxy::forward::subnets::SubnetTable;

/// The timeout for the last writes, which must not delay the host's move for long.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
const FAILED_PAUSE: Duration = Duration::from_secs(30);

pub struct Host {
    pub replica: Arc<Replica>,
    pub object: watch::Receiver<Arc<TailnetHost>>,
    pub traffic: Arc<HostTraffic>,
    pub stop: CancellationToken,
}

/// The state for one key generation.
struct KeyGeneration<'a> {
    generation: Option<u32>,
    report: &'a watch::Sender<ProxyReport>,
    /// The newest state, which a restarted device starts from even if it could not be saved yet.
    identity: watch::Sender<Identity>,
    registered: watch::Receiver<bool>,
}

impl Host {
    /// An error means that the host could not be taken or released.
    pub async fn hold(self, holder: Holder) -> Result<(), Error> {
        let host = self.current();
        let span = tracing::info_span!("host", name = host.name_any());
        let held = async {
            let (mut status_writer, report) = StatusWriter::take(&self.replica.hosts, &host, holder).await?;
            tracing::info!("took the host");
            let report = watch::Sender::new(report);
            let mut running = pin!(self.run(&report));
            tokio::select! {
                () = &mut running => {}
                () = status_writer.follow(self.object.clone(), report.subscribe()) => {
                    self.stop.cancel();
                    running.await;
                }
            }
            let last = report.borrow().clone();
            tracing::info!("releasing the host");
            timeout(RELEASE_TIMEOUT, status_writer.release(&last))
                .await
                .map_err(|_| Error::Unavailable("time-out".to_owned()))?
        };
        Box::pin(held).instrument(span).await
    }

    fn current(&self) -> Arc<TailnetHost> {
        Arc::clone(&self.object.borrow())
    }

    async fn run(&self, report: &watch::Sender<ProxyReport>) {
        while !self.stop.is_cancelled() {
            let host = self.current();
            let generation = host.spec.key.as_ref().map(|key| key.generation);
            let login = if generation.is_some() { Login::Starting } else { Login::NeedsKey };
            report.send_modify(|report| {
                (report.login, report.key_generation, report.message) = (login, generation, None);
                (report.memory_shortage, report.identity_problem) = (None, None);
            });
            match &host.spec.key {
                Some(key) => self.use_key(&host.name_any(), key, report).await,
                None => self.superseded(None).await,
            }
        }
    }

    /// Resolves when the host must stop, or has a key of another generation.
    async fn superseded(&self, generation: Option<u32>) {
        let mut object = self.object.clone();
        let rekeyed = object.wait_for(|host| host.spec.key.as_ref().map(|key| key.generation) != generation);
        self.stop.run_until_cancelled(rekeyed).await;
    }

    async fn use_key(&self, name: &str, key: &KeyRecord, report: &watch::Sender<ProxyReport>) {
        let generation = Some(key.generation);
        let store = IdentityStore { api: &self.replica.secrets, host: name, machine_key: &key.machine_key, report };
        let identity = tokio::select! {
            identity = store.load() => identity,
            () = self.superseded(generation) => return,
        };
        let registered = watch::Sender::new(identity.is_registered());
        let mut current = KeyGeneration {
            generation,
            report,
            identity: watch::Sender::new(identity),
            registered: registered.subscribe(),
        };
        let mut saving = pin!(store.keep(current.identity.subscribe(), self.object.clone(), &registered));
        tokio::select! {
            () = async { while self.run_device(&mut current).await {} } => {}
            () = &mut saving => return,
        }
        drop(current);
        let _ = timeout(RELEASE_TIMEOUT, saving).await;
    }

    /// Runs the device once, and returns whether to run it again.
    async fn run_device(&self, current: &mut KeyGeneration<'_>) -> bool {
        let Replica { engine, lease, traffic, settings, .. } = &*self.replica;
        let (host, identity, generation) = (self.current(), current.identity.borrow().clone(), current.generation);
        let recent_peers = current.report.borrow().recent_peers.clone();
        let start = async {
            lease.valid().await;
            engine.start(&host.spec, &settings.login_server, &identity, &recent_peers).await
        };
        let mut device = tokio::select! {
            biased;
            () = self.superseded(generation) => return false,
            device = start => device,
        };
        let (id, report, name, mut object) = (device.id, current.report, host.name_any(), self.object.clone());
        let attachment = traffic.attach(id, Arc::clone(&self.traffic));
        let sockets_of = |host: &TailnetHost| (host.spec.wireguard_port, host.spec.relay.is_some());
        let again = tokio::select! {
            biased;
            () = self.superseded(generation) => false,
            () = lease.expired() => true,
            _ = object.wait_for(|now| sockets_of(now) != sockets_of(&host)) => true,
            () = self.run_group_type_tasks(id, report) => true,
            () = paths::watch(&self.replica, &self.traffic, &name, id, report) => true,
            () = self.serve(&mut device, current) => true,
        };
        if !again && lease.is_valid() {
            paths::record_last_peers(&self.replica, id, report).await;
        }
        device
            .stop(|event| {
                if let EngineEvent::State { state } = event {
                    current.remember(state);
                }
            })
            .await;
        drop(attachment);
        if again {
            current.report.send_modify(|report| report.login = Login::Starting);
        }
        again
    }

    /// What the host does besides forwarding its routes. It never ends.
    async fn run_group_type_tasks(&self, device: DeviceId, report: &watch::Sender<ProxyReport>) {
        let (replica, traffic, object) = (&*self.replica, &self.traffic, &self.object);
        if replica.settings.group_type == GroupType::Egress {
            return egress::run(replica, object.clone(), traffic, device, report).await;
        }
        if replica.settings.publishes_services {
            return services::run(&self.replica, traffic, device, report).await;
        }
        let loader = certificates::Loader { replica, traffic, object, device, report };
        tokio::join!(
            loader.run(),
            funnel::keep(&replica.requests, object.clone(), device, report),
            router::keep(&replica.requests, object.clone(), device, report),
            relay::keep(&replica.requests, object.clone(), device, report),
            in_cluster::keep(replica, object.clone(), traffic, report),
            unreachable::watch(
                replica,
                object.clone(),
                RunningHost { traffic: Arc::clone(traffic), device, addresses: Vec::new() },
                report
            ),
            backends::watch(&traffic.routes, report)
        );
    }

    /// Passes routes to the device and its status to the report, until the device stops or has failed for a while.
    async fn serve(&self, device: &mut EngineDevice<'_>, current: &mut KeyGeneration<'_>) {
        let mut object = self.object.clone();
        let mut status = DeviceStatus::default();
        let (mut applied, mut certificates) = (None, self.traffic.certificates.subscribe());
        let (mut listening, mut paused) = (None, self.traffic.paused.subscribe());
        loop {
            let host = Arc::clone(&object.borrow_and_update());
            if applied != host.metadata.generation {
                applied = host.metadata.generation;
                self.replica.traffic.set_routes(&self.traffic, &host.name_any(), &host.spec);
                let router = host.spec.role().router();
                self.traffic.set_subnets(SubnetTable::new(&self.replica.traffic.metrics, &host.name_any(), router));
                device.advertise(if host.spec.relay.is_some() { &[] } else { &host.spec.static_endpoints });
                if host.spec.log_out {
                    device.log_out();
                }
            }
            let [tcp, udp] = open_ports(&host, &certificates.borrow_and_update());
            let wanted = host.spec.routes.iter().filter(|route| route.listens() && route.needs_certificate());
            let opening = wanted
                .map(|route| route.key.listener.port)
                .filter(|port| !tcp.contains(&PortSpan::one(*port)))
                .collect();
            let ports = Ports { tcp, udp, opening, paused: *paused.borrow_and_update() };
            if listening.as_ref() != Some(&ports) {
                device.listen(listening.insert(ports).clone());
            }
            if let Some(name) = &status.dns_name {
                self.traffic.dns_name.send_if_modified(|known| std::mem::replace(known, name.clone()) != *name);
            }
            current.publish(&status, &host);
            // A device that has logged out cannot come back, but its host can be claimed again.
            if status.phase == Login::LoggedOut && !host.spec.log_out {
                return;
            }
            tokio::select! {
                event = device.events.recv() => match event {
                    Some(EngineEvent::State { state }) => current.remember(state),
                    Some(EngineEvent::Status { status: latest }) => status = latest,
                    Some(EngineEvent::Stopped | EngineEvent::Alive | EngineEvent::Full | EngineEvent::Memory { .. }) | None => return,
                },
                Ok(()) = object.changed() => {}
                Ok(()) = current.registered.changed() => {}
                Ok(()) = certificates.changed() => {}
                Ok(()) = paused.changed() => {}
                () = sleep(FAILED_PAUSE), if status.phase == Login::Failed => return,
            }
        }
    }
}

impl KeyGeneration<'_> {
    /// Tailscale writes a profile in several steps. A partial profile is worse than none, so only a complete one is
    /// kept.
    fn remember(&self, state: EngineState) {
        let identity = Identity { state, ..Identity::default() };
        if identity.is_registered() {
            self.identity.send_replace(identity);
        }
    }

    fn publish(&self, status: &DeviceStatus, host: &TailnetHost) {
        // A device whose identity is not saved would not survive its pod, so it does not count as running yet.
        let login =
            if status.phase == Login::Running && !*self.registered.borrow() { Login::Starting } else { status.phase };
        self.report.send_if_modified(|report| {
            let message = status.message.as_deref().map(|message| shorten(message, 500));
            let mut next = ProxyReport {
                login,
                message,
                observed_generation: host.metadata.generation,
                wireguard_port: status.port.filter(|_| host.spec.relay.is_none()),
                memory_shortage: status.shortage,
                no_relay: status.no_relay,
                static_endpoints: host.spec.static_endpoints.clone(),
                ..report.clone()
            };
            if status.id.is_some() {
                (next.device_id, next.dns_name, next.addresses) =
                    (status.id.clone(), status.dns_name.clone(), status.addresses.clone());
                if host.spec.role().egress().is_some() && host.own_replica().is_none() {
                    next.tags.clone_from(&status.tags);
                }
            }
            if next.login != report.login {
                tracing::info!(login = ?next.login, detail = next.message, dns_name = next.dns_name, "device");
            }
            std::mem::replace(report, next) != *report
        });
    }
}
