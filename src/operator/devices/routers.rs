//! Approves the routes of Connectors' hosts, and keeps their entries in the tailnet's split DNS.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kube::ResourceExt;
use tokio::time::Instant;

use super::session::ApiSession;
use super::steps::StepError;
use crate::cluster::{self, Event};
use crate::control::{ApiAccess, ControlPlane};
use crate::crd::{SplitDns, TailnetHost, TailnetHostSpec};
use crate::model::{Fault, Reason};
use crate::operator::context::Context;
use crate::plan::devices::routing::{self, Approval, Dns};
use crate::plan::devices::split_dns;
use crate::plan::status::connector::{DnsEntry, Routing};

/// Someone may change either in the admin console.
const READ_PERIOD: Duration = Duration::from_secs(30);
const RETRY_PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct RouterSync {
    /// By the host's UID.
    pub results: BTreeMap<String, Routing>,
    /// The generation that each host was last synced at, and when to sync it again.
    synced: HashMap<String, (Option<i64>, Instant)>,
}

impl RouterSync {
    pub fn sync_all_soon(&mut self) {
        self.synced.clear();
    }

    pub async fn sync(&mut self, context: &Context<'_>, session: &ApiSession<'_>, hosts: &[Arc<TailnetHost>]) {
        let has_work = |spec: &TailnetHostSpec| {
            let has_entry = spec.split_dns.is_some() && !split_dns::has_entries(spec);
            spec.role().router().is_some() || has_entry || !spec.approved_routes.is_empty()
        };
        let replaced = hosts.iter().flat_map(|host| &host.spec.replaced_devices).map(|old| old.machine_key.as_str());
        let own_keys: BTreeSet<_> = hosts.iter().filter_map(|host| host.machine_key()).chain(replaced).collect();
        let hosts: BTreeMap<_, _> =
            hosts.iter().filter(|host| has_work(&host.spec)).filter_map(|host| Some((host.uid()?, &**host))).collect();
        self.results.retain(|uid, _| hosts.contains_key(uid));
        self.synced.retain(|uid, _| hosts.contains_key(uid));
        let api = match session.access().filter(|_| session.last_error().is_none()) {
            Some(ApiAccess::Api(api)) => &**api,
            Some(ApiAccess::KeyOnly(_)) => {
                let no_api = Routing { dns: DnsEntry::NoApi, ..Routing::default() };
                self.results = hosts.into_keys().map(|uid| (uid, no_api.clone())).collect();
                return;
            }
            None => return,
        };
        let is_due = |(uid, host): &(&String, &&TailnetHost)| {
            let last = self.synced.get(*uid);
            last.is_none_or(|(generation, due)| *generation < host.metadata.generation || *due <= Instant::now())
        };
        let jobs = hosts.iter().filter(is_due).map(async |(uid, host)| {
            let others = hosts.iter().filter(|(other, _)| *other != uid).map(|(_, other)| &other.spec);
            let shared: Vec<_> = others.filter_map(recorded_and_wanted).collect();
            let mut job = RouterJob { context, api, host: (*host).clone(), approved: None };
            let outcomes = (job.approve(&own_keys).await, job.set_dns(&shared).await);
            (uid, job, outcomes)
        });
        for (uid, job, (approval, dns)) in join_all(jobs).await {
            let is_settled = matches!(approval, Ok(()) | Err(StepError::Refused(_))) && dns.is_ok();
            let period = if is_settled { READ_PERIOD } else { RETRY_PERIOD };
            self.synced.insert(uid.clone(), (job.host.metadata.generation, Instant::now() + period));
            let result = self.results.entry(uid.clone()).or_default();
            result.approved = job.approved.unwrap_or(std::mem::take(&mut result.approved));
            result.approval_failure =
                approval.err().and_then(|failure| failure.explain(session, Some("devices:routes"), &[]));
            let dns = dns.map_err(|failure| failure.explain(session, Some("dns"), &[]));
            result.dns = dns.unwrap_or_else(|fault| fault.map_or(result.dns.clone(), DnsEntry::Failed));
        }
    }

    /// Warnings for the removed hosts that cannot be deleted. No Connector is left to show them.
    pub fn warnings<'a>(&'a self, hosts: &'a [Arc<TailnetHost>]) -> impl Iterator<Item = Event> {
        hosts.iter().filter(|host| host.spec.role().router().is_none()).filter_map(|host| {
            let DnsEntry::Failed(fault) = &self.results.get(&host.uid()?)?.dns else { return None };
            let message = format!("the host stays until its split DNS entry is removed: {}", fault.message);
            Some(Event::warning(&**host, fault.reason, message))
        })
    }
}

