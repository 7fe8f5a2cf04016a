//! `tailport uninstall`, which Helm runs before it deletes the release. Helm deletes the operator before the groups, so
//! without this hook nothing would clean up or remove the groups' finalizers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret, Service, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::caches::{Caches, deadline_of};
use super::context::Context;
use super::controllers::{
    azure, connectors, egress, gateways, groups, infrastructure, ingresses, monitors, peer_relays, services, tailnets,
};
use super::metrics::Metrics;
use super::public::PublicPort;
use super::results::{Results, RoutesResult};
use super::settings::Settings;
use super::{Error, start_caches};
use crate::cluster::{self, Events, Object, call};
use crate::crd::{ProxyGroup, TailnetHost, certificate, names};
use crate::crd::{access_secret, signing_keys};
use crate::plan::devices::removal::Retention;
use crate::runtime::Backoff;

const POLL: Duration = Duration::from_millis(250);
/// A pod on a lost node never disappears. After this time it is no longer the leader.
const OPERATOR_TIMEOUT: Duration = Duration::from_secs(20);
const OPERATOR_PODS: &str = "app.kubernetes.io/name=tailport,app.kubernetes.io/component=operator";

/// Whether Helm is uninstalling this release. Tools that only render the chart create its hooks at every install.
///
/// Helm records the status before it runs a hook, in a Secret or, with another storage driver, a ConfigMap.
pub async fn helm_is_uninstalling(client: &Client, namespace: &str, release: &str) -> Result<bool, Error> {
    let records = ListParams::default().labels(&format!("owner=helm,name={release}"));
    let secrets = call(Api::<Secret>::namespaced(client.clone(), namespace).list_metadata(&records)).await?;
    let config_maps = call(Api::<ConfigMap>::namespaced(client.clone(), namespace).list_metadata(&records)).await?;
    let all = secrets.iter().map(ResourceExt::labels).chain(config_maps.iter().map(ResourceExt::labels));
    let latest = all.max_by_key(|labels| labels.get("version").and_then(|version| version.parse::<u64>().ok()));
    Ok(latest.and_then(|labels| labels.get("status")).is_some_and(|status| status == "uninstalling"))
}

/// If a device cannot be deleted within `time_limit`, its identity is kept, so that a new installation finds it.
pub async fn uninstall(
    client: Client,
    settings: Settings,
    delete_devices: bool,
    time_limit: Duration,
) -> Result<(), Error> {
    let metrics = Metrics::default();
    let (events, _never_posted) = Events::new(client.clone());
    let public = &PublicPort::start(&client, &settings.policy.namespace);
    let context =
        Context { client, settings: &settings, metrics: &metrics, public, events, retention: Retention::default() };
    let caches = start_caches(&context).await?;

    let _ = timeout(OPERATOR_TIMEOUT, retry(async || stop_operator(&context).await)).await;
    if !delete_devices {
        tracing::info!(
            "the devices and their identity Secrets stay, and a new installation uses them again. To delete them, \
             install tailport again with their routes, and uninstall it with the Helm value uninstall.devices=delete; \
             or delete them on the control server"
        );
    }
    let devices = async {
        if delete_devices && timeout(time_limit, Box::pin(retire_hosts(&context, &caches))).await.is_err() {
            for host in caches.hosts.listed().await.all() {
                tracing::warn!(
                    host = host.name_any(),
                    device = host.spec.device_id,
                    "out of time: the device and its identity Secret stay"
                );
            }
        }
    };
    if tokio::join!(timeout(time_limit, Box::pin(azure::remove_rules(&context, &caches))), devices).0.is_err() {
        tracing::warn!("out of time: the Azure security rules stay");
    }
    retry(async || delete_created_objects(&context, &caches).await).await;
    Ok(())
}

/// Retries without a limit. The Job's own deadline ends it.
async fn retry(mut step: impl AsyncFnMut() -> Result<(), cluster::Error>) {
    let mut backoff = Backoff::quick();
    while let Err(error) = step().await {
        tracing::warn!(%error, "trying again");
        backoff.wait().await;
    }
}

