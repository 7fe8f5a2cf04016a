//! tailport puts Kubernetes Services on a tailnet. `docs/architecture.md` is the map of this crate.
//!
//! The public interface is the program, the chart and the custom resources. The library exports only the entry point.

mod azure;
mod cli;
mod cluster;
mod control;
mod crd;
mod inspect;
mod migrate;
mod model;
mod operator;
mod plan;
mod proxy;
mod runtime;
mod source;

pub use cli::run;
