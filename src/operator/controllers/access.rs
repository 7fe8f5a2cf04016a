//! Answers `tailport access`: it asks the replicas about the sources whose UIDs the user knows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::cluster::replicas;
use crate::crd::TailnetHost;
use crate::model::reach::{Question, UserAnswer};
use crate::model::{SourceKind, SourceRef};
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::operator::results::Results;
use crate::runtime::Wake;

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let (wake, namespace) = (&mut Wake::default(), context.namespace());
    let (hosts, pods) = (caches.hosts.subscribe(wake).await, caches.pods.subscribe(wake).await);
    let (groups, mut questions) = (caches.groups.subscribe(wake).await, context.public.take_questions());
    while let Some((wanted, reply)) = questions.recv().await {
        let Some(routes) = results.routes.borrow().clone() else { continue };
        let of_routes = routes.gateway_api.routes.values().map(|route| &route.source);
        let sources = routes.granted.iter().map(|grant| &grant.source).chain(of_routes);
        let sources = sources.chain(routes.problems.iter().map(|problem| &problem.source));
        let mut known: BTreeSet<_> =
            sources.filter(|it| wanted.uids.contains(&it.uid)).map(|it| it.reference()).collect();
        let cluster_wide = |kind, name| SourceRef { kind, namespace: None, name };
        let connectors = wanted.uids.iter().filter_map(|uid| routes.connectors.get(uid)?.host.as_ref());
        known.extend(connectors.map(|(_, router)| cluster_wide(SourceKind::Connector, router.connector.clone())));
        let groups = groups.all().into_iter().filter(|group| group.uid().is_some_and(|uid| wanted.uids.contains(&uid)));
        known.extend(groups.map(|group| cluster_wide(SourceKind::ProxyGroup, group.name_any())));

        let (mut answer, mut by_replica) = (UserAnswer::default(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for host in hosts.all() {
            let own: BTreeSet<_> = sources_of(&host).filter(|source| known.contains(source)).collect();
            match host.holder().and_then(|holder| address_of(&*pods.get(Some(namespace), &holder.replica)?)) {
                _ if own.is_empty() => {}
                Some(address) => {
                    by_replica.entry((host.spec.group.clone(), address)).or_default().insert(host.name_any(), own);
                }
                None => drop(answer.unknown.insert(host.name_any(), "no replica runs it".to_owned())),
            }
        }
        let ask = async |((group, address), sources): ((String, SocketAddr), BTreeMap<String, _>)| {
            let names: Vec<_> = sources.keys().cloned().collect();
            let question = Question { sources: Some(sources), from: Vec::from_iter(wanted.from.clone()) };
            (names, replicas::ask(context.public.keys_of(namespace, &group).as_ref(), address, &question).await)
        };
        for (names, outcome) in join_all(by_replica.into_iter().map(ask)).await {
            let running: BTreeSet<_> = outcome.iter().flat_map(|one| &one.routes).map(|route| &route.host).collect();
            let cause = outcome.as_ref().err().map_or("it is not on the tailnet now", String::as_str);
            answer
                .unknown
                .extend(names.into_iter().filter(|name| !running.contains(name)).map(|name| (name, cause.to_owned())));
            answer.answers.extend(outcome);
        }
        let _ = reply.send(answer);
    }
}

fn sources_of(host: &TailnetHost) -> impl Iterator<Item = SourceRef> {
    let routed =
        host.spec.routes.iter().flat_map(|route| route.spec.rule_sets().map(|set| route.source_of(set).clone()));
    let of_router = host.spec.role().router().map(|router| router.connector.clone());
    routed.chain(of_router.map(|name| SourceRef { kind: SourceKind::Connector, namespace: None, name }))
}

fn address_of(pod: &Pod) -> Option<SocketAddr> {
    let mut ports = pod.spec.as_ref()?.containers.first()?.ports.iter().flatten();
    let port = ports.find(|port| port.name.as_deref() == Some("http"))?.container_port.try_into().ok()?;
    Some(SocketAddr::new(pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?, port))
}
