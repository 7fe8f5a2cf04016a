//! Which hosts this replica runs, and for how long it may.

pub mod control_server;
pub mod lease;
pub mod peers;
pub mod placement;
