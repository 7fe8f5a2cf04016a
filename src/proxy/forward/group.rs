//! What a request needs from the replica's group.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::crd::signing_keys::SigningKeys;
use crate::model::reach::RouteReach;

/// The routes that a client can reach, each with whether it works, and whether every replica has answered.
pub type Reachable = (Vec<(RouteReach, bool)>, bool);

pub type Directory = Box<dyn Fn(IpAddr) -> BoxFuture<'static, Reachable> + Send + Sync>;

#[derive(Default)]
pub struct Group {
    pub keys: Mutex<Option<Arc<SigningKeys>>>,
    /// Asks for the keys to be read again.
    pub keys_doubted: Notify,
    pub directory: OnceLock<Directory>,
}

impl Group {
    pub fn keys(&self) -> Option<Arc<SigningKeys>> {
        self.keys.lock().clone()
    }
}
