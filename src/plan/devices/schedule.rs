//! Chooses the steps that one pass runs.

use super::Step;
use super::service::ServiceStep;

/// How many steps one pass takes at the same time.
const BATCH: usize = 16;

/// The next step of a host of any role.
#[derive(Clone, Debug, PartialEq)]
pub enum HostStep {
    Device(Step),
    Service(ServiceStep),
}

impl HostStep {
    /// Whether the scheduler runs it. Devices that the list lacks are read apart from the other steps.
    pub fn is_work(&self) -> bool {
        !matches!(self, Self::Device(Step::Idle(_) | Step::Get(_)) | Self::Service(ServiceStep::Idle(_)))
    }

    fn needs_fresh_list(&self) -> bool {
        matches!(self, Self::Device(step) if step.needs_fresh_list())
    }

    pub fn needs_fresh_services(&self) -> bool {
        matches!(self, Self::Service(step) if !matches!(step, ServiceStep::Idle(_) | ServiceStep::Approve { .. }))
    }
}

/// Whether a pass should read a new list of devices first. Lists are rate-limited, and waiting for one must not delay
/// the steps that need no list, such as first keys.
pub fn wants_fresh_list<'a>(mut due: impl Iterator<Item = &'a HostStep> + Clone, may_list_now: bool) -> bool {
    due.clone().any(HostStep::needs_fresh_list) && (may_list_now || due.all(HostStep::needs_fresh_list))
}

/// The steps to take now, and whether others are left for the next pass.
pub fn batch<Host>(due: Vec<(Host, HostStep)>, has_fresh_list: bool) -> (Vec<(Host, HostStep)>, bool) {
    let (ready, waiting): (Vec<_>, Vec<_>) =
        due.into_iter().partition(|(_, step)| has_fresh_list || !step.needs_fresh_list());
    let has_more = ready.len() > BATCH || !waiting.is_empty();
    (ready.into_iter().filter(|(_, step)| *step != HostStep::Device(Step::List)).take(BATCH).collect(), has_more)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::devices::Cause;

    const FIRST_KEY: HostStep = HostStep::Device(Step::Issue(Cause::NewHost));
    const RETIRE: HostStep = HostStep::Device(Step::Retire);

    #[test]
    fn first_keys_never_wait_for_a_list() {
        for (due, may_list_now, expected) in [
            (vec![FIRST_KEY], true, false),
            (vec![FIRST_KEY, RETIRE], false, false),
            (vec![FIRST_KEY, RETIRE], true, true),
            (vec![RETIRE], false, true),
            (vec![RETIRE, HostStep::Service(ServiceStep::Delete)], false, false),
        ] {
            assert_eq!(wants_fresh_list(due.iter(), may_list_now), expected, "{due:?} {may_list_now}");
        }
    }

    #[test]
    fn nothing_is_destroyed_on_an_old_list() {
        let due = vec![
            (1, RETIRE),
            (2, FIRST_KEY),
            (3, HostStep::Device(Step::List)),
            (4, HostStep::Device(Step::Issue(Cause::DeviceGone))),
        ];
        assert_eq!(batch(due.clone(), false), (vec![(2, FIRST_KEY)], true));
        assert_eq!(batch(due, true).0.iter().map(|(host, _)| *host).collect::<Vec<_>>(), [1, 2, 4]);
        let (steps, has_more) = batch(vec![((), FIRST_KEY); BATCH + 1], false);
        assert_eq!((steps.len(), has_more), (BATCH, true));
    }
}
