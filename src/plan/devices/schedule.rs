//! Chooses the steps that one pass runs.

use super::Step;

/// How many steps one pass takes at the same time.
const BATCH: usize = 16;

/// Whether a pass should read a new list of devices first. Lists are rate-limited, and waiting for one must not delay
/// the steps that need no list, such as first keys.
pub fn wants_fresh_list<'a>(mut due: impl Iterator<Item = &'a Step> + Clone, may_list_now: bool) -> bool {
    due.clone().any(Step::needs_fresh_list) && (may_list_now || due.all(Step::needs_fresh_list))
}

/// The steps to take now, and whether others are left for the next pass.
pub fn batch<Host>(due: Vec<(Host, Step)>, has_fresh_list: bool) -> (Vec<(Host, Step)>, bool) {
    let (ready, waiting): (Vec<_>, Vec<_>) =
        due.into_iter().partition(|(_, step)| has_fresh_list || !step.needs_fresh_list());
    let has_more = ready.len() > BATCH || !waiting.is_empty();
    (ready.into_iter().filter(|(_, step)| *step != Step::List).take(BATCH).collect(), has_more)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::devices::Cause;

    const FIRST_KEY: Step = Step::Issue(Cause::NewHost);

    #[test]
    fn first_keys_never_wait_for_a_list() {
        for (due, may_list_now, expected) in [
            (vec![FIRST_KEY], true, false),
            (vec![FIRST_KEY, Step::Retire], false, false),
            (vec![FIRST_KEY, Step::Retire], true, true),
            (vec![Step::Retire], false, true),
        ] {
            assert_eq!(wants_fresh_list(due.iter(), may_list_now), expected, "{due:?} {may_list_now}");
        }
    }

    #[test]
    fn nothing_is_destroyed_on_an_old_list() {
        let due = vec![(1, Step::Retire), (2, FIRST_KEY), (3, Step::List), (4, Step::Issue(Cause::DeviceGone))];
        assert_eq!(batch(due.clone(), false), (vec![(2, FIRST_KEY)], true));
        assert_eq!(batch(due, true).0.iter().map(|(host, _)| *host).collect::<Vec<_>>(), [1, 2, 4]);
        let (steps, has_more) = batch(vec![((), FIRST_KEY); BATCH + 1], false);
        assert_eq!((steps.len(), has_more), (BATCH, true));
    }
}
