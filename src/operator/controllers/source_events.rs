//! Events that tell a source what happens to its granted routes. A ConfigMap and an Ingress have no conditions, and a
//! team cannot read the TailnetHosts.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use jiff::Timestamp;

use crate::cluster::{ActiveEvents, Event};
use crate::model::{Fault, Problem, Reason, Severity, SourceKind};
use crate::operator::caches::{Caches, by_name};
use crate::operator::context::Context;
use crate::operator::results::Results;
use crate::plan::routes::Grant;
use crate::plan::status::route;
use crate::runtime::{Wake, reconcile};

/// A source's UID, and a key in it.
type SourceKey = (String, String);

pub async fn run(context: &Context<'_>, caches: &Caches, results: &Results) {
    let mut wake = Wake::on(&[&results.routes]);
    let hosts = caches.hosts.subscribe(&mut wake).await;

    let mut warnings = ActiveEvents::default();
    // The last message about each line that serves. None until the first pass, which repeats no earlier leader's Events.
    let mut announced: Option<BTreeMap<SourceKey, String>> = None;
    reconcile("source Events", wake, context.settings.resync, async || {
        let Some(routes) = results.routes.borrow().clone() else { return Ok(None) };
        let (hosts, now) = (by_name(hosts), Timestamp::now());
        let with_problem: BTreeSet<_> = routes.problems.iter().map(|problem| (&problem.source, &problem.key)).collect();
        let (mut failing, mut news, mut serving, mut again) = (Vec::new(), Vec::new(), BTreeMap::new(), None);
        for Grant { source, key, host, route: granted } in &routes.granted {
            let Some(host) = hosts.get(host).filter(|_| !with_problem.contains(&(source, key))) else { continue };
            let Some(state) = route::condition(host, granted) else { continue };
            let entry = (source.uid.clone(), key.clone());
            let before = announced.as_ref().map(|announced| announced.get(&entry));
            let fault = Fault::new(state.reason, state.message);
            let notice = Problem { source: Arc::clone(source), key: key.clone(), fault };
            let delay = route::warning_delay(host, now);
            if state.reason == Reason::Serving {
                if source.kind != SourceKind::Service && !source.main {
                    serving.insert(entry, notice.fault.message.clone());
                    news.extend(before.is_some_and(|before| before != Some(&notice.fault.message)).then_some(notice));
                }
            } else if delay.is_some() || state.reason.severity() == Severity::Waiting {
                serving.extend(before.flatten().map(|message| (entry, message.clone())));
                again = again.into_iter().chain(delay).min();
            } else {
                failing.push(notice);
            }
        }
        announced = Some(serving);
        warnings.update(&context.events, Event::of_problems(&failing));
        Event::of_good_news(&news).for_each(|event| context.events.post(event));
        Ok::<_, Infallible>(again)
    })
    .await;
}
