//! The list of a tailnet's Tailscale Services, and the calls that create, approve and delete them.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::ResourceExt;
use tokio::time::Instant;

use super::session::{ApiSession, LIST_PERIOD};
use super::steps::StepError;
use crate::cluster::{self, Event};
use crate::control::{self, ApiAccess, ServicesApi};
use crate::crd::{HostService, TailnetHost, names};
use crate::model::{Fault, Reason, Tags, TailscaleService};
use crate::operator::context::Context;
use crate::plan::devices::service::{self, Listed, ServiceStep};

pub const SCOPE: &str = "services";
/// How long a list counts as a second proof that a Service does not exist.
const FRESH: Duration = Duration::from_secs(2);
const RETRY_PERIOD: Duration = Duration::from_secs(5);
/// More than a host ever needs, so that a server that ignores a write is not asked for ever.
const STEPS_PER_JOB: usize = 5;

#[derive(Default)]
pub struct ServiceList {
    /// Why no Service can be published on this tailnet.
    pub fault: Option<Fault>,
    /// It is kept up to date with this operator's own reads and writes.
    by_name: BTreeMap<String, TailscaleService>,
    listed_at: Option<Instant>,
}

impl ServiceList {
    /// Lists the Services if the list is old, or if it is not `FRESH` and must be.
    pub async fn refresh(&mut self, session: &ApiSession<'_>, fresh: bool) {
        let period = match (&self.fault, fresh) {
            (Some(_), _) => RETRY_PERIOD,
            (None, true) => FRESH,
            (None, false) => LIST_PERIOD,
        };
        let is_usable = session.access().is_some() && session.last_error().is_none();
        if !is_usable || self.listed_at.is_some_and(|time| time.elapsed() < period) {
            return;
        }
        self.listed_at = Some(Instant::now());
        let listed = if let Some(api) = api_of(session) { Some(api.list().await) } else { None };
        self.fault = match listed {
            Some(Ok(all)) => {
                self.by_name = all.into_iter().map(|service| (service.name.clone(), service)).collect();
                None
            }
            None | Some(Err(control::Error::NotFound(_))) => Some(Fault::new(
                Reason::ServicesUnavailable,
                "Tailscale Services need Tailscale's API, which Headscale and an auth key alone do not give; \
                 use a group without publishAs",
            )),
            Some(Err(error)) => StepError::Control(error).explain(session, Some(SCOPE), &[]),
        };
    }

    pub fn get<'a>(&'a self, session: &'a ApiSession, name: &str) -> Listed<'a> {
        match session.last_error().or(self.fault.as_ref()) {
            Some(fault) => Listed::Failed(fault),
            None if self.listed_at.is_none() => Listed::Pending,
            None => Listed::Found(self.by_name.get(name)),
        }
    }

    pub fn set(&mut self, name: &str, found: Option<TailscaleService>) {
        match found {
            Some(service) => self.by_name.insert(name.to_owned(), service),
            None => self.by_name.remove(name),
        };
    }
}

fn api_of<'a>(session: &'a ApiSession) -> Option<ServicesApi<'a>> {
    if let Some(ApiAccess::Api(api)) = session.access() { api.services() } else { None }
}

/// Takes a host's steps until it has none left. The API can only replace a whole Service, so each step is decided
/// from a live read. `found` is the listed Service at first, and the last read afterwards.
pub async fn run(
    context: &Context<'_>,
    session: &ApiSession<'_>,
    mut host: TailnetHost,
    found: &mut Option<TailscaleService>,
    decide: impl Fn(&TailnetHost, Listed) -> ServiceStep,
) -> Result<(), StepError> {
    let Some(api) = api_of(session) else { return Ok(()) };
    let (hosts, name) = (context.api::<TailnetHost>(), host.spec.hostname.clone());
    *found = match api.get(&name).await? {
        None if found.is_some() => api.list().await?.into_iter().find(|service| service.name == name),
        live => live,
    };
    for _ in 0..STEPS_PER_JOB {
        match decide(&host, Listed::Found(found.as_ref())) {
            ServiceStep::Idle(_) => return Ok(()),
            ServiceStep::Put(service) => {
                api.put(&service).await.map_err(|error| match (error, service.addresses.as_slice()) {
                    (control::Error::Rejected(cause), [address]) if found.is_none() => {
                        StepError::Refused(service::address_lost(&host, address, &cause))
                    }
                    (error, _) => error.into(),
                })?;
                tracing::info!(host = host.name_any(), comment = service.comment, tags = %service.tags, "wrote svc:{name}");
                *found = api.get(&name).await?;
            }
            ServiceStep::Record(record) => {
                if found.as_ref().is_some_and(|service| service.addresses == record.addresses) {
                    host.annotations_mut().remove(names::REKEY);
                }
                host.spec.service = Some(record);
                host = cluster::replace(&hosts, &host).await?;
            }
            ServiceStep::Approve { devices, record, .. } => return approve(context, api, host, &devices, record).await,
            ServiceStep::Delete => {
                let message = format!("deleting svc:{name}, as the user removed the host and its retention ended");
                context.events.post(Event::normal(&host, Reason::ServiceDeleted, message));
                api.delete(&name).await?;
                *found = None;
            }
            ServiceStep::DeleteHost => return Ok(cluster::delete(&hosts, &host).await?),
        }
    }
    let tags = Tags::from_checked(&host.spec.tags);
    let cause = format!("the control server does not keep the comment of svc:{name}, or its tags {tags}");
    Err(StepError::Refused(Fault::new(Reason::RequestRefused, cause)))
}

/// A device is approved only once. If its replica does not see that approval, it is on its way or was revoked.
async fn approve(
    context: &Context<'_>,
    api: ServicesApi<'_>,
    mut host: TailnetHost,
    devices: &[String],
    record: HostService,
) -> Result<(), StepError> {
    let (name, mut revoked) = (host.spec.hostname.clone(), Vec::new());
    for device in devices {
        if !service::was_approved(&host, device) {
            api.approve(&name, device).await?;
        } else if !api.is_approved(&name, device).await? {
            revoked.push(device.as_str());
        }
    }
    if host.spec.service.as_ref() != Some(&record) {
        host.spec.service = Some(record);
        cluster::replace(&context.api(), &host).await?;
    }
    if revoked.is_empty() { Ok(()) } else { Err(StepError::Refused(service::revoked(&name, &revoked))) }
}
