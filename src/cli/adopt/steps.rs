//! Moves a device between the two operators. Each step can be repeated, and they never both run the device.

use std::error::Error;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cli::installation::environment_of;
use crate::cli::live::Live;
use crate::cluster::{self, Object};
use crate::crd::conditions::{self, DEVICE_SYNCED};
use crate::crd::{Connector, Identity, ProxyGroup, StoredIdentity, TailnetHost, names};
use crate::inspect::{Row, official};
use crate::migrate::adoption::device::{self, OfficialDevice};
use crate::migrate::adoption::{self, Kind, OfficialParent, OriginalSettings};
use crate::model::{Reason, Severity, Tags};
use crate::plan::status::is_ready;

type Fallible<T = ()> = Result<T, Box<dyn Error>>;

const POLL: Duration = Duration::from_millis(250);

pub struct Adoption<'a> {
    client: &'a Client,
    pub live: &'a Live,
    pub parent: OfficialParent,
    /// The Service, the Ingress or the official Connector.
    pub object: Value,
    pub original: OriginalSettings,
    /// The official proxy's StatefulSet.
    pub workload: StatefulSet,
    pub secret: Secret,
    pub device: OfficialDevice,
    /// The official operator's default tags, if they differ from the default group's tags.
    tags: Option<String>,
    /// The identity Secret that tailport already has for this host name.
    pub identity: Option<Secret>,
    timeout: Duration,
}

