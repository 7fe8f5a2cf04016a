//! The workload and the status of each ProxyGroup.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Secret, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::{Patch, PatchParams};
use kube::core::NamespaceResourceScope;
use kube::{Api, Resource, ResourceExt};
use parking_lot::Mutex;
use rcgen::KeyPair;
use serde_json::json;

use crate::cluster::{self, ActiveEvents, Cache, Error, Event, Object, Scope, apply};
use crate::crd::conditions::Condition;
use crate::crd::signing_keys::{self, SigningKeys};
use crate::crd::{GroupType, ProxyClass, ProxyGroup, ProxyGroupStatus, StoredIdentity, TailnetHost, names};
use crate::model::{Fault, Reason};
use crate::operator::caches::{Caches, class_of, identity_of};
use crate::operator::context::Context;
use crate::operator::metrics::set_gauge;
use crate::operator::results::{Results, TailnetStatus};
use crate::plan::devices::removal;
use crate::plan::failover::lease_table::Member;
use crate::plan::status::group::{self as group_status, GroupFacts};
use crate::plan::workload::ports::{self, GroupPorts};
use crate::plan::workload::{self, Grants, Workload, class, eviction};
use crate::runtime::{Wake, reconcile};

/// How often to run again while waiting for a timer, which no watch signals.
const POLL: Duration = Duration::from_secs(1);
/// How long to delay a change to a group's list of hosts, so that one write covers several changes.
const HOST_LIST_DELAY: Duration = Duration::from_secs(2);

struct Groups<'a> {
    context: &'a Context<'a>,
    classes: &'a Cache<ProxyClass>,
    identities: &'a Cache<Secret>,
    accounts: Cache<ServiceAccount>,
    /// The ACME accounts, the signing keys, and the certificates of Tailscale Services.
    secrets: Cache<Secret>,
    roles: Cache<Role>,
    bindings: Cache<RoleBinding>,
    leases: Cache<Lease>,
    budgets: Cache<PodDisruptionBudget>,
    sets: Cache<StatefulSet>,
    operator: Cache<Deployment>,
    /// Since when each group's list of hosts has been out of date.
    outdated_since: Mutex<HashMap<String, Instant>>,
}

/// The objects that belong to one group.
#[derive(Default)]
struct Objects {
    /// Includes hosts that have moved to another group, while a replica of this group still holds them.
    hosts: Vec<Arc<TailnetHost>>,
    pods: Vec<Arc<Pod>>,
    leases: Vec<Arc<Lease>>,
}

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    fn labelled<K: Object + Resource<Scope = NamespaceResourceScope>>(context: &Context) -> [Scope<K>; 1] {
        [Scope::namespace(&context.client, context.namespace()).labels(names::GROUP_LABEL)]
    }
    let ignore_renewals = |lease: &mut Lease| {
        lease.spec = None;
        true
    };
    let mut wake = Wake::on(&[&results.tailnets]);
    let groups = caches.groups.subscribe(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;
    let pods = caches.pods.subscribe(&mut wake).await;
    let controller = Groups {
        context,
        classes: caches.classes.subscribe(&mut wake).await,
        identities: caches.identities.subscribe(&mut wake).await,
        accounts: Cache::of(labelled(context)).subscribed(&mut wake).await,
        secrets: Cache::of(labelled(context)).subscribed(&mut wake).await,
        roles: Cache::of(labelled(context)).subscribed(&mut wake).await,
        bindings: Cache::of(labelled(context)).subscribed(&mut wake).await,
        leases: Cache::filtered(labelled(context), ignore_renewals).subscribed(&mut wake).await,
        budgets: Cache::of(labelled(context)).subscribed(&mut wake).await,
        sets: Cache::of(labelled(context)).subscribed(&mut wake).await,
        operator: Cache::of([Scope::namespace(&context.client, context.namespace()).named(names::OPERATOR)]),
        outdated_since: Mutex::default(),
    };
    // The groups do not wait for this cache, so that they still run under a Role that does not allow it.
    wake.add(&controller.operator);

    let mut events = ActiveEvents::default();
    reconcile("groups", wake, context.settings.resync, async || {
        let (all, tailnets) = (groups.all(), results.tailnets.borrow().clone());
        let warnings = all.iter().flat_map(|group| {
            group_status::warnings(group).map(|condition| Event::warning(&**group, condition.reason, condition.message))
        });
        events.update(&context.events, warnings);
        for kind in GroupType::ALL {
            let count = all.iter().filter(|group| group.spec.kind == kind).count();
            set_gauge(&context.metrics.groups.get_or_create(&[("type", kind.name())]), count);
        }
        controller.outdated_since.lock().retain(|name, _| groups.get(None, name).is_some());

        let ports = ports::of_groups(&all, |group| class_of(controller.classes, group, context.settings));
        let mut objects = by_group(hosts.all(), pods.all(), controller.leases.all());
        let syncs = all.iter().filter_map(|group| {
            let server = group.spec.control_server.as_ref().unwrap_or(&context.settings.policy.control_server);
            // A group waits for its tailnet's first status, since its pods need the CA from there.
            let (name, tailnet) = (group.name_any(), tailnets.get(&server.tailnet())?);
            Some(controller.sync(group, objects.remove(&name).unwrap_or_default(), tailnet, *ports.get(&name)?))
        });
        cluster::each(syncs).await?;
        let is_waiting =
            all.iter().any(|group| group.is_being_deleted()) || !controller.outdated_since.lock().is_empty();
        Ok::<_, Error>(is_waiting.then_some(POLL))
    })
    .await;
}

