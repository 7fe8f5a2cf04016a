//! Decides the changes to a device's approved routes and to the tailnet's split DNS.
//!
//! The host's spec records a change before it is made, and until it is undone. So after any crash the operator knows
//! what is its own, and leaves the rest alone.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use crate::crd::{Router, SeenApprovals, SplitDns, TailnetHostSpec};
use crate::model::subnet::{EXIT_ROUTES, overlap};
use crate::model::{Fault, Reason};

#[derive(Debug, PartialEq)]
pub enum Approval {
    Done,
    /// Write these to `approvedRoutes` and `seenApprovals`.
    Record(Vec<String>, Option<SeenApprovals>),
    /// Replace the device's approved routes.
    Set(BTreeSet<String>),
}

/// `approved` are the device's approved routes now. The routes in `withheld` are not approved.
pub fn approval(spec: &TailnetHostSpec, approved: &BTreeSet<String>, withheld: &BTreeSet<String>) -> Approval {
    let wanted: BTreeSet<_> = spec.router.iter().flat_map(Router::advertised).collect();
    let revoked = revoked(spec, approved);
    let ours = &spec.approved_routes.iter().cloned().collect::<BTreeSet<_>>() - &revoked;
    let (missing, stale) = (&missing(spec, approved) - withheld, &ours - &wanted);
    let is_learnt = |route: &String| spec.router.as_ref().is_some_and(|it| it.app_connector) && !wanted.contains(route);
    // A stale route leaves the record before it is withdrawn, so that the withdrawal is not taken for an admin's.
    let seen = SeenApprovals {
        machine_key: machine_key(spec).to_owned(),
        approved: approved.difference(&stale).filter(|route| !is_learnt(route)).cloned().collect(),
        revoked: revoked.into_iter().collect(),
    };
    let seen = Some(seen).filter(|seen| !seen.approved.is_empty() || !seen.revoked.is_empty());
    let next = &(approved | &missing) - &stale;
    let ours = Vec::from_iter(&(&ours | &missing) - &(&stale - approved));
    if ours != spec.approved_routes || seen != spec.seen_approvals {
        Approval::Record(ours, seen)
    } else if next != *approved {
        Approval::Set(next)
    } else {
        Approval::Done
    }
}

fn machine_key(spec: &TailnetHostSpec) -> &str {
    spec.key.as_ref().map_or("", |key| &key.machine_key)
}

/// The routes whose approval an admin has withdrawn. That holds for the host's later devices too, until an admin
/// approves the route.
fn revoked(spec: &TailnetHostSpec, approved: &BTreeSet<String>) -> BTreeSet<String> {
    let Some(seen) = &spec.seen_approvals else { return BTreeSet::new() };
    let of_this_device = seen.approved.iter().filter(|_| seen.machine_key == machine_key(spec));
    of_this_device.chain(&seen.revoked).filter(|route| !approved.contains(*route)).cloned().collect()
}

/// The routes that the operator is asked to approve, and that never had an approval.
fn missing(spec: &TailnetHostSpec, approved: &BTreeSet<String>) -> BTreeSet<String> {
    let wanted = spec.role().router().filter(|router| router.approve).map(Router::advertised).unwrap_or_default();
    &(&BTreeSet::from_iter(wanted) - approved) - &revoked(spec, approved)
}

/// The cluster's Service ranges that are about to be approved. Many clusters have the same ranges, and would then
/// answer for each other, so these must be compared with the tailnet's other routes first.
pub fn missing_service_ranges(spec: &TailnetHostSpec, approved: &BTreeSet<String>) -> BTreeSet<String> {
    let ranges = spec.role().router().map_or(&[][..], |router| &router.service_ranges);
    missing(spec, approved)
        .into_iter()
        .filter(|route| ranges.iter().any(|range| routes_overlap(route, range)))
        .collect()
}

/// Why some wanted routes stay unapproved. `overlaps` has another device's route for each withheld Service range.
pub fn why_withheld(
    spec: &TailnetHostSpec,
    approved: &BTreeSet<String>,
    overlaps: &BTreeMap<String, String>,
) -> Option<Fault> {
    if let Some((range, other)) = overlaps.first_key_value() {
        let advice = format!(
            "the Service range {range} overlaps the approved route {other}, so clients could reach the wrong cluster; \
             remove that route, or advertise this range as a 4via6 prefix in place of clusterServices"
        );
        return Some(Fault::new(Reason::RoutesOverlap, advice));
    }
    let revoked = revoked(spec, approved);
    let route = spec.role().router()?.advertised().into_iter().find(|route| revoked.contains(route))?;
    let advice = format!("an admin has revoked the approval of {route}; remove it here, or have an admin approve it");
    Some(Fault::new(Reason::ApprovalRevoked, advice))
}

