//! Writes the planned TailnetHosts, and remembers which of them cannot be written.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::{Api, ResourceExt};
use parking_lot::Mutex;

use crate::cluster::{self, Error};
use crate::crd::{TailnetHost, TailnetHostSpec, Unread, names};

/// How long the API server must keep failing to answer a write before that is reported.
const PATIENCE: Duration = Duration::from_secs(5);

/// By TailnetHost name: since when its writes fail, and the last cause if it is worth reporting.
#[derive(Default)]
pub struct HostWrites(BTreeMap<String, (Instant, Option<String>)>);

impl HostWrites {
    /// Why the last pass could not write each host.
    pub fn failures(&self) -> BTreeMap<String, String> {
        self.0.iter().filter_map(|(name, (_, cause))| Some((name.clone(), cause.clone()?))).collect()
    }

    pub async fn write(
        &mut self,
        api: &Api<TailnetHost>,
        planned: BTreeMap<String, TailnetHostSpec>,
        stored: &BTreeMap<String, Arc<TailnetHost>>,
        unread: &Unread,
    ) -> Result<(), Error> {
        let failing = Mutex::new(BTreeMap::new());
        let writes = planned.into_iter().map(async |(name, spec)| {
            let mut undecodable = unread.objects.iter().filter(|one| one.kind == "TailnetHost");
            let written = match undecodable.find(|one| one.metadata.name.as_ref() == Some(&name)) {
                Some(host) => Err(Error::Refused(format!("tailport cannot read it: {}", host.cause))),
                None => write_host(api, stored.get(&name), &name, spec).await,
            };
            let since = self.0.get(&name).map_or_else(Instant::now, |(since, _)| *since);
            let cause = match &written {
                // A conflict only means that the cache is behind.
                Ok(()) | Err(Error::Stale(_)) => return written,
                Err(Error::Refused(cause)) => Some(cause.clone()),
                Err(Error::Unavailable(cause)) => (since.elapsed() >= PATIENCE).then(|| cause.clone()),
            };
            failing.lock().insert(name, (since, cause));
            written
        });
        let written = cluster::each(writes).await;
        self.0 = failing.into_inner();
        written
    }
}

async fn write_host(
    api: &Api<TailnetHost>,
    current: Option<&Arc<TailnetHost>>,
    name: &str,
    spec: TailnetHostSpec,
) -> Result<(), Error> {
    match current {
        Some(host) if host.spec == spec => Ok(()),
        Some(host) => {
            let mut next = TailnetHost { metadata: host.metadata.clone(), spec, status: None };
            // The user has changed their mind. The mark must not confirm some later removal.
            if host.spec.unclaimed_since.is_some() && next.spec.unclaimed_since.is_none() {
                next.annotations_mut().remove(names::REMOVE);
            }
            cluster::replace(api, &next).await.map(drop)
        }
        None => cluster::create(api, &TailnetHost::new(name, spec)).await.map(drop),
    }
}
