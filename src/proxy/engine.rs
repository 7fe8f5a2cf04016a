//! The engine: the child process that runs the devices, and the proxy's three channels to it.

mod connections;
mod process;
mod protocol;
mod requests;

pub use connections::{ByteCounter, Connection, Connections, REPORT_PERIOD, listen};
pub use process::{Engine, EngineDevice, command};
pub use protocol::{
    ActivePeers, Admitted, Destination, DeviceId, DeviceStatus, EngineEvent, NewConnection, Order, Peer, PeerName,
    Ports, ReachTarget, Service,
};
pub use protocol::{ApiEvent, ExecSession};
pub use requests::Requests;
pub use requests::{Upload, Verdict};
