//! Validated types. This module does not use Kubernetes.

mod claim;
mod device;
mod names;
mod reason;
mod route;
mod target;

pub use claim::{Claim, Fault, Handover, HostEntry, Problem, RouteConfig, Source, SourceKind, SourceRef};
pub use device::{Device, MachineKey, Presence};
pub use names::{Hostname, Tags, digest, parse_dns_name, parse_label, parse_port, quote, shorten, with_causes};
pub use reason::{Link, Reason, Severity};
pub use route::{Access, Action, ApiServerMode, Endpoints, Listener, Route, RouteOptions};
pub use target::{Protocol, ProxyProtocol, ServicePort, Target};
