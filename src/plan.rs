//! Every decision, as a pure function from a snapshot and a time.

pub mod devices;
pub mod direct;
pub mod egress;
pub mod failover;
pub mod routes;
pub mod status;
pub mod workload;