fn recorded_and_wanted(spec: &TailnetHostSpec) -> Option<&SplitDns> {
    spec.role().router()?.dns.as_ref().filter(|wanted| spec.split_dns.as_ref() == Some(wanted))
}

struct RouterJob<'a> {
    context: &'a Context<'a>,
    api: &'a dyn ControlPlane,
    host: TailnetHost,
    /// None until the device has been read.
    approved: Option<BTreeSet<String>>,
}

impl RouterJob<'_> {
    /// A compare-and-swap, so it fails if the step was decided from an old spec.
    async fn record(&mut self, change: impl FnOnce(&mut TailnetHostSpec)) -> Result<(), StepError> {
        let mut next = self.host.clone();
        change(&mut next.spec);
        self.host = cluster::replace(&self.context.api(), &next).await?;
        Ok(())
    }

    /// `own_keys` are the machine keys of this installation's devices. A route that must not be approved is an error.
    async fn approve(&mut self, own_keys: &BTreeSet<&str>) -> Result<(), StepError> {
        // A device that is handed over keeps its routes.
        let Some(id) = self.host.spec.device_id.clone().filter(|_| !self.host.hands_device_over()) else {
            self.approved = Some(BTreeSet::new());
            return Ok(());
        };
        let device = self.api.routes(&id).await?;
        if self.host.machine_key() != Some(&device.machine_key) {
            return Err(StepError::Unconfirmed(format!("device {id} does not have the host's machine key")));
        }
        let mut approved = device.approved;
        self.approved = Some(approved.clone());
        let overlaps = self.overlaps(&approved, own_keys).await?;
        let withheld = overlaps.keys().cloned().collect();
        loop {
            self.approved = Some(approved.clone());
            match routing::approval(&self.host.spec, &approved, &withheld) {
                Approval::Done => break,
                Approval::Record(ours, seen) => {
                    self.record(|spec| (spec.approved_routes, spec.seen_approvals) = (ours, seen)).await?;
                }
                Approval::Set(next) => {
                    self.api.approve_routes(&id, &next).await?;
                    let message = format!("device {id} has {} approved routes", next.len());
                    self.context.events.post(Event::normal(&self.host, Reason::RoutesApproved, message));
                    approved = next;
                }
            }
        }
        routing::why_withheld(&self.host.spec, &approved, &overlaps).map(StepError::Refused).map_or(Ok(()), Err)
    }

    /// For each Service range that must not be approved, the route of someone else's device that it overlaps.
    async fn overlaps(
        &self,
        approved: &BTreeSet<String>,
        own_keys: &BTreeSet<&str>,
    ) -> Result<BTreeMap<String, String>, StepError> {
        let ranges = routing::missing_service_ranges(&self.host.spec, approved);
        let mut others = if ranges.is_empty() { Vec::new() } else { self.api.all_routes().await? };
        others.retain(|device| !own_keys.contains(device.machine_key.as_str()));
        let other_route = |range: &str| {
            others.iter().find_map(|device| {
                let route = device.approved.iter().find(|route| routing::routes_overlap(range, route))?;
                Some(format!("{route} of device {}", device.name))
            })
        };
        Ok(ranges.iter().filter_map(|range| Some((range.clone(), other_route(range)?))).collect())
    }

    async fn set_dns(&mut self, shared: &[&SplitDns]) -> Result<DnsEntry, StepError> {
        let spec = &self.host.spec;
        if spec.split_dns.is_none() && spec.role().router().is_none_or(|router| router.dns.is_none()) {
            return Ok(DnsEntry::Unknown);
        }
        let Some(mut domains) = self.api.split_dns().await? else { return Ok(DnsEntry::NoApi) };
        loop {
            match routing::dns(&self.host.spec, &domains, shared) {
                Dns::Done => return Ok(DnsEntry::Set),
                Dns::Taken(others) => {
                    let advice = format!(
                        "the tailnet sends them to {}, perhaps for another cluster; remove that entry from its split DNS",
                        others.join(", ")
                    );
                    return Ok(DnsEntry::Failed(Fault::new(Reason::SplitDNSMissing, advice)));
                }
                Dns::Record(entry) => self.record(|spec| spec.split_dns = entry).await?,
                Dns::Add(SplitDns { domain, nameserver }) => {
                    self.api.set_split_dns(&[(domain.clone(), Some(nameserver.clone()))].into()).await?;
                    domains.insert(domain, vec![nameserver]);
                }
                Dns::Remove(SplitDns { domain, .. }) => {
                    self.api.set_split_dns(&[(domain.clone(), None)].into()).await?;
                    domains.remove(&domain);
                }
            }
        }
    }
}
