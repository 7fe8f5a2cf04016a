//! Moves a device between the two operators. Each step can be repeated, and they never both run the device.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use kube::api::ListParams;
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use tokio::time::{Instant, sleep};

use super::Plan;
use crate::cli::installation::environment_of;
use crate::cli::live::Live;
use crate::cluster::{self, Object};
use crate::crd::conditions::{self, DEVICE_SYNCED, READY};
use crate::crd::{Identity, ProxyGroup, StoredIdentity, TailnetHost, names};
use crate::inspect::full_name;
use crate::migrate::adoption::{self, Device, Original};
use crate::migrate::{RANGES_WARNING, has_source_ranges};
use crate::model::{Reason, Tags};
use crate::plan::status::is_ready;

type Fallible<T = ()> = Result<T, Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_mins(3);
const POLL: Duration = Duration::from_millis(250);

pub struct Adoption {
    client: Client,
    live: Live,
    service: Service,
    original: Original,
    /// The official proxy's StatefulSet.
    workload: StatefulSet,
    secret: Secret,
    device: Device,
    /// The official operator's default tags, if they differ from the default group's tags.
    tags: Option<String>,
    /// The identity Secret that tailport already has for this host name.
    identity: Option<Secret>,
}

impl Adoption {
    pub async fn read(client: &Client, namespace: &str, name: &str) -> Fallible<Self> {
        let live = Live::find(client).await?;
        let service: Service = cluster::call(Api::namespaced(client.clone(), namespace).get(name)).await?;
        let original = Original::of(&service)?;
        let selected = ListParams::default().labels(&adoption::proxy_selector(&service));
        let workloads = cluster::call(Api::<StatefulSet>::all(client.clone()).list(&selected)).await?.items;
        let [workload] = <[_; 1]>::try_from(workloads).map_err(|_| "it does not have exactly one official proxy")?;
        let proxy_namespace = workload.namespace().unwrap_or_default();
        let secret: Secret =
            cluster::call(Api::namespaced(client.clone(), &proxy_namespace).get(&replica_of(&workload))).await?;
        let device = Device::of(&secret, namespace)?;

        let deployments =
            cluster::call(Api::<Deployment>::namespaced(client.clone(), &proxy_namespace).list(&ListParams::default()))
                .await?;
        let setting = |name| deployments.iter().find_map(|operator| environment_of(operator).remove(name));
        let has_no_class = service
            .spec
            .as_ref()
            .is_some_and(|spec| spec.type_.as_deref() == Some("LoadBalancer") && spec.load_balancer_class.is_none());
        if has_no_class && setting("OPERATOR_DEFAULT_LOAD_BALANCER").is_some_and(|value| value == "true") {
            return Err("the official operator would keep it, as the default load balancer; make it a ClusterIP".into());
        }
        let theirs = setting("PROXY_TAGS");
        let policy = &live.rules.policy;
        let is_default = |group: &&Arc<ProxyGroup>| group.name_any() == names::DEFAULT_GROUP;
        let ours = live.objects().groups.iter().find(is_default).map(|group| group.tags(&policy.default_tags));
        let tags = theirs.filter(|tags| tags.parse::<Tags>().ok() != ours);
        let identities = Api::namespaced(client.clone(), &policy.namespace);
        let identity = cluster::call(identities.get_opt(&names::identity_secret(device.hostname()))).await?;
        Ok(Self { client: client.clone(), live, service, original, workload, secret, device, tags, identity })
    }

    fn namespace(&self) -> &str {
        &self.live.rules.policy.namespace
    }

    fn host(&self) -> Option<Arc<TailnetHost>> {
        self.live.hosts.get(Some(self.namespace()), self.device.hostname())
    }

    /// The identity that tailport has for this host name, if it belongs to the same device.
    fn our_copy(&self) -> Option<Identity> {
        let stored = StoredIdentity::read(self.identity.as_ref());
        stored.present().filter(|ours| ours.usable_machine_key() == self.device.identity.usable_machine_key()).cloned()
    }

