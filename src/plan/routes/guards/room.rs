//! The limit on the guards that one TailnetHost stores. A guard is never left out, since that would open its paths.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::guard::{Guard, GuardRule, GuardedBackend};
use crate::model::port::stored_size;
use crate::model::{Audience, PathMatch};

const MAX_BYTES: usize = 120_000;
/// For the namespace that owns the host, and for each other one. None can use up the room.
const OWNER_BYTES: usize = 60_000;
const TENANT_BYTES: usize = 15_000;

/// Replaces the guards of each namespace that does not fit with one that closes all its rules, and returns those
/// namespaces too. The guards in force come first, so that no namespace takes another's room.
pub fn fit(by_namespace: Vec<Vec<Guard>>, owner: &str, current: &[Guard]) -> (Vec<Guard>, BTreeSet<Option<String>>) {
    let mut in_force = BTreeMap::<_, usize>::new();
    for guard in current {
        *in_force.entry(&guard.source.namespace).or_default() += stored_size(guard);
    }
    let namespace_of = |guards: &[Guard]| guards.first().and_then(|guard| guard.source.namespace.clone());
    let (mut closed, mut used, mut growing) = (BTreeSet::new(), 0, Vec::new());
    for guards in &by_namespace {
        let (namespace, size) = (namespace_of(guards), guards.iter().map(stored_size).sum::<usize>());
        if size > if namespace.as_deref() == Some(owner) { OWNER_BYTES } else { TENANT_BYTES } {
            closed.insert(namespace);
            continue;
        }
        let kept = in_force.get(&namespace).map_or(0, |before| size.min(*before));
        used += kept;
        growing.extend((size > kept).then_some((size - kept, namespace)));
    }
    growing.sort();
    for (growth, namespace) in growing {
        used += growth;
        closed.extend((used > MAX_BYTES).then_some(namespace));
    }
    let kept = by_namespace.into_iter().flat_map(|guards| {
        if closed.contains(&namespace_of(&guards)) { Vec::from_iter(guards.first().map(everything_of)) } else { guards }
    });
    (kept.collect(), closed)
}

fn everything_of(Guard { source, .. }: &Guard) -> Guard {
    let backends = Vec::from_iter(source.namespace.as_deref().map(GuardedBackend::any_in));
    let rules = vec![GuardRule { matches: vec![PathMatch::StartsWith(String::new()).into()], backends }];
    Guard { by_name: true, rules, ..Guard::new(source.clone(), Audience::nobody()) }
}
