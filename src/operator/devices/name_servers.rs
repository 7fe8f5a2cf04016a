//! Keeps the entries of the groups' DNS hosts in the tailnet's split DNS.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::time::Instant;

use super::session::ApiSession;
use super::steps::StepError;
use crate::cluster;
use crate::control::{ApiAccess, ControlPlane};
use crate::crd::TailnetHost;
use crate::operator::context::Context;
use crate::plan::devices::split_dns::{self, Outcome, Step};

/// Someone may change the entries in the admin console.
const READ_PERIOD: Duration = Duration::from_secs(30);
const RETRY_PERIOD: Duration = Duration::from_secs(5);

/// A DNS host's generation, its address and its names.
type Wanted = (Option<i64>, Option<String>, BTreeSet<String>);

#[derive(Default)]
pub struct NameServerSync {
    /// By the host's name.
    pub outcomes: BTreeMap<String, Outcome>,
    synced: BTreeMap<String, (Wanted, Instant)>,
}

impl NameServerSync {
    pub fn sync_all_soon(&mut self) {
        self.synced.clear();
    }

    pub async fn sync(&mut self, context: &Context<'_>, session: &ApiSession<'_>, hosts: &[Arc<TailnetHost>]) {
        let servers = hosts.iter().filter(|host| split_dns::has_entries(&host.spec));
        let servers: BTreeMap<_, _> = servers.map(|host| (host.name_any(), host)).collect();
        self.outcomes.retain(|name, _| servers.contains_key(name));
        self.synced.retain(|name, _| servers.contains_key(name));
        let Some(access) = session.access().filter(|_| session.last_error().is_none()) else { return };
        let mut names = split_dns::wanted(hosts);
        for (name, server) in servers {
            let own = names.remove(&name).unwrap_or_default();
            let wanted = (server.metadata.generation, split_dns::address_of(server).cloned(), own);
            if self.synced.get(&name).is_some_and(|(last, due)| *last == wanted && Instant::now() < *due) {
                continue;
            }
            let outcome = match access {
                ApiAccess::Api(api) => set_entries(context, &**api, (**server).clone(), &wanted).await,
                ApiAccess::KeyOnly(_) => Ok(Outcome::NoApi),
            };
            let period = if outcome.is_ok() { READ_PERIOD } else { RETRY_PERIOD };
            let failed = |error: StepError| error.explain(session, Some("dns"), &[]).map(Outcome::Failed);
            self.outcomes.extend(outcome.map_or_else(failed, Some).map(|outcome| (name.clone(), outcome)));
            self.synced.insert(name, (wanted, Instant::now() + period));
        }
    }
}

async fn set_entries(
    context: &Context<'_>,
    api: &dyn ControlPlane,
    mut server: TailnetHost,
    (_, address, names): &Wanted,
) -> Result<Outcome, StepError> {
    let Some(mut entries) = api.split_dns().await? else { return Ok(Outcome::NoApi) };
    loop {
        match split_dns::decide(&server.spec, address.as_ref(), names, &entries) {
            Step::Done(taken) => return Ok(Outcome::Set { taken }),
            Step::Record(record) => {
                server.spec.split_dns = record;
                server = cluster::replace(&context.api(), &server).await?;
            }
            Step::Change(changes) => {
                api.set_split_dns(&changes).await?;
                entries.extend(changes.into_iter().map(|(name, to)| (name, Vec::from_iter(to))));
            }
        }
    }
}
