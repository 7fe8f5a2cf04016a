//! How a group's replicas share its hosts, and take over from one that fails.

pub mod crash;
pub mod lease_table;
pub mod placement;
