//! `tailport proxy`: one replica of a group. It needs the operator for nothing that is already running.

mod dial;
mod engine;
mod frame;
mod header;
mod host;
mod identity;
mod membership;
mod placement;
mod report;
mod siblings;
mod tcp;
mod traffic;
mod udp;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use traffic::Limits;

use self::engine::Engine;
use self::membership::Membership;
use self::traffic::Traffic;
use crate::cluster::{Cache, Scope};
use crate::crd::TailnetHost;
use crate::runtime::{self, Health};

pub struct Settings {
    pub namespace: String,
    pub group: String,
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
    traffic: Arc<Traffic>,
}

pub async fn run(client: Client, settings: Settings, shutdown: CancellationToken) -> io::Result<()> {
    // Each connection takes two descriptors, and many runtimes start a process with 1,024.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let scratch = tempfile::tempdir()?;
    let socket = scratch.path().join("connections");
    let listener = UnixListener::bind(&socket)?;
    let engine_command = engine::command(&settings, scratch.path(), &socket)?;

    let health = Health::new(settings.lease_duration * 4);
    let hosts = Cache::of([Scope::namespace(&client, &settings.namespace)]);
    let replica = Arc::new(Replica {
        hosts: Api::namespaced(client.clone(), &settings.namespace),
        secrets: Api::namespaced(client.clone(), &settings.namespace),
        membership: Arc::new(Membership::new(client, &settings, health.clone()).map_err(io::Error::other)?),
        engine: Engine::default(),
        traffic: Arc::new(Traffic::new(settings.limits)),
        settings,
    });
    let probed = Arc::clone(&replica);
    let readiness = move || probed.membership.readiness().and_then(|()| probed.engine.readiness());
    runtime::serve(replica.settings.listen, health, readiness, siblings::routes(Arc::clone(&replica.membership)))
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

    placement::run(&replica, &hosts, &shutdown).await;
    background.shutdown().await;
    replica.membership.leave().await;
    Ok(())
}
