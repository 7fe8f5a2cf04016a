//! Decides the entries that send a group's names to its DNS host.
//!
//! Each name has an entry of its own, and the domain has none. So the domain's other names resolve as before, even
//! while the host is down. An entry is the operator's if it leads only to the address that the host's spec records.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use crate::crd::conditions::Condition;
use crate::crd::dns_name::domain_of;
use crate::crd::{SplitDns, TailnetHost, TailnetHostSpec};
use crate::model::{Fault, Reason};
use crate::plan::status::route::report_with_addresses;

/// The tailnet's split DNS: the name servers of each domain.
pub type Entries = BTreeMap<String, Vec<String>>;

#[derive(Debug, PartialEq)]
pub enum Step {
    /// The wanted names that have someone else's entry.
    Done(Entries),
    /// Write this to `splitDNS`.
    Record(Option<SplitDns>),
    /// None removes an entry.
    Change(BTreeMap<String, Option<String>>),
}

/// What the API says about one DNS host.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Set { taken: Entries },
    NoApi,
    Failed(Fault),
}

pub fn has_entries(spec: &TailnetHostSpec) -> bool {
    spec.is_name_server() || spec.split_dns.as_ref().is_some_and(|record| record.domain == "*")
}

pub fn address_of(server: &TailnetHost) -> Option<&String> {
    report_with_addresses(server)?.addresses.first()
}

fn entry_for(name: &str) -> &str {
    name.trim_start_matches("*.")
}

/// Of the DNS hosts with the longest domain for a name, the oldest.
fn server_for<'a>(name: &str, servers: &[&'a Arc<TailnetHost>]) -> Option<&'a Arc<TailnetHost>> {
    let ranked = servers.iter().filter_map(|server| {
        Some((
            (Reverse(domain_of(name, &server.spec.domains)?.len()), server.creation_timestamp(), server.name_any()),
            *server,
        ))
    });
    ranked.min_by(|a, b| a.0.cmp(&b.0)).map(|(_, server)| server)
}

/// The entries that each DNS host needs, by its name. `hosts` are those of one tailnet.
pub fn wanted(hosts: &[Arc<TailnetHost>]) -> BTreeMap<String, BTreeSet<String>> {
    let servers: Vec<_> = hosts.iter().filter(|host| host.spec.is_name_server()).collect();
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    for name in hosts.iter().flat_map(|host| host.spec.active_names()).map(|name| entry_for(&name.name)) {
        if let Some(server) = server_for(name, &servers) {
            wanted.entry(server.name_any()).or_default().insert(name.to_owned());
        }
    }
    wanted
}

pub fn decide(spec: &TailnetHostSpec, address: Option<&String>, wanted: &BTreeSet<String>, entries: &Entries) -> Step {
    let Some(SplitDns { nameserver, .. }) = &spec.split_dns else {
        let record = address.filter(|_| spec.is_name_server());
        let record = record.map(|address| SplitDns { domain: "*".to_owned(), nameserver: address.clone() });
        return if record.is_some() { Step::Record(record) } else { Step::Done(Entries::new()) };
    };
    let is_stale = !spec.is_name_server() || address.is_some_and(|address| address != nameserver);
    let ours = entries.iter().filter(|(_, servers)| **servers == [nameserver.clone()]).map(|(name, _)| name);
    // An admin may send a whole domain to the host. Only the end of the address removes that entry.
    let unwanted = ours.filter(|name| is_stale || !wanted.contains(*name) && !spec.domains.contains(name));
    let missing = wanted.iter().filter(|name| !is_stale && entries.get(*name).is_none_or(Vec::is_empty));
    let changes = unwanted.map(|name| (name.clone(), None));
    let changes: BTreeMap<_, _> = changes.chain(missing.map(|name| (name.clone(), Some(nameserver.clone())))).collect();
    if !changes.is_empty() {
        return Step::Change(changes);
    } else if is_stale {
        return Step::Record(None);
    }
    let taken = entries.iter().filter(|(name, servers)| wanted.contains(*name) && !servers.contains(nameserver));
    Step::Done(taken.map(|(name, servers)| (name.clone(), servers.clone())).collect())
}