fn by_group(hosts: Vec<Arc<TailnetHost>>, pods: Vec<Arc<Pod>>, leases: Vec<Arc<Lease>>) -> BTreeMap<String, Objects> {
    let label = |labels: &BTreeMap<String, String>| labels.get(names::GROUP_LABEL).cloned().unwrap_or_default();
    let mut groups = BTreeMap::<String, Objects>::new();
    for host in hosts {
        if let Some(holder) = host.holder().filter(|holder| holder.group != host.spec.group) {
            groups.entry(holder.group.clone()).or_default().hosts.push(Arc::clone(&host));
        }
        groups.entry(host.spec.group.clone()).or_default().hosts.push(host);
    }
    for pod in pods {
        groups.entry(label(pod.labels())).or_default().pods.push(pod);
    }
    // A proxy can change its Lease's labels, but not its name.
    for lease in leases {
        groups.entry(Member::read(&lease).group).or_default().leases.push(lease);
    }
    groups
}

impl Groups<'_> {
    async fn sync(
        &self,
        group: &ProxyGroup,
        objects: Objects,
        tailnet: &TailnetStatus,
        ports: GroupPorts,
    ) -> Result<(), Error> {
        let (context, name, now) = (self.context, group.name_any(), Timestamp::now());
        let api = Api::all(context.client.clone());
        let group_hosts: Vec<_> =
            objects.hosts.iter().map(AsRef::as_ref).filter(|host| host.spec.group == name).collect();
        let needs_pods = |host: &&TailnetHost| {
            let deadline = removal::deadline(host, &context.retention, Some(group));
            removal::delays_group_deletion(host, deadline, now)
        };
        if group.is_being_deleted() && !group_hosts.iter().any(needs_pods) {
            context.metrics.remove_group(&name);
            return set_finalizer(&api, group, false).await;
        }
        context.metrics.add_group(&name);
        // A group that is being deleted keeps its pods as they are, since they must still stop or log out its hosts.
        let applied = if group.is_being_deleted() {
            Ok(None)
        } else {
            set_finalizer(&api, group, true).await?;
            self.apply_workload(group, &objects, &group_hosts, tailnet, ports).await
        };
        let fault = match &applied {
            Ok(fault) => fault.clone(),
            Err(Error::Refused(refusal)) => Some(Fault::new(Reason::WorkloadFailed, refusal)),
            Err(_) => return applied.map(drop),
        };
        let services = tailnet.services.as_ref().filter(|_| group.publishes_services()).map(Condition::from);
        let status = group_status::plan(&GroupFacts {
            group,
            namespace: context.namespace(),
            operator: self.operator.get(Some(context.namespace()), names::OPERATOR).as_deref(),
            stateful_set: self.sets.get(Some(context.namespace()), &names::workload(&name)).as_deref(),
            fault: fault.as_ref(),
            group_hosts: &group_hosts,
            ports,
            control: tailnet
                .health
                .as_ref()
                .map(|health| services.as_ref().filter(|_| health.is_true).unwrap_or(health)),
            next_key: tailnet.next_keys.get(&name).copied(),
            now,
        });
        self.write_status(&api, group, status).await.and(applied).map(drop)
    }

    /// The fault says why the pods are not up to date. Unless it is `RollingOut`, they stay unchanged.
    async fn apply_workload(
        &self,
        group: &ProxyGroup,
        objects: &Objects,
        group_hosts: &[&TailnetHost],
        tailnet: &TailnetStatus,
        ports: GroupPorts,
    ) -> Result<Option<Fault>, Error> {
        let (context, settings) = (self.context, self.context.settings);
        let workload = Workload { group, namespace: context.namespace(), ports };
        let secret_of = |host: &TailnetHost| identity_of(self.identities, host);
        let grants = Grants::of(group, &objects.hosts, &objects.pods, |host| secret_of(host).is_some());
        self.rotate_signing_keys(&workload).await?;
        apply(&context.api(), &self.accounts, workload.service_account()).await?;
        apply(&context.api(), &self.roles, workload.role(grants.clone())).await?;
        apply(&context.api(), &self.bindings, workload.role_binding()).await?;
        for replica in &grants.leases {
            apply(&context.api(), &self.leases, workload.lease(replica)).await?;
        }
        if workload::needs_acme_account(&objects.hosts) {
            self.create_acme_account(&workload).await?;
        }
        let is_missing = |secret: &Secret| self.secrets.get(Some(context.namespace()), &secret.name_any()).is_none();
        let certificates = group_hosts.iter().filter(|host| workload::needs_service_certificate(host));
        for secret in certificates.map(|host| workload.service_certificate(host)).filter(is_missing) {
            cluster::create(&context.api(), &secret).await?;
        }
        let (current, surplus): (Vec<_>, Vec<_>) =
            objects.leases.iter().partition(|lease| grants.leases.contains(&lease.name_any()));
        for lease in surplus {
            cluster::delete(&context.api::<Lease>(), lease).await?;
        }
        let replicas: Vec<_> = current.into_iter().map(|lease| Member::read(lease)).collect();
        let stored = |host: &TailnetHost| StoredIdentity::read(secret_of(host).as_deref()).present().cloned();
        let blocks_evictions = eviction::blocks_evictions(&replicas, group_hosts.iter().copied(), stored);
        apply(&context.api(), &self.budgets, workload.disruption_budget(blocks_evictions)).await?;

        if group.impersonates() && !settings.allow_impersonation {
            let advice = "auth mode impersonates its callers; set the Helm value apiServerProxy.allowImpersonation, or use mode noauth";
            return Ok(Some(Fault::new(Reason::ImpersonationNotAllowed, advice)));
        }
        let server = group.spec.control_server.as_ref().unwrap_or(&settings.policy.control_server);
        // While the credentials Secret is missing, the pods keep their CA. So replacing the Secret restarts no pod.
        let running = self.sets.get(Some(context.namespace()), &names::workload(&group.name_any()));
        let ca = if tailnet.has_secret { tailnet.ca.as_deref() } else { running.as_deref().and_then(workload::ca_in) };
        let set = workload.stateful_set(&settings.proxy, &server.login_server, ca);
        let set = match class_of(self.classes, group, settings) {
            Ok(Some(class)) => class::with_class(set, &class),
            Ok(None) => set,
            Err(fault) => return Ok(Some(fault)),
        };
        let rolling_out = Some(group_status::rolling_out(group));
        let Some(account) = self.accounts.get(Some(context.namespace()), &names::workload(&group.name_any())) else {
            return Ok(rolling_out);
        };
        let has_changed = apply(&context.api(), &self.sets, workload::with_account(set, &account)).await?;
        Ok(rolling_out.filter(|_| has_changed))
    }

    async fn rotate_signing_keys(&self, workload: &Workload<'_>) -> Result<(), Error> {
        let empty = workload.signing_keys();
        let mut secret =
            self.secrets.get(Some(workload.namespace), &empty.name_any()).map_or(empty, Arc::unwrap_or_clone);
        let (kept, due) = SigningKeys::read(&secret).rotation(Timestamp::now());
        let keys = secret.data.get_or_insert_default();
        if keys.len() == kept.len() && due.is_none() {
            return Ok(());
        }
        keys.retain(|name, _| kept.contains(name));
        if let Some(name) = due {
            let key = signing_keys::generate()
                .map_err(|error| Error::Unavailable(format!("making a signing key: {error}")))?;
            keys.insert(name, key);
        }
        cluster::store(&self.context.api(), &secret).await.map(drop)
    }

    async fn create_acme_account(&self, workload: &Workload<'_>) -> Result<(), Error> {
        if self.secrets.get(Some(workload.namespace), &names::acme_account(&workload.group.name_any())).is_some() {
            return Ok(());
        }
        let key = KeyPair::generate().map_err(|error| Error::Unavailable(format!("making an ACME key: {error}")))?;
        cluster::create(&self.context.api(), &workload.acme_account(key.serialize_pem())).await.map(drop)
    }

    async fn write_status(
        &self,
        api: &Api<ProxyGroup>,
        group: &ProxyGroup,
        status: ProxyGroupStatus,
    ) -> Result<(), Error> {
        if group_status::only_the_hosts_differ(group, &status) {
            let since = *self.outdated_since.lock().entry(group.name_any()).or_insert_with(Instant::now);
            if since.elapsed() < HOST_LIST_DELAY {
                return Ok(());
            }
        }
        self.outdated_since.lock().remove(&group.name_any());
        // A status for an older spec would undo its observedGeneration. The egress controller owns the egress routes.
        let change = |live: &mut ProxyGroup| {
            if live.metadata.generation == group.metadata.generation {
                live.status = Some(ProxyGroupStatus { egress_routes: live.egress_routes().to_vec(), ..status.clone() });
            }
        };
        cluster::update_status(api, group, change).await.map(drop)
    }
}

/// Uses a patch, so that the operator does not become the field manager of anything in the user's spec.
pub async fn set_finalizer(api: &Api<ProxyGroup>, group: &ProxyGroup, wanted: bool) -> Result<(), Error> {
    let (ours, mut finalizers): (Vec<_>, Vec<_>) =
        group.finalizers().iter().map(String::as_str).partition(|name| *name == names::GROUP_FINALIZER);
    let has_ours = !ours.is_empty();
    if has_ours == wanted {
        return Ok(());
    }
    finalizers.extend(wanted.then_some(names::GROUP_FINALIZER));
    let patch = json!({"metadata": {"resourceVersion": group.resource_version(), "finalizers": finalizers}});
    cluster::call(api.patch(&group.name_any(), &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
}
