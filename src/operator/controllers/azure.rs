//! Keeps the rules of an Azure network security group up to date for pods that use `hostNetwork`.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use tokio::time::{Instant, sleep_until};

use crate::azure::{Error, SecurityGroup};
use crate::cluster::{ActiveEvents, Cache, Event, Scope};
use crate::model::{Fault, Reason};
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::operator::settings::{Account, AzureSettings};
use crate::plan::direct::security_rules::{self, RuleChanges};
use crate::runtime::{Backoff, Wake, reconcile};

const MIN_INTERVAL: Duration = Duration::from_secs(10);
const CONFLICT_RETRIES: usize = 3;

struct Rules<'a> {
    context: &'a Context<'a>,
    settings: &'a AzureSettings,
    secret: Cache<Secret>,
    /// The UID of kube-system. It separates this cluster's rules from other clusters' rules in the same security group.
    cluster_id: Option<String>,
    /// The client, and the version of the Secret that it was built from.
    client: Option<(Option<String>, SecurityGroup)>,
    not_before: Instant,
    backoff: Backoff,
}

pub async fn run(context: &Context<'_>, caches: &Caches) {
    let Some(mut rules) = Rules::start(context, caches).await else { return };
    let mut wake = Wake::on(&[&rules.secret]);
    let pods = Cache::filtered([Scope::cluster(&context.client).labels(&rules.settings.pods)], trim)
        .subscribed(&mut wake)
        .await;

    let mut events = ActiveEvents::default();
    reconcile("Azure", wake, context.settings.resync.max(MIN_INTERVAL), async || {
        let outcome = rules.sync(|| pods.all()).await;
        let problems = match &outcome {
            Ok(problems) => problems.clone(),
            Err(error) => pods
                .all()
                .into_iter()
                .map(|pod| (pod, Fault::new(Reason::SecurityRuleFailed, error.to_string())))
                .collect(),
        };
        events.update(
            &context.events,
            problems.iter().map(|(pod, fault)| Event::warning(&**pod, fault.reason, &fault.message)),
        );
        outcome.map(|_| None)
    })
    .await;
}

/// Tries until all of this cluster's rules are gone.
pub async fn remove_rules(context: &Context<'_>, caches: &Caches) {
    let Some(mut rules) = Rules::start(context, caches).await else { return };
    while let Err(error) = rules.sync(Vec::new).await {
        tracing::warn!(%error, "removing the security rules");
    }
}

/// Drops the pod's frequently changing fields, so that they cause no calls to Azure.
fn trim(pod: &mut Pod) -> bool {
    pod.metadata.annotations = None;
    if let Some(status) = &mut pod.status {
        (status.conditions, status.container_statuses, status.init_container_statuses) = (None, None, None);
    }
    true
}

impl<'a> Rules<'a> {
    async fn start(context: &'a Context<'a>, caches: &Caches) -> Option<Self> {
        let settings = context.settings.azure.as_ref()?;
        let name = Some(&settings.account.secret).filter(|name| !name.is_empty());
        let secret = Cache::of(name.map(|name| Scope::namespace(&context.client, context.namespace()).named(name)));
        secret.listed().await;
        Some(Self {
            context,
            settings,
            secret,
            cluster_id: caches.namespaces.listed().await.get(None, "kube-system").and_then(|namespace| namespace.uid()),
            client: None,
            not_before: Instant::now(),
            backoff: Backoff::new(MIN_INTERVAL, Duration::from_mins(5)),
        })
    }

    async fn sync(&mut self, pods: impl Fn() -> Vec<Arc<Pod>>) -> Result<Vec<(Arc<Pod>, Fault)>, Error> {
        sleep_until(self.not_before).await;
        let mut outcome = Err(Error::Superseded);
        for _ in 0..CONFLICT_RETRIES {
            outcome = self.read_and_write(&pods()).await;
            if !matches!(outcome, Err(Error::Superseded)) {
                break;
            }
        }
        let pause = match &outcome {
            Ok(_) => {
                self.backoff.reset();
                MIN_INTERVAL
            }
            Err(Error::Throttled { wait: Some(wait), .. }) => *wait,
            Err(_) => self.backoff.delay(),
        };
        self.not_before = Instant::now() + pause.max(MIN_INTERVAL);
        outcome
    }

    async fn read_and_write(&mut self, pods: &[Arc<Pod>]) -> Result<Vec<(Arc<Pod>, Fault)>, Error> {
        let cluster = self
            .cluster_id
            .clone()
            .ok_or_else(|| Error::Failed("the cluster has no namespace kube-system to identify it".to_owned()))?;
        let sources = &self.settings.sources;
        let client = self.client()?;
        let RuleChanges { group, problems } = security_rules::plan(&client.read().await?, pods, &cluster, sources);
        if let Some(group) = group {
            client.write(&group).await?;
            tracing::info!("updated the Azure security group");
        }
        Ok(problems)
    }

    fn client(&mut self) -> Result<&SecurityGroup, Error> {
        let Account { secret: name, settings } = &self.settings.account;
        let secret = self.secret.get(Some(self.context.namespace()), name);
        if secret.is_none() && !name.is_empty() {
            return Err(Error::Failed(format!("Secret {name} does not exist; create it, or clear azure.secret")));
        }
        let version = secret.as_ref().and_then(|secret| secret.resource_version());
        let client = if let Some((_, client)) = self.client.take().filter(|(made_from, _)| *made_from == version) {
            client
        } else {
            let value = |key| str::from_utf8(&secret.as_ref()?.data.as_ref()?.get(key)?.0).ok();
            let settings =
                settings.clone().completed(value("azure.json"), value("client_secret")).map_err(Error::Failed)?;
            SecurityGroup::new(&settings, self.context.identity_tokens())?
        };
        Ok(&self.client.insert((version, client)).1)
    }
}