fn api_of(client: &Client, OfficialParent { kind, namespace, .. }: &OfficialParent) -> Api<DynamicObject> {
    let resource = match kind {
        Kind::Service => ApiResource::erase::<Service>(&()),
        Kind::Ingress => ApiResource::erase::<Ingress>(&()),
        Kind::Connector => ApiResource::from_gvk(&GroupVersionKind::gvk(official::API_GROUP, "v1alpha1", "Connector")),
    };
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

impl<'a> Adoption<'a> {
    pub async fn read(client: &'a Client, live: &'a Live, parent: OfficialParent, timeout: Duration) -> Fallible<Self> {
        let object = json!(cluster::call(api_of(client, &parent).get(&parent.name)).await?);
        let original = OriginalSettings::of(parent.kind, &object)?;
        let selected = ListParams::default().labels(&parent.proxy_selector());
        let workloads = cluster::call(Api::<StatefulSet>::all(client.clone()).list(&selected)).await?.items;
        let [workload] = <[_; 1]>::try_from(workloads).map_err(|_| "it does not have exactly one official proxy")?;
        let proxy_namespace = workload.namespace().unwrap_or_default();
        let secret: Secret =
            cluster::call(Api::namespaced(client.clone(), &proxy_namespace).get(&replica_of(&workload))).await?;
        let device = OfficialDevice::of(&secret, parent.namespace.as_ref().unwrap_or(&live.settings.policy.namespace))?;

        let deployments =
            cluster::call(Api::<Deployment>::namespaced(client.clone(), &proxy_namespace).list(&ListParams::default()))
                .await?;
        let setting = |name| deployments.iter().find_map(|operator| environment_of(operator).remove(name));
        let has_no_class = object["spec"]["type"] == "LoadBalancer" && object["spec"]["loadBalancerClass"].is_null();
        if has_no_class && setting("OPERATOR_DEFAULT_LOAD_BALANCER").is_some_and(|value| value == "true") {
            return Err("the official operator would keep it, as the default load balancer; make it a ClusterIP".into());
        }
        let theirs = setting("PROXY_TAGS");
        let policy = &live.settings.policy;
        let is_default = |group: &&Arc<ProxyGroup>| group.name_any() == names::DEFAULT_GROUP;
        let ours = live.inputs().groups.iter().find(is_default).map(|group| group.tags(&policy.default_tags));
        let tags = theirs.filter(|tags| original.is_egress() || tags.parse::<Tags>().ok() != ours);
        let identities = Api::namespaced(client.clone(), &policy.namespace);
        let identity = cluster::call(identities.get_opt(&names::identity_secret(device.hostname()))).await?;
        Ok(Self { client, live, parent, object, original, workload, secret, device, tags, identity, timeout })
    }

    pub fn has_begun(&self) -> bool {
        OriginalSettings::recorded(self.parent.kind, &self.object).is_some()
    }

    pub fn for_tailport(&self, object: &Value) -> (Value, Vec<String>) {
        let (mut ours, obstacles) = self.original.for_tailport(object, self.device.hostname(), self.tags.as_deref());
        if let Some(class) = self.live.settings.ingress_class.as_deref().filter(|_| self.parent.kind == Kind::Ingress) {
            ours["spec"]["ingressClassName"] = class.into();
        }
        (ours, obstacles)
    }

    /// tailport's Connector with the name of the official one.
    pub fn our_connector(&self) -> Option<Arc<Connector>> {
        let mut all = self.live.inputs().connectors.into_iter();
        all.find(|ours| self.parent.kind == Kind::Connector && ours.name_any() == self.parent.name)
    }

    fn rows(&self) -> Vec<Row> {
        let (mut rows, source) = (self.live.report(&self.live.inputs()).routes, self.parent.title());
        rows.retain(|row| row.source == source);
        rows
    }

    pub fn namespace(&self) -> &str {
        &self.live.settings.policy.namespace
    }

    pub fn host(&self) -> Option<Arc<TailnetHost>> {
        self.live.caches.hosts.get(Some(self.namespace()), self.device.hostname())
    }

    /// The identity that tailport has for this host name, if it belongs to the same device.
    pub fn our_copy(&self) -> Option<Identity> {
        let stored = StoredIdentity::read(self.identity.as_ref());
        stored.present().filter(|ours| ours.usable_machine_key() == self.device.identity.usable_machine_key()).cloned()
    }

    fn identities(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), self.namespace())
    }

    async fn stored_identity(&self) -> Fallible<Option<Secret>> {
        Ok(cluster::call(self.identities().get_opt(&names::identity_secret(self.device.hostname()))).await?)
    }

    pub async fn adopt(&self) -> Fallible {
        // If tailport already has the Service, detaching it again would put the device at risk.
        if !adoption::is_ours(&self.object) && self.our_connector().is_none() {
            self.wait("an earlier undo is over; run tailport doctor", async || {
                Ok(self.host().is_none_or(|host| !host.hands_device_over()))
            })
            .await?;
            self.edit_parent(|object| self.original.detach(object)).await?;
            self.stop_old_proxy().await?;
            let secret = self.edit(&self.secret, device::hide_device).await?;
            let identity =
                OfficialDevice::of(&secret, self.parent.namespace.as_deref().unwrap_or(self.namespace()))?.identity;
            let ours = identity.to_secret(self.device.hostname(), self.stored_identity().await?.as_ref());
            cluster::store(&self.identities(), &ours).await?;
            if self.parent.kind == Kind::Connector {
                let ours: Connector = serde_json::from_value(self.for_tailport(&self.object).0)?;
                cluster::create(&Api::all(self.client.clone()), &ours).await?;
            } else {
                self.edit_parent(|object| *object = self.for_tailport(object).0).await?;
            }
        }
        if let Some(host) = self.host() {
            self.edit(&*host, |host| host.annotations_mut().retain(|key, _| key != names::KEEP_DEVICE)).await?;
        }
        let is_serving = |host: &TailnetHost| {
            let synced = conditions::get(host.conditions(), DEVICE_SYNCED);
            host.is_ready()
                && synced.is_some_and(|condition| [Reason::Synced, Reason::Limited].contains(&condition.reason))
        };
        self.wait("the host serves; run tailport doctor", async || {
            Ok(self.host().is_some_and(|host| is_serving(&host)))
        })
        .await?;
        let machine_key = self.host().and_then(|host| Some(host.spec.key.as_ref()?.machine_key.clone()));
        if machine_key != self.device.identity.usable_machine_key() {
            return Err(
                "tailport could not use the device, and made another; are its credentials for the same tailnet?".into(),
            );
        }
        // A route without endpoints or without approval did not work before either.
        let works = |row: &Row| {
            !matches!(row.state.severity(), Severity::Waiting | Severity::Error)
                || [Reason::NoEndpoints, Reason::RoutesNotApproved, Reason::TargetUnreachable].contains(&row.state)
        };
        self.wait("its routes serve; run tailport doctor", async || Ok(self.rows().iter().all(works))).await
    }

    /// Scales to 0 on every poll, because the official operator may still act on an old version of the Service.
    async fn stop_old_proxy(&self) -> Fallible {
        self.wait("the official proxy has stopped", async || {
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

    pub async fn undo(&self) -> Fallible {
        let ours = self.our_copy();
        // If the operator is still creating the host, wait for it, so that it can be annotated.
        let is_asked_for = || self.rows().iter().any(|row| row.state != Reason::Refused);
        self.wait("the operator has made the host; run tailport doctor", async || {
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
        self.edit_parent(|object| self.original.detach(object)).await?;
        if let Some(connector) =
            self.our_connector().filter(|ours| ours.annotations().contains_key(names::ADOPT_RECORD))
        {
            // Its status keeps changing, so only its UID is the precondition.
            let mut connector = Connector::clone(&connector);
            connector.metadata.resource_version = None;
            cluster::delete(&Api::all(self.client.clone()), &connector).await?;
        }
        if ours.is_some() {
            self.stop_old_proxy().await?; // an old manifest may have started it again
        }
        self.edit(&self.secret, |secret| device::unhide_device(secret, ours.as_ref())).await?;
        if ours.is_some() {
            self.wait("tailport has released the device; run tailport doctor", async || Ok(self.host().is_none()))
                .await?;
            if let Some(unused) = self.stored_identity().await? {
                cluster::delete(&self.identities(), &unused).await?;
            }
        }
        self.edit_parent(|object| self.original.give_back(object)).await?;
        self.wait("the official proxy is ready; is its operator running?", async || {
            Ok(self.old_pod().await?.is_some_and(|pod| is_ready(&pod)))
        })
        .await
    }

    async fn wait(&self, what: &str, mut is_done: impl AsyncFnMut() -> Fallible<bool>) -> Fallible {
        let deadline = Instant::now() + self.timeout;
        while !is_done().await? {
            if Instant::now() > deadline {
                return Err(format!("timed out after {:?} while waiting until {what}", self.timeout).into());
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn edit<K>(&self, planned: &K, change: impl Fn(&mut K)) -> Fallible<K>
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        let api = Api::namespaced(self.client.clone(), &planned.namespace().unwrap_or_default());
        edit(&api, planned, |mut object| {
            change(&mut object);
            Ok(object)
        })
        .await
    }

    async fn edit_parent(&self, change: impl Fn(&mut Value)) -> Fallible {
        let change = |object: DynamicObject| {
            let mut object = json!(object);
            change(&mut object);
            Ok(serde_json::from_value(object)?)
        };
        edit(&api_of(self.client, &self.parent), &serde_json::from_value(self.object.clone())?, change).await.map(drop)
    }
}

/// Changes the live object, unless it has been replaced since the plan.
pub async fn edit<K>(api: &Api<K>, planned: &K, change: impl Fn(K) -> Fallible<K>) -> Fallible<K>
where
    K: Resource + Clone + Debug + PartialEq + Serialize + DeserializeOwned,
{
    let (name, params) =
        (planned.name_any(), PostParams { field_manager: Some(names::OPERATOR.to_owned()), dry_run: false });
    loop {
        let current = cluster::call(api.get(&name)).await?;
        if current.uid() != planned.uid() {
            return Err(format!("{name} has been replaced").into());
        }
        let next = change(current.clone())?;
        if next == current {
            return Ok(current);
        }
        match cluster::call(api.replace(&name, &params, &next)).await {
            Err(cluster::Error::Stale(_)) => sleep(POLL).await,
            written => return Ok(written?),
        }
    }
}

/// The name of a standalone proxy's one pod, and of its Secret.
fn replica_of(workload: &StatefulSet) -> String {
    format!("{}-0", workload.name_any())
}