    fn identities(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), self.namespace())
    }

    async fn stored_identity(&self) -> Fallible<Option<Secret>> {
        Ok(cluster::call(self.identities().get_opt(&names::identity_secret(self.device.hostname()))).await?)
    }

    fn plan_with(&self, steps: Vec<String>, obstacles: Vec<String>) -> Plan {
        let Device { id, dns_name, addresses, .. } = &self.device;
        let (device_id, dns_name, addresses) = (id.clone(), dns_name.clone(), addresses.clone());
        Plan { service: full_name(&self.service), device_id, dns_name, addresses, steps, obstacles, done: false }
    }

    /// Uses the operator's own planner to check that tailport would serve the Service.
    pub fn plan(&self) -> Plan {
        let (hostname, mut service, mut objects) = (self.device.hostname(), self.service.clone(), self.live.objects());
        self.original.detach(&mut service);
        self.original.give_to_tailport(&mut service, hostname, self.tags.as_deref());
        objects.services.retain(|other| other.uid() != service.uid());
        objects.services.push(Arc::new(service));
        let (report, source) = (self.live.report(&objects), format!("Service {}", full_name(&self.service)));
        let routes: Vec<_> = report.routes.iter().filter(|row| row.source == source).collect();

        let problems =
            report.problems.iter().filter(|problem| problem.object == source && problem.reason != Reason::NoEndpoints);
        let mut obstacles: Vec<_> = problems.map(|problem| problem.message.clone()).collect();
        obstacles.dedup();
        let group = objects.groups.iter().find(|group| routes.iter().any(|row| row.group == group.name_any()));
        let is_up = |group: &&Arc<ProxyGroup>| {
            let ready = group.status.as_ref().and_then(|status| conditions::get(&status.conditions, READY));
            group.spec.replicas > 0 && ready.is_some_and(|condition| condition.is_true)
        };
        if obstacles.is_empty() && group.as_ref().is_none_or(|x| !is_up(x)) {
            obstacles.push("tailport is not ready to serve it; run tailport doctor".to_owned());
        }
        let control = &self.live.rules.policy.control_server;
        if !self.device.is_on(&control.login_server)
            || group.is_some_and(|group| group.other_tailnet(control).is_some())
        {
            obstacles
                .push("the device is on another control server than the default group; check loginServer".to_owned());
        }
        // After an undo, the host still exists for a moment after its identity is deleted.
        let host_stays = self.host().is_some_and(|host| !host.hands_device_over());
        if self.our_copy().is_none() && (self.identity.is_some() || host_stays) {
            obstacles.push(format!("tailport has another device for the host {hostname}; remove that host first"));
        }

        let ports: Vec<_> = routes.iter().map(|row| row.address.as_str()).collect();
        let tags = routes.first().map(|row| row.tags.join(", ")).unwrap_or_default();
        let retyped = if self.original.is_load_balancer() {
            " It is a ClusterIP meanwhile, and loses any NodePorts."
        } else {
            ""
        };
        let ranges = (self.original.is_load_balancer() && has_source_ranges(&self.service))
            .then(|| format!(" Note that {RANGES_WARNING}."));
        let steps = vec![
            format!("Take the official operator's annotations and finalizer off the Service.{retyped}"),
            format!(
                "Scale StatefulSet {} to 0, and wait for its pod to end. Open connections end.",
                full_name(&self.workload)
            ),
            format!(
                "Copy the identity to Secret {}/{}, and hide it from the official operator.",
                self.namespace(),
                names::identity_secret(hostname)
            ),
            format!(
                "Give the Service to tailport, which serves {} with the tags {tags}.{}",
                ports.join(", "),
                ranges.unwrap_or_default()
            ),
        ];
        self.plan_with(steps, obstacles)
    }

    pub async fn adopt(&self) -> Fallible {
        // If tailport already has the Service, detaching it again would put the device at risk.
        if !adoption::is_ours(&self.service) {
            wait("an earlier undo is over; run tailport doctor", async || {
                Ok(self.host().is_none_or(|host| !host.hands_device_over()))
            })
            .await?;
            self.edit(&self.service, |service| self.original.detach(service)).await?;
            self.stop_old_proxy().await?;
            let secret = self.edit(&self.secret, adoption::hide_device).await?;
            let identity = Device::of(&secret, &self.service.namespace().unwrap_or_default())?.identity;
            let ours = identity.to_secret(self.device.hostname(), self.stored_identity().await?.as_ref());
            cluster::store(&self.identities(), &ours).await?;
            let give = |service: &mut Service| {
                self.original.give_to_tailport(service, self.device.hostname(), self.tags.as_deref());
            };
            self.edit(&self.service, give).await?;
        }
        if let Some(host) = self.host() {
            self.edit(&*host, |host| host.annotations_mut().retain(|key, _| key != names::KEEP_DEVICE)).await?;
        }
        let is_serving = |host: &TailnetHost| {
            let synced = conditions::get(host.conditions(), DEVICE_SYNCED);
            host.is_ready()
                && synced.is_some_and(|condition| [Reason::Synced, Reason::Limited].contains(&condition.reason))
        };
        wait("the host serves; run tailport doctor", async || Ok(self.host().is_some_and(|host| is_serving(&host))))
            .await?;
        let machine_key = self.host().and_then(|host| Some(host.spec.key.as_ref()?.machine_key.clone()));
        if machine_key != self.device.identity.usable_machine_key() {
            return Err(
                "tailport could not use the device, and made another; are its credentials for the same tailnet?".into(),
            );
        }
        Ok(())
    }

    /// Scales to 0 on every poll, because the official operator may still act on an old version of the Service.
    async fn stop_old_proxy(&self) -> Fallible {
        wait("the official proxy has stopped", async || {
            let workload = self.edit(&self.workload, |set| set.spec.get_or_insert_default().replicas = Some(0)).await?;
            let is_seen =
                workload.status.is_some_and(|status| status.observed_generation == workload.metadata.generation);
            Ok(is_seen && self.old_pod().await?.is_none())
        })
        .await
    }

    async fn old_pod(&self) -> Fallible<Option<Pod>> {
        let pods = Api::namespaced(self.client.clone(), &self.workload.namespace().unwrap_or_default());
        Ok(cluster::call(pods.get_opt(&replica_of(&self.workload))).await?)
    }

    pub fn next_steps(&self) -> String {
        let (proxy_namespace, selector) =
            (self.workload.namespace().unwrap_or_default(), adoption::proxy_selector(&self.service));
        format!(
            "tailport serves {}. Change the Service's manifest to match, if you keep one.\n\
             When you are sure that you will not undo this, remove the old proxy and its copy of the keys:\n  \
             kubectl -n {proxy_namespace} delete statefulsets,services,secrets -l {selector}\n",
            self.device.dns_name
        )
    }

    pub fn plan_undo(&self) -> Plan {
        let steps = vec![
            format!(
                "Take all of tailport's annotations off the Service, and wait until the host {} is deleted. Its device stays.",
                self.device.hostname()
            ),
            format!("Put the identity back into Secret {}.", full_name(&self.secret)),
            "Give the Service back to the official operator as it was before, and wait for its proxy.".to_owned(),
        ];
        let source = format!("Service {}", full_name(&self.service));
        let routes = self.host().map(|host| host.spec.routes.clone()).unwrap_or_default();
        let other_route = routes.into_iter().find(|route| route.source.to_string() != source);
        let obstacles = [
            Original::recorded(&self.service).is_none().then(|| "it is the official operator's already".to_owned()),
            other_route.map(|route| format!("{} has a route on the host too; remove it first", route.source)),
        ];
        self.plan_with(steps, obstacles.into_iter().flatten().collect())
    }

    pub async fn undo(&self) -> Fallible {
        let ours = self.our_copy();
        // If the operator is still creating the host, wait for it, so that it can be annotated.
        let source = format!("Service {}", full_name(&self.service));
        let is_asked_for = || {
            self.live
                .report(&self.live.objects())
                .routes
                .iter()
                .any(|row| row.source == source && row.state != Reason::Refused)
        };
        wait("the operator has made the host; run tailport doctor", async || {
            Ok(self.host().is_some() || !is_asked_for())
        })
        .await?;
        if ours.is_some()
            && let Some(host) = self.host()
        {
            self.edit(&*host, |host| {
                host.annotations_mut().extend([(names::KEEP_DEVICE.to_owned(), "true".to_owned())]);
            })
            .await?;
        }
        self.edit(&self.service, |service| self.original.detach(service)).await?;
        if ours.is_some() {
            self.stop_old_proxy().await?; // an old manifest may have started it again
        }
        self.edit(&self.secret, |secret| adoption::unhide_device(secret, ours.as_ref())).await?;
        if ours.is_some() {
            wait("tailport has released the device; run tailport doctor", async || Ok(self.host().is_none())).await?;
            if let Some(unused) = self.stored_identity().await? {
                cluster::delete(&self.identities(), &unused).await?;
            }
        }
        self.edit(&self.service, |service| self.original.give_back(service)).await?;
        wait("the official proxy is ready; is its operator running?", async || {
            Ok(self.old_pod().await?.is_some_and(|pod| is_ready(&pod)))
        })
        .await
    }

    /// Changes the live object, unless it has been replaced since the plan.
    async fn edit<K>(&self, planned: &K, change: impl Fn(&mut K)) -> Fallible<K>
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        let api = Api::<K>::namespaced(self.client.clone(), &planned.namespace().unwrap_or_default());
        loop {
            let current = cluster::call(api.get(&planned.name_any())).await?;
            if current.uid() != planned.uid() {
                return Err(format!("{} {} has been replaced", K::kind(&()), full_name(planned)).into());
            }
            let mut next = current.clone();
            change(&mut next);
            if next == current {
                return Ok(current);
            }
            match cluster::replace(&api, &next).await {
                Err(cluster::Error::Stale(_)) => sleep(POLL).await,
                written => return Ok(written?),
            }
        }
    }
}

/// The name of a standalone proxy's one pod, and of its Secret.
fn replica_of(workload: &StatefulSet) -> String {
    format!("{}-0", workload.name_any())
}

async fn wait(what: &str, mut is_done: impl AsyncFnMut() -> Fallible<bool>) -> Fallible {
    let deadline = Instant::now() + TIMEOUT;
    while !is_done().await? {
        if Instant::now() > deadline {
            return Err(format!("timed out after {TIMEOUT:?} while waiting until {what}").into());
        }
        sleep(POLL).await;
    }
    Ok(())
}
