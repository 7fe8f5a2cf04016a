//! Connections: their routes, their limits, and where they go.

pub mod accept;
pub mod api_server;
pub mod dial;
pub mod egress;
pub mod header;
pub mod limits;
pub mod metrics;
pub mod routes;
pub mod stats;
pub mod tcp;
pub mod udp;
