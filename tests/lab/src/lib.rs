//! A real cluster and a real tailnet on one machine. `docs/lab.md` is the guide.

mod acme;
mod chart;
mod cluster;
mod control;
mod door;
mod full;
mod headscale;
pub mod image;
mod kube;
mod lab;
mod laptop;
mod node;
mod pki;
mod pods;
mod sandbox;
mod tailnet;
pub mod tools;
mod wait;

pub use control::{Call, Device, Steering};
pub use full::{enter_namespaces, inside_namespaces};
pub use kube::Kube;
pub use lab::{Lab, NAMESPACE, Options};
pub use laptop::Laptop;
pub use sandbox::{Run, Sandbox};
pub use tailnet::{Server, Tailnet};
pub use wait::{eventually, eventually_within, throughout};
