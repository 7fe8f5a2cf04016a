//! The page that lists what its caller can open.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::StatusCode;
use hyper::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue, REFERRER_POLICY};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

use super::Original;
use crate::model::reach::RouteReach;
use crate::model::{SourceKind, first_label};
use crate::proxy::forward::http::exchange::Exchange;
use crate::proxy::forward::http::reply::{self, Refusal, Reply};

const STYLE: &str = include_str!("start_page.css");
const SCRIPT: &str = include_str!("start_page.js");

static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; img-src data:; style-src 'sha256-{style}'; script-src 'sha256-{script}'; frame-ancestors 'none'"
    )
});

pub async fn answer(Original { session, head, name, .. }: Original<'_>, exchange: &Exchange) -> Result<Reply, Refusal> {
    // Under another name, a web site that resolves to this host could read the page.
    let host = &session.client.host;
    let is_own = *host.dns_name.borrow() == name
        || first_label(&host.name.borrow()) == name
        || host.certificates.borrow().names.owns(name)
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if !is_own || head.uri.path() != "/" {
        return Err(Refusal::NoRoute);
    }
    let caller = &exchange.identity.as_ref().ok_or(Refusal::NotIdentified)?.caller;
    let _permit = session.permit().await?;
    let (routes, is_whole) =
        session.group.reachable_by(session.client.new.client.ip()).await.ok_or(Refusal::NoEndpoints)?;
    let page = page(caller.user().unwrap_or(&caller.device), &listed(routes), is_whole);
    let mut reply = reply::own(StatusCode::OK, page.into_string());
    let fields = [
        (CONTENT_TYPE, "text/html; charset=utf-8"),
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "no-referrer"),
        (CONTENT_SECURITY_POLICY, POLICY.as_str()),
    ];
    reply.headers_mut().extend(fields.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Ok(reply)
}

struct Item {
    title: String,
    description: Option<String>,
    address: String,
    works: bool,
}

/// An app gets one item for each of its names: its shortest link, with HTTPS if it has that.
fn listed(mut routes: Vec<(RouteReach, bool)>) -> Vec<Item> {
    routes.retain(|(route, _)| !route.listing.hidden);
    routes.sort_by_cached_key(|(route, _)| {
        (!route.address.starts_with("https:"), route.address.len(), route.address.clone())
    });
    let mut seen = BTreeSet::new();
    routes.retain(|(route, _)| {
        let rest = route.address.split_once("://").map_or(&*route.address, |(_, rest)| rest);
        let place = rest.split('/').next().unwrap_or(rest);
        seen.insert((route.source.clone(), place.to_owned()))
    });
    let item = |(RouteReach { host, source, address, listing, .. }, works): (RouteReach, bool)| {
        let is_route = source.kind != SourceKind::Ingress
            && source.kind != SourceKind::ConfigMap
            && source.kind != SourceKind::Service;
        let title = listing.title.unwrap_or_else(|| if is_route { source.name } else { first_label(&host).to_owned() });
        Item { title, description: listing.description, address, works }
    };
    let mut items: Vec<_> = routes.into_iter().map(item).collect();
    items.sort_by_cached_key(|item| (item.title.to_lowercase(), item.address.clone()));
    items
}

fn page(caller: &str, items: &[Item], is_whole: bool) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Apps" }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body {
                header { h1 { "Apps" } p { (caller) } }
                main {
                    input #search type="search" placeholder="Search" aria-label="Search" autocomplete="off" autofocus;
                    @if !is_whole { p { "A proxy did not answer, so some apps may be missing." } }
                    ul { @for item in items { (card(item)) } }
                    p #empty role="status" hidden[!items.is_empty()] { "Nothing here that you can open." }
                }
                script { (PreEscaped(SCRIPT)) }
            }
        }
    }
}

fn card(Item { title, description, address, works }: &Item) -> Markup {
    let link = address.split_once("://").map(|(_, rest)| rest.trim_end_matches('/'));
    html! {
        li {
            h2 { @if link.is_some() { a href=(address) { (title) } } @else { (title) } }
            @if *works { span.up { "Up" } } @else { span.down { "Down" } }
            @if let Some(text) = description { p { (text) } }
            code { (link.unwrap_or(address.trim_end_matches("/UDP"))) }
            @if link.is_none() { button type="button" aria-label={ "Copy " (address) } { "Copy" } }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_with_both_protocols_is_listed_once() {
        let route = |address: &str| RouteReach {
            host: "dns".to_owned(),
            key: String::new(),
            source: "Service a/dns".to_owned().try_into().unwrap(),
            address: address.to_owned(),
            listing: crate::model::sign_in::Listing::default(),
            funnel: false,
            in_cluster: false,
            allowed: Vec::new(),
            refused: Vec::new(),
        };
        let items = listed(["dns:53/UDP", "dns:53", "dns:5353/UDP"].map(|address| (route(address), true)).into());
        assert_eq!(items.iter().map(|item| &item.address).collect::<Vec<_>>(), ["dns:53", "dns:5353/UDP"]);
    }
}
