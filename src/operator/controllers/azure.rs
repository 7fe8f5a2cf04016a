//! Keeps an Azure network security group's rules for pods on the host's network.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use serde::Deserialize;
use tokio::time::{Instant, sleep_until};

use crate::azure::{self, Error, SecurityGroup};
use crate::cluster::{ActiveEvents, Cache, Event, Scope};
use crate::model::{Fault, Reason};
use crate::operator::context::Context;
use crate::plan::direct::security_rules::{self, Plan, Sources};
use crate::runtime::{Backoff, Wake, reconcile};

const SPACING: Duration = Duration::from_secs(10);
const RACE_RETRIES: usize = 3;

#[derive(Clone, Deserialize)]
pub struct Account {
    /// The Secret with `azure.json` or `client_secret`, if any.
    #[serde(default)]
    secret: String,
    #[serde(flatten)]
    settings: azure::Settings,
}

#[derive(Clone)]
pub struct AzureSettings {
    pub account: Account,
    /// A label selector.
    pub pods: String,
    pub sources: Sources,
}

struct Rules<'a> {
    context: &'a Context<'a>,
    settings: &'a AzureSettings,
    secret: Cache<Secret>,
    /// With the version of the Secret that it was made from.
    client: Option<(Option<String>, SecurityGroup)>,
    not_before: Instant,
    backoff: Backoff,
}

pub async fn run(context: &Context<'_>) {
    let Some(mut rules) = Rules::start(context).await else { return };
    let pods = Cache::filtered([Scope::cluster(&context.client).labels(&rules.settings.pods)], trim);
    pods.listed().await;
    let mut events = ActiveEvents::default();
    reconcile("Azure", Wake::on(&[&pods, &rules.secret]), context.settings.resync.max(SPACING), async || {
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
pub async fn remove_rules(context: &Context<'_>) {
    let Some(mut rules) = Rules::start(context).await else { return };
    while let Err(error) = rules.sync(Vec::new).await {
        tracing::warn!(%error, "removing the security rules");
    }
}

/// So that a pod's every change of state is no reason to ask Azure.
fn trim(pod: &mut Pod) -> bool {
    pod.metadata.annotations = None;
    if let Some(status) = &mut pod.status {
        (status.conditions, status.container_statuses, status.init_container_statuses) = (None, None, None);
    }
    true
}

impl<'a> Rules<'a> {
    async fn start(context: &'a Context<'a>) -> Option<Self> {
        let settings = context.settings.azure.as_ref()?;
        let name = Some(&settings.account.secret).filter(|name| !name.is_empty());
        let secret = Cache::of(name.map(|name| Scope::namespace(&context.client, context.namespace()).named(name)));
        secret.listed().await;
        Some(Self {
            context,
            settings,
            secret,
            client: None,
            not_before: Instant::now(),
            backoff: Backoff::new(SPACING, Duration::from_mins(5)),
        })
    }

    async fn sync(&mut self, pods: impl Fn() -> Vec<Arc<Pod>>) -> Result<Vec<(Arc<Pod>, Fault)>, Error> {
        sleep_until(self.not_before).await;
        let mut outcome = Err(Error::Superseded);
        for _ in 0..RACE_RETRIES {
            outcome = self.read_and_write(&pods()).await;
            if !matches!(outcome, Err(Error::Superseded)) {
                break;
            }
        }
        let pause = match &outcome {
            Ok(_) => {
                self.backoff.reset();
                SPACING
            }
            Err(Error::Throttled { wait: Some(wait), .. }) => *wait,
            Err(_) => self.backoff.delay(),
        };
        self.not_before = Instant::now() + pause.max(SPACING);
        outcome
    }

    async fn read_and_write(&mut self, pods: &[Arc<Pod>]) -> Result<Vec<(Arc<Pod>, Fault)>, Error> {
        // It tells this cluster's rules from those of another that shares the group.
        let cluster = self.context.namespaces.get(None, "kube-system").and_then(|namespace| namespace.uid());
        let cluster = cluster
            .ok_or_else(|| Error::Failed("the cluster has no namespace kube-system to be known by".to_owned()))?;
        let sources = &self.settings.sources;
        let client = self.client()?;
        let Plan { group, problems } = security_rules::plan(&client.read().await?, pods, &cluster, sources);
        if let Some(group) = group {
            client.write(&group).await?;
            tracing::info!("updated the Azure security group");
        }
        Ok(problems)
    }

    fn client(&mut self) -> Result<&mut SecurityGroup, Error> {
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
        Ok(&mut self.client.insert((version, client)).1)
    }
}
