//! Watches which pods have which addresses. The replica does that itself, since an address can go to another
//! namespace's pod while the operator is down.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::watcher;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::crd::GroupType;
use crate::model::Caller;
use crate::plan::egress::callers::{AllowedCallers, CallerVerdict, PodAddresses};
use crate::proxy::forward::headers::CallerHeaders;
use crate::proxy::forward::view::{self, Summary, View};
use crate::proxy::settings::Settings;

/// How long a caller waits for its address to appear in a pod's status.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// The callers that may wait at one time. They take no slot, so that strangers cannot use those up.
pub static WAITING: Semaphore = Semaphore::const_new(1024);

type PodView = View<PodAddresses>;

impl Summary for PodAddresses {
    type Kind = Pod;

    fn selection() -> watcher::Config {
        watcher::Config::default().fields("status.phase!=Succeeded,status.phase!=Failed")
    }

    fn on_update(&mut self, pod: &Pod) -> bool {
        self.update(pod)
    }

    fn on_delete(&mut self, pod: &Pod) -> bool {
        self.remove(pod)
    }
}

pub struct Pods {
    /// The namespace of each watch, or None for the whole cluster.
    scopes: Vec<(Option<String>, Api<Pod>)>,
    /// One for each scope.
    views: watch::Sender<Vec<PodView>>,
    /// The pods are watched only while this is set.
    pub is_needed: watch::Sender<bool>,
}

impl Pods {
    pub fn new(settings: &Settings) -> Self {
        let (client, is_needed) =
            (settings.pod_reader.clone(), watch::Sender::new(settings.group_type == GroupType::Egress));
        let each = |name: &String| (Some(name.clone()), Api::namespaced(client.clone(), name));
        let mut scopes: Vec<_> = settings.watch_namespaces.iter().map(each).collect();
        if scopes.is_empty() {
            scopes.push((None, Api::all(client)));
        }
        Self { views: watch::Sender::new(scopes.iter().map(|_| PodView::default()).collect()), scopes, is_needed }
    }

    /// `is_in_contact` tells whether the API server answers this replica.
    pub async fn run(&self, is_in_contact: impl Fn() -> bool) {
        let keep = async |index: usize, api: &Api<Pod>| {
            view::keep(api, &self.views, |views| views.get_mut(index), &is_in_contact).await;
        };
        let mut changes = self.is_needed.subscribe();
        while changes.wait_for(|is_needed| *is_needed).await.is_ok() {
            tokio::select! {
                _ = join_all(self.scopes.iter().enumerate().map(|(index, (_, api))| keep(index, api))) => {}
                () = async { drop(changes.wait_for(|is_needed| !is_needed).await) } => {}
            }
            self.views.send_modify(|views| views.fill_with(PodView::default));
        }
    }

    /// Waits until each watch has listed its pods, or has failed to.
    pub async fn tried(&self) {
        let mut views = self.views.subscribe();
        let _ = views.wait_for(|views| views.iter().all(View::is_tried)).await;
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

    /// The namespace of the pod that has an address, unless that is a proxy. It waits for an unknown address to appear.
    pub async fn namespace_at(&self, address: IpAddr) -> Option<String> {
        let place = WAITING.try_acquire();
        let (mut views, mut found) = (self.views.subscribe(), None);
        let is_known = views.wait_for(|views| {
            let current = views.iter().filter(|view| view.problem().is_none());
            let all: BTreeSet<_> =
                current.flat_map(|view| view.seen.namespaces_at(address, Timestamp::now())).collect();
            let is_proxy = views.iter().any(|view| view.seen.has_proxy_at(address));
            found = all.first().filter(|_| all.len() == 1 && !is_proxy).map(|name| (*name).to_owned());
            found.is_some() || is_proxy
        });
        drop(timeout(if place.is_ok() { PATIENCE } else { Duration::ZERO }, is_known).await);
        found
    }

    /// For the log.
    pub fn identify(&self, address: IpAddr) -> Arc<CallerHeaders> {
        let views = self.views.borrow();
        let namespace =
            views.iter().find_map(|view| view.seen.namespaces_at(address, Timestamp::now()).next()).map(str::to_owned);
        Arc::new(CallerHeaders::new(Caller { namespace, ..Caller::default() }))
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
    callers.judge(views.flat_map(|view| view.seen.namespaces_at(address.to_canonical(), Timestamp::now())))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use tokio::time::Instant;

    use super::view::MAX_STALENESS;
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
            view.seen.update(&from_value(pod.clone()).unwrap());
            let pods =
                Pods { is_needed: watch::Sender::default(), scopes: Vec::new(), views: watch::Sender::new(vec![view]) };
            assert_eq!(pods.judge(&callers, address, Duration::ZERO).await, expected);
            assert!(pods.still_allows(&callers, address));
        }
    }
}
