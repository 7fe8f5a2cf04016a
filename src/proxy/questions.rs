//! Answers who can reach this replica's routes, and asks the other replicas for the start page.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::routing::post;
use axum::{Json, Router};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::failover::lease::Membership;
use super::forward::group::Reachable;
use super::forward::reach;
use super::host::Replica;
use crate::cluster::{self, replicas};
use crate::crd::names;
use crate::crd::signing_keys::{SigningKeys, audience_of_replica};
use crate::model::SourceRef;
use crate::model::reach::{PATH, Question, RouteReach};
use crate::plan::status;

const KEY_PERIOD: Duration = Duration::from_mins(1);
const KEY_RETRY: Duration = Duration::from_secs(2);

/// Keeps the group's signing keys current. It never ends.
pub async fn follow_keys(replica: Arc<Replica>) {
    let (name, group) = (names::signing_keys(&replica.settings.group), &replica.traffic.group);
    loop {
        let read = cluster::call(replica.secrets.get(&name)).await;
        if let Ok(secret) = &read {
            *group.keys.lock() = Some(Arc::new(SigningKeys::read(secret)));
        }
        sleep(KEY_RETRY).await;
        if read.is_ok() || group.keys().is_some() {
            let _ = timeout(KEY_PERIOD, group.keys_doubted.notified()).await;
        }
    }
}

/// Only a holder of the group's keys gets an answer, since it names the tailnet's users.
pub fn routes(replica: Arc<Replica>) -> Router {
    let answer = async move |request: Request| {
        let (settings, group) = (&replica.settings, &replica.traffic.group);
        let audience = audience_of_replica(&SocketAddr::new(settings.pod_ip, settings.listen.port()).to_string());
        let token = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        if token.zip(group.keys()).and_then(|(token, keys)| keys.verify(token, &audience)).is_none() {
            group.keys_doubted.notify_one();
            return Err(StatusCode::UNAUTHORIZED);
        }
        // Any pod can connect, so the body is read only now.
        let Json(question) = Json::<Question>::from_request(request, &()).await.map_err(|error| error.status())?;
        let is_wanted = |host: &str, source: &SourceRef| {
            question.sources.as_ref().is_none_or(|all| all.get(host).is_some_and(|own| own.contains(source)))
        };
        let answer =
            reach::answer(&replica.requests, &replica.traffic.running_hosts(), &question.from, is_wanted).await;
        answer.map(Json).map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
    };
    Router::new().route(PATH, post(answer))
}

pub async fn reachable_by(client: IpAddr, replica: &Replica, membership: &Membership) -> Reachable {
    let members = membership.member_state.borrow().members.clone();
    let running = members.iter().filter(|member| member.holder.is_some() && member.group == replica.settings.group);
    let (keys, question) = (replica.traffic.group.keys(), Question { sources: None, from: vec![client.to_string()] });
    let addresses = running.filter_map(|member| member.address.parse().ok());
    let answers = join_all(addresses.map(|address| replicas::ask(keys.as_deref(), address, &question))).await;
    let failure = answers.iter().find_map(|answer| answer.as_ref().err());
    let is_whole = failure.inspect(|cause| tracing::warn!(cause, "the start page lacks some hosts")).is_none();
    let works = |route: &RouteReach| {
        let host = replica.cache.get(Some(&replica.settings.namespace), &route.host)?;
        let own = host.spec.routes.iter().find(|own| own.key.to_string() == route.key)?;
        Some(own.is_open() && status::route::condition(&host, &own.key)?.is_true)
    };
    let routes =
        answers.into_iter().flatten().flat_map(|answer| answer.routes).filter(|route| !route.allowed.is_empty());
    (routes.map(|route| (works(&route) == Some(true), route)).map(|(works, route)| (route, works)).collect(), is_whole)
}
