//! Connections: their routes, their limits, and where they go.

pub mod accept;
pub mod access;
pub mod api_server;
pub mod backend_tls;
pub mod balancer;
pub mod budget;
pub mod callers;
pub mod certificates;
mod client_certificates;
mod conditions;
pub mod dial;
pub mod egress;
mod failures;
mod guards;
pub mod header;
pub mod headers;
pub mod host_traffic;
pub mod http;
pub mod limits;
pub mod metrics;
mod new_path;
mod persistence;
pub mod pool;
pub mod port;
mod readings;
pub mod routes;
pub mod rules;
pub mod slices;
mod stalls;
pub mod stats;
pub mod subnets;
pub mod tcp;
#[cfg(test)]
mod tests;
pub mod tls;
pub mod udp;
mod view;