/// An exit node's routes take only what no other route does, so they overlap nothing.
pub fn routes_overlap(a: &str, b: &str) -> bool {
    let subnet = |route: &str| route.parse::<IpNet>().ok().filter(|prefix| !EXIT_ROUTES.contains(prefix));
    subnet(a).zip(subnet(b)).is_some_and(|(a, b)| overlap(&a, &b))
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

    fn connector(wanted: &[u8], approve: bool) -> Option<Router> {
        (!wanted.is_empty()).then(|| Router { routes: strings(wanted), approve, ..Router::default() })
    }

    /// Runs the steps to their end, and returns the device's approved routes.
    fn settle(spec: &mut TailnetHostSpec, approved: &[u8]) -> BTreeSet<String> {
        let mut approved: BTreeSet<_> = strings(approved);
        loop {
            match approval(spec, &approved, &BTreeSet::new()) {
                Approval::Done => return approved,
                Approval::Record(ours, seen) => (spec.approved_routes, spec.seen_approvals) = (ours, seen),
                Approval::Set(next) => {
                    assert!((&next ^ &approved).iter().all(|route| spec.approved_routes.contains(route)));
                    approved = next;
                }
            }
        }
    }

    #[test]
    fn only_the_operators_own_approvals_are_withdrawn() {
        // Wanted, whether to approve, ours and approved before, ours and approved after.
        for (wanted, approve, before, after) in [
            (&[1, 2][..], true, (&[][..], &[2, 9][..]), (&[1][..], &[1, 2, 9][..])),
            (&[], true, (&[1], &[1, 2, 9]), (&[], &[2, 9])),
            (&[1, 2], false, (&[1, 3], &[1, 3]), (&[1], &[1])),
            // The operator crashed after it recorded the route.
            (&[1], true, (&[1], &[]), (&[1], &[1])),
        ] {
            let router = connector(wanted, approve);
            let mut spec = TailnetHostSpec { router, approved_routes: strings(before.0), ..<_>::default() };
            let approved = settle(&mut spec, before.1);
            assert_eq!((spec.approved_routes, approved), (strings(after.0), strings(after.1)), "{wanted:?}");
        }
    }

    #[test]
    fn only_an_admin_approves_what_an_admin_revoked() {
        let mut spec = TailnetHostSpec::default();
        // The machine key, the wanted routes, and the approved routes before and after.
        for (story, key, wanted, before, after) in [
            ("2 is an admin's", "a", &[1, 2, 3][..], &[2][..], &[1, 2, 3][..]),
            ("an admin revokes", "a", &[1, 2, 3], &[3], &[3]),
            ("the Connector is deleted", "a", &[], &[3], &[]),
            ("and comes back", "a", &[1, 2, 3], &[], &[3]),
            ("the device is replaced", "b", &[1, 2, 3], &[], &[3]),
            ("an admin approves", "b", &[1, 2, 3], &[1, 3], &[1, 3]),
            ("that approval is the admin's", "b", &[3], &[1, 3], &[1, 3]),
        ] {
            spec.key.get_or_insert_default().machine_key = key.into();
            spec.router = connector(wanted, true);
            assert_eq!(settle(&mut spec, before), strings(after), "{story}");
        }
    }

    #[test]
    fn only_service_ranges_are_compared_with_other_routes() {
        let router = Router { service_ranges: strings(&[2]), exit_node: true, ..connector(&[1, 2], true).unwrap() };
        let spec = TailnetHostSpec { router: Some(router), ..<_>::default() };
        assert_eq!(missing_service_ranges(&spec, &BTreeSet::new()), strings(&[2]));
        assert_eq!(missing_service_ranges(&spec, &strings(&[2])), strings(&[]));
        for (other, overlaps) in
            [("10.0.0.0/8", true), ("10.2.3.0/24", true), ("10.3.0.0/16", false), ("0.0.0.0/0", false)]
        {
            assert_eq!(routes_overlap("10.2.0.0/16", other), overlaps, "{other}");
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
