//! Decides the changes to a device's approved routes and to the tailnet's split DNS.
//!
//! The host's spec records a change before it is made, and until it is undone. So after any crash the operator knows
//! what is its own, and leaves the rest alone.

use std::collections::{BTreeMap, BTreeSet};

use crate::crd::{Router, SplitDns, TailnetHostSpec};

#[derive(Debug, PartialEq)]
pub enum Approval {
    Done,
    /// Write this to `approvedRoutes`.
    Record(Vec<String>),
    /// Replace the device's approved routes.
    Set(BTreeSet<String>),
}

/// `approved` are the device's approved routes now.
pub fn approval(spec: &TailnetHostSpec, approved: &BTreeSet<String>) -> Approval {
    let wanted: BTreeSet<_> = spec.router.iter().flat_map(Router::advertised).collect();
    let ours: BTreeSet<_> = spec.approved_routes.iter().cloned().collect();
    let is_automatic = spec.role().router().is_some_and(|router| router.approve);
    let (missing, stale) = (if is_automatic { &wanted - approved } else { BTreeSet::new() }, &ours - &wanted);
    let next = &(approved | &missing) - &stale;
    if !missing.is_subset(&ours) {
        Approval::Record(ours.union(&missing).cloned().collect())
    } else if next != *approved {
        Approval::Set(next)
    } else if stale.is_empty() {
        Approval::Done
    } else {
        Approval::Record(ours.difference(&stale).cloned().collect())
    }
}

#[derive(Debug, PartialEq)]
pub enum Dns {
    Done,
    /// The domain has these other name servers.
    Taken(Vec<String>),
    /// Write this to `splitDNS`.
    Record(Option<SplitDns>),
    Add(SplitDns),
    Remove(SplitDns),
}

/// `domains` is the tailnet's split DNS now. `shared` has the entries that other hosts want and have recorded.
pub fn dns(spec: &TailnetHostSpec, domains: &BTreeMap<String, Vec<String>>, shared: &[&SplitDns]) -> Dns {
    let wanted = spec.role().router().and_then(|router| router.dns.as_ref());
    let nameservers = |entry: &SplitDns| domains.get(&entry.domain).cloned().unwrap_or_default();
    if let Some(old) = spec.split_dns.as_ref().filter(|old| Some(*old) != wanted) {
        let is_only_ours = nameservers(old) == [old.nameserver.clone()] && !shared.contains(&old);
        return if is_only_ours { Dns::Remove(old.clone()) } else { Dns::Record(None) };
    }
    let Some(wanted) = wanted else { return Dns::Done };
    match nameservers(wanted) {
        found if spec.split_dns.is_none() && (found.is_empty() || shared.contains(&wanted)) => {
            Dns::Record(Some(wanted.clone()))
        }
        found if found.is_empty() => Dns::Add(wanted.clone()),
        found if wanted.is_served_by(&found) => Dns::Done,
        found => Dns::Taken(found),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strings<C: FromIterator<String>>(numbers: &[u8]) -> C {
        numbers.iter().map(|number| format!("10.{number}.0.0/16")).collect()
    }

    #[test]
    fn only_the_operators_own_approvals_are_withdrawn() {
        // Wanted, whether to approve, ours and approved before, ours and approved after.
        for (wanted, approve, before, after) in [
            (&[1, 2][..], true, (&[][..], &[2, 9][..]), (&[1][..], &[1, 2, 9][..])),
            (&[], true, (&[1], &[1, 2, 9]), (&[], &[2, 9])),
            (&[1, 2], false, (&[1, 3], &[1, 3]), (&[1], &[1])),
            (&[1], true, (&[1], &[]), (&[1], &[1])),
        ] {
            let router = Router { routes: strings(wanted), approve, ..Router::default() };
            let mut spec =
                TailnetHostSpec { router: Some(router), approved_routes: strings(before.0), ..<_>::default() };
            let mut approved: BTreeSet<_> = strings(before.1);
            loop {
                match approval(&spec, &approved) {
                    Approval::Done => break,
                    Approval::Record(ours) => spec.approved_routes = ours,
                    Approval::Set(next) => {
                        assert!((&next ^ &approved).iter().all(|route| spec.approved_routes.contains(route)));
                        approved = next;
                    }
                }
            }
            assert_eq!((spec.approved_routes, approved), (strings(after.0), strings(after.1)), "{wanted:?}");
        }
    }

    #[test]
    fn only_the_operators_own_dns_entry_is_changed() {
        let entry = || SplitDns { domain: "svc.test".into(), nameserver: "a".into() };
        for (wants, has_recorded, nameservers, is_shared, step) in [
            (true, false, &[][..], false, Dns::Record(Some(entry()))),
            (true, true, &[], false, Dns::Add(entry())),
            (true, false, &["a"], false, Dns::Done),
            (true, false, &["a"], true, Dns::Record(Some(entry()))),
            (true, true, &["b"], false, Dns::Taken(vec!["b".into()])),
            (false, true, &["a"], false, Dns::Remove(entry())),
            (false, true, &["a"], true, Dns::Record(None)),
            (false, true, &["a", "b"], false, Dns::Record(None)),
            (false, false, &["a"], false, Dns::Done),
        ] {
            let router = Some(Router { dns: wants.then(entry), ..Router::default() });
            let spec = TailnetHostSpec { router, split_dns: has_recorded.then(entry), ..<_>::default() };
            let domains = [("svc.test".to_owned(), nameservers.iter().map(ToString::to_string).collect())].into();
            assert_eq!(dns(&spec, &domains, is_shared.then_some(&entry()).as_slice()), step);
        }
    }
}
