//! Gives Connectors and PeerRelays their hosts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::generated::ReservedNames;
use super::{Candidate, Planner, admission, object_name};
use crate::crd::{GroupType, ProxyGroup, Relay, TailnetHostSpec};
use crate::model::{Fault, HostEntry, Hostname, Problem, Reason, Source, Tags};
use crate::source::host::HostRequest;

pub(super) struct Placing<'a> {
    reserved: &'a ReservedNames,
    /// Gets an entry for each request without a host, so that its device is kept.
    broken: &'a mut Vec<HostEntry>,
    /// By TailnetHost name. They have no routes of their own yet.
    pub hosts: BTreeMap<String, TailnetHostSpec>,
    parents: BTreeMap<String, Arc<Source>>,
}

impl<'a> Placing<'a> {
    pub fn new(reserved: &'a ReservedNames, broken: &'a mut Vec<HostEntry>) -> Self {
        Self { reserved, broken, hosts: BTreeMap::new(), parents: BTreeMap::new() }
    }
}

impl Planner<'_> {
    pub(super) fn plan_relays(&mut self, requests: &[(HostRequest, Relay)], placing: &mut Placing) {
        let hosts = &self.snapshot.hosts;
        let key = |relay: &Relay| (relay.name.clone(), relay.replica);
        let current: BTreeMap<_, _> = self
            .snapshot
            .hosts
            .iter()
            .filter_map(|(name, host)| Some((key(host.spec.role().relay()?), name)))
            .collect();
        let requests = requests.iter().map(|(host, relay)| {
            let current = current.get(&key(relay)).copied();
            // Without its Elastic IP, a load balancer would lose its address.
            let last_good = current.filter(|_| host.group.is_err()).and_then(|name| hosts[name].spec.role().relay());
            (host, current, last_good.unwrap_or(relay))
        });
        for (name, relay) in self.place_all(requests.collect(), placing) {
            placing.hosts.entry(name).and_modify(|spec| spec.relay = Some(relay.clone()));
        }
    }

    /// Each request comes with the TailnetHost that it has now. Returns those that get a host, with its name.
    pub(super) fn place_all<T>(
        &mut self,
        mut requests: Vec<(&HostRequest, Option<&String>, T)>,
        placing: &mut Placing,
    ) -> Vec<(String, T)> {
        let hosts = &self.snapshot.hosts;
        let stored = |name: Option<&String>| Some((name?.clone(), &hosts.get(name?)?.spec));
        // A request that has its name keeps it. After that, the oldest goes first.
        requests.sort_by_cached_key(|(request, current, _)| {
            let hostname = stored(*current).map(|(_, spec)| spec.hostname.as_str());
            (hostname != Some(request.name.as_ref().map_or("", Hostname::as_str)), Arc::clone(&request.source))
        });
        let mut placed = Vec::new();
        for (request, current, own) in requests {
            let outcome =
                self.place(request, placing.reserved, &placing.parents).map_err(|Fault { reason, message }| {
                    let last_good = stored(current).filter(|(name, spec)| {
                        !placing.hosts.contains_key(name) && self.check_group(&spec.group).is_ok()
                    });
                    let stays = last_good
                        .as_ref()
                        .map(|(_, spec)| format!(". Until then the last good host stays, {}", spec.hostname));
                    self.report(&request.source, "spec", Fault::new(reason, message + &stays.unwrap_or_default()));
                    last_good.map(|(name, spec)| (name, spec.clone()))
                });
            if let Ok((name, spec)) | Err(Some((name, spec))) = outcome {
                placing.hosts.insert(
                    name.clone(),
                    TailnetHostSpec { routes: Vec::new(), guards: Vec::new(), router: None, relay: None, ..spec },
                );
                placing.parents.insert(name.clone(), Arc::clone(&request.source));
                placed.push((name, own));
            } else if let Ok(host) = request.name.clone() {
                placing.broken.push(HostEntry { source: Arc::clone(&request.source), key: "spec".to_owned(), host });
            }
        }
        placed
    }

    pub(super) fn report(&mut self, source: &Arc<Source>, key: &str, fault: Fault) {
        self.problems.push(Problem { source: Arc::clone(source), key: key.to_owned(), fault });
    }

    fn check_group(&self, name: &str) -> Result<&ProxyGroup, Fault> {
        let group = self.snapshot.groups.get(name);
        group
            .filter(|group| admission::may_use(group, GroupType::Ingress, None).is_ok() && !group.publishes_services())
            .map(AsRef::as_ref)
            .ok_or_else(|| {
                let advice = format!(
                    "there is no ingress ProxyGroup {name} whose hosts are devices; create it, or set spec.proxyGroup"
                );
                Fault::new(Reason::GroupNotFound, advice)
            })
    }

    fn place(
        &self,
        request: &HostRequest,
        reserved: &ReservedNames,
        taken: &BTreeMap<String, Arc<Source>>,
    ) -> Result<(String, TailnetHostSpec), Fault> {
        let (host, group_name) = (request.name.clone()?, request.group.clone()?);
        let group = self.check_group(&group_name)?;
        let tailnet = group.other_tailnet(&self.policy.control_server);
        let name = object_name(host.as_str(), tailnet);
        reserved.refusal(&name, &host).map_or(Ok(()), Err)?;

        let current = self.snapshot.hosts.get(&name).map(|host| &host.spec);
        let handed_to = self.handed_to(host.as_str());
        let owner = handed_to.or(current.map(|spec| &spec.owner)).or(self.snapshot.identity_owners.get(&name));
        // Connectors go first, and must not take the host of a PeerRelay.
        let of_relay =
            current.and_then(|spec| spec.role().parent()).filter(|parent| parent.kind != request.source.kind);
        let holder = match (taken.get(&name).map(|other| other.reference()).or(of_relay), owner) {
            (Some(other), _) => Some(other.to_string()),
            _ if current.is_some_and(|spec| !spec.role().has_device()) => Some("a Tailscale Service".to_owned()),
            _ if host == self.policy.shared_host => Some("all namespaces".to_owned()),
            (_, owner) => owner.and_then(|owner| self.as_tenant(owner)).map(|tenant| format!("namespace {tenant}")),
        };
        if let Some(holder) = holder {
            return Err(Fault::new(
                Reason::HostTaken,
                format!("host {host} belongs to {holder}; set {}", request.field),
            ));
        }
        let spec = TailnetHostSpec {
            hostname: host.to_string(),
            group: group_name,
            tags: request.tags.clone()?.unwrap_or_else(|| group.tags(&self.policy.default_tags)).to_vec(),
            owner: self.policy.namespace.clone(),
            control_server: tailnet.cloned(),
            main: false,
            handed_over: false,
            unclaimed_since: None,
            kept_because: None,
            log_out: false,
            egress: None,
            replica: None,
            ..current.cloned().unwrap_or_default()
        };
        Ok((name, spec))
    }

    /// Only a router shares its host, and only with administrators' routes. Those get its group and tags.
    pub(super) fn share_with_parent(&mut self, host: &TailnetHostSpec, candidates: &mut Vec<Candidate>) {
        let (name, tags) = (&host.hostname, Tags::from_checked(&host.tags));
        let parent = host.role().parent().map(|parent| parent.to_string()).unwrap_or_default();
        let is_shared = host.role().router().is_some_and(|router| !router.app_connector);
        self.refuse_failing(candidates, |planner, Candidate { claim, config, .. }| {
            if !is_shared || planner.as_tenant(planner.owner_of(claim)).is_some() {
                let advice = format!("host {name} belongs to {parent}; use another name");
                return Err(Fault::new(Reason::HostTaken, advice));
            }
            if config.group.as_ref().is_some_and(|group| *group != host.group)
                || config.tags.as_ref().is_some_and(|named| *named != tags)
            {
                let advice = format!("host {name} has the group and tags of {parent}; remove the annotation");
                return Err(Fault::new(Reason::HostDisagrees, advice));
            }
            Ok(())
        });
        for Candidate { config, .. } in candidates {
            (config.group, config.tags) = (Some(host.group.clone()), Some(tags.clone()));
        }
    }
}
