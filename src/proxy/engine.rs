//! The engine: the child process that runs the devices, and the proxy's three channels to it.

mod connections;
mod process;
mod protocol;
mod requests;
mod socket;

pub use connections::{ByteCounter, Connection, Connections, REPORT_PERIOD};
pub use process::{Engine, EngineDevice, command};
pub use protocol::{
    ActivePeers, Admitted, ApiEvent, Destination, DeviceId, DeviceStatus, EngineEvent, ExecSession, NewConnection,
    Order, Peer, PeerName, Ports, ReachTarget, Service,
};
pub use requests::{Requests, Upload, Verdict};
pub use socket::{EngineSocket, listen};
