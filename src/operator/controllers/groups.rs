//! ProxyGroups to their workloads and status.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::{Patch, PatchParams};
use kube::core::NamespaceResourceScope;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use super::tailnets::{TailnetStatus, TailnetStatuses};
use crate::cluster::{self, ActiveEvents, Cache, Error, Event, Object, Scope, apply};
use crate::crd::conditions::{self, AVAILABLE, CONTROL_PLANE_READY, Condition, KEYS_AVAILABLE, READY};
use crate::crd::{
    GroupDevice, GroupType, ProxyGroup, ProxyGroupStatus, ProxyReport, StoredIdentity, TailnetHost, names,
};
use crate::model::{Fault, Reason};
use crate::operator::context::Context;
use crate::plan::devices::removal;
use crate::plan::failover::lease_table::Member;
use crate::plan::status;
use crate::plan::workload::ports::{self, GroupPorts};
use crate::plan::workload::{self, Grants, Workload, class, eviction};
use crate::runtime::{Wake, reconcile};

/// The wait for a deleted group's proxies ends with time, which no watch signals.
const DELETION_POLL: Duration = Duration::from_secs(1);

struct Groups<'a> {
    context: &'a Context<'a>,
    accounts: Cache<ServiceAccount>,
    roles: Cache<Role>,
    bindings: Cache<RoleBinding>,
    leases: Cache<Lease>,
    budgets: Cache<PodDisruptionBudget>,
    sets: Cache<StatefulSet>,
}

pub async fn run(context: &Context<'_>, statuses: &TailnetStatuses) {
    fn ours<K: Object + Resource<Scope = NamespaceResourceScope>>(context: &Context) -> [Scope<K>; 1] {
        [Scope::namespace(&context.client, context.namespace()).labels(names::GROUP_LABEL)]
    }
    let ignore_renewals = |lease: &mut Lease| {
        lease.spec = None;
        true
    };
    let groups = Groups {
        context,
        accounts: Cache::of(ours(context)),
        roles: Cache::of(ours(context)),
        bindings: Cache::of(ours(context)),
        leases: Cache::filtered(ours(context), ignore_renewals),
        budgets: Cache::of(ours(context)),
        sets: Cache::of(ours(context)),
    };
    let Groups { accounts, roles, bindings, leases, budgets, sets, .. } = &groups;
    tokio::join!(
        accounts.listed(),
        roles.listed(),
        bindings.listed(),
        leases.listed(),
        budgets.listed(),
        sets.listed(),
        context.classes.listed()
    );
    let Context { hosts, identities, pods, .. } = context;
    let wake = Wake::on(&[
        &context.groups,
        &context.classes,
        hosts,
        identities,
        pods,
        statuses,
        accounts,
        roles,
        bindings,
        leases,
        budgets,
        sets,
    ]);
    let mut events = ActiveEvents::default();
    reconcile("groups", wake, context.settings.resync, async || {
        let (all, hosts, tailnets) = (context.groups.all(), hosts.all(), statuses.borrow().clone());
        events.update(&context.events, all.iter().flat_map(|group| warnings(group)));
        for kind in GroupType::ALL {
            let count = all.iter().filter(|group| group.spec.kind == kind).count();
            crate::operator::metrics::show(&context.metrics.groups.get_or_create(&[("type", kind.name())]), count);
        }
        let ports = ports::of_groups(&all, |group| context.class_of(group));
        let installation = &context.settings.policy.control_server;
        let report_for =
            |group: &ProxyGroup| tailnets.get(&group.spec.control_server.as_ref().unwrap_or(installation).tailnet());
        // A group waits for its tailnet's first report, since its pods need the CA from there.
        cluster::each(
            all.iter().filter_map(|group| {
                Some(groups.sync(group, &hosts, report_for(group)?, *ports.get(&group.name_any())?))
            }),
        )
        .await
        .map(|()| all.iter().any(|group| group.is_being_deleted()).then_some(DELETION_POLL))
    })
    .await;
}

/// Events for the conditions that last until the user acts.
fn warnings(group: &ProxyGroup) -> impl Iterator<Item = Event> {
    let get = |kind| conditions::get(&group.status.as_ref()?.conditions, kind);
    let is_about_pods = |ready: &Condition| {
        use Reason::{ImpersonationNotAllowed, ProxyClassInvalid, ProxyClassNotFound, WorkloadFailed};
        matches!(ready.reason, WorkloadFailed | ProxyClassNotFound | ProxyClassInvalid | ImpersonationNotAllowed)
    };
    let failing = [get(READY).filter(is_about_pods), get(CONTROL_PLANE_READY).filter(|control| !control.is_true)];
    failing.into_iter().flatten().map(|condition| Event::warning(group, condition.reason, condition.message))
}

