//! The hosts' NodePorts and static endpoints, and their condition DirectPath.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::cluster::{self, ActiveEvents, Cache, Error, Event, Scope, apply};
use crate::crd::conditions::{self, Condition, DIRECT_PATH};
use crate::crd::{ProxyClass, ProxyGroup, TailnetHost, names};
use crate::model::Reason;
use crate::operator::caches::{Caches, by_name, class_of};
use crate::operator::context::Context;
use crate::plan::direct::{self, Path, PathInputs, node_port_of};
use crate::runtime::{Wake, reconcile};

/// How long to avoid a NodePort that the API server refused.
const REFUSAL_TTL: Duration = Duration::from_mins(5);

struct PathController<'a> {
    context: &'a Context<'a>,
    hosts: &'a Cache<TailnetHost>,
    groups: &'a Cache<ProxyGroup>,
    classes: &'a Cache<ProxyClass>,
    nodes: &'a Cache<Node>,
    pods: &'a Cache<Pod>,
    all_services: &'a Cache<Service>,
    /// The hosts' own Services.
    services: Cache<Service>,
    slices: Cache<EndpointSlice>,
    /// NodePorts that the API server refused. A port may be outside the cluster's range, or belong to a Service that
    /// the operator cannot see.
    refused: Mutex<BTreeMap<u16, (Instant, String)>>,
}

pub async fn run(context: &Context<'_>, caches: &Caches) {
    let (client, namespace) = (&context.client, context.namespace());
    let mut wake = Wake::default();
    let paths = PathController {
        context,
        hosts: caches.hosts.subscribe(&mut wake).await,
        groups: caches.groups.subscribe(&mut wake).await,
        classes: caches.classes.subscribe(&mut wake).await,
        nodes: caches.nodes.subscribe(&mut wake).await,
        pods: caches.pods.subscribe(&mut wake).await,
        all_services: caches.services.subscribe(&mut wake).await,
        services: Cache::of([Scope::namespace(client, namespace).labels(names::DIRECT_LABEL)])
            .subscribed(&mut wake)
            .await,
        slices: Cache::of([Scope::namespace(client, namespace).labels(names::DIRECT_LABEL)])
            .subscribed(&mut wake)
            .await,
        refused: Mutex::default(),
    };

    let mut events = ActiveEvents::default();
    reconcile("direct paths", wake, context.settings.resync, async || {
        let hosts: Vec<_> = by_name(paths.hosts).into_values().collect();
        let planned: Vec<_> = direct::plan(&hosts, &paths.snapshot()).into_iter().zip(hosts).collect();
        let failing = planned.iter().filter_map(|(path, host)| {
            Some((host, path.condition.as_ref().filter(|it| !it.is_true && it.reason != Reason::LoadBalancerPending)?))
        });
        events.update(
            &context.events,
            failing.map(|(host, condition)| Event::warning(&**host, condition.reason, &condition.message)),
        );
        let refusals = paths.refused.lock().len();
        let pruned = paths.prune(planned.iter().map(|(path, _)| path)).await;
        pruned.and(cluster::each(planned.iter().map(|(path, host)| paths.apply(host, path))).await)?;
        Ok::<_, Error>((paths.refused.lock().len() > refusals).then_some(Duration::from_secs(1)))
    })
    .await;
}

impl PathController<'_> {
    fn snapshot(&self) -> PathInputs {
        let (context, mut refused) = (self.context, self.refused.lock());
        refused.retain(|_, (time, _)| time.elapsed() < REFUSAL_TTL);
        let (groups, all_services) = (by_name(self.groups), [self.all_services.all(), self.services.all()].concat());
        let ports = all_services.iter().filter_map(|service| service.spec.as_ref()?.ports.as_ref()).flatten();
        PathInputs {
            class_of: groups
                .iter()
                .map(|(name, group)| (name.clone(), class_of(self.classes, group, context.settings)))
                .collect(),
            groups,
            classes: self.classes.all(),
            nodes: self.nodes.all(),
            pods: by_name(self.pods),
            services: by_name(&self.services),
            taken: ports.filter_map(|port| port.node_port?.try_into().ok()).chain(refused.keys().copied()).collect(),
            refusal: refused.values().max().map(|(_, refusal)| refusal.clone()),
        }
    }

    async fn prune(&self, paths: impl Iterator<Item = &Path> + Clone) -> Result<(), Error> {
        let objects = paths.clone().flat_map(|path| &path.objects);
        let wanted: BTreeMap<_, _> =
            objects.map(|(service, slice)| (service.name_any(), &slice.address_type)).collect();
        let is_kept =
            |name: &String| wanted.contains_key(name) || paths.clone().any(|path| path.kept.as_ref() == Some(name));
        for service in self.services.all().iter().filter(|service| !is_kept(&service.name_any())) {
            cluster::delete(&self.context.api::<Service>(), service).await?;
        }
        for slice in
            self.slices.all().iter().filter(|slice| wanted.get(&slice.name_any()) != Some(&&slice.address_type))
        {
            cluster::delete(&self.context.api::<EndpointSlice>(), slice).await?;
        }
        Ok(())
    }

    async fn apply(&self, host: &TailnetHost, path: &Path) -> Result<(), Error> {
        let context = self.context;
        for (service, slice) in &path.objects {
            let applied = apply(&context.api(), &self.services, service.clone()).await.map(drop);
            if let (Err(Error::Refused(refusal)), Some(port)) = (&applied, node_port_of(service)) {
                self.refused.lock().insert(port, (Instant::now(), refusal.clone()));
                return self
                    .report(
                        host,
                        Some(&Condition::no(Reason::NodePortRefused, format!("{refusal}; the next is being tried"))),
                    )
                    .await;
            }
            if let Err(Error::Refused(refusal)) = &applied {
                let advice = format!("{refusal}; correct the PeerRelay's spec.service, or the namespace's quota");
                return self.report(host, Some(&Condition::no(Reason::LoadBalancerRefused, advice))).await;
            }
            applied?;
            apply(&context.api(), &self.slices, slice.clone()).await?;
        }
        if host.spec.static_endpoints != path.endpoints {
            let mut host = host.clone();
            host.spec.static_endpoints.clone_from(&path.endpoints);
            return cluster::replace(&context.api(), &host).await.map(drop);
        }
        self.report(host, path.condition.as_ref()).await
    }

    async fn report(&self, host: &TailnetHost, condition: Option<&Condition>) -> Result<(), Error> {
        let set = |host: &mut TailnetHost| match (condition, &mut host.status) {
            (Some(condition), status) => conditions::set(
                &mut status.get_or_insert_default().conditions,
                DIRECT_PATH,
                condition,
                None,
                Timestamp::now(),
            ),
            (None, status) => status
                .iter_mut()
                .for_each(|status| status.conditions.retain(|condition| condition.type_ != DIRECT_PATH)),
        };
        cluster::update_status(&self.context.api(), host, set).await.map(drop)
    }
}
