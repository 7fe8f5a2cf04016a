//! Watches which pods have which addresses. The replica does that itself, since an address can go to another
//! namespace's pod while the operator is down.

use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::watcher::{self, Event, watcher};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::plan::egress::callers::{AllowedCallers, CallerVerdict, PodAddresses};
use crate::proxy::settings::Settings;
use crate::runtime::Backoff;

/// How long the last known addresses admit new connections, once changes can no longer be seen.
const MAX_STALENESS: Duration = Duration::from_secs(30);
/// A watch does not notice a lost network for minutes, so it counts as broken after this long without contact.
const MAX_SILENCE: Duration = Duration::from_secs(5);
const CONTACT_CHECK: Duration = Duration::from_secs(1);
/// Whole pods are large, and only their addresses are kept.
const PAGE_SIZE: u32 = 100;

/// What one watch has seen.
#[derive(Default)]
struct PodView {
    pods: PodAddresses,
    is_listed: bool,
    /// Since when the view may be out of date, and why.
    broken: Option<(Instant, String)>,
}

impl PodView {
    fn problem(&self) -> Option<&str> {
        let (since, cause) = self.broken.as_ref()?;
        (!self.is_listed || since.elapsed() > MAX_STALENESS).then_some(cause)
    }
}

pub struct Pods {
    /// The namespace of each watch, or None for the whole cluster. Only an egress replica has any.
    scopes: Vec<(Option<String>, Api<Pod>)>,
    /// One for each scope.
    views: watch::Sender<Vec<PodView>>,
}

impl Pods {
    pub fn new(settings: &Settings) -> Self {
        let Some(client) = settings.pod_reader.clone() else {
            return Self { scopes: Vec::new(), views: watch::Sender::default() };
        };
        let each = |name: &String| (Some(name.clone()), Api::namespaced(client.clone(), name));
        let mut scopes: Vec<_> = settings.watch_namespaces.iter().map(each).collect();
        if scopes.is_empty() {
            scopes.push((None, Api::all(client)));
        }
        Self { views: watch::Sender::new(scopes.iter().map(|_| PodView::default()).collect()), scopes }
    }

    /// `is_in_contact` tells whether the API server answers this replica.
    pub async fn run(&self, is_in_contact: impl Fn() -> bool) {
        let keep = async |index: usize, api: &Api<Pod>| {
            let mut backoff = Backoff::quick();
            loop {
                let (since, cause) = tokio::select! {
                    error = self.follow(index, api, &mut backoff) => (Instant::now(), error),
                    since = silence(&is_in_contact) => (since, "the API server does not answer".to_owned()),
                };
                tracing::warn!(cause, "watching pods");
                self.change(index, |view| {
                    view.broken = Some((view.broken.as_ref().map_or(since, |(first, _)| *first), cause));
                    true
                });
                backoff.wait().await;
            }
        };
        join_all(self.scopes.iter().enumerate().map(|(index, (_, api))| keep(index, api))).await;
    }

    /// Returns why the watch has ended.
    async fn follow(&self, index: usize, api: &Api<Pod>, backoff: &mut Backoff) -> String {
        let unfinished = watcher::Config::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        let mut events = pin!(watcher(api.clone(), unfinished.page_size(PAGE_SIZE).timeout(60)));
        let mut listed = PodAddresses::default();
        loop {
            match events.try_next().await {
                Ok(Some(Event::Init)) => listed = PodAddresses::default(),
                Ok(Some(Event::InitApply(pod))) => drop(listed.update(&pod)),
                Ok(Some(Event::InitDone)) => {
                    backoff.reset();
                    self.change(index, |view| {
                        *view = PodView { pods: std::mem::take(&mut listed), is_listed: true, broken: None };
                        true
                    });
                }
                Ok(Some(Event::Apply(pod))) => self.change(index, |view| view.pods.update(&pod)),
                Ok(Some(Event::Delete(pod))) => self.change(index, |view| view.pods.remove(&pod)),
                Ok(None) => return "the watch has ended".to_owned(),
                Err(error) => return error.to_string(),
            }
        }
    }

    fn change(&self, index: usize, change: impl FnOnce(&mut PodView) -> bool) {
        self.views.send_if_modified(|views| views.get_mut(index).is_some_and(change));
    }

    /// Waits until each watch has listed its pods, or has failed to.
    pub async fn tried(&self) {
        let mut views = self.views.subscribe();
        let _ = views.wait_for(|views| views.iter().all(|view| view.is_listed || view.broken.is_some())).await;
    }

    /// Why some of these callers cannot be identified.
    pub fn problem(&self, callers: &AllowedCallers) -> Option<String> {
        let AllowedCallers::PodsOf(allowed) = callers else { return None };
        let views = self.views.borrow();
        let mut all = self.scopes.iter().zip(views.iter());
        let cause = all.find_map(|((namespace, _), view)| {
            view.problem().filter(|_| namespace.as_ref().is_none_or(|name| allowed.contains(name)))
        })?;
        Some(format!("callers are refused, because a replica cannot read which pods they are: {cause}"))
    }

    /// For a new connection. It waits up to `patience` for an unknown address to appear.
    pub async fn judge(&self, callers: &AllowedCallers, address: IpAddr, patience: Duration) -> CallerVerdict {
        let (mut views, mut verdict) = (self.views.subscribe(), CallerVerdict::Unknown);
        let is_known = views.wait_for(|views| {
            verdict = judge(views.iter().filter(|view| view.problem().is_none()), callers, address);
            verdict != CallerVerdict::Unknown
        });
        drop(timeout(patience, is_known).await);
        verdict
    }

    /// For an open connection, which an outage of the API server does not end.
    pub fn still_allows(&self, callers: &AllowedCallers, address: IpAddr) -> bool {
        judge(self.views.borrow().iter(), callers, address) == CallerVerdict::Allowed
    }

    /// Resolves when `still_allows` has become false.
    pub async fn lost(&self, callers: &AllowedCallers, address: IpAddr) {
        let mut views = self.views.subscribe();
        let _ = views.wait_for(|views| judge(views.iter(), callers, address) != CallerVerdict::Allowed).await;
    }
}

fn judge<'a>(views: impl Iterator<Item = &'a PodView>, callers: &AllowedCallers, address: IpAddr) -> CallerVerdict {
    callers.judge(views.flat_map(|view| view.pods.namespaces_at(address.to_canonical(), Timestamp::now())))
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[tokio::test]
    async fn old_knowledge_keeps_connections_open_and_admits_no_new_ones() {
        let (callers, address) = (AllowedCallers::PodsOf(["a".to_owned()].into()), [10, 0, 0, 1].into());
        let pod = json!({"metadata": {"namespace": "a", "name": "app"}, "status": {"podIP": "10.0.0.1"}});
        for (age, expected) in
            [(MAX_STALENESS / 2, CallerVerdict::Allowed), (MAX_STALENESS * 2, CallerVerdict::Unknown)]
        {
            let mut view =
                PodView { is_listed: true, broken: Some((Instant::now() - age, "down".into())), ..<_>::default() };
            view.pods.update(&from_value(pod.clone()).unwrap());
            let pods = Pods { scopes: Vec::new(), views: watch::Sender::new(vec![view]) };
            assert_eq!(pods.judge(&callers, address, Duration::ZERO).await, expected);
            assert!(pods.still_allows(&callers, address));
        }
    }
}
