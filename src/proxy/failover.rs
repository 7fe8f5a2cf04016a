//! Decides which hosts this replica runs, and for how long it may run them.

pub mod control_server;
pub mod lease;
pub mod peers;
pub mod placement;
