//! The steps that must wait, after they ran or for the limiter.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use tokio::time::Instant;

use crate::crd::TailnetHost;
use crate::crd::conditions::Condition;
use crate::plan::devices::schedule::HostStep;
use crate::runtime::Backoff;

pub struct Pause {
    /// The pause ends early if the step or the host's tags change.
    pub step: HostStep,
    tags: Vec<String>,
    until: Instant,
    backoff: Backoff,
    pub condition: Option<Condition>,
    pub next_key: Option<Timestamp>,
}

impl Pause {
    fn is_about(&self, host: &TailnetHost, step: &HostStep) -> bool {
        self.step == *step && self.tags == host.spec.tags
    }
}

/// By the host's name.
#[derive(Default)]
pub struct Pauses(pub HashMap<String, Pause>);

impl Pauses {
    pub fn get(&self, host: &TailnetHost, step: &HostStep) -> Option<&Pause> {
        self.0.get(&host.name_any()).filter(|pause| pause.is_about(host, step))
    }

    pub fn is_paused(&self, host: &TailnetHost, step: &HostStep) -> bool {
        self.get(host, step).is_some_and(|pause| pause.until > Instant::now())
    }

    /// Pauses a step for `wait`, or with exponential back-off if that is None.
    pub fn start(&mut self, host: &TailnetHost, step: HostStep, wait: Option<Duration>) -> &mut Pause {
        let mut backoff = match self.0.remove(&host.name_any()) {
            Some(earlier) if earlier.is_about(host, &step) => earlier.backoff,
            _ => Backoff::new(Duration::from_millis(500), Duration::from_mins(1)),
        };
        let until = Instant::now() + wait.unwrap_or_else(|| backoff.delay());
        let pause = Pause { step, tags: host.spec.tags.clone(), until, backoff, condition: None, next_key: None };
        self.0.entry(host.name_any()).insert_entry(pause).into_mut()
    }

    pub fn time_to_next_end(&self) -> Option<Duration> {
        self.0.values().filter_map(|pause| pause.until.checked_duration_since(Instant::now())).min()
    }
}
