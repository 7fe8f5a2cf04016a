//! Connections: their routes, their limits, and where they go.

pub mod accept;
pub mod access;
pub mod api_server;
pub mod backend_tls;
pub mod callers;
pub mod certificates;
mod conditions;
pub mod dial;
pub mod egress;
mod guards;
pub mod header;
pub mod headers;
pub mod host_traffic;
pub mod http;
pub mod limits;
pub mod metrics;
mod new_path;
pub mod pool;
pub mod port;
mod readings;
pub mod routes;
pub mod rules;
pub mod stats;
pub mod subnets;
pub mod tcp;
#[cfg(test)]
mod tests;
pub mod tls;
pub mod udp;
