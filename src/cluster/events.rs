//! Kubernetes Events. They are posted from a queue, so that a failing post never blocks a controller.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use kube::{Api, Client};
use tokio::sync::mpsc;

use super::{Error, Object, create};
use crate::crd::names;
use crate::model::{Fault, Problem, Reason, Source, shorten};
use crate::runtime::Backoff;

const QUEUE: usize = 2000;
const MESSAGE_LIMIT: usize = 1000;
/// The API server keeps an Event for an hour, and a lasting problem must stay visible.
const REPEAT_AFTER: Duration = Duration::from_mins(50);
const PER_SOURCE: usize = 100;

#[derive(Clone)]
pub struct Event {
    about: ObjectReference,
    warning: bool,
    reason: Reason,
    message: String,
}

impl Event {
    pub fn normal(about: &impl Object, reason: Reason, message: impl Into<String>) -> Self {
        Self { about: about.object_ref(&()), warning: false, reason, message: message.into() }
    }

    pub fn warning(about: &impl Object, reason: Reason, message: impl Into<String>) -> Self {
        Self { warning: true, ..Self::normal(about, reason, message) }
    }

    pub fn of_fault(about: ObjectReference, Fault { reason, message }: Fault) -> Self {
        Self { about, warning: true, reason, message }
    }

    /// One Warning for each problem. A source with more than `PER_SOURCE` problems gets one Warning for all the rest.
    pub fn of_problems(problems: &[Problem]) -> Vec<Self> {
        let mut counts = HashMap::<&str, usize>::new();
        let mut events = Vec::new();
        for problem in problems {
            let source = &problem.source;
            let count = counts.entry(&source.uid).or_default();
            *count += 1;
            let (reason, message) = match count.checked_sub(PER_SOURCE + 1) {
                None => (problem.fault.reason, problem.to_string()),
                Some(0) => (
                    Reason::TooManyProblems,
                    format!("more than {PER_SOURCE} entries have a problem; fix the problems shown to see the rest"),
                ),
                Some(_) => continue,
            };
            events.push(Self { about: reference_to(source), warning: true, reason, message });
        }
        events
    }

    /// One Normal Event for each of the first `PER_SOURCE` notices about a source.
    pub fn of_good_news(notices: &[Problem]) -> impl Iterator<Item = Self> {
        let events = Self::of_problems(notices).into_iter().filter(|event| event.reason != Reason::TooManyProblems);
        events.map(|event| Self { warning: false, ..event })
    }

    fn into_object(self, namespace: &str) -> core::Event {
        let now = Timestamp::now();
        let name = format!("{}.{:x}", names::OPERATOR, now.as_nanosecond());
        core::Event {
            metadata: ObjectMeta { name: Some(name), namespace: Some(namespace.to_owned()), ..ObjectMeta::default() },
            involved_object: self.about,
            type_: Some(if self.warning { "Warning" } else { "Normal" }.to_owned()),
            reason: Some(self.reason.to_string()),
            message: Some(shorten(&self.message, MESSAGE_LIMIT)),
            source: Some(EventSource { component: Some(names::OPERATOR.to_owned()), host: None }),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..core::Event::default()
        }
    }
}

fn reference_to(source: &Source) -> ObjectReference {
    ObjectReference {
        api_version: Some(source.kind.api_version().to_owned()),
        kind: Some(source.kind.name().to_owned()),
        namespace: source.reference().namespace,
        name: Some(source.name.clone()),
        uid: Some(source.uid.clone()),
        ..ObjectReference::default()
    }
}

pub struct Events(mpsc::Sender<Event>);

impl Events {
    /// Events are posted only while the returned future runs.
    pub fn new(client: Client) -> (Self, impl Future<Output = ()>) {
        let (sender, mut queue) = mpsc::channel::<Event>(QUEUE);
        let posting = async move {
            while let Some(event) = queue.recv().await {
                // Events about a cluster-scoped object belong in the default namespace.
                let namespace = event.about.namespace.clone().unwrap_or_else(|| "default".to_owned());
                let (api, event) = (Api::namespaced(client.clone(), &namespace), event.into_object(&namespace));
                let mut backoff = Backoff::quick();
                while let Err(Error::Unavailable(_)) = create(&api, &event).await {
                    backoff.wait().await;
                }
            }
        };
        (Self(sender), posting)
    }

    /// Logs the Event, and posts it unless the queue is full.
    pub fn post(&self, event: Event) {
        let Event { about: ObjectReference { kind, namespace, name, .. }, warning, reason, message } = &event;
        if *warning {
            tracing::warn!(kind, namespace, name, reason = reason.name(), "{message}");
        } else {
            tracing::info!(kind, namespace, name, reason = reason.name(), "{message}");
        }
        let _ = self.0.try_send(event);
    }

    /// Like `post`, for an Event that the next pass offers again. If the queue is full, logs nothing and returns false.
    fn offer(&self, event: Event) -> bool {
        let has_room = self.0.capacity() > 0;
        if has_room {
            self.post(event);
        }
        has_room
    }
}

/// Events about lasting problems. Each is posted when it appears and after `REPEAT_AFTER`, and not at every pass.
#[derive(Default)]
pub struct ActiveEvents(HashMap<(Option<String>, String), Instant>);

impl ActiveEvents {
    pub fn update(&mut self, events: &Events, current: impl IntoIterator<Item = Event>) {
        let before = std::mem::take(&mut self.0);
        for event in current {
            let key = (event.about.uid.clone(), event.message.clone());
            let recent =
                before.get(&key).or(self.0.get(&key)).copied().filter(|posted| posted.elapsed() < REPEAT_AFTER);
            if let Some(posted) = recent.or_else(|| events.offer(event).then(Instant::now)) {
                self.0.insert(key, posted);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[test]
    fn a_full_queue_loses_no_log_line() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
        let (sender, _queue) = mpsc::channel(1);
        tracing::subscriber::with_default(subscriber, || {
            let events = Events(sender);
            for message in ["the first", "the second"] {
                events.post(Event::normal(&Secret::default(), Reason::DeviceDeleted, message));
            }
        });
        assert!(std::fs::read_to_string(log).unwrap().contains("the second"));
    }
}
