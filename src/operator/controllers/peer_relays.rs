//! The status of PeerRelays.

use jiff::Timestamp;
use kube::{Api, ResourceExt};

use crate::cluster;
use crate::crd::{PeerRelay, TailnetHost};
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::operator::results::Results;
use crate::plan::status::peer_relay;
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::on(&[&results.routes]);
    let relays = caches.peer_relays.subscribe(&mut wake).await;
    let hosts = caches.hosts.subscribe(&mut wake).await;
    let api = Api::<PeerRelay>::all(context.client.clone());
    reconcile("PeerRelay status", wake, context.settings.resync, async || {
        let Some(routes) = results.routes.borrow().clone() else { return Ok(None) };
        let (mut hosts, relays, now) = (hosts.all(), relays.all(), Timestamp::now());
        hosts.sort_by_key(|host| host.name_any());
        let update = async |relay: &PeerRelay| {
            let (uid, name) = (relay.uid().unwrap_or_default(), relay.name_any());
            let is_own = |host: &&TailnetHost| host.spec.role().relay().is_some_and(|own| own.name == name);
            let own: Vec<_> = hosts.iter().map(AsRef::as_ref).filter(is_own).collect();
            let problems: Vec<_> = routes.problems.iter().filter(|problem| problem.source.uid == uid).collect();
            let write = |next: &mut PeerRelay| {
                if routes.peer_relays.get(&uid) == Some(&next.metadata.generation) {
                    peer_relay::update(next, &own, &problems, now);
                }
            };
            cluster::update_status(&api, relay, write).await.map(drop)
        };
        cluster::each(relays.iter().map(|relay| update(relay))).await.map(|()| None)
    })
    .await;
}

pub async fn clear_status(context: &Context<'_>, caches: &Caches) -> Result<(), cluster::Error> {
    let (api, all) = (Api::<PeerRelay>::all(context.client.clone()), caches.peer_relays.listed().await.all());
    let clear = async |relay: &PeerRelay| cluster::update_status(&api, relay, |one| one.status = None).await.map(drop);
    cluster::each(all.iter().map(|relay| clear(relay))).await
}
