//! Warns about tailport's annotations on kinds that the operator watches, but on which they have no effect.

use std::convert::Infallible;

use kube::ResourceExt;

use crate::cluster::{ActiveEvents, Cache, Event, Object};
use crate::model::quote;
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::runtime::{Wake, reconcile};
use crate::source::near_miss;

pub async fn run(context: &Context<'_>, caches: &Caches) {
    let mut wake = Wake::default();
    let groups = caches.groups.subscribe(&mut wake).await;
    let classes = caches.classes.subscribe(&mut wake).await;
    let namespaces = caches.namespaces.subscribe(&mut wake).await;
    let nodes = caches.nodes.subscribe(&mut wake).await;

    let mut events = ActiveEvents::default();
    reconcile("annotations", wake, context.settings.resync, async || {
        events.update(
            &context.events,
            [warnings(groups), warnings(classes), warnings(namespaces), warnings(nodes)].concat(),
        );
        Ok::<_, Infallible>(None)
    })
    .await;
}

fn warnings<K: Object>(cache: &Cache<K>) -> Vec<Event> {
    let mut events = Vec::new();
    for object in cache.all() {
        for (key, fault) in object.annotations().keys().filter_map(|key| Some((key, near_miss::misplaced(key)?))) {
            events.push(Event::warning(&*object, fault.reason, format!("{}: {}", quote(key), fault.message)));
        }
    }
    events
}
