//! Clears the Leases of proxies that have exited.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;

use crate::cluster;
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::plan::failover::crash;
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>, caches: &Caches) {
    let (mut wake, leases) = (Wake::default(), context.api::<Lease>());
    let pods = caches.pods.subscribe(&mut wake).await;
    reconcile("crashes", wake, context.settings.resync, async || {
        for pod in pods.all().iter().filter(|pod| crash::ended_by(pod).is_some()) {
            let lease = cluster::call(leases.get_opt(&pod.name_any())).await?;
            if let Some(cleared) = lease.and_then(|lease| crash::cleared(&lease, pod, Timestamp::now())) {
                cluster::replace(&leases, &cleared).await?;
                tracing::info!(replica = pod.name_any(), "cleared the Lease of a proxy that has exited");
            }
        }
        Ok::<_, cluster::Error>(None)
    })
    .await;
}
