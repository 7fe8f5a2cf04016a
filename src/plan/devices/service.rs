//! Decides the next step for a host that is a Tailscale Service.
//!
//! The API can only replace a whole Service, so every step is decided again from a live read of it. The Service's own
//! mark says whose it is, so a crash between two steps loses nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::crd::conditions::Condition;
use crate::crd::{HostService, TailnetHost, names};
use crate::model::{Fault, Owner, Reason, Tags, TailscaleService, quote};

/// What the API says about the Service of a host's name.
#[derive(Clone, Copy)]
pub enum Listed<'a> {
    Pending,
    Failed(&'a Fault),
    Found(Option<&'a TailscaleService>),
}

pub struct ServiceFacts<'a> {
    pub host: &'a TailnetHost,
    pub listed: Listed<'a>,
    /// The hosts of the replicas that serve Services, in any group.
    pub replicas: &'a [Arc<TailnetHost>],
    pub installation: &'a str,
    /// Whether the user has removed the host, and its retention has passed.
    pub is_due: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ServiceStep {
    /// There is nothing to do. The condition, if any, is the host's DeviceSynced.
    Idle(Option<Condition>),
    /// Create or replace the Service.
    Put(TailscaleService),
    /// Write this to the host, and remove its rekey annotation once it has addresses.
    Record(HostService),
    /// These devices advertise the Service, and see no approval. Approve those that never had one, and then write
    /// `record` to the host. `meanwhile` is the host's DeviceSynced unless that fails.
    Approve {
        devices: Vec<String>,
        record: HostService,
        meanwhile: Condition,
    },
    Delete,
    DeleteHost,
}

pub fn decide(facts: &ServiceFacts) -> ServiceStep {
    let ServiceFacts { host, installation, .. } = *facts;
    let (spec, recorded) = (&host.spec, host.spec.service.clone().unwrap_or_default());
    let found = match facts.listed {
        Listed::Pending => return ServiceStep::Idle(None),
        Listed::Failed(fault) => return without_api(facts, &recorded, fault),
        Listed::Found(found) => found,
    };
    let us = Owner { id: installation.to_owned(), shares: recorded.shared };
    // An admin may have replaced the comment of a Service that has no copy of its owners yet.
    let is_recorded =
        |service: &TailscaleService| !recorded.addresses.is_empty() && recorded.addresses == service.addresses;
    let owners = found.and_then(|service| service.owners().or_else(|| is_recorded(service).then(|| vec![us.clone()])));
    let position = owners.iter().flatten().position(|owner| owner.id == installation);
    if !host.is_claimed() {
        return match (found.zip(owners), position) {
            _ if !facts.is_due => ServiceStep::Idle(None),
            (Some((_, owners)), Some(_)) if owners.len() == 1 => ServiceStep::Delete,
            (Some((service, mut owners)), Some(position)) => {
                owners.remove(position);
                ServiceStep::Put(service.with_owners(&owners))
            }
            _ => ServiceStep::DeleteHost,
        };
    }
    let tags = Tags::from_checked(&spec.tags);
    // Approvals end with their Service.
    let is_same = |service: &TailscaleService| recorded.addresses.is_empty() || recorded.addresses == service.addresses;
    if !recorded.approved_devices.is_empty() && !found.is_some_and(is_same) {
        return ServiceStep::Record(HostService { approved_devices: Vec::new(), ..recorded });
    }
    let Some(service) = found else {
        // A Service that was deleted gets its address again, unless the user gives that up.
        let is_kept = |address: &&String| address.contains('.') && !matches!(host.rekey_request(), Ok(Some(_)));
        let addresses = recorded.addresses.iter().filter(is_kept).cloned().collect();
        let service = TailscaleService { name: spec.hostname.clone(), addresses, tags, ..<_>::default() };
        return ServiceStep::Put(service.with_owners(&[us]));
    };
    let refusal = if position.is_none() { why_not_joined(service, owners.as_deref(), &us, &tags) } else { None };
    let mut owners = owners.unwrap_or_default();
    match (refusal, position.and_then(|position| owners.get_mut(position))) {
        (Some(_), _) if !recorded.addresses.is_empty() => {
            return ServiceStep::Record(HostService { addresses: Vec::new(), ..recorded });
        }
        (Some(advice), _) => return ServiceStep::Idle(Some(Condition::no(Reason::NameTaken, advice))),
        (None, Some(ours)) => *ours = us,
        (None, None) => owners.push(us),
    }
    // Only the first owner sets the tags, so that two installations never undo each other's writes.
    let is_first = owners.first().is_some_and(|first| first.id == installation);
    let marked = service.with_owners(&owners);
    if marked != *service || is_first && service.tags != tags {
        let tags = if is_first { tags } else { service.tags.clone() };
        ServiceStep::Put(TailscaleService { tags, ..marked })
    } else if recorded.addresses != service.addresses || matches!(host.rekey_request(), Ok(Some(_))) {
        ServiceStep::Record(HostService { addresses: service.addresses.clone(), ..recorded })
    } else if recorded.approved_devices != service.approved_devices(installation) {
        // The Service has a copy, so that a new installation knows what an admin has revoked.
        if recorded.approved_devices.is_empty() {
            ServiceStep::Record(HostService { approved_devices: service.approved_devices(installation), ..recorded })
        } else {
            ServiceStep::Put(service.with_approved_devices(installation, &recorded.approved_devices))
        }
    } else if service.tags == tags {
        let published = Condition::yes(Reason::Published, format!("it is the Tailscale Service svc:{}", service.name));
        approvals(facts, &recorded, published)
    } else {
        approvals(facts, &recorded, Condition::no(Reason::TagsRefused, other_tags(service)))
    }
}

/// A failure shows only on a host that needs the API.
fn without_api(facts: &ServiceFacts, recorded: &HostService, fault: &Fault) -> ServiceStep {
    // After a passing failure, a host may have a Service that it has not recorded.
    let is_lasting = [Reason::ServicesUnavailable, Reason::PermissionMissing].contains(&fault.reason);
    if facts.is_due && recorded.addresses.is_empty() && is_lasting {
        return ServiceStep::DeleteHost;
    }
    let needs_api = facts.is_due || facts.host.is_claimed() && recorded.addresses.is_empty();
    ServiceStep::Idle(needs_api.then(|| fault.into()))
}

/// Every approval is recorded, whoever made it, so that the operator never repeats one that an admin has revoked.
fn approvals(facts: &ServiceFacts, recorded: &HostService, meanwhile: Condition) -> ServiceStep {
    let host = facts.host;
    let (mut devices, mut approved) = (Vec::new(), BTreeSet::new());
    for replica in facts.replicas.iter().filter(|replica| replica.spec.group == host.spec.group) {
        let Some(id) = &replica.spec.device_id else { continue };
        let report = replica.report().filter(|report| replica.is_claimed() && report.device_id.as_ref() == Some(id));
        let report = report.zip(host.metadata.name.as_ref()).and_then(|(report, name)| report.services.get(name));
        let waits = report.is_some_and(|report| !report.approved);
        // An older report may be about an earlier Service of this name.
        let is_current = report.is_some_and(|report| Some(report.generation) >= host.metadata.generation);
        devices.extend(waits.then(|| id.clone()));
        approved.extend((waits || is_current || was_approved(host, id)).then(|| id.clone()));
    }
    let is_recorded = approved.iter().all(|id| was_approved(host, id));
    let record = HostService { approved_devices: approved.into_iter().collect(), ..recorded.clone() };
    match (devices.is_empty(), is_recorded) {
        (true, true) => ServiceStep::Idle(Some(meanwhile)),
        (true, false) => ServiceStep::Record(record),
        (false, _) => ServiceStep::Approve { devices, record, meanwhile },
    }
}

pub fn was_approved(host: &TailnetHost, device: &str) -> bool {
    host.spec.role().service().is_some_and(|service| service.approved_devices.iter().any(|id| id == device))
}

pub fn revoked(name: &str, devices: &[&str]) -> Fault {
    let advice = format!(
        "an admin has revoked the approval of device {} for svc:{name}, so that replica does not serve it; to undo \
         that, approve it in the admin console",
        devices.join(", ")
    );
    Fault::new(Reason::ApprovalRevoked, advice)
}

/// The control server has refused to create a deleted Service again with its address.
pub fn address_lost(host: &TailnetHost, address: &str, cause: &str) -> Fault {
    let advice = format!(
        "svc:{} was deleted, and cannot get {address} again: {cause}. To accept other addresses, annotate the host \
         with {}=true",
        host.spec.hostname,
        names::REKEY
    );
    Fault::new(Reason::RequestRefused, advice)
}

fn other_tags(TailscaleService { name, tags, .. }: &TailscaleService) -> String {
    format!("another installation gives svc:{name} the tags {tags}; use the same tags")
}

fn why_not_joined(service: &TailscaleService, owners: Option<&[Owner]>, us: &Owner, tags: &Tags) -> Option<String> {
    let TailscaleService { name, comment, .. } = service;
    match owners {
        None => Some(format!(
            "the Tailscale Service svc:{name} is not tailport's; use another name, or delete that Service"
        )),
        Some([]) => None,
        Some(owners) if us.shares && owners.iter().all(|owner| owner.shares) => {
            (service.tags != *tags).then(|| other_tags(service))
        }
        Some(_) => Some(format!(
            "the comment of svc:{name} is {}, and this installation is {}; use another name, list the host in \
             sharedHosts in both, or remove a lost installation from that comment",
            quote(comment),
            us.id
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::fixtures as f;

    /// Runs the steps to their end. Returns the Service's comment, and whether the host has its addresses.
    fn settle(comment: Option<&str>, shared: bool, is_removed: bool) -> (Option<String>, bool) {
        let since = is_removed.then(|| f::at(0));
        let spec = json!({"service": {"shared": shared, "addresses": ["old"]}, "unclaimedSince": since});
        let mut host = (*f::host("web", &json!({"spec": spec}))).clone();
        let (addresses, tags) = (vec!["100.80.0.1".to_owned()], "tag:k8s".parse().unwrap());
        let mut found = comment.map(|comment| TailscaleService {
            name: "web".into(),
            addresses: addresses.clone(),
            tags,
            comment: comment.into(),
            ..<_>::default()
        });
        loop {
            let listed = Listed::Found(found.as_ref());
            match decide(&ServiceFacts { host: &host, listed, replicas: &[], installation: "us", is_due: is_removed }) {
                ServiceStep::Idle(_) | ServiceStep::DeleteHost | ServiceStep::Approve { .. } => break,
                ServiceStep::Put(next) => found = Some(TailscaleService { addresses: addresses.clone(), ..next }),
                ServiceStep::Record(next) => host.spec.service = Some(next),
                ServiceStep::Delete => found = None,
            }
        }
        (
            found.map(|service| service.comment.replace("Managed by tailport: ", "")),
            !host.service_addresses().is_empty(),
        )
    }

    #[test]
    fn a_service_is_joined_only_if_all_share_it_and_goes_with_its_last_owner() {
        let marked = |owners: &str| Some(format!("Managed by tailport: {owners}"));
        for (before, shared, is_removed, after, serves) in [
            (None, false, false, Some("us"), true),
            (Some("by hand".to_owned()), true, false, Some("by hand"), false),
            (Some("by hand".to_owned()), true, true, Some("by hand"), false),
            (marked("them"), true, false, Some("them"), false),
            (marked("them (shared)"), false, false, Some("them (shared)"), false),
            (marked("them (shared)"), true, false, Some("them (shared), us (shared)"), true),
            (marked(" US ,"), true, false, Some("us (shared)"), true),
            (marked(""), false, false, Some("us"), true),
            (marked("us (shared), them (shared)"), true, true, Some("them (shared)"), false),
            (marked("them"), false, true, Some("them"), false),
            (marked("us"), false, true, None, false),
        ] {
            let outcome = settle(before.as_deref(), shared, is_removed);
            assert_eq!((outcome.0.as_deref(), outcome.1), (after, serves), "{before:?}");
        }
    }

    #[test]
    fn an_admins_description_neither_takes_the_service_nor_adds_an_owner() {
        let addresses = vec!["100.80.0.1".to_owned()];
        let plain =
            TailscaleService { addresses: addresses.clone(), tags: "tag:k8s".parse().unwrap(), ..<_>::default() };
        let with_copy = plain.with_owners(&[Owner { id: "us".into(), shares: false }]);
        for (service, comment) in [
            (&plain, "Billing API"),
            (&plain, "Managed by tailport: us, ask Bob"),
            (&with_copy, "Billing API"),
            (&with_copy, "Managed by tailport: us; urgent, bob"),
        ] {
            let service = TailscaleService { comment: comment.into(), ..service.clone() };
            let step = |since: Option<_>| {
                let spec = json!({"service": {"addresses": addresses}, "unclaimedSince": since});
                let (host, listed) = (&f::host("web", &json!({"spec": spec})), Listed::Found(Some(&service)));
                decide(&ServiceFacts { host, listed, replicas: &[], installation: "us", is_due: since.is_some() })
            };
            match step(None) {
                ServiceStep::Put(next) => {
                    assert_eq!((&*next.comment, next.annotations), (comment, with_copy.annotations.clone()));
                }
                other => {
                    assert!(matches!(other, ServiceStep::Idle(Some(Condition { is_true: true, .. }))), "{comment}");
                }
            }
            assert_eq!(step(Some(f::at(0))), ServiceStep::Delete, "{comment}");
        }
    }

    #[test]
    fn an_approval_is_recorded_whoever_made_it_and_ends_with_its_service() {
        let service = TailscaleService {
            name: "web".into(),
            addresses: vec!["100.80.0.1".into()],
            tags: "tag:k8s".parse().unwrap(),
            ..<_>::default()
        }
        .with_owners(&[Owner { id: "us".into(), shares: false }]);
        let replaced = TailscaleService { addresses: vec!["100.80.0.2".into()], ..service.clone() };
        // The Service, the recorded devices, the replica's report, and then the devices that wait and the next record.
        for (found, recorded, (approved, generation), expected) in [
            (Some(&service), &["gone"][..], (false, 1), Some(("n1", "n1"))),
            (Some(&service), &[], (true, 2), Some(("", "n1"))),
            (Some(&service), &[], (true, 1), None),
            (Some(&service), &["n1"], (true, 2), None),
            (Some(&service), &["n1"], (false, 2), Some(("n1", "n1"))),
            (Some(&replaced), &["n1"], (false, 2), Some(("", ""))),
            (None, &["n1"], (false, 2), Some(("", ""))),
        ] {
            let spec = json!({"service": {"addresses": service.addresses, "approvedDevices": recorded}});
            let host = f::host("web", &json!({"metadata": {"generation": 2}, "spec": spec}));
            let services = json!({"web": {"approved": approved, "generation": generation}});
            let status = json!({"proxy": {"login": "Running", "deviceID": "n1", "services": services}});
            let replicas =
                &[f::host("default-0", &json!({"spec": {"replica": "0", "deviceID": "n1"}, "status": status}))];
            let ids: Vec<_> = recorded.iter().map(ToString::to_string).collect();
            let found = found.map(|service| service.with_approved_devices("us", &ids));
            let facts = ServiceFacts {
                host: &host,
                listed: Listed::Found(found.as_ref()),
                replicas,
                installation: "us",
                is_due: false,
            };
            let next = match decide(&facts) {
                ServiceStep::Approve { devices, record, .. } => {
                    Some((devices.concat(), record.approved_devices.concat()))
                }
                ServiceStep::Record(record) => Some((String::new(), record.approved_devices.concat())),
                _ => None,
            };
            assert_eq!(
                next.as_ref().map(|(waiting, record)| (&**waiting, &**record)),
                expected,
                "{recorded:?} {approved}"
            );
        }
    }
}
