//! A watch outside the operator's namespace, which knows when it may be out of date.

use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::cluster::Object;
use crate::runtime::Backoff;

/// How long the last known state counts, once changes can no longer be seen. An address can go to another pod.
pub const MAX_STALENESS: Duration = Duration::from_secs(30);
/// A watch does not notice a lost network for minutes, so it counts as broken after this long without contact.
const MAX_SILENCE: Duration = Duration::from_secs(5);
const CONTACT_CHECK: Duration = Duration::from_secs(1);
/// Whole objects are large, and only their addresses are kept.
const PAGE_SIZE: u32 = 100;

/// What is kept of the watched objects. Each method returns whether that has changed.
pub trait Summary: Default {
    type Kind: Object;

    fn selection() -> watcher::Config;
    fn on_update(&mut self, object: &Self::Kind) -> bool;
    fn on_delete(&mut self, object: &Self::Kind) -> bool;
}

/// What one watch has seen.
#[derive(Default)]
pub struct View<S> {
    pub seen: S,
    pub is_listed: bool,
    /// Since when the view may be out of date, and why.
    pub broken: Option<(Instant, String)>,
}

impl<S> View<S> {
    pub fn is_tried(&self) -> bool {
        self.is_listed || self.broken.is_some()
    }

    pub fn problem(&self) -> Option<&str> {
        let (since, cause) = self.broken.as_ref()?;
        (!self.is_listed || since.elapsed() > MAX_STALENESS).then_some(cause)
    }
}

/// Keeps the view current that `pick` finds in `shared`. `is_in_contact` tells whether the API server answers this
/// replica. It never ends.
pub async fn keep<T, S: Summary>(
    api: &Api<S::Kind>,
    shared: &watch::Sender<T>,
    pick: impl Fn(&mut T) -> Option<&mut View<S>>,
    is_in_contact: impl Fn() -> bool,
) {
    let change = |change: &mut dyn FnMut(&mut View<S>) -> bool| {
        shared.send_if_modified(|all| pick(all).is_some_and(change));
    };
    let mut backoff = Backoff::quick();
    loop {
        let (since, cause) = tokio::select! {
            error = follow(api, &change, &mut backoff) => (Instant::now(), error),
            since = silence(&is_in_contact) => (since, "the API server does not answer".to_owned()),
        };
        change(&mut |view| {
            let earlier = view.broken.take();
            if earlier.as_ref().is_none_or(|(_, known)| *known != cause) {
                tracing::warn!(cause, namespace = api.namespace(), "watching {}", S::Kind::plural(&()));
            }
            view.broken = Some((earlier.map_or(since, |(first, _)| first), cause.clone()));
            true
        });
        backoff.wait().await;
    }
}

/// Returns why the watch has ended.
async fn follow<S: Summary>(
    api: &Api<S::Kind>,
    change: &impl Fn(&mut dyn FnMut(&mut View<S>) -> bool),
    backoff: &mut Backoff,
) -> String {
    let mut events = pin!(watcher(api.clone(), S::selection().page_size(PAGE_SIZE).timeout(60)));
    let mut listed = S::default();
    loop {
        match events.try_next().await {
            Ok(Some(Event::Init)) => listed = S::default(),
            Ok(Some(Event::InitApply(object))) => drop(listed.on_update(&object)),
            Ok(Some(Event::InitDone)) => {
                backoff.reset();
                change(&mut |view| {
                    *view = View { seen: std::mem::take(&mut listed), is_listed: true, broken: None };
                    true
                });
            }
            Ok(Some(Event::Apply(object))) => change(&mut |view| view.seen.on_update(&object)),
            Ok(Some(Event::Delete(object))) => change(&mut |view| view.seen.on_delete(&object)),
            Ok(None) => return "the watch has ended".to_owned(),
            // An expired watch is routine, and the watcher lists again.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
            Err(error) => return error.to_string(),
        }
    }
}

/// Resolves once the API server has been silent for too long, with the time of the last contact.
async fn silence(is_in_contact: impl Fn() -> bool) -> Instant {
    let mut last_contact = Instant::now();
    while last_contact.elapsed() < MAX_SILENCE {
        sleep(CONTACT_CHECK).await;
        if is_in_contact() {
            last_contact = Instant::now();
        }
    }
    last_contact
}
