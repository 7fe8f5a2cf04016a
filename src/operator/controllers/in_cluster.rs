//! The Services and EndpointSlices through which pods use hosts.

use std::collections::BTreeSet;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Resource, ResourceExt};

use crate::cluster::{self, Cache, Error, Object, Scope};
use crate::crd::names;
use crate::operator::caches::{Caches, by_name};
use crate::operator::context::Context;
use crate::plan::in_cluster;
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>, caches: &Caches) {
    let (mut wake, namespace) = (Wake::default(), context.namespace());
    let hosts = caches.hosts.subscribe(&mut wake).await;
    let pods = caches.pods.subscribe(&mut wake).await;
    let services = Cache::<Service>::of(labelled(context)).subscribed(&mut wake).await;
    let slices = Cache::<EndpointSlice>::of(labelled(context)).subscribed(&mut wake).await;
    reconcile("in-cluster Services", wake, context.settings.resync, async || {
        let (hosts, pods, mut wanted, mut endpoints) = (hosts.all(), by_name(pods), Vec::new(), Vec::new());
        let replicas: Vec<_> =
            hosts.iter().map(AsRef::as_ref).filter(|host| host.spec.role().serves_services()).collect();
        for (host, service) in hosts.iter().filter_map(|host| Some((host, in_cluster::service(host)?))) {
            let live = services.get(Some(namespace), &service.name_any());
            if let Some(cluster_ip) = live.and_then(|live| live.spec.as_ref()?.cluster_ip.as_ref()?.parse().ok()) {
                endpoints.extend(in_cluster::slices(host, cluster_ip, &replicas, &pods));
            }
            wanted.push(service);
        }
        sync(context, &slices, endpoints).await.and(sync(context, &services, wanted).await).map(|()| None)
    })
    .await;
}

fn labelled<K: Object + Resource<Scope = NamespaceResourceScope>>(context: &Context) -> [Scope<K>; 1] {
    [Scope::namespace(&context.client, context.namespace()).labels(names::IN_CLUSTER_LABEL)]
}

async fn sync<K>(context: &Context<'_>, cache: &Cache<K>, wanted: Vec<K>) -> Result<(), Error>
where
    K: Object + Resource<Scope = NamespaceResourceScope>,
{
    let (api, names) = (&context.api::<K>(), wanted.iter().map(ResourceExt::name_any).collect::<BTreeSet<_>>());
    let applied =
        cluster::each(wanted.into_iter().map(async |one| cluster::apply(api, cache, one).await.map(drop))).await;
    let mut surplus = cache.all();
    surplus.retain(|one| !names.contains(&one.name_any()));
    applied.and(cluster::each(surplus.iter().map(async |one| cluster::delete(api, &**one).await)).await)
}