async fn stop_operator(context: &Context<'_>) -> Result<(), cluster::Error> {
    let none = Patch::Merge(json!({"spec": {"replicas": 0}}));
    match call(context.api::<Deployment>().patch_scale(names::OPERATOR, &PatchParams::default(), &none)).await {
        Ok(_) | Err(cluster::Error::Stale(_)) => {}
        Err(error) => return Err(error),
    }
    while !call(
        context.api::<Pod>().list_metadata(&ListParams::default().labels(OPERATOR_PODS).fields("status.phase=Running")),
    )
    .await?
    .items
    .is_empty()
    {
        sleep(POLL).await;
    }
    Ok(())
}

/// Marks every host as unclaimed, and runs the devices controllers until the hosts are gone.
async fn retire_hosts(context: &Context<'_>, caches: &Caches) {
    let api = context.api::<TailnetHost>();
    let unclaim = async |host: &TailnetHost| {
        let host = TailnetHost { spec: host.unclaimed_spec(None, Timestamp::now()), ..host.clone() };
        cluster::replace(&api, &host).await.map(drop)
    };
    let (results, cache, groups) = (Results::default(), caches.hosts.listed().await, caches.groups.listed().await);
    let emptied = async {
        while let hosts = cache.all()
            && !hosts.is_empty()
        {
            let removed = hosts.iter().map(|host| host.name_any()).collect();
            results.routes.send_replace(Some(Arc::new(RoutesResult { removed, ..RoutesResult::default() })));
            let staying = hosts.iter().filter(|host| deadline_of(groups, host, &context.retention).is_none());
            let _ = cluster::each(staying.map(|host| unclaim(host))).await;
            sleep(POLL).await;
        }
    };
    tokio::select! {
        () = emptied => {}
        () = tailnets::run(context, caches, &results) => {}
    }
}

/// Removes what the operator made. Users' ConfigMaps and ProxyGroups stay.
async fn delete_created_objects(context: &Context<'_>, caches: &Caches) -> Result<(), cluster::Error> {
    async fn delete_all<K: Object + Resource<Scope = NamespaceResourceScope>>(
        context: &Context<'_>,
        labels: &str,
    ) -> Result<(), cluster::Error> {
        let api = context.api::<K>();
        call(api.delete_collection(&DeleteParams::background(), &ListParams::default().labels(labels))).await.map(drop)
    }
    delete_all::<TailnetHost>(context, "").await?;
    delete_all::<StatefulSet>(context, names::GROUP_LABEL).await?;
    delete_all::<PodDisruptionBudget>(context, names::GROUP_LABEL).await?;
    delete_all::<Lease>(context, names::GROUP_LABEL).await?;
    delete_all::<RoleBinding>(context, names::GROUP_LABEL).await?;
    delete_all::<Role>(context, names::GROUP_LABEL).await?;
    delete_all::<ServiceAccount>(context, names::GROUP_LABEL).await?;
    delete_all::<Service>(context, names::EDGE_NODE_LABEL).await?;
    delete_all::<Service>(context, names::DIRECT_LABEL).await?;
    infrastructure::delete_all(context, caches).await?;
    monitors::delete_all(context).await?;
    delete_all::<Service>(context, names::METRICS_LABEL).await?;
    for kind in [certificate::COPY_TYPE, access_secret::COPY_TYPE, certificate::ACCOUNT_TYPE, signing_keys::SECRET_TYPE]
    {
        let api = context.api::<Secret>();
        for secret in call(api.list(&ListParams::default().fields(&format!("type={kind}")))).await? {
            cluster::delete(&api, &secret).await?;
        }
    }
    egress::delete_slices(context, caches).await?;
    ingresses::clear_status(context, caches).await?;
    gateways::clear_status(context, caches).await?;
    connectors::clear_status(context, caches).await?;
    peer_relays::clear_status(context, caches).await?;
    call(context.api::<Lease>().delete_opt(names::OPERATOR, &DeleteParams::default())).await?;
    services::report(
        context,
        caches.services.listed().await,
        caches.hosts.listed().await,
        &RoutesResult::default(),
        &BTreeMap::new(),
    )
    .await?;

    let api = Api::<ProxyGroup>::all(context.client.clone());
    for group in call(api.list(&ListParams::default())).await? {
        let group = cluster::update_status(&api, &group, |group| group.status = None).await?;
        groups::set_finalizer(&api, &group, false).await?;
    }
    Ok(())
}
