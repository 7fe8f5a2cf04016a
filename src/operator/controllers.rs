//! The operator's controllers, one in each file.

pub mod azure;
pub mod classes;
pub mod direct;
pub mod dns;
pub mod edge;
pub mod egress;
pub mod groups;
pub mod hosts;
pub mod identities;
pub mod mirror;
pub mod routes;
pub mod services;
pub mod tailnets;
