//! Every decision, as a pure function from a snapshot and a time.

pub mod backend;
pub mod class;
pub mod device;
pub mod direct;
pub mod dns;
pub mod edge;
pub mod egress;
pub mod eviction;
pub mod mirror;
pub mod placement;
pub mod ports;
pub mod readiness;
pub mod restore;
pub mod roster;
pub mod routes;
pub mod security_rules;
pub mod sizing;
pub mod workload;
