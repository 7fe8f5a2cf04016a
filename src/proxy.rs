//! `tailport proxy`: one replica of a group. Running hosts keep working without the operator.

mod engine;
mod failover;
mod forward;
mod host;
mod lease_timer;
mod questions;
mod settings;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kube::{Api, Client};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use settings::{Limits, Settings};

use self::engine::{Engine, Requests};
use self::failover::lease::Membership;
use self::failover::{control_server, peers, placement};
use self::forward::accept::Traffic;
use self::forward::api_server::ApiServer;
use self::forward::pods::Pods;
use self::forward::slices::SliceWatches;
use self::host::Replica;
use self::lease_timer::LeaseTimer;
use crate::cluster::{Cache, Scope};
use crate::crd::GroupType;
use crate::runtime::{self, Health};

pub async fn run(
    client: Client,
    settings: Settings,
    traffic_runtime: &Handle,
    shutdown: CancellationToken,
) -> io::Result<()> {
    // Each connection uses a file descriptor, and many container runtimes set a soft limit of 1,024.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let scratch = tempfile::tempdir()?;
    let socket = scratch.path().join("connections");
    let listener = engine::listen(&socket)?;
    let requests = Requests::at(scratch.path().join("requests"));
    let engine_command = engine::command(&settings, scratch.path(), &socket, &requests)?;
    let api_server = (settings.group_type == GroupType::KubeApiserver)
        .then(|| ApiServer::new(&settings.kubernetes, requests.clone()));
    let api_server = api_server.transpose().map_err(io::Error::other)?.map(Arc::new);

    let health = Health::new(settings.lease_duration * 4);
    let lease = LeaseTimer::new(settings.lease_duration);
    let membership = Membership::new(client.clone(), &settings, lease.clone(), health.beat_through(traffic_runtime));
    let membership = Arc::new(membership.map_err(io::Error::other)?);
    let contact = Arc::clone(&membership);
    let slices = (settings.group_type == GroupType::Ingress).then(|| settings.endpoint_reader.clone());
    let slices =
        slices.map(|reader| Arc::new(SliceWatches::new(reader, &settings.node_name, move || contact.is_in_contact())));
    let replica = Arc::new(Replica {
        hosts: Api::namespaced(client.clone(), &settings.namespace),
        cache: Cache::of([Scope::namespace(&client, &settings.namespace)]),
        secrets: Api::namespaced(client, &settings.namespace),
        pods: Arc::new(Pods::new(&settings)),
        lease,
        engine: Engine::default(),
        traffic: Arc::new(Traffic::new(settings.limits, Arc::new(requests.clone()), api_server, slices.clone())),
        traffic_runtime: traffic_runtime.clone(),
        requests,
        udp_drops: <_>::default(),
        acme_account: OnceCell::new(),
        device_is_up: AtomicBool::new(false),
        settings,
    });
    let probed = (Arc::clone(&replica), Arc::clone(&membership));
    let asked = Arc::clone(&membership);
    let routes = peers::routes(move |request| asked.promise(request)).merge(replica.traffic.metrics.routes());
    let (routes, parts) = (routes.merge(questions::routes(Arc::clone(&replica))), Arc::new(probed.clone()));
    replica.traffic.group.directory.get_or_init(|| {
        Box::new(move |client| {
            let parts = Arc::clone(&parts);
            Box::pin(async move { questions::reachable_by(client, &parts.0, &parts.1).await })
        })
    });
    runtime::serve(replica.settings.listen, health, move || readiness(&probed.0, &probed.1), routes).await?;

    // The replica must know the hosts before it joins the group and counts as available.
    if shutdown.run_until_cancelled(replica.cache.listed()).await.is_none() {
        return Ok(());
    }
    let mut background = JoinSet::new();
    background.spawn_on(Arc::clone(&replica.traffic).accept(listener), traffic_runtime);
    background.spawn(questions::follow_keys(Arc::clone(&replica)));
    background.spawn(host::siblings::follow(Arc::clone(&replica)));
    background.spawn(Arc::clone(&membership).run());
    let (pods, contact) = (Arc::clone(&replica.pods), Arc::clone(&membership));
    background.spawn(async move { pods.run(|| contact.is_in_contact()).await });
    if let Some(slices) = slices {
        background.spawn(async move { slices.find_zone().await });
    }
    let (mut memory, budget) = (replica.engine.available_memory.subscribe(), Arc::clone(&replica.traffic.budget));
    let follow_memory = async move {
        while memory.changed().await.is_ok() {
            budget.set_available(*memory.borrow_and_update());
        }
    };
    // The budget trusts a measurement after a few more have come, so they must queue with the requests.
    background.spawn_on(follow_memory, traffic_runtime);
    let supervisor = Arc::clone(&replica);
    background.spawn(async move { supervisor.engine.supervise(engine_command, &supervisor.lease).await });

    tokio::select! {
        () = placement::run(&replica, &membership, &replica.cache, &shutdown) => {}
        () = control_server::watch(&replica, &membership, &replica.cache) => {}
    }
    background.shutdown().await;
    membership.release().await;
    Ok(())
}

/// The error names what the replica is waiting for.
fn readiness(replica: &Replica, membership: &Membership) -> Result<(), &'static str> {
    membership.readiness()?;
    replica.engine.readiness()?;
    if membership.waits_for_control_server.load(Ordering::Relaxed) {
        Err("waiting for the control server")
    } else if replica.settings.has_own_host() && !replica.device_is_up.load(Ordering::Relaxed) {
        Err("waiting for its device")
    } else {
        Ok(())
    }
}