/// The condition DNSReady by the host's UID: for each DNS host, and for each host with a name that does not resolve.
/// `outcomes` are by the DNS host's name.
pub fn conditions(hosts: &[Arc<TailnetHost>], outcomes: &BTreeMap<String, Outcome>) -> BTreeMap<String, Condition> {
    let servers: Vec<_> = hosts.iter().filter(|host| host.spec.is_name_server()).collect();
    let of_host = |host: &Arc<TailnetHost>| {
        if host.spec.is_name_server() {
            let working =
                || Condition::yes(Reason::SplitDNSSet, format!("the tailnet sends its queries to {}", host.name_any()));
            let outcome = outcomes.get(&host.name_any()).filter(|_| address_of(host).is_some())?;
            return Some(problem(host, outcome, None).unwrap_or_else(working));
        }
        host.spec.active_names().filter(|name| !name.implied).find_map(|name| {
            let Some(server) = server_for(&name.name, &servers) else {
                let advice = format!("{} does not resolve; free the host name {}-dns", name.name, host.spec.group);
                return Some(Condition::no(Reason::SplitDNSMissing, advice));
            };
            problem(server, outcomes.get(&server.name_any())?, Some(entry_for(&name.name)))
        })
    };
    hosts.iter().filter_map(|host| Some((host.uid()?, of_host(host)?))).collect()
}

/// Why a name does not resolve. Without a name, why some do not.
fn problem(server: &TailnetHost, outcome: &Outcome, name: Option<&str>) -> Option<Condition> {
    let is_configured = server.report().and_then(|report| report.router.as_ref()).is_some_and(|seen| seen.has_dns);
    let (reason, cause) = match outcome {
        Outcome::Set { taken } => {
            let (name, others) = taken.iter().find(|(taken, _)| name.is_none_or(|name| name == *taken))?;
            let advice =
                format!("the tailnet sends {name} to {}; remove that entry from its split DNS", others.join(", "));
            return Some(Condition::no(Reason::SplitDNSMissing, advice));
        }
        _ if is_configured => return None,
        Outcome::Failed(fault) => (fault.reason, fault.message.clone()),
        Outcome::NoApi => {
            let address = address_of(server)?;
            let lines = server.spec.domains.iter().map(|domain| format!("\n      {domain}: [\"{address}\"]"));
            let start = "no API can set split DNS; on Headscale, add this to its config file and restart it:";
            (
                Reason::SplitDNSMissing,
                format!("{start}\ndns:\n  nameservers:\n    split:{}", lines.collect::<Vec<_>>().concat()),
            )
        }
    };
    let subject = name.map_or("the group's names do".to_owned(), |name| format!("{name} does"));
    Some(Condition::no(reason, format!("{subject} not resolve on the tailnet: {cause}")))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::inspect::fixtures;

    #[test]
    fn only_the_hosts_own_entries_change() {
        let group = "{apiVersion: tailport.dev/v1alpha1, kind: ProxyGroup, metadata: {name: g}, \
                     spec: {type: ingress, domains: [corp.test]}}";
        let mut spec = fixtures::plan(group).hosts["g-dns"].clone();
        let mut entries: Entries = from_value(json!({
            "corp.test": ["10.0.0.53"], "taken.corp.test": ["10.0.0.9"], "old.corp.test": ["100.64.0.1"],
        }))
        .unwrap();
        let wanted = ["a.corp.test", "taken.corp.test"].map(str::to_owned).into();
        let mut settle = |spec: &mut TailnetHostSpec, address: Option<&str>| loop {
            match decide(spec, address.map(str::to_owned).as_ref(), &wanted, &entries) {
                Step::Done(taken) => break (json!(entries), taken.len()),
                Step::Record(record) => spec.split_dns = record,
                Step::Change(changes) => {
                    entries.extend(changes.into_iter().map(|(name, to)| (name, Vec::from_iter(to))));
                    entries.retain(|_, servers| !servers.is_empty());
                }
            }
        };
        let others = json!({"corp.test": ["10.0.0.53"], "taken.corp.test": ["10.0.0.9"]});
        let with = |address| {
            let mut all = others.clone();
            all["a.corp.test"] = json!([address]);
            (all, 1)
        };
        assert_eq!(settle(&mut spec, Some("100.64.0.1")), with("100.64.0.1"));
        assert_eq!(settle(&mut spec, None), with("100.64.0.1"));
        assert_eq!(settle(&mut spec, Some("100.64.0.2")), with("100.64.0.2"));
        spec.routes.clear();
        assert_eq!((settle(&mut spec, Some("100.64.0.2")), spec.split_dns), ((others, 0), None));
    }
}
