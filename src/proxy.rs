//! `tailport proxy`: one replica of a group. It needs the operator for nothing that is already running.

mod engine;
mod failover;
mod forward;
mod host;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, Config};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use forward::limits::Limits;
pub use forward::stats::CONNECTION_LOG;

use self::engine::{Engine, Requests};
use self::failover::lease::Membership;
use self::failover::{control_server, peers, placement};
use self::forward::accept::Traffic;
use self::forward::api_server::ApiServer;
use crate::cluster::{Cache, Scope};
use crate::crd::{GroupType, TailnetHost};
use crate::runtime::{self, Health};

pub struct Settings {
    pub namespace: String,
    pub group: String,
    pub group_type: GroupType,
    pub certificate_dir: Option<PathBuf>,
    pub accept_routes: bool,
    /// For an API server group, which passes requests on.
    pub kubernetes: Config,
    pub pod_name: String,
    pub pod_uid: String,
    pub pod_ip: IpAddr,
    pub listen: SocketAddr,
    pub login_server: String,
    pub ca: Option<String>,
    pub upload_logs: bool,
    pub lease_duration: Duration,
    pub drain: Duration,
    pub rebalance_after: Duration,
    pub limits: Limits,
}

/// What the tasks of all hosts share.
struct Replica {
    settings: Settings,
    hosts: Api<TailnetHost>,
    secrets: Api<Secret>,
    membership: Arc<Membership>,
    engine: Engine,
    requests: Requests,
    traffic: Arc<Traffic>,
    api_server: Option<Arc<ApiServer>>,
    /// Whether an egress replica's one host is carrying traffic.
    egress_is_up: AtomicBool,
    waits_for_control_server: AtomicBool,
}

impl Replica {
    fn readiness(&self) -> Result<(), &'static str> {
        self.membership.readiness()?;
        self.engine.readiness()?;
        if self.waits_for_control_server.load(Ordering::Relaxed) {
            return Err("waiting for the control server");
        }
        let waiting = self.settings.group_type == GroupType::Egress && !self.egress_is_up.load(Ordering::Relaxed);
        if waiting { Err("waiting for its device") } else { Ok(()) }
    }
}

pub async fn run(client: Client, settings: Settings, shutdown: CancellationToken) -> io::Result<()> {
    // Each connection takes a descriptor, and many runtimes start a process with 1,024.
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
    let hosts = Cache::of([Scope::namespace(&client, &settings.namespace)]);
    let replica = Arc::new(Replica {
        hosts: Api::namespaced(client.clone(), &settings.namespace),
        secrets: Api::namespaced(client.clone(), &settings.namespace),
        membership: Arc::new(Membership::new(client, &settings, health.clone()).map_err(io::Error::other)?),
        engine: Engine::default(),
        traffic: Arc::new(Traffic::new(settings.limits, requests.clone(), api_server.clone())),
        requests,
        api_server,
        egress_is_up: AtomicBool::new(false),
        waits_for_control_server: AtomicBool::new(true),
        settings,
    });
    let probed = Arc::clone(&replica);
    let readiness = move || probed.readiness();
    runtime::serve(
        replica.settings.listen,
        health,
        readiness,
        peers::routes(Arc::clone(&replica.membership)).merge(replica.traffic.metrics.routes()),
    )
    .await?;

    // A replica that does not know the hosts yet must not count as one that can take them.
    if shutdown.run_until_cancelled(hosts.listed()).await.is_none() {
        return Ok(());
    }
    let mut background = JoinSet::new();
    background.spawn(Arc::clone(&replica.traffic).accept(listener));
    background.spawn(Arc::clone(&replica.membership).run());
    let supervisor = Arc::clone(&replica);
    background.spawn(async move { supervisor.engine.supervise(engine_command, &supervisor.membership).await });

    tokio::select! {
        () = placement::run(&replica, &hosts, &shutdown) => {}
        () = control_server::watch(&replica, &hosts) => {}
    }
    background.shutdown().await;
    replica.membership.release().await;
    Ok(())
}
