//! Every decision, as a pure function from a snapshot and a time.

pub mod backend;
pub mod device;
pub mod mirror;
pub mod placement;
pub mod readiness;
pub mod roster;
pub mod routes;
pub mod workload;
