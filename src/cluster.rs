//! Access to the Kubernetes API server: caches, writes with preconditions, Events and leader election.

mod apply;
mod cache;
mod contents;
mod decode;
mod election;
mod events;
mod gateway_api;
mod installation_id;
mod namespaces;
pub mod replicas;
mod write;

use std::fmt::Debug;

use kube::Resource;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use apply::{apply, apply_over};
pub use cache::{Cache, Scope, Watched};
pub use election::{Election, ElectionTiming};
pub use events::{ActiveEvents, Event, Events};
pub use gateway_api::{GatewayApi, GatewayKinds};
pub use installation_id::installation_id;
pub use namespaces::WatchedNamespaces;
pub use write::{Error, call, create, delete, each, replace, store, update_status};

/// A built-in or custom resource with a Rust type.
pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<K: Resource<DynamicType = ()> + Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static>
    Object for K
{
}
