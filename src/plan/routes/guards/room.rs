//! The limit on the guards that one TailnetHost stores. A guard is never left out, since that would open its paths.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::guard::{Guard, GuardRule, GuardedBackend};
use crate::model::port::stored_size;
use crate::model::{Audience, PathMatch};

const MAX_BYTES: usize = 100_000;

/// Replaces the guards of each namespace that does not fit with one that closes all its rules, and returns those
/// namespaces too. The guards in force come first, so that no namespace takes another's room.
pub fn fit(guards: impl Iterator<Item = Guard>, current: &[Guard]) -> (Vec<Guard>, BTreeSet<Option<String>>) {
    let mut in_force = BTreeMap::<_, usize>::new();
    for guard in current {
        *in_force.entry(&guard.source.namespace).or_default() += stored_size(guard);
    }
    let mut by_namespace = BTreeMap::<_, (usize, Vec<Guard>)>::new();
    for guard in guards {
        let (size, all) = by_namespace.entry(guard.source.namespace.clone()).or_default();
        *size += stored_size(&guard);
        all.push(guard);
    }
    let before = |namespace: &Option<String>| in_force.get(namespace).copied().unwrap_or(0);
    let mut used: usize = by_namespace.iter().map(|(namespace, (size, _))| before(namespace).min(*size)).sum();
    let mut by_size: Vec<_> = by_namespace.iter().map(|(namespace, (size, _))| (*size, namespace.clone())).collect();
    by_size.sort();
    let mut closed = BTreeSet::new();
    for (size, namespace) in by_size {
        let growth = size.saturating_sub(before(&namespace));
        if growth == 0 || used + growth <= MAX_BYTES {
            used += growth;
        } else {
            closed.insert(namespace);
        }
    }
    let kept = by_namespace.into_iter().flat_map(|(namespace, (_, guards))| {
        if closed.contains(&namespace) { Vec::from_iter(guards.first().map(everything_of)) } else { guards }
    });
    (kept.collect(), closed)
}

fn everything_of(Guard { source, .. }: &Guard) -> Guard {
    let backends = Vec::from_iter(source.namespace.as_deref().map(GuardedBackend::any_in));
    let rules = vec![GuardRule { matches: vec![PathMatch::StartsWith(String::new()).into()], backends }];
    Guard { by_name: true, rules, ..Guard::new(source.clone(), Audience::nobody()) }
}
