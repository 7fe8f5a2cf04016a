//! Decides which egress Services get the device that they ask for.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;

use super::EgressSnapshot;
use crate::crd::{EgressDevice, ProxyGroup, TailnetHost, TailnetHostSpec, names};
use crate::model::{Fault, Hostname, Reason};
use crate::plan::routes::admission::{check_hostname, check_tags, refusal, tenant_rules};
use crate::plan::routes::limits::HOSTS_PER_GROUP;
use crate::plan::routes::object_name;
use crate::plan::shares::Shares;
use crate::source::egress::{DeviceRequest, EgressService};

pub struct Devices<'a> {
    snapshot: &'a EgressSnapshot<'a>,
    stored: BTreeMap<String, &'a TailnetHost>,
    /// By TailnetHost name: the Service that asked first, its group, and what it got.
    granted: BTreeMap<String, (&'a EgressService, String, EgressDevice)>,
    /// By group.
    shares: BTreeMap<String, Shares>,
    /// The hosts that `shares` has, each with its group and its owner.
    counted: BTreeSet<[String; 3]>,
}

impl<'a> Devices<'a> {
    /// The hosts that are in use count first, so that a quota refuses only new ones.
    pub fn new(snapshot: &'a EgressSnapshot) -> Self {
        let stored = snapshot.hosts.iter().map(|host| (host.name_any(), &**host)).collect();
        let mut devices =
            Self { snapshot, stored, granted: BTreeMap::new(), shares: BTreeMap::new(), counted: BTreeSet::new() };
        let is_used = |host: &TailnetHost| host.is_claimed() || host.spec.kept_because.is_some();
        for host in snapshot.hosts.iter().filter(|host| host.spec.egress.is_some() && is_used(host)) {
            devices.count(host.name_any(), &host.spec.group, &host.spec.owner);
        }
        devices
    }

