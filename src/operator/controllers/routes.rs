//! Turns ConfigMaps, Services, Ingresses, Gateways and Connectors into TailnetHosts. Each pass plans from all
//! objects, so a deletion needs no event and no finalizer, and a restart loses nothing.

mod writes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use self::writes::HostWrites;
use crate::cluster::{self, ActiveEvents, Cache, Error, Event, Scope};
use crate::crd::{Connector, Identity, StoredIdentity, TailnetHost, TailnetHostSpec, names};
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::operator::metrics::set_gauge;
use crate::operator::results::{PlannedConnector, Results, RoutesResult};
use crate::operator::secrets::Secrets;
use crate::operator::service_network::Discovery;
use crate::plan::inputs::{Inputs, Planned};
use crate::plan::routes::connectors::NodeNetwork;
use crate::plan::routes::{Plan, Snapshot, certificates};
use crate::runtime::{Wake, reconcile};

/// When to plan again for a new backend, whose endpoints may have changed during the pass, or after a failed write.
const RECHECK: Duration = Duration::from_secs(1);

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::default();
    let sources = caches.subscribe_to_inputs(&mut wake).await;
    let identities = caches.identities.subscribe(&mut wake).await;
    let nodes = caches.nodes.subscribe(&mut wake).await;
    let classes = caches.classes.subscribe(&mut wake).await;

    let leases = Scope::namespace(&context.client, context.namespace()).labels(names::GROUP_LABEL);
    let leases = Cache::filtered([leases], ignore_renewals).subscribed(&mut wake).await;

    let settings = context.settings.for_routes();
    let mut secrets = Secrets::subscribe(context, &mut wake).await;
    let mut events = ActiveEvents::default();
    let mut writes = HostWrites::default();
    let mut known = Vec::new();
    let mut discovery = Discovery::default();
    reconcile("routes", wake, context.settings.resync, async || {
        let network = discovery.network(context, sources.connectors.all().iter().map(AsRef::as_ref)).await;
        let identities = identities.all().iter().map(|secret| secret.metadata.clone()).collect();
        let nodes = NodeNetwork::new(&nodes.all(), &context.settings.pod_ranges);
        let mut inputs = Inputs { network, nodes, leases: leases.all(), ..sources.read(identities) };
        // No route depends on a ProxyClass, but one that cannot be read is reported with the rest.
        classes.read(&mut inputs.unread);
        let Planned { mut plan, snapshot, backends } = inputs.plan(&settings, Timestamp::now());
        let with_hand_written_slices =
            backends.iter().filter(|service| snapshot.catalog.has_hand_written_slice(service)).cloned().collect();
        let failures = writes.failures();
        inputs.report_unwritten(&mut plan, &failures, &settings);
        let (Plan { mut hosts, problems, notes, granted, gateway_api }, again) =
            (plan, sources.follow(backends).then_some(RECHECK));
        let facts = certificates::CertificatePlanner {
            namespace: context.namespace(),
            groups: &snapshot.groups,
            now: Timestamp::now(),
        };
        // The copies come first, since a proxy reads one as soon as its host names it.
        let written = secrets.assign(&facts, &mut hosts).await;

        let unread = inputs.unread_faults();
        set_gauge(&context.metrics.problems, problems.len() + unread.len());
        context.metrics.namespace_problems.clear();
        let of_unread = unread.iter().map(|(about, _)| about.namespace.as_deref().unwrap_or_default());
        for owner in problems.iter().map(|problem| problem.source.namespace.as_str()).chain(of_unread) {
            let owner = if owner.is_empty() { context.namespace() } else { owner };
            context.metrics.namespace_problems.get_or_create(&[("owner", owner.to_owned())]).inc();
        }
        let unread = unread.into_iter().map(|(about, fault)| Event::of_fault(about, fault));
        events.update(&context.events, unread.chain(Event::of_problems(&problems)).chain(Event::of_good_news(&notes)));
        let is_removed = |spec: &TailnetHostSpec| spec.unclaimed_since.is_some() && spec.kept_because.is_none();
        let removed = hosts.iter().filter(|(_, spec)| is_removed(spec)).map(|(name, _)| name.clone()).collect();
        let connectors = inputs.connectors.iter().filter_map(|one| Some((one.uid()?, planned(one, &hosts)))).collect();
        let outcome = Some(Arc::new(RoutesResult {
            granted,
            problems,
            gateway_api,
            connectors,
            peer_relays: inputs
                .peer_relays
                .iter()
                .filter_map(|one| Some((one.uid()?, one.metadata.generation)))
                .collect(),
            removed,
            with_hand_written_slices,
        }));
        results.routes.send_if_modified(|current| std::mem::replace(current, outcome) != *current);
        let restored = restore_deleted(context, &known, &hosts, &snapshot).await;
        if restored.is_ok() {
            known = snapshot.hosts.values().cloned().collect();
        }
        let hosts_written = writes.write(&context.api(), hosts, &snapshot.hosts, &inputs.unread).await;
        // The sources learn of a new failure, or of its end, in the next pass.
        let again = again.or((writes.failures() != failures).then_some(RECHECK));
        hosts_written.and(restored).and(written).map(|()| again)
    })
    .await;
}

/// Only the fact that a Lease was ever renewed matters.
fn ignore_renewals(lease: &mut Lease) -> bool {
    if let Some(time) = lease.spec.as_mut().and_then(|spec| spec.renew_time.as_mut()) {
        time.0 = Timestamp::UNIX_EPOCH;
    }
    true
}

fn planned(connector: &Connector, hosts: &BTreeMap<String, TailnetHostSpec>) -> PlannedConnector {
    let mut routers = hosts.iter().filter_map(|(name, spec)| Some((name, spec.role().router()?)));
    let host = routers.find(|(_, router)| connector.metadata.name.as_ref() == Some(&router.connector));
    let host = host.map(|(name, router)| (name.clone(), router.clone()));
    PlannedConnector { generation: connector.metadata.generation, host }
}

/// Recreates an unclaimed host that someone deleted, because nothing else would clean up its device and identity.
/// `known` has the hosts of the last pass, in which the host may still have been claimed.
async fn restore_deleted(
    context: &Context<'_>,
    known: &[Arc<TailnetHost>],
    planned: &BTreeMap<String, TailnetHostSpec>,
    snapshot: &Snapshot,
) -> Result<(), Error> {
    let is_orphaned = |name: &String| !planned.contains_key(name) && snapshot.identity_owners.contains_key(name);
    for host in known.iter().filter(|host| is_orphaned(&host.name_any())) {
        let name = host.name_any();
        // Read the live Secret, because the cache may not show its deletion yet.
        let secret = cluster::call(context.api::<Secret>().get_opt(&names::identity_secret(&name))).await?;
        let stored_key = StoredIdentity::read(secret.as_ref()).present().and_then(Identity::public_machine_key);
        if stored_key.is_some() && stored_key.as_deref() == host.machine_key() {
            let spec = host.unclaimed_spec(None, Timestamp::now());
            cluster::create(&context.api(), &TailnetHost::new(&name, spec)).await?;
        }
    }
    Ok(())
}