impl Groups<'_> {
    async fn sync(
        &self,
        group: &ProxyGroup,
        hosts: &[Arc<TailnetHost>],
        tailnet: &TailnetStatus,
        ports: GroupPorts,
    ) -> Result<(), Error> {
        let (context, name) = (self.context, group.name_any());
        let api = Api::all(context.client.clone());
        let mut members: Vec<_> = hosts.iter().map(AsRef::as_ref).filter(|host| host.spec.group == name).collect();
        let delays =
            |host: &&TailnetHost| removal::delays_group_deletion(host, context.deadline_of(host), Timestamp::now());
        if group.is_being_deleted() && !members.iter().any(delays) {
            context.metrics.forget(&name);
            return set_finalizer(&api, group, false).await;
        }
        context.metrics.add_group(&name);
        // A group that is going keeps its pods as they are, for the hosts that they must stop or log out.
        let applied = if group.is_being_deleted() {
            Ok(None)
        } else {
            set_finalizer(&api, group, true).await?;
            self.apply_workload(group, hosts, tailnet, ports).await
        };
        let fault = match &applied {
            Ok(fault) => fault.clone(),
            Err(Error::Refused(refusal)) => Some(Fault::new(Reason::WorkloadFailed, refusal)),
            Err(_) => return applied.map(drop),
        };
        members.retain(|host| host.is_claimed() || group.is_being_deleted());
        members.sort_by_key(|host| &host.metadata.name);
        let status = self.status(group, tailnet, &members, fault.as_ref());
        let status = ProxyGroupStatus { wireguard_ports: ports.wireguard, host_network_port: ports.http, ..status };
        // A status for an older spec would undo its observedGeneration.
        let change = |live: &mut ProxyGroup| {
            if live.metadata.generation == group.metadata.generation {
                live.status = Some(ProxyGroupStatus { egress_routes: live.egress_routes().to_vec(), ..status.clone() });
            }
        };
        cluster::update_status(&api, group, change).await.and(applied).map(drop)
    }

    /// A fault leaves the running pods as they are.
    async fn apply_workload(
        &self,
        group: &ProxyGroup,
        hosts: &[Arc<TailnetHost>],
        tailnet: &TailnetStatus,
        ports: GroupPorts,
    ) -> Result<Option<Fault>, Error> {
        let (context, name) = (self.context, group.name_any());
        let workload = Workload { group, namespace: context.namespace(), ports };
        let is_mine = |labels: &BTreeMap<String, String>| labels.get(names::GROUP_LABEL) == Some(&name);

        // A surplus replica keeps its Lease while it drains.
        let pods = context.pods.all().into_iter().filter(|pod| is_mine(pod.labels())).map(|pod| pod.name_any());
        let replicas: BTreeSet<_> =
            (0..group.spec.replicas).map(|ordinal| names::replica(&name, ordinal)).chain(pods).collect();
        let mut grants = Grants { leases: replicas.clone(), ..Grants::default() };
        for host in hosts {
            if host.spec.group == name {
                grants.identities.extend(context.identity_of(host).map(|secret| secret.name_any()));
            }
            // The group that a host has left must still be able to let go of it.
            if host.spec.group == name || host.holder().is_some_and(|holder| holder.group == name) {
                grants.hosts.insert(host.name_any());
            }
        }
        apply(&context.api(), &self.accounts, workload.service_account()).await?;
        apply(&context.api(), &self.roles, workload.role(grants)).await?;
        apply(&context.api(), &self.bindings, workload.role_binding()).await?;
        for replica in &replicas {
            apply(&context.api(), &self.leases, workload.lease(replica)).await?;
        }
        for lease in
            self.leases.all().iter().filter(|lease| is_mine(lease.labels()) && !replicas.contains(&lease.name_any()))
        {
            cluster::delete(&context.api::<Lease>(), lease).await?;
        }
        let replicas: Vec<_> =
            self.leases.all().iter().map(|lease| Member::read(lease)).filter(|member| member.group == name).collect();
        let members = hosts.iter().map(AsRef::as_ref).filter(|host| host.spec.group == name);
        let identity_of =
            |host: &TailnetHost| StoredIdentity::read(context.identity_of(host).as_deref()).present().cloned();
        let budget = workload.disruption_budget(eviction::blocks_evictions(&replicas, members, identity_of));
        apply(&context.api(), &self.budgets, budget).await?;

        let server = group.spec.control_server.as_ref().unwrap_or(&context.settings.policy.control_server);
        // While the credentials are away the pods keep their CA, so that replacing the Secret restarts none.
        let running = self.sets.get(Some(context.namespace()), &names::workload(&name));
        let ca = if tailnet.has_secret { tailnet.ca.as_deref() } else { running.as_deref().and_then(workload::ca_in) };
        match self.shaped(group, workload.stateful_set(&context.settings.proxy, &server.login_server, ca)) {
            Ok(set) => apply(&context.api(), &self.sets, set).await.map(|()| None),
            Err(fault) => Ok(Some(fault)),
        }
    }

    /// Applies the group's class, if the group may run at all.
    fn shaped(&self, group: &ProxyGroup, set: StatefulSet) -> Result<StatefulSet, Fault> {
        let settings = self.context.settings;
        if group.impersonates() && !settings.allow_impersonation {
            let advice = "auth mode impersonates its callers; set the value apiServerProxy.allowImpersonation, or use mode noauth";
            return Err(Fault::new(Reason::ImpersonationNotAllowed, advice));
        }
        Ok(match self.context.class_of(group)? {
            Some(class) => class::shape(set, &class),
            None => set,
        })
    }

    fn status(
        &self,
        group: &ProxyGroup,
        tailnet: &TailnetStatus,
        members: &[&TailnetHost],
        fault: Option<&Fault>,
    ) -> ProxyGroupStatus {
        let name = group.name_any();
        let set = self.sets.get(Some(self.context.namespace()), &names::workload(&name));
        let counts = set.as_ref().and_then(|set| set.status.clone()).unwrap_or_default();
        let mut conditions = group.status.clone().unwrap_or_default().conditions;
        let control = tailnet.health.clone().or_else(|| conditions::get(&conditions, CONTROL_PLANE_READY));
        let keys = match tailnet.next_keys.get(&name) {
            Some(time) => Condition::no(
                Reason::RateLimited,
                format!("the next key may be issued at {}", conditions::spell(*time)),
            ),
            None => Condition::yes(Reason::NoneWaiting, "no host is waiting for a key"),
        };
        let ready = status::of_group(group, fault.map_or(Ok(set.as_deref()), Err), control.as_ref(), members);
        let available = match counts.ready_replicas.unwrap_or(0) {
            0 => Condition::no(Reason::NoReplica, "no replica is ready"),
            _ => Condition::yes(Reason::Available, "at least one replica is ready"),
        };
        for (kind, condition) in [
            (READY, Some(ready)),
            (AVAILABLE, Some(available)),
            (CONTROL_PLANE_READY, control),
            (KEYS_AVAILABLE, Some(keys)),
        ] {
            if let Some(condition) = condition {
                conditions::set(&mut conditions, kind, &condition, group.metadata.generation, Timestamp::now());
            }
        }
        let device = |report: &ProxyReport| {
            Some(GroupDevice { hostname: report.dns_name.clone()?, tailnet_ips: report.addresses.clone() })
        };
        let devices: Vec<_> = members.iter().filter_map(|host| device(host.report()?)).collect();
        ProxyGroupStatus {
            url: group.api_server().and(devices.first()).map(|device| format!("https://{}", device.hostname)),
            devices,
            observed_generation: group.metadata.generation,
            namespace: self.context.namespace().to_owned(),
            replicas: counts.replicas,
            ready_replicas: counts.ready_replicas.unwrap_or(0),
            hosts: members.len().try_into().unwrap_or(u32::MAX),
            conditions,
            ..ProxyGroupStatus::default()
        }
    }
}

/// A patch, so that the operator takes over no field of the user's spec.
pub async fn set_finalizer(api: &Api<ProxyGroup>, group: &ProxyGroup, wanted: bool) -> Result<(), Error> {
    let (ours, mut finalizers): (Vec<_>, Vec<_>) =
        group.finalizers().iter().map(String::as_str).partition(|name| *name == names::GROUP_FINALIZER);
    if ours.is_empty() != wanted {
        return Ok(());
    }
    finalizers.extend(wanted.then_some(names::GROUP_FINALIZER));
    let patch = json!({"metadata": {"resourceVersion": group.resource_version(), "finalizers": finalizers}});
    cluster::call(api.patch(&group.name_any(), &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
}
