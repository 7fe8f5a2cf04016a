//! Validated types. This module does not use Kubernetes.

mod access;
mod backend;
pub mod checks;
mod claim;
mod device;
pub mod filter;
pub mod guard;
mod http;
mod names;
mod pattern;
pub mod port;
pub mod reach;
mod reason;
mod route;
pub mod sending;
mod service;
pub mod sign_in;
mod span;
pub mod subnet;
mod target;
pub mod template;

pub use access::{Access, Audience, Caller, Client, Principal, parse_capability, parse_list};
pub use backend::{AppProtocol, Backend, BackendRef, BackendTls, Backends, Balancing, Endpoints};
pub use claim::{Claim, Fault, Handover, HostEntry, Problem, RouteConfig, Source, SourceKind, SourceRef};
pub use device::{Device, MachineKey, Presence};
pub use filter::ApiServerMode;
pub use http::{HttpMatch, PathMatch, SecretRef, Tls, header_starts_like};
pub use names::{
    Hostname, Tags, covers, digest, first_label, is_object_name, parse_dns_name, parse_label, parse_port, quote,
    shorten, with_causes,
};
pub use pattern::{LeadingPattern, Pattern, ValueMatch};
pub use reason::{Link, Reason, Severity};
pub use route::{Listener, Route, RouteKey};
pub use service::{Owner, TailscaleService};
pub use span::PortSpan;
pub use target::{Protocol, ProxyProtocol, ServicePort, Target};