    fn tenant<'n>(&self, namespace: &'n str) -> Option<&'n str> {
        (namespace != self.snapshot.policy.namespace).then_some(namespace)
    }

    fn count(&mut self, host: String, group: &str, namespace: &str) {
        let (tenant, is_new) =
            (self.tenant(namespace), self.counted.insert([host, group.to_owned(), namespace.to_owned()]));
        self.shares.entry(group.to_owned()).or_insert_with(|| Shares::new(HOSTS_PER_GROUP)).add(tenant, is_new.into());
    }

    /// A Service that had a device must not fall back to its group's because it is exposed.
    fn check_exposed(&self, service: &EgressService) -> Result<(), Fault> {
        let has_served = |spec: &TailnetHostSpec| {
            spec.role().egress().filter(|egress| egress.replica.is_empty()).is_some_and(|egress| {
                egress.routes.iter().any(|route| route.service == service.key())
                    || spec.former_sources.contains(&service.source.to_string())
            })
        };
        let Some(host) = self.stored.values().find(|host| service.is_exposed && has_served(&host.spec)) else {
            return Ok(());
        };
        let advice = format!(
            "an exposed Service cannot dial as host {}; expose another Service, or remove that host",
            host.spec.hostname
        );
        Err(Fault::new(Reason::HostDisagrees, advice))
    }

    /// `name` is the TailnetHost's.
    fn check_owner(&self, name: &str, host: &Hostname, namespace: &str) -> Result<(), Fault> {
        let owners = [self.stored.get(name).map(|stored| &stored.spec.owner), self.snapshot.identity_owners.get(name)];
        let other = owners.into_iter().flatten().find(|owner| *owner != namespace);
        let (cause, fix) = match (self.snapshot.handed_to.get(host.as_str()), other) {
            (Some(new), _) if new != namespace => (
                format!("a main ConfigMap hands host {host} to namespace {new}"),
                format!("ask an administrator to correct {}{host}", names::HOST_OWNER_PREFIX),
            ),
            (None, Some(owner)) => (
                format!("host {host} belongs to namespace {owner}"),
                format!("ask an administrator to set {}{host} on a main ConfigMap", names::HOST_OWNER_PREFIX),
            ),
            _ => return Ok(()),
        };
        Err(Fault::new(Reason::HostTaken, format!("{cause}; {fix}, or choose another name with {}", names::HOSTNAME)))
    }

    /// Call it for the oldest Service first. None if the Service uses the replicas' devices.
    pub fn admit(&mut self, service: &'a EgressService, group: &ProxyGroup) -> Result<Option<EgressDevice>, Fault> {
        let Some(DeviceRequest { hostname, tags, exit_node }) = service.device.clone()? else {
            return self.check_exposed(service).map(|()| None);
        };
        let (policy, namespace) = (self.snapshot.policy, service.source.namespace.as_str());
        let name = object_name(hostname.as_str(), group.other_tailnet(&policy.control_server));
        let (handed_to, mut quota) = (self.snapshot.handed_to.get(hostname.as_str()), None);
        if self.tenant(namespace).is_some() {
            let rules = tenant_rules(group, self.snapshot.namespace_labels.get(namespace))?;
            check_tags(group, rules, namespace, tags.as_ref(), &policy.default_tags)?;
            let patterns = rules.and_then(|rules| rules.hostnames.as_ref()).filter(|_| handed_to.is_none());
            patterns
                .map_or(Ok(()), |patterns| check_hostname(&hostname, namespace, patterns))
                .map_err(|it| refusal(group, &it))?;
            quota = rules.and_then(|rules| rules.max_hosts);
        }
        let tags = tags.unwrap_or_else(|| group.tags(&policy.default_tags)).to_vec();
        let device = EgressDevice { hostname: hostname.to_string(), tags, exit_node };

        self.check_owner(&name, &hostname, namespace)?;
        let is_of_other_kind = self.stored.get(&name).map(|host| &host.spec).is_some_and(|spec| {
            let is_of_a_service = spec.role().egress().is_some_and(|egress| egress.replica.is_empty());
            !spec.role().has_device() || !is_of_a_service && spec.unclaimed_since.is_none()
        });
        let is_reserved = hostname == policy.shared_host
            || self.snapshot.groups.values().any(|other| other.reserves(hostname.as_str()));
        let first = self.granted.get(&name);
        if is_of_other_kind || is_reserved || first.is_some_and(|(other, ..)| other.source.namespace != namespace) {
            let advice = format!("host {hostname} is in use; choose another name with {}", names::HOSTNAME);
            return Err(Fault::new(Reason::HostTaken, advice));
        } else if let Some((other, ..)) = first.filter(|(_, on, got)| *on != group.name_any() || *got != device) {
            let cause =
                format!("{} gives host {hostname} another group, other tags or another exit node", other.source);
            return Err(Fault::new(
                Reason::HostDisagrees,
                format!("{cause}; choose another name with {}", names::HOSTNAME),
            ));
        }
        let is_new = !self.counted.contains(&[name.clone(), group.name_any(), namespace.to_owned()]);
        if let Some(shares) = self.shares.get(&group.name_any()).filter(|_| is_new) {
            let full = |limit| {
                Fault::new(
                    Reason::LimitReached,
                    format!("ProxyGroup {} has reached {limit}; use another group", group.name_any()),
                )
            };
            shares.check(self.tenant(namespace), 1, "hosts").map_err(full)?;
        }
        let used = self.shares.get(&group.name_any()).map_or(0, |shares| shares.used_by(namespace));
        if let Some(quota) = quota.filter(|quota| is_new && used >= (*quota).into()) {
            let advice = format!(
                "namespace {namespace} has reached its quota of {quota} hosts; remove one, or raise maxHosts in spec.tenants"
            );
            return Err(Fault { reason: Reason::LimitReached, ..refusal(group, &advice) });
        }
        self.count(name.clone(), &group.name_any(), namespace);
        self.granted.entry(name).or_insert_with(|| (service, group.name_any(), device.clone()));
        Ok(Some(device))
    }
}
