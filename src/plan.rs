//! Every decision, as a pure function from a snapshot and a time.

pub mod balancing;
#[cfg(test)]
mod costs;
pub mod devices;
pub mod direct;
pub mod egress;
pub mod failover;
#[cfg(test)]
pub mod fixtures;
pub mod in_cluster;
pub mod infrastructure;
pub mod inputs;
pub mod routes;
mod shares;
pub mod status;
pub mod workload;
