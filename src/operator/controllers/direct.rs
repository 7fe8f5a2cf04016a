//! The hosts' NodePorts and static endpoints, and their condition DirectPath.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::cluster::{self, ActiveEvents, Cache, Error, Event, Scope, apply};
use crate::crd::conditions::{self, Condition, DIRECT_PATH};
use crate::crd::{TailnetHost, names};
use crate::model::Reason;
use crate::operator::context::{Context, by_name};
use crate::plan::direct::{self, Path, Snapshot, node_port_of};
use crate::runtime::{Wake, reconcile};

/// How long a NodePort that the API server refused is not asked for again.
const REFUSAL_MEMORY: Duration = Duration::from_mins(5);

struct Paths<'a> {
    context: &'a Context<'a>,
    services: Cache<Service>,
    slices: Cache<EndpointSlice>,
    /// A port may be outside the cluster's range, or be held by a Service that the operator cannot see.
    refused: Mutex<BTreeMap<u16, (Instant, String)>>,
}

pub async fn run(context: &Context<'_>) {
    let (client, namespace) = (&context.client, context.namespace());
    let paths = Paths {
        context,
        services: Cache::of([Scope::namespace(client, namespace).labels(names::DIRECT_LABEL)]),
        slices: Cache::of([Scope::namespace(client, namespace).labels(names::DIRECT_LABEL)]),
        refused: Mutex::default(),
    };
    let Context { hosts, groups, classes, nodes, pods, services, .. } = context;
    tokio::join!(paths.services.listed(), paths.slices.listed(), classes.listed(), nodes.listed(), services.listed());
    let wake = Wake::on(&[&paths.services, &paths.slices, hosts, groups, classes, nodes, pods, services]);
    let mut events = ActiveEvents::default();
    reconcile("direct paths", wake, context.settings.resync, async || {
        let mut snapshot = paths.snapshot();
        let planned: Vec<_> =
            by_name(hosts).into_values().map(|host| (direct::plan(&host, &mut snapshot), host)).collect();
        let troubled = planned
            .iter()
            .filter_map(|(path, host)| Some((host, path.condition.as_ref().filter(|condition| !condition.is_true)?)));
        events.update(
            &context.events,
            troubled.map(|(host, condition)| Event::warning(&**host, condition.reason, &condition.message)),
        );
        let refusals = paths.refused.lock().len();
        let pruned = paths.prune(planned.iter().filter_map(|(path, _)| path.objects.as_ref())).await;
        pruned.and(cluster::each(planned.iter().map(|(path, host)| paths.apply(host, path))).await)?;
        Ok::<_, Error>((paths.refused.lock().len() > refusals).then_some(Duration::from_secs(1)))
    })
    .await;
}

impl Paths<'_> {
    fn snapshot(&self) -> Snapshot {
        let (context, mut refused) = (self.context, self.refused.lock());
        refused.retain(|_, (time, _)| time.elapsed() < REFUSAL_MEMORY);
        let (groups, all_services) = (by_name(&context.groups), [context.services.all(), self.services.all()].concat());
        let ports = all_services.iter().filter_map(|service| service.spec.as_ref()?.ports.as_ref()).flatten();
        Snapshot {
            class_of: groups.iter().map(|(name, group)| (name.clone(), context.class_of(group))).collect(),
            groups,
            classes: context.classes.all(),
            nodes: context.nodes.all(),
            pods: by_name(&context.pods),
            services: by_name(&self.services),
            taken: ports.filter_map(|port| port.node_port?.try_into().ok()).chain(refused.keys().copied()).collect(),
            refusal: refused.values().max().map(|(_, refusal)| refusal.clone()),
        }
    }

    async fn prune(&self, wanted: impl Iterator<Item = &(Service, EndpointSlice)>) -> Result<(), Error> {
        let wanted: BTreeSet<_> =
            wanted.map(|(service, slice)| (service.name_any(), slice.address_type.clone())).collect();
        for service in
            self.services.all().iter().filter(|service| !wanted.iter().any(|(name, _)| *name == service.name_any()))
        {
            cluster::delete(&self.context.api::<Service>(), service).await?;
        }
        for slice in
            self.slices.all().iter().filter(|slice| !wanted.contains(&(slice.name_any(), slice.address_type.clone())))
        {
            cluster::delete(&self.context.api::<EndpointSlice>(), slice).await?;
        }
        Ok(())
    }

    async fn apply(&self, host: &TailnetHost, path: &Path) -> Result<(), Error> {
        let context = self.context;
        if let Some((service, slice)) = &path.objects {
            let applied = apply(&context.api(), &self.services, service.clone()).await;
            if let (Err(Error::Refused(refusal)), Some(port)) = (&applied, node_port_of(service)) {
                self.refused.lock().insert(port, (Instant::now(), refusal.clone()));
                return self
                    .report(
                        host,
                        Some(&Condition::no(Reason::NodePortRefused, format!("{refusal}; the next is being tried"))),
                    )
                    .await;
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
