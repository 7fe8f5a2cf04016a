//! The operator's controllers, one in each file.

pub mod access;
pub mod annotations;
pub mod azure;
pub mod classes;
pub mod connectors;
mod crashes;
pub mod direct;
pub mod dns;
pub mod edge;
pub mod egress;
pub mod gateways;
pub mod groups;
pub mod hosts;
pub mod identities;
pub mod in_cluster;
pub mod infrastructure;
pub mod ingresses;
pub mod main_config_maps;
pub mod mirror;
pub mod monitors;
pub mod node_ports;
pub mod peer_relays;
pub mod routes;
pub mod services;
pub mod source_events;
pub mod tailnets;

use super::caches::Caches;
use super::context::Context;
use super::results::Results;

/// Never returns.
pub async fn run(context: &Context<'_>, caches: &Caches) {
    let results = &Results::default();
    tokio::join!(
        routes::run(context, caches, results),
        egress::run(context, caches, results),
        services::run(context, caches, results),
        ingresses::run(context, caches, results),
        gateways::run(context, caches, results),
        infrastructure::run(context, caches, results),
        connectors::run(context, caches, results),
        peer_relays::run(context, caches, results),
        source_events::run(context, caches, results),
        crashes::run(context, caches),
        groups::run(context, caches, results),
        tailnets::run(context, caches, results),
        hosts::run(context, caches, results),
        access::run(context, caches, results),
        edge::run(context, caches),
        dns::run(context, caches, results),
        in_cluster::run(context, caches),
        classes::run(context, caches),
        monitors::run(context, caches),
        direct::run(context, caches),
        azure::run(context, caches),
        main_config_maps::run(context, caches),
        mirror::run(context, caches, results),
        node_ports::run(context, caches),
        identities::run(context, caches),
        annotations::run(context, caches),
    );
}
